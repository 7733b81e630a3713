"""Decides what each step computes.

Each step schedules decodes first, then fills its token budget with prefill chunks, which `Admission` chooses. A cache
hit and a return from preemption are prefills too. Requests that only score wait in the `ScoreQueue`, and share the
budget. When decodes lack slots, the newest sequence of the largest group is preempted.
"""

from collections import deque

import numpy as np

from logitrt.runtime.backends.base import Limits, LmHeadBatch
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.runtime.guided.requests import GuidedRequests
from logitrt.runtime.kv_cache.hybrid import Carry, HybridCache
from logitrt.runtime.kv_cache.manager import KVCacheManager
from logitrt.runtime.messages import EngineOutputs, Failure, Finish, Request, ScoreRequest
from logitrt.runtime.scheduler.adapters.slots import AdapterSlots
from logitrt.runtime.scheduler.admission import Admission, Prefills
from logitrt.runtime.scheduler.collect_outputs import OutputCollector
from logitrt.runtime.scheduler.hybrid.batch import add_hybrid_slots
from logitrt.runtime.scheduler.hybrid.snapshots import BranchFinder
from logitrt.runtime.scheduler.prepare_inputs import add_adapters, add_images, add_logits_processors, prepare_step
from logitrt.runtime.scheduler.request_table import Decodes, RequestTable
from logitrt.runtime.scheduler.sequence import Sequence
from logitrt.runtime.scheduler.stats import Counters
from logitrt.runtime.scheduler.step import InFlightStep
from logitrt.utils.arrays import Array


