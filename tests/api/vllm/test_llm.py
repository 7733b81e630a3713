"""`logitrt.vllm` has vLLM's habits, and the numbers of transformers."""

import json
import pickle
import re
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

from logitrt import EngineError
from logitrt.vllm import LLM, EngineArgs, FlexibleArgumentParser, SamplingParams, TextPrompt, TokensPrompt
from logitrt.vllm.lora.request import LoRARequest
from logitrt.vllm.sampling_params import GuidedDecodingParams, StructuredOutputsParams
from support.adapters import peft_model, save_adapter
from support.checkpoints import CONFIGS, VOCAB
from support.reference import random_ids, reference
from support.vision_models import VISION_MODELS

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def vllm(tiny):
    llm = LLM(tiny(), backend="onnxruntime")
    with llm.native:
        yield llm


@pytest.fixture
def open_vllm(request):
    def open_one(model, **arguments):
        llm = LLM(model, backend="onnxruntime", **arguments)
        request.addfinalizer(llm.native.shutdown)
        return llm

    return open_one


def ids_of(results):
    return [output.token_ids for result in results for output in result.outputs]


def assert_actual_first(positions, tokens, rows, top):
    for position, token, row in zip(positions, tokens, rows, strict=True):
        likeliest = np.argsort(-row)[:top].tolist()
        assert list(position) == [token, *(each for each in likeliest if each != token)]
        assert [entry.logprob for entry in position.values()] == pytest.approx(row[list(position)], abs=1e-3)
        assert position[token].rank == 1 + (row > row[token]).sum()


@pytest.mark.parametrize(("asked", "top"), [(0, 0), (True, 1), (150, 150), (-1, VOCAB)])
def test_the_actual_token_is_first(vllm, tiny, asked, top):
    prompt = random_ids(6)
    params = SamplingParams(n=2, seed=3, max_tokens=5, ignore_eos=True, logprobs=asked, prompt_logprobs=asked)
    (result,) = vllm.generate(TokensPrompt(prompt_token_ids=prompt), params)
    assert result.prompt_logprobs[0] is None
    assert_actual_first(result.prompt_logprobs[1:], prompt[1:], reference(tiny(), prompt[:-1]), top)
    for output in result.outputs:
        rows = reference(tiny(), prompt + output.token_ids[:-1])[5:]
        assert_actual_first(output.logprobs, output.token_ids, rows, top)
        assert output.cumulative_logprob == pytest.approx(rows[range(5), output.token_ids].sum(), abs=5e-3)
    assert result.outputs[0].token_ids != result.outputs[1].token_ids


def test_every_form_of_prompt_gives_a_list(vllm):
    ids = vllm.get_tokenizer().encode("Is it")
    greedy = SamplingParams(temperature=0, max_tokens=3)
    forms = ["Is it", ["Is it"], ids, TextPrompt(prompt="Is it", multi_modal_uuids={}), {"prompt_token_ids": ids}]
    calls = [vllm.generate(form, greedy) for form in forms]
    calls.append(vllm.generate(prompt_token_ids=[ids], sampling_params=[greedy]))
    assert [[result.prompt_token_ids for result in results] for results in calls] == [[ids]] * 6
    first = int(calls[0][0].request_id)
    assert [result.request_id for (result,) in calls] == [str(first + index) for index in range(6)]
    assert vllm.generate([]) == []
    (result,) = calls[-1]
    assert result.finished and result.outputs[0].finished() and result.outputs[0].finish_reason == "length"
    assert result.num_cached_tokens == len(ids) - 1 and result.outputs[0].logprobs is result.prompt_logprobs is None
    assert pickle.loads(pickle.dumps(result)) == result and json.dumps(asdict(result))


def test_by_default_a_script_samples_16_tokens_and_the_same_ones_each_run(open_vllm, tiny):
    params = SamplingParams(ignore_eos=True)
    first, again, other = (
        ids_of(open_vllm(tiny(), **seed).generate(["Is it"] * 2, params)) for seed in ({}, {}, {"seed": 1})
    )
    assert first == again != other and first[0] != first[1] and len(first[0]) == 16


