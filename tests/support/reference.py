"""The independent reference: an uncached, unbatched forward pass in transformers."""

import gc
from functools import lru_cache
from pathlib import Path

import numpy as np
import pytest

from support.four_bit import TWIN

TOLERANCE = 1e-3  # for float32; the `open_float32` fixture replaces it when it has to open a model in float16


@lru_cache(maxsize=4)
def _load(model, dtype, device):
    import torch
    import transformers

    model = Path(model, TWIN) if Path(model, TWIN).is_dir() else model
    # Only the eager attention of transformers applies a soft cap.
    config = transformers.AutoConfig.from_pretrained(model)
    is_capped = getattr(config, "attn_logit_softcapping", None)
    options = {"dtype": getattr(torch, dtype), "attn_implementation": "eager" if is_capped else None}
    is_wrapped = hasattr(config, "text_config")
    kind = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
    return kind.from_pretrained(model, **options).to(device).eval()


def forget_models():
    _load.cache_clear()
    gc.collect()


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


def half_tolerance(model, dtype):
    """Twice the largest error that transformers itself makes in `dtype`."""
    ids = random_ids(200)
    return 2 * np.abs(reference(model, ids, dtype=dtype) - reference(model, ids)).max()


def assert_as_close_as_transformers(llm, model, dtype):
    """By medians, since a near tie between two experts may go either way."""
    ids = random_ids(60)
    exact = reference(model, ids[:-1])
    ours = llm.score(ids, full=True).distribution
    theirs = reference(model, ids[:-1], dtype=dtype)
    assert np.median(np.abs(ours - exact)) <= 1.25 * np.median(np.abs(theirs - exact))


def assert_position(position, token, row, top, tolerance):
    """`position` holds the top alternatives of `row` in order, then `token` if it is not among them."""
    ids, entries = list(position), list(position.values())
    assert token in position and len(ids) == top + (token not in ids[:top])
    assert [entry.logprob for entry in entries] == pytest.approx(row[ids], abs=tolerance)
    assert row[ids[:top]] == pytest.approx(-np.sort(-row)[:top], abs=2 * tolerance)
    for at, entry in position.items():
        assert (row > row[at] + 2 * tolerance).sum() < entry.rank <= (row > row[at] - 2 * tolerance).sum()


def assert_matches(model, result, *, top=None, prompt_top=None, tolerance=None):
    """Every logprob in a `RequestOutput` is the reference's, at the right token."""
    tolerance = tolerance or TOLERANCE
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


def assert_score(
    model, score, *, top_logprobs=0, token_ids=None, entropy=False, full=False, temperature=1.0, tolerance=None
):
    """Every field of a `Score` is the reference's if it was asked for, and None if not."""
    tolerance = tolerance or TOLERANCE
    rows = reference(model, score.context_token_ids + score.token_ids, temperature)[
        len(score.context_token_ids) - 1 : -1
    ]
    own = rows[np.arange(len(rows)), score.token_ids]
    expected = {
        "logprobs": own,
        "mean": own.mean(),
        "top_logprobs": -np.sort(-rows)[:, :top_logprobs] if top_logprobs else None,
        "selected_logprobs": None if token_ids is None else np.take_along_axis(rows, np.atleast_2d(token_ids), 1),
        "entropy": -(np.exp(rows) * rows).sum(axis=1) if entropy else None,
        "distribution": rows if full else None,
    }
    for name, value in expected.items():
        if value is None:
            assert getattr(score, name) is None
        else:
            assert np.shape(getattr(score, name)) == np.shape(value)
            np.testing.assert_allclose(getattr(score, name), value, atol=tolerance, rtol=0, err_msg=name)
    if top_logprobs:
        np.testing.assert_allclose(np.take_along_axis(rows, score.top_token_ids, 1), score.top_logprobs, atol=tolerance)
    assert ((rows > own[:, None] + 2 * tolerance).sum(axis=1) < score.ranks).all()
    assert (score.ranks <= (rows > own[:, None] - 2 * tolerance).sum(axis=1)).all()
    assert score.sum == pytest.approx(own.sum(), abs=tolerance * len(own))
    assert score.perplexity == pytest.approx(np.exp(-own.mean()), rel=2 * tolerance)
    assert score.is_greedy == (score.ranks.max() == 1) and len(score.tokens) == len(own)
