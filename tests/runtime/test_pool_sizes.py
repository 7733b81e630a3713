"""How one memory budget is divided between K/V, windows and recurrent states."""

import numpy as np
import pytest

from logitrt.runtime.backends.base import Limits
from logitrt.runtime.config import EngineOptions
from logitrt.runtime.kv_cache.hybrid import HybridCache
from logitrt.runtime.kv_cache.sizing import PoolSizes

OPTIONS = EngineOptions(memory_fraction=1.0)
REQUESTED = Limits(max_batch_size=16, max_num_tokens=512, max_seq_len=32768, kv_tokens=32768, window=1024)
MOSTLY_WINDOWS = PoolSizes(token_bytes=1000, window_token_bytes=5000)


def test_any_division_is_within_the_budget_and_can_be_scheduled():
    rng = np.random.default_rng(0)
    num_with_windows = 0
    for _ in range(1000):
        batch, step, length, tokens, window = (int(2 ** rng.uniform(0, most)) for most in (8, 10, 14, 15, 10))
        requested = Limits(batch, step, length, tokens, window=window)
        full, windowed = [(100, 0), (0, 100), (100, 500), (500, 100)][rng.integers(4)]
        sizes = PoolSizes(full, windowed, int(rng.choice([0, 10, 20000])))
        budget = sizes.whole_token_bytes + 2 * sizes.state_bytes + int(2 ** rng.uniform(0, 23)) - 1
        limits = OPTIONS.fit_pools(requested, budget, sizes)
        assert sizes.total(limits) <= budget
        assert limits.window_tokens < limits.kv_tokens <= tokens
        assert bool(limits.state_slots) == bool(sizes.state_bytes)
        assert limits.window == (window if limits.window_tokens else 0)
        HybridCache(limits, reuse=True)  # it refuses pools with which a sequence could wait for ever
        num_with_windows += bool(limits.window_tokens)
    assert num_with_windows > 20


def test_with_memory_for_the_whole_pool_every_layer_has_it():
    limits = OPTIONS.fit_pools(REQUESTED, 32768 * 6000, MOSTLY_WINDOWS)
    assert (limits.kv_tokens, limits.window_tokens) == (32768, 0)


@pytest.mark.parametrize("sizes", [MOSTLY_WINDOWS, PoolSizes(0, 6000)])
def test_the_longest_sequence_fits_in_a_quarter_of_the_memory(sizes):
    limits = OPTIONS.fit_pools(REQUESTED, 32768 * 6000 // 4, sizes)
    assert limits.kv_tokens == 32768 and 1024 + 512 <= limits.window_tokens <= 8192


def test_states_take_at_most_half_of_a_short_budget():
    limits = OPTIONS.fit_pools(REQUESTED, 20 * 10**6, PoolSizes(1000, state_bytes=10**6))
    assert (limits.kv_tokens, limits.state_slots) == (10000, 10)


def test_too_little_memory_for_the_states_is_refused_with_what_they_need():
    with pytest.raises(MemoryError, match=r"150 MiB are free .* recurrent states need 200\.0 MiB"):
        OPTIONS.fit_pools(REQUESTED, 150 * 2**20, PoolSizes(1000, state_bytes=100 * 2**20))
