"""Checks of the arguments that are not arrays, and the memos of plans. Each check gives a value fit to be their key."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, SupportsIndex, TypeAlias, TypeVar

import numpy as np

from . import replay

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = SupportsIndex | str | Sequence[Ints]
Frozen: TypeAlias = Any  # an int, a string, or nested tuples of ints

LARGEST_WINDOW_ARGUMENT = 2**31 - 1  # so that a product of two fits in 64 bits
_SEQUENCES = tuple, list, range
_LONGEST_SEQUENCE = 6  # Paddle's flat padding of three axes
_MOST_PLANS = 512  # in one memo; budget.py bounds the bytes of them all

_memos: list[Any] = []

Plan = TypeVar("Plan")


def memoised(planner: Callable[..., Plan]) -> Callable[..., Plan]:
    """Plans are kept by shape and options, never by array."""
    memo = lru_cache(maxsize=_MOST_PLANS)(planner)
    _memos.append(memo)
    return memo


def forget_plans() -> None:
    """Drop every plan. The budget does so when it is spent, and a test must if it changes a planner or a device."""
    replay.forget()
    for memo in _memos:
        memo.cache_clear()


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool | np.bool_):
        with suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} is {value!r}; expected an integer")


def flag(name: str, value: Any) -> bool:
    if value is False or value is True:
        return value
    if isinstance(value, int | np.integer | np.bool_):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; expected True or False")


def freeze(name: str, value: Any, depth: int = 2) -> Frozen:
    """A window's option, whose sequences may nest `depth` deep."""
    if type(value) is int:
        return value
    if depth and (isinstance(value, _SEQUENCES) or (isinstance(value, np.ndarray) and value.ndim)):
        if len(value) > _LONGEST_SEQUENCE:
            raise ValueError(f"{name} has over {_LONGEST_SEQUENCE} values; expected one, or one for each spatial axis")
        return tuple([freeze(name, item, depth - 1) for item in value])
    return value if isinstance(value, str) else integer(name, value)


def bounded(name: str, value: Frozen, least: int) -> int:
    if not isinstance(value, int):
        raise TypeError(f"{name} has {value!r}; expected an integer")
    if not least <= value <= LARGEST_WINDOW_ARGUMENT:
        raise ValueError(f"{name} has {value}; expected at least {least} and at most {LARGEST_WINDOW_ARGUMENT}")
    return value


def _for_each_axis(name: str, value: Frozen, rank: int) -> tuple[Frozen, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ValueError(f"{name} is {value}; expected one value, or one for each of the {rank} spatial axes")
    return value


def per_axis(name: str, value: Frozen, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(bounded(name, item, least) for item in _for_each_axis(name, value, rank))


def padding_per_axis(value: Frozen, rank: int, name: str = "padding") -> tuple[tuple[int, int] | None, ...]:
    """Each axis's (before, after), or None for "same"."""
    if isinstance(value, str):
        if value.lower() not in ("same", "valid"):
            raise ValueError(f"{name} is {value!r}; expected 'same', 'valid' or integers")
        return (None,) * rank if value.lower() == "same" else ((0, 0),) * rank
    pairs = []
    for item in _for_each_axis(name, value, rank):
        pair = item if isinstance(item, tuple) else (item, item)
        if len(pair) != 2:
            raise ValueError(f"{name} is {value}; expected an integer or a (before, after) pair for each axis")
        pairs.append(pair)
    return tuple((bounded(name, before, 0), bounded(name, after, 0)) for before, after in pairs)


def text(name: str, value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise TypeError(f"{name} is {value!r}; expected a string")


def real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    try:
        return float(value)
    except OverflowError:
        return math.inf


def non_negative(name: str, value: Any) -> float:
    number = real(name, value)
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} is {value!r}; expected a finite number, at least 0")
    return number


def check_epsilon(epsilon: Any) -> float:
    return non_negative("epsilon", epsilon)


def check_momentum(momentum: Any) -> float:
    value = real("momentum", momentum)
    if not 0 <= value <= 1:
        raise ValueError(f"momentum is {momentum!r}; expected a number from 0 to 1")
    return value
