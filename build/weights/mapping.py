"""Maps tensors with a family's Hugging Face names onto our own weights.

A tensor's name is a module and a kind: "layers.0.qkv" and "weight". Variables that start with `hf_` hold the
checkpoint's names, and the others hold ours.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from logitrt.build.families import weight_names
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.vision_spec import VISION_PREFIX
from logitrt.build.vision.weights import tower_names, tower_pieces
from logitrt.build.weights.dlpack import BorrowedTensor
from logitrt.build.weights.four_bit import FourBitMatrix
from logitrt.build.weights.quantization import read_quantization
from logitrt.build.weights.tensors import (
    ArrayTensor,
    ConvertedTensor,
    Piece,
    Tensor,
    UnknownWeightError,
    check_float,
    check_shape,
    in_batches,
    without_wrappers,
)
from logitrt.build.weights.unused import is_harmless
from logitrt.utils.arrays import Array

# In memory, transformers holds all of a layer's experts in one tensor, and it can save them so.
_STACKED_EXPERTS = {"up": "mlp.experts.gate_up_proj", "down": "mlp.experts.down_proj"}
# From our kinds of weight to the checkpoint's. The other kinds are parts of a 4-bit matrix.
_FLOAT_KINDS = {"weight": "weight", "bias": "bias", "divisor": "scales"}


def _transposed_stack(stack: Tensor) -> Array:
    return stack.map().swapaxes(1, 2).reshape(-1, stack.shape[1])


class WeightMapping:
    """Finds the `pieces` of each of our weights. Names, shapes and dtypes are checked now, and contents read later."""

    def __init__(
        self,
        spec: ModelSpec,
        config: dict[str, Any],
        tensors: Mapping[str, Tensor],
        *,
        allow_missing: bool = False,
        dequantise: bool = False,
    ) -> None:
        """With `allow_missing`, rows that `tensors` does not supply get no piece, and are not an error.

        A tensor that no weight needs is always an error, unless it is known to be harmless. With `dequantise`, the
        pieces of a 4-bit checkpoint are those of a float model.
        """
        self._stored_spec = spec
        if dequantise:
            spec = replace(spec, four_bit_group=0, four_bit_reordered=False)
        self.spec = spec  # it changes if the tensors untie the lm_head, or do not scale the activation
        self._allow_missing = allow_missing
        self._names = weight_names(config)
        self._quantization = read_quantization(config.get("quantization_config"))
        self._tensors = {self._normalise(hf_name): tensor for hf_name, tensor in tensors.items()}
        self._four_bit_matrices: dict[str, FourBitMatrix] = {}  # each supplies several weights, and is checked once
        self._hf_lm_head = self._find_lm_head()
        self._used: set[str] = set()
        if spec.tied_head:
            self._resolve_tied_lm_head()
        if spec.scaled_activation and not allow_missing:
            self._resolve_scaled_activation()
        self.pieces = {name: self._find_pieces(name, shape) for name, shape in self.spec.weight_shapes.items()}
        self._refuse_unused(tensors)

    def _refuse_unused(self, tensors: Mapping[str, Tensor]) -> None:
        spare_parts = self._names.tower.unused if self._names.tower else ()
        unused = []
        for hf_name, tensor in tensors.items():
            normalised = self._normalise(hf_name)
            is_used = normalised in self._used and self._tensors[normalised] is tensor  # two names may normalise alike
            if not is_used and not normalised.startswith(spare_parts) and not is_harmless(hf_name, tensor):
                unused.append(hf_name)
        if not unused:
            return
        named = min(unused) + (f" (and {len(unused) - 1} more)" if len(unused) > 1 else "")
        if self._allow_missing:
            raise UnknownWeightError(f"this model has no weight named {named}")
        raise ValueError(
            f"the checkpoint has the tensor {named}, which its config has no use for, so the results might be wrong; "
            "correct config.json, or remove from the checkpoint what is no part of the model"
        )

    def _normalise(self, hf_name: str) -> str:
        """Spells a checkpoint's name as the family's `WeightNames` does."""
        hf_name = without_wrappers(hf_name)
        for spelling, replacement in self._names.aliases:
            hf_name = hf_name.replace(spelling, replacement)
        for prefix in (*self._names.outer_prefixes, self._names.prefix):
            hf_name = hf_name.removeprefix(prefix)
        return hf_name

    def _has_weight(self, hf_module: str) -> bool:
        return f"{hf_module}.weight" in self._tensors or f"{hf_module}.qweight" in self._tensors

    def _find_lm_head(self) -> str:
        return next(filter(self._has_weight, self._names.lm_heads), self._names.lm_heads[0])

    def _resolve_tied_lm_head(self) -> None:
        """As in transformers: either matrix alone serves as both, and two that differ are not tied after all."""
        if f"{self._hf_lm_head}.qweight" in self._tensors:  # a 4-bit copy differs
            self.spec = replace(self.spec, tied_head=False)
            return
        if f"{self._hf_lm_head}.weight" not in self._tensors:
            return
        lm_head = self._take(self._hf_lm_head, "weight")
        embedding = self._tensors.setdefault(f"{self._names.modules['embedding']}.weight", lm_head)
        if lm_head is embedding or (isinstance(lm_head, BorrowedTensor) and lm_head.is_same_memory(embedding)):
            return
        for tensor in (lm_head, embedding):
            check_shape(tensor, self.spec.weight_shapes["embedding.weight"])
        batches = zip(in_batches(lm_head.map()), in_batches(embedding.map()), strict=True)
        if not all(np.array_equal(first, second) for first, second in batches):
            self.spec = replace(self.spec, tied_head=False)

    def _resolve_scaled_activation(self) -> None:
        """Some writers store no scales, and AutoAWQ's for Falcon are all 1."""
        hf_modules = [
            self._names.layer.format(layer) + str(self._names.modules["activation"])
            for layer in range(self.spec.num_layers)
        ]
        stored = [self._take(module, "scales") for module in hf_modules if f"{module}.scales" in self._tensors]
        if all((scales.map() == 1).all() for scales in stored):
            self.spec = replace(self.spec, scaled_activation=False)

    def _find_pieces(self, name: str, shape: tuple[int, ...]) -> list[Piece]:
        if self._names.tower and name.startswith(VISION_PREFIX):
            return tower_pieces(self._names.tower, name, shape, self._tensors, self._take_unless_skipped)
        *layer, module, kind = name.split(".")  # `layer` is empty, or such as ["layers", "3"]
        hf_prefix = self._names.layer.format(layer[1]) if layer else ""
        hf_groups = self._hf_modules(hf_prefix, module)
        if kind == "weight" and module in _STACKED_EXPERTS and hf_prefix + _STACKED_EXPERTS[module] in self._tensors:
            return [self._stacked_piece(hf_prefix + _STACKED_EXPERTS[module], len(hf_groups), shape)]

        if kind == "order":
            sources = [self._input_order(group, module) for group in hf_groups]
        else:
            sources = [self._source(hf_module, module, kind) for group in hf_groups for hf_module in group]
        is_layer_matrix = (
            bool(layer) and kind == "weight" and not self._stored_spec.linear_format(name.rpartition(".")[0]).is_packed
        )
        pieces = self._concatenate(sources, module, shape, transposed=is_layer_matrix and self._names.transposed)
        if pieces and self._names.qkv_by_head and module == "qkv" and kind != "order":
            return self._deinterleave_qkv(pieces[0])
        return pieces

    def hf_names(self, name: str) -> list[tuple[str, int]]:
        """The checkpoint's tensors that lie one below another in our weight `name`, each with its number of rows."""
        num_rows = self.spec.weight_shapes[name][0]
        if self._names.tower and name.startswith(VISION_PREFIX):
            parts = tower_names(self._names.tower, name.removeprefix(VISION_PREFIX))
            return [(part, num_rows // len(parts)) for part in parts]
        *layer, module, kind = name.split(".")
        prefix = "" if module == "head" else "".join(self._names.outer_prefixes) or self._names.prefix
        groups = self._hf_modules(prefix + (self._names.layer.format(layer[1]) if layer else ""), module)
        if kind == "order":  # one for each group
            return [(f"{group[0]}.g_idx", num_rows // len(groups)) for group in groups]
        parts = [f"{hf_module}.{_FLOAT_KINDS.get(kind, 'qweight')}" for group in groups for hf_module in group]
        return list(zip(parts, self._rows_by_source(module, num_rows, len(parts)), strict=True))

    def _hf_modules(self, hf_prefix: str, module: str) -> list[list[str]]:
        """The checkpoint's modules that make up one of ours: a list for each expert, or a single list."""
        parts = self._hf_lm_head if module == "head" else self._names.modules.get(module, module)
        patterns = [hf_prefix + part for part in ([parts] if isinstance(parts, str) else parts)]
        if "{}" not in patterns[0]:
            return [patterns]
        if not self.spec.num_experts:
            raise ValueError("the checkpoint has the names of a mixture of experts, but its config has no experts")
        return [[pattern.format(expert) for pattern in patterns] for expert in range(self.spec.num_experts)]

    def _take(self, hf_module: str, kind: str) -> Tensor:
        return self._take_named(f"{hf_module}.{kind}")

    def _take_unless_skipped(self, hf_name: str) -> Tensor | None:
        return None if self._allow_missing and hf_name not in self._tensors else self._take_named(hf_name)

    def _take_named(self, hf_name: str) -> Tensor:
        """Looks a tensor up, and notes that it is used."""
        if hf_name not in self._tensors:
            raise ValueError(f"the checkpoint lacks the tensor {hf_name}, which its config calls for")
        self._used.add(hf_name)
        return self._tensors[hf_name]

    def _is_skipped(self, hf_module: str, kind: str) -> bool:
        if kind in ("bias", "divisor"):
            is_present = f"{hf_module}.{_FLOAT_KINDS[kind]}" in self._tensors
        else:
            is_present = self._has_weight(hf_module)
        return self._allow_missing and not is_present

    def _source(self, hf_module: str, module: str, kind: str) -> Tensor | None:
        if self._is_skipped(hf_module, kind):
            return None
        # An lm_head or a router may be 4-bit in the checkpoint, though we hold it in floats.
        needs_dequantising = kind == "weight" and f"{hf_module}.qweight" in self._tensors
        if needs_dequantising or kind not in _FLOAT_KINDS:
            return self._four_bit_matrix(hf_module, module).tensor(kind)
        tensor = self._take(hf_module, _FLOAT_KINDS[kind])
        check_float(tensor)
        return tensor

    def _four_bit_matrix(self, hf_module: str, module: str) -> FourBitMatrix:
        if self._quantization is None or not self._stored_spec.four_bit_group:
            raise ValueError(f"the checkpoint has {hf_module} in 4 bits, but config.json has no quantization_config")
        if module in ("embedding", "positions"):
            raise ValueError(f"the checkpoint has {hf_module} in 4 bits; a quantised embedding is not supported")
        if f"{hf_module}.qweight" not in self._tensors and f"{hf_module}.weight" in self._tensors:
            raise ValueError(
                f"the checkpoint has {hf_module} in floats, but a 4-bit model needs all of its layers' matrices in 4 "
                "bits; quantise it without modules_to_not_convert, modules_in_block_to_quantize or dynamic"
            )
        if hf_module not in self._four_bit_matrices:
            self._four_bit_matrices[hf_module] = FourBitMatrix(
                find=partial(self._take, hf_module),
                inputs=self.spec.embedding_size if module == "head" else self._inputs_of(module),
                quantization=self._quantization,
                stored_group=self._stored_spec.four_bit_group,
            )
        return self._four_bit_matrices[hf_module]

    def _inputs_of(self, module: str) -> int:
        return next(linear.inputs for name, linear in self.spec.linears.items() if name.rpartition(".")[2] == module)

    def _input_order(self, hf_modules: list[str], module: str) -> Tensor | None:
        """Matrices that we join into one GEMM must agree on the order of their inputs."""
        if all(self._is_skipped(hf_module, "order") for hf_module in hf_modules):
            return None
        order, *others = (self._four_bit_matrix(hf_module, module).order for hf_module in hf_modules)
        if any((other != order).any() for other in others):
            raise ValueError(f"{' and '.join(hf_modules)} read one input but differ in g_idx, which is not supported")
        return ArrayTensor(f"{hf_modules[0]}.g_idx", order)

    def _stacked_piece(self, hf_name: str, num_experts: int, shape: tuple[int, ...]) -> Piece:
        rows, inputs = shape
        outputs = rows // num_experts
        stack = self._take_named(hf_name)
        check_float(stack)
        # As in transformers, only the shape tells. Square matrices are taken as they are.
        if self._names.stacks_may_be_transposed and inputs != outputs and stack.shape == (num_experts, inputs, outputs):
            transposed = ConvertedTensor(stack.name, shape, stack.dtype, partial(_transposed_stack, stack))
            return Piece(at=0, source=transposed, rows=range(rows))
        check_shape(stack, (num_experts, outputs, inputs))
        return Piece(at=0, source=stack, rows=range(rows))

    def _concatenate(
        self, sources: list[Tensor | None], module: str, shape: tuple[int, ...], transposed: bool
    ) -> list[Piece]:
        """Lays the sources one below another. One that is None leaves a gap."""
        plus_one = self._names.norms_add_one and module.endswith("norm")
        first_row = self._names.position_offset if module == "positions" else 0
        pieces = []
        at = 0
        for source, num_rows in zip(sources, self._rows_by_source(module, shape[0], len(sources)), strict=True):
            if source is not None:
                source_shape = (first_row + num_rows, *shape[1:])
                check_shape(source, source_shape[::-1] if transposed else source_shape)
                pieces.append(Piece(at, source, range(first_row, first_row + num_rows), transposed, plus_one))
            at += num_rows
        return pieces

    def _rows_by_source(self, module: str, total_rows: int, num_sources: int) -> list[int]:
        """Sources are all of one size, except that Q may have more heads than K and V."""
        spec = self.spec
        has_rows_by_head = module == "qkv" or (module == "qk_norm" and spec.qk_norm == "whole")
        if has_rows_by_head and num_sources > 1:
            heads = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
            return [count * spec.head_dim for count in heads[:num_sources]]
        return [total_rows // num_sources] * num_sources

    def _deinterleave_qkv(self, interleaved: Piece) -> list[Piece]:
        """From (queries, K, V) for each key/value head, to all the queries, then every K, then every V."""
        head_dim = self.spec.head_dim
        total_rows = len(interleaved.rows)
        group_rows = total_rows // self.spec.num_kv_heads
        groups = [range(start, start + group_rows) for start in range(0, total_rows, group_rows)]
        queries = [group[: -2 * head_dim] for group in groups]
        keys = [group[-2 * head_dim : -head_dim] for group in groups]
        values = [group[-head_dim:] for group in groups]
        pieces = []
        at = 0
        for rows in queries + keys + values:
            pieces.append(replace(interleaved, at=at, rows=rows))
            at += len(rows)
        return pieces
