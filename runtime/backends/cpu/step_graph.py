"""A shortcut for 4-bit models on a CPU: a step of a few tokens runs as one ONNX graph, attention included.

Their stages are so short that leaving ONNX Runtime twice a layer, and waking its threads again, would show.
The executor's stages can run any step, so nothing has to be added here: a model with a setting that is not in
`_SUPPORTED_SETTINGS` simply does without this graph.

The graph only reads the K/V pools. It gathers each token's keys and values, which lack those of this step, and
scatters the new ones over the gaps. It returns the new ones too, and the host writes them to the pools afterwards.
"""

from collections.abc import Mapping
from dataclasses import fields
from functools import partial

import numpy as np
import onnx_ir as ir

from logitrt.build.graphs.onnx_attention import attention_weights
from logitrt.build.graphs.onnx_cpu import CpuLowering, FourBitOperand, cpu_graph
from logitrt.build.graphs.tape import FLOAT, INT32, INT64
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.stages import body_stages
from logitrt.build.weights.formats.specs import without_formats
from logitrt.build.weights.safetensors_io import StoredTensor
from logitrt.plugins.attention.cpu_plan import StepPlan, value_offset
from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.batch import POSITION, Batch
from logitrt.plugins.lora.cpu import AdaptedRows
from logitrt.runtime.backends.cpu.pools import Pools
from logitrt.runtime.backends.cpu.sessions import AdaptableSession, open_sessions
from logitrt.utils.arrays import Array

# The fields of `ModelSpec` that may have any value. Every other field must have its default.
_SUPPORTED_SETTINGS = frozenset(
    (
        # Attention, which this file implements a second time.
        *("num_heads", "num_kv_heads", "head_dim", "attention_scale", "scale_by_depth", "attention_cap", "qk_norm"),
        *("rope_frequencies", "rope_scale", "alibi_slopes", "window", "window_layers", "window_frequencies"),
        # The dense stages, which come from `stages.define`.
        *("num_layers", "hidden_size", "mlp_size", "projected_size", "activation", "scaled_activation", "gated_mlp"),
        *("norm", "norm_eps", "norm_places", "final_norm", "parallel_residual", "residual_scale"),
        *("qkv_bias", "out_bias", "mlp_bias"),
        *("num_experts", "experts_per_token", "normalise_shares", "dense_layers", "dense_mlp_size"),
        # The embedding and the lm_head, which are outside the graph.
        *("vocab_size", "max_positions", "learned_positions", "embedding_scale"),
        *("tied_head", "logit_scale", "logit_cap"),
        # Images. A step with an image's tokens runs in stages, and `StepPlan` gives the later tokens their angles.
        *("vision", "bidirectional_images", "num_deepstack_layers", "rope_axes"),
    )
)
_MAX_TOKENS = 4
_MAX_PADDING_KEYS = 2048
_ACCURACY_INT8 = 4  # an `accuracy_level` of MatMulNBits
_DIGITS = 3  # int8 digits to an activation: with two, logprobs are off by up to 7e-3; with three they are as in fp32

# The dtype and rank of each input that attention needs. The graph has one set for each distinct `AttentionShape`.
# A "head" here is one row of head_dim values, and a step's heads are each token's Q, K and V, token after token.
_ATTENTION_INPUTS = {
    "cos": (FLOAT, 2),  # RoPE, for each head
    "sin": (FLOAT, 2),
    "query_heads": (INT32, 3),  # which head each query row is
    "key_rows": (INT32, 3),  # where each key and each value is in the pool
    "value_rows": (INT32, 3),
    "new_places": (INT64, 2),  # where this step's K/V belong among those gathered
    "new_key_heads": (INT32, 1),  # which head goes in each of those places
    "new_value_heads": (INT32, 1),
    "mask": (FLOAT, 4),
    "result_rows": (INT32, 1),  # which query row holds the result for each token and query head
}


