"""Pausing, sleeping and new weights, on a fake executor whose every answer depends on the weights' version."""

from collections import Counter

import numpy as np
import pytest

from logitrt.api.engine.load import Load
from logitrt.plugins.logprobs.records import LogprobSpec
from logitrt.runtime.messages import Cancel, EngineOutputs, EngineState, ErrorCode, Reply
from support.fake_executor import WEIGHT_ROWS, fake_adapter, fake_update
from support.scheduler import REFUSALS, Harness
from support.traffic import IMAGE_KINDS, add_random_request, random_harness

SCORED = {"prompt_logprob_spec": LogprobSpec(top=2)}


def run(harness, num_steps):
    for _ in range(num_steps):
        harness.core.step()


def call_now(harness, method, *arguments, mode=None):
    """Of a call that has nothing to wait for."""
    num_replies = len(harness.replies)
    harness.call(method, *arguments, mode=mode)
    harness.core.step()
    (result,) = harness.replies[num_replies:]
    return result


def update_now(harness, rows_by_name=None):
    return call_now(harness, "update_weights", fake_update(rows_by_name), mode="wait")


def reasons(harness):
    return [harness.finishes[request.id].reason for request in harness.requests]


def make_random_call(harness, rng):
    mode = rng.choice(["keep", "keep", "keep", "keep", "wait", "abort"])
    name = rng.choice(list(WEIGHT_ROWS))
    update = [fake_update(), fake_update(), fake_update({name: range(rng.integers(3), 4)}), "unreadable"][
        rng.integers(4)
    ]
    kind = rng.integers(8)
    if kind < 4:
        harness.call("pause", rng.random() < 0.2, mode=mode)
    elif kind < 6:
        harness.call("sleep", int(rng.integers(1, 3)), mode=mode)
    elif kind < 7:
        harness.call("reset_prefix_cache")
    if rng.random() < 0.7:
        harness.call("update_weights", update, mode="wait")


def update_in_mid_answer(harness, rng, longest):
    """Random calls seldom do, since so many of them wait for the answers or end them."""
    harness.add([1, 2, 0, 1], max_tokens=min(10, longest - 4), **SCORED)
    run(harness, rng.integers(1, 6))
    harness.call("pause", False, mode="keep")
    harness.call("update_weights", fake_update(), mode="wait")


@pytest.mark.parametrize(
    ("image_kind", "seeds"),
    [
        (None, range(16)),
        ("spans", range(16, 22)),
        *(pytest.param(kind, range(22, 150), marks=pytest.mark.long) for kind in (None, *IMAGE_KINDS)),
    ],
    ids=str,
)
def test_under_random_calls_every_answer_is_that_of_the_version_that_it_names(monkeypatch, image_kind, seeds):
    monkeypatch.setattr("logitrt.runtime.guided.requests._IDLE_WAIT_SECONDS", 0)
    seen = Counter()
    span, images = IMAGE_KINDS.get(image_kind, (0, ()))
    for seed in seeds:
        rng = np.random.default_rng(seed)
        harness = random_harness(seed, rng, span, loras=int(rng.integers(3)))
        longest = min(harness.executor.limits.kv_tokens, 40)
        for _ in range(16):
            for _ in range(rng.choice([0, 1, 2])):
                add_random_request(harness, rng, longest, images)
            if harness.requests and rng.random() < 0.1:
                harness.core.receive(Cancel([int(rng.integers(len(harness.requests)))]))
            harness.executor.fail_next |= rng.random() < 0.004
            run(harness, rng.integers(8))
            if rng.random() < 0.25:
                make_random_call(harness, rng)
            elif harness.scheduler.idle or rng.random() < 0.3:
                update_in_mid_answer(harness, rng, longest)
            if rng.random() < 0.7:
                harness.call("wake_up")
                harness.call("resume")
        harness.call("wake_up")
        harness.call("update_weights", fake_update(), mode="wait")
        harness.call("resume")
        harness.drain()
        seen.update(finish.reason for finish in harness.finishes.values())
        seen["refused"] += sum(each.error.code in REFUSALS for each in harness.finishes.values() if each.error)
        seen["several versions"] += sum(len(set(versions)) > 1 for versions in harness.versions.values())
    for name in ("length", "cancelled", "several versions", "refused"):
        assert seen[name] > len(seeds) / 6, seen


