"""Turns `GuidedDecodingParams` into a grammar that the engine can enforce."""

import re

from logitrt.api.compat.rules import check_attributes
from logitrt.api.compat.tensorrt_llm import GUIDED_RULES
from logitrt.api.inputs import grammars, validation
from logitrt.api.inputs.model_info import ModelInfo
from logitrt.api.params import GuidedDecodingParams
from logitrt.runtime.guided.pool import GrammarError
from logitrt.runtime.messages import Grammar

_LITERAL = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?<!<)/(?:\\.|[^/\\\n])*+/?')  # a string or a pattern, in Lark or GBNF


def checked_grammar(
    model_info: ModelInfo,
    name: str,
    guided: GuidedDecodingParams,
    *,
    end_ids: frozenset[int],
    stop_ids: frozenset[int],
    marker_ids: frozenset[int] = frozenset(),
) -> Grammar:
    """`name` says in an error where the grammar came from. The `marker_ids` never stand for their own text."""
    source = grammar_source(guided)
    tokenizer = model_info.require_tokenizer()
    # A special token that stops the request may end the grammar too. An ordinary one is text, which must match.
    end_ids |= (stop_ids & tokenizer.vocabulary.special_ids) - marker_ids
    if not end_ids:
        raise ValueError("guided_decoding needs an end token, and this model has none; set end_id")
    literals = _literal_text(source)
    special_texts = tokenizer.vocabulary.special_texts
    spelled_ids = {token for token in tokenizer.tokenizer_info.special_ids if special_texts[token] in literals}
    try:
        return tokenizer.grammar_pool.checked(Grammar(*source, end_ids, frozenset(spelled_ids - end_ids - marker_ids)))
    except GrammarError as problem:
        raise ValueError(f"{name} {problem}") from None


def _literal_text(source: grammars.GrammarSource) -> str:
    """The text that a grammar spells out. Backslashes are dropped, so an escaped character reads as itself."""
    text = source.text
    if source.kind in ("lark", "grammar"):  # outside its strings and patterns, `<|turn|>` names a token and is not text
        text = "\n".join(_LITERAL.findall(text))
    return text.replace("\\", "")


def grammar_source(guided: GuidedDecodingParams) -> grammars.GrammarSource:
    check_attributes(guided, GUIDED_RULES)
    kinds = [kind for kind in ("json", "regex", "grammar", "choice") if getattr(guided, kind) is not None]
    if validation.flag("json_object", guided.json_object):
        kinds.append("json_object")
    if len(kinds) != 1:
        given = " and ".join(kinds) or "none"
        raise ValueError(f"guided_decoding needs one of json, regex, grammar, choice and json_object, and has {given}")

    (kind,) = kinds
    name = f"guided_decoding's {kind}"
    match kind:
        case "json":
            return grammars.grammar_from_schema(name, guided.json)
        case "json_object":
            return grammars.grammar_from_schema(name, {"type": "object"})
        case "choice":
            return grammars.grammar_from_choices(name, guided.choice)
        case "regex":
            return grammars.grammar_from_text(name, "regex", guided.regex)
        case _:
            return grammars.grammar_from_text(name, "grammar", guided.grammar)
