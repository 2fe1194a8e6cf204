"""An environment's arguments, as they are typed, checked and stored."""

import ast
import re
import reprlib
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from varkit.config.validation import from_text
from varkit.core.errors import UsageError

KEY = "env_kwargs"
TUPLE = "tuple"
"""JSON and TOML have only lists, and an environment may tell the two apart. So (1, 2) is {tuple = [1, 2]}."""


def storable(arguments: Any) -> dict[str, Any] | None:
    """In the order of their keys, as data that comes back from a file unchanged. None if there are none.

    >>> storable({"size": np.int64(3), "goal": {"tuple": [1, 2]}})
    {'goal': (1, 2), 'size': 3}
    """
    if arguments is None:
        return None
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise UsageError(f"`{KEY}=` must map the names of arguments to values, not {reprlib.repr(arguments)}")
    return {key: _data(key, arguments[key]) for key in sorted(arguments)} or None


def _data(key: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) in (list, tuple):
        return type(value)(_data(key, item) for item in value)
    if isinstance(value, Mapping) and all(type(name) is str for name in value):
        if list(value) == [TUPLE] and isinstance(value[TUPLE], list):
            return _data(key, tuple(value[TUPLE]))
        return {name: _data(key, item) for name, item in value.items()}
    if value is None or (type(value) in (bool, int, float, str) and value == value):
        return value
    raise UsageError(
        f"`{KEY}=` gives {key} the value {reprlib.repr(value)}, which a run cannot store. Give numbers, "
        "flags, text, or lists, tuples and tables of those; or pass a function as `env=`"
    )


def as_stored(value: Any) -> Any:
    """What `storable` reads back as `value`.

    >>> as_stored({"goals": [(1, 2)]})
    {'goals': [{'tuple': [1, 2]}]}
    """
    if isinstance(value, list | tuple):
        items = list(map(as_stored, value))
        return {TUPLE: items} if isinstance(value, tuple) else items
    return {key: as_stored(item) for key, item in value.items()} if isinstance(value, dict) else value


def as_recorded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """For a probe's result. A value that cannot be stored is named by its type."""
    recorded = {}
    for key in sorted(arguments):
        try:
            recorded[key] = as_stored(_data(key, arguments[key]))
        except UsageError:
            recorded[key] = f"<{type(arguments[key]).__name__}>"
    return recorded


def overridden(keys: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`keys | later` for a run's keys, with the environment's arguments overridden one by one."""
    merged = {**keys, **later}
    if keys.get(KEY) and later.get(KEY):
        merged[KEY] = (storable(keys[KEY]) or {}) | (storable(later[KEY]) or {})
    return merged


def as_typed(arguments: Mapping[str, Any]) -> str:
    """What a message asks the user to give."""
    return " ".join([f"`{KEY}=`", *(shlex.quote(f"{key}={x}") for key, x in arguments.items())])


def from_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Arguments as they are typed on a command line.

    >>> from_pairs(["map_name=8x8", "is_slippery=false", "span=(0.7, inf)", "code='007'"])
    {'map_name': '8x8', 'is_slippery': False, 'span': (0.7, inf), 'code': '007'}
    """
    arguments: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise UsageError(f"`{KEY}=` takes KEY=VALUE, such as g=3.7, not {pair!r}")
        if key in arguments:
            raise UsageError(f"`{KEY}=` gives {key} twice")
        arguments[key] = _value(key, text)
    return arguments


def _value(key: str, text: str) -> Any:
    if text.startswith(tuple("[({'\"")):
        try:
            return ast.literal_eval(_Words().visit(ast.parse(text, mode="eval")))
        except (SyntaxError, ValueError, TypeError) as error:
            raise UsageError(
                f"`{KEY}=` cannot read {key}={text}: write it as in Python, such as [1,2] or 'text'"
            ) from error
    if "," in text and re.match(r"[-+\d.eE]*\s*,|(?i:true|false),|.*,\s*\w+=", text):
        raise UsageError(
            f"`{KEY}=` cannot read {key}={text}: write a number as 0.5, a list as [1,2], and a space between "
            f"two arguments. If it is text, write \"{key}='{text}'\""
        )
    return None if text == "None" else from_text(text)


class _Words(ast.NodeTransformer):
    """Inside a list, a bare word means what it means alone: true, inf, or itself."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(from_text(node.id))
