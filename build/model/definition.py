"""A decoder layer's dense operations, before its attention and after it."""

from logitrt.build.model.layer_spec import LayerSpec, MlpSpec
from logitrt.build.model.layer_weights import norm_module
from logitrt.build.model.operations import Operations, Value
from logitrt.build.model.spec import ModelSpec


def start_layer(spec: ModelSpec, layer: LayerSpec, op: Operations[Value], residual: Value) -> dict[str, Value]:
    """Returns the inputs of the layer's attention or delta net, by name."""
    x = _read_residual(spec, op, residual, "next.attention")
    if layer.latent:
        queries = x
        if layer.latent.query_rank:
            queries = op.norm(op.linear(x, "next.q_down"), "next.q_output_norm")
        queries = op.linear_by_head(op.linear(queries, "next.q_up"), "next.q_absorb")
        return {"qkv": queries, "latent": op.linear(x, "next.latent")}
    outputs = {"qkv": op.linear(x, "next.qkv")}
    if layer.delta_net:
        outputs["decay"] = op.linear(x, "next.decay")
    return outputs


def finish_layer(spec: ModelSpec, layer: LayerSpec, op: Operations[Value], layer_input: Value) -> Value:
    """Attention's output projection and the MLP. Returns the new residual stream."""
    x = op.input("attended")
    if layer.latent:
        x = op.linear_by_head(x, "this.v_absorb")
    if layer.output_gate:  # computing it here costs a second norm, and spares a tensor between the stages
        gate = op.linear(_read_residual(spec, op, layer_input, "this.attention"), "this.gate")
        x = op.gate(x, gate, layer.output_gate)
    residual = _add_to_residual(spec, op, layer_input, op.linear(x, "this.out"), "this.attention")
    x = _feed_forward(spec, layer, op, layer_input if spec.parallel_residual else residual)
    residual = _add_to_residual(spec, op, residual, x, "this.mlp")
    if layer.embedding_size:
        residual = op.add(residual, _layer_embedding(spec, op, residual))
    if layer.scales_residual:
        residual = op.scale(residual, "this.residual_scale.weight")
    return residual


def _feed_forward(spec: ModelSpec, layer: LayerSpec, op: Operations[Value], residual: Value) -> Value:
    x = _read_residual(spec, op, residual, "this.mlp")
    if not layer.mlp.num_experts:
        return _plain_mlp(spec, layer.mlp, op, x)
    if not layer.shared_mlp:
        return op.experts(x, x, "this")
    shared = _plain_mlp(spec, layer.shared_mlp, op, x)
    if layer.shared_gate:
        shared = op.gate(shared, op.linear(x, "this.shared_gate"), "sigmoid")
    if layer.separate_norms:
        shared = op.norm(shared, "this.shared_output_norm")
        routed = op.experts(op.norm(residual, "this.experts_norm"), op.norm(residual, "this.router_norm"), "this")
        routed = op.norm(routed, "this.experts_output_norm")
    else:
        routed = op.experts(x, x, "this")
    return op.sum(shared, routed, 1.0)


def _plain_mlp(spec: ModelSpec, mlp: MlpSpec, op: Operations[Value], x: Value) -> Value:
    x = op.linear(x, f"this.{mlp.up}")
    x = op.activate(x, "this.activation.divisor" if spec.scaled_activation else None)
    return op.linear(x, f"this.{mlp.down}")


def _layer_embedding(spec: ModelSpec, op: Operations[Value], residual: Value) -> Value:
    """The layer's own embedding of the token, mixed with the shared one, and gated by the residual stream."""
    projected = op.linear(op.norm(op.input("token_embedding"), None), "this.embedding_project")
    projected = op.norm(projected, "embedding_output_norm")
    mixed = op.sum(projected, op.norm(op.input("layer_embedding"), None), 2**-0.5)
    gate = op.linear(op.norm(residual, None), "this.embedding_gate")
    x = op.linear(op.gate(mixed, gate, spec.activation), "this.embedding_up")
    return op.norm(x, "this.embedding_up_output_norm")


def _read_residual(spec: ModelSpec, op: Operations[Value], residual: Value, part: str) -> Value:
    """The input of attention or of the MLP."""
    module = norm_module(part, "input") if "input" in spec.norm_places else None
    return op.norm(residual, module)


def _add_to_residual(spec: ModelSpec, op: Operations[Value], residual: Value, x: Value, part: str) -> Value:
    if "output" in spec.norm_places:
        x = op.norm(x, norm_module(part, "output"))
    residual = op.add(residual, x)
    if "sum" in spec.norm_places:
        residual = op.norm_residual(residual, norm_module(part, "sum"))
    return residual
