"""What one request may ask for. Each limit is far above real use, and is checked before the work that it bounds."""

from collections.abc import Sequence, Sized

from logitrt.api.server.errors import ApiError

MAX_BODY_BYTES = 32 * 2**20
MAX_NESTING = 32
MAX_JSON_OBJECTS = 250_000  # strings, lists and objects
MAX_JSON_VALUES = 6_000_000  # a full body of ids has about this many
MAX_JSON_VALUES_WITHOUT_IDS = 500_000
MAX_PROMPTS = 4096  # also of sequences to score, and of choices over all the contexts
MAX_MESSAGES = 4096
MAX_PARTS = 16_384  # parts and tool calls, in all the messages
MAX_IMAGES = 32  # different ones
MAX_HELD_IMAGE_BYTES = 2**31  # preprocessed, over all requests; past it, new requests with images wait
MAX_SAMPLES = 128  # `n` or `best_of`
MAX_SEQUENCES = 8192  # prompts times samples
MAX_TOP_LOGPROBS = 1024
MAX_STOP_STRINGS = 256  # also of bad strings
MAX_STOP_CHARACTERS = 1024
MAX_LISTED_IDS = 4096  # stop ids, banned ids or biased ids
MAX_PROCESSOR_ENTRIES = 2**22  # each prompt gets a copy of the listed ids and bad strings
MAX_TOOLS = 256
MAX_GRAMMAR_CHARACTERS = 2**20  # of a schema or grammar, or of all the tools
# A text may have the larger of these two. They bound the work where a tokenizer cannot show early that it is too long.
MAX_TEXT_CHARACTERS = 2**20
MAX_CHARACTERS_PER_POSITION = 16
MAX_CONVERSATION_TEXTS = 4  # a template may drop earlier reasoning, so the messages may be as long as this many texts
MAX_RENDERED_SIZE = 2**25  # characters and values; a conversation counts once for each of its turns that is scored
MAX_RENDERED_ITEMS = 2**17  # messages, parts and tools, counted likewise
MAX_WINDOWED_CHARACTERS = 2**22  # of a text that is scored in windows
MAX_WINDOWS = 8192
MAX_TOKEN_STRINGS = 4096
MAX_TOKENIZE_BYTES = 5_000_000
MAX_DETOKENIZE_TOKENS = 2**20
MAX_INPUT_SIZE = 2**25  # characters or ids; a shared context counts once for each sequence
MAX_RESPONSE_VALUES = 5_000_000
MAX_RESPONSE_BYTES = 2**28
MAX_PROMPT_LOGPROBS = 2**25  # entries; they wait as arrays, and their JSON is written as the client reads it
MAX_LOADED_ADAPTERS = 256
MAX_NAME_CHARACTERS = 4096  # of an adapter's name, or of a path on the server
MAX_WORKER_THREADS = 64  # requests whose bodies or answers are worked on at once; more wait
MAX_DECODED_BYTES = 2**25  # of text made from the request's ids, by /detokenize or by echo


def check(what: str, amount: int, limit: int, param: str | None = None) -> None:
    if amount > limit:
        raise ApiError(400, f"{what} is {amount:,}, and the limit is {limit:,}", param=param, code="limit_exceeded")


def longest_text(max_seq_len: int) -> int:
    return max(MAX_TEXT_CHARACTERS, MAX_CHARACTERS_PER_POSITION * max_seq_len)


def check_text_sizes(
    param: str, texts: Sequence[Sized | None], *, max_seq_len: int, repeats: int = 1, has_window: bool = False
) -> None:
    """Each of `texts` is a string or a list of ids, and will be used `repeats` times."""
    sizes = [len(text) for text in texts if text is not None]
    longest = max(longest_text(max_seq_len), MAX_WINDOWED_CHARACTERS if has_window else 0)
    check(f"the length of a text in {param}", max(sizes, default=0), longest, param)
    check(f"the total size of {param}", sum(sizes) * repeats, MAX_INPUT_SIZE, param)


def check_longest_piece(param: str, length: int, max_seq_len: int) -> None:
    """A longer text is tokenised in pieces, which end between words."""
    check(f"the longest part of {param} with no break between words", length, longest_text(max_seq_len), param)


def check_num_windows(num_windows: int) -> None:
    check("the number of windows", num_windows, MAX_WINDOWS, "stride")


def check_windowed_size(num_values: int) -> None:
    what = "the number of tokens times window / stride, plus the logprobs that the answer could hold,"
    check(what, num_values, MAX_RESPONSE_VALUES, "stride")


def check_response_size(num_values: int) -> None:
    check("the number of tokens and logprobs that the answer could hold", num_values, MAX_RESPONSE_VALUES)


def check_response_bytes(num_bytes: int) -> None:
    if num_bytes > MAX_RESPONSE_BYTES:
        message = f"the answer is over the limit of {MAX_RESPONSE_BYTES:,} bytes; ask for fewer tokens or logprobs"
        raise ApiError(400, message, code="limit_exceeded")
