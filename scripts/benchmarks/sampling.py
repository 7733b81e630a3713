"""What top-p and a JSON schema cost over greedy decoding, and how long new weights take."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race
from logitrt import GuidedDecodingParams, SamplingParams

_PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 20}  # too long to finish, so every token is guided


def run(bench: Bench) -> Iterator[Row]:
    tokens = bench.sized(128 if bench.on_gpu else 48)
    greedy = SamplingParams(max_tokens=tokens, ignore_eos=True)
    kinds = {
        "greedy": greedy,
        "top_p=0.9": replace(greedy, top_p=0.9, seed=0),
        "a JSON schema": replace(greedy, guided_decoding=GuidedDecodingParams(json=SCHEMA)),
    }
    with bench.open_llm(kv_tokens=2**15) as llm:
        for count in (1, 64 if bench.on_gpu else 16):

            def generate(name: str, number: int, count: int = count) -> None:
                seed = 1000 * count + 10 * number + list(kinds).index(name)
                llm.generate(bench.random_ids([8] * count, seed), kinds[name], use_tqdm=False)

            seconds = race({name: lambda n, name=name: generate(name, n) for name in kinds}, bench.rounds)
            for name, most in (("top_p=0.9", 1.05), ("a JSON schema", 1.10)):
                work = f"{llm.backend}: {name}, {count} prompt{'s' * (count > 1)}"
                yield compare(work, seconds[name], "greedy", seconds["greedy"], (count * tokens, "tokens"), 1 / most)
        weights = bench.peer.state_dict()
        seconds = race({"ours": lambda _: llm.update_weights(weights)}, bench.rounds)
        yield compare(
            f"{llm.backend}: update_weights, from torch",
            seconds["ours"],
            "one second",
            [1],
            None,
            1 if bench.on_gpu else None,
        )
