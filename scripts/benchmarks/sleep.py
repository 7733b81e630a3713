"""How much of a GPU's memory `sleep` gives back, and how long `wake_up` takes."""

import statistics
import time
from collections.abc import Iterator

import torch

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare
from logitrt import SamplingParams


def _used_before_loading(bench: Bench) -> int:
    """torch's context and tensors are not the engine's."""
    bench.engine  # noqa: B018  (building it may take GPU memory)
    if not bench.on_gpu:
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free


def run(bench: Bench) -> Iterator[Row]:
    used_by_others = _used_before_loading(bench)
    wake_seconds = []
    freed = []
    with bench.open_llm() as llm:
        device = llm.engine.executor.device
        for number in range(bench.rounds):
            llm.generate(bench.random_ids([bench.sized(512)], number), SamplingParams(max_tokens=2))
            device.activate()
            free_awake = device.free_memory()
            llm.sleep()
            freed.append(device.free_memory() - free_awake)
            start = time.perf_counter()
            llm.wake_up()
            wake_seconds.append(time.perf_counter() - start)
        held = device.gpu.memory - free_awake - used_by_others
    yield Row(
        work="Memory that sleep frees",
        peer="what the engine held",
        unit="MiB",
        ours=statistics.median(freed) / 2**20,
        theirs=held / 2**20,
        ratio=statistics.median(freed) / held,
        spread=(min(freed) / held, max(freed) / held),
        target=0.9,
    )
    target = 1 if bench.shape == "1b" else None
    yield compare("wake_up", wake_seconds, "a budget of 2 s", [2], amount=None, target=target)
