"""What an engine is built from: a checkpoint, alone or with an adapter to merge."""

import logging
from pathlib import Path
from typing import Any

from logitrt.build.adapters.config import AdapterConfig
from logitrt.build.adapters.merge import MergedCheckpoint
from logitrt.build.adapters.stored import adapter_files, naming_adapter
from logitrt.build.engine.manifest import file_entry, is_engine_folder
from logitrt.build.engine.processor import PROCESSOR_FILES, PROCESSOR_TEMPLATE
from logitrt.build.engine.tokenizer import HfTokenizer, files_read, has_vocabulary, load_tokenizer, tokenizer_files
from logitrt.build.weights.checkpoint import Checkpoint, weight_files
from logitrt.build.weights.hub import locate
from logitrt.build.weights.quantization import read_quantization
from logitrt.build.weights.weight_files import CONFIG, is_adapter_folder
from logitrt.utils.files import read_json

logger = logging.getLogger("logitrt")


class Source:
    """A checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processor_folder = folder

    def content(self) -> list[Any]:
        """Differs whenever the engine might. Cached engines are found by it, so its form is a stored format."""
        return _entries(self.folder, weight_files(self.folder))

    def read(self) -> Checkpoint:
        return Checkpoint(self.folder)

    def load_tokenizer(self) -> HfTokenizer | None:
        return load_tokenizer(self.folder)

    def check_unchanged(self) -> None:
        """Call this after reading. A checkpoint's tensors make the check themselves."""


class AdapterSource(Source):
    """An adapter, and the checkpoint that its config names. The adapter's tokenizer and processor come first."""

    def __init__(self, adapter: Path) -> None:
        self._adapter = adapter
        with naming_adapter(adapter):
            self._adapter_content = self._read_adapter_content()
            super().__init__(_locate_base(AdapterConfig(adapter)))
        if any((adapter / name).exists() for name in PROCESSOR_FILES):
            self.processor_folder = adapter
        if read_json(self.folder / CONFIG).get("quantization_config"):
            logger.warning(
                "merging %s dequantises its base model, which then takes the memory of a float one; "
                "to keep it quantised, load the base with enable_lora and pass the adapter as a lora_request",
                adapter,
            )

    def _read_adapter_content(self) -> list[Any]:
        return _entries(self._adapter, adapter_files(self._adapter))

    def content(self) -> list[Any]:
        return [super().content(), self._adapter_content]

    def read(self) -> Checkpoint:
        return MergedCheckpoint(self.folder, self._adapter)

    def load_tokenizer(self) -> HfTokenizer | None:
        files = files_read(self.folder)
        if has_vocabulary(self._adapter):  # then no file of the base's tokenizer may override one of its settings
            files = {name: files[name] for name in (CONFIG, *PROCESSOR_FILES, PROCESSOR_TEMPLATE) if name in files}
        if self.processor_folder == self._adapter:
            files = {name: path for name, path in files.items() if name not in (*PROCESSOR_FILES, PROCESSOR_TEMPLATE)}
        files |= {name: path for name, path in files_read(self._adapter).items() if name != CONFIG}
        return load_tokenizer(self._adapter if has_vocabulary(self._adapter) else self.folder, files)

    def check_unchanged(self) -> None:
        """A trainer saves to one path again and again. A mixture must not be cached under the older content's key."""
        with naming_adapter(self._adapter):
            if self._read_adapter_content() != self._adapter_content:
                raise ValueError("it changed while it was being merged; try again once it is complete")


def open_source(folder: Path) -> Source:
    """For an adapter, this may download its base model."""
    return AdapterSource(folder) if is_adapter_folder(folder) else Source(folder)


def _entries(folder: Path, weights: list[Path]) -> list[Any]:
    paths = [*weights, *sorted(folder.glob("*config.json")), *tokenizer_files(folder)]
    return [(path.relative_to(folder).as_posix(), file_entry(path)) for path in paths]


def _locate_base(config: AdapterConfig) -> Path:
    advice = "set base_model_name_or_path in its config to the base model's checkpoint folder or hub name"
    if not config.base_model:
        raise ValueError(f"it names no base model; {advice}")
    is_local = Path(config.base_model).expanduser().is_dir()
    try:
        base = locate(config.base_model, None if is_local else config.revision)
        if is_engine_folder(base) or is_adapter_folder(base):
            raise ValueError(f"{config.base_model} is not a checkpoint")
        weight_files(base)
        read_quantization(read_json(base / CONFIG).get("quantization_config"))  # QLoRA's is often bitsandbytes'
    except ValueError as error:
        raise ValueError(f"its base model cannot be loaded ({error}); {advice}") from None
    return base
