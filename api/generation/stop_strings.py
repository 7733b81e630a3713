"""Finds stop strings in a growing text, at a cost that does not depend on how many there are."""

from collections.abc import Iterable
from typing import NamedTuple

import ahocorasick


class StopMatch(NamedTuple):
    """These sort by which one wins: the earliest, and of those that start together the shortest."""

    start: int
    stop: str


class StopStrings:
    """It never changes, so all the samples of a request can share it."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._automaton = ahocorasick.Automaton()
        for stop in stops:
            self._automaton.add_word(stop, stop)
        self._automaton.make_automaton()

    def __contains__(self, stop: str) -> bool:
        return bool(self._automaton.exists(stop))

    def first_in(self, text: str, old_length: int) -> StopMatch | None:
        """Of those that end past `old_length`."""
        found = self._automaton.iter(text)
        return min((StopMatch(last + 1 - len(stop), stop) for last, stop in found if last >= old_length), default=None)

    def partial_match(self, text: str) -> str:
        """The longest end of `text` that begins a stop string."""
        while text and not self._automaton.match(text):
            text = text[1:]
        return text


class StopSearch:
    """Follows one text, and keeps only its end from where a stop string may have begun."""

    def __init__(self, stop_strings: StopStrings) -> None:
        self._stop_strings = stop_strings
        self._pending = ""
        self.length = 0  # of the whole text

    @property
    def pending_start(self) -> int:
        return self.length - len(self._pending)

    def extend(self, piece: str, may_stop: bool = True) -> StopMatch | None:
        """Returns the stop string that this piece completes, with its place in the whole text."""
        offset = self.pending_start
        text = self._pending + piece
        match = self._stop_strings.first_in(text, len(self._pending)) if may_stop else None
        self._pending = self._stop_strings.partial_match(text)
        self.length += len(piece)
        return match and StopMatch(offset + match.start, match.stop)
