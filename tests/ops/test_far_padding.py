"""Padding modes under a dilation, stride or padding so large that no padded x would fit in memory."""

import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import ndnn
from accuracy import assert_close
from cases import Case, drawn
from ndnn._ops.conv import gradient
from processes import in_fresh_process, unsanitized

each_mode = pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
HUGE = 2**30 - 3
# The lengths of x, the kernel, and the stride, dilation and padding of each axis.
WINDOWS = [
    ((8, 8), (3, 3), [(1, 20_000, 20_000)] * 2),
    ((4, 5, 3), (3, 2, 3), [(1, HUGE, HUGE), (2, 20_002, 10_001), (1, 20_000, 20_000)]),
    ((7, 6), (2, 3), [(100_003, 1, 1_000_000), (99_999, 2, 500_000)]),
    ((9,), (4,), [(HUGE // 40, 70_001, HUGE)]),
    ((1, 30), (2, 3), [(50_000, 3, 100_000), (2, 1, 1)]),
]


def repeated(places, size, mode):
    """The element that each place on an endless padded axis holds."""
    if mode == "edge":
        return np.clip(places, 0, size - 1)
    period = {"reflect": max(2 * size - 2, 1), "symmetric": 2 * size, "wrap": size}[mode]
    return np.pad(np.arange(size), (0, period - size), mode)[places % period]


def by_indexing(x, weight, windows, mode, dy=None):
    """In float64, with channels first: y, or else the gradients of x and the weight."""
    x, weight = x.astype(np.float64), weight.astype(np.float64)
    y, dx, dweight = 0, np.zeros_like(x), np.zeros_like(weight)
    for tap in itertools.product(*map(range, weight.shape[2:])):
        reads = []
        for size, kernel, at, window in zip(x.shape[2:], weight.shape[2:], tap, windows, strict=True):
            stride, dilation, padding = window
            starts = np.arange(-padding, size + padding - (kernel - 1) * dilation, stride)
            reads.append(repeated(starts + at * dilation, size, mode))
        where, matrix = (slice(None), slice(None), *np.ix_(*reads)), weight[(..., *tap)]
        y = y + np.einsum("nc...,oc->no...", x[where], matrix)
        if dy is not None:
            np.add.at(dx, where, np.einsum("no...,oc->nc...", dy, matrix))
            pixel_axes = [0, *range(2, x.ndim)]
            dweight[(..., *tap)] = np.tensordot(dy, x[where], (pixel_axes, pixel_axes))
    return y if dy is None else (dx, dweight)


def options_of(windows, mode):
    stride, dilation, padding = zip(*windows, strict=True)
    return {"stride": stride, "dilation": dilation, "padding": padding, "padding_mode": mode}


@each_mode
@pytest.mark.parametrize(("lengths", "kernel", "windows"), WINDOWS)
@pytest.mark.parametrize(("inputs", "outputs", "last", "dtype"), [(2, 3, False, np.float32), (3, 2, True, np.float16)])
def test_values(device, draw, lengths, kernel, windows, mode, inputs, outputs, last, dtype):
    x, weight = draw.array((2, inputs, *lengths), dtype=dtype), draw.array((outputs, inputs, *kernel), dtype=dtype)
    y = by_indexing(x, weight, windows, mode)
    dy = draw.array(y.shape, dtype=dtype)
    dx, dweight = by_indexing(x, weight, windows, mode, dy)
    spatial = ("L", "HW", "DHW")[len(lengths) - 1]
    options = options_of(windows, mode) | {"data_format": f"N{spatial}C" if last else f"NC{spatial}"}
    if last:
        x, y, dy, dx = (np.moveaxis(array, 1, -1) for array in (x, y, dy, dx))
    assert_close(device.conv(x, weight, **options), y)
    gradients = device.call(ndnn.grad.conv, dy, x, weight, **options)
    assert_close(gradients.x, dx)
    assert_close(gradients.weight, dweight)


@each_mode
@drawn(15, elements=3000)
def test_any_convolution_can_go_tap_by_tap(device, draw, mode):
    arguments = draw.case("grad.conv").arguments | {"padding_mode": mode, "activation": None, "wrt": "x"}
    with (
        mock.patch.object(gradient, "plan_input_gradient", ndnn._ops.conv.padding._plan_tap_by_tap),
        mock.patch.object(gradient, "plan_products", gradient.plan_products.__wrapped__),
    ):
        if arguments["x"].size:
            Case("grad.conv", arguments).check(device)


def peak_memory(mode):
    """Of the forward call and its gradients, also with very unequal numbers of channels."""
    ndnn.set_num_threads(1)
    cases = [((1, 1, *lengths), (1, 1, *kernel), windows) for lengths, kernel, windows in WINDOWS]
    cases.append(((1, 1, 200, 200), (400, 1, 2, 2), [(9000, 1, 9000)] * 2))
    cases.append(((1, 400, 2, 2), (1, 400, 2, 2), [(1, 1, 100)] * 2))
    cases.append(((1, 1, 4000, 1), (1, 1, 1, 1), [(9000, 1, 9000), (1, 1, 2000)]))
    tracemalloc.start()
    for shape, weight_shape, windows in cases:
        x, weight, options = np.ones(shape, np.float32), np.ones(weight_shape, np.float32), options_of(windows, mode)
        ndnn.grad.conv(ndnn.conv(x, weight, **options), x, weight, **options)
    return tracemalloc.get_traced_memory()[1]


@unsanitized
@each_mode
def test_memory_follows_x_and_dy(mode):
    assert in_fresh_process(peak_memory, mode) < 16 * 2**20
