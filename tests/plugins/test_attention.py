"""Paged attention, in NumPy and as kernels, against float64 attention over each whole sequence."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from logitrt.plugins.attention import plan as attention_plan
from logitrt.plugins.attention.cpu import BlockThreads
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.attention.tiles import FROM_CARRY, NUM_TAILS
from logitrt.utils.arrays import DTYPES
from support.attention import TOLERANCE, Layer, branch, in_onnxruntime
from support.marks import long_except

GROUPED = AttentionShape(6, 2, 64, tuple(100.0 ** -(np.arange(32) / 32)), 1.1)
WINDOWED = AttentionShape(6, 2, 32, tuple(100.0 ** -(np.arange(16) / 16)), 1.1, window=70, cap=2.0)
SMALL_SPLITS = AttentionShape(2, 1, 80, tuple(100.0 ** -(np.arange(8) / 8)), window=200, qk_norm="head", norm_eps=0.1)
SHAPES = {
    "grouped": GROUPED,
    "odd-width-partly-turned": AttentionShape(3, 3, 21, (1.0, 0.25, 0.0625), qk_norm="whole", norm_eps=0.1),
    "one-kv-head-alibi": AttentionShape(18, 1, 16, slopes=tuple(0.7 ** np.arange(1, 19))),
    "windowed-capped": WINDOWED,
    "small-splits-normed": SMALL_SPLITS,
    "wide": AttentionShape(2, 1, 256),
}


KERNELS = [
    *(pytest.param(("host", dtype), marks=pytest.mark.host_kernels) for dtype in ("float32", "float16")),
    *(pytest.param(("gpu", dtype), marks=pytest.mark.gpu) for dtype in DTYPES),
]


@pytest.fixture(params=[("numpy", "float32"), *KERNELS], ids="-".join)
def make_layer(request, open_device):
    where, dtype = request.param

    def make(shape, lengths, **options):
        return Layer(None if where == "numpy" else open_device(where), shape, dtype, lengths, **options)

    return make


on_kernels = pytest.mark.parametrize("make_layer", KERNELS, indirect=True, ids="-".join)
for_each_kind_of_walk = pytest.mark.parametrize(
    "shape", [GROUPED, WINDOWED, SMALL_SPLITS], ids=["full", "windowed", "small-splits"]
)


@pytest.mark.parametrize("name", SHAPES)
def test_mixed_prefill_and_decode_match_float64(make_layer, name):
    layer = make_layer(SHAPES[name], [171, 66, 1, 64])
    steps = [
        [(0, 0, 127), (1, 0, 3)],
        [(2, 0, 1), (0, 127, 130), (1, 3, 59)],
        [(1, 59, 60)],
        [(0, 130, 169), (3, 0, 64), (1, 60, 65)],
        [(0, 169, 170), (1, 65, 66)],
        [(0, 170, 171)],
    ]
    expected = [layer.expected(row) for row in range(4)]
    for step in steps:
        for (row, start, stop), attended in zip(step, layer.run(*step), strict=True):
            np.testing.assert_allclose(attended, expected[row][start:stop], atol=TOLERANCE[layer.dtype.name])


@on_kernels
@for_each_kind_of_walk
def test_bits_do_not_depend_on_chunks_neighbours_or_splitting(make_layer, shape, monkeypatch):
    (whole,) = make_layer(shape, [390, 70]).run((0, 0, 390))
    layer = make_layer(shape, [390, 70])
    cuts = [0, 1, 63, 127, 130, 255, 256, 257, 383, 384, 385, 388, 389, 390]
    for index, (start, stop) in enumerate(itertools.pairwise(cuts)):
        neighbours = [(1, 0, 70 if index == 3 else 2)] if index % 2 else []
        np.testing.assert_array_equal(layer.run(*neighbours, (0, start, stop))[-1], whole[start:stop])
    num_tiles = len(layer.plan.narrow_tiles)
    assert num_tiles >= 4

    monkeypatch.setattr(attention_plan, "PARTIAL_TOKENS", 2)  # too few, so the first tile must keep more splits
    for neighbours in ([], [(1, 0, 2)]):
        np.testing.assert_array_equal(layer.run(*neighbours, (0, 389, 390))[-1], whole[389:])
        assert 1 < len(layer.plan.narrow_tiles) - len(neighbours) < num_tiles


@pytest.mark.host_kernels
def test_bfloat16_on_the_host(open_device, monkeypatch):
    """It differs from float16 only in its conversions, and each shape takes seconds to compile."""

    def make_layer(shape, lengths):
        return Layer(open_device("host"), shape, "bfloat16", lengths)

    test_mixed_prefill_and_decode_match_float64(make_layer, "grouped")
    test_bits_do_not_depend_on_chunks_neighbours_or_splitting(make_layer, GROUPED, monkeypatch)


@on_kernels
def test_scores_that_rise_or_fall_steeply_keep_their_accuracy_and_their_bits(make_layer):
    """Totals are rescaled only when a split's peak is far above theirs, which random scores never are."""
    layer = make_layer(SHAPES["wide"], [390])  # with no RoPE, Q and K reach the scores unrounded
    query_0, query_1, key, _ = layer.qkv[0].reshape(390, 4, -1).swapaxes(0, 1)
    query_0[:, -1] = 32
    query_1[:, -1] = -32
    key[:, -1] = np.arange(390) // 64 * 1.25 + np.arange(390) // 320 * 12  # last, a leap that would overflow
    (whole,) = layer.run((0, 0, 390))
    np.testing.assert_allclose(whole, layer.expected(0), atol=TOLERANCE[layer.dtype.name])
    for start, stop in [(150, 151), (260, 263), (389, 390)]:
        np.testing.assert_array_equal(layer.run((0, start, stop))[0], whole[start:stop])


