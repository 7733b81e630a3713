"""docs/migrating.md lists just the fields that each request has, and the server treats each as its row says."""

import json

import pytest

from logitrt.api.server.protocol.fields import field_statuses
from logitrt.api.server.protocol.generation import ChatCompletionRequest, CompletionRequest
from logitrt.api.server.protocol.tokenization import DetokenizeRequest, TokenizeRequest
from support.migrating import ROUTES, TABLES

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 3}
REQUESTS = {
    "/v1/completions": (CompletionRequest, {"prompt": "Is it", **GREEDY}),
    "/v1/chat/completions": (ChatCompletionRequest, {"messages": HELLO, **GREEDY}),
    "/tokenize": (TokenizeRequest, {"messages": HELLO}),
    "/detokenize": (DetokenizeRequest, {"tokens": [5]}),
}
# An ignored field takes any text, but for these.
IGNORED_VALUES = {"modalities": ["text"]}


@pytest.mark.parametrize("route", ROUTES)
def test_the_fields_of_a_request(server, route):
    def answer(**fields):
        response = server.http.post(route, json=body | fields)
        assert response.status_code == 200, response.text
        return response.json().get("choices") or response.json()

    request_type, body = REQUESTS[route]
    table = TABLES[f"The fields of {route}"]
    assert {name: status for status, names in vars(table).items() for name in names} == field_statuses(request_type)
    ignored = {name: IGNORED_VALUES.get(name, "something") for name in table.ignored}
    harmless = {name: json.loads(values[-1]) if values else None for name, values in table.refused.items()}
    assert answer(**ignored, **harmless) == answer()
    for name in [*table.refused, "no_such_name"]:
        response = server.http.post(route, json=body | {name: "something"})
        assert response.status_code == 400 and name in response.json()["error"]["message"]
