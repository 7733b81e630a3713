"""Work padded to a few sizes, each captured once as a CUDA graph."""

from bisect import bisect_left
from collections.abc import Callable

from logitrt.plugins.device import Device


class Buckets:
    """TensorRT compiles for each new size, so there are few: finer only where padding costs real time."""

    def __init__(self, largest: int) -> None:
        sizes = [1, 16, 32, 64, 128]
        while sizes[-1] < largest:
            sizes += [sizes[-1] * 3 // 2, sizes[-1] * 2]
        self.sizes = [*(size for size in sizes if size < largest), largest]

    def fit(self, rows: int) -> int:
        return self.sizes[bisect_left(self.sizes, rows)]


class Graphed:
    def __init__(self, device: Device, enqueue: Callable[[int], None], enabled: bool) -> None:
        self._device, self._enqueue, self._enabled = device, enqueue, enabled
        self._graphs: dict[int, Callable[[], None]] = {}

    def __call__(self, bucket: int) -> None:
        if graph := self._graphs.get(bucket):
            graph()
            return
        # TensorRT must run a size once before it can be captured. That run does this call's work: capturing does none.
        self._enqueue(bucket)
        if self._enabled:
            self._device.mark()()
            self._graphs[bucket] = self._device.capture(lambda: self._enqueue(bucket))
