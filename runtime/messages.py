"""All that goes into and out of the step loop. Messages are plain data, so the loop may live in another process."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from logitrt.build.update import Update
from logitrt.plugins.arrays import Array
from logitrt.plugins.records import Draw, Wants


@dataclass(slots=True)
class Scoring:
    """Asks for a record of each prompt token from `first` on, given the tokens before it."""

    first: int  # at least 1
    wants: Wants
    chosen_ids: Array | None = None  # [wants.chosen] for every token, or [tokens, wants.chosen]


class Grammar(NamedTuple):
    text: str  # as llguidance takes it
    end_ids: frozenset[int]  # allowed wherever the grammar may end, and only there


@dataclass(slots=True)
class Request:
    """One sequence. Its ids are in range, and it fits the model and the pool."""

    id: int
    prompt: Array
    max_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    draw: Draw = Draw()  # noqa: RUF009  (immutable)
    wants: Wants = Wants()  # noqa: RUF009
    first_wants: Wants | None = None  # if the first drawn token's record must hold more than the others
    scoring: Scoring | None = None
    rules: Array | None = None  # from `steering.pack_rules`
    grammar: Grammar | None = None  # needs rules, and a `Lexicon` before it


class Submit(NamedTuple):
    requests: list[Request]


class Cancel(NamedTuple):
    ids: list[int]


class Lexicon(NamedTuple):
    """The tokenizer that grammars are matched through."""

    definition: str
    size: int
    eos_id: int


class UpdateWeights(NamedTuple):
    """Takes effect after the requests before it, and before those after it."""

    update: Update


class Shutdown(NamedTuple):
    pass


Message: TypeAlias = Submit | Cancel | Lexicon | UpdateWeights | Shutdown
FinishReason: TypeAlias = Literal["stop", "length", "cancelled", "error"]
NAN_ERROR = "the model produced NaN or infinite logits; check its weights, or use dtype='bfloat16' or 'float32'"
GRAMMAR_ERROR = "guided_decoding failed"
NO_TOKEN_ERROR = "no token can be drawn: logit_bias, bad, bad_token_ids, min_tokens and guided_decoding rule out all"


class PromptDone(NamedTuple):
    id: int
    cached_tokens: int
    records: Array | None  # int32 [scored tokens, words]


class Finish(NamedTuple):
    """Sent once for every request, when it holds nothing any more."""

    id: int
    reason: FinishReason
    error: str | None = None


@dataclass(slots=True)
class Report:
    """What has happened since the last report, in the order of these fields."""

    prompts: list[PromptDone] = field(default_factory=list)
    drawn_ids: list[int] = field(default_factory=list)
    drawn_records: list[bytes] = field(default_factory=list)
    finished: list[Finish] = field(default_factory=list)
    updates: list[str | None] = field(default_factory=list)  # why each `UpdateWeights` failed, or None
    stats: dict[str, int] = field(default_factory=dict)
