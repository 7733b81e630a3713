"""gpt-oss's chat format, in Python and over HTTP, on models that are made to give a chosen reply."""

import json
import random
import re
from contextlib import contextmanager
from functools import partial

import jsonschema
import pytest

from logitrt import LLM, GuidedDecodingParams, SamplingParams, vllm
from logitrt.api.generation.detokenizer import Detokenizer
from logitrt.api.generation.harmony.channels import MARKERS, channels_of
from logitrt.api.generation.harmony.detokenizer import ChannelDetokenizer
from logitrt.api.generation.stop_strings import StopStrings
from logitrt.api.generation.tool_calls import Tools
from logitrt.api.inputs.vocabulary import Vocabulary
from support.harmony import harmony_tokenizer
from support.scripted import save_scripted
from support.templates import http_client
from support.tools import SCHEMA, TOOLS
from support.wire import events, joined, post

USER = [{"role": "user", "content": "Go"}]
PROMPT = "<|start|>user<|message|>Go<|end|><|start|>assistant"
KEPT = 8  # a scripted model needs prompts of one length, so each is cut to this
NEXT = "<|end|><|start|>assistant"
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
THOUGHT = "Né or so"
REASONING = f"{ANALYSIS}{THOUGHT}<|end|>"
ANSWER = f"{REASONING}<|start|>assistant{FINAL}It is.<|return|>"
CALL = f'{ANALYSIS}Hm{NEXT}<|channel|>commentary to=functions.now <|constrain|>json<|message|>{{"a":1}}<|call|>'


@pytest.fixture(scope="module")
def tokenizer():
    return harmony_tokenizer()


def encode(tokenizer, text):
    """What stands between braces of the form {{ }} is spelled in ordinary tokens."""
    pieces = enumerate(re.split(r"\{\{(.*?)\}\}", text))
    encode_piece = partial(tokenizer.encode, add_special_tokens=False)
    return [token for index, piece in pieces for token in encode_piece(piece, split_special_tokens=bool(index % 2))]


def detokenized(tokenizer, ids, prompt=PROMPT, stop=(), tool_choice="auto"):
    """The reasoning, the content and the calls. What a stream would have sent on the way must lead up to them."""
    vocabulary = Vocabulary(tokenizer.backend_tokenizer, len(tokenizer))
    stop_strings = StopStrings(stop) if stop else None
    new_body = partial(
        Detokenizer, vocabulary, stop_strings, hidden_ids=vocabulary.special_ids, include_stop_string=False
    )
    channels = channels_of(vocabulary, [prompt])
    answer = ChannelDetokenizer(channels, stop_strings, new_body, Tools(TOOLS, tool_choice).read_call)
    sent = ["", ""]

    def send():
        for index, part in enumerate((answer.reasoning, answer)):
            stable = part.text[: part.stable_length]
            assert stable.startswith(sent[index])
            sent[index] = stable

    for token in ids:
        answer.add_token(token)
        if answer.matched_stop:
            break
        send()
    answer.finish()
    send()
    assert sent == [answer.reasoning.text, answer.text]
    return *sent, [tuple(call) for call in answer.calls]


