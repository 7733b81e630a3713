"""Images over HTTP, against transformers."""

import asyncio
import base64
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import openai
import pytest

from logitrt.api.server import limits
from logitrt.api.server.admission.images import ImageAdmission
from support.image_prompts import ImageReference, data_url, file_of, message
from support.vision_models import picture, save_vision_checkpoint

A = picture(seed=1)
B = picture(20, 44, seed=2)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    from benchmarks.server import serving

    folder = save_vision_checkpoint(tmp_path_factory.mktemp("llava"), "llava-next")
    with serving(folder, "--backend", "onnxruntime", "--served-model-name", "tiny", "--max-num-tokens", 48) as server:
        server.reference = ImageReference(folder)
        yield server
        assert server.wait_until_idle() == 0
        assert "Traceback" not in server.log.read_text()


def asking(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "Which river?"}]}]


def chat_ids(served, *images):
    return served.reference.chat_ids([message("user", *images, "Which river?")])


def answer_to(server, route, body, status=200):
    response = server.http.post(route, json=body)
    assert response.status_code == status, response.text
    return response.json()


def assert_score(served, fields, ids, images):
    start = len(ids) - len(fields["token_ids"])
    assert fields["token_ids"] == ids[start:]
    rows = served.reference.rows(ids, images)[start - 1 : -1]
    assert fields["logprobs"] == pytest.approx(rows[range(len(rows)), ids[start:]], abs=1e-3)


@pytest.mark.parametrize("images", [[A], [B], [B, A], []], ids=["a", "b", "two", "none"])
def test_chat_with_the_openai_client(served, images):
    messages = asking(*map(data_url, images))
    ids = chat_ids(served, *images)
    options = {"max_tokens": 5, "temperature": 0, "logprobs": True, "extra_body": {"return_token_ids": True}}
    with openai.OpenAI(base_url=served.url + "/v1", api_key="none") as client:
        reply = client.chat.completions.create(model="tiny", messages=messages, **options)
        chunks = list(client.chat.completions.create(model="tiny", messages=messages, stream=True, **options))
    assert reply.prompt_token_ids == ids
    assert reply.usage.prompt_tokens == len(ids)
    (choice,) = reply.choices
    logprobs = [entry.logprob for entry in choice.logprobs.content]
    assert_score(served, {"token_ids": choice.token_ids, "logprobs": logprobs}, ids + choice.token_ids, images)
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == choice.token_ids
    assert answer_to(served, "/tokenize", {"messages": messages})["tokens"] == ids


def test_scoring_routes(served):
    reference = served.reference
    prompt = "<image>\nThe river"
    contexts = [{"prompt": prompt, "images": [data_url(image)]} for image in (A, B)]
    scores = answer_to(served, "/v1/score", {"context": contexts, "sequences": [" is wide"] * 2})["data"]
    for score, image in zip(scores, (A, B), strict=True):
        assert_score(served, score, reference.ids(prompt + " is wide", [image]), [image])

    choice = answer_to(served, "/v1/choose", {"context": contexts[1], "choices": [" is", " was"]})
    for score, word in zip(choice["scores"], (" is", " was"), strict=True):
        assert_score(served, score, reference.ids(prompt + word, [B]), [B])

    choice = answer_to(served, "/v1/choose", {"context": {"messages": asking(data_url(A))}, "choices": [[7], [8, 9]]})
    assert_score(served, choice["scores"][1], [*chat_ids(served, A), 8, 9], [A])

    reply = message("assistant", "The wide one")
    (chat,) = answer_to(served, "/v1/score", {"messages": [*asking(data_url(A)), reply]})["data"]
    ids = reference.chat_ids([message("user", A, "Which river?"), reply], add_generation_prompt=False)
    assert_score(served, chat["turns"][0], ids, [A])


