"""Decoding one sequence with FP8 weights, against the same shape in bf16. The weights are random."""

from collections.abc import Iterator
from dataclasses import replace

import ml_dtypes
import numpy as np

from benchmarks import packed
from benchmarks.bench import Bench
from benchmarks.measure import Row
from logitrt.utils.arrays import Array, ceil_div

BLOCK = 128
CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}


def _random_fp8(rng: np.random.Generator, outputs: int, inputs: int) -> dict[str, Array]:
    codes = rng.integers(256, size=(outputs, inputs), dtype=np.uint8)
    codes &= 0b1011_1111  # below 2 in size, and so never NaN
    scales = np.full((ceil_div(outputs, BLOCK), ceil_div(inputs, BLOCK)), 0.03, np.float32)
    return {"weight": codes.view(ml_dtypes.float8_e4m3fn), "weight_scale_inv": scales}


def run(bench: Bench) -> Iterator[Row]:
    plain = replace(bench, shape="8b", scratch=bench.scratch / "plain")
    checkpoint = packed.write_checkpoint(plain.checkpoint, bench.scratch / "fp8", CONFIG, _random_fp8)
    yield from packed.against_plain(bench, plain, checkpoint, "FP8", decode_target=1 / 0.7)
