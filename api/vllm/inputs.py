"""vLLM's prompts and messages, and what they are in ours."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypeAlias, TypedDict

from logitrt.api.compat import vllm
from logitrt.api.compat.rules import check_arguments


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    multi_modal_data: NotRequired[Mapping[str, Any] | None]
    cache_salt: NotRequired[str]


PromptType: TypeAlias = str | list[int] | TextPrompt | TokensPrompt


def native_prompt(prompt: Any) -> Any:
    """Without the keys that only vLLM has. Any other key is left for `logitrt.LLM` to judge."""
    if not isinstance(prompt, Mapping) or prompt.keys().isdisjoint(vllm.PROMPT_RULES.keys()):
        return prompt
    check_arguments("a prompt", prompt, vllm.PROMPT_RULES, prompt)
    return {key: value for key, value in prompt.items() if key not in vllm.PROMPT_RULES}


def native_messages(messages: Any) -> Any:
    """One conversation or several, with vLLM's "image_pil" parts as image parts."""
    if isinstance(messages, list | tuple):
        return [native_messages(each) for each in messages]
    if isinstance(messages, Mapping) and isinstance(messages.get("content"), list | tuple):
        return {**messages, "content": [_native_part(part) for part in messages["content"]]}
    return messages


def _native_part(part: object) -> object:
    if isinstance(part, Mapping) and "image_pil" in part:
        return {"type": "image", "image": part["image_pil"]}
    return part
