"""A request inside the scheduler, and the runs of its tokens that steps compute."""

from dataclasses import dataclass

import numpy as np

from logitrt.plugins.arrays import Array
from logitrt.plugins.records import head_row, record_dtype
from logitrt.runtime.guides import Guide
from logitrt.runtime.messages import Finish, Request
from logitrt.runtime.prefix_tree import Node


class Sequence:
    __slots__ = (
        "cached_tokens",
        "computed",
        "finish",
        "guide",
        "node",
        "placed",
        "preempted",
        "prompt_done",
        "records",
        "request",
        "row",
        "scored",
        "tokens",
    )
    node: Node  # while it has a row

    def __init__(self, request: Request, guide: Guide | None = None) -> None:
        self.request, self.guide = request, guide
        self.tokens = request.prompt  # what the host knew at admission: after a preemption, generated tokens too
        self.row = -1
        self.computed = 0  # positions of `tokens` that are scheduled or skipped
        self.placed = 0  # positions of `tokens` that have a slot
        self.scored = request.scoring.first if request.scoring else len(request.prompt)  # first without a record due
        self.records: Array | None = None
        self.cached_tokens = 0
        self.preempted = self.prompt_done = False
        self.finish: Finish | None = None

    @property
    def end(self) -> int:
        """Where computing `tokens` stops. With nothing to draw, the last one is only a target."""
        return len(self.tokens) if self.request.max_tokens else max(len(self.tokens) - 1, 1)

    def draw_row(self) -> Array:
        """The head row for the draw that follows `tokens`."""
        request = self.request
        first_wants = request.first_wants if len(self.tokens) == len(request.prompt) else None
        return head_row(first_wants or request.wants, request.draw, row=self.row)

    def records_for(self, tokens: range, vocab_size: int) -> Array:
        """The part of the prompt's records that belongs to these token indices."""
        scoring = self.request.scoring
        assert scoring is not None
        if self.records is None:
            words = record_dtype(scoring.wants, vocab_size).itemsize // 4
            self.records = np.empty((len(self.request.prompt) - scoring.first, words), np.int32)
        return self.records[tokens.start - scoring.first :][: len(tokens)]


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `stop` of a sequence's known tokens, in one step."""

    sequence: Sequence
    start: int
    stop: int
    first_new: int  # positions before it are only recomputed, and must not write K/V
    edited: range  # positions whose slots the executor has yet to learn
    borrowed: range  # token indices whose records come from the store
    fresh: range  # token indices whose records this step computes
    owed: Array | None = None  # token indices whose records the store is promised

    @property
    def is_last(self) -> bool:
        return self.stop == self.sequence.end

    @property
    def draws(self) -> bool:
        return self.is_last and self.sequence.request.max_tokens > 0