@pytest.mark.parametrize("depth", [1, 2])
def test_a_pause_stops_between_tokens_and_costs_no_work(depth):
    harness = Harness(depth=depth)
    first = harness.add(range(9), max_tokens=10)
    run(harness, 3)
    call_now(harness, "pause", False, mode="keep")
    harness.add([9], max_tokens=1)
    run(harness, 5)
    assert len(harness.samples[first.id]) == 3 and harness.admitted == {first.id} and harness.state.is_paused
    harness.call("resume")
    assert harness.drain() == 9 + 9 + 1 and reasons(harness) == ["length", "length"]


def test_after_an_update_in_a_pause_a_request_goes_on_and_its_old_logprobs_serve_nobody():
    harness = Harness()
    first = harness.add(range(9), max_tokens=5, **SCORED)
    run(harness, 2)
    call_now(harness, "pause", False, mode="keep")
    assert update_now(harness) == 1
    harness.call("resume")
    harness.drain()
    later = harness.add(range(9), max_tokens=1, **SCORED)
    harness.drain()
    assert (harness.versions[first.id], harness.versions[later.id]) == ([0, 0, 0, 1, 1, 1], [1, 1])


def test_a_prompt_that_is_half_scored_starts_again_under_new_weights():
    harness = Harness(budget=4)
    request = harness.add(range(20), max_tokens=1, **SCORED)
    run(harness, 3)
    call_now(harness, "pause", False, mode="keep")
    update_now(harness)
    harness.call("resume")
    assert harness.drain() == 12 + 20 and harness.versions[request.id] == [1, 1]


def test_a_pause_lets_earlier_scoring_finish_and_holds_back_later():
    harness = Harness(budget=4)
    generating = harness.add([1], max_tokens=50)
    earlier = [harness.score([([own], range(9))], group_id=-1) for own in (2, 3)]
    run(harness, 1)
    harness.call("pause", False, mode="keep")
    later = harness.score([([2], range(9))])
    harness.call("update_weights", fake_update(), mode="wait")
    run(harness, 20)
    assert harness.replies == [None, 1] and harness.finishes.keys() == {request.id for request in earlier}
    harness.call("resume")
    harness.drain()
    versions = [set(harness.versions[request.id]) for request in (generating, *earlier, later)]
    assert versions == [{0, 1}, {0}, {0}, {1}]


@pytest.mark.parametrize(("method", "argument", "undo"), [("pause", False, "resume"), ("sleep", 1, "wake_up")])
@pytest.mark.parametrize(("mode", "reason"), [("wait", "length"), ("abort", "cancelled"), ("keep", None)])
def test_what_each_mode_does_with_running_and_waiting_requests(method, argument, undo, mode, reason):
    harness = Harness(batch=1, loras=1)
    for _ in range(2):
        harness.add([1, 2], max_tokens=5, adapter=fake_adapter(1))
    run(harness, 2)
    harness.call(method, argument, mode=mode)
    run(harness, 20)
    assert harness.replies == [None] and harness.state.is_halted
    assert [finish.reason for finish in harness.finishes.values()] == ([reason] * 2 if reason else [])
    harness.call(undo)
    harness.drain()
    assert reasons(harness) == [reason or "length"] * 2


def test_while_paused_no_call_waits_and_a_request_can_be_cancelled():
    harness = Harness()
    cancelled, _ = (harness.add([1, 2], max_tokens=9) for _ in range(2))
    run(harness, 2)
    call_now(harness, "pause", False, mode="keep")
    call_now(harness, "pause", False, mode="wait")
    call_now(harness, "sleep", 1, mode="wait")
    harness.core.receive(Cancel([cancelled.id]))
    call_now(harness, "wake_up")
    assert harness.state == EngineState(is_paused=True) and harness.finishes.keys() == {cancelled.id}
    harness.call("resume")
    harness.drain()
    assert reasons(harness) == ["cancelled", "length"]


