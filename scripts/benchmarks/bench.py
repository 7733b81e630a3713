"""The model under test, loaded in logitrt and in transformers."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from logitrt import LLM, KvCacheConfig
from logitrt.build.builder import build_engine
from logitrt.build.hub import locate

SHAPE_1B = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}


@dataclass
class Bench:
    on_gpu: bool
    model: str | None
    rounds: int
    scratch: Path

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def backend(self) -> str:
        return "tensorrt" if self.on_gpu else "onnxruntime"

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.on_gpu else "float32"

    @cached_property
    def checkpoint(self) -> Path:
        if self.model or not self.on_gpu:
            return locate(self.model or "HuggingFaceTB/SmolLM2-135M-Instruct")
        with torch.device("cuda"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE_1B))
        model.to(torch.bfloat16).save_pretrained(self.scratch / "1b")
        return self.scratch / "1b"

    @cached_property
    def engine(self) -> Path:
        return build_engine(self.checkpoint, self.scratch / "engine", backend=self.backend, dtype=self.dtype)

    @cached_property
    def peer(self) -> Any:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=getattr(torch, self.dtype))
        return loaded.to(self.device).eval()

    def open_llm(self, **options: Any) -> LLM:
        cache = KvCacheConfig(free_gpu_memory_fraction=0.5)  # the peer needs room too
        return LLM(self.engine, backend=self.backend, dtype=self.dtype, kv_cache_config=cache, **options)

    def random_ids(self, lengths: list[int], seed: int) -> list[list[int]]:
        """Each round takes its own seed, so that no cache carries over."""
        rng = np.random.default_rng(seed)
        return [rng.integers(100, min(self.peer.config.vocab_size, 30000), n).tolist() for n in lengths]
