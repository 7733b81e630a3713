"""Recurrent states and the sliding-window layers' own pool, on a fake executor."""

from collections import Counter

import numpy as np
import pytest

from logitrt.plugins.logprobs.records import LogprobSpec, SamplingSpec
from logitrt.plugins.sampling.logits_processors import pack_logits_processors
from logitrt.runtime.messages import Grammar
from support.fake_executor import POISON, fake_update
from support.scheduler import Harness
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


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 120), marks=pytest.mark.long)], ids=str)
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


def sampled_ids(harness, request):
    return [int(np.frombuffer(record, np.int32)[0]) for record in harness.samples[request.id]]


def cost(harness):
    """The positions computed since the last call."""
    before = sum(harness.executor.step_sizes)
    return harness.drain() - before


@pytest.mark.parametrize(("budget", "states"), [(7, 2), (41, 2), (500, 2), (500, 30)])
def test_a_group_computes_its_context_once_and_its_continuations_take_no_slot(budget, states):
    harness = Harness(budget=budget, states=states)
    request = harness.score([([7] * 40, [own, 1, 2, 3]) for own in range(20)])
    assert harness.drain() == 39 + 20 * 4
    assert harness.executor.num_snapshots == 1 and harness.cached[request.id] == 19 * 39
    if budget == 500:
        assert harness.executor.step_sizes == [43, 19 * 4]


def test_later_contexts_fill_the_step_in_which_a_group_waits_for_its_snapshot():
    harness = Harness(budget=500, states=40)
    request = harness.score([([first] * 20, [own, 1]) for first in range(10) for own in range(4)])
    harness.drain()
    assert harness.executor.step_sizes == [10 * 19 + 2, 39 * 2]
    assert harness.cached[request.id] == 10 * 3 * 19


@pytest.mark.parametrize("budget", [9, 500])
def test_contexts_compute_the_prefix_that_they_share_once(budget):
    harness = Harness(budget=budget, states=40)
    harness.score([([9] * 25 + [first] * 20, [own, 1]) for first in range(4) for own in range(3)])
    assert harness.drain() == 25 + 4 * (19 + 3 * 2)


def test_stored_logprobs_serve_the_positions_before_a_snapshot():
    harness = Harness(states=8)
    harness.score([([0], [7] * 40 + [own] * 3) for own in range(3)], LogprobSpec(top=2))
    assert harness.drain() == 43 + 2 * 3
    assert harness.stats["cached_logprobs"] == 2 * 40


@pytest.mark.parametrize("budget", [7, 500])
def test_samples_and_prompts_compute_what_they_share_once(budget):
    harness = Harness(budget=budget, batch=16, states=60)
    for first in range(4):
        for stream in range(3):
            prompt = [9] * 25 + [first] * 20
            harness.add(prompt, max_tokens=1, group_id=-1, sampling_spec=SamplingSpec(1.0, stream=stream))
    assert harness.drain() == 25 + 4 * (19 + 3)
    if budget == 500:  # the second samples of one prompt do not hold up the first of the next
        assert harness.executor.step_sizes == [45, 2 + 3 * 20, 3 * 2]


def test_texts_that_are_scored_in_slices_resume_where_the_last_slice_ended():
    harness = Harness(states=8)
    harness.score([([first], [first] * 30) for first in range(2)], num_kept=[99, 99])
    assert cost(harness) == 2 * 30
    harness.score([([first] * 31, [first] * 30) for first in range(2)], num_kept=[0, 0])
    assert cost(harness) == 2 * 31 and harness.executor.num_snapshots == 2


