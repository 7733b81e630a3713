"""The CUDA driver's virtual memory calls, on the host's heap. The types of their arguments are cuda-python's own."""

import ctypes
import itertools

from cuda.bindings import driver

_libc = ctypes.CDLL(None)  # the process's own allocator, which is AddressSanitizer's when that is loaded
_OK = driver.CUresult.CUDA_SUCCESS
_GARBAGE = 0xFF  # NaN in every float type


class EmulatedMemoryCalls:
    def __init__(self, device):
        self._device = device
        self._new_handles = itertools.count(1)
        self._handles = {}  # the size of each
        self._reserved = {}  # sizes by address
        self._mapped = set()

    def __getattr__(self, name):
        assert name.startswith("CU"), f"{name} is not emulated"
        return getattr(driver, name)

    def cuMemGetAllocationGranularity(self, properties, option):
        return _OK, 1  # so that AddressSanitizer sees where each array ends

    def cuMemAddressReserve(self, size, alignment, wanted_address, flags):
        address = ctypes.c_void_p()
        assert _libc.posix_memalign(ctypes.byref(address), ctypes.c_size_t(256), ctypes.c_size_t(size)) == 0
        self._reserved[address.value] = size
        return _OK, driver.CUdeviceptr(address.value)

    def cuMemAddressFree(self, address, size):
        assert address not in self._mapped
        assert self._reserved.pop(address) == size
        _libc.free(ctypes.c_void_p(address))
        return (_OK,)

    def cuMemCreate(self, size, properties, flags):
        assert properties.location.type == driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        if self._device.is_memory_bounded and size > self._device.free_memory():
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        handle = next(self._new_handles)
        self._handles[handle] = size
        self._device.allocated += size
        return _OK, handle

    def cuMemMap(self, address, size, offset, handle, flags):
        assert address not in self._mapped
        assert self._reserved[address] == self._handles[handle] == size
        self._mapped.add(address)
        self._device.allocated += size  # it outlives the handle
        return (_OK,)

    def cuMemRelease(self, handle):
        self._device.allocated -= self._handles.pop(handle)
        return (_OK,)

    def cuMemSetAccess(self, address, size, descriptions, count):
        (description,) = descriptions
        assert description.flags == driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        assert address in self._mapped
        self._device.allocations.append((address, address + size))
        return (_OK,)

    def cuMemUnmap(self, address, size):
        assert self._device.is_idle, "the driver does not wait for work that uses this memory"
        assert self._reserved[address] == size
        self._mapped.remove(address)
        self._device.allocations.remove((address, address + size))
        self._device.allocated -= size
        ctypes.memset(address, _GARBAGE, size)
        return (_OK,)
