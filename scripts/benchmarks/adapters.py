"""What per-request LoRA costs, in use and when it is only enabled. The adapters are random, on every linear."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import peft
import torch
import transformers

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, count_of, race
from logitrt import LLM, LoRARequest, SamplingParams

NUM_ADAPTERS = 4
RANK = 16
NUM_SEQUENCES = 16
PROMPT_TOKENS = 128
TURNS_PER_ROUND = 7  # a difference of 2% shows only in many short turns
TARGET_IN_USE = 1 / 1.15
TARGET_UNUSED = 1 / 1.02
TOLERANCE = 1e-3


class Engines(NamedTuple):
    plain: LLM
    with_lora: LLM


def _save_adapters(bench: Bench) -> tuple[peft.PeftModel, list[LoRARequest]]:
    """Returns PEFT's model, which has each adapter under its request's name."""
    base = transformers.AutoModelForCausalLM.from_pretrained(bench.checkpoint, dtype=getattr(torch, bench.dtype))
    names = [f"adapter{index}" for index in range(NUM_ADAPTERS)]
    config = partial(peft.LoraConfig, r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    torch.manual_seed(0)
    model = peft.PeftModel(base, config(), names[0])
    for name in names[1:]:
        model.add_adapter(name, config())
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    folder = bench.scratch / "adapters"
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval(), [LoRARequest(name, index + 1, folder / name) for index, name in enumerate(names)]


def _against_peft(bench: Bench, llm: LLM, model: peft.PeftModel, requests: Sequence[LoRARequest]) -> Row:
    prompts = bench.random_ids([32] * len(requests), seed=0)
    errors = []
    for ids, request, score in zip(prompts, requests, llm.score(prompts, lora_request=requests), strict=True):
        model.set_adapter(request.lora_name)
        with torch.no_grad():
            logprobs = model(input_ids=torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()
        errors.append(float(np.abs(logprobs[np.arange(len(ids) - 1), ids[1:]] - score.logprobs).max()))
    margins = [TOLERANCE / max(error, float(np.finfo(np.float32).eps)) for error in errors]
    return Row(
        work=f"{llm.backend}: largest difference from PEFT",
        peer="the tolerance",
        unit="millionths",
        ours=1e6 * max(errors),
        theirs=1e6 * TOLERANCE,
        ratio=min(margins),
        spread=(min(margins), max(margins)),
        target=1,
    )


def _race(
    engines: Engines,
    work: str,
    prompts_of_turn: list[list[list[int]]],
    max_tokens: int,
    requests: Sequence[LoRARequest],
    target: float | None,
) -> Iterator[Row]:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)

    def generate(llm: LLM, lora_request: Sequence[LoRARequest] | None, turn: int) -> None:
        llm.generate(prompts_of_turn[turn], params, lora_request=lora_request, use_tqdm=False)

    in_use = count_of(len(set(requests)), "adapter")
    contenders = {
        in_use: partial(generate, engines.with_lora, requests),
        "base": partial(generate, engines.plain, None),
        "no adapter": partial(generate, engines.with_lora, None),
    }
    seconds = race(contenders, len(prompts_of_turn) - 1)
    tokens_each = max_tokens if max_tokens > 1 else len(prompts_of_turn[0][0])
    for name, own_target in ((in_use, target), ("no adapter", TARGET_UNUSED)):
        yield compare(
            work=f"{engines.plain.backend}: {work}, {name}",
            ours=seconds[name],
            peer="without enable_lora",
            theirs=seconds["base"],
            amount=(len(requests) * tokens_each, "tokens"),
            target=own_target,
        )


def _speeds(bench: Bench, engines: Engines, requests: Sequence[LoRARequest]) -> Iterator[Row]:
    length = bench.sized(PROMPT_TOKENS)
    decode_tokens = bench.sized(128 if bench.on_gpu else 16)
    for count, target in ((NUM_SEQUENCES, TARGET_IN_USE), (1, None)):
        # The turn that warms up leaves these prompts in the cache, so the others only decode.
        prompts_of_turn = [bench.random_ids([length] * count, seed=count)] * (1 + TURNS_PER_ROUND * bench.rounds)
        yield from _race(engines, f"decode {count}", prompts_of_turn, decode_tokens, requests[:count], target)
    count = NUM_SEQUENCES if bench.on_gpu else NUM_ADAPTERS
    prompts_of_turn = [bench.random_ids([length] * count, seed=100 + turn) for turn in range(1 + 2 * bench.rounds)]
    yield from _race(engines, f"prefill {count} x {length}", prompts_of_turn, 1, requests[:count], None)


def run(bench: Bench) -> Iterator[Row]:
    model, adapters = _save_adapters(bench)
    requests = [adapters[index % NUM_ADAPTERS] for index in range(NUM_SEQUENCES)]
    for backend in bench.backends:
        open_llm = partial(bench.open_llm, backend, kv_tokens=2**14)
        with open_llm() as plain, open_llm(enable_lora=True) as with_lora:
            yield from _speeds(bench, Engines(plain, with_lora), requests)
            if not bench.on_gpu:  # in 16 bits, PEFT's own rounding is larger than the tolerance
                yield _against_peft(bench, with_lora, model, requests)
