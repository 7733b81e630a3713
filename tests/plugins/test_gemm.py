"""The custom GEMMs, and the routing around them, against float64."""

import re
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
from scipy.special import softmax

from logitrt.build.model.layer_spec import RouterSpec
from logitrt.plugins.batch import pack_step
from logitrt.plugins.cuda.device import to_device, to_host
from logitrt.plugins.cuda.nvrtc import compile_with_report
from logitrt.plugins.gemm.cuda import GemmKernel, Matrix, gemm_variant
from logitrt.plugins.gemm.experts import RouterKernels, router_defines
from logitrt.plugins.gemm.formats import FLOAT, LinearFormat
from logitrt.utils.arrays import DTYPES
from support.devices import on_each_device

MXFP4 = LinearFormat("mxfp4", 32)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack_nibbles(values):
    return (values[:, ::2] + 16 * values[:, 1::2]).astype(np.uint8)


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def int4(group):
    return LinearFormat("int4", group)


def fp8(group):
    return LinearFormat("fp8", group)


def random_tensors(held_as, dtype, outputs, inputs):
    """A format's tensors, and the matrix that they mean."""
    rng = np.random.default_rng(0)
    if held_as == FLOAT:
        weights = rng.standard_normal((outputs, inputs)).astype(DTYPES[dtype])
        return {"weight": weights}, weights.astype(float)
    groups = -(-inputs // held_as.group)
    group_of = np.arange(inputs) // held_as.group
    if held_as.kind == "fp8":
        values = rng.standard_normal((outputs, inputs)).astype(ml_dtypes.float8_e4m3fn)
        # Too many bits for one half, and few enough that the kernel's weights are rounded only once.
        scales = (rng.integers(2**11, 2**12, (outputs, groups)) / 2**12).astype(np.float32)
        return {"bytes": values.view(np.uint8), "block_scales": scales}, values.astype(float) * scales[:, group_of]
    levels = rng.integers(16, size=(outputs, inputs))
    if held_as.kind == "mxfp4":
        powers = rng.integers(-4, 0, (outputs, groups))
        tensors = {"nibbles": pack_nibbles(levels), "exponents": (powers + 127).astype(np.uint8)}
        return tensors, E2M1[levels] * 2.0 ** powers[:, group_of]
    zeros = rng.integers(16, size=(outputs, groups + groups % 2))
    scales = rng.uniform(-0.2, 0.2, (outputs, groups)).astype(DTYPES[dtype])
    tensors = {"nibbles": pack_nibbles(levels), "scales": scales, "zeros": pack_nibbles(zeros)}
    return tensors, (levels - zeros[:, group_of]) * scales.astype(float)[:, group_of]


def upload(device, tensors):
    return Matrix.of({kind: to_device(device, tensor) for kind, tensor in tensors.items()})


def random_matrix(device, dtype, outputs, inputs, held_as):
    """A `Matrix` on the device, and the values that the device multiplies by."""
    tensors, weights = random_tensors(held_as, dtype, outputs, inputs)
    return upload(device, tensors), weights.astype(DTYPES[dtype]).astype(float)


# Each new dtype, format or width of packed inputs is compiled anew, so the cases share them where they can.
@on_each_device
@pytest.mark.parametrize(
    ("dtype", "shape", "held_as", "rows"),
    [
        *((dtype, (21, 648), FLOAT, 70) for dtype in DTYPES),  # more stages than the ring holds, the last one not whole
        *((dtype, (132, 48), FLOAT, 131) for dtype in DTYPES),  # every warp of the largest tile
        ("float32", (132, 8), FLOAT, 9 * 128 + 5),  # more than a band of tiles
        ("float32", (6, 77), FLOAT, 20),  # rows that are not aligned to 16 bytes
        ("bfloat16", (6, 77), FLOAT, 20),
        ("float32", (21, 1120), int4(32), 70),
        ("bfloat16", (21, 1120), int4(32), 70),  # an odd number of groups, slices of two chunks, the last one not whole
        ("float16", (132, 192), int4(32), 131),
        ("float16", (20, 1152), int4(128), 9),
        ("bfloat16", (21, 1120), fp8(128), 35),  # the last group is short
        ("float16", (132, 192), MXFP4, 131),
        long("float32", (21, 1120), fp8(128), 70),
        long("float32", (21, 1120), MXFP4, 70),
        long("float16", (132, 192), fp8(192), 131),  # a scale for each output
        long("bfloat16", (21, 1120), MXFP4, 70),
    ],
    ids=str,
)
def test_every_tile_is_exact_and_gives_a_row_the_same_bits(open_device, kind, dtype, shape, held_as, rows):
    device = open_device(kind)
    rng = np.random.default_rng(1)
    outputs, inputs = shape
    matrix, weights = random_matrix(device, dtype, outputs, inputs, held_as)
    x = rng.standard_normal((rows, inputs)).astype(DTYPES[dtype])
    bias = rng.standard_normal(outputs).astype(DTYPES[dtype])
    matrix = matrix._replace(bias=to_device(device, bias))
    kernel = GemmKernel(device, dtype, outputs=outputs, inputs=inputs, held_as=held_as)

    def run(tile, count, out_dtype):
        """The last `count` rows, through the kernel for `tile`."""
        kernel.tile_for = lambda num_rows: tile
        out = device.allocate((count, outputs), DTYPES[out_dtype])
        kernel(num_rows=count, x=to_device(device, x[-count:]), matrix=matrix, out=out)
        return to_host(device, out)

    largest, *others = kernel.tiles
    result = run(largest, rows, "float32")
    np.testing.assert_allclose(result, x.astype(float) @ weights.T + bias.astype(float), atol=2e-4)
    for tile in others:
        count = min(rows, tile.rows + 3)
        assert run(tile, count, "float32").tobytes() == result[-count:].tobytes()
    assert run(others[-1], 1, dtype).tobytes() == result[-1:].astype(DTYPES[dtype]).tobytes()


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "inputs", "held_as"),
    [
        ("bfloat16", 1120, fp8(128)),
        ("float16", 192, MXFP4),
        long("float16", 192, fp8(192)),
        long("bfloat16", 1120, MXFP4),
        long("float32", 1120, fp8(128)),
        long("float32", 1120, MXFP4),
    ],
    ids=str,
)
def test_every_stored_value_becomes_the_nearest_weight(open_device, kind, dtype, inputs, held_as):
    """Each code, subnormals included, at each place in a piece, under small and large scales."""
    device = open_device(kind)
    outputs = 256
    shapes = held_as.shapes(outputs, inputs)
    codes = (np.arange(outputs)[:, None] + np.arange(inputs)).astype(np.uint8)
    if held_as == MXFP4:
        lowest, highest = (-24, 13) if dtype == "float16" else (-127, 125)
        scales = 2.0 ** np.linspace(lowest, highest, outputs).round()[:, None]
        exponents = np.broadcast_to(np.log2(scales) + 127, shapes["exponents"]).astype(np.uint8)
        tensors = {"nibbles": pack_nibbles(codes % 16), "exponents": exponents}
        values = E2M1[codes % 16]
    else:
        codes[codes % 128 == 127] = 0  # NaN
        scales = np.random.default_rng(0).permutation(np.geomspace(1e-6, 140, outputs)).astype(np.float32)[:, None]
        tensors = {"bytes": codes, "block_scales": np.broadcast_to(scales, shapes["block_scales"]).copy()}
        values = codes.view(ml_dtypes.float8_e4m3fn).astype(float)
    out = device.allocate((8, outputs), np.float32)
    x = to_device(device, np.eye(8, inputs, dtype=DTYPES[dtype]))
    kernel = GemmKernel(device, dtype, outputs=outputs, inputs=inputs, held_as=held_as)
    kernel(num_rows=8, x=x, matrix=upload(device, tensors), out=out)

    exact = (values * scales)[:, :8]
    limits = ml_dtypes.finfo(DTYPES[dtype])
    last_place = 2.0 ** np.floor(np.log2(np.maximum(np.abs(exact), float(limits.tiny)))) * float(limits.eps)
    # In float16 the smaller part of a scale may be subnormal, and so is its product.
    underflow = 1.5 * float(limits.smallest_subnormal)
    assert (np.abs(to_host(device, out).T - exact) <= 0.51 * last_place + underflow).all()


