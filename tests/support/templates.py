"""Small chat templates that between them have the quirks of published ones."""

import socket
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from logitrt.api.server.app import build_app
from logitrt.api.server.connections import Connection, SlowClients
from logitrt.api.server.metrics import Metrics
from logitrt.api.server.serving.model import ServedModel
from logitrt.api.server.settings import ServerSettings

_GENERATION_PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
_TOOLS = "{% if tools %}[tools]{{ tools | map(attribute='function.name') | join(',') }}{% endif %}"
_CALLS = (
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function.name }} {{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}"
)
_TEXT_OF_PARTS = "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }};{% endif %}{% endfor %}"


def _template(turn, *, bos="{{ bos_token }}"):
    return f"{bos}{_TOOLS}{{% for m in messages %}}{turn}{{% endfor %}}{_GENERATION_PROMPT}"


def _turn(content, calls=_CALLS):
    return "[{{ m.role }}]" + content + calls + "{{ eos_token }}"


_PLAIN_TURN = _turn("{{ m.content }}")

TEMPLATES = {
    # A list of parts comes out as Python prints it.
    "prints_content": _template(_PLAIN_TURN),
    # A list of parts is an error, and so is a message without content.
    "adds_strings": _template(_turn("{{ ' ' + m.content }}"), bos=""),
    # A string comes out as nothing.
    "wants_parts": _template(_turn(_TEXT_OF_PARTS)),
    "takes_both": _template(
        _turn("{% if m.content is string %}{{ m.content }}{% else %}" + _TEXT_OF_PARTS + "{% endif %}"), bos=""
    ),
    "reads_first_part": _template(_turn("{% if m.content %}{{ m.content[0].text }}{% endif %}")),
    "wants_user_parts": _template(
        _turn("{% if m.role == 'user' %}" + _TEXT_OF_PARTS + "{% else %}{{ m.content }}{% endif %}")
    ),
    "refuses_system": _template(
        "{% if m.role == 'system' %}{{ raise_exception('No system turn here') }}{% endif %}" + _PLAIN_TURN
    ),
    "drops_system": _template("{% if m.role in ['user', 'assistant', 'tool'] %}" + _PLAIN_TURN + "{% endif %}"),
    "knows_developer": _template("{% if m.role == 'developer' %}(by a developer){% endif %}" + _PLAIN_TURN),
    "tests_for_calls": _template(
        _turn("{% if 'tool_calls' in m %}" + _CALLS + "{% else %}{{ m.content }}{% endif %}", calls="")
    ),
    "wants_short_ids": _template(
        "{% set ids = [m.tool_call_id] if m.role == 'tool' else m.tool_calls | default([]) | map(attribute='id') %}"
        "{% for id in ids %}"
        "{% if id | length != 9 or not id.isalnum() %}{{ raise_exception('An id has nine characters') }}{% endif %}"
        "#{{ id }}"
        "{% endfor %}" + _PLAIN_TURN
    ),
    "wants_json_arguments": _template(
        _turn(
            "{{ m.content }}",
            "{% for call in m.tool_calls or [] %}{{ call.function.name }} {{ call.function.arguments }}{% endfor %}",
        )
    ),
    "strips_reasoning": _template(
        _turn(
            "{% if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
            "{{ (m.content or '').split('</think>')[-1] | trim }}"
        ),
        bos="",
    )
    + "{% if add_generation_prompt and enable_thinking %}<think>\n{% endif %}",
}


def with_templates(make_tokenizer, templates):
    """A factory for `tiny(tokenizer=...)`. `templates` is one template, or a dict of them by name."""

    def make():
        tokenizer = make_tokenizer()
        tokenizer.chat_template = templates
        return tokenizer

    return make


@contextmanager
def http_client(llm, **settings):
    """The server's routes over an open LLM, so that a test can change the template between requests."""
    import httpx
    import uvicorn

    from logitrt.api.server.launch import PooledServer

    metrics = Metrics()
    model = ServedModel(llm.engine, ServerSettings(**{"served_model_names": ("tiny",), "max_queue": 64, **settings}))
    app = build_app(model, metrics)
    # The routes need the server's own connections, so this is a real server, in a thread.
    connection = partial(Connection, slow_clients=SlowClients(60, metrics.record_dropped_client))
    server = PooledServer(uvicorn.Config(app, http=connection, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield SimpleNamespace(http=client)
        finally:
            server.should_exit = True
            thread.join()
