"""Sleeping, pausing and new weights in mid-answer, against transformers, in this process and in another."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from logitrt import EngineError, SamplingParams
from logitrt.api.engine.loading import open_engine
from logitrt.api.errors import ErrorCode
from logitrt.api.scoring.options import ScoreOptions
from logitrt.runtime.config import EngineOptions
from support.adapters import peft_logprobs, peft_model, save_adapter
from support.reference import TOLERANCE, assert_matches, assert_score, random_ids, reference

IDS = random_ids(12)
SHORT = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, ignore_eos=True)


def sampling(**fields):
    return SamplingParams(max_tokens=12, temperature=1, seed=1, logprobs=0, ignore_eos=True, **fields)


def start_for_a_few_steps(engine, job):
    """Leaves the engine paused. The pause follows a scoring call, which takes a few of these short steps."""
    scoring = engine.prepare_score([random_ids(60, seed=9)], None, ScoreOptions())
    # All the rest queues behind this until it is aborted, so no step depends on how fast this thread is.
    (blocker,) = engine.prepare_generate(
        [[5]], SamplingParams(n=128, temperature=1, max_tokens=100, ignore_eos=True)
    ).start()
    engine.control.pause("wait", clear_cache=True)
    outputs = job.start()
    scoring.start()
    engine.control.resume()
    paused = engine.control.pause()
    blocker.abort()
    paused.result()
    return outputs


def assert_each_token_is_its_versions(output, rows_by_version):
    """`rows_by_version` gives the reference's logprobs after each token of a sequence."""
    ids = IDS + output.token_ids
    rows = {version: rows_of(ids[:-1])[len(IDS) - 1 :] for version, rows_of in rows_by_version.items()}
    pairs = zip(output.weight_versions, output.token_ids, strict=True)
    expected = [rows[version][index, token] for index, (version, token) in enumerate(pairs)]
    assert output.weight_versions == sorted(output.weight_versions) and set(output.weight_versions) == rows.keys()
    np.testing.assert_allclose(output.token_logprobs, expected, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("own_process", [False, True])
def test_requests_under_way_go_on_with_new_weights(tiny, tmp_path, own_process):
    old, new = tiny(), tiny(seed=1)
    folder = save_adapter(old, tmp_path / "adapter")
    options = EngineOptions(backend="onnxruntime", max_num_tokens=24, max_loras=1, max_lora_rank=4)
    engine = open_engine(old, options, own_process=own_process)
    try:
        adapter = engine.pin_adapter("adapter", folder)
        # The first record is wider than the others, and with a stop string each is read as it arrives.
        params = [sampling(prompt_logprobs=5), sampling(stop=["never"]), sampling()]
        job = engine.prepare_generate([IDS] * 3, params, lora_request=[None, None, adapter])
        scored, stoppable, adapted = start_for_a_few_steps(engine, job)
        assert engine.control.is_paused and not scored.finished and engine.load.seconds_without_progress == 0
        engine.control.sleep(2).result()
        assert engine.update_weights(engine.prepare_update(new)).result() == 1
        engine.control.wake_up()
        engine.control.resume()

        plain = {0: lambda ids: reference(old, ids), 1: lambda ids: reference(new, ids)}
        for result in (scored, stoppable):
            assert_each_token_is_its_versions(result.result().outputs[0], plain)
        with_adapter = [peft_model(model, folder) for model in (old, new)]
        assert_each_token_is_its_versions(
            adapted.result().outputs[0],
            {version: lambda ids, model=model: peft_logprobs(model, ids) for version, model in enumerate(with_adapter)},
        )
        prompt_logprobs = [scored.prompt_logprobs[at][IDS[at]].logprob for at in range(1, len(IDS))]
        expected = reference(old, IDS)[np.arange(len(IDS) - 1), IDS[1:]]
        assert scored.weight_version == 0 and prompt_logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert_matches(new, engine.prepare_generate([IDS], SHORT).run()[0], top=2, prompt_top=2)

        (left,) = start_for_a_few_steps(engine, engine.prepare_generate([IDS], sampling()))
        engine.control.sleep().result()
    finally:
        engine.shutdown()
    assert left.result().outputs[0].finish_reason == "cancelled" and left.outputs[0].token_ids


def test_a_stream_notes_each_tokens_version(open_llm, tiny):
    llm = open_llm(tiny(), max_num_tokens=24)
    (stream,) = start_for_a_few_steps(llm.engine, llm.engine.prepare_generate([IDS], sampling(n=2), streaming=True))
    llm.update_weights(tiny(seed=1))
    llm.resume()
    for result in stream:
        assert all(len(output.weight_versions) == len(output.token_ids) for output in result.outputs)
    for output in stream.outputs:
        rows = {0: lambda ids: reference(tiny(), ids), 1: lambda ids: reference(tiny(seed=1), ids)}
        assert_each_token_is_its_versions(output, rows)


@pytest.mark.long
def test_on_each_back_end_an_answer_with_penalties_goes_on_after_a_deep_sleep(open_anywhere, tiny):
    llm = open_anywhere(tiny(), max_num_tokens=24, max_batch_size=4)
    (result,) = start_for_a_few_steps(llm.engine, llm.engine.prepare_generate([IDS], sampling(presence_penalty=2)))
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(tiny(seed=1))
    llm.resume()
    rows = {0: lambda ids: reference(tiny(), ids), 1: lambda ids: reference(tiny(seed=1), ids)}
    assert_each_token_is_its_versions(result.result().outputs[0], rows)


def test_an_abort_keeps_the_tokens_so_far(open_llm, tiny):
    llm = open_llm(tiny(), max_num_tokens=24)
    (result,) = start_for_a_few_steps(llm.engine, llm.engine.prepare_generate([IDS], sampling()))
    llm.pause("abort")
    assert result.finished and result.outputs[0].finish_reason == "cancelled" and 0 < result.outputs[0].length < 12
    assert_matches(tiny(), result, top=0)


def error_of(call, *arguments):
    with pytest.raises(EngineError) as caught:
        call(*arguments)
    return caught.value


def test_asleep_every_kind_of_request_is_refused_and_awake_the_model_is_the_same(open_llm, tiny):
    llm = open_llm(tiny())
    earlier = llm.generate_async(IDS, SHORT)
    llm.sleep()
    assert llm.is_sleeping and earlier.finished
    for call in (llm.generate, llm.generate_async, llm.score, llm.next_token_logprobs):
        error = error_of(call, IDS)
        assert error.code == ErrorCode.ASLEEP and "wake_up" in str(error)
    llm.wake_up()
    later = llm.generate(IDS, SHORT)
    assert not llm.is_sleeping and (later.cached_tokens, later.weight_version) == (0, 0)
    for result in (earlier, later):
        assert_matches(tiny(), result, top=2, prompt_top=2)


def test_after_level_2_the_error_names_the_weight_that_was_left_out(open_llm, tiny):
    llm = open_llm(tiny())
    weights = load_file(tiny(seed=1) / "model.safetensors")
    name = "model.layers.1.self_attn.k_proj.weight"
    last = {name: weights.pop(name)}
    llm.sleep(level=2)
    llm.update_weights(weights)
    llm.wake_up()
    error = error_of(llm.score, IDS)
    assert error.code == ErrorCode.WEIGHTS_MISSING and str(error).endswith(f"write {name}")
    llm.update_weights(last)
    assert_score(tiny(seed=1), llm.score(IDS))


def test_resetting_the_cache_forgets_a_prompt(open_llm, tiny):
    llm = open_llm(tiny())
    cached = []
    for forget in (llm.resume, llm.resume, llm.reset_prefix_cache, llm.pause, lambda: llm.pause(clear_cache=True)):
        forget()
        llm.resume()
        cached.append(llm.generate(IDS, SHORT).cached_tokens)
    assert cached == [0, 11, 0, 11, 0]


def test_an_update_that_fails_halfway_stops_the_engine_and_tells_the_paused_requests(open_llm, tiny, monkeypatch):
    def fail(update):
        raise RuntimeError("halfway")

    llm = open_llm(tiny(), max_num_tokens=24)
    (result,) = start_for_a_few_steps(llm.engine, llm.engine.prepare_generate([IDS], sampling()))
    monkeypatch.setattr(llm.engine.executor, "update_weights", fail)
    for error in (error_of(llm.update_weights, tiny(seed=1)), error_of(result.result), error_of(llm.resume)):
        assert error.code == ErrorCode.ENGINE_STOPPED and "halfway" in str(error)


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        *(("sleep", "level", level) for level in (0, 3, True, "1")),
        ("sleep", "mode", "drain"),
        ("pause", "mode", ["keep"]),
        ("pause", "clear_cache", "no"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(llm, method, name, value):
    with pytest.raises(ValueError, match=name):
        getattr(llm, method)(**{name: value})
    assert not llm.is_paused and not llm.is_sleeping
