"""The scheduler and its caches, on a fake executor."""

import pickle
import queue
from array import array
from collections import Counter

import numpy as np
import pytest

from logitrt.plugins.logprobs.records import LogprobSpec
from logitrt.plugins.sampling.logits_processors import pack_logits_processors
from logitrt.runtime.backends.base import Limits
from logitrt.runtime.core import EngineCore
from logitrt.runtime.kv_cache.logprob_cache import STORED_TOP
from logitrt.runtime.messages import Call, Cancel, ErrorCode, Grammar, Request, Shutdown, Submit
from logitrt.runtime.scheduler.policy import Scheduler
from support.fake_executor import (
    POISON,
    VOCAB,
    FakeExecutor,
    fake_missing_weights,
)
from support.scheduler import INJECTED, Harness
from support.traffic import IMAGE_KINDS, add_random_request, random_harness


@pytest.mark.parametrize(
    ("image_kind", "loras", "seeds"),
    [
        (None, 0, range(100)),
        *((kind, 0, range(15)) for kind in IMAGE_KINDS),
        *(pytest.param(kind, 0, range(15, 200), marks=pytest.mark.long) for kind in IMAGE_KINDS),
        (None, 1, range(10)),
        ("spans", 2, range(10, 20)),
        *(
            pytest.param(kind, loras, range(20, 150), marks=pytest.mark.long)
            for kind, loras in [(None, 1), (None, 3), ("tiles", 2)]
        ),
    ],
    ids=str,
)
def test_random_traffic_gives_exact_answers_and_leaks_nothing(monkeypatch, image_kind, loras, seeds):
    monkeypatch.setattr("logitrt.runtime.guided.requests._IDLE_WAIT_SECONDS", 0)
    seen = Counter()
    span, images = IMAGE_KINDS.get(image_kind, (0, ()))
    for seed in seeds:
        rng = np.random.default_rng(seed)
        harness = random_harness(seed, rng, span, loras)
        pool = harness.executor.limits.kv_tokens
        for _ in range(25):
            for _ in range(rng.choice([0, 1, 4])):
                add_random_request(harness, rng, min(pool, 40), images)
            if harness.requests and rng.random() < 0.3:
                harness.scheduler.cancel(int(rng.integers(max(0, len(harness.requests) - 8), len(harness.requests))))
            harness.executor.fail_next |= rng.random() < 0.004
            if images and rng.random() < 0.1:
                harness.executor.image_features.clear()
                harness.executor.image_features.tower.fail_next |= rng.random() < 0.1
            for _ in range(rng.integers(4)):
                harness.core.step()
        harness.drain()
        seen["late"] += harness.scheduler.guided.grammars.late
        seen.update(finish.reason for finish in harness.finishes.values())
        seen.update({name: harness.stats[name] for name in ("preemptions", "cached_tokens")})
    for name in ("late", "stop", "length", "cancelled", "error", "preemptions", "cached_tokens"):
        assert seen[name] > len(seeds) / 2, seen


@pytest.mark.parametrize("budget", [7, 64])
@pytest.mark.parametrize("scoring", [None, LogprobSpec(top=2)])
def test_one_cold_batch_computes_shared_tokens_once(budget, scoring):
    harness = Harness(budget=budget)
    for own in range(6):
        harness.add([7] * 30 + [own] * 4, max_tokens=1, prompt_logprob_spec=scoring)
    assert harness.drain() == 30 + 6 * 4 + (5 if scoring else 0)  # a branch recomputes the position before it
    assert [harness.prompts[i].cached_tokens for i in range(6)] == [0] + [29 if scoring else 30] * 5


def test_stored_logprobs_serve_only_those_who_want_no_more():
    harness, costs = Harness(budget=8), []
    for top in (1, 1, 0, 5, 3, STORED_TOP + 1, STORED_TOP + 1, STORED_TOP):
        harness.add(range(20), max_tokens=1, prompt_logprob_spec=LogprobSpec(top=top))
        costs.append(harness.drain() - sum(costs))
    assert costs == [20, 1, 1, 20, 1, 20, 20, 1]


def test_reserved_logprobs_are_stored_after_their_maker_is_cancelled():
    harness = Harness(batch=2)
    maker = harness.add(range(20), max_tokens=5, prompt_logprob_spec=LogprobSpec(top=2))
    harness.core.step()
    reader = harness.add(range(20), max_tokens=1, prompt_logprob_spec=LogprobSpec(top=2))
    harness.scheduler.cancel(maker.id)
    assert harness.drain() == 21
    assert (harness.finishes[maker.id].reason, harness.finishes[reader.id].reason) == ("cancelled", "length")


