"""Builds engine folders: where the user says, or into the cache on first use."""

import logging
import math
import os
import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from logitrt.build.adapters.source import Source, open_source
from logitrt.build.engine.faults import warn_of_known_faults
from logitrt.build.engine.folder import EngineFolder
from logitrt.build.engine.manifest import TEXT_FORMAT, WEIGHTS, Manifest, file_entry, is_engine_folder
from logitrt.build.engine.processor import PROCESSOR_FILES, save_processor
from logitrt.build.engine.publish import check_replaceable, publishing
from logitrt.build.engine.tokenizer import HfTokenizer, save_tokenizer
from logitrt.build.families import find_family, has_text_config
from logitrt.build.graphs.tensorrt import DEFAULT_MAX_NUM_TOKENS, TensorRtError, import_tensorrt, plan_recipes
from logitrt.build.options import check_backend_and_dtype
from logitrt.build.weights.checkpoint import Checkpoint, stated_setting, warn_of_adapter, weight_files
from logitrt.build.weights.hub import SpecCheck, locate
from logitrt.build.weights.safetensors_io import Layout, encode_tensors
from logitrt.build.weights.tensors import common_dtype, read_pieces
from logitrt.plugins.cuda.driver import keeping_current_context
from logitrt.utils.arrays import DTYPES
from logitrt.utils.files import cache_root, digest, explain_full_disk, lock_for
from logitrt.utils.progress import progress_bar

logger = logging.getLogger("logitrt")
# Raise this when a checkpoint would be converted differently, so that cached engines are built again.
_CONVERSION_VERSION = 2
_QUICKLY_HASHED_BYTES = 16 * 2**30  # up to this size, finding a cached engine is quicker than reading the config


def build_engine(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    backend: str = "auto",
    dtype: str | None = None,
    max_num_tokens: int | None = None,
    revision: str | None = None,
    tokenizer: HfTokenizer | None = None,
    progress: bool | None = None,
) -> Path:
    """Builds a checkpoint, merges an adapter, or rebuilds an engine folder, into `output`.

    `progress=None` shows it on a terminal.
    """
    dtype = check_backend_and_dtype(backend, dtype)
    if max_num_tokens is not None and max_num_tokens < 1:
        raise ValueError(f"max_num_tokens must be at least 1, not {max_num_tokens}")
    target = Path(output).expanduser()
    check_replaceable(target)
    folder = locate(model, revision)
    source = folder if is_engine_folder(folder) else open_source(folder)
    with lock_for(target):
        manifest = _build(source, target, backend, dtype, max_num_tokens, tokenizer, progress)
    warn_of_adapter(folder)
    _note_parts_left_out(manifest)
    return target


def save_engine(
    engine: EngineFolder,
    output: str | os.PathLike[str],
    *,
    dtype: str | None,
    max_num_tokens: int | None,
    tokenizer: HfTokenizer | None,
) -> Path:
    """`build_engine` for a folder as it was when it was opened. Raises `ValueError` if that can no longer be read."""
    target = Path(output).expanduser()
    check_replaceable(target)
    with lock_for(target):
        _build(engine, target, "auto", dtype, max_num_tokens, tokenizer)
    return target


def _build(
    source: Source | EngineFolder | Path,
    target: Path,
    backend: str,
    dtype: str | None = None,
    max_num_tokens: int | None = None,
    tokenizer: HfTokenizer | None = None,
    progress: bool | None = None,
) -> Manifest:
    """The caller holds `lock_for(target)`, which cannot be taken twice."""
    with explain_full_disk(target, "nothing there has changed"), publishing(target) as draft:
        if isinstance(source, EngineFolder):
            manifest = _copy_engine(source, draft, with_tokenizer=tokenizer is None)
        elif isinstance(source, Path):  # an engine folder, which is opened under the lock since it may be the target
            manifest = _copy_engine(EngineFolder(source), draft, with_tokenizer=tokenizer is None)
        else:
            manifest = _convert_checkpoint(source, draft, progress)
        if tokenizer is not None:
            manifest = _save_tokenizer(tokenizer, manifest, draft)
        manifest = replace(
            manifest,
            dtype=dtype or manifest.dtype,
            max_num_tokens=max_num_tokens or manifest.max_num_tokens,
        )
        plans = _write_plans_if_possible(backend, manifest, draft, progress)
        files = {path.relative_to(draft).as_posix(): file_entry(path) for path in draft.rglob("*") if path.is_file()}
        manifest = replace(manifest, plans=plans, files=dict(sorted(files.items())))
        manifest.write(draft)
    return manifest


