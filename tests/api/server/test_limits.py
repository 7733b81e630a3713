"""A request past a limit is refused before the work is done, and large work within the limits comes in pieces."""

import asyncio
import json
import random
import threading
import tracemalloc

import pytest

from logitrt import LLM, SamplingParams
from logitrt.api.generation import resolved_params, tool_parser
from logitrt.api.generation.stop_strings import StopStrings
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs.tokenizer import Tokenizer
from logitrt.api.scoring import output_processor
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol import json_size
from logitrt.api.server.protocol.generation import CompletionRequest
from logitrt.api.server.protocol.parsing import parse_request
from logitrt.api.server.serving import pieces
from logitrt.utils.cancellation import run_in_thread
from support import checkpoints
from support.templates import http_client
from support.wire import events, post

LONG_TOKEN = "Z" * 512
USER = {"role": "user", "content": "a"}
PING = {"type": "function", "function": {"name": "ping"}}


def with_long_token():
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens([LONG_TOKEN])
    return tokenizer


@pytest.fixture(scope="module")
def llm(tiny):

    with LLM(tiny(tokenizer=with_long_token), backend="onnxruntime") as opened:
        yield opened


@pytest.fixture(scope="module")
def routes(llm):
    with http_client(llm) as client:
        yield client


@pytest.fixture
def long_id(llm):
    return llm.tokenizer.convert_tokens_to_ids(LONG_TOKEN)


def count_calls(monkeypatch, owner, name):
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs))
    return calls


def refusal(routes, path, **body):
    error = post(routes, path, 400, **body)["error"]
    assert error["code"] == "limit_exceeded"
    return error["message"]


def test_long_tokens_are_counted_before_they_become_text(routes, long_id, monkeypatch):
    assert post(routes, "/detokenize", tokens=[long_id] * 3)["prompt"] == LONG_TOKEN * 3
    decodes = count_calls(monkeypatch, Tokenizer, "decode")
    assert "number of values" in refusal(routes, "/detokenize", tokens=[long_id] * 4_000_000)
    assert "51,200,000" in refusal(routes, "/detokenize", tokens=[long_id] * 100_000)
    assert "echoed text" in refusal(routes, "/v1/completions", prompt=[[long_id] * 300] * 2, n=128, echo=True)
    assert not decodes


def test_refusals_that_need_no_tokenising_or_rendering(routes, llm, monkeypatch):
    encodes = count_calls(monkeypatch, Tokenizer, "_encode_batch")
    renders = count_calls(monkeypatch, llm.tokenizer, "apply_chat_template")
    assert "in bytes" in refusal(routes, "/tokenize", prompt="a b " * 2_000_000)
    assert "no break" in refusal(routes, "/tokenize", prompt="a" * 2_000_000)
    assert "length of a text" in refusal(routes, "/v1/score", sequences="a" * 2_000_000)
    bad = ["x" * 1000] * 10
    assert "times the size" in refusal(routes, "/v1/completions", prompt=["a"] * 1000, bad=bad)

    chat = "/v1/chat/completions"
    assert "parts" in refusal(routes, chat, messages=[USER | {"content": [{"type": "text", "text": "a"}] * 20_000}])
    assert "length of messages" in refusal(routes, chat, messages=[USER | {"content": "a" * 5000}] * 1000)
    assert "length of messages" in refusal(routes, chat, messages=[USER], chat_template_kwargs={"a": "a" * 5_000_000})
    for arguments, measure in (("[" * 900, "nesting"), ("[]," * 600_000, "arguments of tool calls")):
        call = {"function": {"name": "ping", "arguments": arguments}}
        assert measure in refusal(routes, chat, messages=[USER, {"role": "assistant", "tool_calls": [call]}])
    assert not encodes and not renders


