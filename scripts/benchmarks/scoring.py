"""Groups of sequences that share a prefix, scoring only the part that differs."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.bench import Bench
from benchmarks.measure import Row, compare, race

GROUP_SIZE = 100
PLAIN = "transformers"
BY_HAND = "transformers, prefix cached by hand"


class Workload(NamedTuple):
    prefix_tokens: int
    tail_tokens: int
    num_groups: int
    # The peers' rates do not depend on the amount of work, so they do only a part, and their time is scaled up.
    num_peer_groups: int
    num_plain_tails: int  # of each group, for the peer that shares nothing


GPU_WORKLOAD = Workload(prefix_tokens=512, tail_tokens=16, num_groups=1000, num_peer_groups=20, num_plain_tails=100)
CPU_WORKLOAD = Workload(prefix_tokens=256, tail_tokens=8, num_groups=2, num_peer_groups=2, num_plain_tails=10)


class Group(NamedTuple):
    prefix: list[int]
    tails: list[list[int]]


class Round:
    """One round's groups. logitrt gets their sequences shuffled, and must find the shared prefixes itself."""

    def __init__(self, bench: Bench, workload: Workload, number: int) -> None:
        lengths = [workload.prefix_tokens] + [workload.tail_tokens] * GROUP_SIZE
        groups = []
        for index in range(workload.num_groups):
            prefix, *tails = bench.random_ids(lengths, seed=workload.num_groups * number + index)
            groups.append(Group(prefix, tails))
        self.peer_groups = groups[: workload.num_peer_groups]
        self.pairs = [(group.prefix, tail) for group in groups for tail in group.tails]
        self.order = np.random.default_rng(number).permutation(len(self.pairs))


def _sums(logits: torch.Tensor, targets: torch.Tensor) -> list[float]:
    logprobs = logits.float().log_softmax(-1)
    return logprobs.gather(-1, targets[..., None]).sum(dim=(1, 2)).tolist()


@torch.inference_mode()
def plain(bench: Bench, prefix: list[int], tails: list[list[int]]) -> list[float]:
    ids = torch.tensor([prefix + tail for tail in tails], device=bench.device)
    tail_tokens = len(tails[0])
    logits = bench.peer(ids[:, :-1], logits_to_keep=tail_tokens, use_cache=False).logits
    return _sums(logits, ids[:, -tail_tokens:])


@torch.inference_mode()
def cached_by_hand(bench: Bench, prefix: list[int], tails: list[list[int]]) -> list[float]:
    ids = torch.tensor(tails, device=bench.device)
    shared = bench.peer(torch.tensor([prefix], device=bench.device), logits_to_keep=1)
    shared.past_key_values.batch_repeat_interleave(len(tails))
    first_logits = shared.logits.expand(len(tails), -1, -1)
    later_logits = bench.peer(ids[:, :-1], cache=shared.past_key_values).logits
    return _sums(torch.cat([first_logits, later_logits], dim=1), ids)


def against(bench: Bench, workload: Workload, targets: Mapping[str, float]) -> Iterator[Row]:
    """`targets` names the peers to run: PLAIN, and perhaps BY_HAND."""
    rounds = [Round(bench, workload, number) for number in range(bench.rounds + 1)]
    num_plain = workload.num_plain_tails
    sums: dict[str, list[float]] = {}  # of the sequences that all score: the first tails of the first group

    with bench.open_llm() as llm:

        def run_ours(number: int) -> None:
            pairs = rounds[number].pairs
            order = rounds[number].order
            prefixes = [pairs[index][0] for index in order]
            tails = [pairs[index][1] for index in order]
            scores = llm.score(tails, context=prefixes, use_tqdm=False)
            shuffled_sums = np.array([score.sum for score in scores])
            sums["ours"] = shuffled_sums[np.argsort(order)[:num_plain]].tolist()

        def run_by_hand(number: int) -> None:
            results = [cached_by_hand(bench, prefix, tails) for prefix, tails in rounds[number].peer_groups]
            sums[BY_HAND] = results[0][:num_plain]

        def run_plain(number: int) -> None:
            results = [plain(bench, prefix, tails[:num_plain]) for prefix, tails in rounds[number].peer_groups]
            sums[PLAIN] = results[0]

        peers = {PLAIN: run_plain, BY_HAND: run_by_hand}
        seconds = race({"ours": run_ours} | {peer: peers[peer] for peer in targets}, bench.rounds)
    for values in sums.values():
        np.testing.assert_allclose(values, sums[PLAIN], rtol=0.02 if bench.on_gpu else 1e-4)

    num_sequences = workload.num_groups * GROUP_SIZE
    for peer, target in targets.items():
        num_timed = workload.num_peer_groups * (num_plain if peer == PLAIN else GROUP_SIZE)
        yield compare(
            work=f"Score, groups of {GROUP_SIZE} x ({workload.prefix_tokens} shared + {workload.tail_tokens})",
            ours=seconds["ours"],
            peer=peer,
            theirs=[time * num_sequences / num_timed for time in seconds[peer]],
            amount=(num_sequences, "sequences"),
            target=target,
            note=f"the peer is timed on {num_timed:,} of the {num_sequences:,}" if num_timed < num_sequences else "",
        )


def run(bench: Bench) -> Iterator[Row]:
    if bench.on_gpu:
        return against(bench, GPU_WORKLOAD, {PLAIN: 20, BY_HAND: 5})
    return against(bench, CPU_WORKLOAD, {PLAIN: 15, BY_HAND: 1.2})
