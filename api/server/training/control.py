"""Pausing, sleeping and emptying the cache. Each route answers once it has taken effect, and may be repeated."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from logitrt.api.server.encoding import json_bytes
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.training import protocol

Result = TypeVar("Result")


async def call_engine(call: Callable[[], Future[Result]]) -> Result:
    """Sending a call may wait too, so a thread does it. Once sent, it takes effect even if the client leaves."""
    return await asyncio.wrap_future(await asyncio.to_thread(call))


async def pause(model: ServedModel, request: protocol.PauseRequest, cleanup: ExitStack) -> bytes:
    await call_engine(partial(model.engine.control.pause, request.mode, request.clear_cache))
    return json_bytes({"status": "paused"})


async def resume(model: ServedModel, request: protocol.ResumeRequest, cleanup: ExitStack) -> bytes:
    await call_engine(model.engine.control.resume)
    return json_bytes({"status": "resumed"})


async def sleep(model: ServedModel, request: protocol.SleepRequest, cleanup: ExitStack) -> bytes:
    await call_engine(partial(model.engine.control.sleep, request.level, request.mode))
    return json_bytes({"status": "sleeping", "level": request.level})


async def wake_up(model: ServedModel, request: protocol.WakeUpRequest, cleanup: ExitStack) -> bytes:
    await call_engine(model.engine.control.wake_up)
    return json_bytes({"status": "awake"})


async def reset_prefix_cache(model: ServedModel, request: protocol.ResetCacheRequest, cleanup: ExitStack) -> bytes:
    await call_engine(model.engine.control.reset_prefix_cache)
    return json_bytes({"success": True})
