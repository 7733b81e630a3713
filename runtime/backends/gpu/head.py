"""The head on a GPU: logits, logprobs and draws, a tile of fixed size at a time."""

import logging
from dataclasses import asdict

import numpy as np

from logitrt.build.plans import HEAD_TILE_ROWS
from logitrt.build.spec import ModelSpec
from logitrt.plugins.arrays import DTYPES
from logitrt.plugins.device import SCALAR_CODES, Device, read, write
from logitrt.plugins.head import answer_rows
from logitrt.plugins.logprobs import (
    NORMALISER_WORDS,
    LogprobKernel,
    TileAddresses,
    padded_vocab,
    record_capacity,
    shape_logits,
)
from logitrt.plugins.records import HEAD_ROW, Wants, head_row, record_bounds, record_dtype
from logitrt.plugins.sampling import SamplerMemory, SamplingKernel
from logitrt.runtime.backends.gpu.dense import HeadOption
from logitrt.runtime.backends.gpu.graphs import Buckets, Graphed
from logitrt.runtime.backends.gpu.staging import Staging
from logitrt.runtime.executor import Step

logger = logging.getLogger("logitrt")
_CHECKED_IDS = 512


class GpuHead:
    """Reads the body's `hidden` states, and leaves drawn tokens in `memory` for the next step."""

    def __init__(
        self, device: Device, spec: ModelSpec, dtype: str, weight: int, hidden: int, memory: SamplerMemory, graphs: bool
    ) -> None:
        self._device, self._spec, self._dtype, self._hidden = device, spec, dtype, hidden
        self._buckets = Buckets(HEAD_TILE_ROWS)
        self.capacity = record_capacity(spec.vocab_size)
        self._tile = tile = TileAddresses(
            logits=device.allocate(4 * HEAD_TILE_ROWS * padded_vocab(spec.vocab_size)),
            head_rows=device.allocate(HEAD_TILE_ROWS * HEAD_ROW.itemsize),
            chosen_ids=device.allocate(4 * self.capacity),
            records=device.allocate(4 * self.capacity),
            normalisers=device.allocate(4 * HEAD_TILE_ROWS * NORMALISER_WORDS),
        )
        self._memory, self._rules = memory, device.allocate(4 * self.capacity)
        gathered = device.allocate(HEAD_TILE_ROWS * spec.embedding_size * DTYPES[dtype].itemsize)
        self._addresses = asdict(tile) | {"hidden": gathered, "head.weight": weight}
        self._gather = device.kernel("rows.cu", "gather", {"SCALAR": SCALAR_CODES[dtype]})
        self._shape_logits = device.kernel("rows.cu", "shape_logits", {"SCALAR": SCALAR_CODES[dtype]})
        self._logprobs = LogprobKernel(device, spec.vocab_size)
        sampler = SamplingKernel(device, spec.vocab_size, HEAD_TILE_ROWS)
        self._score = Graphed(device, self._enqueue_scoring, graphs)
        self._sample = Graphed(device, lambda bucket: sampler(bucket, tile, self._rules, memory), graphs)

    def _enqueue_product(self, bucket: int) -> None:
        self._gather(
            bucket, 256, self._tile.head_rows, self._hidden, self._spec.embedding_size, self._addresses["hidden"]
        )
        self._run_product(bucket, self._addresses.__getitem__)

    def _enqueue_scoring(self, bucket: int) -> None:
        self._enqueue_product(bucket)
        scale, cap = float(self._spec.logit_scale), float(self._spec.logit_cap)
        if scale != 1 or cap:
            self._shape_logits(bucket * padded_vocab(self._spec.vocab_size) // 128, 32, self._tile.logits, scale, cap)
        if not self.option.has_logprobs:
            self._logprobs(bucket, self._tile)

    def enqueue(self, step: Step, staging: Staging) -> None:
        for row, tokens in step.histories:
            staging.upload(self._memory.histories + 4 * row * self._memory.history_width, tokens)
        rows, chosen_ids = step.head_rows, step.chosen_ids
        bounds, start = record_bounds(rows, self._spec.vocab_size), 0
        rule_bounds = np.append(rows["rules_at"], len(step.rules))
        while start < len(rows):
            fitting = (
                int(np.searchsorted(each, each[start] + self.capacity, "right")) for each in (bounds, rule_bounds)
            )
            stop = min(start + HEAD_TILE_ROWS, min(fitting) - 1)
            bucket = self._buckets.fit(stop - start)
            tile = np.zeros(bucket, HEAD_ROW)
            tile["record"] = -1
            live = tile[: stop - start]
            live[:] = rows[start:stop]
            live["record"] = bounds[start:stop] - bounds[start]
            if len(chosen_ids) and len(choosing := live[live["chosen"] > 0]):
                first = choosing["chosen_at"][0]
                live["chosen_at"] -= first
                staging.upload(
                    self._tile.chosen_ids, chosen_ids[first : choosing["chosen_at"][-1] + choosing["chosen"][-1]]
                )
            if len(rules := step.rules[rule_bounds[start] : rule_bounds[stop]]):
                live["rules_at"] -= rule_bounds[start]
                staging.upload(self._rules, rules)
            staging.upload(self._tile.head_rows, tile.view(np.int32))
            self._score(bucket)
            if live["row"].max() >= 0:
                self._sample(bucket)
            staging.download(self._tile.records, int(bounds[stop] - bounds[start]))
            start = stop

    def choose(self, options: list[HeadOption]) -> None:
        """Settles on the first way of computing the head that agrees with NumPy."""
        for option in options:
            try:
                self.option, self._run_product = option, option.open()
                for bucket in (1, HEAD_TILE_ROWS):
                    self._check(bucket)
            except (RuntimeError, ImportError) as error:
                if option is options[-1]:
                    raise RuntimeError(f"the head cannot run through {option.name}: {error}") from error
                level = logging.WARNING if option.has_logprobs else logging.INFO
                logger.log(level, "the head will not run through %s: %s", option.name, error)
            else:
                return

    def _check(self, bucket: int) -> None:
        device, vocab, width, dtype = (
            self._device,
            self._spec.vocab_size,
            self._spec.embedding_size,
            DTYPES[self._dtype],
        )
        wants = Wants(top=min(5, vocab), chosen=1)
        hidden = np.random.default_rng(0).standard_normal(width, np.float32).astype(dtype)
        rows, chosen_ids = head_row(wants).repeat(bucket), np.array([vocab // 2], np.int32)
        rows["target"], rows["record"][:-1] = vocab - 1, -1  # only the last row is live
        for address, array in (
            (self._hidden, hidden),
            (self._tile.head_rows, rows),
            (self._tile.chosen_ids, chosen_ids),
        ):
            write(device, address, array)
        layout = record_dtype(wants, vocab)
        write(device, self._tile.records, np.zeros(1, layout))
        self._enqueue_product(bucket)
        logits = read(device, self._tile.logits + 4 * (bucket - 1) * padded_vocab(vocab), vocab, np.float32)
        self._enqueue_scoring(bucket)
        record = read(device, self._tile.records, 1, layout)

        weight = read(device, self._addresses["head.weight"], (min(vocab, _CHECKED_IDS), width), dtype)
        exact, product = weight.astype(np.float64) @ hidden.astype(np.float64), logits[: len(weight)]
        if not np.isfinite(exact).all() or not np.isfinite(logits).all():
            raise RuntimeError(f"its weights are not finite in {self._dtype}")
        if np.abs(product - exact).max() > 2**-7 * np.abs(exact).max():
            raise RuntimeError("its logits differ from NumPy's")
        if dtype.itemsize < 4 and (product.astype(dtype) == product).all() and (exact.astype(dtype) != exact).any():
            raise RuntimeError(f"it rounds the logits to {self._dtype}")
        shape_logits(logits, self._spec.logit_scale, self._spec.logit_cap)
        expected = answer_rows(logits[None], rows[-1:], chosen_ids, np.zeros(1, np.int32)).view(layout)
        for name in ("token", "logprob", "entropy", "top_logprobs", "chosen"):
            if not np.allclose(record[name], expected[name], rtol=1e-5, atol=1e-4):
                raise RuntimeError(f"its {name} is {record[name]}, where NumPy has {expected[name]}")
