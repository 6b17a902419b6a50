"""Turns typed records into what JSON can hold, and back by their annotations."""

import enum
import types
from typing import Any


def to_plain(value: Any) -> Any:
    """Turn each record into an object of the fields that differ from their defaults."""
    if not isinstance(value, (tuple, list)):
        return value.name if isinstance(value, enum.Enum) else value
    if not hasattr(value, "_fields"):
        return list(map(to_plain, value))
    record: Any = value
    defaults = record._field_defaults
    fields = zip(record._fields, record, strict=True)
    return {name: to_plain(item) for name, item in fields if item != defaults.get(name, ...)}


def from_plain(kind: Any, value: Any) -> Any:
    """Build a value of type `kind`. Raises ValueError or TypeError if `value` does not suit it."""
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    if isinstance(kind, types.UnionType):
        return None if value is None else from_plain(kind.__args__[0], value)
    if isinstance(kind, types.GenericAlias):
        if kind.__origin__ is dict and isinstance(value, dict):
            return {key: from_plain(kind.__args__[1], item) for key, item in value.items()}
        if kind.__origin__ is tuple and isinstance(value, list):
            kinds = kind.__args__
            kinds = kinds[:1] * len(value) if kinds[-1] is ... else kinds
            return tuple([from_plain(*pair) for pair in zip(kinds, value, strict=True)])
    elif hasattr(kind, "_fields") and isinstance(value, dict):
        fields = kind.__annotations__
        if unknown := value.keys() - fields.keys():
            raise ValueError(f"{kind.__name__} has no field {min(unknown)!r:.80}")
        return kind(**{name: from_plain(fields[name], item) for name, item in value.items()})
    elif issubclass(kind, enum.Enum) and value in kind.__members__:
        return kind[value]
    raise ValueError(f"found {value!r:.80} where {kind.__name__} was expected")