class Scheduler:
    def __init__(
        self, limits: Limits, vocab_size: int, *, reuse: bool = True, image_features: ImageFeatures | None = None
    ) -> None:
        self._limits = limits
        self.vocab_size = vocab_size
        self._image_features = image_features
        self.guided = GuidedRequests()
        self._counters = Counters()
        self._hybrid = HybridCache(limits, reuse=reuse) if limits.state_slots or limits.window_tokens else None
        self._branches = BranchFinder()
        self._kv_cache = KVCacheManager(limits.kv_tokens, reuse=reuse, hybrid=self._hybrid)
        self._adapters = AdapterSlots(limits.max_loras)
        self._table = RequestTable(limits, vocab_size, self._kv_cache, self.guided, self._adapters)
        self._admission = Admission(limits, self._kv_cache, self._table, self._counters, image_features, self._adapters)
        self._waiting = self._admission.waiting
        self._scores = self._admission.scores
        self._collector = OutputCollector(
            vocab_size, self._kv_cache, self._table, self._scores, self.guided, self._counters
        )
        self._in_flight: deque[InFlightStep] = deque()  # oldest first
        self._num_steps = 0  # scheduled so far
        self._outputs = EngineOutputs()

    @property
    def idle(self) -> bool:
        return not (self._table.running or self._waiting or self.guided.waiting) and self._scores.idle

    @property
    def is_scoring(self) -> bool:
        return not self._scores.idle

    def add(self, request: Request | ScoreRequest) -> None:
        if isinstance(request, ScoreRequest):
            self._scores.add(request, self._outputs)
            return
        sequence = Sequence(request, self.vocab_size, bidirectional_images=self._limits.bidirectional_images)
        if self._hybrid:
            sequence.carry = Carry()
            if self._hybrid.takes_snapshots:
                sequence.branch_point = self._branches.add(sequence)
        if request.grammar:
            self.guided.add(sequence, request.grammar)
        else:
            self._waiting.add(sequence.group_id, request.id, sequence)

    def cancel(self, request_id: int) -> None:
        if self._waiting.remove(request_id) or self.guided.waiting.pop(request_id, None) is not None:
            self._outputs.finished.append(Finish(request_id, "cancelled"))
        elif sequence := self._table.running.get(request_id):
            self._table.finish(sequence, "cancelled")
            self._release_finished()
        else:
            self._scores.cancel(request_id, self._outputs)

    def cancel_all(self) -> None:
        for request_id in [sequence.request.id for sequence in self._sequences()] + self._scores.request_ids():
            self.cancel(request_id)

    def _sequences(self) -> list[Sequence]:
        return [*self._table.running.values(), *self._waiting, *self.guided.waiting.values()]

    def schedule(self) -> InFlightStep | None:
        """The next step, or None if there is nothing to do until a step in flight or a grammar bitmask is done."""
        if self.guided.waiting or self.guided.late:
            for sequence in self.guided.take_ready():
                self._enqueue(sequence)

        if self._hybrid:
            self._table.start_step()

        while victim := self._admission.victim():
            if self._in_flight:
                return None  # a sequence cannot be preempted while it is in a step
            self._preempt(victim)

        has_preempted = False
        req_indices = self._table.decodable()
        while not self._kv_cache.can_decode(len(req_indices)):
            if self._in_flight:
                return None  # besides, those steps may free slots
            self._free_slots()
            has_preempted = True
            req_indices = self._table.decodable()
        if self.guided.late:
            req_indices = np.setdiff1d(req_indices, list(self.guided.late))
        if self._limits.state_slots and self.guided.running:
            req_indices = self._table.protect_guided_states(req_indices)

        decodes = None
        if len(req_indices):
            decodes = self._table.allocate_decodes(req_indices, self._num_steps + 1)
        # After a preemption, the slots that it freed are for the decodes alone.
        budget = 0 if has_preempted else self._limits.max_num_tokens - len(req_indices)
        prefills = self._admission.schedule(budget, self._num_steps + 1)
        step = None
        if decodes or prefills.chunks or prefills.score_parts:
            step = self._add_step(req_indices, decodes, prefills)
        self._admission.end_step(prefills)
        return self.schedule() if step is None and has_preempted else step

    def _add_step(self, req_indices: Array, decodes: Decodes | None, prefills: Prefills) -> InFlightStep:
        step = prepare_step(decodes, prefills.chunks, prefills.score_parts, self._limits.max_seq_len)
        if self._hybrid and self._table.carries:
            add_hybrid_slots(step, req_indices, self._table.carries, self._hybrid)
        if self._admission.images.is_used or self._table.rope_shifts:
            add_images(step, decodes, self._table.rope_shifts)
        if self._adapters.is_used:
            add_adapters(step, self._table.adapter_slots[req_indices], self._adapters, self._num_steps + 1)
        self._outputs.admitted += prefills.admitted
        self._num_steps += 1
        self._admission.pacer.record_step(step.batch.tokens)
        self._counters.computed_tokens += len(step.batch.tokens)
        self._in_flight.append(step)
        return step

    def _enqueue(self, sequence: Sequence) -> None:
        """A sequence that was preempted goes to the front of its group."""
        self._waiting.add(sequence.group_id, sequence.request.id, sequence, is_first=sequence.was_preempted)

    def _free_slots(self) -> None:
        """For the decodes. Whoever gives way gets the next turn."""
        if self._scores.preempt():
            return
        victim = self._table.newest_of_largest_group()
        self._preempt(victim)
        if victim.request.id in self._waiting:
            self._waiting.move_to_front(victim.group_id)

    def _preempt(self, sequence: Sequence) -> None:
        self._table.preempt(sequence)
        self._counters.preemptions += 1
        if sequence.matcher and not sequence.matcher.job.done():
            # A decode can be called off if its bitmask is late, but the sample that ends a prefill cannot.
            self.guided.waiting[sequence.request.id] = sequence
        else:
            self._enqueue(sequence)

    def apply_grammar_bitmask(self, step: InFlightStep, timeout: float) -> None:
        """Waits for the bitmasks of the step's samples. The outputs of all earlier steps must have arrived.

        A sequence whose bitmask is late holds up no other: its decode is called off, and scheduled again later.
        """
        matchers = self.guided.matchers_of(step.sampled_indices)
        has_other_work = len(step.batch.counts) > len(matchers)
        late = self.guided.wait_for_bitmasks(matchers, timeout, has_other_work)
        for req_index, matcher in matchers.items():
            if req_index not in late and (error := matcher.error):
                self._table.finish(self._table.sequence_at(req_index), "error", error)
        if late:
            late_indices = np.array(list(late))
            self._table.rollback_decodes(late_indices)
            step.drop_samples(late_indices)

    def lm_head_batch(self, step: InFlightStep) -> LmHeadBatch:
        """What the executor's `sample` takes. With guided requests, call `apply_grammar_bitmask` first."""
        if self._table.with_processors:
            return add_logits_processors(step, self._table.with_processors)
        return step.lm_head

    def update_from_output(self, records: Array) -> None:
        """Takes the records of the oldest step in flight."""
        self._collector.collect(self._in_flight[0], records, self._outputs)
        self._in_flight.popleft()
        self._release_finished()

    def _release_finished(self) -> None:
        num_steps_done = self._num_steps - len(self._in_flight)
        self._outputs.finished += self._table.release_finished(num_steps_done)

    def fail_running(self, error: Failure) -> None:
        """After a failed step nothing cached can be trusted. So all that has begun fails, and caches are emptied."""
        self._in_flight.clear()
        for sequence in self._table.running.values():
            self._table.finish(sequence, "error", error)
        self._release_finished()
        self._scores.fail_running(error, self._outputs)
        self._clear_caches()

    def _clear_caches(self) -> None:
        self._kv_cache.clear()
        self._adapters.clear()
        if self._image_features:
            self._image_features.clear()

    def reset_caches(self) -> None:
        """Only with no step in flight. Whatever has begun computes its K/V again, and loads its adapter again."""
        for sequence in reversed(list(self._table.running.values())):  # each goes to the front of its group
            self._preempt(sequence)
        self._scores.put_back_begun()
        self._clear_caches()

    def weights_changed(self) -> int:
        """Only with no step in flight, and no scoring begun. Returns the new version of the weights.

        A sequence under way keeps only its tokens, so each of its later records is the new model's own.
        """
        self.reset_caches()
        for sequence in self._sequences():
            sequence.forget_prompt_logprobs()
        self._counters.weight_version += 1
        return self._counters.weight_version

    def take_outputs(self) -> EngineOutputs:
        """What has happened since the last call."""
        outputs = self._outputs
        self._outputs = EngineOutputs()
        outputs.stats = vars(self._counters) | {
            "running": len(self._table.running) + self._scores.num_running,
            "waiting": len(self._waiting) + len(self.guided.waiting) + self._scores.num_waiting,
            "cached_logprobs": self._kv_cache.num_loaded_logprobs,
            "encoded_tiles": self._image_features.num_encoded_tiles if self._image_features else 0,
            "kv_tokens_used": self._kv_cache.num_slots - self._kv_cache.num_available,
            "kv_tokens_total": self._kv_cache.num_slots,
        }
        return outputs

    def check_integrity(self) -> None:
        """Between steps: raises `AssertionError` unless every row and every slot is accounted for."""
        self._table.check_integrity(self._scores.cache_handles(), self._scores.carries())
        holders = [*self._table.running.values(), self._scores.begun]
        self._adapters.check_integrity(each.request.adapter for each in holders if each and each.request.adapter)