def test_a_generation_config_applies_only_without_sampling_params(open_vllm, checkpoint):
    (checkpoint / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "max_new_tokens": 3}')
    llm = open_vllm(checkpoint, override_generation_config={"max_new_tokens": 4})
    prompt = random_ids(5)
    (generated,) = ids_of(llm.generate(prompt))
    assert generated == reference(checkpoint, prompt + generated[:-1])[-4:].argmax(axis=1).tolist()
    (sampled,) = ids_of(llm.generate(prompt, SamplingParams(ignore_eos=True)))
    assert len(sampled) == 16 and sampled[:4] != generated
    assert open_vllm(checkpoint, generation_config="vllm").get_default_sampling_params() == SamplingParams()
    with pytest.raises(ValueError, match="generation_config"):
        open_vllm(checkpoint, generation_config=str(checkpoint / "nowhere"))


def test_a_merged_adapter_has_its_base_models_generation_config(open_vllm, checkpoint, tmp_path):
    adapter = save_adapter(checkpoint, tmp_path / "adapter")
    (checkpoint / "generation_config.json").write_text('{"max_new_tokens": 3}')
    assert open_vllm(adapter).get_default_sampling_params() == SamplingParams(max_tokens=3)


def test_quantization_may_name_what_the_checkpoint_is(open_vllm, tiny):
    name = next(
        name for name, config in CONFIGS.items() if config.get("quantization_config", {}).get("quant_method") == "awq"
    )
    for method in ("awq", "awq_marlin"):
        assert open_vllm(tiny(name), quantization=method).generate([5])[0].finished
    with pytest.raises(ValueError, match="quantization='gptq'"):
        open_vllm(tiny(name), quantization="gptq")


def test_processed_logprobs_follow_the_temperature_and_the_allowed_tokens(open_vllm, tiny):
    llm = open_vllm(tiny(), logprobs_mode="processed_logprobs")
    prompt, allowed = random_ids(5), [7, 90, 300]
    params = SamplingParams(temperature=0.5, max_tokens=1, logprobs=3, prompt_logprobs=0, allowed_token_ids=allowed)
    (result,) = llm.generate(prompt, params)
    row = reference(tiny(), prompt, 0.5)[-1]
    (position,) = result.outputs[0].logprobs
    expected = row[allowed] - np.logaddexp.reduce(row[allowed])
    assert [position[token].logprob for token in allowed] == pytest.approx(expected, abs=1e-3)
    assert_actual_first(result.prompt_logprobs[1:], prompt[1:], reference(tiny(), prompt[:-1]), 0)


def test_structured_outputs_and_bad_words(vllm):
    digits = SamplingParams(structured_outputs=StructuredOutputsParams(regex="[1-3]{6}"), n=4)
    digits.bad_words.append("2")
    older = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["yes", "no"], backend="xgrammar"))
    first, second = vllm.generate(["Say:"] * 2, [digits, older])
    assert all(re.fullmatch("[13]{6}", output.text) for output in first.outputs)
    assert second.outputs[0].text in ("yes", "no")


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
        {
            "chat_template": "{{ tools[0].function.name }}{% for m in messages %} {{ m.content }}{% endfor %}",
            "tools": [{"type": "function", "function": {"name": "look"}}],
        },
    ],
)
def test_chat_renders_as_transformers_does(vllm, arguments):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    tokenizer = vllm.get_tokenizer()
    text = tokenizer.apply_chat_template(messages, tokenize=False, **{"add_generation_prompt": True} | arguments)
    params = SamplingParams(max_tokens=1)
    results = vllm.chat(messages, params, **arguments) + vllm.chat([messages] * 2, params, **arguments)
    assert [result.prompt_token_ids for result in results] == [tokenizer.encode(text, add_special_tokens=False)] * 3


def test_a_template_from_a_file_and_its_arguments(open_vllm, tiny, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}, {{ who }}")
    llm = open_vllm(tiny(), chat_template=tmp_path / "chat.jinja", skip_tokenizer_init=True)
    (result,) = llm.chat(HELLO, chat_template_kwargs={"who": "you"})
    assert result.prompt == "Hello, you" and result.outputs[0].token_ids and not result.outputs[0].text


def test_a_prompt_is_truncated_to_a_length_or_to_the_models(open_vllm, tiny):
    llm = open_vllm(tiny(), max_model_len=8)
    prompt = random_ids(12)
    assert llm.generate(prompt, SamplingParams(truncate_prompt_tokens=-1))[0].prompt_token_ids == prompt[-8:]
    (result,) = llm.generate(prompt, tokenization_kwargs={"truncate_prompt_tokens": 3})
    assert result.prompt_token_ids == prompt[-3:]
    with pytest.raises(ValueError, match="padding"):
        llm.generate(prompt, tokenization_kwargs={"padding": True})


