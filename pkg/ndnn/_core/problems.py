"""The problems that a device solves. Each is a record of shapes and options, never of arrays.

A device's planner turns a problem into a kernel, which the front end memoises and calls from any thread. Each record's
`kernel` method only declares that call. Making a kernel takes time and memory that do not grow with the result, which
may yet be refused. Build records by keyword and read them by name, so that a new field breaks nothing.

Kernels trust their arguments. Unless stated, arrays are on the device, dense (C-contiguous, aligned, in native byte
order) and of the problem's storage type, `dtype`; only their size matters, not their shape. A result is never empty,
and overlaps no input. A residual has the result's layout, and the result may be its very memory.
"""

import math
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from .epilogue import Epilogue
from .types import FLOAT16, Array, DType
from .weights import Weights


class Axis(NamedTuple):
    """Windows along one spatial axis: tap `j` of output `i` reads `i * stride + j * dilation - before`."""

    size: int = 1
    out: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        """The elements from a window's first tap to its last."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padded_size(self) -> int:
        return self.before + self.size + self.after

    @property
    def is_whole(self) -> bool:
        """Whether there is one window, of every element and no padding."""
        return self._replace(stride=1) == Axis(size=self.size, kernel=self.size)


Axes: TypeAlias = tuple[Axis, ...]  # always three; lower ranks are led by Axis()


class FCProblem(NamedTuple):
    dtype: DType
    rows: int
    depth: int  # at least 1
    columns: int
    epilogue: Epilogue
    prepared: bool  # whether the weights serve many calls, so that work on them is free
    x_transposed: bool = False  # if so, the memory of x is a dense (depth, rows)
    wide_result: bool = False  # if so, y is of the compute type, and there is no residual
    narrow_weight: bool = False  # if so, the weight is float16 and x is float32. Only if the device `widens_weights`.
    fast: bool = False  # whether the device may round the operands, within the bounds of fast precision

    @property
    def weight_dtype(self) -> DType:
        return FLOAT16 if self.narrow_weight else self.dtype

    def kernel(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        """`epilogue(x @ weight + bias)`."""


class PaddingMode(IntEnum):
    """As in `numpy.pad`, at any width. Only ZEROS comes with an empty axis."""

    ZEROS = 0
    REFLECT = 1
    SYMMETRIC = 2
    EDGE = 3
    WRAP = 4


class Placement(NamedTuple):
    """Output `i` of phase `p` goes to element `start + i * step + p` of an axis of y that has `size`, if it has one.

    Only a device that `merges_phases` meets more than one phase, and then `step` is their number.
    """

    size: int
    start: int = 0
    step: int = 1
    phases: int = 1


PHASE_BLOCK = 16  # channels: a whole number of vectors on any CPU


class ConvProblem(NamedTuple):
    dtype: DType
    batch: int
    in_channels: int  # at least 1, though a padded axis may have size 0
    out_channels: int
    groups: int
    axes: Axes  # with zero padding, `before` and `after` may be negative, which skips inputs
    x_channels_last: bool
    y_channels_last: bool
    epilogue: Epilogue
    prepared: bool
    padding_mode: PaddingMode = PaddingMode.ZEROS
    # For each axis, if the outputs fill only part of y, as a phase of a transposed convolution does. The rest of y is
    # left alone, and the residual is read at the same places.
    placements: tuple[Placement, ...] | None = None
    fast: bool = False  # as in FCProblem

    @property
    def phases(self) -> int:
        """The filters for each channel of y, all of which `out_channels` counts. With several, there is one group."""
        return math.prod([place.phases for place in self.placements or ()])

    @property
    def block(self) -> int:
        """The filters go by block of y's channels, then by phase, then by channel. The last block may be shorter."""
        channels = self.out_channels // self.phases
        return channels if self.y_channels_last else min(channels, PHASE_BLOCK)

    def kernel(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        """`epilogue(correlate(x, weight) * scale + bias)`."""


class WeightGradientProblem(NamedTuple):
    conv: ConvProblem  # whose epilogue plays no part, and which has no placements

    def kernel(self, x: Array, dy: Array, dweight: Array, /) -> None:
        """`dweight` is (out, in / groups, *kernel), in the compute type. Its bits depend on no thread count."""


class ScatterProblem(NamedTuple):
    """A convolution's adjoint, with no more multiplications than the convolution has."""

    conv: ConvProblem  # with zero padding that skips no input, and no placements. Its epilogue is the adjoint's.

    def kernel(self, dy: Array, weights: Weights, residual: Array | None, dx: Array, /) -> None:
        """The weight is the convolution's. There is no scale, and the bias has an element for each channel of `dx`."""


class FoldPaddingProblem(NamedTuple):
    """The adjoint of padding, on arrays of (outer, depth, height, width, inner)."""

    dtype: DType
    outer: int
    axes: Axes  # only `size`, `before` and `after` count
    inner: int
    mode: PaddingMode  # not ZEROS

    def kernel(self, padded: Array, folded: Array, /) -> None:
        """Each element becomes the sum of itself and of the padding that repeats it."""


class ActivationProblem(NamedTuple):
    dtype: DType
    size: int
    epilogue: Epilogue

    def kernel(self, x: Array, residual: Array | None, y: Array, /) -> None:
        """`epilogue(x)`. `y` may be the very memory of `x`."""


class ActivationGradientProblem(NamedTuple):
    dtype: DType
    size: int
    epilogue: Epilogue
    from_result: bool  # only if `epilogue.is_told_by_result`

    def kernel(self, dy: Array, values: Array, residual: Array | None, dx: Array, /) -> None:
        """`dy` times the derivative at `values + residual`, or with `from_result` where the result is `values`.

        Where the activation is flat, that is 0 whatever `dy` holds. `dx` may be the very memory of an input.
        """


class NormShape(NamedTuple):
    """`x` seen as four axes. Moments are taken over `outer` and `inner`."""

    samples: int
    outer: int
    channels: int
    inner: int


class AffineProblem(NamedTuple):
    dtype: DType
    shape: NormShape  # of one sample, unless `scale` or `bias` differs between them
    epilogue: Epilogue
    rectifies: bool = False  # PReLU: `scale` is the slope of x below 0. There is no other parameter, and no epilogue.

    def kernel(
        self,
        x: Array,
        mean: Array | None,
        var: Array | None,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array,
        /,
    ) -> None:
        """`epilogue((x - mean) / sqrt(var + epsilon) * scale + bias)`. `mean` and `var` are None together.

        Each parameter has any of the three float types, and is (channels,). `scale` and `bias` may each be
        (samples, channels) instead. `y` may be the very memory of `x`.
        """


class StatsArrays(NamedTuple):
    """Where a norm writes its statistics: arrays of (samples, channels / group) in the compute type."""

    mean: Array
    var: Array
    invstd: Array


class Running(NamedTuple):
    """Running statistics of one sample. The old ones have any float type, and the new ones the compute type."""

    momentum: float
    old_mean: Array
    old_var: Array
    new_mean: Array
    new_var: Array


class StandardizeProblem(NamedTuple):
    dtype: DType
    shape: NormShape
    epilogue: Epilogue
    group: int = 1  # neighbouring channels that share their moments; if more than 1, `outer` or `inner` is 1

    def kernel(
        self,
        x: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array | None,
        stats: StatsArrays | None,
        running: Running | None,
        /,
    ) -> None:
        """As AffineProblem, by the moments of `x` itself. A constant channel gives its bias, even with epsilon 0.

        `scale` and `bias` are (channels,). `running` comes only with `stats`. Without `y`, it only writes those.
        """


class KnownMoments(NamedTuple):
    """What a norm normalised by. With none of the arrays, it was a channel affine.

    The moments of `x` itself are a `mean` and an `invstd` from StatsArrays. Stored ones are as in AffineProblem.
    """

    mean: Array | None = None
    var: Array | None = None
    invstd: Array | None = None
    epsilon: float = 0.0


class GradientArrays(NamedTuple):
    """Where a norm's gradients go, if they are wanted. The parameters' are (samples, channels), in the compute type."""

    x: Array | None = None
    scale: Array | None = None
    bias: Array | None = None
    residual: Array | None = None


class NormGradientProblem(NamedTuple):
    dtype: DType
    shape: NormShape
    group: int = 1  # as in StandardizeProblem
    rectifies: bool = False  # as in AffineProblem; only `out.x` and `out.scale` may then be wanted

    def kernel(
        self, dy: Array, x: Array, y: Array | None, moments: KnownMoments, scale: Array | None, out: GradientArrays, /
    ) -> None:
        """`y` is given if the norm ended in ReLU, and masks `dy`. `out.x` may be the very memory of either.

        The rounding of x's own `mean` costs no accuracy, and an infinite `invstd` counts as 0, as it did in the norm.
        """


class ChannelSumProblem(NamedTuple):
    dtype: DType
    shape: NormShape  # of one sample

    def kernel(self, x: Array, sums: Array, /) -> None:
        """`sums` is (channels,), in the compute type. It is the gradient of a product's bias."""


class FoldNormProblem(NamedTuple):
    dtype: DType  # of the results: float32 or float64
    channels: int

    def kernel(
        self,
        mean: Array,
        var: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        folded_scale: Array,
        folded_bias: Array,
        /,
    ) -> None:
        """The scale and bias that stand for a norm, worked out in float64. Its arrays have any float type."""


class LineShape(NamedTuple):
    """`x` seen as three axes. A line runs along `length`."""

    outer: int
    length: int
    inner: int


class SoftmaxProblem(NamedTuple):
    dtype: DType
    shape: LineShape
    log: bool

    def kernel(self, x: Array, y: Array, /) -> None:
        """`y` may be the very memory of `x`."""


class SoftmaxGradientProblem(NamedTuple):
    dtype: DType
    shape: LineShape
    log: bool
    from_result: bool

    def kernel(self, dy: Array, values: Array, dx: Array, /) -> None:
        """`values` is `x`, or with `from_result` the forward result."""


class LayerNormProblem(NamedTuple):
    dtype: DType
    shape: LineShape
    about_zero: bool = False  # RMS norm: every mean counts as 0, and there are no statistics

    def kernel(
        self, x: Array, scale: Array | None, bias: Array | None, epsilon: float, y: Array, stats: StatsArrays | None, /
    ) -> None:
        """`scale` and `bias` are (length,), and statistics (outer, inner), all in the compute type.

        A constant line gives its bias, even with epsilon 0. `y` may be the very memory of `x`.
        """


class LayerNormGradientProblem(NamedTuple):
    dtype: DType
    shape: LineShape
    about_zero: bool = False  # as in LayerNormProblem

    def kernel(
        self,
        dy: Array,
        x: Array,
        scale: Array | None,
        epsilon: float,
        mean: Array | None,
        invstd: Array | None,
        dx: Array | None,
        dscale: Array | None,
        dbias: Array | None,
        /,
    ) -> None:
        """Parameters and their gradients are (length,), in the compute type. Where invstd is infinite, dx is 0.

        `mean` and `invstd` are the forward call's, or None together. They may be too coarse, as for a large mean.
        """


class AdamWFactors(NamedTuple):
    """The numbers of one step, with the corrections for the moments' start at zero worked in."""

    shrink: float
    beta1: float
    beta2: float
    rate: float
    root_gain: float
    epsilon: float


class AdamWProblem(NamedTuple):
    dtype: DType  # float32 or float64
    size: int

    def kernel(self, parameter: Array, gradient: Array, mean: Array, var: Array, factors: AdamWFactors, /) -> None:
        """In place, and no two arrays overlap. A moment that is a denormal may be stored as 0.

        mean = beta1 * mean + (1 - beta1) * gradient
        var = beta2 * var + (1 - beta2) * gradient**2
        parameter = shrink * parameter - rate * mean / (root_gain * sqrt(var) + epsilon)
        """


class AbsMaxProblem(NamedTuple):
    dtype: DType
    size: int

    def kernel(self, x: Array, largest: Array, /) -> None:
        """The largest magnitude in `x`, or NaN if it holds one, as one element of the compute type."""


class PoolProblem(NamedTuple):
    """`x` seen as (outer, depth, height, width, inner). Every window holds an element of `x`."""

    dtype: DType  # of x, which may be one of IMAGE_INTEGERS; y has the `pooled_type`
    outer: int
    axes: Axes
    inner: int
    average: bool  # or else the maximum
    adaptive: bool  # if so, only each axis's `size` and `out` count
    exclusive: bool
    indices: bool

    def kernel(self, x: Array, y: Array, indices: Array | None, /) -> None:
        """`indices` is int32."""


class MaxPoolGradientProblem(NamedTuple):
    """The gradient of an average is a `GatherProblem`, as resizing is: see gather.py."""

    pool: PoolProblem

    def kernel(self, dy: Array, x: Array | None, indices: Array | None, dx: Array, /) -> None:
        """Each input gets the sum of `dy` over the windows whose index names it, in their order.

        Either `indices` is given, or `x` to find them in. They are int32, and are not trusted. One outside its channel
        adds nothing, and one outside its window may not.
        """
