"""Records ONNX nodes, and serialises them as a model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

FLOAT = ir.DataType.FLOAT
INT32 = ir.DataType.INT32
INT64 = ir.DataType.INT64
_OPSET = 20
_IR_VERSION = 10


class GraphTape(ir.tape.Tape):
    """onnx_ir's tape, with inputs as arguments and attributes as keywords."""

    def emit(self, op_type: str, *inputs: ir.Value, domain: str = "", **attributes: Any) -> ir.Value:
        return self.op(op_type, inputs, attributes, domain=domain)

    def constant(self, value: object, dtype: type = np.float32) -> ir.Value:
        return self.emit("Constant", value=ir.tensor(np.array(value, dtype)))

    def int64s(self, *values: int) -> ir.Value:
        return self.constant(values, np.int64)

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        """As in ONNX, 0 keeps that axis's size and -1 takes what is left."""
        return self.emit("Reshape", x, self.int64s(*shape))

    def serialize(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> bytes:
        graph = self.to_graph(inputs, outputs)
        graph.opset_imports[""] = _OPSET
        graph.opset_imports.update({node.domain: 1 for node in graph.all_nodes() if node.domain})
        return ir.to_proto(ir.Model(graph, ir_version=_IR_VERSION)).SerializeToString()

    def to_graph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], prefix: str = "") -> ir.Graph:
        """A branch needs a `prefix`, to keep its names apart from those of the graph around it."""
        # A stored plan is found by a hash of its graph, so the names must not depend on onnx_ir's own scheme.
        for node_index, node in enumerate(self.nodes):
            node.name = f"{prefix}{node.op_type}_{node_index}"
            for output_index, output in enumerate(node.outputs):
                output.name = output.name or f"{node.name}.{output_index}"
        return ir.Graph(inputs, outputs, nodes=self.nodes, initializers=self.initializers, name=f"{prefix}logitrt")


def as_output(
    value: ir.Value, name: str, dtype: ir.DataType = FLOAT, shape: Sequence[int | str] | None = None
) -> ir.Value:
    """Gives a node's result the name and type that an output of the graph needs."""
    value.name = name
    value.type = ir.TensorType(dtype)
    if shape is not None:
        value.shape = ir.Shape(shape)
    return value
