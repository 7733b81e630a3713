"""Schedules requests that only score.

Their sequences take no row of the request table, so `max_batch_size` does not limit them. They hold their place in the
cache only while their step is put together: steps run in order, so a later step may overwrite what an earlier one
reads. A sequence that is cut between steps finds its tokens in the cache again, as the most recently used.

With recurrent layers, a sequence that branches from an earlier one of the same step waits for the next step, when the
snapshot can be read.
"""

from logitrt.plugins.lora.adapter import Adapter
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.kv_cache.hybrid import Carry, HybridChunk, Resume
from logitrt.runtime.kv_cache.manager import KVCacheManager
from logitrt.runtime.kv_cache.radix_tree import CacheHandle
from logitrt.runtime.messages import EngineOutputs, Failure, Finish, ScoreRequest
from logitrt.runtime.scheduler.adapters.slots import AdapterSlots
from logitrt.runtime.scheduler.hybrid.snapshots import choose_snapshots
from logitrt.runtime.scheduler.images.budget import ImageBudget
from logitrt.runtime.scheduler.images.layout import ImageChunk
from logitrt.runtime.scheduler.scoring.part import ContextRun, ScorePart, ScoreProgress, ScoreTurn
from logitrt.runtime.scheduler.scoring.prefetch import ContextPrefetcher
from logitrt.runtime.scheduler.stats import Counters
from logitrt.runtime.scheduler.turns import TurnQueue


