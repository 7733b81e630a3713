"""Finds the parts of a checkpoint's modules that make up each of our weights. It looks only at names and sizes."""

from logitrt.build.families.layouts import Part, evens_then_odds, whole
from logitrt.build.families.registry import WeightNames
from logitrt.build.model.spec import ModelSpec


class Place:
    """One of our modules, such as "layers.3.qkv", and where a family's checkpoints keep it."""

    def __init__(self, names: WeightNames, spec: ModelSpec, name: str) -> None:
        *layer, self.module = name.split(".")
        self.name = name
        self._names = names
        self._spec = spec
        self._index = int(layer[1]) if layer else 0
        self._prefix = names.layer.format(self._index) if layer else ""
        self.layer = spec.layer(self._index) if layer else None
        mlp = self.layer and self.layer.mlp
        self.num_experts = mlp.num_experts if mlp and self.module in (mlp.up, mlp.down) else 0
        self.is_parameter = self.module in names.parameters  # its one tensor's name has no ".weight"

    @property
    def stack(self) -> str | None:
        """The tensor that holds all of this module's experts, in checkpoints that have one."""
        return self._prefix + self._names.stacks[self.module] if self.num_experts else None

    @property
    def is_always_stacked(self) -> bool:
        return bool(self.num_experts) and self._names.stack_layout == "transposed_and_interleaved"

    def stack_part(self, num_rows: int) -> Part:
        """Rows are counted through all the experts."""
        assert self.stack
        if not self.is_always_stacked or self.module != "up":
            return whole(self.stack, num_rows)
        outputs = num_rows // self.num_experts
        experts = [range(start, start + outputs) for start in range(0, num_rows, outputs)]
        return Part(self.stack, num_rows, tuple(run for rows in experts for run in evens_then_odds(rows)))

    def parts(self, num_rows: int) -> list[list[Part]]:
        """A list for each expert, or a single list. `num_rows` is that of our weight."""
        modules = {**self._names.modules, **self._names.parameters}
        if self.layer and self.layer.delta_net:
            modules |= self._names.delta_net_modules
        entry = modules.get(self.module, self.module)
        if callable(entry):
            parts = entry(self._spec, self._index)
            return [[part._replace(module=self._prefix + part.module) if part.is_in_layer else part for part in parts]]
        patterns = [self._prefix + pattern for pattern in ([entry] if isinstance(entry, str) else entry)]
        if self.module == "positions":
            first = self._names.position_offset
            return [[Part(patterns[0], first + num_rows, (range(first, first + num_rows),))]]
        if "{}" in patterns[0] and not self.num_experts:
            raise ValueError("the checkpoint has the names of a mixture of experts, but its config has no experts")
        copies = self.num_experts or 1
        sizes = self._sizes(num_rows // copies, len(patterns))
        return [
            [whole(pattern.format(expert), size) for pattern, size in zip(patterns, sizes, strict=True)]
            for expert in range(copies)
        ]

    def _sizes(self, num_rows: int, count: int) -> list[int]:
        """Modules that are joined are all of one size, except that Q may have more heads than K and V."""
        attention = self.layer and self.layer.attention
        if attention and count > 1:
            has_rows_by_head = self.module == "qkv" or (self.module == "qk_norm" and attention.qk_norm == "whole")
            if has_rows_by_head:
                heads = (attention.heads, attention.kv_heads, attention.kv_heads)
                return [each * attention.head_dim for each in heads[:count]]
        return [num_rows // count] * count
