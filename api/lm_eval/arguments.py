"""From `--model_args`, as lm-eval's `hf` and `vllm` models name them, to a running `LLM`."""

import inspect
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from logitrt.api.adapters import arguments_for_adapter
from logitrt.api.engine.loading import llm_arguments
from logitrt.api.inputs import validation
from logitrt.api.llm import LLM
from logitrt.build.options import check_backend_and_dtype
from logitrt.build.weights.hub import locate, locate_adapter

logger = logging.getLogger(__name__)

# vLLM's names for our engine flags.
_RENAMED = {
    "enable_prefix_caching": "block_reuse",
    "gpu_memory_utilization": "free_gpu_memory_fraction",
    "max_model_len": "max_seq_len",
    "max_num_batched_tokens": "max_num_tokens",
    "max_num_seqs": "max_batch_size",
}

# No value of these can change a result.
_WITHOUT_EFFECT = {
    "attn_implementation",
    "convert_img_format",  # every image is read as RGB
    "disable_custom_all_reduce",
    "disable_log_stats",
    "distributed_executor_backend",
    "gptqmodel",  # picks a library to read the same weights
    "logits_cache",
    "low_cpu_mem_usage",
    "max_cpu_memory",
    "max_lora_rank",  # the engine is sized for the one adapter
    "max_memory_per_gpu",
    "offload_folder",
    "swap_space",
    "trust_remote_code",  # we never run a repository's code, and refuse a model that needs it
    "use_fast_tokenizer",  # transformers 5 ignores it too
}

_ONE_DEVICE = "logitrt runs a model on one device"
_OWN_PLACEHOLDER = "the model's own placeholder is always used"
_RESIZE = "set it in the checkpoint's preprocessor_config.json, or use image_max_side"
_QUANTISE = "give an AWQ or GPTQ checkpoint instead"
# What we lack: the values, besides None, that do not ask for it, and what to say about any other.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "autogptq": ((False, True), "give the checkpoint's folder as pretrained"),
    "data_parallel_size": ((1,), _ONE_DEVICE),
    "delta": ((), "add it to the checkpoint first"),
    "device_map": (("auto",), "pick a GPU with CUDA_VISIBLE_DEVICES"),
    "enable_expert_parallel": ((False,), _ONE_DEVICE),
    "gguf_file": ((), "give a safetensors checkpoint instead"),
    "image_string": ((), _OWN_PLACEHOLDER),
    "image_token_id": ((), _OWN_PLACEHOLDER),
    "kv_cache_dtype": (("auto",), "the K/V cache has the model's dtype"),
    "limit_mm_per_prompt": ((), "set max_images instead"),
    "load_in_4bit": ((False,), _QUANTISE),
    "load_in_8bit": ((False,), _QUANTISE),
    "max_pixels": ((), _RESIZE),
    "min_pixels": ((), _RESIZE),
    "mixed_precision_dtype": ((), "set dtype instead"),
    "parallelize": ((False,), _ONE_DEVICE),
    "pipeline_parallel_size": ((1,), _ONE_DEVICE),
    "softmax_dtype": (("float32", "float"), "logprobs are always computed in float32"),
    "subfolder": (("",), "download that folder, and give it as pretrained"),
    "tensor_parallel_size": ((1,), _ONE_DEVICE),
    "tokenizer_mode": (("auto", "hf"), "logitrt reads the model's tokenizer.json"),
    "tp_plan": ((), _ONE_DEVICE),
}

_ENGINE_FLAGS = {*inspect.signature(llm_arguments).parameters, *inspect.signature(LLM).parameters} - {
    "model",
    "kv_cache_config",
    "max_lora_rank",
    "other",
    "other_flags",
}
_FLAGS_THAT_CHANGE_RESULTS = ("dtype", "revision", "tokenizer", "tokenizer_revision")


