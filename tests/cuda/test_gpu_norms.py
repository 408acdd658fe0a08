"""The GPU's kernels for channel affine and the norms, at the smallest sizes that reach them and their edges."""

import numpy as np
import pytest

from accuracy import FLOATS, assert_close
from launching import F16, F32, F64, FUSED, SPLIT, check, launches, normal

NORMS = [
    (FUSED, "NCL", (3, 5, 16)),
    (FUSED, "NCL", (2, 3, 4096)),
    (FUSED, "NCL", (7, 3, 49)),
    (FUSED, "NCL", (40, 8, 9)),
    (FUSED, "NLC", (1, 1000, 40)),
    (FUSED, "NLC", (2, 300, 72)),
    (FUSED, "NLC", (2, 77, 35)),
    (SPLIT, "NCL", (2, 2, 140_001)),
    (SPLIT, "NLC", (2, 6000, 24)),
    (SPLIT, "NLC", (2, 20_000, 3)),
    (SPLIT, "NLC", (1, 5001, 3)),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernels", "data_format", "shape"), NORMS)
def test_norms(gpu, kernels, data_format, shape, dtype):
    x, channels = normal(dtype, *shape), shape[data_format.index("C")]
    mean, var, scale, bias = normal(F64, channels), 1 + normal(F16, channels) ** 2, *normal(F32, 2, channels)
    options = {"activation": "relu", "residual": x[::-1].copy(), "data_format": data_format}
    check(gpu, kernels, "instance_norm", x, scale, bias, return_stats=True, data_format=data_format)
    check(gpu, kernels, "batch_norm_training", x, mean, var, scale, bias, **options)
    check(gpu, "affine", "batch_norm", x, mean, var, scale, bias, **options)


@pytest.mark.parametrize(
    ("dtype", "mean", "deviation"), [(F32, 1e3, 0.1), (F32, 0, 1e30), (F32, 0, 1e-30), (F64, 1e9, 1)]
)
@pytest.mark.parametrize("length", [1001, 70_001], ids=["fused", "split"])
def test_moments_keep_their_precision(gpu, length, dtype, mean, deviation):
    x = (normal(F64, 1, 3, length) * deviation + mean).astype(dtype)
    x[0, 1, 0] += 1e6 * deviation  # the pivot
    x[0, 2] = x[0, 2, 0]
    y = gpu.instance_norm(x, epsilon=0, data_format="NCL")
    for channel in (0, 1):
        centred = x[0, channel].astype(F64) - mean  # exact
        assert_close(y[0, channel], (centred - centred.mean()) / centred.std())
    assert not y[0, 2].any()


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(("scales", "biases"), [((3, 5), (5,)), ((5,), (3, 5)), ((3, 5), (3, 5))])
def test_affine_takes_either_parameter_for_each_sample(gpu, scales, biases, data_format):
    x, scale, bias = normal(F32, 3, 5, 5), normal(F16, *scales), normal(F64, *biases) + 1
    axis = data_format.index("L") - x.ndim
    expected = x * np.expand_dims(scale, axis) + np.expand_dims(bias, axis)
    assert_close(gpu.affine_channel(x, scale, bias, data_format=data_format), expected)


def test_float16_is_rounded_to_nearest_even(gpu):
    x, scale = np.arange(2**16, dtype=np.uint16).view(F16).reshape(1, 1, -1), np.array([1.5], F32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(gpu.affine_channel(x, scale), (x * scale).astype(F16))


def hard_lines(length, dtype):
    """Each has its own way to defeat sums in float32. A thread's share is every so many elements of one."""
    noise, ramp = normal(F64, length), np.linspace(0, 1, length)
    lines = [
        1000 + noise / 10,
        1000 + (noise > 2) * np.spacing(dtype(1000)),  # a spread below the mean's last place
        1000 * (ramp > 0.05) + noise / 10,  # the first bursts are unlike the rest
        1000 * ramp**8,
        0.1 * (-1) ** np.arange(length),  # every square rounds the same way
        noise * (ramp > 0.9),
        np.r_[0.3, np.zeros(length - 1)],
    ]
    if dtype is F32:  # on both sides of where squares leave the range
        lines += [noise * 10.0**power for power in (-25, -19, -13, -11, 16, 19, 25)]
        lines += [1e-17 + noise * 1e-21, noise * 1e-22 * (ramp > 0.5), np.where(ramp > 0.5, 1e37, noise)]
    return np.array(lines).astype(dtype)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("length", [1000, 70_001], ids=["fused", "split"])
@pytest.mark.parametrize("along_rows", [True, False])
@pytest.mark.parametrize("name", ["instance_norm", "layer_norm"])
def test_moments_of_hard_lines(gpu, name, along_rows, length, dtype):
    lines = np.resize(hard_lines(length, dtype), (24, length))
    x = lines if along_rows else lines.T.copy()
    options = {"axis": int(along_rows)} if name == "layer_norm" else {"data_format": "CL" if along_rows else "LC"}
    y, stats = getattr(gpu, name)(x, epsilon=0, return_stats=True, **options)
    results = zip(lines.astype(F64), y if along_rows else y.T, stats.mean.ravel(), stats.invstd.ravel(), strict=True)
    for line, actual, mean, invstd in results:
        assert_close(actual, (line - line.mean()) / line.std())
        assert abs(mean - line.mean()) <= 1e-6 * np.abs(line).mean()
        assert invstd * line.std() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("steps", [128, 129])
def test_a_long_share_is_summed_in_float64(gpu, monkeypatch, steps):
    """Only a line of over 2**27 elements gives a thread so many steps, unless it may not be split."""
    from ndnn._cuda import lines

    monkeypatch.setattr(lines, "_MOST_SPLITS", 1)
    line = (0.1 * (-1) ** np.arange(steps * 256 * 4) + 3).astype(F32)
    with launches():
        _, stats = gpu.layer_norm(line, return_stats=True)
    assert stats.var == pytest.approx(line.astype(F64).var(), rel=2e-6 if steps == 128 else 1e-7)


def test_an_infinity_gives_an_infinite_mean(gpu):
    x = normal(F32, 1, 2, 1000)
    x[0, :, 500] = np.inf, -np.inf
    assert gpu.instance_norm(x, return_stats=True, data_format="NCL")[1].mean.tolist() == [[np.inf, -np.inf]]
