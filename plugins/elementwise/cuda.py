"""Launches this folder's kernels. On a CPU, and under TensorRT, norms and activations are in the stages' ONNX graphs.

Buffers are allocated for the largest step, so each launch is told how many of their rows to compute.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.cuda.kernel import Argument, Kernel
from logitrt.plugins.cuda.source import SCALAR_CODES, Defines
from logitrt.plugins.elementwise import kernel_specs as specs
from logitrt.utils.arrays import DTYPES, ceil_div


def _pack_defines(dtype: str, widths: Sequence[int]) -> dict[str, int]:
    """PACK is how many elements a thread loads at once: at most 16 bytes, and a divisor of every width."""
    return {"SCALAR": SCALAR_CODES[dtype], "PACK": math.gcd(16 // DTYPES[dtype].itemsize, *widths)}


def norm_defines(dtype: str, widths: Sequence[int], *, layer_norm: bool) -> Defines:
    return _pack_defines(dtype, widths) | {"LAYER_NORM": int(layer_norm)}


def activation_defines(dtype: str, widths: Sequence[int], activation: str, *, gated: bool) -> Defines:
    return _pack_defines(dtype, widths) | {"ACTIVATION": specs.ACTIVATION_CODES[activation], "GATED": int(gated)}


class EmbeddingKernel:
    def __init__(self, device: Device, dtype: str) -> None:
        self._embed = device.load_kernel(specs.EMBED, {"SCALAR": SCALAR_CODES[dtype]})

    def __call__(
        self,
        *,
        num_rows: int,
        step: DeviceArray,
        last_tokens: DeviceArray,
        embedding: DeviceArray | None,
        scale: float,
        position_embedding: DeviceArray | None,
        out: DeviceArray,
        first_column: int = 0,
    ) -> None:
        """`out` takes as many of the columns of `embedding` as it has, from `first_column` on."""
        self._embed(
            grid=num_rows,
            block=specs.THREADS,
            step=step,
            last_tokens=last_tokens,
            embedding=embedding,
            table_width=0 if embedding is None else embedding.shape[1],
            first_column=first_column,
            scale=float(scale),
            position_embedding=position_embedding,
            width=out.shape[1],
            out=out,
        )


class FeatureKernel:
    """A feature is one or more vectors of the residual stream's width, end to end."""

    def __init__(self, device: Device, dtype: str) -> None:
        self._apply_features = device.load_kernel(specs.APPLY_FEATURES, {"SCALAR": SCALAR_CODES[dtype]})

    def __call__(
        self, *, num_rows: int, step: DeviceArray, features: DeviceArray, vector: int, residual: DeviceArray
    ) -> None:
        """Vector 0 replaces the row of each image token in `residual`, and any later vector is added to it."""
        width = residual.shape[1]
        self._apply_features(
            grid=num_rows,
            block=specs.THREADS,
            step=step,
            features=features,
            feature_width=features.shape[1],
            first_column=vector * width,
            adds=vector > 0,
            width=width,
            residual=residual,
        )


class Term(NamedTuple):
    """A GEMM's output, and the bias that has yet to be added to it."""

    values: DeviceArray | None = None
    bias: DeviceArray | None = None


_NO_TERM = Term()


