"""The cuBLAS back end: dense stages as GEMMs without split-K, with our fused kernels between them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from logitrt.build.engine.folder import EngineFolder
from logitrt.build.graphs.tensorrt import LM_HEAD_TILE_ROWS
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import Stage, body_stages
from logitrt.build.vision.stages import TowerStage
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.driver import CudaDevice
from logitrt.plugins.elementwise.cuda import ActivationKernels, NormKernel, activation_defines, norm_defines
from logitrt.plugins.gemm.cublas import Cublas, GemmShape
from logitrt.plugins.logprobs.cuda import padded_vocab
from logitrt.plugins.lora.cuda import LoraKernels
from logitrt.runtime.backends.gpu.cublas_lowering import CublasLowering, ScratchSlot, StageKernels
from logitrt.runtime.backends.gpu.cuda_graphs import Buckets
from logitrt.runtime.backends.gpu.gemms.by_head import HeadGemms
from logitrt.runtime.backends.gpu.gemms.custom import CustomGemms
from logitrt.runtime.backends.gpu.gemms.dense import DenseGemms
from logitrt.runtime.backends.gpu.gemms.elementwise import load_activation_kernels, load_norm_kernel
from logitrt.runtime.backends.gpu.stages import GetTensor, LmHeadOption, RunStage, SizedStage, in_sequence
from logitrt.utils.arrays import DTYPES


def _lm_head_shape(spec: ModelSpec, dtype: str) -> GemmShape:
    return GemmShape(padded_vocab(spec.vocab_size), spec.embedding_size, dtype, out_dtype="float32")


def _run_lm_head(gemms: DenseGemms, shape: GemmShape, num_rows: int, tensor: GetTensor) -> None:
    gemms(shape, num_rows=num_rows, x=tensor("hidden"), weight=tensor("head.weight"), out=tensor("logits"))


def lm_head_option(device: CudaDevice, spec: ModelSpec, dtype: str) -> LmHeadOption:
    """The LM head in cuBLASLt, as a fallback for another back end. cuBLASLt is loaded only if the option is opened."""

    def open_lm_head() -> RunStage:
        shape = _lm_head_shape(spec, dtype)
        gemms = DenseGemms(device, Cublas(device))
        gemms.prepare({shape: Buckets(LM_HEAD_TILE_ROWS).sizes})
        return partial(_run_lm_head, gemms, shape)

    return LmHeadOption("cuBLASLt", open_lm_head)


class _Scratch:
    """The buffers of the results that pass between a stage's launches."""

    def __init__(self, device: CudaDevice, dtype: str) -> None:
        self._device = device
        self._dtype = DTYPES[dtype]
        self._buffers: dict[tuple[ScratchSlot, int], DeviceArray] = {}

    def for_stage(self, lowering: CublasLowering, max_rows: int) -> dict[str, DeviceArray]:
        slots = lowering.scratch_slots()
        for slot in slots.values():
            if (slot, max_rows) not in self._buffers:
                self._buffers[slot, max_rows] = self._device.allocate((max_rows, slot.width), self._dtype)
        return {name: self._buffers[slot, max_rows] for name, slot in slots.items()}


class _LoweredBody:
    """The stages before the LM head. Before they run, `gemms` must be prepared for `sizes_by_shape`."""

    def __init__(
        self,
        device: CudaDevice,
        spec: ModelSpec,
        dtype: str,
        max_num_tokens: int,
        gemms: DenseGemms,
        custom_gemms: CustomGemms,
    ) -> None:
        self._spec = spec
        self._dtype = dtype
        self._max_num_tokens = max_num_tokens
        self._kernels = StageKernels(
            dense_gemms=gemms,
            custom_gemms=custom_gemms,
            head_gemms=HeadGemms(device, dtype, Buckets(max_num_tokens).sizes),
            norm=load_norm_kernel(device, spec, dtype),
            activation=load_activation_kernels(device, spec, dtype),
        )
        self._scratch = _Scratch(device, dtype)
        self.sizes_by_shape: dict[GemmShape, list[int]] = {}

    def open(self, lora: LoraKernels | None = None) -> dict[Stage, RunStage]:
        """The stages have the same GEMMs and the same scratch, with `lora` or without."""
        body = {}
        for stage in dict.fromkeys(body_stages(self._spec)):
            lowering = CublasLowering(stage, self._dtype, replace(self._kernels, lora=lora))
            for name, result in stage.define(lowering).items():
                lowering.output(name, result)
            for shape in lowering.gemm_shapes:
                self.sizes_by_shape[shape] = Buckets(self._max_num_tokens).sizes
            body[stage] = in_sequence(lowering.launches, self._scratch.for_stage(lowering, self._max_num_tokens))
        return body


