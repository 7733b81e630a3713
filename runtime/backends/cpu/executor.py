"""The CPU back end: the dense stages in ONNX Runtime, in fp32, with the plugins' NumPy versions between them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple, TypeAlias

import numpy as np

from logitrt.build.engine.folder import EngineFolder
from logitrt.build.engine.manifest import Manifest
from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.safetensors_io import StoredTensor, read_tensors
from logitrt.build.weights.update import Update, is_partial, write_updated
from logitrt.plugins.batch import ID, POSITION, REQ_INDEX, Batch
from logitrt.plugins.lm_head import compute_records
from logitrt.plugins.logprobs.cpu import shape_logits
from logitrt.plugins.logprobs.records import record_bounds
from logitrt.plugins.lora.cpu import AdaptedRows, AdapterBank, ranks_per_term
from logitrt.runtime.backends.base import Limits, LmHeadBatch, Pace
from logitrt.runtime.backends.cpu.memory import check_fits
from logitrt.runtime.backends.cpu.mixers import Mixers
from logitrt.runtime.backends.cpu.network import Network
from logitrt.runtime.backends.cpu.pools import Pools, pool_sizes
from logitrt.runtime.backends.cpu.sessions import Arena
from logitrt.runtime.backends.cpu.staging import StagedUpdates, temporary_weight_file
from logitrt.runtime.backends.cpu.threads import StepThreads
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.runtime.config import EngineOptions
from logitrt.utils import resources
from logitrt.utils.arrays import Array

LM_HEAD_TILE_ROWS = 128  # logits are computed for this many rows at a time, which bounds their memory
DEFAULT_MAX_NUM_TOKENS = 1024
# Main memory is shared with everything else on the machine, so the cache does not grow to fill it unless asked to.
DEFAULT_KV_TOKENS = 32768
# A server's defaults. Larger steps compute no more tokens a second, and every new request would wait for them.
SERVED_PREFILL_TOKENS = 256
SERVED_BATCH_SIZE = 128
_STEP_SIZES = (1, 2, 3, 5, 6, 7, 13, 64, 171)  # see `Executor.step_sizes`
_MIN_THREADED_LOGITS = 2**21
_ROWS_PER_PART = 24  # of a tile's records, for one thread; more threads would only wait for the GIL

HiddenStates: TypeAlias = Callable[[Array], Array]  # from indices of a step's tokens to the lm_head's input for them


class StepFeatures(NamedTuple):
    """The features of a step's image tokens."""

    token_indices: Array
    vectors: Array  # float32 [tokens, 1 + num_deepstack_layers, hidden_size]


def _requested_limits(manifest: Manifest, options: EngineOptions) -> Limits:
    if options.is_served and options.max_batch_size is None:
        options = replace(options, max_batch_size=SERVED_BATCH_SIZE)
    limits = options.requested_limits(manifest, DEFAULT_MAX_NUM_TOKENS, DEFAULT_KV_TOKENS)
    if not options.is_served or options.max_num_tokens is not None:
        return limits
    return replace(limits, pace=Pace(SERVED_PREFILL_TOKENS, _doubling_position(manifest.spec)))


def _doubling_position(spec: ModelSpec) -> int:
    """Where a token's attention takes as many multiplications as its GEMMs."""
    shapes = [layer.attention for layer in spec.layers if layer.attention]
    per_key = sum(shape.heads * (shape.head_dim + shape.value_dim) for shape in shapes)
    return spec.num_layers * spec.layer_multiplications // max(1, per_key)


