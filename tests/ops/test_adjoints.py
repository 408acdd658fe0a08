"""Both ways to a convolution's adjoint are right on any problem, and each is chosen where the other has a cliff."""

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close
from adjoints import adjoints_by
from cases import Case, check, drawn
from layouts import laid_out
from ndnn._core.arrays import CPU, take_input
from ndnn._core.epilogue import PLAIN
from ndnn._core.geometry import three_axes, window_axis
from ndnn._core.problems import ConvProblem
from ndnn._core.types import FLOAT32
from ndnn._ops.conv import adjoint

each_way = pytest.mark.parametrize("scatters", [False, True], ids=["phases", "scatter"])


@each_way
@pytest.mark.parametrize("name", ["conv_transpose", "grad.conv"])
@drawn(60)
def test_generated_calls_by_each_way(device, draw, name, scatters):
    with adjoints_by(scatters):
        draw.case(name).check(device, prepared=draw.flag())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((1, 3, 1, 700), (3, 1, 1, 130), {"stride": 60}),  # a long axis is cut into boxes
        ((1, 2, 60, 70), (2, 2, 7, 9), {"stride": (4, 5), "padding": 2}),  # and both axes, in several blocks of pixels
        ((9, 300, 2, 1), (300, 20, 5, 6), {"dilation": (2, 3)}),  # several chunks, and blocks of columns
        ((3, 40, 1, 2), (40, 3, 9, 20), {"groups": 20}),  # a box starts inside a group
    ],
    ids=str,
)
def test_scatters_that_take_many_boxes_and_blocks(cpu, draw, x_shape, weight_shape, options, data_format, dtype):
    x, weight = laid_out(draw.array(x_shape, dtype=dtype), data_format), draw.array(weight_shape, 0.1)
    arguments = {"x": x, "weight": weight, "data_format": data_format, **options}
    residual = draw.array(reference.conv_transpose(**arguments).shape, dtype=dtype)
    bias = draw.array(residual.shape[data_format.index("C")])
    case = Case("conv_transpose", arguments | {"bias": bias, "residual": residual, "activation": "silu"})
    with adjoints_by(scatters=True):
        out = residual.copy()
        case.verify(ndnn.conv_transpose(**case.arguments | {"residual": out}, out=out))


def test_thousands_of_overlapping_windows_keep_the_bound(device):
    length = 300 if device.is_emulated else 3000
    x, weight = np.full(length, 0.1, np.float32), np.full((1, 1, length), 0.7, np.float32)
    with adjoints_by(scatters=True):
        check(device, "conv_transpose", x, weight=weight, data_format="L")


@each_way
def test_a_nan_reaches_only_its_own_window(device, draw, scatters):
    x, weight = draw.array((1, 3, 9)), draw.array((3, 2, 5))
    x[0, 1, 4] = np.nan
    with adjoints_by(scatters):
        y = device.conv_transpose(x, weight, stride=3)
    assert_close(y, reference.conv_transpose(x, weight, stride=3))
    assert np.isnan(y).sum() == 2 * 5


@pytest.mark.parametrize(
    ("batch", "channels", "outputs", "sizes", "kernel", "stride", "scatters"),
    [
        (32, 1, 100, (50, 300), (5, 300), 1, True),  # a text CNN
        (16, 32, 64, (28, 28), (28, 28), 1, True),
        (1, 1, 1026, (34_048,), (1024,), 256, True),  # an inverse STFT
        (64, 256, 100, (7, 7), (7, 7), 1, True),
        (8, 64, 64, (56, 56), (3, 3), 1, False),
        (8, 64, 128, (56, 56), (3, 3), 2, False),
        (8, 256, 64, (56, 56), (1, 1), 1, False),
    ],
    ids=str,
)
def test_the_choice_avoids_each_way_s_cliffs(device, batch, channels, outputs, sizes, kernel, stride, scatters):
    axes = three_axes([window_axis("weight", *axis, stride, 1, (0, 0)) for axis in zip(sizes, kernel, strict=True)])
    conv = ConvProblem(FLOAT32, batch, channels, outputs, 1, axes, False, False, PLAIN, False)
    assert adjoint.prefers_scatter(take_input(device.put(np.zeros(1)))[0], conv) == scatters


@pytest.mark.parametrize(("sizes", "kernel"), [((128, 128), (100, 100)), ((5000,), (4500,))], ids=str)
def test_one_large_filter_goes_by_phases_that_skip_the_padding(cpu, sizes, kernel):
    axes = three_axes([window_axis("weight", *axis, 1, 1, (0, 0)) for axis in zip(sizes, kernel, strict=True)])
    assert not adjoint.prefers_scatter(CPU, ConvProblem(FLOAT32, 8, 1, 1, 1, axes, False, False, PLAIN, False))