@pytest.mark.parametrize(
    ("architecture", "dtype"), [(90, "bfloat16"), long(80, "bfloat16"), long(89, "float16"), long(120, "float16")]
)
@pytest.mark.parametrize(
    ("inputs", "held_as"),
    [(4096, fp8(128)), long(14336, fp8(14336)), long(2112, fp8(128)), long(2880, MXFP4), long(4096, int4(128))],
    ids=str,
)
def test_packed_gemms_do_not_spill(inputs, held_as, architecture, dtype):
    _, report = compile_with_report(*gemm_variant(dtype, inputs, held_as), architecture)
    spills = dict(re.findall(r"Function properties for (\w+)\n.* (\d+) bytes spill stores", report))
    assert len(spills) == 4
    assert set(spills.values()) == {"0"}, spills


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("held_as", [FLOAT, int4(128), fp8(128), MXFP4], ids=str)
def test_a_full_gpu_gives_the_same_bits_at_every_size(open_device, dtype, held_as):
    """A race that the emulator cannot show needs many blocks and long pipelines."""
    device = open_device("gpu")
    outputs = 3072
    inputs = 2048
    matrix, weights = random_matrix(device, dtype, outputs, inputs, held_as)
    x = np.random.default_rng(1).standard_normal((2048, inputs)).astype(DTYPES[dtype])
    kernel = GemmKernel(device, dtype, outputs=outputs, inputs=inputs, held_as=held_as)
    device_x = to_device(device, x)
    out = device.allocate((len(x), outputs), np.float32)
    results = []
    for rows in (2048, 2048, 256, 64, 16, 1):
        kernel(num_rows=rows, x=device_x, matrix=matrix, out=out)
        results.append(to_host(device, out[:rows]))
        assert results[-1].tobytes() == results[0][:rows].tobytes()
    exact = x.astype(float) @ weights.T
    assert np.abs(results[0] - exact).max() < 2**-13 * exact.std()


