"""A config's help, for the command line and for Python."""

from dataclasses import is_dataclass
from functools import cache

from pydantic import ConfigDict, TypeAdapter


def field_help(config: type) -> dict[str, str]:
    """The string that follows each field, in the class or in a base of it.

    >>> from varkit.config.probes import CompareConfig
    >>> field_help(CompareConfig)["seed"]
    'Fixes every number in the result.'
    """
    return {name: text for base in config.__mro__[::-1] if is_dataclass(base) for name, text in _own(base)}


@cache
def _own(config: type) -> list[tuple[str, str]]:
    # Pydantic takes a config of its own only for a type that is not itself a dataclass.
    adapter = TypeAdapter(list[config], config=ConfigDict(use_attribute_docstrings=True))  # type: ignore[valid-type]
    fields = adapter.json_schema()["$defs"][config.__name__]["properties"]
    return [(name, " ".join(x["description"].split())) for name, x in fields.items() if "description" in x]
