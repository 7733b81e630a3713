"""A router's choice of experts in float64 NumPy, for the check at load."""

from typing import NamedTuple

import numpy as np

from logitrt.build.model.layer_spec import RouterSpec
from logitrt.utils.arrays import Array


class ReferenceRouting(NamedTuple):
    is_chosen: Array  # [rows, experts]
    weights: Array  # the same shape; only those of the chosen experts count
    margins: Array  # [rows]: by how much the last chosen expert, or group, beat the best of the others


def _best(ranks: Array, count: int) -> tuple[Array, Array]:
    """Which of each row's columns are its `count` best, and the margin by which they are."""
    ranked = np.pad(-np.sort(-ranks, axis=1), ((0, 0), (0, 1)), constant_values=-np.inf)
    return ranks >= ranked[:, count - 1, None], ranked[:, count - 1] - ranked[:, count]


def route(router: RouterSpec, logits: Array, selection_bias: Array | None, scales: Array | None) -> ReferenceRouting:
    logits = logits * router.logit_scale
    if router.scoring == "sigmoid":
        scores = 1 / (1 + np.exp(-logits))
    else:
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)

    ranks = scores if selection_bias is None else scores + selection_bias
    group_margins = np.full(len(logits), np.inf)
    if router.num_groups > 1:
        groups = ranks.reshape(len(ranks), router.num_groups, -1)
        group_ranks = np.sort(groups, axis=2)[:, :, -2:].sum(axis=2)
        is_open, group_margins = _best(group_ranks, router.groups_per_token)
        ranks = np.where(is_open[:, :, None], groups, -np.inf).reshape(ranks.shape)
    elif selection_bias is None:
        ranks = logits  # the same order, and a margin in logits says best whether rounding could change it
    is_chosen, margins = _best(ranks, router.experts_per_token)

    if router.normalise:
        scores = scores / np.where(is_chosen, scores, 0).sum(axis=1, keepdims=True)
    weights = scores * router.scale * (1 if scales is None else scales)
    return ReferenceRouting(is_chosen, weights, np.minimum(margins, group_margins))
