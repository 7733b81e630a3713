"""What recurrent and sliding-window layers cache beside the main K/V pool, and where that lets a sequence resume."""

from array import array
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from logitrt.plugins.batch import NO_STATE
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.kv_cache.states import StateCache
from logitrt.runtime.kv_cache.windows import WindowCache
from logitrt.utils.arrays import Array, Ints, as_array

MIN_SAVING = 16  # a snapshot is taken only if it would save computing this many tokens
_UNLIMITED = 2**31
_NO_SLOTS = np.empty(0, np.int32)
_NO_KEYS = array("i")


class Carry:
    """What a sequence holds from one step to its next, beside its K/V slots."""

    __slots__ = ("position", "state", "window")

    def __init__(self) -> None:
        self.position = 0  # the next to compute
        self.state = NO_STATE  # its own slot, with the state before that position
        self.window = _NO_SLOTS  # the window slots that the position sees, which it has pinned


class Resume(NamedTuple):
    """Where a sequence's next chunk can start."""

    start: int
    wanted: int  # where it would start if every layer kept every token. The positions between are computed again
    last_snapshot: int  # the position of the last one that it could use, or 0
    source: int  # the slot with the state before `start`
    is_pending: bool  # this step writes that slot, so the sequence should wait for the next
    room: int  # the most tokens that the window pool has slots for


class HybridChunk(NamedTuple):
    """A chunk's share of `Batch.states` and `Batch.window`."""

    source: int
    target: int
    snapshots: list[tuple[int, int]]  # the index of a token in the chunk, ascending, and a slot
    window_slots: Array


class HybridCache:
    """A sequence resumes only after a snapshot, and only where the window before it is resident."""

    def __init__(self, limits: Limits, *, reuse: bool) -> None:
        self._reuse = reuse
        self.states = StateCache(limits.state_slots, limits.kv_tokens) if limits.state_slots else None
        self.windows = None
        if limits.window_tokens:
            if limits.window_tokens < limits.window + limits.max_num_tokens:
                raise ValueError(f"a window pool of {limits.window_tokens} slots cannot hold a window and a step")
            self.windows = WindowCache(limits.window_tokens, limits.window, limits.kv_tokens)
        self._caches = [cache for cache in (self.states, self.windows) if cache]

    @property
    def takes_snapshots(self) -> bool:
        return self._reuse and self.states is not None

    @property
    def can_work_ahead(self) -> bool:
        return self.states is not None and self.states.can_work_ahead

    def clear(self) -> None:
        for cache in self._caches:
            cache.clear()

    def end_step(self) -> None:
        for cache in self._caches:
            cache.end_step()

    def forget(self, kv_slots: Ints) -> None:
        """These slots of the main pool are being freed."""
        if kv_slots:
            for cache in self._caches:
                cache.forget(as_array(kv_slots))

    def locate(self, kv_slots: Ints, wanted: int, carry: Carry) -> Resume:
        """The last position up to `wanted` from which the sequence with these slots can go on."""
        keys = as_array(kv_slots)[:wanted]
        start, source = self._last_cached_start(keys)
        last_snapshot = start
        if carry.state != NO_STATE and start <= carry.position <= wanted and self._sees_window(keys[: carry.position]):
            start = carry.position
            source = carry.state
        is_pending = self.states is not None and self.states.is_pending(source)
        room = self.windows.room_after(keys[:start], carry.window) if self.windows else _UNLIMITED
        return Resume(start, wanted, last_snapshot, source, is_pending, room)

    def _last_cached_start(self, keys: Array) -> tuple[int, int]:
        if self.states is None:
            assert self.windows
            return self.windows.last_resumable(keys), NO_STATE
        position, slot = self.states.last_snapshot(keys)
        while not self._sees_window(keys[:position]):
            position, slot = self.states.last_snapshot(keys[: position - 1])
        return position, slot

    def _sees_window(self, keys: Array) -> bool:
        return self.windows is None or self.windows.can_resume_after(keys)

    def can_carry(self, carry: Carry) -> bool:
        """Whether a chunk of this step could keep its last state. The first of a step always can."""
        return self.states is None or carry.state != NO_STATE or self.states.can_take

    def add_chunk(
        self, kv_slots: Ints, resume: Resume, stop: int, carry: Carry, snapshots: Iterable[int], *, goes_on: bool
    ) -> HybridChunk:
        """Takes slots for the positions from `resume.start` to `stop`, and moves the carry past them.

        `snapshots` are positions, the most valuable first. Those that the chunk reaches are taken, while there is room.
        """
        keys = as_array(kv_slots)[:stop]
        window_slots = _NO_SLOTS
        if self.windows:
            self.release_window(carry)
            window_slots = self.windows.add_chunk(keys, resume.start)
            if goes_on:
                carry.window = self.windows.slots_of(keys[self.windows.first_visible(stop) :])
                self.windows.pin(carry.window)
        carry.position = stop
        if self.states is None:
            return HybridChunk(NO_STATE, NO_STATE, [], window_slots)

        if goes_on and carry.state == NO_STATE:
            carry.state = self.states.take(resume.source)
        if resume.source != NO_STATE:
            self.states.read(resume.source)
        if not goes_on:
            self.release(carry)
        taken = []
        for position in snapshots:
            if resume.start < position <= stop:
                slot = self.states.add_snapshot(keys.item(position - 1))
                if slot != NO_STATE:
                    taken.append((position - 1 - resume.start, slot))
        return HybridChunk(resume.source, carry.state, sorted(taken), window_slots)

    def release_window(self, carry: Carry) -> bool:
        """Returns whether it had pinned anything."""
        if self.windows is None or not len(carry.window):
            return False
        self.windows.unpin(carry.window)
        carry.window = _NO_SLOTS
        return True

    def release(self, carry: Carry, kv_slots: Ints = _NO_KEYS) -> None:
        """With the sequence's slots in the tree, its state stays as a snapshot, if that is worth its slot."""
        self.release_window(carry)
        if self.states is None or carry.state == NO_STATE:
            return
        # A state that is past the tokens in the tree has no key.
        if self._reuse and MIN_SAVING <= carry.position <= len(kv_slots):
            last_keys = as_array(kv_slots)[carry.position - MIN_SAVING : carry.position]
            if self.states.last_snapshot(last_keys)[1] == NO_STATE:
                self.states.keep(carry.state, last_keys.item(-1))
                carry.state = NO_STATE
                return
        self.states.free(carry.state)
        carry.state = NO_STATE

    def check_integrity(self, carries: Sequence[Carry], in_tree: Container[int], in_use: Container[int]) -> None:
        """`carries` are all that is held. The other two are slots of the main pool."""
        if self.states:
            self.states.check_integrity((carry.state for carry in carries if carry.state != NO_STATE), in_tree)
        if self.windows:
            self.windows.check_integrity(np.concatenate([_NO_SLOTS, *(carry.window for carry in carries)]), in_use)
