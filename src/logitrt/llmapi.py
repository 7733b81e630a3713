"""What TensorRT-LLM's scripts import, from `tensorrt_llm` and from any module inside it."""

from logitrt.api.compat.configs import (
    AttentionDpConfig,
    AutoDecodingConfig,
    BuildConfig,
    CudaGraphConfig,
    DraftTargetDecodingConfig,
    Eagle3DecodingConfig,
    EagleDecodingConfig,
    LoraConfig,
    MoeConfig,
    MTPDecodingConfig,
    NGramDecodingConfig,
    SchedulerConfig,
    TorchCompileConfig,
)
from logitrt.api.llm import LLM
from logitrt.api.lora import LoRARequest
from logitrt.api.outputs import CompletionOutput, RequestOutput
from logitrt.api.params import GuidedDecodingParams, KvCacheConfig, SamplingParams

__all__ = [
    "LLM",
    "AttentionDpConfig",
    "AutoDecodingConfig",
    "BuildConfig",
    "CompletionOutput",
    "CudaGraphConfig",
    "DraftTargetDecodingConfig",
    "Eagle3DecodingConfig",
    "EagleDecodingConfig",
    "GuidedDecodingParams",
    "KvCacheConfig",
    "LoRARequest",
    "LoraConfig",
    "MTPDecodingConfig",
    "MoeConfig",
    "NGramDecodingConfig",
    "RequestOutput",
    "SamplingParams",
    "SchedulerConfig",
    "TorchCompileConfig",
]
