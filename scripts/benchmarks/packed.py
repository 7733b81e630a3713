"""One sequence on a model whose weights are packed, against the same shape unquantised."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race
from logitrt import LLM, SamplingParams
from logitrt.build.weights.safetensors_io import read_tensors
from logitrt.build.weights.weight_files import shard_names
from logitrt.utils.arrays import Array

PROMPT_TOKENS = 128
DECODE_TOKENS = 64

# From a linear's outputs and inputs to its tensors, by the last part of their names.
RandomLinear = Callable[[np.random.Generator, int, int], dict[str, Array]]


def write_checkpoint(source: Path, target: Path, quantization: Mapping[str, object], linear: RandomLinear) -> Path:
    """A checkpoint of the same shape as `source`, in which each projection is what `linear` makes."""
    rng = np.random.default_rng(0)
    tensors = {}
    for shard in shard_names(source):
        for name, tensor in read_tensors(source / shard).items():
            if name.endswith("_proj.weight"):
                module = name.removesuffix("weight")
                tensors |= {module + kind: array for kind, array in linear(rng, *tensor.shape).items()}
            else:
                tensors[name] = tensor.map().astype(np.float16)
    target.mkdir()
    save_file(tensors, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = quantization
    (target / "config.json").write_text(json.dumps(config))
    return target


def _generate(llm: LLM, prompts: list[list[int]], max_tokens: int, number: int) -> None:
    llm.generate(prompts[number], SamplingParams(max_tokens=max_tokens, ignore_eos=True))


def against_plain(bench: Bench, plain: Bench, checkpoint: Path, name: str, decode_target: float) -> Iterator[Row]:
    packed = bench.with_model(str(checkpoint), f"{checkpoint.name}-engine")
    prompt_tokens = bench.sized(PROMPT_TOKENS)
    decode_tokens = bench.sized(DECODE_TOKENS)
    prompts = [plain.random_ids([prompt_tokens], seed=number)[0] for number in range(bench.rounds + 1)]

    for backend in bench.backends:
        with packed.open_llm(backend, kv_tokens=1024) as ours, plain.open_llm(backend, kv_tokens=1024) as theirs:
            # Each decode follows the prefill of the same prompt, and so finds that prompt in the cache.
            contenders = {
                "packed prefill": partial(_generate, ours, prompts, 1),
                "packed decode": partial(_generate, ours, prompts, decode_tokens),
                "unquantised prefill": partial(_generate, theirs, prompts, 1),
                "unquantised decode": partial(_generate, theirs, prompts, decode_tokens),
            }
            seconds = race(contenders, bench.rounds)
        for phase, num_tokens, target in (("prefill", prompt_tokens, None), ("decode", decode_tokens, decode_target)):
            yield compare(
                work=f"{backend}: {name} {phase}, 1 sequence",
                ours=seconds[f"packed {phase}"],
                peer="unquantised",
                theirs=seconds[f"unquantised {phase}"],
                amount=(num_tokens, "tokens"),
                target=target,
            )
