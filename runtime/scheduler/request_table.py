"""The running sequences, one to a row.

Every step decodes a token for each of them, so what changes with a decode is kept in arrays. A decode then costs no
Python call of its own.
"""

from array import array
from collections import Counter
from typing import NamedTuple

import numpy as np

from logitrt.plugins.logprobs.records import LM_HEAD_ROW, lm_head_row_bytes
from logitrt.plugins.lora.adapter import NO_ADAPTER
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.guided.requests import GuidedRequests
from logitrt.runtime.kv_cache.hybrid import Carry
from logitrt.runtime.kv_cache.manager import KVCacheManager
from logitrt.runtime.kv_cache.radix_tree import CacheHandle
from logitrt.runtime.messages import Failure, Finish, FinishReason
from logitrt.runtime.scheduler.adapters.slots import AdapterSlots
from logitrt.runtime.scheduler.hybrid.decodes import DecodeCarries
from logitrt.runtime.scheduler.sequence import Chunk, Sequence
from logitrt.utils.arrays import Array, Ints, as_array, as_ints

_SNAPSHOT_SHARE = 4  # this fraction of the state slots is kept from the sequences that generate


class Decodes(NamedTuple):
    """One step's decodes. Each computes the position of the token that its sequence sampled last."""

    req_indices: Array
    positions: Array
    slots: Array
    first_cells: Array  # where each sequence's row starts in the slot table
    lm_head_rows: Array  # a copy, without its `logits_index` and `position`


