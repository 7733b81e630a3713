"""The tool calls and the reasoning of Qwen3.5, GLM, Gemma 4, OLMo 3 and DeepSeek."""

import json

import pytest

from logitrt import LLM
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.generation.tool_parser import SettledText
from support.checkpoints import byte_level_tokenizer
from support.scripted import save_scripted
from support.templates import http_client
from support.tools import TOOLS
from support.wire import events, joined, post

NOW = ("now", {})
ORDER = ("order", {"item": "12", "count": 12, "sizes": ["S"]})
ORDER_JSON = json.dumps(ORDER[1])


def deepseek(text):
    """Writes [words] as one of DeepSeek's markers."""
    for words in ("calls begin", "calls end", "call begin", "call end", "sep"):
        text = text.replace(f"[{words}]", f"<\uff5ctool {words}\uff5c>".replace(" ", "▁"))
    return text


def gemma(text):
    return text.replace("'", '<|"|>')


GLM_ORDER = (
    "<arg_key>item</arg_key><arg_value>12</arg_value><arg_key>count</arg_key><arg_value>12</arg_value>"
    '<arg_key>sizes</arg_key><arg_value>["S"]</arg_value>'
)
GEMMA_NOW = "<|tool_call>call:now{}<tool_call|>"

# Each has a text, its content and its calls. A content of None is the whole text.
CASES = [
    # GLM-4.7, and GLM-4.5 with its line breaks
    (f"So</think>Yes<tool_call>order{GLM_ORDER}</tool_call><tool_call>now</tool_call>", "So</think>Yes", [ORDER, NOW]),
    ("<tool_call>order\n" + GLM_ORDER.replace("><", ">\n<") + "\n</tool_call>", "", [ORDER]),
    (
        "<tool_call>order<arg_key>item</arg_key><arg_value>\na</arg_value>b </arg_value></tool_call>",
        "",
        [("order", {"item": "\na</arg_value>b "})],
    ),
    ("<tool_call>order", None, []),
    ("<tool_call>order<arg_key>item</arg_key><arg_value>a", None, []),
    ("<tool_call>now is a tool</tool_call>", None, []),
    # Gemma 4
    (gemma(f"<|tool_call>call:order{{item:'12',count:12,sizes:['S']}}<tool_call|>{GEMMA_NOW}"), "", [ORDER, NOW]),
    (
        gemma("<|tool_call>call:now{a b:{'c':[true,null,-1.5e2,None,{}]}, d: '\\n\",}<tool_call|>'}"),
        "",
        [("now", {"a b": {"c": [True, None, -150.0, None, {}]}, "d": '\\n",}<tool_call|>'})],
    ),
    (f"<|channel>thought\n{GEMMA_NOW}<channel|>{GEMMA_NOW}", f"<|channel>thought\n{GEMMA_NOW}<channel|>", [NOW]),
    (gemma("<|tool_call>call:order{item:'a"), None, []),
    ("<|tool_call>call:order{item:bare}<tool_call|>", None, []),
    ("<|tool_call>call:now{a:" + "[" * 5000, None, []),
    # OLMo 3
    ('Yes <function_calls>order(item="12", count=12, sizes=["S"])\nnow()</function_calls>', "Yes", [ORDER, NOW]),
    (
        """<function_calls>\nnow(a='it\\'s "x"\\n', b={'c': True}, d=")\\n</function_calls>")\n</function_calls>""",
        "",
        [("now", {"a": 'it\'s "x"\n', "b": {"c": True}, "d": ")\n</function_calls>"})],
    ),
    ("<function_calls>now(1)</function_calls>", None, []),
    ("<function_calls>now(a=1 + 1)</function_calls>", None, []),
    ("<function_calls>now(a=NaN)</function_calls>", None, []),
    ("<function_calls></function_calls>", None, []),
    # DeepSeek-V3.1, then V3
    (
        deepseek(
            f"Yes[calls begin][call begin]order[sep]{ORDER_JSON}[call end][call begin]now[sep]{{}}[call end][calls end]"
        ),
        "Yes",
        [ORDER, NOW],
    ),
    (
        deepseek(
            f"[calls begin][call begin]function[sep]order\n```json\n{ORDER_JSON}\n```[call end]\n"
            "[call begin]function[sep]now\n```json\n{}\n```[call end][calls end]"
        ),
        "",
        [ORDER, NOW],
    ),
    (deepseek("[calls begin][call begin]other[sep]{}[call end][calls end]"), None, []),
    (deepseek('[calls begin][call begin]now[sep]{"a'), None, []),
]


def named(calls):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


@pytest.mark.parametrize(("text", "content", "calls"), CASES, ids=range(len(CASES)))
def test_calls_are_found_and_never_streamed_as_content(text, content, calls):
    found_content, found = Tools(TOOLS, "auto").split(text)
    assert (found_content, named(found)) == (text if content is None else content, calls)
    settled = SettledText("")
    assert found_content.startswith("".join(settled.advance(text[:size]) for size in range(len(text) + 1)))


@pytest.mark.parametrize("opened", ["", pytest.param("<|channel>thought\n", marks=pytest.mark.long)])
def test_gemmas_special_tokens_over_http(tmp_path, opened):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], special_tokens=True)
    tokenizer.chat_template = "{{ tools }}{{ messages[0].content }}" + "{{ " + json.dumps(opened) + " }}"
    reply = gemma("<|channel>thought\nHm<channel|>So<|tool_call>call:order{item:'a'}<tool_call|></s>")
    ids = tokenizer.encode(reply.removeprefix(opened), add_special_tokens=False)
    with (
        LLM(save_scripted(tmp_path, tokenizer, [0, 0], ids), backend="onnxruntime") as llm,
        http_client(llm, reasoning_parser="gemma4") as client,
    ):
        body = {"messages": [{"role": "user", "content": "Go"}], "temperature": 0, "truncate_prompt_tokens": 2}
        body["tools"] = TOOLS
        (whole,) = post(client, "/v1/chat/completions", **body)["choices"]
        (streamed,) = joined(events(client.http.post("/v1/chat/completions", json=body | {"stream": True}).text))
        for message in (whole["message"], streamed["message"]):
            assert (message["reasoning"], message["content"]) == ("Hm", "So")
            assert named(message["tool_calls"]) == [("order", {"item": "a"})]

        (guided,) = post(client, "/v1/chat/completions", **body, structured_outputs={"choice": ["No"]})["choices"]
        assert (guided["message"]["reasoning"], guided["message"]["content"]) == ("Hm", "No")


def test_reasoning_after_a_prompt_that_closed_it_is_scored_with_a_warning(tiny):
    template = (
        "{% for m in messages %}{{ m.role }}:{% if m.reasoning %}<|channel>{{ m.reasoning }}<channel|>{% endif %}"
        "{{ m.content }}{% endfor %}{% if add_generation_prompt %}assistant:<|channel><channel|>{% endif %}"
    )
    messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "No", "reasoning": "Hm"}]
    with LLM(tiny(), backend="onnxruntime") as llm, pytest.warns(UserWarning, match="turned reasoning off"):
        llm.score_chat(messages, chat_template_kwargs={"chat_template": template})
