"""Every function that has a gradient, as a primitive of the autograd package (https://github.com/HIPS/autograd).

Each has the name, the arguments and the result of the function in `ndnn`. They give first derivatives, in reverse mode.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from operator import attrgetter
from typing import Any, cast

import numpy as np

import ndnn

from . import grad
from ._core.calls import Function
from ._core.conv_bn import ConvBN
from ._core.options import flag
from ._core.types import Array

try:
    from autograd.extend import defvjp_argnums, primitive
    from autograd.tracer import isbox
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("ndnn.autograd needs autograd: install ndnn's autograd extra", name="autograd") from error

__all__ = list(grad.__all__)

Arguments = dict[str, Any]


def _traced(arguments: Arguments) -> Iterator[tuple[str, Any]]:
    """Each argument that autograd is tracing, with its path, such as "x" or "conv1.weight"."""
    for name, value in arguments.items():
        if isbox(value):
            yield name, value
        elif isinstance(value, ConvBN):
            yield from ((f"{name}.{field}", box) for field, box in _traced(vars(value)))


def _typed_like(argument: Any, gradient: Array) -> Array:
    dtype = np.asarray(argument).dtype
    is_whole = dtype.kind in "iub"  # its gradient is not
    return gradient if is_whole else gradient.astype(dtype, copy=False)


class _Call:
    """One call on the tape. Autograd sees only positional arguments, so the traced arrays are passed beside it."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, paths: Sequence[str]) -> None:
        self.function, self.arguments, self.paths = function, arguments, paths
        self.result: Any = None

    def forward(self, arrays: Sequence[Array]) -> Array:
        for path, array in zip(self.paths, arrays, strict=True):
            name, _, field = path.partition(".")
            self.arguments[name] = replace(self.arguments[name], **{field: array}) if field else array
        self.result = self.function(**self.arguments)
        return self.result[0] if isinstance(self.result, tuple) else self.result

    def backward(self, dy: Any, y: Any, arrays: Sequence[Array]) -> list[Array]:
        name = self.function.__name__
        if isbox(dy) or isbox(y):  # an outer trace wants the gradient of this gradient
            raise NotImplementedError(f"ndnn.autograd.{name} has no second derivative")
        wrt = tuple(path.partition(".")[0] for path in self.paths)
        found = getattr(grad, name)(np.asarray(dy, y.dtype), **self.arguments, result=self.result, wrt=wrt)
        gradients = [found if isinstance(found, np.ndarray) else attrgetter(path)(found) for path in self.paths]
        return list(map(_typed_like, arrays, gradients))


def _ndnn_function(call: _Call, *arrays: Array) -> Array:
    return call.forward(arrays)


def _rule(_places: Any, y: Any, positional: Sequence[Any], _keywords: Any) -> Callable[[Any], list[Array]]:
    call, *arrays = positional
    return lambda dy: call.backward(dy, y, arrays)


_on_tape = primitive(_ndnn_function)
defvjp_argnums(_on_tape, _rule)


def _adapt(function: Function, *differentiable: str, saves: str | None = None) -> Function:
    """`differentiable` are the paths that have a gradient. The option `saves` returns what spares the gradient work."""
    signature = inspect.signature(function)

    @wraps(function, updated=())
    def adapted(*positional: Any, **keywords: Any) -> Any:
        arguments = signature.bind(*positional, **keywords).arguments
        traced = dict(_traced(arguments))
        if not traced:
            return function(*positional, **keywords)
        if arguments.pop("out", None) is not None:
            raise TypeError("out is given in a call that autograd traces; expected None, as the tape keeps the arrays")
        for path in traced:
            if path not in differentiable:
                raise TypeError(
                    f"{path} is traced, but {function.__name__} has no gradient for it; expected a constant: "
                    "keep it apart from the parameters that you differentiate"
                )
        hides_saved = False
        if saves:
            hides_saved = not flag(saves, arguments.get(saves, False))
            arguments[saves] = True
        call = _Call(function, arguments, list(traced))
        y = _on_tape(call, *traced.values())
        return (y, *call.result[1:]) if isinstance(call.result, tuple) and not hides_saved else y

    adapted.__module__ = __name__
    return cast(Function, adapted)


_PRODUCT = "x", "weight", "bias", "residual"
_NORM = "x", "scale", "bias", "residual"
_UNITS = [f"{unit}.{field}" for unit in ("conv1", "conv2", "shortcut") for field in ("weight", "scale", "bias")]

# The table: a row for each function of ndnn.grad.
activate = _adapt(ndnn.activate, "x", "residual")
adaptive_avg_pool = _adapt(ndnn.adaptive_avg_pool, "x")
adaptive_max_pool = _adapt(ndnn.adaptive_max_pool, "x", saves="return_indices")
affine_channel = _adapt(ndnn.affine_channel, *_NORM)
attention = _adapt(ndnn.attention, "query", "key", "value", saves="return_stats")
avg_pool = _adapt(ndnn.avg_pool, "x")
batch_norm = _adapt(ndnn.batch_norm, *_NORM)
batch_norm_training = _adapt(ndnn.batch_norm_training, *_NORM)
conv = _adapt(ndnn.conv, *_PRODUCT)
conv_transpose = _adapt(ndnn.conv_transpose, *_PRODUCT)
fc = _adapt(ndnn.fc, *_PRODUCT)
group_norm = _adapt(ndnn.group_norm, *_NORM, saves="return_stats")
instance_norm = _adapt(ndnn.instance_norm, *_NORM, saves="return_stats")
layer_norm = _adapt(ndnn.layer_norm, "x", "scale", "bias", saves="return_stats")
log_softmax = _adapt(ndnn.log_softmax, "x")
max_pool = _adapt(ndnn.max_pool, "x", saves="return_indices")
max_pool2d_with_index = _adapt(ndnn.max_pool2d_with_index, "x")
pool2d = _adapt(ndnn.pool2d, "x")
pool3d = _adapt(ndnn.pool3d, "x")
prelu = _adapt(ndnn.prelu, "x", "slope")
resize = _adapt(ndnn.resize, "x")
resnet_basic_block_training = _adapt(ndnn.resnet_basic_block_training, "x", *_UNITS)
rms_norm = _adapt(ndnn.rms_norm, "x", "scale")
softmax = _adapt(ndnn.softmax, "x")
