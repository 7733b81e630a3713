"""Schedules requests that only score.

Their sequences take no row of the request table, so `max_batch_size` does not limit them. They hold their place in the
cache only while their step is put together: steps run in order, so a later step may overwrite what an earlier one
reads. A sequence that is cut between steps finds its tokens in the cache again, as the most recently used.
"""

from typing import NamedTuple

from logitrt.plugins.lora.adapter import Adapter
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.kv_cache.manager import KVCacheManager
from logitrt.runtime.kv_cache.radix_tree import CacheHandle
from logitrt.runtime.messages import EngineOutputs, Failure, Finish, ScoreRequest
from logitrt.runtime.scheduler.adapters.slots import AdapterSlots
from logitrt.runtime.scheduler.images.budget import ImageBudget
from logitrt.runtime.scheduler.images.layout import ImageChunk, ImageLayout
from logitrt.runtime.scheduler.scoring.part import ContextRun, ScorePart, ScoreProgress
from logitrt.runtime.scheduler.stats import Counters
from logitrt.runtime.scheduler.turns import TurnQueue


class ScoreTurn(NamedTuple):
    """How much of a step one request may take."""

    budget: int  # tokens at most, but to finish an image's span
    step_room: int  # the tokens that the whole step can still hold
    quota: int  # no sequence starts once this many tokens are taken
    whole_only: bool  # a sequence that does not fit in the budget is left, and not cut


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
        self._counters = counters
        self._image_budget = image_budget
        self._unfinished: dict[int, ScoreProgress] = {}  # by request id
        self.queue = queue  # those with sequences to schedule
        self.begun: ScoreProgress | None = None  # the one whose next sequence is partly scheduled
        self.num_waiting = 0  # sequences, not requests
        self.num_running = 0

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
        while has_room and progress.num_unscheduled and len(part.tokens) < turn.quota:
            has_room = self._schedule_run(part, progress.next_run(), turn, spare_slots)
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
            first_scored = len(context_tokens) + progress.num_scored
            if not self._schedule_chunk(part, handle, first_scored, end, budget_left, turn, run.images):
                return False
        return True

    def _schedule_chunk(
        self,
        part: ScorePart,
        handle: CacheHandle,
        first_scored: int,
        end: int,
        budget: int,
        turn: ScoreTurn,
        images: ImageLayout | None,
    ) -> bool:
        """Adds as much of the next sequence as the budget allows. Returns whether that reached its end."""
        progress = part.progress
        first_new = len(handle.slots)
        if first_new > first_scored:  # it shares scored tokens, perhaps with an earlier sequence of this part
            part.reserve_logprobs(self._kv_cache)
        start = self._kv_cache.resume_position(handle, end, progress.request.logprob_spec, first_scored, end + 1)
        stop = end if end - start <= budget else start + budget
        if images:
            stop = self._image_budget.chunk_stop(images, start, stop, turn.step_room - len(part.tokens))
        if stop < end and (turn.whole_only or stop == start):
            return False
        if images:
            self._image_budget.charge(images, start, stop)
            part.image_chunks.append(ImageChunk(images, start, stop, len(part.tokens)))
        self._kv_cache.allocate(handle, stop)
        part.add_chunk(handle, start, stop, first_new, first_scored)

        if not progress.num_computed:
            self._counters.prompt_tokens += end + 1
        if start < progress.num_computed:  # generating sequences took its slots between two of its chunks
            self._counters.preemptions += 1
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

    def preempt(self) -> bool:
        """Frees what a half-computed sequence holds between steps. Returns whether there was anything."""
        progress = self.begun
        if progress is None or progress.cache_handle is None:
            return False
        self._release_kept(progress)
        return True

    def put_back_begun(self) -> None:
        """A half-computed sequence lets go of all that it holds, and waits for a turn again. It keeps its records."""
        self.preempt()
        self._set_begun(None)

    def _release_kept(self, progress: ScoreProgress) -> None:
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
