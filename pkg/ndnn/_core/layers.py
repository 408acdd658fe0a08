"""What prepared layers share: parameters that follow `x` to its device, and pickling."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import MemberDescriptorType, ModuleType
from typing import Any, ClassVar

import numpy as np

from .device import Device
from .types import WIDE, Array, DType
from .weights import Memo, StoredMatrix, Weights

PICKLE_FORMAT = 1
# Where the earliest pickles look for classes. Later ones name the public module.
_FORMER_MODULES = "ndnn._fc", "ndnn._conv", "ndnn._block"


def _stored(device: Device, array: Array | None, dtype: DType) -> Array | None:
    with np.errstate(all="ignore"):
        return None if array is None else device.store(np.ascontiguousarray(array, dtype))


class StoredWeights:
    """Host parameters that nobody else holds, converted and uploaded once for each device and type."""

    def __init__(self, weight: Array, scale: Array | None, bias: Array | None) -> None:
        self.weight, self.scale, self.bias = weight, scale, bias
        self._copies = Memo()

    def on(self, device: Device, dtype: DType) -> Weights:
        return self._copies.get((device, dtype), self._upload, device, dtype)

    def _upload(self, device: Device, dtype: DType) -> Weights:
        scale, bias = (_stored(device, each, WIDE[dtype]) for each in (self.scale, self.bias))
        return Weights(_stored(device, self.weight, dtype), scale, bias, Memo())


class StoredFCWeights(StoredWeights):
    """The CPU gets no copy of the weight, and asks the `StoredMatrix` for the form that it needs."""

    weight: StoredMatrix

    def _upload(self, device: Device, dtype: DType) -> Weights:
        bias = _stored(device, self.bias, WIDE[dtype])
        if device.name == "cpu":
            return Weights(None, None, bias, Memo(), self.weight)
        return Weights(device.store(self.weight.plain(dtype)), None, bias, Memo())


def _slot_names(cls: type) -> list[str]:
    return [name for base in cls.__mro__ for name, item in vars(base).items() if isinstance(item, MemberDescriptorType)]


class Layer:
    """Pickles as the arguments that make it, and any attributes that a user or a subclass added."""

    _arguments: dict[str, Any]
    _replays: dict[int, Any]  # for `replayed_method`; empty at first
    _derived: ClassVar[tuple[str, ...]]  # the other attributes that `_prepare` sets

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("ndnn._"):
            cls.__module__ = "ndnn"  # so that a pickle names no private module

    def __repr__(self) -> str:
        """With the options, and the shapes of the parameters that are not nested."""
        shown = {name: getattr(value, "shape", value) for name, value in self._arguments.items()}
        fields = (f" {name}={value!r}" for name, value in shown.items() if isinstance(value, int | float | str | tuple))
        return f"<{type(self).__name__}{''.join(fields)}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {"format": PICKLE_FORMAT, "arguments": self._arguments}
        ours = "_arguments", "_replays", *self._derived
        if attributes := {name: value for name, value in vars(self).items() if name not in ours}:
            state["attributes"] = attributes
        if slots := {name: getattr(self, name) for name in _slot_names(type(self)) if hasattr(self, name)}:
            state["slots"] = slots
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != PICKLE_FORMAT:
            raise ValueError(f"this layer was pickled in format {state['format']}; upgrade ndnn to load it")
        vars(self).update(state.get("attributes", {}))
        for name, value in state.get("slots", {}).items():
            object.__setattr__(self, name, value)
        self._prepare(**state["arguments"])

    def _prepare(self, *arguments: Any, **options: Any) -> None:
        """Check and copy the constructor's arguments, and set `_arguments` and `_replays`."""
        raise NotImplementedError


def keep_pickles_loading(find_public: Callable[[str], object]) -> None:
    """Let old pickles find each class where it used to be."""
    for name in _FORMER_MODULES:
        vars(sys.modules.setdefault(name, ModuleType(name)))["__getattr__"] = find_public
