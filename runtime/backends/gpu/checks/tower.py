"""The check of stages.py, for the stages of a vision tower. It is their warm-up too."""

import numpy as np

from logitrt.plugins.cuda.device import Device
from logitrt.runtime.backends.gpu.checks.made_up import make_weight
from logitrt.runtime.backends.gpu.checks.reference import DenseReference
from logitrt.runtime.backends.gpu.checks.stages import CHECKED_ROWS, INPUT_TENSORS, compare_output, write_repeated
from logitrt.runtime.backends.gpu.stages import GetTensor, RunStage, SizedStage


def check_tower_stage(device: Device, sized: SizedStage, dtype: str, run_stage: RunStage, tensor: GetTensor) -> None:
    """Overwrites the stage's inputs and weights. Raises `AccuracyError` if an output misses the dtype's bound."""
    stage = sized.stage
    rng = np.random.default_rng(0)
    weights = {
        name: make_weight(stage, name, shape, rng).astype(tensor(name).dtype)
        for name, shape in stage.weight_shapes.items()
    }
    inputs = {
        name: rng.standard_normal((CHECKED_ROWS, width)).astype(tensor(name).dtype)
        for name, width in stage.widths.items()
        if name in INPUT_TENSORS
    }
    for name, rows in weights.items():
        write_repeated(device, tensor(name), rows)
    for name, rows in inputs.items():
        write_repeated(device, tensor(name)[: sized.sizes[-1]], rows)
    expected = stage.define(DenseReference(stage, weights, inputs))
    for size in sized.sizes:
        run_stage(size, tensor)
        for name, exact in expected.items():
            compare_output(device, stage.name, dtype, tensor(name)[:size], exact)
