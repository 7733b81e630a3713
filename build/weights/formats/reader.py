"""Finds a checkpoint's quantised matrices. Their tensors show which modules are quantised, and in which format."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.formats.awq_gptq import FourBitMatrix
from logitrt.build.weights.formats.fp8 import E4M3, Fp8Matrix
from logitrt.build.weights.formats.matrix import FindTensor, PackedMatrix
from logitrt.build.weights.formats.mxfp4 import Mxfp4Matrix
from logitrt.build.weights.formats.pack_quantized import PackQuantizedMatrix
from logitrt.build.weights.formats.schemes import Schemes
from logitrt.build.weights.quantization import FourBitQuantization, read_quantization
from logitrt.build.weights.tensors import ArrayTensor, Tensor
from logitrt.plugins.gemm.formats import FLOAT, LinearFormat

# Each of these follows a module's name. Those without a dot belong to a stack of experts, which is a tensor itself.
_FP8_SCALES = (".weight_scale_inv", ".weight_scale", "_scale_inv")
# Activations stay in the model's dtype, so these are taken and never read.
_ACTIVATION_SCALES = (".activation_scale", ".input_scale", ".input_zero_point", "_activation_scale")


class PackedReader:
    """An `hf_module` is the checkpoint's name for a linear, or for the tensor of a stack of experts."""

    def __init__(
        self, quantization_config: Any, spec: ModelSpec, tensors: Mapping[str, Tensor], take: Callable[[str], Tensor]
    ) -> None:
        """`take` gives one of `tensors` and notes that it is used, or raises `ValueError`."""
        self._quantization = read_quantization(quantization_config)
        self._four_bit_group = spec.four_bit_group
        self._tensors = tensors
        self._take = take
        self._matrices: dict[str, PackedMatrix] = {}  # each supplies several weights, and is checked once

    def has(self, hf_module: str) -> bool:
        return self._stored_as(hf_module) is not None

    def format(self, hf_modules: Sequence[str], inputs: int) -> LinearFormat:
        """That of a linear of ours that joins these. Unless they all have the same, it is held in floats."""
        formats = {self._matrix(name, inputs).format if self.has(name) else FLOAT for name in hf_modules}
        return formats.pop() if len(formats) == 1 else FLOAT

    def tensor(self, hf_module: str, inputs: int, kind: str, held_as: LinearFormat) -> Tensor:
        """One of the tensors of `held_as`, with a row for each output. In floats, that is the dequantised matrix."""
        return self._matrix_held_as(hf_module, inputs, held_as).tensor(kind)

    def order(self, hf_modules: Sequence[str], inputs: int, held_as: LinearFormat) -> Tensor:
        """Matrices that we join into one GEMM must agree on the order of their inputs."""
        order, *others = (self._matrix_held_as(name, inputs, held_as).input_order() for name in hf_modules)
        if any((other != order).any() for other in others):
            raise ValueError(f"{' and '.join(hf_modules)} read one input but differ in g_idx, which is not supported")
        return ArrayTensor(f"{hf_modules[0]}.g_idx", order)

    def weight_name(self, hf_module: str, held_as: LinearFormat) -> str:
        """The name of the tensor that holds a module's values."""
        if held_as.kind == "int4":
            return f"{hf_module}.{'weight_packed' if isinstance(self._quantization, Schemes) else 'qweight'}"
        return f"{hf_module}_blocks" if held_as.kind == "mxfp4" else f"{hf_module}.weight"

    def _stored_as(self, hf_module: str) -> str | None:
        if f"{hf_module}.qweight" in self._tensors:
            return "4 bits"
        if f"{hf_module}.weight_packed" in self._tensors:
            return "pack-quantized integers"
        if f"{hf_module}_blocks" in self._tensors:
            return "MXFP4"
        weight = self._tensors.get(self._fp8_weight_name(hf_module))
        return "FP8" if weight is not None and weight.dtype == E4M3 else None

    def _fp8_weight_name(self, hf_module: str) -> str:
        return hf_module if hf_module in self._tensors else f"{hf_module}.weight"

    def _matrix_held_as(self, hf_module: str, inputs: int, held_as: LinearFormat) -> PackedMatrix:
        """Only new weights for a running model can fail to have the format that it holds."""
        matrix = self._matrix(hf_module, inputs) if self.has(hf_module) else None
        if matrix is not None and held_as in (matrix.format, FLOAT):
            return matrix
        if matrix is None and self._fp8_weight_name(hf_module) not in self._tensors:
            raise ValueError(f"the checkpoint lacks the tensor {self.weight_name(hf_module, held_as)}")
        raise ValueError(
            f"{hf_module} is given in {matrix.format if matrix else FLOAT}, but this model holds it in {held_as}; "
            "weights are not quantised while loading, so give it as the model's checkpoint has it, with its scales"
        )

    def _matrix(self, hf_module: str, inputs: int) -> PackedMatrix:
        if hf_module not in self._matrices:
            self._matrices[hf_module] = self._open(hf_module, inputs)
        return self._matrices[hf_module]

    def _open(self, hf_module: str, inputs: int) -> PackedMatrix:
        def find(kind: str) -> Tensor:
            return self._take(f"{hf_module}.{kind}")

        stored_as = self._stored_as(hf_module)
        declared = self._quantization
        if declared is None:
            raise ValueError(
                f"the checkpoint has {hf_module} in {stored_as}, but config.json has no quantization_config"
            )
        if isinstance(declared, FourBitQuantization):
            if stored_as == "4 bits":
                return FourBitMatrix(find, inputs, declared, self._four_bit_group or declared.stored_group(inputs))
        elif stored_as == "pack-quantized integers" and declared.int4:
            return PackQuantizedMatrix(find, inputs, declared.int4)
        elif stored_as == "MXFP4" and declared.method == "mxfp4":
            return Mxfp4Matrix(self._take(f"{hf_module}_blocks"), self._take(f"{hf_module}_scales"), inputs)
        elif stored_as == "FP8" and declared.fp8_blocks:
            return self._open_fp8(hf_module, inputs, declared, find)
        raise ValueError(
            f"the checkpoint has {hf_module} in {stored_as}, which its quantization_config ({declared.method}) "
            "does not describe"
        )

    def _open_fp8(self, hf_module: str, inputs: int, schemes: Schemes, find: FindTensor) -> Fp8Matrix:
        for ending in _ACTIVATION_SCALES:
            if hf_module + ending in self._tensors:
                self._take(hf_module + ending)
        # Older versions of compressed-tensors saved the zero points of a symmetric scheme.
        if f"{hf_module}.weight_zero_point" in self._tensors and find("weight_zero_point").map().any():
            raise ValueError(f"{hf_module}.weight_zero_point is not zero; FP8 with zero points is not supported")
        scales = [hf_module + ending for ending in _FP8_SCALES if hf_module + ending in self._tensors]
        if not scales:
            raise ValueError(f"the checkpoint has {hf_module} in FP8, but lacks its weight_scale_inv or weight_scale")
        return Fp8Matrix(self._take(self._fp8_weight_name(hf_module)), self._take(scales[0]), inputs, schemes)
