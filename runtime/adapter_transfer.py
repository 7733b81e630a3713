"""Takes adapters to the engine's process: each one's arrays go once, and stay for as long as this process has them."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from logitrt.plugins.lora.adapter import Adapter
from logitrt.runtime.messages import Request, ScoreRequest, Submit


class Freed(NamedTuple):
    """An `Adapter` with this digest no longer exists."""

    digest: str


class AdapterSender:
    """Used by the sending thread alone. An adapter may be freed on any thread, so that news comes through its queue."""

    def __init__(self, enqueue: Callable[[object], None]) -> None:
        self._enqueue = enqueue
        self._watched: weakref.WeakSet[Adapter] = weakref.WeakSet()
        self._num_copies: Counter[str] = Counter()  # by digest, of those that the other process has

    def items_for(self, message: object) -> Iterator[object]:
        """What to send in place of the message."""
        if isinstance(message, Freed):
            self._num_copies[message.digest] -= 1
            if not self._num_copies[message.digest]:
                del self._num_copies[message.digest]
                yield message
        elif isinstance(message, Submit) and (adapters := {each.adapter for each in message.requests if each.adapter}):
            for adapter in adapters:
                if adapter.digest not in self._num_copies:
                    yield adapter
                self._watch(adapter)
            yield Submit(list(map(_without_arrays, message.requests)))
        else:
            yield message

    def _watch(self, adapter: Adapter) -> None:
        if adapter not in self._watched:
            self._watched.add(adapter)
            self._num_copies[adapter.digest] += 1
            weakref.finalize(adapter, self._enqueue, Freed(adapter.digest))


def _without_arrays(request: Request | ScoreRequest) -> Request | ScoreRequest:
    if request.adapter is None:
        return request
    return replace(request, adapter=Adapter(request.adapter.digest, {}))


class AdapterReceiver:
    def __init__(self, deliver: Callable[[Any], None]) -> None:
        self._deliver = deliver
        self._adapters: dict[str, Adapter] = {}  # by digest

    def receive(self, item: object) -> None:
        """Takes what an `AdapterSender` made, and delivers the messages as they were."""
        if isinstance(item, Adapter):
            self._adapters[item.digest] = item
        elif isinstance(item, Freed):
            del self._adapters[item.digest]
        else:
            if self._adapters and isinstance(item, Submit):
                for request in item.requests:
                    if request.adapter:
                        request.adapter = self._adapters[request.adapter.digest]
            self._deliver(item)
