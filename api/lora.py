"""How a caller names the LoRA adapter of a request."""

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, InitVar, dataclass
from typing import TypeAlias

from logitrt.api.inputs import validation


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT LoRA adapter to run a request with, for an `LLM` that has `enable_lora=True`.

    An adapter is known by its content. So each call uses what is at the path then, and two adapters may have one name
    or one id.

    Attributes:
        lora_name, lora_int_id: For the caller's own use. They change no result.
        lora_path: The folder that holds `adapter_config.json`, or a hub name.
        lora_ckpt_source: TensorRT-LLM's name for the format, which must be "hf".
        lora_local_path: vLLM's older name for `lora_path`.
        base_model_name, load_inplace: Accepted for vLLM's scripts. They change nothing.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    lora_ckpt_source: str = "hf"
    _: KW_ONLY
    lora_local_path: InitVar[str | os.PathLike[str] | None] = None
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self, lora_local_path: str | os.PathLike[str] | None) -> None:
        validation.text("lora_name", self.lora_name)
        validation.integer("lora_int_id", self.lora_int_id)
        if lora_local_path is not None:
            if self.lora_path:
                raise ValueError("give lora_path or lora_local_path, not both")
            object.__setattr__(self, "lora_path", lora_local_path)
        if not isinstance(self.lora_path, str | os.PathLike) or not os.fspath(self.lora_path):
            raise ValueError(
                f"lora_path must be a folder or a hub name, not {self.lora_path!r:.80}; an id alone names no adapter"
            )
        if self.lora_ckpt_source != "hf":
            raise ValueError(
                f"lora_ckpt_source={self.lora_ckpt_source!r:.80} is not supported; only 'hf' is, which is PEFT's format"
            )

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)

    @property
    def ckpt_source(self) -> str:
        return self.lora_ckpt_source


def request_for(path: str | os.PathLike[str] | None) -> LoRARequest | None:
    """For a caller that has only a path, or perhaps none."""
    return None if path is None else LoRARequest(str(path), 1, path)


LoRARequests: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None  # one for all the inputs, or one each
