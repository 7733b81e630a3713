"""The owner of the K/V pool's slots, of the prefix tree over them, and of the logprobs stored with them."""

from array import array
from collections.abc import Sequence

import numpy as np

from logitrt.plugins.logprobs.records import LogprobSpec
from logitrt.runtime.kv_cache.hybrid import Carry, HybridCache
from logitrt.runtime.kv_cache.logprob_cache import LogprobCache
from logitrt.runtime.kv_cache.radix_tree import CacheHandle, RadixTree
from logitrt.runtime.messages import ExtraKeys
from logitrt.utils.arrays import Array, Ints, as_array, as_ints

_EVICTION_SHARE = 1 / 1024  # of the pool: the least that one eviction tries to take
_EMPTY = array("i")


class KVCacheManager:
    """A slot holds the K/V of one token. Each slot is free, in the tree, or private to one sequence.

    A sequence goes through `match_prefix`, `resume_position`, `allocate` and `release`. Its known tokens enter the tree
    as soon as they have slots, so that the rest of the same step can share them. Its generated tokens get private
    slots, and enter the tree in one run at its end. Without `reuse` the tree stays empty, and every slot is private.

    `hybrid` has what other kinds of layer cache for a token, under the token's slot. It goes with the slot.
    """

    def __init__(self, num_slots: int, *, reuse: bool = True, hybrid: HybridCache | None = None) -> None:
        self.hybrid = hybrid
        self._windows = hybrid.windows if hybrid else None
        self.num_slots = num_slots
        self.reuse = reuse
        self.num_loaded_logprobs = 0
        self.clear()

    def clear(self) -> None:
        """Forgets all K/V and logprobs. No handle may be held."""
        self._tree = RadixTree()
        self._logprobs = LogprobCache(self.num_slots)
        self._free = as_ints(np.arange(self.num_slots))  # a stack, whose top is at `_num_taken`
        self._num_taken = 0
        if self.hybrid:
            self.hybrid.clear()

    @property
    def num_available(self) -> int:
        """Slots that are free, or can be evicted."""
        return self.num_slots - self._num_taken + self._tree.num_evictable

    def can_decode(self, count: int) -> bool:
        """Whether every pool has a slot for this many new tokens."""
        return count <= self.num_available and (self._windows is None or count <= self._windows.num_available)

    def can_hold(self, length: int, num_spare: int, num_pinned: int) -> bool:
        """Whether every pool has room for a sequence that shares nothing, and for `num_spare` tokens more.

        The sequence has `num_pinned` window slots already.
        """
        if self._windows and min(length, self._windows.window) + num_spare > self._windows.num_available + num_pinned:
            return False
        return length + num_spare <= self.num_available

    def match_prefix(self, tokens: Ints, extra_keys: ExtraKeys | None = None) -> CacheHandle:
        """Returns a handle that holds the longest cached prefix of `tokens`."""
        handle = CacheHandle(tokens, extra_keys, self._tree.root, array("i"))
        self._tree.match_prefix(handle, len(tokens))
        return handle

    def match_more(self, handle: CacheHandle) -> None:
        """Extends the handle over what other sequences have cached since it was last matched."""
        self._tree.match_prefix(handle, len(handle.tokens))

    def fork(self, prefix: CacheHandle, tokens: Ints, stop: int) -> CacheHandle:
        """Like `match_prefix` up to position `stop`, for `tokens` that begin with those of `prefix`.

        The shared part is not matched again. The new handle must be released before `prefix` is.
        """
        handle = CacheHandle(tokens, prefix.extra_keys, prefix.node, prefix.slots)
        self._tree.match_prefix(handle, stop)
        return handle

    def resume_position(
        self,
        handle: CacheHandle,
        end: int,
        logprob_spec: LogprobSpec | None = None,
        first_scored: int = 0,
        stop_scored: int = 0,
    ) -> int:
        """The first position that a sequence must compute, if its last is `end - 1`.

        Cached positions are skipped, with two exceptions. The last position is always computed, for its logits. And
        the tokens from `first_scored` to `stop_scored` need records: if one has none stored, the position before it
        is computed again. `HybridCache.locate` may then move the position further back.
        """
        num_cached = len(handle.slots)
        position = num_cached if num_cached < end else end - 1
        if logprob_spec is None:
            return position
        first_missing = first_scored
        if first_scored < num_cached:
            scored_slots = as_array(handle.slots[first_scored:stop_scored])
            first_missing += self._logprobs.count_cached(scored_slots, logprob_spec)
        if first_missing < stop_scored and first_missing <= position:
            return first_missing - 1
        return position

    def allocate(self, handle: CacheHandle, stop: int) -> None:
        """Gives the handle slots for its tokens up to position `stop`. It must have been matched just before."""
        count = stop - len(handle.slots)
        if count <= 0:
            return
        slots = self.allocate_private(count)
        if self.reuse:
            self._tree.insert(handle, slots)
        else:
            handle.slots = handle.slots + slots

    def allocate_private(self, count: int) -> Ints:
        """Slots for tokens that the host may not know yet. They come back through `add_generated` or `rollback`."""
        num_lacking = self._num_taken + count - self.num_slots
        if num_lacking > 0:
            self._evict(num_lacking)
        start = self._num_taken
        self._num_taken = start + count
        return self._free[start : self._num_taken]

    def _evict(self, num_lacking: int) -> None:
        """Evicts a little ahead of need, or else every small allocation from a full pool would pay for an eviction."""
        num_ahead = min(int(self.num_slots * _EVICTION_SHARE), self._tree.num_evictable)
        evicted = self._tree.evict(max(num_lacking, num_ahead))
        self._logprobs.forget(evicted)  # only slots in the tree ever have logprobs
        self.rollback(evicted)

    def rollback(self, slots: Ints) -> None:
        """Frees slots that are not in the tree, such as those of a decode that was called off."""
        stop = self._num_taken
        self._num_taken = stop - len(slots)
        self._free[self._num_taken : stop] = slots
        if self.hybrid:
            self.hybrid.forget(slots)

    def add_generated(self, handle: CacheHandle, tokens: Ints, slots: Ints) -> None:
        """Appends generated tokens to a handle whose own tokens all have slots, and takes their private slots back.

        There may be more slots than tokens, since a sequence can be decoded once more after its end.
        """
        if not self.reuse:
            self.rollback(slots)
            return
        num_before = len(handle.slots)
        handle.tokens = handle.tokens + tokens
        self.match_more(handle)
        num_duplicates = len(handle.slots) - num_before  # another sequence has cached these already
        if self._windows and num_duplicates:
            self._windows.hand_over(as_array(slots[:num_duplicates]), as_array(handle.slots[num_before:]))
        self._tree.insert(handle, slots[num_duplicates : len(tokens)])
        self.rollback(slots[:num_duplicates] + slots[len(tokens) :])

    def keep_only_hold(self, handle: CacheHandle) -> None:
        """Frees the arrays of a handle that will only be released, so that the next sequence reuses their memory."""
        if self.reuse:
            handle.tokens = _EMPTY
            handle.slots = _EMPTY

    def release(self, *handles: CacheHandle) -> None:
        """What the handles held stays cached until its slots are needed. The first is the first to be evicted."""
        if self.reuse:
            self._tree.release(handles)
            return
        for handle in handles:
            self.rollback(handle.slots)

    def discard(self, handle: CacheHandle, count: int) -> None:
        """Frees the slots of a released handle's last `count` tokens now, but for those that others share."""
        slots = self._tree.discard(handle.node, count)
        self._logprobs.forget(slots)
        self.rollback(slots)

    def reserve_logprobs(self, slots: Array, logprob_spec: LogprobSpec) -> Array:
        """Tells the cache that the records of these slots' tokens are on their way, so that others may rely on them.

        Returns the indices of the `slots` whose records the caller must then pass to `store_logprobs`.
        """
        if not self.reuse:
            return np.empty(0, np.intp)
        return self._logprobs.reserve(slots, logprob_spec)

    def store_logprobs(self, slots: Array, records: Array, logprob_spec: LogprobSpec) -> None:
        self._logprobs.write(slots, records, logprob_spec.top)

    def load_logprobs(self, slots: Array, logprob_spec: LogprobSpec) -> Array:
        """The records that `resume_position` found cached, once the caller's step and all before have stored theirs."""
        self.num_loaded_logprobs += len(slots)
        return self._logprobs.read(slots, logprob_spec.top)

    def check_integrity(
        self, handles: Sequence[CacheHandle], private_slots: Ints, carries: Sequence[Carry] = ()
    ) -> None:
        """Raises `AssertionError` unless these, which are all that is held, account for the cache's state."""
        self._tree.check_integrity(handles)
        in_tree = array("i")
        for node in self._tree.nodes():
            in_tree += node.slots
        in_use = in_tree + private_slots
        if not self.reuse:
            for handle in handles:
                in_use += handle.slots
        owned = in_use + self._free[self._num_taken :]
        assert sorted(owned) == list(range(self.num_slots)), "a slot is lost, or has two owners"
        if self.hybrid:
            self.hybrid.check_integrity(carries, set(in_tree), set(in_use))
