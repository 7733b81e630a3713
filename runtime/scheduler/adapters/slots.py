"""Decides which adapter is in each of the executor's slots, and who waits for one.

A slot is held by the sequences that run with its adapter. One that nobody holds keeps its adapter until another needs
it, least recently used first. When all are held, groups wait in line, and the first of them reserves a slot. No new
sequence starts on that slot, so it comes free however many requests for its adapter keep arriving.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from logitrt.plugins.lora.adapter import NO_ADAPTER, Adapter, StepAdapters
from logitrt.runtime.scheduler.turns import Group
from logitrt.utils.arrays import Array

Waiter: TypeAlias = Group[Any]  # it waits for a slot for whichever request is its first


class AdapterSlots:
    """It keeps only digests, so an adapter's arrays are freed with the last request that has them."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self.clear()

    def clear(self) -> None:
        """For when the executor's slots cannot be trusted. None may be held."""
        self._slot_of: dict[str, int] = {}  # by digest
        self._loaded: list[str | None] = [None] * self._num_slots  # the digests that the executor has
        self._last_steps = np.zeros(self._num_slots, np.int64)  # the number of the latest step that used each
        self._num_holders: list[int] = [0] * self._num_slots
        self._line: dict[Waiter, None] = {}  # those who wait for a slot, longest first
        self._reserved: int | None = None  # for the first in line

    @property
    def is_used(self) -> bool:
        """Whether any slot has been given out."""
        return bool(self._slot_of)

    @property
    def is_awaited(self) -> bool:
        return bool(self._line)

    def slot_of(self, adapter: Adapter | None) -> int:
        """Of one that is held, or was for the step that has just been scheduled."""
        return self._slot_of[adapter.digest] if adapter else NO_ADAPTER

    def hold(self, adapter: Adapter) -> None:
        """Holds once more a slot that is held."""
        self._num_holders[self.slot_of(adapter)] += 1

    def release(self, adapter: Adapter) -> None:
        """A later step may reload its slot at once, since the steps in flight still see what it held."""
        self._num_holders[self.slot_of(adapter)] -= 1

    def find(self, adapter: Adapter, waiter: Waiter) -> int | None:
        """The slot on which `waiter` could start a sequence now, if there is one."""
        is_first = next(iter(self._line), None) is waiter
        barred = None if is_first else self._reserved
        if (slot := self._slot_of.get(adapter.digest)) is not None:
            return None if slot == barred else slot
        free = [slot for slot, count in enumerate(self._num_holders) if not count and slot != barred]
        return min(free, key=self._last_steps.item, default=None)

    def take(self, adapter: Adapter, waiter: Waiter) -> None:
        """Holds the slot that `find` gives."""
        slot = self.find(adapter, waiter)
        assert slot is not None
        if adapter.digest not in self._slot_of:
            self._slot_of = {digest: other for digest, other in self._slot_of.items() if other != slot}
            self._slot_of[adapter.digest] = slot
        self.hold(adapter)
        self._leave_line([waiter])

    def join_line(self, waiter: Waiter) -> None:
        self._line[waiter] = None
        self._reserve()

    def keep_in_line(self, still_waits: Callable[[Waiter], bool]) -> None:
        """The others leave it, such as those that were cancelled."""
        self._leave_line([waiter for waiter in self._line if not still_waits(waiter)])

    def _leave_line(self, waiters: Iterable[Waiter]) -> None:
        for waiter in waiters:
            if next(iter(self._line), None) is waiter:
                self._reserved = None
            self._line.pop(waiter, None)
        self._reserve()

    def _reserve(self) -> None:
        if self._line and self._reserved is None:
            self._reserved = self._num_holders.index(min(self._num_holders))

    def for_step(self, slots: Array, prefilled: Iterable[Adapter], step_number: int) -> StepAdapters | None:
        """`slots` has one for each of the step's sequences. Only those that it prefills can need a load."""
        used = slots[slots != NO_ADAPTER]
        if not len(used):
            return None
        self._last_steps[used] = step_number
        loads = []
        for adapter in prefilled:
            slot = self.slot_of(adapter)
            if self._loaded[slot] != adapter.digest:
                self._loaded[slot] = adapter.digest
                loads.append((slot, adapter))
        return StepAdapters(slots, loads)

    def check_integrity(self, holders: Iterable[Adapter]) -> None:
        """`holders` has the adapter of each sequence that holds a slot."""
        counts = [0] * self._num_slots
        for adapter in holders:
            assert adapter.digest in self._slot_of, "a slot that is held was given to another adapter"
            counts[self.slot_of(adapter)] += 1
        assert counts == self._num_holders, "a slot's holders are miscounted"
        assert (self._reserved is not None) == bool(self._line), "a slot is reserved for nobody, or none for the first"
