"""Raw logprobs kept with the cached token that they score, so that a cache hit can still answer for every position."""

from array import array

import numpy as np

from logitrt.plugins.logprobs.records import START_WORDS, LogprobSpec
from logitrt.utils.arrays import Array, Ints, as_array

STORED_TOP = 20  # the most alternatives that an entry holds
_MAX_STALE_SLOTS = 2**16
_START = np.dtype(f"V{4 * START_WORDS}")  # a record's first words as one item, which NumPy scatters much faster


def can_be_cached(logprob_spec: LogprobSpec) -> bool:
    """Whether an entry can hold all that it asks for."""
    return logprob_spec == LogprobSpec(top=logprob_spec.top) and logprob_spec.top <= STORED_TOP


class LogprobCache:
    """One entry of fixed size for each K/V slot.

    An entry is reserved when the step that computes it is scheduled, and written when that step's output arrives.
    Outputs arrive in order, so whoever relies on a reserved entry finds it written once its own step is done.
    """

    def __init__(self, num_slots: int) -> None:
        # Untouched pages cost nothing, so these take memory only as far as they are used.
        self._levels = np.zeros(num_slots, np.int8)  # 0 for no entry, or 1 + its number of alternatives
        self._starts = np.zeros(num_slots, _START)
        self._tops = np.zeros((num_slots, 2, STORED_TOP), np.int32)  # the alternatives' ids, and their logprobs
        self._stale = array("i")  # slots whose levels are yet to be reset
        self._is_used = False

    def forget(self, slots: Ints) -> None:
        """Drops these slots' entries. A NumPy call for each few would be slow, so that is put off until it matters."""
        if self._is_used:
            self._stale += slots
            if len(self._stale) > _MAX_STALE_SLOTS:
                self._reset_stale()

    def _reset_stale(self) -> None:
        if self._stale:
            self._levels[as_array(self._stale).astype(np.intp)] = 0  # NumPy's fast path needs indices of this type
            self._stale = array("i")

    def count_cached(self, slots: Array, logprob_spec: LogprobSpec) -> int:
        """How many of `slots`, from the first on, have an entry with all that `logprob_spec` asks for."""
        if not len(slots) or not can_be_cached(logprob_spec):
            return 0
        self._reset_stale()
        is_missing = self._levels.take(slots) <= logprob_spec.top
        first_missing = int(is_missing.argmax())
        return first_missing if is_missing[first_missing] else len(slots)

    def reserve(self, slots: Array, logprob_spec: LogprobSpec) -> Array:
        """Returns the indices of the `slots` whose entries such records would improve. The caller must write those."""
        if logprob_spec.temperature != 1:  # these are not raw logprobs
            return np.empty(0, np.intp)
        self._reset_stale()
        self._is_used = True
        level = 1 + min(logprob_spec.top, STORED_TOP)
        slots = slots.astype(np.intp)
        to_store = (self._levels[slots] < level).nonzero()[0]
        self._levels[slots[to_store]] = level
        return to_store

    def write(self, slots: Array, records: Array, top: int) -> None:
        self._starts.put(slots, records[:, :START_WORDS].view(_START))
        if top:
            tops = records[:, START_WORDS : START_WORDS + 2 * top].reshape(-1, 2, top)
            self._tops[slots, :, : min(top, STORED_TOP)] = tops[:, :, :STORED_TOP]

    def read(self, slots: Array, top: int) -> Array:
        """The slots' records, with `top` alternatives each."""
        starts = self._starts.take(slots).view(np.int32).reshape(-1, START_WORDS)
        if not top:
            return starts
        tops = self._tops[slots, :, :top].reshape(-1, 2 * top)
        return np.hstack([starts, tops])
