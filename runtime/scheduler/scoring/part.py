"""A `ScoreRequest` inside the scheduler, and the part of it that one step computes."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitrt.plugins.logprobs.records import record_dtype
from logitrt.runtime.kv_cache.hybrid import Carry, HybridChunk
from logitrt.runtime.kv_cache.manager import KVCacheManager
from logitrt.runtime.kv_cache.radix_tree import CacheHandle
from logitrt.runtime.messages import ExtraKeys, Finish, Scored, ScoreRequest
from logitrt.runtime.scheduler.adapters.keys import with_adapter
from logitrt.runtime.scheduler.hybrid.snapshots import branch_point, shared_length
from logitrt.runtime.scheduler.images.layout import ImageChunk, ImageLayout
from logitrt.runtime.scheduler.images.records import spread_records, text_in_continuations
from logitrt.utils.arrays import Array, Ints, as_array, as_ints, common_length

_NO_SLOT = -1


class ScoreTurn(NamedTuple):
    """How much of a step one request may take."""

    budget: int  # tokens at most, but to finish an image's span
    step_room: int  # the tokens that the whole step can still hold
    quota: int  # no sequence starts once this many tokens are taken
    whole_only: bool  # a sequence that does not fit in the budget is left, and not cut


class ContextRun(NamedTuple):
    """Consecutive sequences with one context."""

    context: Ints
    extra_keys: ExtraKeys | None
    indices: range
    images: ImageLayout | None = None


class ScoreProgress:
    """How far a request's sequences, which run in order, have been scheduled."""

    def __init__(self, request: ScoreRequest, *, bidirectional_images: bool) -> None:
        self.request = request
        self._is_bidirectional = bidirectional_images
        self.is_text = text_in_continuations(request) if request.images else None
        self.group_id = request.id if request.group_id is None else request.group_id
        # These are read for one sequence at a time, at which NumPy is slow.
        self._context_of: list[int] = request.context_of.tolist()
        self.bounds: list[int] = request.bounds.tolist()
        self.tokens = as_ints(request.tokens)

        self.index = 0  # the sequence to schedule next
        self.num_computed = 0  # its positions that are scheduled, or skipped as cached
        self.num_scored = 0  # its records that are scheduled
        self.cache_handle: CacheHandle | None = None  # kept between its chunks, if the cache does not keep its K/V
        self.carry = Carry()
        self.num_prefetched = 0  # positions computed ahead of their sequences' turn, and not yet skipped by them
        self._branch_points: dict[int, int] = {}  # by index, as far as they have been asked for
        self.last_record: Array | None = None  # of the latest part whose output has arrived
        self.parts_in_flight = 0
        self.finish = Finish(request.id, "length")

    @property
    def num_sequences(self) -> int:
        return len(self._context_of)

    @property
    def num_unscheduled(self) -> int:
        return len(self._context_of) - self.index

    @property
    def has_started(self) -> bool:
        return bool(self.index or self.num_computed)

    @property
    def next_length(self) -> int:
        """How many slots the next sequence needs, with its context."""
        return self._length_of(self.index)

    def _length_of(self, index: int) -> int:
        context_index = self._context_of[index]
        start, stop = self.request.context_bounds[context_index : context_index + 2].tolist()
        return int(stop - start) + self.bounds[index + 1] - self.bounds[index] - 1

    def run_at(self, index: int) -> ContextRun:
        """This sequence, and those after it that have its context."""
        request = self.request
        context_index = self._context_of[index]
        start, stop = request.context_bounds[context_index : context_index + 2].tolist()
        context = as_ints(request.context_tokens[start:stop])
        extra_keys = request.extra_keys[context_index] if request.extra_keys else None
        if request.adapter:
            extra_keys = with_adapter(extra_keys, request.adapter)
        indices = range(index, bisect_right(self._context_of, context_index, index))
        if not request.images or not (images := request.images[context_index]):
            return ContextRun(context, extra_keys, indices)

        if self._is_bidirectional and images[-1].positions[-1] >= len(context):
            indices = indices[:1]  # each may end inside the span or not, and so has a layout of its own
        layout = ImageLayout(images, self._length_of(index), is_bidirectional=self._is_bidirectional)
        return ContextRun(context, layout.cache_keys(extra_keys), indices, layout)

    def later_resumes(self, context_length: int, end: int) -> list[int]:
        """Where in the next sequence a later request might resume, to score other continuations or to extend it."""
        if self.request.num_kept is not None:
            return [min(self.request.num_kept[self.index], end) - 1]
        if self.num_unscheduled > 1:  # guessing for every row of a large request would only push other snapshots out
            return []
        return [context_length - 1, end - 1]

    def branches_after(self, index: int, run: ContextRun) -> Iterator[int]:
        """For each sequence after this one of `run`, its `branch_point` from the one just before it."""
        for follower in range(index + 1, len(self._context_of)):
            if follower not in self._branch_points:
                if follower - 1 not in run.indices:
                    run = self.run_at(follower - 1)
                previous_run = run
                if follower not in run.indices:
                    run = self.run_at(follower)
                self._branch_points[follower] = self._branch_point(follower, run, previous_run)
            yield self._branch_points[follower]

    def _branch_point(self, index: int, run: ContextRun, previous_run: ContextRun) -> int:
        own = self.tokens[self.bounds[index] : self.bounds[index + 1]]
        previous = self.tokens[self.bounds[index - 1] : self.bounds[index]]
        if run is previous_run:
            num_shared = len(run.context) + common_length(previous, own)
        else:
            previous = previous_run.context + previous
            num_shared = shared_length(previous, previous_run.extra_keys, run.context + own, run.extra_keys)
        return branch_point(num_shared, len(run.context) + len(own) - 1, self.request.logprob_spec, len(run.context))


