"""Multimodal tasks, against lm-eval's `hf-multimodal` model, and against transformers where that has no method."""

import copy

import pytest
from lm_eval.api.instance import Instance

from logitrt.api.inputs.images.limits import MAX_BATCH_IMAGES
from logitrt.api.lm_eval.images import image_batches
from support.image_prompts import ImageReference, combined_processor
from support.marks import long_except
from support.vision_models import picture, save_vision_checkpoint

A = picture(seed=1)
B = picture(20, 44, seed=2)
SETTINGS = {"until": ["\n\n"], "max_gen_toks": 6, "do_sample": False}


@pytest.fixture(scope="module", params=long_except(["llava", "qwen2.5-vl", "qwen3-vl"], "qwen3-vl"))
def model(request, tmp_path_factory):
    return ImageReference(save_vision_checkpoint(tmp_path_factory.mktemp("model"), request.param))


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return ImageReference(save_vision_checkpoint(tmp_path_factory.mktemp("smolvlm"), "smolvlm"))


def generating(context, visual):
    return Instance("generate_until", {}, (context, dict(SETTINGS), {"visual": visual}), 0)


def scoring(context, continuation, visual):
    return Instance("loglikelihood", {}, (context, continuation, {"visual": visual}), 0)


@pytest.mark.parametrize(
    ("arguments", "as_chat"),
    [({}, False), ({}, True), ({"interleave": False, "image_max_side": 24}, True), ({"max_images": 1}, True)],
)
def test_generation_is_that_of_hf_multimodal(open_lm, model, arguments, as_chat, monkeypatch):
    from lm_eval.models.hf_vlms import HFMultimodalLM

    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", lambda *_, **__: combined_processor(model.folder))
    theirs = HFMultimodalLM(str(model.folder), device="cpu", dtype="float32", **arguments)
    ours = open_lm(model.folder, **arguments)
    cases = [("<image> The river", [A]), ("Is <image> like <image>? The", [B, A]), ("<image> The river", [B])]
    if as_chat:
        chats = [[{"role": "user", "content": text}] for text, _ in cases]
        prompts = list(map(ours.apply_chat_template, chats))
        assert prompts == list(map(theirs.apply_chat_template, copy.deepcopy(chats)))
        cases = [(prompt, images) for prompt, (_, images) in zip(prompts, cases, strict=True)]
    answers = ours.generate_until([generating(*case) for case in cases])
    assert answers == theirs.generate_until([generating(*case) for case in cases])
    assert answers[0] != answers[2]


def test_a_task_of_choices(open_lm, smolvlm):
    """One document has no image."""
    import datasets
    import lm_eval

    images = [A, None, B]
    questions = ["<image>The river", "The river", "<image>The river"]
    docs = datasets.Dataset.from_dict({"picture": images, "question": questions, "label": [0, 1, 0]})
    task = {
        "task": "pictures",
        "custom_dataset": lambda **_: {"test": docs.cast_column("picture", datasets.Image())},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_image": ["picture"],
        "doc_to_text": "question",
        "doc_to_choice": ["is wide", "was"],
        "doc_to_target": "label",
    }
    results = lm_eval.simple_evaluate(model=open_lm(smolvlm.folder), tasks=[task], bootstrap_iters=0)
    for sample, question, image in zip(results["samples"]["pictures"], questions, images, strict=True):
        own = [image] if image else []
        start = len(smolvlm.ids(question, own))
        for choice, (logprob, _) in zip(task["doc_to_choice"], sample["filtered_resps"], strict=True):
            ids = smolvlm.ids(f"{question} {choice}", own)
            expected = smolvlm.rows(ids, own)[range(start - 1, len(ids) - 1), ids[start:]].sum()
            assert logprob == pytest.approx(expected, abs=1e-3)


def test_the_cache_of_lm_eval_tells_images_apart(open_lm, smolvlm, tmp_path):
    from lm_eval.api.model import CachingLM

    lm = open_lm(smolvlm.folder)
    requests = [scoring("<image>The", " river", [image]) for image in (A, B)]
    cached = CachingLM(lm, str(tmp_path / "cache.db"))
    first, second = (cached.loglikelihood([request])[0] for request in requests)
    assert first != second
    assert cached.loglikelihood(requests) == [first, second]


def test_the_choices_of_an_image_stay_in_one_batch():
    images = [[object()] for _ in range(MAX_BATCH_IMAGES + 1)]
    requests = [scoring("<image>", choice, visual) for visual in images for choice in "abc"]
    assert list(map(len, image_batches(requests, range(len(requests))))) == [3 * MAX_BATCH_IMAGES, 3]


def test_refusals(open_lm, smolvlm, tiny):
    lm = open_lm(smolvlm.folder, max_length=20)
    with pytest.raises(ValueError, match="max_length is 20, and a prompt with images is never cut"):
        lm.generate_until([generating("<image>", [A])])
    with pytest.raises(ValueError, match="max_length is 20, and a prompt with images is never cut"):
        lm.loglikelihood([scoring("<image>", " a", A)])
    with pytest.raises(ValueError, match=r"document 7 of pictures, .* 2 images but 1 placeholder"):
        lm.loglikelihood([Instance("loglikelihood", {}, ("<image>", "a", {"visual": [A, B]}), 0, ("pictures", 7, 1))])
    with pytest.raises(ValueError, match="audio input"):
        lm.loglikelihood([Instance("loglikelihood", {}, ("a", "b", {"audio": [b""]}), 0)])
    with pytest.raises(ValueError, match="loglikelihood_rolling takes no images"):
        lm.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("<image>a", {"visual": [A]}), 0)])

    text_lm = open_lm(tiny())
    assert lm.MULTIMODAL and not text_lm.MULTIMODAL
    with pytest.raises(ValueError, match="reads only text"):
        text_lm.generate_until([generating("<image>", [A])])
    for arguments in ({"max_pixels": 100}, {"image_string": "<i>"}, {"image_max_side": 4, "image_width": 4}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            open_lm(smolvlm.folder, **arguments)
    with pytest.raises(ValueError, match="for a model that takes images"):
        open_lm(tiny(), max_images=1)


def test_a_forced_bos_comes_before_the_images(open_lm, smolvlm):
    lm = open_lm(smolvlm.folder, add_bos_token=True)
    context = smolvlm.ids("<image>The", [A])
    assert context[0] != lm.tokenizer.bos_token_id
    ids = [lm.tokenizer.bos_token_id, *smolvlm.ids("<image>The river", [A])]
    expected = smolvlm.rows(ids, [A])[range(len(context), len(ids) - 1), ids[len(context) + 1 :]].sum()
    request = scoring("<image>The", " river", [A])
    assert lm.loglikelihood([request])[0][0] == pytest.approx(expected, abs=1e-3)

    lm.max_length = len(ids) - 2
    before = lm.llm.stats()["prompt_tokens"]
    with pytest.raises(ValueError, match=f"needs {len(ids) - 1} tokens"):
        lm.loglikelihood([request])
    assert lm.llm.stats()["prompt_tokens"] == before
