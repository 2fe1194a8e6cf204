"""Stepping without MuJoCo's profiling clock, which takes a sixth to a half of a small model's time."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import mujoco

# Windows knows a loaded library by its name. Elsewhere a symbol is also sought in what a library links to.
_LIBRARY = ctypes.CDLL("mujoco.dll" if sys.platform == "win32" else mujoco._structs.__file__)
CALLBACK = ctypes.c_void_p.in_dll(_LIBRARY, "mjcb_time")
"""The process-wide pointer. The bindings cannot clear it: `set_mjcb_time(None)` installs their own clock."""


def _default_clock() -> int | None:
    """The address of the bindings' own clock, whichever is installed now."""
    function, address = mujoco.get_mjcb_time(), CALLBACK.value
    mujoco.set_mjcb_time(None)
    default = CALLBACK.value
    mujoco.set_mjcb_time(function)
    CALLBACK.value = address
    return default


_DEFAULT = _default_clock()


@contextmanager
def untimed() -> Iterator[None]:
    """Inside the block `MjData.timer` stands still, unless the user has installed a clock. No number changes.

    Only the block that took the clock away puts it back. So blocks may overlap in any order, on any threads,
    with no lock for a fork to inherit: at worst, a step is timed.
    """
    if taken := CALLBACK.value == _DEFAULT:
        CALLBACK.value = None
    try:
        yield
    finally:
        if taken and CALLBACK.value is None:
            CALLBACK.value = _DEFAULT
