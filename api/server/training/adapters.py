"""Loading and unloading LoRA adapters. A request that is under way keeps the adapter that it began with."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from logitrt.api.lora import LoRARequest
from logitrt.api.server.encoding import json_bytes
from logitrt.api.server.errors import ApiError
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.training.protocol import LoadAdapterRequest, UnloadAdapterRequest


async def load_adapter(model: ServedModel, request: LoadAdapterRequest, cleanup: ExitStack) -> bytes:
    name = request.lora_name
    async with model.adapters.changing:
        model.adapters.check_can_add(name, may_replace=request.load_inplace)
        adapter = await asyncio.to_thread(_read, model, request)
        model.adapters.add(adapter)
    return json_bytes({"status": "loaded", "lora_name": name})


async def unload_adapter(model: ServedModel, request: UnloadAdapterRequest, cleanup: ExitStack) -> bytes:
    async with model.adapters.changing:
        model.adapters.remove(request.lora_name)
    return json_bytes({"status": "unloaded", "lora_name": request.lora_name})


def _read(model: ServedModel, request: LoadAdapterRequest) -> LoRARequest:
    path = Path(request.lora_path).expanduser()
    try:
        # Only a folder: a path that a shared disk does not show yet must not be taken for a name on the hub.
        if not path.exists():  # prime-rl retries a 404
            raise ApiError(404, f"there is no folder {path} on the server", param="lora_path", code="path_not_found")
        return model.engine.pin_adapter(request.lora_name, path)
    except (OSError, ValueError) as error:
        raise ApiError(400, f"the adapter cannot be loaded: {error}", param="lora_path") from None