def test_a_stranger_takes_a_snapshot_where_its_match_ended():
    harness = Harness(states=8)
    costs = []
    for own in range(3):
        harness.add([9] * 30 + [own] * 20, max_tokens=1)
        costs.append(cost(harness))
    assert costs == [50, 50, 20]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_next_turn_resumes_at_the_end_of_an_answer_or_near_that_of_its_prompt(depth):
    prompt = [3] * 30
    probe = Harness()
    request = probe.add(prompt, max_tokens=25, sampling_spec=SamplingSpec(1.0))
    probe.drain()
    answer = sampled_ids(probe, request)
    length = 1 + max(answer.index(token) for token in answer[:-1])
    answer = answer[:length]
    assert length > 10

    harness = Harness(states=8, depth=depth)
    harness.add(prompt, max_tokens=25, sampling_spec=SamplingSpec(1.0), stop_ids=frozenset(answer[-1:]))
    assert cost(harness) == 30 + length - 1 + (depth - 1)  # the host may have run a step ahead
    harness.add([*prompt, *answer, 4, 4], max_tokens=1)
    assert cost(harness) == 3 - (depth - 1)
    harness.add([*prompt[:-2], 4, 4, 4], max_tokens=1)
    assert cost(harness) == 8 + 1


def test_a_preempted_sequence_resumes_from_its_own_state():
    harness = Harness(batch=2, states=8, depth=1)
    for first in (0, 1):
        harness.add([first] * 4, max_tokens=40, group_id=-1)
    for _ in range(25):
        harness.core.step()
    harness.add([2], max_tokens=1)
    assert harness.drain() == 2 * 43 + 1 and harness.stats["preemptions"] == 1


def test_the_least_recently_used_snapshot_goes_first():
    harness = Harness(states=3)
    costs = []
    for first in (0, 1, 2, 0, 3, 0, 1):
        harness.score([([first] * 30, [5])])
        costs.append(cost(harness))
    assert costs == [30, 30, 30, 1, 30, 1, 30]


@pytest.mark.parametrize("states", [2, 4, 30])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_late_bitmask_does_not_advance_a_state_twice(monkeypatch, states, depth):
    monkeypatch.setattr("logitrt.runtime.guided.requests._IDLE_WAIT_SECONDS", 0)
    harness = Harness(states=states, depth=depth)
    processors = pack_logits_processors(2, (1.5, 0.5, 0.2), bad=[[POISON]])
    for first in range(3):
        harness.add([first, 1], max_tokens=10, processors=processors, grammar=Grammar("regex", "", frozenset()))
    num_called_off = harness.drain() - 3 * 11
    assert all(finish.reason == "length" for finish in harness.finishes.values())
    if states != 4:  # with no slot to spare, a decode waits for its bitmask instead
        assert (num_called_off > 0) == (states == 30)


@pytest.mark.parametrize("reuse", [True, False])
def test_sequences_far_longer_than_the_window_pool_run_without_recomputing(reuse):
    harness = Harness(budget=8, window=6, window_pool=6 + 8 + 2 * 6, reuse=reuse)
    harness.add([1] * 3, max_tokens=60)
    harness.add([2] * 50, max_tokens=10)
    harness.score([([3] * 30, [4] * 30)])
    assert harness.drain() == 62 + 59 + 59 and harness.stats["preemptions"] == 0


def test_a_sequence_resumes_only_where_the_window_before_it_is_resident():
    harness = Harness(budget=8, window=6, window_pool=20)
    costs = []
    for prompt in ([1] * 50, [1] * 50 + [2], [1] * 20 + [2], [1] * 20 + [3]):
        harness.add(prompt, max_tokens=1)
        costs.append(cost(harness))
    assert costs == [50, 1, 21, 1]
    assert harness.executor.num_window_refills == 20


def test_a_large_group_gives_up_window_slots_to_a_caller_who_scores():
    harness = Harness(budget=8, window=10, window_pool=44, depth=1)
    generating = [harness.add([first], max_tokens=50, group_id=-1) for first in range(4)]
    for _ in range(12):
        harness.core.step()
    request = harness.score([([9] * 20, [1])])
    while request.id not in harness.finishes:
        harness.core.step()
    assert harness.stats["preemptions"] == 1 and not any(each.id in harness.finishes for each in generating)
    harness.drain()
