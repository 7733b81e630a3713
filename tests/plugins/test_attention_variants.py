"""Sinks, latents, large heads, shared K/V and the sliding window's own pool, against float64 attention."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from logitrt.plugins.attention.cuda import check_head_dim
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.attention.tiles import FROM_CARRY, NUM_TAILS
from support.attention import TOLERANCE, Layer, branch, in_onnxruntime


def rope(pairs):
    return tuple(100.0 ** -(np.arange(pairs) / pairs))


SHAPES = {
    "sinks": AttentionShape(6, 2, 32, rope(16), window=70, sinks=True, query_growth=0.3, query_growth_period=50),
    "normed": AttentionShape(4, 2, 24, rope(12), qk_norm="head", norm_eps=0.1, value_norm=True),
    "normed-whole": AttentionShape(4, 2, 16, rope(4), cap=3.0, qk_norm="whole", value_norm=True, sinks=True),
    "small-latent": AttentionShape(5, 1, 28, rope(2), 1.1, norm_eps=0.1, latent_dim=24),
    "latent": AttentionShape(20, 1, 576, rope(32), norm_eps=0.1, latent_dim=512),
    "many-latent-heads": AttentionShape(128, 1, 136, rope(4), norm_eps=0.1, latent_dim=128),
    "512": AttentionShape(4, 2, 512, rope(256), qk_norm="head", norm_eps=0.1, value_norm=True),
    "padded-slices": AttentionShape(2, 2, 300, rope(10), window=100, sinks=True),
}
# Each case of the kernels takes the emulator a compile.
QUICK_KERNELS = {("sinks", "float16"), ("small-latent", "float16"), ("512", "float16")}


def cases(*names, numpy=True):
    """(shape, where, dtype). NumPy is left out of the tests of exact bits, which only ONNX Runtime gives."""
    for name in names:
        for where in ("numpy", "onnxruntime") if numpy else ("onnxruntime",):
            marks = pytest.mark.long if SHAPES[name].heads > 6 else ()
            yield pytest.param((name, where, "float32"), marks=marks)
        for dtype in TOLERANCE:
            marks = [] if (name, dtype) in QUICK_KERNELS else [pytest.mark.long]
            yield pytest.param((name, "host", dtype), marks=[pytest.mark.host_kernels, *marks])
            yield pytest.param((name, "gpu", dtype), marks=pytest.mark.gpu)


def for_shapes(*names, **options):
    return pytest.mark.parametrize("make_layer", list(cases(*names, **options)), indirect=True, ids="-".join)


@pytest.fixture
def make_layer(request, open_device):
    name, where, dtype = request.param
    device = open_device(where) if where in ("host", "gpu") else None

    def make(lengths, **changes):
        shape = replace(SHAPES[name], **changes)
        layer = Layer(device, shape, dtype, lengths)
        layer.scale = shape.head_dim**-0.5
        if where == "onnxruntime":
            layer.cpu_options = {"fast_attend_tiles": in_onnxruntime(shape)}
        layer.has_exact_bits = where != "numpy"
        return layer

    return make


def assert_close(layer, attended, expected):
    np.testing.assert_allclose(attended, expected, atol=TOLERANCE[layer.dtype.name], equal_nan=False)


@for_shapes(*SHAPES)
def test_rows_match_float64_and_keep_their_bits_in_any_step(make_layer):
    layer = make_layer([265, 9])
    (whole,) = layer.run((0, 0, 265))
    assert_close(layer, whole, layer.expected(0))

    layer = make_layer([265, 9])
    for index, (start, stop) in enumerate(itertools.pairwise([0, 1, 4, 130, 131, 258, 261, 263, 264, 265])):
        neighbours = [(1, 0, 2)] if index % 2 else []
        chunk = layer.run(*neighbours, (0, start, stop))[-1]
        assert_close(layer, chunk, whole[start:stop])
        assert not layer.has_exact_bits or np.array_equal(chunk, whole[start:stop])
    assert not layer.device or layer.shape.heads > 20 or len(layer.plan.merges)


@for_shapes("sinks")
def test_a_sink_may_take_all_of_a_softmax_or_none(make_layer):
    layer = make_layer([140])
    layer.sinks[:2] = 1000, -1000
    expected = layer.expected(0)
    for start, stop in [(0, 139), (139, 140)]:
        assert_close(layer, layer.run((0, start, stop))[0], expected[start:stop])


@for_shapes("normed", "normed-whole", "padded-slices")
def test_a_layer_that_only_reads_attends_to_the_pool_of_another(make_layer):
    writer = make_layer([140, 5])
    reader = make_layer([140, 5], reads_only=True)
    reader.pool = writer.pool
    for qkv in reader.qkv:
        qkv[:, : reader.shape.qkv_size] *= -1  # its own queries, beside the writer's keys and values
    expected = [reader.expected(0), reader.expected(1)]
    for step in [[(0, 0, 136), (1, 0, 4)], [(0, 136, 139), (1, 4, 5)], [(0, 139, 140)]]:
        writer.run(*step)
        for (row, start, stop), attended in zip(step, reader.run(*step), strict=True):
            assert_close(reader, attended, expected[row][start:stop])


@for_shapes("small-latent", "normed")
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_bad_normed_value_reaches_only_the_tokens_that_may_see_it(make_layer, spoiler):
    layer = make_layer([30, 9])
    expected = [layer.expected(0), layer.expected(1)]
    layer.qkv[0][20, -1] = spoiler
    spoiled, other = layer.run((0, 0, 30), (1, 0, 9))
    assert np.isnan(spoiled[20:]).any(axis=1).all()
    assert_close(layer, spoiled[:20], expected[0][:20])
    assert_close(layer, other, expected[1])


@for_shapes("sinks", "padded-slices", numpy=False)
@pytest.mark.parametrize("count", [1, 10], ids=["decodes", "continuations"])
def test_cells_before_a_window_may_name_any_slot(make_layer, count):
    """The sequences share a prefix, and the first of them is the furthest on, so it has lost the most of it."""
    tails = [60, 40, 10, 25, 12, 30, 11]
    layer = make_layer([130, 70, *tails])
    rows = range(2, 2 + len(tails))
    for row in rows:
        branch(layer, row, 0, 130)
    layer.qkv[1][::2] = np.nan
    layer.qkv[1][1::2] = 60000
    layer.run((0, 0, 130), (1, 0, 70))
    prefills = layer.run(*((row, 130, len(layer.qkv[row])) for row in rows))

    step = [(row, len(layer.qkv[row]) - count, len(layer.qkv[row])) for row in rows]
    window_table = layer.table.copy()
    for row, start, _ in step:
        unseen = start - layer.shape.window + 1
        window_table[row, :unseen] = np.resize(layer.own_slots[1], unseen)
    *again, _ = layer.run(*step, (0, 0, 65), window_table=window_table)
    if layer.device and count == 1:
        assert layer.plan.narrow_tiles[:, FROM_CARRY].any()
    elif layer.device:
        assert layer.plan.wide_tiles[:, NUM_TAILS].sum() >= len(tails)
    for chunk, attended, prefill in zip(step, again, prefills, strict=True):
        assert np.array_equal(attended, prefill[-count:])
        assert np.array_equal(layer.run(chunk, window_table=window_table)[0], attended)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (AttentionShape(1, 1, 528), "head_dim is 528"),
        (AttentionShape(1, 1, 1088, rope(32), latent_dim=1024), "kv_lora_rank is 1024"),
        (AttentionShape(1, 1, 384, rope(64), latent_dim=256), "qk_rope_head_dim is 128"),
    ],
)
def test_a_gpu_refuses_larger_heads_by_name(shape, message):
    with pytest.raises(ValueError, match=message):
        check_head_dim(shape)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"kv_heads": 5}, "one K/V head"), ({"value_norm": True}, "value_norm"), ({"query_growth": 1.0}, "period")],
)
def test_settings_that_contradict_each_other_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(SHAPES["small-latent"], **changes)
