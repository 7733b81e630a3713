"""`--reasoning-parser`, on a model that is made to give a chosen reply."""

import json
import random
import re
from contextlib import contextmanager

import pytest

from logitrt import LLM
from logitrt.api.generation.reasoning import PARSERS, Reasoning, ReasoningSplitter
from support.checkpoints import byte_level_tokenizer
from support.scripted import save_scripted
from support.templates import TEMPLATES, http_client
from support.wire import events, joined, post

USER = [{"role": "user", "content": "Is <think> a tag?"}]
TOOLS = [{"type": "function", "function": {"name": "now"}}]
CALL = '<tool_call>{"name":"now"}</tool_call>'
THOUGHT = "é[TOOL_CALLS]now{} or </th"  # it ponders a call, and starts a marker
ANSWER = f"\nIt is. {CALL}"


def think_tokenizer(kind):
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATES["strips_reasoning"] + (
        "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    )
    if kind != "spelled":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=kind == "special")
    return tokenizer


@contextmanager
def replying(folder, kind, reply, **template_kwargs):
    """Gives a function that asks both whole and as a stream, checks that they agree, and returns the answer."""
    tokenizer = think_tokenizer(kind)
    prompt = tokenizer.apply_chat_template(USER, add_generation_prompt=True, tokenize=False, **template_kwargs)
    ids = [tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply + "</s>")]
    with (
        LLM(save_scripted(folder, tokenizer, *ids), backend="onnxruntime") as llm,
        http_client(llm, reasoning_parser="qwen3") as client,
    ):

        def ask(**fields):
            body = {"messages": USER, "temperature": 0, "chat_template_kwargs": template_kwargs, **fields}
            answer = post(client, "/v1/chat/completions", **body)
            chunks = events(client.http.post("/v1/chat/completions", json=body | {"stream": True}).text)
            choices = [answer["choices"], joined(chunks)]
            for call in (
                call for each in choices for choice in each for call in choice["message"].get("tool_calls", ())
            ):
                call.pop("index", None)
                del call["id"]
            assert choices[0] == choices[1]
            message = answer["choices"][0]["message"]
            assert message["reasoning"] == message["reasoning_content"]
            return answer

        ask.client = client
        ask.tokenizer = tokenizer
        yield ask


def parts(answer):
    message = answer["choices"][0]["message"]
    return message["reasoning"], message["content"], len(message.get("tool_calls", ()))


@pytest.fixture(autouse=True)
def ignore_tools_in_prompts(monkeypatch):
    """The scripted model needs prompts of one length."""
    template = TEMPLATES["strips_reasoning"].replace("{% if tools %}[tools]", "{% if false %}[tools]")
    monkeypatch.setitem(TEMPLATES, "strips_reasoning", template)


