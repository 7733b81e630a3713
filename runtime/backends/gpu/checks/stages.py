"""Runs each dense stage at each step size, and compares it with float64.

This is also the warm-up: TensorRT makes its contexts, and cuBLASLt picks its algorithms, in these runs.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import Stage
from logitrt.plugins.batch import pack_step
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device, to_host, write
from logitrt.runtime.backends.gpu.checks.made_up import make_weights
from logitrt.runtime.backends.gpu.checks.reference import ReferenceOperations
from logitrt.runtime.backends.gpu.stages import RunStage, stage_buffers
from logitrt.utils.arrays import DTYPES, Array

# The largest error allowed in a stage's output, as a share of that output's root mean square.
# For float16 and bfloat16 it is 16 rounding errors. For float32 it is above a long sum's error, and below TF32's.
ERROR_BOUNDS = {"float32": 2**-13, "float16": 2**-7, "bfloat16": 2**-4}
CHECKED_ROWS = 7
INPUT_TENSORS = ("embedded", "residual", "attended", "token_embedding", "layer_embedding")
_ROUTED_ROWS = 64  # with experts, the checked rows are picked from this many, as those whose routing is clearest
_UPLOAD_BYTES = 2**23


class AccuracyError(ValueError):
    """A back end does not meet its dtype's error bound on this machine."""


def write_repeated(device: Device, target: DeviceArray, rows: Array) -> None:
    """Fills all of `target` with copies of `rows`."""
    copies_per_upload = max(1, _UPLOAD_BYTES // rows.nbytes)
    block_rows = min(len(target), copies_per_upload * len(rows))
    block = rows[np.arange(block_rows) % len(rows)]
    for start in range(0, len(target), block_rows):
        write(device, target[start:], block[: len(target) - start])


def compare_output(device: Device, stage: str, dtype: str, output: DeviceArray, exact: Array) -> None:
    """Compares the last rows of an output. The inputs repeat every `CHECKED_ROWS`, so the output does too."""
    size = len(output)
    start = max(0, size - CHECKED_ROWS)
    computed = to_host(device, output[start:]).astype(np.float64)
    expected = exact[np.arange(start, size) % CHECKED_ROWS]
    root_mean_square = np.sqrt(np.square(exact).mean())
    error = np.abs(computed - expected).max() / root_mean_square
    bound = ERROR_BOUNDS[dtype]
    if not error <= bound:  # a NaN fails too
        raise AccuracyError(
            f"its {stage} stage has a relative error of {error:.1e} at step size {size}, and {dtype} allows {bound:.1e}"
        )


class StageCheck:
    """It overwrites the stages' buffers and some of the weights, so it comes before the real weights."""

    def __init__(
        self,
        device: Device,
        spec: ModelSpec,
        dtype: str,
        buffers: Mapping[str, DeviceArray],
        weights: Mapping[str, DeviceArray],
    ) -> None:
        """`buffers` has the tensors that pass between stages, and the step."""
        self._device = device
        self._spec = spec
        self._dtype = dtype
        self._buffers = buffers
        self._weights = weights

    def run(self, stages: Mapping[Stage, RunStage], sizes: Sequence[int]) -> None:
        """`sizes` must rise, so that each size's last row is one that no earlier run has written."""
        for stage, run_stage in stages.items():
            self._check(stage, run_stage, sizes)
        self._write_step(0)

    def _check(self, stage: Stage, run_stage: RunStage, sizes: Sequence[int]) -> None:
        rng = np.random.default_rng(stage.index)
        tensor = partial(self._tensor, stage)
        weights = make_weights(stage, self._dtype, rng)
        inputs = self._make_inputs(stage, weights, rng)
        for name, rows in (weights | inputs).items():
            write_repeated(self._device, tensor(name), rows)
        expected = stage.define(self._reference(stage, weights, inputs))
        for size in sizes:
            self._write_step(size)
            run_stage(size, tensor)
            for name, exact in expected.items():
                compare_output(self._device, stage.name, self._dtype, tensor(name)[:size], exact)

    def _reference(self, stage: Stage, weights: dict[str, Array], inputs: dict[str, Array]) -> ReferenceOperations:
        return ReferenceOperations(stage, weights, inputs)

    def _tensor(self, stage: Stage, name: str) -> DeviceArray:
        if name in self._buffers:
            return stage_buffers(stage, self._dtype, self._buffers)[name]
        return self._weights[stage.stored_name(name)]

    def _make_inputs(self, stage: Stage, weights: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        is_routed = stage.this and stage.this.mlp.num_experts
        count = _ROUTED_ROWS if is_routed else CHECKED_ROWS
        inputs = {
            name: rng.standard_normal((count, width)).astype(DTYPES[dtype])
            for name, (dtype, width) in stage.stage_tensors(self._dtype).items()
            if name in INPUT_TENSORS
        }
        if not is_routed:
            return inputs
        # Where two experts nearly tie, rounding may pick either one, and neither is wrong. So such rows are dropped.
        reference = self._reference(stage, weights, inputs)
        stage.define(reference)
        clearest = np.argsort(-reference.routing_margins)[:CHECKED_ROWS]
        return {name: rows[clearest] for name, rows in inputs.items()}

    def _write_step(self, num_tokens: int) -> None:
        """The expert kernels read the step's number of tokens, and skip the rows past it."""
        tokens = np.zeros((num_tokens, 4), np.int32)
        write(self._device, self._buffers["step"], pack_step(tokens, table_edits=tokens[:0]))
