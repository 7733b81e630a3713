"""Reading the server's answers strictly."""

import json
import time

import pytest

from support.reference import reference


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def post(server, path, /, status=200, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == status, response.text
    return strict(response.content.decode())


def events(text):
    *chunks, last = (part.removeprefix("data: ") for part in text.removesuffix("\n\n").split("\n\n"))
    assert last == "[DONE]"
    return [strict(chunk) for chunk in chunks]


def _extend(whole, part):
    for key, value in part.items():
        if isinstance(value, dict):
            _extend(whole.setdefault(key, {}), value)
        elif isinstance(value, str | list) and whole.get(key) is not None:
            whole[key] += value
        else:
            whole[key] = value


def joined(chunks):
    """The choices that a stream's chunks add up to."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(choice["index"], {})
        assert not whole.get("finish_reason")
        _extend(whole, {"message" if key == "delta" else key: value for key, value in choice.items()})
    return [choices[index] for index in range(len(choices))]


def assert_echo_matches(model, choice, tolerance=1e-3):
    """For a choice that was asked for with `echo`, `logprobs` and `return_token_ids`."""
    ids = choice["prompt_token_ids"] + choice["token_ids"]
    rows, logprobs = reference(model, ids), choice["logprobs"]
    assert {len(values) for values in logprobs.values()} == {len(ids)}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][1:] == pytest.approx(rows[range(len(ids) - 1), ids[1:]], abs=tolerance)
    for token, value, top in list(zip(*map(logprobs.get, ("tokens", "token_logprobs", "top_logprobs")), strict=True))[
        1:
    ]:
        assert top[token] == value


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
