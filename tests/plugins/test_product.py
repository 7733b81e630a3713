"""The 4-bit and grouped products, and the routing around them, against float64."""

import numpy as np
import pytest
from scipy.special import softmax

from logitrt.plugins.arrays import DTYPES
from logitrt.plugins.device import put, read
from logitrt.plugins.product import Matrix, ProductKernel, RouterKernels, router_defines

pytestmark = [
    pytest.mark.parametrize(
        "kind", [pytest.param("host", marks=pytest.mark.host_kernels), pytest.param("gpu", marks=pytest.mark.gpu)]
    ),
    pytest.mark.parametrize("dtype", DTYPES),
]


def random_matrix(device, dtype, outputs, inputs, group):
    """Its addresses, and the values that the device multiplies by."""
    rng, half = np.random.default_rng(0), DTYPES[dtype]
    if not group:
        weights = rng.standard_normal((outputs, inputs)).astype(half)
        return Matrix(put(device, weights)), weights.astype(float)
    groups = inputs // group
    levels, zeros = (rng.integers(16, size=(outputs, width)) for width in (inputs, groups + groups % 2))
    scales = rng.uniform(-0.2, 0.2, (outputs, groups)).astype(half)
    weights = (levels - zeros[:, :groups].repeat(group, axis=1)) * scales.astype(float).repeat(group, axis=1)
    nibbles, zeros = (put(device, (each[:, ::2] + 16 * each[:, 1::2]).astype(np.uint8)) for each in (levels, zeros))
    return Matrix(nibbles, put(device, scales), zeros), weights.astype(half).astype(float)


def test_a_four_bit_product_is_exact_and_the_same_in_any_batch(open_device, kind, dtype):
    device, shape, rng = open_device(kind), (21, 1120), np.random.default_rng(1)
    matrix, weights = random_matrix(device, dtype, *shape, 32)
    x, bias = (rng.standard_normal(size).astype(DTYPES[dtype]) for size in ((70, shape[1]), shape[0]))
    kernel, results = ProductKernel(device, dtype, shape, 32), []
    for rows in (70, 19, 1):
        out = device.allocate(4 * rows * shape[0])
        kernel(rows, put(device, x[-rows:]), matrix._replace(bias=put(device, bias)), out, wide=True)
        results.append(read(device, out, (rows, shape[0]), np.float32))
        np.testing.assert_array_equal(results[-1], results[0][-rows:])
    np.testing.assert_allclose(results[0], x.astype(float) @ weights.T + bias.astype(float), atol=2e-4)


@pytest.mark.parametrize(("tokens", "bucket"), [(3, 16), (90, 96)])
def test_one_graph_follows_whatever_routes_the_device_finds(open_device, kind, dtype, tokens, bucket):
    device, experts, chosen, shape, half = open_device(kind), 5, 2, (21, 136), DTYPES[dtype]
    matrix, weights = random_matrix(device, dtype, experts * shape[0], shape[1], 0)
    router = RouterKernels(device, router_defines(dtype, experts, chosen, False), bucket)
    product, rng = ProductKernel(device, dtype, shape, 0), np.random.default_rng(2)
    x, logits = rng.standard_normal((bucket, shape[1])).astype(half), np.zeros((bucket, experts), np.float32)
    step, x_at, logits_at = (put(device, each) for each in (np.array([tokens], np.int32), x, logits))
    by_pair, out = (device.allocate(bucket * each * shape[0] * half.itemsize) for each in (chosen, 1))

    def enqueue():
        product(bucket * chosen, x_at, matrix, by_pair, router.route(bucket, step, logits_at), chosen)
        router.combine((bucket, shape[0]), step, by_pair, out)

    graph = device.capture(enqueue)
    for favoured in (0, 4):
        logits[:] = rng.standard_normal(logits.shape) + 3 * (np.arange(experts) == favoured)
        logits[1] = np.nan
        device.upload(logits_at, logits)
        graph()
        shares = softmax(logits.astype(float), axis=1) * (logits >= np.sort(logits)[:, -chosen, None])
        expected = np.einsum("te,ti,eoi->to", shares, x.astype(float), weights.reshape(experts, *shape))
        expected[tokens:] = 0
        error = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.25}[dtype]  # two roundings of values up to 40
        np.testing.assert_allclose(read(device, out, expected.shape, half).astype(float), expected, atol=error)
    assert not read(device, by_pair, (bucket * chosen, shape[0]), half)[tokens * chosen :].any()
