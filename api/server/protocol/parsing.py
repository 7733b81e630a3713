"""From a body's bytes to a checked request, or to an error that names the field.

FastAPI's own parsing will not do. It runs on the event loop, where a large body would stall every stream, and it
refuses a body without a JSON content type, which is what `curl -d` sends.
"""

import json
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from logitrt.api.server.errors import ApiError
from logitrt.api.server.protocol.base import BaseRequest
from logitrt.api.server.protocol.json_size import JsonSize

RequestT = TypeVar("RequestT", bound=BaseRequest)

_MAX_QUOTED_CHARACTERS = 80
_MAX_REASONS = 3
_TYPE_NAMES = ("str", "int", "float", "bool")
_LARGE_BODY_BYTES = 2**18
_MAX_SHARED_INTEGERS = 2**18


def parse_request(request_type: type[RequestT], body: bytes) -> RequestT:
    """A field that is `null` counts as absent."""
    JsonSize("the body", request_type.max_json_values).add(body)
    value = _parse_json(body)
    if not isinstance(value, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = {name: item for name, item in value.items() if item is not None}
    for name, refusal in request_type.refused_fields.items():
        if name in fields and not refusal.allows(fields.pop(name)):
            raise ApiError(400, f"{name} is not supported: {refusal.reason}", param=name, code="unsupported_parameter")
    for name in fields:
        if name not in request_type.model_fields:
            quoted = name[:_MAX_QUOTED_CHARACTERS]
            raise ApiError(400, f"{quoted} is not supported", param=quoted, code="unsupported_parameter")
    try:
        return request_type.model_validate(fields)
    except ValidationError as error:
        raise _first_bad_field(error) from None


def _parse_json(body: bytes) -> object:
    # Not `pydantic_core.from_json`: its limit on nesting cannot be set, and it refuses the whole body for half an
    # emoji, even in a field that we ignore.
    hooks = _large_body_hooks() if len(body) > _LARGE_BODY_BYTES else {}
    try:
        return json.loads(body.decode("utf-8-sig"), parse_constant=_refuse_constant, **hooks)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None


def _large_body_hooks() -> dict[str, Any]:
    """The parser lets other threads run only while it calls Python code. Equal ids also get to share one object."""
    integers: dict[str, int] = {}

    def parse_int(text: str) -> int:
        value = integers.get(text)
        if value is None:
            value = int(text)
            if len(integers) < _MAX_SHARED_INTEGERS:
                integers[text] = value
        return value

    return {"parse_int": parse_int, "parse_float": lambda text: float(text), "object_hook": lambda fields: fields}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")  # Python would accept NaN and Infinity


def _first_bad_field(error: ValidationError) -> ApiError:
    all_problems = error.errors(include_input=False, include_url=False)
    location = all_problems[0]["loc"]
    param = str(location[0]) if location else "the body"
    problems = [problem for problem in all_problems if problem["loc"][:1] == location[:1]]

    subject = param
    # A misspelt field is also a missing one, and the misspelling says more.
    problems.sort(key=lambda problem: problem["type"] != "extra_forbidden")
    if inner := next(filter(None, map(_inner_field, problems)), None):
        subject = f"{param} ({inner[:_MAX_QUOTED_CHARACTERS]})"
        problems = [problem for problem in problems if _inner_field(problem) == inner]

    # A field that takes several types has a problem for each. The telling ones are those where the type was right.
    telling = [problem for problem in problems if not problem["type"].endswith("_type")] or problems
    reasons = dict.fromkeys(problem["msg"] for problem in telling[:_MAX_REASONS])
    return ApiError(400, f"{subject}: {'; or '.join(reasons)}", param=param)


def _inner_field(problem: ErrorDetails) -> str | None:
    """The field inside a field that has the problem, if any. A location also holds indices and names of types."""
    if problem["type"] == "extra_forbidden":
        return str(problem["loc"][-1])
    steps = map(str, problem["loc"][1:])
    names = [step for step in steps if step.isidentifier() and step.islower() and step not in _TYPE_NAMES]
    return names[-1] if names else None
