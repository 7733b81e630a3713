"""The independent reference: an uncached, unbatched forward pass in transformers."""

from functools import lru_cache

import numpy as np
import pytest


@lru_cache(maxsize=4)
def _load(model, dtype, device):
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device).eval()


def reference_logits(model, ids, dtype="float32", device="cpu"):
    import torch

    with torch.no_grad():
        return (
            _load(str(model), dtype, device)(torch.tensor([list(ids)], device=device)).logits[0].double().cpu().numpy()
        )


def reference(model, ids, temperature=1.0, **options):
    """Row i holds the logprobs of the token after ids[i]."""
    from scipy.special import log_softmax

    return log_softmax(reference_logits(model, ids, **options) / temperature, axis=-1)


def random_ids(count, seed=0, vocab=411):
    return np.random.default_rng(seed).integers(3, vocab, count).tolist()


def assert_position(position, token, row, top, tolerance):
    """`position` holds the top alternatives of `row` in order, then `token` if it is not among them."""
    ids, entries = list(position), list(position.values())
    assert token in position and len(ids) == top + (token not in ids[:top])
    assert [entry.logprob for entry in entries] == pytest.approx(row[ids], abs=tolerance)
    assert row[ids[:top]] == pytest.approx(-np.sort(-row)[:top], abs=2 * tolerance)
    for at, entry in position.items():
        assert (row > row[at] + 2 * tolerance).sum() < entry.rank <= (row > row[at] - 2 * tolerance).sum()


def assert_matches(model, result, *, top=None, prompt_top=None, tolerance=1e-3):
    """Every logprob in a `RequestOutput` is the reference's, at the right token."""
    prompt = result.prompt_token_ids
    assert (result.prompt_logprobs is None) == (prompt_top is None)
    for output in result.outputs:
        ids = prompt + output.token_ids
        rows = reference(model, ids[:-1] if output.token_ids else ids)
        assert (output.logprobs is None) == (top is None)
        if top is not None:
            for offset, (position, token) in enumerate(zip(output.logprobs, output.token_ids, strict=True)):
                assert_position(position, token, rows[len(prompt) - 1 + offset], top, tolerance)
        if prompt_top is not None:
            assert result.prompt_logprobs[0] is None
            assert result.prompt_logprobs[1:] == output.prompt_logprobs[: len(prompt) - 1]
            scored = ids[1 : len(prompt) + 1]
            for index, (position, token) in enumerate(zip(output.prompt_logprobs, scored, strict=True)):
                assert_position(position, token, rows[index], prompt_top, tolerance)
