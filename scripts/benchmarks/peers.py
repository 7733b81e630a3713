"""Other engines, each as a function that generates greedily with the top five logprobs. Absent ones are skipped."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.bench import Bench
from benchmarks.llama_cpp import llama_cpp

TOP = 5
Generate = Callable[[list[list[int]], int], object]
_MEMORY_SHARE = 0.3


@contextmanager
def transformers_peer(bench: Bench, *, compiled: bool = False) -> Iterator[Generate]:
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "output_logits": True}
    if compiled:  # on a GPU, a static cache makes `generate` compile its step
        options["cache_implementation"] = "static"

    @torch.inference_mode()
    def generate(prompts: list[list[int]], tokens: int) -> None:
        longest = max(map(len, prompts))
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=bench.device)
        mask = torch.tensor([[0] * (longest - len(p)) + [1] * len(p) for p in prompts], device=bench.device)
        result = bench.peer.generate(
            ids, attention_mask=mask, max_new_tokens=tokens, return_dict_in_generate=True, **options
        )
        tops = [logits.float().log_softmax(-1).topk(TOP) for logits in result.logits]
        assert len([(top.values.tolist(), top.indices.tolist()) for top in tops]) == tokens

    yield generate


@contextmanager
def vllm_peer(bench: Bench) -> Iterator[Generate]:
    import vllm

    engine = vllm.LLM(
        str(bench.checkpoint), dtype=bench.dtype, gpu_memory_utilization=_MEMORY_SHARE, max_model_len=1024
    )
    params = partial(vllm.SamplingParams, temperature=0, ignore_eos=True, logprobs=TOP, detokenize=False)
    yield lambda prompts, n: engine.generate(
        [{"prompt_token_ids": p} for p in prompts], params(max_tokens=n), use_tqdm=False
    )


@contextmanager
def sglang_peer(bench: Bench) -> Iterator[Generate]:
    import sglang

    engine = sglang.Engine(
        model_path=str(bench.checkpoint), dtype=bench.dtype, mem_fraction_static=_MEMORY_SHARE, skip_tokenizer_init=True
    )
    generate, greedy = (
        partial(engine.generate, return_logprob=True, top_logprobs_num=TOP),
        {"temperature": 0, "ignore_eos": True},
    )
    try:
        yield lambda prompts, n: generate(input_ids=prompts, sampling_params=greedy | {"max_new_tokens": n})
    finally:
        engine.shutdown()


@contextmanager
def tensorrt_llm_peer(bench: Bench) -> Iterator[Generate]:
    from tensorrt_llm.llmapi import LLM, KvCacheConfig, SamplingParams

    cache = KvCacheConfig(free_gpu_memory_fraction=_MEMORY_SHARE)
    params = partial(SamplingParams, temperature=0, ignore_eos=True, logprobs=TOP, detokenize=False)
    with LLM(str(bench.checkpoint), dtype=bench.dtype, kv_cache_config=cache) as engine:
        yield lambda prompts, n: engine.generate(prompts, params(max_tokens=n), use_tqdm=False)


def installed(bench: Bench) -> dict[str, Callable[[Bench], AbstractContextManager[Generate]]]:
    peers = {"transformers": transformers_peer}
    if not bench.on_gpu:
        return peers | ({"llama.cpp": llama_cpp} if shutil.which("llama-server") and find_spec("gguf") else {})
    others = {"vllm": vllm_peer, "sglang": sglang_peer, "tensorrt_llm": tensorrt_llm_peer}
    peers["transformers, compiled"] = partial(transformers_peer, compiled=True)
    return peers | {name: peer for name, peer in others.items() if find_spec(name)}