def is_worthwhile(spec: ModelSpec) -> bool:
    """The graph prepacks the weights a second time. Only 4-bit ones can afford that, and need it for int8 GEMMs."""
    formats = {spec.linear_format(name) for name in spec.linears if name.startswith("layers.") and "router" not in name}
    return len({held_as.group for held_as in formats}) == 1 and all(held_as.kind == "int4" for held_as in formats)


def is_supported(spec: ModelSpec) -> bool:
    spec = without_formats(spec)
    unlisted = [field for field in fields(spec) if field.name not in _SUPPORTED_SETTINGS]
    return all(getattr(spec, field.name) == field.default for field in unlisted)


def is_used(spec: ModelSpec, deterministic: bool) -> bool:
    """The graph rounds differently from the stages, so with it results depend on the size of the step."""
    return not deterministic and is_worthwhile(spec) and is_supported(spec)


class StepGraph:
    def __init__(self, spec: ModelSpec, weights: Mapping[str, StoredTensor], max_lora_rank: int) -> None:
        self._shapes = spec.attention_shapes
        self._shape_of_layer = [self._shapes.index(layer.attention) for layer in spec.layers if layer.attention]
        graph = cpu_graph(partial(_StepLowering, spec, weights), _record_step, max_lora_rank)
        (session,) = open_sessions([graph], weights["embedding.weight"].path, packed=True)
        self._session = AdaptableSession(session)

    def run(self, batch: Batch, inputs: Mapping[str, Array], pools: Pools, adapted: AdaptedRows | None) -> Array | None:
        """Returns every token's hidden state. None means that nothing was changed, and the stages must run the step."""
        if batch.images or not _is_small(batch):
            return None
        attention = [_AttentionInputs(shape, batch, pools.table(shape)) for shape in self._shapes]
        feeds = dict(inputs)
        for layer, pool in enumerate(pools.by_layer):
            feeds[f"pool.{layer}"] = pool
        for index, each in enumerate(attention):
            feeds |= {f"{name}.{index}": array for name, array in each.arrays.items()}
        *heads_by_layer, hidden, activation_sum = self._session.run(feeds, adapted).values()
        if not np.isfinite(hidden + activation_sum).all():
            return None  # int8 has no NaN, so only the stages can carry one to the tokens that it should spoil
        for index, heads, pool in zip(self._shape_of_layer, heads_by_layer, pools.by_layer, strict=True):
            attention[index].write_kv(heads, pool)
        return hidden


def _is_small(batch: Batch) -> bool:
    """Every token reads as many keys as the longest sequence has, so the sequences must also be of similar lengths."""
    if len(batch.tokens) > _MAX_TOKENS:
        return False
    positions = batch.tokens[:, POSITION]
    keys_read = len(positions) * positions.max()
    keys_read_by_stages = positions[batch.first_tokens].sum()
    return bool(keys_read - keys_read_by_stages <= _MAX_PADDING_KEYS)


class _AttentionInputs:
    """A step's arrays for `_ATTENTION_INPUTS`. Each token is a block of its own."""

    def __init__(self, shape: AttentionShape, batch: Batch, table: Array) -> None:
        plan = StepPlan(shape, batch, table)
        num_tokens = len(batch.tokens)
        blocks = plan.blocks(np.arange(num_tokens), num_tokens=1, num_keys=int(plan.keys_before.max()) + 1)

        heads_per_token = shape.heads + 2 * shape.kv_heads
        heads = np.arange(num_tokens * heads_per_token, dtype=np.int32).reshape(num_tokens, heads_per_token)
        self._written_rows = plan.written_rows  # [written tokens, K or V, kv_heads], as are `_written_heads`
        self._written_heads = heads[plan.written_tokens, shape.heads :].reshape(plan.written_rows.shape)
        new_key_rows = plan.written_rows[:, 0].T[:, None, None]
        kv_head, block, key, token = np.nonzero(blocks.pool_rows[..., None] == new_key_rows)

        # Value heads, and dimensions past RoPE's, are rotated by an angle of 0.
        cos = np.ones((num_tokens, heads_per_token, shape.head_dim), np.float32)
        sin = np.zeros_like(cos)
        rotary_dim = 2 * len(shape.frequencies)
        cos[:, : -shape.kv_heads, :rotary_dim] = np.tile(plan.cos[:, :, 0], 2)
        sin[:, : -shape.kv_heads, :rotary_dim] = plan.sin.reshape(num_tokens, 1, -1)

        _, result_rows = np.unique(blocks.query_rows, return_index=True)
        self.arrays = {
            "cos": cos.reshape(-1, shape.head_dim),
            "sin": sin.reshape(-1, shape.head_dim),
            "query_heads": heads[:, : shape.heads].ravel()[blocks.query_rows],
            "key_rows": blocks.pool_rows,
            "value_rows": blocks.pool_rows + value_offset(shape),
            "new_places": np.stack([kv_head, block, key], axis=1),
            "new_key_heads": self._written_heads[token, 0, kv_head],
            "new_value_heads": self._written_heads[token, 1, kv_head],
            "mask": blocks.mask,
            "result_rows": result_rows.astype(np.int32),
        }

    def write_kv(self, heads: Array, pool: Array) -> None:
        pool[self._written_rows] = heads[self._written_heads]


def _record_step(lowering: "_StepLowering") -> dict[str, ir.Value]:
    """The outputs are each layer's heads, the hidden state, and the sum of all that was rounded to int8."""
    outputs = {}
    for index, stage in enumerate(body_stages(lowering.model)):
        lowering.spec = stage
        values = stage.define(lowering)
        if not stage.next:
            outputs["hidden"] = values["hidden"]
            continue
        attended, heads = lowering.attention(values["qkv"], layer=index)
        outputs[f"heads.{index}"] = heads
        lowering.named_values["attended"] = attended
        if "next_residual" in values:
            lowering.named_values["residual"] = values["next_residual"]
    outputs["activation_sum"] = lowering.activation_sum()
    return outputs


