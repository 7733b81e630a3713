"""The arguments of `LLM` and of `generate` that come from TensorRT-LLM's scripts."""

from collections.abc import Mapping
from typing import Any

from logitrt.api.compat import tensorrt_llm
from logitrt.api.compat.configs import BuildConfig, LoraConfig
from logitrt.api.compat.rules import ArgumentError, Rules, check_arguments
from logitrt.api.params import KvCacheConfig

BUILD_LIMITS = ("max_batch_size", "max_num_tokens", "max_seq_len")
LORA_LIMITS = ("max_loras", "max_lora_rank")
CONFIGS = ("build_config", "lora_config")
_NOT_OPTIONS = ("model", "tokenizer", "revision")  # the arguments of `LLM` that `engine_options` does not take


def check_other_arguments(other: Mapping[str, Any], /, **options: Any) -> dict[str, Any]:
    """Returns `options`, the keywords for `engine_options`, with what the `other` arguments of `LLM` say of them."""
    own_names = [*options, *_NOT_OPTIONS, *CONFIGS]
    check_arguments("LLM", other, tensorrt_llm.LLM_RULES, own_names, tensorrt_llm.OUR_LLM_NAME_FOR)
    if options.get("backend") == "pytorch":
        options["backend"] = "auto"
    if isinstance(options.get("kv_cache_config"), Mapping):
        options["kv_cache_config"] = KvCacheConfig(**options["kv_cache_config"])

    lora_config = other.get("lora_config")
    if other.get("build_config") is not None:
        honoured = (*BUILD_LIMITS, "lora_config")
        limits = _honoured_fields(other["build_config"], BuildConfig, honoured, tensorrt_llm.BUILD_CONFIG_RULES)
        lora_config = _agreed("lora_config", lora_config, limits.pop("lora_config", None))
        options |= {name: _agreed(name, options.get(name), limit) for name, limit in limits.items()}
    if lora_config is not None:
        options |= _honoured_fields(lora_config, LoraConfig, LORA_LIMITS, tensorrt_llm.LORA_CONFIG_RULES)
        options["enable_lora"] = True
    return options


def check_generate_arguments(other: Mapping[str, Any]) -> None:
    if other:
        own_names = (
            "inputs",
            "input",
            "sampling_params",
            "logprobs",
            "use_tqdm",
            "streaming",
            "lora_request",
            "cache_salt",
        )
        rules = tensorrt_llm.GENERATE_RULES
        misplaced = other.keys() & own_names  # one of the two methods takes it, and this is the other
        check_arguments("generate", other, rules, set(own_names) - misplaced, {"prompts": "inputs"})


def _honoured_fields(config: object, kind: type, honoured: tuple[str, ...], rules: Rules) -> dict[str, Any]:
    """Those that are set. A config may also be a dict, as in TensorRT-LLM."""
    if not isinstance(config, kind | Mapping):
        raise ArgumentError(f"{config!r:.80} is not a {kind.__name__}; import that from logitrt.llmapi")
    fields = config if isinstance(config, Mapping) else vars(config)
    check_arguments(kind.__name__, fields, rules, honoured)
    return {name: fields[name] for name in honoured if fields.get(name) is not None}


def _agreed(name: str, direct: object, in_build_config: object) -> Any:
    if direct is None:
        return in_build_config
    if in_build_config is not None and direct != in_build_config:
        raise ArgumentError(f"{name} is {direct!r}, but build_config's is {in_build_config!r}; give only one")
    return direct
