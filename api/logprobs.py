"""Logprobs as users read them. They are kept as arrays, and become objects only when they are read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, cast, overload

import numpy as np

from logitrt.api.inputs.vocabulary import Vocabulary
from logitrt.utils.arrays import Array


@dataclass(slots=True)
class Logprob:
    """One token at one position.

    Attributes:
        logprob: The natural logarithm of its probability.
        rank: 1 plus the number of tokens that are strictly likelier.
        decoded_token: Its text, spelled so that no two ids look alike. None without a tokenizer or `detokenize`.
    """

    logprob: float
    rank: int | None = None
    decoded_token: str | None = field(default=None, compare=False, repr=False)


Position: TypeAlias = dict[int, Logprob]  # by token id
Entry = TypeVar("Entry", bound=Position | None)  # None stands for a prompt's first token, or an image's position


class LogprobList(Sequence[Entry]):
    """Reads, prints, compares and pickles like a list with a `{token id: Logprob}` dict for each position.

    Each dict has the top logprobs by rank, and then the actual token if it is not among them.
    """

    def __init__(self, parts: Sequence[Array | list[None]], num_top: int, vocabulary: Vocabulary | None) -> None:
        """The list is `parts` end to end. Each is an array of records, or a None for each token with no logprob."""
        self.parts = parts
        self._num_top = num_top
        self._vocabulary = vocabulary

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[Entry]:
        return (self._entry(record) for part in self.parts for record in part)

    @overload
    def __getitem__(self, index: int) -> Entry: ...

    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...

    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        # Indexing a range deals with negative indices and raises IndexError, just as a list would.
        positions = range(len(self))
        if isinstance(index, slice):
            return [self._entry_at(position) for position in positions[index]]
        return self._entry_at(positions[index])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | LogprobList):
            return NotImplemented
        return list(self) == list(other)

    def __add__(self, other: Sequence[Entry]) -> list[Entry]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Entry]) -> list[Entry]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def of_actual_tokens(self) -> list[float | None]:
        """The logprob of the token at each position, without making the dicts."""
        parts = [part if isinstance(part, list) else part["logprob"].tolist() for part in self.parts]
        return [logprob for part in parts for logprob in part]

    def with_actual_first(self) -> list[Entry]:
        """A plain list in vLLM's order: each dict has the actual token, and then the other top logprobs by rank."""
        records = (record for part in self.parts for record in part)
        return [self._entry(record, actual_first=True) for record in records]

    def _entry_at(self, position: int) -> Entry:
        for part in self.parts:
            if position < len(part):
                return self._entry(part[position])
            position -= len(part)
        raise IndexError(position)

    def _entry(self, record: np.void | None, actual_first: bool = False) -> Entry:
        if record is None:
            return cast(Entry, None)
        position = _read_record(record, self._num_top, self._vocabulary)
        if actual_first:
            token = int(record["token"])
            position = {token: position[token]} | position
        return cast(Entry, position)


def _read_record(record: np.void, num_top: int, vocabulary: Vocabulary | None) -> Position:
    top_ids = record["top_ids"][:num_top].tolist()
    top_logprobs = record["top_logprobs"][:num_top].tolist()
    position: Position = {}
    rank = 0
    previous_logprob = math.inf
    for token, logprob in zip(top_ids, top_logprobs, strict=True):
        if logprob == -math.inf:  # this and the rest were ruled out
            break
        if logprob < previous_logprob:  # tokens that tie share a rank
            rank = len(position) + 1
            previous_logprob = logprob
        position[token] = Logprob(logprob, rank)

    actual_token = int(record["token"])
    if actual_token not in position:
        position[actual_token] = Logprob(float(record["logprob"]), int(record["rank"]))
    if vocabulary is not None:
        for token, entry in position.items():
            entry.decoded_token = vocabulary.spellings[token]
    return position
