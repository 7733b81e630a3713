"""`peft=` and `lora_local_path=`, against lm-eval's `hf` model with PEFT."""

import numpy as np
import pytest

from logitrt.api.lm_eval import LogitrtLM
from support.adapters import save_adapter
from support.lm_eval_requests import generate, open_hf, requests
from support.marks import long_except


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return str(save_adapter(tiny(), tmp_path_factory.mktemp("adapter"), r=20))


@pytest.mark.parametrize("name", long_except(["peft", "lora_local_path"], "peft"))
def test_results_are_those_of_hf(open_lm, tiny, adapter, name, monkeypatch):
    # With `peft`, `hf` cuts the embedding's padding rows, which the model gives some probability.
    monkeypatch.setattr("transformers.PreTrainedModel.resize_token_embeddings", lambda *_: None)
    theirs = open_hf(tiny(), peft=adapter, max_length=8)
    ours = open_lm(tiny(), max_length=8, max_lora_rank=16, **{name: adapter})
    pairs = requests(("The capital", " of"), ("A river", " is"))
    texts = requests(("The river is wide, and the capital lies on it.",))
    np.testing.assert_allclose(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), atol=1e-3)
    np.testing.assert_allclose(ours.loglikelihood_rolling(texts), theirs.loglikelihood_rolling(texts), atol=1e-3)
    assert generate(ours, "The", max_gen_toks=4) == generate(theirs, "The", max_gen_toks=4)
    assert ours.get_model_info()["peft_sha"] == ""


def test_refusals(llm, adapter):
    with pytest.raises(ValueError, match="enable_lora"):
        LogitrtLM(llm, peft=adapter)
    with pytest.raises(ValueError, match="give only one"):
        LogitrtLM(llm, peft=adapter, lora_local_path=adapter)
