"""Each method over the tokenizers with quirks: against `hf`, or against transformers where `hf` is wrong."""

import numpy as np
import pytest
from lm_eval.api.model import CachingLM
from tokenizers.processors import TemplateProcessing

from logitrt.api.lm_eval import LogitrtLM, base, generating, scoring
from support.checkpoints import TEXT, sentencepiece_tokenizer
from support.lm_eval_requests import generate, open_hf, requests
from support.reference import TOLERANCE, reference

BOS, EOS = 1, 2
MAX_LENGTH = 40


@pytest.fixture(scope="module")
def folder(quirky):
    return quirky.folder


@pytest.fixture(scope="module")
def ours(quirky):
    return LogitrtLM(quirky.llm, max_length=MAX_LENGTH)


@pytest.fixture(scope="module")
def hf(folder):
    """With its tokenizer's appended EOS taken off, which `hf` would score or generate after."""
    model = open_hf(folder, max_length=MAX_LENGTH)
    ids = model.tokenizer.encode("a")
    if ids[-1] == EOS:
        template = "<s> $A" if ids[0] == BOS else "$A"
        model.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=[("<s>", BOS)])
    return model


def logprob(folder, context, scored):
    rows = reference(folder, context + scored)[len(context) - 1 : -1]
    return rows[np.arange(len(scored)), scored].sum()


def test_loglikelihood_equals_hf(ours, hf):
    chat = hf.apply_chat_template([{"role": "user", "content": "Is water wet?"}])
    pairs = requests(
        ("The capital of France is", " Paris"),
        ("I saw ", "rain"),
        ("Is water wet?\n", "Yes"),
        ("", "Paris is"),
        ("", "<s>Paris is"),
        ("<s>The capital", " of Italy"),
        ("Yes<think>", "</think> caf\u00e9 cafe\u0301"),
        (chat, " Yes"),
        (TEXT * 9, " Yes"),
    )
    np.testing.assert_allclose(ours.loglikelihood(pairs), hf.loglikelihood(pairs), atol=TOLERANCE)


def test_a_token_that_spans_the_join_is_scored(ours, hf, folder):
    """`hf` takes the whole text's tokens from the context's count on, and so never scores "al"."""
    before, whole = hf.tok_encode("The"), hf.tok_encode("The capital of")
    assert len(hf.tok_encode("The capit")) >= len(hf.tok_encode("The capital"))
    ((total, _),) = ours.loglikelihood(requests(("The capit", "al of")))
    assert total == pytest.approx(logprob(folder, before, whole[len(before) :]), abs=TOLERANCE)


def test_a_context_of_whitespace_counts_as_none(ours, hf):
    expected = hf.loglikelihood(requests(("", "\n Paris")))
    np.testing.assert_allclose(ours.loglikelihood(requests(("\n ", "Paris"))), expected, atol=TOLERANCE)


def test_rolling_has_one_bos_and_never_scores_it(ours, hf, folder, monkeypatch):
    short = "The capital of France is Paris"
    ids = hf.tok_encode(short, add_special_tokens=False)
    monkeypatch.setattr(hf, "add_bos_token", False)  # or it would score the tokenizer's BOS, after a second one
    (windowed,) = hf.loglikelihood_rolling(requests((TEXT * 2,)))
    totals = ours.loglikelihood_rolling(requests((short,), ("",), (TEXT * 2,), ("<s>",)))
    assert totals == pytest.approx([logprob(folder, [BOS], ids), 0, windowed, 0], abs=3e-3)

    _, *after_bos = hf.tok_encode("<s>" + short, add_special_tokens=False)
    (total,) = ours.loglikelihood_rolling(requests(("<s>" + short,)))
    assert total == pytest.approx(logprob(folder, [BOS], after_bos), abs=TOLERANCE)


def test_generation_equals_hf(ours, hf):
    for prompt, settings in (
        ("The capital of France is", {"until": []}),
        ("<s>Is water", {"until": ["e", "\n"]}),
        (TEXT * 2, {"repetition_penalty": 3.0}),
    ):
        assert generate(ours, prompt, max_gen_toks=8, **settings) == generate(hf, prompt, max_gen_toks=8, **settings)


