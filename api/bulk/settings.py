"""What a run is asked to do: which files to use, and what to compute."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from logitrt.api.bulk.rows import Columns
from logitrt.api.inputs import validation
from logitrt.api.lora import LoRARequest
from logitrt.api.scoring.chat import TURNS
from logitrt.api.scoring.choose import checked_end

QUOTINGS = ("auto", "csv", "none")


@dataclass(frozen=True)
class Files:
    """The input and the outputs. In a run over a folder, `input` and `output` are folders."""

    input: Path | None  # None is standard input
    output: Path | None  # None is standard output
    html: Path | None
    input_format: str | None
    output_format: str | None
    encoding: str | None
    overwrite: bool
    quoting: str = "auto"
    summary: Path | None = None

    @property
    def input_name(self) -> str:
        return str(self.input or "standard input")


@dataclass(frozen=True)
class Settings:
    """Everything that shapes the results.

    A run resumes only if these fields read exactly as its progress note stored them. So their names and order must not
    change, and `run_identity` must store a new field only where it is not at its default.
    """

    columns: Columns
    method: str  # of comparing choices
    per_token: bool
    top_logprobs: int
    add_special_tokens: bool
    pictured: bool  # whether an HTML page is written too
    # What the engine was asked for, which it does not tell afterwards.
    deterministic: bool = False
    kv_cache_tokens: int | None = None
    turns: str = TURNS[0]
    end: str | None = None
    window: int | None = None
    stride: int | None = None
    entropy: bool = False
    temperature: float = 1.0
    context_ids: bool = False
    result_prefix: str = ""
    released_columns: bool = False  # a run that release 53eb903 began gains no column halfway
    lora: LoRARequest | None = None  # a run pins it before its first row, so that every row has the same adapter

    def __post_init__(self) -> None:
        """Refuses what is wrong with any model."""
        if self.turns not in TURNS:
            raise ValueError(f'turns must be "all" or "last", not {self.turns!r:.80}')
        checked_end(self.end)
        validation.flag("entropy", self.entropy)
        validation.flag("context_ids", self.context_ids)
        validation.text("result_prefix", self.result_prefix)
        if np.float32(validation.number("temperature", self.temperature, 0)) == 0:
            raise ValueError(f"temperature must be above 0, not {self.temperature!r}")
        window = validation.optional_integer("window", self.window, 2)
        stride = validation.optional_integer("stride", self.stride, 1)
        if stride and not window:
            raise ValueError("stride needs a window")
        if stride and window and stride > window:
            raise ValueError(f"stride ({stride:,}) is more than window ({window:,}), which would leave tokens unscored")
        if self.columns.more_texts:
            self._check_text_columns()

    def _check_text_columns(self) -> None:
        if self.columns.choices:
            raise ValueError("several text columns cannot go with a choices column; score the choices in another run")
        names = Counter(prefix + name for prefix in self.prefixes for name in self.score_names())
        ((name, count),) = names.most_common(1)
        if count > 1:
            raise ValueError(f"two text columns would each give the result {name!r}; name each once, or rename one")

    def check_used(self, input_names: list[str]) -> None:
        """Raises if a flag would do nothing for an input with these columns."""
        columns = self.columns
        if columns.messages and not columns.has_messages(input_names):
            raise ValueError(f"--messages-column names {columns.messages!r}, but the columns are {input_names}")
        columns.check_image(input_names)
        for each in columns.for_each_text:
            if columns.more_texts and not each.has_text(input_names):
                raise ValueError(f"--text-column names {each.text!r}, but the columns are {input_names}")
        if self.end is not None and not columns.has_choices(input_names):
            raise ValueError("--end is scored after each choice, but no choices are scored; add it to the texts")
        if self.turns != TURNS[0] and not columns.has_chat(input_names):
            raise ValueError(f"--turns {self.turns} is for a column of messages that is scored, but there is none")

    @property
    def lists_tokens(self) -> bool:
        return self.per_token or self.top_logprobs > 0 or self.context_ids

    @property
    def lists_parts(self) -> bool:
        """Whether each choice and each turn gets results of its own."""
        return self.lists_tokens or self.entropy

    @cached_property
    def prefixes(self) -> list[str]:
        """What the names of the results start with, for each text column."""
        if not self.columns.more_texts:
            return [self.result_prefix]
        return [f"{self.result_prefix}{columns.text}_" for columns in self.columns.for_each_text]

    def _total_names(self) -> list[str]:
        names = ["sum", "mean", "num_tokens", "perplexity", "is_greedy"]
        return [*names, "mean_entropy"] if self.entropy else names

    def score_names(self) -> list[str]:
        """The results of one scored text."""
        names = self._total_names()
        if self.lists_tokens:
            names += ["token_ids", "tokens", "logprobs", "ranks"]
        if self.top_logprobs:
            names += ["top_token_ids", "top_tokens", "top_logprobs"]
        if self.entropy:
            names.append("entropy")
        if self.lists_tokens and not self.released_columns:
            names.append("num_context_tokens")
        if self.context_ids:
            names.append("context_token_ids")
        return names

    def plain_result_names(self, input_names: Collection[str]) -> list[str]:
        """As `result_names`, without the prefixes."""
        names = []
        has_chat = self.columns.has_chat(input_names)
        if self.columns.has_text(input_names):
            names += self.score_names()
        elif has_chat:
            names += self._total_names()
        if has_chat and self.lists_parts:
            names.append("turns")
        if self.columns.has_choices(input_names):
            names += ["index", "choice", "probs"]
            if self.lists_parts:
                names.append("scores")
        names.append("error")
        return names

    def result_names(self, input_names: Collection[str]) -> list[str]:
        """Every result column that rows with these input columns may gain."""
        names = self.plain_result_names(input_names)
        return [prefix + name for prefix in self.prefixes for name in names]
