"""The `openai` package and lm-eval, unchanged, against a real server with a real model."""

import numpy as np
import openai
import pytest

from benchmarks.lm_eval_tasks import evaluate, make_task, through_server, through_transformers
from benchmarks.server import serving
from support.checkpoints import SMOL
from support.reference import reference
from support.wire import post


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, "--dtype", "float32") as running:
        yield running


@pytest.fixture(scope="module")
def peer():
    return through_transformers(SMOL, SMOL, dtype="float32", device="cpu", batch_size=4, max_length=400)


def test_temperature_0_gives_real_values(server):
    body = {"prompt": "1 + 1 =", "max_tokens": 5, "logprobs": 5, "temperature": 0, "top_p": 1}
    choice = post(server, "/v1/completions", **body)["choices"][0]
    logprobs, ids = choice["logprobs"], post(server, "/tokenize", prompt="1 + 1 =")["tokens"]
    for token, value, top in zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True):
        row = reference(SMOL, ids)[-1]
        best = np.argsort(-row)[:5].tolist()
        assert list(top) == [post(server, "/detokenize", tokens=[each])["prompt"] for each in best]
        assert list(top.values()) == pytest.approx(row[best], abs=1e-3) and next(iter(top.items())) == (token, value)
        ids.append(best[0])
    assert "".join(logprobs["tokens"]) == choice["text"]
    assert logprobs["text_offset"] == [7 + len("".join(logprobs["tokens"][:i])) for i in range(5)]


def test_the_openai_package(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOL).id] == [SMOL]
    asked = {"model": SMOL, "prompt": "Hi 🦊", "max_tokens": 6, "logprobs": 2, "seed": 1, "echo": True}
    plain = client.completions.create(**asked).choices[0]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == plain.text
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == plain.logprobs.tokens

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    asked = {"model": SMOL, "messages": messages, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    chat = client.chat.completions.create(**asked)
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert "Paris" in chat.choices[0].message.content == streamed.choices[0].message.content
    assert [e.token for e in chat.choices[0].logprobs.content] == [
        e.token for e in streamed.choices[0].logprobs.content
    ]
    assert chat.choices[0].finish_reason == "stop" and streamed.usage.prompt_tokens_details.cached_tokens > 0
    with pytest.raises(openai.BadRequestError, match="presence_penalty"):
        client.chat.completions.create(**asked, presence_penalty=1e12)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="a")


def test_lm_eval_multiple_choice_matches_hf_and_computes_shared_text_once(server, peer, tmp_path):
    task, ours = make_task("choice", tmp_path, 4, shots=5), through_server(server.url, SMOL, SMOL, batch_size=3)
    before = server.metric("computed_tokens_total")
    samples = evaluate(ours, task)
    computed = server.metric("computed_tokens_total") - before
    requests = [ours.tok_encode("".join(pair)) for sample in samples for pair in sample["arguments"]]
    assert len(requests) == 16
    assert computed <= 1.2 * len({tuple(ids[:end]) for ids in requests for end in range(1, len(ids) + 1)})
    for sample, expected in zip(samples, evaluate(peer, task), strict=True):
        np.testing.assert_allclose(sample["filtered_resps"], expected["filtered_resps"], atol=1e-3)
        assert sample["acc"] == expected["acc"]


def test_lm_eval_rolling_perplexity_matches_hf(server, peer, tmp_path, monkeypatch):
    task, ours = make_task("rolling", tmp_path, 2), through_server(server.url, SMOL, SMOL, max_length=50)
    # lm-eval's client keeps two positions of its max_length spare, so this gives both the same windows.
    monkeypatch.setattr(peer, "_max_length", 48)
    results = [[sample["filtered_resps"][0] for sample in evaluate(model, task)] for model in (ours, peer)]
    # Each is a sum of about 100 logprobs, and torch's fp32 log-softmax reads each about 1e-5 too high.
    assert results[0] == pytest.approx(results[1], abs=100 * 3e-5) and len(results[0]) == 2


def test_lm_eval_generation_matches_hf(server, peer, tmp_path):
    task, ours = make_task("writing", tmp_path, 4, shots=1), through_server(server.url, SMOL, SMOL, num_concurrent=2)
    results = [[sample["filtered_resps"][0] for sample in evaluate(model, task)] for model in (ours, peer)]
    assert results[0] == results[1] and all(results[0])
