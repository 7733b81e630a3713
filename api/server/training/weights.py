"""`/v1/update_weights` and `/update_weights`."""

import asyncio
from contextlib import ExitStack
from functools import partial

from logitrt.api.server.encoding import json_bytes
from logitrt.api.server.errors import ApiError
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.training.control import call_engine
from logitrt.api.server.training.protocol import UpdateWeightsRequest, WeightDirRequest


async def update_weights(model: ServedModel, request: UpdateWeightsRequest, cleanup: ExitStack) -> bytes:
    return await _update(model, request.path, "path")


async def update_from_weight_dir(model: ServedModel, request: WeightDirRequest, cleanup: ExitStack) -> bytes:
    return await _update(model, request.weight_dir, "weight_dir")


async def _update(model: ServedModel, path: str, param: str) -> bytes:
    """Answers once the new weights are in use."""
    try:
        update = await asyncio.to_thread(model.engine.prepare_update, path)
    except OSError as error:
        raise ApiError(400, f"{param} cannot be read: {error}", param=param) from None
    weight_version = await call_engine(partial(model.engine.update_weights, update))
    return json_bytes({"weight_version": weight_version})
