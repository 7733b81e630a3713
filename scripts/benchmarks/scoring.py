"""Groups of sequences that share a prefix, scoring only the part that differs."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race

GROUP = 100


def _sums(logits: torch.Tensor, targets: torch.Tensor) -> list[float]:
    return logits.float().log_softmax(-1).gather(-1, targets[..., None]).sum(dim=(1, 2)).tolist()


@torch.inference_mode()
def plain(bench: Bench, prefix: list[int], tails: list[list[int]]) -> list[float]:
    ids, own = torch.tensor([prefix + tail for tail in tails], device=bench.device), len(tails[0])
    return _sums(bench.peer(ids[:, :-1], logits_to_keep=own, use_cache=False).logits, ids[:, -own:])


@torch.inference_mode()
def cached_by_hand(bench: Bench, prefix: list[int], tails: list[list[int]]) -> list[float]:
    ids = torch.tensor(tails, device=bench.device)
    shared = bench.peer(torch.tensor([prefix], device=bench.device), logits_to_keep=1)
    shared.past_key_values.batch_repeat_interleave(len(tails))
    own = bench.peer(ids[:, :-1], cache=shared.past_key_values).logits
    return _sums(torch.cat([shared.logits.expand(len(tails), -1, -1), own], dim=1), ids)


def run(bench: Bench) -> Iterator[Row]:
    shared, own, count = (512, 16, 1000) if bench.on_gpu else (256, 8, 2)
    # The peers' rates do not depend on how many groups there are, so they run a part and their time is scaled.
    peer_groups, plain_rows = (20, GROUP) if bench.on_gpu else (count, 10)
    rounds = []
    for number in range(bench.rounds + 1):
        groups = [bench.random_ids([shared] + [own] * GROUP, count * number + index) for index in range(count)]
        pairs = [(group[0], tail) for group in groups for tail in group[1:]]
        rounds.append((groups[:peer_groups], pairs, np.random.default_rng(number).permutation(len(pairs))))
    sums: dict[str, list[float]] = {}

    with bench.open_llm() as llm:

        def ours(number: int) -> None:
            _, pairs, order = rounds[number]
            scores = llm.score([pairs[i][1] for i in order], context=[pairs[i][0] for i in order], use_tqdm=False)
            sums["ours"] = np.array([score.sum for score in scores])[np.argsort(order)[:plain_rows]].tolist()

        def by_hand(number: int) -> None:
            sums["by hand"] = [cached_by_hand(bench, g[0], g[1:]) for g in rounds[number][0]][0][:plain_rows]  # noqa: RUF015

        def plainly(number: int) -> None:
            sums["plain"] = [plain(bench, g[0], g[1 : 1 + plain_rows]) for g in rounds[number][0]][0]  # noqa: RUF015

        seconds = race({"ours": ours, "by hand": by_hand, "plain": plainly}, bench.rounds)
    for values in sums.values():  # all three did the same work
        np.testing.assert_allclose(values, sums["plain"], rtol=0.02 if bench.on_gpu else 1e-4)
    work, amount = f"Score, groups of {GROUP} x ({shared} shared + {own})", (count * GROUP, "sequences")
    for name, peer, rows, target in (
        ("plain", "transformers", plain_rows, 20 if bench.on_gpu else 15),
        ("by hand", "transformers, prefix cached by hand", GROUP, 5 if bench.on_gpu else 1.2),
    ):
        scaled = [time * amount[0] / (peer_groups * rows) for time in seconds[name]]
        yield compare(work, seconds["ours"], peer, scaled, amount, target)
