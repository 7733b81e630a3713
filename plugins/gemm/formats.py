"""How a linear's matrix is held, in the weight file and on a GPU."""

from dataclasses import dataclass
from typing import Literal

from logitrt.utils.arrays import ceil_div

MXFP4_GROUP = 32


@dataclass(frozen=True)
class LinearFormat:
    """Every tensor but `order` has a row for each output, so matrices of one format can be joined, or cut by rows.

    float  weight
    int4   nibbles, scales, zeros and perhaps order: see `build/weights/four_bit.py`
    fp8    bytes (E4M3), times float32 block_scales
    mxfp4  nibbles (E2M1, the earlier one in a byte's low half), times 2 ** (exponents - 127)
    """

    kind: Literal["float", "int4", "fp8", "mxfp4"] = "float"
    group: int = 0  # how many inputs share a scale; the last group of an fp8 row may be short
    reordered: bool = False  # GPTQ's desc_act: each matrix takes its inputs in an order of its own

    @property
    def is_packed(self) -> bool:
        return self.kind != "float"

    def shapes(self, outputs: int, inputs: int, copies: int = 1) -> dict[str, tuple[int, ...]]:
        """By the last part of each tensor's name. `copies` matrices, such as experts, follow one another."""
        rows = copies * outputs
        if self.kind == "float":
            return {"weight": (rows, inputs)}
        groups = ceil_div(inputs, self.group)
        if self.kind == "fp8":
            return {"bytes": (rows, inputs), "block_scales": (rows, groups)}
        if self.kind == "mxfp4":
            return {"nibbles": (rows, inputs // 2), "exponents": (rows, groups)}
        shapes: dict[str, tuple[int, ...]] = {
            "nibbles": (rows, inputs // 2),
            "scales": (rows, groups),
            "zeros": (rows, ceil_div(groups, 2)),
        }
        if self.reordered:
            shapes["order"] = (copies * inputs,)
        return shapes


FLOAT = LinearFormat()
