"""The fully connected operator."""

from __future__ import annotations

import math
from typing import Any

from ._arrays import adopt, adopt_anywhere, deliver, filled, host_copy, result, take_input
from ._backend import WIDE, Array, Backend, DType, FCKernel, FCProblem, Shape, Weights
from ._geometry import check_result_size
from ._layer import Layer, StoredWeights
from ._options import flag, integer, is_relu, memoised

_WEIGHT_PADDING = 4
_WHY_TRANSPOSE = ": weight is (in, out) here, and (out, in) in PyTorch"


def _unpadded(weight: Array, padding_weights: bool) -> Array:
    if weight.ndim != 2:
        raise ValueError(f"weight has shape {weight.shape}; expected two axes, (K, N)")
    if not flag("padding_weights", padding_weights):
        return weight
    if min(weight.shape) < _WEIGHT_PADDING:
        raise ValueError(f"weight has shape {weight.shape}; expected (K + 4, N + 4), as padding_weights is set")
    return weight[:-_WEIGHT_PADDING, :-_WEIGHT_PADDING]


def _check_bias(bias: Array, columns: int, depth: int | None = None) -> Array:
    """Give the weight's `depth` if no `x` has confirmed it yet."""
    if bias.shape != (columns,) and bias.shape != (1, columns):
        advice = f". weight.T would fit{_WHY_TRANSPOSE}" if bias.shape in ((depth,), (1, depth)) else ""
        raise ValueError(f"bias has shape {bias.shape}; expected ({columns},) or (1, {columns}){advice}")
    return bias


def _weight_advice(shape: Shape, kept: int, depth: int, columns: int) -> str:
    """A sentence to end an error with: the smallest change under which the weight fits `x`."""
    if math.prod(shape[kept:]) == columns:
        return f". weight.T would fit{_WHY_TRANSPOSE}"
    depths = [math.prod(shape[axis:]) for axis in range(len(shape))]
    for length, change, why in ((depth, "", ""), (columns, "weight.T with ", _WHY_TRANSPOSE)):
        if axes := [axis for axis, each in enumerate(depths) if each == length]:
            return f". {change}in_num_col_dims={axes[-1]} would fit{why}"
    return ""


def _kept_axes(in_num_col_dims: Any) -> int | None:
    if in_num_col_dims is None:
        return None
    kept = integer("in_num_col_dims", in_num_col_dims)
    if kept < 0:
        raise ValueError(f"in_num_col_dims is {kept}; expected a number of leading axes of x")
    return kept


@memoised
def _plan(
    backend: Backend, shape: Shape, dtype: DType, weight_shape: Shape, kept: int | None, relu: bool, prepared: bool
) -> tuple[Shape, FCKernel | None]:
    if not shape:
        raise ValueError("x has shape (); expected at least one axis")
    if kept is None:
        kept = len(shape) - 1
    elif kept >= len(shape):
        raise ValueError(f"in_num_col_dims is {kept}; expected fewer than the {len(shape)} axes of x")
    rows, (depth, columns) = math.prod(shape[:kept]), weight_shape
    if math.prod(shape[kept:]) != depth:
        raise ValueError(
            f"weight is for K = {depth}, N = {columns}; expected K = {math.prod(shape[kept:])}, "
            f"as x has shape {shape} and in_num_col_dims is {kept}{_weight_advice(shape, kept, depth, columns)}"
        )
    y_shape = check_result_size((*shape[:kept], columns))
    if rows * columns == 0:
        return y_shape, None
    if depth:
        return y_shape, backend.fc(FCProblem(dtype, rows, depth, columns, relu, prepared))

    def empty_sum(x: Array, weights: Weights, y: Array, /) -> None:
        zeros = Weights(filled(backend, (1, columns), dtype, 0), None, weights.bias)
        backend.fc(FCProblem(dtype, rows, 1, columns, relu, False))(filled(backend, (rows, 1), dtype, 0), zeros, y)

    return y_shape, empty_sum


