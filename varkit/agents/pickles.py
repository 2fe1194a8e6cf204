"""Reading a pickle as data. Nothing that it names is imported or called, not even NumPy."""

import io
import pickle
from typing import Any

import numpy as np


class Inert:
    """Stands for any class or function in a pickle, and keeps what that would have been given."""

    name = ""
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setitem__(self, key: Any, value: Any) -> None:
        """A subclass of dict gets its items this way."""

    def extend(self, items: Any) -> None:
        """A deque or a subclass of list gets its items this way."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": name})


def unpickle(content: bytes) -> Any:
    """Plain containers, numbers and text, with an `Inert` in place of every other object."""
    return _Unpickler(io.BytesIO(content)).load()


def to_array(value: Any) -> np.ndarray:
    """The float64 array of a number, an array, or the `Inert` of a NumPy array or scalar.

    >>> to_array(unpickle(pickle.dumps(np.arange(3))))
    array([0., 1., 2.])
    """
    if isinstance(value, int | float | np.ndarray | np.generic):
        return np.array(value, np.float64)
    if value.name == "scalar":
        (dtype, content), shape, order = value.args, (), "C"
    elif value.name == "_frombuffer":
        content, dtype, shape, order = value.args
    else:
        _, shape, dtype, fortran, content = value.state
        order = "F" if fortran else "C"
    # frombuffer refuses object dtypes, whose bytes would be taken for pointers.
    flat = np.frombuffer(content, np.dtype(dtype.state[1] + dtype.args[0]))
    return flat.reshape(shape, order=order).astype(np.float64)  # type: ignore[call-overload]
