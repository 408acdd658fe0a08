"""Each algorithm of the CPU's pooling is chosen for some problem, and is right for any."""

import math
import random
from unittest import mock

import numpy as np
import pytest

from cases import check, drawn
from ndnn._core.problems import Axis, PoolProblem
from ndnn._core.types import FLOAT32, FLOAT64
from ndnn._cpu import boxes, pool
from ndnn._cpu.pool import route
from replanning import normal, replanned, vectors_of

POOLS = ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"]
LARGEST = 2**31 - 1


def pool_features(plan):
    transposed, fused = plan.route.transposed_axis, plan.route.fused_axis
    flags = {"transposed": transposed is not None, "fused": fused is not None, "pieces": plan.halvings > 0}
    flags |= {"parts": plan.parts > 1, "boxes": plan.count > 1, "one thread": not plan.threaded}
    return {*(walk.name.lower() for walk in plan.route.walks), *(name for name, flag in flags.items() if flag)}


@pytest.mark.parametrize(
    ("feature", "name", "shape", "data_format", "arguments"),
    [
        ("one thread", "max_pool", (1, 4, 8, 8), "NCHW", {"kernel_size": 2}),
        ("boxes", "max_pool", (1, 3, 150, 301), "NCHW", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("fused", "max_pool", (1, 21, 23, 40), "NHWC", {"kernel_size": 2, "return_indices": True}),
        ("transposed", "avg_pool", (2, 37, 5, 4), "NCHW", {"kernel_size": 3, "stride": 1, "padding": 1}),
        ("within", "adaptive_avg_pool", (2, 37, 7, 7), "NCHW", {"output_size": 1}),
        ("scan", "max_pool", (1, 40, 30, 70), "NHWC", {"kernel_size": 21, "stride": 1, "padding": 10}),
        ("pieces", "avg_pool", (1, 400, 70), "NLC", {"kernel_size": 300, "stride": 200, "padding": 100}),
        ("parts", "adaptive_max_pool", (1, 1, 700, 700), "NCHW", {"output_size": 1, "return_indices": True}),
    ],
)
def test_each_pooling_algorithm_is_chosen(cpu, feature, name, shape, data_format, arguments):
    with replanned(pool, "Division") as plans:
        check(cpu, name, normal(shape) + 1, data_format=data_format, **arguments)
    assert feature in pool_features(plans[0])


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", POOLS)
@drawn(60, elements=10_000)
def test_any_route_through_any_boxes(device, draw, name):
    """With limits this low, small arrays are cut as large ones are."""
    choice = random.Random(draw.random.randrange(2**16))
    case = draw.case(name)
    x = case.arguments["x"]
    for value in choice.choice([(), (), (np.nan,), (-np.inf, np.inf)]):
        x[draw.values.random(x.shape) < 0.01] = value
    limits = {
        "PASS_BYTES": choice.choice([256, 4096, 65536]),
        "SCRATCH_ELEMENTS": choice.choice([300, 3000, 2**19]),
        "LONGEST_SUM": choice.choice([2, 5, 128]),
        "routes": lambda *problem: [choice.choice(list(route.routes(*problem)))],
    }
    with (
        replanned(pool, "Division", **limits),
        mock.patch.object(boxes, "THREADED_CYCLES", choice.choice([30, 10_000])),
        mock.patch.object(route, "SCAN_CYCLES", choice.choice([-9, 99])),
    ):
        case.check(device)


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", POOLS)
@drawn(20, elements=10_000)
def test_integers_through_any_boxes(device, draw, name):
    case = draw.case(name)
    x = case.arguments["x"] = draw.values.integers(-128, 128, case.arguments["x"].shape, np.int8)
    limits = {"PASS_BYTES": 256, "SCRATCH_ELEMENTS": draw.pick(300, 3000)}
    with replanned(pool, "Division", **limits), mock.patch.object(boxes, "THREADED_CYCLES", draw.pick(30, 10_000)):
        y, expected = case.function()(**case.arguments), case.expected()
    for got, want in zip(y, expected, strict=True) if isinstance(y, tuple) else [(y, expected)]:
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(x.astype(int)).max(initial=0))


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_short_windows_side_by_side(cpu, name, dtype):
    for kernel, stride in [(4, 4), (4, 9), (5, 5), (7, 4), (8, 8), (11, 11), (15, 8), (17, 17)]:
        x = (normal((3, 37 * stride + kernel)) + 1).astype(dtype)
        x[1, ::29] = np.nan
        check(cpu, name, x, kernel_size=kernel, stride=stride, data_format="CL")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("data_format", ["CHW", "HWC"])
