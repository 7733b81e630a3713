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
    head_slices,
    narrow_tiles_per_token,
    num_slices,
    partial_floats,
    scratch_tokens,
    slice_dim,
    split_keys,
    wide_rows,
)
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device, to_device
from logitrt.plugins.cuda.kernel import Launch
from logitrt.plugins.cuda.source import SCALAR_CODES, Defines
from logitrt.utils.arrays import DTYPES, ceil_div, round_up

MAX_HEAD_DIM = 512
MAX_LATENT_ROPE_DIM = 64
_MAX_SHARED_BYTES = 99 * 1024  # what sm_86, sm_89 and sm_120 give a block; sm_80 and sm_90 give more
_EDIT_THREADS = 256


def _padded_dim(shape: AttentionShape) -> int:
    """The width of a stored query or key. In a latent, RoPE's dimensions and the value's are padded apart."""
    return round_up(shape.head_dim - shape.value_dim, 16) + head_slices(shape) * slice_dim(shape)


def _shared_bytes(shape: AttentionShape, dtype: str, rows: int) -> int:
    query_bytes = round_up(_padded_dim(shape) * DTYPES[dtype].itemsize, specs.PANEL_ROW_BYTES)
    return 2 * specs.PART_BYTES + rows * query_bytes


def _block_rows(shape: AttentionShape, dtype: str) -> int:
    """How many of a wide tile's rows a block takes. That is all of them, except for large heads in float32."""
    choices = (wide_rows(shape), wide_rows(shape) // 32 * 16, NARROW_ROWS)
    return next(rows for rows in choices if _shared_bytes(shape, dtype, rows) <= _MAX_SHARED_BYTES)


def kv_slot_shape(shape: AttentionShape) -> tuple[int, int, int]:
    """The shape of one slot in a layer's K/V cache: a token's keys, and then its values unless they are latent."""
    return shape.cached_tensors, shape.kv_heads, _padded_dim(shape)


def check_head_dim(shape: AttentionShape) -> None:
    sizes = [("head_dim", shape.head_dim, MAX_HEAD_DIM)]
    if shape.latent_dim:
        rope_dim = shape.head_dim - shape.latent_dim
        sizes = [("kv_lora_rank", shape.latent_dim, MAX_HEAD_DIM), ("qk_rope_head_dim", rope_dim, MAX_LATENT_ROPE_DIM)]
    for name, size, limit in sizes:
        if size > limit:
            raise ValueError(f"{name} is {size}, but GPU attention handles at most {limit}")


def attention_defines(shape: AttentionShape, dtype: str, *, bidirectional: bool = False) -> Defines:
    check_head_dim(shape)
    return {
        "SCALAR": SCALAR_CODES[dtype],
        "HEADS": shape.heads,
        "KV_HEADS": shape.kv_heads,
        "HEAD_DIM": shape.head_dim,
        "PADDED_DIM": _padded_dim(shape),
        "LATENT_DIM": shape.latent_dim,
        "HEAD_SLICES": head_slices(shape),
        "SLICE_DIM": slice_dim(shape),
        "ROTARY_PAIRS": len(shape.frequencies),
        "ROPE_AXES": int(bool(shape.rope_axes)),
        "BIDIRECTIONAL": int(bidirectional),
        "PACK": math.gcd(16 // DTYPES[dtype].itemsize, shape.head_dim, len(shape.frequencies)),
        "SPLIT_KEYS": split_keys(shape),
        "WIDE_ROWS": wide_rows(shape),
        "BLOCK_ROWS": _block_rows(shape, dtype),
        "WINDOW": shape.window,
        "CAPPED": int(bool(shape.cap)),
        "ALIBI": int(bool(shape.slopes)),
        "QK_NORM": specs.QK_NORM_CODES[shape.qk_norm],
        "VALUE_NORM": int(shape.value_norm and not shape.reads_only),
        "SINKS": int(shape.sinks),
        "GROWTH_PERIOD": shape.query_growth_period if shape.query_growth else 0,
        "READS_ONLY": int(shape.reads_only),
    }


def prepare_slot_table_edits(device: Device, step: DeviceArray, slot_table: DeviceArray) -> Launch:
    """A launch that applies the edits of whatever step is in `step` when it runs."""
    kernel = device.load_kernel(specs.EDIT_SLOT_TABLE, {})
    return kernel.prepare(grid=device.multiprocessors, block=_EDIT_THREADS, step=step, slot_table=slot_table)


@dataclass(frozen=True)
class AttentionScratch:
    """What the kernels of one layer pass to each other. Layers of one geometry can share it."""

    queries: DeviceArray  # after the Q/K norm and RoPE
    carries: DeviceArray
    partials: DeviceArray
    arrivals: DeviceArray  # for a step of one token: how many of each merge's blocks have finished

    @classmethod
    def allocate(
        cls, device: Device, shape: AttentionShape, dtype: str, max_tokens: int, *, shares_prefixes: bool = True
    ) -> "AttentionScratch":
        """Only sequences that share a prefix leave carries."""
        carried_tokens = scratch_tokens(shape, max_tokens) if shares_prefixes else 1
        totals = (shape.heads, partial_floats(shape))
        return cls(
            queries=device.allocate((max_tokens, shape.heads, _padded_dim(shape)), DTYPES[dtype]),
            carries=device.allocate((carried_tokens, *totals), np.float32),
            partials=device.allocate((scratch_tokens(shape, PARTIAL_TOKENS), *totals), np.float32),
            arrivals=device.allocate((narrow_tiles_per_token(shape), num_slices(shape)), np.uint32),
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
        wide_shared_bytes = _shared_bytes(shape, dtype, _block_rows(shape, dtype))
        narrow_shared_bytes = _shared_bytes(shape, dtype, NARROW_ROWS)
        self._write_kv = device.load_kernel(specs.WRITE_KV, defines)
        self._attend_wide = device.load_kernel(specs.ATTEND_WIDE, defines, wide_shared_bytes)
        self._attend_narrow = device.load_kernel(specs.ATTEND_NARROW, defines, narrow_shared_bytes)
        self._merge_splits = device.load_kernel(specs.MERGE_SPLITS, defines)
        self._attend_one_token = device.load_kernel(specs.ATTEND_ONE_TOKEN, defines, narrow_shared_bytes)

        # Each ends in an extra zero, so that it is not empty in a model without RoPE or ALiBi.
        self._frequencies = to_device(device, np.array([*shape.frequencies, *shape.rope_axes, 0], np.float32))
        self._slopes = to_device(device, np.array([*shape.slopes, 0], np.float32))

    def _wide_grid(self, num_tokens: int) -> int:
        """A block for each tile and slice of a full step, and some spare ones in case tiles are not full."""
        full_tiles = ceil_div(num_tokens * self._shape.group, wide_rows(self._shape))
        return full_tiles * num_slices(self._shape) + 2 * self._multiprocessors

    def _narrow_grid(self, num_tokens: int) -> int:
        """The same for a step of decodes. It is capped, so that the idle blocks of a prefill step cost little."""
        tiles = num_tokens * narrow_tiles_per_token(self._shape)
        spare = WARPS_PER_MULTIPROCESSOR * self._multiprocessors
        return min(tiles * num_slices(self._shape) + spare, 32 * self._multiprocessors)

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
        assert (sinks is not None) == shape.sinks
        assert (latent is not None) == bool(shape.latent_dim)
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
                sinks=sinks,
                latent=latent,
                query_growth=float(shape.query_growth),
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
            latent=latent,
            query_growth=float(shape.query_growth),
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
                sinks=sinks,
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
            sinks=sinks,
        )
        self._merge_splits(
            grid=WARPS_PER_MULTIPROCESSOR * self._multiprocessors,
            block=specs.THREADS,
            step=step,
            partials=scratch.partials,
            out=out,
            sinks=sinks,
        )
