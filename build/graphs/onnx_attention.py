"""Attention's two matrix products and its softmax, as a graph for ONNX Runtime."""

import onnx_ir as ir

from logitrt.build.graphs.tape import FLOAT, INT32, GraphTape, as_output
from logitrt.plugins.attention.cpu_plan import TILE_KEYS

_TO_THE_END = 2**63 - 1
# ONNX Runtime sums a longer dot product in pieces, whose size depends on the number of keys and of threads.
_MAX_EXACT_DIMS = 128


def _dot_products(tape: GraphTape, queries: ir.Value, keys: ir.Value) -> ir.Value:
    return tape.emit("MatMul", queries, tape.emit("Transpose", keys, perm=[0, 1, 3, 2]))


def _exact_dot_products(tape: GraphTape, queries: ir.Value, keys: ir.Value, head_dim: int) -> ir.Value:
    """The same, summed in pieces of a fixed size."""
    if head_dim <= _MAX_EXACT_DIMS:
        return _dot_products(tape, queries, keys)
    terms = []
    for start in range(0, head_dim, _MAX_EXACT_DIMS):
        piece = (tape.int64s(start), tape.int64s(start + _MAX_EXACT_DIMS), tape.int64s(3))
        terms.append(_dot_products(tape, tape.emit("Slice", queries, *piece), tape.emit("Slice", keys, *piece)))
    return tape.emit("Sum", *terms)


def attention_weights(
    tape: GraphTape,
    queries: ir.Value,
    keys: ir.Value,
    mask: ir.Value,
    cap: float,
    sinks: ir.Value | None = None,
    exact_head_dim: int = 0,
) -> ir.Value:
    """The softmax of the masked scores. With a soft `cap`, the queries come already divided by it."""
    scores = _exact_dot_products(tape, queries, keys, exact_head_dim)
    if cap:
        scores = tape.emit("Mul", tape.emit("Tanh", scores), tape.constant(cap))
    scores = tape.emit("Add", scores, mask)
    if sinks is None:
        return tape.emit("Softmax", scores)
    weights = tape.emit("Softmax", tape.emit("Concat", sinks, scores, axis=3))
    return tape.emit("Slice", weights, tape.int64s(TILE_KEYS), tape.int64s(_TO_THE_END), tape.int64s(3))


def attend_tiles_graph(cap: float, *, sinks: bool = False, as_one_tile: bool = False, exact_head_dim: int = 0) -> bytes:
    """`plugins.attention.cpu.attend_tiles`, which runs up to three times faster here than in NumPy.

    `as_one_tile` is faster still, but its rounding depends on how many masked keys pad a block.
    With `sinks` it takes `BlocksWithSinks`. A large head keeps its bits in every block only if its size is given as
    `exact_head_dim`, which costs another copy of the keys.
    """
    queries = ir.val("queries", FLOAT, [None] * 2)
    keys = ir.val("keys", FLOAT, [None] * 2)
    values = ir.val("values", FLOAT, [None] * 2)
    query_rows = ir.val("query_rows", INT32, [None] * 3)
    pool_rows = ir.val("pool_rows", INT32, [None] * 3)
    mask = ir.val("mask", FLOAT, [None] * 4)
    inputs = [queries, keys, values, query_rows, pool_rows, mask]
    sink_scores = None
    if sinks:
        sink_scores = ir.val("sinks", FLOAT, [None] * 4)
        inputs.append(sink_scores)

    tape = GraphTape()
    block_queries = tape.emit("Gather", queries, query_rows)
    block_keys = tape.emit("Gather", keys, pool_rows)
    weights = attention_weights(tape, block_queries, block_keys, mask, cap, sink_scores, exact_head_dim)
    if as_one_tile:
        attended = tape.emit("MatMul", weights, tape.emit("Gather", values, pool_rows))
        partials = tape.emit("Unsqueeze", attended, tape.int64s(2))
    else:
        tiled_weights = tape.emit("Transpose", tape.reshape(weights, 0, 0, 0, -1, TILE_KEYS), perm=[0, 1, 3, 2, 4])
        tiled_values = tape.emit("Gather", values, tape.reshape(pool_rows, 0, 0, -1, TILE_KEYS))
        partials = tape.emit("MatMul", tiled_weights, tiled_values)
    return tape.serialize(inputs, [as_output(partials, "partials")])
