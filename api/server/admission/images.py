"""Bounds the memory of the images of all requests. A file of a few bytes can take tens of megabytes once it is read."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Protocol, TypeVar

from logitrt.api.server import limits
from logitrt.utils import resources
from logitrt.utils.cancellation import run_in_thread

_MAX_READERS = 8


class HasImages(Protocol):
    @property
    def image_sizes(self) -> Mapping[bytes, int]:
        """The bytes that each different image takes, by its digest."""


Job = TypeVar("Job", bound=HasImages)


class ImageAdmission:
    """A request with images waits, unread, until others have left room. One with only text never comes here."""

    def __init__(self) -> None:
        # Reading leaves the engine most of the cores.
        self._readers = asyncio.Semaphore(min(_MAX_READERS, max(2, resources.thread_count() // 2)))
        self._has_room = asyncio.Event()
        self._has_room.set()
        self._ref_counts: Counter[bytes] = Counter()
        self._num_bytes = 0

    async def prepare(self, make_job: Callable[[], Job], cleanup: ExitStack) -> Job:
        """The job's images count until `cleanup` closes."""
        async with self._readers:
            await self._has_room.wait()
            job = await run_in_thread(make_job)
        sizes = job.image_sizes
        self._count(sizes, 1)
        cleanup.callback(self._count, sizes, -1)
        return job

    def _count(self, sizes: Mapping[bytes, int], change: int) -> None:
        for digest, num_bytes in sizes.items():
            if not self._ref_counts[digest]:
                self._num_bytes += num_bytes
            self._ref_counts[digest] += change
            if not self._ref_counts[digest]:
                self._num_bytes -= num_bytes
                del self._ref_counts[digest]
        if self._num_bytes < limits.MAX_HELD_IMAGE_BYTES:
            self._has_room.set()
        else:
            self._has_room.clear()
