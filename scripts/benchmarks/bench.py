"""The model under test, loaded in logitrt and in transformers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.floor import Floor
from benchmarks.trace import Span, trace_gpu
from logitrt import LLM, KvCacheConfig
from logitrt.build.builder import build_engine
from logitrt.build.engine.manifest import Manifest
from logitrt.build.engine.tokenizer import load_tokenizer
from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.hub import locate
from logitrt.runtime.backends.select import choose_backend, unavailable_reason
from logitrt.runtime.config import EngineOptions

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
SHAPES = {
    "1b": SHAPE_1B,
    "8b": SHAPE_1B
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "tie_word_embeddings": False},
}


@dataclass
class Bench:
    on_gpu: bool
    model: str | None
    rounds: int
    scratch: Path
    shape: str = "1b"
    quick: bool = False
    tokens: int | None = None  # the length of the everyday suite's texts
    image_model: str | None = None  # for the images suite
    hybrid_model: str | None = None  # for the hybrid suite
    shrink: int = 1  # divides the size of each workload, on the emulator
    trace: Callable[[Callable[[], object]], list[Span]] = trace_gpu

    def with_model(self, model: str, folder: str) -> "Bench":
        """The same settings and back ends, for another model. Its engine goes in `folder` of the scratch space."""
        other = replace(self, model=model, scratch=self.scratch / folder)
        other.backends = self.backends
        return other

    def sized(self, number: int) -> int:
        """A workload's size, shrunk when only the benchmark's own code is being tried."""
        return number if self.shrink == 1 else max(2, number // self.shrink)

    @cached_property
    def backends(self) -> list[str]:
        """The back ends to measure, with the default first."""
        return self.gpu_backends() if self.on_gpu else ["onnxruntime"]

    def gpu_backends(self) -> list[str]:
        """The one that `auto` picks, and unless `quick` the other too, if it runs when named."""
        default = choose_backend(EngineOptions(dtype="bfloat16")).backend
        other = "cublas" if default == "tensorrt" else "tensorrt"
        if self.quick or unavailable_reason(other, EngineOptions(backend=other)):
            return [default]
        return [default, other]

    def target(self, llm: LLM, ratio: float) -> float | None:
        """Targets against the floor apply only to the default back end. The other is measured for comparison."""
        return ratio if llm.backend == self.backend else None

    @cached_property
    def spec(self) -> ModelSpec:
        return Manifest.read(self.engine).spec

    @cached_property
    def floor(self) -> Floor:
        return Floor(self.spec, self.device, self.dtype)

    @property
    def device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    @property
    def backend(self) -> str:
        return self.backends[0]

    @property
    def dtype(self) -> str:
        return "bfloat16" if self.on_gpu else "float32"

    @cached_property
    def checkpoint(self) -> Path:
        """The model that was named. By default, SmolLM2 on a CPU, and a Llama with random weights on a GPU."""
        if self.model or not self.on_gpu:
            return locate(self.model or "HuggingFaceTB/SmolLM2-135M-Instruct")
        return self.random_checkpoint(self.shape, transformers.LlamaConfig(**SHAPES[self.shape]))

    def random_checkpoint(self, name: str, config: transformers.PreTrainedConfig) -> Path:
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        folder = self.scratch / name
        model.save_pretrained(folder)
        # The weights are random, so any tokenizer will do.
        load_tokenizer(locate("EleutherAI/pythia-14m", weights=False)).save_pretrained(folder)
        return folder

    @cached_property
    def engine(self) -> Path:
        return build_engine(
            self.checkpoint, self.scratch / "engine", backend="auto" if self.on_gpu else "onnxruntime", dtype=self.dtype
        )

    @cached_property
    def peer(self) -> transformers.PreTrainedModel:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(self.checkpoint, dtype=getattr(torch, self.dtype))
        return loaded.to(self.device).eval()

    def open_llm(self, backend: str | None = None, kv_tokens: int | None = None, **options: Any) -> LLM:
        cache = KvCacheConfig(free_gpu_memory_fraction=0.6, max_tokens=kv_tokens)  # the peers need room too
        if self.shrink > 1:
            options["max_num_tokens"] = self.sized(8192)
        return LLM(self.engine, backend=backend or self.backend, dtype=self.dtype, kv_cache_config=cache, **options)

    def random_ids(self, lengths: list[int], seed: int) -> list[list[int]]:
        """A list of ids for each length. Give each round its own seed, so that no cache carries over."""
        rng = np.random.default_rng(seed)
        end_id = min(self.spec.vocab_size, 30000)
        return [rng.integers(100, end_id, length).tolist() for length in lengths]
