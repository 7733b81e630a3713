"""Loads a checkpoint's tokenizer through transformers, which knows each family's adjustments to it."""

import json
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from logitrt.build.engine.manifest import is_engine_folder
from logitrt.build.engine.processor import PROCESSOR_CONFIG, processor_template
from logitrt.build.families.hf_config import import_transformers
from logitrt.utils.files import explain_full_disk, read_json

HfTokenizer: TypeAlias = Any  # a transformers tokenizer; that library is imported late, and is not type-checked

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATES_FOLDER = "additional_chat_templates"
NAMED_TEMPLATES = f"{TEMPLATES_FOLDER}/*.jinja"
_VOCABULARIES = (TOKENIZER_FILE, "vocab.json", "tokenizer.model")
# transformers takes their tokenizer.json as it is, unless it prefers mistral-common's tokenizer, which we cannot store.
_MISTRAL_TYPES = ("mistral", "ministral", "mixtral")
_JSON_FILES = (
    "config.json",
    TOKENIZER_FILE,
    TOKENIZER_CONFIG,
    "vocab.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


def tokenizer_files(folder: Path) -> list[Path]:
    """The files that may affect a folder's tokenizer."""
    patterns = (
        "tokenizer*",
        "vocab.*",
        "merges.txt",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.*",
        NAMED_TEMPLATES,
    )
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def files_read(folder: Path) -> dict[str, Path]:
    """By name: the tokenizer's own, and the configs that say which class and which chat template it has."""
    paths = [*folder.glob("config.json"), *folder.glob(PROCESSOR_CONFIG), *tokenizer_files(folder)]
    return {path.relative_to(folder).as_posix(): path for path in paths}


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES)


def load_tokenizer(folder: Path, files: Mapping[str, Path] | None = None) -> HfTokenizer | None:
    """None if the folder has no tokenizer. `files` takes the place of its `files_read`."""
    if not has_vocabulary(folder):
        return None
    if is_engine_folder(folder):
        return _load_or_explain(partial(_load, folder), folder)
    return _load_or_explain(partial(_load_from_copy, folder, files or files_read(folder)), folder)


def _load_or_explain(load: Callable[[], HfTokenizer], folder: Path) -> HfTokenizer:
    try:
        tokenizer = load()
    except Exception as error:  # transformers and tokenizers raise many kinds, plain Exception too
        reason = " ".join(str(error).split())
        raise ValueError(f"cannot load the tokenizer in {folder}: {reason}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"the tokenizer in {folder} has no {TOKENIZER_FILE} form, which logitrt needs")
    return tokenizer


class TokenizerSnapshot:
    """A folder's tokenizer files as they are now, to be loaded later, whatever has become of the folder by then."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = self._read_files()

    def load(self) -> HfTokenizer:
        with suppress(OSError, ValueError):  # the folder comes first, since a host may have nowhere to write a copy
            if self._read_files() == self._files:
                tokenizer = load_tokenizer(self._folder)
                if self._read_files() == self._files:
                    return tokenizer
        with TemporaryDirectory() as temporary:
            for name, content in self._files.items():
                (temporary / name).parent.mkdir(exist_ok=True)
                (temporary / name).write_bytes(content)
            tokenizer = _load_or_explain(partial(_load, Path(temporary)), self._folder)
        tokenizer.name_or_path = str(self._folder)
        return tokenizer

    def _read_files(self) -> dict[Path, bytes]:
        return {Path(name): path.read_bytes() for name, path in files_read(self._folder).items()}


def _load_from_copy(folder: Path, files: Mapping[str, Path]) -> HfTokenizer:
    """Shows transformers only the files that the cache key covers, and its JSON in the one encoding that it reads."""
    with TemporaryDirectory() as temporary, explain_full_disk(Path(temporary), "free some space, or set TMPDIR"):
        for name, path in files.items():
            copy = Path(temporary, name)
            copy.parent.mkdir(exist_ok=True)
            if path.name in _JSON_FILES:
                copy.write_text(json.dumps(read_json(path)), encoding="utf-8")
            else:
                shutil.copyfile(path, copy)
        tokenizer = _load(Path(temporary))
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _load(folder: Path) -> HfTokenizer:
    tokenizer = _load_with_transformers(folder)
    if (template := processor_template(folder)) is not None:
        tokenizer.chat_template = template
    return tokenizer


def _load_with_transformers(folder: Path) -> HfTokenizer:
    transformers = import_transformers()
    load_by_label = partial(transformers.AutoTokenizer.from_pretrained, str(folder), trust_remote_code=False)
    if not (folder / TOKENIZER_FILE).exists():
        return load_by_label()
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if config.get("model_type") not in _MISTRAL_TYPES:
        tokenizer = load_by_label()
        if _is_same_kind(tokenizer, read_json(folder / TOKENIZER_FILE)):
            return tokenizer
    return transformers.PreTrainedTokenizerFast.from_pretrained(str(folder))  # takes tokenizer.json as it is


def _is_same_kind(tokenizer: HfTokenizer, definition: dict[str, Any]) -> bool:
    """transformers may keep only a file's vocabulary, and take the rest from the class that the config names.

    If one of the two is byte-level and the other is not, the label is wrong, and every space would be lost.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    return is_byte_level(json.loads(tokenizer.backend_tokenizer.to_str())) == is_byte_level(definition)


def is_byte_level(definition: dict[str, Any]) -> bool:
    """`definition` is the content of a tokenizer.json. The step may be nested in a sequence."""
    return '"type": "ByteLevel"' in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])


def save_tokenizer(tokenizer: HfTokenizer, folder: Path) -> None:
    tokenizer.save_pretrained(str(folder))
    if tokenizer.split_special_tokens:  # transformers saves it only if the tokenizer was made with it
        config = read_json(folder / TOKENIZER_CONFIG) | {"split_special_tokens": True}
        (folder / TOKENIZER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
