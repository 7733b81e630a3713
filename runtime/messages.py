"""All that goes into and out of the `EngineCore`. Messages are plain data, so it may run in another process."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeAlias

from logitrt.plugins.images import ImageInput
from logitrt.plugins.logprobs.records import LogprobSpec, SamplingSpec
from logitrt.plugins.lora.adapter import Adapter
from logitrt.utils.arrays import Array, Ints

GrammarKind: TypeAlias = Literal["json_schema", "regex", "lark", "grammar"]  # the last is Lark or GBNF
CallMethod: TypeAlias = Literal[
    "set_tokenizer", "update_weights", "pause", "resume", "sleep", "wake_up", "reset_prefix_cache"
]
# What becomes of the requests that came before a call. While the engine is halted nothing can finish, so nothing waits.
# - "wait": they finish first.
# - "keep": those that generate go on after it. Scoring finishes first, as its results have one version of the weights.
# - "abort": they are cancelled.
CallMode: TypeAlias = Literal["wait", "keep", "abort"]

# By position, whatever decides a sequence's K/V besides its token ids: an adapter or a salt at position 0, or an
# image's digest at its first placeholder. From that position on, the sequence shares K/V and logprobs only with those
# that have an equal key there. Use a tuple for several things at one position.
ExtraKeys: TypeAlias = Mapping[int, Hashable]


class PromptImage(NamedTuple):
    """An image in a sequence. The scheduler adds its digest to the sequence's extra keys.

    A placeholder's id may lie outside the vocabulary. It is never embedded, and it is never scored. Wherever its
    record is due, in `PromptDone` or `Scored`, there is a blank one: the placeholder's id, and then zeros. So a sum of
    logprobs is that of the text alone, and a rank of 0, which no scored token has, tells the blank records apart.
    Logits are no score, so a `prompt_logprob_spec` with `Full.LOGITS` still gets those in every record.

    With `ModelSpec.bidirectional_images`, adjacent placeholders run in one step. The caller must refuse an image that
    has more of those than `Limits.max_num_tokens`.
    """

    image: ImageInput
    positions: Array  # [features], ascending: the placeholder that each feature replaces


class Grammar(NamedTuple):
    kind: GrammarKind
    text: str
    end_ids: frozenset[int]  # allowed wherever the grammar may end, and only there
    spelled_ids: frozenset[int] = frozenset()  # special tokens whose text the grammar spells out; they match that text
    first_bitmask: bytes = b""  # from `GrammarPool.checked`; a `Request`'s grammar must have it


@dataclass(slots=True)
class Request:
    """One sequence to generate from. Its ids, but for placeholders, are in range. It fits the model and the pool."""

    id: int
    prompt: Ints
    max_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    sampling_spec: SamplingSpec = SamplingSpec()  # noqa: RUF009  (immutable)
    logprob_spec: LogprobSpec = LogprobSpec()  # noqa: RUF009
    first_logprob_spec: LogprobSpec | None = None  # if the first sampled token's record must hold more than the others
    prompt_logprob_spec: LogprobSpec | None = None  # asks for a record of each prompt token but the first
    processors: Array | None = None  # from `pack_logits_processors`
    grammar: Grammar | None = None  # needs `processors`, and a call of `set_tokenizer` before it
    extra_keys: ExtraKeys | None = None
    group_id: int | None = None  # the requests of one call share it, and share their turns; None is a group of one
    images: Sequence[PromptImage] = ()  # in the order of their positions
    adapter: Adapter | None = None  # needs `Limits.max_loras`; the scheduler adds its digest to the extra keys


@dataclass(slots=True)
class ScoreRequest:
    """Many sequences, each a context and a continuation, neither of them empty. Each continuation token gets a record.

    They run in the order given, and neighbours with one context share its work. Ids but for placeholders are in
    range, and each sequence without its last token fits the model and the pool.
    """

    id: int
    logprob_spec: LogprobSpec
    context_tokens: Array  # the contexts, end to end
    context_bounds: Array  # [contexts + 1]: where each starts, and where the last ends
    context_of: Array  # [sequences]: the index of each one's context, ascending
    tokens: Array  # the continuations, end to end
    bounds: Array  # [sequences + 1]
    selected_ids: Array  # [logprob_spec.selected] for every token, or [tokens, logprob_spec.selected]
    extra_keys: Sequence[ExtraKeys | None] | None = None  # for each context, those of all its sequences
    group_id: int | None = None  # as for a `Request`
    num_kept: Sequence[int] | None = None  # for each sequence, how many of its first tokens the cache should keep
    # For each context, the images of all its sequences. One may lie past the context, if all have it in that place.
    images: Sequence[Sequence[PromptImage]] | None = None
    adapter: Adapter | None = None  # of all its sequences


class Submit(NamedTuple):
    """Requests that are queued together, so that one step can hold them all."""

    requests: Sequence[Request | ScoreRequest]


class Cancel(NamedTuple):
    ids: list[int]


@dataclass(frozen=True, eq=False)
class TokenizerInfo:
    """The tokenizer that grammars are matched through."""

    definition: str  # the text of a tokenizer.json
    token_bytes: list[bytes]  # for each of the model's ids
    added_ids: frozenset[int]
    special_ids: frozenset[int]


class Call(NamedTuple):
    """Runs a method of the `Controller` between steps. It is answered by one `Reply` with the same id.

    Calls and requests take effect in the order of their arrival, so a call that waits holds back all that follows it.
    """

    id: int
    method: CallMethod
    arguments: tuple[Any, ...] = ()
    mode: CallMode | None = None  # with None, all requests go on after it


class Shutdown(NamedTuple):
    pass


Message: TypeAlias = Submit | Cancel | Call | Shutdown
FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]


class ErrorCode(StrEnum):
    """What kind of thing went wrong. Programs decide by this, and never by a message's text."""

    NAN_LOGITS = "nan_logits"
    NO_TOKEN_ALLOWED = "no_token_allowed"  # the request's own logits processors ruled out every token
    GRAMMAR_FAILED = "grammar_failed"
    STEP_FAILED = "step_failed"  # the back end raised; the same request may succeed later
    UPDATE_FAILED = "update_failed"  # the old weights still stand
    SLEEP_FAILED = "sleep_failed"  # of `sleep` or `wake_up`; the engine is as awake or asleep as it was
    ASLEEP = "asleep"
    WEIGHTS_MISSING = "weights_missing"  # a sleep dropped them, and updates have not yet written them all
    CANCELLED = "cancelled"
    ENGINE_STOPPED = "engine_stopped"


