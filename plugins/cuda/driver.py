"""The calls into the CUDA driver, apart from those of `virtual_memory.py`.

`cuda.core` could replace these wrappers, but that change has to be checked on a GPU first.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from logitrt.plugins.cuda.array import DeviceArray, Shape, as_shape, size_in_bytes
from logitrt.plugins.cuda.device import Event, Graph
from logitrt.plugins.cuda.kernel import Kernel, KernelSpec, PackedArguments
from logitrt.plugins.cuda.nvrtc import compile_kernels
from logitrt.plugins.cuda.source import Defines
from logitrt.plugins.cuda.status import CudaError, call
from logitrt.plugins.cuda.virtual_memory import VirtualMemory
from logitrt.utils.arrays import Array

OLDEST_ARCHITECTURE = 80  # bf16 tensor cores and cp.async
OLDEST_DRIVER = 13000
_IMPORTING_PID = os.getpid()


class CudaForkError(CudaError):
    """CUDA was initialised in the process that this one was forked from."""


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: int  # 90 for compute capability 9.0
    memory: int  # in bytes
    multiprocessors: int
    driver: int  # 13010 for CUDA 13.1

    @property
    def driver_text(self) -> str:
        return f"{self.driver // 1000}.{self.driver % 1000 // 10}"

    @property
    def unavailable_reason(self) -> str | None:
        if self.architecture < OLDEST_ARCHITECTURE:
            return f"{self.name} has compute capability {self.architecture / 10}, and 8.0 (Ampere) is the least"
        if self.driver < OLDEST_DRIVER:
            return f"the NVIDIA driver supports CUDA {self.driver_text}; install one for CUDA 13 (580 or later)"
        return None


def has_driver() -> bool:
    """Answers without cuda-python, so that a base install can tell that a GPU is going unused."""
    for library in ("libcuda.so.1", "nvcuda.dll"):
        try:
            ctypes.CDLL(library)
        except OSError:
            continue
        return True
    return False


def find_gpu() -> Gpu:
    """The first visible GPU. Raises `CudaError` with the reason if there is none to use."""
    if not has_driver():
        raise CudaError("no NVIDIA GPU driver was found")
    try:
        from cuda.bindings import driver
    except ImportError:
        raise CudaError("cuda-python is not installed; install logitrt's `rtx` extra") from None
    try:
        call(driver.cuInit, 0)
        device = call(driver.cuDeviceGet, 0)
    except RuntimeError as error:
        if os.getpid() != _IMPORTING_PID and "CUDA_ERROR_NOT_INITIALIZED" in str(error):
            raise CudaForkError("CUDA was initialised before this process was forked, so it cannot use a GPU") from None
        raise CudaError(f"no NVIDIA GPU is visible ({error})") from None

    def attribute(name: str) -> int:
        code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(driver.cuDeviceGetAttribute, code, device))

    return Gpu(
        name=call(driver.cuDeviceGetName, 256, device).split(b"\0")[0].decode(),
        architecture=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
        memory=call(driver.cuDeviceTotalMem, device),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        driver=call(driver.cuDriverGetVersion),
    )


def _has_gpu() -> bool:
    try:
        find_gpu()
    except CudaError:
        return False
    return True


@contextmanager
def keeping_current_context() -> Iterator[None]:
    """On exit, restores the thread's CUDA context, or its lack of one. That context decides torch's current device."""
    if not _has_gpu():
        yield
        return
    from cuda.bindings import driver

    context = call(driver.cuCtxGetCurrent)
    try:
        yield
    finally:
        driver.cuCtxSetCurrent(context)


class _CudaGraph:
    def __init__(self, driver: Any, executable: Any, stream: Any) -> None:
        self._driver = driver
        self._executable = executable
        self._stream = stream

    def replay(self) -> None:
        call(self._driver.cuGraphLaunch, self._executable, self._stream)

    def close(self) -> None:
        if self._executable is not None:
            self._driver.cuGraphExecDestroy(self._executable)
        self._executable = None


class _CudaEvent:
    """After `synchronize`, its handle goes back to `spare_handles` for the next event to use."""

    def __init__(self, driver: Any, handle: Any, spare_handles: list[Any]) -> None:
        self._driver = driver
        self._handle = handle
        self._spare_handles = spare_handles

    def synchronize(self) -> None:
        call(self._driver.cuEventSynchronize, self._handle)
        self._spare_handles.append(self._handle)


class CudaDevice:
    """A `Device` on the first visible GPU, in the primary context that TensorRT, cuBLAS and torch also use."""

    def __init__(self) -> None:
        self.gpu = find_gpu()
        self.multiprocessors = self.gpu.multiprocessors
        from cuda.bindings import driver

        self._driver = driver
        self._resources = ExitStack()
        self._modules: dict[object, Any] = {}
        self._spare_events: list[Any] = []
        device = call(driver.cuDeviceGet, 0)
        self._context = call(driver.cuDevicePrimaryCtxRetain, device)
        self._resources.callback(driver.cuDevicePrimaryCtxRelease, device)
        self.activate()
        non_blocking = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self._stream = self._own(call(driver.cuStreamCreate, non_blocking), driver.cuStreamDestroy)
        self.stream = int(self._stream)
        self._side_stream = self._own(call(driver.cuStreamCreate, non_blocking), driver.cuStreamDestroy)
        self._fork_event = self._new_event()
        self.virtual_memory: VirtualMemory | None = None
        can_map = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        if call(driver.cuDeviceGetAttribute, can_map, device):
            self.virtual_memory = VirtualMemory(driver)
            self.on_close(self.virtual_memory.close)

    def _own(self, handle: Any, release: Callable[[Any], object]) -> Any:
        """Returns `handle`, which `close` will release."""
        self._resources.callback(release, handle)
        return handle

    def on_close(self, release: Callable[[], object]) -> None:
        """`close` calls `release` after the last launch has ended, while the context still exists."""
        self._resources.callback(release)

    def activate(self) -> None:
        call(self._driver.cuCtxSetCurrent, self._context)

    def free_memory(self) -> int:
        free, _total = call(self._driver.cuMemGetInfo)
        return int(free)

    def allocate(self, shape: Shape, dtype: DTypeLike) -> DeviceArray:
        size = size_in_bytes(shape, dtype)
        if self.virtual_memory is None or size < self.virtual_memory.granularity:  # the driver packs small ones
            return self._allocate(shape, dtype, self._resources)
        with self._explaining_failure(size):
            memory = self.virtual_memory.allocate(size)
        self.zero(memory)
        return memory.view(shape, dtype)

    @contextmanager
    def temporary(self, shape: Shape, dtype: DTypeLike) -> Iterator[DeviceArray]:
        """Like `allocate`, but the array is freed on exit, once the work enqueued so far has run."""
        with ExitStack() as owner:
            array = self._allocate(shape, dtype, owner)
            owner.callback(self._driver.cuStreamSynchronize, self._stream)
            yield array

    def _allocate(self, shape: Shape, dtype: DTypeLike, owner: ExitStack) -> DeviceArray:
        size = max(size_in_bytes(shape, dtype), 1)  # the driver refuses zero bytes
        with self._explaining_failure(size):
            address = call(self._driver.cuMemAlloc, size)
        owner.callback(self._driver.cuMemFree, address)
        array = DeviceArray(int(address), as_shape(shape), np.dtype(dtype))
        self.zero(array)
        return array

    @contextmanager
    def _explaining_failure(self, size: int) -> Iterator[None]:
        try:
            yield
        except CudaError as error:
            raise CudaError(
                f"cannot allocate {size / 2**20:,.0f} MiB on {self.gpu.name} ({error}); free some of its memory, "
                "or lower max_num_tokens, max_batch_size or free_gpu_memory_fraction"
            ) from None

    def zero(self, target: DeviceArray) -> None:
        if target.nbytes:
            call(self._driver.cuMemsetD8Async, target.address, 0, target.nbytes, self._stream)

    def allocate_pinned(self, num_words: int) -> Array:
        address = self._own(call(self._driver.cuMemHostAlloc, 4 * num_words, 0), self._driver.cuMemFreeHost)
        return np.ctypeslib.as_array((ctypes.c_int32 * num_words).from_address(int(address)))

    def upload(self, target: DeviceArray, source: Array) -> None:
        call(self._driver.cuMemcpyHtoDAsync, target.address, source.ctypes.data, source.nbytes, self._stream)

    def download(self, target: Array, source: DeviceArray) -> None:
        call(self._driver.cuMemcpyDtoHAsync, target.ctypes.data, source.address, target.nbytes, self._stream)

    def load_kernel(self, spec: KernelSpec, defines: Defines, shared_bytes: int = 0) -> Kernel:
        driver = self._driver
        variant = (spec.source, tuple(defines.items()))
        if variant not in self._modules:
            cubin = compile_kernels(spec.source, defines, self.gpu.architecture)
            self._modules[variant] = self._own(call(driver.cuModuleLoadData, cubin), driver.cuModuleUnload)
        function = call(driver.cuModuleGetFunction, self._modules[variant], spec.name.encode())
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(driver.cuFuncSetAttribute, function, limit, shared_bytes)

        def enqueue(grid: int, block: int, packed: PackedArguments, stream: int | None) -> None:
            handle = self._stream if stream is None else driver.CUstream(stream)
            call(driver.cuLaunchKernel, function, grid, 1, 1, block, 1, 1, shared_bytes, handle, packed.address, 0)

        return Kernel(spec, defines, enqueue)

    def capture(self, enqueue: Callable[[], None]) -> Graph:
        driver = self._driver
        recording = self._record(enqueue)
        try:
            executable = call(driver.cuGraphInstantiate, recording, 0)
        finally:
            driver.cuGraphDestroy(recording)
        graph = _CudaGraph(driver, executable, self._stream)
        self.on_close(graph.close)
        # Otherwise the first replay would upload it, and take that time and memory while requests are running.
        call(driver.cuGraphUpload, executable, self._stream)
        self.synchronize()
        return graph

    def _record(self, enqueue: Callable[[], None]) -> Any:
        driver = self._driver
        # Thread-local, so that most of the user's own CUDA calls in other threads do not spoil the capture.
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        call(driver.cuStreamBeginCapture, self._stream, mode)
        try:
            enqueue()
        except BaseException as error:
            status, recording = driver.cuStreamEndCapture(self._stream)
            if status.value == 0:
                driver.cuGraphDestroy(recording)
            elif isinstance(error, Exception):
                # Each library reports a spoiled capture with an exception of its own.
                raise CudaError(f"the capture failed with {status.name} ({error})") from error
            raise
        return call(driver.cuStreamEndCapture, self._stream)

    @contextmanager
    def fork(self) -> Iterator[int]:
        self._order(self._stream, self._side_stream)
        try:
            yield int(self._side_stream)
        finally:
            self._order(self._side_stream, self._stream)

    def _order(self, first: Any, then: Any) -> None:
        """Makes later work on the stream `then` wait for what `first` holds now."""
        call(self._driver.cuEventRecord, self._fork_event, first)
        call(self._driver.cuStreamWaitEvent, then, self._fork_event, 0)

    def _new_event(self) -> Any:
        untimed = self._driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value
        return self._own(call(self._driver.cuEventCreate, untimed), self._driver.cuEventDestroy)

    def record_event(self) -> Event:
        driver = self._driver
        handle = self._spare_events.pop() if self._spare_events else self._new_event()
        call(driver.cuEventRecord, handle, self._stream)
        return _CudaEvent(driver, handle, self._spare_events)

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def synchronize_all_streams(self) -> None:
        call(self._driver.cuCtxSynchronize)

    def close(self) -> None:
        # Statuses are ignored. After a device fault every call fails, but the rest must still be released.
        self._driver.cuCtxSetCurrent(self._context)
        self._driver.cuStreamSynchronize(self._stream)
        self._resources.close()
