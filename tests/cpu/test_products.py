"""Every way that the CPU can compute a product is right, and is one that its planner really chooses."""

import itertools
import math
import random
import re
from functools import partial
from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close
from cases import Case, Draw, check
from ndnn._core import arrays as _arrays
from ndnn._core import conversion
from ndnn._core.epilogue import PLAIN
from ndnn._core.geometry import three_axes, window_axis
from ndnn._core.options import forget_plans
from ndnn._core.problems import ConvProblem
from ndnn._core.types import FLOAT32
from ndnn._cpu import fc
from ndnn._cpu.compiled import variant
from ndnn._cpu.conv import choice as conv_choice
from ndnn._cpu.conv import forward as conv_forward
from replanning import replanned
from rounding import always_rounding

# Each is (channels, outputs, groups, kernel, stride, dilation, sizes).
CONVOLUTIONS = [
    (19, 70, 1, (3, 3), 1, 1, (17, 22)),
    (3, 24, 1, (7, 7), 2, 1, (23, 38)),
    (16, 33, 1, (3, 3), 2, 1, (19, 30)),
    (10, 18, 2, (3, 5), 1, (2, 3), (21, 27)),
    (37, 37, 37, (3, 5), 1, 1, (19, 21)),
    (18, 18, 18, (5, 4), (2, 3), 1, (25, 30)),
    (2, 2, 1, (4, 3), 1, (2, 9), (27, 40)),
    (5, 9, 1, (9, 13), 1, 1, (20, 31)),
    (17, 20, 1, (17,), 2, 1, (150,)),
    (6, 17, 1, (3, 2, 3), (2, 1, 1), 1, (7, 9, 13)),
    (33, 40, 1, (1, 1), 1, 1, (9, 11)),
    (9, 5, 1, (1, 1), 3, 1, (9, 50)),
    # Many taps of these meet only padding.
    (19, 70, 1, (3, 3), 1, 7, (12, 17)),
    (300, 17, 1, (3, 5), (2, 1), (9, 1), (8, 3)),
    (8, 10, 2, (2, 3, 3), 1, (3, 1, 4), (2, 2, 9)),
    (2, 2, 1, (5, 19, 7), (1, 2, 1), (1, 1, 3), (2, 9, 50)),
    # Long filters, with tiles down the height and along a row.
    (3, 3, 3, (25, 23), 1, 1, (30, 61)),
    (2, 3, 1, (3, 70), (1, 2), (2, 1), (3, 300)),
]
# Their phases are merged on some axes. Each is (channels, outputs, kernel, stride, padding, output_padding, sizes).
TRANSPOSED = [
    (9, 64, (2, 2), 2, 0, 0, (7, 19)),
    (12, 43, (4, 4), 2, 1, 0, (9, 14)),
    (8, 3, (4, 6), (2, 3), (3, 1), (1, 2), (11, 13)),
    (7, 18, (4, 3), 2, 1, 1, (10, 12)),
    (6, 17, (16,), 8, 4, 0, (37,)),
    (5, 20, (2, 3, 4), (2, 1, 2), (0, 1, 2), 0, (3, 6, 9)),
]


@pytest.fixture
def fresh_plans():
    forget_plans()
    yield forget_plans
    forget_plans()


def under_each_scheme(monkeypatch, forget, call):
    """Yield `call()` under every scheme that applies, each with a box of another size."""
    chance, done, count, scheme = random.Random(0), 0, 1, None

    def choose(cpu, problem, may_refuse=True):
        nonlocal count, scheme
        search = conv_choice.new_search(cpu, problem)
        count = len(search.forms())
        scheme = search.grown(done % count, chance.randrange(10))
        scheme.threaded = True
        return scheme

    monkeypatch.setattr(conv_choice, "choose", choose)
    monkeypatch.setattr(conv_forward, "thread_count", lambda: 1)  # so that the box is not cut to suit the threads
    while done < count:
        forget()
        yield call(), str(scheme)
        done += 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("convolution", CONVOLUTIONS, ids=str)
