"""What every request body shares."""

from collections.abc import Mapping
from itertools import islice
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from logitrt.api.server import limits
from logitrt.api.server.protocol.fields import IGNORED, Refusal

_MAX_FIELDS = 256  # more than any model has, so this many always include an unknown one

# With `fail_fast`, a list fails at its first bad item. Describing a million of them would take minutes.
TokenIds = Annotated[list[int], Field(fail_fast=True)]
TextOrIds = str | TokenIds
TextOrIdsList = Annotated[list[TextOrIds], Field(fail_fast=True, max_length=limits.MAX_PROMPTS)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
Ignored = Annotated[Any, IGNORED]


def requires_one_of(*names: str) -> dict[str, Any]:
    """For a request's JSON schema."""
    return {"anyOf": [{"properties": {name: {}}, "required": [name]} for name in names]}


class StrictModel(BaseModel):
    """Refuses an unknown field, and converts no value: "5" is not a number."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _keep_few_fields(cls, fields: object) -> object:
        """Every unknown field gets an error of its own, and one is enough."""
        if isinstance(fields, dict) and len(fields) > _MAX_FIELDS:
            return dict(islice(fields.items(), _MAX_FIELDS))
        return fields


class BaseRequest(StrictModel):
    max_json_values: ClassVar[int] = limits.MAX_JSON_VALUES
    refused_fields: ClassVar[Mapping[str, Refusal]] = {}

    model: str | None = None
    user: Ignored = None
    metadata: Ignored = None
