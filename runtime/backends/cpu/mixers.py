"""What lies between the dense stages: attention, and delta nets."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import onnxruntime

from logitrt.build.graphs.onnx_attention import attend_tiles_graph
from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.safetensors_io import StoredTensor
from logitrt.plugins.attention.cpu import AttendTiles, Attention, BlockThreads
from logitrt.plugins.attention.cpu_plan import Blocks
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.batch import Batch
from logitrt.plugins.delta_net.cpu import DeltaNet
from logitrt.plugins.delta_net.weights import DeltaNetWeights, layer_weights
from logitrt.runtime.backends.cpu.delta_net import open_recur
from logitrt.runtime.backends.cpu.pools import Pools
from logitrt.runtime.backends.cpu.sessions import open_one_thread_session, open_sessions
from logitrt.runtime.backends.cpu.threads import StepThreads
from logitrt.utils.arrays import Array


class AttentionWeights(NamedTuple):
    qk_norm: Array | None
    sinks: Array | None


MixerWeights: TypeAlias = AttentionWeights | DeltaNetWeights[Array]
# From a layer's index, its first stage's outputs and its weights, to "attended".
Mix: TypeAlias = Callable[[int, Mapping[str, Array], MixerWeights], Array]


def read_mixer_weights(spec: ModelSpec, layer: int, weights: Mapping[str, StoredTensor]) -> MixerWeights:
    def read(name: str) -> Array:
        return weights[name].map().astype(np.float32)

    shape = spec.layer(layer).attention
    if not shape:
        return layer_weights(layer, read)
    return AttentionWeights(
        qk_norm=read(f"layers.{layer}.qk_norm.weight") if shape.norm_size else None,
        sinks=read(f"layers.{layer}.sinks.weight") if shape.sinks else None,
    )


class Mixers:
    """Their sessions hold no weights, so they outlive an update."""

    def __init__(self, spec: ModelSpec, weight_file: Path, threads: StepThreads, deterministic: bool) -> None:
        self._spec = spec
        self._threads = threads
        kinds = {shape: (shape.cap, shape.sinks, shape.head_dim) for shape in spec.attention_shapes}
        kernels = {kind: _open_attention(*kind, weight_file, threads, deterministic) for kind in set(kinds.values())}
        self._attention_kernels = {shape: kernels[kind] for shape, kind in kinds.items()}
        self._recurrences = {shape: open_recur(shape, weight_file) for shape in spec.delta_net_shapes}

    def plan(self, batch: Batch, pools: Pools) -> Mix:
        """Layers of one shape share their plan."""
        attention: dict[AttentionShape, Attention] = {
            shape: Attention(shape, batch, pools.table(shape), *kernels)
            for shape, kernels in self._attention_kernels.items()
        }
        delta_nets = {shape: DeltaNet(shape, batch, recur, self._threads) for shape, recur in self._recurrences.items()}

        def mix(index: int, inputs: Mapping[str, Array], weights: MixerWeights) -> Array:
            layer = self._spec.layer(index)
            pool = pools.by_layer[index]
            if isinstance(weights, DeltaNetWeights):
                assert layer.delta_net
                return delta_nets[layer.delta_net](inputs["qkv"], inputs["decay"], pool, weights)
            assert layer.attention
            attend = attention[layer.attention]
            scale = layer.attention_scale
            return attend(inputs["qkv"], pool, scale, weights.qk_norm, latent=inputs.get("latent"), sinks=weights.sinks)

        return mix


def _open_attention(
    cap: float, sinks: bool, head_dim: int, weight_file: Path, threads: StepThreads, deterministic: bool
) -> tuple[AttendTiles, BlockThreads | None]:
    graph = attend_tiles_graph(cap, sinks=sinks, exact_head_dim=head_dim if deterministic else 0)
    (session,) = open_sessions([graph], weight_file, packed=False)
    attend_tiles = partial(_run_attention, session)
    if deterministic:
        return attend_tiles, None
    one_tile = open_one_thread_session(attend_tiles_graph(cap, sinks=sinks, as_one_tile=True), weight_file)
    return attend_tiles, BlockThreads(partial(_run_attention, one_tile), threads.map, min_blocks=2 * threads.count)


def _run_attention(
    session: onnxruntime.InferenceSession, queries: Array, keys: Array, values: Array, blocks: Blocks
) -> Array:
    (partials,) = session.run(None, {"queries": queries, "keys": keys, "values": values, **vars(blocks)})
    return partials
