"""The operations that neither TensorRT nor cuBLASLt can do: GEMMs with packed weights, and routed experts."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from logitrt.build.model.layer_spec import MlpSpec
from logitrt.build.model.layer_weights import Linear
from logitrt.build.model.operations import StageSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.gemm.cuda import GemmKernel, Matrix
from logitrt.plugins.gemm.experts import RouterKernels, router_defines
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.runtime.backends.gpu.gemms.elementwise import load_activation_kernels
from logitrt.runtime.backends.gpu.stages import GetTensor
from logitrt.utils.arrays import DTYPES


def _custom_linears(spec: ModelSpec) -> Iterator[tuple[Linear, LinearFormat, int]]:
    """Those that need a custom GEMM, each with its format and the number of rows that a token gives it."""
    for layer, weights in zip(spec.layers, spec.layer_weights, strict=True):
        rows_per_token = {module: 1 for module, _ in layer.formats}
        if router := layer.mlp.router:  # its logits are fp32; an expert's GEMM has a row for each pair
            rows_per_token |= {"router": 1} | dict.fromkeys((layer.mlp.up, layer.mlp.down), router.experts_per_token)
        for module, count in rows_per_token.items():
            yield weights.linears[module], layer.linear_format(module), count


class _ExpertBuffers(NamedTuple):
    """What one kind of routed MLP needs between its launches."""

    router: RouterKernels
    router_logits: DeviceArray
    up_out: DeviceArray
    activated: DeviceArray
    down_out: DeviceArray


class CustomGemms:
    """`linear` and `experts` enqueue the operations of those names in `stages.Operations`."""

    def __init__(self, device: Device, spec: ModelSpec, dtype: str, max_tokens: int) -> None:
        linears = list(dict.fromkeys(_custom_linears(spec)))
        reordered_widths = [count * linear.inputs for linear, held_as, count in linears if held_as.reordered]
        scratch = device.allocate(max_tokens * max(reordered_widths), DTYPES[dtype]) if reordered_widths else None
        self._gemms = {
            (outputs, inputs, held_as): GemmKernel(
                device, dtype, outputs=outputs, inputs=inputs, held_as=held_as, reorder_scratch=scratch
            )
            for (outputs, inputs, _), held_as, _ in linears
        }

        self._buffers: dict[MlpSpec, _ExpertBuffers] = {}
        for mlp in spec.mlps:
            if not mlp.router:
                continue
            max_pairs = max_tokens * mlp.router.experts_per_token
            self._buffers[mlp] = _ExpertBuffers(
                router=RouterKernels(device, router_defines(dtype, mlp.num_experts, mlp.router), max_tokens),
                router_logits=device.allocate((max_tokens, mlp.num_experts), np.float32),
                up_out=device.allocate((max_pairs, spec.up_parts * mlp.size), DTYPES[dtype]),
                activated=device.allocate((max_pairs, mlp.size), DTYPES[dtype]),
                down_out=device.allocate((max_pairs, spec.hidden_size), DTYPES[dtype]),
            )
        if self._buffers:
            self._activation = load_activation_kernels(device, spec, dtype)

    def _gemm(self, stage: StageSpec, module: str) -> GemmKernel:
        return self._gemms[*stage.matrix_shape(module), stage.linear_format(module)]

    def _matrix(self, stage: StageSpec, tensor: GetTensor, module: str) -> Matrix:
        kinds = list(stage.linear_format(module).shapes(*stage.matrix_shape(module)))
        if stage.stage_weight_shape(f"{module}.bias"):
            kinds.append("bias")
        return Matrix.of({kind: tensor(f"{module}.{kind}") for kind in kinds})

    def linear(
        self, stage: StageSpec, num_rows: int, tensor: GetTensor, module: str, *, x: DeviceArray, out: DeviceArray
    ) -> None:
        self._gemm(stage, module)(num_rows=num_rows, x=x, matrix=self._matrix(stage, tensor, module), out=out)

    def experts(
        self,
        stage: StageSpec,
        num_rows: int,
        tensor: GetTensor,
        layer: str,
        *,
        x: DeviceArray,
        router_input: DeviceArray,
        out: DeviceArray,
    ) -> None:
        mlp = stage.routed_mlp
        assert mlp.router
        buffers = self._buffers[mlp]
        up = f"{layer}.{mlp.up}"
        down = f"{layer}.{mlp.down}"
        num_pairs = num_rows * mlp.router.experts_per_token
        step = tensor("step")

        self.linear(stage, num_rows, tensor, f"{layer}.router", x=router_input, out=buffers.router_logits)
        routing = buffers.router.route(  # the up and down GEMMs read the same runs of pairs
            num_tokens=num_rows,
            step=step,
            router_logits=buffers.router_logits,
            tile=self._gemm(stage, down).tile_for(num_pairs, mlp.num_experts),
            selection_bias=tensor(f"{layer}.selection_bias.weight") if mlp.router.selection_bias else None,
            expert_scales=tensor(f"{layer}.expert_scales.weight") if mlp.router.expert_scales else None,
        )
        self._gemm(stage, up)(
            num_rows=num_pairs,
            x=x,
            matrix=self._matrix(stage, tensor, up),
            out=buffers.up_out,
            routing=routing,
            fan_out=mlp.router.experts_per_token,
        )
        self._activation.activate(num_rows=num_pairs, x=buffers.up_out, bias=None, out=buffers.activated)
        self._gemm(stage, down)(
            num_rows=num_pairs,
            x=buffers.activated,
            matrix=self._matrix(stage, tensor, down),
            out=buffers.down_out,
            routing=routing,
        )
        buffers.router.combine(num_tokens=num_rows, step=step, pair_outputs=buffers.down_out, out=out)
