"""Turns FP8 and MXFP4 matrices into operands that ONNX Runtime can multiply by, exactly and in fp32.

These nodes read only constants, so ONNX Runtime computes them once, when it loads the graph.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from logitrt.build.graphs.tape import INT32, GraphTape
from logitrt.plugins.gemm.formats import E2M1_VALUES, E4M3_VALUES, MXFP4_GROUP, POWERS_OF_TWO, LinearFormat
from logitrt.utils.arrays import Array

# Gives one of a matrix's tensors by the last part of its name, in the given shape, or in its own if that is empty.
GetTensor: TypeAlias = Callable[[str, tuple[int, ...]], ir.Value]

# Twice an E2M1 value is an integer of up to 12, and so the sum of two 4-bit integers. An MXFP4 matrix is therefore a
# 4-bit one that reads each input twice. MatMulNBits could hold it in 8 bits, but has no fast fp32 kernel for those.
MXFP4_AS_INT4_GROUP = 2 * MXFP4_GROUP
_ZERO_POINT = 8  # MatMulNBits's default


def _nibble_pairs() -> Array:
    """For each byte of two E2M1 values, a byte of two 4-bit integers for each."""
    doubled = (2 * E2M1_VALUES).astype(int)
    first = doubled // 2
    pairs = (first + _ZERO_POINT) | (doubled - first + _ZERO_POINT) << 4
    byte = np.arange(256)
    return np.stack([pairs[byte & 15], pairs[byte >> 4]], axis=1).astype(np.uint8)


_NIBBLE_PAIRS = _nibble_pairs()


def _look_up(tape: GraphTape, table: Array, indices: ir.Value) -> ir.Value:
    return tape.emit("Gather", tape.constant(table, table.dtype.type), tape.emit("Cast", indices, to=INT32))


def fp8_in_floats(tape: GraphTape, tensor: GetTensor, outputs: int, inputs: int, group: int) -> ir.Value:
    """[outputs, inputs]. ONNX Runtime has no GEMM for FP8 weights on a CPU."""
    part = math.gcd(group, inputs)  # the last group may be short
    values = _look_up(tape, E4M3_VALUES, tensor("bytes", (outputs, inputs // part, part)))
    group_of_part = tape.constant(np.arange(0, inputs, part)[:, None] // group, np.int64)
    scales = tape.emit("Gather", tensor("block_scales", ()), group_of_part, axis=1)
    return tape.reshape(tape.emit("Mul", values, scales), outputs, inputs)


def mxfp4_nibbles(tape: GraphTape, tensor: GetTensor, outputs: int, inputs: int) -> ir.Value:
    """MatMulNBits's matrix, for `each_input_twice`, in groups of MXFP4_AS_INT4_GROUP and with no zero points."""
    pairs = _look_up(tape, _NIBBLE_PAIRS, tensor("nibbles", ()))
    return tape.reshape(pairs, outputs, inputs // MXFP4_GROUP, MXFP4_AS_INT4_GROUP // 2)


def mxfp4_scales(tape: GraphTape, tensor: GetTensor) -> ir.Value:
    return _look_up(tape, POWERS_OF_TWO / 2, tensor("exponents", ()))


def each_input_twice(tape: GraphTape, x: ir.Value, inputs: int) -> ir.Value:
    return tape.emit("Gather", x, tape.constant(np.arange(inputs).repeat(2), np.int32), axis=1)


def cpu_bytes(held_as: LinearFormat, outputs: int, inputs: int) -> int:
    """About how much memory a matrix takes once it is loaded. Scales are fp32."""
    weights = outputs * inputs
    if held_as.kind == "int4":
        return weights // 2 + weights // held_as.group * 9 // 2
    if held_as.kind == "mxfp4":
        return weights + weights // MXFP4_GROUP * 4
    return 4 * weights
