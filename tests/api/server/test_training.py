"""The routes that trainers use: who may call them, ids in and out, updates in flight, and sleep."""

import base64
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest

from benchmarks.server import serving
from logitrt import LLM
from logitrt.api.server.app import build_app
from logitrt.api.server.metrics import Metrics
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.settings import ServerSettings
from support.reference import random_ids, reference
from support.templates import http_client
from support.wire import events, joined, post, wait_for

GENERATE = "/inference/v1/generate"
PROMPT = random_ids(9)
# Any other route that is not a GET counts as one that changes state, so a new route must be judged.
READ_ONLY_POSTS = {"/v1/completions", "/v1/chat/completions", "/v1/score", "/v1/choose", "/tokenize", "/detokenize"}
READ_ONLY_POSTS |= {GENERATE}


@contextmanager
def trainer_server(llm, **settings):
    with http_client(llm, api_key="k", allow_weight_updates=True, **settings) as server:
        server.http.headers["authorization"] = "Bearer k"
        yield server


@pytest.fixture
def own(tiny):
    """A server whose state the test may change."""
    with LLM(tiny(), backend="onnxruntime") as llm, trainer_server(llm) as server:
        server.llm = llm
        yield server
        llm.shutdown()  # ends the requests that a failed test left paused


@pytest.fixture(scope="module")
def plain(llm):
    with http_client(llm) as server:
        yield server


def control(server, path, status=200):
    response = server.http.post(path)
    assert response.status_code == status, response.text
    return response.json()


def generate(server, status=200, **params):
    params = {"max_tokens": 8, "logprobs": 0, "ignore_eos": True, **params}
    return post(server, GENERATE, status, token_ids=PROMPT, sampling_params=params)


def expected_logprobs(model, choice, **options):
    ids = choice["token_ids"]
    return reference(model, PROMPT + ids, **options)[len(PROMPT) - 1 :][range(len(ids)), ids]


