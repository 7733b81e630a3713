"""Loads the kernels that run between a decoder's GEMMs, in the variants that suit its widths."""

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.elementwise.cuda import ActivationKernels, NormKernel, activation_defines, norm_defines


def _row_widths(spec: ModelSpec) -> list[int]:
    """The width of every row that the norm and activation kernels may be given."""
    widths = [spec.hidden_size, spec.embedding_size]
    for layer, weights in zip(spec.layers, spec.layer_weights, strict=True):
        widths += [layer.mixer.qkv_size, *(mlp.size for mlp in layer.mlps)]
        others = ("gate", "q_down", "latent", "embedding_gate")
        widths += [weights.linears[module].outputs for module in others if module in weights.linears]
    return widths


def load_norm_kernel(device: Device, spec: ModelSpec, dtype: str) -> NormKernel:
    return NormKernel(device, norm_defines(dtype, _row_widths(spec), layer_norm=spec.norm == "layer"))


def load_activation_kernels(device: Device, spec: ModelSpec, dtype: str) -> ActivationKernels:
    defines = activation_defines(dtype, _row_widths(spec), spec.activation, gated=spec.gated_mlp)
    return ActivationKernels(device, defines, swiglu_limit=spec.swiglu_limit)