class Failure(NamedTuple):
    code: ErrorCode
    message: str


NAN_ERROR = Failure(
    ErrorCode.NAN_LOGITS,
    "the model produced NaN or infinite logits; check its weights, or use dtype='bfloat16' or 'float32'",
)
NO_TOKEN_ERROR = Failure(
    ErrorCode.NO_TOKEN_ALLOWED,
    "no token can be drawn: logit_bias, bad, bad_token_ids, allowed_token_ids, min_tokens and guided_decoding "
    "rule out all",
)


class PromptDone(NamedTuple):
    """Sent once a `Request`'s prompt is prefilled, before its first sampled record."""

    id: int
    cached_tokens: int
    records: Array | None  # int32 [prompt tokens - 1, words], if it has a `prompt_logprob_spec`


class Scored(NamedTuple):
    """The records of a `ScoreRequest`'s tokens from `start` on."""

    id: int
    start: int
    records: Array  # int32 [tokens, words]
    cached_tokens: int


class Finish(NamedTuple):
    """Sent once for every request, when it holds nothing any more. An error applies to the records that never came."""

    id: int
    reason: FinishReason
    error: Failure | None = None


class EngineState(NamedTuple):
    """Only a `Call` changes it."""

    is_paused: bool = False
    is_sleeping: bool = False
    needs_weights: bool = False
    refusal: Failure | None = None  # what a new request gets

    @property
    def is_halted(self) -> bool:
        """No step runs."""
        return self.is_paused or self.refusal is not None


class Reply(NamedTuple):
    """The answer to a `Call`."""

    id: int
    result: Any  # a `Failure` if the call did nothing


@dataclass(slots=True)
class EngineOutputs:
    """What has happened since the last outputs. For any one request, it happened in the order of these fields."""

    admitted: list[int] = field(default_factory=list)  # the requests whose first step has been launched
    seconds_since_launch: float = 0.0  # of that step; outputs may be sent only once it has run
    prompts: list[PromptDone] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    sampled_request_ids: list[int] = field(default_factory=list)
    sampled_records: list[bytes] = field(default_factory=list)  # one for each of `sampled_request_ids`
    finished: list[Finish] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    state: EngineState | None = None  # with every reply
    stats: dict[str, int] = field(default_factory=dict)