def logprobs_of(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def pause_after_steps(server, monkeypatch, num_steps):
    """A client could not time its pause so exactly."""
    engine, steps = server.llm.engine, count(1)
    forward = engine.executor.forward

    def counting_forward(batch):
        if next(steps) == num_steps:
            engine.control.pause()
        forward(batch)

    monkeypatch.setattr(engine.executor, "forward", counting_forward)


def test_every_route_that_changes_state_needs_the_flag_and_the_key(llm, plain):
    settings = ServerSettings(served_model_names=("tiny",), api_key="k", allow_weight_updates=True)
    app = build_app(ServedModel(llm.engine, settings), Metrics())
    while not hasattr(app, "routes"):
        app = app._app
    routes = {(method, route.path) for route in app.routes for method in route.methods}
    changing = {(method, path) for method, path in routes if method not in ("GET", "HEAD")}
    changing -= {("POST", path) for path in READ_ONLY_POSTS}
    assert ("POST", "/pause") in changing and len(changing) >= 10

    described = plain.http.get("/openapi.json").json()["paths"]
    for method, path in changing:
        response = plain.http.request(method, path)
        assert response.status_code == 404 and "--allow-weight-updates" in response.json()["error"]["message"]
        assert path not in described

    with trainer_server(llm) as server:
        assert {path for _, path in changing} <= server.http.get("/openapi.json").json()["paths"].keys()
        del server.http.headers["authorization"]
        wrong = ["Bearer x", "Basic k", "Basic", *(f"Basic {base64.b64encode(x).decode()}" for x in (b"k:", b"k"))]
        for method, path in routes - {("GET", "/health")}:
            for headers in ({}, *({"authorization": each} for each in wrong)):
                assert server.http.request(method, path, headers=headers).status_code == 401, path
        assert server.http.get("/is_paused", auth=("anyone", "k")).json() == {"is_paused": False}
        assert server.http.get("/is_sleeping", auth=("", "k")).json() == {"is_sleeping": False}


def test_ids_in_and_out(plain, tiny):
    # Nulls and `output_kind` are as TRL sends them, and `skip_special_tokens` as prime-rl does.
    params = {"n": 2, "max_tokens": 6, "seed": 3, "logprobs": 2, "top_k": 0, "min_p": None, "output_kind": 2}
    params |= {"skip_special_tokens": False, "ignore_eos": True}
    body = {"model": "tiny", "token_ids": PROMPT, "features": None, "request_id": "r-1", "sampling_params": params}
    answer = post(plain, GENERATE, **body)
    assert answer["request_id"] == "r-1" and answer["usage"]["completion_tokens"] == 12
    assert [choice["index"] for choice in answer["choices"]] == [0, 1]
    for choice in answer["choices"]:
        assert choice["finish_reason"] == "length"
        assert choice["weight_versions"] == [{"version": "0", "start": 0, "end": 6}]
        rows = reference(tiny(), PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
        for token, entry, row in zip(choice["token_ids"], choice["logprobs"]["content"], rows, strict=True):
            assert (entry["token"], entry["token_id"]) == (f"token_id:{token}", token)
            assert entry["rank"] == 1 + (row > row[token]).sum()
            top_ids = [top["token_id"] for top in entry["top_logprobs"]]
            assert top_ids == list(dict.fromkeys([token, *np.argsort(-row)[:2]]))
            values = [each["logprob"] for each in (entry, *entry["top_logprobs"])]
            assert values == pytest.approx(row[[token, *top_ids]], abs=1e-3)

    streamed = joined(events(plain.http.post(GENERATE, json=body | {"stream": True}).text))
    for whole, parts in zip(answer["choices"], streamed, strict=True):
        assert (whole["token_ids"], whole["weight_versions"]) == (parts["token_ids"], parts["weight_versions"])
        assert logprobs_of(parts) == pytest.approx(logprobs_of(whole), abs=1e-4)


def test_a_stop_id_is_returned_and_the_prompt_can_be_scored(plain, tiny):
    first = generate(plain, temperature=0)["choices"][0]["token_ids"][0]
    params = {"temperature": 0, "stop_token_ids": [first], "prompt_logprobs": 0}
    answer = post(plain, GENERATE, token_ids=PROMPT, sampling_params=params, return_token_ids=True)
    (choice,) = answer["choices"]
    assert (choice["token_ids"], choice["finish_reason"], choice["logprobs"]) == ([first], "stop", None)
    assert answer["prompt_token_ids"] == PROMPT and answer["prompt_logprobs"][0] is None
    values = [
        each[str(token)]["logprob"] for each, token in zip(answer["prompt_logprobs"][1:], PROMPT[1:], strict=True)
    ]
    assert values == pytest.approx(reference(tiny(), PROMPT)[range(8), PROMPT[1:]], abs=1e-3)


def test_without_max_tokens_it_fills_the_context(llm, plain):
    ids = random_ids(llm.max_seq_len - 20)
    answer = post(plain, GENERATE, token_ids=ids, sampling_params={"ignore_eos": True})
    assert len(answer["choices"][0]["token_ids"]) == 20


def test_the_servers_defaults_apply_unless_the_request_has_its_own(llm, tiny):
    defaults = {"temperature": 0.5, "max_tokens": 3}
    with http_client(llm, logprobs_mode="processed", sampling_defaults=defaults) as server:
        for own_params, temperature, length in [({}, 0.5, 3), ({"temperature": 2, "max_tokens": 4}, 2, 4)]:
            params = {"logprobs": 0, "ignore_eos": True, **own_params}
            (choice,) = post(server, GENERATE, token_ids=PROMPT, sampling_params=params)["choices"]
            expected = expected_logprobs(tiny(), choice, temperature=temperature)
            assert logprobs_of(choice) == pytest.approx(expected, abs=1e-3) and len(expected) == length
            (choice,) = post(server, "/v1/completions", prompt=PROMPT, return_token_ids=True, **params)["choices"]
            expected = expected_logprobs(tiny(), choice, temperature=temperature)
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3) and len(expected) == length
        score = post(server, "/v1/score", sequences=PROMPT[1:], context=PROMPT[:1])["data"][0]
        assert score["logprobs"] == pytest.approx(reference(tiny(), PROMPT)[range(8), PROMPT[1:]], abs=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [10**6]}, "1000000"),
        ({"token_ids": [[1, 2]]}, "token_ids"),
        ({"features": {"mm_hashes": {}}}, "features"),
        ({"priority": 1}, "priority"),
        ({"output_mode": "text"}, "output_mode"),
        ({"sampling_params": {"use_beam_search": True}}, "use_beam_search"),
        ({"sampling_params": {"n": 129}}, "128"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
    ],
)
def test_bad_generation_requests(plain, change, message):
    error = post(plain, GENERATE, 400, **{"token_ids": PROMPT, "sampling_params": {}} | change)["error"]
    assert message in error["message"].replace(",", "")


@pytest.mark.parametrize("clear_cache", [False, True])
def test_a_request_stays_in_flight_across_an_update(own, tiny, monkeypatch, clear_cache):
    old, new = tiny(), tiny(seed=1)
    pause_after_steps(own, monkeypatch, 3)
    with ThreadPoolExecutor() as pool:
        under_way = pool.submit(generate, own)
        try:
            wait_for(lambda: own.http.get("/is_paused").json()["is_paused"])
            assert control(own, f"/pause?mode=keep&clear_cache={clear_cache}") == {"status": "paused"}
            queued = pool.submit(generate, own)
            wait_for(lambda: own.llm.engine.load.num_sequences == 2)
            post(own, "/update_weights", 400, weight_dir=str(tiny("gpt2")))
            assert post(own, "/update_weights", weight_dir=str(new)) == {"weight_version": 1}
            assert not under_way.done() and not queued.done()
        finally:
            control(own, "/resume")
    (choice,) = queued.result()["choices"]
    assert choice["weight_versions"] == [{"version": "1", "start": 0, "end": 8}]
    assert logprobs_of(choice) == pytest.approx(expected_logprobs(new, choice), abs=1e-3)

    (choice,) = under_way.result()["choices"]
    assert choice["weight_versions"] == [{"version": "0", "start": 0, "end": 3}, {"version": "1", "start": 3, "end": 8}]
    assert logprobs_of(choice)[:3] == pytest.approx(expected_logprobs(old, choice)[:3], abs=1e-3)
    assert logprobs_of(choice)[3:] == pytest.approx(expected_logprobs(new, choice)[3:], abs=1e-3)


