"""The graphs that ONNX Runtime runs for a vision tower, in fp32."""

import onnx_ir as ir

from logitrt.build.graphs.onnx import ROWS, OnnxLowering
from logitrt.build.graphs.tape import FLOAT, GraphTape, as_output
from logitrt.build.model.vision_spec import VisionSpec
from logitrt.build.vision.stages import TowerStage

_ATTENTION_INPUTS = ("queries", "keys", "values")


class _TowerLowering(OnnxLowering[TowerStage]):
    def __init__(self, stage: TowerStage) -> None:
        super().__init__(stage, "float32")

    def input(self, name: str) -> ir.Value:
        return self.add_input(name, FLOAT, (ROWS, self.spec.widths[name]))

    def weight(self, name: str) -> ir.Value:
        """An initializer, since ONNX Runtime prepacks only constant matrices."""
        shape = ir.Shape(self.spec.weight_shapes[name])
        return self.initializer(ir.ExternalTensor(name, offset=None, length=None, dtype=FLOAT, shape=shape, name=name))

    def experts(self, x: ir.Value, router_input: ir.Value, layer: str) -> ir.Value:
        raise NotImplementedError("no vision tower has experts")

    def split_and_rotate(self, qkv: ir.Value, vision: VisionSpec) -> dict[str, ir.Value]:
        queries, keys, values = self.op_multi_out("Split", [qkv], {"axis": 1, "num_outputs": 3}, num_outputs=3)
        if vision.rope_frequencies:
            cos, sin = (self.add_input(name, FLOAT, (ROWS, 1, vision.head_dim // 2)) for name in ("cos", "sin"))
            queries, keys = (self._rotate(x, cos, sin, vision.num_heads) for x in (queries, keys))
        return dict(zip(_ATTENTION_INPUTS, (queries, keys, values), strict=True))

    def _rotate(self, x: ir.Value, cos: ir.Value, sin: ir.Value, num_heads: int) -> ir.Value:
        heads = self.reshape(x, 0, num_heads, -1)
        first, second = self.op_multi_out("Split", [heads], {"axis": 2, "num_outputs": 2}, num_outputs=2)
        new_first = self.emit("Sub", self.emit("Mul", first, cos), self.emit("Mul", second, sin))
        new_second = self.emit("Add", self.emit("Mul", second, cos), self.emit("Mul", first, sin))
        return self.reshape(self.emit("Concat", new_first, new_second, axis=2), 0, -1)


def tower_stage_graph(stage: TowerStage, vision: VisionSpec) -> bytes:
    """It holds no values: the session is given each of `stage.weight_shapes`, by that name.

    In place of `qkv`, it gives attention's three inputs. With RoPE, it takes each row's `cos` and `sin` to turn them.
    """
    lowering = _TowerLowering(stage)
    values = stage.define(lowering)
    if "qkv" in values:
        values = lowering.split_and_rotate(values.pop("qkv"), vision) | values
    return lowering.serialize(lowering.inputs, [as_output(value, name) for name, value in values.items()])


def tower_attention_graph(vision: VisionSpec) -> bytes:
    """Each query sees all the keys of its window. Every tensor is [windows, rows, hidden_size]."""
    tape = GraphTape()
    inputs = [ir.val(name, FLOAT, [None, None, vision.hidden_size]) for name in _ATTENTION_INPUTS]
    attended = tape.emit("MultiHeadAttention", *inputs, domain="com.microsoft", num_heads=vision.num_heads)
    return tape.serialize(inputs, [as_output(attended, "attended")])