def test_each_prompt_has_its_adapter(open_vllm, tiny, tmp_path):
    import torch

    adapter = LoRARequest("a", 1, str(save_adapter(tiny(), tmp_path / "adapter")))
    llm = open_vllm(tiny(), enable_lora=True, max_loras=1, max_cpu_loras=2, max_lora_rank=8)
    prompt = random_ids(6)
    params = SamplingParams(max_tokens=1, prompt_logprobs=2)
    plain, adapted = llm.generate([prompt] * 2, params, lora_request=[None, adapter])
    with torch.no_grad():
        rows = peft_model(tiny(), adapter.path)(torch.tensor([prompt[:-1]])).logits[0].log_softmax(-1).numpy()
    assert_actual_first(adapted.prompt_logprobs[1:], prompt[1:], rows, 2)
    assert_actual_first(plain.prompt_logprobs[1:], prompt[1:], reference(tiny(), prompt[:-1]), 2)
    assert (plain.lora_request, adapted.lora_request) == (None, adapter)
    assert llm.chat(HELLO, params, lora_request=adapter)[0].lora_request == adapter


def test_a_trainers_cycle_of_sleep_and_tags(open_vllm, tiny):
    llm = open_vllm(tiny(), enable_sleep_mode=True)
    prompt = random_ids(6)
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    for weights in (tiny(seed=1), tiny()):
        llm.sleep(level=2)
        assert not llm.wake_up(tags=["weights"])
        llm.native.update_weights(weights)
        with pytest.raises(EngineError, match="asleep"):
            llm.generate(prompt, params)
        assert llm.wake_up(tags=["kv_cache"])
        (result,) = llm.generate(prompt, params)
        assert_actual_first(result.prompt_logprobs[1:], prompt[1:], reference(weights, prompt[:-1]), 1)
    assert llm.generate(prompt, params)[0].num_cached_tokens
    assert llm.reset_prefix_cache()
    assert not llm.generate(prompt, params)[0].num_cached_tokens
    with pytest.raises(ValueError, match="tags"):
        llm.wake_up(tags=["weight"])


def test_an_image_in_either_of_vllms_spellings(open_vllm, vision_checkpoint):
    llm = open_vllm(vision_checkpoint(next(iter(VISION_MODELS))), limit_mm_per_prompt={"image": 1})
    image = Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20).convert("RGB")
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "Is it"}]
    (chatted,) = llm.chat([{"role": "user", "content": parts}], params)
    prompt = {"prompt_token_ids": chatted.prompt_token_ids, "multi_modal_data": {"image": image}}
    (generated,) = llm.generate(prompt, params)
    assert generated.outputs[0].cumulative_logprob == pytest.approx(chatted.outputs[0].cumulative_logprob, abs=1e-4)


def test_flags_become_engine_arguments(tiny, request):
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(tiny()))
    flags = "--max_model_len 20 --no-enable-prefix-caching --tensor-parallel-size 1 --backend onnxruntime"
    llm = LLM(**vars(parser.parse_args(flags.split())))
    request.addfinalizer(llm.native.shutdown)
    assert llm.model_config.max_model_len == 20
    assert [llm.generate("Is it")[0].num_cached_tokens for _ in range(2)] == [0, 0]
    parser.add_argument("--own")
    with pytest.raises(ValueError, match="tensor_parallel_size=2"):
        EngineArgs.from_cli_args(parser.parse_args(["--own=1", "--tensor-parallel-size=2"]))


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_model_len": 0},
        {"max_num_seqs": "8"},
        {"gpu_memory_utilization": 90},
        {"enforce_eager": "yes"},
        {"logprobs_mode": "raw_logits"},
        {"quantization": "awq"},
        {"chat_template": "no such file"},
        {"override_generation_config": {"num_beams": 2}},
    ],
    ids=str,
)
def test_an_error_has_the_name_that_the_script_used(open_vllm, tiny, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        open_vllm(tiny(), **arguments)


def test_a_refused_field_is_refused_when_it_is_set_later_too(vllm):
    params = SamplingParams()
    params.logits_processors = [print]
    with pytest.raises(ValueError, match="logits_processors"):
        vllm.generate("Is it", params)
