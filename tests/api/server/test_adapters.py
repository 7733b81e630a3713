"""LoRA adapters as a request's `model`, and the flags that are applied when the server starts."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from benchmarks.server import serving
from logitrt import LLM
from logitrt.api.server import limits
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.settings import ServerSettings
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.reference import random_ids, reference
from support.templates import http_client
from support.wire import post, wait_for

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
IDS = random_ids(40)


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return cache(lambda seed, **config: save_adapter(tiny(), tmp_path_factory.mktemp("adapter"), seed, **config))


@pytest.fixture(scope="module")
def expected(tiny):
    """The logprobs of ids[1:], with the adapter in that folder, or with none."""
    models = cache(lambda folder: peft_model(tiny(), folder))

    def expected(folder, ids):
        rows = peft_logprobs(models(folder), ids) if folder else reference(tiny(), ids)
        return pytest.approx(rows[range(len(ids) - 1), ids[1:]], abs=1e-3)

    return expected


@pytest.fixture(scope="module")
def lora_llm(tiny):
    with LLM(tiny(), backend="onnxruntime", enable_lora=True, max_loras=2, max_lora_rank=8) as llm:
        yield llm


@pytest.fixture
def own(lora_llm):
    with http_client(lora_llm, api_key="k", allow_weight_updates=True) as server:
        server.http.headers["authorization"] = "Bearer k"
        yield server


def names(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"]]


def scored(server, name):
    answer = post(server, "/v1/score", model=name, context=IDS[:1], sequences=IDS[1:])
    assert answer["model"] == name
    return answer["data"][0]["logprobs"]


def echoed(server, name):
    """The ids and logprobs of a prompt and its completion."""
    fields = {"echo": True, "logprobs": 0, "return_token_ids": True, "max_tokens": 4}
    answer = post(server, "/v1/completions", model=name, prompt=IDS, **fields)
    assert answer["model"] == name
    (choice,) = answer["choices"]
    return IDS + choice["token_ids"], choice["logprobs"]["token_logprobs"][1:]


def test_every_route_takes_an_adapter(own, tiny, adapter, expected):
    folder = adapter(1)
    post(own, LOAD, lora_name="team/a", lora_path=str(folder))
    card = own.http.get("/v1/models/team/a").json()
    assert names(own) == ["tiny", "team/a"] and (card["parent"], card["root"]) == ("tiny", str(folder))
    assert scored(own, "team/a") == expected(folder, IDS) != scored(own, "tiny")
    ids, logprobs = echoed(own, "team/a")
    assert logprobs == expected(folder, ids)

    answer = post(own, "/v1/choose", model="team/a", context=IDS[:1], choices=[IDS[1:]])
    assert answer["model"] == "team/a" and answer["scores"][0]["logprobs"] == expected(folder, IDS)

    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    (turn,) = post(own, "/v1/score", model="team/a", messages=messages)["data"][0]["turns"]
    rows = peft_logprobs(peft_model(tiny(), folder), turn["context_token_ids"] + turn["token_ids"])
    rows = rows[len(turn["context_token_ids"]) - 1 :]
    assert turn["logprobs"] == pytest.approx(rows[range(len(rows) - 1), turn["token_ids"]], abs=1e-3)

    params = {"max_tokens": 3, "logprobs": 0}
    answer = post(own, "/inference/v1/generate", model="team/a", token_ids=IDS[:1], sampling_params=params)
    (choice,) = answer["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    assert logprobs == expected(folder, IDS[:1] + choice["token_ids"])

    post(own, UNLOAD, lora_name="team/a")
    assert names(own) == ["tiny"] and own.http.get("/v1/models/team/a").status_code == 404
    assert post(own, "/v1/completions", 404, model="team/a", prompt=IDS)["error"]["code"] == "model_not_found"


def test_requests_under_way_keep_their_adapters(own, lora_llm, adapter, expected, tmp_path):
    """There are more adapters than one step holds."""
    folders = {"tiny": None, "a": adapter(1), "b": adapter(2), "c": adapter(3)}
    for name in "abc":
        post(own, LOAD, lora_name=name, lora_path=str(shutil.copytree(folders[name], tmp_path / name)))
    post(own, "/pause", mode="keep")
    with ThreadPoolExecutor(4) as pool:
        try:
            answers = {name: pool.submit(echoed, own, name) for name in folders}
            wait_for(lambda: lora_llm.engine.load.num_sequences == 4)
            post(own, UNLOAD, lora_name="a")
            post(own, LOAD, lora_name="b", lora_path=str(adapter(1)), load_inplace=True)
            shutil.rmtree(tmp_path / "c")
        finally:
            post(own, "/resume")
    for name, answer in answers.items():
        ids, logprobs = answer.result()
        assert logprobs == expected(folders[name], ids), name
    assert scored(own, "b") == expected(adapter(1), IDS)
    assert scored(own, "c") == expected(adapter(3), IDS)


def test_new_weights_at_an_old_name_and_path(own, adapter, expected, tmp_path):
    body = {"lora_name": "a", "lora_path": str(tmp_path)}
    shutil.copytree(adapter(1), tmp_path, dirs_exist_ok=True)
    post(own, LOAD, **body)
    shutil.copytree(adapter(2), tmp_path, dirs_exist_ok=True)
    assert "load_inplace" in post(own, LOAD, 400, **body)["error"]["message"]
    assert scored(own, "a") == expected(adapter(1), IDS)
    post(own, "/load_lora_adapter", **body)
    assert scored(own, "a") == expected(adapter(2), IDS)

    (tmp_path / "adapter_model.safetensors").write_bytes(b"cut short")
    post(own, "/load_lora_adapter", 400, **body)
    assert scored(own, "a") == expected(adapter(2), IDS)


def test_refusals(own, adapter, tmp_path, monkeypatch):
    def refusal(path, status, **body):
        return post(own, path, status, **body)["error"]["message"]

    good = str(adapter(1))
    assert "no folder" in refusal(LOAD, 404, lora_name="a", lora_path=str(tmp_path / "missing"))
    assert "adapter_config.json" in refusal(LOAD, 400, lora_name="a", lora_path=str(tmp_path))
    assert "cannot be loaded" in refusal(LOAD, 400, lora_name="a", lora_path="/" + "x" * 4000)
    assert "max_lora_rank" in refusal(LOAD, 400, lora_name="a", lora_path=str(adapter(1, r=16)))
    assert "the model itself" in refusal(LOAD, 400, lora_name="tiny", lora_path=good)
    assert "lora_name" in refusal(LOAD, 400, lora_name="", lora_path=good)
    assert "no adapter" in refusal(UNLOAD, 404, lora_name="tiny")
    assert names(own) == ["tiny"]

    monkeypatch.setattr(limits, "MAX_LOADED_ADAPTERS", 2)
    with ThreadPoolExecutor(5) as pool:
        loads = pool.map(lambda name: own.http.post(LOAD, json={"lora_name": name, "lora_path": good}), "abcde")
        assert sorted(response.status_code for response in loads) == [200, 200, 400, 400, 400]
    loaded = names(own)[1]
    post(own, LOAD, lora_name=loaded, lora_path=good, load_inplace=True)
    assert "whole server" in refusal("/update_weights", 400, model=loaded, weight_dir=good)


def test_without_the_flag(llm, adapter):
    with http_client(llm, api_key="k", allow_weight_updates=True) as server:
        server.http.headers["authorization"] = "Bearer k"
        assert "--enable-lora" in post(server, LOAD, 400, lora_name="a", lora_path=str(adapter(1)))["error"]["message"]
        assert server.http.get("/server_info").json()["vllm_config"]["lora_config"] is None


def test_a_server_started_with_vllms_flags(tiny, adapter, expected, tmp_path):
    (tmp_path / "template.jinja").write_text("{{ greeting }} {{ messages[0].content }}")
    flags = ["--served_model_name", "first", "second", "--backend", "onnxruntime", "--max-model-len", 64]
    flags += ["--enable-lora", "--lora-modules", f"a={adapter(1)}", f"b={adapter(2)}", "--enforce-eager"]
    flags += ["--chat-template", tmp_path / "template.jinja", "--default-chat-template-kwargs", '{"greeting": "Hi"}']
    with serving(tiny(), *flags) as server:
        assert names(server) == ["first", "second", "a", "b"]
        assert server.http.get("/v1/models/b").json()["max_model_len"] == 64
        assert [server.metric(name) for name in ("loaded_adapters", "paused", "sleeping")] == [2, 0, 0]
        assert scored(server, "a") == expected(adapter(1), IDS)
        assert scored(server, "b") == expected(adapter(2), IDS)
        assert post(server, "/v1/completions", model="second", prompt=IDS, max_tokens=1)["model"] == "first"

        chat = {"messages": [{"role": "user", "content": "you"}]}
        for fields, text in [(chat, "Hi you"), (chat | {"chat_template_kwargs": {"greeting": "Bye"}}, "Bye you")]:
            ids = post(server, "/tokenize", prompt=text, add_special_tokens=False)["tokens"]
            assert post(server, "/tokenize", **fields)["tokens"] == ids
            assert post(server, "/v1/score", context=[fields], sequences=[[5]])["data"][0]["context_token_ids"] == ids


def test_what_cannot_be_loaded_stops_the_start(lora_llm, tmp_path):
    for setting, message in [
        ({"chat_template": "{% if %}"}, "--chat-template is not valid Jinja"),
        ({"lora_modules": {"a": str(tmp_path)}}, "--lora-modules cannot load 'a'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ServedModel(lora_llm.engine, ServerSettings(served_model_names=("tiny",), **setting))


def test_the_image_processor_is_loaded_before_the_first_request(vision_checkpoint):
    with LLM(vision_checkpoint("llava"), backend="onnxruntime") as llm:
        preprocessor = llm.engine.model_info.image_preprocessor
        assert preprocessor._processor is None
        ServedModel(llm.engine, ServerSettings(served_model_names=("tiny",))).warm_up()
        assert preprocessor._processor is not None
