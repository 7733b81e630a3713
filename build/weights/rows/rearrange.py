"""Weights that are more than rows of one of the checkpoint's tensors."""

from functools import partial

import numpy as np

from logitrt.build.families.layouts import Part, evens_then_odds
from logitrt.build.families.registry import StackLayout
from logitrt.build.model.layer_spec import LayerSpec
from logitrt.build.weights.tensors import ConvertedTensor, Tensor, check_shape
from logitrt.utils.arrays import Array


def flat_stack(stack: Tensor, num_experts: int, shape: tuple[int, ...], layout: StackLayout) -> Tensor:
    """A float tensor of all the experts, as the source of a weight of this `shape`: a matrix or a bias."""
    outputs = shape[0] // num_experts
    if len(shape) == 1:
        check_shape(stack, (num_experts, outputs))
        return ConvertedTensor(stack.name, shape, stack.dtype, partial(_flattened, stack))
    inputs = shape[1]
    # As in transformers, only the shape tells where both are published. Square matrices are taken as they are.
    seems_transposed = layout == "either" and inputs != outputs and stack.shape == (num_experts, inputs, outputs)
    if seems_transposed or layout == "transposed_and_interleaved":
        check_shape(stack, (num_experts, inputs, outputs))
        return ConvertedTensor(stack.name, shape, stack.dtype, partial(_transposed, stack))
    check_shape(stack, (num_experts, outputs, inputs))
    return stack  # a `Piece` flattens it


def _flattened(stack: Tensor) -> Array:
    return stack.map().reshape(-1)


def _transposed(stack: Tensor) -> Array:
    return stack.map().swapaxes(1, 2).reshape(-1, stack.shape[1])


def absorbing_matrices(expansion: Tensor, keys: Part, layer: LayerSpec, interleaved_rope: bool) -> Array:
    """Latent attention's "q_absorb". `keys` are the rows of `expansion` that give each head's key from the latent.

    A head's query is the dimensions without RoPE and then RoPE's. Its matrix moves RoPE's to the front, in the order
    that attention rotates them, and carries the others into the latent's space: q . (W c) = (W' q) . c.
    """
    attention = layer.attention
    assert attention and layer.latent
    query_dim = layer.latent.query_dim
    rope_dim = attention.head_dim - attention.latent_dim
    rope = range(query_dim - rope_dim, query_dim)
    rope_columns = [column for run in evens_then_odds(rope) for column in run] if interleaved_rope else list(rope)
    weight = expansion.map()
    matrices = np.zeros((attention.heads, attention.head_dim, query_dim), weight.dtype)
    matrices[:, np.arange(rope_dim), rope_columns] = 1
    for matrix, rows in zip(matrices, keys.runs, strict=True):
        matrix[rope_dim:, : len(rows)] = weight[rows.start : rows.stop].T
    return matrices.reshape(-1, query_dim)