NOW = ("now", "{}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ANSWER, (THOUGHT, "It is.", [])),
        (CALL, ("Hm", "", [("now", '{"a": 1}')])),
        (" to=functions.now<|channel|>commentary json<|message|>{}<|call|>", ("", "", [NOW])),
        ("<|channel|>analysis to=functions.now<|constrain|>json<|message|><|call|>", ("", "", [NOW])),
        (f"<|channel|>commentary<|message|>Wait{NEXT} to=now<|channel|>commentary<|message|>{{}}", ("", "Wait", [NOW])),
        (f"{ANALYSIS}a{NEXT}{ANALYSIS}{NEXT}{ANALYSIS}b{NEXT}{FINAL}c", ("a\nb", "c", [])),
        ("<|channel|>final <|constrain|>json<|message|>[1]<|return|>", ("", "[1]", [])),
        (FINAL + "Write {{<|end|><|channel|>analysis<|message|>}}!", ("", f"Write <|end|>{ANALYSIS}!", [])),
        (FINAL + '<tool_call>{"name": "now"}</tool_call>', ("", '<tool_call>{"name": "now"}</tool_call>', [])),
        # Calls that are none
        ("<|channel|>commentary to=functions.other<|message|>{}<|call|>", ("", "to=functions.other {}", [])),
        ('<|channel|>commentary to=functions.now<|message|>{"a', ("", 'to=functions.now {"a', [])),
        ("<|channel|>commentary to=functions.now<|message|>", ("", "to=functions.now ", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1<|call|>", ("to=python 1 + 1", "", [])),
        # A model that strays from the format
        (" today is fine<|return|>", ("", " today is fine", [])),
        ("to<|return|>", ("", "to", [])),
        ("<|channel|>final Hello<|return|>", ("", "Hello", [])),
        (f"{ANALYSIS}a{FINAL}b", ("a", "b", [])),
        (f"{ANALYSIS}a<|end|>\n<|start|>assistant{FINAL}b", ("a", "b", [])),
        (f"{ANALYSIS}a{NEXT}<|channel|>fin", ("a", "", [])),
    ],
)
def test_an_answer_is_parted_by_its_headers(tokenizer, text, expected):
    assert detokenized(tokenizer, encode(tokenizer, text)) == expected


def test_the_prompt_and_the_request_decide_how_an_answer_is_read(tokenizer):
    def parted(text, **settings):
        return detokenized(tokenizer, encode(tokenizer, text), **settings)

    assert parted(f"b{NEXT}{FINAL}c", prompt=f"{PROMPT}{ANALYSIS}a") == ("b", "c", [])
    assert parted("to=b<|return|>", prompt=f"{PROMPT}{FINAL}a") == ("", "to=b", [])
    assert parted("<|message|>a", prompt=f"{PROMPT}<|channel|>analysis") == ("a", "", [])
    assert parted(f"<|start|>assistant{FINAL}a", prompt=f"{PROMPT}{ANALYSIS}a<|end|>") == ("", "a", [])
    assert parted(CALL, tool_choice="none") == ("Hm", 'to=functions.now {"a":1}', [])
    assert parted(ANSWER, stop=["an", "assistant", "<", "end", "soIt", "so!"]) == (THOUGHT, "It is.", [])
    assert parted(ANSWER, stop=["<|end|>"]) == (THOUGHT, "", [])


def test_a_stream_never_takes_back_what_it_sent(tokenizer):
    rng = random.Random(0)
    pieces = [*MARKERS, NEXT, ANALYSIS, FINAL, " to=functions.now", "analysis", "{}", " t", "ab", "b", "\n", "é", "<s>"]
    for _ in range(400):
        ids = encode(tokenizer, "".join(rng.choices(pieces, k=rng.randrange(12))))
        reasoning, content, _ = detokenized(tokenizer, ids, stop=rng.choice([(), ["bb"], ["a\n", " t"]]))
        assert "<|" not in reasoning + content


@contextmanager
def replying(folder, tokenizer, reply):
    """Gives the LLM, and a function that asks both whole and as a stream, and checks that they agree."""
    with (
        LLM(save_scripted(folder, tokenizer, [0] * KEPT, encode(tokenizer, reply)), backend="onnxruntime") as llm,
        http_client(llm) as client,
    ):

        def ask(status=200, **fields):
            body = {"messages": USER, "temperature": 0, "truncate_prompt_tokens": KEPT, **fields}
            answer = post(client, "/v1/chat/completions", status, **body)
            if status == 200:
                stream = client.http.post("/v1/chat/completions", json=body | {"stream": True})
                assert without_ids(answer["choices"]) == without_ids(joined(events(stream.text)))
            return answer

        yield llm, ask


def without_ids(choices):
    return [
        choice | {"message": choice["message"] | {"tool_calls": calls_in(choice["message"].get("tool_calls"))}}
        for choice in choices
    ]


def calls_in(tool_calls):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in tool_calls or ()]


