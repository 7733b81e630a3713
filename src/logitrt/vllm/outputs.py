"""The names of `vllm.outputs`."""

from logitrt.vllm import CompletionOutput, RequestOutput

__all__ = ["CompletionOutput", "RequestOutput"]
