"""The fused norm and activation kernels against float64 torch."""

import numpy as np
import pytest
from scipy.special import expit

from logitrt.plugins.cuda.device import to_device, to_host
from logitrt.plugins.elementwise.cuda import ActivationKernels, NormKernel, Term, activation_defines, norm_defines
from logitrt.utils.arrays import DTYPES
from support.devices import on_each_device

ROWS = 3
TOLERANCE = {"float32": 1e-4, "float16": 1e-3, "bfloat16": 8e-3}


class Operand:
    """Random values, `on_device` and as an `exact` torch tensor."""

    def __init__(self, device, rng, dtype, shape, mean=0):
        import torch

        array = (mean + rng.standard_normal(shape)).astype(DTYPES[dtype])
        self.on_device = to_device(device, array)
        self.exact = torch.tensor(array.astype(float))


def assert_close(device, array, expected):
    tolerance = TOLERANCE[array.dtype.name]
    np.testing.assert_allclose(to_host(device, array).astype(float), expected, rtol=tolerance, atol=tolerance)


@on_each_device
@pytest.mark.parametrize(
    ("layer_norm", "dtype", "width"),
    [
        (False, "bfloat16", 2056),
        (True, "float32", 1030),
        (True, "float32", 4),
        (True, "float16", 77),
        (False, "float16", 8),
    ],
)
def test_the_residual_addition_and_norm(open_device, kind, layer_norm, dtype, width):
    from torch.nn import functional

    device = open_device(kind)
    rng = np.random.default_rng(0)
    kernel = NormKernel(device, norm_defines(dtype, [width], layer_norm=layer_norm))
    norm_weight = Operand(device, rng, "float32", width)
    norm_bias = Operand(device, rng, "float32", width)
    a = Operand(device, rng, dtype, (ROWS, width))
    b = Operand(device, rng, dtype, (ROWS, width))
    b_bias = Operand(device, rng, dtype, width)
    residual = Operand(device, rng, "float32", (ROWS, width), mean=50)
    out = device.allocate((ROWS, width), DTYPES[dtype])

    two_terms = [Term(a.on_device), Term(b.on_device, b_bias.on_device)]
    for terms, total in (([], residual.exact), (two_terms, residual.exact + a.exact + b.exact + b_bias.exact)):
        kernel(
            num_rows=ROWS,
            residual=residual.on_device,
            terms=terms,
            sum_out=residual.on_device,
            norm_weight=norm_weight.on_device,
            norm_bias=norm_bias.on_device,
            eps=0.1,
            out=out,
        )
        assert_close(device, residual.on_device, total)
        if layer_norm:
            assert_close(device, out, functional.layer_norm(total, [width], norm_weight.exact, norm_bias.exact, 0.1))
        else:
            assert_close(device, out, functional.rms_norm(total, [width], norm_weight.exact, 0.1))


@on_each_device
@pytest.mark.parametrize(
    ("activation", "gated", "dtype", "width"),
    [
        ("silu", True, "bfloat16", 2056),
        ("gelu", False, "float32", 1030),
        ("gelu_tanh", False, "float32", 4),
        ("quick_gelu", False, "float16", 77),
        ("relu", True, "float16", 8),
    ],
)
def test_activations_and_biases(open_device, kind, activation, gated, dtype, width):
    from transformers.activations import ACT2FN

    device = open_device(kind)
    rng = np.random.default_rng(0)
    kernels = ActivationKernels(device, activation_defines(dtype, [width], activation, gated=gated))
    x_width = 2 * width if gated else width
    x = Operand(device, rng, dtype, (ROWS, x_width))
    bias = Operand(device, rng, dtype, x_width)
    out = device.allocate((ROWS, width), DTYPES[dtype])
    biased = x.exact + bias.exact

    kernels.activate(num_rows=ROWS, x=x.on_device, bias=bias.on_device, out=out)
    expected = ACT2FN[activation.replace("gelu_tanh", "gelu_new")](biased[:, :width])
    assert_close(device, out, expected * biased[:, width:] if gated else expected)

    divisor = rng.uniform(0.3, 3, width).astype(np.float32)
    kernels.activate(num_rows=ROWS, x=x.on_device, bias=bias.on_device, divisor=to_device(device, divisor), out=out)
    assert_close(device, out, (expected * biased[:, width:] if gated else expected).numpy() / divisor)

    kernels.add_bias(num_rows=ROWS, x=x.on_device, bias=bias.on_device)
    assert_close(device, x.on_device, biased)


@on_each_device
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "quick_gelu"])
def test_fast_sigmoids_are_as_exact_as_fp32_over_their_whole_range(open_device, kind, activation):
    device = open_device(kind)
    x = np.concatenate([np.linspace(-100, 100, 4001), [-1e30, -1e-30, 1e-30, 1e30, np.nan]]).astype(np.float32)[None]
    kernels = ActivationKernels(device, activation_defines("float32", [x.size], activation, gated=False))
    out = device.allocate(x.shape, np.float32)
    kernels.activate(num_rows=1, x=to_device(device, x), bias=None, out=out)
    exact = x.astype(np.float64)
    expected = {
        "silu": exact * expit(exact),
        "gelu_tanh": exact / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (exact + 0.044715 * exact**3))),
        "quick_gelu": exact * expit(1.702 * exact),
    }
    np.testing.assert_allclose(to_host(device, out), expected[activation], rtol=1e-6, atol=1e-7)


@on_each_device
@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 2056), ("float32", 1030)])
def test_gates_sums_and_the_clamped_swiglu(open_device, kind, dtype, width):
    device = open_device(kind)
    rng = np.random.default_rng(0)
    activation, gated = ("silu", True) if dtype == "bfloat16" else ("gelu", False)  # variants compiled above
    kernels = ActivationKernels(device, activation_defines(dtype, [width], activation, gated=gated), swiglu_limit=0.5)
    x = Operand(device, rng, dtype, (ROWS, width))
    y = Operand(device, rng, dtype, (ROWS, width))
    column = Operand(device, rng, dtype, (ROWS, 1))
    out = device.allocate((ROWS, width), DTYPES[dtype])

    kernels.gate(num_rows=ROWS, x=x.on_device, gate=y.on_device, activation="silu", out=out)
    assert_close(device, out, x.exact * y.exact * y.exact.sigmoid())
    kernels.gate(num_rows=ROWS, x=x.on_device, gate=column.on_device, activation="sigmoid", out=out)
    assert_close(device, out, x.exact * column.exact.sigmoid())
    kernels.sum(num_rows=ROWS, x=x.on_device, y=y.on_device, scale=0.7, out=out)
    assert_close(device, out, (x.exact + y.exact) * 0.7)
    if gated:
        both = Operand(device, rng, dtype, (ROWS, 2 * width))
        kernels.activate(num_rows=ROWS, x=both.on_device, bias=None, out=out)
        gate = both.exact[:, :width].clamp(max=0.5)
        assert_close(device, out, gate * gate.sigmoid() * (both.exact[:, width:].clamp(-0.5, 0.5) + 1))
