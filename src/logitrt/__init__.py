"""TensorRT engines for Hugging Face language models, with log-probabilities you can trust."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from logitrt.api.compare import compare
    from logitrt.api.errors import EngineError
    from logitrt.api.llm import LLM
    from logitrt.api.logprobs import Logprob
    from logitrt.api.lora import LoRARequest
    from logitrt.api.outputs import CompletionOutput, RequestOutput
    from logitrt.api.params import GuidedDecodingParams, KvCacheConfig, SamplingParams
    from logitrt.api.scoring.chat import ChatScore
    from logitrt.api.scoring.choose import Choice
    from logitrt.api.scoring.compare import Comparison
    from logitrt.api.scoring.score import Score

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "ChatScore",
    "Choice",
    "Comparison",
    "CompletionOutput",
    "EngineError",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "Score",
    "compare",
]

# Each is imported on first use, so that importing one part of the package does not load the API and every back end.
_MODULES = {
    "ChatScore": "logitrt.api.scoring.chat",
    "Choice": "logitrt.api.scoring.choose",
    "Comparison": "logitrt.api.scoring.compare",
    "CompletionOutput": "logitrt.api.outputs",
    "EngineError": "logitrt.api.errors",
    "GuidedDecodingParams": "logitrt.api.params",
    "KvCacheConfig": "logitrt.api.params",
    "LLM": "logitrt.api.llm",
    "LoRARequest": "logitrt.api.lora",
    "Logprob": "logitrt.api.logprobs",
    "RequestOutput": "logitrt.api.outputs",
    "SamplingParams": "logitrt.api.params",
    "Score": "logitrt.api.scoring.score",
    "compare": "logitrt.api.compare",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(_MODULES[name]), name)
        globals()[name] = value
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
