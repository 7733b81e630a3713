"""What the hardware allows: the model's GEMMs alone, plus the least that attention could cost."""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from logitrt.build.model.spec import ModelSpec
from logitrt.plugins.logprobs.cuda import padded_vocab

_REPEATS = 10
_FUSED_ATTENTION = (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)


def seconds_of(launch: Callable[[], object], wait: Callable[[], object]) -> float:
    """For one launch, out of several in a row."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(_REPEATS):
            launch()
        wait()
        times.append((time.perf_counter() - start) / _REPEATS)
    return statistics.median(times[1:])


class Floor:
    def __init__(self, spec: ModelSpec, device: str, dtype: str) -> None:
        self._spec, self._on_gpu = spec, device == "cuda"
        self._kind = {"device": device, "dtype": getattr(torch, dtype)}
        self.attention_layers = [layer.attention for layer in spec.layers if layer.attention]
        linears = [linear for weights in spec.layer_weights for linear in weights.linears.values()]
        self._body = [self._random(copies * outputs, inputs) for outputs, inputs, copies in linears]
        self._head = self._random(padded_vocab(spec.vocab_size), spec.hidden_size)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, **self._kind)

    def _time(self, work: Callable[[], object]) -> float:
        work()
        if not self._on_gpu:
            return seconds_of(work, lambda: None)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        return seconds_of(graph.replay, torch.cuda.synchronize)

    def body(self, rows: int) -> float:
        inputs = {width: self._random(rows, width) for width in {weight.shape[1] for weight in self._body}}

        def gemms() -> None:
            for weight in self._body:
                torch.mm(inputs[weight.shape[1]], weight.T)

        return self._time(gemms)

    def lm_head(self, rows: int) -> float:
        hidden, wide = self._random(rows, self._spec.hidden_size), {"out_dtype": torch.float32} if self._on_gpu else {}
        return self._time(lambda: torch.mm(hidden, self._head.T, **wide))

    @cached_property
    def bandwidth(self) -> float:
        """Bytes a second, from a copy far larger than any cache."""
        source = self._random(2**29 if self._on_gpu else 2**24)
        target = torch.empty_like(source)
        return 2 * source.nbytes / self._time(lambda: target.copy_(source))

    def cache_bytes(self, tokens: int) -> int:
        """What a decode after so many tokens moves: it reads the K/V that it sees, and reads and writes states."""
        kv_values = sum(
            min(tokens, shape.window or tokens) * shape.kv_heads * shape.head_dim * (1 if shape.latent_dim else 2)
            for shape in self.attention_layers
        )
        state_values = sum(layer.delta_net.state_size for layer in self._spec.layers if layer.delta_net)
        return kv_values * self._head.element_size() + 2 * state_values * torch.float32.itemsize

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in (*self._body, self._head))

    def attention(self, count: int, length: int, *, flash_only: bool = False) -> float:
        """One layer's causal attention, by the fastest kernel that torch has for it."""
        shape = self.attention_layers[0]
        times = []
        q, k, v = (self._random(count, n, length, shape.head_dim) for n in (shape.heads, *[shape.kv_heads] * 2))
        attend = torch.nn.functional.scaled_dot_product_attention
        for backend in _FUSED_ATTENTION[: 1 if flash_only else None]:
            with contextlib.suppress(RuntimeError), sdpa_kernel(backend):  # not every kernel takes every shape
                times.append(self._time(lambda: attend(q, k, v, is_causal=True, enable_gqa=True)))
        return min(times)