def test_every_scheme_is_right_and_keeps_outliers_in_their_windows(
    cpu, monkeypatch, fresh_plans, convolution, channels_last, dtype
):
    channels, outputs, groups, kernel, stride, dilation, sizes = convolution
    draw = Draw(random.Random(0), dtype=dtype)
    x, hot = draw.array((3, channels, *sizes)), np.zeros((3, channels, *sizes))
    x[1, ..., : sizes[-1] // 2] = 0
    hot[1].flat[hot[1].size // 3] = hot[2].flat[hot[2].size // 2 + 5] = 1
    spatial = "DHW"[-len(sizes) :] if len(sizes) > 1 else "L"
    if channels_last:
        x, hot = np.moveaxis(x, 1, -1).copy(), np.moveaxis(hot, 1, -1)
    weight = draw.array((outputs, channels // groups, *kernel), (channels // groups * math.prod(kernel)) ** -0.5)
    window = {"stride": stride, "dilation": dilation, "groups": groups, "padding": "same"}
    window["data_format"] = f"N{spatial}C" if channels_last else f"NC{spatial}"
    touched = reference.conv(hot, np.ones_like(weight), **window) > 0
    epilogue = {"bias": draw.array(outputs), "residual": draw.array(touched.shape), "activation": "relu"}
    expected = reference.conv(x, weight, **window, **epilogue)
    x[1][hot[1] > 0], x[2][hot[2] > 0] = 1e4 if dtype == np.float16 else 1e20, np.nan

    for y, scheme in under_each_scheme(monkeypatch, fresh_plans, lambda: cpu.conv(x, weight, **window, **epilogue)):
        assert np.isnan(y[2][touched[2]]).all(), scheme
        assert np.abs(y - expected)[~touched].max() <= BOUNDS[dtype] * expected.max(), scheme


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("convolution", CONVOLUTIONS, ids=str)
def test_every_scheme_activates_once_after_the_residual(
    cpu, monkeypatch, fresh_plans, convolution, channels_last, dtype
):
    """A NaN sends Winograd's tiles through their repair. The residual is `out` itself, as in a block."""
    channels, outputs, groups, kernel, stride, dilation, sizes = convolution
    draw = Draw(random.Random(0), dtype=dtype)
    x, spatial = draw.array((2, channels, *sizes), 3), "DHW"[-len(sizes) :] if len(sizes) > 1 else "L"
    x[1].flat[x[1].size // 2 + 5] = np.nan
    arguments = {
        "x": np.moveaxis(x, 1, -1).copy() if channels_last else x,
        "weight": draw.weight(outputs, channels // groups, kernel),
        "bias": draw.array(outputs),
        "data_format": f"N{spatial}C" if channels_last else f"NC{spatial}",
    } | {"stride": stride, "dilation": dilation, "groups": groups, "padding": "same"}
    plain = reference.conv(**arguments)
    residual = draw.array(plain.shape)

    def call():
        out = residual.copy()
        return (
            ndnn.conv(**arguments, activation="silu", residual=out, out=out),
            cpu.conv(**arguments, activation=("leaky_relu", -0.5)),
        )

    expected = reference.activate(plain + residual, "silu"), reference.activate(plain, ("leaky_relu", -0.5))
    for results, _ in under_each_scheme(monkeypatch, fresh_plans, call):
        for y, right, before in zip(results, expected, (plain + residual, plain), strict=True):
            assert_close(y, right, magnitude=np.nanmax(np.abs(before)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_every_depthwise_scheme_activates_in_place(cpu, monkeypatch, fresh_plans, data_format, dtype):
    draw = Draw(random.Random(0), dtype=dtype)
    x = draw.array((2, 21, 21, 21), 3)
    options = {"weight": draw.weight(21, 1, (3, 3)), "groups": 21, "padding": 1, "data_format": data_format}
    case = Case("conv", options | {"x": x, "residual": x, "activation": "hardswish"})

    def call():
        y = x.copy()
        return ndnn.conv(**case.arguments | {"x": y, "residual": y}, out=y)

    for y, _ in under_each_scheme(monkeypatch, fresh_plans, call):
        case.verify(y)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("transposed", TRANSPOSED, ids=str)
def test_every_scheme_places_merged_phases(cpu, monkeypatch, fresh_plans, transposed, channels_last, dtype):
    channels, outputs, kernel, stride, padding, output_padding, sizes = transposed
    draw = Draw(random.Random(0), dtype=dtype)
    x, spatial = draw.array((2, channels, *sizes)), "DHW"[-len(sizes) :] if len(sizes) > 1 else "L"
    x[1].flat[x[1].size // 2 + 5] = np.nan
    arguments = {
        "x": np.moveaxis(x, 1, -1).copy() if channels_last else x,
        "weight": draw.weight(channels, outputs, kernel),
        "bias": draw.array(outputs),
        "data_format": f"N{spatial}C" if channels_last else f"NC{spatial}",
    } | {"stride": stride, "padding": padding, "output_padding": output_padding}
    arguments |= {"residual": draw.array(reference.conv_transpose(**arguments).shape), "activation": "hardswish"}
    case = Case("conv_transpose", arguments)
    for y, _ in under_each_scheme(monkeypatch, fresh_plans, lambda: cpu.conv_transpose(**arguments)):
        case.verify(y)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_a_masked_tap_of_one_merged_phase_gives_exact_zeros(cpu, draw, data_format):
    x, weight = np.zeros((1, 40, 40, 40), np.float32), draw.array((40, 40, 4, 4))
    np.moveaxis(x, data_format.index("C"), 1)[..., ::2, ::2] = draw.array((40, 20, 20))
    weight[..., 3, 3] = 0
    y = cpu.conv_transpose(x, weight, stride=2, data_format=data_format)
    assert np.array_equal(y == 0, reference.conv_transpose(x, weight, stride=2, data_format=data_format) == 0)


@pytest.mark.parametrize("side", range(3, 12))
def test_winograd_tiles_that_overhang_by_any_amount(cpu, monkeypatch, fresh_plans, draw, side):
    case = Case("conv", {"x": draw.array((3, 9, side, 14 - side)), "weight": draw.weight(40, 9, (3, 3)), "padding": 1})
    for y, _ in under_each_scheme(monkeypatch, fresh_plans, lambda: cpu.conv(**case.arguments)):
        case.verify(y)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_planes_are_staged_right_whether_or_not_their_rows_fill_a_vector(cpu, monkeypatch, fresh_plans, stride, dtype):
    draw, lanes = Draw(random.Random(0), dtype=dtype), variant("conv", cpu.name, np.dtype(dtype)).lanes
    for width in range(stride * lanes - 1, stride * lanes + 2):
        arguments = {"x": draw.array((2, 3, 9, width)), "weight": draw.array((3, 1, 3, 3)), "groups": 3}
        case = Case("conv", arguments | {"stride": stride, "padding": 1})
        for y, _ in under_each_scheme(monkeypatch, fresh_plans, partial(cpu.conv, **case.arguments)):
            case.verify(y)


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_tiles_of_one_vector_have_every_height(cpu, draw, precision):
    lanes = variant("conv", cpu.name, FLOAT32).lanes
    with always_rounding():
        for rows in range(1, 19):
            x, weight = draw.array((rows, 9)), draw.array((9, lanes))
            check(cpu, "fc", x, weight=weight, precision=precision)
            x, weight = draw.array((1, 9, 7, rows + 6)), draw.array((lanes, rows + 6, 1, 1))
            options = {"weight": weight, "data_format": "NHWC", "precision": precision}
            check(cpu, "grad.conv", x, dy=draw.array((1, 9, 7, lanes)), **options)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("padding", [[(23, 23), (22, 22)], [(0, 11), (20, 0)]], ids=str)
def test_long_filters_skip_no_padding_but_zeros(cpu, monkeypatch, fresh_plans, draw, padding, mode):
    arguments = {"x": draw.array((2, 1, 26, 27)), "weight": draw.weight(2, 1, (24, 23))}
    case, methods = Case("conv", arguments | {"padding": padding, "padding_mode": mode}), []
    for y, scheme in under_each_scheme(monkeypatch, fresh_plans, lambda: cpu.conv(**case.arguments)):
        case.verify(y)
        methods.append(scheme.partition(",")[0])
    assert methods.count("long sliding") == 2


@pytest.mark.parametrize(
    ("size", "kernel", "padding", "outputs", "is_long"),
    [
        ((300, 300), (22, 22), 0, 1, False),
        ((300, 300), (23, 23), 0, 1, True),  # too long for one sum
        ((9, 9), (22, 22), 21, 1, True),  # mostly padding
        ((29, 29), (100, 100), 99, 16, True),
        ((29, 29), (100, 100), 99, 17, False),
        ((100_000,), (2001,), 0, 1, True),
        ((100_000,), (3,), 0, 1, False),
    ],
    ids=str,
)
def test_long_filters_take_sliding_tiles(cpu, size, kernel, padding, outputs, is_long):
    axes = [window_axis("weight", *axis, 1, 1, (padding, padding)) for axis in zip(size, kernel, strict=True)]
    problem = ConvProblem(FLOAT32, 4, 1, outputs, 1, three_axes(axes), False, False, PLAIN, False)
    assert str(conv_choice.choose(_arrays.CPU, problem)).startswith("long sliding") == is_long


@pytest.mark.parametrize(("size", "kernel"), [((307, 315), (300, 300)), ((1, 90_127), (1, 90_000))], ids=str)
def test_a_long_filter_of_equal_terms_keeps_the_bound(cpu, size, kernel):
    x, weight = np.full((1, 1, *size), 0.1, np.float32), np.full((1, 1, *kernel), 0.7, np.float32)
    with replanned(conv_choice, "choose") as plans:
        y = cpu.conv(x, weight)
    assert_close(y, np.full(y.shape, weight.size * float(x.flat[0]) * float(weight.flat[0])))
    assert str(plans[0]).startswith("long sliding")


@pytest.mark.parametrize(("size", "kernel"), [((7, 7), (45, 45)), ((46,), (1277,))], ids=str)
def test_a_function_packs_no_panels_for_one_huge_filter(cpu, size, kernel):
    axes = three_axes([window_axis("weight", *axis, 1, 1, None) for axis in zip(size, kernel, strict=True)])
    problem = ConvProblem(FLOAT32, 1, 384, 3, 3, axes, False, False, PLAIN, False)
    assert conv_choice.choose(_arrays.CPU, problem).packed_bytes == 0


def test_the_planner_chooses_every_method(cpu):
    chosen, shapes = set(), [(1, 1, 1), (3, 5, 1), (96, 96, 96), (128, 128, 1)]
    for (channels, outputs, groups), kernel, last in itertools.product(shapes, (1, 3, 9, 25), (False, True)):
        for sizes in [(60, 60), (8, 9), (30, 3), (4000,), (2, 2), (1, 1)]:
            axes = three_axes([window_axis("weight", size, kernel, 1, 1, None) for size in sizes])
            problem = ConvProblem(FLOAT32, 4, channels, outputs, groups, axes, last, last, PLAIN, len(set(sizes)) > 1)
            method = re.sub(r"\d", "N", str(conv_choice.choose(_arrays.CPU, problem)).partition(",")[0])
            chosen |= {method, (method, kernel)}
    assert chosen >= {
        "direct",
        "dots",
        "unpadded",
        "depthwise",
        "staged depthwise",
        "planar",
        "sliding planar",
        "long sliding",
        ("Winograd at N points", 3),
        ("Winograd at N points", 9),  # in pieces
        "Winograd at NxN points",
    }


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1e-14, 1e18, 1e30])
def test_winograd_at_any_scale_of_the_input(cpu, draw, scale):
    check(cpu, "conv", draw.array((2, 32, 24, 24), scale), weight=draw.array((32, 32, 3, 3)), padding=1)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_winograd_at_any_scale_of_the_weights(cpu, draw, scale):
    check(cpu, "conv", draw.array((2, 32, 24, 24)), weight=draw.array((32, 32, 3, 3), scale), padding=1)


def test_an_infinite_weight_spoils_only_its_own_output_channel(cpu, draw):
    x, weight = np.abs(draw.array((2, 32, 24, 24))), draw.array((32, 32, 3, 3))
    expected = reference.conv(x, weight)[:, 1:]
    weight[0, 5, 1, 1] = np.inf
    y = ndnn.Conv(weight)(x)
    assert np.isposinf(y[:, 0]).all()
    assert np.abs(y[:, 1:] - expected).max() <= 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_reading_of_fc_weights_is_chosen_and_right(cpu, monkeypatch, fresh_plans, dtype):
    draw, run, make = Draw(random.Random(0), dtype=dtype), set(), fc._kernel

    def watched(cpu, problem, reading):
        is_split = fc._box(variant("fc", cpu.isa, problem.dtype), problem, reading).depth < problem.depth
        run.update([reading.name, is_split])
        return make(cpu, problem, reading)

    monkeypatch.setattr(fc, "_kernel", watched)
    for rows, depth, columns in [(1, 700, 515), (5, 9000, 70), (13, 300, 131), (200, 70, 88), (90, 5000, 3)]:
        for order in "CF":
            weight = np.asarray(draw.array((depth, columns), depth**-0.5), order=order)
            arguments = {"x": draw.array((rows, depth)), "weight": weight, "bias": draw.array(columns)}
            check(cpu, "fc", **arguments)
            for activation in ("relu", "gelu"):
                case = Case("fc", arguments | {"activation": activation, "residual": draw.array((rows, columns))})
                for prepared in (False, True):
                    out = case.arguments["residual"].copy()
                    case.verify(case.function(prepared)(**case.arguments | {"residual": out}, out=out))
    of_the_type = {"HALF_PANELS", "WIDEN_PANELS"} if dtype == np.float16 else {"PACKED", "IN_PLACE"}
    assert run == {"PACK_ROWS", "PACK_COLUMNS", "DOTS", True, False} | of_the_type


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 700, 515), (5, 9000, 70), (200, 70, 88), (90, 5000, 3)])
def test_a_float16_weight_is_read_in_place_beside_float32_data(cpu, draw, rows, depth, columns, order):
    x, weight = draw.array((rows, depth)), np.asarray(draw.array((depth, columns), dtype=np.float16), order=order)
    with mock.patch.object(conversion, "converted", side_effect=AssertionError):
        y = ndnn.fc(x, weight, activation="relu")
    assert_close(y, reference.fc(x, weight, activation="relu"))
    assert y.dtype == np.float32


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize(("size", "dilation", "skips"), [(33, 18, True), (20, 24, True), (56, 1, False)])
def test_taps_in_the_padding_are_skipped_where_they_are_many(cpu, size, dilation, skips, prepared):
    axes = three_axes([window_axis("weight", size, 3, 1, dilation, None)] * 2)
    problem = ConvProblem(FLOAT32, 32, 256, 64, 1, axes, False, False, PLAIN, prepared)
    assert str(conv_choice.choose(_arrays.CPU, problem)).startswith("unpadded") == skips


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("size", "is_fc"), [((5, 6), True), ((5, 7), False)])
def test_filters_as_large_as_x_are_an_fc(cpu, draw, size, is_fc, dtype):
    x, weight = draw.array((7, 9, *size), dtype=dtype), draw.weight(20, 9, (5, 6))
    epilogue = {"bias": draw.array(20), "residual": draw.array((7, 20, 1, size[1] - 5)), "activation": "gelu"}
    with replanned(fc, "_kernel") as plans:
        check(cpu, "conv", x, weight=weight, **epilogue)
    assert len(plans) == is_fc


def test_a_block_scales_filters_as_large_as_x(cpu, draw):
    units = {"conv1": draw.unit(6, 4, (3, 3)), "conv2": draw.unit(6, 6, (1, 1)), "shortcut": draw.unit(6, 4, (3, 3))}
    check(cpu, "resnet_basic_block", draw.array((2, 4, 3, 3)), **units)


@pytest.mark.parametrize(("size", "in_place"), [(14, True), (23, False)])
def test_a_large_depthwise_filter_works_in_place_if_few_taps_are_live(cpu, size, in_place):
    x, weight = np.full((2, size, size, 32), 0.7, np.float32), np.full((32, 1, 31, 31), 0.1, np.float32)
    with replanned(conv_choice, "choose") as plans:
        check(cpu, "conv", x, weight=weight, groups=32, padding=15, data_format="NHWC")
    assert str(plans[0]).startswith("depthwise") == in_place


def test_tiny_filters_raise_no_floating_point_error(cpu, draw):
    x, weight = draw.array((2, 32, 24, 24)), draw.array((32, 32, 3, 3), 10)
    weight[:, 3] *= 1e-22
    expected = reference.conv(x, weight)
    with np.errstate(all="raise"):
        results = ndnn.conv(x, weight), ndnn.Conv(weight)(x)
    for y in results:
        assert_close(y, expected)
