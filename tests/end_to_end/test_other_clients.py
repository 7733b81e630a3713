"""TRL, inspect-ai, guidellm and lm-eval's remote tokenizer, each against a real server on loopback.

Only lm-eval is in the `dev` extra. The test of a client that is not installed is skipped.
"""

import json
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.lm_eval_tasks import evaluate, make_task, through_transformers
from benchmarks.server import serving
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.reference import random_ids, reference
from support.wire import post

KEY = "s3cret"


@pytest.fixture(scope="module")
def server(tiny):
    flags = ["--served-model-name", "tiny", "--backend", "onnxruntime", "--api-key", KEY, "--allow-weight-updates"]
    flags += ["--enable-lora", "--logprobs-mode", "processed_logprobs", "--enable-tokenizer-info-endpoint"]
    with serving(tiny(), *flags) as running:
        running.http.headers["authorization"] = f"Bearer {KEY}"
        running.url_with_key = running.url.replace("//", f"//trainer:{KEY}@")
        yield running
        assert "Traceback" not in running.log.read_text()


@pytest.fixture(autouse=True)
def _only_our_server(monkeypatch, tmp_path):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "TRL_EXPERIMENTAL_SILENCE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_lm_eval_with_its_remote_tokenizer(server, tiny, tmp_path, monkeypatch):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    monkeypatch.setenv("OPENAI_API_KEY", KEY)  # for completions; `auth_token` is only for the tokenizer
    ours = LocalCompletionsAPI(model="tiny", base_url=f"{server.url}/v1/completions", auth_token=KEY)
    assert ours.tokenizer_backend == "remote"
    peer = through_transformers(str(tiny()), str(tiny()), dtype="float32", device="cpu")
    task = make_task("choice", tmp_path, 2)
    results = [[sample["filtered_resps"] for sample in evaluate(model, task)] for model in (ours, peer)]
    assert np.shape(results[0]) == (2, 4, 2)
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.fixture
def trl_client(server, monkeypatch):
    module = pytest.importorskip("trl.generation.vllm_client")
    # The client demands the vllm package, which it uses only to send weights over NCCL.
    monkeypatch.setattr(module, "is_vllm_available", lambda: True)
    return module.VLLMClient(base_url=server.url_with_key)


