"""Device memory that can be given back while its addresses are kept, since CUDA graphs and plans hold them."""

from typing import Any

import numpy as np

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.status import call
from logitrt.utils.arrays import round_up


class VirtualMemory:
    """The ranges of the first visible GPU. `driver` is cuda-python's module."""

    def __init__(self, driver: Any) -> None:
        self.ranges: list[DeviceArray] = []  # each is an array of bytes
        self._mapped: set[DeviceArray] = set()
        self._driver = driver
        on_device = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = on_device
        self._properties.location.id = 0
        self._access = driver.CUmemAccessDesc()
        self._access.location.type = on_device
        self._access.location.id = 0
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        smallest = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self.granularity = int(call(driver.cuMemGetAllocationGranularity, self._properties, smallest))

    def allocate(self, num_bytes: int) -> DeviceArray:
        """A mapped range of at least `num_bytes`, with any contents. It lives until `close`."""
        size = round_up(num_bytes, self.granularity)
        address = call(self._driver.cuMemAddressReserve, size, 0, 0, 0)
        memory = DeviceArray(int(address), (size,), np.dtype(np.uint8))
        try:
            self.map(memory)
        except BaseException:
            self._driver.cuMemAddressFree(memory.address, size)
            raise
        self.ranges.append(memory)
        return memory

    def is_mapped(self, memory: DeviceArray) -> bool:
        return memory in self._mapped

    def map(self, memory: DeviceArray) -> None:
        """Puts new memory, with any contents, behind one of `ranges`."""
        driver = self._driver
        handle = call(driver.cuMemCreate, memory.nbytes, self._properties, 0)
        try:
            call(driver.cuMemMap, memory.address, memory.nbytes, 0, handle, 0)
        finally:
            driver.cuMemRelease(handle)  # the mapping keeps the memory, so unmapping it is enough to free it
        try:
            call(driver.cuMemSetAccess, memory.address, memory.nbytes, [self._access], 1)
        except BaseException:
            driver.cuMemUnmap(memory.address, memory.nbytes)
            raise
        self._mapped.add(memory)

    def unmap(self, memory: DeviceArray) -> None:
        """The driver does not wait, so all work on `memory` must have ended."""
        call(self._driver.cuMemUnmap, memory.address, memory.nbytes)
        self._mapped.remove(memory)

    def close(self) -> None:
        for memory in self.ranges:
            if memory in self._mapped:
                self._driver.cuMemUnmap(memory.address, memory.nbytes)
            self._driver.cuMemAddressFree(memory.address, memory.nbytes)
        self.ranges = []
        self._mapped = set()
