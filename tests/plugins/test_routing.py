"""The kernels that route tokens to experts, against float64."""

import numpy as np
import pytest

from logitrt.build.model.layer_spec import RouterSpec
from logitrt.plugins.batch import pack_step
from logitrt.plugins.cuda.device import to_device, to_host
from logitrt.plugins.gemm.experts import RouterKernels, router_defines
from logitrt.plugins.gemm.kernel_specs import Tile
from logitrt.utils.arrays import DTYPES
from support.devices import on_each_device

TILE = Tile(outputs=16, rows=4, threads=32, shared_bytes=0)
TOKENS = 24
PADDED = 32


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def best_first(values):
    return np.argsort(-values, axis=-1, kind="stable")


def expected_routes(router, logits, selection_bias, expert_scales):
    """Each token's experts, best first, and their routing weights."""
    logits = logits.astype(float) * router.logit_scale
    if router.scoring == "sigmoid":
        scores = 1 / (1 + np.exp(-logits))
    else:
        scores = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    ranks = scores + selection_bias
    if router.num_groups > 1:
        groups = ranks.reshape(len(logits), router.num_groups, -1)
        losers = best_first(np.sort(groups)[..., -2:].sum(axis=-1))[:, router.groups_per_token :]
        groups[np.arange(len(logits))[:, None], losers] = -np.inf
    ids = best_first(ranks)[:, : router.experts_per_token]
    weights = np.take_along_axis(scores, ids, axis=1)
    if router.normalise:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return ids, weights * router.scale * expert_scales[ids]


GROUPED = {"scoring": "sigmoid", "selection_bias": True, "normalise": True, "scale": 2.5}


@on_each_device
@pytest.mark.parametrize(
    ("dtype", "num_experts", "settings"),
    [
        ("bfloat16", 120, {"experts_per_token": 8, "num_groups": 6, "groups_per_token": 3, **GROUPED}),
        ("float16", 512, {"experts_per_token": 10, "logit_scale": 0.3, "normalise": True, "expert_scales": True}),
        long("float32", 64, {"experts_per_token": 4, **GROUPED}),
        long("float32", 512, {"experts_per_token": 6, "num_groups": 256, "groups_per_token": 3, **GROUPED}),
        long("float32", 33, {"experts_per_token": 33, "scoring": "sigmoid", "logit_scale": 0.5}),
        long("float32", 7, {"experts_per_token": 2, "logit_scale": 2.0, "scale": 16.0}),
        long("float32", 48, {"experts_per_token": 3, "selection_bias": True, "normalise": True}),
        long("float32", 48, {"experts_per_token": 3, "num_groups": 4, "groups_per_token": 2, "expert_scales": True}),
    ],
)
def test_tokens_go_to_their_best_experts(open_device, kind, dtype, num_experts, settings):
    device = open_device(kind)
    rng = np.random.default_rng(0)
    router = RouterSpec(**settings)
    per_token = router.experts_per_token
    kernels = RouterKernels(device, router_defines(dtype, num_experts, router), PADDED)
    step = to_device(device, pack_step(np.zeros((TOKENS, 4), np.int32), np.zeros((0, 2), np.int32)))

    logits = rng.standard_normal((PADDED, num_experts)).astype(np.float32)
    logits[0] = 0.5  # experts tie, and so do groups
    logits[1] = rng.integers(2, size=num_experts)
    logits[2:12] = logits[2]  # more pairs for an expert than one run holds
    logits[-1] = np.nan
    # Each row of this is a unit vector, so `combine` lays a token's routing weights side by side.
    pair_outputs = to_device(device, np.tile(np.eye(per_token), (PADDED, 1)).astype(DTYPES[dtype]))
    out = device.allocate((PADDED, per_token), DTYPES[dtype])

    # A bias of -2 puts every score below zero, where a group must still be able to lose.
    for vector_dtype, spread in ((np.float32, 0.1), (DTYPES[dtype], 0.1), (np.float32, 0.0)):
        bias = (router.selection_bias * rng.normal(-2, spread, num_experts)).astype(vector_dtype)
        scales = (1 + router.expert_scales * rng.uniform(-0.5, 0.5, num_experts)).astype(vector_dtype)
        routing = kernels.route(
            num_tokens=PADDED,
            step=step,
            router_logits=to_device(device, logits),
            tile=TILE,
            selection_bias=to_device(device, bias) if router.selection_bias else None,
            expert_scales=to_device(device, scales) if router.expert_scales else None,
        )
        kernels.combine(num_tokens=PADDED, step=step, pair_outputs=pair_outputs, out=out)

        ids, weights = expected_routes(router, logits[:TOKENS], bias.astype(float), scales.astype(float))
        found_ids = to_host(device, routing.expert_ids).reshape(PADDED, per_token)
        np.testing.assert_array_equal(found_ids[:TOKENS], ids)
        assert len(set(found_ids[-1]) & set(range(num_experts))) == per_token
        rounding = {"float32": 2e-6, "float16": 2**-10, "bfloat16": 2**-7}[dtype]
        np.testing.assert_allclose(to_host(device, out)[:TOKENS].astype(float), weights, rtol=rounding)

        sorted_pairs = to_host(device, routing.sorted_pairs)
        expert_of_pair = []
        for expert, first, count in to_host(device, routing.runs)[: routing.max_runs].tolist():
            assert count <= TILE.rows
            expert_of_pair += [(pair, expert) for pair in sorted_pairs[first : first + count]]
        assert sorted(expert_of_pair) == list(enumerate(ids.ravel()))

    if router.selection_bias or router.expert_scales:
        with pytest.raises(TypeError, match="must be given"):
            kernels.route(num_tokens=PADDED, step=step, router_logits=to_device(device, logits), tile=TILE)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"experts_per_token": 2, "num_groups": 3}, "8 experts do not make 3 equal groups"),
        ({"experts_per_token": 1, "num_groups": 8}, "of at least two"),
        ({"experts_per_token": 5, "num_groups": 4, "groups_per_token": 2}, "cannot choose 5 experts among 4"),
    ],
)
def test_a_router_with_too_little_to_choose_from_is_refused(settings, problem):
    with pytest.raises(ValueError, match=problem):
        router_defines("float32", 8, RouterSpec(**settings))