@pytest.mark.parametrize(("path", "undo"), [("/pause", "/resume"), ("/sleep", "/wake_up")])
def test_by_default_the_requests_under_way_end_with_what_they_have(own, tiny, monkeypatch, path, undo):
    pause_after_steps(own, monkeypatch, 3)
    with ThreadPoolExecutor() as pool:
        under_way = pool.submit(generate, own)
        try:
            wait_for(lambda: own.llm.engine.control.is_paused)
            scoring = pool.submit(post, own, "/v1/score", 503, sequences=PROMPT)
            wait_for(lambda: own.llm.engine.load.num_sequences == 2)
            control(own, path)
            (choice,) = under_way.result()["choices"]
            assert scoring.result()["error"]["code"] == "aborted"
        finally:
            control(own, undo)
            control(own, "/resume")
    assert choice["finish_reason"] == "abort" and len(choice["token_ids"]) == 3
    assert logprobs_of(choice) == pytest.approx(expected_logprobs(tiny(), choice), abs=1e-3)
    assert generate(own)["choices"][0]["finish_reason"] == "length"


def test_waiting_out_a_pause_is_not_a_stall(tiny):
    with LLM(tiny(), backend="onnxruntime") as llm, trainer_server(llm, stall_timeout=1e-9) as server:
        control(server, "/pause?mode=wait")
        with ThreadPoolExecutor() as pool:
            queued = pool.submit(generate, server)
            try:
                wait_for(lambda: llm.engine.load.num_sequences)
                assert server.http.get("/health").status_code == 200
            finally:
                control(server, "/resume")
        assert queued.result()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_and_wake_up(own, tiny, level):
    for _ in range(2):
        assert control(own, f"/sleep?level={level}") == {"status": "sleeping", "level": level}
    assert own.http.get("/is_sleeping").json() == {"is_sleeping": True}
    assert own.http.get("/health").status_code == 200
    assert "wake_up" in generate(own, 503)["error"]["message"]
    assert "wake_up" in post(own, "/v1/completions", 503, prompt=PROMPT, stream=True)["error"]["message"]
    assert "wake_up" in post(own, "/v1/score", 503, sequences=PROMPT)["error"]["message"]
    assert post(own, "/tokenize", prompt="Hi")["tokens"]

    model = tiny()
    control(own, "/wake_up?tags=weights")
    if level == 2:
        assert "update_weights" in generate(own, 503)["error"]["message"]
        model = tiny(seed=1)
        post(own, "/update_weights", weight_dir=str(model))
    control(own, "/wake_up?tags=weights&tags=kv_cache")
    assert own.http.get("/is_sleeping").json() == {"is_sleeping": False}
    (choice,) = generate(own)["choices"]
    assert logprobs_of(choice) == pytest.approx(expected_logprobs(model, choice), abs=1e-3)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE, {"token_ids": random_ids(70), "sampling_params": {"max_tokens": 1}}),
        ("/v1/score", {"context": random_ids(70), "sequences": [5, 6]}),
        ("/v1/score", {"messages": [{"role": "user", "content": "Hi " * 30}, {"role": "assistant", "content": "Yo"}]}),
        ("/v1/choose", {"context": random_ids(70), "choices": [[5, 6]]}),
    ],
)
def test_a_salt_or_a_reset_keeps_a_prompt_from_the_cache(own, path, body):
    def is_cached(**salt):
        return post(own, path, **body, **salt)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [is_cached(), is_cached()] == [False, True]
    assert [is_cached(cache_salt=salt) for salt in "aba"] == [False, False, True]
    assert control(own, "/reset_prefix_cache") == {"success": True}
    assert [is_cached(), is_cached(cache_salt="a")] == [False, False]


@pytest.mark.long
def test_a_paused_server_does_not_wait_to_stop(tiny):
    flags = ["--backend", "onnxruntime", "--api-key", "k", "--allow-weight-updates", "--shutdown-timeout", 3600]
    with ThreadPoolExecutor() as pool, serving(tiny(), *flags) as server:
        server.http.headers["authorization"] = "Bearer k"
        control(server, "/pause")
        queued = pool.submit(generate, server)
        wait_for(lambda: server.metric("queue_waiting"))
        assert server.metric("paused") == 1
        server.process.terminate()
        assert queued.result()["choices"][0]["finish_reason"] == "abort"
        assert server.process.wait(60) == 0


def test_a_bad_query_changes_nothing(own):
    for path in ("/pause?mode=soon", "/pause?clear_cache=2", "/sleep?level=3", "/sleep?lvl=1", "/wake_up?tags=all"):
        assert control(own, path, 400)["error"]["param"] == path.partition("?")[2].partition("=")[0]
    post(own, "/sleep?level=1", 400, level=2)
    assert not own.llm.engine.control.is_paused and not own.llm.engine.control.is_sleeping
    assert post(own, "/sleep", level=2)["level"] == 2
