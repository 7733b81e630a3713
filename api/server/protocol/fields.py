"""The fields of OpenAI's and vLLM's requests that we ignore or refuse. Every other field of a request type works."""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from logitrt.api.server.protocol.base import BaseRequest

FieldStatus: TypeAlias = Literal["works", "ignored", "refused"]


class _Ignored:
    """In a field's annotation, says that it cannot change a result."""


IGNORED = _Ignored()


class Refusal(NamedTuple):
    reason: str
    harmless: tuple[object, ...] = ()  # values that ask for nothing, and count as absent

    def allows(self, value: object) -> bool:
        return any(type(value) is type(harmless) and value == harmless for harmless in self.harmless)


_ONE_ENGINE = Refusal("there is no other engine to exchange a cache with", ({},))

REFUSED_IN_GENERATION = {
    "use_beam_search": Refusal("there is no beam search; best_of keeps the likeliest of several samples", (False,)),
    "logprob_token_ids": Refusal("/v1/score gives the logprobs of chosen token_ids", ([],)),
    "priority": Refusal("requests take turns", (0,)),
    "thinking_token_budget": Refusal("only max_tokens bounds the reasoning", (-1,)),
    "repetition_detection": Refusal("use repetition_penalty or max_tokens"),
    "watermarking": Refusal("text is never watermarked", (False,)),
    "vllm_xargs": Refusal("there are no extensions to read it", ({},)),
    "kv_transfer_params": _ONE_ENGINE,
    "ec_transfer_params": _ONE_ENGINE,
}
REFUSED_IN_COMPLETIONS = {
    "prompt_embeds": Refusal("a prompt is text or token ids", ([],)),
    "suffix": Refusal("write the model's own fill-in-the-middle tokens in the prompt", ("",)),
}
REFUSED_WITH_MESSAGES = {
    "chat_template": Refusal("a request cannot bring a template; start the server with --chat-template"),
    "mm_processor_kwargs": Refusal("images are prepared as the model's own processor config says", ({},)),
    "media_io_kwargs": Refusal("images are decoded in one way", ({},)),
}
REFUSED_IN_CHAT = {
    "audio": Refusal("answers are text"),
    "functions": Refusal("use tools"),
    "function_call": Refusal("use tool_choice"),
    "moderation": Refusal("nothing is moderated"),
    "store": Refusal("nothing is stored", (False,)),
    "verbosity": Refusal("ask for it in a message"),
    "web_search_options": Refusal("the server reaches no other host"),
}


def field_statuses(request_type: type["BaseRequest"]) -> dict[str, FieldStatus]:
    """A field that is not listed is refused too, but with no reason."""
    statuses: dict[str, FieldStatus] = {}
    for name, field in request_type.model_fields.items():
        statuses[name] = "ignored" if IGNORED in field.metadata else "works"
    for name in request_type.refused_fields:
        statuses[name] = "refused"
    return statuses
