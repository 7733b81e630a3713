"""HTTP around one POST: a bounded body comes in, JSON or an event stream goes out, and a disconnect stops the work."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import ExitStack, aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from logitrt.api.server import limits
from logitrt.api.server.connections import connection_of
from logitrt.api.server.encoding import DONE_EVENT, data_event
from logitrt.api.server.errors import ApiError

Reply = bytes | AsyncGenerator[bytes] | Response  # a JSON body, the events of a stream, or a response as it is
# Takes the body, and a stack that is closed when the request ends for any reason.
Handler = Callable[[bytes, ExitStack], Coroutine[Any, Any, Reply]]
# Counts a failure, and says what the client is told.
ReportError = Callable[[Exception], ApiError]

_CLIENT_CLOSED_REQUEST = 499  # nobody receives it
_BODY_PART_BYTES = 2**20  # each must arrive within the client timeout


async def respond(http_request: Request, handler: Handler, report_error: ReportError) -> Response:
    with ExitStack() as cleanup:
        try:
            body = await _read_body(http_request)
            reply = await _until_disconnect(http_request, handler(body, cleanup))
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        except Exception as error:
            return report_error(error).response()
        if isinstance(reply, Response):
            return reply
        if isinstance(reply, bytes):
            return Response(reply, media_type="application/json")
        return _EventStream(reply, cleanup.pop_all(), report_error)


async def _read_body(http_request: Request) -> bytes:
    # Starlette's own limit answers in plain text, and clients expect OpenAI's shape of error.
    _check_body_size(int(http_request.headers.get("content-length", 0)))
    connection = connection_of(http_request.scope)
    seconds = connection.slow_clients.timeout
    body = bytearray()
    try:
        async with asyncio.timeout(seconds) as timeout:
            num_parts = 0
            async for chunk in http_request.stream():
                body += chunk
                _check_body_size(len(body))  # a chunked body states no length
                connection.hold_body(len(body))
                if len(body) // _BODY_PART_BYTES > num_parts:
                    num_parts = len(body) // _BODY_PART_BYTES
                    timeout.reschedule(asyncio.get_running_loop().time() + seconds)
    except TimeoutError:
        message = f"the body came too slowly; send each MiB of it within {seconds:g} seconds"
        raise ApiError(408, message, code="request_timeout", headers={"Connection": "close"}) from None
    finally:
        connection.hold_body(0)
    return bytes(body)


def _check_body_size(num_bytes: int) -> None:
    if num_bytes > limits.MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {limits.MAX_BODY_BYTES:,} bytes", code="limit_exceeded")


async def _until_disconnect(http_request: Request, work: Coroutine[Any, Any, Reply]) -> Reply:
    """Cancels the work and raises `ClientDisconnect` if the client leaves. Starlette watches only during a stream."""
    working = asyncio.create_task(work)
    watching = asyncio.create_task(_wait_for_disconnect(http_request))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


async def _wait_for_disconnect(http_request: Request) -> None:
    while True:
        message = await http_request.receive()
        if message["type"] == "http.disconnect":
            return


class _EventStream(StreamingResponse):
    """Sends the events and then `[DONE]`, and closes `cleanup` however the stream ends."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncGenerator[bytes], cleanup: ExitStack, report_error: ReportError) -> None:
        self._cleanup = cleanup
        self._chunks = self._with_ending(events, report_error)
        super().__init__(self._chunks, headers={"Cache-Control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # After a disconnect, Starlette stops reading the generator but does not close it.
        with self._cleanup:
            async with aclosing(self._chunks):
                await super().__call__(scope, receive, send)

    async def _with_ending(self, events: AsyncGenerator[bytes], report_error: ReportError) -> AsyncGenerator[bytes]:
        ending = DONE_EVENT
        try:
            async with aclosing(events):
                async for event in events:
                    yield event
        except Exception as error:  # the status has been sent already, so the error goes as an event
            ending = data_event(report_error(error).body) + DONE_EVENT
        self._cleanup.close()  # after an error, the other prompts must not run on while the client is slow
        yield ending
