"""What kernel launchers and the GPU executor need from a device. `driver.CudaDevice` is the real one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from logitrt.plugins.cuda.array import DeviceArray, Shape
from logitrt.plugins.cuda.kernel import Kernel, KernelSpec
from logitrt.plugins.cuda.source import Defines
from logitrt.plugins.cuda.virtual_memory import VirtualMemory
from logitrt.utils.arrays import Array


class Graph(Protocol):
    def replay(self) -> None:
        """Enqueues the captured work."""

    def close(self) -> None:
        """Frees the graph now. Otherwise it is freed when the device closes."""


class Event(Protocol):
    def synchronize(self) -> None:
        """Waits for the work that was enqueued before the event was recorded. Call it only once."""


class Device(Protocol):
    """One stream of work. Copies, kernels and graphs are asynchronous, and run in the order they were enqueued."""

    multiprocessors: int
    virtual_memory: VirtualMemory | None  # holds the large arrays of `allocate`, if the driver can

    def activate(self) -> None:
        """Makes the device usable from the calling thread."""

    def free_memory(self) -> int:
        """In bytes."""

    def allocate(self, shape: Shape, dtype: DTypeLike) -> DeviceArray:
        """An array of zeros, which lives until `close`."""

    def zero(self, target: DeviceArray) -> None:
        """Enqueues filling it with zeros."""

    def allocate_pinned(self, num_words: int) -> Array:
        """int32 host memory, which the device can copy to and from without stalling the host."""

    def upload(self, target: DeviceArray, source: Array) -> None:
        """Enqueues a copy to the start of `target`. `source` must stay alive and unchanged until it has run."""

    def download(self, target: Array, source: DeviceArray) -> None:
        """Enqueues a copy that fills `target` from the start of `source`."""

    def load_kernel(self, spec: KernelSpec, defines: Defines, shared_bytes: int = 0) -> Kernel:
        """Compiles the variant if need be. Each block of a launch gets `shared_bytes` of dynamic shared memory."""

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        """Records what `enqueue` launches, without running it. After a `RuntimeError` the stream is usable again."""

    def fork(self) -> AbstractContextManager[int]:
        """A second stream, for kernels that may run beside this one's until the context ends. It can be captured."""

    def record_event(self) -> Event: ...

    def synchronize(self) -> None:
        """Waits for everything that has been enqueued on this stream."""

    def synchronize_all_streams(self) -> None:
        """Waits for all work on the GPU, including that of other libraries such as torch."""

    def close(self) -> None: ...


def write(device: Device, target: DeviceArray, source: Array) -> None:
    """Copies `source` to the start of `target`, and waits for the copy."""
    if source.dtype != target.dtype or source.size > target.size:
        raise ValueError(
            f"cannot write {source.dtype} {source.shape} to a DeviceArray of {target.dtype} {target.shape}"
        )
    contiguous = np.ascontiguousarray(source)
    device.upload(target, contiguous)
    device.synchronize()


def to_device(device: Device, source: Array) -> DeviceArray:
    target = device.allocate(source.shape, source.dtype)
    write(device, target, source)
    return target


def to_host(device: Device, source: DeviceArray) -> Array:
    """Waits for the work that has been enqueued, and returns a copy of `source`."""
    target = np.empty(source.shape, source.dtype)
    device.download(target, source)
    device.synchronize()
    return target