def test_generated_tokens_are_reused_by_the_next_turn():
    harness = Harness(depth=1)
    first = harness.add([1, 2, 3], max_tokens=10)
    harness.drain()
    sampled = [np.frombuffer(record, np.int32)[0] for record in harness.samples[first.id]]
    harness.add([1, 2, 3, *sampled, 4], max_tokens=1)
    assert harness.drain() == 12 + 2


def test_eviction_takes_tails_before_the_prefix_that_they_share():
    harness = Harness(batch=1, pool=40)
    for own in range(10):
        harness.add([7] * 30 + [own] * 8, max_tokens=1)
    assert harness.drain() == 30 + 10 * 8


@pytest.mark.parametrize("budget", [7, 64])
def test_equal_tokens_under_different_keys_share_neither_kv_nor_logprobs(budget):
    harness = Harness(budget=budget)
    costs = []
    for keys in (None, {0: "salt"}, {0: "pepper"}, {8: b"cat"}, {8: b"dog"}, {0: "salt"}, {8: b"cat"}, None):
        harness.add(range(20), max_tokens=1, prompt_logprob_spec=LogprobSpec(top=2), extra_keys=keys)
        costs.append(harness.drain() - sum(costs))
    # The tokens before an image are shared, but the last of them is computed again to score the image's first.
    assert costs == [20, 20, 20, 13, 13, 1, 1, 1]


def test_scoring_keeps_keys_apart_and_shares_with_generation_under_equal_ones():
    harness = Harness(depth=1)
    first = harness.add([1, 2, 3], max_tokens=5, extra_keys={0: "adapter"})
    harness.drain()
    context = [1, 2, 3, *(np.frombuffer(record, np.int32)[0] for record in harness.samples[first.id])]
    cached = []
    for keys in ({0: "other"}, None, {0: "adapter"}, {0: "adapter"}, {0: "adapter", 9: b"cat"}):
        request = harness.score([([9], [9]), (context, [4, 5, 6, 7])], extra_keys=[None, keys])
        harness.drain()
        cached.append(harness.cached[request.id])
    assert cached == [0, 0, 7, 10, 8]


def test_without_reuse_nothing_is_shared():
    harness = Harness(reuse=False)
    for _ in range(3):
        harness.add(range(10), max_tokens=1)
    assert harness.drain() == 30


def test_the_next_step_is_launched_before_the_last_is_read():
    harness = Harness(depth=2)
    harness.add([1], max_tokens=5)
    assert harness.drain() == 5  # and none beyond max_tokens
    assert harness.executor.largest_backlog == 2


def test_a_step_is_plain_data_that_could_cross_a_process():
    harness = Harness(budget=8)
    forward, sample = harness.executor.forward, harness.executor.sample
    harness.executor.forward = lambda batch: forward(pickle.loads(pickle.dumps(batch)))
    harness.executor.sample = lambda rows: sample(pickle.loads(pickle.dumps(rows)))
    processors = pack_logits_processors(12, (1.5, 0.5, 0.2), bad=[[POISON]])
    request = harness.add(range(12), max_tokens=5, processors=processors, grammar=Grammar("regex", "", frozenset()))
    harness.score([([1, 2], [3, 4])], LogprobSpec(selected=1), [5])
    harness.drain()
    assert len(harness.samples[request.id]) == 5


def test_a_call_waits_for_the_requests_before_it_and_holds_back_those_after():
    def receive(outputs):
        events.extend(("finished", finish.id, finish.reason) for finish in outputs.finished)
        events.extend(("cached", done.id, done.cached_tokens) for done in outputs.prompts)
        events.extend(("reply", *reply) for reply in outputs.replies)
        if ("finished", 4, "length") in events:
            inbox.put(Shutdown())

    limits = Limits(4, 64, 64, 100)
    executor = FakeExecutor(limits, depth=2)
    events, inbox = [], queue.SimpleQueue()
    first, second, dropped, third = (Submit([Request(id, array("i", range(9)), max_tokens=3)]) for id in range(1, 5))
    failing, working = Call(10, "update_weights", ("unreadable",), "wait"), Call(11, "update_weights", ({},), "wait")
    for message in (first, failing, second, working, dropped, third, Cancel([3])):
        inbox.put(message)
    EngineCore(executor, Scheduler(limits, VOCAB), fake_missing_weights(), inbox, receive).run()
    assert events == [
        ("finished", 3, "cancelled"),
        ("cached", 1, 0),
        ("finished", 1, "length"),
        ("reply", 10, (ErrorCode.UPDATE_FAILED, "the weights were not updated: no such file")),
        ("cached", 2, 8),  # the old weights stand, and so does the cache
        ("finished", 2, "length"),
        ("reply", 11, 1),
        ("cached", 4, 0),
        ("finished", 4, "length"),
    ]


