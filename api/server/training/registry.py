"""The LoRA adapters that a request's `model` can name."""

import asyncio
import time
from collections.abc import Collection
from typing import NamedTuple

from logitrt.api.lora import LoRARequest
from logitrt.api.server import limits
from logitrt.api.server.errors import ApiError


class LoadedAdapter(NamedTuple):
    request: LoRARequest  # holds the weights, so the files may change or go
    created: int


class AdapterRegistry:
    """It is changed on the event loop, and read from any thread."""

    def __init__(self, model_names: Collection[str], *, is_enabled: bool) -> None:
        self.loaded: dict[str, LoadedAdapter] = {}
        # Changes take effect in the order that they came, and only one adapter is being read at a time.
        self.changing = asyncio.Lock()
        self._model_names = model_names
        self._is_enabled = is_enabled

    def check_can_add(self, name: str, *, may_replace: bool) -> None:
        if not self._is_enabled:
            raise ApiError(400, "adapters need a server that was started with --enable-lora")
        if name in self._model_names:
            raise ApiError(400, f"{name!r} is the name of the model itself", param="lora_name")
        if name not in self.loaded:
            what = "the number of adapters that would be loaded"
            limits.check(what, len(self.loaded) + 1, limits.MAX_LOADED_ADAPTERS, "lora_name")
        elif not may_replace:
            message = f"the adapter {name!r} has already been loaded; send load_inplace: true to replace it"
            raise ApiError(400, message, param="lora_name")

    def add(self, request: LoRARequest) -> None:
        self.loaded[request.lora_name] = LoadedAdapter(request, int(time.time()))

    def remove(self, name: str) -> None:
        if self.loaded.pop(name, None) is None:
            raise ApiError(404, f"no adapter {name!r} is loaded", param="lora_name", code="model_not_found")
