"""The operations that neither TensorRT nor cuBLASLt can do: GEMMs with 4-bit weights, and routed experts."""

import numpy as np

from logitrt.build.model.operations import StageSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.elementwise.cuda import ActivationKernels, activation_defines
from logitrt.plugins.gemm.cuda import GemmKernel, Matrix
from logitrt.plugins.gemm.experts import RouterKernels, router_defines
from logitrt.runtime.backends.gpu.stages import GetTensor
from logitrt.utils.arrays import DTYPES


def row_widths(spec: ModelSpec) -> list[int]:
    """The width of every row that the norm and activation kernels may be given."""
    return [spec.hidden_size, spec.embedding_size, spec.qkv_size, *(mlp.size for mlp in spec.mlps)]


def load_activation_kernels(device: Device, spec: ModelSpec, dtype: str) -> ActivationKernels:
    return ActivationKernels(device, activation_defines(dtype, row_widths(spec), spec.activation, gated=spec.gated_mlp))


class CustomGemms:
    """`linear` and `experts` enqueue the operations of those names in `stages.Operations`."""

    def __init__(self, device: Device, spec: ModelSpec, dtype: str, max_tokens: int) -> None:
        self._spec = spec
        max_rows = max_tokens * (spec.experts_per_token or 1)  # an expert's GEMM has a row for each pair

        custom = {
            name: linear
            for name, linear in spec.linears.items()
            if spec.linear_format(name).is_packed
            or linear.copies > 1
            or name.endswith(".router")
            or (spec.num_experts and name.endswith((".up", ".down")))
        }
        reorder_scratch = None
        reordered = [linear for name, linear in custom.items() if spec.linear_format(name).reordered]
        if reordered:
            max_elements = max((max_rows if linear.copies > 1 else max_tokens) * linear.inputs for linear in reordered)
            reorder_scratch = device.allocate(max_elements, DTYPES[dtype])

        kinds = {(linear.outputs, linear.inputs, spec.linear_format(name)) for name, linear in custom.items()}
        self._gemms = {
            (outputs, inputs, held_as): GemmKernel(
                device, dtype, outputs=outputs, inputs=inputs, group_size=held_as.group, reorder_scratch=reorder_scratch
            )
            for outputs, inputs, held_as in kinds
        }

        if spec.num_experts:
            defines = router_defines(dtype, spec.num_experts, spec.experts_per_token, normalise=spec.normalise_shares)
            self._router = RouterKernels(device, defines, max_tokens)
            self._activation = load_activation_kernels(device, spec, dtype)
            self._router_logits = device.allocate((max_tokens, spec.num_experts), np.float32)
            self._up_out = device.allocate((max_rows, spec.up_parts * spec.mlp_size), DTYPES[dtype])
            self._activated = device.allocate((max_rows, spec.mlp_size), DTYPES[dtype])
            self._down_out = device.allocate((max_rows, spec.hidden_size), DTYPES[dtype])

    def _gemm(self, stage: StageSpec, module: str) -> GemmKernel:
        return self._gemms[*stage.matrix_shape(module), stage.linear_format(module)]

    def _matrix(self, stage: StageSpec, tensor: GetTensor, module: str) -> Matrix:
        def if_stored(kind: str) -> DeviceArray | None:
            name = f"{module}.{kind}"
            return tensor(name) if stage.stage_weight_shape(name) else None

        weights_kind = "nibbles" if stage.linear_format(module).is_packed else "weight"
        return Matrix(
            weights=tensor(f"{module}.{weights_kind}"),
            scales=if_stored("scales"),
            zeros=if_stored("zeros"),
            order=if_stored("order"),
            bias=if_stored("bias"),
        )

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
        experts_per_token = self._spec.experts_per_token
        num_pairs = num_rows * experts_per_token
        step = tensor("step")
        self.linear(stage, num_rows, tensor, f"{layer}.router", x=router_input, out=self._router_logits)

        # The up and down GEMMs read the same runs of pairs, so they must use the same tile.
        tile = self._gemm(stage, f"{layer}.down").tile_for(num_pairs, self._spec.num_experts)
        routing = self._router.route(num_tokens=num_rows, step=step, router_logits=self._router_logits, tile=tile)

        up = self._matrix(stage, tensor, f"{layer}.up")
        down = self._matrix(stage, tensor, f"{layer}.down")
        self._gemm(stage, f"{layer}.up")(
            num_rows=num_pairs, x=x, matrix=up, out=self._up_out, routing=routing, fan_out=experts_per_token
        )
        self._activation.activate(num_rows=num_pairs, x=self._up_out, bias=None, out=self._activated)
        self._gemm(stage, f"{layer}.down")(
            num_rows=num_pairs, x=self._activated, matrix=down, out=self._down_out, routing=routing
        )
        self._router.combine(num_tokens=num_rows, step=step, pair_outputs=self._down_out, out=out)
