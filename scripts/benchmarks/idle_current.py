"""An executor that computes nothing. It still plans attention and packs the step, as the GPU executor must."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from logitrt.build.engine.manifest import Manifest
from logitrt.plugins.attention.plan import AttentionPlanner
from logitrt.plugins.batch import Batch, pack_step
from logitrt.plugins.logprobs.records import record_bounds
from logitrt.runtime.backends.base import Limits, LmHeadBatch

_MULTIPROCESSORS = 132


class IdleExecutor:
    depth = 2
    image_features = None
    limits = Limits(max_batch_size=256, max_num_tokens=8192, max_seq_len=1024, kv_tokens=2**18)

    def __init__(self, engine: Path) -> None:
        spec = Manifest.read(engine).spec
        self._vocab_size = spec.vocab_size
        self._planner = AttentionPlanner(spec.attention_shapes[0], _MULTIPROCESSORS, self.limits.table_size)
        self._words = np.random.default_rng(0).integers(300, 5000, 2**16, np.int32)

    def forward(self, batch: Batch) -> None:
        plan = self._planner(batch)
        pack_step(batch.tokens, batch.table_edits, plan)

    def sample(self, rows: LmHeadBatch) -> Callable[[], np.ndarray]:
        return self._words[: record_bounds(rows.lm_head_rows, self._vocab_size)[-1]].copy

    def close(self) -> None:
        pass


def install(engine: Path) -> AbstractContextManager[object]:
    return patch("logitrt.runtime.process.open_executor", return_value=("idle", IdleExecutor(engine)))
