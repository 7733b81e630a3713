"""vLLM's engine arguments, and the `logitrt.LLM` that they describe."""

import json
import os
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self

from logitrt.api.compat import reasons, vllm
from logitrt.api.compat.rules import ArgumentError, check_attributes, takes_other_arguments
from logitrt.api.inputs import validation
from logitrt.api.llm import LLM
from logitrt.api.params import KvCacheConfig
from logitrt.build.weights.hub import locate
from logitrt.runtime.config import DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS

_AS_LONG_AS_THE_MODEL = (-1, "auto")
_THEIR_NAME_FOR = {
    "max_seq_len": "max_model_len",
    "max_batch_size": "max_num_seqs",
    "max_num_tokens": "max_num_batched_tokens",
    "kv_cache_config": "gpu_memory_utilization",
    "use_cuda_graph": "enforce_eager",
}
# The flags that `add_cli_args` adds, by what reads each one's value. `bool` stands for a switch.
_FLAGS: dict[Callable[[str], object], tuple[str, ...]] = {
    str: (
        *("model", "tokenizer", "revision", "tokenizer_revision", "dtype", "quantization"),
        *("logprobs_mode", "generation_config", "backend", "kv_cache_dtype", "load_format", "tokenizer_mode"),
    ),
    int: (
        *("seed", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_loras", "max_lora_rank"),
        *("max_logprobs", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"),
    ),
    float: ("gpu_memory_utilization",),
    json.loads: ("override_generation_config",),
    bool: (
        *("enable_prefix_caching", "enforce_eager", "enable_lora", "skip_tokenizer_init", "deterministic"),
        *("trust_remote_code", "enable_chunked_prefill", "disable_log_stats"),
    ),
}


@takes_other_arguments(vllm.ENGINE_RULES, _THEIR_NAME_FOR)
@dataclass
class EngineArgs:
    """The keywords of `LLM`. Of vLLM's others, one that cannot change a result is dropped, and the rest are refused.

    Attributes:
        quantization: It must be how the checkpoint is quantised already.
        seed: For the requests that have none. So a script samples the same tokens each time it is run.
        max_model_len, max_num_seqs, max_num_batched_tokens: Our `max_seq_len`, `max_batch_size` and `max_num_tokens`.
        gpu_memory_utilization: The most that the K/V cache may take of the memory that is free after loading.
        logprobs_mode: "raw_logprobs" or "processed_logprobs". Prompt logprobs are raw with either.
        generation_config: Where the defaults come from when a call has no `SamplingParams`: "auto" for the model's
            generation_config.json, "vllm" for nowhere, or a folder.
        skip_tokenizer_init: Whether results have no text.
        backend, deterministic: Those of `logitrt.LLM`. VLLM_BATCH_INVARIANT=1 also turns the second on.
    """

    model: str | os.PathLike[str]
    tokenizer: Any = None
    revision: str | None = None
    tokenizer_revision: str | None = None
    skip_tokenizer_init: bool = False
    dtype: object = "auto"
    quantization: str | None = None
    seed: int | None = 0
    max_model_len: int | str | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    enable_prefix_caching: bool | None = None
    enforce_eager: bool | None = False
    enable_lora: bool = False
    max_loras: int = DEFAULT_MAX_LORAS
    max_lora_rank: int = DEFAULT_MAX_LORA_RANK
    logprobs_mode: str = "raw_logprobs"
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    backend: str = "auto"
    deterministic: bool = False

    @staticmethod
    def add_cli_args(parser: ArgumentParser) -> ArgumentParser:
        """A flag that is not given is left out of the namespace, and so keeps its default here."""
        for read, names in _FLAGS.items():
            for name in names:
                spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
                kind: dict[str, Any] = {"action": BooleanOptionalAction} if read is bool else {"type": read}
                parser.add_argument(*spellings, default=SUPPRESS, **kind)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """The namespace may also hold the script's own flags."""
        names = {each.name for each in fields(cls)} | vllm.ENGINE_RULES.keys()
        return cls(**{name: value for name, value in vars(args).items() if name in names})


def open_native(args: EngineArgs) -> LLM:
    """Each value is checked here first, so that an error has the name that the script used."""
    check_attributes(args, vllm.ENGINE_RULES)
    if args.logprobs_mode not in ("raw_logprobs", "processed_logprobs"):
        raise ArgumentError(
            f"LLM cannot honour logprobs_mode={args.logprobs_mode!r}: choose 'raw_logprobs' or 'processed_logprobs'"
        )
    memory_fraction = args.gpu_memory_utilization
    if memory_fraction is not None and validation.number("gpu_memory_utilization", memory_fraction, 0, 1) == 0:
        raise ValueError("gpu_memory_utilization must be above 0")
    max_model_len = None if args.max_model_len in _AS_LONG_AS_THE_MODEL else args.max_model_len
    is_batch_invariant = os.environ.get("VLLM_BATCH_INVARIANT", "0") not in ("", "0")
    llm = LLM(
        args.model,
        tokenizer=_tokenizer(args),
        revision=args.revision,
        backend=args.backend,
        dtype=args.dtype,
        max_seq_len=validation.optional_integer("max_model_len", max_model_len, 1),
        max_batch_size=validation.optional_integer("max_num_seqs", args.max_num_seqs, 1),
        max_num_tokens=validation.optional_integer("max_num_batched_tokens", args.max_num_batched_tokens, 1),
        kv_cache_config=KvCacheConfig(
            enable_block_reuse=_switch("enable_prefix_caching", args.enable_prefix_caching, default=True),
            free_gpu_memory_fraction=memory_fraction,
        ),
        use_cuda_graph=not _switch("enforce_eager", args.enforce_eager, default=False),
        deterministic=is_batch_invariant or args.deterministic,
        enable_lora=args.enable_lora,
        max_loras=args.max_loras,
        max_lora_rank=args.max_lora_rank,
        seed=args.seed,
    )
    if args.quantization is not None and not _is_quantised_by(llm, args.quantization):
        llm.shutdown()
        raise ArgumentError(f"LLM cannot honour quantization={args.quantization!r}: {reasons.NO_QUANTISING}")
    return llm


def _switch(name: str, value: object, default: bool) -> bool:
    return default if value is None else validation.flag(name, value)


def _tokenizer(args: EngineArgs) -> Any:
    """None for the model's own."""
    source = args.model if args.tokenizer is None else args.tokenizer
    if source == args.model and args.tokenizer_revision in (None, args.revision):
        return None
    if args.tokenizer_revision is None:
        return source
    return locate(source, args.tokenizer_revision, weights=False)


def _is_quantised_by(llm: LLM, method: str) -> bool:
    settings = llm.engine.model_info.manifest.config.get("quantization_config") or {}
    return bool(settings.get("quant_method") == str(method).removesuffix("_marlin"))  # the suffix names only a kernel
