"""The Python entry point."""

import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.engine.loading import engine_options, open_engine
from logitrt.api.engine.other_arguments import check_other_arguments
from logitrt.api.engine.trainer_methods import TrainerMethods
from logitrt.api.methods.generation import GenerationMethods
from logitrt.api.methods.scoring import ScoringMethods
from logitrt.api.params import KvCacheConfig
from logitrt.build.builder import save_engine
from logitrt.runtime.config import DEFAULT_MAX_LORA_RANK, DEFAULT_MAX_LORAS
from logitrt.utils.log import set_up_logging

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


class LLM(GenerationMethods, ScoringMethods, TrainerMethods):
    """A model that is loaded and running. Use it in a `with` block, or call `shutdown`, to free the device.

    It is safe to call from several threads, whose requests share batches and the cache. It cannot be pickled, or used
    in a forked child. In every method, bad input raises `ValueError`, and a request that fails while it runs raises
    `EngineError`.

    If the model takes images, a prompt or a context may be `{"prompt": "… <image> …", "images": […]}`, with the model's
    own placeholder once for each image, and a message may have the parts `{"type": "image", "image": …}` and
    `{"type": "image_url", "image_url": {"url": …}}`. An image is a Pillow image, a path, a file's bytes, a uint8 array
    or a `data:` URL. No other URL is fetched.

    Every method that runs inputs takes `lora_request` and `cache_salt`: one for all the inputs, or a list with one or
    None for each. A `LoRARequest` names an adapter. A salt is a string, which a prompt's dict may also hold as
    "cache_salt". Inputs share the cache only if they have the same adapter and the same salt.

    Args:
        model: A hub name, a checkpoint folder or an engine folder.
        tokenizer: A hub name, a folder or a transformers tokenizer, to use in place of the model's own.
        revision: A branch, tag or commit of a hub model.
        backend: "auto", "tensorrt", "cublas" or "onnxruntime", which runs on the CPU.
        dtype: "auto", "float16", "bfloat16" or "float32".
        max_batch_size: The most sequences that generate at once; more wait. It does not limit scoring.
        max_num_tokens: The most tokens computed in one step. A longer prompt is split over several.
        max_seq_len: The longest sequence, if it should be less than the model's.
        kv_cache_config: The size of the K/V cache, and whether prefixes are reused.
        use_cuda_graph: Whether GPU steps run as CUDA graphs. It changes only the speed.
        deterministic: Whether each result has the same bits in any batch.
        enable_lora: Whether requests may have a `lora_request`.
        max_loras: The most different adapters in one step; requests with others wait.
        max_lora_rank: The highest rank that an adapter may have.
        seed: Seeds the requests that have no seed of their own, each differently, in the order that they are made.
        enable_trtllm_sampler, enable_chunked_prefill: Accepted for TensorRT-LLM's scripts. They change nothing.
        other: TensorRT-LLM's other arguments. One that cannot change a result is ignored, and the rest are refused by
            name.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        tokenizer: "str | os.PathLike[str] | PreTrainedTokenizerFast | None" = None,
        revision: str | None = None,
        backend: str = "auto",
        dtype: object = "auto",
        max_batch_size: int | None = None,
        max_num_tokens: int | None = None,
        max_seq_len: int | None = None,
        kv_cache_config: KvCacheConfig | None = None,
        use_cuda_graph: bool = True,
        deterministic: bool = False,
        enable_lora: bool = False,
        max_loras: int = DEFAULT_MAX_LORAS,
        max_lora_rank: int = DEFAULT_MAX_LORA_RANK,
        seed: int | None = None,
        enable_trtllm_sampler: bool = False,
        enable_chunked_prefill: bool = True,
        **other: Any,
    ) -> None:
        set_up_logging()
        arguments = check_other_arguments(
            other,
            backend=backend,
            dtype=dtype,
            max_batch_size=max_batch_size,
            max_num_tokens=max_num_tokens,
            max_seq_len=max_seq_len,
            kv_cache_config=kv_cache_config,
            use_cuda_graph=use_cuda_graph,
            deterministic=deterministic,
            enable_lora=enable_lora,
            max_loras=max_loras,
            max_lora_rank=max_lora_rank,
            seed=seed,
        )
        self._options = engine_options(**arguments)
        self._overrides_tokenizer = tokenizer is not None
        self._engine = open_engine(model, self._options, revision=revision, tokenizer=tokenizer)
        self._finalizer = weakref.finalize(self, self._engine.shutdown)

    @property
    def engine(self) -> EngineHandle:
        """The handle for logitrt's own commands, tests and benchmarks. It is not released API, and may change."""
        return self._engine

    @property
    def backend(self) -> str:
        """The back end in use: "tensorrt", "cublas" or "onnxruntime"."""
        return self._engine.backend

    @property
    def tokenizer(self) -> "PreTrainedTokenizerFast | None":
        """The transformers tokenizer, or None if the model has none."""
        tokenizer = self._engine.model_info.tokenizer
        return None if tokenizer is None else tokenizer.hf_tokenizer

    @property
    def max_seq_len(self) -> int:
        """The most tokens that one sequence may have, and so the longest window."""
        return self._engine.limits.max_seq_len

    @property
    def weight_version(self) -> int:
        """How many weight updates have taken effect. Every result carries the version that computed it."""
        return self._engine.weight_version

    def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]) -> int:
        """Replaces some or all of the weights, empties the cache, and returns the new `weight_version`.

        Requests made before this call finish on the old weights, and later ones wait for the new. After `pause`, it
        applies at once, and requests under way go on with the new weights. An update that is refused changes nothing.

        Args:
            source: A checkpoint, adapter or engine folder of the same architecture. Or NumPy or DLPack arrays under
                Hugging Face's names, as a mapping or as (name, array) pairs: `model.state_dict()`,
                `model.named_parameters()` or any part of them. A generator may reuse its buffer, and nothing changes
                unless it runs to its end. Weights that are not finite in the engine's dtype are refused.
        """
        update = self._engine.prepare_update(source)
        return self._engine.update_weights(update).result()

    def stats(self) -> dict[str, int]:
        """Counters as of the last step.

        Totals since the start: `prompt_tokens`, `cached_tokens`, `computed_tokens`, `cached_logprobs`,
        `generated_tokens`, `encoded_tiles`, `preemptions`.
        The present state: `running`, `waiting`, `kv_tokens_used`, `kv_tokens_total`, `weight_version`.
        """
        return self._engine.stats()

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Writes an engine folder, as `build-engine` would with this LLM's `dtype` and `max_num_tokens`."""
        if self.weight_version:
            raise ValueError("save would lose what update_weights changed; run build-engine on the new checkpoint")
        return save_engine(
            self._engine.folder,
            directory,
            dtype=self._options.dtype,
            max_num_tokens=self._options.max_num_tokens,
            tokenizer=self.tokenizer if self._overrides_tokenizer else None,
        )

    def shutdown(self) -> None:
        """Cancels what is running, and frees the device. Calling it again does nothing."""
        self._finalizer()

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an LLM cannot be pickled or deep-copied, because it holds a running engine. Send the model's name and "
            "make an LLM in each worker, or share this one between threads (with datasets.map, leave num_proc out)"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
