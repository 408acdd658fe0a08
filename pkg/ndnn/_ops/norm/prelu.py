"""PReLU and its gradient. It is a channel affine that leaves positive values as they are."""

from __future__ import annotations

from ..._core.arrays import result, take_channels, take_input, take_input_and_out
from ..._core.calls import replayed, run_kernel
from ..._core.device import Device, Kernel, make_kernel
from ..._core.epilogue import PLAIN
from ..._core.geometry import Layout, read_layout
from ..._core.gradients import PreluGradients, Wrt, take_exactly, take_result, wanted_fields
from ..._core.options import memoised, text
from ..._core.problems import AffineProblem, GradientArrays, KnownMoments, NormGradientProblem
from ..._core.types import Array, DType, Shape
from .forward import new_sums, norm_shape


@memoised
def _plan(
    device: Device, shape: Shape, dtype: DType, data_format: str | None, backward: bool
) -> tuple[Layout, Kernel | None]:
    x = read_layout(shape, data_format)
    if 0 in shape:
        return x, None
    seen = norm_shape(x, per_sample=False)
    if backward:
        return x, make_kernel(device, NormGradientProblem(dtype=dtype, shape=seen, rectifies=True))
    return x, make_kernel(device, AffineProblem(dtype=dtype, shape=seen, epilogue=PLAIN, rectifies=True))


@replayed
def prelu(x: Array, slope: Array, *, data_format: str | None = None, out: Array | None = None) -> Array:
    """Compute a leaky ReLU with a slope for each channel: `x` where it is positive, or else ``slope * x``.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    slope : array of shape (C,)
    data_format : str, optional
        The axes of `x`, such as ``"NHWC"`` or ``"HWC"``. By default batch, channels, then the rest.
    out : array, optional
        Where to write the result. It may be `x`.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.prelu(np.array([[-4.0, -4.0], [3.0, 3.0]]), [0.25, 0.5])
    array([[-1., -2.],
           [ 3.,  3.]])
    """
    device, x, out = take_input_and_out(x, out)
    layout, kernel = _plan(device, x.shape, x.dtype, text("data_format", data_format), False)
    slope = take_channels(device, "slope", slope, layout.channels, None, layout)
    y = result(device, out, x.shape, x.dtype, (slope,), (x,))
    return run_kernel(device, kernel, (x, None, None, slope, None, 0.0, None, y), y, out)


def prelu_gradient(
    dy: Array, x: Array, slope: Array, *, data_format: str | None = None, result: Array | None = None, wrt: Wrt = None
) -> PreluGradients:
    """Compute the gradients of `ndnn.prelu`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, slope, data_format
        As in `ndnn.prelu`. At 0, the derivative is the slope.
    result : array, optional
        What `ndnn.prelu` returned. It is checked, but not needed.
    wrt : str or tuple of str, optional
        The gradients to compute, from ``"x"`` and ``"slope"``. By default both.

    Returns
    -------
    record
        ``x`` and ``slope``.

    Examples
    --------
    >>> g = ndnn.grad.prelu(np.ones((2, 1)), np.array([[-4.0], [3.0]]), [0.25])
    >>> g.x.ravel(), g.slope
    (array([0.25, 1.  ]), array([-4.]))
    """
    device, x = take_input(x)
    shape, dtype = x.shape, x.dtype
    layout, kernel = _plan(device, shape, dtype, text("data_format", data_format), True)
    slope = take_channels(device, "slope", slope, layout.channels, None, layout)
    dy = take_exactly(device, "dy", dy, shape, dtype)
    take_result(device, result, shape, dtype)
    wanted = wanted_fields(wrt, x=x, slope=slope)
    dx = device.empty(shape, dtype) if "x" in wanted else None
    dslope = new_sums(device, slope.shape, dtype, kernel) if "slope" in wanted else None
    if kernel and wanted:
        kernel(dy, x, None, KnownMoments(), slope, GradientArrays(x=dx, scale=dslope))
    return PreluGradients(x=dx, slope=dslope)
