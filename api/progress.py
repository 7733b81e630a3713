"""Progress bars for calls with many inputs."""

from typing import Any

from tqdm import tqdm


def progress_bar(total: int, unit: str, use_tqdm: bool | None) -> "tqdm[Any]":
    """Unless told otherwise, shown for several inputs on a terminal."""
    hidden = (total < 2 or None) if use_tqdm is None else not use_tqdm
    return tqdm(total=total, unit=unit, disable=hidden)
