"""Adds each row's own LoRA adapter to a linear's result, inside a graph for ONNX Runtime.

The adapters are inputs, so loading one needs no new session. `plugins/lora/cpu.py` makes those inputs.
A graph holds its work twice, with adapters and without, as the branches of one `If`. So a step without adapters runs
the nodes that it always did. The matrices lie outside both branches, and ONNX Runtime keeps one packed copy of each.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from logitrt.build.graphs.tape import GraphTape, as_output
from logitrt.plugins.lora.cpu import CHUNK, IS_ADAPTED, TermInputs, input_names
from logitrt.utils.arrays import Array


class OuterGraph(GraphTape):
    """What the two branches share."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: dict[str, ir.Value] = {}
        self._matrices: dict[str, ir.Value] = {}

    def input(self, name: str, dtype: ir.DataType, shape: tuple[int | str, ...]) -> ir.Value:
        if name not in self._inputs:
            self._inputs[name] = ir.val(name, dtype, shape)
        return self._inputs[name]

    def optional_input(self, name: str, default: Array) -> ir.Value:
        value = self.initializer(ir.tensor(default, name=name))
        value.shape = ir.Shape([f"{name}.{axis}" for axis in range(default.ndim)])
        self._inputs[name] = value
        return value

    def matrix(self, name: str, make: Callable[[GraphTape], ir.Value]) -> ir.Value:
        if name not in self._matrices:
            self._matrices[name] = make(self)
        return self._matrices[name]

    def serialize_branches(self, adapted: ir.Graph, plain: ir.Graph, output_names: Sequence[str]) -> bytes:
        is_adapted = self.optional_input(IS_ADAPTED, np.array(False))
        branches = {"then_branch": adapted, "else_branch": plain}
        results = self.op_multi_out("If", [is_adapted], branches, num_outputs=len(output_names))
        outputs = [as_output(value, name) for value, name in zip(results, output_names, strict=True)]
        return self.serialize(list(self._inputs.values()), outputs)


def term_inputs(outer: OuterGraph, term: str, num_inputs: int, num_outputs: int) -> TermInputs[ir.Value]:
    defaults = TermInputs[Array](
        a=np.zeros((0, 1, num_inputs, CHUNK), np.float32),
        b=np.zeros((0, 1, CHUNK, num_outputs), np.float32),
        tile_rows=np.zeros((0, 1, 1), np.int32),
        block_chunks=np.zeros((0, 1, 1, 1), np.int32),
        ranks_shape=np.array([0, 1, 1, CHUNK], np.int64),
        row_blocks=np.zeros((0, 1), np.int32),
        rows=np.zeros((0, 1), np.int64),
    )
    return TermInputs(*map(outer.optional_input, input_names(term), defaults))


def add_term(tape: GraphTape, x: ir.Value, y: ir.Value, inputs: TermInputs[ir.Value], deterministic: bool) -> ir.Value:
    """`y + x @ a @ b` in the rows that have an adapter. The others are not touched."""

    def product(left: ir.Value, right: ir.Value, factor: float) -> ir.Value:
        # A single row takes another kernel, which rounds differently, unless there is a factor. The two cancel.
        alpha = factor if deterministic else 1.0
        return tape.emit("FusedMatMul", left, right, domain="com.microsoft", alpha=alpha)

    def rows_of(tiles: ir.Value, indices: ir.Value) -> ir.Value:
        return tape.emit("Gather", tape.emit("Flatten", tiles, axis=3), indices)

    chunks = product(tape.emit("Gather", x, inputs.tile_rows), inputs.a, factor=2.0)
    ranks = tape.emit("Reshape", rows_of(chunks, inputs.block_chunks), inputs.ranks_shape, allowzero=1)
    blocks = product(ranks, inputs.b, factor=0.5)
    terms = tape.emit("Flatten", rows_of(blocks, inputs.row_blocks), axis=1)
    return tape.emit("ScatterND", y, inputs.rows, terms, reduction="add")
