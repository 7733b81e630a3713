"""Each argument of lm-eval's `hf` and `vllm` models is honoured, cannot change a result, or is refused by name."""

import ast
from pathlib import Path

import lm_eval.models
import pytest

from logitrt.api.lm_eval import LogitrtLM
from logitrt.api.lm_eval.arguments import engine_flags
from support import quirks
from support.checkpoints import CONFIGS, TEMPLATE, random_model
from support.lm_eval_requests import open_hf, requests

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
THINKING = TEMPLATE + "{% if enable_thinking is false %}<think></think>{% endif %}{{ ending }}"
NO_SYSTEM = "{% if messages[0].role in ('system', 'tool') %}{{ raise_exception('Bad role') }}{% endif %}" + TEMPLATE


def defaults_of(file, class_name):
    """Read from the source, because importing the `vllm` model needs vLLM."""
    tree = ast.parse((Path(lm_eval.models.__file__).parent / file).read_text())
    (model,) = [node for node in tree.body if getattr(node, "name", None) == class_name]
    (arguments,) = [node.args for node in model.body if getattr(node, "name", None) == "__init__"]
    names = [argument.arg for argument in arguments.args[-len(arguments.defaults) :]]
    return dict(zip(names, map(ast.literal_eval, arguments.defaults), strict=True))


def with_template(checkpoint, template):
    tokenizer = quirks.added_tokens()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(checkpoint)
    return checkpoint


@pytest.mark.parametrize(("file", "class_name"), [("huggingface.py", "HFLM"), ("vllm_causallms.py", "VLLM")])
def test_all_their_defaults_and_trust_remote_code_change_nothing(open_lm, llm, tiny, file, class_name):
    arguments = defaults_of(file, class_name) | {"trust_remote_code": True}
    arguments.pop("device", None)
    assert len(arguments) > 20
    pair = requests(("The capital", " of"))
    assert open_lm(tiny(), **arguments).loglikelihood(pair) == LogitrtLM(llm).loglikelihood(pair)


def test_vllms_names_reach_the_engine(open_lm, tiny):
    model = open_lm(tiny(), max_model_len=50, max_num_seqs=3, max_batch_size=9, max_num_batched_tokens=20)
    limits = model.llm.engine.limits
    assert (model.max_length, limits.max_seq_len, limits.max_batch_size, limits.max_num_tokens) == (50, 50, 3, 20)
    theirs = {"gpu_memory_utilization": 0.5, "enforce_eager": True, "enable_prefix_caching": False, "revision": 143000}
    ours = {"free_gpu_memory_fraction": 0.5, "cuda_graph": False, "block_reuse": False, "revision": "143000"}
    assert engine_flags("cuda:0", theirs | {"backend": "causal", "softmax_dtype": "torch.float32"}) == ours