def test_an_empty_prompt_generates_from_bos(ours, hf):
    assert generate(ours, "", max_gen_toks=4) == generate(hf, "<s>", max_gen_toks=4)


def test_encoding_decoding_and_templates_equal_hf(ours, hf):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    texts = ["Paris", "<s>Paris", " a<|turn|> b</s>"]
    for asks in (True, False):
        texts.append(hf.apply_chat_template(chat, asks))
        assert ours.apply_chat_template(chat, asks) == texts[-1]
    assert ours.tok_encode(texts) == [hf.tok_encode(text) for text in texts]
    for text in texts:
        for options in ({"add_special_tokens": False}, {"left_truncate_len": 2}):
            assert ours.tok_encode(text, **options) == hf.tok_encode(text, **options)
        for skips in (True, False):
            assert ours.tok_decode(hf.tok_encode(text), skips) == hf.tok_decode(hf.tok_encode(text), skips)
    for name in ("eot_token_id", "prefix_token_id", "max_gen_toks", "max_length"):
        assert getattr(ours, name) == getattr(hf, name)
    assert ours.chat_template(True) == hf.chat_template(True)


@pytest.mark.parametrize("adds", [True, False])
def test_add_bos_token_decides_whatever_the_tokenizer_does(ours, folder, adds):
    model = LogitrtLM(ours.llm, add_bos_token=adds)
    bare = model.tokenizer.encode("The capital", add_special_tokens=False)
    context = [BOS, *bare] if adds else bare
    assert model.tok_encode("The capital") == context
    assert model.tok_encode("<s>The capital").count(BOS) == 1
    scored = model.tokenizer.encode("The capital of", add_special_tokens=False)[len(bare) :]
    ((total, _),) = model.loglikelihood(requests(("The capital", " of")))
    assert total == pytest.approx(logprob(folder, context, scored), abs=TOLERANCE)


def test_prefix_token_id_stands_before_a_text_without_context(ours, folder):
    model = LogitrtLM(ours.llm, prefix_token_id=EOS)
    expected = logprob(folder, [EOS], model.tokenizer.encode("Paris is", add_special_tokens=False))
    assert model.loglikelihood(requests(("", "Paris is")))[0][0] == pytest.approx(expected, abs=TOLERANCE)
    assert model.loglikelihood_rolling(requests(("Paris is",))) == pytest.approx([expected], abs=TOLERANCE)


def test_prefix_token_id_stands_before_a_token_that_takes_up_the_context(llm, tiny):
    model = LogitrtLM(llm, prefix_token_id=EOS)
    expected = logprob(tiny(), [EOS], model.tokenizer.encode("The capital"))
    assert model.loglikelihood(requests(("Th", "e capital")))[0][0] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("loglikelihood", (" of",)), ("loglikelihood_rolling", ()), ("generate_until", ({"max_gen_toks": 2},))],
)
def test_an_interrupted_run_keeps_its_results_in_the_cache(open_lm, tiny, tmp_path, monkeypatch, method, arguments):
    model = open_lm(tiny(tokenizer=sentencepiece_tokenizer))
    work = requests(*((text, *arguments) for text in ("The capital", "A river", "I saw")))
    expected = getattr(model, method)(work)

    def interrupt(_):
        if len(cached.dbdict):
            raise KeyboardInterrupt

    cached = CachingLM(model, str(tmp_path / "cache.db"))
    monkeypatch.setattr(base, "_CACHED_BATCH_SIZE", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for module in (scoring, generating):
            patch.setattr(module, "use_tqdm", interrupt)
        getattr(cached, method)(work)
    assert len(cached.dbdict) == 2
    resumed = getattr(cached, method)(work)
    assert resumed == expected if method == "generate_until" else np.allclose(resumed, expected, atol=1e-4)
    assert len(cached.dbdict) == 3  # so the keys are lm-eval's own
    cached.dbdict.close()
