"""`lora_request` on every method, against PEFT, and how adapters are read and kept."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest

from logitrt import LLM, LoRARequest, SamplingParams
from logitrt.api import adapters
from logitrt.api.adapters import AdapterCache, arguments_for_adapter
from logitrt.api.scoring.tasks import score as score_task
from support.adapters import base_model, peft_logprobs, peft_model, save_adapter
from support.hub import NAME, serving

TOLERANCE = 1e-3
CONTEXT = [5, 9, 14, 21]
SCORED = [30, 7, 11]
WEIGHTS = "adapter_model.safetensors"
CHAT = [{"role": "user", "content": "Is it"}, {"role": "assistant", "content": "It is"}]


@pytest.fixture(scope="module")
def tuned(tiny, tmp_path_factory):
    """`requests` and `models` have two adapters, each twice, around the base model."""
    folders = [save_adapter(tiny(), tmp_path_factory.mktemp("adapter"), seed) for seed in (1, 2)]
    first, second = (LoRARequest("one name", 1, folder) for folder in folders)
    models = [peft_model(tiny(), folder) for folder in folders]
    with LLM(tiny(), backend="onnxruntime", enable_lora=True, max_lora_rank=4) as llm:
        yield SimpleNamespace(
            llm=llm,
            folders=folders,
            requests=[first, second, None, second, first],
            models=[*models, base_model(tiny()), *models[::-1]],
        )


@pytest.fixture
def reads(monkeypatch):
    """The folders that have been parsed."""
    folders = []
    read_adapter = adapters.read_adapter

    def read(manifest, folder, **options):
        folders.append(folder)
        return read_adapter(manifest, folder, **options)

    monkeypatch.setattr(adapters, "read_adapter", read)
    return folders


def expected(model, context, scored):
    rows = peft_logprobs(model, [*context, *scored])[len(context) - 1 : -1]
    return rows[range(len(scored)), scored]


def assert_score(model, score):
    values = expected(model, score.context_token_ids, score.token_ids)
    np.testing.assert_allclose(score.logprobs, values, atol=TOLERANCE)


def test_the_models_differ(tuned):
    sums = sorted(expected(model, CONTEXT, SCORED).sum() for model in tuned.models[:3])
    assert np.diff(sums).min() > 20 * TOLERANCE


def test_generate_and_chat(tuned):
    params = SamplingParams(max_tokens=3, logprobs=0, n=2, temperature=1, ignore_eos=True)
    results = [
        *tuned.llm.generate([CONTEXT] * 5, params, lora_request=tuned.requests),
        *tuned.llm.chat([CHAT[:1]] * 5, params, lora_request=tuned.requests),
        *(tuned.llm.generate_async(CONTEXT, params, lora_request=each).result() for each in tuned.requests),
    ]
    for model, result in zip(tuned.models * 3, results, strict=True):
        for output in result.outputs:
            total = expected(model, result.prompt_token_ids, output.token_ids).sum()
            assert output.cumulative_logprob == pytest.approx(total, abs=TOLERANCE)


@pytest.mark.parametrize("piece", [1024, 2])
def test_equal_sequences_are_scored_by_their_own_adapters(tuned, monkeypatch, piece):
    monkeypatch.setattr(score_task, "PIECE_SEQUENCES", piece)
    selected = [[3], [4, 6], [8], [10], [12, 13]]
    scores = tuned.llm.score([SCORED] * 5, context=CONTEXT, token_ids=selected, lora_request=tuned.requests)
    for model, score, ids in zip(tuned.models, scores, selected, strict=True):
        assert_score(model, score)
        rows = peft_logprobs(model, CONTEXT + SCORED)[len(CONTEXT) - 1 : -1]
        np.testing.assert_allclose(score.selected_logprobs, rows[:, ids], atol=TOLERANCE)


def test_every_window_has_the_adapter(tuned):
    ids = list(range(10, 20))
    scores = tuned.llm.score([ids] * 5, window=6, stride=4, lora_request=tuned.requests)
    for model, score in zip(tuned.models, scores, strict=True):
        values = [*expected(model, ids[:1], ids[1:6]), *expected(model, ids[4:6], ids[6:])]
        np.testing.assert_allclose(score.logprobs, values, atol=TOLERANCE)


def test_every_turn_has_the_adapter(tuned):
    conversations = [CHAT * count for count in (2, 1, 2, 3, 1)]
    for model, chat in zip(tuned.models, tuned.llm.score_chat(conversations, lora_request=tuned.requests), strict=True):
        for turn in chat.turns:
            assert_score(model, turn)


def test_the_unconditional_scores_of_choose_have_the_adapter(tuned):
    choices = [SCORED, [8, 2]]
    method = "unconditional_likelihood_normalized"
    results = tuned.llm.choose([CONTEXT] * 5, choices, method=method, lora_request=tuned.requests)
    start = [tuned.llm.engine.model_info.prefix_token_id("")]
    for model, result in zip(tuned.models, results, strict=True):
        weights = np.exp([expected(model, CONTEXT, ids).mean() - expected(model, start, ids).mean() for ids in choices])
        np.testing.assert_allclose(result.probs, weights / weights.sum(), atol=TOLERANCE)


def test_next_token_logprobs(tuned):
    prompts = [CONTEXT[:length] for length in (4, 4, 4, 2, 3)]
    table = tuned.llm.next_token_logprobs(prompts, lora_request=tuned.requests)
    rows = [peft_logprobs(model, ids)[-1] for model, ids in zip(tuned.models, prompts, strict=True)]
    np.testing.assert_allclose(table, rows, atol=TOLERANCE)


def test_new_weights_at_an_old_path_are_used_at_once(tuned, tmp_path, monkeypatch):
    """The file system here is one whose stamps do not change within a tick."""
    folder = shutil.copytree(tuned.folders[0], tmp_path / "adapter")
    monkeypatch.setattr(adapters, "_stamps", lambda _: [])
    monkeypatch.setattr(adapters, "_TIMESTAMP_SECONDS", float("inf"))
    request = LoRARequest("a", 1, folder)
    pinned = tuned.llm.engine.pin_adapter("a", folder)
    assert_score(tuned.models[0], tuned.llm.score(SCORED, context=CONTEXT, lora_request=request))
    shutil.copyfile(tuned.folders[1] / WEIGHTS, folder / WEIGHTS)
    repinned = tuned.llm.engine.pin_adapter("a", folder)
    requests = [pickle.loads(pickle.dumps(pinned)), request, repinned]
    scores = tuned.llm.score([SCORED] * 3, context=CONTEXT, lora_request=requests)
    for index, score in zip((0, 1, 1), scores, strict=True):
        assert_score(tuned.models[index], score)


def test_a_settled_folder_is_not_hashed_until_it_changes(tuned, tmp_path, monkeypatch):
    folder = shutil.copytree(tuned.folders[0], tmp_path / "adapter")
    monkeypatch.setattr(adapters, "_TIMESTAMP_SECONDS", -1)
    cache = AdapterCache(tuned.llm.engine.model_info)
    request = LoRARequest("a", 1, folder)
    old = cache.get(request)
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "hash_file", None)
        assert cache.get(request) is old
    before = (folder / WEIGHTS).stat()
    while (folder / WEIGHTS).stat().st_ctime_ns == before.st_ctime_ns:  # as it would be, once settled
        shutil.copyfile(tuned.folders[1] / WEIGHTS, folder / WEIGHTS)
    os.utime(folder / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (folder / WEIGHTS).stat().st_size == before.st_size
    assert cache.get(request).digest == cache.get(tuned.requests[1]).digest != old.digest


def test_an_adapter_that_changes_while_it_is_read_is_read_again(tuned, tmp_path, monkeypatch):
    folder = shutil.copytree(tuned.folders[0], tmp_path / "adapter")
    read_adapter = adapters.read_adapter

    def overwrite_and_read(*arguments, **options):
        shutil.copyfile(tuned.folders[1] / WEIGHTS, folder / WEIGHTS)
        return read_adapter(*arguments, **options)

    monkeypatch.setattr(adapters, "read_adapter", overwrite_and_read)
    cache = AdapterCache(tuned.llm.engine.model_info)
    new = cache.get(LoRARequest("a", 1, folder))
    assert new.digest == cache.get(tuned.requests[1]).digest != cache.get(tuned.requests[0]).digest


def test_an_adapter_is_parsed_once_and_the_cache_is_bounded(tuned, tmp_path, reads):
    first, second = tuned.requests[:2]
    cache = AdapterCache(tuned.llm.engine.model_info)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cache.get, [first] * 8))
    cache.get(LoRARequest("copy", 2, shutil.copytree(first.path, tmp_path / "copy")))
    assert len(reads) == 1

    small = AdapterCache(tuned.llm.engine.model_info, max_bytes=cache.num_bytes * 3 // 2)
    for request in (first, second, second, first):
        small.get(request)
    assert (len(reads), small.num_bytes) == (4, cache.num_bytes)


def test_a_hub_name_is_asked_about_once(tuned, tmp_path, monkeypatch):
    request = LoRARequest("a", 1, NAME)
    with serving(tuned.folders[1]) as hub:
        download = partial(huggingface_hub.snapshot_download, endpoint=hub.url, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        assert_score(tuned.models[1], tuned.llm.score(SCORED, context=CONTEXT, lora_request=request))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert_score(tuned.models[1], tuned.llm.score(SCORED, context=CONTEXT[1:], lora_request=request))


def test_the_spellings_of_both_engines():
    requests = [
        LoRARequest("a", 0, "folder", "hf"),
        LoRARequest(lora_name="a", lora_int_id=0, lora_path="folder", lora_ckpt_source="hf"),
        LoRARequest("a", 0, lora_local_path="folder", base_model_name="base", load_inplace=True),
    ]
    assert {(each.name, each.adapter_id, each.path, each.ckpt_source) for each in requests} == {
        ("a", 0, "folder", "hf")
    }
    for arguments, name in [
        (("a", 1), "lora_path"),
        (("a", "folder", 1), "lora_int_id"),
        ((1, 1, "folder"), "lora_name"),
        (("a", 1, "folder", "nemo"), "lora_ckpt_source"),
    ]:
        with pytest.raises(ValueError, match=name):
            LoRARequest(*arguments)


def test_refusals(tuned, llm, tiny, tmp_path):
    first = tuned.requests[0]
    with pytest.raises(ValueError, match="enable_lora=True"):
        llm.generate(CONTEXT, lora_request=first)
    assert len(llm.score([SCORED] * 2, lora_request=[None, None])) == 2

    wide = save_adapter(tiny(), tmp_path / "wide", rank_pattern={"q_proj": 6})
    assert arguments_for_adapter(wide)["max_lora_rank"] == 6
    for request, message in [
        ([first], "2 sequences but lora_request has 1"),
        (first.path, "must be a LoRARequest"),
        (LoRARequest("lost", 1, tmp_path / "nowhere"), "nowhere"),
        (LoRARequest("whole", 1, tiny()), "adapter_config.json"),
        (LoRARequest("wide", 1, wide), "wide.*max_lora_rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            tuned.llm.score([SCORED] * 2, lora_request=request)
