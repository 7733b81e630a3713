"""An executor whose "model" is a hash of the tokens before, read through the slot table.

A wrong, stale or missing slot anywhere changes the hash, so results can be compared exactly with `expected_*`. A token
is hashed with its image feature, its RoPE positions, how far ahead it sees, its adapter and the weights' version.
A recurrent state and a window slot each hold the prefix that they were computed from, and must match their reader's.
"""

from collections import defaultdict, deque
from concurrent.futures import Future
from functools import lru_cache
from types import SimpleNamespace

import numpy as np

from logitrt.build.weights.tensors import Piece
from logitrt.plugins.batch import ID, NO_STATE, NO_WRITE, POSITION, SLOT, table_cells
from logitrt.plugins.images import NEWLINE, ImageInput, Tile
from logitrt.plugins.lm_head import compute_records
from logitrt.plugins.logprobs.records import TOKEN, lm_head_row, record_bounds
from logitrt.plugins.lora.adapter import NO_ADAPTER, Adapter
from logitrt.runtime.backends.image_features import ImageFeatures
from logitrt.runtime.control.missing_weights import MissingWeights

VOCAB = 24
POISON = VOCAB - 1  # everything after this token is NaN
WEIGHT_ROWS = {"embedding.weight": 4, "layers.0.qkv.weight": 6}


def logits_after(tokens):
    return _logits_after(tuple(tokens))


@lru_cache(maxsize=4096)
def _logits_after(tokens):
    logits = np.random.default_rng([len(tokens), *tokens]).standard_normal(VOCAB).astype(np.float32)
    logits[POISON] = -30
    return logits * np.nan if any(token % VOCAB == POISON for token in tokens) else logits


def fake_image(number, tile_of, grid=None):
    """Feature i is `100 * number + i`, but for a newline, which is -1. A tile gives its features in reverse."""
    tile_of = np.array(tile_of)
    tiles, row_in_tile = [], np.zeros(len(tile_of), int)
    for tile in range(tile_of.max() + 1):
        features = np.flatnonzero(tile_of == tile)[::-1]
        row_in_tile[features] = np.arange(len(features))
        tiles.append(Tile((100 * number + features[:, None]).astype(np.float32), (1, len(features))))
    return ImageInput(bytes([number]), tiles, tile_of, row_in_tile, grid)


def fake_adapter(number):
    """`number` is from 1 to 99."""
    return Adapter(str(number), {})


def fake_update(rows_by_name=None):
    """By default, of every row."""
    rows_by_name = rows_by_name or {name: range(count) for name, count in WEIGHT_ROWS.items()}
    return {name: [Piece(rows.start, None, rows)] for name, rows in rows_by_name.items()}


def fake_missing_weights():
    shapes = {name: (count, 2) for name, count in WEIGHT_ROWS.items()}
    return MissingWeights(shapes, lambda name, is_missing: [f"{name}[{row}]" for row in np.flatnonzero(is_missing)])


def _by_model(token, adapter, version):
    """The first weights without an adapter leave it as it is."""
    return int(token) + VOCAB * 2**25 * (100 * version + (int(adapter.digest) if adapter else 0))


class FakeTower:
    fail_next = False

    def encode(self, tile):
        if self.fail_next:
            self.fail_next = False
            raise OSError("injected")
        return tile.patches

    def newline(self):
        return np.array([-1], np.float32)


def _hashed(token, position, feature, rope, last_visible):
    """Plain text keeps its id."""
    if not feature and rope == [position] * 3 and last_visible == position:
        return token
    return token + VOCAB * (1 + hash((feature + 5, *rope, last_visible)) % 2**24)


def _as_seen(tokens, images, bidirectional, adapter, version):
    return [_by_model(token, adapter, version) for token in _with_images(tokens, images, bidirectional)]


