"""Chooses the positions before which a prefill leaves a snapshot of its recurrent state."""

from collections.abc import Iterable
from itertools import islice

from logitrt.plugins.logprobs.records import LogprobSpec
from logitrt.runtime.kv_cache.hybrid import MIN_SAVING, Resume
from logitrt.runtime.kv_cache.logprob_cache import can_be_cached
from logitrt.runtime.messages import ExtraKeys
from logitrt.runtime.scheduler.sequence import Sequence
from logitrt.utils.arrays import Ints, common_length

# A chat's next turn often lacks the last few tokens of this turn's prompt, such as an opening tag for reasoning.
PROMPT_END_MARGIN = 8
_MAX_FOLLOWERS = 1024  # that one sequence looks at


def shared_length(first: Ints, first_keys: ExtraKeys | None, second: Ints, second_keys: ExtraKeys | None) -> int:
    """How many positions of two sequences have equal cache keys."""
    length = common_length(first, second)
    first_keys = first_keys or {}
    second_keys = second_keys or {}
    for position in (*first_keys, *second_keys):
        if first_keys.get(position) != second_keys.get(position):
            length = min(length, position)
    return length


def branch_point(num_shared: int, end: int, logprob_spec: LogprobSpec | None, first_scored: int) -> int:
    """What `KVCacheManager.resume_position` will give a sequence, once its first `num_shared` tokens are cached."""
    position = min(num_shared, end - 1)
    if logprob_spec is None or num_shared < first_scored:
        return position
    first_missing = num_shared if can_be_cached(logprob_spec) else first_scored
    return min(position, first_missing - 1)


class BranchFinder:
    """Compares each generation request with the one that came just before it."""

    def __init__(self) -> None:
        self._last: tuple[int, Ints, ExtraKeys | None] | None = None

    def add(self, sequence: Sequence) -> int:
        """Returns its `branch_point`, or 0 if it is the first of its group."""
        last = self._last
        self._last = (sequence.group_id, sequence.tokens, sequence.extra_keys)
        if last is None or last[0] != sequence.group_id:
            return 0
        num_shared = shared_length(last[1], last[2], sequence.tokens, sequence.extra_keys)
        return branch_point(num_shared, sequence.prefill_end, sequence.request.prompt_logprob_spec, first_scored=1)


def choose_snapshots(resume: Resume, branches: Iterable[int], guesses: Iterable[int] = ()) -> list[int]:
    """The positions that are worth a snapshot, the most valuable first.

    `branches` has, for each sequence that will follow this one, its `branch_point` from the one just before it. So
    their running minimum is where each parts from this one. `guesses` are where a later request might resume. So might
    it where this one wanted to, and could not.
    """
    num_users: dict[int, int] = {}
    lowest = None
    for count, position in enumerate(islice(branches, _MAX_FOLLOWERS), 1):
        if position <= resume.last_snapshot:
            break
        if lowest is None or position < lowest:
            lowest = position
        num_users[lowest] = count
    if resume.wanted > resume.start:
        num_users.setdefault(resume.wanted, 1)

    chosen = []
    previous = resume.last_snapshot
    for position in sorted(num_users):
        if (position - previous) * num_users[position] >= MIN_SAVING:
            chosen.append(position)
            previous = position
    chosen.sort(key=lambda position: -position * num_users[position])
    for position in guesses:
        if position - previous >= MIN_SAVING:
            chosen.append(position)
            previous = position
    return chosen
