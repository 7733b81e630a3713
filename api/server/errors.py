"""Errors, in OpenAI's shape. Its SDK retries 429 and 5xx, so bad input never gets one of those."""

import logging
from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.responses import Response

from logitrt.api.errors import EngineError, ErrorCode
from logitrt.api.inputs.model_info import ContextLengthError
from logitrt.api.server.encoding import json_response
from logitrt.api.server.request_log import current_request

logger = logging.getLogger("logitrt")

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_MAX_MESSAGE_CHARACTERS = 600
# These are found only while a request runs, but its own settings cause them.
_CALLERS_FAULTS = (ErrorCode.NO_TOKEN_ALLOWED, ErrorCode.GRAMMAR_FAILED)
_NOT_NOW = (ErrorCode.ASLEEP, ErrorCode.WEIGHTS_MISSING)


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.status = status
        self.body = {
            "error": {
                "message": message[:_MAX_MESSAGE_CHARACTERS],
                "type": _ERROR_TYPES.get(status, "invalid_request_error"),
                "param": param,
                "code": code,
            }
        }
        self._headers = headers

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def engine_unavailable(reason: str) -> ApiError:
    return ApiError(503, reason, code="engine_unavailable")


def as_api_error(error: Exception, unavailable_reason: str | None) -> ApiError:
    """`unavailable_reason` is the engine's, and is None while it runs."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail, headers=error.headers)
    if isinstance(error, ContextLengthError):
        # Some clients look for the code, and others for these words, which OpenAI and vLLM both use.
        return ApiError(400, f"the maximum context length is exceeded: {error}", code="context_length_exceeded")
    if isinstance(error, ValueError):
        return ApiError(400, str(error))
    if isinstance(error, EngineError):
        if error.code in _CALLERS_FAULTS:
            return ApiError(400, str(error))
        if unavailable_reason:
            return engine_unavailable(unavailable_reason)
        if error.code in _NOT_NOW:
            return ApiError(503, str(error), code=error.code)
        if error.code == ErrorCode.CANCELLED:  # by a pause or a sleep
            return ApiError(503, str(error), code="aborted")
        return ApiError(500, str(error))

    # A bug. The log gets the traceback without the message, which might quote a prompt.
    name = type(error).__name__
    exc_info = (type(error), Exception(name), error.__traceback__)
    logger.error("request id=%s failed", current_request.get().id, exc_info=exc_info)
    return ApiError(500, f"the server failed with {name}")
