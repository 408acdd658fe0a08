"""Every way that the CPU can compute a weight's gradient is right, and keeps to its memory."""

import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close
from cases import Draw
from ndnn._core.options import forget_plans
from ndnn._cpu.conv import weight_gradient
from processes import in_fresh_process, unsanitized
from replanning import replanned

# Each is (channels, outputs, groups, kernel, stride, dilation, sizes).
CONVOLUTIONS = [
    (37, 70, 1, (3, 3), 1, 1, (17, 22)),
    (3, 24, 1, (7, 7), 2, 1, (23, 38)),
    (128, 33, 1, (3, 3), 2, 1, (9, 10)),
    (10, 18, 2, (3, 5), 1, (2, 3), (21, 27)),
    (70, 70, 70, (3, 5), (1, 2), 1, (19, 21)),
    (5, 9, 1, (9, 13), 1, 1, (20, 31)),
    (6, 17, 1, (3, 2, 3), (2, 1, 1), 1, (7, 9, 13)),
    (19, 70, 1, (3, 3), 1, 7, (12, 17)),
    (14, 10, 2, (2, 3, 3), (1, 1, 2), (3, 1, 4), (2, 2, 9)),
    (1, 1, 1, (67, 70), 1, 1, (30, 75)),
    (2, 5, 1, (301,), 3, 1, (4000,)),
]


def method_of(plan):
    return str(plan).partition(",")[0]


@pytest.fixture(autouse=True)
def fresh_plans():
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("convolution", CONVOLUTIONS, ids=str)
def test_every_method_is_right_with_any_patch_and_parts(cpu, convolution, dtype):
    channels, outputs, groups, kernel, stride, dilation, sizes = convolution
    draw, choose, by_method = Draw(random.Random(0), dtype=dtype), weight_gradient.choose, {}
    x, weight = draw.array((5, channels, *sizes)), np.ones((outputs, channels // groups, *kernel))
    options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": "same", "wrt": "weight"}
    dy = draw.array(reference.conv(x, weight, **{key: options[key] for key in options if key != "wrt"}).shape)
    expected = reference.grad.conv(dy, x, weight, **options).weight

    def listed(cpu, problem, may_refuse):
        first = choose(cpu, problem, may_refuse, 0)
        for number in range(first.offers):
            offer = choose(cpu, problem, may_refuse, number)
            by_method.setdefault(method_of(offer), []).append(offer)
        return first

    with mock.patch.object(weight_gradient, "choose", listed):
        ndnn.grad.conv(dy, x, weight, **options)
    assert len(by_method) > 1
    for each in by_method.values():
        forget_plans()
        with mock.patch.object(weight_gradient, "choose", side_effect=[draw.pick(*each)]):  # and no second try
            actual = ndnn.grad.conv(dy, x, weight, **options).weight
        assert_close(actual, expected, 1e-5 if dtype is np.float16 else None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("data_format", "groups", "channels", "outputs"),
    [("NHWC", 48, 1, 1), ("NCHW", 48, 1, 1), ("NCHW", 11, 1, 2), ("NCHW", 5, 4, 2), ("NCHW", 1, 2, 3)],
)
@pytest.mark.parametrize(("kernel", "stride"), [((3, 3), 1), ((5, 4), 1), ((4, 7), 2), ((2, 1), 1)], ids=str)
def test_sliding_tiles_are_right_and_ignore_inputs_in_no_window(
    cpu, kernel, stride, data_format, groups, channels, outputs, dtype
):
    draw, weight = Draw(random.Random(0), dtype=dtype), np.ones((groups * outputs, channels, *kernel))
    x = draw.array(tuple({"N": 3, "C": groups * channels, "H": 45, "W": 74}[name] for name in data_format))
    options = {"stride": stride, "groups": groups, "padding": ((1, 0), (2, 0)) if stride == 1 else 0}
    options["data_format"] = data_format
    dy = draw.array(reference.conv(x, weight, **options).shape)
    expected = reference.grad.conv(dy, x, weight, **options)

    with replanned(weight_gradient, "choose") as plans:
        assert_close(ndnn.grad.conv(dy, x, weight, **options).weight, expected.weight)
    assert [method_of(plan) for plan in plans] == ["depthwise" if data_format == "NHWC" else "sliding planar"]
    x[expected.x == 0] = np.nan
    assert np.isnan(x).any() == (stride > 1)
    assert_close(ndnn.grad.conv(dy, x, weight, **options).weight, expected.weight)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options", "method"),
    [
        ((1, 1, 120, 125), (1, 1, 33, 33), {}, "planar"),
        ((1, 1, 9000), (1, 1, 2001), {}, "planar"),
        ((4, 8, 12, 32), (48, 8, 12, 32), {}, "im2col"),
        ((1, 64, 33, 33), (64, 64, 3, 3), {"padding": 18, "dilation": 18}, "unpadded"),
    ],
    ids=str,
)
def test_awkward_layers_take_their_own_methods(cpu, draw, x_shape, weight_shape, options, method):
    x, weight = draw.array(x_shape), np.ones(weight_shape)
    dy = draw.array(ndnn.conv(x, weight, **options).shape)
    with replanned(weight_gradient, "choose") as plans:
        actual = ndnn.grad.conv(dy, x, weight, **options, wrt="weight").weight
    assert [method_of(plan) for plan in plans] == [method]
    assert_close(actual, reference.grad.conv(dy, x, weight, **options, wrt="weight").weight)


def test_the_planar_method_ignores_inputs_in_no_window(cpu, draw):
    x, weight = draw.array((1, 1, 2 * 600 + 300)), np.ones((1, 1, 301))
    dy = draw.array((1, 1, 600))
    expected = reference.grad.conv(dy, x, weight, stride=2).weight
    x[..., -1] = np.nan
    with replanned(weight_gradient, "choose") as plans:
        assert_close(ndnn.grad.conv(dy, x, weight, stride=2, wrt="weight").weight, expected)
    assert method_of(plans[0]) == "planar"


def working_memory(batch, channels, side, stride):
    ndnn.set_num_threads(1)
    x, weight = np.ones((batch, channels, side, side), np.float32), np.ones((channels, channels, 3, 3), np.float32)
    dy = np.ones((batch, channels, side // stride, side // stride), np.float32)
    tracemalloc.start()
    options = {"stride": stride, "padding": 1, "padding_mode": "edge", "activation": "silu"}
    g = ndnn.grad.conv(dy, x, weight, weight[0, :, 0, 0], **options)
    allowed = g.x.nbytes + g.weight.nbytes + 2 * x.nbytes + 4 * weight.nbytes
    return tracemalloc.get_traced_memory()[1] - allowed


@unsanitized
@pytest.mark.parametrize("shape", [(4, 64, 56, 1), (40, 64, 56, 1), (20, 512, 8, 1), (20, 512, 8, 2)], ids=str)
def test_working_memory_is_bounded(shape):
    assert in_fresh_process(working_memory, *shape) <= 16 * 2**20
