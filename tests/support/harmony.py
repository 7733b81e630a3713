"""A tokenizer and a chat template in harmony, gpt-oss's format."""

from logitrt.api.generation.harmony.channels import MARKERS
from support.checkpoints import byte_level_tokenizer

# It has the quirks of the model's own: it needs each tool's description, writes one call of a message, names a result
# after the latest call, reads `thinking`, drops it once a final message follows, and ends a last turn with <|return|>.
TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
    "{% for tool in tools or [] %}"
    "<|start|>developer<|message|>{{ tool.function.name + ': ' + tool.function.description }}<|end|>"
    "{% endfor %}"
    "{% set latest = namespace(name=none) %}"
    "{% for m in messages %}"
    "{% set is_last = loop.last and not add_generation_prompt %}"
    "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}"
    "{% set answers = later | rejectattr('tool_calls') | list %}"
    "{% if m.role == 'user' %}<|start|>user<|message|>{{ '' + m.content }}<|end|>"
    "{% elif m.role == 'tool' %}"
    "<|start|>functions.{{ latest.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>"
    "{% elif m.tool_calls %}"
    "{% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if (m.content or m.thinking) and not answers %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% endif %}"
    "{% set latest.name = m.tool_calls[0].function.name %}"
    "<|start|>assistant to=functions.{{ latest.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}"
    "{% if is_last and m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ '' + m.content }}{{ '<|return|>' if is_last else '<|end|>' }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


def harmony_tokenizer():
    """Neither <|return|> nor <|call|> is its EOS, as in checkpoints that leave them out of their end tokens."""
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(list(MARKERS), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer
