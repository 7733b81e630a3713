"""`manifest.json`: what an engine folder holds."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from logitrt.build.engine.checks import impossible_settings, wrong_types
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.vision_spec import VisionSpec
from logitrt.utils.arrays import DTYPES
from logitrt.utils.files import digest, hash_file, read_json

MANIFEST = "manifest.json"
WEIGHTS = "weights.safetensors"
# A folder has the oldest format that can hold it, so that older releases go on opening what they can run.
TEXT_FORMAT = 1
VISION_FORMAT = 2  # adds a vision tower and the processor's files, and changes nothing else
LAYERED_FORMAT = 3  # adds a spec for each layer, with the formats of its linears
NEWEST_FORMAT = LAYERED_FORMAT


def is_engine_folder(folder: Path) -> bool:
    """Some checkpoints carry a manifest.json of their own, but no engine folder has a config.json."""
    return (folder / MANIFEST).is_file() and not (folder / "config.json").exists()


def file_entry(path: Path) -> dict[str, Any]:
    """What the manifest records of each file."""
    return {"size": path.stat().st_size, "xxh3_128": hash_file(path).hexdigest()}


def _checksum(content: dict[str, Any]) -> str:
    return digest(json.dumps(content, sort_keys=True))


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A stored format: the fields are the keys of `manifest.json`, so none may be renamed."""

    spec: ModelSpec
    dtype: str  # what a GPU computes in unless told otherwise
    max_num_tokens: int | None = None
    end_ids: list[int]  # the tokens that end generation
    stop_strings: list[str]
    bos_id: int | None
    eos_id: int | None
    config: dict[str, Any] = field(default_factory=dict)  # the checkpoint's, which says how it names its weights
    plans: dict[str, str] = field(default_factory=dict)  # from each `PlanRecipe.key` to the name of its file
    files: dict[str, dict[str, Any]] = field(default_factory=dict)  # from each file's name to its `file_entry`

    @property
    def checkpoint_config(self) -> dict[str, Any]:
        """Enough of the checkpoint's config to know how it names its weights."""
        if self.config:
            return self.config
        # The earliest engine folders hold no config. There were three families then, and the spec tells them apart.
        if self.spec.learned_positions:
            return {"model_type": "gpt2"}
        if self.spec.norm == "layer":
            return {"model_type": "gpt_neox"}
        return {"model_type": "llama"}

    @property
    def format_version(self) -> int:
        if self.spec.layer_specs:
            return LAYERED_FORMAT
        return VISION_FORMAT if self.spec.vision else TEXT_FORMAT

    def write(self, folder: Path) -> None:
        content = {each.name: getattr(self, each.name) for each in fields(self)}
        content["spec"] = self.spec.to_json()
        document = {"format_version": self.format_version, **content, "checksum": _checksum(content)}
        (folder / MANIFEST).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Raises `ValueError` unless every file is as it was written."""
        content = _read_content(folder)
        _refuse_any(folder, wrong_types(cls, content))
        _refuse_any(folder, wrong_types(ModelSpec, content.get("spec", {})))
        _refuse_any(folder, wrong_types(VisionSpec, content.get("spec", {}).get("vision") or {}))
        try:
            manifest = cls(spec=ModelSpec.from_json(content.pop("spec")), **content)
            if manifest.dtype not in DTYPES:
                raise KeyError(manifest.dtype)
        except (KeyError, TypeError, ValueError) as error:
            # The checksum holds, so this is not damage: a release that knows more settings wrote it.
            raise ValueError(f"the engine folder {folder} needs a newer logitrt ({error})") from None
        _refuse_any(folder, impossible_settings(manifest.spec))
        _refuse_any(folder, manifest._impossible_values())
        for name, expected in manifest.files.items():
            _check_file(folder, name, expected)
        return manifest

    def _impossible_values(self) -> Iterator[str]:
        if self.max_num_tokens is not None and self.max_num_tokens < 1:
            yield f"max_num_tokens cannot be {self.max_num_tokens}"
        if not all(0 <= token < self.spec.vocab_size for token in self.end_ids):
            yield "end_ids has an id that is outside the vocabulary"
        if "" in self.stop_strings:
            yield "stop_strings has an empty string"
        if not isinstance(self.config.get("model_type", ""), str):
            yield "the config's model_type is not a string"
        if not isinstance(self.config.get("layer_types") or [], list):
            yield "the config's layer_types is not a list"
        for name in (WEIGHTS, *self.plans.values()):
            if name not in self.files:
                yield f"{name!r:.80} is not among the files"
        for name, entry in self.files.items():
            if not isinstance(entry.get("size"), int):
                yield f"{name!r:.80} has no size"


def _refuse_any(folder: Path, problems: Iterator[str]) -> None:
    if problem := next(problems, None):
        raise damaged(folder, f"in {MANIFEST}, {problem}")


def damaged(folder: Path, cause: object) -> ValueError:
    return ValueError(f"the engine folder {folder} is damaged: {cause}; build it again")


def _read_content(folder: Path) -> dict[str, Any]:
    """The manifest's fields, once its version and checksum are checked."""
    try:
        content = read_json(folder / MANIFEST)
    except ValueError as error:
        raise damaged(folder, error) from None
    version = content.pop("format_version", None)
    if isinstance(version, int) and version > NEWEST_FORMAT:
        raise ValueError(
            f"the engine folder {folder} has format_version {version}, which is newer than this logitrt reads "
            f"({NEWEST_FORMAT}); upgrade logitrt or build it again"
        )
    if version not in (TEXT_FORMAT, VISION_FORMAT, LAYERED_FORMAT):
        raise damaged(folder, f"{MANIFEST} has format_version {version!r}")
    checksum = content.pop("checksum", None)
    if checksum != _checksum(content):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    return content


def _check_file(folder: Path, name: str, expected: dict[str, Any]) -> None:
    path = folder / name
    is_outside_folder = ".." in Path(name).parts or Path(name).is_absolute()
    if is_outside_folder or not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a long name)
        raise damaged(folder, f"{name} is missing")
    size = path.stat().st_size
    if size != expected["size"]:
        raise damaged(folder, f"{name} has {size:,} bytes instead of {expected['size']:,}")
    if file_entry(path) != expected:
        raise damaged(folder, f"{name} does not match its hash")
