"""The interface between the scheduler and a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from logitrt.plugins.batch import Batch
from logitrt.plugins.images import Tile
from logitrt.utils.arrays import Array

if TYPE_CHECKING:  # importing it would load the builder, and with it ONNX and our CUDA code
    from logitrt.build.weights.update import Update
    from logitrt.runtime.backends.image_features import ImageFeatures

_MAX_STEP_CELLS = 2**22
_NO_WORDS = np.empty(0, np.int32)


class Pace(NamedTuple):
    """Keeps steps short, on a device so slow that a full step would hold up new requests for seconds."""

    prefill_tokens: int  # in a step, near the start of their sequences
    doubling_position: int  # where attention has doubled the cost of a token


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler and the executor agree on.

    They also fix the size of the slot table, in which the executor looks up the K/V slot of each position.
    """

    max_batch_size: int  # sequences that generate at once
    max_num_tokens: int  # tokens in one step
    max_seq_len: int
    kv_tokens: int  # slots in the K/V pool
    pace: Pace | None = None
    bidirectional_images: bool = False  # an image's adjacent tokens see each other, so they must share a step
    patch_cost: float = 0.0  # the vision tower takes about as long over a patch as the decoder over this many tokens
    max_loras: int = 0  # different adapters in one step; 0 if requests may not have one
    max_lora_rank: int = 0
    state_slots: int = 0  # for the states of recurrent layers: those of running sequences, and snapshots
    window_tokens: int = 0  # slots in the sliding-window layers' own pool; 0 if they have `kv_tokens`, like the others
    window: int = 0  # with `window_tokens`, the most keys that such a layer's query sees, its own included

    @property
    def row_cells(self) -> int:
        """The slot table starts with a row of cells for each sequence that may generate at once."""
        return self.max_batch_size * self.max_seq_len

    @property
    def step_cells(self) -> int:
        """The cells after those, which every step fills anew for the sequences that it only scores."""
        worst_case = self.max_num_tokens * self.max_seq_len  # each token ends a sequence of full length
        return max(self.max_seq_len, min(worst_case, _MAX_STEP_CELLS))

    @property
    def table_size(self) -> int:
        return self.row_cells + self.step_cells


class LmHeadBatch(NamedTuple):
    """What a step asks of its logits: one row for each token to score or to sample."""

    lm_head_rows: Array  # LM_HEAD_ROW; the executor sets their `record` offsets
    selected_ids: Array = _NO_WORDS  # the rows' `selected_at` point into this
    processors: Array = _NO_WORDS  # the rows' packed logits processors, in the rows' order
    # The `req_index` and the tokens so far of each sequence that starts to sample with logits processors.
    histories: Sequence[tuple[int, Array]] = ()


class VisionTower(Protocol):
    """A back end's vision tower and projector."""

    def encode(self, tile: Tile) -> Array:
        """The tile's features, as float32 [rows, feature width]. The same tile always gives the same bits."""

    def newline(self) -> Array:
        """The feature that `NEWLINE` stands for, as float32 [feature width]."""


class Executor(Protocol):
    """A step is one `forward` and then one `sample`. Steps run in that order, and both calls take plain data.

    The two are apart so that the host can compute grammar bitmasks while the device runs the layers.
    """

    limits: Limits
    depth: int  # how many steps may be in flight
    step_sizes: list[int]  # token counts that together reach every code path of its libraries, for checks
    image_features: "ImageFeatures | None"  # None for a text model; never replaced, since the scheduler holds it

    def forward(self, batch: Batch) -> None:
        """Starts the model's layers on a step's tokens."""

    def sample(self, rows: LmHeadBatch) -> Callable[[], Array]:
        """Starts the LM head and the sampler on the hidden states of the last `forward`.

        Returns a function that waits for the step, and gives the rows' records end to end.
        """

    def update_weights(self, update: "Update") -> None:
        """Only with no step in flight.

        If it raises `ValueError` or `OSError`, the old weights are whole. After any other error, no weights are.
        """

    def sleep(self, level: int) -> None:
        """Frees the K/V pool, the adapters and the device's weights. Only with no step in flight.

        Level 1 keeps the weights on the host, and level 2 drops them. `update_weights` works asleep too. After level 2,
        the caller runs no step until updates, before or after `wake_up`, have written every weight.
        If it raises `ValueError` or `MemoryError`, nothing has changed. Level 2 may follow level 1 directly.
        """

    def wake_up(self) -> None:
        """Undoes `sleep`, with an empty cache. If it raises `MemoryError`, the executor is still asleep."""

    def close(self) -> None: ...