def parts(answer):
    message = answer["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"]
    return message["reasoning"], message["content"], calls_in(message.get("tool_calls"))


def params(**settings):
    return SamplingParams(**{"max_tokens": 150, "truncate_prompt_tokens": KEPT, **settings})


@pytest.fixture(scope="module")
def answering(tmp_path_factory, tokenizer):
    with replying(tmp_path_factory.mktemp("answering"), tokenizer, ANSWER) as opened:
        yield opened


def test_reasoning_comes_apart_and_logprobs_cover_every_token(answering, tokenizer):
    llm, ask = answering
    ids = encode(tokenizer, ANSWER)
    (output,) = llm.chat(USER, params(logprobs=True)).outputs
    assert (output.reasoning, output.text, output.tool_calls) == (THOUGHT, "It is.", None)
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (ids, "stop", None)
    assert llm.chat(USER, params(detokenize=False)).outputs[0].token_ids == ids

    answer = ask(logprobs=True, n=2)
    assert parts(answer) == (THOUGHT, "It is.", [])
    entries = answer["choices"][1]["logprobs"]["content"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == ANSWER
    assert [entry["logprob"] for entry in entries] == pytest.approx(output.token_logprobs, abs=1e-5)
    assert answer["usage"]["completion_tokens_details"] == {"reasoning_tokens": 2 * len(encode(tokenizer, REASONING))}

    assert parts(ask(tools=TOOLS, skip_special_tokens=False)) == (THOUGHT, "It is.", [])
    assert parts(ask(include_reasoning=False, stop=[" is", "final"])) == (None, "It", [])
    assert parts(ask(stop=" or")) == ("Né", None, [])
    cut = ask(max_tokens=len(encode(tokenizer, REASONING)) - 1)
    assert parts(cut) == (THOUGHT, None, [])
    assert cut["usage"]["completion_tokens_details"]["reasoning_tokens"] == cut["usage"]["completion_tokens"]
    assert "could never match" in ask(400, stop="<|end|><|start|>")["error"]["message"]


def test_a_grammar_holds_only_the_last_message(answering):
    llm, ask = answering
    grammars = [
        ({"regex": r"a/b\d"}, r"a/b\d"),
        ({"json": {"type": "boolean"}}, "true|false"),
        ({"choice": ["<|end|>!"]}, r"<\|end\|>!"),
    ]
    for grammar, pattern in grammars:
        thought, content, _ = parts(ask(structured_outputs=grammar))
        assert thought == THOUGHT
        assert re.fullmatch(pattern, content)

    thought, content, calls = parts(ask(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}}))
    assert (thought, content, calls) == (THOUGHT, None, [("now", {})])
    sampled = params(temperature=1.0, seed=0, n=6, max_tokens=240)
    outputs = llm.chat(USER, sampled, tools=TOOLS[:1], tool_choice="required").outputs
    calls = [call for output in outputs for call in calls_in(output.tool_calls)]
    assert calls
    for _, arguments in calls:
        jsonschema.validate(arguments, SCHEMA)

    begun = [*USER, {"role": "assistant", "content": "It"}]
    guided = params(guided_decoding=GuidedDecodingParams(choice=[" was"]))
    (output,) = llm.chat(begun, guided, chat_template_kwargs={"continue_final_message": True}).outputs
    assert (output.reasoning, output.text) == (None, " was")
    guided.logit_bias = {llm.tokenizer.convert_tokens_to_ids("f"): 30}  # the final channel, and not reasoning
    assert llm.chat(USER, guided, chat_template_kwargs={"add_generation_prompt": False}).outputs[0].text == " was"


