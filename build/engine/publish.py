"""Puts a new engine folder in place, whole or not at all, and never over a user's own files."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from logitrt.build.engine.manifest import MANIFEST, WEIGHTS, is_engine_folder
from logitrt.build.engine.processor import PROCESSOR_FILES
from logitrt.build.engine.tokenizer import TEMPLATES_FOLDER, tokenizer_files
from logitrt.build.graphs.tensorrt import LM_HEAD_WITH_PLUGIN
from logitrt.build.vision.stages import STAGE_NAMES

_STAGE_PLAN = re.compile(r"(head|first|(dense_)?(middle|last))(_v\d+)?(_\d)?")  # a stage, its variant, its segment


def check_replaceable(target: Path) -> None:
    """Only an empty folder, or an engine folder with nothing of the user's in it, may be written over."""
    if not target.exists():
        return
    if not target.is_dir():
        raise ValueError(f"{target} is a file; name a new or empty folder")
    ours = _engine_files(target)
    folders = {target, *(path.parent for path in ours)}  # named chat templates have a folder of their own
    if others := sorted({path for folder in folders for path in folder.iterdir()} - ours - folders):
        name = others[0].relative_to(target)
        raise ValueError(f"{target} already holds {name}, which is no part of an engine; name another folder")


def _engine_files(folder: Path) -> set[Path]:
    """The files that a build may have written here. The manifest's own list is not used, as it may be damaged."""
    if not is_engine_folder(folder):
        return set()
    # Other programs write a manifest.json too. Ours has weights beside it, or at least names our hash.
    if not (folder / WEIGHTS).exists() and b"xxh3_128" not in (folder / MANIFEST).read_bytes():
        return set()
    files = {folder / MANIFEST, folder / WEIGHTS, folder / f"{LM_HEAD_WITH_PLUGIN}.plan", *tokenizer_files(folder)}
    if files.issuperset((folder / TEMPLATES_FOLDER).glob("*")):
        files.add(folder / TEMPLATES_FOLDER)
    files.update(path for path in folder.glob("*.plan") if _STAGE_PLAN.fullmatch(path.stem))
    files.update(folder / name for name in PROCESSOR_FILES)
    files.update(folder / f"{stage}.plan" for stage in STAGE_NAMES)
    return files


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `target` if the block ends without error.

    The caller holds `lock_for(target)`.
    """
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.partial")
    replaced = target.with_name(f".{target.name}.replaced")
    for leftover in (draft, replaced):  # from a build that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        _flush_to_disk(draft)
        if target.exists():  # a rename cannot replace a folder that has files in it
            target.rename(replaced)
        draft.rename(target)
        shutil.rmtree(replaced, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _flush_to_disk(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
