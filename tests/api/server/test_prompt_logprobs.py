"""`prompt_logprobs` on both routes, against transformers."""

import json

import numpy as np
import pytest

from logitrt.api.logprobs import LogprobList
from logitrt.api.server import limits
from logitrt.api.server.serving.answers.prompt_logprobs import prompt_logprobs_json
from logitrt.api.server.serving.pieces import answer_bytes
from logitrt.plugins.logprobs.records import LogprobSpec, record_dtype
from support.checkpoints import VOCAB
from support.image_prompts import ImageReference, data_url
from support.reference import random_ids, reference
from support.templates import http_client
from support.vision_models import picture
from support.wire import assert_echo_matches, post, strict

USER = [{"role": "user", "content": 'Say "🦊"\n'}]


@pytest.fixture(scope="module")
def routes(llm):
    with http_client(llm) as client:
        yield client


@pytest.fixture(scope="module")
def processed(llm):
    with http_client(llm, logprobs_mode="processed", max_logprobs=100) as client:
        yield client


def assert_positions(positions, ids, rows, num_top):
    assert len(positions) == len(ids)
    assert positions[0] is None
    for position, token, row in zip(positions[1:], ids[1:], rows, strict=False):
        if position is None:
            continue
        best = np.argsort(-row)[:num_top].tolist()
        assert list(map(int, position)) == [token, *(other for other in best if other != token)]
        for key, entry in position.items():
            assert entry["logprob"] == pytest.approx(row[int(key)], abs=1e-3)
            assert (row > row[int(key)] + 1e-4).sum() < entry["rank"] <= (row > row[int(key)] - 1e-4).sum()