def test_a_call_ends_the_answer_and_goes_back_with_its_result(tmp_path, tokenizer):
    with replying(tmp_path, tokenizer, CALL + "more") as (llm, ask):
        (output,) = llm.chat(USER, params(), tools=TOOLS).outputs
        assert (output.reasoning, output.text, calls_in(output.tool_calls)) == ("Hm", "", [("now", {"a": 1})])
        assert output.token_ids == encode(tokenizer, CALL)

        answer = ask(tools=TOOLS, response_format={"type": "json_object"})
        assert parts(answer) == ("Hm", None, [("now", {"a": 1})])
        assert answer["choices"][0]["finish_reason"] == "tool_calls"

        message = answer["choices"][0]["message"]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "noon"}
        again = ask(messages=[*USER, message, result], reasoning_effort="high", return_prompt_text=True)
        assert again["prompt_text"] == (
            f"<|start|>system<|message|>Reasoning: high<|end|>{PROMPT}{ANALYSIS}Hm{NEXT} to=functions.now"
            '<|channel|>commentary json<|message|>{"a": 1}<|call|>'
            f'<|start|>functions.now to=assistant<|channel|>commentary<|message|>"noon"{NEXT}'
        )


def call(name, call_id):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}


def test_each_of_several_calls_is_followed_by_its_own_result(answering):
    llm, _ = answering
    calls = {
        "role": "assistant",
        "content": "Wait",
        "reasoning": "Hm",
        "tool_calls": [call("now", "1"), call("order", "2")],
    }
    results = [{"role": "tool", "tool_call_id": call_id, "content": f"r{call_id}"} for call_id in "21"]
    prompt = llm.chat([*USER, calls, *results], params(max_tokens=1), tools=TOOLS).prompt
    assert f"{ANALYSIS}Hm\nWait<|end|>" in prompt
    assert re.findall(r"functions\.(\w+).*?<\|message\|>(.*?)<", prompt) == [
        ("now", "{}"),
        ("now", '"r1"'),
        ("order", "{}"),
        ("order", '"r2"'),
    ]
    with pytest.raises(ValueError, match="message 1 has several tool calls"):
        llm.score_chat([*USER, calls])


def test_every_scored_turn_ends_as_the_model_would_have_ended_it(answering):
    llm, _ = answering
    messages = [
        *USER,
        {"role": "assistant", "reasoning_content": "a", "tool_calls": [call("now", "1")]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "reasoning": "b", "content": "c"},
        *USER,
        {"role": "assistant", "content": "d"},
    ]
    turns = llm.score_chat(messages).turns
    assert [llm.tokenizer.decode(turn.token_ids) for turn in turns] == [
        f"{ANALYSIS}a{NEXT} to=functions.now<|channel|>commentary json<|message|>{{}}<|call|>",
        f"{ANALYSIS}b{NEXT}{FINAL}c<|return|>",
        f"{FINAL}d<|return|>",
    ]
    for turn, index in zip(turns, (1, 3, 5), strict=True):
        seen = llm.chat(messages[:index], SamplingParams(max_tokens=1)).prompt_token_ids
        assert turn.context_token_ids == seen


def test_what_the_format_cannot_say_is_refused(answering):
    llm, ask = answering
    assert ask(400, reasoning_effort="none")["error"]["param"] == "reasoning_effort"
    with pytest.raises(ValueError, match='reasoning_effort must be "low"'):
        llm.chat(USER, chat_template_kwargs={"reasoning_effort": "max"})
    with pytest.raises(ValueError, match="cannot call 'a b'"):
        llm.chat(USER, tools=[{"type": "function", "function": {"name": "a b"}}])


def test_its_parser_is_refused_for_another_model(tiny):
    with LLM(tiny(), backend="onnxruntime") as llm, pytest.raises(ValueError, match="openai_gptoss needs"):
        http_client(llm, reasoning_parser="openai_gptoss").__enter__()


@pytest.mark.long
def test_a_vllm_script_gets_the_text_whole(tmp_path, tokenizer):
    folder = save_scripted(tmp_path, tokenizer, [0] * KEPT, encode(tokenizer, f"{REASONING}</s>"))
    engine = vllm.LLM(folder)
    try:
        greedy = vllm.SamplingParams(temperature=0, max_tokens=50, skip_special_tokens=False)
        (result,) = engine.chat(USER, greedy, use_tqdm=False, tokenization_kwargs={"truncate_prompt_tokens": KEPT})
    finally:
        engine.native.shutdown()
    assert result.outputs[0].text == REASONING