def open_adapted_body(
    device: CudaDevice, spec: ModelSpec, max_num_tokens: int, custom_gemms: CustomGemms, lora: LoraKernels
) -> dict[Stage, RunStage]:
    """The stages of a step with adapters, for another back end."""
    gemms = DenseGemms(device, Cublas(device))
    lowered = _LoweredBody(device, spec, lora.layout.dtype, max_num_tokens, gemms, custom_gemms)
    body = lowered.open(lora)
    gemms.prepare(lowered.sizes_by_shape)
    return body


class CublasStages:
    """A `DenseStages`."""

    def __init__(
        self, device: CudaDevice, engine: EngineFolder, dtype: str, max_num_tokens: int, deterministic: bool = False
    ) -> None:
        spec = engine.spec
        self._device = device
        self._dtype = dtype
        self._cublas = Cublas(device)
        self._custom_gemms = CustomGemms(device, spec, dtype, max_num_tokens)
        gemms = DenseGemms(device, self._cublas, deterministic)
        self._lowered = _LoweredBody(device, spec, dtype, max_num_tokens, gemms, self._custom_gemms)
        self.body = self._lowered.open()

        sizes_by_shape = dict(self._lowered.sizes_by_shape)
        lm_head_shape = _lm_head_shape(spec, dtype)
        layer_sizes = sizes_by_shape.get(lm_head_shape, [])  # in float32, a layer's GEMM may have this shape too
        sizes_by_shape[lm_head_shape] = sorted({*Buckets(LM_HEAD_TILE_ROWS).sizes, *layer_sizes})
        gemms.prepare(sizes_by_shape)
        self.lm_head_options = [LmHeadOption("cuBLASLt", lambda: partial(_run_lm_head, gemms, lm_head_shape))]

    def open_adapted_body(self, lora: LoraKernels) -> dict[Stage, RunStage]:
        return self._lowered.open(lora)

    def open_tower(self, stages: Sequence[SizedStage]) -> dict[str, RunStage]:
        # A tile always runs at the same sizes, so `deterministic` asks nothing of these GEMMs.
        gemms = DenseGemms(self._device, self._cublas)
        runs = {}
        scratch = _Scratch(self._device, self._dtype)
        sizes_by_shape: dict[GemmShape, list[int]] = {}
        for stage, sizes in stages:
            lowering = CublasLowering(stage, self._dtype, self._tower_kernels(stage, sizes, gemms))
            for name, result in stage.define(lowering).items():
                lowering.output(name, result)
            for shape in lowering.gemm_shapes:
                sizes_by_shape[shape] = sorted({*sizes, *sizes_by_shape.get(shape, [])})
            runs[stage.name] = in_sequence(lowering.launches, scratch.for_stage(lowering, sizes[-1]))
        gemms.prepare(sizes_by_shape)
        return runs

    def _tower_kernels(self, stage: TowerStage, sizes: Sequence[int], gemms: DenseGemms) -> StageKernels:
        widths = [size for shape in stage.weight_shapes.values() for size in shape]
        norm = norm_defines(self._dtype, widths, layer_norm=stage.norm == "layer")
        activation = activation_defines(self._dtype, widths, stage.activation, gated=stage.gated_mlp)
        return StageKernels(
            dense_gemms=gemms,
            custom_gemms=self._custom_gemms,
            head_gemms=HeadGemms(self._device, self._dtype, sizes),
            norm=NormKernel(self._device, norm),
            activation=ActivationKernels(self._device, activation),
        )
