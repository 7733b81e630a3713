"""How much unfinished work the engine core has, and whether it is getting on with it."""

import threading
import time

from logitrt.runtime.messages import EngineOutputs, Request, ScoreRequest


class Load:
    """Counts a sequence from its submission until the core has finished it, whether or not anybody reads its result."""

    def __init__(self) -> None:
        self.num_sequences = 0
        self._group_sizes: dict[int | None, int] = {}
        self._num_calls = 0
        self._is_halted = False
        self._computed_tokens = 0
        self._last_progress_at = time.monotonic()
        self._lock = threading.Lock()

    def group_sizes(self) -> list[int]:
        """The unfinished sequences of each group that has any."""
        with self._lock:
            return list(self._group_sizes.values())

    @property
    def has_calls(self) -> bool:
        return self._num_calls > 0

    @property
    def seconds_without_progress(self) -> float:
        """Zero while there is no work, or the work is meant to stand still, as in a pause."""
        with self._lock:
            return 0.0 if self._is_idle() else time.monotonic() - self._last_progress_at

    def on_submit(self, requests: list[Request | ScoreRequest], group_id: int) -> None:
        if size := sum(map(_num_sequences, requests)):
            with self._lock:
                self._start_clock()
                self.num_sequences += size
                self._group_sizes[group_id] = self._group_sizes.get(group_id, 0) + size

    def on_call(self) -> None:
        with self._lock:
            self._start_clock()
            self._num_calls += 1

    def on_outputs(self, outputs: EngineOutputs, finished: list[Request | ScoreRequest]) -> None:
        # A core that is stuck may still send outputs, and still let callers give up.
        has_progress = (
            outputs.stats["computed_tokens"] != self._computed_tokens
            or outputs.replies
            or any(finish.reason != "cancelled" for finish in outputs.finished)
        )
        self._computed_tokens = outputs.stats["computed_tokens"]
        with self._lock:
            if has_progress:
                self._last_progress_at = time.monotonic()
            self._num_calls -= len(outputs.replies)
            if outputs.state:
                self._is_halted = outputs.state.is_halted
            for request in filter(_num_sequences, finished):  # one with no sequences was never counted
                size = _num_sequences(request)
                self.num_sequences -= size
                self._group_sizes[request.group_id] -= size
                if not self._group_sizes[request.group_id]:
                    del self._group_sizes[request.group_id]

    def _is_idle(self) -> bool:
        return not self._num_calls and (self._is_halted or not self.num_sequences)

    def _start_clock(self) -> None:
        if self._is_idle():
            self._last_progress_at = time.monotonic()


def _num_sequences(request: Request | ScoreRequest) -> int:
    return 1 if isinstance(request, Request) else len(request.context_of)
