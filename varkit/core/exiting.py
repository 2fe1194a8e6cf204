"""The end of a process that is varkit's own."""

import atexit
import gc
from functools import cache


@cache
def exit_quickly() -> None:
    """Skip the collector's last passes over all that was imported, which take about half a second."""
    atexit.register(gc.freeze)
