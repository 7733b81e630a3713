"""The graphs that ONNX Runtime runs: each dense stage in fp32, and attention's products."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from logitrt.build.onnx_stages import FLOAT, INT, Lowering, Nodes, serialize
from logitrt.build.spec import ModelSpec
from logitrt.build.stages import Stage, define, stored_name
from logitrt.build.tensor_file import StoredTensor
from logitrt.plugins.attention import TILE_KEYS


def _output(value: ir.Value, name: str) -> ir.Value:
    value.name, value.type = name, ir.TensorType(FLOAT)
    return value


def cpu_stage_graph(stage: Stage, index: int, spec: ModelSpec, weights: Mapping[str, StoredTensor]) -> bytes:
    """The weights are constants, read from their file, because ONNX Runtime packs only those for its fast products."""
    widths = {"residual": spec.hidden_size, "hidden": spec.hidden_size, "attended": spec.attended_size}
    inputs: list[ir.Value] = []
    constants: list[ir.Value] = []

    def source(name: str) -> ir.Value:
        if name in widths:
            inputs.append(ir.val(name, FLOAT, ["rows", widths[name]]))
            return inputs[-1]
        tensor = weights[stored_name(name, index, spec)]
        element, shape = ir.DataType.from_numpy(tensor.dtype), ir.Shape(tensor.shape)
        data = ir.ExternalTensor(
            tensor.path.resolve().name, tensor.offset, tensor.nbytes, element, shape=shape, name=name
        )
        constants.append(ir.val(name, element, shape, const_value=data))
        return constants[-1] if element == FLOAT else lowering.emit("Cast", constants[-1], to=FLOAT)

    lowering = Lowering(spec, "float32", source)
    outputs = [_output(value, name) for name, value in define(stage, spec, lowering).items()]
    return serialize(inputs, outputs, lowering, initializers=constants)


def mix_graph() -> bytes:
    """`plugins.attention.mix`, which runs up to three times faster here than in NumPy."""
    queries, keys, values = (ir.val(name, FLOAT, [None, None]) for name in ("queries", "keys", "values"))
    rows, cells = (ir.val(name, INT, [None] * 3) for name in ("rows", "cells"))
    mask, nodes = ir.val("mask", FLOAT, [None] * 3), Nodes()

    def in_tiles(x: ir.Value, rank: int) -> ir.Value:
        return nodes.emit("Reshape", x, nodes.constant([0] * (rank - 1) + [-1, TILE_KEYS], np.int64))

    turned_keys = nodes.emit("Transpose", nodes.emit("Gather", keys, cells), perm=[0, 1, 3, 2])
    scores = nodes.emit("MatMul", nodes.emit("Gather", queries, rows), turned_keys)
    weights = in_tiles(nodes.emit("Softmax", nodes.emit("Add", scores, mask)), 4)
    weights = nodes.emit("Transpose", weights, perm=[0, 1, 3, 2, 4])
    shares = nodes.emit("MatMul", weights, nodes.emit("Gather", values, in_tiles(cells, 3)))
    return serialize([queries, keys, values, rows, cells, mask], [_output(shares, "shares")], nodes)
