"""What vLLM's scripts import, from `vllm` and from any module inside it. docs/migrating.md says what differs."""

from argparse import ArgumentParser as FlexibleArgumentParser  # `EngineArgs` adds each flag in both spellings
from gc import collect as cleanup_dist_env_and_memory  # an `LLM` frees the device when it is collected

from logitrt.api.logprobs import Logprob
from logitrt.api.lora import LoRARequest
from logitrt.api.vllm.engine import LLMEngine
from logitrt.api.vllm.engine_args import EngineArgs
from logitrt.api.vllm.inputs import PromptType, TextPrompt, TokensPrompt
from logitrt.api.vllm.llm import LLM
from logitrt.api.vllm.outputs import CompletionOutput, RequestOutput
from logitrt.api.vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

GuidedDecodingParams = StructuredOutputsParams  # its older name

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineArgs",
    "FlexibleArgumentParser",
    "GuidedDecodingParams",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PromptType",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "cleanup_dist_env_and_memory",
]
