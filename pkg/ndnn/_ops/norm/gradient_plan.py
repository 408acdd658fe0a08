"""What the gradients of all norms, and of the block, do once their arguments are checked."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from ..._core.arrays import filled
from ..._core.device import Device, Kernel, make_kernel
from ..._core.geometry import Layout
from ..._core.gradients import NormGradients, take_exactly
from ..._core.options import memoised
from ..._core.problems import GradientArrays, KnownMoments, NormGradientProblem
from ..._core.types import WIDE, Array, DType, Shape
from ..bias import bias_gradient
from .forward import norm_shape


@memoised
def _plan(device: Device, layout: Layout, dtype: DType, per_sample: bool, group: int) -> Kernel:
    return make_kernel(device, NormGradientProblem(dtype=dtype, shape=norm_shape(layout, per_sample), group=group))


def take_stats(device: Device, name: str, stats: Any, shape: Shape, dtype: DType) -> KnownMoments:
    """The statistics in a `result=`, for data of `dtype`."""
    if not (hasattr(stats, "mean") and hasattr(stats, "invstd")):
        raise TypeError(f"{name} is a {type(stats).__name__}; expected the statistics that the forward call returned")
    return KnownMoments(
        mean=take_exactly(device, f"{name}.mean", stats.mean, shape, WIDE[dtype]),
        invstd=take_exactly(device, f"{name}.invstd", stats.invstd, shape, WIDE[dtype]),
    )


class Norm(NamedTuple):
    """A norm's arguments, as kernels take them."""

    device: Device
    x: Array
    layout: Layout
    scale: Array | None
    bias: Array | None
    per_sample: bool = False  # whether samples differ in their moments or their parameters
    group: int = 1

    def backward(
        self, dy: Array, y: Array | None, moments: KnownMoments, wanted: Collection[str], spare: Array | None = None
    ) -> NormGradients:
        """`y` is given if the norm ended in ReLU. `spare` is `dy` or `y`, if the gradient of x may overwrite it."""
        device, x = self.device, self.x
        dx = dresidual = None
        if "x" in wanted:
            dx = device.empty(x.shape, x.dtype) if spare is None else spare
        if "residual" in wanted:
            dresidual = device.empty(x.shape, x.dtype)
        dscale = self._new_sums(self.scale) if "scale" in wanted else None
        dbias = self._new_sums(self.bias) if "bias" in wanted else None
        if x.size and wanted:
            out = GradientArrays(x=dx, scale=dscale, bias=dbias, residual=dresidual)
            _plan(device, self.layout, x.dtype, self.per_sample, self.group)(dy, x, y, moments, self.scale, out)
        return NormGradients(
            x=dx, scale=self._gathered(dscale, self.scale), bias=self._gathered(dbias, self.bias), residual=dresidual
        )

    def _new_sums(self, parameter: Array | None) -> Array | None:
        if parameter is None:
            return None
        batch, wide = self.layout.batch, WIDE[self.x.dtype]
        if not self.x.size:
            return filled(self.device, parameter.shape, wide, 0)
        has_rows = self.per_sample and batch > 1
        return self.device.empty((batch, self.layout.channels) if has_rows else parameter.shape, wide)

    def _gathered(self, sums: Array | None, parameter: Array) -> Array | None:
        """A parameter that the samples share gets the sum of theirs."""
        if sums is None or sums.shape == parameter.shape:
            return sums
        return bias_gradient(self.device, sums, Layout(self.layout.batch, self.layout.channels, ()), parameter.shape)
