"""docs/migrating.md lists just the names that the code knows, and each behaves as its row says."""

import ast
import inspect
import re
from types import SimpleNamespace

import click
import pytest

import logitrt
from logitrt import llmapi, vllm
from logitrt.api.cli import serve_flags
from logitrt.api.cli.serve import serve
from logitrt.api.compat import tensorrt_llm as trt_rules
from logitrt.api.compat import vllm as vllm_rules
from logitrt.api.compat.rules import Ignored
from logitrt.api.engine import other_arguments
from logitrt.api.vllm import engine_args
from logitrt.api.vllm.llm import REFUSED_METHODS
from support.migrating import ROUTES, TABLES

ANY_VALUE = object()
HELLO = [{"role": "user", "content": "Hello"}]


def keywords(*functions):
    parameters = [each for function in functions for each in inspect.signature(function).parameters.values()]
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD} - {"self"}


def summary(result):
    """What a caller sees of one result, in either API."""
    samples = [(each.text, each.token_ids, [list(at) for at in each.logprobs or ()]) for each in result.outputs]
    return result.prompt_token_ids, samples, result.prompt_logprobs is None


@pytest.fixture(scope="module")
def engines(tiny):
    layer = vllm.LLM(tiny(), backend="onnxruntime")
    with layer.native:
        yield SimpleNamespace(model=tiny(), trt=layer.native, vllm=layer)


def trt_llm(engines, **arguments):
    with llmapi.LLM(engines.model, backend="onnxruntime", **arguments) as llm:
        return llm.engine.limits, summary(llm.generate("Is it"))


def trt_generate(engines, params=None, **arguments):
    started = engines.trt.generate_async("Is it", params, **arguments)
    return summary(engines.trt.generate("Is it", params, **arguments)), summary(started.result())


def trt_guided(engines, **arguments):
    guided = llmapi.GuidedDecodingParams(regex="[0-9]+", **arguments)
    return trt_generate(engines, llmapi.SamplingParams(guided_decoding=guided, max_tokens=2))


def vllm_llm(engines, **arguments):
    llm = vllm.LLM(engines.model, backend="onnxruntime", **arguments)
    with llm.native:
        return llm.native.engine.limits, summary(*llm.generate("Is it"))


def vllm_sample(engines, prompt="Is it", **arguments):
    params = vllm.SamplingParams(**{"seed": 0} | arguments)
    return summary(*engines.vllm.generate(prompt, params, use_tqdm=False))


def vllm_call(engines, **arguments):
    params = vllm.SamplingParams(seed=0)
    return list(
        map(
            summary, engines.vllm.generate("Is it", params, **arguments) + engines.vllm.chat(HELLO, params, **arguments)
        )
    )


# For each table of arguments: the names that the code takes itself, its rules for the rest, and a use of them.
ARGUMENTS = {
    "TensorRT-LLM: LLM": ({*keywords(llmapi.LLM), *other_arguments.CONFIGS}, trt_rules.LLM_RULES, trt_llm),
    "TensorRT-LLM: generate and generate_async": (
        keywords(llmapi.LLM.generate, llmapi.LLM.generate_async),
        trt_rules.GENERATE_RULES,
        trt_generate,
    ),
    "TensorRT-LLM: SamplingParams": (
        keywords(llmapi.SamplingParams),
        trt_rules.SAMPLING_RULES,
        lambda engines, **given: trt_generate(engines, llmapi.SamplingParams(**given)),
    ),
    "TensorRT-LLM: GuidedDecodingParams": (keywords(llmapi.GuidedDecodingParams), trt_rules.GUIDED_RULES, trt_guided),
    "TensorRT-LLM: KvCacheConfig": (
        keywords(llmapi.KvCacheConfig),
        trt_rules.KV_CACHE_RULES,
        lambda engines, **given: trt_llm(engines, kv_cache_config=llmapi.KvCacheConfig(**given)),
    ),
    "TensorRT-LLM: LoraConfig": (
        set(other_arguments.LORA_LIMITS),
        trt_rules.LORA_CONFIG_RULES,
        lambda engines, **given: trt_llm(engines, lora_config=llmapi.LoraConfig(**given)),
    ),
    "TensorRT-LLM: BuildConfig": (
        {*other_arguments.BUILD_LIMITS, "lora_config"},
        trt_rules.BUILD_CONFIG_RULES,
        lambda engines, **given: trt_llm(engines, build_config=llmapi.BuildConfig(**given)),
    ),
    "vLLM: LLM and EngineArgs": (keywords(vllm.LLM, vllm.EngineArgs), vllm_rules.ENGINE_RULES, vllm_llm),
    "vLLM: generate and chat": (keywords(vllm.LLM.generate, vllm.LLM.chat), vllm_rules.REQUEST_RULES, vllm_call),
    "vLLM: TextPrompt and TokensPrompt": (
        {*vllm.TextPrompt.__annotations__, *vllm.TokensPrompt.__annotations__},
        vllm_rules.PROMPT_RULES,
        lambda engines, **given: vllm_sample(engines, {"prompt": "Is it", **given}),
    ),
    "vLLM: SamplingParams": (keywords(vllm.SamplingParams), vllm_rules.SAMPLING_RULES, vllm_sample),
    "vLLM: StructuredOutputsParams": (
        keywords(vllm.StructuredOutputsParams),
        vllm_rules.STRUCTURED_RULES,
        lambda engines, **given: vllm_sample(
            engines, structured_outputs=vllm.StructuredOutputsParams(regex="[0-9]+", **given)
        ),
    ),
}
RESULTS = [f"{engine}: {name}" for engine in ("TensorRT-LLM", "vLLM") for name in ("RequestOutput", "CompletionOutput")]
METHODS = "vLLM: the methods of LLM"
FLAGS = "The flags of logitrt serve"
# These are ignored too, but they are released parameters, and their values are checked.
IGNORED_PARAMETERS = {"enable_trtllm_sampler": True, "enable_chunked_prefill": False, "tokens_per_block": 16}