@pytest.mark.parametrize(
    "arguments",
    [
        {"peft": "./nowhere"},
        {"lora_local_path": "./nowhere"},
        {"delta": "weights"},
        {"backend": "seq2seq"},
        {"tensor_parallel_size": 2},
        {"data_parallel_size": 2},
        {"parallelize": True},
        {"softmax_dtype": "float16"},
        {"load_in_4bit": True},
        {"subfolder": "step-1"},
        {"rope_scaling": {"factor": 2}},
        {"revision": "step1"},
        {"tokenizer_revision": "step1"},
        {"truncation_side": "both"},
        {"enable_thinking": True},
        {"chat_template_args": "a=b"},
        {"chat_template_args": {"tokenize": True}},
        {"max_length": 10, "max_model_len": 20},
        {"enforce_eager": True, "cuda_graph": True},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(open_lm, tiny, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments)).removeprefix("tokenizer_")):
        open_lm(tiny(), **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "float16"},
        {"tokenizer": "other"},
        {"quantization": "fp8"},
        {"prefix_token_id": 411},
        {"think_end_token": 411},
        {"max_length": 321},
        {"device": "cuda:1"},
    ],
    ids=str,
)
def test_what_a_running_llm_cannot_honour_is_refused_by_name(llm, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        LogitrtLM(llm, **arguments)


def test_a_running_llm_warns_of_the_flags_that_it_ignores(llm, caplog):
    LogitrtLM(llm, device="cpu", dtype="fp32", kv_cache_tokens=100)
    assert "keeps its own kv_cache_tokens\n" in caplog.text


def test_a_pool_that_shortens_the_windows_warns(open_lm, tiny, caplog):
    assert open_lm(tiny(), kv_cache_tokens=100).max_length == 100
    assert "max_length is only 100" in caplog.text


def test_another_tokenizer(open_lm, tiny):
    other = tiny(tokenizer=quirks.sentencepiece)
    model = open_lm(tiny(), tokenizer=str(other), tokenizer_revision="main")
    assert model.tok_encode("I saw") == quirks.sentencepiece().encode("I saw")


def test_the_template_gets_its_arguments_and_they_change_the_cache_key(open_lm, checkpoint, llm):
    running = open_lm(with_template(checkpoint, THINKING)).llm
    prompts = set()
    names = {LogitrtLM(llm).tokenizer_name}
    for arguments in (
        {},
        {"enable_thinking": False},
        {"chat_template_args": {"ending": "!"}},
        {"chat_template_args": {"ending": "?", "enable_thinking": False}},
        {"chat_template_args": {"chat_template": TEMPLATE + "."}},
    ):
        model = LogitrtLM(running, **arguments)
        prompts.add(model.apply_chat_template(CHAT))
        names.add(model.tokenizer_name)
        assert model.apply_chat_template(CHAT) == open_hf(checkpoint, **arguments).apply_chat_template(CHAT)
        assert model.tokenizer_name == LogitrtLM(running, **arguments).tokenizer_name
    names.add(open_lm(with_template(checkpoint, TEMPLATE)).tokenizer_name)
    assert (len(prompts), len(names)) == (5, 7)


def test_thinking_is_refused_for_loglikelihood(llm):
    with pytest.raises(ValueError, match="enable_thinking=True is for tasks that generate"):
        LogitrtLM(llm, enable_thinking=True, think_end_token="</think>").loglikelihood(requests(("a", "b")))


def test_a_refused_system_turn_is_left_out_with_one_warning(open_lm, checkpoint, caplog):
    model = open_lm(with_template(checkpoint, NO_SYSTEM))
    for _ in range(2):
        assert model.apply_chat_template(CHAT) == open_hf(checkpoint).apply_chat_template(CHAT)
    assert caplog.text.count("system turns are left out") == 1
    with pytest.raises(ValueError, match="Bad role"):
        model.apply_chat_template([{"role": "tool", "content": "1"}])


def test_the_recorded_template_is_the_one_in_use(open_lm, checkpoint):
    model = open_lm(with_template(checkpoint, {"default": NO_SYSTEM + ".", "other": THINKING}))
    assert (model.chat_template(True), model.chat_template(False)) == (NO_SYSTEM + ".", None)
    with pytest.raises(ValueError, match="cannot select 'other'"):
        model.chat_template("other")
    other = LogitrtLM(model.llm, enable_thinking=False, chat_template_args={"chat_template": "other"})
    assert other.chat_template(True) == other.chat_template("other") == THINKING
    assert other.apply_chat_template(CHAT).endswith("</think>")


@pytest.mark.parametrize(("name", "quantization"), [("llama-biased-tied", None), ("mistral-awq", "awq_marlin")])
def test_model_info(open_lm, tiny, name, quantization):
    config = {key: value for key, value in CONFIGS[name].items() if key != "quantization_config"}
    info = open_lm(tiny(name), quantization=quantization).get_model_info()
    assert info["model_num_parameters"] == random_model(config).num_parameters()
    assert (info["model_dtype"], info["model_revision"], info["model_sha"]) == ("float32", "main", "")
