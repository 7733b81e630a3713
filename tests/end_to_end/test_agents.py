"""An agent's loop on a trained model."""

import json
import re

import jsonschema

from logitrt import GuidedDecodingParams, SamplingParams
from support.checkpoints import SMOL
from support.tools import SCHEMA

SYSTEM = """Answer with tool calls only, joined by >>>. Examples:
Weather in Oslo and in Lima? weather("Oslo")>>>weather("Lima")
Time in Rome? time("Rome")
Weather in Kyiv and time in Bern? weather("Kyiv")>>>time("Bern")"""


def test_choose_a_tool_then_its_arguments_until_no_call_follows(open_llm):
    llm, pattern = open_llm(SMOL), r'\("[A-Z][a-z]{2,8}"\)'
    messages = [{"role": "system", "content": SYSTEM}]
    for question, answer in (
        ("Weather in Oslo and in Lima?", 'weather("Oslo")>>>weather("Lima")'),
        ("Weather in Kyiv and in Bern?", 'weather("Kyiv")>>>weather("Bern")'),
    ):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    messages.append({"role": "user", "content": "Weather in Paris and in Tokyo?"})
    text = llm.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    params = SamplingParams(guided_decoding=GuidedDecodingParams(regex=f"{pattern}(>>>)?"), stop=">>>")
    calls, endings, known = [], [], 0
    while not endings or (endings[-1] == ">>>" and len(calls) < 4):
        before = llm.stats()["computed_tokens"]
        name = llm.choose(text, ["weather", "time"]).choice
        assert not calls or llm.stats()["computed_tokens"] - before < 12
        known = len(llm.tokenizer.encode(text))
        result = llm.generate(text + name, params)
        output = result.outputs[0]
        assert (
            result.cached_tokens >= known - 1 and output.finish_reason == "stop" and re.fullmatch(pattern, output.text)
        )
        calls.append(name + output.text)
        endings.append(output.stop_reason)
        text += f"{calls[-1]}>>>"
    assert (calls, endings) == (['weather("Paris")', 'weather("Tokyo")'], [">>>", None])

    params = SamplingParams(
        max_tokens=80, n=12, temperature=1.2, seed=0, guided_decoding=GuidedDecodingParams(json=SCHEMA)
    )
    finished = [
        each.text
        for each in llm.chat([{"role": "user", "content": "Order tea."}], params).outputs
        if each.finish_reason == "stop"
    ]
    assert len(finished) > 9
    for each in finished:
        jsonschema.validate(json.loads(each), SCHEMA)
