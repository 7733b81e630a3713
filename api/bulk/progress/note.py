"""The progress note: a JSON file that says which run an output belongs to, and how far that run got."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from logitrt.api.adapters import PinnedLoRARequest
from logitrt.api.bulk.progress.conditions import Conditions, PoolUse
from logitrt.api.bulk.progress.ownership import check_free
from logitrt.api.bulk.settings import Settings
from logitrt.utils.files import atomic_write, digest, json_text, read_json

FORMAT_VERSION = 1
# Release 53eb903 wrote the same format without these keys.
_LATER_KEYS = ("conditions", "pool", "checksum")
# The fields of `Settings` that it lacked. Each is stored under its flag, and only where it is not at its default.
_LATER_SETTINGS = ("turns", "end", "window", "stride", "entropy", "temperature", "context_ids", "result_prefix")


def run_identity(
    *, input_hash: str, model_fingerprint: str, settings: Settings, file_flags: Sequence[str | None]
) -> dict[str, str]:
    """What must be the same for a run to resume. The keys and the values are stored, and errors quote the keys."""
    flags = asdict(replace(settings, lora=None))
    del flags["deterministic"], flags["kv_cache_tokens"]  # these are among the conditions
    del flags["released_columns"]  # the note has a key for it
    del flags["lora"]
    later: dict[str, object] = {}
    if settings.lora:
        assert isinstance(settings.lora, PinnedLoRARequest)
        later["--lora (or other weights in it)"] = settings.lora.adapter.digest
    if more_texts := flags["columns"].pop("more_texts"):
        later["--text-column"] = more_texts
    if (messages := flags["columns"].pop("messages")) is not None:
        later["--messages-column or --no-messages"] = messages
    if (image := flags["columns"].pop("image")) is not None:
        later["--image-column or --no-images"] = image
    for field in fields(settings):
        if field.name in _LATER_SETTINGS and (value := flags.pop(field.name)) != field.default:
            later["--" + field.name.replace("_", "-")] = value
    identity = {"input": input_hash, "model": model_fingerprint, "set of flags": json_text([flags, *file_flags])}
    return identity | {flag: json_text(value) for flag, value in later.items()}


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


class ProgressNote:
    def __init__(self, path: Path, output: Path, identity: Mapping[str, str], conditions: Conditions) -> None:
        self.path = path
        self.output = output
        self.is_released = False  # whether release 53eb903 wrote the note that was read
        self.released_columns = False  # whether it began the run
        self._identity = dict(identity)
        self._conditions = conditions
        self._pool = PoolUse()

    def resume(self, files_to_write: Iterable[Path], *, overwrite: bool) -> dict[str, Any] | None:
        """The state that an earlier run saved, or None if this run starts afresh.

        Raises if the note is another run's, or if starting afresh would destroy a file that the user has.
        """
        if overwrite:
            return None
        if self.path.exists():
            return self._read()
        for path in files_to_write:
            check_free(path)
        return None

    def save(self, state: Mapping[str, object]) -> None:
        note = {
            "format_version": FORMAT_VERSION,
            "identity": self._identity,
            "conditions": self._conditions,
            "pool": self._pool,
            "released_columns": self.released_columns,
            **state,
        }
        with atomic_write(self.path) as file:
            file.write(json.dumps(note | {"checksum": _checksum(note)}).encode())

    def has_condition(self, key: str) -> bool:
        return key in self._conditions

    def check_conditions(self, conditions: Conditions) -> None:
        """Raises unless they agree with those that the run has so far."""
        for key, value in conditions.items():
            earlier = self._conditions.get(key, value)
            if earlier != value:
                raise self.cannot_resume(f"it was started with {key} {earlier}, and now has {value}")

    def add_conditions(self, conditions: Conditions) -> None:
        self.check_conditions(conditions)
        self._conditions = self._conditions | conditions

    def add_pool_use(self, use: PoolUse) -> None:
        """Called before the rows are written."""
        merged = self._pool.merge(use)
        if not merged.is_consistent:
            raise ValueError(
                f"the K/V pool has changed in size: one of {merged.smallest_too_small:,} tokens turned rows away, but "
                f"another scored {merged.longest_scored:,} tokens; free the same memory as before and run the same "
                "command, or set --kv-cache-tokens and add --overwrite"
            )
        self._pool = merged

    def cannot_resume(self, reason: str) -> ValueError:
        return ValueError(f"cannot resume {self.output}: {reason}; name another output, or add --overwrite")

    def damaged(self) -> ValueError:
        return self.cannot_resume(f"{self.path.name} is damaged, or from a newer logitrt")

    def _read(self) -> dict[str, Any]:
        try:
            note = read_json(self.path)
        except ValueError as error:
            raise self.cannot_resume(str(error)) from None
        if note.get("format_version") != FORMAT_VERSION or not isinstance(note.get("identity"), dict):
            raise self.damaged()
        self.is_released = not any(key in note for key in _LATER_KEYS)
        if not self.is_released and note.pop("checksum", None) != _checksum(note):
            raise self.damaged()

        self.released_columns = self.is_released or note.get("released_columns", True)

        for key in self._identity | note["identity"]:
            if note["identity"].get(key) != self._identity.get(key):
                raise self.cannot_resume(f"it was started with another {key}")
        if not self.is_released:
            present = self._conditions
            self._conditions = note["conditions"]
            self.add_conditions(present)
            self._pool = PoolUse(*note["pool"])
        return note


def _checksum(note: Mapping[str, object]) -> str:
    return digest(json.dumps(note, sort_keys=True))
