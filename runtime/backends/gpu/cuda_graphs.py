"""CUDA graphs. Steps are padded to a few sizes, and a graph for each size is captured at load."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from logitrt.build.graphs.tensorrt import MAX_PLAN_ROWS
from logitrt.plugins.cuda.device import Device, Graph

logger = logging.getLogger("logitrt")


class Buckets:
    """The sizes that steps are padded to.

    Up to `MAX_PLAN_ROWS`, TensorRT compiles for each size, so there are only two sizes for each doubling.
    A larger step runs as pieces of those sizes. A size then costs only its graph, so there are four for each doubling.
    """

    def __init__(self, largest: int) -> None:
        sizes = [1, 16, 32, 64, 128]
        while sizes[-1] < largest:
            start = sizes[-1]
            stride = start // 2 if start < MAX_PLAN_ROWS else start // 4
            sizes += range(start + stride, 2 * start + 1, stride)
        self.sizes = [size for size in sizes if size < largest] + [largest]

    def fit(self, rows: int) -> int:
        """The smallest size that holds `rows`."""
        return self.sizes[bisect_left(self.sizes, rows)]

    def up_to(self, rows: int) -> list[int]:
        """The sizes that `fit` can give for at most `rows`."""
        return self.sizes[: bisect_left(self.sizes, rows) + 1]


class CudaGraphRunner:
    """Runs `enqueue` for a size. It replays that size's graph if `capture` made one, and otherwise runs eagerly."""

    def __init__(
        self,
        device: Device,
        enqueue: Callable[[int], None],
        enabled: bool,
        enqueue_adapted: Callable[[int], None] | None = None,
    ) -> None:
        """With `enqueue_adapted`, each size has a second graph. So a step with no adapter pays nothing for them."""
        self._device = device
        self._enqueues = {False: enqueue}
        if enqueue_adapted:
            self._enqueues[True] = enqueue_adapted
        self._enabled = enabled
        self._graphs: dict[tuple[int, bool], Graph] = {}

    def __call__(self, size: int, adapted: bool = False) -> None:
        if graph := self._graphs.get((size, adapted)):
            graph.replay()
        else:
            self._enqueues[adapted](size)

    def capture(self, sizes: Sequence[int]) -> None:
        """Each size's TensorRT plans must have run once, because they compile in their first run."""
        for (size, adapted), error in self._capture(sizes).items():
            self._enqueues[adapted](size)  # if it fails without a capture too, that should stop the load
            self._device.synchronize()
            steps = f"steps of {size} rows with adapters" if adapted else f"steps of {size} rows"
            logger.warning("%s will run without a CUDA graph, which is slower: %s", steps, error)

    def free_memory_after_capture(self, sizes: Sequence[int]) -> int:
        """What the device would have free with these graphs in place. None of them is kept."""
        self._capture(sizes)
        free = self._device.free_memory()
        for graph in self._graphs.values():
            graph.close()
        self._graphs.clear()
        return free

    def _capture(self, sizes: Sequence[int]) -> dict[tuple[int, bool], RuntimeError]:
        """Returns the failures. Another thread that synchronises the whole device is enough to cause one."""
        failures: dict[tuple[int, bool], RuntimeError] = {}
        if not self._enabled:
            return failures
        self._device.synchronize()
        for adapted, size in product(self._enqueues, sizes):
            try:
                self._graphs[size, adapted] = self._device.capture(partial(self._enqueues[adapted], size))
            except RuntimeError as error:
                failures[size, adapted] = error
        return failures
