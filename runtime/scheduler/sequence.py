"""A generation request inside the scheduler, and the chunks in which it is prefilled."""

from dataclasses import dataclass

from logitrt.runtime.guided.grammar import GrammarMatcher
from logitrt.runtime.kv_cache.hybrid import Carry, HybridChunk
from logitrt.runtime.kv_cache.radix_tree import CacheHandle
from logitrt.runtime.messages import Finish, Request
from logitrt.runtime.scheduler.adapters.keys import with_adapter
from logitrt.runtime.scheduler.images.layout import ImageLayout
from logitrt.runtime.scheduler.prompt_logprobs import PromptLogprobs, RecordPlan


class Sequence:
    """What changes with every decode is not here, but in the `RequestTable`."""

    req_index: int  # while it runs: its row of the request table, and of the executor's tables
    cache_handle: CacheHandle  # while it runs
    carry: Carry  # only with a `HybridCache`. While the sequence decodes, the request table has it instead
    branch_point = 0  # only with snapshots: where it could resume, once the one before it in its group has run

    def __init__(self, request: Request, vocab_size: int, *, bidirectional_images: bool) -> None:
        self.request = request
        self.group_id = request.id if request.group_id is None else request.group_id
        self.tokens = request.prompt  # to prefill: the prompt, and after a preemption what it had generated
        self.prefill_end = len(request.prompt)
        if not request.max_tokens:  # the last token is only scored, so its position is not computed
            self.prefill_end = max(self.prefill_end - 1, 1)
        self.extra_keys = request.extra_keys
        if request.adapter:
            self.extra_keys = with_adapter(request.extra_keys, request.adapter)
        self.images: ImageLayout | None = None
        if request.images:
            self.images = ImageLayout(request.images, self.prefill_end, is_bidirectional=bidirectional_images)
            self.extra_keys = self.images.cache_keys(self.extra_keys)
        self.num_computed = 0  # positions of `tokens` that are scheduled, or skipped as cached
        self.cached_tokens = 0  # positions of the prompt that were skipped
        self.is_decoding = False  # its last chunk is scheduled, and it samples
        self.was_preempted = False
        self.prompt_done = False  # its `PromptDone` has been sent
        self.finish: Finish | None = None
        self.matcher: GrammarMatcher | None = None
        self.prompt_logprobs: PromptLogprobs | None = None
        if request.prompt_logprob_spec:
            self.prompt_logprobs = PromptLogprobs(
                request.prompt_logprob_spec, request.prompt, request.images, vocab_size
            )

    def forget_prompt_logprobs(self) -> None:
        """For new weights. A prompt that is half scored starts again, and one that is done never enters the cache."""
        if self.prompt_done:
            self.prompt_logprobs = None
        elif self.prompt_logprobs:
            self.prompt_logprobs.first_unplanned = 1


@dataclass(slots=True)
class Chunk:
    """The positions from `start` to `stop` of a sequence's prefill, computed in one step."""

    sequence: Sequence
    start: int
    stop: int
    first_new: int  # positions before it are cached: they are computed for their logits only, and write no K/V
    first_edit: int  # the executor's slot table lacks the slots from this position on
    is_last: bool
    samples: bool  # a token is sampled from its last position
    record_plan: RecordPlan | None  # if the request wants prompt logprobs
    hybrid: HybridChunk | None = None