def test_a_photograph_is_not_counted_as_text(served):
    large = picture(1200, 1000)
    assert len(data_url(large)) > limits.MAX_CONVERSATION_TEXTS * limits.MAX_TEXT_CHARACTERS
    reply = answer_to(served, "/v1/chat/completions", {"messages": asking(data_url(large)), "max_tokens": 1})
    assert reply["usage"]["prompt_tokens"] == len(chat_ids(served, large))


def requests_with(url):
    """Every place in which a client can give an image."""
    for key in ("image", "url", "path"):
        yield "/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image", key: url}]}]}
    yield "/v1/chat/completions", {"messages": asking(url)}
    yield "/tokenize", {"messages": asking(url)}
    yield "/v1/score", {"messages": [*asking(url), message("assistant", "a")]}
    yield "/v1/score", {"context": {"prompt": "<image>", "images": [url]}, "sequences": "a"}
    yield "/v1/choose", {"context": [{"messages": asking(url)}], "choices": ["a", "b"]}


def test_it_reads_no_file_and_fetches_no_url(served, tmp_path):
    A.save(tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        own_url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in (str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri(), own_url):
            for route, body in requests_with(url):
                assert "data: URL" in answer_to(served, route, body, 400)["error"]["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_bad_images(served, server):
    cut = "data:image/png;base64," + base64.b64encode(file_of(A)[:200]).decode()
    for url, cause in {cut: "truncated", "data:image/png;base64,AAAA": "format is unknown"}.items():
        for route, body in requests_with(url):
            assert cause in answer_to(served, route, body, 400)["error"]["message"]
    for route, body in requests_with(data_url(A)):
        assert "only text" in answer_to(server, route, body, 400)["error"]["message"]

    body = {"context": {"prompt": "<image><image>", "images": [data_url(A)]}, "sequences": "a"}
    assert "1 image but 2 placeholders" in answer_to(served, "/v1/score", body, 400)["error"]["message"]
    error = answer_to(served, "/v1/completions", {"prompt": "<image>"}, 400)["error"]
    assert "0 images but 1 placeholder" in error["message"]


def test_too_many_images_are_refused_unread(served):
    urls = [f"data:image/png;base64,{number}" for number in range(limits.MAX_IMAGES + 1)]
    contexts = [{"prompt": "<image>", "images": [url]} for url in urls]
    for route, body in [
        ("/v1/chat/completions", {"messages": asking(*urls)}),
        ("/tokenize", {"messages": asking(*urls)}),
        ("/v1/choose", {"context": contexts, "choices": ["a", "b"]}),
        ("/v1/score", {"messages": [[*asking(url), message("assistant", "a")] for url in urls]}),
    ]:
        assert "number of different images" in answer_to(served, route, body, 400)["error"]["message"]
    same = [{"prompt": "<image>", "images": [data_url(A)]}] * len(urls)
    probs = [
        each["probs"] for each in answer_to(served, "/v1/choose", {"context": same, "choices": ["a", "b"]})["data"]
    ]
    np.testing.assert_allclose(probs, [probs[0]] * len(urls), atol=1e-5)


def test_requests_wait_for_room():
    half = limits.MAX_HELD_IMAGE_BYTES // 2

    async def scenario():
        admission = ImageAdmission()
        cleanups = [ExitStack() for _ in range(4)]
        prepared = []

        def prepare(number, digest):
            def make_job():
                prepared.append(number)
                return SimpleNamespace(image_sizes={digest: half})

            return admission.prepare(make_job, cleanups[number])

        for number, digest in enumerate([b"a", b"a", b"b"]):  # a shared image counts once
            await asyncio.wait_for(prepare(number, digest), 10)
        waiting = asyncio.create_task(prepare(3, b"c"))
        cleanups[0].close()
        await asyncio.sleep(0.05)
        assert prepared == [0, 1, 2]
        cleanups[1].close()
        await asyncio.wait_for(waiting, 10)
        assert prepared == [0, 1, 2, 3]

    asyncio.run(scenario())