def refusal(harness):
    request = harness.add([1], max_tokens=1)
    run(harness, 3)
    return harness.finishes[request.id].error


def test_after_level_2_nothing_is_answered_until_every_row_is_written():
    harness = Harness()
    kept = harness.add([1, 2], max_tokens=4)
    run(harness, 2)
    call_now(harness, "sleep", 1, mode="keep")
    call_now(harness, "sleep", 2, mode="keep")
    assert refusal(harness).code == ErrorCode.ASLEEP
    update_now(harness, {"layers.0.qkv.weight": range(1, 6)})
    call_now(harness, "sleep", 2, mode="keep")  # a repeated call keeps what has been written
    call_now(harness, "wake_up")
    assert refusal(harness).message.endswith("embedding.weight[1], embedding.weight[2] and 2 more")
    assert call_now(harness, "update_weights", "unreadable", mode="wait").code == ErrorCode.UPDATE_FAILED
    update_now(harness, {"embedding.weight": range(4)})
    error = refusal(harness)
    assert error.code == ErrorCode.WEIGHTS_MISSING and error.message.endswith("write layers.0.qkv.weight[0]")
    update_now(harness, {"layers.0.qkv.weight": range(1)})
    assert refusal(harness) is None and harness.state == EngineState()
    harness.drain()
    assert harness.versions[kept.id] == [0, 0, 0, 3, 3]


@pytest.mark.parametrize("method", ["sleep", "wake_up"])
def test_without_the_memory_to_sleep_or_to_wake_the_state_stays_and_nothing_is_lost(monkeypatch, method):
    def fail(*arguments):
        raise MemoryError("no room")

    harness = Harness()
    harness.add([1, 2], max_tokens=9)
    run(harness, 2)
    with monkeypatch.context() as patch:
        patch.setattr(harness.executor, method, fail)
        results = [call_now(harness, "sleep", 1, mode="keep"), call_now(harness, "wake_up")]
    (failure,) = filter(None, results)
    assert failure.code == ErrorCode.SLEEP_FAILED and "no room" in failure.message
    assert harness.state.is_sleeping == (method == "wake_up")
    harness.call("wake_up")
    harness.drain()
    assert reasons(harness) == ["length"]


@pytest.mark.parametrize("reuse", [True, False])
def test_emptying_the_cache_under_running_work_changes_no_answer(reuse):
    harness = Harness(budget=8, reuse=reuse, loras=2)
    harness.add(range(9), max_tokens=20, adapter=fake_adapter(1), **SCORED)
    harness.score([([3] * 6, range(20))], LogprobSpec(top=1), adapter=fake_adapter(2))
    for _ in range(3):
        run(harness, 2)
        call_now(harness, "reset_prefix_cache")
    harness.drain()
    call_now(harness, "reset_prefix_cache")
    again = harness.add(range(9), max_tokens=1, adapter=fake_adapter(1))
    harness.drain()
    assert reasons(harness) == ["length"] * 3 and harness.prompts[again.id].cached_tokens == 0


def test_the_watchdog_counts_a_call_that_hangs_but_no_pause(monkeypatch):
    def answer_a_call(state):
        load.on_outputs(EngineOutputs(replies=[Reply(0, None)], state=state, stats={"computed_tokens": 0}), [])

    def stalled_after(seconds):
        clock[0] += seconds
        return load.seconds_without_progress

    clock = [0.0]
    monkeypatch.setattr("logitrt.api.engine.load.time.monotonic", lambda: clock[0])
    load = Load()
    load.on_submit([Harness().add([1])], group_id=0)
    load.on_call()
    answer_a_call(EngineState(is_paused=True))
    assert stalled_after(100) == 0
    load.on_call()
    assert stalled_after(5) == 5
    answer_a_call(EngineState())
    assert stalled_after(7) == 7
