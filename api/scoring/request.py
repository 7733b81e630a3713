"""Packs many sequences into one `ScoreRequest` of flat arrays."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from logitrt.api.inputs.join import Join
from logitrt.api.scopes import Scope
from logitrt.api.scoring.windows import Windows
from logitrt.plugins.logprobs.records import LogprobSpec
from logitrt.runtime.messages import ScoreRequest
from logitrt.utils.arrays import Array, Ints, bounds_of, join_ints

KEEP_ALL = 2**31


class ScoreBatch(NamedTuple):
    """Sequences that ask the same things of each token, and so can go in one request for each scope."""

    joins: Sequence[Join]
    logprob_spec: LogprobSpec = LogprobSpec()
    selected_ids: Array | Sequence[Array] | None = None  # [n] for every token, or [tokens, n] for each sequence
    windows: Windows | None = None  # cuts the sequences that are longer than one
    num_kept: Sequence[int] | None = None  # as in a `ScoreRequest`; not with `windows`
    scopes: Sequence[Scope] | None = None  # for each sequence

    def part(self, indices: Sequence[int]) -> "ScoreBatch":
        """Some of its sequences, without their scopes."""
        selected_ids = self.selected_ids
        if selected_ids is not None and not isinstance(selected_ids, np.ndarray):
            selected_ids = [selected_ids[index] for index in indices]
        num_kept = None if self.num_kept is None else [self.num_kept[index] for index in indices]
        joins = [self.joins[index] for index in indices]
        return ScoreBatch(joins, self.logprob_spec, selected_ids, self.windows, num_kept)


def build_request(request_id: int, batch: ScoreBatch, scope: Scope) -> tuple[ScoreRequest, Array, Array]:
    """Returns the request, the place of each sequence of the batch in the request's order, and the bounds of their
    records in that order. A sequence's windows are neighbours, so its records are too.

    The request is sorted by images, context and continuation. So sequences that share a prefix are neighbours, and the
    prefix is computed once however small the K/V pool is.
    """
    joins = batch.joins
    groups = _sorted_groups(joins)
    order = [index for group in groups for index in group]
    continuations = [joins[index].scored for index in order]
    bounds = bounds_of(list(map(len, continuations)))
    if batch.windows and not all(map(batch.windows.fits, joins)):
        firsts, group_sizes, continuations, num_kept = _in_windows(batch.windows, [joins[index] for index in order])
        request_bounds = bounds_of(list(map(len, continuations)))
    else:
        firsts = [joins[group[0]] for group in groups]
        group_sizes = list(map(len, groups))
        num_kept = None if batch.num_kept is None else [batch.num_kept[index] for index in order]
        request_bounds = bounds

    if batch.selected_ids is None:
        selected_ids: Array = np.empty(0, np.int32)
    elif isinstance(batch.selected_ids, np.ndarray):
        selected_ids = batch.selected_ids
    else:
        selected_ids = np.concatenate([batch.selected_ids[index] for index in order])

    contexts = [join.context for join in firsts]
    images = [join.images for join in firsts]
    request = ScoreRequest(
        id=request_id,
        logprob_spec=batch.logprob_spec,
        context_tokens=join_ints(contexts),
        context_bounds=bounds_of(list(map(len, contexts))),
        context_of=np.arange(len(contexts)).repeat(np.array(group_sizes, np.intp)),
        tokens=join_ints(continuations),
        bounds=request_bounds,
        selected_ids=selected_ids,
        extra_keys=[scope.extra_keys] * len(contexts) if scope.salts else None,
        num_kept=num_kept,
        images=images if any(images) else None,
        adapter=scope.adapter,
    )
    return request, np.argsort(np.array(order, np.intp)), bounds


def _in_windows(windows: Windows, joins: Sequence[Join]) -> tuple[list[Join], list[int], list[Ints], list[int] | None]:
    """The first sequence of each context, how many each has, and each sequence's continuation and `num_kept`.

    No other sequence shares a window's K/V. They are dropped at once, so a long text needs no more memory than a short
    one, and pushes nothing out of the cache.
    """
    firsts: list[Join] = []
    group_sizes: list[int] = []
    continuations = []
    num_kept = []
    for join in joins:
        for window in windows.split(join):
            if not firsts or not _has_same_context(window, firsts[-1]):
                firsts.append(window)
                group_sizes.append(0)
            group_sizes[-1] += 1
            continuations.append(window.scored)
            if window is join:
                num_kept.append(KEEP_ALL)
            else:
                num_kept.append(len(join.context) if window.context == join.context else 0)
    return firsts, group_sizes, continuations, num_kept


def _has_same_context(first: Join, second: Join) -> bool:
    return first.context is second.context or first.context_key() == second.context_key()


def _sorted_groups(joins: Sequence[Join]) -> list[list[int]]:
    """The indices of the sequences, in a group for each context."""
    # Sequences with one context usually share its object. Grouping by that first spares reading a long context often.
    by_object = defaultdict(list)
    for index, join in enumerate(joins):
        by_object[id(join.context)].append(index)
    by_content: dict[tuple[bytes, bytes], list[int]] = defaultdict(list)
    for group in by_object.values():
        by_content[joins[group[0]].context_key()] += group
    continuations = [join.scored.tobytes() for join in joins]
    return [sorted(by_content[context], key=continuations.__getitem__) for context in sorted(by_content)]