def open_model(
    model: str | os.PathLike[str], revision: str | None = None, check: SpecCheck | None = None
) -> EngineFolder:
    """Opens an engine folder as it is. A checkpoint's or an adapter's engine is in the cache, and built if need be.

    `check` may refuse the model before its weights are downloaded, hashed at length or converted.
    """
    path = locate(model, revision, check=check)
    if is_engine_folder(path):
        folder = EngineFolder(path)
        warn_of_known_faults(folder)
    else:
        folder = _open_cached(model, path, check)
    _note_parts_left_out(folder.manifest)
    return folder


def _note_parts_left_out(manifest: Manifest) -> None:
    if has_text_config(manifest.config) and not manifest.spec.vision:
        logger.info(
            "only the text model of this %s checkpoint is loaded, so it takes no images or audio",
            manifest.config["model_type"],
        )


def _open_cached(model: str | os.PathLike[str], path: Path, check: SpecCheck | None) -> EngineFolder:
    source = open_source(path)
    is_large = sum(file.stat().st_size for file in weight_files(source.folder)) > _QUICKLY_HASHED_BYTES
    if check and is_large:
        check(source.read().spec)
    target = cache_root() / "engines" / _cache_key(source)
    warn_of_adapter(path)
    if engine := _open_if_valid(target):
        return engine
    if check and not is_large:
        check(source.read().spec)
    try:
        with lock_for(target):
            if engine := _open_if_valid(target):  # another process built it while we waited
                return engine
            logger.info("building %s into %s", model, target)
            shutil.rmtree(target, ignore_errors=True)
            _build(source, target, backend="onnxruntime")
            return EngineFolder(target)
    except OSError as error:
        raise OSError(error.errno, f"cannot build into {target.parent} ({error}); set LOGITRT_CACHE") from None


def _cache_key(source: Source) -> str:
    """Covers the files' contents, and the version of transformers, which interprets the config and the tokenizer.

    It needs no dtype: weights are stored as they come, and plans have their own keys.
    """
    return digest(TEXT_FORMAT, _CONVERSION_VERSION, version("transformers"), source.content())


def _open_if_valid(folder: Path) -> EngineFolder | None:
    try:
        return EngineFolder(folder)
    except (ValueError, OSError):
        return None


def _convert_checkpoint(source: Source, draft: Path, progress: bool | None) -> Manifest:
    checkpoint = source.read()
    spec = checkpoint.spec
    pieces = checkpoint.pieces
    layout = {
        name: (common_dtype(piece.dtype for piece in pieces[name]), shape) for name, shape in spec.weight_shapes.items()
    }
    end_ids, stop_strings = checkpoint.stop_settings()
    bos_id = stated_setting(checkpoint.config, "bos_token_id")
    manifest = Manifest(
        spec=spec,
        dtype=_default_dtype(checkpoint),
        end_ids=[token for token in end_ids if 0 <= token < spec.vocab_size],
        stop_strings=stop_strings,
        bos_id=bos_id if isinstance(bos_id, int) else None,
        eos_id=None,
        config=checkpoint.config,
    )
    tokenizer = source.load_tokenizer()
    if tokenizer is not None:
        manifest = _save_tokenizer(tokenizer, manifest, draft)
    if spec.vision:
        save_processor(source.processor_folder, draft)
    _write_weights(checkpoint, layout, draft / WEIGHTS, progress)
    source.check_unchanged()
    return manifest