@pytest.mark.parametrize("value", [b"[],", b"{},", b'"",', b"1,"])
def test_a_body_of_tiny_values_is_refused_before_it_is_parsed(value):
    body = b'{"prompt": "a", "user": [' + value * (30_000_000 // len(value)) + b"1]}"
    tracemalloc.start()
    try:
        with pytest.raises(ApiError) as raised:
            parse_request(CompletionRequest, body)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert raised.value.body["error"]["code"] == "limit_exceeded" and peak < 10_000_000


def test_a_large_body_is_read_as_a_small_one_is():
    fields = {"prompt": [[5, 70_000] * 40_000], "temperature": 0.5, "logit_bias": {"7": -1e-3}, "seed": -3}
    assert parse_request(CompletionRequest, json.dumps(fields).encode()) == CompletionRequest(**fields)
    unknown = {"prompt": "a", "stream_options": {f"x{index}": 1 for index in range(1000)}}
    with pytest.raises(ApiError) as raised:
        parse_request(CompletionRequest, json.dumps(unknown).encode())
    assert "stream_options (x0): Extra inputs" in raised.value.body["error"]["message"]


def test_json_is_measured_exactly_wherever_it_is_cut(monkeypatch):
    rng = random.Random(0)

    def make(depth):
        """A value, and how many strings and lists it holds."""
        if not depth or rng.random() < 0.3:
            return "".join(rng.choices('\\\\"[{,é', k=rng.randint(0, 6))), 1
        items = [make(depth - 1) for _ in range(rng.randint(0, 4))]
        return [value for value, _ in items], 1 + sum(count for _, count in items)

    for _ in range(300):
        value, count = make(4)
        data = json.dumps(value, ensure_ascii=False).encode()
        monkeypatch.setattr(json_size, "_PIECE_BYTES", rng.randint(1, 9))
        monkeypatch.setattr(limits, "MAX_JSON_OBJECTS", count)
        json_size.JsonSize("it", 10**6).add(data)
        monkeypatch.setattr(limits, "MAX_JSON_OBJECTS", count - 1)
        with pytest.raises(ApiError):
            json_size.JsonSize("it", 10**6).add(data)


@pytest.mark.parametrize("options", [{"full": True}, {"token_ids": [list(range(400))] * 500}])
def test_scores_are_counted_before_there_is_room_for_them(routes, monkeypatch, options):
    requests = count_calls(monkeypatch, output_processor, "build_request")
    assert "answer could hold" in refusal(routes, "/v1/score", sequences=[[5] * 300] * 500, **options)
    assert not requests


def test_texts_are_tokenised_only_until_their_scores_pass_the_limit(routes, monkeypatch):
    encodes = count_calls(monkeypatch, Tokenizer, "_encode_batch")
    assert "answer could hold" in refusal(routes, "/v1/score", sequences=["the " * 100] * 1000, full=True)
    assert sum(len(texts) for _, texts in encodes) < 1000


def test_equal_choices_each_count_in_the_answer(routes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE_VALUES", 10_000)
    assert "answer could hold" in refusal(routes, "/v1/choose", context=[5] * 300, choices=[[6]] * 100)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ["a b c d"] * 2, "echo": True, "logprobs": 3, "temperature": 0}),
        ("/v1/completions", {"prompt": "a b c d", "echo": True, "logprobs": 3, "temperature": 0, "stream": True}),
        ("/v1/chat/completions", {"messages": [USER], "logprobs": True, "max_tokens": 9, "temperature": 0}),
        ("/v1/score", {"sequences": [[5] * 30, [6] * 2], "top_logprobs": 2, "full": True}),
        ("/v1/choose", {"context": [5] * 30, "choices": [[6] * 20, [7]]}),
        ("/tokenize", {"prompt": "a b c " * 30}),
    ],
)
def test_an_answer_is_the_same_in_small_pieces(routes, monkeypatch, path, body):
    def answer():
        text = routes.http.post(path, json=body).text
        chunks = events(text) if body.get("stream") else [json.loads(text)]
        rounded = json.loads(json.dumps(chunks), parse_float=lambda number: pytest.approx(float(number), abs=1e-4))
        return [chunk | dict.fromkeys(("id", "created", "usage")) for chunk in (rounded if calls is None else chunks)]

    calls = None
    whole = answer()
    monkeypatch.setattr(pieces, "_PIECE_VALUES", 9)
    calls = count_calls(monkeypatch, pieces, "json_bytes")
    assert answer() == whole and "error" not in whole[0]
    assert len(calls) > 9 and all(len(value) <= 9 for value, *_ in calls if isinstance(value, list))