class OnnxRuntimeExecutor:
    depth = 1  # the host is the device, so running a step ahead would gain nothing
    image_features: ImageFeatures | None = None
    _hidden_states: HiddenStates  # `forward` leaves it for `sample`

    def __init__(self, engine: EngineFolder, options: EngineOptions) -> None:
        self._spec = spec = engine.spec
        requested = _requested_limits(engine.manifest, options)
        check_fits(spec, options)
        self._options = options
        self._engine = engine
        self._network: Network | None = None  # None from a sleep at level 2 until every weight has been written
        self._staged = StagedUpdates()  # what has been written so far
        with ExitStack() as files:
            self._load(engine.weights, files)

        self.limits = options.fit_pools(requested, resources.free_memory(), pool_sizes(spec))
        self.step_sizes = [size for size in _STEP_SIZES if size <= requested.max_num_tokens]
        self._threads = StepThreads()
        self._mixers = Mixers(spec, engine.weights["embedding.weight"].path, self._threads, options.deterministic)
        self._arena = Arena()
        self._adapters = AdapterBank(
            {name: spec.linears[name].outputs for name in spec.adaptable_linears},
            ranks_per_term(options.max_lora_rank, options.deterministic),
        )
        self.wake_up()

    @property
    def network(self) -> Network:
        assert self._network, "no step runs until every weight has been written"
        return self._network

    @property
    def pools(self) -> Pools:
        assert self._pools, "no step runs while the executor sleeps"
        return self._pools

    def _load(self, weights: Mapping[str, StoredTensor], files: ExitStack) -> None:
        """Everything is read before anything is replaced, so a failure leaves the old weights in use."""
        network = Network(self._spec, weights, self._options, files)
        self._drop_weights()
        self._network = network
        if network.tower:
            self.image_features = self.image_features or ImageFeatures(network.tower)
            self.image_features.tower = network.tower
        resources.release_freed_memory()

    def _drop_weights(self) -> None:
        if self._network:
            self._network.close()
        self._network = None
        self._staged.clear()
        if self.image_features:
            self.image_features.clear()

    def update_weights(self, update: Update) -> None:
        """The network is opened again, from a file that must outlive it."""
        old_weights = self._network.weights if self._network else self._engine.weights
        combined = self._staged.followed_by(update)
        if is_partial(combined, old_weights):
            if not self._network:
                self._staged.keep(update, self._spec.weight_shapes)
                return
            if old_weights is self._engine.weights:
                old_weights = self._engine.reopen_weights()
        with ExitStack() as files:
            path = temporary_weight_file(files)
            write_updated(old_weights, combined, path)
            self._load(read_tensors(path), files)

    def sleep(self, level: int) -> None:
        """The host is the device, so level 1 leaves the weights where they are."""
        self._pools: Pools | None = None
        self._adapters.clear()
        self._last_tokens = self._histories = np.empty(0, np.int32)
        vars(self).pop("_hidden_states", None)  # a step that failed leaves it
        if self.image_features:
            self.image_features.clear()
        if level == 2:
            self._drop_weights()
        self._arena.shrink()
        resources.release_freed_memory()

    def wake_up(self) -> None:
        limits = self.limits
        pools = Pools(self._spec.layers, limits)
        self._last_tokens = np.zeros(limits.max_batch_size, np.int32)
        self._histories = np.zeros((limits.max_batch_size, limits.max_seq_len + 1), np.int32)
        self._pools = pools

    def forward(self, batch: Batch) -> None:
        self.pools.edit_tables(batch)
        adapted = self._adapters.start_step(batch.adapters, batch.counts) if batch.adapters else None
        features = self._features_of(batch) if batch.images else None
        inputs = self._embed(batch, features)
        step_graph = self.network.step_graph
        hidden = step_graph.run(batch, inputs, self.pools, adapted) if step_graph else None
        if hidden is None:
            self._hidden_states = self.run_in_stages(batch, inputs, features, adapted)
        else:
            self._hidden_states = lambda indices: hidden[indices]

    def _features_of(self, batch: Batch) -> StepFeatures:
        """The tower runs here, for the tiles that are not cached."""
        assert self.image_features, "only a model with a vision tower is sent images"
        token_indices = np.concatenate([rows.token_indices for rows in batch.images])
        vectors = np.concatenate([self.image_features.rows(rows.image, rows.feature_indices) for rows in batch.images])
        return StepFeatures(token_indices, vectors.reshape(len(vectors), -1, self._spec.hidden_size))

    def _token_ids(self, batch: Batch) -> Array:
        ids = batch.tokens[:, ID]
        return np.where(ids < 0, self._last_tokens[batch.tokens[:, REQ_INDEX]], ids)  # see `LAST_SAMPLED`

    def _embed(self, batch: Batch, features: StepFeatures | None) -> dict[str, Array]:
        """The inputs of the first stage."""
        spec = self._spec
        ids = self._token_ids(batch)
        if features:
            ids[features.token_indices] = 0  # the placeholder may lie outside the vocabulary
        embedded = self.network.embedding.rows(ids) * np.float32(spec.embedding_scale)
        if features:
            embedded[features.token_indices] = features.vectors[:, 0]
        if spec.projected_size:
            inputs = {"embedded": embedded, "residual": np.zeros((len(ids), spec.hidden_size), np.float32)}
        else:
            inputs = {"residual": embedded}
        if self.network.position_embedding is not None:
            inputs["residual"] += self.network.position_embedding[batch.tokens[:, POSITION]].astype(np.float32)
        return inputs

    def run_in_stages(
        self, batch: Batch, inputs: dict[str, Array], features: StepFeatures | None, adapted: AdaptedRows | None
    ) -> HiddenStates:
        """Runs all but the last stage. That one feeds only the lm_head, so it runs later, on the rows that need it."""
        network = self.network
        mix = self._mixers.plan(batch, self.pools)
        own_embeddings = self._embed_for_layers(batch)
        for layer, weights in enumerate(network.mixer_weights):
            outputs = network.stages[layer].run(inputs, adapted)
            residual = outputs.pop("next_residual", inputs["residual"])  # the first stage may not change it
            if features and layer in network.deepstack_stages:
                self._add_deepstack(features, layer, residual, outputs, adapted)
            inputs = {"residual": residual, "attended": mix(layer, outputs, weights), **next(own_embeddings)}

        def run_last_stage(indices: Array) -> Array:
            rows = {name: array[indices] for name, array in inputs.items()}
            return network.stages[-1].run(rows, adapted and adapted.select(indices))["hidden"]

        return run_last_stage

    def _embed_for_layers(self, batch: Batch) -> Iterator[dict[str, Array]]:
        """For each layer in turn, the embeddings that it takes."""
        network = self.network
        if not network.layer_embedding:
            yield from repeat({})
            return
        ids = self._token_ids(batch)
        shared = network.embedding.rows(ids)
        side_by_side = network.layer_embedding.rows(ids)
        start = 0
        for layer in self._spec.layers:
            size = layer.embedding_size
            own = side_by_side[:, start : start + size] * np.float32(size**0.5)
            yield {"token_embedding": shared, "layer_embedding": own} if size else {}
            start += size

    def _add_deepstack(
        self,
        features: StepFeatures,
        layer: int,
        residual: Array,
        outputs: dict[str, Array],
        adapted: AdaptedRows | None,
    ) -> None:
        """Adds to the image tokens' input of `layer`. Their `outputs` came from the old one, so they are made again."""
        tokens = features.token_indices
        residual[tokens] += features.vectors[:, layer]
        stage = self.network.deepstack_stages[layer]
        for name, rows in stage.run({"residual": residual[tokens]}, adapted and adapted.select(tokens)).items():
            outputs[name][tokens] = rows

    def sample(self, rows: LmHeadBatch) -> Callable[[], Array]:
        hidden_states = self._hidden_states
        del self._hidden_states  # it holds the step's activations
        for req_index, tokens in rows.histories:
            self._histories[req_index, : len(tokens)] = tokens
        bounds = record_bounds(rows.lm_head_rows, self._spec.vocab_size)
        records = np.zeros(bounds[-1], np.int32)
        for start in range(0, len(rows.lm_head_rows), LM_HEAD_TILE_ROWS):
            tile = rows.lm_head_rows[start : start + LM_HEAD_TILE_ROWS]
            (logits,) = self.network.lm_head.run(None, {"hidden": hidden_states(tile["logits_index"])})
            shape_logits(logits, self._spec.logit_scale, self._spec.logit_cap)
            self._write_records(records, bounds[start : start + len(tile) + 1], logits, tile, rows)
        return lambda: records

    def _write_records(self, records: Array, bounds: Array, logits: Array, tile: Array, rows: LmHeadBatch) -> None:
        """`bounds` says where in `records` each of the tile's rows begins, and where the last one ends."""

        def write(part: slice) -> None:
            compute_records(
                logits[part],
                tile[part],
                rows.selected_ids,
                self._last_tokens,
                rows.processors,
                self._histories,
                out=records[bounds[part.start] : bounds[part.stop]],
            )

        if logits.size < _MIN_THREADED_LOGITS:
            write(slice(0, len(tile)))
            return
        starts = range(0, len(tile), _ROWS_PER_PART)
        self._threads.map(write, [slice(start, min(start + _ROWS_PER_PART, len(tile))) for start in starts])

    def close(self) -> None:
        self.sleep(level=2)
        self._threads.close()
        vars(self).pop("_mixers", None)
