"""The names of `vllm.sampling_params`."""

from logitrt.vllm import GuidedDecodingParams, RequestOutputKind, SamplingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