def test_an_answer_stops_growing_at_the_limit_on_its_bytes(routes, long_id, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE_BYTES", 1_000_000)
    calls = count_calls(monkeypatch, pieces, "json_bytes")
    body = {"prompt": [long_id] * 100, "echo": True, "logprobs": 1, "max_tokens": 0, "n": 128}
    assert "1,000,000 bytes" in refusal(routes, "/v1/completions", **body)
    assert len(calls) < 20


def test_work_stops_when_nobody_waits_for_it(llm, monkeypatch):
    encode, batches = Tokenizer._encode_batch, []
    started, left = threading.Event(), threading.Event()

    def slow_encode(*args):
        batches.append(encode(*args))
        started.set()
        left.wait(30)
        return batches[-1]

    async def leave():
        tokenizer = llm.engine.model_info.tokenizer
        task = asyncio.create_task(run_in_thread(tokenizer.encode, ["a b " * 500_000], False))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        left.set()

    monkeypatch.setattr(Tokenizer, "_encode_batch", slow_encode)
    asyncio.run(leave())  # which waits for the thread
    assert len(batches) == 1


def test_logits_processors_are_packed_once_for_a_call(llm, monkeypatch):
    packs = count_calls(monkeypatch, resolved_params, "pack_logits_processors")
    params = SamplingParams(n=3, temperature=1.0, max_tokens=6, min_tokens=2, logit_bias={2: 100})
    outputs = llm.generate([[5], [5] * 9], params)
    assert [sample.length for output in outputs for sample in output.outputs] == [3] * 6
    assert len(packs) == 1


def test_bad_strings_are_tokenised_only_until_they_pass_their_limit(llm, monkeypatch):
    encodes = count_calls(monkeypatch, Tokenizer, "_encode_batch")
    with pytest.raises(ValueError, match="limit of 16,384"):
        llm.generate("a", SamplingParams(bad=[f"{index} {'q ' * 500}" for index in range(256)]))
    assert len(encodes) < 20


def test_stop_strings_are_not_listed_while_they_cannot_stop(llm, monkeypatch):
    searches = count_calls(monkeypatch, StopStrings, "first_in")
    llm.generate("a", SamplingParams(max_tokens=20, min_tokens=19, stop="never", ignore_eos=True))
    assert len(searches) <= 2


def test_few_malformed_calls_are_tried(monkeypatch):
    attempts = count_calls(monkeypatch, tool_parser.CallReader, "read_after")
    text = "<tool_call>{" * 5000
    assert Tools([PING], "auto").split(text) == (text, [])
    assert len(attempts) == tool_parser.MAX_MALFORMED_CALLS


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_stream_with_tools_searches_only_the_end_of_its_text(monkeypatch, opening):
    searched = []

    class Pattern:
        def search(self, text, start=0):
            searched.append(len(text) - start)

    monkeypatch.setattr(tool_parser, "_CALL_OPENER", Pattern())
    monkeypatch.setattr(tool_parser, "_REASONING_CLOSER", Pattern())
    settled = tool_parser.SettledText("")
    text = opening + " word" * 500
    assert "".join(settled.advance(text[:size]) for size in range(len(text) + 1)) == text
    assert max(searched) <= max(map(len, tool_parser.MARKERS)) + 1  # the new character, and a marker before it
