"""What keeps an input apart from others that have the same tokens: its adapter and its cache salts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from logitrt.api.inputs.prompts import checked_salt, has_dicts, salt_of
from logitrt.api.lora import LoRARequest, LoRARequests
from logitrt.plugins.lora.adapter import Adapter
from logitrt.runtime.messages import ExtraKeys

CacheSalts: TypeAlias = str | Sequence[str | None] | None  # one for all the inputs, or one each


class Scope(NamedTuple):
    """Sequences share K/V and logprobs only within one."""

    adapter: Adapter | None = None
    salts: frozenset[str] = frozenset()  # the call, the context and the sequence may each have one

    @property
    def extra_keys(self) -> ExtraKeys | None:
        return {0: self.salts} if self.salts else None


class CallScopes(NamedTuple):
    """The `lora_request` and `cache_salt` of one call, as the caller gave them."""

    read_adapter: Callable[[LoRARequest], Adapter]
    lora_request: LoRARequests = None
    cache_salt: CacheSalts = None

    def of_each(self, noun: str, *columns: Sequence[Any]) -> list[Scope] | None:
        """None if no input has an adapter or a salt. Each column has an item for each input, perhaps with a salt.

        An adapter is read once, so all the inputs that name it get the same weights.
        """
        count = len(columns[0])
        salted = [column for column in columns if has_dicts(column)]
        if self.lora_request is None and self.cache_salt is None and not salted:
            return None
        call_salts = _one_each("cache_salt", self.cache_salt, count, noun)
        scopes = []
        for index, adapter in enumerate(self._adapters(count, noun)):
            salts = {checked_salt("cache_salt", call_salts[index])}
            salts.update(salt_of(f"{noun} {index}", column[index]) for column in salted)
            scopes.append(Scope(adapter, frozenset(filter(None, salts))))
        return scopes if any(map(any, scopes)) else None

    def _adapters(self, count: int, noun: str) -> list[Adapter | None]:
        by_path: dict[object, Adapter] = {}
        adapters: list[Adapter | None] = []
        for request in _one_each("lora_request", self.lora_request, count, noun):
            if request is None:
                adapters.append(None)
                continue
            if not isinstance(request, LoRARequest):
                raise ValueError(f"lora_request must be a LoRARequest or a list of them, not {request!r:.80}")
            key = request.path if type(request) is LoRARequest else request  # a pinned one has its own content
            if key not in by_path:
                by_path[key] = self.read_adapter(request)
            adapters.append(by_path[key])
        return adapters


def repeated(scopes: Sequence[Scope] | None, counts: Sequence[int]) -> list[Scope] | None:
    """For inputs that each become several sequences."""
    if scopes is None:
        return None
    return [scope for scope, count in zip(scopes, counts, strict=True) for _ in range(count)]


def picked(scopes: Sequence[Scope] | None, indices: Sequence[int]) -> list[Scope] | None:
    return None if scopes is None else [scopes[index] for index in indices]


def _one_each(name: str, value: object, count: int, noun: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"there are {count} {noun}s but {name} has {len(value)} items; give one, or one each")
    return value
