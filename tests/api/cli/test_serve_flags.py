"""The command lines of `vllm serve` and `trtllm-serve`, given to `logitrt serve`."""

import json
import shlex
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from logitrt.api.cli import main
from logitrt.api.cli.serve import serve
from logitrt.api.cli.serve_flags import RENAMED, RULES, SWITCHES
from logitrt.api.compat.rules import Refused
from logitrt.api.server import launch


@pytest.fixture
def run(monkeypatch):
    """Gives what the server would be started with, or the error."""

    def run(line, **variables):
        started = {}
        monkeypatch.setattr(
            launch, "run_server", lambda model, settings, **llm: started.update(model=model, settings=settings, llm=llm)
        )
        result = CliRunner().invoke(main, ["serve", *shlex.split(line)], env=variables, catch_exceptions=False)
        assert bool(started) == (result.exit_code == 0)
        return SimpleNamespace(**started) if started else result.output

    return run


@pytest.mark.parametrize("separator", "-_")
@pytest.mark.parametrize("equals", " =")
def test_vllm_flags_mean_ours(run, separator, equals):
    theirs = {"model": "m", "max-model-len": "2K", "max-num-seqs": 7, "max-num-batched-tokens": "1.5k", "dtype": "half"}
    theirs |= {"gpu-memory-utilization": 0.4, "tensor-parallel-size": 1, "logprobs-mode": "processed_logprobs"}
    theirs |= {"max-loras": 3, "max-lora-rank": 16, "seed": -5, "max-logprobs": -1, "tool-call-parser": "hermes"}
    switches = ["no-enable-prefix-caching", "enforce-eager", "trust-remote-code", "enable-lora", "enable-sleep-mode"]
    words = [f"--{name.replace('-', separator)}{equals}{value}" for name, value in theirs.items()]
    words += [f"--{name.replace('-', separator)}" for name in switches]
    ours = run(
        "m --max-seq-len 2048 --max-batch-size 7 --max-num-tokens 1500 --dtype float16 --free-gpu-memory-fraction 0.4 "
        "--logprobs-mode processed --max-loras 3 --max-lora-rank 16 --seed -5 --no-block-reuse --no-cuda-graph "
        "--enable-lora"
    )
    assert run(" ".join(words)) == ours != run("m")
    assert ours.settings.logprobs_mode == "processed" and ours.settings.max_logprobs == 1024
    assert [ours.llm[name] for name in ("enable_lora", "max_loras", "max_lora_rank", "seed")] == [True, 3, 16, -5]


def test_trtllm_flags_mean_ours(run):
    theirs = "m --backend pytorch --tp_size 1 --max_batch_size 4 --kv_cache_free_gpu_memory_fraction 0.5 -pp 1"
    assert run(theirs) == run("m --max-batch-size 4 --free-gpu-memory-fraction 0.5")


def test_every_entry_of_the_tables_does_what_it_says(run):
    plain = run("m")
    own = {flag for option in serve.params for flag in (*option.opts, *option.secondary_opts)}
    assert not own & {"--" + name.replace("_", "-") for name in [*RULES, *RENAMED]}
    assert all(flag in own or flag[2:].replace("-", "_") in RULES for flag in RENAMED.values())
    for name, rule in RULES.items():
        flag = "--" + name.replace("_", "-")
        # The model comes last, to show that each flag takes as many words as it should.
        changed = run(f"{flag} m" if name in SWITCHES else f"{flag} other m")
        if not isinstance(rule, Refused):
            assert changed == plain, name
            continue
        assert flag in changed and rule.reason in " ".join(changed.split())
        for value in rule.harmless:
            text = shlex.quote(value if isinstance(value, str) else json.dumps(value))
            assert run(f"--no-{flag[2:]} m" if name in SWITCHES else f"{flag} {text} m") == plain, name


@pytest.mark.parametrize(
    ("line", "model", "names"),
    [
        ("m --served-model-name a b c --port 1", "m", ("a", "b", "c")),
        ("--served-model-name a m", "m", ("a",)),
        ("--served-model-name a b m --enable-lora --lora-modules x=p y=q", "m", ("a", "b")),
        ("--served_model_name a b --model m", "m", ("a", "b")),
        ("--served-model-name 'a b' -- -m", "-m", ("a b",)),
        ("--api-key --enforce-eager", "from-variable", ("from-variable",)),
        ("--enable-lora --lora-modules x=p y=q", "from-variable", ("from-variable",)),
    ],
)
def test_the_model_and_its_names(run, line, model, names):
    started = run(line, LOGITRT_MODEL="from-variable")
    assert (started.model, started.settings.served_model_names) == (model, names)


def test_both_forms_of_an_adapter(run):
    line = """m --enable-lora --lora-modules a=/x=1 '{"name": "b", "path": "/y", "base_model_name": "m"}'"""
    assert run(line).settings.lora_modules == {"a": "/x=1", "b": "/y"}


def test_generation_configs(run, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert run(f"{tmp_path} --generation-config auto").settings.sampling_defaults == {}
    config = {"temperature": 0.6, "top_k": 20, "top_p": None, "max_new_tokens": 9, "eos_token_id": [1, 2]}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert run(f"{tmp_path}").settings == run(f"{tmp_path} --generation-config vllm").settings
    assert run(f"{tmp_path}").settings.sampling_defaults == {}
    for line in (f"{tmp_path} --generation-config auto", f"m --generation-config {tmp_path}"):
        settings = run(line + """ --override-generation-config '{"top_k": 5}'""").settings
        assert settings.sampling_defaults == {"temperature": 0.6, "top_k": 5, "max_tokens": 9}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m -tp 2", "-tp 2 cannot be honoured"),
        ("m --speculative-config.method ngram", "no speculative decoding"),
        ("m --max-model-len", "--max-model-len needs a value"),
        ("m --max-queu 3", "--max-queue"),
        ("m --model n", "extra argument"),
        ("m --logprobs-mode raw_logits", "raw_logits"),
        ("m --max-logprobs 5000", "--max-logprobs can be at most"),
        ("m --reasoning-parser none-such", "--reasoning-parser"),
        ("m --lora-modules a=b", "needs --enable-lora"),
        ("m --enable-lora --lora-modules a", "NAME=PATH"),
        ("m --enable-lora --lora-modules a=b a=c", "twice"),
        ("m --enable-lora --lora-modules m=b", "the model itself"),
        ("m --chat-template /none/such.jinja", "--chat-template"),
        ("m --generation-config /none/such", "generation_config.json"),
        ("""m --override-generation-config '{"num_beams": 2}'""", "num_beams"),
        ("""m --override-generation-config '{"top_p": 2}'""", "top_p"),
        ("""m --default-chat-template-kwargs '{"tokenize": true}'""", "tokenize"),
        ("m --default-chat-template-kwargs []", "must be a JSON object"),
    ],
)
def test_a_refusal_names_its_cause(run, line, message):
    assert message in run(line)


def test_a_refusal_does_not_show_a_token(run):
    assert "hf_abc" not in run("m --hf-token hf_abc") + run("m --hf-token=hf_abc")
