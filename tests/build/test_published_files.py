"""The files that published checkpoints have: other weight formats, adapters, and mislabelled tokenizers."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from logitrt.build import builder
from logitrt.build.builder import build_engine, open_model
from logitrt.build.engine.tokenizer import load_tokenizer
from logitrt.build.weights.torch_io import read_torch_tensors
from support.checkpoints import TEXT, byte_level_tokenizer, edit_json, save_as_torch, sentencepiece_tokenizer
from support.reference import TOLERANCE, random_ids, reference

CHAT = [{"role": "user", "content": "Hi there"}]


def assert_same_as_transformers(open_llm, folder):
    ids = random_ids(40)
    logprobs = open_llm(folder).score(ids, full=True).distribution
    assert np.abs(logprobs - reference(folder, ids[:-1])).max() < TOLERANCE


def like_a_training_run(weights):
    """Views into one flat buffer, a transposed matrix, a parameter, a tied lm_head and an old boolean mask."""
    names = [name for name in weights if name.endswith("bias")]
    flat = torch.cat([weights[name] for name in names])
    weights.update(zip(names, flat.split([len(weights[name]) for name in names]), strict=True))
    name = "transformer.h.0.mlp.c_fc.weight"
    weights[name] = weights[name].T.contiguous().T
    weights["transformer.ln_f.weight"] = torch.nn.Parameter(weights["transformer.ln_f.weight"])
    weights["lm_head.weight"] = weights["transformer.wte.weight"]
    weights["transformer.h.0.attn.bias"] = torch.ones(1, 1, 4, 4, dtype=torch.bool)


@pytest.mark.parametrize(
    ("name", "saving", "options"),
    [
        ("gpt2", {}, {"change": like_a_training_run}),
        ("gpt2", {"dtype": "float16"}, {"change": like_a_training_run, "_use_new_zipfile_serialization": False}),
        ("llama", {"dtype": "bfloat16"}, {"num_shards": 3}),
    ],
)
def test_torch_files_give_transformers_values(open_llm, tiny, tmp_path, name, saving, options):
    folder = shutil.copytree(tiny(name, **saving), tmp_path / "model")
    save_as_torch(folder, **options)
    assert_same_as_transformers(open_llm, folder)
    stored = [open_model(each).manifest.files["weights.safetensors"] for each in (folder, tiny(name, **saving))]
    assert stored[0] == stored[1]


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_in_a_torch_file_runs(checkpoint, tmp_path):
    save_as_torch(checkpoint, change=lambda weights: weights.update(extra=MakesAFile(tmp_path / "made")))
    with pytest.raises(ValueError, match=r"pytorch_model\.bin.*not safe to load"):
        open_model(checkpoint)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated or damaged"),
        (lambda path: path.write_text("version https://git-lfs"), "damaged"),
        (lambda path: torch.save({"model": torch.load(path), "step": 3}, path), "'model' in .* is not a dense tensor"),
        (lambda path: torch.save([1], path), "holds a list"),
        (lambda path: torch.save(torch.load(path) | {"model.norm.weight": torch.ones(48).long()}, path), "is int64"),
    ],
)
def test_a_bad_torch_file_is_refused(checkpoint, write, message):
    save_as_torch(checkpoint)
    write(checkpoint / "pytorch_model.bin")
    with pytest.raises(ValueError, match=message):
        open_model(checkpoint)


def test_torch_files_need_a_recent_torch(checkpoint, tmp_path, monkeypatch):
    save_as_torch(checkpoint)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.5.1"))
    with pytest.raises(ValueError, match=r"needs torch 2\.6 or later, not 2\.5\.1"):
        build_engine(checkpoint, tmp_path / "engine")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ValueError, match=r"pytorch_model\.bin needs torch 2\.6 or later; run pip install torch"):
        read_torch_tensors(checkpoint / "pytorch_model.bin")


def test_the_config_may_name_the_weights(open_llm, tiny, checkpoint):
    shutil.copy(tiny("llama", dtype="bfloat16") / "model.safetensors", checkpoint / "tuned.safetensors")
    edit_json(checkpoint / "config.json", transformers_weights="tuned.safetensors")
    assert_same_as_transformers(open_llm, checkpoint)


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "weights.pt", 3])
def test_the_config_may_not_name_any_other_file(checkpoint, name):
    edit_json(checkpoint / "config.json", transformers_weights=name)
    with pytest.raises(ValueError, match="transformers_weights"):
        open_model(checkpoint)


def test_an_adapter_is_never_passed_over_in_silence(checkpoint, caplog):
    (checkpoint / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for _ in ("built", "from the cache"):
        caplog.clear()
        open_model(checkpoint)
        assert "transformers applies the adapter" in caplog.text
    (checkpoint / "model.safetensors").rename(checkpoint / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"cannot use the adapter.*names no base model"):
        open_model(checkpoint)


def assert_tokenizes_as_written(engine, checkpoint):
    """Both in the file that the engine encodes with, and in the tokenizer that renders its chats."""
    expected = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(TEXT).ids
    stored = tokenizers.Tokenizer.from_file(str(engine / "tokenizer.json"))
    for_chats = load_tokenizer(engine)
    assert stored.encode(TEXT).ids == for_chats.encode(TEXT) == expected
    assert stored.decode(expected) == TEXT
    assert "[user] Hi there" in for_chats.apply_chat_template(CHAT, tokenize=False)


@pytest.mark.parametrize(
    ("make", "label"), [(byte_level_tokenizer, "LlamaTokenizerFast"), (sentencepiece_tokenizer, "GPT2Tokenizer")]
)
def test_a_tokenizer_with_another_kinds_label_keeps_its_spaces(checkpoint, make, label):
    make().save_pretrained(checkpoint)
    edit_json(checkpoint / "tokenizer_config.json", tokenizer_class=label)
    assert_tokenizes_as_written(open_model(checkpoint).path, checkpoint)


def test_spaces_are_kept_where_transformers_trusts_the_label(checkpoint, tmp_path, monkeypatch):
    """As transformers 5.13 to 5.20 do."""
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", transformers.LlamaTokenizer.from_pretrained)
    assert_tokenizes_as_written(build_engine(checkpoint, tmp_path / "engine", backend="onnxruntime"), checkpoint)


def test_an_engine_whose_tokenizer_loses_spaces_gets_a_warning(checkpoint, tmp_path, caplog):
    def build_as_llama():
        tokenizer = transformers.LlamaTokenizer.from_pretrained(checkpoint)
        open_model(build_engine(checkpoint, tmp_path / "engine", backend="onnxruntime", tokenizer=tokenizer))

    build_as_llama()
    assert "its tokenizer loses spaces" in caplog.text and "build it again from the checkpoint" in caplog.text
    caplog.clear()
    sentencepiece_tokenizer().save_pretrained(checkpoint)
    build_as_llama()
    assert "wrong results" not in caplog.text


def test_tekken_json_does_not_displace_tokenizer_json(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("mistral"), tmp_path / "model")
    (folder / "tekken.json").write_text("{}")
    load = transformers.AutoTokenizer.from_pretrained

    def as_with_mistral_common(path, **options):
        return object() if Path(path, "tekken.json").exists() else load(path, **options)

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", as_with_mistral_common)
    assert_tokenizes_as_written(build_engine(folder, tmp_path / "engine", backend="onnxruntime"), folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_may_be_saved_as_windows_saves_them(tiny, checkpoint, encoding):
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding)
    assert_tokenizes_as_written(open_model(checkpoint).path, tiny())


def test_named_chat_templates_reach_the_engine_and_its_cache_key(checkpoint, tmp_path):
    template = checkpoint / "additional_chat_templates" / "tool_use.jinja"
    template.parent.mkdir()
    tools = [{"type": "function", "function": {"name": "ping"}}]
    for text in ("{{ tools[0].function.name }}!", "{{ tools[0].function.name }}?"):
        template.write_text(text)
        expected = transformers.AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(
            CHAT, tools, tokenize=False
        )
        assert expected == f"ping{text[-1]}"
        built = build_engine(open_model(checkpoint).path, tmp_path / "engine", backend="onnxruntime")
        assert load_tokenizer(built).apply_chat_template(CHAT, tools, tokenize=False) == expected

    (built / "additional_chat_templates" / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"already holds additional_chat_templates.notes\.txt"):
        build_engine(checkpoint, built)


def test_split_special_tokens_reaches_the_engine(checkpoint, tmp_path):
    set_later = byte_level_tokenizer()
    set_later.split_special_tokens = True
    given = build_engine(checkpoint, tmp_path / "engine", backend="onnxruntime", tokenizer=set_later)
    edit_json(checkpoint / "tokenizer_config.json", split_special_tokens=True)
    for engine in (given, open_model(checkpoint).path):
        assert json.loads((engine / "tokenizer_config.json").read_text())["split_special_tokens"] is True


def test_an_engine_cached_by_another_release_or_transformers_is_not_reused(checkpoint, monkeypatch):
    paths = {open_model(checkpoint).path}
    monkeypatch.setattr(builder, "version", lambda package: "5.13.0")
    paths.add(open_model(checkpoint).path)
    monkeypatch.setattr(builder, "_CONVERSION_VERSION", 1)
    paths.add(open_model(checkpoint).path)
    assert len(paths) == 3


def test_a_build_takes_its_lock_only_once(checkpoint, tmp_path, monkeypatch):
    """Taking it again would wait for ever."""
    monkeypatch.setenv("LOGITRT_CACHE", str(tmp_path / "cache"))
    lock_for = builder.lock_for
    locked = []
    monkeypatch.setattr(builder, "lock_for", lambda target: locked.append(target) or lock_for(target))
    engine = open_model(checkpoint)
    assert locked == [engine.path]
