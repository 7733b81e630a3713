"""The server's CPU time to write a distillation teacher's answer, which has 100 logprobs at each of 2,000 positions."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare
from logitrt.api.outputs import RequestOutput
from logitrt.api.server.protocol.generation import CompletionRequest
from logitrt.api.server.serving.completion import CompletionResponse, prepare_completion
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.settings import ServerSettings

NUM_TOKENS = 2000
NUM_TOP = 100
SECONDS_ALLOWED = 0.3


async def _from_arrays(model: ServedModel, request: CompletionRequest, result: RequestOutput) -> int:
    response = await CompletionResponse(model, request, [result], frozenset()).reply()
    return sum([len(chunk) async for chunk in response.body_iterator])


def _from_objects(result: RequestOutput) -> str:
    """The plain way, with a dict for each entry."""
    positions = [
        position
        and {
            token: {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token, entry in position.items()
        }
        for position in result.prompt_logprobs
    ]
    return json.dumps(positions, ensure_ascii=False)


def _cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def run(bench: Bench) -> Iterator[Row]:
    with bench.open_llm() as llm:
        model = ServedModel(llm.engine, ServerSettings(served_model_names=("teacher",)))
        (ids,) = bench.random_ids([min(bench.sized(NUM_TOKENS), llm.max_seq_len)], seed=0)
        request = CompletionRequest(prompt=ids, max_tokens=1, prompt_logprobs=NUM_TOP)
        (result,) = prepare_completion(model, request).run()

    ours = []
    theirs = []
    for _ in range(bench.rounds + 1):
        ours.append(_cpu_seconds(lambda: asyncio.run(_from_arrays(model, request, result))))
        theirs.append(_cpu_seconds(partial(_from_objects, result)))
    work = f"Write {len(ids):,} x {NUM_TOP} prompt logprobs"
    amount = (len(ids) * NUM_TOP, "entries")
    allowed = SECONDS_ALLOWED * len(ids) / NUM_TOKENS
    yield compare(work, ours[1:], f"{allowed:g} s of CPU time", [allowed], amount, 1.0, f"at best {min(ours):.3f} s")
    yield compare(work, ours[1:], "a dict for each entry", theirs[1:], amount, None)
