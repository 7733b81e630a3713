"""A gated delta-net hybrid: against transformers on a CPU, and against the floor on a GPU. The weights are random."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import click
import numpy as np
import torch
import transformers
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

from benchmarks import generation, scoring, steps
from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race
from benchmarks.peers import transformers_peer
from logitrt.plugins.batch import NO_STATE, Batch, StepStates, plain_lookups
from logitrt.plugins.delta_net.cpu import DeltaNet
from logitrt.plugins.delta_net.weights import DeltaNetWeights
from logitrt.runtime.backends.cpu.delta_net import open_recur
from logitrt.runtime.backends.cpu.threads import StepThreads

# 0.49B parameters, a third of them in the embedding. Three layers in four are delta nets.
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 16,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
SCORING = scoring.Workload(prefix_tokens=256, tail_tokens=8, num_groups=1, num_peer_groups=1, num_plain_tails=4)
LAYER_TOKENS = 1024


def _layer_prefill(bench: Bench) -> Row:
    """What one arithmetic costs: all that lies between a layer's linears, against the chunked form."""
    shape = bench.spec.delta_net_shapes[0]
    rng = np.random.default_rng(0)
    qkv = rng.standard_normal((LAYER_TOKENS, shape.qkv_size), np.float32)
    decay = rng.standard_normal((LAYER_TOKENS, 2 * shape.value_heads), np.float32)
    sizes = ((shape.qkv_size, shape.conv_size), shape.value_heads, shape.value_heads, shape.value_dim)
    arrays = [rng.standard_normal(size, np.float32) for size in sizes]
    conv, log_rate, time_bias, norm = map(torch.from_numpy, arrays)
    results = {}

    @torch.inference_mode()
    def run_chunked(_: int) -> None:
        functional = torch.nn.functional
        x = functional.conv1d(
            torch.from_numpy(qkv).T[None], conv[:, None], padding=shape.conv_size - 1, groups=shape.qkv_size
        )
        x = functional.silu(x[..., :LAYER_TOKENS]).transpose(1, 2)
        queries, keys = x[..., : -shape.attended_size].unflatten(2, (2, shape.key_heads, -1)).unbind(2)
        values = x[..., -shape.attended_size :].unflatten(2, (shape.value_heads, -1))
        b, a = torch.from_numpy(decay)[None].chunk(2, dim=2)
        read, _state = torch_chunk_gated_delta_rule(
            queries.repeat_interleave(shape.group_size, dim=2),
            keys.repeat_interleave(shape.group_size, dim=2),
            values,
            g=-log_rate.exp() * functional.softplus(a + time_bias),
            beta=b.sigmoid(),
            use_qk_l2norm_in_kernel=True,
        )
        results["chunked"] = functional.rms_norm(read, norm.shape, norm, shape.norm_eps).reshape(LAYER_TOKENS, -1)

    step_states = StepStates(np.int32([NO_STATE]), np.int32([0]), np.zeros((0, 2), np.int32))
    tokens = np.zeros((LAYER_TOKENS, 4), np.int32)
    batch = Batch(tokens, np.array([LAYER_TOKENS]), tokens[:0, :2], plain_lookups(np.zeros(1)), states=step_states)
    states = np.zeros((1, shape.state_size), np.float32)
    with closing(StepThreads()) as threads:
        layer = DeltaNet(shape, batch, open_recur(shape, bench.scratch / "weights"), threads)

        def run_ours(_: int) -> None:
            results["ours"] = layer(qkv, decay, states, DeltaNetWeights(*arrays))

        seconds = race({"ours": run_ours, "chunked": run_chunked}, bench.rounds)
    np.testing.assert_allclose(results["ours"], results["chunked"], atol=1e-3)
    work = f"prefill of one delta net, {LAYER_TOKENS:,} tokens"
    return compare(work, seconds["ours"], "transformers, chunked", seconds["chunked"], (LAYER_TOKENS, "tokens"), None)


def _on_cpu(bench: Bench) -> Iterator[Row]:
    with bench.open_llm() as llm, transformers_peer(bench) as peer:
        for num_prompts in (1, 16):
            yield from generation.against(bench, [llm], "transformers", peer, num_prompts, seed=0, target=1.5)
    yield from scoring.against(bench, SCORING, {scoring.PLAIN: 10})
    yield _layer_prefill(bench)


def _on_gpu(bench: Bench) -> Iterator[Row]:
    for backend in bench.backends:
        with bench.open_llm(backend) as llm:
            yield steps.decode_row(bench, llm, 1, steps.decode_seconds(bench, llm, 1), most=1.35)


def run(bench: Bench) -> Iterator[Row]:
    model = bench.hybrid_model or str(bench.random_checkpoint("qwen3_5", transformers.Qwen3_5TextConfig(**SHAPE)))
    hybrid = bench.with_model(model, "hybrid")
    if not hybrid.spec.delta_net_shapes:
        raise click.ClickException(f"--hybrid-model must have delta-net layers, but {model} has none")
    for row in _on_cpu(hybrid) if hybrid.backend == "onnxruntime" else _on_gpu(hybrid):
        yield replace(row, work=f"Hybrid, {row.work}")
