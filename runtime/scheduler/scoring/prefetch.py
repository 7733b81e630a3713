"""Fills a step with later contexts of a request whose next sequence waits for a snapshot.

Records must come in order, so no later sequence can go first. But a context has none. Without this, a step would hold
only one context, however short.
"""

from logitrt.runtime.kv_cache.hybrid import Carry, HybridCache
from logitrt.runtime.kv_cache.manager import KVCacheManager
from logitrt.runtime.kv_cache.radix_tree import CacheHandle
from logitrt.runtime.scheduler.hybrid.snapshots import choose_snapshots
from logitrt.runtime.scheduler.scoring.part import ContextRun, ScorePart, ScoreTurn

_MAX_MISSES = 32  # contexts in a row that are not worth computing ahead; each costs a look at the cache


class ContextPrefetcher:
    def __init__(self, kv_cache: KVCacheManager, hybrid: HybridCache, table_size: int) -> None:
        self._kv_cache = kv_cache
        self._hybrid = hybrid
        self._table_size = table_size

    def fill(self, part: ScorePart, turn: ScoreTurn, spare_slots: int) -> list[CacheHandle]:
        """Returns the handles to release at the end of the step."""
        progress = part.progress
        handles = []
        index = progress.run_at(progress.index).indices.stop
        num_misses = 0
        while index < progress.num_sequences and num_misses < _MAX_MISSES:
            if len(part.tokens) >= turn.quota or not self._hybrid.can_work_ahead:
                break
            run = progress.run_at(index)
            index = run.indices.stop
            num_misses += 1
            if run.images:
                continue
            handles.append(self._kv_cache.match_prefix(run.context, run.extra_keys))
            if self._add_context(part, run, handles[-1], turn.budget - len(part.tokens), spare_slots):
                num_misses = 0
        return handles

    def _add_context(
        self, part: ScorePart, run: ContextRun, handle: CacheHandle, budget: int, spare_slots: int
    ) -> bool:
        """Computes it up to the last place where sequences part, if that fits. Returns whether it did."""
        first_new = len(handle.slots)
        carry = Carry()
        resume = self._hybrid.locate(handle.slots, min(first_new, len(run.context) - 1), carry)
        if resume.is_pending:
            return False
        snapshots = choose_snapshots(resume, part.progress.branches_after(run.indices.start, run))
        stop = max((position for position in snapshots if position < len(run.context)), default=0)
        if not 0 < stop - resume.start <= min(budget, resume.room):
            return False
        has_slots = stop - first_new + spare_slots <= self._kv_cache.num_available
        has_cells = part.first_cell + len(part.cells) + stop <= self._table_size
        if not (has_slots and has_cells):
            return False

        self._kv_cache.allocate(handle, stop)
        part.add_prefetch(handle, resume.start, stop, first_new)
        part.hybrid_chunks.append(self._hybrid.add_chunk(handle.slots, resume, stop, carry, snapshots, goes_on=False))
        part.progress.num_prefetched += stop - resume.start
        return True
