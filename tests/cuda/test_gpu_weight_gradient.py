"""The GPU's kernels for a weight's gradient, at their edges."""

from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close
from launching import F16, F32, F64, LARGE_GPU, SMALL_GPU, WIDE_BOUNDS, each_layout, launches, normal
from layouts import laid_out
from planning import planned_for

GRADIENT = "ndnn._cuda.conv.weight_gradient"
DIRECT, GEMM = ["weight_gradient_direct"], ["weight_gradient_gemm", "add_splits"]
ROUND, VERDICT = ["winograd_x", "winograd_dy", "weight_gradient_gemm"], ["winograd_taps", "judge_taps"]


def weight_gradient(gpu, dy, x, weight_shape, data_format, processors=SMALL_GPU, **options):
    """Check it, and give it with the names of its kernels. The arrays have channels first."""
    arguments = laid_out(dy, data_format), laid_out(x, data_format), np.zeros(weight_shape, x.dtype)
    options |= {"data_format": data_format, "wrt": "weight"}
    with launches(processors) as names:
        dweight = gpu.call(ndnn.grad.conv, *arguments, **options).weight
    with np.errstate(invalid="ignore"):
        expected = reference.grad.conv(*arguments, **options).weight
    assert_close(dweight, expected, WIDE_BOUNDS[x.dtype.type])
    return dweight, names


def on_normal_data(gpu, dtype, data_format, shape, weight_shape, options, processors=SMALL_GPU):
    x = normal(dtype, *shape)
    dy = normal(dtype, *reference.conv(x, np.zeros(weight_shape), **options).shape)
    return weight_gradient(gpu, dy, x, weight_shape, data_format, processors, **options)[1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (("NHWC", (2, 40, 11, 6), (40, 1, 3, 2), {"groups": 40, "padding": 1}), DIRECT),
        (
            ("NCHW", (3, 3, 61, 90), (3, 1, 9, 2), {"groups": 3, "padding": 2, "stride": (2, 1)}),
            [*DIRECT, "add_splits"],
        ),
        (("NCDHW", (1, 4, 4, 9, 5), (16, 2, 2, 3, 4), {"groups": 2, "padding": 2, "dilation": 2}), DIRECT),
        (("NLC", (2, 9, 37), (3, 9, 5), {"stride": 3, "padding": 40, "padding_mode": "symmetric"}), DIRECT),
    ],
)
def test_direct_weight_gradient(gpu, case, kernels, dtype):
    assert on_normal_data(gpu, dtype, *case, processors=LARGE_GPU) == kernels


def test_nan_that_no_window_reads_stays_out_of_a_direct_weight_gradient(gpu):
    x, dy = normal(F32, 1, 4, 12, 7), normal(F32, 1, 4, 5, 3)
    x[:, :, -1] = np.nan
    assert np.isfinite(weight_gradient(gpu, dy, x, (4, 1, 3, 3), "NCHW", groups=4, stride=2)[0]).all()


@pytest.mark.parametrize(("dtype", "box"), [(F16, i) for i in range(4)] + [(F32, i) for i in range(3)] + [(F64, 0)])
def test_every_box_of_the_weight_gradient(gpu, dtype, box):
    from ndnn._cuda.conv.weight_gradient.gemm import BOXES

    cases = [
        ("NHWC", (3, 24, 7, 6), (136, 24, 3, 2), {"padding": 1}),
        ("NCHW", (2, 22, 17, 7), (38, 11, 5, 1), {"groups": 2, "padding": (4, 0), "dilation": 2, "stride": (1, 2)}),
    ]
    with mock.patch.dict(BOXES, {np.dtype(dtype): [BOXES[np.dtype(dtype)][box]]}):
        for case in cases:
            assert on_normal_data(gpu, dtype, *case, processors=4) == GEMM


@pytest.mark.parametrize("dtype", [F16, F32])
def test_the_weight_gradient_of_a_volume(gpu, dtype):
    options = {"padding": 2, "padding_mode": "reflect", "stride": (2, 1, 1)}
    assert on_normal_data(gpu, dtype, "NDHWC", (2, 3, 4, 2, 5), (16, 3, 3, 2, 2), options) == GEMM


def test_wide_indices_in_a_weight_gradient(gpu):
    options = {"padding": 2, "padding_mode": "edge"}
    with mock.patch("ndnn._cuda.runtime.launch.NARROW_REACH", 0):
        assert on_normal_data(gpu, F32, "NCHW", (2, 9, 5, 6), (10, 9, 2, 3), options) == GEMM
        assert on_normal_data(gpu, F32, "NCHW", (2, 1, 5, 6), (1, 1, 2, 3), options) == DIRECT


def test_splits_that_do_not_fit_take_rounds(gpu):
    """A split of this weight is larger than the scratch that so small an x earns."""
    with mock.patch(f"{GRADIENT}.gemm.SPARE_BYTES", 0), mock.patch(f"{GRADIENT}.gemm.most_slabs", return_value=2):
        names = on_normal_data(gpu, F32, "NHWC", (1, 16, 9, 9), (16, 16, 2, 2), {"padding": 1})
    assert names == GEMM[:1] * 3 + GEMM