@pytest.mark.filterwarnings("ignore:the chat template ignores tools")
@pytest.mark.parametrize(
    ("kind", "is_opened"),
    [
        pytest.param("added", False, marks=pytest.mark.long),
        ("special", True),
        pytest.param("added", True, marks=pytest.mark.long),
        pytest.param("special", False, marks=pytest.mark.long),
        pytest.param("spelled", False, marks=pytest.mark.long),
        pytest.param("spelled", True, marks=pytest.mark.long),
    ],
)
def test_reasoning_comes_apart_from_the_answer(tmp_path, kind, is_opened):
    reasoning = ("" if is_opened else "<think>") + THOUGHT + "</think>"
    with replying(tmp_path, kind, reasoning + ANSWER, **({"enable_thinking": True} if is_opened else {})) as ask:
        answer = ask(logprobs=True, n=2)
        assert parts(answer) == (THOUGHT, ANSWER, 0)
        entries = answer["choices"][0]["logprobs"]["content"]
        assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == reasoning + ANSWER + "</s>"
        num_tokens = len(ask.tokenizer.encode(reasoning, add_special_tokens=False))
        assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2 * num_tokens}

        assert parts(ask(tools=TOOLS)) == (THOUGHT, "\nIt is.", 1)
        assert parts(ask(include_reasoning=False, stop=" is")) == (None, "\nIt", 0)
        assert parts(ask(stop=" or")) == (THOUGHT.partition(" or")[0], None, 0)
        assert parts(ask(max_tokens=num_tokens)) == (THOUGHT, None, 0)

        # A grammar holds only the answer.
        assert parts(ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)) == (THOUGHT, None, 1)
        grammars = [
            ({"regex": r"a/b\d"}, r"a/b\d"),
            ({"json": {"type": "boolean"}}, "true|false"),
            ({"choice": ["yes", "no"]}, "yes|no"),
            ({"grammar": 'root ::= "x" [0-9]'}, r"x\d"),
        ]
        for grammar, pattern in grammars:
            thought, content, _ = parts(ask(structured_outputs=grammar))
            assert thought == THOUGHT
            assert re.fullmatch(pattern, content)
        body = {"messages": USER, "structured_outputs": {"grammar": "root ::= missing"}}
        assert post(ask.client, "/v1/chat/completions", 400, **body)["error"]["param"] == "structured_outputs"


@pytest.mark.long
def test_a_prompt_may_turn_reasoning_off_or_continue_it(tmp_path):
    with replying(tmp_path, "added", "<think>Hi</think>!", enable_thinking=False) as ask:
        assert parts(ask()) == (None, "<think>Hi</think>!", 0)
        assert parts(ask(chat_template_kwargs=None, reasoning_effort="none")) == (None, "<think>Hi</think>!", 0)
        answer = ask(response_format={"type": "json_schema", "json_schema": {"schema": {"const": [1]}}})
        assert json.loads(parts(answer)[1]) == [1]

        continued = {"continue_final_message": True, "structured_outputs": {"choice": ["b"]}, "max_tokens": 3}
        for text, is_reasoning in (("<think>So", True), ("So", False)):
            messages = [*USER, {"role": "assistant", "content": text}]
            _, content, _ = parts(ask(messages=messages, chat_template_kwargs=None, logit_bias={"50": 9}, **continued))
            assert content == (None if is_reasoning else "b")


def test_reasoning_goes_back_to_the_template_under_either_name(llm, monkeypatch):
    monkeypatch.setattr(llm.tokenizer, "chat_template", TEMPLATES["strips_reasoning"])
    with http_client(llm) as client:
        for name in ("reasoning", "reasoning_content"):
            messages = [*USER, {"role": "assistant", "content": "No", name: "Hm"}]
            answer = post(client, "/v1/chat/completions", messages=messages, max_tokens=1, return_prompt_text=True)
            assert "<think>Hm</think>No" in answer["prompt_text"]


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1", "mistral"])
def test_a_text_parts_alike_however_it_arrives(name):
    form = PARSERS[name]
    rng = random.Random(0)
    pieces = [form.opener, form.closer, form.opener[:3], form.closer[:4], " ", "\n", "a", "<", "["]
    for _ in range(500):
        text = "".join(rng.choices(pieces, k=rng.randrange(7)))
        prompt = rng.choice(["Hi", f"{form.opener} Hi", f"Hi {form.opener}\n", f"Hi {form.closer}\n"])
        expected = ("", text)
        opened = re.match(rf"\s*{re.escape(form.opener)}", text)
        if form.closer not in prompt and (opened or form.always_reasons or prompt.endswith("\n")):
            expected = text[opened.end() if opened else 0 :].partition(form.closer)[::2]

        splitter = ReasoningSplitter(Reasoning(form, prompt))
        ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
        steps = [splitter.advance(text[:end], is_final=False) for end in ends]
        steps.append(splitter.advance(text, is_final=True))
        assert ("".join(reasoning for reasoning, _ in steps), steps[-1][1]) == expected
        assert all(expected[1].startswith(answer) for _, answer in steps)
