"""Decoding one sequence with 4-bit weights, against the same shape unquantised. The weights are random."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import packed
from benchmarks.bench import Bench
from benchmarks.measure import Row
from logitrt.utils.arrays import Array

CPU_GROUP_SIZE = 64  # the largest that divides SmolLM2's width
GPU_GROUP_SIZE = 128


def _random_awq(group_size: int, rng: np.random.Generator, outputs: int, inputs: int) -> dict[str, Array]:
    return {
        "qweight": rng.integers(2**31, size=(inputs, outputs // 8), dtype=np.int32),
        "qzeros": np.full((inputs // group_size, outputs // 8), 0x77777777, np.int32),
        "scales": np.full((inputs // group_size, outputs), 0.004, np.float16),
    }


def run(bench: Bench) -> Iterator[Row]:
    model = bench.model or (None if bench.on_gpu else "HuggingFaceTB/SmolLM2-360M-Instruct")
    plain = replace(bench, model=model, shape="8b", scratch=bench.scratch / "plain")
    group_size = GPU_GROUP_SIZE if bench.on_gpu else CPU_GROUP_SIZE
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size}
    linear = partial(_random_awq, group_size)
    checkpoint = packed.write_checkpoint(plain.checkpoint, bench.scratch / "awq", config, linear)
    yield from packed.against_plain(bench, plain, checkpoint, "4-bit", decode_target=2)