class ChunkTable(NamedTuple):
    """A column for each thing that is known of a part's chunks."""

    prefix_at: Array  # this and the next two are the `Batch`'s lookups
    fork: Array
    own_at: Array
    start: Array
    stop: Array
    first_new: Array  # positions before it are cached, and write no K/V
    first_scored: Array  # the first token whose record the chunk provides


class ScorePart:
    """One chunk each of some consecutive sequences. Their records are consecutive too."""

    computed: Array  # indices of the records that the step computes; the cache has the others

    def __init__(self, progress: ScoreProgress, first_cell: int) -> None:
        self.progress = progress
        self.first_record = progress.bounds[progress.index] + progress.num_scored  # among the request's records
        self.first_cell = first_cell
        self.cells = array("i")  # slots for the executor's slot table, from `first_cell` on
        self.tokens = array("i")
        self.image_chunks: list[ImageChunk] = []  # their `first_token` is among this part's
        self.hybrid_chunks: list[HybridChunk] = []  # one for each chunk, with a `HybridCache`
        self.num_sequences = 0  # those that end in this part
        self.cached_tokens = 0
        self._chunks: list[int] = []  # the rows of the `ChunkTable`, end to end
        self._prefix_at = 0  # the first cell of the latest context
        self._prefix_length = 0
        # The slot of each record's token. Entry 0 is for the record before this part's first: if a sequence was cut
        # there, that token had no slot to store its record in until now.
        self._record_slots = array("i", [_NO_SLOT])
        self._num_reserved = 0  # entries of `_record_slots` that have been offered to the cache
        self._to_store: list[Array] = []  # indices into `_record_slots`

    @property
    def _num_records(self) -> int:
        return len(self._record_slots) - 1

    @property
    def num_chunks(self) -> int:
        return len(self._chunks) // len(ChunkTable._fields)

    def add_context(self, slots: Ints) -> None:
        """The chunks that follow begin with these cached slots, which go into the slot table once for them all."""
        self._prefix_at = self.first_cell + len(self.cells)
        self._prefix_length = len(slots)
        self.cells += slots

    def add_chunk(self, handle: CacheHandle, start: int, stop: int, first_new: int, first_scored: int) -> None:
        """Adds the positions from `start` to `stop` of the progress's next sequence."""
        slots = handle.slots
        fork = self._prefix_length
        own_at = self.first_cell + len(self.cells) - fork
        self._chunks += (self._prefix_at, fork, own_at, start, stop, first_new, first_scored)
        self.tokens += handle.tokens[start:stop]
        self.cells += slots[fork:stop]

        if self.progress.num_scored and first_scored <= len(slots):
            self._record_slots[0] = slots[first_scored - 1]
        self._record_slots += slots[first_scored : stop + 1]
        if first_scored <= stop == len(slots):  # the token after the chunk is scored, but has no slot
            self._record_slots.append(_NO_SLOT)

    def add_prefetch(self, handle: CacheHandle, start: int, stop: int, first_new: int) -> None:
        """Adds positions of a later sequence's context, which have no records."""
        own_at = self.first_cell + len(self.cells)
        self._chunks += (0, 0, own_at, start, stop, first_new, stop + 1)
        self.tokens += handle.tokens[start:stop]
        self.cells += handle.slots[:stop]

    def chunk_table(self) -> ChunkTable:
        rows = np.fromiter(self._chunks, np.int32, len(self._chunks)).reshape(-1, len(ChunkTable._fields))
        return ChunkTable(*rows.T)

    def reserve_logprobs(self, kv_cache: KVCacheManager) -> None:
        """Reserves the records of the chunks added since the last call, so that later chunks can rely on them."""
        if self._num_reserved == len(self._record_slots):
            return
        slots = as_array(self._record_slots[self._num_reserved :])
        with_slot = (slots != _NO_SLOT).nonzero()[0]
        to_store = kv_cache.reserve_logprobs(slots.take(with_slot), self.progress.request.logprob_spec)
        self._to_store.append(self._num_reserved + with_slot.take(to_store))
        if self._num_records:  # until then, entry 0 may yet be set
            self._num_reserved = len(self._record_slots)

    def take_computed(self, words: Array, kv_cache: KVCacheManager, vocab_size: int) -> int:
        """Takes the computed records from the start of `words`, and stores those reserved. Returns the words used."""
        progress = self.progress
        logprob_spec = progress.request.logprob_spec
        width = record_dtype(logprob_spec, vocab_size).itemsize // 4
        if progress.is_text is None:
            num_words = len(self.computed) * width
            computed = words[:num_words].reshape(-1, width)
        else:
            indices = self.first_record + self.computed
            computed = np.empty((len(indices), width), np.int32)
            num_words = spread_records(words, progress.request.tokens[indices], progress.is_text[indices], computed)

        self._records = np.empty((len(self._record_slots), width), np.int32)  # in line with `_record_slots`
        if len(computed) == self._num_records:
            self._records[1:] = computed
        else:
            self._records[1 + self.computed] = computed
        if self._record_slots[0] != _NO_SLOT:
            assert progress.last_record is not None
            self._records[0] = progress.last_record
        if len(computed):  # a chunk's last record is always computed
            progress.last_record = self._records[-1].copy()

        to_store = np.concatenate(self._to_store)
        slots = as_array(self._record_slots).take(to_store)
        kv_cache.store_logprobs(slots, self._records.take(to_store, axis=0), logprob_spec)
        return num_words

    def result(self, kv_cache: KVCacheManager) -> Scored:
        """Call this once everything in the step has stored its records."""
        request = self.progress.request
        if len(self.computed) < self._num_records:
            cached = 1 + np.delete(np.arange(self._num_records), self.computed)
            slots = as_array(self._record_slots)[cached]
            self._records[cached] = kv_cache.load_logprobs(slots, request.logprob_spec)
        return Scored(request.id, self.first_record, self._records[1:], self.cached_tokens)
