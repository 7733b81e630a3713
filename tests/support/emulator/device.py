"""A `Device` whose kernels are the real .cu files, compiled for the host.

Like a GPU, it runs nothing until somebody waits. So reusing a buffer too early, or reading a result too soon, fails.
"""

import ctypes
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np

from logitrt.plugins.cuda.array import DeviceArray, as_shape, size_in_bytes
from logitrt.plugins.cuda.driver import Gpu
from logitrt.plugins.cuda.kernel import Kernel
from logitrt.plugins.cuda.virtual_memory import VirtualMemory
from support.emulator.compiler import load_library
from support.emulator.virtual_memory import EmulatedMemoryCalls

_one_grid_at_a_time = threading.Lock()
_libc = ctypes.CDLL(None)  # the process's own allocator, which is AddressSanitizer's when that is loaded


def host_view(array):
    """A NumPy view of a `DeviceArray`, whose memory is the host's here."""
    memory = (ctypes.c_char * array.nbytes).from_address(array.address)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


def host_view_at(address, shape, dtype):
    """The same for a bare address, as TensorRT is given."""
    return host_view(DeviceArray(address, tuple(shape), np.dtype(dtype)))


class EmulatedGraph:
    def __init__(self, device, operations):
        self._device = device
        self._operations = operations
        device.allocated += device.graph_bytes

    def replay(self):
        self._device.graph_launches += 1
        for operation in self._operations:
            self._device.enqueue(operation)

    def close(self):
        self._device.allocated -= self._device.graph_bytes
        self._operations = None


class EmulatedDevice:
    gpu = Gpu("Emulator", architecture=90, memory=2**28, multiprocessors=2, driver=13000)
    multiprocessors = 2
    stream = 7
    side_stream = 8
    graph_bytes = 0  # how much free memory each graph takes
    is_memory_bounded = False  # whether mapping more than is free fails

    def __init__(self):
        self.allocations = []  # the start and end of each
        self.allocated = 0
        self.graph_launches = 0
        self.trace = None  # if this is a list, it gets the name, start and end of each operation
        self._pinned = []
        self._on_close = []
        self._queue = deque()
        self._captured = None
        self._forked = None
        self._num_enqueued = 0
        self._num_done = 0
        self.virtual_memory = VirtualMemory(EmulatedMemoryCalls(self))

    @property
    def is_idle(self):
        return not self._queue

    @property
    def is_capturing(self):
        return self._captured is not None

    @property
    def holds_resources(self):
        return bool(self._on_close or self.virtual_memory.ranges)

    def enqueue(self, operation):
        if self.is_capturing:
            self._captured.append(operation)
        else:
            self._queue.append(operation)
            self._num_enqueued += 1

    def _forbid_while_capturing(self):
        assert not self.is_capturing, "CUDA does not allow this during a capture"

    def activate(self):
        pass

    def on_close(self, release):
        self._on_close.append(release)

    def free_memory(self):
        return self.gpu.memory - self.allocated

    def allocate(self, shape, dtype):
        self._forbid_while_capturing()
        memory = self.virtual_memory.allocate(max(size_in_bytes(shape, dtype), 1))
        ctypes.memset(memory.address, 0, memory.nbytes)
        return memory.view(shape, dtype)

    def zero(self, target):
        self.check_range(target.address, target.nbytes)
        self.enqueue(lambda: ctypes.memset(target.address, 0, target.nbytes))

    def _allocate_from_heap(self, shape, dtype):
        self._forbid_while_capturing()
        size = size_in_bytes(shape, dtype)
        address = ctypes.c_void_p()
        assert _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(256), ctypes.c_size_t(max(size, 1))) == 0
        ctypes.memset(address, 0, size)
        self._on_close.append(partial(_libc.free, address))
        self.allocations.append((address.value, address.value + size))
        self.allocated += size
        return DeviceArray(address.value, as_shape(shape), np.dtype(dtype))

    @contextmanager
    def temporary(self, shape, dtype):
        array = self._allocate_from_heap(shape, dtype)
        yield array
        self.synchronize()
        self.allocations.remove((array.address, array.address + array.nbytes))
        self.allocated -= array.nbytes

    def check_range(self, address, size):
        assert any(start <= address and address + size <= end for start, end in self.allocations), "out of bounds"

    def _check_copy(self, on_device, on_host):
        assert on_host.flags.c_contiguous
        assert on_host.dtype == on_device.dtype
        assert on_host.nbytes <= on_device.nbytes
        self.check_range(on_device.address, on_host.nbytes)

    def allocate_pinned(self, num_words):
        self._pinned.append(np.empty(num_words, np.int32))
        return self._pinned[-1]

    def upload(self, target, source):
        self._forbid_while_capturing()
        self._check_copy(target, source)
        self.enqueue(lambda: ctypes.memmove(target.address, source.ctypes.data, source.nbytes))

    def download(self, target, source):
        self._check_copy(source, target)
        self.enqueue(lambda: ctypes.memmove(target.ctypes.data, source.address, target.nbytes))

    def load_kernel(self, spec, defines, shared_bytes=0):
        self._forbid_while_capturing()
        function = getattr(load_library(spec.source, tuple(defines.items())), f"launch_{spec.name}")

        def enqueue(grid, block, packed, stream):
            assert stream in (None, self.stream, self.side_stream)

            def run():
                with _one_grid_at_a_time:
                    function(grid, block, shared_bytes, ctypes.c_void_p(packed.address))

            run.__qualname__ = spec.name
            if stream == self.side_stream:
                self._forked.append(run)
            else:
                self.enqueue(run)

        return Kernel(spec, defines, enqueue)

    def capture(self, enqueue):
        self._captured = []
        try:
            enqueue()
            return EmulatedGraph(self, self._captured)
        finally:
            self._captured = None

    @contextmanager
    def fork(self):
        """The side stream's kernels run as late as they may, so a missing wait for them gives wrong values."""
        self._forked = forked = []
        try:
            yield self.side_stream
        finally:
            self._forked = None
            for operation in forked:
                self.enqueue(operation)

    def record_event(self):
        self._forbid_while_capturing()
        return SimpleNamespace(synchronize=partial(self._run_until, self._num_enqueued))

    def _run_until(self, num_operations):
        while self._num_done < num_operations:
            self._num_done += 1
            operation = self._queue.popleft()
            start = time.perf_counter()
            operation()
            if self.trace is not None:
                name = operation.__qualname__.partition(".<")[0]
                self.trace.append((name, start, time.perf_counter()))

    def synchronize(self):
        self.record_event().synchronize()

    def synchronize_all_streams(self):
        self.synchronize()

    def close(self):
        self._queue.clear()
        while self._on_close:
            self._on_close.pop()()
        self.virtual_memory.close()
