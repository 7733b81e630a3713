"""Launches `kernels/attention.cu`."""

import numpy as np

from logitrt.plugins.arrays import DTYPES, round_up
from logitrt.plugins.attention import AttentionShape
from logitrt.plugins.attention_plan import (
    BLOCKS_PER_MULTIPROCESSOR,
    MAX_PARTIALS,
    PARTIAL_ROWS,
    SHARING_MIN_TOKENS,
    SPLIT_KEYS,
)
from logitrt.plugins.device import SCALAR_CODES, Device, put

MAX_HEAD_DIM = 256
_SHARED_BUDGET = 72 * 1024  # fits every GPU from Ampere on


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
        self._blocks = device.multiprocessors * BLOCKS_PER_MULTIPROCESSOR
        self._frequencies = put(device, np.array([*shape.frequencies, 0], np.float32))
        self._queries = device.allocate(max_tokens * shape.heads * width * itemsize)
        self._partials = device.allocate(4 * MAX_PARTIALS * shape.kv_heads * PARTIAL_ROWS * (width + 2))
        self._carries = device.allocate(4 * max_tokens * shape.heads * (width + 2))
        self.slot_bytes = 2 * shape.kv_heads * width * itemsize  # in one layer's pool

    def __call__(
        self, bucket: int, step: int, qkv: int, pool: int, table: int, table_width: int, scale: float, attended: int
    ) -> None:
        # Separate launches: every new K/V is in the pool before any sequence that shares it reads it.
        self._write_kv(bucket, 256, step, qkv, self._frequencies, float(self._shape.rope_scale), self._queries, pool)
        reading = (step, self._queries, pool, table, table_width, float(scale))
        for shared in (1, 0) if bucket >= SHARING_MIN_TOKENS else (0,):
            self._attend(self._blocks, 128, *reading, shared, self._carries, self._partials, attended)
        self._merge(min(self._blocks, bucket * self._shape.kv_heads), 256, step, self._partials, attended)