def fc(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    in_num_col_dims: int | None = None,
    padding_weights: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute ``activation(x @ weight + bias)``.

    Parameters
    ----------
    x : array
        float16, float32 or float64. Its trailing axes are flattened to ``K``.
    weight : array of shape (K, N)
        A transposed view, such as ``torch_weight.T``, is read in place.
    bias : array of shape (N,) or (1, N), optional
    activation : {None, "relu"}
    in_num_col_dims : int, optional
        How many leading axes of `x` are kept. By default, all but the last.
    padding_weights : bool
        If true, `weight` is ``(K + 4, N + 4)`` and only ``weight[:K, :N]`` is read.
    out : array, optional
        Where to write the result.

    Returns
    -------
    array
        The kept axes of `x`, then ``N``.

    Examples
    --------
    >>> ndnn.fc(np.array([1.0, 2.0]), [[1, -1], [1, -1]], [0.5, 0.5], activation="relu")
    array([3.5, 0. ])
    """
    backend, x = take_input(x)
    dtype = x.dtype
    weight = _unpadded(adopt(backend, "weight", weight), padding_weights)
    shape, kernel = _plan(
        backend, x.shape, dtype, weight.shape, _kept_axes(in_num_col_dims), is_relu(activation), False
    )
    if bias is not None:
        bias = backend.dense(_check_bias(adopt(backend, "bias", bias), shape[-1]), WIDE[dtype])
    weight = backend.matrix(weight, dtype)
    y = result(backend, out, shape, dtype, (x, weight, bias))
    if kernel:
        kernel(x, Weights(weight, None, bias), y)
    return deliver(backend, y, out)


def pad_weights(weight: Array) -> Array:
    """Give `weight` the four extra rows and columns that ``padding_weights=True`` expects.

    Parameters
    ----------
    weight : array of shape (K, N)

    Returns
    -------
    array of shape (K + 4, N + 4)
        Of the same type and on the same device. The padding is 0.

    Examples
    --------
    >>> ndnn.pad_weights(np.ones((2, 3))).shape
    (6, 7)
    """
    backend, weight = adopt_anywhere("weight", weight)
    shape = tuple(length + _WEIGHT_PADDING for length in _unpadded(weight, False).shape)
    padded = filled(backend, shape, weight.dtype.newbyteorder("="), 0)
    deliver(backend, weight, _unpadded(padded, True))
    return padded


class FC(Layer):
    """A fully connected layer that copies its parameters and packs them once.

    ``layer(x, *, out=None)`` gives what `fc` gives, on the device of `x`.

    Parameters
    ----------
    weight, bias, activation, in_num_col_dims, padding_weights
        As in `fc`.

    Examples
    --------
    >>> layer = ndnn.FC(np.eye(2), [1, -5], activation="relu")
    >>> layer(np.array([[1, 2]], np.float32))
    array([[2., 0.]], dtype=float32)
    """

    _derived = "_kept", "_relu", "_weights", "_weight_shape"

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        activation: str | None = None,
        in_num_col_dims: int | None = None,
        padding_weights: bool = False,
    ) -> None:
        self._prepare(
            _unpadded(adopt_anywhere("weight", weight)[1], padding_weights), bias, activation, in_num_col_dims
        )

    def _prepare(self, weight: Array, bias: Array | None, activation: str | None, in_num_col_dims: int | None) -> None:
        self._kept, self._relu = _kept_axes(in_num_col_dims), is_relu(activation)
        weight = host_copy("weight", weight)
        if bias is not None:
            bias = _check_bias(host_copy("bias", bias), weight.shape[1], weight.shape[0])
        self._weights, self._weight_shape = StoredWeights(weight, None, bias), weight.shape
        self._arguments = {"weight": weight, "bias": bias, "activation": activation, "in_num_col_dims": self._kept}

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        backend, x = take_input(x)
        dtype = x.dtype
        shape, kernel = _plan(backend, x.shape, dtype, self._weight_shape, self._kept, self._relu, True)
        y = result(backend, out, shape, dtype, (x,))
        if kernel:
            kernel(x, self._weights.on(backend, dtype), y)
        return deliver(backend, y, out)
