"""What `logitrt serve` is told, apart from the engine's options."""

from dataclasses import dataclass, field
from typing import Literal

from logitrt.api.server.limits import MAX_TOP_LOGPROBS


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
    # These two are the defaults of the requests' fields of the same names.
    logprobs_mode: Literal["raw", "processed"] = "raw"
    return_tokens_as_token_ids: bool = False

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("--api-key is empty; give a key, or leave it out to serve without one")
        if self.allow_weight_updates and self.api_key is None:
            raise ValueError(
                "--allow-weight-updates needs --api-key: whoever can update the weights controls the model"
            )
