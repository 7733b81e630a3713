"""Tensors under a family's Hugging Face names, checked and seen under our own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from logitrt.build.families import weight_names
from logitrt.build.four_bit import PackedMatrix, read_packing
from logitrt.build.spec import ModelSpec
from logitrt.build.tensor_file import DerivedTensor, Tensor, in_pieces
from logitrt.plugins.arrays import DTYPES, Array

_OLD_BUFFERS = ("attn.bias", "attention.bias", "masked_bias", "inv_freq")
_STACKED_EXPERTS = {"up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"}  # as transformers holds them


class Conversion:
    """Every name, shape and dtype is checked at once. Contents are read only through `rows_of`."""

    def __init__(self, spec: ModelSpec, config: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self.spec, self._names = spec, weight_names(config)
        self._packing = read_packing(config.get("quantization_config"))
        self._stored = {self._key(name): tensor for name, tensor in tensors.items()}
        heads = self._names.heads
        self._head = next((n for n in heads if {f"{n}.weight", f"{n}.qweight"} & self._stored.keys()), heads[0])
        self._used = {f"{self._head}.weight"}
        if spec.tied_head:
            self._settle_tie()
        shapes = self.spec.weight_shapes
        self._parts = {name: self._find(name, shape) for name, shape in shapes.items()}
        self.layout = {name: (self._dtype(name), shape) for name, shape in shapes.items()}
        unused = (name for name in tensors if self._key(name) not in self._used)
        self.unused = sorted(name for name in unused if not name.endswith(_OLD_BUFFERS))

    def _key(self, name: str) -> str:
        for theirs, ours in self._names.aliases:
            name = name.replace(theirs, ours)
        return name.removeprefix(self._names.prefix)

    def _settle_tie(self) -> None:
        """Like transformers: one stored matrix serves both ends, and two that differ are both used."""
        if (head := self._stored.get(f"{self._head}.weight")) is None:
            return
        embedding = self._stored.setdefault(f"{self._names.modules['embedding']}.weight", head)
        pairs = zip(in_pieces(head.map()), in_pieces(embedding.map()), strict=True)
        if head.shape != embedding.shape or not all(np.array_equal(*pair) for pair in pairs):
            self.spec = replace(self.spec, tied_head=False)

    def _take(self, module: str, kind: str) -> Tensor:
        if (key := f"{module}.{kind}") not in self._stored:
            raise ValueError(f"the checkpoint lacks the tensor {key}, which its config calls for")
        self._used.add(key)
        return self._stored[key]

    def _packed(self, theirs: str, module: str) -> PackedMatrix:
        if self._packing is None or not self.spec.four_bit_group:
            raise ValueError(f"the checkpoint has {theirs} in 4 bits, which its config does not call for")
        inputs = self.spec.embedding_size if module == "head" else self.spec.matrix_shape(module)[1]
        return PackedMatrix(partial(self._take, theirs), inputs, self._packing, self.spec.four_bit_group)

    def _part(self, theirs: str, module: str, kind: str, in_layer: bool) -> Tensor:
        is_packed = self._packing and kind == "weight" and f"{theirs}.qweight" in self._stored
        if is_packed or kind not in ("weight", "bias"):
            return self._packed(theirs, module).tensor(kind)
        tensor = _of_floats(self._take(theirs, kind))
        name, shape, dtype, offset = tensor.name, tensor.shape, tensor.dtype, self._names.position_offset
        if self._names.transposed and in_layer:
            return DerivedTensor(name, shape[::-1], dtype, lambda: tensor.map().T)
        if self._names.norms_add_one and module.endswith("norm"):
            return DerivedTensor(name, shape, DTYPES["float32"], lambda: 1 + tensor.map().astype(np.float32))
        if module == "positions" and shape:
            return DerivedTensor(name, (shape[0] - offset, *shape[1:]), dtype, lambda: tensor.map()[offset:])
        return tensor

    def _order(self, joined: list[str], module: str) -> Tensor:
        order, *others = (self._packed(theirs, module).order for theirs in joined)
        if any((other != order).any() for other in others):
            raise ValueError(f"{' and '.join(joined)} read one input but differ in g_idx, which is not supported")
        return DerivedTensor(f"{joined[0]}.g_idx", order.shape, order.dtype, lambda: order)

    def _find(self, name: str, shape: tuple[int, ...]) -> list[Tensor]:
        *layer, module, kind = name.split(".")
        theirs = self._head if module == "head" else self._names.modules.get(module, module)
        prefix = self._names.layer.format(layer[1]) if layer else ""
        patterns = [prefix + part for part in ([theirs] if isinstance(theirs, str) else theirs)]
        experts = range(self.spec.num_experts if "{}" in patterns[0] else 1)
        joins = [[pattern.format(expert) for pattern in patterns] for expert in experts]
        if kind == "order":
            parts = [self._order(joined, module) for joined in joins]
        elif module in _STACKED_EXPERTS and (key := prefix + _STACKED_EXPERTS[module]) in self._stored:
            parts = [_flattened(_of_floats(self._take(*key.rsplit(".", 1))))]
        else:
            parts = [self._part(each, module, kind, bool(layer)) for joined in joins for each in joined]
        shapes = [part.shape for part in parts]
        if any(not s or s[1:] != shape[1:] for s in shapes) or sum(s[0] for s in shapes) != shape[0]:
            found = " + ".join(f"{part.name} {list(part.shape)}" for part in parts[:4]) + " + …" * (len(parts) > 4)
            raise ValueError(f"the checkpoint has {found}, but its config calls for {list(shape)}")
        return parts

    def _dtype(self, name: str) -> np.dtype[Any]:
        dtypes = {part.dtype for part in self._parts[name]}
        return dtypes.pop() if len(dtypes) == 1 else DTYPES["float32"]

    def rows_of(self, name: str) -> Iterator[Array]:
        """One of our tensors, as runs of its rows."""
        for part in self._parts[name]:
            array = part.map()
            if self._names.qkv_by_head and ".qkv." in name and not name.endswith(".order"):
                groups, rows = np.split(array, self.spec.num_kv_heads), self.spec.head_dim
                for piece in (slice(-2 * rows), slice(-2 * rows, -rows), slice(-rows, None)):
                    yield from (group[piece] for group in groups)
            else:
                yield array


def _of_floats(tensor: Tensor) -> Tensor:
    if tensor.dtype not in DTYPES.values():
        raise ValueError(f"{tensor.name} is {tensor.dtype}; weights must be F32, F16 or BF16")
    return tensor


def _flattened(stack: Tensor) -> Tensor:
    if len(stack.shape) != 3:
        return stack
    shape = (stack.shape[0] * stack.shape[1], stack.shape[2])
    return DerivedTensor(stack.name, shape, stack.dtype, lambda: stack.map().reshape(shape))
