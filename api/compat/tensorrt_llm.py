"""What becomes of the arguments that TensorRT-LLM takes and we do not. docs/migrating.md lists them."""

from logitrt.api.compat import reasons
from logitrt.api.compat.rules import Rules, ignored, refused

LLM_RULES: Rules = {
    # No code from a checkpoint is ever run, and a model that needs its own is refused by its type.
    **ignored("trust_remote_code", "skip_tokenizer_init", "enable_tqdm", "max_input_len"),
    # These make room for what any request may ask for here.
    **ignored("guided_decoding_backend", "gather_generation_logits", "peft_cache_config", "max_cpu_loras"),
    # Kernels, compilers and schedulers.
    **ignored("attn_backend", "moe_backend", "moe_config", "sampler_type", "use_torch_sampler", "cuda_graph_config"),
    **ignored("torch_compile_config", "enable_autotuner", "fast_build", "enable_build_cache", "workspace"),
    **ignored("disable_overlap_scheduler", "scheduler_config", "batch_wait_timeout_ms", "num_postprocess_workers"),
    # These have no meaning on one device.
    **ignored("enable_attention_dp", "attention_dp_config", "allreduce_strategy", "gpus_per_node", "orchestrator_type"),
    **ignored("print_iter_log", "enable_iter_perf_stats", "enable_iter_req_stats"),
    **refused(
        reasons.ONE_DEVICE,
        tensor_parallel_size=1,
        pipeline_parallel_size=1,
        context_parallel_size=1,
        moe_tensor_parallel_size=(1, -1),
        moe_expert_parallel_size=(1, -1),
        moe_cluster_parallel_size=(1, -1),
        auto_parallel=False,
        auto_parallel_world_size=1,
    ),
    **refused(reasons.NO_BEAM_SEARCH, max_beam_width=1),
    **refused(reasons.NO_SPECULATION, speculative_config=None, speculative_model=None, decoding_config=None),
    **refused(reasons.NO_PYTHON_PROCESSORS, batched_logits_processor=None),
    **refused(reasons.NO_CACHE_DTYPE, kv_cache_dtype="auto"),
    **refused(reasons.NO_CACHE_TRANSFER, kv_connector_config=None, cache_transceiver_config=None),
    **refused(reasons.NO_QUANTISING, quant_config=None, calib_config=None),
    **refused(reasons.NO_OVERRIDES, model_kwargs={}, sparse_attention_config=None),
    **refused(reasons.ONLY_HF_FORMAT, load_format="auto", checkpoint_format="HF", tokenizer_mode="auto"),
    **refused(reasons.NO_WORKERS, ray_worker_extension_cls=None),
    **refused(reasons.NO_SUCH_OUTPUT, return_perf_metrics=False),
    **refused("load the tokenizer at that revision, and pass it as tokenizer=", tokenizer_revision=None),
    **refused("the only adapters are LoRA adapters", enable_prompt_adapter=False),
}

GENERATE_RULES: Rules = {
    **ignored("kv_cache_retention_config", "scheduling_params", "trace_headers"),
    **refused(reasons.NO_CACHE_TRANSFER, disaggregated_params=None),
    **refused("the only adapters are LoRA adapters", prompt_adapter_request=None),
}

SAMPLING_RULES: Rules = {
    # Nothing is padded, and a text is its tokens' bytes with nothing between them.
    **ignored("pad_id", "spaces_between_special_tokens"),
    **refused(
        reasons.NO_BEAM_SEARCH,
        use_beam_search=False,
        beam_width=1,
        beam_width_array=None,
        beam_search_diversity_rate=0,
        length_penalty=(0, 1),
        early_stopping=1,
    ),
    **refused(reasons.NO_PYTHON_PROCESSORS, logits_processor=[], apply_batched_logits_processor=False),
    **refused("give logit_bias, which maps token ids to their biases", embedding_bias=None),
    **refused(reasons.NO_SPECULATION, lookahead_config=None),
    **refused(reasons.NO_SUCH_SAMPLER, no_repeat_ngram_size=0, top_p_decay=1, top_p_min=None, top_p_reset_ids=None),
    **refused(
        reasons.NO_SUCH_OUTPUT,
        additional_model_outputs=[],
        return_encoder_output=False,
        return_perf_metrics=False,
        exclude_input_from_output=True,
    ),
}

GUIDED_RULES: Rules = refused("give a grammar instead", structural_tag=None)

KV_CACHE_RULES: Rules = {
    # What leaves the cache is computed again, and any prefix is reused, to the token.
    **ignored("host_cache_size", "onboard_blocks", "secondary_offload_min_priority"),
    **ignored("enable_partial_reuse", "copy_on_partial_reuse"),
    **refused(reasons.NO_CACHE_DTYPE, dtype="auto"),
    **refused(reasons.NO_CACHE_TRANSFER, event_buffer_max_size=0),
    **refused(reasons.NO_OVERRIDES, max_attention_window=None, sink_token_length=0),
    **refused("set max_tokens or free_gpu_memory_fraction", max_gpu_total_bytes=0),
}

LORA_CONFIG_RULES: Rules = {
    # Each adapter is read when a request names it, and says for itself what it changes.
    **ignored("lora_dir", "max_cpu_loras", "lora_target_modules", "trtllm_modules_to_hf_modules"),
    **refused("only PEFT's format is read", lora_ckpt_source="hf"),
}

BUILD_CONFIG_RULES: Rules = {
    **ignored("max_input_len", "opt_batch_size", "opt_num_tokens", "plugin_config", "strongly_typed"),
    **ignored("gather_context_logits", "gather_generation_logits"),
    **refused(reasons.NO_BEAM_SEARCH, max_beam_width=1),
    **refused(reasons.NO_SPECULATION, max_draft_len=0, speculative_decoding_mode=None),
}

# For the errors of names that vLLM, transformers or an older TensorRT-LLM has, and that look nothing like ours.
OUR_LLM_NAME_FOR = {
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "gpu_memory_utilization": "kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=…)",
    "enable_prefix_caching": "kv_cache_config=KvCacheConfig(enable_block_reuse=…)",
    "enforce_eager": "use_cuda_graph=False",
    "torch_dtype": "dtype",
}
OUR_SAMPLING_NAME_FOR = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
    "num_return_sequences": "n",
    "random_seed": "seed",
    "do_sample": "temperature",
    "eos_token_id": "end_id",
    "bad_words": "bad",
    "structured_outputs": "guided_decoding",
}
