"""The names of `vllm.lora.request`."""

from logitrt.vllm import LoRARequest

__all__ = ["LoRARequest"]
