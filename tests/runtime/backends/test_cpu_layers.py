"""The CPU graphs of routed experts and linears by head: against float64 NumPy, and the same bits in any batch."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.special import expit, softmax

from logitrt.build.graphs.onnx_cpu import CpuLowering, cpu_graph
from logitrt.build.model.layer_spec import LatentSpec, MlpSpec, RouterSpec
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import body_stages
from logitrt.build.weights.safetensors_io import encode_tensors, read_tensors
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.runtime.backends.cpu.sessions import open_sessions

WIDTH = 40
SPEC = ModelSpec(
    vocab_size=8,
    hidden_size=WIDTH,
    mlp_size=12,
    num_layers=1,
    num_heads=2,
    num_kv_heads=2,
    head_dim=8,
    max_positions=8,
    norm="rms",
    norm_eps=1e-6,
    activation="silu",
    attention_scale=1.0,
    gated_mlp=True,
)
GROUPED = {"scoring": "sigmoid", "selection_bias": True, "num_groups": 8, "groups_per_token": 3}


def open_operation(folder, record, edit=None, **layer_settings):
    """A function that runs `record` on rows, and the layer's random weights in float64."""
    spec = SPEC.with_layers(lambda _, layer: replace(layer, **layer_settings))
    rng = np.random.default_rng(0)
    arrays = {name: 0.2 * rng.standard_normal(shape, np.float32) for name, shape in spec.weight_shapes.items()}
    if edit:
        edit(arrays)
    path = folder / "weights.safetensors"
    layout = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    with path.open("wb") as file:
        file.writelines(encode_tensors(layout, {name: [array] for name, array in arrays.items()}))
    lowering = partial(CpuLowering, body_stages(spec)[1], read_tensors(path), deterministic=True)
    (session,) = open_sessions([cpu_graph(lowering, lambda op: {"y": record(op)}, 0)], path, packed=False)
    weights = {name.removeprefix("layers.0."): array.astype(np.float64) for name, array in arrays.items()}
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0], weights


def open_experts(folder, mlp, edit=None):
    def record(op):
        x = op.input("residual")
        return op.experts(x, x, "this")

    return open_operation(folder, record, edit, mlp=mlp)


def assert_right_in_any_batch(run, x, expected):
    whole = run(x)
    np.testing.assert_allclose(whole, expected, atol=2e-5, rtol=0)
    for rows in (slice(0, 1), slice(3, 5), slice(7, 14), slice(-1, None)):
        assert run(x[rows]).tobytes() == whole[rows].tobytes()


def routed(x, mlp, weights):
    """For one row."""
    router = mlp.router
    logits = (weights["router.weight"] @ x + weights.get("router.bias", 0)) * router.logit_scale
    scores = softmax(logits) if router.scoring == "softmax" else expit(logits)
    by_group = (scores + weights.get("selection_bias.weight", 0)).reshape(router.num_groups, -1).copy()
    by_group[np.argsort(-np.sort(by_group)[:, -2:].sum(axis=1))[router.groups_per_token :]] = -np.inf
    chosen = np.argsort(-by_group.ravel())[: router.experts_per_token]
    shares = router.scale * scores[chosen] / (scores[chosen].sum() if router.normalise else 1)
    if router.expert_scales:
        shares *= weights["expert_scales.weight"][chosen]

    def linear(module, expert, row):
        bias = np.split(weights[f"{module}.bias"], mlp.num_experts)[expert] if mlp.bias else 0
        return np.split(weights[f"{module}.weight"], mlp.num_experts)[expert] @ row + bias

    total = 0
    for expert, share in zip(chosen, shares, strict=True):
        gate, up = np.split(linear("up", expert, x), 2)
        total += share * linear("down", expert, gate * expit(gate) * up)
    return total


@pytest.mark.parametrize(
    ("num_experts", "bias", "settings"),
    [
        (6, True, {"logit_bias": True, "normalise": True}),
        (7, False, {"logit_scale": 0.3, "normalise": True, "expert_scales": True}),
        (9, False, {"scoring": "sigmoid", "selection_bias": True, "scale": 1.8}),
        (24, True, GROUPED | {"scoring": "softmax", "logit_bias": True, "logit_scale": 2.0}),
        (128, False, GROUPED | {"normalise": True, "scale": 2.5}),
        pytest.param(512, False, {"normalise": True}, marks=pytest.mark.long),
    ],
)
def test_routed_experts(tmp_path, num_experts, bias, settings):
    mlp = MlpSpec("up", "down", 12, num_experts, RouterSpec(experts_per_token=4, **settings), bias)
    run, weights = open_experts(tmp_path, mlp)
    x = np.random.default_rng(1).standard_normal((37, WIDTH), np.float32)
    assert_right_in_any_batch(run, x, [routed(row, mlp, weights) for row in x])


def test_tiny_sigmoid_scores_keep_their_ratios(tmp_path):
    router = RouterSpec(experts_per_token=3, scoring="sigmoid", logit_bias=True, normalise=True)
    mlp = MlpSpec("up", "down", 12, 8, router)
    run, weights = open_experts(tmp_path, mlp, lambda arrays: arrays["layers.0.router.bias"].fill(-20))
    x = np.random.default_rng(1).standard_normal((20, WIDTH), np.float32)
    assert_right_in_any_batch(run, x, [routed(row, mlp, weights) for row in x])


def test_a_nan_among_grouped_scores_spoils_only_its_row(tmp_path):
    run, _ = open_experts(tmp_path, MlpSpec("up", "down", 12, 24, RouterSpec(experts_per_token=4, **GROUPED)))
    x = np.random.default_rng(1).standard_normal((5, WIDTH), np.float32)
    clean = run(x)
    x[2, 0] = np.nan
    spoilt = run(x)
    assert np.isnan(spoilt[2]).all() and np.delete(spoilt, 2, 0).tobytes() == np.delete(clean, 2, 0).tobytes()


def test_linear_by_head(tmp_path):
    run, weights = open_operation(
        tmp_path,
        lambda op: op.linear_by_head(op.input("attended"), "this.v_absorb"),
        attention=AttentionShape(heads=5, kv_heads=1, head_dim=514, frequencies=(1.0,), latent_dim=512),
        latent=LatentSpec(query_rank=0, query_dim=24, value_dim=20),
    )
    x = np.random.default_rng(1).standard_normal((37, 5, 512), np.float32)
    expected = np.einsum("thi,hoi->tho", x, weights["v_absorb.weight"].reshape(5, 20, 512))
    assert_right_in_any_batch(run, x.reshape(37, -1), expected.reshape(37, -1))
