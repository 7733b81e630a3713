"""Cuts a step's recurrence into work for the CPU's threads. No cut changes a bit."""

from typing import NamedTuple

import numpy as np

from logitrt.plugins.batch import Batch
from logitrt.utils.arrays import ceil_div

_STATE_COST = 2  # bringing a state from memory takes about as long as this many tokens
_MIN_SHARE = 2**20  # state values times tokens. Less work is done sooner than a thread wakes


class Run(NamedTuple):
    """Consecutive tokens of a sequence, and where the state after them goes."""

    tokens: slice
    target: int


class Chain(NamedTuple):
    """Some key heads of one sequence. Each run starts from the state that the one before it left."""

    heads: slice
    source: int
    runs: list[Run]


def sequence_runs(batch: Batch) -> list[list[Run]]:
    """Each sequence, cut after its snapshots. A run is empty if it only copies the state before it."""
    assert batch.states
    snapshots = batch.states.snapshots.tolist()[::-1]
    sequences = []
    start = 0
    for end, target in zip(np.cumsum(batch.counts).tolist(), batch.states.targets.tolist(), strict=True):
        runs = []
        while snapshots and snapshots[-1][0] < end:
            token, slot = snapshots.pop()
            runs.append(Run(slice(start, token + 1), slot))
            start = token + 1
        sequences.append([*runs, Run(slice(start, end), target)])
        start = end
    return sequences


def share_out(batch: Batch, key_heads: int, matrices_size: int, max_shares: int) -> list[list[Chain]]:
    """Shares of about equal cost. A sequence that crosses from one to the next is cut between its heads."""
    assert batch.states
    costs = (batch.counts + _STATE_COST).tolist()  # of one head
    num_shares = max(1, min(max_shares, sum(costs) * matrices_size // _MIN_SHARE))
    share_cost = ceil_div(sum(costs) * key_heads, num_shares)
    shares: list[list[Chain]] = []
    room = 0
    for cost, source, runs in zip(costs, batch.states.sources.tolist(), sequence_runs(batch), strict=True):
        head = 0
        while head < key_heads:
            if room <= 0:
                shares.append([])
                room = share_cost
            num_heads = min(key_heads - head, ceil_div(room, cost))
            shares[-1].append(Chain(slice(head, head + num_heads), source, runs))
            head += num_heads
            room -= num_heads * cost
    return shares