def engine_flags(device: str | None, model_args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that the engine needs, under our names. Raises `ValueError` for one that we cannot honour."""
    flags = {}
    for name, value in model_args.items():
        if name in _UNSUPPORTED:
            _check_asks_for_nothing(name, value)
        elif name in _ENGINE_FLAGS or name in _RENAMED or name in ("enforce_eager", "tokenizer_revision"):
            if value is not None:
                flags[name] = value
        elif name not in _WITHOUT_EFFECT:
            raise ValueError(f"the model argument {name}={value!r} is not supported; leave it out")

    if "max_num_seqs" in flags:  # lm-eval's --max_batch_size gives way to it, as it does for vllm
        flags.pop("max_batch_size", None)
    for theirs, ours in _RENAMED.items():
        if theirs in flags:
            _set_once(flags, ours, flags.pop(theirs), theirs)
    if "enforce_eager" in flags:
        is_eager = validation.flag("enforce_eager", flags.pop("enforce_eager"))
        _set_once(flags, "cuda_graph", not is_eager, "enforce_eager")

    # For `hf`, the back end is the kind of model.
    for name, defaults in {"backend": ("default", "causal"), "revision": ("main",), "dtype": ("auto",)}.items():
        if flags.get(name) in defaults:
            del flags[name]
    if "revision" in flags:
        flags["revision"] = str(flags["revision"])  # lm-eval reads a revision of digits as a number
    if device == "cpu":
        flags.setdefault("backend", "onnxruntime")
    elif device not in (None, "cuda", "cuda:0"):  # lm-eval's command says cuda:0 unless told otherwise
        raise ValueError(f"device={device!r} is not supported; pick a GPU with CUDA_VISIBLE_DEVICES")
    return flags


def _check_asks_for_nothing(name: str, value: object) -> None:
    neutral_values, advice = _UNSUPPORTED[name]
    if name.endswith("dtype") and value is not None:
        value = str(value).removeprefix("torch.")
    if value is not None and value not in neutral_values:
        raise ValueError(f"the model argument {name}={value!r} is not supported; {advice}")


def _set_once(flags: dict[str, Any], name: str, value: object, alias: str) -> None:
    if flags.setdefault(name, value) != value:
        raise ValueError(f"{alias} and {name} set the same thing, and disagree; give only one")


class FoundAdapter(NamedTuple):
    name: str
    folder: Path
    commit: str  # empty unless it is from the hub


def find_adapter(
    peft: str | os.PathLike[str] | None, lora_local_path: str | os.PathLike[str] | None, revision: str | None
) -> FoundAdapter | None:
    """As for `hf`, the model's revision is also that of a `peft` on the hub."""
    if peft and lora_local_path:
        raise ValueError("peft and lora_local_path set the same thing; give only one")
    if not (source := peft or lora_local_path):
        return None
    try:
        is_local = not isinstance(source, str) or Path(source).expanduser().exists()
        folder = locate(source, revision) if peft and revision and not is_local else locate_adapter(source)
    except ValueError as error:
        raise ValueError(f"{'peft' if peft else 'lora_local_path'}: {error}") from None
    return FoundAdapter(os.fspath(source), folder, "" if is_local else folder.name)


def open_llm(pretrained: str | os.PathLike[str] | LLM, flags: Mapping[str, Any], adapter: Path | None) -> LLM:
    """`flags` come from `engine_flags`."""
    if isinstance(pretrained, LLM):
        _check_running_llm(pretrained, flags)
        return pretrained
    flags = dict(flags) | arguments_for_adapter(adapter)
    if "tokenizer_revision" in flags:
        revision = str(flags.pop("tokenizer_revision"))
        source = flags.get("tokenizer", pretrained)
        flags["tokenizer"] = locate(source, None if revision == "main" else revision, weights=False)
    return LLM(pretrained, **llm_arguments(**flags))


def _check_running_llm(llm: LLM, flags: Mapping[str, Any]) -> None:
    ignored = dict(flags)
    if ignored.get("backend") == llm.backend:
        del ignored["backend"]
    if "dtype" in ignored and check_backend_and_dtype("auto", ignored["dtype"]) == llm.engine.dtype:
        del ignored["dtype"]
    for name in _FLAGS_THAT_CHANGE_RESULTS:
        if name in ignored:
            raise ValueError(f"{name} cannot change an LLM that is already running; give it to the LLM instead")
    if ignored:
        logger.warning("the LLM is already running, so it keeps its own %s", ", ".join(ignored))


def check_quantization(llm: LLM, quantization: str | None) -> None:
    """vLLM would quantise a checkpoint that is not stored that way, and we would not."""
    stored = llm.engine.model_info.manifest.config.get("quantization_config") or {}
    if quantization is not None and str(quantization).removesuffix("_marlin") != stored.get("quant_method"):
        raise ValueError(f"quantization={quantization!r} is not how this checkpoint is stored; leave it out")


def hub_commit(pretrained: str | os.PathLike[str] | LLM, revision: str | None) -> str:
    """The commit that a hub name stands for. It is empty for any other model, as it is for `hf`."""
    if not isinstance(pretrained, str) or Path(pretrained).expanduser().exists():
        return ""
    return locate(pretrained, revision, weights=False).name  # the hub's cache names a snapshot by its commit
