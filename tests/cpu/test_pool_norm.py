"""Each algorithm of the CPU's pooling and norm kernels is chosen for some problem, and is right for any."""

import math
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from accuracy import FLOATS, assert_close
from cases import Case, check, drawn
from ndnn._core import arrays as _arrays
from ndnn._core.problems import Axis, NormProblem, PoolProblem
from ndnn._core.types import FLOAT32, FLOAT64
from ndnn._cpu import norm, pool
from ndnn._cpu.pool import route as pool_route
from ndnn._ops import norm as _norm
from ndnn._ops import pool_plan as _pool_plan

POOLS = ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"]
NORMS = ["affine_channel", "batch_norm", "instance_norm", "batch_norm_training"]
LARGEST = 2**31 - 1


@contextmanager
def replanned(module, **changes):
    """Plan afresh with some of a planner's names changed, and yield the list of the plans that are made."""
    plans, make = [], module.Plan
    memos = _pool_plan.plan_fixed, _pool_plan.plan_adaptive, _norm._plan_affine, _norm._plan_standardize

    def record(*arguments, **options):
        plans.append(make(*arguments, **options))
        return plans[-1]

    with mock.patch.multiple(module, Plan=record, **changes):
        try:
            for memo in memos:
                memo.cache_clear()
            yield plans
        finally:
            for memo in memos:
                memo.cache_clear()


def normal(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def pool_features(plan):
    _, transposed, fused, walks = plan.route
    flags = {"transposed": transposed is not None, "fused": fused is not None, "pieces": plan.held_tiles > 1}
    flags |= {"parts": plan.parts > 1, "tiles": plan.tiles > 1, "one thread": not plan.threaded}
    return {*walks, *(name for name, flag in flags.items() if flag)}


def norm_features(plan):
    _, outer, channels, inner = plan.shape
    flags = {"planes": not plan.repeat, "columns": plan.repeat > 0, "joined rows": plan.repeat > 1}
    flags |= {"groups": plan.group_size < channels, "parts of rows": plan.part_rows < outer}
    flags |= {"parts of planes": plan.part_length < inner, "one thread": not plan.threaded}
    return {name for name, flag in flags.items() if flag}


@pytest.mark.parametrize(
    ("feature", "name", "shape", "data_format", "arguments"),
    [
        ("one thread", "max_pool", (1, 4, 8, 8), "NCHW", {"kernel_size": 2}),
        ("tiles", "max_pool", (1, 3, 150, 301), "NCHW", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("fused", "max_pool", (1, 21, 23, 40), "NHWC", {"kernel_size": 2, "return_indices": True}),
        ("transposed", "avg_pool", (2, 37, 5, 4), "NCHW", {"kernel_size": 3, "stride": 1, "padding": 1}),
        ("within", "adaptive_avg_pool", (2, 37, 7, 7), "NCHW", {"output_size": 1}),
        ("scan", "max_pool", (1, 40, 30, 70), "NHWC", {"kernel_size": 21, "stride": 1, "padding": 10}),
        ("pieces", "avg_pool", (1, 400, 70), "NLC", {"kernel_size": 300, "stride": 200, "padding": 100}),
        ("parts", "adaptive_max_pool", (1, 1, 700, 700), "NCHW", {"output_size": 1, "return_indices": True}),
    ],
)
def test_each_pooling_algorithm_is_chosen(cpu, feature, name, shape, data_format, arguments):
    with replanned(pool) as plans:
        check(cpu, name, normal(shape) + 1, data_format=data_format, **arguments)
    assert feature in pool_features(plans[0])


@pytest.mark.parametrize("name", ["batch_norm", "batch_norm_training"])
@pytest.mark.parametrize(
    ("feature", "shape"),
    [
        ("one thread", (2, 4, 8, 8)),
        ("planes", (3, 5, 7, 11)),
        ("columns", (9, 5, 2, 3)),
        ("joined rows", (1001, 3)),
        ("groups", (9, 5001)),
        ("parts of rows", (30_000, 7)),
        ("parts of planes", (1, 2, 300, 301)),
    ],
)
def test_each_norm_algorithm_is_chosen(cpu, name, feature, shape):
    ones = np.ones(shape[1])
    with replanned(norm) as plans:
        check(cpu, name, normal(shape) + 1, mean=ones, var=ones, activation="relu", residual=normal(shape))
    assert feature in norm_features(plans[0])


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", POOLS)
@drawn(60, elements=10_000)
def test_any_route_through_any_tiles(device, draw, name):
    """With limits this low, small arrays are cut as large ones are."""
    choice = random.Random(draw.random.randrange(2**16))
    case = draw.case(name)
    x = case.arguments["x"]
    for value in choice.choice([(), (), (np.nan,), (-np.inf, np.inf)]):
        x[draw.values.random(x.shape) < 0.01] = value
    limits = {
        "PASS_BYTES": choice.choice([256, 4096, 65536]),
        "SCRATCH_ELEMENTS": choice.choice([300, 3000, 2**19]),
        "LEAST_TASK_CYCLES": choice.choice([30, 10_000]),
        "LONGEST_SUM": choice.choice([2, 5, 128]),
        "routes": lambda *problem: [choice.choice(list(pool_route.routes(*problem)))],
    }
    with replanned(pool, **limits), mock.patch.object(pool_route, "SCAN_CYCLES", choice.choice([-9, 99])):
        case.check(device)


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", NORMS)
@drawn(30, elements=10_000)
def test_any_groups_parts_and_rounds(device, draw, name):
    sizes = ["TASK_BYTES", "STRETCH_BYTES", "OWN_CACHE_BYTES", "ROUND_BYTES"]
    with replanned(norm, LEAST_ROWS=draw.pick(1, 64), **{size: draw.pick(64, 1024, 16384) for size in sizes}):
        draw.case(name).check(device)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "data_format"), [((2, 3, 2000), "NCL"), ((1, 100_000, 3), "NLC")])
