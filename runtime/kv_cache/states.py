"""The slots that hold recurrent states: those that sequences advance, and snapshots to resume from."""

from collections import OrderedDict
from collections.abc import Container, Iterable

import numpy as np

from logitrt.plugins.batch import NO_STATE
from logitrt.utils.arrays import Array

MIN_STATE_SLOTS = 2  # one for a sequence that generates, and one for a scored sequence that is cut between steps


class StateCache:
    """Each slot is free, held by a sequence, or a snapshot.

    A snapshot is the state after a token of the prefix tree, and its key is that token's K/V slot. So it is shared by
    exactly those who share the token, and it goes when the token does. Otherwise the least recently used goes first.

    The sequences of a step run in no order. So a slot that the step reads or writes is busy until `end_step`, and
    nobody else may take it. Steps do run in order, so a slot is ready for the next step as soon as one is scheduled.
    """

    def __init__(self, num_slots: int, num_kv_slots: int) -> None:
        if num_slots < MIN_STATE_SLOTS:
            raise ValueError(f"a model with recurrent layers needs {MIN_STATE_SLOTS} state slots, not {num_slots}")
        self.num_slots = num_slots
        self._by_key = np.empty(num_kv_slots, np.int32)
        self.clear()

    def clear(self) -> None:
        self._by_key.fill(NO_STATE)
        self._snapshots: OrderedDict[int, int] = OrderedDict()  # the key of each slot, least recently used first
        self._free = list(reversed(range(self.num_slots)))
        # These last for one step.
        self._busy: set[int] = set()
        self._pending: set[int] = set()  # the snapshots that it writes
        self._freed_while_busy: list[int] = []

    def end_step(self) -> None:
        self._free += self._freed_while_busy
        self._freed_while_busy.clear()
        self._busy.clear()
        self._pending.clear()

    @property
    def num_unheld(self) -> int:
        return len(self._free) + len(self._snapshots)

    @property
    def can_take(self) -> bool:
        if self._free:
            return True
        return bool(self._snapshots) and next(iter(self._snapshots)) not in self._busy

    @property
    def can_work_ahead(self) -> bool:
        """Whether more snapshots of this step would still last until the next step has read them."""
        return 3 * len(self._pending) < self.num_unheld and self.can_take

    def last_snapshot(self, kv_slots: Array) -> tuple[int, int]:
        """The last position that these tokens have a snapshot before, and its slot. Failing that, 0 and `NO_STATE`."""
        if len(kv_slots) and (slot := self._by_key.item(kv_slots.item(-1))) != NO_STATE:
            return len(kv_slots), slot
        slots = self._by_key.take(kv_slots)
        indices = (slots != NO_STATE).nonzero()[0]
        if not len(indices):
            return 0, NO_STATE
        return indices.item(-1) + 1, slots.item(indices.item(-1))

    def is_pending(self, slot: int) -> bool:
        """This step writes the snapshot, so only the next can read it."""
        return slot in self._pending

    def read(self, slot: int) -> None:
        """Notes that a sequence of this step starts from the slot."""
        assert slot not in self._pending
        if slot in self._snapshots:
            self._snapshots.move_to_end(slot)
        self._busy.add(slot)

    def take(self, source: int = NO_STATE) -> int:
        """A slot for a sequence to hold, if `can_take`. It is the sequence's `source` only if there is no other."""
        if self._free:
            slot = self._free.pop()
        else:
            if source in self._snapshots:
                self._snapshots.move_to_end(source)
            slot = next(iter(self._snapshots))
            if slot in self._busy:
                slot = source
            self._by_key[self._snapshots.pop(slot)] = NO_STATE
        assert slot not in self._busy
        self._busy.add(slot)
        return slot

    def free(self, slot: int) -> None:
        if slot in self._busy:
            self._freed_while_busy.append(slot)
        else:
            self._free.append(slot)

    def keep(self, slot: int, key: int) -> None:
        """Makes a held slot into a snapshot. The key must have none yet."""
        self._by_key[key] = slot
        self._snapshots[slot] = key

    def add_snapshot(self, key: int) -> int:
        """The slot that this step must write the snapshot to. `NO_STATE` if the key has one, or if there is no room."""
        if self._by_key[key] != NO_STATE or not self.can_take:
            return NO_STATE
        slot = self.take()
        self.keep(slot, key)
        self._pending.add(slot)
        return slot

    def forget(self, keys: Array) -> None:
        slots = self._by_key.take(keys)
        for slot in slots[slots != NO_STATE].tolist():
            self._by_key[self._snapshots.pop(slot)] = NO_STATE
            self.free(slot)

    def check_integrity(self, held: Iterable[int], cached_keys: Container[int]) -> None:
        assert not self._busy, "a step was not ended"
        owned = [*held, *self._free, *self._snapshots]
        assert sorted(owned) == list(range(self.num_slots)), "a state slot is lost, or has two owners"
        keys = (self._by_key != NO_STATE).nonzero()[0].tolist()
        assert {self._by_key.item(key): key for key in keys} == dict(self._snapshots), "a snapshot is misfiled"
        assert len(keys) == len(self._snapshots), "a snapshot has two keys"
        assert all(key in cached_keys for key in keys), "a snapshot has outlived its token"
