"""What clients that were written for vLLM send, and what they expect back."""

import re
from itertools import product

import openai
import pytest
import transformers
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as CompletionParams

from logitrt import LLM
from logitrt.api.server.protocol.fields import field_statuses
from logitrt.api.server.protocol.generation import ChatCompletionRequest, CompletionRequest
from support import quirks
from support.adapters import peft_model, save_adapter
from support.checkpoints import POSITIONS, TEMPLATE, VOCAB
from support.reference import random_ids
from support.templates import TEMPLATES, http_client
from support.wire import assert_echo_matches, events, joined, post

TEXT = "The capital of the 🦊 is a river"
USER = [{"role": "user", "content": TEXT}]
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
SHORT = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
BODIES = {COMPLETIONS: {"prompt": TEXT, **SHORT}, CHAT: {"messages": USER, **SHORT}}
both_routes = pytest.mark.parametrize("route", BODIES)


@pytest.fixture(scope="module")
def served(tiny):
    """Its tokenizer adds BOS."""
    folder = tiny(tokenizer=quirks.metaspace)
    with LLM(folder, backend="onnxruntime") as llm, http_client(llm, enable_tokenizer_info_endpoint=True) as client:
        client.folder = folder
        client.llm = llm
        client.hf = transformers.AutoTokenizer.from_pretrained(folder)
        yield client


def ask(client, route, status=200, **fields):
    return post(client, route, status, **BODIES[route] | fields)


def stream(client, route, **fields):
    return events(client.http.post(route, json=BODIES[route] | {"stream": True} | fields).text)


def text_of(choice):
    return choice["text"] if "text" in choice else choice["message"]["content"]


def prompt_ids(client, route, **fields):
    answer = ask(client, route, return_token_ids=True, **fields)
    return answer.get("prompt_token_ids") or answer["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize(
    ("ours", "theirs"), [(CompletionRequest, CompletionParams), (ChatCompletionRequest, ChatParams)]
)
def test_every_field_of_openais_client_has_a_status(ours, theirs):
    assert theirs.__annotations__.keys() <= field_statuses(ours).keys()


