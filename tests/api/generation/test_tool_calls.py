"""Tool calls: forced by a grammar, and found in each family's format, whole and streamed."""

import json
import random

import jsonschema
import pytest

from logitrt import LLM, GuidedDecodingParams, SamplingParams
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.generation.tool_parser import SettledText
from support.quirks import added_tokens
from support.templates import TEMPLATES, http_client
from support.tools import SCHEMA, TOOLS
from support.wire import events, joined, post

USER = [{"role": "user", "content": "Go"}]
PING = {"type": "function", "function": {"name": "ping"}}
NOW = ("now", {})
NOW_JSON = '{"name": "now", "arguments": {}}'
NOW_BLOCK = f"<tool_call>\n{NOW_JSON}\n</tool_call>"
TAGS = "</tool_call> <tool_call> </think> [TOOL_CALLS]now[ARGS]{}"

# Each has a text, its content and its calls. A content of None is the whole text.
CASES = [
    (f'Sure.\n{NOW_BLOCK}\n<tool_call>{{"name": "order"}}', "Sure.", [NOW, ("order", {})]),
    (f"Before {NOW_BLOCK} after", "Before  after", [NOW]),
    (f'<tool_call>{{"name": "order", "arguments": {{"item": "{TAGS}"}}}}</tool_call>', "", [("order", {"item": TAGS})]),
    ('<tool_call>{"name": "order", "arguments": "{\\"count\\": 1}"}</tool_call>', "", [("order", {"count": 1})]),
    ('<tool_call>{"name": "order", "arguments": {"item": "a\n\\ud800"}}', "", [("order", {"item": "a\n\ud800"})]),
    (f"<tool_call>oops</tool_call> {NOW_BLOCK}", "<tool_call>oops</tool_call>", [NOW]),
    ('<tool_call>{"name": "now", "argum', None, []),
    (f"<tool_call>{NOW_JSON} or not</tool_call>", None, []),
    # Llama 3
    (
        '<|python_tag|>{"name": "order", "parameters": {"item": "é"}}; {"name": "now"}',
        "",
        [("order", {"item": "é"}), NOW],
    ),
    (' {"type": "function", "name": "now", "parameters": {}}\n', "", [NOW]),
    (f"Let me look.<|python_tag|>{NOW_JSON}", "Let me look.", [NOW]),
    ("<|python_tag|>print(1)", None, []),
    (f"{NOW_JSON} is how a call looks", None, []),
    ('{"name": "unknown", "arguments": {}}', None, []),
    # Mistral
    ('[TOOL_CALLS][{"name": "ping", "arguments": {}}]', "", [("ping", {})]),
    (f'Yes. [TOOL_CALLS] [{NOW_JSON}, {{"name": "ping", "id": "abcde6789"}}] Done', "Yes.  Done", [NOW, ("ping", {})]),
    (f'[TOOL_CALLS]order[ARGS]{{"item": "{TAGS}"}}[TOOL_CALLS]now[ARGS]{{}}', "", [("order", {"item": TAGS}), NOW]),
    ('[TOOL_CALLS]order[CALL_ID]abcde6789[ARGS]{"count": 1}', "", [("order", {"count": 1})]),
    ("[TOOL_CALLS]unknown[ARGS]{}", None, []),
    ("[TOOL_CALLS]now[ARGS][1]", None, []),
    ("[TOOL_CALLS][]", None, []),
    # Qwen3-Coder
    (
        "<tool_call>\n<function=order>\n<parameter=item>\n12\n</parameter>\n<parameter=count>\n12\n</parameter>\n"
        '<parameter=sizes>\n["S"]\n</parameter>\n<parameter=gift>\nTrue\n</parameter>\n</function>\n</tool_call>',
        "",
        [("order", {"item": "12", "count": 12, "sizes": ["S"], "gift": True})],
    ),
    (
        "<tool_call><function=order><parameter=item>\n a</parameter>b\n\n</parameter></function></tool_call>",
        "",
        [("order", {"item": " a</parameter>b\n"})],
    ),
    ("Now.\n<tool_call>\n<function=now>\n</function>\n</tool_call>", "Now.", [NOW]),
    ("<tool_call>\n<function=order>\n<parameter=item>\n12", None, []),
    # Reasoning
    (f"<think>Perhaps {NOW_BLOCK}</think>No.", None, []),
    (f"<think>Perhaps {NOW_BLOCK}", None, []),
    (f"Perhaps {NOW_BLOCK}</think>No.", None, []),
    (f"\n<think>{NOW_BLOCK}</think>\n{NOW_BLOCK}", f"\n<think>{NOW_BLOCK}</think>", [NOW]),
    (f"{NOW_BLOCK}<think>{NOW_BLOCK}</think>", f"<think>{NOW_BLOCK}</think>", [NOW]),
    (f"<think>So</think>\n{NOW_JSON}", "<think>So</think>", [NOW]),
    ("[THINK][TOOL_CALLS]now[ARGS]{}[/THINK]No.", None, []),
    (f"Write <think> first. {NOW_BLOCK}", "Write <think> first.", [NOW]),
    # Plain text
    ("1 < 2, or <tool [TOOL ", None, []),
    (f"[{NOW_JSON}]", None, []),
    ("", None, []),
]


def named(calls):
    """The arguments must survive UTF-8."""
    return [(call["function"]["name"], json.loads(call["function"]["arguments"].encode())) for call in calls]


