"""Divides one memory budget between the K/V pool, the sliding-window layers' pool and the recurrent states."""

from dataclasses import replace
from typing import NamedTuple

from logitrt.runtime.backends.base import Limits
from logitrt.runtime.kv_cache.states import MIN_STATE_SLOTS

_TOKENS_PER_STATE = 256  # a state slot is wanted for about this many tokens of the pool
_STATES_PER_ROW = 4  # at most: a running sequence's own, and snapshots
_FEWEST_WANTED_STATES = 32
# A window pool costs the host some work for each sequence. A model with room for this many tokens is small enough for
# that to show, and has little to gain.
_AMPLE_TOKENS = 2**20


class PoolSizes(NamedTuple):
    """Bytes, summed over the layers."""

    token_bytes: int  # of a token's K/V in the layers that see every position
    window_token_bytes: int = 0  # of a token's K/V in the sliding-window layers
    state_bytes: int = 0  # of a state slot

    @property
    def whole_token_bytes(self) -> int:
        return self.token_bytes + self.window_token_bytes

    def total(self, limits: Limits) -> int:
        window_tokens = limits.window_tokens or limits.kv_tokens
        token_bytes = limits.kv_tokens * self.token_bytes + window_tokens * self.window_token_bytes
        return token_bytes + limits.state_slots * self.state_bytes


def _fit(budget: int, item_bytes: int, wanted: int) -> int:
    return min(wanted, budget // item_bytes) if item_bytes else wanted


def divide_budget(requested: Limits, budget: int, sizes: PoolSizes) -> Limits:
    """`budget` must hold one token and `MIN_STATE_SLOTS` states."""
    state_slots = _count_states(requested, budget, sizes)
    budget -= state_slots * sizes.state_bytes
    kv_tokens = _fit(budget, sizes.whole_token_bytes, requested.kv_tokens)
    limits = replace(requested, kv_tokens=kv_tokens, state_slots=state_slots, window_tokens=0, window=0)

    is_enough = kv_tokens >= min(requested.kv_tokens, requested.row_cells, max(requested.max_seq_len, _AMPLE_TOKENS))
    if is_enough or not sizes.window_token_bytes or not 0 < requested.window < requested.max_seq_len:
        return limits
    window_tokens = _count_window_tokens(requested, budget, sizes)
    if window_tokens > kv_tokens:
        return limits
    kv_tokens = _fit(budget - window_tokens * sizes.window_token_bytes, sizes.token_bytes, requested.kv_tokens)
    window_tokens = (budget - kv_tokens * sizes.token_bytes) // sizes.window_token_bytes
    if window_tokens >= kv_tokens:
        return limits
    return replace(limits, kv_tokens=kv_tokens, window_tokens=window_tokens, window=requested.window)


def _count_states(requested: Limits, budget: int, sizes: PoolSizes) -> int:
    """They may take half of the budget, or all that the requested tokens leave."""
    if not sizes.state_bytes:
        return 0
    wanted = min(requested.kv_tokens // _TOKENS_PER_STATE, _STATES_PER_ROW * requested.max_batch_size)
    share = max(budget // 2, budget - requested.kv_tokens * sizes.whole_token_bytes)
    share = min(share, budget - sizes.whole_token_bytes)
    return max(MIN_STATE_SLOTS, _fit(share, sizes.state_bytes, max(wanted, _FEWEST_WANTED_STATES)))


def _count_window_tokens(requested: Limits, budget: int, sizes: PoolSizes) -> int:
    """A sequence shorter than the window needs as many slots in both pools, so this one gives up only a part.

    It gives up more if the other could not otherwise hold the longest sequence, but always holds a window and a step.
    """
    undivided = budget // sizes.whole_token_bytes
    full_batch = requested.max_batch_size * requested.window + requested.max_num_tokens
    window_tokens = min(max(full_batch, undivided // 2), undivided * 7 // 8)
    longest = min(requested.max_seq_len, requested.kv_tokens)
    beside_longest = (budget - longest * sizes.token_bytes) // sizes.window_token_bytes
    return max(min(window_tokens, beside_longest), requested.window + requested.max_num_tokens)
