"""Reads the adapters that requests name, and keeps them by their content."""

import os
import threading
import time
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from logitrt.api.inputs import validation
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.lora import LoRARequest
from logitrt.build.adapters.load import read_adapter
from logitrt.build.weights.hub import locate_adapter
from logitrt.plugins.lora.adapter import Adapter
from logitrt.runtime.config import DEFAULT_MAX_LORA_RANK
from logitrt.utils.files import digest, hash_file, read_json

MAX_CACHED_BYTES = 2**31
_MAX_FOLDERS = 4096
_TIMESTAMP_SECONDS = 2.0  # the coarsest that a file system's are
_NUM_ATTEMPTS = 3


@dataclass(frozen=True, kw_only=True)
class PinnedLoRARequest(LoRARequest):
    """Keeps its content, whatever later happens at its path. It is only for engines of one model and one rank limit."""

    adapter: Adapter = field(repr=False)


class _Look(NamedTuple):
    """What a folder held when it was last read."""

    stamps: list[tuple[object, ...]]
    first_seen: float  # when it was first seen with these stamps
    content: str
    is_settled: bool  # a later write cannot leave the stamps as they are


class AdapterCache:
    """An engine has one, which every thread shares. It drops the least recently used."""

    def __init__(self, model_info: ModelInfo, max_bytes: int = MAX_CACHED_BYTES) -> None:
        self._model_info = model_info
        self._max_bytes = max_bytes
        self.num_bytes = 0
        self._adapters: OrderedDict[str, Adapter] = OrderedDict()  # by `_content_of` their folders
        self._looks: dict[Path, _Look] = {}
        self._snapshots: dict[str, Path] = {}  # the hub is asked about a name once, as it is about the model's
        self._lock = threading.Lock()
        self._folder_locks: weakref.WeakValueDictionary[Path, threading.RLock] = weakref.WeakValueDictionary()

    def get(self, request: LoRARequest) -> Adapter:
        """Raises `ValueError` if this engine cannot run it."""
        if not self._model_info.limits.max_loras:
            raise ValueError("lora_request needs an engine with enable_lora=True (--enable-lora)")
        if isinstance(request, PinnedLoRARequest):
            return request.adapter
        try:
            folder = self._folder(request.lora_path)
            with self._lock:
                folder_lock = self._folder_locks.setdefault(folder, threading.RLock())
            with folder_lock:  # so that threads that want one adapter read it once
                return self._read(folder)
        except OSError as error:
            raise ValueError(f"cannot read the adapter {request.path!r:.300}: {error}") from None

    def pin(self, name: str, path: str | os.PathLike[str]) -> PinnedLoRARequest:
        return PinnedLoRARequest(name, 1, path, adapter=self.get(LoRARequest(name, 1, path)))

    def clear(self) -> None:
        with self._lock:
            self._adapters.clear()
            self.num_bytes = 0

    def _folder(self, path: str | os.PathLike[str]) -> Path:
        local = Path(path).expanduser()
        if local.is_dir():
            return local.absolute()
        name = os.fspath(path)
        if name not in self._snapshots:
            self._snapshots[name] = locate_adapter(path)
        return self._snapshots[name]

    def _read(self, folder: Path) -> Adapter:
        for _ in range(_NUM_ATTEMPTS):
            content = self._content(folder)
            with self._lock:
                if content in self._adapters:
                    self._adapters.move_to_end(content)
                    return self._adapters[content]
            adapter = read_adapter(self._model_info.manifest, folder, max_rank=self._model_info.limits.max_lora_rank)
            if self._content(folder) == content:
                self._keep(content, adapter)
                return adapter
        raise ValueError(f"the files in {folder} keep changing while they are read")

    def _content(self, folder: Path) -> str:
        """Two writes within one tick of the file system's clock leave the same stamps. So the files are hashed each
        time, until their stamps have stood for longer than a tick. That holds even if its clock is not ours.
        """
        stamps = _stamps(folder)
        now = time.monotonic()
        last = self._looks.get(folder)
        first_seen = now
        if last and last.stamps == stamps:
            if last.is_settled:
                return last.content
            first_seen = last.first_seen
        content = _content_of(folder)
        if len(self._looks) >= _MAX_FOLDERS:
            self._looks.clear()
        self._looks[folder] = _Look(stamps, first_seen, content, is_settled=now - first_seen > _TIMESTAMP_SECONDS)
        return content

    def _keep(self, content: str, adapter: Adapter) -> None:
        with self._lock:
            if content not in self._adapters:
                self._adapters[content] = adapter
                self.num_bytes += _num_bytes(adapter)
            while self.num_bytes > self._max_bytes and len(self._adapters) > 1:
                _, oldest = self._adapters.popitem(last=False)
                self.num_bytes -= _num_bytes(oldest)


def arguments_for_adapter(path: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The keywords of an `LLM` that will run this adapter and no other. There are none without one."""
    if path is None:
        return {}
    config = read_json(locate_adapter(path) / "adapter_config.json")
    pattern = config.get("rank_pattern")
    ranks: list[Any] = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    # Reading the adapter says what is wrong with a config that has no ranks.
    rank = max((rank for rank in ranks if validation.is_integer(rank)), default=DEFAULT_MAX_LORA_RANK)
    return {"enable_lora": True, "max_loras": 1, "max_lora_rank": max(rank, 1)}


def _content_of(folder: Path) -> str:
    """A hash of an adapter's config and weights."""
    return digest(*((path.name, hash_file(path).hexdigest()) for path in _files(folder)))


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("adapter_*") if path.is_file())


def _stamps(folder: Path) -> list[tuple[object, ...]]:
    """`st_ctime` is among them because a program can set `st_mtime` back, as `cp -p` and `rsync` do."""
    stats = {path.name: path.stat() for path in _files(folder)}
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]


def _num_bytes(adapter: Adapter) -> int:
    return sum(part.a.nbytes + part.b.nbytes for parts in adapter.linears.values() for part in parts)
