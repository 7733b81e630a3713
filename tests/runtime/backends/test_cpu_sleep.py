"""The CPU executor gives its memory back when it sleeps, and takes its weights in parts after level 2."""

import tempfile
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from logitrt.build.builder import open_model
from logitrt.build.weights.tensors import ArrayTensor, Piece
from logitrt.build.weights.update import full_update, read_update
from logitrt.runtime.backends.cpu import pools
from support.reference import random_ids, reference
from support.vision_steps import cpu_executor, run_steps


def check(executor, checkpoint):
    ids = random_ids(9)
    expected = reference(checkpoint, ids)
    prompt = SimpleNamespace(
        ids=np.array(ids), image_positions=[], rope_positions=None, last_visible=None, logprobs=expected
    )
    np.testing.assert_allclose(run_steps(executor, prompt, cuts=[6]), expected, atol=1e-4)


@pytest.fixture
def temporary_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: list(tmp_path.glob("logitrt-weights-*"))


def test_level_1_frees_the_pool_and_takes_updates(tiny):
    with cpu_executor(tiny(), max_seq_len=64) as executor:
        check(executor, tiny())
        pool = weakref.ref(executor.pools.by_layer[0].base)
        executor.sleep(1)
        assert pool() is None
        executor.wake_up()
        check(executor, tiny())
        executor.sleep(1)
        executor.update_weights(full_update(open_model(tiny(seed=1)).weights))
        executor.wake_up()
        check(executor, tiny(seed=1))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_after_level_2_the_weights_may_come_one_by_one_on_both_sides_of_waking(tiny, temporary_files, name):
    engine = open_model(tiny(name))
    arrays = load_file(tiny(name, seed=1) / "model.safetensors")
    with cpu_executor(tiny(name), max_seq_len=64) as executor:
        session = weakref.ref(executor.network.stages[1])
        executor.sleep(2)
        assert session() is None
        for index, (key, array) in enumerate(arrays.items()):
            if index == len(arrays) // 2:
                executor.wake_up()
            executor.update_weights(read_update(engine.manifest, {key: array}))
            array[:] = 0  # it was only borrowed
        check(executor, tiny(name, seed=1))
        assert len(temporary_files()) == 1
    assert not temporary_files()


def test_a_later_part_wins_where_parts_overlap_and_a_failed_one_changes_nothing(tiny, temporary_files):
    weights = open_model(tiny(seed=1)).weights
    name = "layers.0.qkv.weight"
    good = weights[name].map()
    spoiled = good.copy()
    spoiled[10:30] = 9

    def rows_of(array, start, stop):
        return {name: [Piece(start, ArrayTensor(name, array), range(start, stop))]}

    class Unreadable(ArrayTensor):
        def map(self):
            raise OSError("it is gone")

    with cpu_executor(tiny(), max_seq_len=64) as executor:
        executor.sleep(2)
        executor.update_weights(rows_of(spoiled, 0, len(good)))
        executor.update_weights(rows_of(good, 10, 25))
        executor.update_weights(rows_of(good, 20, 30))
        with pytest.raises(OSError, match="it is gone"):
            executor.update_weights({name: [Piece(0, Unreadable(name, good), range(40))]})
        assert len(temporary_files()) == 3
        executor.update_weights(full_update({key: tensor for key, tensor in weights.items() if key != name}))
        executor.wake_up()
        check(executor, tiny(seed=1))


def test_waking_without_memory_can_be_tried_again(tiny, monkeypatch):
    def refuse(shape, slots):
        raise OSError(12, "Cannot allocate memory")

    with cpu_executor(tiny(), max_seq_len=64) as executor:
        executor.sleep(1)
        with monkeypatch.context() as patch, pytest.raises(MemoryError, match="K/V pool of 512 tokens"):
            patch.setattr(pools, "new_pool", refuse)
            executor.wake_up()
        executor.wake_up()
        check(executor, tiny())
