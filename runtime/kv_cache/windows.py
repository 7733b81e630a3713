"""The slots of the sliding-window layers' own pool, which is smaller than that of the other layers."""

from collections.abc import Container

import numpy as np

from logitrt.plugins.batch import NO_WRITE
from logitrt.utils.arrays import Array

NO_SLOT = -1
_EVICTION_SHARE = 32  # one eviction tries to take this fraction of the pool, because it looks at every slot


class WindowCache:
    """A window slot holds one token's K/V in those layers, and its key is the token's slot in the main pool.

    It is pinned while a running sequence, or one of the step being scheduled, can see it. After that it stays
    resident until it is needed, least recently used first. A token that has lost its window slot gets another when it
    is computed again.
    """

    def __init__(self, num_slots: int, window: int, num_kv_slots: int) -> None:
        self.num_slots = num_slots
        self.window = window
        self._by_key = np.empty(num_kv_slots, np.int32)
        self.clear()

    def clear(self) -> None:
        self._by_key.fill(NO_SLOT)
        self._keys = np.full(self.num_slots, NO_SLOT, np.int32)
        self._pins = np.zeros(self.num_slots, np.int32)
        self._last_used = np.zeros(self.num_slots, np.int64)
        self._clock = 1
        self._free = np.arange(self.num_slots, dtype=np.int32)  # some of the slots that have no key and no pin
        self._step_pins: list[Array] = []
        self.num_available = self.num_slots  # those with no pin

    def first_visible(self, position: int) -> int:
        return max(0, position + 1 - self.window)

    def slots_of(self, keys: Array) -> Array:
        """`NO_SLOT` for a token that is not resident."""
        return self._by_key.take(keys)

    def can_resume_after(self, keys: Array) -> bool:
        """Whether all that the next token sees of these is resident."""
        visible = keys[self.first_visible(len(keys)) :]
        return NO_SLOT not in self.slots_of(visible)

    def last_resumable(self, keys: Array) -> int:
        """The most of these tokens that `can_resume_after`."""
        if self.can_resume_after(keys):
            return len(keys)
        gaps = (self.slots_of(keys) == NO_SLOT).nonzero()[0]
        follows_whole_window = np.diff(gaps) >= self.window
        return int(gaps[1:][follows_whole_window].max(initial=gaps[0]))

    def room_after(self, keys: Array, held: Array) -> int:
        """How many tokens a chunk may have that resumes after these, if its sequence lets go of the pins `held`."""
        visible = self.slots_of(keys[self.first_visible(len(keys)) :])
        if not len(held):
            return self.num_available - int(np.count_nonzero(self._pins.take(visible) == 0))
        only_held = held[self._pins.take(held) == 1]
        self._pins[only_held] = 0
        num_unpinned = int(np.count_nonzero(self._pins.take(visible) == 0))
        self._pins[only_held] = 1
        return self.num_available + len(only_held) - num_unpinned

    def add_chunk(self, keys: Array, start: int) -> Array:
        """Makes resident, and pins for this step, all that the tokens from `start` on see. Returns where they write."""
        first = self.first_visible(start)
        keys = keys[first:]
        slots = self.slots_of(keys)
        is_resident = slots != NO_SLOT
        self.pin(slots[is_resident])
        missing = (~is_resident).nonzero()[0]
        slots[missing] = self.allocate(keys.take(missing))
        self._step_pins.append(slots)
        return np.where(is_resident, np.int32(NO_WRITE), slots)[start - first :]

    def end_step(self) -> None:
        """Steps run in order, so a later step may overwrite what this one reads."""
        if self._step_pins:
            self.unpin(np.concatenate(self._step_pins))
            self._step_pins.clear()

    def allocate(self, keys: Array) -> Array:
        """New slots, with one pin each."""
        count = len(keys)
        if count > len(self._free):
            self._evict(count)
        slots = self._free[:count]
        self._free = self._free[count:]
        self._by_key[keys] = slots
        self._keys[slots] = keys
        self._pins[slots] = 1
        self.num_available -= count
        return slots

    def _evict(self, num_needed: int) -> None:
        """Makes a new free list."""
        unpinned = (self._pins == 0).nonzero()[0].astype(np.int32)
        assert num_needed <= len(unpinned)
        is_empty = self._keys.take(unpinned) == NO_SLOT
        count = max(num_needed, min(self.num_slots // _EVICTION_SHARE, len(unpinned) // 4))
        if np.count_nonzero(is_empty) >= count:
            self._free = unpinned[is_empty]
            return
        last_used = np.where(is_empty, 0, self._last_used.take(unpinned))
        self._free = np.sort(unpinned.take(last_used.argpartition(count - 1)[:count]))
        keys = self._keys.take(self._free)
        self.forget(keys[keys != NO_SLOT])

    def pin(self, slots: Array) -> None:
        """They must be distinct."""
        pins = self._pins.take(slots)
        self.num_available -= int(np.count_nonzero(pins == 0))
        self._pins[slots] = pins + 1

    def unpin(self, slots: Array) -> None:
        """A slot may come several times. The first is the first to be evicted."""
        np.subtract.at(self._pins, slots, np.int32(1))
        released = slots[self._pins.take(slots) == 0]
        times = np.arange(self._clock, self._clock + len(released))
        self._clock += len(released)
        self._last_used[released] = times
        self.num_available += int(np.count_nonzero(self._last_used.take(released) == times))  # each slot once

    def forget(self, keys: Array) -> None:
        slots = self.slots_of(keys)
        self._keys[slots[slots != NO_SLOT]] = NO_SLOT
        self._by_key[keys] = NO_SLOT

    def hand_over(self, old_keys: Array, new_keys: Array) -> None:
        """The same tokens have two slots in the main pool. The new ones take the window slots that they lack."""
        slots = self.slots_of(old_keys)
        moves = (slots != NO_SLOT) & (self.slots_of(new_keys) == NO_SLOT)
        self._by_key[old_keys[moves]] = NO_SLOT
        self._by_key[new_keys[moves]] = slots[moves]
        self._keys[slots[moves]] = new_keys[moves]

    def check_integrity(self, held: Array, live_keys: Container[int]) -> None:
        assert not self._step_pins, "a step was not ended"
        assert np.array_equal(self._pins, np.bincount(held, minlength=self.num_slots)), "a window slot's pins are wrong"
        assert self.num_available == np.count_nonzero(self._pins == 0), "the count of unpinned window slots is wrong"
        keys = (self._by_key != NO_SLOT).nonzero()[0]
        assert np.array_equal(self._keys[self._by_key[keys]], keys), "a window slot is misfiled"
        assert np.count_nonzero(self._keys != NO_SLOT) == len(keys), "a window slot has a stale key"
        assert all(key in live_keys for key in keys.tolist()), "a window slot has outlived its token"
        assert (self._keys[self._free] == NO_SLOT).all() and not self._pins[self._free].any(), "a free slot is in use"
