"""A case as a function of a CuPy array."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..cases import Case
from ..contenders import ours
from ..data import Array, Data, Unit


def with_parameters(data: Data, convert: Callable[[Array], Any]) -> Data:
    """A copy of `data` in which every array but `x` is converted."""

    def converted(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [converted(item) for item in value]
        if isinstance(value, Unit):
            return dataclasses.replace(value, **{name: converted(item) for name, item in vars(value).items()})
        return convert(value) if isinstance(value, np.ndarray) else value

    result = copy.copy(data)
    vars(result).update({name: converted(value) for name, value in vars(data).items() if name != "x"})
    return result


def ndnn_program(case: Case, data: Data, upload: Callable[[Array], Any]) -> Callable[[Any], Any]:
    """The prepared layer where the case has one, and otherwise the function."""
    try:
        return ours.layer(case, data)
    except NotImplementedError:
        return ours.function(case, with_parameters(data, upload))
