"""How a linear's matrix is held, in the weight file and on a GPU."""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from logitrt.utils.arrays import Array, ceil_div

INPUTS_MULTIPLE = 32  # of a packed matrix, and of each of its groups: a lane of the kernel takes this many at once
MXFP4_GROUP = 32
FP8_SCALE_LIMIT = 255  # the kernel folds the difference of two exponent biases into a scale, which must not overflow

# What each byte or nibble stands for.
E4M3_VALUES: Array = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
E2M1_VALUES: Array = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
POWERS_OF_TWO: Array = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)  # E8M0


@dataclass(frozen=True)
class LinearFormat:
    """Every tensor but `order` has a row for each output, so matrices of one format can be joined, or cut by rows.

    float  weight
    int4   nibbles, scales, zeros and perhaps order: see `build/weights/formats/int4.py`
    fp8    bytes (E4M3), times float32 block_scales
    mxfp4  nibbles (E2M1, the earlier one in a byte's low half), times 2 ** (exponents - 127)
    """

    kind: Literal["float", "int4", "fp8", "mxfp4"] = "float"
    group: int = 0  # how many inputs share a scale; the last group of an fp8 row may be short
    reordered: bool = False  # GPTQ's desc_act: each matrix takes its inputs in an order of its own

    @property
    def is_packed(self) -> bool:
        return self.kind != "float"

    def __str__(self) -> str:
        if not self.is_packed:
            return "floats"
        return f"{self.kind} in {'reordered ' if self.reordered else ''}groups of {self.group}"

    def is_possible(self, inputs: int) -> bool:
        """Whether the back ends can multiply by such a matrix."""
        if not self.is_packed:
            return self == FLOAT
        if self.group < 1 or self.group % INPUTS_MULTIPLE or inputs % INPUTS_MULTIPLE:
            return False
        if self.kind == "int4":
            return self.group in (32, 64, 128, 256) and inputs % self.group == 0
        return not self.reordered and (self.kind == "fp8" or (self.kind, self.group) == ("mxfp4", MXFP4_GROUP))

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
