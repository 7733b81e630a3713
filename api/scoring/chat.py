"""Scores the assistant's turns of a conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from logitrt.api.inputs.chat.prompt import ChatInput, read_chat_input
from logitrt.api.inputs.chat.turns import TurnReader
from logitrt.api.inputs.join import Join, Joiner
from logitrt.api.inputs.model_info import ModelInfo, prefixed
from logitrt.api.scoring.score import Score, perplexity_of
from logitrt.utils.cancellation import stop_if_cancelled

TURNS = ("all", "last")


@dataclass(eq=False)
class ChatScore:
    """The result of `LLM.score_chat`. Its totals are over all of `turns`.

    Attributes:
        turns: A `Score` for each assistant message that was scored, in order.
    """

    turns: list[Score]

    @property
    def sum(self) -> float:
        return sum(turn.sum for turn in self.turns)

    @property
    def num_tokens(self) -> int:
        return sum(turn.num_tokens for turn in self.turns)

    @property
    def mean(self) -> float:
        """The mean logprob of a token, so a long turn counts for more than a short one."""
        return self.sum / self.num_tokens

    @property
    def perplexity(self) -> float:
        return perplexity_of(self.mean)

    @property
    def weight_version(self) -> int:
        """The version of the weights that computed it."""
        return self.turns[0].weight_version

    def as_json(self) -> dict[str, Any]:
        """As plain lists and numbers."""
        totals = {name: getattr(self, name) for name in ("sum", "mean", "num_tokens", "perplexity")}
        return {"turns": [turn.as_json() for turn in self.turns], **totals}

    def _repr_html_(self) -> str:
        return "".join(turn._repr_html_() for turn in self.turns)


class TurnJoiner:
    """Serves one call.

    A turn's context begins with the turn before it, unless the template rewrites that one. So the cache makes one pass
    of a conversation, and needs to know nothing of templates.
    """

    def __init__(self, model_info: ModelInfo, turns: str, joiner: Joiner) -> None:
        if turns not in TURNS:
            raise ValueError(f'turns must be "all" or "last", not {turns!r:.80}')
        self._model_info = model_info
        self._only_last = turns == "last"
        self._joiner = joiner

    def joins(self, name: str, item: Mapping[str, Any]) -> Sequence[Join]:
        """`item` has the key "messages"."""
        try:
            reader = TurnReader(self._model_info.require_tokenizer(), self._model_info.end_ids)
            chat = read_chat_input(item, self._model_info.placeholder)
            *earlier, last = reader.assistant_indices(chat)
            # The last is the longest, so a conversation that cannot fit is refused before the others are rendered.
            joins = self._join(reader, chat, [last])
            return joins if self._only_last else self._join(reader, chat, earlier) + joins
        except ValueError as error:
            raise prefixed(name, error) from None

    def _join(self, reader: TurnReader, chat: ChatInput, indices: list[int]) -> list[Join]:
        turns = []
        for index in indices:
            stop_if_cancelled()
            turns.append(reader.turn(chat, index))
        contexts = [chat.as_prompt(turn.context, turn.message_index) for turn in turns]
        replies = [chat.as_continuation(turn.reply, turn.message_index) for turn in turns]
        return self._joiner.join_all(contexts, replies, lambda at: f"message {indices[at]}")