def test_a_prefix_is_shared_within_one_step_and_recomputing_does_not_write(make_layer):
    layer = make_layer(GROUPED, [70, 80])
    layer.table[1, :50], layer.qkv[1][:50] = layer.table[0, :50], layer.qkv[0][:50]
    expected, tolerance = [layer.expected(0), layer.expected(1)], TOLERANCE[layer.dtype.name]
    layer.qkv[1][49, GROUPED.heads * GROUPED.head_dim :] = 99  # K and V that must never reach the pool
    first, second = layer.run((0, 0, 70), (1, 49, 80))
    np.testing.assert_allclose(first, expected[0], atol=tolerance)
    np.testing.assert_allclose(second, expected[1][49:], atol=tolerance)
    for position in (49, 50):
        np.testing.assert_allclose(layer.run((1, position, position + 1))[0][0], expected[1][position], atol=tolerance)


@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_bad_value_reaches_only_the_tokens_that_may_see_it(make_layer, spoiler):
    layer = make_layer(GROUPED, [30, 9])
    expected = [layer.expected(0), layer.expected(1)]
    layer.qkv[0][20, -1] = spoiler
    spoiled, other = layer.run((0, 0, 30), (1, 0, 9))
    assert np.isnan(spoiled[20:]).any(axis=1).all()
    np.testing.assert_allclose(spoiled[:20], expected[0][:20], atol=TOLERANCE[layer.dtype.name])
    np.testing.assert_allclose(other, expected[1], atol=TOLERANCE[layer.dtype.name])


@on_kernels
@for_each_kind_of_walk
@pytest.mark.parametrize("fork", [256, 150])
def test_continuations_that_fill_tiles_together_keep_their_bits(make_layer, shape, fork):
    """As in scoring: the context is written in the same step, and each continuation starts at its last token."""
    lengths = [fork, 15, 1, 7, 30, 4, 15, 2]
    layer = make_layer(shape, lengths)
    for row in range(1, len(lengths)):
        branch(layer, row, 0, fork)
    layer.qkv[3][fork + 2, -1] = np.nan  # must not reach the others in its tile
    step = [(row, fork - 1, fork + lengths[row]) for row in range(1, len(lengths))]
    _, *together = layer.run((0, 0, fork), *step)
    tiles = layer.plan.wide_tiles
    assert tiles[:, NUM_TAILS].sum() > len(step)  # so one of them lies across two tiles
    for chunk, attended in zip(step, together, strict=True):
        np.testing.assert_array_equal(attended, layer.run(chunk)[0])
    assert [bool(np.isnan(attended).any()) for attended in together] == [row == 3 for row, _, _ in step]
    np.testing.assert_allclose(together[0], layer.expected(1)[fork - 1 :], atol=TOLERANCE[layer.dtype.name])