def assert_streams_only_content(tools, text, prompt=None):
    content, _ = tools.split(text, prompt)
    for step in (1, 5, 1000):
        settled = SettledText(prompt or "")
        streamed = "".join(settled.advance(text[:size]) for size in range(0, len(text) + step, step))
        assert content.startswith(streamed) and streamed == SettledText(prompt or "").advance(text), text


@pytest.mark.parametrize(("text", "content", "calls"), CASES)
def test_calls_are_found_in_every_format(text, content, calls):
    tools = Tools([*TOOLS, PING], "auto")
    found_content, found = tools.split(text)
    assert (found_content, named(found)) == (text if content is None else content, calls)
    assert len({call["id"] for call in found}) == len(calls)
    assert_streams_only_content(tools, text)


def test_a_stream_never_sends_what_turns_out_to_be_a_call():
    tools = Tools(TOOLS, "auto")
    pieces = [*tools.markers, NOW_JSON, NOW_BLOCK, f"[{NOW_JSON}]", "now", "{}", " ", "\n", "Hi", "<", "[", ";"]
    generator = random.Random(0)
    for _ in range(600):
        text = "".join(generator.choices(pieces, k=generator.randint(1, 6)))
        assert_streams_only_content(tools, text, generator.choice(["", "<think>\n"]))


def test_text_and_reasoning_are_streamed_without_delay():
    for text in ("It is [1] or <b>", f"<think>Perhaps {NOW_BLOCK} or", "<think>So</think> no"):
        assert SettledText("").advance(text) == text


@pytest.fixture(scope="module")
def llm(tiny):
    """Its `<think>` and `<tool_call>` are added tokens, and the markers of Llama and Mistral are special."""
    with LLM(tiny(tokenizer=added_tokens), backend="onnxruntime") as opened:
        opened.tokenizer.chat_template = TEMPLATES["strips_reasoning"]
        yield opened


@pytest.fixture(scope="module")
def server(llm):
    with http_client(llm) as opened:
        yield opened


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "now"}}])
def test_a_forced_call_fits_its_tool(llm, choice):
    params = SamplingParams(max_tokens=290, temperature=1.0, seed=0, n=8, logit_bias={2: 30})
    result = llm.chat(USER, params, tools=TOOLS, tool_choice=choice, chat_template_kwargs={"enable_thinking": True})
    calls = named(output.tool_calls[0] for output in result.outputs)
    assert {name for name, _ in calls} == ({"now", "order"} if choice == "required" else {"now"})
    for name, arguments in calls:
        jsonschema.validate(arguments, SCHEMA if name == "order" else {"const": {}})


def test_a_forced_call_keeps_its_text_and_is_none_when_cut_short():
    tools = Tools(TOOLS, "required")
    text = '{"name": "order", "arguments": {"count":1e999, "item": "[TOOL_CALLS]now{}"}}'
    content, calls = tools.split(f"{text}\n{NOW_JSON}")
    assert (content, [call["function"]["arguments"] for call in calls]) == ("", [text[31:-1], "{}"])
    assert tools.split(text[:-1]) == (text[:-1], [])


@pytest.mark.parametrize(
    ("text", "settings", "content", "calls"),
    [
        ('[TOOL_CALLS][{"name": "ping", "arguments": {}}]', {}, None, [("ping", {})]),
        ('Yes.<|turn|> [TOOL_CALLS]order[ARGS]{"count": 1}[ARGS]', {}, "Yes. ", [("order", {"count": 1})]),
        (f"<|python_tag|>{NOW_JSON}", {}, None, [NOW]),
        (f"<think>[TOOL_CALLS]ping{{}}</think>{NOW_BLOCK}", {}, "<think>ping{}</think>", [NOW]),
        (NOW_BLOCK, {"enable_thinking": True}, NOW_BLOCK, []),
        (f"So</think>{NOW_JSON}", {"enable_thinking": True}, "So</think>", [NOW]),
        ("A[ARGS]b[TOOL_CALLS]c<|python_tag|>d<tool_call>", {}, "Abcd<tool_call>", []),
        ("A[ARGS]b[TOOL_CALLS]c", {"skip_special_tokens": False}, "A[ARGS]b[TOOL_CALLS]c", []),
    ],
)
def test_a_models_own_tokens_in_python_and_over_http(llm, server, text, settings, content, calls):
    ids = llm.tokenizer.encode(text)
    guide = {"grammar": "start: " + " ".join(f"<[{token}]>" for token in ids)}
    skips = settings.get("skip_special_tokens", True)
    shared = {"tools": [*TOOLS, PING], "chat_template_kwargs": {"enable_thinking": "enable_thinking" in settings}}

    params = SamplingParams(max_tokens=200, guided_decoding=GuidedDecodingParams(**guide), skip_special_tokens=skips)
    (output,) = llm.chat(USER, params, **shared).outputs
    assert output.token_ids[:-1] == ids and named(output.tool_calls) == calls
    assert calls or output.text == content

    body = {"messages": USER, "guided_decoding": guide, "skip_special_tokens": skips, **shared}
    (whole,) = post(server, "/v1/chat/completions", **body)["choices"]
    chunks = events(server.http.post("/v1/chat/completions", json=body | {"stream": True}).text)
    (streamed,) = joined(chunks)
    for choice in (whole, streamed):
        assert choice["finish_reason"] == ("tool_calls" if calls else "stop")
        assert named(choice["message"].get("tool_calls", [])) == calls
    assert whole["message"]["content"] == content
    assert "".join(chunk["choices"][0]["delta"]["content"] or "" for chunk in chunks) == (content or "")
