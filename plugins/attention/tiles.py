"""The units of work of the attention kernels, as structs that plan.py fills and attention.cu reads.

row      One query head of one token, for a given K/V head. Row r is head r % group of the step's token r // group.
split    A fixed number of consecutive keys, starting at a multiple of that number.
span     A range of rows, against a range of one sequence's keys.
slice    One K/V head's value columns, or half of them if they are too many for a warp's registers. Both halves
         compute the same scores.
tile     What one block computes for one slice. A wide tile has many rows, and a narrow tile has few.
total    A row's running softmax: its weighted sum of values, its sum of weights, and its peak score.
carry    A total that a wide tile leaves after a shared prefix, and that a narrow tile continues from.
partial  A total over only some of a row's splits. A merge combines the partials into the row's result.
"""

import numpy as np

from logitrt.plugins.attention.shape import AttentionShape
from logitrt.plugins.batch import LOOKUP
from logitrt.utils.arrays import ceil_div, round_up
from logitrt.utils.structs import column_of, int32_struct, num_words

NARROW_ROWS = 16
WIDE_MIN_TOKENS = 65  # a smaller step has only narrow tiles, so the kernel for wide ones is not launched
WARPS_PER_MULTIPROCESSOR = 4  # running this many narrow tiles at once keeps the memory busy
MAX_SLICE_DIM = 256
PARTIAL_EXTRA_FLOATS = 4  # after a partial's values come its peak, its sum, and padding to 16 bytes
PARTIAL_TOKENS = 8192  # the scratch memory holds at most this many partials for every head
_MAX_SLICED_FLOATS = 2**26  # what heads of several slices may have for partials, and again for carries

# A span starts with its sequence's LOOKUP. `key_begin` is always the start of a split.
SPAN = np.dtype(LOOKUP.descr + int32_struct("first_row", "num_rows", "key_begin", "key_end").descr)
FIRST_ROW = column_of(SPAN, "first_row")
NUM_ROWS = column_of(SPAN, "num_rows")
KEY_BEGIN = column_of(SPAN, "key_begin")
KEY_END = column_of(SPAN, "key_end")
SPAN_WORDS = num_words(SPAN)

# If a wide tile has the rows of several sequences, its span's keys are a prefix that all of them share.
# The rest of each sequence's keys is then a tail (a span in the step's `tails`), or is left to a narrow tile.
WIDE_TILE = np.dtype([("span", SPAN), ("first_tail", np.int32), ("num_tails", np.int32)])
FIRST_TAIL = column_of(WIDE_TILE, "first_tail")
NUM_TAILS = column_of(WIDE_TILE, "num_tails")
TO_CARRY = -1  # as a number of tails: the tile leaves carries for narrow tiles

# A narrow tile has the rows of one sequence. `from_carry` says whether it starts from carries.
NARROW_TILE = np.dtype([("span", SPAN), ("from_carry", np.int32), ("merge", np.int32)])
FROM_CARRY = column_of(NARROW_TILE, "from_carry")
MERGE_INDEX = column_of(NARROW_TILE, "merge")
NO_MERGE = -1  # as a merge index: no other tile has these rows

TILE_WORDS = num_words(WIDE_TILE)  # both kinds have this size, so the planner can turn one into the other

# Rows whose keys are divided among `num_tiles` narrow tiles.
# Each row has one partial for all its splits up to and including `first_split`, and one for each later split.
MERGE = int32_struct("first_row", "num_rows", "first_split", "split_end", "first_partial", "num_tiles")


def split_keys(shape: AttentionShape) -> int:
    """The keys in a split. A warp's registers hold both its totals and a split's scores, so large heads get fewer."""
    return 128 if shape.head_dim <= 64 else 64


def wide_rows(shape: AttentionShape) -> int:
    """The most rows in a wide tile. In half precision, their queries fit the shared memory of every GPU."""
    if shape.head_dim > 512:
        return 48
    return 128 if shape.head_dim <= 128 else 64


def narrow_tiles_per_token(shape: AttentionShape) -> int:
    return ceil_div(shape.group, NARROW_ROWS)


def head_slices(shape: AttentionShape) -> int:
    return ceil_div(shape.value_dim, MAX_SLICE_DIM)


def num_slices(shape: AttentionShape) -> int:
    """Over all K/V heads."""
    return shape.kv_heads * head_slices(shape)


def slice_dim(shape: AttentionShape) -> int:
    """Tensor cores multiply 16 dimensions at a time."""
    return round_up(ceil_div(shape.value_dim, head_slices(shape)), 16)


def partial_floats(shape: AttentionShape) -> int:
    """The size of a row's partial or carry, over the slices of its head."""
    return head_slices(shape) * (slice_dim(shape) + PARTIAL_EXTRA_FLOATS)


def scratch_tokens(shape: AttentionShape, wanted: int) -> int:
    """How many of `wanted` tokens get room for a total of every head."""
    if head_slices(shape) == 1:
        return wanted
    return min(wanted, _MAX_SLICED_FLOATS // (shape.heads * partial_floats(shape)))
