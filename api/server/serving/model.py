"""The model that the server serves, as every route sees it."""

import logging
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from jinja2 import TemplateError

from logitrt.api.engine.handle import EngineHandle
from logitrt.api.generation.harmony.channels import PARSER_NAME, has_channels
from logitrt.api.lora import LoRARequest
from logitrt.api.server import limits
from logitrt.api.server.admission.images import ImageAdmission, Job
from logitrt.api.server.admission.queue import Admission
from logitrt.api.server.errors import ApiError, engine_unavailable
from logitrt.api.server.settings import ServerSettings
from logitrt.api.server.training.registry import AdapterRegistry
from logitrt.utils.cancellation import run_in_thread

logger = logging.getLogger("logitrt")


class ServedModel:
    def __init__(self, engine: EngineHandle, settings: ServerSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.name = settings.served_model_names[0]
        self.tokenizer = engine.model_info.require_tokenizer()
        self.max_seq_len = engine.limits.max_seq_len
        self.admission = Admission(engine.load, settings.max_queue)
        self._image_admission = ImageAdmission()
        self.adapters = AdapterRegistry(settings.served_model_names, is_enabled=engine.limits.max_loras > 0)
        self._created = int(time.time())
        if settings.chat_template is not None:
            self.tokenizer.hf_tokenizer.chat_template = _checked_template(settings.chat_template)
        if settings.reasoning_parser == PARSER_NAME and not has_channels(self.tokenizer.vocabulary):
            raise ValueError(
                f"--reasoning-parser {PARSER_NAME} needs gpt-oss's special tokens, and this model lacks them"
            )
        for name, path in settings.lora_modules.items():
            try:
                self.adapters.add(engine.pin_adapter(name, path))
            except (OSError, ValueError) as error:
                raise ValueError(f"--lora-modules cannot load {name!r}: {error}") from None

    def warm_up(self) -> None:
        """Pays for the imports that the first request would otherwise wait for."""
        self.tokenizer.warm_up()
        if preprocessor := self.engine.model_info.image_preprocessor:
            try:
                preprocessor.load()
            except ValueError as error:  # text can be served all the same
                logger.warning("requests with images will be refused: %s", error)

    def cards(self) -> dict[str, dict[str, object]]:
        """What /v1/models lists, by name. Clients take the first for the model itself."""
        cards = {name: self._card(name, self._created) for name in self.settings.served_model_names}
        for name, adapter in self.adapters.loaded.items():
            cards[name] = self._card(name, adapter.created)
            cards[name] |= {"root": os.fspath(adapter.request.lora_path), "parent": self.name}
        return cards

    def _card(self, name: str, created: int) -> dict[str, object]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "logitrt",
            "max_model_len": self.max_seq_len,
        }

    def check_can_serve(self, requested_name: str | None) -> None:
        self.lora_request(requested_name)
        if reason := self.engine.unavailable_reason:
            raise engine_unavailable(reason)

    def lora_request(self, requested_name: str | None) -> LoRARequest | None:
        """The adapter that a request's `model` names, or None for the model itself. An unknown name is a 404."""
        if requested_name is None or requested_name in self.settings.served_model_names:
            return None
        if adapter := self.adapters.loaded.get(requested_name):
            return adapter.request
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


def _checked_template(source: str) -> str:
    """transformers would compile it only when the first chat comes."""
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template(conversations=[], chat_template=source)
    except TemplateError as error:
        raise ValueError(f"--chat-template is not valid Jinja: {error}") from None
    return source
