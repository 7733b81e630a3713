"""Maps tensors with a family's Hugging Face names onto our own weights.

A tensor's name is a module and a kind: "layers.0.qkv" and "weight". Variables that start with `hf_` hold the
checkpoint's names, and the others hold ours.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from logitrt.build.families import weight_names
from logitrt.build.families.layouts import Part
from logitrt.build.model.spec import ModelSpec
from logitrt.build.model.vision_spec import VISION_PREFIX
from logitrt.build.vision.weights import tower_names, tower_pieces
from logitrt.build.weights.dlpack import BorrowedTensor
from logitrt.build.weights.formats.reader import PackedReader
from logitrt.build.weights.formats.specs import with_formats, without_formats
from logitrt.build.weights.rows.place import Place
from logitrt.build.weights.rows.rearrange import absorbing_matrices, flat_stack
from logitrt.build.weights.tensors import (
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
from logitrt.plugins.gemm.formats import LinearFormat

# From our kinds of weight to the checkpoint's. The other kinds are parts of a quantised matrix.
_FLOAT_KINDS = {"weight": "weight", "bias": "bias", "divisor": "scales"}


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
        pieces of a quantised checkpoint are those of a float model.
        """
        self.spec = spec  # the tensors may give it formats, untie its lm_head, or leave its activation unscaled
        self._allow_missing = allow_missing
        self._names = weight_names(config)
        self._tensors = {self._normalise(hf_name): tensor for hf_name, tensor in tensors.items()}
        self._used: set[str] = set()
        self._packed = PackedReader(config.get("quantization_config"), spec, self._tensors, self._take_named)
        self._hf_lm_head = self._find_lm_head()
        self._names = self._names.renamed(head=self._hf_lm_head)
        if dequantise:
            self.spec = without_formats(spec)
        elif config.get("quantization_config") is not None and not allow_missing:
            self.spec = with_formats(spec, self._format_of)
        if spec.tied_head:
            self._resolve_tied_lm_head()
        if spec.scaled_activation and not allow_missing:
            self._resolve_scaled_activation()
        self.pieces = {name: self._find_pieces(name, shape) for name, shape in self.spec.weight_shapes.items()}
        self._refuse_unused(tensors)

    def _refuse_unused(self, tensors: Mapping[str, Tensor]) -> None:
        spare_parts = self._names.unused + (self._names.tower.unused if self._names.tower else ())
        unused = []
        for hf_name, tensor in tensors.items():
            normalised = self._normalise(hf_name)
            is_used = normalised in self._used and self._tensors[normalised] is tensor  # two names may normalise alike
            if not is_used and not normalised.startswith(spare_parts) and not is_harmless(hf_name, tensor):
                unused.append(hf_name)
        if not unused:
            return
        named = (min(unused) or '""') + (f" (and {len(unused) - 1} more)" if len(unused) > 1 else "")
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
        return f"{hf_module}.weight" in self._tensors or hf_module in self._tensors or self._packed.has(hf_module)

    def _find_lm_head(self) -> str:
        return next(filter(self._has_weight, self._names.lm_heads), self._names.lm_heads[0])

    def _resolve_tied_lm_head(self) -> None:
        """As in transformers: either matrix alone serves as both, and two that differ are not tied after all."""
        if self._packed.has(self._hf_lm_head):  # a quantised copy differs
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

    def _place(self, module: str) -> Place:
        return Place(self._names, self.spec, module)

    def _is_stacked(self, place: Place) -> bool:
        stack = place.stack
        return stack is not None and (place.is_always_stacked or stack in self._tensors or self._packed.has(stack))

    def _format_of(self, linear: str) -> LinearFormat:
        outputs, inputs, copies = self.spec.linears[linear]
        place = self._place(linear)
        groups = [[place.stack_part(copies * outputs)]] if self._is_stacked(place) else place.parts(copies * outputs)
        return self._packed.format([part.module for group in groups for part in group], inputs)

    def _find_pieces(self, name: str, shape: tuple[int, ...]) -> list[Piece]:
        if self._names.tower and name.startswith(VISION_PREFIX):
            return tower_pieces(self._names.tower, name, shape, self._tensors, self._take_unless_skipped)
        module, _, kind = name.rpartition(".")
        place = self._place(module)
        if kind == "order":
            return self._order_pieces(place)
        if self._is_stacked(place):
            part = place.stack_part(shape[0])
            return list(_pieces_of(self._stack_source(place, part, kind, shape), part, at=0))
        if place.module == "q_absorb":
            return self._absorbing_pieces(place, shape)
        pieces: list[Piece] = []
        at = 0
        for part in chain.from_iterable(place.parts(shape[0])):
            pieces += self._part_pieces(place, part, kind, shape[1:], at)
            at += part.num_taken
        return pieces

    def _part_pieces(self, place: Place, part: Part, kind: str, row_shape: tuple[int, ...], at: int) -> Iterator[Piece]:
        source = self._source(place, part.module, kind)
        if source is None:
            return
        is_float_matrix = kind == "weight" and not self._packed.has(part.module)
        transposed = self._names.transposed and place.layer is not None and is_float_matrix
        source_shape = (part.num_rows, 1, *row_shape) if place.module == "conv" else (part.num_rows, *row_shape)
        check_shape(source, source_shape[::-1] if transposed else source_shape)
        plus_one = self._names.norms_add_one and place.module.endswith("norm") and place.module != "state_norm"
        yield from _pieces_of(source, part, at, transposed=transposed, plus_one=plus_one)

    def hf_names(self, name: str) -> list[tuple[str, int]]:
        """The checkpoint's tensors that lie one below another in our weight `name`, each with its number of rows."""
        num_rows = self.spec.weight_shapes[name][0]
        if self._names.tower and name.startswith(VISION_PREFIX):
            parts = tower_names(self._names.tower, name.removeprefix(VISION_PREFIX))
            return [(part, num_rows // len(parts)) for part in parts]
        module, _, kind = name.rpartition(".")
        place = self._place(module)
        prefix = "" if module == "head" else "".join(self._names.outer_prefixes) or self._names.prefix
        if place.is_always_stacked:
            return [(prefix + self._hf_name(place, place.stack_part(num_rows).module, kind), num_rows)]
        groups = place.parts(num_rows)
        if kind == "order" or place.module == "q_absorb":  # one tensor for each group, and not row for row
            return [(prefix + self._hf_name(place, group[0].module, kind), num_rows // len(groups)) for group in groups]
        return [(prefix + self._hf_name(place, part.module, kind), part.num_taken) for part in chain(*groups)]

    def _hf_name(self, place: Place, hf_module: str, kind: str) -> str:
        """The tensor that supplies a kind of weight. Of a quantised matrix's several, it is the one with the values."""
        if kind == "order":
            return f"{hf_module}.g_idx"
        if kind not in _FLOAT_KINDS:
            return self._packed.weight_name(hf_module, self.spec.linear_format(place.name))
        if hf_module == place.stack:
            return hf_module if kind == "weight" else f"{hf_module}_{kind}"
        return hf_module if place.is_parameter else f"{hf_module}.{_FLOAT_KINDS[kind]}"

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

    def _source(self, place: Place, hf_module: str, kind: str) -> Tensor | None:
        """None if it may be absent, and is. A matrix that we hold in floats may be quantised in the checkpoint."""
        if kind not in _FLOAT_KINDS or (kind == "weight" and self._packed.has(hf_module)):
            if self._allow_missing and not self._has_weight(hf_module):
                return None
            return self._packed.tensor(hf_module, self._inputs(place), kind, self.spec.linear_format(place.name))
        tensor = self._take_unless_skipped(self._hf_name(place, hf_module, kind))
        if tensor is not None:
            check_float(tensor)
        return tensor

    def _inputs(self, place: Place) -> int:
        """Those of the checkpoint's matrix."""
        if place.module == "head":
            return self.spec.embedding_size
        if place.name not in self.spec.linears:
            raise ValueError(
                f"the checkpoint has {self._names.modules[place.module]} quantised; "
                "a quantised embedding or norm is not supported"
            )
        return self.spec.linears[place.name.replace("q_absorb", "v_absorb")].inputs

    def _order_pieces(self, place: Place) -> list[Piece]:
        outputs, inputs, copies = self.spec.linears[place.name]
        pieces = []
        for index, group in enumerate(place.parts(copies * outputs)):
            hf_modules = [part.module for part in group]
            if not self._allow_missing or any(map(self._has_weight, hf_modules)):
                order = self._packed.order(hf_modules, inputs, self.spec.linear_format(place.name))
                pieces.append(Piece(index * inputs, order, range(inputs)))
        return pieces

    def _stack_source(self, place: Place, part: Part, kind: str, shape: tuple[int, ...]) -> Tensor | None:
        """Its rows are those of all the experts, if it is flattened as a `Piece` flattens it."""
        is_packed = kind != "bias" and self._packed.has(part.module)
        if is_packed and place.is_always_stacked and part.module in self._tensors:
            raise ValueError(f"the checkpoint has {part.module} in FP8; these experts must be in MXFP4 or in floats")
        stack = self._source(place, part.module, kind)
        if stack is None:
            return None
        if is_packed:
            check_shape(stack, shape)
            return stack
        return flat_stack(stack, place.num_experts, shape, self._names.stack_layout)

    def _absorbing_pieces(self, place: Place, shape: tuple[int, ...]) -> list[Piece]:
        ((part,),) = place.parts(shape[0])
        expansion = self._source(place, part.module, "weight")
        if expansion is None:
            return []
        assert place.layer
        check_shape(expansion, (part.num_rows, self._inputs(place)))
        read = partial(absorbing_matrices, expansion, part, place.layer, self._names.interleaved_rope)
        return [Piece(0, ConvertedTensor(expansion.name, shape, expansion.dtype, read), range(shape[0]))]


def _pieces_of(source: Tensor | None, part: Part, at: int, **settings: bool) -> Iterator[Piece]:
    if source is None:
        return
    for rows in part.runs:
        yield Piece(at, source, rows, **settings)
        at += len(rows)