@pytest.mark.parametrize(("num_top", "max_tokens"), [(0, 1), (3, 0), (5, 4)])
def test_each_choice_has_its_prompts(routes, llm, tiny, num_top, max_tokens):
    prompts = [random_ids(12), [7], [5, *llm.generate([5]).outputs[0].token_ids]]
    answer = post(routes, "/v1/completions", prompt=prompts, n=2, max_tokens=max_tokens, prompt_logprobs=num_top)
    assert len(answer["choices"]) == 6
    spellings = llm.engine.model_info.vocabulary.spellings
    for choice in answer["choices"]:
        ids = prompts[choice["index"] // 2]
        assert choice["logprobs"] is None
        assert_positions(choice["prompt_logprobs"], ids, reference(tiny(), ids), num_top)
        for position in choice["prompt_logprobs"][1:]:
            assert all(entry["decoded_token"] == spellings[int(key)] for key, entry in position.items())


@pytest.mark.parametrize(("logprobs", "num_top"), [(1, 4), (4, 1)])
def test_echo_and_prompt_logprobs_each_keep_their_own_count(routes, tiny, logprobs, num_top):
    ids = random_ids(10)
    body = {"prompt": ids, "echo": True, "logprobs": logprobs, "max_tokens": 3, "temperature": 0}
    (choice,) = post(routes, "/v1/completions", prompt_logprobs=num_top, return_token_ids=True, **body)["choices"]
    (alone,) = post(routes, "/v1/completions", **body)["choices"]
    assert_echo_matches(tiny(), choice)
    assert_positions(choice["prompt_logprobs"], ids, reference(tiny(), ids), num_top)
    tops = [choice["logprobs"]["top_logprobs"][1:], alone["logprobs"]["top_logprobs"][1:]]
    assert list(map(list, tops[0])) == list(map(list, tops[1]))
    actual = [next(iter(position.values()))["logprob"] for position in choice["prompt_logprobs"][1:]]
    assert actual == choice["logprobs"]["token_logprobs"][1:10]
    assert alone["prompt_logprobs"] is None


def test_chat_has_them_once_at_the_top(routes, tiny):
    body = {"messages": USER, "n": 2, "max_tokens": 2, "return_token_ids": True, "return_tokens_as_token_ids": True}
    answer = post(routes, "/v1/chat/completions", prompt_logprobs=2, **body)
    ids = answer["prompt_token_ids"]
    assert_positions(answer["prompt_logprobs"], ids, reference(tiny(), ids), 2)
    assert answer["prompt_logprobs"][1][str(ids[1])]["decoded_token"] == f"token_id:{ids[1]}"
    assert not any("prompt_logprobs" in choice for choice in answer["choices"])


def test_an_images_own_positions_are_null(vision_checkpoint, open_llm):
    folder = vision_checkpoint("llava-next")
    image = picture(seed=1)
    parts = [{"type": "image_url", "image_url": {"url": data_url(image)}}, {"type": "text", "text": "Which river?"}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "return_token_ids": True}
    llm = open_llm(folder)
    with http_client(llm) as client:
        answer = post(client, "/v1/chat/completions", prompt_logprobs=2, **body)
        cut = post(client, "/v1/chat/completions", truncate_prompt_tokens=2, **body)
        refused = post(client, "/v1/chat/completions", 400, truncate_prompt_tokens=2, truncation_side="right", **body)
    ids = answer["prompt_token_ids"]
    image_id = llm.engine.model_info.manifest.spec.vision.image_token_id
    assert [position is None for position in answer["prompt_logprobs"][1:]] == [token == image_id for token in ids[1:]]
    assert_positions(answer["prompt_logprobs"], ids, ImageReference(folder).rows(ids, [image]), 2)
    assert cut["prompt_token_ids"] == ids[-2:]
    assert refused["error"]["param"] == "truncation_side"


def test_only_a_processed_server_applies_the_temperature(routes, processed, tiny):
    ids = random_ids(10)
    cases = [
        (processed, {"temperature": 0.5}, 0.5),
        (processed, {"temperature": 0.5, "top_k": 1, "logprobs": 0}, 0.5),
        (processed, {"temperature": 0}, 1),
        (processed, {"temperature": 0.5, "logprobs_mode": "raw"}, 1),
        (routes, {"temperature": 0.5}, 1),
        (routes, {"temperature": 0.5, "logprobs_mode": "processed"}, 1),
    ]
    for client, fields, temperature in cases:
        (choice,) = post(client, "/v1/completions", prompt=ids, max_tokens=1, prompt_logprobs=3, **fields)["choices"]
        assert_positions(choice["prompt_logprobs"], ids, reference(tiny(), ids, temperature), 3)
        if "logprobs" in fields:  # top_k leaves the sampled token certain, so processed is the default there too
            assert choice["logprobs"]["token_logprobs"] == [0]


def test_what_cannot_be_answered_is_refused_by_name(routes, processed, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROMPT_LOGPROBS", 1000)
    cases = [
        (routes, {"prompt_logprobs": 0, "stream": True}, "streamed"),
        (routes, {"prompt_logprobs": -2}, "-1"),
        (routes, {"prompt_logprobs": VOCAB + 1}, "vocabulary"),
        (routes, {"prompt_logprobs": 100, "n": 5}, "1,000"),
        (processed, {"prompt_logprobs": 101}, "--max-logprobs"),
        (processed, {"prompt_logprobs": -1}, "--max-logprobs"),
    ]
    for client, fields, cause in cases:
        message = post(client, "/v1/completions", 400, prompt=[5, 6], **fields)["error"]["message"]
        assert "prompt_logprobs" in message
        assert cause in message


def test_a_teachers_batch_is_not_held_to_the_limits_of_a_whole_answer(routes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE_VALUES", 1000)
    monkeypatch.setattr(limits, "MAX_RESPONSE_BYTES", 100_000)
    prompts = [random_ids(150, seed) for seed in range(2)]
    response = routes.http.post("/v1/completions", json={"prompt": prompts, "max_tokens": 1, "prompt_logprobs": 100})
    assert len(response.content) > 2 * 2**20
    for choice, ids in zip(strict(response.text)["choices"], prompts, strict=True):
        assert [int(next(iter(position))) for position in choice["prompt_logprobs"][1:]] == ids[1:]


def test_ties_impossible_tokens_and_awkward_spellings():
    records = np.zeros(2, record_dtype(LogprobSpec(top=4), 6))
    records["top_ids"] = [3, 1, 0, 2]
    records["top_logprobs"] = [-1e-7, -2.5, -2.5, -np.inf]
    records["token"] = [0, 2]
    records["logprob"] = [-2.5, -np.inf]
    records["rank"] = [2, 4]
    spellings = ['"%s', "\\\n", "\u2028é", "\0"]
    value = prompt_logprobs_json(LogprobList([[None], records], 4, None), 4, spellings)
    _, *positions = json.loads(answer_bytes(value))
    tiny_value = float(np.float32(-1e-7))
    assert [[(key, *entry.values()) for key, entry in position.items()] for position in positions] == [
        [("0", -2.5, 2, '"%s'), ("3", tiny_value, 1, "\0"), ("1", -2.5, 2, "\\\n")],
        [("2", -9999, 4, "\u2028é"), ("3", tiny_value, 1, "\0"), ("1", -2.5, 2, "\\\n"), ("0", -2.5, 2, '"%s')],
    ]
