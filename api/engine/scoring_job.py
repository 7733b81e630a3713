"""The scoring requests of one call, from when they are checked until they finish."""

from contextlib import suppress
from typing import Generic, TypeVar

import numpy as np

from logitrt.api.engine.dispatcher import Dispatcher
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.scoring.output_processor import BatchState, ScoreRequestState
from logitrt.api.scoring.request import ScoreBatch
from logitrt.api.scoring.tasks.base import ScoringTask
from logitrt.utils.progress import progress_bar
from logitrt.utils.waiting import Signal

Result = TypeVar("Result")
_PROGRESS_SECONDS = 0.2


class ScoringJob(Generic[Result]):
    """Runs a `ScoringTask` on one version of the weights. Call `run`, or else `start` and later `result`."""

    def __init__(self, dispatcher: Dispatcher, model_info: ModelInfo, task: ScoringTask[Result]) -> None:
        self._dispatcher = dispatcher
        self._model_info = model_info
        self._task = task
        self._group_id = dispatcher.new_request_id()
        self._batches: list[BatchState] = []
        self._states: list[ScoreRequestState] = []
        self._request_finished = Signal()

    @property
    def num_sequences(self) -> int:
        return sum(len(state.request.context_of) for state in self._states)

    @property
    def num_context_tokens(self) -> int:
        """A shared context counts once for each sequence that has it."""
        requests = [state.request for state in self._states]
        return sum(int(np.diff(request.context_bounds)[request.context_of].sum()) for request in requests)

    @property
    def num_scored_tokens(self) -> int:
        return sum(len(state.request.tokens) for state in self._states)

    @property
    def num_values(self) -> int:
        """How many numbers the engine will return: each token's id, logprob, rank and so on, at four bytes each."""
        return sum(len(state.request.tokens) * state.record_dtype.itemsize // 4 for state in self._states)

    @property
    def image_sizes(self) -> dict[bytes, int]:
        """The bytes that each different image takes, by its digest."""
        of_contexts = [images for state in self._states for images in state.request.images or ()]
        return {image.digest: image.num_bytes for images in of_contexts for image, _ in images}

    @property
    def cached_tokens(self) -> int:
        """Known once the job has finished, as is `weight_version`."""
        return sum(state.cached_tokens for state in self._states)

    @property
    def weight_version(self) -> int:
        return self._states[0].weight_version if self._states else self._dispatcher.weight_version

    def prepare(self) -> None:
        """Checks and tokenises all the inputs."""
        for batches in self._task.pieces():
            self._states += self._make_states(batches)

    def start(self) -> None:
        """Returns at once."""
        self._dispatcher.submit(self._states, self._group_id)

    def prepare_and_start(self) -> None:
        """Starts each piece as soon as it is prepared. A bad input in a later piece aborts the earlier ones."""
        try:
            with self._dispatcher.hold_weight_updates():
                for batches in self._task.pieces():
                    states = self._make_states(batches)
                    self._dispatcher.submit(states, self._group_id)
                    self._states += states
        except BaseException:
            self.abort()
            raise

    def run(self, use_tqdm: bool | None = False) -> Result:
        self.start()
        return self.result(use_tqdm)

    def result(self, use_tqdm: bool | None = False) -> Result:
        """Waits for the job, and raises `EngineError` if it failed. An interruption aborts it."""
        try:
            with progress_bar(self.num_sequences, "sequence", use_tqdm) as show_progress:
                finished = False
                while not finished:
                    with suppress(TimeoutError):
                        self._request_finished.wait(self._is_finished, _PROGRESS_SECONDS)
                    finished = self._is_finished()
                    show_progress(sum(state.num_scored for state in self._states))
        finally:
            self.abort()
        return self._task.result(self._batches)

    async def wait_async(self) -> None:
        """Returns when `result` would no longer have to wait. Cancelling this aborts the job."""
        try:
            await self._request_finished.wait_async(self._is_finished)
        finally:
            self.abort()

    def abort(self) -> None:
        """Does nothing if the job has finished."""
        if unfinished := [state.request.id for state in self._states if not state.finish]:
            self._dispatcher.cancel(unfinished)

    def _make_states(self, batches: list[ScoreBatch]) -> list[ScoreRequestState]:
        new_request_id = self._dispatcher.new_request_id
        on_finish = self._request_finished.notify
        made = [BatchState(self._model_info, batch, new_request_id, on_finish) for batch in batches]
        self._batches += made
        return [state for batch in made for state in batch.requests]

    def _is_finished(self) -> bool:
        # Requests finish in order, so the last is the likeliest to be still running.
        return all(state.finish for state in reversed(self._states))