def test_every_table_is_checked():
    requests = [f"The fields of {route}" for route in ROUTES]  # by tests/api/server/test_listed_fields.py
    assert set(TABLES) == {*ARGUMENTS, *RESULTS, METHODS, FLAGS, *requests}


@pytest.mark.parametrize("heading", ARGUMENTS)
def test_the_page_and_the_code_have_the_same_arguments(heading):
    own_names, rules, _ = ARGUMENTS[heading]
    table = TABLES[heading]
    ignored = {name for name, rule in rules.items() if isinstance(rule, Ignored)}
    assert own_names.isdisjoint(rules)
    assert table.works.keys() == own_names - IGNORED_PARAMETERS.keys()
    assert table.ignored.keys() == ignored | (own_names & IGNORED_PARAMETERS.keys())
    harmless = {name: list(map(ast.literal_eval, values)) for name, values in table.refused.items()}
    assert harmless == {name: rule.harmless for name, rule in rules.items() if name not in ignored}


@pytest.mark.parametrize("heading", ARGUMENTS)
def test_what_is_ignored_changes_nothing_and_what_is_refused_is_named(heading, engines):
    *_, use = ARGUMENTS[heading]
    table = TABLES[heading]
    ignored = {name: IGNORED_PARAMETERS.get(name, ANY_VALUE) for name in table.ignored}
    harmless = {name: ast.literal_eval(values[-1]) if values else None for name, values in table.refused.items()}
    assert use(engines, **ignored, **harmless) == use(engines)
    for name in [*table.refused, "no_such_name"]:
        with pytest.raises(ValueError, match=name):
            use(engines, **{name: ANY_VALUE})


def test_each_of_vllms_sampling_params_that_works_changes_a_result(engines):
    _, [(text, token_ids, _)], _ = vllm_sample(engines)
    end_id = engines.vllm.get_tokenizer().eos_token_id
    digits = vllm.StructuredOutputsParams(regex="[0-9]+")
    ends = {"logit_bias": {end_id: 100}}
    repeats = {"allowed_token_ids": [7, 8, 9], "temperature": 0}
    stop = re.search("[a-z]", text)[0]
    # Each with the value to try, and the settings under which that shows.
    trials = {
        "n": (2, {}),
        "best_of": (8, {}),
        "presence_penalty": (2, repeats),
        "frequency_penalty": (2, repeats),
        "repetition_penalty": (100, repeats),
        "temperature": (0.1, {}),
        "top_p": (0.01, {}),
        "top_k": (1, {}),
        "min_p": (0.99, {}),
        "seed": (1, {}),
        "stop": (stop, {}),
        "stop_token_ids": (token_ids[:1], {}),
        "include_stop_str_in_output": (True, {"stop": stop}),
        "ignore_eos": (True, ends),
        "max_tokens": (1, {}),
        "min_tokens": (2, ends),
        "logprobs": (0, {}),
        "prompt_logprobs": (0, {}),
        "detokenize": (False, {}),
        "skip_special_tokens": (False, ends | {"ignore_eos": True}),
        "structured_outputs": (digits, {}),
        "guided_decoding": (digits, {}),
        "logit_bias": ({7: 100}, {}),
        "allowed_token_ids": ([7], {}),
        "bad_words": (["7"], {"structured_outputs": vllm.StructuredOutputsParams(regex="[78]{9}")}),
        "truncate_prompt_tokens": (1, {}),
    }
    assert {*trials, "output_kind"} == TABLES["vLLM: SamplingParams"].works.keys()  # only `LLMEngine` reads that one
    for name, (value, settings) in trials.items():
        assert vllm_sample(engines, **settings, **{name: value}) != vllm_sample(engines, **settings), name


