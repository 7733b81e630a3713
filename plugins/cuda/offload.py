"""Moves a device's memory to the host and back, at the same addresses."""

from collections.abc import Iterable

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device, to_host, write
from logitrt.plugins.cuda.status import CudaMemoryError
from logitrt.plugins.cuda.virtual_memory import VirtualMemory
from logitrt.utils.arrays import Array


class Offloader:
    """Allocations too small to have a range of their own stay on the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._host_copies: dict[DeviceArray, Array] = {}  # by range

    @property
    def _memory(self) -> VirtualMemory:
        if self._device.virtual_memory is None:
            raise ValueError("this GPU's driver has no virtual memory management, which sleep needs")
        return self._device.virtual_memory

    def _ranges_of(self, allocations: Iterable[DeviceArray]) -> list[DeviceArray]:
        addresses = {allocation.address for allocation in allocations}
        return [each for each in self._memory.ranges if each.address in addresses]

    def offload(self, *, discard: Iterable[DeviceArray]) -> None:
        """Frees every range. The allocations in `discard` come back as zeros, and the others as they are.

        If the host has no room for the copies, it raises `MemoryError` and frees nothing.
        """
        memory = self._memory
        discarded = self._ranges_of(discard)
        mapped = [each for each in memory.ranges if memory.is_mapped(each)]
        self._device.synchronize()
        self._host_copies |= {each: to_host(self._device, each) for each in mapped if each not in discarded}
        for each in discarded:
            self._host_copies.pop(each, None)
        for each in mapped:
            memory.unmap(each)

    def restore(self, allocations: Iterable[DeviceArray] | None = None) -> None:
        """Brings back those allocations, or all. If they do not fit, it raises `MemoryError` and brings back none."""
        memory = self._device.virtual_memory
        if memory is None:
            return
        wanted = memory.ranges if allocations is None else self._ranges_of(allocations)
        missing = [each for each in wanted if not memory.is_mapped(each)]
        try:
            for each in missing:
                memory.map(each)
        except CudaMemoryError:
            for each in filter(memory.is_mapped, missing):
                memory.unmap(each)
            needed_mib = sum(each.nbytes for each in missing) / 2**20
            free_mib = self._device.free_memory() / 2**20
            raise MemoryError(
                f"the engine needs {needed_mib:,.0f} MiB of the GPU's memory back, and {free_mib:,.0f} MiB are free; "
                "free some, as with torch.cuda.empty_cache(), and try again"
            ) from None
        for each in missing:
            if each in self._host_copies:
                write(self._device, each, self._host_copies.pop(each))
            else:
                self._device.zero(each)
        self._device.synchronize()

    def close(self) -> None:
        self._host_copies.clear()
