"""`/server_info`: the part of vLLM's configuration that TRL reads, to decide how it trains."""

from logitrt.api.server.serving.model import ServedModel


def server_info(model: ServedModel) -> dict[str, object]:
    engine = model.engine
    lora_config = {"max_loras": engine.limits.max_loras, "max_lora_rank": engine.limits.max_lora_rank}
    config = {
        "model_config": {
            "served_model_name": model.name,
            "dtype": f"torch.{engine.dtype}",
            "max_model_len": model.max_seq_len,
            "max_logprobs": model.settings.max_logprobs,
            "logprobs_mode": f"{model.settings.logprobs_mode}_logprobs",
            "return_sampling_mask": False,
        },
        "lora_config": lora_config if engine.limits.max_loras else None,
        "parallel_config": {"tensor_parallel_size": 1, "pipeline_parallel_size": 1, "data_parallel_size": 1},
        "weight_transfer_config": None,  # weights come from disk, not over NCCL
    }
    return {"vllm_config": config}
