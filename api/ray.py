"""Scoring inside Ray Data's `map_batches`. Nothing here needs Ray itself."""

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from logitrt.api.adapters import arguments_for_adapter
from logitrt.api.bulk.batches import check_model, score_block, with_pinned_adapter
from logitrt.api.bulk.results import count
from logitrt.api.bulk.rows import Columns, unique_names
from logitrt.api.bulk.settings import Settings
from logitrt.api.bulk.writers.base import kept_names
from logitrt.api.inputs import validation
from logitrt.api.llm import LLM
from logitrt.api.lora import request_for
from logitrt.api.scoring.choose import METHODS, check_method
from logitrt.utils.extras import needs_extra

if TYPE_CHECKING:
    import pyarrow


class Scorer:
    """Adds the columns of `logitrt score` to each batch. Other keywords go to `LLM`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        text_column: str | Sequence[str] | None = None,
        context_column: str | None = None,
        choices_column: str | None = None,
        messages_column: str | None = None,
        image_column: str | None = None,
        method: str = METHODS[0],
        per_token: bool = False,
        top_logprobs: int = 0,
        add_special_tokens: bool = True,
        turns: str = "all",
        end: str | None = None,
        window: int | None = None,
        stride: int | None = None,
        entropy: bool = False,
        temperature: float = 1.0,
        context_ids: bool = False,
        result_prefix: str = "",
        lora: str | os.PathLike[str] | None = None,
        **llm_options: Any,
    ) -> None:
        check_method(method)
        texts = validation.strings("text_column", text_column or [])
        self._settings = Settings(
            columns=Columns.from_flags(texts, context_column, choices_column, messages_column, image_column),
            method=method,
            per_token=validation.flag("per_token", per_token),
            top_logprobs=validation.integer("top_logprobs", top_logprobs, 0),
            add_special_tokens=validation.flag("add_special_tokens", add_special_tokens),
            pictured=False,
            turns=turns,
            end=end,
            window=window,
            stride=stride,
            entropy=entropy,
            temperature=temperature,
            context_ids=context_ids,
            result_prefix=result_prefix,
            lora=request_for(lora),
        )
        self.llm = LLM(model, **llm_options | arguments_for_adapter(lora))
        check_model(self.llm.engine, self._settings, "top_logprobs")
        self._settings = with_pinned_adapter(self.llm.engine, self._settings)
        self._has_warned = False

    def __call__(self, batch: Any) -> "pyarrow.Table":
        """Takes a batch in any of Ray's formats, and returns an Arrow table."""
        with needs_extra("Scorer", "parquet"):
            import pyarrow as pa

            from logitrt.api.bulk.readers.parquet import python_rows
            from logitrt.api.bulk.writers.arrow import result_arrays, result_types

        if isinstance(batch, dict):
            batch = {name: _one_dimensional(column) for name, column in batch.items()}
        table = pa.table(batch)
        settings = self._settings
        settings.columns.check(table.column_names)
        input_names = unique_names(table.column_names)
        table = table.rename_columns(input_names)

        scored_names = settings.columns.select(input_names, with_images=bool(self.llm.engine.model_info.placeholder))
        rows = list(python_rows({name: table[name] for name in scored_names}))
        results = []
        for scored_rows in score_block(self.llm.engine, settings, rows):
            results += [scored.results(settings) for scored in scored_rows]
            if not self._has_warned and (warning := count(scored_rows).warning):
                self._has_warned = True
                warnings.warn(warning, stacklevel=2)

        added_types = result_types(input_names, settings)
        arrays = [*table.columns, *result_arrays(results, added_types)]
        names = [*kept_names(input_names, added_types), *added_types]
        return pa.table(arrays, names=names)


def _one_dimensional(column: Any) -> object:
    """Arrow takes no NumPy array of several dimensions, but does take a list of its rows."""
    return list(column) if getattr(column, "ndim", 1) > 1 else column
