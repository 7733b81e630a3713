"""Random requests for the scheduler's property tests."""

from itertools import chain, groupby

import numpy as np

from logitrt.plugins.images import NEWLINE
from logitrt.plugins.logprobs.records import Full, LogprobSpec, SamplingSpec
from logitrt.plugins.sampling.logits_processors import pack_logits_processors
from logitrt.runtime.backends.base import Pace
from logitrt.runtime.kv_cache.logprob_cache import STORED_TOP
from logitrt.runtime.messages import Grammar, PromptImage
from support.fake_executor import (
    POISON,
    VOCAB,
    fake_adapter,
    fake_image,
)
from support.scheduler import Harness


def random_tokens(harness, rng, longest):
    """They grow from earlier prompts and outputs, over few tokens, so that they share and branch everywhere."""
    stem = []
    if harness.requests and rng.random() < 0.8:
        parent = harness.requests[rng.integers(len(harness.requests))]
        if pairs := harness.pairs.get(parent.id):
            stem = list(chain(*pairs[rng.integers(len(pairs))]))
        else:
            stem = [*parent.prompt, *(np.frombuffer(record, np.int32)[0] for record in harness.samples[parent.id])]
        stem = stem[: rng.integers(len(stem) + 3)]
    tail = rng.integers(0, 3, rng.choice([0, 1, 3, 12])).tolist() + [POISON] * (rng.random() < 0.02)
    return (stem + tail)[:longest] or [0]


def random_logprob_spec(rng, selected=0):
    unusual = [{}, {}, {}, {"temperature": 0.5}, {"full": Full.LOGITS}][rng.integers(5)]
    return LogprobSpec(top=int(rng.choice([0, 1, 5, STORED_TOP + 1])), selected=selected, **unusual)


def random_extra_keys(rng):
    """Mostly none. The others stand at few places and have few values, so that they are often equal."""
    if rng.random() < 0.7:
        return None
    return {position: int(rng.integers(2)) for position in (0, 2, 9) if rng.random() < 0.5}


# For each way of laying images out: the longest span, and each image with the offsets of its placeholders.
IMAGE_KINDS = {
    "tiles": (
        0,
        [
            (fake_image(1, [0, 0, 1, 2, NEWLINE, 1, 2, NEWLINE]), range(8)),
            (fake_image(2, [0, 0, 1, 1, 2, 3, 4, 5]), (0, 1, 3, 4, 5, 6, 7, 8)),
        ],
    ),
    "spans": (
        5,
        [
            (fake_image(1, [0] * 5), range(5)),
            (fake_image(2, [0] * 5), range(5)),
            (fake_image(3, [0, 0, 0, 0, 1, 1, 1, 1]), (0, 1, 2, 3, 5, 6, 7, 8)),
        ],
    ),
    "grids": (
        0,
        [(fake_image(1 + rows, [0] * 6, (rows, 6 // rows)), range(6)) for rows in (1, 2, 3)],
    ),
}


def random_images(rng, choices, length):
    """They stand at few places, so that equal and different ones meet behind the same tokens."""
    images = []
    for start in (int(rng.choice([0, 2, 2])), 11):
        image, offsets = choices[rng.integers(len(choices))]
        if start + offsets[-1] < length and rng.random() < 0.8:
            images.append(PromptImage(image, start + np.array(offsets)))
    return images


def random_adapter(harness, rng):
    """There are more of them than slots. Each is a new object, since only its digest says which it is."""
    if not harness.executor.limits.max_loras or rng.random() < 0.25:
        return None
    return fake_adapter(rng.integers(1, 5))


def add_random_scoring(harness, rng, longest, images):
    pairs = []
    for _ in range(rng.integers(1, 3)):
        tokens = [*random_tokens(harness, rng, longest), 1]
        cut = int(rng.integers(1, len(tokens)))
        for _ in range(rng.choice([1, 4])):
            own = tokens[cut : rng.integers(cut, len(tokens) + 1)] + rng.integers(0, 2, rng.integers(1, 5)).tolist()
            pairs.append((tokens[:cut], own[: longest + 1 - cut]))
    selected = int(rng.choice([0, 0, 0, 2]))
    shape = (selected,) if not selected or rng.random() < 0.5 else (sum(len(own) for _, own in pairs), selected)
    num_kept = rng.choice([0, 3, 99], len(pairs)).tolist() if rng.random() < 0.4 else None
    extra_keys = [random_extra_keys(rng) for _ in groupby(context for context, _ in pairs)]
    groups = groupby(pairs, key=lambda pair: pair[0])
    shortest = [min(len(context) + len(own) for context, own in group) for _, group in groups]
    harness.score(
        pairs,
        random_logprob_spec(rng, selected),
        rng.integers(0, VOCAB, shape),
        extra_keys,
        [None, -3][rng.integers(2)],
        num_kept=num_kept,
        images=[random_images(rng, images, length) for length in shortest] if images else None,
        adapter=random_adapter(harness, rng),
    )


def add_random_request(harness, rng, longest, images):
    if rng.random() < 0.35:
        add_random_scoring(harness, rng, longest, images)
        return
    prompt = random_tokens(harness, rng, longest)
    processing = rng.choice(["none", "none", "processors", "grammar"])
    harness.add(
        prompt,
        max_tokens=min(int(rng.choice([0, 1, 4, 20])), longest - len(prompt) + 1),
        stop_ids=frozenset(rng.integers(0, VOCAB, rng.integers(3)).tolist()),
        sampling_spec=SamplingSpec(float(rng.integers(2)), stream=int(rng.integers(3))),
        logprob_spec=LogprobSpec(top=int(rng.integers(3)), processed_top=int(rng.integers(-1, 2))),
        first_logprob_spec=LogprobSpec(top=4) if rng.random() < 0.3 else None,
        prompt_logprob_spec=random_logprob_spec(rng) if rng.random() < 0.5 else None,
        processors=None
        if processing == "none"
        else pack_logits_processors(len(prompt), (1.5, 0.5, 0.2), bad=[[0, 1], [POISON]]),
        grammar=Grammar("regex", "", frozenset()) if processing == "grammar" else None,
        extra_keys=random_extra_keys(rng),
        group_id=[None, -1, -1, -2][rng.integers(4)],
        images=random_images(rng, images, len(prompt)) if images else (),
        adapter=random_adapter(harness, rng),
    )


def random_harness(seed, rng, span, loras=0, states=0, window=0):
    """`span` is the most positions that must share a step. A window pool is as small as may be, or a little larger."""
    pool = int(rng.choice([9, 20, 45, 500]))
    batch, budget = int(rng.choice([1, 3, 8])), int(rng.choice([1, 4, 11, 64]))
    budget = max(budget, span)
    return Harness(
        batch=batch,
        budget=budget,
        pool=pool,
        depth=1 + seed % 2,
        reuse=seed % 5 > 0,
        pace=Pace(prefill_tokens=1 + seed % 7, doubling_position=20) if seed % 3 == 0 else None,
        bidirectional=span > 0,
        patch_cost=[0, 1, 3, 99][seed // 2 % 4],
        loras=loras,
        states=states,
        window=window,
        window_pool=window + budget + int(rng.choice([0, 0, 5, 30])) if window else 0,
    )