def test_moments_when_the_sampled_elements_are_outliers(cpu, shape, data_format, dtype):
    """The kernel's first guess at the mean is then far off, and it must sum again."""
    x = normal(shape, dtype) / 100
    planes = np.moveaxis(x, data_format.index("L"), -1)
    size = planes.shape[-1]
    count = 16 if size >= 65536 else 8
    planes[..., [(16 * i + (7 * i + 5) % 16) * size // (16 * count) for i in range(count)]] = 100.1
    check(cpu, "instance_norm", x, return_stats=True, data_format=data_format)


@pytest.mark.parametrize(("dtype", "spread"), [(np.float32, 1e38), (np.float64, 1e300), (np.float64, 1e-300)])
def test_norms_at_the_ends_of_the_range(cpu, dtype, spread):
    unit = np.random.default_rng(0).uniform(-3, 3, (1, 2, 500)) ** 3 / 9
    x = (unit * spread).astype(dtype)
    expected = Case("instance_norm", {"x": x / np.float64(spread), "epsilon": 0, "data_format": "NCL"}).expected()
    assert_close(cpu.instance_norm(x, epsilon=0, data_format="NCL"), expected)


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
    return PoolProblem(FLOAT64, outer, tuple(axes), inner, average, choice.random() < 0.3, True, not average)


@pytest.mark.parametrize("lanes", [2, 8])
def test_pooling_scratch_is_bounded_for_any_size(lanes):
    choice = random.Random(0)
    for _ in range(300):
        plan = pool.Plan(drawn_pool_problem(choice), lanes)
        tile, runs = math.prod(plan.tile), sum(plan.tile[1:4])
        shared = plan.parts * plan.tiles * tile if plan.parts > 1 else 0
        assert 16 * (2 * plan.pass_size + plan.held_tiles * tile + shared) + 48 * runs < 16e6


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("outer", "inner"), [(1, 1), (1, 3), (3, 1)])
def test_one_image_is_enough_for_sixteen_cores(lanes, outer, inner):
    for axis in Axis(1000, 500, 2, 2), Axis(1000, 1, 1000), Axis(1000, 1000, 31, 1, 1, 15, 15):
        plan = pool.Plan(PoolProblem(FLOAT32, outer, (Axis(), axis, axis), inner, True, False, True, False), lanes)
        assert plan.tiles * plan.parts >= 16
    problem = NormProblem(FLOAT32, 1, *((10**6, inner, 1) if inner > 1 else (1, outer, 10**6)), False)
    plan = norm.Plan(problem, lanes, own_moments=True)
    assert math.ceil(problem.outer / plan.part_rows) * math.ceil(problem.inner / plan.part_length) >= 16


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [1, 7, 33, 100_003])
def test_abs_max(device, dtype, size):
    for place in {0, size // 2, size - 1}:
        for value in -9, np.inf, np.nan:
            x = normal(size, dtype)
            x[place] = value
            np.testing.assert_array_equal(_arrays.CPU.abs_max(x), abs(value))
