"""The delta net's recurrence, as a graph for ONNX Runtime."""

import onnx_ir as ir

from logitrt.build.graphs.tape import FLOAT, GraphTape, as_output
from logitrt.plugins.delta_net.cpu import Steps


def recur_graph(num_panels: int) -> bytes:
    """`plugins.delta_net.cpu.recur`. The operator's batch axis is the key heads, so a call may take any number.

    On a CPU, LinearAttention takes one token at a time, and so gives the same bits wherever a sequence is cut.
    """
    inputs = [ir.val(name, FLOAT, [None] * 3) for name in Steps._fields]
    queries, keys, values, log_decays, rates = inputs
    before = ir.val("before", FLOAT, [None] * 4)
    tape = GraphTape()
    read, after = tape.op_multi_out(
        "LinearAttention",
        [queries, keys, values, before, log_decays, rates],
        {"q_num_heads": 1, "kv_num_heads": num_panels, "update_rule": "gated_delta"},
        num_outputs=2,
        domain="com.microsoft",
    )
    return tape.serialize([*inputs, before], [as_output(read, "read"), as_output(after, "after")])
