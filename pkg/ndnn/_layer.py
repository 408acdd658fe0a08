"""What prepared layers share: parameters that follow `x` to its device, and pickling."""

from __future__ import annotations

from types import MemberDescriptorType
from typing import Any, ClassVar

import numpy as np

from ._backend import WIDE, Array, Backend, DType, Memo, Weights

PICKLE_FORMAT = 1


class StoredWeights:
    """Host parameters that nobody else holds, converted and uploaded once for each device and type."""

    def __init__(self, weight: Array, scale: Array | None, bias: Array | None) -> None:
        self.weight, self.scale, self.bias = weight, scale, bias
        self._copies = Memo()

    def on(self, backend: Backend, dtype: DType) -> Weights:
        return self._copies.get((backend, dtype), self._upload, backend, dtype)

    def _upload(self, backend: Backend, dtype: DType) -> Weights:
        def upload(array: Array | None, dtype: DType) -> Array | None:
            with np.errstate(all="ignore"):
                return None if array is None else backend.store(np.ascontiguousarray(array, dtype))

        wide = WIDE[dtype]
        return Weights(upload(self.weight, dtype), upload(self.scale, wide), upload(self.bias, wide), Memo())


def _slot_names(cls: type) -> list[str]:
    return [name for base in cls.__mro__ for name, item in vars(base).items() if isinstance(item, MemberDescriptorType)]


class Layer:
    """Pickles as the arguments that make it, and any attributes that a user or a subclass added.

    Pickles name each subclass's module, so those must stay importable.
    """

    _arguments: dict[str, Any]
    _derived: ClassVar[tuple[str, ...]]  # the other attributes that `_prepare` sets

    def __getstate__(self) -> dict[str, Any]:
        state = {"format": PICKLE_FORMAT, "arguments": self._arguments}
        ours = "_arguments", *self._derived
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
        """Check and copy the constructor's arguments, and set `_arguments`."""
        raise NotImplementedError
