"""The check of the stages, for those that add adapters. Every row gets one made-up adapter, in the first slot."""

import math
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import Stage, body_stages
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device, write
from logitrt.plugins.lora.adapter import Adapter, LoraPart
from logitrt.plugins.lora.cuda import LoraKernels
from logitrt.plugins.lora.layout import LinearShape, plan_tiles
from logitrt.runtime.backends.gpu.checks.reference import ReferenceOperations
from logitrt.runtime.backends.gpu.checks.stages import StageCheck
from logitrt.runtime.backends.gpu.lora.linears import PARTS
from logitrt.utils.arrays import DTYPES, Array

_MAX_RANK = 24  # more than one group, and not a whole number of them
_SHARE = 0.3  # of the adapter in a linear's output: far above any error bound, yet the outputs stay well scaled


def _make_parts(shape: LinearShape, rank: int, dtype: str, rng: np.random.Generator) -> list[LoraPart]:
    def matrix(rows: int, columns: int, scale: float) -> Array:
        values = rng.normal(0, scale / math.sqrt(columns), (rows, columns))
        return values.astype(DTYPES[dtype]).astype(np.float32)

    bounds = np.linspace(0, shape.outputs, shape.max_parts + 1, dtype=int).tolist()
    return [LoraPart(at, matrix(rank, shape.inputs, 1), matrix(end - at, rank, _SHARE)) for at, end in pairwise(bounds)]


class _AdaptedReference(ReferenceOperations):
    def __init__(self, stage: Stage, weights: dict[str, Array], inputs: dict[str, Array], adapter: Adapter) -> None:
        super().__init__(stage, weights, inputs)
        self._linears = adapter.linears

    def linear(self, x: Array, module: str, expert: int = 0) -> Array:
        out = super().linear(x, module, expert)
        for at, a, b in self._linears.get(self._spec.stored_name(module), ()):
            out[:, at : at + len(b)] += x @ a.T @ b.T
        return out


class AdaptedStageCheck(StageCheck):
    def __init__(
        self,
        device: Device,
        spec: ModelSpec,
        buffers: Mapping[str, DeviceArray],
        weights: Mapping[str, DeviceArray],
        kernels: LoraKernels,
    ) -> None:
        layout = kernels.layout
        super().__init__(device, spec, layout.dtype, buffers, weights)
        self._kernels = kernels
        rng = np.random.default_rng(0)
        rank = min(layout.max_rank, _MAX_RANK)
        stages = dict.fromkeys(body_stages(spec))
        layers = tuple(f"layers.{layer}." for stage in stages for layer in (stage.index - 1, stage.index))
        checked = {name: shape for name, shape in layout.linears.items() if name.startswith(layers)}
        linears = {name: _make_parts(shape, rank, layout.dtype, rng) for name, shape in checked.items()}
        self._adapter = Adapter(digest="", linears=linears)
        table, matrices = layout.pack(self._adapter)
        write(device, kernels.tables, table)
        write(device, kernels.matrices, matrices)

    def _reference(self, stage: Stage, weights: dict[str, Array], inputs: dict[str, Array]) -> ReferenceOperations:
        return _AdaptedReference(stage, weights, inputs, self._adapter)

    def _tensor(self, stage: Stage, name: str) -> DeviceArray:
        module, _, kind = name.rpartition(".")
        if kind == PARTS:
            return self._kernels.parts_of(stage.stored_name(module))
        return super()._tensor(stage, name)

    def _write_step(self, num_tokens: int) -> None:
        super()._write_step(num_tokens)
        write(self._device, self._kernels.plan, plan_tiles(np.zeros(num_tokens, np.int32)))
