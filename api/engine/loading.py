"""From the arguments of `LLM`, which the commands share, to a running engine."""

import os
from functools import partial
from typing import Any

from logitrt.api.engine.dispatcher import Dispatcher
from logitrt.api.engine.handle import EngineHandle
from logitrt.api.engine.stats import StatLogger
from logitrt.api.inputs import validation
from logitrt.api.inputs.tokenizer import Tokenizer, open_tokenizer
from logitrt.api.params import KvCacheConfig
from logitrt.build.builder import open_model
from logitrt.build.engine.manifest import Manifest
from logitrt.build.options import check_backend_and_dtype
from logitrt.runtime.backends.cpu.memory import check_fits
from logitrt.runtime.backends.select import choose_backend
from logitrt.runtime.config import DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS, EngineOptions
from logitrt.runtime.process import InprocClient, SubprocessClient


def engine_options(
    *,
    backend: str,
    dtype: object,
    max_batch_size: int | None,
    max_num_tokens: int | None,
    max_seq_len: int | None,
    kv_cache_config: KvCacheConfig | None,
    use_cuda_graph: bool,
    deterministic: bool,
    enable_lora: bool = False,
    max_loras: int = DEFAULT_MAX_LORAS,
    max_lora_rank: int = DEFAULT_MAX_LORA_RANK,
    seed: int | None = None,
) -> EngineOptions:
    """Checks the arguments, so that a bad one is refused before any download or build."""
    if not isinstance(kv_cache_config, KvCacheConfig | None):
        raise ValueError(f"kv_cache_config must be a KvCacheConfig, not {kv_cache_config!r}")
    # Making a copy checks the fields again, which the caller may have changed.
    cache = KvCacheConfig(**vars(kv_cache_config or KvCacheConfig()))
    enable_lora = validation.flag("enable_lora", enable_lora)
    max_loras = validation.integer("max_loras", max_loras, minimum=1)
    max_lora_rank = validation.integer("max_lora_rank", max_lora_rank, minimum=1)
    options = EngineOptions(
        backend=backend,
        dtype=check_backend_and_dtype(backend, dtype),
        max_batch_size=validation.optional_integer("max_batch_size", max_batch_size, 1),
        max_num_tokens=validation.optional_integer("max_num_tokens", max_num_tokens, 1),
        max_seq_len=validation.optional_integer("max_seq_len", max_seq_len, 1),
        kv_tokens=cache.max_tokens,
        memory_fraction=cache.free_gpu_memory_fraction or EngineOptions.memory_fraction,
        reuse=cache.enable_block_reuse,
        use_cuda_graph=validation.flag("use_cuda_graph", use_cuda_graph),
        deterministic=validation.flag("deterministic", deterministic),
        max_loras=max_loras if enable_lora else 0,
        max_lora_rank=max_lora_rank if enable_lora else 0,
        seed=validation.optional_integer("seed", seed),
    )
    choose_backend(options)  # raises if this machine cannot run the back end
    return options


def open_engine(
    model: str | os.PathLike[str],
    options: EngineOptions,
    *,
    revision: str | None = None,
    tokenizer: object = None,
    own_process: bool = False,
    stat_logger: StatLogger | None = None,
) -> EngineHandle:
    """Finds or builds the model's engine folder, and starts its engine core on a thread or in its own process."""
    is_on_cpu = choose_backend(options).backend == "onnxruntime"
    folder = open_model(model, revision, check=partial(check_fits, options=options) if is_on_cpu else None)
    opened_tokenizer = open_tokenizer(folder, tokenizer)
    client = SubprocessClient(folder, options) if own_process else InprocClient(folder, options)
    dispatcher = Dispatcher(client, sort_prompts=options.reuse, stat_logger=stat_logger)
    return EngineHandle(folder, opened_tokenizer, dispatcher, options.dtype, options.seed)


def read_model(
    model: str | os.PathLike[str], *, revision: str | None = None, tokenizer: object = None
) -> tuple[Manifest, Tokenizer | None]:
    """Those that `open_engine` would use, without starting an engine."""
    folder = open_model(model, revision)
    return folder.manifest, open_tokenizer(folder, tokenizer)


def llm_arguments(
    kv_cache_tokens: int | None = None,
    free_gpu_memory_fraction: float | None = None,
    block_reuse: bool = True,
    cuda_graph: bool = True,
    **other_flags: Any,
) -> dict[str, Any]:
    """From the commands' engine flags to the keywords of `LLM`. The other flags have the same names in both."""
    kv_cache_config = KvCacheConfig(
        enable_block_reuse=block_reuse,
        free_gpu_memory_fraction=free_gpu_memory_fraction,
        max_tokens=kv_cache_tokens,
    )
    return {"kv_cache_config": kv_cache_config, "use_cuda_graph": cuda_graph, **other_flags}
