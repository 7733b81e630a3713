"""The carries of the sequences that decode. They are kept in arrays, so that a decode costs no Python call."""

import numpy as np

from logitrt.plugins.batch import NO_STATE
from logitrt.runtime.kv_cache.hybrid import Carry, HybridCache
from logitrt.runtime.kv_cache.windows import NO_SLOT
from logitrt.utils.arrays import Array

_STATES_LEFT_FOR_PREFILLS = 2  # one to read, and one to write


class DecodeCarries:
    """Everything is by `req_index`."""

    def __init__(self, hybrid: HybridCache, num_rows: int) -> None:
        self._states = hybrid.states
        self._windows = hybrid.windows
        self._state_slots = np.full(num_rows, NO_STATE, np.int32)
        self._backups: dict[int, int] = {}  # the state before the latest decode, if that may yet be called off
        # The window slots that each has pinned. Position p is in column `p % window`.
        self._window = hybrid.windows.window if hybrid.windows else 1
        self._rings = np.full((num_rows, self._window), NO_SLOT, np.int32)

    def add(self, req_index: int, carry: Carry) -> None:
        """Takes over what the carry holds."""
        self._state_slots[req_index] = carry.state
        positions = np.arange(carry.position - len(carry.window), carry.position)
        self._rings[req_index, positions % self._window] = carry.window

    def remove(self, req_index: int, position: int) -> Carry:
        """`position` is the next that it would compute."""
        if self._states and req_index in self._backups:
            self._states.free(self._backups.pop(req_index))
        carry = self.carry_of(req_index, position)
        self._rings[req_index] = NO_SLOT
        return carry

    def carry_of(self, req_index: int, position: int) -> Carry:
        carry = Carry()
        carry.position = position
        carry.state = self._state_slots.item(req_index)
        if self._windows:
            oldest_first = np.roll(self._rings[req_index], -position)
            carry.window = oldest_first[oldest_first != NO_SLOT]
        return carry

    def backup_carries(self) -> list[Carry]:
        carries = [Carry() for _ in self._backups]
        for carry, slot in zip(carries, self._backups.values(), strict=True):
            carry.state = slot
        return carries

    def start_step(self, req_indices: Array, positions: Array) -> None:
        """No earlier decode can be called off now. These sequences let go of what their next one will not see."""
        if self._states:
            while self._backups:
                self._states.free(self._backups.popitem()[1])
        self._unpin_column(req_indices, positions)

    def _unpin_column(self, req_indices: Array, positions: Array) -> None:
        if self._windows and len(req_indices):
            columns = positions % self._window
            slots = self._rings[req_indices, columns]
            self._rings[req_indices, columns] = NO_SLOT
            self._windows.unpin(slots[slots != NO_SLOT])

    def back_up_state(self, req_index: int) -> bool:
        """Has its next decode write another slot than it reads. Returns False if none can be spared."""
        assert self._states
        if self._states.num_unheld <= _STATES_LEFT_FOR_PREFILLS:
            return False
        self._backups[req_index] = self._state_slots.item(req_index)
        self._state_slots[req_index] = self._states.take()
        return True

    def allocate(self, req_indices: Array, positions: Array, kv_slots: Array) -> None:
        if self._windows:
            self._rings[req_indices, positions % self._window] = self._windows.allocate(kv_slots)

    def sources_and_targets(self, req_indices: Array) -> tuple[Array, Array]:
        """Of this step's decodes."""
        targets = self._state_slots.take(req_indices)
        if not self._backups:
            return targets.copy(), targets
        sources = self._state_slots.copy()
        sources[list(self._backups)] = list(self._backups.values())
        return sources.take(req_indices), targets

    def rollback(self, req_indices: Array, positions: Array) -> None:
        """Takes back the decodes at these positions."""
        self._unpin_column(req_indices, positions)
        if self._states:
            for req_index in req_indices.tolist():
                self._states.free(self._state_slots.item(req_index))
                self._state_slots[req_index] = self._backups.pop(req_index)