class NormKernel:
    """The residual addition, fused with RMSNorm or LayerNorm."""

    def __init__(self, device: Device, defines: Defines) -> None:
        self._add_norm = device.load_kernel(specs.ADD_NORM, defines)

    def __call__(
        self,
        *,
        num_rows: int,
        residual: DeviceArray | None,
        terms: Sequence[Term],
        residual_scale: float = 1.0,
        factor: DeviceArray | None = None,
        sum_out: DeviceArray | None,
        norm_weight: DeviceArray | None,
        norm_bias: DeviceArray | None,
        eps: float,
        out: DeviceArray,
        out_fp32: DeviceArray | None = None,
    ) -> None:
        """sum_out = (residual + residual_scale * terms) * factor, and out = norm(sum_out). At most two terms."""
        if len(terms) > 2:
            raise ValueError(f"the norm kernel adds at most 2 terms, not {len(terms)}")
        a = terms[0] if len(terms) > 0 else _NO_TERM
        b = terms[1] if len(terms) > 1 else _NO_TERM
        self._add_norm(
            grid=num_rows,
            block=specs.THREADS,
            residual=residual,
            a=a.values,
            a_bias=a.bias,
            b=b.values,
            b_bias=b.bias,
            residual_scale=float(residual_scale),
            factor=factor,
            sum=sum_out,
            norm_weight=norm_weight,
            norm_bias=norm_bias,
            eps=float(eps),
            width=out.shape[1],
            out=out,
            out_fp32=out_fp32,
        )


class ActivationKernels:
    def __init__(self, device: Device, defines: Defines, swiglu_limit: float = 0.0) -> None:
        self._swiglu_limit = float(swiglu_limit)
        self._elements_per_block = defines["PACK"] * specs.THREADS
        self._activate = device.load_kernel(specs.ACTIVATE, defines)
        self._apply_gate = device.load_kernel(specs.APPLY_GATE, defines)
        self._scaled_sum = device.load_kernel(specs.SCALED_SUM, defines)
        self._add_bias = device.load_kernel(specs.ADD_BIAS, defines)

    def _fill(self, kernel: Kernel, num_rows: int, width: int, **arguments: Argument) -> None:
        grid = ceil_div(num_rows * width, self._elements_per_block)
        kernel(grid=grid, block=specs.THREADS, stream=None, num_rows=num_rows, width=width, **arguments)

    def activate(
        self,
        *,
        num_rows: int,
        x: DeviceArray,
        bias: DeviceArray | None,
        divisor: DeviceArray | None = None,
        out: DeviceArray,
    ) -> None:
        """out = activation(x + bias) / divisor. In a gated MLP, `x` is twice as wide as `out`."""
        limit = self._swiglu_limit
        self._fill(self._activate, num_rows, out.shape[1], x=x, bias=bias, divisor=divisor, limit=limit, out=out)

    def gate(self, *, num_rows: int, x: DeviceArray, gate: DeviceArray, activation: str, out: DeviceArray) -> None:
        """out = x * activation(gate). `gate` is as wide as `x`, or has one column."""
        kind = specs.ACTIVATION_CODES[activation]
        self._fill(self._apply_gate, num_rows, x.shape[1], x=x, gate=gate, gate_width=gate.shape[1], kind=kind, out=out)

    def sum(self, *, num_rows: int, x: DeviceArray, y: DeviceArray, scale: float, out: DeviceArray) -> None:
        """out = (x + y) * scale"""
        self._fill(self._scaled_sum, num_rows, x.shape[1], x=x, y=y, scale=float(scale), out=out)

    def add_bias(self, *, num_rows: int, x: DeviceArray, bias: DeviceArray) -> None:
        """In place."""
        self._fill(self._add_bias, num_rows, x.shape[1], x=x, bias=bias)


def convert(
    device: Device, *, source: DeviceArray, row_stride: int, column_stride: int, plus_one: bool, out: DeviceArray
) -> None:
    """Fills the matrix `out` from `source`, whose strides are in elements. `plus_one` adds 1 to every value."""
    defines = {"SCALAR": SCALAR_CODES[out.dtype.name], "SOURCE": SCALAR_CODES[source.dtype.name]}
    kernel = device.load_kernel(specs.CONVERT, defines)
    num_rows, width = out.shape
    kernel(
        grid=min(num_rows, 16 * device.multiprocessors),
        block=specs.THREADS,
        source=source,
        row_stride=row_stride,
        column_stride=column_stride,
        num_rows=num_rows,
        width=width,
        plus_one=plus_one,
        out=out,
    )
