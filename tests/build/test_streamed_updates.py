"""New weights as a trainer gives them: streamed, under its wrappers' names, and perhaps diverged."""

import pickle
import weakref

import numpy as np
import pytest
import torch

from logitrt.build.builder import open_model
from logitrt.build.weights.tensors import ArrayTensor, check_finite, largest_magnitude, read_pieces
from logitrt.build.weights.update import checkpoint_names, read_update
from logitrt.utils.arrays import DTYPES
from support.adapters import base_model
from support.checkpoints import edit_weights
from support.reference import assert_score, random_ids

UP = "model.layers.1.mlp.up_proj.weight"


def through_one_buffer(model, rename):
    buffer = torch.empty(max(parameter.numel() for parameter in model.parameters()))
    for name, parameter in model.state_dict().items():
        yield rename(name), buffer[: parameter.numel()].view(parameter.shape).copy_(parameter)
        buffer.fill_(torch.nan)


@pytest.mark.parametrize(
    ("name", "rename"),
    [
        ("llama-biased-tied", "module._orig_mod.module.{}".format),
        ("gpt2", lambda name: "_orig_mod." + name.replace(".attn.", "._orig_mod.attn.")),
    ],
)
def test_a_stream_may_reuse_its_buffer(open_llm, tiny, name, rename):
    llm = open_llm(tiny(name))
    assert llm.update_weights(through_one_buffer(base_model(tiny(name, seed=1)), rename)) == 1
    assert_score(tiny(name, seed=1), llm.score(random_ids(12)))


def test_a_streams_arrays_are_let_go_one_by_one(tiny):
    given = []

    def make(layer):
        assert all(earlier() is None for earlier in given)
        array = np.full((48, 80), layer, DTYPES["bfloat16"]).T
        given.append(weakref.ref(array))
        return f"model.layers.{layer}.mlp.up_proj.weight", array

    update = read_update(open_model(tiny()).manifest, map(make, range(3)))
    for layer in range(3):
        [(piece, rows)] = read_pieces(update[f"layers.{layer}.up.weight"])
        assert piece.at == 80 and rows.shape == (80, 48) and (rows == layer).all()


def test_a_stream_that_goes_wrong_changes_nothing(open_llm, tiny):
    llm = open_llm(tiny())
    good = list(base_model(tiny(seed=1)).named_parameters())

    def failing():
        yield from good[:5]
        raise ConnectionError("a peer has gone")

    with pytest.raises(ConnectionError, match="a peer has gone"):
        llm.update_weights(failing())
    refusals = {
        "at least one name": [],
        r"\(name, array\) pairs": [*good, torch.ones(3)],
        "embed_tokens.weight twice": [*good, good[0]],
        "no weight named .*embed_tokens": [*good, (f"module.{good[0][0]}", good[0][1])],
        "no weight named empty": [("empty", np.ones(0, np.float32))],
        "is object": [(UP, np.full((80, 48), None))],
        "is float64": [(UP, np.ones((80, 48)))],
        "lm_head.weight has values that are not finite": [*good[:-1], ("lm_head.weight", good[-1][1] / 0)],
    }
    for said, pairs in refusals.items():
        for source in (pairs, iter(pairs)):
            with pytest.raises(ValueError, match=said):
                llm.update_weights(source)
    assert llm.weight_version == 0
    assert_score(tiny(), llm.score(random_ids(12)))


def test_a_folder_must_be_finite_in_the_engines_dtype(tiny, checkpoint):
    manifest = open_model(tiny()).manifest
    edit_weights(checkpoint, lambda weights: weights["model.norm.weight"].put(3, 1e5))
    read_update(manifest, checkpoint, "float16")  # norms stay in float32
    edit_weights(checkpoint, lambda weights: weights[UP].put(77, -1e5))
    read_update(manifest, checkpoint, "bfloat16")
    with pytest.raises(ValueError, match=f"{UP} reaches 100000, which is not finite in the engine's float16"):
        read_update(manifest, checkpoint, "float16")
    edit_weights(checkpoint, lambda weights: weights[UP].put(77, np.nan))
    for folder, name in ((checkpoint, UP), (open_model(checkpoint).path, "layers.1.up.weight")):
        with pytest.raises(ValueError, match=f"{name} has values that are not finite"):
            read_update(manifest, folder)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_largest_magnitude_is_numpys(dtype):
    random = np.random.default_rng(0)
    for shift in (-9, 0, 9):
        array = random.normal(shift, 1, (7, 9)).astype(DTYPES[dtype])[:, ::2]
        assert largest_magnitude(array) == np.abs(array.astype(np.float64)).max()
        for bad in (np.inf, -np.inf, np.nan, -np.nan):
            array[3, 2] = bad
            with pytest.raises(ValueError, match="not finite"):
                check_finite(ArrayTensor("weight", array))


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2-gptq", "qwen3-moe-dense-layers"])
def test_rows_are_named_as_in_the_checkpoint(tiny, name):
    manifest = open_model(tiny(name)).manifest
    for weight, pieces in read_update(manifest, tiny(name)).items():
        rows = np.zeros(manifest.spec.weight_shapes[weight][0], bool)
        rows[pieces[-1].at] = True
        [named] = checkpoint_names(manifest, weight, rows)
        assert named.endswith(pieces[-1].source.name)


def test_an_update_with_converted_tensors_can_reach_another_process(vision_checkpoint):
    folder = vision_checkpoint("llava")
    engine = open_model(folder)
    update = pickle.loads(pickle.dumps(read_update(engine.manifest, folder)))
    [(_, rows)] = read_pieces(update["vision.patch.weight"])
    np.testing.assert_array_equal(rows, engine.weights["vision.patch.weight"].map())
