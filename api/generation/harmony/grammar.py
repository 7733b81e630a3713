"""Grammars for an answer in harmony. They leave the reasoning free, and hold the message that follows it."""

import json
from collections.abc import Mapping

from logitrt.api.generation.guided import grammar_source
from logitrt.api.generation.harmony.channels import CHANNEL, CONSTRAIN, END, FUNCTIONS, MESSAGE, ROLE, START, Channels
from logitrt.api.generation.reasoning import as_lark_expression
from logitrt.api.params import GuidedDecodingParams


def answer_grammar(
    channels: Channels, content: GuidedDecodingParams | None, arguments: Mapping[str, object]
) -> GuidedDecodingParams:
    """Allows a final message that fits `content`, or one call. `arguments` has each allowed function's schema."""
    opening = channels.opening
    if content is not None and opening.body and not opening.body.is_analysis:
        return content  # the prompt has begun the final message
    if opening.header:
        raise ValueError(f"a grammar cannot follow a prompt that ends inside a header, at {opening.header!r:.80}")

    token = {marker: f"<[{token}]>" for token, marker in channels.markers.items()}
    role = f'{token[START]} "{ROLE}"'
    if opening.header is not None:
        lead = ""
    elif opening.body is None:
        lead = role
    else:
        lead = f"{'TEXT' if opening.body.is_analysis else ''} {token[END]} {role}"

    headers_and_bodies = []
    if content is not None:
        headers_and_bodies.append((f'{token[CHANNEL]} "final"', as_lark_expression(grammar_source(content))))
    for name, schema in arguments.items():
        recipient = json.dumps(f" to={FUNCTIONS}{name}", ensure_ascii=False)
        channel = f'{token[CHANNEL]} "commentary"'
        headers_and_bodies.append((f"({channel} {recipient} | {recipient} {channel})", f"%json {json.dumps(schema)}"))

    # One message of reasoning at most. A model that is denied the channel it wants could otherwise reason for ever.
    rules = [
        f"start: {lead} reasoning? ({' | '.join(f'last_{index}' for index in range(len(headers_and_bodies)))})",
        f'reasoning: {token[CHANNEL]} "analysis" {token[MESSAGE]} TEXT {token[END]} {role}',
        f'content_type: " json" | " "? {token[CONSTRAIN]} "json"',
        "TEXT: /(?s:.*)/",
    ]
    for index, (header, body) in enumerate(headers_and_bodies):
        rules.append(f"last_{index}: {header} content_type? {token[MESSAGE]} body_{index}")
        rules.append(f"body_{index}: {body}")
    return GuidedDecodingParams(grammar="\n".join(rules))
