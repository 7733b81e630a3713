"""Files that change under a loaded engine give the old values or a clear error, never other values."""

import os
import shutil

import numpy as np
import psutil
import pytest

from logitrt import LLM, SamplingParams
from logitrt.api.errors import EngineError
from logitrt.build.builder import build_engine, open_model
from logitrt.build.engine.manifest import WEIGHTS
from logitrt.runtime.backends.cpu import network
from support.checkpoints import CONFIGS
from support.reference import assert_matches, random_ids

PARAMS = SamplingParams(max_tokens=3, logprobs=1)
NORM = {"model.norm.weight": np.ones(48, np.float32)}


def overwrite(path, other):
    """With the time of modification put back, as `cp -p` may."""
    status = path.stat()
    with path.open("rb+") as file:
        file.write(other.read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def truncate(path, other):
    os.truncate(path, 0)


def delete(path, other):
    path.unlink()


def rename_over(path, other):
    shutil.copyfile(other, path.with_name("new")).replace(path)


CHANGES = [overwrite, truncate, delete, rename_over]


@pytest.fixture
def engine(tiny, tmp_path):
    return build_engine(tiny(), tmp_path / "engine", backend="onnxruntime")


@pytest.fixture
def other(tiny):
    return open_model(tiny(seed=1)).path


@pytest.mark.parametrize("change", CHANGES)
def test_on_a_cpu_only_weights_changed_in_place_are_an_error(open_llm, tiny, engine, other, change):
    llm = open_llm(engine)
    change(engine / WEIGHTS, other / WEIGHTS)
    if change in (delete, rename_over):
        assert_matches(tiny(), llm.generate(random_ids(9), PARAMS), top=1)
    else:
        for _ in range(2):
            with pytest.raises(EngineError, match=r"weights\.safetensors was overwritten .* load the model again"):
                llm.generate(random_ids(9), PARAMS)
    with pytest.raises(EngineError, match=r"not updated: weights\.safetensors .* has changed"):
        llm.update_weights(NORM)
    with pytest.raises(ValueError, match=r"weights\.safetensors .* has changed"):
        llm.save(engine.with_name("saved"))
    assert not engine.with_name("saved").exists()
    llm.update_weights(tiny(seed=1))
    assert_matches(tiny(seed=1), llm.generate(random_ids(9), PARAMS), top=1)


def test_a_gpu_keeps_the_old_values(open_gpu, tiny, engine, other):
    llm = open_gpu(engine)
    assert not is_mapped(engine / WEIGHTS)
    overwrite(engine / WEIGHTS, other / WEIGHTS)
    assert_matches(tiny(), llm.generate(random_ids(9), PARAMS), top=1)


def is_mapped(path):
    return any(each.path == str(path.resolve()) for each in psutil.Process().memory_maps())


QUICK = ("gpt2", "qwen3-moe", "qwen2-gptq")


@pytest.mark.parametrize(
    "name", [*QUICK, *(pytest.param(name, marks=pytest.mark.long) for name in CONFIGS if name not in QUICK)]
)
def test_no_weight_stays_mapped(open_llm, tiny, name):
    assert not is_mapped(open_llm(tiny(name)).engine.path / WEIGHTS)


def test_files_with_the_same_content_will_do(open_llm, tiny, engine):
    llm = open_llm(engine)
    os.utime(engine / WEIGHTS, (1, 1))
    assert_matches(tiny(), llm.generate(random_ids(9), PARAMS), top=1)
    llm.save(engine)
    assert_matches(tiny(), open_llm(llm.save(engine)).generate(random_ids(9), PARAMS), top=1)
    assert llm.update_weights(NORM) == 1


def test_save_does_not_copy_another_model_that_took_the_folder(open_llm, tiny, engine):
    llm = open_llm(engine)
    build_engine(tiny(seed=1), engine, backend="onnxruntime")
    with pytest.raises(ValueError, match="has changed or gone since the folder was opened"):
        llm.save(engine.with_name("saved"))


@pytest.mark.parametrize("change", CHANGES)
def test_chats_keep_the_template_that_was_loaded(open_llm, engine, tmp_path, change):
    llm = open_llm(engine)
    (tmp_path / "other").write_text("Another template" * 20)
    change(engine / "chat_template.jinja", tmp_path / "other")
    if change is delete:
        shutil.rmtree(engine)
    assert llm.chat([{"role": "user", "content": "Hi"}], PARAMS).prompt.endswith("[user] Hi</s>[assistant]")
    assert llm.tokenizer.name_or_path == str(engine)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_is_read_late_is_checked(engine, tmp_path, change):
    folder = open_model(engine)
    (tmp_path / "other").write_text("other")
    change(engine / "tokenizer.json", tmp_path / "other")
    with pytest.raises(ValueError, match=r"tokenizer\.json .* has changed"):
        folder.read("tokenizer.json")


def test_weights_that_change_during_loading_are_refused(engine, other, monkeypatch):
    open_sessions = network.open_sessions

    def replace_first(*arguments, **options):
        os.utime(shutil.copyfile(other / WEIGHTS, engine / WEIGHTS), (1, 1))
        return open_sessions(*arguments, **options)

    monkeypatch.setattr(network, "open_sessions", replace_first)
    with pytest.raises(ValueError, match="changed while it was in use"):
        LLM(engine, backend="onnxruntime")


def test_an_update_whose_file_changed_while_it_waited_is_refused(open_llm, tiny, checkpoint):
    llm = open_llm(tiny())
    update = llm.engine.prepare_update(checkpoint)
    shutil.copyfile(tiny(seed=1) / "model.safetensors", checkpoint / "model.safetensors")
    with pytest.raises(EngineError, match=r"not updated.*changed while it was in use"):
        llm.engine.update_weights(update).result()
    assert_matches(tiny(), llm.generate(random_ids(9), PARAMS), top=1)
