"""Scores a folder in this process. Each file becomes a Parquet file of the same name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from logitrt.api.bulk.batches import with_pinned_adapter
from logitrt.api.bulk.progress.ownership import owning
from logitrt.api.bulk.readers.base import Reader
from logitrt.api.bulk.readers.detect import FORMAT_OF_SUFFIX, check_quoting, open_reader
from logitrt.api.bulk.readers.streams import open_input
from logitrt.api.bulk.rows import Columns
from logitrt.api.bulk.run_file import OpenEngine, score_file
from logitrt.api.bulk.settings import Files, Settings
from logitrt.api.bulk.snapshot import Snapshot, input_changed
from logitrt.api.bulk.summary import Counts
from logitrt.api.bulk.writers.select import check_width


class FolderInput:
    """One file of the folder. It is open only while it is being read, since there may be thousands."""

    def __init__(self, path: Path, output: Path, folders: Files, columns: Columns) -> None:
        self.path = path
        self.output = output
        self.files = replace(folders, input=path, output=output)
        self._columns = columns
        with open_input(path) as stream:
            self.snapshot = Snapshot(stream, path)
        try:
            with self.open() as reader:
                self.survey = reader.survey()
            check_width(self.survey.names)
        except ValueError as error:
            if str(path) in str(error):
                raise
            raise ValueError(f"{path}: {error}") from None
        self.input_format = reader.input_format
        reader.log_warnings()

    @contextmanager
    def open(self) -> Iterator[Reader]:
        with open_input(self.path) as stream:
            yield open_reader(self.snapshot.checked(stream), self.files, self._columns)


class FolderPlan(NamedTuple):
    input_folder: Path
    output_folder: Path
    inputs: list[FolderInput]

    @property
    def input_names(self) -> list[str]:
        """Of every column that any row of any file has."""
        return list(dict.fromkeys(name for each in self.inputs if each.survey.num_rows for name in each.survey.names))

    def check_unchanged(self) -> None:
        """Raises if a file has been added, removed or changed since the plan was made."""
        for each in self.inputs:
            each.snapshot.check()
        if sorted(_data_files(self.input_folder)) != [each.path for each in self.inputs]:
            raise input_changed(f"the list of files in {self.input_folder}")

    @contextmanager
    def owning_output(self) -> Iterator[None]:
        self.output_folder.mkdir(parents=True, exist_ok=True)
        with owning(self.output_folder):
            yield


def score_folder(folders: Files, settings: Settings, open_engine: OpenEngine) -> Counts:
    plan = plan_folder(folders, settings)
    counts = Counts()
    with plan.owning_output():
        if settings.lora:
            settings = with_pinned_adapter(open_engine(), settings)
        for each in plan.inputs:
            each.output.parent.mkdir(parents=True, exist_ok=True)
            counts += score_file(each.files, settings, open_engine, each.snapshot)
    plan.check_unchanged()
    return counts


def plan_folder(folders: Files, settings: Settings) -> FolderPlan:
    """Names each input's output, with subfolders mirrored. Raises unless every input can be read."""
    input_folder = folders.input
    output_folder = folders.output
    if input_folder is None or not input_folder.is_dir():
        raise ValueError(f"--ray scores a folder, and {folders.input_name} is not one")
    asks_for_other_output = folders.html is not None or folders.output_format not in (None, "parquet")
    if output_folder is None or output_folder.is_file() or asks_for_other_output:
        raise ValueError("a folder is scored into a folder of Parquet files: name one with -o, and give no --html")
    if output_folder.resolve().is_relative_to(input_folder.resolve()):
        raise ValueError(f"the output {output_folder} must lie outside the input {input_folder}")

    input_of_output: dict[Path, Path] = {}
    for path in sorted(_data_files(input_folder)):
        if path.suffix.lower() not in FORMAT_OF_SUFFIX and not folders.input_format:
            suffixes = ", ".join(FORMAT_OF_SUFFIX)
            raise ValueError(f"{path} is not {suffixes}; move it out of the folder, or give --input-format")
        output = output_folder / path.relative_to(input_folder).with_suffix(".parquet")
        if output in input_of_output:
            raise ValueError(f"{input_of_output[output]} and {path} would have the same output; rename one")
        input_of_output[output] = path
    if not input_of_output:
        raise ValueError(f"{input_folder} has no file to score")
    inputs = [FolderInput(path, output, folders, settings.columns) for output, path in input_of_output.items()]
    check_quoting(folders, [each.input_format for each in inputs])
    plan = FolderPlan(input_folder, output_folder, inputs)
    if plan.input_names:
        settings.check_used(plan.input_names)
    return plan


def _data_files(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """`Path.rglob` will not do: it passes over linked folders, and those that it may not read."""
    resolved = folder.resolve()
    if resolved in parents:
        raise ValueError(f"{folder} links to a folder that contains it; remove the link")
    for path in folder.iterdir():
        # Tools that write data sets leave files such as _SUCCESS and .crc beside the data.
        if path.name.startswith((".", "_")):
            continue
        if path.is_dir():
            yield from _data_files(path, (*parents, resolved))
        elif path.is_file():
            yield path
        else:
            raise ValueError(f"{path} is a broken link, or not a plain file; move it out of the folder")