@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (3, 2), (3, 1)])
def test_small_squares_find_their_indices_in_one_pass(cpu, draw, kernel, stride, data_format, dtype):
    x = draw.values.choice(np.array([np.nan, 1, 1, 0.0, -0.0, *[-np.inf] * 15], dtype), (19, 9, 51))
    with replanned(pool, "Division") as plans:
        check(
            cpu,
            "max_pool",
            x,
            kernel_size=kernel,
            stride=stride,
            padding=1,
            return_indices=True,
            data_format=data_format,
        )
    assert "fused" in pool_features(plans[0])


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_averages_of_huge_values_do_not_overflow(cpu, data_format):
    x = np.full((1, 20, 20, 20), 3e38, np.float32)
    check(cpu, "avg_pool", x, kernel_size=3, stride=1, padding=1, data_format=data_format)
    check(cpu, "adaptive_avg_pool", x, output_size=1, data_format=data_format)


@pytest.mark.parametrize(
    "window",
    [
        {"kernel_size": LARGEST, "stride": 1, "padding": LARGEST // 2},
        {"kernel_size": LARGEST, "stride": LARGEST - 3, "padding": LARGEST - 1},
        {"kernel_size": 3, "stride": 1, "padding": LARGEST, "dilation": LARGEST},
        {"kernel_size": 2**30 - 1, "stride": 1, "padding": 2**30 - 2, "dilation": 2},
    ],
)
def test_the_largest_window_arguments(cpu, window):
    x = normal((2, 3, 9, 20)) + 1
    check(cpu, "max_pool", x, return_indices=True, **window)
    check(cpu, "avg_pool", x, exclusive=False, **window)


def drawn_pool_problem(choice):
    axes = []
    for _ in range(3):
        size = int(2 ** choice.uniform(0, 13))
        kernel, stride = (int(size ** choice.random()) for _ in "ks")
        dilation = int(max(size // kernel, 1) ** choice.choice([0, choice.random()]))
        axes.append(Axis(size, (size - (kernel - 1) * dilation - 1) // stride + 1, kernel, stride, dilation))
    outer, inner = (int(2 ** choice.uniform(0, 12)) ** choice.randrange(2) for _ in "oi")
    average = choice.random() < 0.5
    return PoolProblem(
        dtype=FLOAT64,
        outer=outer,
        axes=tuple(axes),
        inner=inner,
        average=average,
        adaptive=choice.random() < 0.3,
        exclusive=True,
        indices=not average,
    )


@pytest.mark.parametrize("lanes", [2, 8])
def test_pooling_scratch_is_bounded_for_any_size(lanes):
    choice = random.Random(0)
    for _ in range(300):
        plan = pool.Division(vectors_of(lanes), drawn_pool_problem(choice))
        box, series = math.prod(plan.box), sum(plan.box[1:4])
        shared = plan.parts * plan.count * box if plan.parts > 1 else 0
        assert 16 * (2 * plan.pass_size + (1 + 2 * plan.halvings) * box + shared) + 48 * series < 16e6


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("outer", "inner"), [(1, 1), (1, 3), (3, 1)])
def test_one_image_is_enough_for_sixteen_cores(lanes, outer, inner):
    for axis in Axis(1000, 500, 2, 2), Axis(1000, 1, 1000), Axis(1000, 1000, 31, 1, 1, 15, 15):
        problem = PoolProblem(
            dtype=FLOAT32,
            outer=outer,
            axes=(Axis(), axis, axis),
            inner=inner,
            average=True,
            adaptive=False,
            exclusive=True,
            indices=False,
        )
        plan = pool.Division(vectors_of(lanes), problem)
        assert plan.count * plan.parts >= 16