def _count_rows(limits: Limits) -> int:
    """Each row can count on a state slot, and so can one sequence that is only scored."""
    num_rows = min(limits.max_batch_size, limits.max_num_tokens)
    if not limits.state_slots:
        return num_rows
    return min(num_rows, limits.state_slots - max(1, limits.state_slots // _SNAPSHOT_SHARE))


class RequestTable:
    def __init__(
        self, limits: Limits, vocab_size: int, kv_cache: KVCacheManager, guided: GuidedRequests, adapters: AdapterSlots
    ) -> None:
        self._adapters = adapters
        self._kv_cache = kv_cache
        self._guided = guided
        self.running: dict[int, Sequence] = {}  # by request id, oldest first
        self.group_sizes: dict[int, int] = {}  # how many of them each group has, if it has any
        self.prefilling: Sequence | None = None  # the one running sequence whose prefill is partly scheduled
        self.with_processors: dict[int, Sequence] = {}  # those that sample with logits processors, by `req_index`
        self.rope_shifts: dict[int, int] = {}  # of those that decode after an image with a grid, by `req_index`
        self._finished: list[Sequence] = []  # still among `running`, until they are released

        num_rows = _count_rows(limits)
        self.carries = DecodeCarries(kv_cache.hybrid, num_rows) if kv_cache.hybrid else None
        self.free_indices = list(reversed(range(num_rows)))
        self._request_ids = np.zeros(num_rows, np.int64)
        self._num_allocated = np.zeros(num_rows, np.int64)  # positions that have a slot
        self._num_tokens = np.zeros(num_rows, np.int64)  # tokens that the host knows, the prompt's too
        self._last_positions = np.zeros(num_rows, np.int64)  # of the last token to sample; 0 if it is not sampling
        self._last_steps = np.zeros(num_rows, np.int64)  # the number of the latest step that it is part of
        self._lm_head_rows = np.zeros(num_rows, f"V{LM_HEAD_ROW.itemsize}")  # as bytes, which NumPy copies faster
        self.adapter_slots = np.full(num_rows, NO_ADAPTER, np.int32)
        self._stop_counts = np.zeros(vocab_size, np.int32)  # for each token id, how many sequences it would stop

        # Generated tokens and their slots. Position p of a row is at `req_index * row_length + p`. Tokens have one
        # cell more, because the last token to be sampled is never computed.
        self._row_length = limits.max_seq_len
        self._slots = np.zeros(num_rows * self._row_length, np.int32)
        self._tokens = np.zeros(num_rows * (self._row_length + 1), np.int32)

    def add(self, sequence: Sequence, cache_handle: CacheHandle) -> None:
        """Its adapter's slot must have been taken. The table releases that, as it does the handle."""
        request = sequence.request
        sequence.req_index = self.free_indices.pop()
        sequence.cache_handle = cache_handle
        sequence.num_computed = 0
        self.running[request.id] = sequence
        self.group_sizes[sequence.group_id] = self.group_sizes.get(sequence.group_id, 0) + 1
        if request.adapter:
            self.adapter_slots[sequence.req_index] = self._adapters.slot_of(request.adapter)
        if request.max_tokens and request.processors is not None:
            self.with_processors[sequence.req_index] = sequence
            if sequence.matcher:
                self._guided.running[sequence.req_index] = sequence.matcher

    def add_chunk(self, chunk: Chunk, step_number: int) -> None:
        """Notes that the chunk is scheduled."""
        sequence = chunk.sequence
        sequence.num_computed = chunk.stop
        self._last_steps[sequence.req_index] = step_number
        if not chunk.is_last:
            assert self.prefilling in (None, sequence)
            self.prefilling = sequence
        elif self.prefilling is sequence:
            self.prefilling = None
        if chunk.samples:
            self._start_decoding(sequence)

    def _start_decoding(self, sequence: Sequence) -> None:
        request = sequence.request
        index = sequence.req_index
        sequence.is_decoding = True
        if self.carries:
            self.carries.add(index, sequence.carry)
        self._request_ids[index] = request.id
        self._num_allocated[index] = sequence.prefill_end
        self._num_tokens[index] = sequence.prefill_end
        self._last_positions[index] = len(request.prompt) + request.max_tokens - 1
        if request.max_tokens > 1:  # otherwise its one sample is its last, and comes with the chunk
            self._lm_head_rows[index] = lm_head_row_bytes(request.logprob_spec, request.sampling_spec, row=index)
            for token in request.stop_ids:
                self._stop_counts[token] += 1
            if sequence.images and sequence.images.rope_shift:
                self.rope_shifts[index] = sequence.images.rope_shift

    def decodable(self) -> Array:
        """The `req_index` of each sequence that has a decode left to schedule."""
        return (self._num_allocated < self._last_positions).nonzero()[0]

    def start_step(self) -> None:
        """Only with `carries`."""
        assert self.carries
        req_indices = self.decodable()
        self.carries.start_step(req_indices, self._num_allocated[req_indices])

    def protect_guided_states(self, req_indices: Array) -> Array:
        """Returns those of the decodes that may run.

        A decode is called off if its bitmask is late, and a recurrent state cannot be taken back. So a sequence whose
        bitmask has yet to come keeps its old state too. If no slot can be spared for that, it waits for the bitmask.
        """
        assert self.carries
        waiting = []
        for req_index, matcher in self._guided.matchers_of(req_indices).items():
            has_last_token = self._num_tokens[req_index] > self._num_allocated[req_index]
            if (has_last_token and matcher.job.done()) or self.carries.back_up_state(req_index):
                continue
            waiting.append(req_index)
            if has_last_token:
                self._guided.late[req_index] = matcher.job
        return np.setdiff1d(req_indices, waiting) if waiting else req_indices

    def allocate_decodes(self, req_indices: Array, step_number: int) -> Decodes:
        positions = self._num_allocated[req_indices]
        slots = as_array(self._kv_cache.allocate_private(len(req_indices)))
        first_cells = req_indices * self._row_length
        self._slots[first_cells + positions] = slots
        if self.carries:
            self.carries.allocate(req_indices, positions, slots)
        self._num_allocated[req_indices] = positions + 1
        self._last_steps[req_indices] = step_number
        lm_head_rows = self._lm_head_rows.take(req_indices).view(LM_HEAD_ROW)
        return Decodes(req_indices, positions, slots, first_cells, lm_head_rows)

    def rollback_decodes(self, req_indices: Array) -> None:
        """Takes back the latest decode of each, so that its position is scheduled again."""
        self._num_allocated[req_indices] -= 1
        if self.carries:
            self.carries.rollback(req_indices, self._num_allocated[req_indices])
        cells = req_indices * self._row_length + self._num_allocated[req_indices]
        self._kv_cache.rollback(as_ints(self._slots[cells]))

    def sequence_at(self, req_index: int) -> Sequence:
        """Of a sequence that has started decoding."""
        return self.running[int(self._request_ids[req_index])]

    def append_tokens(self, req_indices: Array, tokens: Array) -> list[int]:
        """Gives each sequence its sampled token, and finishes those that it ends. Returns their request ids."""
        positions = self._num_tokens[req_indices]
        self._tokens[req_indices * (self._row_length + 1) + positions] = tokens
        self._num_tokens[req_indices] = positions + 1
        request_ids: list[int] = self._request_ids[req_indices].tolist()

        is_last = positions == self._last_positions[req_indices]
        may_end = np.logical_or(is_last, self._stop_counts.take(tokens)).nonzero()[0]
        if len(may_end):
            candidates = zip(may_end.tolist(), tokens[may_end].tolist(), is_last[may_end].tolist(), strict=True)
            for index, token, is_at_limit in candidates:
                sequence = self.running[request_ids[index]]
                if token in sequence.request.stop_ids:
                    self.finish(sequence, "stop")
                elif is_at_limit:
                    self.finish(sequence, "length")
        return request_ids

    def unfinished_among(self, req_indices: Array) -> Array | None:
        """The indices into `req_indices` of the sequences that still sample, or None if they all do."""
        if not self._finished:
            return None
        unfinished = self._last_positions[req_indices].nonzero()[0]
        return unfinished if len(unfinished) < len(req_indices) else None

    def finish(self, sequence: Sequence, reason: FinishReason, error: Failure | None = None) -> None:
        """No more of it is scheduled. The first reason counts."""
        if sequence.finish is None:
            sequence.finish = Finish(sequence.request.id, reason, error)
            self._deactivate(sequence)
            self._finished.append(sequence)

    def release_finished(self, num_steps_done: int) -> list[Finish]:
        """A sequence keeps its row and slots until its last step is done, so that no output can land on a new owner."""
        finishes = []
        still_in_flight = []
        for sequence in self._finished:
            if self._last_steps[sequence.req_index] > num_steps_done:
                still_in_flight.append(sequence)
            elif sequence.finish:
                self._release(sequence)
                finishes.append(sequence.finish)
        self._finished = still_in_flight
        return finishes

    def newest_of_largest_group(self) -> Sequence:
        return max(reversed(self.running.values()), key=lambda sequence: self.group_sizes[sequence.group_id])

    def preempt(self, sequence: Sequence) -> None:
        """Only with no step in flight. The sequence will prefill what it has generated, along with its prompt."""
        generated = self._generated_tokens(sequence)
        self._deactivate(sequence)
        self._release(sequence)
        sequence.tokens = sequence.tokens + generated
        sequence.prefill_end += len(generated)
        sequence.was_preempted = True

    def _deactivate(self, sequence: Sequence) -> None:
        self._last_positions[sequence.req_index] = 0
        if self.prefilling is sequence:
            self.prefilling = None
        if sequence.images:
            self.rope_shifts.pop(sequence.req_index, None)
        if sequence.req_index in self.with_processors:
            del self.with_processors[sequence.req_index]
            self._guided.remove(sequence.req_index)

    def _release(self, sequence: Sequence) -> None:
        request = sequence.request
        if sequence.is_decoding and request.max_tokens > 1:
            for token in request.stop_ids:
                self._stop_counts[token] -= 1
            # Generated tokens enter the cache only now, as one run. One by one, they would be the host's largest cost.
            if slots := self._generated_slots(sequence):
                tokens = self._generated_tokens(sequence)[: len(slots)]
                self._kv_cache.add_generated(sequence.cache_handle, tokens, slots)
        if self.carries:
            self._release_carry(sequence)
        sequence.is_decoding = False
        self._kv_cache.release(sequence.cache_handle)
        if request.adapter:
            self._adapters.release(request.adapter)
            self.adapter_slots[sequence.req_index] = NO_ADAPTER
        del self.running[request.id]
        self.group_sizes[sequence.group_id] -= 1
        if not self.group_sizes[sequence.group_id]:
            del self.group_sizes[sequence.group_id]
        self.free_indices.append(sequence.req_index)

    def _release_carry(self, sequence: Sequence) -> None:
        """Its state is that after its last decode, which may be of the token that ended it."""
        assert self.carries and self._kv_cache.hybrid
        if sequence.is_decoding:
            sequence.carry = self.carries.remove(sequence.req_index, self._num_allocated.item(sequence.req_index))
        self._kv_cache.hybrid.release(sequence.carry, sequence.cache_handle.slots)

    def _generated_tokens(self, sequence: Sequence) -> Ints:
        """Since its prefill."""
        if not sequence.is_decoding:
            return array("i")
        row = sequence.req_index * (self._row_length + 1)
        num_tokens = self._num_tokens.item(sequence.req_index)
        return as_ints(self._tokens[row + sequence.prefill_end : row + num_tokens])

    def _generated_slots(self, sequence: Sequence) -> Ints:
        """The private slots of its decodes."""
        if not sequence.is_decoding:
            return array("i")
        row = sequence.req_index * self._row_length
        num_allocated = self._num_allocated.item(sequence.req_index)
        return as_ints(self._slots[row + sequence.prefill_end : row + num_allocated])

    def check_integrity(self, other_handles: list[CacheHandle], other_carries: list[Carry]) -> None:
        """Checks the table, and then the cache, which nothing holds but the running sequences and these others."""
        sequences = list(self.running.values())
        req_indices = [sequence.req_index for sequence in sequences]
        assert sorted(req_indices + self.free_indices) == list(range(len(self._request_ids))), "a row is lost or shared"

        assert self.group_sizes == Counter(sequence.group_id for sequence in sequences), "a group's size is wrong"

        unfinished = [sequence for sequence in sequences if sequence.finish is None]
        sampling = {sequence.req_index for sequence in unfinished if sequence.is_decoding}
        assert sampling == set(self._last_positions.nonzero()[0].tolist()), "the wrong rows are sampling"
        assert all(sequence in unfinished for sequence in self.with_processors.values()), "processors are left behind"
        assert self.rope_shifts.keys() <= sampling, "a RoPE shift is left behind"
        assert self._guided.running.keys() <= self.with_processors.keys(), "a grammar is left behind"

        stop_counts = np.zeros_like(self._stop_counts)
        private_slots = array("i")
        for sequence in sequences:
            private_slots += self._generated_slots(sequence)
            if sequence.is_decoding and sequence.request.max_tokens > 1:
                stop_counts[list(sequence.request.stop_ids)] += 1
        assert np.array_equal(stop_counts, self._stop_counts), "the counts of stop tokens are wrong"
        handles = [sequence.cache_handle for sequence in sequences]
        self._kv_cache.check_integrity(handles + other_handles, private_slots, self._held_carries() + other_carries)

    def _held_carries(self) -> list[Carry]:
        if self.carries is None:
            return []
        carries = self.carries.backup_carries()
        for sequence in self.running.values():
            index = sequence.req_index
            if sequence.is_decoding:
                carries.append(self.carries.carry_of(index, self._num_allocated.item(index)))
            else:
                carries.append(sequence.carry)
        return carries