@on_kernels
@for_each_kind_of_walk
def test_decodes_that_read_a_shared_prefix_once_keep_their_bits(make_layer, shape):
    lengths = [130, 65, 260, 3, 9, 1, 20, 5, 2]
    layer = make_layer(shape, lengths)
    for row in range(2, len(lengths)):
        branch(layer, row, 0, 130)
    ends = {row: 130 + lengths[row] for row in range(2, len(lengths))}
    layer.run((0, 0, 130))
    prefills = layer.run(*((row, 130, end) for row, end in ends.items()))
    decodes = layer.run(*((row, end - 1, end) for row, end in ends.items()), (1, 0, 65))
    for decode, prefill in zip(decodes[:-1], prefills, strict=True):
        np.testing.assert_array_equal(decode[0], prefill[-1])
    assert layer.plan.narrow_tiles[:, FROM_CARRY].sum() == len(ends)
    assert len(layer.plan.merges)  # the longest is both carried and split


WITH_IMAGES = {
    "windowed": replace(WINDOWED, rope_axes=(0, 1, 2) * 5 + (0,)),
    "full": replace(GROUPED, rope_axes=(0,) * 8 + (1,) * 12 + (2,) * 12),
    "small-splits": SMALL_SPLITS,
}


@on_kernels
@pytest.mark.parametrize("name", long_except(WITH_IMAGES, "windowed"))
def test_images_attend_both_ways_with_three_axes_and_keep_their_bits_in_any_step(make_layer, name):
    """One image is longer than the window, one is short enough for narrow tiles, and two touch each other."""
    images = [[(3, 160), (250, 259), (259, 262), (380, 386)], [(0, 20)]]
    (whole,) = make_layer(WITH_IMAGES[name], [390, 30], images=images).run((0, 0, 390))
    layer = make_layer(WITH_IMAGES[name], [390, 30], images=images)
    np.testing.assert_allclose(whole, layer.expected(0), atol=TOLERANCE[layer.dtype.name])
    cuts = [0, 1, 3, 160, 161, 250, 262, 380, 386, 389, 390]
    for index, (start, stop) in enumerate(itertools.pairwise(cuts)):
        neighbours = [(1, 0, 30)] if index % 2 else []
        np.testing.assert_array_equal(layer.run(*neighbours, (0, start, stop))[-1], whole[start:stop])


@pytest.mark.parametrize("path", ["numpy", "onnxruntime", "threads"])
@pytest.mark.parametrize("name", WITH_IMAGES)
def test_a_cpu_follows_three_axes_and_sees_ahead_across_blocks_and_tiles(name, path):
    """The last steps resume inside an image, as after a partial cache hit."""
    shape = WITH_IMAGES[name]
    images = [[(3, 160), (250, 259), (259, 262), (380, 386)], [(0, 20)]]
    layer = Layer(None, shape, "float32", [390, 30], images=images)
    expected = [layer.expected(0), layer.expected(1)]
    steps = [[(0, 0, 250), (1, 0, 21)], [(1, 21, 22), (0, 250, 390)], [(0, 100, 160), (1, 19, 30)], [(0, 255, 259)]]
    with ThreadPoolExecutor(2) as threads:
        if path == "onnxruntime":
            layer.cpu_options = {"fast_attend_tiles": in_onnxruntime(shape)}
        elif path == "threads":
            layer.cpu_options = {"threads": BlockThreads(in_onnxruntime(shape, as_one_tile=True), threads.map, 1)}
        for step in steps:
            for (row, start, stop), attended in zip(step, layer.run(*step), strict=True):
                np.testing.assert_allclose(attended, expected[row][start:stop], atol=TOLERANCE["float32"])


@on_kernels
@pytest.mark.parametrize("name", long_except(WITH_IMAGES, "windowed"))
def test_continuations_that_share_tiles_may_hold_images(make_layer, name):
    lengths = [150, 15, 40, 7, 30]
    images = [[(100, 140)], [(0, 15)], [(2, 30)], [], [(10, 14)]]
    layer = make_layer(WITH_IMAGES[name], lengths, images=images)
    rows = range(1, len(lengths))
    for row in rows:
        branch(layer, row, 0, 150)
    _, *together = layer.run((0, 0, 150), *((row, 149, 150 + lengths[row]) for row in rows))
    assert layer.plan.wide_tiles[:, NUM_TAILS].sum() >= len(rows)
    for row, attended in zip(rows, together, strict=True):
        np.testing.assert_allclose(attended, layer.expected(row)[149:], atol=TOLERANCE[layer.dtype.name])
        np.testing.assert_array_equal(attended, layer.run((row, 149, 150 + lengths[row]))[0])
