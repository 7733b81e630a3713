"""Adapters' slots, cache keys and way across a process, on a fake executor."""

import gc
import pickle
import queue
import weakref
from array import array

import numpy as np
import pytest

from logitrt.plugins.logprobs.records import LogprobSpec
from logitrt.plugins.lora.adapter import Adapter, LoraPart
from logitrt.runtime.adapter_transfer import AdapterReceiver, AdapterSender
from logitrt.runtime.messages import PromptImage, Request, Submit
from support.fake_executor import fake_adapter, fake_image
from support.scheduler import Harness


def add(harness, number, max_tokens=4, **fields):
    return harness.add([1, 2, 3], max_tokens=max_tokens, adapter=fake_adapter(number) if number else None, **fields)


def test_different_adapters_and_none_share_a_step():
    harness = Harness(loras=2)
    for number in (1, 0, 2):
        add(harness, number, max_tokens=2)
    harness.score([([4], [5, 6]), ([4], [7])], adapter=fake_adapter(2))
    harness.drain()
    assert harness.executor.step_sizes == [12, 3] and harness.executor.loaded_digests == ["1", "2"]


def test_the_least_recently_used_slot_is_the_one_reloaded():
    harness = Harness(loras=2)
    for number in (1, 2, 1, 3, 1, 2):
        add(harness, number)
        harness.drain()
    assert harness.executor.loaded_digests == ["1", "2", "3", "2"]


def test_a_failed_step_forgets_the_slots():
    harness = Harness(loras=2, depth=1)
    harness.executor.fail_next = True
    add(harness, 1)
    harness.drain()
    request = add(harness, 1)
    harness.drain()
    assert harness.executor.loaded_digests == ["1", "1"] and harness.finishes[request.id].reason == "length"


@pytest.mark.parametrize("waiter_scores", [False, True])
@pytest.mark.parametrize("holder_scores", [False, True])
def test_an_adapter_in_constant_use_gives_way(holder_scores, waiter_scores):
    def submit(number, scores, salt):
        if not scores:
            return add(harness, number, max_tokens=6)
        return harness.score([([1], range(21))] * 2, extra_keys=[{0: salt}], adapter=fake_adapter(number))

    harness = Harness(loras=1, budget=16)
    submit(1, holder_scores, -1)
    harness.core.step()
    waiters = [submit(number, waiter_scores, -1) for number in (2, 3)]
    for step in range(40):
        submit(1, holder_scores, step)
        harness.core.step()
    assert all(waiter.id in harness.finishes for waiter in waiters)
    harness.drain()


def test_any_number_who_wait_for_a_slot_hold_up_nobody_else():
    harness = Harness(loras=2)
    holders = [add(harness, number, max_tokens=50) for number in (1, 2, 2)]
    waiters = [add(harness, number) for number in range(3, 43)]
    passers = [add(harness, 0), add(harness, 2)]
    for _ in range(10):
        harness.core.step()
    assert harness.finishes.keys() == {request.id for request in passers}
    assert harness.admitted == {request.id for request in holders + passers}
    harness.drain()
    assert harness.executor.loaded_digests[2:] == [request.adapter.digest for request in waiters]


def test_a_slot_is_no_longer_reserved_for_one_who_has_left():
    harness = Harness(loras=1)
    add(harness, 1, max_tokens=50)
    leaver, follower = add(harness, 2), add(harness, 1)
    harness.core.step()
    assert follower.id not in harness.admitted
    harness.scheduler.cancel(leaver.id)
    harness.core.step()
    assert follower.id in harness.admitted
    harness.drain()


def test_an_adapter_a_salt_and_an_image_at_position_0_each_keep_sequences_apart():
    harness = Harness(loras=1)
    images = [(), *([PromptImage(fake_image(number, [0, 0]), np.arange(2))] for number in (1, 2))]
    kinds = [
        {"adapter": adapter, "extra_keys": keys, "images": placed}
        for adapter in (None, fake_adapter(1), fake_adapter(2))
        for keys in (None, {0: "1"}, {0: (None, "1")})  # salts that look like a digest
        for placed in images
    ]
    costs = []
    for fields in kinds * 2:
        harness.add(range(10), max_tokens=1, prompt_logprob_spec=LogprobSpec(top=1), **fields)
        costs.append(harness.drain() - sum(costs))
    assert costs == [10] * len(kinds) + [1] * len(kinds)


def test_an_adapter_crosses_a_process_once_and_is_freed_with_its_last_copy():
    def heavy():
        return Adapter("1", {"layers.0.qkv": [LoraPart(0, np.ones((8, 1000), np.float32), np.ones((4, 8)))]})

    def submit(adapter):
        outbox.put(Submit([Request(0, array("i", [1]), adapter=adapter), Request(1, array("i", [1]))]))

    def bytes_sent():
        gc.collect()
        total = 0
        while not outbox.empty():
            for data in map(pickle.dumps, sender.items_for(outbox.get())):
                receiver.receive(pickle.loads(data))
                total += len(data)
        return total

    outbox, received = queue.SimpleQueue(), []
    sender, receiver = AdapterSender(outbox.put), AdapterReceiver(received.append)
    first, second = heavy(), heavy()
    submit(first)
    assert bytes_sent() > 32000
    submit(first)
    submit(second)
    del first
    assert bytes_sent() < 2000
    assert len(received) == 3 and received[0].requests[1].adapter is None
    (far_copy,) = {weakref.ref(message.requests[0].adapter) for message in received}
    assert far_copy().linears["layers.0.qkv"][0].a.sum() == 8000

    received.clear()
    bytes_sent()
    assert far_copy() is not None
    del second
    bytes_sent()
    assert far_copy() is None
    submit(heavy())
    assert bytes_sent() > 32000