@pytest.mark.parametrize(("route", "request_type"), [(COMPLETIONS, CompletionRequest), (CHAT, ChatCompletionRequest)])
def test_fields_that_ask_for_nothing_change_nothing_and_the_rest_are_refused(served, route, request_type):
    statuses = field_statuses(request_type)
    fields = {name: ["text"] if name == "modalities" else "x" for name in statuses if statuses[name] == "ignored"}
    fields |= {name: value for name, refusal in request_type.refused_fields.items() for value in refusal.harmless}
    assert ask(served, route, **fields)["choices"] == ask(served, route)["choices"]
    for name, refusal in request_type.refused_fields.items():
        error = ask(served, route, 400, **{name: True})["error"]
        assert (error["param"], error["message"]) == (name, f"{name} is not supported: {refusal.reason}")


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"documents": [{"text": "a"}]}, "documents"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, {"add_generation_prompt": True, "continue_final_message": True}, "continue_final_message"),
        (CHAT, {"structured_outputs": {"regex": {"1": "a"}}}, "structured_outputs (regex)"),
        (CHAT, {"structured_outputs": {"regex": "a", "structural_tag": "{}"}}, "structural_tag"),
        (CHAT, {"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, "disable_any_whitespace"),
        (CHAT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs needs one of"),
        (CHAT, {"structured_outputs": {"regex": "a"}, "guided_decoding": {"regex": "a"}}, "not both"),
        (COMPLETIONS, {"structured_outputs": {"json": {"properties": {"a": "b"}}}}, "structured_outputs"),
        (COMPLETIONS, {"structured_outputs": {"regex": "[a"}}, "structured_outputs"),
        (COMPLETIONS, {"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs"),
        (COMPLETIONS, {"allowed_token_ids": []}, "allowed_token_ids"),
        (COMPLETIONS, {"allowed_token_ids": [VOCAB]}, "allowed_token_ids"),
        (COMPLETIONS, {"bad": "a", "bad_words": ["b"]}, "not both"),
        (COMPLETIONS, {"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        (COMPLETIONS, {"cache_salt": ""}, "cache_salt"),
        (COMPLETIONS, {"prompt": None, "prompt_embeds": []}, "prompt"),
        (COMPLETIONS, {"prompt": [999999]}, "out of range"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_field_is_named(served, route, fields, named):
    assert named in ask(served, route, 400, **fields)["error"]["message"]


@both_routes
def test_the_servers_bound_on_logprobs(served, route):
    def asking(count):
        return {"logprobs": count} if route == COMPLETIONS else {"logprobs": True, "top_logprobs": count}

    def num_top(answer):
        logprobs = answer["choices"][0]["logprobs"]
        return len(logprobs["top_logprobs"][0] if route == COMPLETIONS else logprobs["content"][0]["top_logprobs"])

    with http_client(served.llm, max_logprobs=20) as client:
        for count, is_streamed in product((21, -1), (False, True)):
            assert "--max-logprobs" in ask(client, route, 400, stream=is_streamed, **asking(count))["error"]["message"]
        assert [num_top(ask(client, route, **asking(count))) for count in (0, 20)] == [int(route == COMPLETIONS), 20]
        assert ask(client, route)["choices"][0]["logprobs"] is None
    assert num_top(ask(served, route, **asking(-1))) == VOCAB
    answer = ask(served, route, prompt_logprobs=-1)
    assert len((answer.get("prompt_logprobs") or answer["choices"][0]["prompt_logprobs"])[1]) == VOCAB


def test_openais_types_read_a_chat_answer(served):
    answer = ask(served, CHAT, logprobs=True, request_id="mine")
    assert answer["choices"][0]["message"]["refusal"] is answer["choices"][0]["logprobs"]["refusal"] is None
    completion = ChatCompletion.model_validate(answer)
    assert (completion.id, completion.prompt_logprobs) == ("chatcmpl-mine", None)
    assert (completion.choices[0].finish_reason, completion.usage.completion_tokens) == ("length", 4)
    assert completion.usage.total_tokens == len(prompt_ids(served, CHAT)) + 4


@pytest.mark.parametrize("text", ["the river " * POSITIONS, "the river " * 50_000], ids=["long", "huge"])
def test_an_overlong_prompt_has_openais_code(served, text):
    client = openai.OpenAI(base_url=f"{served.http.base_url}/v1", api_key="none")
    with client, pytest.raises(openai.BadRequestError, match="maximum context length") as raised:
        client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": text}])
    assert raised.value.code == "context_length_exceeded"
    assert ask(served, COMPLETIONS, 400, prompt=text)["error"]["code"] == "context_length_exceeded"
    for max_tokens, length in ((5, POSITIONS - 1), (0, POSITIONS)):
        ids = prompt_ids(served, COMPLETIONS, prompt=text, truncate_prompt_tokens=-1, max_tokens=max_tokens)
        assert ids == [1, *served.hf.encode(text, add_special_tokens=False)[1 - length :]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_what_transformers_keeps(served, side):
    def cut(ids, count):
        return ids[-count:] if side == "left" else ids[:count]

    ids = served.hf.encode(TEXT, add_special_tokens=False)
    chat_ids = prompt_ids(served, CHAT)
    for count in (2, len(ids), len(ids) + 1, 10**9):
        fields = {"truncate_prompt_tokens": count, "truncation_side": side}
        assert prompt_ids(served, COMPLETIONS, **fields) == [1, *cut(ids, count - 1)]
        assert prompt_ids(served, COMPLETIONS, add_special_tokens=False, **fields) == cut(ids, count)
        assert prompt_ids(served, COMPLETIONS, prompt=ids, **fields) == cut(ids, count)
        assert prompt_ids(served, CHAT, **fields) == cut(chat_ids, count)

    fields = {"echo": True, "logprobs": 1, "max_tokens": 0, "return_token_ids": True, "truncation_side": side}
    (choice,) = ask(served, COMPLETIONS, truncate_prompt_tokens=3, **fields)["choices"]
    assert_echo_matches(served.folder, choice)
    assert choice["text"] == "".join(choice["logprobs"]["tokens"])


@both_routes
@pytest.mark.parametrize("by_flag", [False, True])
def test_tokens_spelled_as_ids(served, route, by_flag):
    fields = {"return_token_ids": True, **({} if by_flag else {"return_tokens_as_token_ids": True})}
    fields |= {"logprobs": 1, "echo": True} if route == COMPLETIONS else {"logprobs": True, "top_logprobs": 1}
    with http_client(served.llm, return_tokens_as_token_ids=by_flag) as client:
        (choice,) = ask(client, route, **fields)["choices"]
        (streamed,) = joined(stream(client, route, **fields))
        (plain,) = ask(client, route, **fields | {"return_tokens_as_token_ids": False})["choices"]
    assert plain["logprobs"] != choice["logprobs"]
    for each in (choice, streamed):
        logprobs = each["logprobs"]
        spelled = [f"token_id:{token}" for token in each.get("prompt_token_ids", []) + each["token_ids"]]
        if route == COMPLETIONS:
            assert logprobs["tokens"] == spelled
            assert [next(iter(top)) for top in logprobs["top_logprobs"][1:]] == spelled[1:]
        else:
            assert [entry["token"] for entry in logprobs["content"]] == spelled
            assert [entry["top_logprobs"][0]["token"] for entry in logprobs["content"]] == spelled


@both_routes
def test_usage_in_a_stream(served, route):
    for options in ({}, {"include_usage": False}, {"continuous_usage_stats": True}):
        assert not any("usage" in chunk for chunk in stream(served, route, stream_options=options))
    *chunks, last = stream(served, route, stream_options={"include_usage": True, "continuous_usage_stats": False})
    assert not any("usage" in chunk for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)

    *chunks, last = stream(served, route, n=2, stream_options={"include_usage": True, "continuous_usage_stats": True})
    length = len(prompt_ids(served, route))
    for index in range(2):
        usages = [chunk["usage"] for chunk in chunks if chunk["choices"][0]["index"] == index]
        counts = [(usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) for usage in usages]
        assert counts == [(length, count, length + count) for count in (1, 2, 3, 4)]
    assert last["usage"]["total_tokens"] == length + 8


@both_routes
def test_samples_differ_and_each_finishes_once(served, route):
    fields = {"n": 3, "seed": 4, "temperature": 1, "return_weight_versions": True}
    choices = ask(served, route, **fields)["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2]
    assert len(set(map(text_of, choices))) == 3
    assert joined(stream(served, route, **fields)) == choices
    assert choices[0]["weight_versions"] == [{"version": "0", "start": 0, "end": 4}]


@both_routes
def test_vllms_names_for_what_may_be_generated(served, route):
    def generated(**fields):
        (choice,) = ask(served, route, return_token_ids=True, **fields)["choices"]
        return choice

    assert set(generated(allowed_token_ids=[300, 301], temperature=1)["token_ids"]) <= {300, 301}
    (word, other) = (served.hf.encode(text, add_special_tokens=False) for text in ("the", "of"))
    fields = {"allowed_token_ids": word + other, "logit_bias": {str(word[0]): 50}}
    assert generated(**fields)["token_ids"] == word * 4
    assert generated(bad_words=["the"], **fields)["token_ids"] == other * 4

    unused = {"disable_any_whitespace": False, "structural_tag": None, "whitespace_pattern": None}
    kinds = [({"choice": ["yes", "no"]}, "yes|no"), ({"regex": r"\d\.\d"}, r"\d\.\d"), ({"json": '{"const": 7}'}, "7")]
    for kind, pattern in kinds:
        choice = generated(structured_outputs=kind | unused, ignore_eos=False, max_tokens=20)
        assert re.fullmatch(pattern, text_of(choice))


@both_routes
def test_a_salt_keeps_a_prompt_apart_in_the_cache(served, route):
    answers = [ask(served, route, cache_salt=route + salt) for salt in "aba"]
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for answer in answers]
    assert cached[:2] == [0, 0]
    assert cached[2] > 0


@pytest.mark.parametrize(
    ("role", "fields", "is_echoed"),
    [
        ("assistant", {"continue_final_message": True, "add_generation_prompt": False}, True),
        ("assistant", {}, True),
        ("user", {"continue_final_message": True}, True),
        ("user", {}, False),
    ],
)
def test_echo_in_chat(served, role, fields, is_echoed):
    messages = [*USER, {"role": role, "content": [{"type": "text", "text": "An apple"}]}]
    plain = text_of(ask(served, CHAT, messages=messages, **fields)["choices"][0])
    choices = ask(served, CHAT, messages=messages, echo=True, n=2, **fields)["choices"]
    assert list(map(text_of, choices)) == [("An apple" if is_echoed else "") + plain] * 2
    assert joined(stream(served, CHAT, messages=messages, echo=True, n=2, **fields)) == choices


def test_any_role_and_either_form_of_content(served):
    contents = ("Hi", [{"type": "text", "text": "Hi"}])
    answers = [
        ask(served, CHAT, messages=[{"role": "critic", "content": content}], return_prompt_text=True)
        for content in contents
    ]
    assert [answer["prompt_text"] for answer in answers] == ["<s>[critic] Hi</s>[assistant]"] * 2


def test_documents_and_effort_reach_a_template_that_reads_them(served, monkeypatch):
    template = "{{ documents[0].text }} {{ reasoning_effort }} {{ enable_thinking }}" + TEMPLATE
    monkeypatch.setattr(served.llm.tokenizer, "chat_template", template)
    answer = ask(served, CHAT, documents=[{"text": "Fact"}], reasoning_effort="low", return_prompt_text=True)
    assert answer["prompt_text"].startswith("Fact low True<s>")


@pytest.mark.parametrize("tools", [None, [{"type": "function", "function": {"name": "now"}}]])
def test_tokenize_renders_messages_as_transformers_does(served, monkeypatch, tools):
    template = TEMPLATES["strips_reasoning"]
    monkeypatch.setattr(served.llm.tokenizer, "chat_template", template)
    messages = [*USER, {"role": "assistant", "content": "Sure,"}]
    for (opens, continues), add_special_tokens in product(
        [(True, False), (False, True), (False, False)], (True, False)
    ):
        fields = {"add_generation_prompt": opens, "continue_final_message": continues, "tools": tools}
        text = served.hf.apply_chat_template(
            messages, chat_template=template, tokenize=False, enable_thinking=True, **fields
        )
        ids = [1] * add_special_tokens + served.hf.encode(text, add_special_tokens=False)
        fields |= {"add_special_tokens": add_special_tokens, "chat_template_kwargs": {"enable_thinking": True}}
        answer = post(served, "/tokenize", messages=messages, **fields)
        assert answer == {"tokens": ids, "count": len(ids), "max_model_len": POSITIONS, "token_strs": None}


def test_a_client_can_do_without_the_tokenizers_files(served):
    answer = post(served, "/tokenize", prompt=TEXT, return_token_strs=True, add_special_tokens=False)
    assert answer["token_strs"] == served.hf.tokenize(TEXT)
    assert post(served, "/detokenize", model="tiny", tokens=answer["tokens"]) == {"prompt": TEXT}
    response = served.http.get("/tokenizer_info")
    info = response.json()
    assert (info["bos_token"], info["eos_token"], info["add_bos_token"]) == ("<s>", "</s>", True)
    assert (info["tokenizer_class"], info["chat_template"]) == (type(served.hf).__name__, served.hf.chat_template)
    assert info["model_max_length"] >= answer["max_model_len"]
    assert str(served.folder) not in response.text


@pytest.mark.long
def test_an_adapters_name_is_a_model(tiny, tmp_path, open_llm):
    import torch

    adapter = save_adapter(tiny(), tmp_path / "adapter")
    llm = open_llm(tiny(), enable_lora=True)
    with http_client(llm, allow_weight_updates=True, api_key="key") as client:
        client.http.headers["authorization"] = "Bearer key"
        loaded = client.http.post("/v1/load_lora_adapter", json={"lora_name": "tuned", "lora_path": str(adapter)})
        assert loaded.status_code == 200
        fields = {"model": "tuned", "prompt_logprobs": 0, "return_token_ids": True}
        completion = ask(client, COMPLETIONS, prompt=random_ids(9), **fields)
        chat = ask(client, CHAT, **fields)
    assert completion["model"] == chat["model"] == "tuned"
    tuned = peft_model(tiny(), adapter)
    for answer in (completion["choices"][0], chat):
        ids = answer["prompt_token_ids"]
        with torch.no_grad():
            rows = tuned(torch.tensor([ids])).logits[0].log_softmax(-1).numpy()
        logprobs = [next(iter(position.values()))["logprob"] for position in answer["prompt_logprobs"][1:]]
        assert logprobs == pytest.approx(rows[range(len(ids) - 1), ids[1:]], abs=1e-3)


def test_a_choice_has_finite_logprobs_and_plain_text_is_no_format(served):
    fields = {"structured_outputs": {"choice": ["yes", "no"]}, "logprobs": True, "top_logprobs": 5, "ignore_eos": False}
    first, *_ = ask(served, CHAT, **fields)["choices"][0]["logprobs"]["content"]
    assert [-9999 <= entry["logprob"] < 0 for entry in first["top_logprobs"]] == [True] * 5
    assert ask(served, CHAT, response_format={"type": "text"})["choices"] == ask(served, CHAT)["choices"]


@both_routes
def test_what_vllm_refuses_but_does_no_harm_is_accepted(served, route):
    assert ask(served, route, seed=2**64, stream_options={"include_usage": True})["usage"]["completion_tokens"] == 4
