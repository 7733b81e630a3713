"""Packs a step's states for a GPU, and launches delta_net.cu."""

import numpy as np

from logitrt.plugins.batch import NO_STATE, Batch
from logitrt.plugins.cuda.array import DeviceArray
from logitrt.plugins.cuda.device import Device
from logitrt.plugins.cuda.kernel import Argument
from logitrt.plugins.cuda.source import SCALAR_CODES, Defines
from logitrt.plugins.delta_net import kernel_specs as specs
from logitrt.plugins.delta_net.shape import UNIT_EPS, DeltaNetShape
from logitrt.plugins.delta_net.weights import DeltaNetWeights
from logitrt.utils.arrays import Array, ceil_div, round_up
from logitrt.utils.structs import num_words

MAX_HEAD_DIM = 256  # registers hold the matrices
_WARPS = specs.THREADS // 32
_BLOCKS_PER_MULTIPROCESSOR = 16  # a graph cannot know how many sequences a step has, so blocks loop over them


def pack_states(batch: Batch) -> Array:
    """The int32 words that the kernels read as a `StatePlan`."""
    assert batch.states
    sources, targets, snapshots = batch.states
    ends = np.cumsum(batch.counts)
    starts = ends - batch.counts
    keeps = np.concatenate([snapshots, np.column_stack([ends - 1, targets])[targets != NO_STATE]])
    keeps = keeps[keeps[:, 0].argsort(kind="stable")]
    sequences = np.column_stack([starts, sources, ends, *keeps[:, 0].searchsorted([starts, ends])])
    origins = sequences[:, :2].repeat(batch.counts, axis=0)
    longest_first = sequences[(-batch.counts).argsort(kind="stable")]  # so that the others run beside it
    header = [len(origins), len(sequences)]
    return np.concatenate([header, origins.ravel(), longest_first.ravel(), keeps.ravel()], dtype=np.int32)


def max_state_words(max_tokens: int) -> int:
    """The most words that `pack_states` can return: each token is a sequence, with a snapshot and a target."""
    token_words = num_words(specs.ORIGIN) + num_words(specs.SEQUENCE) + 2 * num_words(specs.KEEP)
    return num_words(specs.PLAN_HEADER) + max_tokens * token_words


def delta_net_defines(shape: DeltaNetShape, dtype: str) -> Defines:
    if max(shape.key_dim, shape.value_dim) > MAX_HEAD_DIM:
        raise ValueError(
            f"on a GPU, linear_key_head_dim and linear_value_head_dim can be at most {MAX_HEAD_DIM}, "
            f"but this model has {shape.key_dim} and {shape.value_dim}; run it on the CPU"
        )
    return {
        "SCALAR": SCALAR_CODES[dtype],
        "KEY_HEADS": shape.key_heads,
        "VALUE_HEADS": shape.value_heads,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
        "PADDED_KEY_DIM": round_up(shape.key_dim, 32),
        "PADDED_VALUE_DIM": round_up(shape.value_dim, specs.BLOCK_COLUMNS),
        "CONV_SIZE": shape.conv_size,
        "PACK": 4 if shape.key_dim % 4 == shape.value_dim % 4 == 0 else 1,
    }


class DeltaNetKernels:
    """Serves every layer of one shape. The launches read `plan` when they run, so a CUDA graph serves any step."""

    def __init__(self, device: Device, shape: DeltaNetShape, dtype: str, max_tokens: int) -> None:
        self._shape = shape
        self._max_blocks = device.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        defines = delta_net_defines(shape, dtype)
        self._convolve = device.load_kernel(specs.CONVOLVE, defines)
        self._recur = device.load_kernel(specs.RECUR, defines)
        self._norm = device.load_kernel(specs.NORM, defines)
        self._one_token = device.load_kernel(specs.ONE_TOKEN, defines)

        self.plan = device.allocate(max_state_words(max_tokens), np.int32)  # takes the result of `pack_states`
        self._keys = device.allocate((max_tokens, shape.key_heads, 2, defines["PADDED_KEY_DIM"]), np.float32)
        self._values = device.allocate((max_tokens, shape.value_heads, defines["PADDED_VALUE_DIM"]), np.float32)
        self._gates = device.allocate((max_tokens, shape.value_heads, specs.GATE_SIZE), np.float32)
        self._arrivals = device.allocate(shape.key_heads, np.uint32)

    def __call__(
        self,
        *,
        num_tokens: int,
        qkv: DeviceArray,
        decay: DeviceArray,
        states: DeviceArray,
        weights: DeltaNetWeights[DeviceArray],
        out: DeviceArray,
    ) -> None:
        """`num_tokens` is the step's padded size. `states` is the layer's float32 [state_slots, state_size]."""
        shape = self._shape
        inputs: dict[str, Argument] = {
            "plan": self.plan,
            "qkv": qkv,
            "decay": decay,
            "conv": weights.conv,
            "log_rate": weights.log_rate,
            "time_bias": weights.time_bias,
            "unit_eps": UNIT_EPS,
            "states": states,
        }
        result: dict[str, Argument] = {"state_norm": weights.state_norm, "norm_eps": float(shape.norm_eps), "out": out}
        if num_tokens == 1:
            self._one_token(
                grid=shape.value_heads,
                block=specs.ONE_TOKEN_THREADS,
                stream=None,
                arrivals=self._arrivals,
                **inputs,
                **result,
            )
            return

        scratch: dict[str, Argument] = {"keys": self._keys, "values": self._values, "gates": self._gates}
        grid = ceil_div(num_tokens * (2 * shape.key_heads + shape.value_heads), _WARPS)
        self._convolve(grid=grid, block=specs.THREADS, stream=None, **inputs, **scratch)
        grid = min(num_tokens * self._values[0].size // specs.BLOCK_COLUMNS, self._max_blocks)
        self._recur(grid=grid, block=specs.THREADS, stream=None, plan=self.plan, qkv=qkv, states=states, **scratch)
        grid = ceil_div(num_tokens * shape.value_heads, _WARPS)
        self._norm(grid=grid, block=specs.THREADS, stream=None, plan=self.plan, read=self._values, **result)
