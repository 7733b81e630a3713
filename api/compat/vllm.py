"""What becomes of the arguments that vLLM takes and `logitrt.vllm` has no field for. docs/migrating.md lists them."""

from logitrt.api.compat import reasons
from logitrt.api.compat.rules import Rules, ignored, refused

_NO_PROCESSOR_SETTINGS = "images are prepared as the checkpoint's processor config says; scale them beforehand"

ENGINE_RULES: Rules = {
    # No code from a checkpoint is ever run, and a model that needs its own is refused by its type.
    **ignored("trust_remote_code", "code_revision", "served_model_name", "download_dir"),
    # These allow, or make room for, what any request may ask for here.
    **ignored("max_logprobs", "limit_mm_per_prompt", "enable_sleep_mode", "max_cpu_loras", "fully_sharded_loras"),
    **ignored("allowed_local_media_path", "language_model_only", "guided_decoding_backend"),
    # Kernels, compilers, schedulers and caches.
    **ignored("compilation_config", "max_seq_len_to_capture", "cudagraph_capture_sizes", "attention_backend"),
    **ignored("enable_chunked_prefill", "async_scheduling", "num_scheduler_steps", "scheduling_policy"),
    **ignored("block_size", "swap_space", "enable_extensible_kv_cache", "disable_cascade_attn"),
    **ignored("mm_processor_cache_gb", "disable_mm_preprocessor_cache", "skip_mm_profiling"),
    # These have no meaning on one device.
    **ignored("distributed_executor_backend", "disable_custom_all_reduce", "enable_expert_parallel"),
    **ignored("disable_log_stats", "use_tqdm_on_load"),
    **refused(reasons.ONE_DEVICE, tensor_parallel_size=1, pipeline_parallel_size=1, data_parallel_size=1),
    **refused(reasons.NO_SPECULATION, speculative_config=None, spec_method=None, spec_model=None, spec_tokens=None),
    **refused(reasons.NO_PYTHON_PROCESSORS, logits_processors=[]),
    **refused(reasons.NO_CACHE_DTYPE, kv_cache_dtype="auto"),
    **refused(reasons.NO_CACHE_TRANSFER, kv_transfer_config=None, kv_events_config=None),
    **refused(reasons.NO_OVERRIDES, hf_overrides={}, rope_scaling={}, disable_sliding_window=False),
    **refused(
        reasons.ONLY_HF_FORMAT,
        load_format=("auto", "safetensors"),
        config_format=("auto", "hf"),
        tokenizer_mode=("auto", "hf"),
        model_impl=("auto", "vllm"),
    ),
    **refused(reasons.NO_WORKERS, worker_cls="auto", worker_extension_cls="", weight_transfer_config=None),
    **refused(reasons.NO_SUCH_OUTPUT, return_sampling_mask=False, enable_return_routed_experts=False),
    **refused(
        "only models that generate text are run",
        task=("auto", "generate"),
        runner=("auto", "generate"),
        convert=("auto", "none"),
        pooler_config=None,
    ),
    **refused(_NO_PROCESSOR_SETTINGS, mm_processor_kwargs={}),
    **refused("a prompt is text, token ids or images", enable_prompt_embeds=False),
    **refused("a grammar applies from the first token, as given", structured_outputs_config={}, reasoning_parser=""),
    **refused("the weights stay on the device, unless the engine sleeps", cpu_offload_gb=0),
    **refused("set gpu_memory_utilization", kv_cache_memory_bytes=None, num_gpu_blocks_override=None),
    **refused("an adapter is applied in the model's dtype", lora_dtype="auto"),
    **refused("set HF_TOKEN, or log in with `hf auth login`", hf_token=True),
    **refused("there is no built-in profiler", profiler_config=None),
}

SAMPLING_RULES: Rules = {
    # A text is its tokens' bytes with nothing between them, and the cache holds logprobs too.
    **ignored("spaces_between_special_tokens", "skip_reading_prefix_cache", "skip_clone"),
    **refused(reasons.NO_BEAM_SEARCH, use_beam_search=False),
    **refused(reasons.NO_PYTHON_PROCESSORS, logits_processors=[], extra_args={}),
    **refused(reasons.NO_SUCH_SAMPLER, thinking_token_budget=None, repetition_detection=None, watermarking=False),
    **refused("logprobs come as a list of dicts", flat_logprobs=False),
    **refused(
        "llm.native.score gives the logprobs of chosen tokens, at chosen positions",
        logprob_token_ids=None,
        prompt_logprob_token_ids=None,
        prompt_logprob_start=None,
        trace_decode_token_ids=None,
    ),
}

STRUCTURED_RULES: Rules = {
    **ignored("backend", "disable_fallback"),
    **refused("give a grammar instead", structural_tag=None, whitespace_pattern=None, disable_any_whitespace=False),
    **refused('set "additionalProperties": false in the schema', disable_additional_properties=False),
}

# For the keywords of `generate`, `chat` and `add_request`.
REQUEST_RULES: Rules = {
    **ignored("priority", "arrival_time", "trace_headers"),
    **refused(_NO_PROCESSOR_SETTINGS, mm_processor_kwargs={}),
    **refused("the form of a message's content is found from the template", chat_template_content_format="auto"),
}

# For the keys of a prompt's dict.
PROMPT_RULES: Rules = {
    **ignored("multi_modal_uuids"),  # an image is known by its pixels
    **refused(_NO_PROCESSOR_SETTINGS, mm_processor_kwargs={}),
    **refused("a prompt is text, token ids or images", prompt_embeds=None, encoder_prompt=None),
}
