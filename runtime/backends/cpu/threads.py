"""Spreads the independent parts of a step over the cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from logitrt.utils import resources

Part = TypeVar("Part")
Result = TypeVar("Result")


class StepThreads:
    def __init__(self) -> None:
        self.count = resources.thread_count()
        self._pool = ThreadPoolExecutor(self.count, "logitrt-step")

    def map(self, function: Callable[[Part], Result], parts: Sequence[Part]) -> list[Result]:
        futures = []
        for part in parts:
            try:
                futures.append(self._pool.submit(function, part))
            except RuntimeError:  # a pool takes no work once the main thread has ended, but other threads still may
                break
        rest = [function(part) for part in parts[len(futures) :]]
        return [future.result() for future in futures] + rest

    def close(self) -> None:
        self._pool.shutdown()
