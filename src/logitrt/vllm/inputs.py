"""The names of `vllm.inputs`."""

from logitrt.vllm import PromptType, TextPrompt, TokensPrompt

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]
