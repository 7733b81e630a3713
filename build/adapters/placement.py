"""Finds where in our own weights each of an adapter's matrices belongs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from logitrt.build.adapters.stored import LowRank
from logitrt.build.families import weight_names
from logitrt.build.model.spec import ModelSpec
from logitrt.build.weights.formats.specs import without_formats
from logitrt.build.weights.mapping import WeightMapping
from logitrt.build.weights.rows.place import Place
from logitrt.build.weights.tensors import ConvertedTensor, Piece, ShapeError, Tensor, UnknownWeightError
from logitrt.utils.arrays import DTYPES, Array


class Placed(NamedTuple):
    at: int  # the first row, in our weight
    low_rank: LowRank  # of one matrix, with its rows in our order


def in_floats(spec: ModelSpec) -> ModelSpec:
    """The model as an adapter sees it: with no quantised matrix, and with an lm_head that can change alone."""
    return replace(without_formats(spec), tied_head=False)


def place_tensors(spec: ModelSpec, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, list[Piece]]:
    """By our weights' names. `tensors` are some of a model's, by the names that they had in training."""
    try:
        mapping = WeightMapping(in_floats(spec), config, tensors, allow_missing=True)
    except ShapeError as error:
        raise ValueError(
            f"it is for another model: it takes {error.name} to be {list(error.shape)}, not {list(error.expected)}"
        ) from None
    except UnknownWeightError as error:
        raise ValueError(f"it is for another model: {error}") from None
    return {name: pieces for name, pieces in mapping.pieces.items() if pieces}


def stand_in(name: str, shape: tuple[int, ...]) -> Tensor:
    """For finding where a tensor of this name and shape would go."""
    return ConvertedTensor(name, shape, DTYPES["float32"], partial(np.zeros, shape, np.float32))


def place_low_ranks(
    spec: ModelSpec, config: dict[str, Any], low_ranks: Mapping[str, LowRank]
) -> dict[str, list[Placed]]:
    """By our weights' names, in the order of their rows."""
    names = weight_names(config)
    stand_ins = {}
    for target, low_rank in low_ranks.items():
        shape = (len(low_rank.b), *low_rank.a.shape[1:])
        if not target.endswith(".weight"):
            is_transposed = names.stack_layout == "transposed_and_interleaved"
            shape = (len(low_rank.a) // low_rank.rank, *(shape[::-1] if is_transposed else shape))
        elif names.transposed and re.search(r"\.\d+\.", target):
            shape = shape[::-1]
        stand_ins[target] = stand_in(target, shape)
    placed: dict[str, list[Placed]] = {}
    for name, pieces in place_tensors(spec, config, stand_ins).items():
        placed[name] = []
        for target, own_pieces in groupby(pieces, lambda piece: piece.source.name):
            low_rank = low_ranks[target]
            if low_rank.bias is not None and name.removesuffix("weight") + "bias" not in spec.weight_shapes:
                raise ValueError(f"lora_bias is not supported for {target}, since the model has no bias there")
            if name.endswith(".q_absorb.weight"):
                placed[name].extend(_place_absorbed(low_rank, Place(names, spec, name.removesuffix(".weight"))))
            elif target.endswith(".weight"):
                placed[name].append(_place_matrix(low_rank, list(own_pieces)))
            else:
                placed[name].extend(_place_experts(low_rank, list(own_pieces)))
    return placed


def _place_matrix(low_rank: LowRank, pieces: list[Piece]) -> Placed:
    """The pieces of one matrix are adjacent in our weight. There are several if its heads are interleaved."""
    rows = _source_rows(pieces)
    a = low_rank.a.reshape(low_rank.rank, -1)
    magnitude = low_rank.magnitude
    bias = low_rank.bias
    num_outputs = a.shape[1] if low_rank.is_embedding else len(low_rank.b)
    for kind, vector in (("lora_magnitude_vector", magnitude), ("lora_B.bias", bias)):
        if vector is not None and vector.shape != (num_outputs,):
            raise ValueError(f"the {kind} for {low_rank.target} is {list(vector.shape)}, not [{num_outputs}]")
    if magnitude is not None and low_rank.is_embedding and len(rows) < len(low_rank.b):
        raise ValueError(f"use_dora is not supported for {low_rank.target}, since the engine keeps only part of it")
    if magnitude is not None and not low_rank.is_embedding:
        magnitude = magnitude[rows]
    if bias is not None:
        bias = bias[rows]
    return Placed(pieces[0].at, replace(low_rank, a=a, b=low_rank.b[rows], magnitude=magnitude, bias=bias))


def _source_rows(pieces: list[Piece]) -> Array:
    return np.concatenate([np.arange(piece.rows.start, piece.rows.stop, piece.rows.step) for piece in pieces])


def _place_absorbed(low_rank: LowRank, place: Place) -> Iterator[Placed]:
    """Each head's matrix holds its keys' rows transposed, below RoPE's rows. So A and B change places."""
    if low_rank.magnitude is not None:
        raise ValueError(f"use_dora is not supported for {low_rank.target}, since the engine holds it transposed")
    assert place.layer and place.layer.attention and place.layer.latent
    attention = place.layer.attention
    ((keys,),) = place.parts(attention.heads * attention.head_dim)
    for head, rows in enumerate(keys.runs):
        a = np.zeros((low_rank.rank, place.layer.latent.query_dim), np.float32)
        a[:, : len(rows)] = low_rank.b[rows.start : rows.stop].T
        at = (head + 1) * attention.head_dim - attention.latent_dim
        yield Placed(at, replace(low_rank, a=a, b=low_rank.a.T))


def _place_experts(stack: LowRank, pieces: list[Piece]) -> Iterator[Placed]:
    """PEFT keeps an expert's rows of A together, but interleaves the experts' columns of B."""
    if stack.magnitude is not None or stack.bias is not None:
        raise ValueError(f"use_dora and lora_bias are not supported for {stack.target}")
    num_experts = len(stack.a) // stack.rank
    b = stack.b[_source_rows(pieces)[: len(stack.b)]]  # every expert's rows are in the order of the first's
    for expert, a in enumerate(np.split(stack.a, num_experts)):
        yield Placed(expert * len(b), replace(stack, a=a, b=b[:, expert::num_experts]))
