"""The API key."""

import base64
import hashlib
import hmac
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send

from logitrt.api.server.errors import ApiError
from logitrt.api.server.transport import ReportError

_OPEN_PATH = "/health"


class ApiKeyMiddleware:
    """Refuses any request that lacks the key, even to an unknown path, before its body is read."""

    def __init__(self, app: ASGIApp, api_key: str, report_error: ReportError) -> None:
        self._app = app
        self._key_hash = _hash(api_key.strip().encode())
        self._report_error = report_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == _OPEN_PATH or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        headers = {"WWW-Authenticate": "Bearer"}
        error = ApiError(401, "the API key is missing or wrong", code="invalid_api_key", headers=headers)
        response = self._report_error(error).response()
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        return hmac.compare_digest(_hash(_key_in(authorization)), self._key_hash)


def _key_in(authorization: bytes) -> bytes:
    """A client that cannot set a header, as TRL's cannot, gives the key as the password in the server's URL."""
    scheme, _, credentials = authorization.partition(b" ")
    if scheme.lower() == b"bearer":
        return credentials.strip()
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            return base64.b64decode(credentials.strip(), validate=True).partition(b":")[2]
    return b""  # which is never the key


def _hash(key: bytes) -> bytes:
    """Keys are compared by their hashes, so that the time taken does not reveal even the key's length."""
    return hashlib.sha256(key).digest()