def test_each_of_vllms_engine_arguments_that_works_reaches_ours(monkeypatch):
    monkeypatch.setattr(engine_args, "LLM", lambda model, **given: {"model": model, **given})
    monkeypatch.setattr(engine_args, "locate", lambda name, revision, weights: f"{name}@{revision}")
    same_names = {"model": "other", "tokenizer": "other", "revision": "main", "dtype": "half", "seed": 5}
    same_names |= {"enable_lora": True, "max_loras": 2, "max_lora_rank": 4, "backend": "cublas", "deterministic": True}
    trials = {name: (value, {name: value}) for name, value in same_names.items()} | {
        "tokenizer_revision": ("old", {"tokenizer": "model@old"}),
        "max_model_len": (9, {"max_seq_len": 9}),
        "max_num_seqs": (9, {"max_batch_size": 9}),
        "max_num_batched_tokens": (9, {"max_num_tokens": 9}),
        "enforce_eager": (True, {"use_cuda_graph": False}),
        "gpu_memory_utilization": (0.3, {"kv_cache_config": logitrt.KvCacheConfig(free_gpu_memory_fraction=0.3)}),
        "enable_prefix_caching": (
            False,
            {"kv_cache_config": logitrt.KvCacheConfig(free_gpu_memory_fraction=None, enable_block_reuse=False)},
        ),
    }
    # The layer honours these itself, which tests/api/vllm/ checks.
    in_the_layer = {"chat_template", "generation_config", "override_generation_config", "logprobs_mode"}
    in_the_layer |= {"quantization", "skip_tokenizer_init"}
    assert {*trials, *in_the_layer} == TABLES["vLLM: LLM and EngineArgs"].works.keys()
    plain = engine_args.open_native(vllm.EngineArgs("model"))
    for name, (value, expected) in trials.items():
        assert engine_args.open_native(vllm.EngineArgs(**{"model": "model", name: value})) == plain | expected != plain
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert engine_args.open_native(vllm.EngineArgs("model")) == plain | {"deterministic": True}


@pytest.mark.parametrize("heading", RESULTS)
def test_a_result_has_just_the_fields_that_are_listed(heading, engines):
    result = engines.vllm.generate("Is it")[0] if heading.startswith("vLLM") else engines.trt.generate("Is it")
    if heading.endswith("CompletionOutput"):
        result = result.outputs[0]
    table = TABLES[heading]
    assert {name for name in dir(result) if not name.startswith("_")} == {*table.works, *table.ignored}
    assert all(getattr(result, name) is None for name in table.ignored)
    assert not any(hasattr(result, name) for name in table.refused)


def test_vllms_methods(engines):
    table = TABLES[METHODS]
    assert table.works.keys() == {name for name in vars(vllm.LLM) if not name.startswith("_")}
    assert table.refused.keys() == REFUSED_METHODS.keys()
    for name in table.refused:
        with pytest.raises(AttributeError, match=f"has no {name}: "):
            getattr(engines.vllm, name)


def parsed_flags(*words):
    return serve.make_context("serve", ["model", *words]).params


def test_the_servers_flags():
    def as_flags(names):
        return {"--" + name.replace("_", "-") for name in names}

    table = TABLES[FLAGS]
    options = {
        flag: each
        for each in serve.params
        if isinstance(each, click.Option)
        for flag in (*each.opts, *each.secondary_opts)
    }
    ignored = {name for name, rule in serve_flags.RULES.items() if isinstance(rule, Ignored)}
    renamed = {name: ours for name, ours in serve_flags.RENAMED.items() if ours in options}
    assert table.works.keys() == {"--model", *options, *as_flags(renamed)}
    assert table.ignored.keys() == as_flags(ignored)
    assert table.refused.keys() == as_flags(serve_flags.RULES.keys() - ignored)

    plain = parsed_flags()
    switches = as_flags(serve_flags.SWITCHES)
    for name, ours in renamed.items():
        value = [] if options[ours].is_flag else ["1"]
        assert parsed_flags(*as_flags([name]), *value) == parsed_flags(ours, *value)
    for flag in table.ignored:
        assert parsed_flags(flag if flag in switches else f"{flag}=7") == plain
    for flag, values in table.refused.items():
        with pytest.raises(click.UsageError, match=flag):
            parsed_flags(flag if flag in switches else f"{flag}=7")
        for value in values:
            harmless = flag.replace("--", "--no-") if flag in switches else f"{flag}=" + value.strip('"')
            assert parsed_flags(harmless) == plain
