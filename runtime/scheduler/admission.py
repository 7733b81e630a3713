"""Decides whose prefills fill a step, so that no caller waits for another's queue.

Groups take turns, and a turn is an equal share of the step. At most one sequence is partly prefilled at a time, since
two could each hold the slots that the other needs. While others wait it gets half of each step, and the other half goes
to sequences that fit there whole. A token of a generating sequence takes a whole step, so steps are shorter while one
of those shares the engine with another group. Images may end a chunk sooner or later: see `ImageBudget`.
A group whose adapter has no slot is passed over, and holds up nobody: see `AdapterSlots`. So is a sequence that
waits a step for a snapshot of a recurrent state.
"""

import itertools
from dataclasses import dataclass, field
from operator import attrgetter

from logitrt.runtime.backends.base import Limits
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.runtime.kv_cache.hybrid import HybridChunk, Resume
from logitrt.runtime.kv_cache.manager import KVCacheManager
from logitrt.runtime.kv_cache.radix_tree import CacheHandle
from logitrt.runtime.scheduler.adapters.slots import AdapterSlots, Waiter
from logitrt.runtime.scheduler.hybrid.snapshots import PROMPT_END_MARGIN, choose_snapshots
from logitrt.runtime.scheduler.images.budget import ImageBudget
from logitrt.runtime.scheduler.pacing import Pacer
from logitrt.runtime.scheduler.request_table import RequestTable
from logitrt.runtime.scheduler.scoring.part import ScorePart, ScoreProgress, ScoreTurn
from logitrt.runtime.scheduler.scoring.queue import ScoreQueue
from logitrt.runtime.scheduler.sequence import Chunk, Sequence
from logitrt.runtime.scheduler.stats import Counters
from logitrt.runtime.scheduler.turns import Group, TurnQueue

_MAX_SKIPPED_GROUPS = 16  # in one step; each costs a look at the cache


@dataclass(slots=True)
class Prefills:
    """Those of one step."""

    step_number: int
    paced_size: int  # the tokens that groups share between them
    budget: int  # tokens that are left at the step's pace
    reserve: int  # further tokens that the step could hold. Only a sequence or span that must run whole takes them
    chunks: list[Chunk] = field(default_factory=list)
    score_parts: list[ScorePart] = field(default_factory=list)
    admitted: list[int] = field(default_factory=list)  # the requests that start in this step
    skipped: set[int] = field(default_factory=set)  # the groups that get no more of it
    passed_over: list[int] = field(default_factory=list)  # the requests that wait for a snapshot of this step
    max_skipped: int = _MAX_SKIPPED_GROUPS

    @property
    def step_room(self) -> int:
        return self.budget + self.reserve


def _needs_adapter(group: Waiter) -> bool:
    return bool(group.items) and group.first.request.adapter is not None


class Admission:
    def __init__(
        self,
        limits: Limits,
        kv_cache: KVCacheManager,
        table: RequestTable,
        counters: Counters,
        image_features: ImageFeatures | None,
        adapters: AdapterSlots,
    ) -> None:
        self._adapters = adapters
        self._limits = limits
        self._kv_cache = kv_cache
        self._hybrid = kv_cache.hybrid
        self._table = table
        self._counters = counters
        self.pacer = Pacer(limits)
        turns = itertools.count(1)
        self.waiting: TurnQueue[Sequence] = TurnQueue(turns)
        self.images = ImageBudget(limits, image_features)
        self.scores = ScoreQueue(limits, kv_cache, counters, TurnQueue(turns), self.images, adapters)
        self._last_served: int | None = None  # its turn ends only at the next one, so a group that came since is ahead
        self._promised: int | None = None  # the waiting request for which room has been made

    def victim(self) -> Sequence | None:
        """A sequence to preempt, if one group holds the rows or the slots that a much smaller one waits for.

        A group never loses its last sequence this way, so every group that has started goes on.
        """
        sizes = self._table.group_sizes
        if len(sizes) == len(self._table.running) or not (self.waiting.groups or self.scores.queue.groups):
            return None
        largest_size = max(sizes.values())
        if self.scores.lacks_slots(len(self._table.running)):
            return self._table.newest_of_largest_group()

        groups = itertools.islice(self.waiting.groups.values(), self._limits.max_batch_size + 1)
        smaller = (group for group in groups if sizes.get(group.id, 0) + 2 <= largest_size)
        group = next(itertools.filterfalse(self._lacks_adapter, smaller), None)
        if group is None:
            return None
        if self._table.free_indices and (group.id in sizes or self._would_fit(group.first)):
            return None
        self.waiting.move_to_front(group.id)
        self._promised = group.first.request.id
        return self._table.newest_of_largest_group()

    def schedule(self, budget: int, step_number: int) -> Prefills:
        """Call `end_step` once the step's inputs are built."""
        paced_size = self.pacer.prefill_tokens(self._needs_short_steps())
        paced_budget = min(budget, paced_size)
        prefills = Prefills(step_number, paced_size, paced_budget, reserve=budget - paced_budget)
        self.images.start_step(paced_size, budget)
        if self._adapters.is_awaited:
            self._adapters.keep_in_line(_needs_adapter)
        has_room = not budget or self._continue_begun(prefills)
        while has_room and prefills.budget > 0 and len(prefills.skipped) < prefills.max_skipped:
            has_room = self._take_turn(prefills) and not self.images.is_blocked
        return prefills

    def end_step(self, prefills: Prefills) -> None:
        if not self.scores.idle:
            self.scores.end_step()
        if self._hybrid:
            self._hybrid.end_step()
            for request_id in reversed(prefills.passed_over):
                self.waiting.move_in_group(request_id, to_front=True)

    def _needs_short_steps(self) -> bool:
        """Groups that only score still fill whole steps between them."""
        running = self._table.group_sizes
        waiting = self.waiting.groups
        if self.scores.queue.groups:
            return bool(running or waiting)
        return len(running) > 1 or len(waiting) > 1 or bool(running and waiting and running.keys() != waiting.keys())

    @property
    def _num_groups(self) -> int:
        """Those that could start something. Scoring needs no row of the table, so it passes those who await one."""
        return len(self.scores.queue.groups) + (len(self.waiting.groups) if self._table.free_indices else 0)

    @property
    def _whole_only(self) -> bool:
        """Also while an image waits for a fresh step, since a sequence that began now would go first in that."""
        return self._table.prefilling is not None or self.scores.begun is not None or self.images.is_awaited

    def _continue_begun(self, prefills: Prefills) -> bool:
        """Goes on with the sequence that is partly prefilled. Returns False if it waits for slots or room."""
        begun = self._table.prefilling or self.scores.begun
        if begun is None:
            return True
        is_queued = begun.group_id in self.scores.queue.groups
        if self._table.free_indices and begun.group_id in self.waiting.groups:
            is_queued = True
        is_alone = self._num_groups == int(is_queued)
        share = prefills.budget if is_alone else (prefills.budget + 1) // 2

        if isinstance(begun, ScoreProgress):
            turn = ScoreTurn(share, prefills.step_room, quota=share if is_alone else 1, whole_only=False)
            self._add_score_part(prefills, begun, turn)
            has_room = prefills.step_room < turn.step_room
        else:
            self._kv_cache.match_more(begun.cache_handle)
            has_room = self._add_chunk(prefills, begun, share)
        self._last_served = begun.group_id
        if not self._whole_only:
            return True
        prefills.skipped.add(begun.group_id)
        self.images.keep_for_others(prefills.paced_size)
        return has_room

    def _take_turn(self, prefills: Prefills) -> bool:
        """Returns False if the step should take nothing more."""
        if self._last_served is not None:
            self.waiting.move_to_back(self._last_served)
            self.scores.queue.move_to_back(self._last_served)
            self._last_served = None
        generating = self.waiting.next_group(prefills.skipped) if self._table.free_indices else None
        scoring = self.scores.queue.next_group(prefills.skipped)
        if scoring and (generating is None or scoring.turn < generating.turn):
            return self._score(prefills, scoring)
        return generating is not None and self._generate(prefills, generating)

    def _lacks_adapter(self, group: Waiter) -> bool:
        adapter = group.first.request.adapter
        return adapter is not None and self._adapters.find(adapter, group) is None

    def _skip_without_adapters(self, prefills: Prefills) -> None:
        """Puts every group that lacks a slot in line. That costs no look at the cache, so any number may be skipped."""
        groups: list[Waiter] = [*self.waiting.groups.values(), *self.scores.queue.groups.values()]
        for group in sorted(groups, key=attrgetter("turn")):
            if group.id not in prefills.skipped and self._lacks_adapter(group):
                self._adapters.join_line(group)
                prefills.skipped.add(group.id)
                prefills.max_skipped += 1

    def _room(self, prefills: Prefills) -> int:
        """The most tokens that the next sequence may take."""
        return prefills.step_room if self._whole_only else prefills.budget

    def _quota(self, total: int) -> int:
        return max(1, total // self._num_groups)

    def _score(self, prefills: Prefills, group: Group[ScoreProgress]) -> bool:
        if self._lacks_adapter(group):
            self._skip_without_adapters(prefills)
            return True
        quota = min(prefills.budget, self._quota(prefills.paced_size))
        turn = ScoreTurn(self._room(prefills), prefills.step_room, quota, self._whole_only)
        if self._add_score_part(prefills, group.first, turn):
            return True
        # One that waits for slots holds up the rest, so that no later one takes what it is waiting for.
        prefills.skipped.add(group.id)
        return self._whole_only or self.scores.awaits_snapshot

    def _add_score_part(self, prefills: Prefills, progress: ScoreProgress, turn: ScoreTurn) -> bool:
        """Returns whether there was room for all that the turn allows."""
        is_new = not progress.has_started
        part, has_room = self.scores.schedule(progress, turn, spare_slots=len(self._table.running))
        if part:
            prefills.score_parts.append(part)
            prefills.budget -= len(part.tokens)
            self._last_served = progress.group_id
            if is_new:
                prefills.admitted.append(progress.request.id)
        return has_room

    def _generate(self, prefills: Prefills, group: Group[Sequence]) -> bool:
        budget_at_end = max(0, prefills.budget - self._quota(prefills.paced_size))
        for _ in range(self._quota(len(self._table.free_indices))):
            sequence = group.first
            if sequence.request.adapter and self._lacks_adapter(group):
                self._skip_without_adapters(prefills)
                break
            room = self._room(prefills)
            if not self._admit(prefills, sequence, room):
                if sequence.request.id in prefills.passed_over:
                    self._pass_over(prefills, group)
                    return True
                # Only a group with nothing running holds up the rest, so that none takes the slots that it waits for.
                prefills.skipped.add(group.id)
                return self._whole_only or group.id in self._table.group_sizes
            self._add_chunk(prefills, sequence, room)
            self._last_served = group.id
            if not group.items or prefills.budget <= budget_at_end:
                break
        return True

    def _pass_over(self, prefills: Prefills, group: Group[Sequence]) -> None:
        """Lets the rest of the group go before its first, so that one step computes many prompts that have `n` > 1."""
        assert self._hybrid
        self.waiting.move_in_group(group.first.request.id, to_front=False)
        has_rows = len(prefills.passed_over) < len(self._table.free_indices)
        if group.first.request.id in prefills.passed_over or not has_rows or not self._hybrid.can_work_ahead:
            prefills.skipped.add(group.id)

    def _admit(self, prefills: Prefills, sequence: Sequence, room: int) -> bool:
        request = sequence.request
        spare_slots = 0
        if sequence.group_id in self._table.group_sizes:  # it may not take back the room that was made for others
            if self._promised is not None and self._promised != request.id and self._promised in self.waiting:
                return False
            spare_slots = self.scores.next_length
        handle = self._kv_cache.match_prefix(sequence.tokens, sequence.extra_keys)
        is_too_long = (self._whole_only or sequence.images) and not self._has_room(prefills, sequence, handle, room)
        lacks_state = self._hybrid and not self._has_state(prefills, sequence, handle)
        if lacks_state or is_too_long or not self._fits(sequence, handle, spare_slots):
            self._kv_cache.release(handle)
            return False

        if request.adapter:
            self._adapters.take(request.adapter, self.waiting.groups[sequence.group_id])
        self.waiting.remove(request.id)
        self._table.add(sequence, handle)
        if self._promised == request.id:
            self._promised = None
        if not sequence.was_preempted:
            self._counters.prompt_tokens += len(request.prompt)
            prefills.admitted.append(request.id)
        return True

    def _has_state(self, prefills: Prefills, sequence: Sequence, handle: CacheHandle) -> bool:
        """Whether this step can give it a state to start from, and a slot to keep its own in."""
        assert self._hybrid
        if not self._hybrid.states:
            return True
        if not self._locate(sequence, handle).is_pending:
            return self._hybrid.can_carry(sequence.carry)
        if sequence.request.id not in prefills.passed_over:
            prefills.passed_over.append(sequence.request.id)
        return False

    def _has_room(self, prefills: Prefills, sequence: Sequence, handle: CacheHandle, room: int) -> bool:
        """For its first chunk, or for all of it if no sequence may begin."""
        start = self._locate(sequence, handle).start if self._hybrid else self._start_of(sequence, handle)
        stop = min(sequence.prefill_end, start + room)
        if sequence.images:
            stop = self.images.chunk_stop(sequence.images, start, stop, prefills.step_room)
        return stop == sequence.prefill_end if self._whole_only else stop > start

    def _fits(self, sequence: Sequence, handle: CacheHandle, spare_slots: int = 0) -> bool:
        """Its whole prefill must fit, with a slot to spare for every other sequence, or it would soon be preempted."""
        num_needed = sequence.prefill_end - len(handle.slots) + len(self._table.running) + spare_slots
        if num_needed > self._kv_cache.num_available:
            return False
        if not self._limits.window_tokens:
            return True
        # The window pool need only hold a full window and a step of it.
        resume = self._locate(sequence, handle)
        window = self._limits.window
        at_most = max(0, window - 1 - resume.start) + self._limits.max_num_tokens
        num_needed = min(sequence.prefill_end - resume.start, at_most)
        return num_needed + len(self._table.running) + min(spare_slots, window) <= resume.room

    def _would_fit(self, sequence: Sequence) -> bool:
        handle = self._kv_cache.match_prefix(sequence.tokens, sequence.extra_keys)
        fits = self._fits(sequence, handle)
        self._kv_cache.release(handle)
        return fits

    def _start_of(self, sequence: Sequence, handle: CacheHandle) -> int:
        """The first position that the cache cannot provide."""
        prompt = sequence.prompt_logprobs
        if prompt is None:
            return self._kv_cache.resume_position(handle, sequence.prefill_end)
        return self._kv_cache.resume_position(
            handle, sequence.prefill_end, prompt.logprob_spec, prompt.first_unplanned, prompt.prompt_length
        )

    def _locate(self, sequence: Sequence, handle: CacheHandle) -> Resume:
        assert self._hybrid
        return self._hybrid.locate(handle.slots, self._start_of(sequence, handle), sequence.carry)

    def _add_hybrid_chunk(self, sequence: Sequence, resume: Resume, stop: int) -> HybridChunk:
        assert self._hybrid
        snapshots = []
        if self._hybrid.takes_snapshots:
            group = self.waiting.groups.get(sequence.group_id)
            branches = (follower.branch_point for follower in group.items.values()) if group else ()
            snapshots = choose_snapshots(resume, branches, [len(sequence.request.prompt) - PROMPT_END_MARGIN])
        slots = sequence.cache_handle.slots
        return self._hybrid.add_chunk(slots, resume, stop, sequence.carry, snapshots, goes_on=True)

    def _add_chunk(self, prefills: Prefills, sequence: Sequence, budget: int) -> bool:
        """Adds as long a chunk as the budget allows. Returns False if there is none, or if it was short of slots."""
        handle = sequence.cache_handle
        end = sequence.prefill_end
        resume = self._locate(sequence, handle) if self._hybrid else None
        start = resume.start if resume else max(self._start_of(sequence, handle), sequence.num_computed)
        first_new = len(handle.slots)
        images = sequence.images
        stop = min(end, start + budget)
        if images:
            stop = self.images.chunk_stop(images, start, stop, prefills.step_room)
        slots_end = first_new + self._kv_cache.num_available
        if resume:
            slots_end = min(slots_end, start + resume.room)
        has_slots = stop <= slots_end
        if not has_slots:  # older sequences have taken them since it was admitted
            span = images.span_cut_by(slots_end) if images else None
            stop = span.start if span else slots_end
        if stop <= start:
            return False

        if images:
            self.images.charge(images, start, stop)
        self._kv_cache.allocate(handle, stop)
        prompt = sequence.prompt_logprobs
        record_plan = prompt.plan_chunk(start, stop, handle.slots, self._kv_cache) if prompt else None
        is_last = stop == end
        samples = is_last and sequence.request.max_tokens > 0
        chunk = Chunk(sequence, start, stop, first_new, sequence.num_computed, is_last, samples, record_plan)
        if resume:
            chunk.hybrid = self._add_hybrid_chunk(sequence, resume, stop)

        if start > sequence.num_computed and not sequence.was_preempted:
            num_skipped = start - sequence.num_computed
            sequence.cached_tokens += num_skipped
            self._counters.cached_tokens += num_skipped
        self._table.add_chunk(chunk, prefills.step_number)
        prefills.chunks.append(chunk)
        prefills.budget -= stop - start
        return has_slots