@pytest.mark.long
def test_trl_reads_a_teacher(trl_client, tiny):
    sequences = [random_ids(30, seed=1), random_ids(19, seed=2)]
    answer = trl_client.get_sequence_logprobs(sequences, [4, 9], temperature=2.0)
    for index, (ids, start) in enumerate(zip(sequences, [4, 9], strict=True)):
        rows = reference(tiny(), ids, temperature=2.0)[start - 1 : -1]
        np.testing.assert_allclose(answer["logprobs"][index], -np.sort(-rows)[:, :100], atol=1e-3)
        listed = np.take_along_axis(rows, np.array(answer["logprob_token_ids"][index]), axis=1)
        np.testing.assert_allclose(answer["logprobs"][index], listed, atol=1e-3)
        actual = rows[range(len(rows)), ids[start:]]
        np.testing.assert_allclose(np.ravel(answer["actual_logprobs"][index]), actual, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("route", ["completions", "chat", "tokens", "tokens, newer form"])
def test_trl_generates(trl_client, tiny, monkeypatch, route):
    settings = {"n": 2, "temperature": 0.7, "max_tokens": 5}
    prompts = [random_ids(6, seed=1), random_ids(9, seed=2)]
    if route == "chat":
        answer = trl_client.chat([[{"role": "user", "content": text}] for text in ("Hi", "Why?")], **settings)
    else:
        monkeypatch.setattr("trl.generation.vllm_client._HAS_GENERATE_LOGPROBS", "newer" in route)
        answer = trl_client.generate(prompts, None if route == "completions" else [None, None], **settings)
    assert len(answer["completion_ids"]) == 4
    for index, ids in enumerate(answer["completion_ids"]):
        prompt = answer["prompt_ids"][index // 2]
        rows = reference(tiny(), prompt + ids, temperature=0.7)[len(prompt) - 1 : -1]
        assert answer["logprob_token_ids"][index] == [[token] for token in ids]
        np.testing.assert_allclose(np.ravel(answer["logprobs"][index]), rows[range(len(ids)), ids], atol=1e-3)
    trl_client.reset_prefix_cache()


@pytest.mark.long
def test_trl_publishes_adapters_as_asynchronous_grpo_does(server, tiny, tmp_path):
    client = pytest.importorskip("trl.generation.async_vllm_client").AsyncVLLMClient(server.url_with_key)
    client.wait_for_server_ready()
    assert client.get_dtype() == "torch.float32" and client.get_max_model_len() > 0
    info = client.get_server_info()
    assert info["lora_config"] == {"max_loras": 8, "max_lora_rank": 64}
    assert info["model_config"]["logprobs_mode"] == "processed_logprobs"
    ids = random_ids(8)
    for version in (1, 2):
        folder = save_adapter(tiny(), tmp_path / str(version), seed=version)
        client.pause()
        client.load_lora_adapter(f"policy-v{version}", str(folder))
        client.resume()
        client.unload_lora_adapter(f"policy-v{version - 1}")
        score = post(server, "/v1/score", model=f"policy-v{version}", sequences=ids[1:], context=ids[:1])["data"][0]
        rows = peft_logprobs(peft_model(tiny(), folder), ids)
        assert score["logprobs"] == pytest.approx(rows[range(7), ids[1:]], abs=1e-3)
    post(server, "/v1/score", 404, model="policy-v1", sequences=ids)


@pytest.mark.long
@pytest.mark.parametrize("has_adapter", [False, True])
def test_inspect_ai_measures_perplexity(server, tiny, tmp_path, has_adapter):
    inspect_ai = pytest.importorskip("inspect_ai")
    from inspect_ai.dataset import Sample
    from inspect_ai.model import get_model
    from inspect_ai.scorer import perplexity

    adapter = save_adapter(tiny(), tmp_path / "adapter")
    # Given an adapter's folder, inspect-ai loads it into the server.
    name = f"vllm/tiny:{adapter}" if has_adapter else "vllm/tiny"
    model = get_model(name, base_url=f"{server.url}/v1", api_key=KEY)
    task = inspect_ai.Task(dataset=[Sample("Is it so?"), Sample("word " * 2000)], scorer=perplexity())
    settings = {"max_tokens": 3, "prompt_logprobs": 1, "logprobs": True, "top_logprobs": 2, "max_retries": 0}
    (log,) = inspect_ai.eval(task, model, log_dir=str(tmp_path), display="none", fail_on_error=False, **settings)
    short, overlong = log.samples
    assert log.status == "success" and short.error is None
    assert overlong.output.stop_reason == "model_length"
    ids = post(server, "/tokenize", messages=[{"role": "user", "content": "Is it so?"}])["tokens"]
    rows = peft_logprobs(peft_model(tiny(), adapter), ids) if has_adapter else reference(tiny(), ids)
    expected = -rows[range(len(ids) - 1), ids[1:]].mean()
    assert short.scores["perplexity"].value == pytest.approx(expected, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_runs_a_benchmark(server, tiny, tmp_path, route):
    pytest.importorskip("guidellm")
    command = [sys.executable, "-m", "guidellm", "run", "--disable-console-interactive"]
    command += ["--backend", f"kind=openai_http,target={server.url},api_key={KEY},request_format={route}"]
    command += ["--tokenizer", f"kind=huggingface_auto,model={tiny()}", "--profile", "kind=concurrent,streams=2"]
    command += ["--data", "kind=synthetic_text,prompt_tokens=20,output_tokens=7"]
    command += ["--constraint", "kind=max_requests,count=6", "--output", "kind=json,path=report.json"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"] and len(requests["successful"]) == 6
    assert {request["output_tokens"] for request in requests["successful"]} == {7}
