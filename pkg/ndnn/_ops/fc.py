"""The fully connected operator, and its gradients."""

from __future__ import annotations

import math
from typing import Any

from .._core.arrays import adopt, adopt_anywhere, check_input, filled, host_copy, take_residual
from .._core.calls import replayed, replayed_method, run_product
from .._core.conversion import converted, weight_matrix
from .._core.device import Device, Kernel, make_kernel
from .._core.epilogue import PLAIN, ActivationName, Epilogue, activation_name, check_activation
from .._core.geometry import Layout, check_result_size
from .._core.gradients import ProductGradients, Wrt, take_exactly, take_result, wanted_fields
from .._core.layers import Layer, StoredFCWeights
from .._core.options import flag, integer, memoised
from .._core.precision import is_fast, may_round, precision_argument
from .._core.problems import FCProblem
from .._core.types import FLOAT16, FLOAT32, WIDE, Array, DType, Shape
from .._core.weights import StoredMatrix, Weights
from .activation import before_activation, residual_gradient
from .bias import bias_gradient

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
def _plan_product(device: Device, problem: FCProblem) -> Kernel | None:
    """None for an empty result."""
    dtype, rows, columns = problem.dtype, problem.rows, problem.columns
    if not rows * columns:
        return None
    if problem.depth:
        return make_kernel(device, problem)
    kernel = make_kernel(device, problem._replace(depth=1, prepared=False, narrow_weight=False))

    def empty_sum(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        zeros = Weights(filled(device, (1, columns), dtype, 0), None, weights.bias)
        kernel(filled(device, (rows, 1), dtype, 0), zeros, residual, y)

    return empty_sum


def _take_rows(x: Any, kept: int | None) -> tuple[Device, Array, bool]:
    """The device, `x`, and whether that is a transposed matrix, which kernels read in place. Any other is dense."""
    device, x, dtype = check_input(x)
    if x.ndim == 2 and kept in (None, 1) and not x.flags.c_contiguous and device.is_ready(x.T):
        return device, x, True
    return device, device.dense(x, dtype), False


def _is_narrow(device: Device, weight_dtype: DType, dtype: DType) -> bool:
    """Whether the kernel is to read a float16 weight beside a float32 `x`."""
    return device.widens_weights and weight_dtype == FLOAT16 and dtype == FLOAT32


def _describe(
    shape: Shape, dtype: DType, weight_shape: Shape, kept: int | None, epilogue: Epilogue, prepared: bool, fast: bool
) -> tuple[FCProblem, Shape]:
    """The problem, and the shape of its result."""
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
    problem = FCProblem(
        dtype=dtype,
        rows=rows,
        depth=depth,
        columns=columns,
        epilogue=epilogue,
        prepared=prepared,
        fast=may_round(fast, dtype),
    )
    return problem, check_result_size((*shape[:kept], columns))


@memoised
def _plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    weight_shape: Shape,
    kept: int | None,
    epilogue: Epilogue,
    prepared: bool,
    fast: bool,
    transposed: bool,
    narrow_weight: bool = False,
) -> tuple[Shape, Kernel | None]:
    problem, y_shape = _describe(shape, dtype, weight_shape, kept, epilogue, prepared, fast)
    return y_shape, _plan_product(device, problem._replace(x_transposed=transposed, narrow_weight=narrow_weight))


