"""Pauses an engine, puts it to sleep, and empties its cache."""

import os
from concurrent.futures import Future
from typing import Any, cast, get_args

from logitrt.api.engine.dispatcher import Dispatcher
from logitrt.api.errors import EngineError, check_not_forked
from logitrt.api.inputs import validation
from logitrt.runtime.messages import CallMethod, CallMode, EngineState


class EngineControl:
    """Calls take effect in the order in which they are made, and repeating one does no harm.

    Each gives a future, which is done once the call has taken effect, or raises `EngineError` if it could not.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._pid = os.getpid()

    def sleep(self, level: int = 1, mode: str = "wait") -> Future[None]:
        if not validation.is_integer(level) or level not in (1, 2):
            raise ValueError(f"level must be 1 or 2, not {level!r}; to stop the engine and free nothing, pause it")
        return self._call_between_jobs("sleep", int(level), mode=mode)

    def wake_up(self) -> Future[None]:
        return self._call("wake_up")

    def pause(self, mode: str = "keep", clear_cache: bool = False) -> Future[None]:
        return self._call_between_jobs("pause", validation.flag("clear_cache", clear_cache), mode=mode)

    def resume(self) -> Future[None]:
        return self._call("resume")

    def reset_prefix_cache(self) -> Future[None]:
        return self._call("reset_prefix_cache")

    @property
    def is_sleeping(self) -> bool:
        return self._state.is_sleeping

    @property
    def is_paused(self) -> bool:
        return self._state.is_paused

    @property
    def needs_weights(self) -> bool:
        """Whether a sleep dropped weights that no update has written since."""
        return self._state.needs_weights

    def check_takes_requests(self) -> None:
        """Raises the `EngineError` that a request would get now, if there is one."""
        if refusal := self._state.refusal:
            raise EngineError.from_failure(refusal)

    @property
    def _state(self) -> EngineState:
        check_not_forked(self._pid)
        return self._dispatcher.state

    def _call(self, method: CallMethod) -> Future[None]:
        check_not_forked(self._pid)
        return self._dispatcher.call(method)

    def _call_between_jobs(self, method: CallMethod, argument: Any, *, mode: object) -> Future[None]:
        check_not_forked(self._pid)
        if not isinstance(mode, str) or mode not in get_args(CallMode):
            raise ValueError(f'mode must be "keep", "wait" or "abort", not {mode!r}')
        return self._dispatcher.call_between_jobs(method, argument, mode=cast(CallMode, mode))
