"""Launches the attention kernels. cpu.py is the same work in NumPy."""

import math
from dataclasses import dataclass

import numpy as np

from logitrt.plugins.attention import kernel_specs as specs
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.attention.tiles import (
    NARROW_ROWS,
    PARTIAL_TOKENS,
    WARPS_PER_MULTIPROCESSOR,
    WIDE_MIN_TOKENS,
    narrow_tiles_per_token,
    split_keys,
    wide_rows,
)
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device, to_device
from logitrt.plugins.cuda.kernel import Launch
from logitrt.plugins.cuda.source import SCALAR_CODES, Defines
from logitrt.utils.arrays import DTYPES, ceil_div, round_up

MAX_HEAD_DIM = 256
_EDIT_THREADS = 256


def _padded_dim(shape: AttentionShape) -> int:
    """Tensor cores multiply 16 dimensions at a time."""
    return round_up(shape.head_dim, 16)


def kv_slot_shape(shape: AttentionShape) -> tuple[int, int, int]:
    """The shape of one slot in a layer's K/V cache: a token's keys, and then its values unless they are latent."""
    return shape.cached_tensors, shape.kv_heads, _padded_dim(shape)


def check_head_dim(shape: AttentionShape) -> None:
    if shape.head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {shape.head_dim}, but GPU attention handles at most {MAX_HEAD_DIM}")
    for name in ("value_norm", "sinks", "query_growth", "reads_only", "latent_dim"):
        if getattr(shape, name):
            raise ValueError(f"GPU attention does not support {name}")


