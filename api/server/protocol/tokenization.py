"""The bodies of `/tokenize` and `/detokenize`."""

from pydantic import ConfigDict

from logitrt.api.server import limits
from logitrt.api.server.protocol.base import BaseRequest, Ignored, TokenIds, requires_one_of
from logitrt.api.server.protocol.fields import REFUSED_WITH_MESSAGES
from logitrt.api.server.protocol.messages import ChatFields, Messages


class TokenizeRequest(BaseRequest, ChatFields):
    model_config = ConfigDict(json_schema_extra=requires_one_of("prompt", "messages"))
    max_json_values = limits.MAX_JSON_VALUES_WITHOUT_IDS
    refused_fields = REFUSED_WITH_MESSAGES

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True  # but with `messages`, only if it is given: the template writes its own
    return_token_strs: bool = False
    response_format: Ignored = None  # no template is shown it


class DetokenizeRequest(BaseRequest):
    max_json_values = 2 * limits.MAX_DETOKENIZE_TOKENS  # the exact limit is checked once the body is parsed

    tokens: TokenIds
