"""The programs in examples/ give, on tiny models, what transformers gives."""

import json
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from scipy.special import softmax

import logitrt
from logitrt import LLM
from support import checkpoints
from support.reference import reference

ROOT = Path(__file__).parents[2]
TEXTS = ["The capital of France is Paris", "A river runs through the old town", "é", "  Is water wet?"]
BOOK = "é" * 10 + checkpoints.TEXT * 7  # so that its bytes clearly outnumber its characters


def tokenizer_with_answers():
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens([" Yes", " No"])
    return tokenizer


@pytest.fixture(scope="module")
def model(tiny):
    return tiny(tokenizer=tokenizer_with_answers)


@pytest.fixture(scope="module")
def hf(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example on the CPU, and gives the lines that it printed."""
    monkeypatch.setattr(logitrt, "LLM", partial(logitrt.LLM, backend="onnxruntime"))

    def run_one(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run_one


@pytest.fixture
def file_of(tmp_path):
    def write(*lines):
        """As Notepad may save them."""
        (tmp_path / "input").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
        return tmp_path / "input"

    return write


def logprobs_of(model, ids):
    """Of every token but the first."""
    return reference(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]]


def rows_in_two_windows(model, ids):
    window = checkpoints.POSITIONS
    assert window < len(ids) <= window + window // 2
    first = reference(model, ids[: window - 1])
    last = reference(model, ids[-window:-1])
    return np.concatenate([first, last[window - len(ids) :]])


def sum_after(model, hf, context, text):
    return logprobs_of(model, hf.encode(context + text))[len(hf.encode(context)) - 1 :].sum()


def numbers_in(lines):
    return [float(number) for number in re.findall(r"\d+\.\d+", " ".join(lines))]


def test_a_book_longer_than_the_model(run, file_of, model, hf):
    ids = [hf.bos_token_id, *hf.encode(BOOK)]
    total = rows_in_two_windows(model, ids)[np.arange(len(ids) - 1), ids[1:]].sum()

    lines = run("book_perplexity.py", model, file_of(BOOK))
    expected = [np.exp(-total / (len(ids) - 1)), -total / np.log(2) / len(BOOK.encode())]
    assert lines[0].startswith(f"{len(ids) - 1} tokens") and numbers_in(lines) == pytest.approx(expected, rel=1e-3)


def test_filtering_keeps_the_likelier_rows_and_passes_over_empty_ones(run, file_of, model, hf):
    perplexities = [np.exp(-logprobs_of(model, [hf.bos_token_id, *hf.encode(text)]).mean()) for text in TEXTS]
    limit = np.median(perplexities)
    source = file_of(*(json.dumps({"id": index, "text": text}) for index, text in enumerate([*TEXTS, ""])), "", "")

    kept = {
        row["id"]: row["perplexity"] for row in map(json.loads, run("filter_by_perplexity.py", model, source, limit))
    }
    assert kept == pytest.approx({index: value for index, value in enumerate(perplexities) if value < limit}, rel=1e-3)


def test_dpo_scores_only_the_last_reply(run, file_of, model, hf):
    def message(role, content):
        return {"role": role, "content": content}

    prompts = [[message("user", "Hi")], [message("user", "Hi"), message("assistant", "Yes"), message("user", "Where?")]]
    sides = {"chosen": "Paris", "rejected": "the old town"}
    replies = {side: [message("assistant", text)] for side, text in sides.items()}
    source = file_of(*(json.dumps({"prompt": prompt, **replies}) for prompt in prompts))

    for prompt, row in zip(prompts, map(json.loads, run("dpo_reference.py", model, source)), strict=True):
        context = hf.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
        for side, text in sides.items():
            assert row[f"ref_{side}_logps"] == pytest.approx(sum_after(model, hf, context, f" {text}</s>"), abs=1e-3)


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_judges_expected_rating(run, model, hf):
    answers = ["Paris", "{Rome}"]
    for answer, line in zip(answers, run("judge_rating.py", model, "Where?", *answers), strict=True):
        request = f"Question: Where?\nAnswer: {answer}\nRate the answer from 1 to 10, in the form Rating: [N]"
        context = f"<s>[user] {request}</s>[assistant] Rating: ["
        probs = softmax([sum_after(model, hf, context, f"{rating}]") for rating in range(1, 11)])
        assert numbers_in([line]) == pytest.approx([probs @ np.arange(1, 11)], abs=2e-3) and line.endswith(answer)


def test_reranking_puts_the_highest_odds_first(run, model, hf):
    odds = {}
    for passage in TEXTS:
        request = f"Query: Where?\nPassage: {passage}\nDoes the passage answer the query? Say Yes or No."
        context = f"<s>[user] {request}</s>[assistant] Answer:"
        odds[passage] = sum_after(model, hf, context, " Yes") - sum_after(model, hf, context, " No")

    values, passages = zip(*(line.split("\t") for line in run("rerank.py", model, "Where?", *TEXTS)), strict=True)
    assert list(passages) == sorted(odds, key=odds.get, reverse=True)
    assert list(map(float, values)) == pytest.approx([odds[passage] for passage in passages], abs=1e-3)


def test_the_teachers_top_k_in_parquet(run, file_of, tmp_path, model, hf):
    long_line = BOOK.replace("\n", " ")
    run("teacher_top_k.py", model, file_of("", *TEXTS, long_line), 3, tmp_path / "top.parquet")
    for text, row in zip([*TEXTS, long_line], pq.read_table(tmp_path / "top.parquet").to_pylist(), strict=True):
        assert (row["context_token_ids"], row["token_ids"]) == ([hf.bos_token_id], hf.encode(text))
        ids = [hf.bos_token_id, *hf.encode(text)]
        rows = rows_in_two_windows(model, ids) if text == long_line else reference(model, ids[:-1])
        expected = pytest.approx(-np.sort(-rows)[:, :3], abs=1e-3)
        assert np.array(row["top_logprobs"]) == expected
        assert np.take_along_axis(rows, np.array(row["top_token_ids"]), axis=1) == expected


def test_what_quantising_cost(run, file_of, tiny, tmp_path):
    config = {key: value for key, value in checkpoints.CONFIGS["mistral-awq"].items() if key != "quantization_config"}
    models = [checkpoints.save_checkpoint(tmp_path / "original", config), tiny("mistral-awq")]
    ids = checkpoints.byte_level_tokenizer().encode(checkpoints.TEXT)
    before, after = (reference(each, ids[:-1]) for each in models)
    kl = (np.exp(before) * (before - after)).sum(axis=1)
    same_top = round(100 * np.mean(before.argmax(axis=1) == after.argmax(axis=1)), 1)
    expected = [
        kl.mean(),
        np.percentile(kl, 99),
        same_top,
        *(np.exp(-logprobs_of(each, ids).mean()) for each in models),
    ]

    lines = run("quantisation_cost.py", *models, file_of(checkpoints.TEXT))
    assert kl.mean() > 0.01 and numbers_in(lines) == pytest.approx(expected, rel=1e-3)


def test_in_the_rl_loop_rescoring_gives_a_ratio_of_exactly_1_and_the_engine_follows_the_trainer(
    run, model, monkeypatch
):
    load = transformers.AutoModelForCausalLM.from_pretrained
    policy = load(model, dtype=torch.float32)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: policy)
    generate, score = LLM.generate, LLM.score
    sampled, rescored = [], []

    def watched_generate(*arguments):
        result = generate(*arguments)
        sampled.append([output.token_logprobs for output in result.outputs])
        return result

    def checked_score(llm, answers, context):
        scores = score(llm, answers, context=context)
        ids = torch.tensor([context + answer for answer in answers])
        rows = policy(ids).logits.detach().double().log_softmax(-1)[:, len(context) - 1 : -1]
        rescored.append([each.logprobs for each in scores])
        np.testing.assert_allclose(rescored[-1], rows.gather(-1, ids[:, len(context) :, None])[..., 0], atol=1e-4)
        return scores

    monkeypatch.setattr(LLM, "generate", watched_generate)
    monkeypatch.setattr(LLM, "score", checked_score)
    lines = run("rl_loop.py", model, 3)
    assert np.array_equal(rescored[::2], sampled) and len(lines) == 3
    assert np.abs(np.subtract(rescored[1::2], sampled)).max(axis=(1, 2)).min() > 1e-3  # each update shows
    for version, line in enumerate(lines, 1):
        _, lowest, highest, gain = numbers_in([line])
        assert line.startswith(f"version {version}:") and lowest == highest == 1 and gain > 0 and "-" not in line


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_each_example_is_short_tested_and_linked_from_the_manual(name):
    page, max_lines = ("training.md", 40) if name == "rl_loop.py" else ("scoring.md", 20)
    assert len((ROOT / "examples" / name).read_text(encoding="utf-8").splitlines()) <= max_lines
    assert f'run("{name}"' in Path(__file__).read_text(encoding="utf-8")
    assert f"(../examples/{name})" in (ROOT / "docs" / page).read_text(encoding="utf-8")