class ScoreQueue:
    def __init__(
        self,
        limits: Limits,
        kv_cache: KVCacheManager,
        counters: Counters,
        queue: TurnQueue[ScoreProgress],
        image_budget: ImageBudget,
        adapters: AdapterSlots,
    ) -> None:
        self._adapters = adapters
        self._limits = limits
        self._kv_cache = kv_cache
        self._hybrid = kv_cache.hybrid
        self._prefetcher = ContextPrefetcher(kv_cache, self._hybrid, limits.table_size) if self._hybrid else None
        self._counters = counters
        self._image_budget = image_budget
        self._unfinished: dict[int, ScoreProgress] = {}  # by request id
        self.queue = queue  # those with sequences to schedule
        self.begun: ScoreProgress | None = None  # the one whose next sequence is partly scheduled
        self.num_waiting = 0  # sequences, not requests
        self.num_running = 0
        self.awaits_snapshot = False  # that is why the latest `schedule` stopped

        # These last for one step.
        self._context_handles: list[CacheHandle] = []
        self._sequence_handles: list[CacheHandle] = []  # each forked from one of the contexts
        self._discards: list[tuple[CacheHandle, int]] = []  # with how many of its last tokens are not worth keeping
        self._step_adapters: list[Adapter] = []  # each holds its slot
        self._next_cell = limits.row_cells

    @property
    def idle(self) -> bool:
        return not self._unfinished

    @property
    def next_length(self) -> int:
        """How many slots the sequence whose turn is next needs, or 0 if there is none."""
        group = self.queue.next_group()
        return group.first.next_length if group else 0

    def lacks_slots(self, spare_slots: int) -> bool:
        """Whether the sequence whose turn is next would leave fewer than `spare_slots`."""
        if not self.queue:
            return False
        num_pinned = len(self.begun.carry.window) if self.begun else 0
        return not self._kv_cache.can_hold(self.next_length, spare_slots, num_pinned)

    def request_ids(self) -> list[int]:
        return list(self._unfinished)

    def add(self, request: ScoreRequest, outputs: EngineOutputs) -> None:
        progress = ScoreProgress(request, bidirectional_images=self._limits.bidirectional_images)
        self._unfinished[request.id] = progress
        if progress.num_unscheduled:
            self.queue.add(progress.group_id, request.id, progress)
        self.num_waiting += progress.num_unscheduled
        self._finish_if_done(progress, outputs)

    def cancel(self, request_id: int, outputs: EngineOutputs) -> None:
        if progress := self._unfinished.get(request_id):
            progress.finish = Finish(request_id, "cancelled")
            self._skip(progress, progress.num_unscheduled)
            self._finish_if_done(progress, outputs)

    def schedule(self, progress: ScoreProgress, turn: ScoreTurn, spare_slots: int) -> tuple[ScorePart | None, bool]:
        """Takes a request's next tokens. Also returns whether it got to the end of the request or of the quota.

        A sequence starts only if all of it fits with `spare_slots` left over. Call `end_step` once the step is full.
        """
        part = ScorePart(progress, self._next_cell)
        first_index = progress.index
        has_room = True
        self.awaits_snapshot = False
        while has_room and progress.num_unscheduled and len(part.tokens) < turn.quota:
            has_room = self._schedule_run(part, progress.run_at(progress.index), turn, spare_slots)
        if self._prefetcher and self.awaits_snapshot and part.tokens:
            self._context_handles += self._prefetcher.fill(part, turn, spare_slots)
        self._next_cell += len(part.cells)
        if not part.tokens:
            return None, False

        part.reserve_logprobs(self._kv_cache)
        part.num_sequences = progress.index - first_index
        progress.parts_in_flight += 1
        self.num_waiting -= part.num_sequences
        self.num_running += part.num_sequences
        self._counters.cached_tokens += part.cached_tokens
        if progress.request.adapter:
            self._hold_adapter(progress.request.adapter, progress)
        if progress.num_computed:
            self._set_begun(progress)
        elif self.begun is progress:
            self._set_begun(None)
        if not progress.num_unscheduled:
            self.queue.remove(progress.request.id)
        return part, has_room

    def _hold_adapter(self, adapter: Adapter, progress: ScoreProgress) -> None:
        """Until the end of the step."""
        if self.begun is progress:
            self._adapters.hold(adapter)
        else:
            self._adapters.take(adapter, self.queue.groups[progress.group_id])
        self._step_adapters.append(adapter)

    def _set_begun(self, progress: ScoreProgress | None) -> None:
        """It holds its adapter's slot between steps, since no other sequence may be cut until it is done."""
        if progress and progress.request.adapter:
            self._adapters.hold(progress.request.adapter)
        if self.begun and self.begun.request.adapter:
            self._adapters.release(self.begun.request.adapter)
        self.begun = progress

    def _schedule_run(self, part: ScorePart, run: ContextRun, turn: ScoreTurn, spare_slots: int) -> bool:
        """Returns whether there was room for the run's sequences, up to the quota."""
        budget = turn.budget
        quota = turn.quota
        progress = part.progress
        max_cells = self._limits.table_size - part.first_cell
        context_tokens = run.context
        is_context_cached = False
        for index in run.indices:
            tokens = context_tokens + progress.tokens[progress.bounds[index] : progress.bounds[index + 1]]
            end = len(tokens) - 1  # the last token is only scored, so its position is not computed
            num_taken = len(part.tokens)
            if num_taken >= quota:
                return True
            budget_left = budget - num_taken
            if budget_left <= 0 or len(part.cells) + end > max_cells:
                return False
            if not is_context_cached:  # matched at first, and again once a sequence has computed it
                context = self._kv_cache.match_prefix(context_tokens, run.extra_keys)
                self._context_handles.append(context)
                part.add_context(context.slots)
                is_context_cached = len(context.slots) == len(context_tokens)

            handle = progress.cache_handle or self._kv_cache.fork(context, tokens, end)
            self._sequence_handles.append(handle)
            if end - len(handle.slots) + spare_slots > self._kv_cache.num_available:
                return False
            if not self._schedule_chunk(part, run, handle, end, budget_left, turn):
                return False
        return True

    def _schedule_chunk(
        self, part: ScorePart, run: ContextRun, handle: CacheHandle, end: int, budget: int, turn: ScoreTurn
    ) -> bool:
        """Adds as much of the next sequence as the budget allows. Returns whether that reached its end."""
        progress = part.progress
        images = run.images
        first_scored = len(run.context) + progress.num_scored
        first_new = len(handle.slots)
        if first_new > first_scored:  # it shares scored tokens, perhaps with an earlier sequence of this part
            part.reserve_logprobs(self._kv_cache)
        start = self._kv_cache.resume_position(handle, end, progress.request.logprob_spec, first_scored, end + 1)
        room = turn.step_room
        hybrid = self._hybrid
        if hybrid:
            resume = hybrid.locate(handle.slots, start, progress.carry)
            self.awaits_snapshot = resume.is_pending
            if resume.is_pending or resume.room <= 0:
                return False
            start = resume.start
            budget = min(budget, resume.room)
            room = min(room, len(part.tokens) + resume.room)
        stop = end if end - start <= budget else start + budget
        if images:
            stop = self._image_budget.chunk_stop(images, start, stop, room - len(part.tokens))
        if stop < end and (turn.whole_only or stop == start or (hybrid and not hybrid.can_carry(progress.carry))):
            return False
        if images:
            self._image_budget.charge(images, start, stop)
            part.image_chunks.append(ImageChunk(images, start, stop, len(part.tokens)))
        self._kv_cache.allocate(handle, stop)
        part.add_chunk(handle, start, stop, first_new, first_scored)
        if hybrid:
            part.hybrid_chunks.append(self._add_hybrid_chunk(progress, run, handle, resume, stop, end))

        if not progress.num_computed:
            self._counters.prompt_tokens += end + 1
        if start < progress.num_computed:  # generating sequences took its slots between two of its chunks
            self._counters.preemptions += 1
        elif progress.num_prefetched:  # what its own request computed for it is no cache hit
            num_own = min(progress.num_prefetched, start - progress.num_computed)
            progress.num_prefetched -= num_own
            part.cached_tokens += start - progress.num_computed - num_own
        else:
            part.cached_tokens += start - progress.num_computed

        if stop < end:
            progress.num_computed = stop
            progress.num_scored += max(0, stop + 1 - first_scored)
            progress.cache_handle = None if self._kv_cache.reuse else handle
            return False
        num_kept = progress.request.num_kept
        if num_kept is not None and num_kept[progress.index] < end:
            self._discards.append((handle, end - num_kept[progress.index]))
        self._kv_cache.keep_only_hold(handle)
        progress.index += 1
        progress.num_computed = 0
        progress.num_scored = 0
        progress.cache_handle = None
        return True

    def _add_hybrid_chunk(
        self, progress: ScoreProgress, run: ContextRun, handle: CacheHandle, resume: Resume, stop: int, end: int
    ) -> HybridChunk:
        assert self._hybrid
        snapshots = []
        if self._hybrid.takes_snapshots:
            guesses = progress.later_resumes(len(run.context), end)
            snapshots = choose_snapshots(resume, progress.branches_after(progress.index, run), guesses)
        return self._hybrid.add_chunk(handle.slots, resume, stop, progress.carry, snapshots, goes_on=stop < end)

    def end_step(self) -> None:
        """Lets go of what the step's sequences held, but for a handle that is kept for a next chunk."""
        for kept in self.cache_handles():
            if kept in self._sequence_handles:
                self._sequence_handles.remove(kept)
        self._kv_cache.release(*self._sequence_handles, *self._context_handles)
        for handle, count in self._discards:
            self._kv_cache.discard(handle, count)
        while self._step_adapters:
            self._adapters.release(self._step_adapters.pop())
        self._discards = []
        self._sequence_handles = []
        self._context_handles = []
        self._next_cell = self._limits.row_cells

    def cache_handles(self) -> list[CacheHandle]:
        """Those that are held between steps."""
        progress = self.begun
        return [progress.cache_handle] if progress and progress.cache_handle else []

    def carries(self) -> list[Carry]:
        """Those that are held between steps."""
        return [self.begun.carry] if self.begun else []

    def preempt(self) -> bool:
        """Frees the K/V slots that a half-computed sequence holds between steps. Returns whether there were any."""
        progress = self.begun
        if progress is None:
            return False
        if progress.cache_handle is None:
            return self._hybrid is not None and self._hybrid.release_window(progress.carry)
        self._release_kept(progress)
        return True

    def put_back_begun(self) -> None:
        """A half-computed sequence lets go of all that it holds, and waits for a turn again. It keeps its records."""
        if self.begun:
            self._release_kept(self.begun)
        self._set_begun(None)

    def _release_kept(self, progress: ScoreProgress) -> None:
        if self._hybrid:
            self._hybrid.release(progress.carry)
        if progress.cache_handle:
            self._kv_cache.release(progress.cache_handle)
            progress.cache_handle = None

    def complete(self, part: ScorePart, outputs: EngineOutputs) -> None:
        """Reports a part whose step is done."""
        outputs.scored.append(part.result(self._kv_cache))
        self.num_running -= part.num_sequences
        part.progress.parts_in_flight -= 1
        self._finish_if_done(part.progress, outputs)

    def fail_running(self, error: Failure, outputs: EngineOutputs) -> None:
        """Sequences that have begun get no more records. Those that have not will still run."""
        self.num_running = 0
        for progress in list(self._unfinished.values()):
            if progress.parts_in_flight or progress.num_computed:
                progress.parts_in_flight = 0
                if progress.finish.reason == "length":
                    progress.finish = Finish(progress.request.id, "error", error)
                self._skip(progress, 1 if progress.num_computed else 0)
                self._finish_if_done(progress, outputs)

    def _skip(self, progress: ScoreProgress, count: int) -> None:
        """Gives up on the next `count` sequences."""
        self._release_kept(progress)
        if self.begun is progress:
            self._set_begun(None)
        progress.index += count
        progress.num_computed = 0
        progress.num_scored = 0
        self.num_waiting -= count
        if not progress.num_unscheduled:
            self.queue.remove(progress.request.id)

    def _finish_if_done(self, progress: ScoreProgress, outputs: EngineOutputs) -> None:
        if not progress.num_unscheduled and not progress.parts_in_flight:
            del self._unfinished[progress.request.id]
            outputs.finished.append(progress.finish)
