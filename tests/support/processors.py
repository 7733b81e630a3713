"""The distribution to draw from, by transformers' logits processors in float64."""

import numpy as np
from scipy.special import log_softmax

_EACH = {
    "temperature": 0.7,
    "top_k": 9,
    "top_p": 0.8,
    "min_p": 0.05,
    "repetition_penalty": 1.7,
    "presence_penalty": 0.9,
    "frequency_penalty": -0.4,
    "logit_bias": {7: -9.5, 11: 6.0, 300: 4.0, 5: -np.inf},
    "min_tokens": 6,
}
SETTINGS = {name: {name: value} for name, value in _EACH.items()} | {
    "all": _EACH | {"temperature": 2.0, "top_k": 30},
    "penalties": {name: _EACH[name] for name in _EACH if "penalty" in name or "bias" in name},
    "greedy": _EACH | {"temperature": 0.0, "min_tokens": 5},
}


def processed_by_transformers(logits, prompt, drawn, settings, bad=(), allowed=None, end_id=2):
    import torch
    import transformers as t

    ids, scores = torch.tensor([[*prompt, *drawn]]), torch.tensor(logits[None], dtype=torch.float64)
    if bias := settings.get("logit_bias"):
        scores = t.SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()})(ids, scores)
    scores = t.RepetitionPenaltyLogitsProcessor(float(settings.get("repetition_penalty", 1)))(ids, scores)
    # transformers has neither of these two, so they are as OpenAI's documentation gives them.
    counts = torch.tensor(np.bincount(np.array(drawn, int), minlength=len(logits)), dtype=torch.float64)
    scores = (
        scores - counts * settings.get("frequency_penalty", 0) - counts.sign() * settings.get("presence_penalty", 0)
    )
    steps = [t.MinNewTokensLengthLogitsProcessor(len(prompt), settings.get("min_tokens", 0), end_id)]
    if bad:
        steps.append(t.NoBadWordsLogitsProcessor([list(run) for run in bad]))
    if allowed is not None:
        steps.append(t.SuppressTokensLogitsProcessor(np.flatnonzero(~allowed).tolist() or [-1]))
    temperature = float(settings.get("temperature", 1))
    steps.append(t.TemperatureLogitsWarper(temperature) if temperature else t.TopKLogitsWarper(1))
    warpers = {"top_k": t.TopKLogitsWarper, "top_p": t.TopPLogitsWarper, "min_p": t.MinPLogitsWarper}
    steps += [warper(settings[name]) for name, warper in warpers.items() if name in settings]
    return log_softmax(t.LogitsProcessorList(steps)(ids, scores)[0].numpy())