@on_each_device
@pytest.mark.parametrize(("tokens", "bucket", "tile_index"), [(3, 16, -1), (90, 96, 1), (150, 192, 0)])
@pytest.mark.parametrize(
    ("dtype", "inputs", "held_as"),
    [
        *((dtype, 136, FLOAT) for dtype in DTYPES),
        ("float16", 192, int4(32)),
        long("float16", 192, MXFP4),
        long("float16", 192, fp8(192)),
    ],
    ids=str,
)
def test_one_graph_follows_whatever_routes_the_device_finds(
    open_device, kind, dtype, tokens, bucket, tile_index, inputs, held_as
):
    device = open_device(kind)
    rng = np.random.default_rng(2)
    experts = 5
    per_token = 2
    outputs = 21
    matrix, weights = random_matrix(device, dtype, experts * outputs, inputs, held_as)
    bias = rng.standard_normal((experts, outputs)).astype(DTYPES[dtype])
    matrix = matrix._replace(bias=to_device(device, bias.ravel()))
    router = RouterKernels(device, router_defines(dtype, experts, RouterSpec(experts_per_token=per_token)), bucket)
    gemm = GemmKernel(device, dtype, outputs=outputs, inputs=inputs, held_as=held_as)
    x = rng.standard_normal((bucket, inputs)).astype(DTYPES[dtype])
    logits = np.zeros((bucket, experts), np.float32)
    step = to_device(device, pack_step(np.zeros((tokens, 4), np.int32), np.zeros((0, 2), np.int32)))
    device_x = to_device(device, x)
    device_logits = to_device(device, logits)
    pair_outputs = device.allocate((bucket * per_token, outputs), DTYPES[dtype])
    out = device.allocate((bucket, outputs), DTYPES[dtype])

    def enqueue():
        routing = router.route(num_tokens=bucket, step=step, router_logits=device_logits, tile=gemm.tiles[tile_index])
        gemm(
            num_rows=len(pair_outputs), x=device_x, matrix=matrix, out=pair_outputs, routing=routing, fan_out=per_token
        )
        router.combine(num_tokens=bucket, step=step, pair_outputs=pair_outputs, out=out)

    graph = device.capture(enqueue)
    for favoured in (0, 4):
        logits[:] = rng.standard_normal(logits.shape)
        logits[:, favoured] += 3
        logits[1] = np.nan
        device.upload(device_logits, logits)
        graph.replay()
        is_chosen = logits >= np.sort(logits)[:, -per_token, None]
        routing_weights = softmax(logits.astype(float), axis=1) * is_chosen
        by_expert = weights.reshape(experts, outputs, inputs)
        expected = np.einsum("te,ti,eoi->to", routing_weights, x.astype(float), by_expert)
        expected += routing_weights @ bias.astype(float)
        expected[tokens:] = 0
        error = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.25}[dtype]  # two roundings of values up to 40
        np.testing.assert_allclose(to_host(device, out).astype(float), expected, atol=error)
    assert not to_host(device, pair_outputs)[tokens * per_token :].any()


@pytest.mark.parametrize(
    ("outputs", "held_as", "rows", "experts", "expected"),
    [
        (2048, FLOAT, 1, 1, (32, 16)),
        (2048, FLOAT, 64, 1, (32, 16)),  # larger tiles would leave most of the GPU idle
        (16384, FLOAT, 64, 1, (64, 64)),
        (2048, FLOAT, 8192, 1, (128, 128)),
        (2048, FLOAT, 8 * 256, 128, (32, 16)),  # an expert has few of those rows
        (2048, int4(128), 1, 1, (16, 8)),
        (2048, int4(128), 64, 1, (32, 32)),
        (2048, int4(128), 8 * 8192, 128, (128, 128)),
    ],
)
def test_the_tile_suits_the_rows_and_fills_the_gpu(outputs, held_as, rows, experts, expected):
    device = Mock(multiprocessors=132)
    kernel = GemmKernel(device, "bfloat16", outputs=outputs, inputs=2048, held_as=held_as)
    tile = kernel.tile_for(rows, experts)
    assert (tile.outputs, tile.rows) == expected
