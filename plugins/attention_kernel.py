"""Plans and launches `kernels/attention.cu`."""

import numpy as np

from logitrt.plugins.arrays import DTYPES, Array, ramps, round_up
from logitrt.plugins.attention import AttentionShape
from logitrt.plugins.batch import POSITION, ROW, Batch
from logitrt.plugins.device import SCALAR_CODES, Device, put

SPLIT_KEYS = 128
MAX_HEAD_DIM = 256
_TILE_ROWS = 64
_PARTIAL_ROWS = 16
_MAX_PARTIALS = 1024
_SHARED_BUDGET = 72 * 1024  # fits every GPU from Ampere on
_BLOCKS_PER_MULTIPROCESSOR = 8
_TILE_WORDS = 8


def _shared_bytes(width: int, tile_keys: int, dtype: str) -> int:
    return 4 * tile_keys * (width * DTYPES[dtype].itemsize + 16)


def attention_defines(shape: AttentionShape, dtype: str) -> dict[str, int]:
    if shape.head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {shape.head_dim}, but GPU attention handles at most {MAX_HEAD_DIM}")
    width = round_up(shape.head_dim, 16)
    return {
        "SCALAR": SCALAR_CODES[dtype],
        "HEADS": shape.heads,
        "KV_HEADS": shape.kv_heads,
        "HEAD_DIM": shape.head_dim,
        "WIDTH": width,
        "ROTARY_PAIRS": len(shape.frequencies),
        "TILE_KEYS": next(keys for keys in (64, 32, 16) if _shared_bytes(width, keys, dtype) <= _SHARED_BUDGET),
        "SPLIT_KEYS": SPLIT_KEYS,
    }


class AttentionKernel:
    def __init__(self, device: Device, shape: AttentionShape, dtype: str, max_tokens: int) -> None:
        defines = attention_defines(shape, dtype)
        width, itemsize = defines["WIDTH"], DTYPES[dtype].itemsize
        self._write_kv = device.kernel("attention.cu", "write_kv", defines)
        self._attend = device.kernel(
            "attention.cu", "attend", defines, _shared_bytes(width, defines["TILE_KEYS"], dtype)
        )
        self._merge = device.kernel("attention.cu", "merge_splits", defines)
        self._shape = shape
        self._blocks = device.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        self._frequencies = put(device, np.array([*shape.frequencies, 0], np.float32))
        self._queries = device.allocate(max_tokens * shape.heads * width * itemsize)
        self._partials = device.allocate(4 * _MAX_PARTIALS * shape.kv_heads * _PARTIAL_ROWS * (width + 2))
        self.slot_bytes = 2 * shape.kv_heads * width * itemsize  # in one layer's pool
        max_tiles = max_tokens * -(-shape.group // _TILE_ROWS) + _MAX_PARTIALS
        self.max_plan_words = _TILE_WORDS * max_tiles + 2 * _MAX_PARTIALS

    def plan(self, batch: Batch) -> tuple[Array, Array]:
        """The step's `Tile`s and `Merge`s. Splitting changes only who does the work, never the result."""
        group, first = self._shape.group, batch.first_tokens
        position, rows = batch.tokens[first, POSITION], batch.counts * group
        keys = position + batch.counts
        pieces = -(-rows // _TILE_ROWS)

        # A sequence with few queries is split by keys if it alone would keep one block busy for too long.
        fair_share = 4 * int(keys @ pieces) * self._shape.kv_heads // self._blocks
        long = np.flatnonzero((rows <= _PARTIAL_ROWS) & (keys > max(SPLIT_KEYS, fair_share)))
        long = long[np.argsort(-keys[long])]
        splits = -(-keys[long] // SPLIT_KEYS)
        long = long[np.cumsum(splits) <= _MAX_PARTIALS]
        pieces[long] = splits[: len(long)]
        is_split = np.zeros(len(keys), bool)
        is_split[long] = True

        owner, index = np.repeat(np.arange(len(keys)), pieces), ramps(pieces)
        split = is_split[owner]
        # Later rows see more keys, so they start first.
        first_row = np.where(split, 0, (pieces[owner] - 1 - index) * _TILE_ROWS)
        tile_rows = np.minimum(rows[owner] - first_row, _TILE_ROWS)
        key_begin = split * index * SPLIT_KEYS
        key_end = position[owner] + (first_row + tile_rows - 1) // group + 1
        key_end = np.where(split, np.minimum(key_end, key_begin + SPLIT_KEYS), key_end)
        partial = np.where(split, np.cumsum(split) - 1, -1)
        starts = (first[owner], position[owner], batch.tokens[first, ROW][owner])
        tiles = np.stack([*starts, first_row, tile_rows, key_begin, key_end, partial], axis=1)
        return tiles, np.stack([(np.cumsum(pieces) - pieces)[long], pieces[long]], axis=1)

    def __call__(
        self, bucket: int, step: int, qkv: int, pool: int, table: int, table_width: int, scale: float, attended: int
    ) -> None:
        # Separate launches: every new K/V is in the pool before any sequence that shares it reads it.
        self._write_kv(bucket, 256, step, qkv, self._frequencies, float(self._shape.rope_scale), self._queries, pool)
        self._attend(
            self._blocks, 128, step, self._queries, pool, table, table_width, float(scale), self._partials, attended
        )
        self._merge(min(self._blocks, bucket * self._shape.kv_heads), 256, step, self._partials, attended)
