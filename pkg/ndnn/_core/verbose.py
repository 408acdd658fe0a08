"""With NDNN_VERBOSE=1, each new plan is described on standard error."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

from .epilogue import PLAIN, Epilogue
from .gather import Gather
from .problems import Axis

IS_ON = os.environ.get("NDNN_VERBOSE", "").strip() not in ("", "0")


def announce(device: Any, problem: Any, method: object, tasks: int) -> None:
    """A planner calls this once for each plan. On a GPU, a task is a block of threads."""
    if IS_ON:
        words = " ".join(_words(problem))
        unit = "task" if tasks == 1 else "tasks"
        sys.stderr.write(f"ndnn: {_operator(problem)} {words} on {device.name}: {method}, {tasks} {unit}\n")


def _operator(problem: Any) -> str:
    """Such as "layer_norm" for a LayerNormProblem."""
    name = type(problem).__name__.removesuffix("Problem")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _words(record: Any) -> Iterator[str]:
    """A word for each field that tells something, also of the records inside it."""
    for name, value in record._asdict().items():
        if value is None or value is False or value is record._field_defaults.get(name):
            continue
        if name == "dtype":
            yield str(value)
        elif value is True:
            yield name
        elif isinstance(value, Epilogue):
            if value != PLAIN:
                yield value.activation.name.lower()
        elif isinstance(value, Enum):
            yield f"{name}={value.name.lower()}"
        elif name == "views":
            continue
        elif name == "lengths":
            yield f"sequences={len(value)}"
        elif name == "leading":
            yield f"batch={_lengths(value) or 1}"
        elif hasattr(value, "_asdict"):
            yield from _words(value)
        elif name == "axes":
            yield from _window_words(value)
        elif name == "gathers":
            yield from _gather_words(value)
        elif name == "placements":
            yield f"placed_in={_lengths(place.size for place in value)}"
        else:
            yield f"{name}={value}"


def _lengths(lengths: Iterable[int]) -> str:
    return "x".join(map(str, lengths))


def _window_words(axes: Iterable[Axis]) -> Iterator[str]:
    axes = [axis for axis in axes if axis != Axis()] or [Axis()]
    yield f"size={_lengths(axis.size for axis in axes)}"
    for name in ("out", "kernel", "stride", "dilation"):
        lengths = [getattr(axis, name) for axis in axes]
        if max(lengths) > 1:
            yield f"{name}={_lengths(lengths)}"
    if any(axis.before or axis.after for axis in axes):
        yield "padding=" + "x".join(f"({axis.before},{axis.after})" for axis in axes)


def _gather_words(gathers: Iterable[Gather]) -> Iterator[str]:
    gathers = [gather for gather in gathers if gather != Gather()] or [Gather()]
    yield f"rule={gathers[-1].rule.name.lower()}"
    if gathers[-1].filter:
        yield f"filter={gathers[-1].filter.name.lower()}"
    yield from _window_words(gather.axis for gather in gathers)