def test_a_failed_step_fails_what_ran_and_withdraws_its_tokens():
    harness = Harness(batch=1)
    doomed, later = harness.add(range(10), max_tokens=3), harness.add(range(10), max_tokens=3)
    harness.executor.fail_next = True
    harness.drain()
    assert harness.finishes[doomed.id].error == INJECTED
    assert (harness.finishes[later.id].reason, harness.prompts[later.id].cached_tokens) == ("length", 0)


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("shared", [True, False], ids=["one context", "a context each"])
def test_scoring_fills_every_step_whatever_the_batch_size(shared, reuse):
    harness = Harness(batch=1, budget=50, reuse=reuse)
    harness.add([9], max_tokens=40)
    harness.add([8], max_tokens=1)  # waits for the only row
    for first in (0, 10):
        harness.score([([7 if shared else own] * 9, [own, 1, 2, 3]) for own in range(first, first + 10)])
    harness.drain()
    scoring = [size for size in harness.executor.step_sizes if size > 1]
    assert len(scoring) > 1 and set(scoring[:-1]) == {50}


@pytest.mark.parametrize("budget", [3, 7, 64])
def test_a_group_computes_its_context_once_and_its_records_are_stored(budget):
    harness, pairs = Harness(budget=budget), [([7] * 30, [own // 2, own, 1, 2, 3]) for own in range(6)]
    cold = harness.score(pairs)
    # A branch recomputes the position before it, and a last token is only a target.
    assert harness.drain() == (first := 29 + 3 * 5 + 3 * 4)
    warm = harness.score(pairs)
    assert harness.drain() == first + 6
    assert (harness.cached[cold.id], harness.cached[warm.id]) == (6 * 34 - first, 6 * 33)
    assert harness.stats["prompt_tokens"] == 2 * 6 * 35


def test_a_step_ends_when_the_slot_table_is_full(monkeypatch):
    monkeypatch.setattr("logitrt.runtime.backends.base._MAX_STEP_CELLS", 100)
    harness = Harness(budget=64)
    harness.score([([7] * 30 + [own], [1]) for own in range(10)])
    harness.drain()
    assert harness.executor.step_sizes == [33, 3, 3, 1]


@pytest.mark.parametrize("reuse", [True, False])
def test_generation_takes_the_slots_of_a_half_scored_sequence_which_then_resumes(reuse):
    harness = Harness(budget=3, pool=40, reuse=reuse)
    for first in (0, 1):
        harness.add([first], max_tokens=19)
    request = harness.score([([5, 6], [7] * 30)])
    harness.drain()
    assert harness.stats["preemptions"] > 0 and harness.finishes[request.id].reason == "length"


def test_a_failed_step_spares_the_sequences_that_had_not_begun():
    harness = Harness(budget=6, depth=1)
    request = harness.score([([own], [1, 2, 3, 4]) for own in range(5)])
    harness.executor.fail_next = True
    harness.drain()
    assert harness.finishes[request.id].error == INJECTED and sorted(harness.scored[request.id]) == [*range(8, 20)]


def test_the_newest_sequence_is_preempted_and_keeps_its_place_in_the_queue():
    harness = Harness(batch=2, pool=40, depth=1)
    oldest, newest = (harness.add([first] * 8, max_tokens=20) for first in (0, 1))
    late = harness.add([2], max_tokens=1)
    while oldest.id not in harness.finishes:
        num_before = len(harness.samples[oldest.id])
        assert late.id not in harness.prompts
        harness.core.step()
        assert len(harness.samples[oldest.id]) == num_before + 1
    assert harness.stats["preemptions"] == 1 and newest.id not in harness.finishes
    # What it finds of its own K/V on its return is reused, but is no cache hit.
    assert harness.drain() < 2 * 27 + 1 + 20 and harness.stats["cached_tokens"] == 0