@pytest.mark.parametrize("channels", [1, 8], ids=["direct", "gemm"])
@pytest.mark.parametrize(("value", "gradient"), [(0.7, 0.01), (1.31, 1.71)])
def test_flat_sums_over_many_splits(gpu, channels, value, gradient):
    """Longer sums only have more splits, which are added in float64."""
    length = 2**16 if gpu.is_emulated else 2**23
    x, dy = (np.full((1, channels, length), each, F32) for each in (value, gradient))
    assert weight_gradient(gpu, dy, x, (channels, channels, 1), "NLC")[1][-1] == "add_splits"


@each_layout
@pytest.mark.parametrize("rounds", [1, 2])
@pytest.mark.parametrize("flat", [False, True])
def test_winograd_s_weight_gradient_stands_on_ordinary_data(gpu, always_winograd, flat, rounds, data_format):
    """There are 45 Winograd tiles, so the second of two rounds runs past the batch."""
    x, dy = np.maximum(normal(F32, 5, 11, 10, 10), 0), normal(F32, 5, 13, 9, 10)
    if flat:
        x, dy = np.full_like(x, 1.31), np.full_like(dy, 1.71)
    verdicts, tile_bytes = [], 36 * (11 + 13) * 4
    with (
        mock.patch(f"{GRADIENT}.gemm.plan", return_value=lambda *arrays: verdicts.append(gpu.get(arrays[-1]).item())),
        mock.patch(f"{GRADIENT}.gemm.SPARE_BYTES", (60 if rounds == 1 else 23) * tile_bytes),
    ):
        names = weight_gradient(gpu, dy, x, (13, 11, 3, 3), data_format, padding=[(1, 0), (1, 1)])[1]
    assert names == ROUND * rounds + VERDICT
    assert verdicts == [1]


@each_layout
def test_winograd_s_weight_gradient_keeps_the_bound_beside_fill_values(gpu, always_winograd, data_format):
    x, dy = normal(F32, 2, 16, 12, 12), normal(F32, 2, 12, 12, 12)
    dy[0, :, :7, 4:] = 0
    for fill in [*-np.geomspace(3, 300, 9), -9999, 1e20]:
        x[0, :, :6, 5:] = fill
        names = weight_gradient(gpu, dy, x, (12, 16, 3, 3), data_format, padding=1)[1]
        assert names == ROUND + VERDICT + GEMM


@pytest.mark.parametrize(("place", "value"), [("x", np.nan), ("x", np.inf), ("dy", 1e6), ("dy", -np.inf)])
def test_winograd_s_weight_gradient_keeps_outliers_in_their_filters(gpu, always_winograd, place, value):
    arrays = {"x": normal(F32, 2, 16, 12, 12), "dy": normal(F32, 2, 12, 12, 12)}
    if value == 1e6:
        arrays["x"][1, :, 4:7, 5:8] = 0
    arrays[place][1, 7, 5, 6] = value
    weight_gradient(gpu, arrays["dy"], arrays["x"], (12, 16, 3, 3), "NCHW", padding=1)


@pytest.mark.parametrize(
    ("shape", "weight_shape"),
    [
        ((16, 64, 56, 56), (64, 64, 3, 3)),
        ((640, 128, 28, 28), (128, 128, 3, 3)),
        ((1, 256, 1024, 1024), (256, 256, 3, 3)),
        ((256, 512, 7, 7), (512, 512, 3, 3)),
        ((64, 512, 56, 56), (512, 512, 11, 11)),
        ((64, 96, 56, 56), (96, 1, 7, 7)),
    ],
)
def test_the_weight_gradient_s_scratch_is_bounded(shape, weight_shape):
    from emulator import emulated

    with emulated(run=False) as cupy, planned_for(LARGE_GPU):
        x, weight, sizes = cupy.ndarray(shape, F32), cupy.ndarray(weight_shape, F32), []
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.using_allocator(lambda size: sizes.append(size) or pool.malloc(size)):
            ndnn.grad.conv(x, x, weight, padding="same", groups=shape[1] // weight_shape[1], wrt="weight")
    assert sum(sizes) - weight.nbytes <= 2**25 + 2 * x.nbytes + 4 * weight.nbytes


@pytest.mark.parametrize(("columns", "kernel"), [(12, GEMM[0]), (2, DIRECT[0])])
def test_blocks_share_the_rows_of_fc_s_weight_gradient(gpu, columns, kernel):
    x, dy = normal(F32, 1500, 20), normal(F32, 1500, columns)
    with launches(LARGE_GPU) as names:
        dweight = gpu.call(ndnn.grad.fc, dy, x, np.zeros((20, columns), F32), wrt="weight").weight
    assert names == [kernel, "add_splits"]
    assert_close(dweight, x.T.astype(F64) @ dy)
