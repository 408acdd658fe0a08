"""The gradients of convolution and of its transpose."""

from ..common import standard, wide
from ..conv import conv as forward
from ..conv import conv_taps, transposed_taps
from ..conv import conv_transpose as forward_transposed
from .activation import before_activation
from .common import record

__all__ = ["conv", "conv_transpose"]


def _gradients(
    transposed, dy, x, weight, bias=None, *, activation=None, residual=None, data_format=None, wrt=None, **window
):
    values = dy
    if activation is not None:
        values = (forward_transposed if transposed else forward)(
            x, weight, bias, residual=residual, data_format=data_format, **window
        )
    dz = before_activation(dy, activation, wide(values))
    (data, restore), gradient, kernels = (
        standard(wide(x), data_format),
        standard(dz, data_format)[0],
        wide(weight, x.dtype),
    )
    taps = (transposed_taps if transposed else conv_taps)(data.shape[2:], kernels.shape[2:], **window)
    return record(
        wrt,
        {"x": x, "weight": weight, "bias": bias, "residual": residual},
        x=restore((taps.convolve if transposed else taps.scatter)(gradient, kernels)),
        weight=taps.correlate(gradient, data) if transposed else taps.correlate(data, gradient),
        bias=gradient.sum((0, *range(2, gradient.ndim))),
        residual=dz,
    )


def conv(*arguments, **options):
    return _gradients(False, *arguments, **options)


def conv_transpose(*arguments, **options):
    return _gradients(True, *arguments, **options)