class _StepLowering(CpuLowering):
    def __init__(self, spec: ModelSpec, weights: Mapping[str, StoredTensor]) -> None:
        super().__init__(body_stages(spec)[0], weights, deterministic=False)
        self.named_values: dict[str, ir.Value] = {}  # the graph's inputs, and what one stage hands to the next
        self._rounded: list[ir.Value] = []

    def input(self, name: str) -> ir.Value:
        if name not in self.named_values:
            self.named_values[name] = super().input(name)
        return self.named_values[name]

    def _attention_input(self, name: str, dtype: ir.DataType, rank: int) -> ir.Value:
        if name not in self.named_values:
            axes = tuple(f"{name}.{axis}" for axis in range(rank))  # named, so ONNX Runtime can scatter in place
            self.named_values[name] = self.add_input(name, dtype, axes)
        return self.named_values[name]

    def four_bit_gemm(self, x: ir.Value, matrix: FourBitOperand) -> ir.Value:
        """One int8 GEMM for each digit of `x`. With few rows, reading the matrix dominates, and this beats fp32."""
        digits = self.reshape(self._int8_digits(x, matrix.group), _DIGITS, -1, matrix.inputs)
        results = self.mat_mul_n_bits(digits, matrix, _ACCURACY_INT8)
        return self.emit("ReduceSum", results, self.int64s(0), keepdims=0)

    def _int8_digits(self, x: ir.Value, group: int) -> ir.Value:
        """`x`, then what rounding it to int8 loses, then what rounding that loses, stacked."""
        eye = np.eye(group)[:, None]
        # Multiplying by the identity rounds a row exactly as the real GEMM will.
        identity = FourBitOperand(
            nibbles=self.constant(eye[..., ::2] + 16 * eye[..., 1::2], np.uint8),
            scales=self.constant(np.ones(group)),
            zeros=self.constant(np.zeros(group), np.uint8),
            outputs=group,
            inputs=group,
            group=group,
        )
        digits = [self.reshape(x, -1, group)]
        self._rounded.append(digits[0])
        while len(digits) < _DIGITS:
            rounded = self.mat_mul_n_bits(digits[-1], identity, _ACCURACY_INT8)
            digits.append(self.emit("Sub", digits[-1], rounded))
        return self.emit("Concat", *digits, axis=0)

    def activation_sum(self) -> ir.Value:
        """It is finite only if everything that was rounded to int8 was."""
        activations = self.emit("Concat", *self._rounded, axis=0) if self._rounded else self.constant([0])
        return self.emit("ReduceSum", activations)

    def attention(self, qkv: ir.Value, layer: int) -> tuple[ir.Value, ir.Value]:
        """Returns attention's output, and the layer's heads after Q/K norms and RoPE."""
        shape = self.model.layer(layer).attention
        assert shape
        index = self.model.attention_shapes.index(shape)
        inputs = {
            name: self._attention_input(f"{name}.{index}", dtype, rank)
            for name, (dtype, rank) in _ATTENTION_INPUTS.items()
        }
        pool = self._attention_input(f"pool.{layer}", FLOAT, 2)

        if shape.qk_norm:
            qkv = self._norm_qk(qkv, shape)
        heads = self.reshape(qkv, -1, shape.head_dim)
        if shape.frequencies:
            heads = self._rope(heads, shape, inputs["cos"], inputs["sin"])

        def gather_kv(pool_rows: ir.Value, new_heads: ir.Value) -> ir.Value:
            stored = self.emit("Gather", pool, pool_rows)
            return self.emit("ScatterND", stored, inputs["new_places"], self.emit("Gather", heads, new_heads))

        scale = self.constant(self.model.layer(layer).attention_scale / (shape.cap or 1))
        queries = self.emit("Mul", self.emit("Gather", heads, inputs["query_heads"]), scale)
        keys = gather_kv(inputs["key_rows"], inputs["new_key_heads"])
        weights = attention_weights(self, queries, keys, inputs["mask"], shape.cap)
        values = gather_kv(inputs["value_rows"], inputs["new_value_heads"])
        results = self.reshape(self.emit("MatMul", weights, values), -1, shape.head_dim)
        attended = self.emit("Gather", results, inputs["result_rows"])
        return self.reshape(attended, -1, self.model.attended_size), heads

    def _norm_qk(self, qkv: ir.Value, shape: AttentionShape) -> ir.Value:
        q_size = shape.heads * shape.head_dim
        kv_size = shape.kv_heads * shape.head_dim
        q_span = q_size if shape.qk_norm == "whole" else shape.head_dim
        k_span = kv_size if shape.qk_norm == "whole" else shape.head_dim
        q, k, v = self.op_multi_out("Split", [qkv, self.int64s(q_size, kv_size, kv_size)], {"axis": 1}, num_outputs=3)
        scales = self.weight("next.qk_norm.weight")
        q_scale, k_scale = self.op_multi_out("Split", [scales, self.int64s(q_span, k_span)], num_outputs=2)

        def norm(x: ir.Value, span: int, scale: ir.Value) -> ir.Value:
            normed = self.rms_norm(self.reshape(x, 0, -1, span), scale, self.model.norm_eps)
            return self.reshape(normed, 0, -1)

        return self.emit("Concat", norm(q, q_span, q_scale), norm(k, k_span, k_scale), v, axis=1)

    def _rope(self, heads: ir.Value, shape: AttentionShape, cos: ir.Value, sin: ir.Value) -> ir.Value:
        pairs = len(shape.frequencies)
        swap_halves = np.zeros((shape.head_dim, shape.head_dim))
        swap_halves[: 2 * pairs, : 2 * pairs] = np.roll(np.eye(2 * pairs), pairs, axis=1)
        swapped = self.emit("MatMul", heads, self.constant(swap_halves))
        return self.emit("Add", self.emit("Mul", heads, cos), self.emit("Mul", swapped, sin))
