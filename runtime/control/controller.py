"""The calls that change an engine's state, its weights or its tokenizer.

Each runs with no step in flight. One that returns a `Failure` leaves the state and the weights as they were. One that
raises ends the step loop, so an engine whose weights may be a mixture never answers again.
"""

from typing import TYPE_CHECKING

from logitrt.runtime.backends.base import Executor
from logitrt.runtime.control.missing_weights import MissingWeights
from logitrt.runtime.guided.grammar import GrammarManager
from logitrt.runtime.messages import EngineState, ErrorCode, Failure, TokenizerInfo
from logitrt.runtime.scheduler.policy import Scheduler

if TYPE_CHECKING:
    from logitrt.build.weights.update import Update

_ASLEEP = Failure(ErrorCode.ASLEEP, "the engine is asleep; call wake_up first")


class Controller:
    def __init__(self, executor: Executor, scheduler: Scheduler, missing_weights: MissingWeights) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._missing_weights = missing_weights
        self._sleep_level = 0
        self.state = EngineState()

    def set_tokenizer(self, tokenizer_info: TokenizerInfo) -> None:
        """Must come before the first request with a grammar."""
        self._scheduler.guided.grammars = GrammarManager(tokenizer_info)

    def pause(self, clear_cache: bool) -> None:
        if clear_cache:
            self._scheduler.reset_caches()
        self.state = self.state._replace(is_paused=True)

    def resume(self) -> None:
        self.state = self.state._replace(is_paused=False)

    def sleep(self, level: int) -> Failure | None:
        """Asleep, only a deeper level does anything. So a call that is repeated keeps the weights written since."""
        if level <= self._sleep_level:
            return None
        self._scheduler.reset_caches()
        try:
            self._executor.sleep(level)
        except (MemoryError, ValueError) as error:
            return Failure(ErrorCode.SLEEP_FAILED, f"the engine did not go to sleep: {error}")
        self._sleep_level = level
        if level == 2:
            self._missing_weights.drop_all()
        self._update_state()
        return None

    def wake_up(self) -> Failure | None:
        if not self._sleep_level:
            return None
        try:
            self._executor.wake_up()
        except MemoryError as error:
            return Failure(ErrorCode.SLEEP_FAILED, f"the engine is still asleep: {error}")
        self._sleep_level = 0
        self._update_state()
        return None

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_caches()

    def update_weights(self, update: "Update") -> int | Failure:
        """Returns the new version of the weights."""
        try:
            self._executor.update_weights(update)
        except (ValueError, OSError) as error:
            return Failure(ErrorCode.UPDATE_FAILED, f"the weights were not updated: {error}")
        if self._missing_weights:
            self._missing_weights.note_written(update)
            self._update_state()
        return self._scheduler.weights_changed()

    def _update_state(self) -> None:
        refusal = None
        if self._sleep_level:
            refusal = _ASLEEP
        elif self._missing_weights:
            lacking = self._missing_weights.describe()
            message = f"sleep(level=2) dropped the weights, and update_weights has yet to write {lacking}"
            refusal = Failure(ErrorCode.WEIGHTS_MISSING, message)
        self.state = EngineState(self.state.is_paused, bool(self._sleep_level), bool(self._missing_weights), refusal)