def _default_dtype(checkpoint: Checkpoint) -> str:
    """fp16 is several times closer to fp32 than bf16 is, but a model that was trained in bf16 may overflow it."""
    config = checkpoint.config
    stored_dtype = checkpoint.stored_dtype
    if stored_dtype == DTYPES["bfloat16"] or find_family(config).overflows_float16:
        return "bfloat16"
    declared_dtype = stated_setting(config, "dtype") or stated_setting(config, "torch_dtype")
    return "bfloat16" if stored_dtype == DTYPES["float32"] and declared_dtype == "bfloat16" else "float16"


def _write_weights(checkpoint: Checkpoint, layout: Layout, path: Path, progress: bool | None) -> None:
    contents = {name: (rows for _, rows in read_pieces(pieces)) for name, pieces in checkpoint.pieces.items()}
    total_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in layout.values())
    with (
        path.open("wb") as file,
        progress_bar(total_bytes, "B", progress, description="Converting weights") as show_progress,
    ):
        chunks = encode_tensors(layout, contents)
        header_bytes = file.write(next(chunks))
        for chunk in chunks:
            file.write(chunk)
            show_progress(file.tell() - header_bytes)


def _copy_engine(source: EngineFolder, draft: Path, with_tokenizer: bool) -> Manifest:
    """Plans are never copied, since the new folder's settings may differ."""
    manifest = source.manifest
    names = manifest.files.keys() - manifest.plans.values()
    if not with_tokenizer:
        names &= {WEIGHTS, *PROCESSOR_FILES}
    for name in names:
        (draft / name).parent.mkdir(exist_ok=True)
        if not (source.path / name).is_file():
            raise source.changed(name)
        shutil.copyfile(source.path / name, draft / name)
        if file_entry(draft / name) != manifest.files[name]:
            raise source.changed(name)
    return manifest


def _save_tokenizer(tokenizer: HfTokenizer, manifest: Manifest, draft: Path) -> Manifest:
    save_tokenizer(tokenizer, draft)
    return replace(manifest, bos_id=tokenizer.bos_token_id, eos_id=tokenizer.eos_token_id)


def _write_plans_if_possible(backend: str, manifest: Manifest, draft: Path, progress: bool | None) -> dict[str, str]:
    """Returns the manifest's `plans`. Only `backend="tensorrt"` insists on them."""
    if backend not in ("auto", "tensorrt"):
        return {}
    try:
        with keeping_current_context():  # full TensorRT builds on the GPU
            return _write_plans(manifest, draft, progress)
    except TensorRtError as error:
        if backend == "tensorrt":
            raise ValueError(f"backend='tensorrt' is not available: {error}") from None
        logger.info("no TensorRT plans were written (%s); a GPU host builds them on first use", error)
        return {}


def _write_plans(manifest: Manifest, draft: Path, progress: bool | None) -> dict[str, str]:
    trt = import_tensorrt()
    recipes = plan_recipes(trt, manifest.spec, manifest.dtype, manifest.max_num_tokens or DEFAULT_MAX_NUM_TOKENS)
    built = []
    with progress_bar(len(recipes), "plan", progress, description="Building TensorRT plans") as show_progress:
        for done, (name, recipe) in enumerate(recipes.items(), 1):
            try:
                built.append((recipe.key(trt), f"{name}.plan", recipe.build(trt)))
            except TensorRtError as error:
                if not recipe.with_plugin:
                    raise
                logger.warning("the logprob plugin will run beside the lm_head's plan, not in it: %s", error)
            show_progress(done)
    # Written only once all are built, so that a failure leaves no plan that the manifest does not list.
    for _, file_name, plan in built:
        (draft / file_name).write_bytes(plan)
    return {key: file_name for key, file_name, _ in built}
