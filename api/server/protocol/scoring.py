"""The bodies of `/v1/score` and `/v1/choose`."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag

from logitrt.api.scoring.options import ScoreOptions, SelectedIds
from logitrt.api.server import limits
from logitrt.api.server.protocol.base import BaseRequest, NumTopLogprobs, TextOrIds, TextOrIdsList, requires_one_of
from logitrt.api.server.protocol.generation import Label
from logitrt.api.server.protocol.images import ImageContext
from logitrt.api.server.protocol.messages import Messages, TemplateFields


class ChatContext(TemplateFields):
    """A conversation as a context."""

    messages: Messages


def _kind_of_object(context: object) -> str | None:
    """So that a bad object gets the errors of only the kind that it is meant to be."""
    if not isinstance(context, dict):
        return None
    is_prompt = "messages" not in context and not context.keys().isdisjoint(ImageContext.model_fields)
    return "Image" if is_prompt else "Chat"


_ContextObject = Annotated[
    Annotated[ChatContext, Tag("Chat")] | Annotated[ImageContext, Tag("Image")],
    Discriminator(_kind_of_object, custom_error_type="dict_type"),
]
_SHORT_LIST = Field(fail_fast=True, max_length=limits.MAX_PROMPTS)
Context = TextOrIds | _ContextObject


class ScoreRequest(BaseRequest, TemplateFields):
    model_config = ConfigDict(json_schema_extra=requires_one_of("sequences", "messages"))

    sequences: TextOrIds | TextOrIdsList | None = None
    context: Context | Annotated[list[Context | None], _SHORT_LIST] | None = None
    messages: Messages | Annotated[list[Messages], _SHORT_LIST, Field(min_length=1)] | None = None
    turns: Literal["all", "last"] = "all"
    top_logprobs: NumTopLogprobs = 0
    token_ids: list[Any] | None = None
    tokens: Annotated[list[str], Field(fail_fast=True, max_length=limits.MAX_TOKEN_STRINGS)] | None = None
    entropy: bool = False
    full: bool = False
    temperature: float = 1.0
    add_special_tokens: bool = True  # but with `messages`, only if it is given: the template writes its own
    window: int | None = None
    stride: int | None = None
    cache_salt: Label | None = None

    def to_score_options(self, token_ids: SelectedIds | None) -> ScoreOptions:
        """`token_ids` are those of that field, or of `tokens`."""
        may_add_special_tokens = self.messages is None or "add_special_tokens" in self.model_fields_set
        return ScoreOptions(
            top_logprobs=self.top_logprobs,
            token_ids=token_ids,
            entropy=self.entropy,
            full=self.full,
            temperature=self.temperature,
            add_special_tokens=self.add_special_tokens and may_add_special_tokens,
            window=self.window,
            stride=self.stride,
            check_size=limits.check_response_size if self.window is None else limits.check_windowed_size,
            check_windows=limits.check_num_windows,
        )


class ChooseRequest(BaseRequest):
    context: Context | Annotated[list[Context], _SHORT_LIST]
    choices: TextOrIdsList | Annotated[list[TextOrIdsList], _SHORT_LIST]
    method: str = "token_length_normalized"
    end: str | None = None
    add_special_tokens: bool = True
    cache_salt: Label | None = None
