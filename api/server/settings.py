"""What `logitrt serve` is told, apart from the engine's options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from logitrt.api.server.errors import ApiError
from logitrt.api.server.limits import MAX_LOADED_ADAPTERS, MAX_TOP_LOGPROBS
from logitrt.api.server.protocol.messages import TemplateFields


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    served_model_names: tuple[str, ...]  # answers carry the first
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 16384
    shutdown_timeout: float = 30
    client_timeout: float = 60
    stall_timeout: float = 600
    allow_weight_updates: bool = False
    enable_tokenizer_info_endpoint: bool = False
    reasoning_parser: str | None = None
    max_logprobs: int = MAX_TOP_LOGPROBS
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # paths, by name
    chat_template: str | None = None
    # The rest are defaults for the requests' fields.
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    logprobs_mode: Literal["raw", "processed"] = "raw"
    return_tokens_as_token_ids: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("--api-key is empty; give a key, or leave it out to serve without one")
        if self.allow_weight_updates and self.api_key is None:
            raise ValueError(
                "--allow-weight-updates needs --api-key: whoever can update the weights controls the model"
            )
        if self.max_logprobs > MAX_TOP_LOGPROBS:
            raise ValueError(f"--max-logprobs can be at most {MAX_TOP_LOGPROBS:,}; /v1/score gives whole distributions")
        if shared := self.lora_modules.keys() & self.served_model_names:
            raise ValueError(f"--lora-modules cannot use {min(shared)!r}, which is the name of the model itself")
        if len(self.lora_modules) > MAX_LOADED_ADAPTERS:
            raise ValueError(f"--lora-modules can name at most {MAX_LOADED_ADAPTERS} adapters")
        try:
            TemplateFields(chat_template_kwargs=dict(self.template_kwargs)).template_kwargs()
        except ApiError as error:
            raise ValueError(f"--default-chat-template-kwargs: {error.body['error']['message']}") from None
