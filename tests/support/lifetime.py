"""Programs that test the life of a process: `python -m support.lifetime PROGRAM ENGINE`. Each prints "done"."""

import asyncio
import gc
import os
import signal
import sys
import threading
import time
from functools import partial

import numpy as np
import psutil
import pytest

from logitrt import LLM, GuidedDecodingParams, SamplingParams
from logitrt.api.errors import EngineError
from logitrt.runtime.backends.cpu import executor  # noqa: F401 (so that loading it does not count as a leak)
from logitrt.runtime.guided import pool

GUIDED = SamplingParams(max_tokens=20, guided_decoding=GuidedDecodingParams(regex="[a-z]{20}"))
LONG = SamplingParams(max_tokens=300, ignore_eos=True)
NORM = {"model.norm.weight": np.ones(48, np.float32)}
CHILD_SECONDS = 60
open_llm = partial(LLM, backend="onnxruntime")


def before_each_step(llm, action):
    forward = llm.engine.executor.forward
    llm.engine.executor.forward = lambda batch: (action(), forward(batch))


async def read_async(stream):
    return [each async for each in stream]


def hold_for_a_while(locks, is_held, may_release):
    for lock in locks:
        lock.acquire()
    is_held.set()
    may_release.wait()
    for lock in locks:
        lock.release()


def fork(engine):
    llm = open_llm(engine)
    expected = llm.score("Is water wet?").sum
    llm.update_weights(NORM)  # the weights are now in a temporary file
    finished = llm.generate("Hi", GUIDED)
    grammar_processes = psutil.Process().children(recursive=True)
    may_go_on = threading.Event()
    before_each_step(llm, may_go_on.wait)
    pending = llm.generate_async("Hi", GUIDED)
    stream = llm.generate_async("Hi", GUIDED, streaming=True)

    tokenizer = llm.engine.model_info.tokenizer
    locks = [llm.engine._dispatcher._lock, tokenizer._grammar_lock, tokenizer.grammar_pool._lock, pool._pools_lock]
    is_held = threading.Event()
    threading.Thread(target=hold_for_a_while, args=(locks, is_held, may_go_on), daemon=True).start()
    is_held.wait()

    for shuts_down in (False, True):
        if child := os.fork():
            if status := os.waitpid(child, 0)[1]:
                may_go_on.set()
                sys.exit(f"the child ended with wait status {status}")
            continue
        signal.alarm(CHILD_SECONDS)
        check_calls_fail(llm, pending, stream)
        assert finished.result().finished and "RequestOutput" in repr(pending)
        pending.abort()
        if shuts_down:
            llm.shutdown()
            with open_llm(engine) as own:
                assert own.score("Is water wet?").sum == pytest.approx(expected, abs=1e-4)
                assert len(own.generate("Hi", GUIDED).outputs[0].text) == 20
            llm = pending = stream = tokenizer = None
            gc.collect()
        sys.exit()  # an ordinary exit, which runs every finaliser

    may_go_on.set()
    assert pending.result().outputs[0].text == stream.result().outputs[0].text == finished.outputs[0].text
    assert len(grammar_processes) == 2 and all(each.status() != psutil.STATUS_ZOMBIE for each in grammar_processes)
    assert llm.update_weights(NORM) == 2
    print("done")


def check_calls_fail(llm, pending, stream):
    for call in [
        lambda: llm.generate("Hi", GUIDED),
        lambda: llm.generate_async("Hi"),
        lambda: llm.chat([{"role": "user", "content": "Hi"}]),
        lambda: llm.score("Is water wet?"),
        lambda: llm.choose("Is water wet?", [" Yes", " No"]),
        lambda: llm.next_token_logprobs("Hi"),
        lambda: llm.update_weights(NORM),
        lambda: llm.weight_version,
        lambda: llm.save("unused"),
        llm.stats,
        pending.result,
        stream.result,
        lambda: pending.finished,
        lambda: asyncio.run(pending.aresult()),
        lambda: list(pending),
        lambda: list(stream),
        lambda: asyncio.run(read_async(stream)),
    ]:
        with pytest.raises(EngineError, match=r"forked from it\. Make an LLM in each worker"):
            call()


def interrupt(engine):
    llm = open_llm(engine, max_num_tokens=8)
    should_interrupt = threading.Event()

    def slow_step():
        time.sleep(0.2)
        if should_interrupt.is_set():
            should_interrupt.clear()
            os.kill(os.getpid(), signal.SIGINT)

    before_each_step(llm, slow_step)
    ids = list(range(3, 300))
    for call in [
        lambda: llm.generate(["Hi", "Ho"], LONG),
        lambda: llm.score(ids),
        lambda: llm.choose(ids, [[4], [5]]),
        lambda: list(llm.generate_async("Hi", LONG, streaming=True)),
    ]:
        should_interrupt.set()
        with pytest.raises(KeyboardInterrupt):
            call()
        llm.update_weights(NORM)  # it waits for every earlier request
    assert llm.stats()["computed_tokens"] < 200

    # These would take hours, and are still in flight at the exit.
    for _ in range(500):
        llm.generate_async("Hi", LONG)
    llm.generate_async("Hi", GUIDED)
    print("done", flush=True)
    should_interrupt.set()
    llm.generate("Hi", LONG)


def memory(engine, repeats=0):
    process = psutil.Process()

    def usage():
        return np.array([process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()])

    def use_once():
        with open_llm(engine) as llm:
            results = llm.generate("Hi", SamplingParams(max_tokens=2, logprobs=1)), llm.score(list(range(3, 60)))
            loaded = usage()
            threads = threading.enumerate()
        # `join` returns a moment before the kernel stops counting the thread. One that is still alive stays counted.
        joined = {thread.native_id for thread in threads if not thread.is_alive()}
        while joined & {thread.id for thread in process.threads()}:
            time.sleep(0.001)
        return loaded, (llm, results)

    gc.disable()
    start = usage()
    loaded, kept = use_once()
    first = usage()
    assert loaded[0] - start[0] > 120 and first[0] - start[0] < 35, (start, loaded, first)
    kept = [kept, *(use_once() for _ in range(repeats))]
    assert (usage() - first <= [20, 0, 0]).all(), (first, usage())
    print("done")


if __name__ == "__main__":
    programs = {"fork": fork, "interrupt": interrupt, "memory": memory, "repeats": partial(memory, repeats=9)}
    programs[sys.argv[1]](sys.argv[2])
