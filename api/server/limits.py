"""What one request may ask. Each is far above real use, and is checked before the work that it bounds."""

from logitrt.api.server.errors import ApiError

BODY_BYTES = 32 * 2**20
NESTING = 32
PROMPTS = 4096  # also sequences to score, and choices
SAMPLES = 128
SEQUENCES = 8192  # prompts times n
ALTERNATIVES = 1024
STOPS, STOP_CHARACTERS = 256, 1024  # also bad strings, and tools
GRAMMAR_SIZE = 2**20
CHARACTERS_PER_POSITION = 128  # of one text, so that a hopeless one is not tokenised first
INPUT_SIZE = 2**25  # characters or ids, counting a shared context once for each sequence
ANSWER_VALUES = 5_000_000


def require(what: str, amount: int, most: int, param: str | None = None) -> None:
    if amount > most:
        raise ApiError(400, f"{what} is {amount:,}, and the limit is {most:,}", param, "limit_exceeded")


def require_answer(values: int) -> None:
    require("the number of tokens and logprobs that the answer could hold", values, ANSWER_VALUES)
