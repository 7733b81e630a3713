"""Routed experts, in a graph for ONNX Runtime."""

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from logitrt.build.graphs.tape import INT64
from logitrt.build.model.layer_spec import MlpSpec

if TYPE_CHECKING:
    from logitrt.build.graphs.onnx_cpu import CpuLowering

_LEAST_TOTAL = 1e-20  # sigmoids may all be 0, so their sum gets this added before it divides


class RoutedExperts:
    """Works on pairs of a token and one of its experts, sorted by expert. An expert with none costs nothing."""

    def __init__(self, graph: "CpuLowering", mlp: MlpSpec, layer: str) -> None:
        assert mlp.router
        self._graph = graph
        self._mlp = mlp
        self._router = mlp.router
        self._layer = layer

    def __call__(self, x: ir.Value, router_input: ir.Value) -> ir.Value:
        graph = self._graph
        top_k = self._router.experts_per_token
        routing_weights, expert_ids = self._route(router_input)
        expert_of_pair = graph.reshape(expert_ids, -1)
        num_pairs = graph.emit("Shape", expert_of_pair)
        expert_of_row, order = self._sort(expert_of_pair, num_pairs)
        rows_per_expert = self._count_by_expert(expert_of_pair)

        token_of_pair = graph.emit("Div", order, graph.int64s(top_k))
        rows = graph.emit("Gather", x, token_of_pair)
        rows = self._linear(rows, rows_per_expert, expert_of_row, self._mlp.up)
        rows = graph.activate(rows, divisor=None)
        rows = self._linear(rows, rows_per_expert, expert_of_row, self._mlp.down)

        _, token_order = self._sort(order, num_pairs)
        rows = graph.emit("Gather", rows, token_order)
        rows = graph.emit("Mul", rows, graph.reshape(routing_weights, -1, 1))
        return self._sum_over_experts(graph.reshape(rows, -1, top_k * graph.model.hidden_size))

    def _route(self, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The routing weights and the ids of each token's experts."""
        graph = self._graph
        router = self._router
        scores = selection_scores = self._scores(x)
        if router.selection_bias:
            selection_scores = graph.emit("Add", scores, graph.weight(f"{self._layer}.selection_bias.weight"))
        if router.groups_per_token < router.num_groups:
            selection_scores = self._keep_best_groups(selection_scores)
        weights, ids = self._top(selection_scores, router.experts_per_token)
        if selection_scores is not scores:
            weights = graph.emit("GatherElements", scores, ids, axis=1)
        if router.normalise:
            total = self._sum_over_experts(weights)
            if router.scoring == "sigmoid":
                total = graph.emit("Add", total, graph.constant(_LEAST_TOTAL))
            weights = graph.emit("Div", weights, total)
        if router.scale != 1:
            weights = graph.emit("Mul", weights, graph.constant(router.scale))
        if router.expert_scales:
            scales = graph.weight(f"{self._layer}.expert_scales.weight")
            weights = graph.emit("Mul", weights, graph.emit("Gather", scales, ids))
        return weights, ids

    def _scores(self, x: ir.Value) -> ir.Value:
        graph = self._graph
        logits = graph.linear(x, f"{self._layer}.router")
        if self._router.logit_scale != 1:
            logits = graph.emit("Mul", logits, graph.constant(self._router.logit_scale))
        if self._router.scoring == "softmax":
            return graph.emit("Softmax", logits)
        # ONNX Runtime's Sigmoid is off by up to 1e-7, which is much for small scores that are then normalised.
        # The softmax of a logit and 0 is the same function, with a small relative error.
        beside_zeros = graph.emit("Pad", graph.reshape(logits, 0, -1, 1), graph.int64s(0, 0, 0, 0, 0, 1))
        return graph.emit("Gather", graph.emit("Softmax", beside_zeros), graph.constant(0, np.int64), axis=2)

    def _keep_best_groups(self, scores: ir.Value) -> ir.Value:
        """The experts of the other groups get minus infinity."""
        graph = self._graph
        num_groups = self._router.num_groups
        by_group = graph.reshape(scores, 0, num_groups, -1)
        best_two, _ = self._top(by_group, 2)
        group_scores = graph.emit("ReduceSum", best_two, graph.int64s(2), keepdims=0)  # two terms have only one sum
        _, best_groups = self._top(group_scores, self._router.groups_per_token)
        masks = graph.constant(np.where(np.eye(num_groups), 0, -np.inf))  # row i keeps only group i
        mask = graph.emit("ReduceMax", graph.emit("Gather", masks, best_groups), graph.int64s(1), keepdims=0)
        return graph.reshape(graph.emit("Add", by_group, graph.reshape(mask, 0, -1, 1)), 0, -1)

    def _top(self, x: ir.Value, count: int) -> tuple[ir.Value, ir.Value]:
        """The largest values along the last axis, and their indices. Of equal ones, the earlier comes first."""
        values, indices = self._graph.op_multi_out("TopK", [x, self._graph.int64s(count)], num_outputs=2)
        return values, indices

    def _sort(self, x: ir.Value, length: ir.Value) -> tuple[ir.Value, ir.Value]:
        values, indices = self._graph.op_multi_out("TopK", [x, length], {"largest": 0}, num_outputs=2)
        return values, indices

    def _count_by_expert(self, expert_ids: ir.Value) -> ir.Value:
        graph = self._graph
        every_expert = graph.constant(np.arange(self._mlp.num_experts)[:, None], np.int64)
        matches = graph.emit("Cast", graph.emit("Equal", expert_ids, every_expert), to=INT64)
        return graph.emit("ReduceSum", matches, graph.int64s(1), keepdims=0)

    def _linear(self, rows: ir.Value, rows_per_expert: ir.Value, expert_of_row: ir.Value, name: str) -> ir.Value:
        graph = self._graph
        module = f"{self._layer}.{name}"
        num_experts = self._mlp.num_experts
        groups = graph.op_multi_out("Split", [rows, rows_per_expert], {"axis": 0}, num_outputs=num_experts)
        results = [graph.gemm(group, module, expert) for expert, group in enumerate(groups)]
        rows = graph.emit("Concat", *results, axis=0)
        if not self._mlp.bias:
            return rows
        biases = graph.reshape(graph.weight(f"{module}.bias"), num_experts, -1)
        return graph.emit("Add", rows, graph.emit("Gather", biases, expert_of_row))

    def _sum_over_experts(self, x: ir.Value) -> ir.Value:
        """Each row holds one part for each of its token's experts. They are added in order.

        ReduceSum would not do: the order of its additions depends on the number of rows.
        """
        top_k = self._router.experts_per_token
        parts = self._graph.op_multi_out("Split", [x], {"axis": 1, "num_outputs": top_k}, num_outputs=top_k)
        return self._graph.emit("Sum", *parts)
