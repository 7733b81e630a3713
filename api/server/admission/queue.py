"""Bounds the number of sequences that the engine has yet to finish, over all requests."""

import numpy as np

from logitrt.api.engine.load import Load
from logitrt.api.server.errors import ApiError

_LARGEST_SHARE = 0.25  # of the queue's places, the most that one request in progress holds


class Admission:
    """A place is free once the engine has finished its sequence, even if the client has not read the answer."""

    def __init__(self, load: Load, max_sequences: int) -> None:
        self._load = load
        self._max_sequences = max_sequences
        self._max_places_of_one = max(1, int(max_sequences * _LARGEST_SHARE))

    def check(self, num_sequences: int) -> None:
        """Raises a 429 if there is no room. Start the job with no `await` between, or another could take the room."""
        num_in_progress = self._load.num_sequences
        # A request that is larger than the whole queue runs when that is empty. Otherwise no retry could ever succeed.
        if not num_in_progress or num_in_progress + num_sequences <= self._max_sequences:
            return
        num_places_held = np.minimum(self._load.group_sizes(), self._max_places_of_one).sum()
        if num_places_held + num_sequences > self._max_sequences:
            message = f"the queue is full ({num_in_progress:,} sequences in progress); retry shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