@replayed
def fc(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: ActivationName = None,
    residual: Array | None = None,
    in_num_col_dims: int | None = None,
    padding_weights: bool = False,
    precision: str = "full",
    out: Array | None = None,
) -> Array:
    """Compute ``activation(x @ weight + bias + residual)``.

    Parameters
    ----------
    x : array
        float16, float32 or float64. Its trailing axes are flattened to ``K``. A transposed matrix is read in place.
    weight : array of shape (K, N)
        A transposed view, such as ``torch_weight.T``, is read in place.
    bias : array of shape (N,) or (1, N), optional
    activation : str or (str, float), optional
        As in `activate`.
    residual : array of the result's shape, optional
    in_num_col_dims : int, optional
        How many leading axes of `x` are kept. By default, all but the last.
    padding_weights : bool
        If true, `weight` is ``(K + 4, N + 4)`` and only ``weight[:K, :N]`` is read.
    precision : {"full", "fast"}
        ``"fast"`` allows the operands to be rounded where that saves time. The error is then at most 3e-3 of the
        largest magnitude in the result. float64 is never rounded.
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
    kept = _kept_axes(in_num_col_dims)
    device, x, transposed = _take_rows(x, kept)
    dtype = x.dtype
    weight = _unpadded(adopt(device, "weight", weight), padding_weights)
    narrow = _is_narrow(device, weight.dtype, dtype)
    epilogue, fast = check_activation(activation), is_fast(precision)
    shape, kernel = _plan(device, x.shape, dtype, weight.shape, kept, epilogue, False, fast, transposed, narrow)
    if bias is not None:
        bias = device.dense(_check_bias(adopt(device, "bias", bias), shape[-1]), WIDE[dtype])
    weight = weight_matrix(device, weight, FLOAT16 if narrow else dtype)
    return run_product(device, kernel, shape, x, Weights(weight, None, bias), residual, out)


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
    device, weight = adopt_anywhere("weight", weight)
    shape = tuple(length + _WEIGHT_PADDING for length in _unpadded(weight, False).shape)
    padded = filled(device, shape, weight.dtype.newbyteorder("="), 0)
    device.copy(weight, _unpadded(padded, True))
    return padded


class FC(Layer):
    """A fully connected layer that copies its parameters and packs them once.

    ``layer(x, *, residual=None, out=None)`` gives what `fc` gives, on the device of `x`.

    Parameters
    ----------
    weight, bias, activation, in_num_col_dims, padding_weights, precision
        As in `fc`.

    Examples
    --------
    >>> layer = ndnn.FC(np.eye(2), [1, -5], activation="relu")
    >>> layer(np.array([[1, 2]], np.float32))
    array([[2., 0.]], dtype=float32)
    """

    _derived = "_kept", "_epilogue", "_fast", "_weights"

    def __init__(
        self,
        weight: Array,
        bias: Array | None = None,
        *,
        activation: ActivationName = None,
        in_num_col_dims: int | None = None,
        padding_weights: bool = False,
        precision: str = "full",
    ) -> None:
        _, weight = adopt_anywhere("weight", weight)
        self._prepare(_unpadded(weight, padding_weights), bias, activation, in_num_col_dims, precision)

    def _prepare(
        self,
        weight: Array,
        bias: Array | None,
        activation: ActivationName,
        in_num_col_dims: int | None,
        precision: str = "full",
    ) -> None:
        self._fast = is_fast(precision)
        self._kept, self._epilogue = _kept_axes(in_num_col_dims), check_activation(activation)
        weight = StoredMatrix(host_copy("weight", weight))
        if bias is not None:
            bias = _check_bias(host_copy("bias", bias), weight.shape[1], weight.shape[0])
        self._weights, self._replays = StoredFCWeights(weight, None, bias), {}
        self._arguments = {
            "weight": weight,
            "bias": bias,
            "activation": activation_name(self._epilogue),
            "in_num_col_dims": self._kept,
            **precision_argument(self._fast),
        }

    def __getstate__(self) -> dict[str, Any]:
        weight = self._weights.weight
        return super().__getstate__() | {"arguments": self._arguments | {"weight": weight.plain(weight.dtype)}}

    @replayed_method
    def __call__(self, x: Array, *, residual: Array | None = None, out: Array | None = None) -> Array:
        device, x, transposed = _take_rows(x, self._kept)
        dtype, weight = x.dtype, self._weights.weight
        narrow = _is_narrow(device, weight.dtype, dtype)
        shape, kernel = _plan(
            device, x.shape, dtype, weight.shape, self._kept, self._epilogue, True, self._fast, transposed, narrow
        )
        return run_product(device, kernel, shape, x, self._weights.on(device, dtype), residual, out)


def _multiply(
    device: Device, problem: FCProblem, x: Array, weights: Weights, residual: Array | None, shape: Shape
) -> Array:
    product = device.empty(shape, WIDE[problem.dtype] if problem.wide_result else problem.dtype)
    if kernel := _plan_product(device, problem):
        kernel(x, weights, residual, product)
    return product


def fc_gradient(
    dy: Array,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: ActivationName = None,
    residual: Array | None = None,
    in_num_col_dims: int | None = None,
    padding_weights: bool = False,
    precision: str = "full",
    result: Array | None = None,
    wrt: Wrt = None,
) -> ProductGradients:
    """Compute the gradients of `ndnn.fc`. A padded weight's padding gets zeros.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, weight, bias, activation, residual, in_num_col_dims, padding_weights, precision
        As in `ndnn.fc`.
    result : array, optional
        What the forward call returned. With most activations, that saves running it again, except in float16.
    wrt : str or tuple of str, optional
        The fields that are wanted. By default, all.

    Returns
    -------
    record
        ``x``, ``weight``, ``bias`` and ``residual``, each with its argument's shape, or None. Those of the parameters
        are float32, or float64 for float64 data.

    Examples
    --------
    >>> g = ndnn.grad.fc(np.ones((1, 1)), np.array([[2.0, 3.0]]), [[5], [7]], [0])
    >>> g.x, g.weight.T, g.bias
    (array([[5., 7.]]), array([[2., 3.]]), array([1.]))
    """
    kept, epilogue = _kept_axes(in_num_col_dims), check_activation(activation)
    device, x, transposed = _take_rows(x, kept)
    dtype, weight = x.dtype, _unpadded(adopt(device, "weight", weight), padding_weights)
    forward, shape = _describe(x.shape, dtype, weight.shape, kept, PLAIN, prepared=False, fast=is_fast(precision))
    rows, depth, columns = forward.rows, forward.depth, forward.columns
    wanted = wanted_fields(wrt, x=x, weight=weight, bias=bias, residual=residual)
    dy, y = take_exactly(device, "dy", dy, shape, dtype), take_result(device, result, shape, dtype)
    if bias is not None:
        bias = device.dense(_check_bias(adopt(device, "bias", bias), columns), WIDE[dtype])
    weight, residual = weight_matrix(device, weight, dtype), take_residual(device, residual, shape, dtype)

    def run_forward(epilogue: Epilogue) -> Array:
        problem = forward._replace(dtype=WIDE[dtype], epilogue=epilogue, x_transposed=transposed)
        wide_x, wide_weight, wide_residual = (converted(device, each, WIDE[dtype]) for each in (x, weight, residual))
        return _multiply(device, problem, wide_x, Weights(wide_weight, None, bias), wide_residual, shape)

    dz = before_activation(device, dy, epilogue if wanted else PLAIN, y, run_forward)
    backward = forward if dz.dtype == dtype else forward._replace(dtype=dz.dtype)
    dx = dweight = dbias = dresidual = None
    if "x" in wanted:
        problem = backward._replace(depth=columns, columns=depth)
        weights = Weights(converted(device, weight, dz.dtype).T, None, None)
        dx = converted(device, _multiply(device, problem, dz, weights, None, x.shape), dtype)
    if "weight" in wanted:
        x = converted(device, x, dz.dtype)
        problem = backward._replace(rows=depth, depth=rows, x_transposed=not transposed, wide_result=True)
        if columns == 1 and not transposed:  # a column is also a row, which dz.T @ x gives without transposing x
            problem = problem._replace(rows=1, columns=depth, x_transposed=False)
            left, right = dz, x.reshape(rows, depth)
        else:
            left, right = x, dz.reshape(rows, columns)
        dweight = _multiply(device, problem, left, Weights(right, None, None), None, weight.shape)
        dweight = pad_weights(dweight) if padding_weights else dweight
    if bias is not None and "bias" in wanted:
        dbias = bias_gradient(device, dz, Layout(rows, columns, ()), bias.shape)
    if "residual" in wanted:
        dresidual = residual_gradient(device, dy, dz)
    return ProductGradients(x=dx, weight=dweight, bias=dbias, residual=dresidual)
