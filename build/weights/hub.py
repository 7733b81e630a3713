"""Finds a model: a local folder, or a name on the Hugging Face hub."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from logitrt.build.engine.manifest import MANIFEST, is_engine_folder
from logitrt.build.engine.processor import PROCESSOR_FILES, PROCESSOR_TEMPLATE
from logitrt.build.engine.tokenizer import NAMED_TEMPLATES, TOKENIZER_CONFIG, TOKENIZER_FILE
from logitrt.build.families import describe, find_family, has_text_config
from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.formats.schemes import Schemes
from logitrt.build.weights.formats.specs import with_formats
from logitrt.build.weights.quantization import read_quantization
from logitrt.build.weights.torch_io import import_torch
from logitrt.build.weights.weight_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CONFIG,
    TORCH_FILE,
    candidates,
    shard_names,
)
from logitrt.plugins.gemm.formats import LinearFormat
from logitrt.utils.files import read_json
from logitrt.utils.progress import DownloadBar

logger = logging.getLogger("logitrt")
SpecCheck = Callable[[ModelSpec], None]  # it raises to refuse the model
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"
# If a repository has one of these, doing without it may change the results.
_SETTINGS = (CONFIG, "generation_config.json", TOKENIZER_FILE, TOKENIZER_CONFIG, "chat_template.jinja", NAMED_TEMPLATES)
_SMALL_FILES = (
    *_SETTINGS,
    MANIFEST,
    ADAPTER_CONFIG,
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.*.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)


def locate(
    model: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True, check: SpecCheck | None = None
) -> Path:
    """The folder that holds `model`. A hub name is downloaded, with its weights only if `weights` is set.

    Before any weights are downloaded, `check` is given the smallest model that the config may describe.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ValueError(f"a model is a hub name or a folder, not {model!r}")
    name = os.fspath(model)
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} applies to hub names, but {name} is a local folder")
        return path
    if path.exists():
        raise ValueError(f"{name} is a file; give the folder that holds config.json or {MANIFEST}")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
        raise ValueError(f"the model folder {name} does not exist")
    folder, missing = _download(name, revision, _SMALL_FILES)
    if missing:
        _, missing = _download(name, revision, _SETTINGS, local_files_only=True)
    has_config = (folder / CONFIG).exists()
    has_adapter = (folder / ADAPTER_CONFIG).exists()
    if not missing and (has_adapter or (has_config and has_text_config(read_json(folder / CONFIG)))):
        # With the configs, because the hub client warns when nothing matches.
        _, missing = _download(name, revision, (CONFIG, ADAPTER_CONFIG, *PROCESSOR_FILES, PROCESSOR_TEMPLATE))
    if missing:
        logger.warning("%s may not run as published, because some of its settings are not cached. %s", name, missing)
    if not weights:
        return folder
    if is_engine_folder(folder):
        return _download_files(name, revision, read_json(folder / MANIFEST).get("files") or [])
    if not has_config:
        return _download_adapter(name, revision) if has_adapter else folder  # opening it says what it lacks
    config = read_json(folder / CONFIG)
    find_family(config)  # refuses an unsupported model before the large download
    # Reading the config takes seconds, which a model that is downloaded already is spared.
    if check and not any((folder / candidate).exists() for candidate in candidates(folder)):
        check(_smallest_spec(config))
    return _download_weights(name, revision, folder)


def _smallest_spec(config: dict[str, Any]) -> ModelSpec:
    """Only the tensors say which linears are quantised, so this supposes that all are."""
    spec = describe(config)
    quantization = read_quantization(config.get("quantization_config"))
    if quantization is None or spec.four_bit_group:
        return spec
    has_four_bits = not isinstance(quantization, Schemes) or quantization.int4 or quantization.method == "mxfp4"
    smallest = LinearFormat("int4" if has_four_bits else "fp8", 128)
    return with_formats(spec, lambda linear: smallest)


def locate_adapter(adapter: str | os.PathLike[str]) -> Path:
    """The folder that holds an adapter. Of a hub name, only the adapter's own two files are downloaded."""
    name = os.fspath(adapter)
    path = Path(name).expanduser()
    if name and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a long name)
        return path
    # A bare word is far more likely a mistyped folder than one of the hub's few names without an owner.
    if not isinstance(adapter, str) or "/" not in name or not _HUB_NAME.fullmatch(name) or path.parent.is_dir():
        raise ValueError(f"the adapter {name!r:.300} is not a folder; give the one that holds {ADAPTER_CONFIG}")
    return _download_adapter(name, None)


def _download_adapter(name: str, revision: str | None) -> Path:
    for candidate in ADAPTER_FILES:
        folder, missing = _download(name, revision, [ADAPTER_CONFIG, candidate])
        if missing or (folder / candidate).exists():
            break
    if missing:
        raise _not_supplied(name, revision, missing)
    return folder


def _download_weights(name: str, revision: str | None, folder: Path) -> Path:
    """Fetches the first form of the weights that the repository has, and no other."""
    has_adapter = (folder / ADAPTER_CONFIG).exists()
    first_missing = None
    for candidate in candidates(folder):
        if candidate == TORCH_FILE and not first_missing and not has_adapter:
            import_torch(name)  # refuses before the large download
        # With the config, because the hub client warns when nothing matches.
        folder, missing = _download(name, revision, [CONFIG, glob.escape(candidate)])
        if (folder / candidate).exists():
            shards = shard_names(folder)
            return folder if shards == [candidate] else _download_files(name, revision, shards)
        first_missing = first_missing or missing
    if has_adapter and not first_missing:  # some trainers save the base model's config.json beside the adapter
        return _download_adapter(name, revision)
    raise _not_supplied(name, revision, first_missing or f"it has none of {', '.join(candidates(folder))}")


def _download_files(name: str, revision: str | None, files: Iterable[str]) -> Path:
    folder, missing = _download(name, revision, map(glob.escape, files))
    if missing:
        raise _not_supplied(name, revision, missing)
    return folder


def _download(
    name: str, revision: str | None, patterns: Iterable[str], *, local_files_only: bool = False
) -> tuple[Path, str | None]:
    """The snapshot's folder. If the hub is out of reach and the cache lacks some files, also a text that says which."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=list(patterns),
            local_files_only=local_files_only,
            tqdm_class=DownloadBar,  # type: ignore[arg-type]  # annotated too narrowly: any tqdm subclass will do
        )
    except GatedRepoError:
        raise ValueError(
            f"{name} is a gated repository; ask for access on its page on the hub, and then {_LOG_IN}"
        ) from None
    except RepositoryNotFoundError:
        raise _not_supplied(name, revision, f"check the name, or if the repository is private, {_LOG_IN}") from None
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and the system's
        if snapshot := getattr(error, "snapshot_path", None):  # IncompleteSnapshotError, which older clients lack
            return Path(snapshot), str(error)
        # The client blames the connection for some refusals, such as that of a token with too few rights.
        cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
        raise _not_supplied(name, revision, " ".join(str(cause).split())) from None
    return Path(folder), None


def _not_supplied(name: str, revision: str | None, reason: str) -> ValueError:
    at_revision = f" at revision {revision}" if revision else ""
    return ValueError(f"{name} is not a local folder, and the hub did not supply it{at_revision}: {reason}")
