"""Each algorithm of the CPU's affine and norms is chosen for some problem, and is right for any."""

import numpy as np
import pytest

import ndnn
from accuracy import FLOATS, assert_close
from cases import Case, check, drawn
from ndnn._core.arrays import take_input
from ndnn._core.device import make_kernel
from ndnn._core.epilogue import PLAIN
from ndnn._core.problems import AbsMaxProblem, NormShape, StandardizeProblem
from ndnn._core.types import FLOAT32, WIDE
from ndnn._cpu import norm
from replanning import normal, replanned, vectors_of

NORMS = ["affine_channel", "batch_norm", "instance_norm", "group_norm", "batch_norm_training"]


def norm_features(plan):
    flags = {"planes": not plan["by_column"], "columns": plan["by_column"], "joined rows": plan["joined_rows"] > 1}
    flags |= {"bands": plan["sample_bands"] > 1, "parts of rows": plan["part_rows"] < plan["outer"]}
    flags |= {"parts of planes": plan["parts_of_a_row"] > 1, "one thread": not plan["threaded"]}
    return {name for name, flag in flags.items() if flag}


@pytest.mark.parametrize("name", ["batch_norm", "batch_norm_training"])
@pytest.mark.parametrize(
    ("feature", "shape"),
    [
        ("one thread", (2, 4, 8, 8)),
        ("planes", (3, 5, 7, 11)),
        ("columns", (9, 5, 2, 3)),
        ("joined rows", (1001, 3)),
        ("bands", (9, 5001)),
        ("parts of rows", (30_000, 7)),
        ("parts of planes", (1, 2, 300, 301)),
    ],
)
def test_each_norm_algorithm_is_chosen(cpu, name, feature, shape):
    ones = np.ones(shape[1])
    with replanned(norm, "divide") as plans:
        check(cpu, name, normal(shape) + 1, mean=ones, var=ones, activation="relu", residual=normal(shape))
    assert feature in norm_features(plans[0])


@pytest.mark.parametrize("name", ["group_norm", "grad.group_norm"])
@pytest.mark.parametrize(("shape", "channels", "cuts"), [((2, 46, 50, 50), 6, 1), ((1, 4, 300, 301), 1, 4)])
def test_a_large_group_is_cut_between_its_planes_first(cpu, name, shape, channels, cuts):
    x, options = normal(shape), {"groups": 2, "scale": normal(shape[1]), "bias": normal(shape[1])}
    with replanned(norm, "divide") as plans:
        check(cpu, name, x, **options, **{"dy": x**2} if "grad" in name else {})
    assert (plans[0]["part_channels"], plans[0]["parts_of_a_row"]) == (channels, cuts)


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", [*NORMS, *(f"grad.{name}" for name in NORMS)])
@drawn(30, elements=10_000)
def test_any_bands_parts_and_rounds(device, draw, name):
    sizes = ["TASK_BYTES", "STRETCH_BYTES", "WHOLE_BAND_BYTES", "ROUND_BYTES"]
    with replanned(norm, "divide", LEAST_ROWS=draw.pick(1, 64), **{size: draw.pick(64, 1024, 16384) for size in sizes}):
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


@pytest.mark.usefixtures("cpu", "device")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("size", [1, 7, 33, 100_003])
def test_abs_max(dtype, size):
    for place in {0, size // 2, size - 1}:
        for value in -9, np.inf, np.nan:
            x = normal(size, dtype)
            x[place] = value
            largest = np.empty((), WIDE[x.dtype])
            make_kernel(take_input(x)[0], AbsMaxProblem(dtype=x.dtype, size=size))(x, largest)
            np.testing.assert_array_equal(largest, abs(value))


@pytest.mark.parametrize("lanes", [4, 8, 16])
@pytest.mark.parametrize(("outer", "channels", "inner"), [(1, 1, 10**6), (10**6, 3, 1), (1, 3, 10**6)])
def test_one_image_is_enough_for_sixteen_cores(lanes, outer, channels, inner):
    shape = NormShape(samples=1, outer=outer, channels=channels, inner=inner)
    assert norm.divide(vectors_of(lanes), StandardizeProblem(dtype=FLOAT32, shape=shape, epilogue=PLAIN))["parts"] >= 16


@pytest.mark.usefixtures("cpu", "device")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize("shape", [(3, 5, 1), (9, 5, 3), (40, 3, 49), (9, 1500, 2), (3, 700, 49), (2, 3, 30_001)])
def test_gates_and_buffered_activations_in_place(shape, data_format, dtype):
    """Planes are shorter than a vector, share the buffer or overflow it. Rows are joined, or cut into bands."""
    random = np.random.default_rng(0)
    x, residual = random.standard_normal((2, *shape)).astype(dtype)
    gate, shared = random.standard_normal(shape[:2]).astype(np.float16), random.standard_normal(shape[1]).astype(dtype)
    order = ["NCL".index(letter) for letter in data_format]
    for scale, bias, target in (gate, shared, "x"), (shared, gate, "residual"):
        value = x.astype(float) * scale[..., None] + bias[..., None] + residual
        arrays = {"x": x.transpose(order).copy(), "residual": residual.transpose(order).copy()}
        y = ndnn.affine_channel(
            scale=scale, bias=bias, activation="silu", data_format=data_format, out=arrays[target], **arrays
        )
        expected = (value / (1 + np.exp(-value))).transpose(order)
        np.testing.assert_allclose(y, expected, rtol=4 * np.finfo(dtype).eps, atol=16 * np.finfo(WIDE[x.dtype]).eps)
