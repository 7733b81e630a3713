"""Specs from the JSON that `dataclasses.asdict` made of them."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Spec = TypeVar("Spec")
field_types: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def from_json(cls: type[Spec], fields: dict[str, Any]) -> Spec:
    """A field that `cls` lacks raises `TypeError`."""
    types = field_types(cls)
    return cls(**{name: _restore(types.get(name), value) for name, value in fields.items()})


def item_types(tuple_type: Any, length: int) -> tuple[Any, ...]:
    arguments = get_args(tuple_type)
    return arguments[:1] * length if arguments[-1] is ... else arguments


def _restore(expected: Any, value: Any) -> Any:
    if value is None:
        return None
    if get_origin(expected) is UnionType:  # one type, or None
        return _restore(get_args(expected)[0], value)
    if get_origin(expected) is tuple:
        return tuple(map(_restore, item_types(expected, len(value)), value))
    if isinstance(expected, type) and is_dataclass(expected):
        return from_json(expected, value)
    return value
