"""The ONNX graph that TensorRT compiles into a plan."""

import onnx_ir as ir

from logitrt.build.graphs.onnx import ROWS, OnnxLowering, onnx_dtype
from logitrt.build.graphs.tape import FLOAT, INT32, as_output
from logitrt.build.model.operations import StageSpec
from logitrt.build.model.segments import Segment
from logitrt.build.model.stages import weight_dtype
from logitrt.plugins.logprobs.cuda import NORMALISER_WORDS, padded_vocab, record_capacity
from logitrt.plugins.logprobs.records import LM_HEAD_ROW
from logitrt.plugins.logprobs.tensorrt_plugin import PLUGIN_NAME, PLUGIN_VERSION


class _PlanLowering(OnnxLowering[StageSpec]):
    """Weights are inputs of the graph, so that one plan serves every layer."""

    def __init__(self, spec: StageSpec, dtype: str) -> None:
        super().__init__(spec, dtype)
        self._dtype_name = dtype

    def weight(self, name: str) -> ir.Value:
        shape = self.spec.stage_weight_shape(name)
        if name == "head.weight":
            shape = (padded_vocab(shape[0]), shape[1])
        return self.add_input(name, onnx_dtype(weight_dtype(name, self._dtype_name)), shape)

    def logprob_plugin(self, logits: ir.Value) -> list[ir.Value]:
        """Returns the plugin's outputs."""
        vocab_size, _ = self.spec.stage_weight_shape("head.weight")
        capacity = (record_capacity(vocab_size),)
        rows = self.add_input("lm_head_rows", INT32, (ROWS, LM_HEAD_ROW.itemsize // 4))
        selected_ids = self.add_input("selected_ids", INT32, capacity)
        records, normalisers = self.op_multi_out(
            PLUGIN_NAME,
            [logits, rows, selected_ids],
            {"plugin_version": PLUGIN_VERSION, "plugin_namespace": "", "vocab_size": vocab_size},
            num_outputs=2,
        )
        return [
            as_output(records, "records", INT32, capacity),
            as_output(normalisers, "normalisers", FLOAT, (ROWS, NORMALISER_WORDS)),
        ]


def plan_graph(segment: Segment, spec: StageSpec, dtype: str, *, with_plugin: bool = False) -> bytes:
    """`with_plugin` is for the lm_head, and feeds its logits to the logprob plugin."""
    lowering = _PlanLowering(spec, dtype)
    values = {
        tensor: lowering.add_input(tensor.name, onnx_dtype(tensor.dtype), (ROWS, tensor.width))
        for tensor in segment.inputs
    }
    for call in segment.calls:
        operation = getattr(lowering, call.operation)
        operands = [values[tensor] for tensor in call.inputs]
        values[call.output] = operation(*operands, *call.names)
    outputs = [
        as_output(values[tensor], tensor.name, onnx_dtype(tensor.dtype), (ROWS, tensor.width))
        for tensor in segment.outputs
    ]
    if with_plugin:
        (logits,) = outputs
        outputs += lowering.logprob_plugin(logits)
    return lowering.serialize(lowering.inputs, outputs)
