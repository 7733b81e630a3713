"""Request bodies. A field that is not named here is refused, and `null` means absent."""

import json
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from logitrt.api.params import GuidedDecodingParams, SamplingParams
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError

# Lists fail at their first bad item: describing a million would take minutes.
Ids = Annotated[list[int], Field(fail_fast=True)]
Text = str | Ids
Texts = Annotated[list[Text], Field(fail_fast=True, max_length=limits.PROMPTS)]
Alternatives = Annotated[int, Field(ge=0, le=limits.ALTERNATIVES)]
Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


def _depth(data: bytes) -> int:
    characters = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    folded = characters | 0x20  # turns [ and ] into { and }
    marks = characters[(characters == ord('"')) | (folded == ord("{")) | (folded == ord("}"))] | 0x20
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    steps = (marks == ord("{")).view(np.int8) - (marks == ord("}")).view(np.int8)
    return int(np.cumsum(steps[outside], dtype=np.int32).max(initial=0))


def _no_constants(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str | None = None
    user: Any = None  # these two cannot change a result
    metadata: Any = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        limits.require("the body's depth of nesting", _depth(data), limits.NESTING)
        try:
            fields = json.loads(data.decode("utf-8-sig"), parse_constant=_no_constants)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body must be a JSON object")
        fields = {name: value for name, value in fields.items() if value is not None}
        if unknown := next((name for name in fields if name not in cls.model_fields), None):
            raise ApiError(400, f"{unknown[:80]} is not supported", unknown[:80], "unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problems = error.errors(include_input=False, include_url=False)
            param = str((*problems[0]["loc"], "the body")[0])
            own = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
            reasons = [problem for problem in own if not problem["type"].endswith("_type")] or own
            inner = "".join(
                f" ({part})" for part in reasons[0]["loc"][1:][-1:] if str(part).isidentifier() and len(own) == 1
            )
            raise ApiError(
                400, f"{param}{inner}: {'; or '.join(dict.fromkeys(p['msg'] for p in reasons[:3]))}", param
            ) from None


class StreamOptions(BaseModel):
    model_config = Body.model_config

    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Guidance(BaseModel):
    model_config = Body.model_config

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    grammar: str | None = None
    choice: Annotated[list[str], Field(fail_fast=True)] | None = None
    json_object: bool | None = None


class NamedSchema(BaseModel):
    model_config = Body.model_config

    json_schema: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(BaseModel):
    model_config = Body.model_config

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Sampling(BaseModel):
    """The fields that go to `SamplingParams` as they are."""

    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=limits.SAMPLES)] = 1
    best_of: Annotated[int, Field(le=limits.SAMPLES)] | None = None
    stop: Stop | Annotated[list[Stop], Field(fail_fast=True, max_length=limits.STOPS)] | None = None
    stop_token_ids: Annotated[Ids, Field(max_length=limits.PROMPTS)] | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=limits.PROMPTS)] | None = None
    bad: Stop | Annotated[list[Stop], Field(fail_fast=True, max_length=limits.STOPS)] | None = None
    bad_token_ids: Annotated[Ids, Field(max_length=limits.PROMPTS)] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    logprobs_mode: Literal["raw", "processed"] = "raw"


class GenerationBody(Body, Sampling):
    model_config = Body.model_config

    stream: bool = False
    stream_options: StreamOptions | None = None
    do_sample: bool = True  # as in transformers: false is greedy
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    guided_decoding: Guidance | None = None

    @property
    def samples(self) -> int:
        return max(self.n, self.best_of or 0)

    def _guidance(self) -> GuidedDecodingParams | None:
        wanted, own = self.response_format or ResponseFormat(type="text"), self.guided_decoding
        size = sum(len(each.model_dump_json()) for each in (wanted, own) if each)
        limits.require("the size of response_format and guided_decoding", size, limits.GRAMMAR_SIZE)
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise ApiError(400, "response_format has json_schema if, and only if, that is its type", "response_format")
        if wanted.type != "text":
            if own:
                raise ApiError(400, "give response_format or guided_decoding, not both", "guided_decoding")
            schema = wanted.json_schema.json_schema if wanted.json_schema else None
            return GuidedDecodingParams(json=schema, json_object=schema is None)
        return GuidedDecodingParams(**own.model_dump(by_alias=True, exclude_none=True)) if own else None

    def sampling_params(self, **own: Any) -> SamplingParams:
        fields: dict[str, Any] = {name: getattr(self, name) for name in Sampling.model_fields} | own
        if not self.do_sample:
            fields["temperature"] = 0.0
        return SamplingParams(**fields, guided_decoding=self._guidance())


class CompletionBody(GenerationBody):
    prompt: Text | Texts
    max_tokens: int = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True
    suffix: Literal[""] | None = None


class ChatBody(GenerationBody):
    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True, min_length=1, max_length=limits.PROMPTS)]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    add_special_tokens: bool = False  # the template writes its own
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True, max_length=limits.STOPS)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    # Accepted only where they ask for nothing.
    store: Literal[False] | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class ScoreBody(Body):
    sequences: Text | Texts
    context: Text | Annotated[list[Text | None], Field(fail_fast=True, max_length=limits.PROMPTS)] | None = None
    top_logprobs: Alternatives = 0
    token_ids: list[Any] | None = None
    entropy: bool = False
    full: bool = False
    temperature: float = 1.0
    add_special_tokens: bool = True


class ChooseBody(Body):
    context: Text
    choices: Texts
    method: str = "token_length_normalized"
    add_special_tokens: bool = True


class TokenizeBody(Body):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Ids


class UpdateBody(Body):
    path: str
