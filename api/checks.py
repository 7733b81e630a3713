"""Checks of single arguments. Each returns the value in its plain type, or raises `ValueError` naming it."""

import math
import reprlib
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from logitrt.plugins.arrays import Array


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def integer(name: str, value: Any, least: int | None = None) -> int:
    if not is_integer(value) or (least is not None and value < least):
        bound = "" if least is None else f" of at least {least}"
        raise ValueError(f"{name} must be an integer{bound}, not {reprlib.repr(value)}")
    return int(value)


def optional_integer(name: str, value: Any, least: int | None = None) -> int | None:
    return None if value is None else integer(name, value, least)


def number(name: str, value: Any, low: float, high: float = math.inf) -> float:
    largest = min(high, float(np.finfo(np.float32).max))
    if not isinstance(value, Real) or isinstance(value, bool) or value < low or not value <= largest:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a finite number {span}, not {reprlib.repr(value)}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string, not {reprlib.repr(value)}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode: it has a lone surrogate at index {error.start}") from None
    return str(value)


def token_ids(name: str, values: Any, vocab_size: int) -> Array:
    """A private int32 copy of a flat list of ids, all within the vocabulary."""
    if hasattr(values, "tolist") and not isinstance(values, np.ndarray):  # a tensor, on any device
        values = values.tolist()
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.ndim == 1:
        ids = values
    else:
        if (
            isinstance(values, str | bytes | dict)
            or not isinstance(values, Iterable)
            or getattr(values, "ndim", 1) == 0
        ):
            raise ValueError(f"{name} must be a list of token ids, not {reprlib.repr(values)}")
        values = list(values)
        if not {*map(type, values)} <= {int}:
            for value in values:
                if not is_integer(value):
                    raise ValueError(f"{name} must hold token ids (integers), not {reprlib.repr(value)}")
        try:
            ids = np.array(values, np.int64)
        except OverflowError:
            ids = np.array(values, object)
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise ValueError(f"{name} has token id {bad}, out of range: this model's ids run from 0 to {vocab_size - 1}")
    return ids.astype(np.int32)
