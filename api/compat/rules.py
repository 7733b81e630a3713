"""How another engine's argument is judged: it is ignored if it cannot change a result, and refused if it would."""

import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import wraps
from numbers import Number
from typing import Any, TypeAlias, TypeVar

Class = TypeVar("Class", bound=type[Any])


class ArgumentError(TypeError, ValueError):
    """An argument is unknown or cannot be honoured. It is a `TypeError` too, as Python's own for a bad keyword is."""


@dataclass(frozen=True)
class Ignored:
    """No value changes a result: the argument is about speed, logging, or something that is always on here."""


class Refused:
    """Refused with `reason`, unless its value is None or one of `harmless`, which ask for what happens anyway."""

    def __init__(self, reason: str, *harmless: object) -> None:
        self.reason = reason
        self.harmless = [each for each in harmless if each is not None]

    def accepts(self, value: object) -> bool:
        is_comparable = isinstance(value, str | Number | list | dict)  # an array compares element by element
        return value is None or (is_comparable and value in self.harmless)


Rules: TypeAlias = Mapping[str, Ignored | Refused]


def ignored(*names: str) -> dict[str, Ignored | Refused]:
    return dict.fromkeys(names, Ignored())


def refused(reason: str, **harmless: object) -> dict[str, Ignored | Refused]:
    """Each keyword names an argument, and gives its harmless value, or a tuple of them."""
    return {
        name: Refused(reason, *values) if isinstance(values, tuple) else Refused(reason, values)
        for name, values in harmless.items()
    }


def check_arguments(
    owner: str,
    arguments: Mapping[str, object],
    rules: Rules,
    own_names: Collection[str] = (),
    our_name_for: Mapping[str, str] | None = None,
) -> None:
    """Raises `ArgumentError` for an argument that `rules` refuse, or that neither they nor `own_names` list.

    `our_name_for` has advice for names that look nothing like ours.
    """
    for name, value in arguments.items():
        rule = rules.get(name)
        if isinstance(rule, Refused) and not rule.accepts(value):
            raise ArgumentError(f"{owner} cannot honour {name}={reprlib.repr(value)}: {rule.reason}")
        if rule is None and name not in own_names:
            suggestion = (our_name_for or {}).get(name) or _closest(name, own_names) or _closest(name, rules)
            advice = f"; did you mean {suggestion}?" if suggestion else ""
            raise ArgumentError(f"{owner} got an unexpected keyword argument {name!r}{advice}")


def _closest(name: str, names: Collection[str]) -> str | None:
    return next(iter(get_close_matches(name, names, n=1, cutoff=0.7)), None)


def check_attributes(instance: object, rules: Rules) -> None:
    """Scripts also set another engine's fields on an object that they have already made."""
    attributes = vars(instance)
    if not attributes.keys().isdisjoint(rules.keys()):
        check_arguments(type(instance).__name__, attributes, rules, attributes)


def takes_other_arguments(rules: Rules, our_name_for: Mapping[str, str] | None = None) -> Callable[[Class], Class]:
    """Lets a dataclass take the keywords that `rules` accept, and drops them."""

    def decorate(cls: Class) -> Class:
        own_names = frozenset(field.name for field in fields(cls) if field.init)
        own_init = cls.__init__

        @wraps(own_init)
        def init(self: object, *values: object, **arguments: object) -> None:
            if not own_names.issuperset(arguments):
                check_arguments(cls.__name__, arguments, rules, own_names, our_name_for)
                arguments = {name: value for name, value in arguments.items() if name in own_names}
            own_init(self, *values, **arguments)

        cls.__init__ = init
        return cls

    return decorate