def attention_defines(shape: AttentionShape, dtype: str, *, bidirectional: bool = False) -> Defines:
    check_head_dim(shape)
    return {
        "SCALAR": SCALAR_CODES[dtype],
        "HEADS": shape.heads,
        "KV_HEADS": shape.kv_heads,
        "HEAD_DIM": shape.head_dim,
        "PADDED_DIM": _padded_dim(shape),
        "ROTARY_PAIRS": len(shape.frequencies),
        "ROPE_AXES": int(bool(shape.rope_axes)),
        "BIDIRECTIONAL": int(bidirectional),
        "PACK": math.gcd(16 // DTYPES[dtype].itemsize, shape.head_dim, len(shape.frequencies)),
        "SPLIT_KEYS": split_keys(shape),
        "WIDE_ROWS": wide_rows(shape),
        "WINDOW": shape.window,
        "CAPPED": int(bool(shape.cap)),
        "ALIBI": int(bool(shape.slopes)),
        "QK_NORM": specs.QK_NORM_CODES[shape.qk_norm],
    }


def prepare_slot_table_edits(device: Device, step: DeviceArray, slot_table: DeviceArray) -> Launch:
    """A launch that applies the edits of whatever step is in `step` when it runs."""
    kernel = device.load_kernel(specs.EDIT_SLOT_TABLE, {})
    return kernel.prepare(grid=device.multiprocessors, block=_EDIT_THREADS, step=step, slot_table=slot_table)


@dataclass(frozen=True)
class AttentionScratch:
    """What the kernels of one layer pass to each other. Layers that have the same heads can share it."""

    queries: DeviceArray  # after the Q/K norm and RoPE
    carries: DeviceArray
    partials: DeviceArray
    arrivals: DeviceArray  # for a step of one token: how many of each merge's blocks have finished

    @classmethod
    def allocate(
        cls, device: Device, shape: AttentionShape, dtype: str, max_tokens: int, *, shares_prefixes: bool = True
    ) -> "AttentionScratch":
        """Only sequences that share a prefix leave carries."""
        carried_tokens = max_tokens if shares_prefixes else 1
        partial_floats = _padded_dim(shape) + specs.PARTIAL_EXTRA_FLOATS
        return cls(
            queries=device.allocate((max_tokens, shape.heads, _padded_dim(shape)), DTYPES[dtype]),
            carries=device.allocate((carried_tokens, shape.heads, partial_floats), np.float32),
            partials=device.allocate((PARTIAL_TOKENS, shape.heads, partial_floats), np.float32),
            arrivals=device.allocate((narrow_tiles_per_token(shape), shape.kv_heads), np.uint32),
        )


class AttentionKernels:
    """Attention for the layers of one shape: the Q/K norm, RoPE, the write to the K/V cache, and attention itself."""

    def __init__(
        self,
        device: Device,
        shape: AttentionShape,
        dtype: str,
        scratch: AttentionScratch,
        *,
        bidirectional: bool = False,
    ) -> None:
        """With `bidirectional` or `shape.rope_axes`, every step must be packed with its `token_extras`."""
        self._shape = shape
        self._scratch = scratch
        self._multiprocessors = device.multiprocessors

        defines = attention_defines(shape, dtype, bidirectional=bidirectional)
        query_bytes = round_up(_padded_dim(shape) * DTYPES[dtype].itemsize, specs.PANEL_ROW_BYTES)
        wide_shared_bytes = 2 * specs.PART_BYTES + wide_rows(shape) * query_bytes
        narrow_shared_bytes = 2 * specs.PART_BYTES + NARROW_ROWS * query_bytes
        self._write_kv = device.load_kernel(specs.WRITE_KV, defines)
        self._attend_wide = device.load_kernel(specs.ATTEND_WIDE, defines, wide_shared_bytes)
        self._attend_narrow = device.load_kernel(specs.ATTEND_NARROW, defines, narrow_shared_bytes)
        self._merge_splits = device.load_kernel(specs.MERGE_SPLITS, defines)
        self._attend_one_token = device.load_kernel(specs.ATTEND_ONE_TOKEN, defines, narrow_shared_bytes)

        # Each ends in an extra zero, so that it is not empty in a model without RoPE or ALiBi.
        self._frequencies = to_device(device, np.array([*shape.frequencies, *shape.rope_axes, 0], np.float32))
        self._slopes = to_device(device, np.array([*shape.slopes, 0], np.float32))

    def _wide_grid(self, num_tokens: int) -> int:
        """A block for each tile and K/V head of a full step, and some spare ones in case tiles are not full."""
        full_tiles = ceil_div(num_tokens * self._shape.group, wide_rows(self._shape))
        return full_tiles * self._shape.kv_heads + 2 * self._multiprocessors

    def _narrow_grid(self, num_tokens: int) -> int:
        """The same for a step of decodes. It is capped, so that the idle blocks of a prefill step cost little."""
        tiles = num_tokens * narrow_tiles_per_token(self._shape)
        spare = WARPS_PER_MULTIPROCESSOR * self._multiprocessors
        return min(tiles * self._shape.kv_heads + spare, 32 * self._multiprocessors)

    def __call__(
        self,
        *,
        num_tokens: int,
        step: DeviceArray,
        qkv: DeviceArray,
        kv_cache: DeviceArray,
        slot_table: DeviceArray,
        scale: float,
        norm_weight: DeviceArray | None,
        out: DeviceArray,
        latent: DeviceArray | None = None,
        sinks: DeviceArray | None = None,
    ) -> None:
        """Enqueues one layer. `num_tokens` is the step's padded size: the kernels read the true one from `step`."""
        shape = self._shape
        scratch = self._scratch
        if num_tokens == 1:
            self._attend_one_token(
                grid=self._narrow_grid(num_tokens),
                block=specs.THREADS,
                step=step,
                kv_cache=kv_cache,
                slot_table=slot_table,
                scale=float(scale),
                cap=float(shape.cap),
                slopes=self._slopes,
                qkv=qkv,
                norm_weight=norm_weight,
                norm_eps=float(shape.norm_eps),
                frequencies=self._frequencies,
                rope_scale=float(shape.rope_scale),
                partials=scratch.partials,
                arrivals=scratch.arrivals,
                out=out,
            )
            return

        # With few tokens, large blocks finish soonest. With many, small blocks let more of them run at once.
        is_small_step = num_tokens <= 2 * self._multiprocessors
        self._write_kv(
            grid=num_tokens,
            block=specs.MAX_WRITE_THREADS if is_small_step else specs.THREADS,
            step=step,
            qkv=qkv,
            norm_weight=norm_weight,
            norm_eps=float(shape.norm_eps),
            frequencies=self._frequencies,
            rope_scale=float(shape.rope_scale),
            queries=scratch.queries,
            kv_cache=kv_cache,
        )
        if num_tokens >= WIDE_MIN_TOKENS:
            self._attend_wide(
                grid=self._wide_grid(num_tokens),
                block=specs.THREADS,
                step=step,
                kv_cache=kv_cache,
                slot_table=slot_table,
                scale=float(scale),
                cap=float(shape.cap),
                slopes=self._slopes,
                queries=scratch.queries,
                carries=scratch.carries,
                out=out,
            )
        self._attend_narrow(
            grid=self._narrow_grid(num_tokens),
            block=32,
            step=step,
            kv_cache=kv_cache,
            slot_table=slot_table,
            scale=float(scale),
            cap=float(shape.cap),
            slopes=self._slopes,
            queries=scratch.queries,
            carries=scratch.carries,
            partials=scratch.partials,
            out=out,
        )
        self._merge_splits(
            grid=WARPS_PER_MULTIPROCESSOR * self._multiprocessors,
            block=specs.THREADS,
            step=step,
            partials=scratch.partials,
            out=out,
        )
