"""Recurrent states and the sliding-window layers' own pool, on a fake executor."""

from collections import Counter

import numpy as np
import pytest

from support.fake_executor import fake_update
from support.traffic import IMAGE_KINDS, add_random_request, random_harness


def run_random_traffic(seed, has_states, has_window):
    rng = np.random.default_rng(seed)
    span, images = IMAGE_KINDS.get([None, None, None, *IMAGE_KINDS][rng.integers(6)], (0, ()))
    harness = random_harness(
        seed,
        rng,
        span,
        loras=int(rng.choice([0, 0, 1, 2])),
        states=int(rng.choice([2, 3, 5, 12, 40])) if has_states else 0,
        window=int(rng.choice([1, 2, 5, 13])) if has_window else 0,
    )
    pool = harness.executor.limits.kv_tokens
    for _ in range(25):
        for _ in range(rng.choice([0, 1, 4])):
            add_random_request(harness, rng, min(pool, 40), images)
        if harness.requests and rng.random() < 0.3:
            harness.scheduler.cancel(int(rng.integers(max(0, len(harness.requests) - 8), len(harness.requests))))
        harness.executor.fail_next |= rng.random() < 0.004
        if rng.random() < 0.02:
            harness.call("update_weights", fake_update(), mode="keep")
        if rng.random() < 0.03:
            harness.call("pause", rng.random() < 0.5)
            harness.core.step()
            harness.call("resume")
        for _ in range(rng.integers(4)):
            harness.core.step()
    harness.drain()
    return harness


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 400), marks=pytest.mark.long)], ids=str)
@pytest.mark.parametrize(("has_states", "has_window"), [(True, False), (False, True), (True, True)])
def test_random_traffic_gives_exact_answers_and_leaks_nothing(monkeypatch, has_states, has_window, seeds):
    monkeypatch.setattr("logitrt.runtime.guided.requests._IDLE_WAIT_SECONDS", 0)
    for module in ("kv_cache.hybrid", "scheduler.hybrid.snapshots"):  # these sequences are short
        monkeypatch.setattr(f"logitrt.runtime.{module}.MIN_SAVING", 2)
    seen = Counter()
    for seed in seeds:
        harness = run_random_traffic(seed, has_states, has_window)
        seen["late"] += harness.scheduler.guided.grammars.late
        seen["snapshots"] += harness.executor.num_snapshots
        seen["refills"] += harness.executor.num_window_refills
        seen.update(finish.reason for finish in harness.finishes.values())
        seen.update({name: harness.stats[name] for name in ("preemptions", "cached_tokens", "cached_logprobs")})
    for name in ("late", "stop", "length", "cancelled", "preemptions", "cached_tokens", "cached_logprobs"):
        assert seen[name] > len(seeds) / 2, seen
    assert (seen["snapshots"] > len(seeds)) == has_states and (seen["refills"] > len(seeds)) == has_window, seen