def _with_images(tokens, images, bidirectional):
    """The hashed tokens of a whole sequence, worked out one at a time."""
    if not images:
        return tokens
    in_image = {at: (image, index) for image, positions in images for index, at in enumerate(positions.tolist())}
    seen, next_rope = [], 0
    for position, token in enumerate(tokens):
        image, index = in_image.get(position, (None, 0))
        feature, rope, last = 0, [next_rope] * 3, position
        if image:
            token = 0
            feature = -1 if image.tile_of[index] == NEWLINE else 100 * image.digest[0] + index
            while bidirectional and last + 1 < len(tokens) and in_image.get(last + 1, (None, 0))[1] > index:
                last += 1
        if image and image.grid:
            if index == 0:
                corner = next_rope
            rope = [corner, corner + index // image.grid[1], corner + index % image.grid[1]]
        next_rope = max(next_rope, max(rope) + 1)
        seen.append(_hashed(token, position, feature, rope, last))
    return seen


class FakeExecutor:
    def __init__(self, limits, depth):
        self.limits = limits
        self.depth = depth
        self.table = np.full(limits.table_size, -1)
        self.pool = [None] * limits.kv_tokens  # each slot holds the whole prefix that its K/V were computed from
        self.states = [None] * limits.state_slots
        self.window_table = np.full(limits.table_size, -1)
        self.window_pool = [None] * limits.window_tokens
        self.num_snapshots = 0
        self.num_window_refills = 0  # of tokens that had kept their slot in the main pool
        self.last_tokens = np.full(limits.max_batch_size, -1, np.int32)
        self.histories = np.full((limits.max_batch_size, limits.max_seq_len + 1), -1, np.int32)
        self.queue = deque()
        self.fail_next = False
        self.largest_backlog = 0
        self.step_sizes = []
        self.image_features = ImageFeatures(FakeTower())
        self.tiles_by_step = []
        self.adapters = [None] * limits.max_loras
        self.loaded_digests = []
        self.version = 0
        self.is_asleep = False
        self.lacking_rows = set()

    def update_weights(self, update):
        assert not self.queue
        if update == "unreadable":
            raise OSError("no such file")
        for name, pieces in update.items():
            self.lacking_rows -= {(name, piece.at + row) for piece in pieces for row in range(len(piece.rows))}
        self.version += 1

    def sleep(self, level):
        assert not self.queue
        self.is_asleep = True
        self._lose_steps()
        self.table[:] = -1
        self.window_table[:] = -1
        self.last_tokens[:] = -1
        self.histories[:] = -1
        if level == 2:
            self.lacking_rows = {(name, row) for name, count in WEIGHT_ROWS.items() for row in range(count)}

    def wake_up(self):
        assert self.is_asleep
        self.is_asleep = False

    def _adapters_of_tokens(self, batch):
        if batch.adapters is None:
            return [None] * len(batch.tokens)
        slots, loads = batch.adapters
        assert slots.dtype == np.int32 and len(slots) == len(batch.counts) and slots.max() != NO_ADAPTER
        for slot, adapter in loads:
            self.adapters[slot] = adapter
            self.loaded_digests.append(adapter.digest)
        assert all(self.adapters[slot] for slot in slots if slot != NO_ADAPTER)
        return [None if slot == NO_ADAPTER else self.adapters[slot] for slot in slots.repeat(batch.counts)]

    def forward(self, batch):
        assert not self.is_asleep and not self.lacking_rows
        assert 0 < len(batch.tokens) <= self.limits.max_num_tokens
        assert batch.tokens[:, ID].max() < VOCAB
        self.step_sizes.append(len(batch.tokens))
        assert (batch.states is not None) == bool(self.limits.state_slots)
        assert (batch.window is not None) == bool(self.limits.window_tokens)
        self.batch = batch
        self.token_adapters = self._adapters_of_tokens(batch)
        num_tiles = self.image_features.num_encoded_tiles
        self.features = np.zeros(len(batch.tokens), int)
        try:
            for image, token_indices, feature_indices in batch.images:
                self.features[token_indices] = self.image_features.rows(image, feature_indices)[:, 0]
        except OSError:
            self._lose_steps()
            raise
        self.tiles_by_step.append(self.image_features.num_encoded_tiles - num_tiles)

    def _lose_steps(self):
        self.pool = [None] * len(self.pool)
        self.states = [None] * len(self.states)
        self.window_pool = [None] * len(self.window_pool)
        self.adapters = [None] * len(self.adapters)
        self.queue.clear()

    def sample(self, rows):
        batch, features = self.batch, self.features.tolist()
        adapters = self.token_adapters
        del self.batch  # each `sample` needs a `forward` of its own
        assert np.count_nonzero(rows.lm_head_rows["req_index"] >= 0) <= self.limits.max_batch_size
        self.queue.append(rows)
        self.largest_backlog = max(self.largest_backlog, len(self.queue))

        def collect():
            assert self.queue.popleft() is rows
            if self.fail_next:
                self.fail_next = False
                self._lose_steps()
                raise OSError("injected")
            return self._records(self._prefixes(batch, features, adapters), rows)

        return collect

    def _prefixes(self, batch, features, adapters):
        """Writes the batch's K/V, and returns for each of its tokens the whole prefix that it attends to."""
        self.table[batch.table_edits[:, 0]] = batch.table_edits[:, 1]
        prefixes, written = [None] * len(batch.tokens), set()
        tokens, lookups = batch.tokens.tolist(), batch.lookups.repeat(batch.counts, axis=0)
        positions = batch.tokens[:, POSITION]
        ropes = (positions[:, None].repeat(3, 1) if batch.rope_positions is None else batch.rope_positions).tolist()
        lasts = positions if batch.last_visible is None else batch.last_visible
        assert (lasts <= positions[batch.counts.cumsum() - 1].repeat(batch.counts)).all()
        cells = table_cells(lookups, np.minimum(np.arange(positions.max() + 1), positions[:, None]))
        paths = [slots[: position + 1] for slots, position in zip(self.table[cells].tolist(), positions, strict=True)]
        # A sequence may read what another writes in the same step, whichever comes first in it.
        for index in sorted(range(len(tokens)), key=lambda index: len(paths[index])):
            (token, row, position, slot), path = tokens[index], paths[index]
            before = self.pool[path[-2]] if position else ()
            token = token if token >= 0 else int(self.last_tokens[row])
            token = _hashed(token, position, features[index], ropes[index], int(lasts[index]))
            prefix = (*before, _by_model(token, adapters[index], self.version))
            if slot != NO_WRITE:
                assert slot == path[-1] and slot not in written
                written.add(slot)
                self.pool[slot] = prefix
            prefixes[index] = prefix
        for path, prefix in zip(paths, prefixes, strict=True):
            assert [self.pool[slot] for slot in path] == [prefix[: length + 1] for length in range(len(path))]
        if batch.states:
            self._advance_states(batch, prefixes)
        if batch.window:
            self._attend_in_window(batch, cells, prefixes)
        return prefixes

    def _advance_states(self, batch, prefixes):
        sources, targets, snapshots = batch.states
        assert sources.dtype == targets.dtype == snapshots.dtype == np.int32
        assert (np.diff(snapshots[:, 0]) > 0).all() and (snapshots >= 0).all()
        self.num_snapshots += len(snapshots)
        writes = [(slot, None, prefixes[index]) for index, slot in snapshots.tolist()]
        readers = defaultdict(list)
        sequences = zip(sources.tolist(), targets.tolist(), batch.first_tokens, batch.counts, strict=True)
        for sequence, (source, target, first, count) in enumerate(sequences):
            state = () if source == NO_STATE else self.states[source]
            readers[source].append(sequence)
            for prefix in prefixes[first : first + count]:
                assert state == prefix[:-1], "a position was applied twice, or skipped"
                state = prefix
            if target != NO_STATE:
                writes.append((target, sequence, state))
        assert len({slot for slot, _, _ in writes}) == len(writes), "a state slot is written twice"
        for slot, writer, state in writes:
            assert readers[slot] in ([], [writer]), "a state slot is written while another sequence reads it"
            self.states[slot] = state

    def _attend_in_window(self, batch, cells, prefixes):
        slots, edits = batch.window
        assert slots.dtype == edits.dtype == np.int32 and (edits >= 0).all() and len(edits) <= len(batch.table_edits)
        self.window_table[edits[:, 0]] = edits[:, 1]
        writes = [(slot, prefix) for slot, prefix in zip(slots.tolist(), prefixes, strict=True) if slot != NO_WRITE]
        assert len(dict(writes)) == len(writes), "a window slot is written twice"
        self.num_window_refills += np.count_nonzero((slots != NO_WRITE) & (batch.tokens[:, SLOT] == NO_WRITE))
        for slot, prefix in writes:
            self.window_pool[slot] = prefix
        for path, prefix in zip(self.window_table[cells].tolist(), prefixes, strict=True):
            for position in range(max(0, len(prefix) - self.limits.window), len(prefix)):
                slot = path[position]
                assert slot >= 0 and self.window_pool[slot] == prefix[: position + 1], "a window slot is stale"

    def _records(self, prefixes, rows):
        logits = np.array([logits_after(prefixes[index]) for index in rows.lm_head_rows["logits_index"]], np.float32)
        for row, tokens in rows.histories:
            self.histories[row, : len(tokens)] = tokens
        return compute_records(
            logits.reshape(-1, VOCAB),
            rows.lm_head_rows,
            rows.selected_ids,
            self.last_tokens,
            rows.processors,
            self.histories,
        )


def bitmask_after(sampled):
    return np.array([np.random.default_rng([7, *sampled]).integers(2**VOCAB) | 1], np.int32)


class FakeGrammarManager:
    """A bitmask is a hash of the tokens sampled. It arrives at once, or when `deliver` gets round to it."""

    def __init__(self, rng):
        self.rng = rng
        self.pending = []
        self.late = 0

    def start(self, grammar):
        self.advance([matcher := SimpleNamespace(sampled=None, error=None)], [None])
        return matcher

    def advance(self, matchers, tokens):
        for matcher, token in zip(matchers, tokens, strict=True):
            matcher.sampled = [] if token is None else [*matcher.sampled, token]
            matcher.job, matcher.bitmask = Future(), None
            self.pending.append(matcher)
        self.deliver()
        self.late += len(self.pending)

    def deliver(self):
        for matcher in [matcher for matcher in self.pending if self.rng.random() < 0.5]:
            self.pending = [other for other in self.pending if other is not matcher]
            matcher.bitmask = bitmask_after(matcher.sampled)
            matcher.job.set_result(None)


def _answer(tokens, seen, row, selected=(), processors=None):
    history = np.array([[*tokens, 0]])
    return compute_records(
        logits_after(seen)[None], row, np.array(selected, np.int32), np.zeros(1, np.int32), processors, history
    )


def expected_samples(request, bidirectional=False, versions=(0,)):
    """`versions` are those of the weights that sample each token. The last goes for all the rest."""
    tokens, records = request.prompt.tolist(), []
    while len(records) < request.max_tokens and not (records and tokens[-1] in request.stop_ids):
        row = lm_head_row(
            (not records and request.first_logprob_spec) or request.logprob_spec, request.sampling_spec, row=0
        )
        row["position"] = len(tokens) - 1
        processors = request.processors
        if request.grammar:
            processors, row["masked"] = np.append(processors, bitmask_after(tokens[len(request.prompt) :])), 1
        row["processors"] = 0 if processors is None else len(processors)
        version = versions[min(len(records), len(versions) - 1)]
        seen = _as_seen(tokens, request.images, bidirectional, request.adapter, version)
        record = _answer(tokens, seen, row, processors=processors)
        tokens.append(int(record[TOKEN]))
        records.append(record.tobytes())
    return records


def expected_records(
    tokens,
    first,
    logprob_spec,
    selected_ids=(),
    images=(),
    bidirectional=False,
    end=-1,
    keeps_logits=False,
    adapter=None,
    version=0,
):
    """Of each token from `first` on, if the positions before `end` are computed."""
    seen = _as_seen(tokens[:end], images, bidirectional, adapter, version)
    placeholders = {position for _, positions in images for position in positions.tolist()}
    records, row = [], lm_head_row(logprob_spec)
    width = record_bounds(row, VOCAB)[-1]
    for index in range(first, len(tokens)):
        if index in placeholders:
            logits = logits_after(seen[:index]).view(np.int32) if keeps_logits else []
            records.append([tokens[index], *[0] * (width - 1 - len(logits)), *logits])
            continue
        row["target"] = tokens[index]
        selected = selected_ids[index - first] if np.ndim(selected_ids) == 2 else selected_ids
        records.append(_answer(tokens[:index], seen[:index], row, selected))
    return np.array(records, np.int32).reshape(-1, width)
