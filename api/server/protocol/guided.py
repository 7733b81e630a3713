"""The ways to ask for guided decoding: OpenAI's `response_format`, vLLM's `structured_outputs`, and our own."""

from typing import Annotated, Any, Literal

from pydantic import Field

from logitrt.api.params import GuidedDecodingParams
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.base import StrictModel


class GuidedDecoding(StrictModel):
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    grammar: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    json_object: bool | None = None


class StructuredOutputs(GuidedDecoding):
    # vLLM's clients send these too. Only the values that ask for nothing are taken.
    disable_any_whitespace: Literal[False] | None = None
    disable_additional_properties: Literal[False] | None = None
    whitespace_pattern: None = None
    structural_tag: None = None


class NamedSchema(StrictModel):
    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # ignored: a schema is always enforced


class ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


def to_guided_decoding_params(
    response_format: ResponseFormat | None,
    guided_decoding: GuidedDecoding | None,
    structured_outputs: StructuredOutputs | None = None,
) -> GuidedDecodingParams | None:
    if guided_decoding and structured_outputs:
        raise ApiError(400, "give structured_outputs or guided_decoding, not both", param="structured_outputs")
    name = "structured_outputs" if structured_outputs else "guided_decoding"
    guided_decoding = guided_decoding or structured_outputs
    response_format = response_format or ResponseFormat(type="text")
    size = len(response_format.model_dump_json())
    if guided_decoding:
        size += len(guided_decoding.model_dump_json())
    limits.check(f"the size of response_format and {name}", size, limits.MAX_GRAMMAR_CHARACTERS)

    named_schema = response_format.json_schema
    if (response_format.type == "json_schema") != (named_schema is not None):
        message = "response_format has json_schema if, and only if, that is its type"
        raise ApiError(400, message, param="response_format")
    if guided_decoding and response_format.type != "text":
        raise ApiError(400, f"give response_format or {name}, not both", param=name)

    if guided_decoding:
        fields = guided_decoding.model_dump(by_alias=True, exclude_none=True, include=set(GuidedDecoding.model_fields))
        return GuidedDecodingParams(**fields)
    if named_schema:
        return GuidedDecodingParams(json=named_schema.json_schema)
    if response_format.type == "json_object":
        return GuidedDecodingParams(json_object=True)
    return None
