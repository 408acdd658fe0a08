"""The contract between the front end and a device: its memory, and a planner that makes its kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeAlias

import numpy as np

from .budget import counted
from .types import Array, DType, Shape

Arguments = ParamSpec("Arguments")
Kernel: TypeAlias = Callable[..., None]
Planners: TypeAlias = Mapping[type, Callable[[Any, Any], Kernel]]  # by a problem's type; each takes (device, problem)


class Problem(Protocol[Arguments]):
    """A record that declares its kernel, as those of problems.py do."""

    def kernel(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> None: ...


class AdjointPrices(NamedTuple):
    """What the two ways to a convolution's adjoint cost, in multiplications of an ordinary convolution."""

    # Phases
    phase: float  # to start each
    weight: float  # to reorder an element of the weight for its phase
    staged: float  # to read an element of dy, in each phase
    placed: float  # to write an element of dx
    broadcast: float  # to load a vector of dy for all the channels, where vectors run along the width
    skips_padding: bool  # whether a convolution can leave out the taps that meet zero padding
    short_sum: float  # to start and end each sum then
    # A scatter
    start: float
    read: float  # an element of the weight
    product: float  # a multiplication
    addition: float  # of a vector of products to their places
    row: float  # of taps, for each row of dy
    pixel: float  # of dy, in each group
    result: float  # an element of dx


class Device(Hashable, Protocol):
    """The memory of one device. There is one object for each, so it serves as a key."""

    name: str  # "cpu", "cuda:0"
    merges_phases: bool  # whether one convolution can make several phases of y; see `Placement`
    widens_weights: bool  # whether fc can read a float16 weight beside a float32 x
    adjoint_prices: AdjointPrices

    @property
    def planners(self) -> Planners: ...

    def selected(self) -> AbstractContextManager[Any]:
        """Make the device current, for arithmetic on its arrays. The other methods and the kernels need no help."""

    def owns(self, value: object) -> bool:
        """Whether `value` is of this device's own array type."""

    def holds(self, value: object) -> bool:
        """Whether `value` is of exactly that type, and on this device. A quick test."""

    def is_ready(self, value: object, /) -> bool:
        """Whether this device holds `value`, and it is dense and of a float type, as kernels need. A quick test."""

    def view(self, tensor: Any) -> Array:
        """A DLPack tensor of this device, without a copy."""

    def upload(self, array: np.ndarray[Any, Any]) -> Array:
        """A dense host array on this device, for one call."""

    def store(self, array: np.ndarray[Any, Any]) -> Array:
        """A dense host array on this device, for a layer to keep: ready on any stream."""

    def download(self, array: Array) -> np.ndarray[Any, Any]: ...

    def empty(self, shape: Shape, dtype: DType, /) -> Array: ...

    def copy(self, source: Array, target: Array, /) -> None:
        """Between arrays of one shape and type, with any strides, that do not overlap."""

    def dense(self, array: Array, dtype: DType, /) -> Array:
        """`array` itself if it is dense and of that type, or else a copy that is."""

    def matrix(self, array: Array, dtype: DType, /) -> Array:
        """As `dense`, for two axes, but any positive strides will do if one of them is a single element."""

    def is_dense(self, array: Array) -> bool: ...

    def span(self, array: Array, /) -> tuple[int, int]:
        """The address of the lowest byte of a non-empty array, and the one past its highest."""


def make_kernel(device: Device, problem: Problem[Arguments]) -> Callable[Arguments, None]:
    """A kernel that solves the problem on that device. It takes the arguments of `problem.kernel`."""
    planner = device.planners[type(problem)]
    return counted(planner(device, problem))
