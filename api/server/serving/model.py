"""The model that the server serves, as every route sees it."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.server import limits
from logitrt.api.server.admission.images import ImageAdmission, Job
from logitrt.api.server.admission.queue import Admission
from logitrt.api.server.errors import ApiError, engine_unavailable
from logitrt.api.server.settings import ServerSettings
from logitrt.utils.cancellation import run_in_thread


class ServedModel:
    def __init__(self, engine: EngineHandle, settings: ServerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.name = settings.served_model_names[0]
        self.tokenizer = engine.model_info.require_tokenizer()
        self.max_seq_len = engine.limits.max_seq_len
        self.admission = Admission(engine.load, settings.max_queue)
        self._image_admission = ImageAdmission()
        self.card = {
            "id": self.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "logitrt",
            "max_model_len": self.max_seq_len,
        }

    def check_can_serve(self, requested_name: str | None) -> None:
        self.lora_request(requested_name)
        if reason := self.engine.unavailable_reason:
            raise engine_unavailable(reason)

    def lora_request(self, requested_name: str | None) -> Any:
        """The adapter that a request's `model` names, or None for the model itself. An unknown name is a 404."""
        if requested_name is None or requested_name in self.settings.served_model_names:
            return None
        message = f"the model {requested_name!r} is not served here; {self.name!r} is"
        raise ApiError(404, message, param="model", code="model_not_found")

    def name_in_answer(self, requested_name: str | None) -> str:
        """An adapter's name, or else the model's first."""
        is_adapter = requested_name is not None and requested_name not in self.settings.served_model_names
        return requested_name if requested_name and is_adapter else self.name

    async def prepare(self, make_job: Callable[[], Job], image_urls: Iterable[str], cleanup: ExitStack) -> Job:
        """Runs `make_job` on a thread. `image_urls` are those that it will read."""
        if self.engine.model_info.placeholder and (urls := await run_in_thread(frozenset, image_urls)):
            limits.check("the number of different images", len(urls), limits.MAX_IMAGES)
            return await self._image_admission.prepare(make_job, cleanup)
        return await run_in_thread(make_job)
