"""What prepared layers share: parameters that follow `x` to its device, and pickling."""

from __future__ import annotations

from typing import Any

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
            return None if array is None else backend.store(np.ascontiguousarray(array, dtype))

        wide = WIDE[dtype]
        return Weights(upload(self.weight, dtype), upload(self.scale, wide), upload(self.bias, wide), Memo())


class Layer:
    """Pickles as the arguments that make it. Pickles name each subclass's module, so those must stay importable."""

    _arguments: dict[str, Any]

    def __getstate__(self) -> dict[str, Any]:
        return {"format": PICKLE_FORMAT, "arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != PICKLE_FORMAT:
            raise ValueError(f"this layer was pickled in format {state['format']}; upgrade ndnn to load it")
        self._prepare(**state["arguments"])

    def _prepare(self, *arguments: Any, **options: Any) -> None:
        """Check and copy the constructor's arguments, and set `_arguments`."""
        raise NotImplementedError
