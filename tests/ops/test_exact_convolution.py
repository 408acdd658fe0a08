"""Filters and data on which an algorithm that mixes a tile's pixels would lose exactness, or the bound."""

import numpy as np
import pytest

import ndnn
import reference
from cases import check
from planning import planned_for, winograd_wherever_it_applies


@pytest.fixture(autouse=True)
def winograd_where_allowed(device):
    """A GPU would not otherwise choose it for such small inputs."""
    if device.is_cpu:
        yield
    else:
        with winograd_wherever_it_applies(), planned_for(1):
            yield


def side(device):
    return 12 if device.is_emulated else 56


def assert_exact(device, x, weight, **options):
    expected = reference.conv(x, weight, **options)
    for y in (device.conv(x, weight, **options), device.call(ndnn.Conv(weight, **options), x)):
        np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("faint", [0, 1e-6, 1e-2])
@pytest.mark.parametrize("extra", range(4))
def test_large_corner_pixels_that_meet_only_faint_taps(device, draw, extra, faint):
    x, weight = draw.array((1, 64, side(device) + extra, side(device) - extra)), draw.weight(32, 64, (3, 3))
    x[..., :: x.shape[2] - 1, :: x.shape[3] - 1] = 1e6
    check(
        device, "conv", x, weight=weight * np.where(np.arange(9).reshape(3, 3) % 2 | np.eye(3, dtype=int)[1], 1, faint)
    )


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 0), (3, 1, 1), (5, 1, 1), (7, 2, 2), (3, 2, 0)])
@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.parametrize("axis", [2, 3])
def test_a_large_border_in_a_channel_whose_taps_ignore_it(device, draw, axis, end, kernel, stride, padding):
    size = (side(device) // 4 * 4 + 1) * stride - stride + kernel - 2 * padding  # leaves one output in the last tile
    x, weight = draw.array((1, 32, size, size)), draw.array((32, 32, kernel, kernel), 0.05)
    np.moveaxis(x, axis, 0)[end, :, 5] = 1e6
    np.moveaxis(weight, axis, 0)[slice(-padding - 1, None) if end else slice(padding + 1), :, 5] = 0
    check(device, "conv", x, weight=weight, stride=stride, padding=padding)


def one_hot(draw, classes, size):
    labels = draw.values.integers(classes, size=(1, 1, size // 4, size // 4)).repeat(4, 2).repeat(4, 3)
    return (labels == np.arange(classes).reshape(-1, 1, 1)).astype(np.float32)


def test_counts_of_masks_are_exact(device, draw):
    assert_exact(device, one_hot(draw, 32, side(device)), np.eye(32)[..., None, None] * np.ones((3, 3)), padding=1)


@pytest.mark.parametrize("pattern", ["each class", "a cross", "scattered"])
def test_masks_keep_their_zeros_under_any_sparse_filter(device, draw, pattern):
    x, weight = one_hot(draw, 32, side(device)), np.abs(draw.array((32, 32, 3, 3))) + 0.1
    if pattern == "a cross":
        weight[..., ::2, ::2], x[:, :, 1::2], x[..., 1::2] = 0, 0, 0
    else:
        weight *= np.eye(32)[..., None, None] if pattern == "each class" else draw.values.random(weight.shape) < 0.25
    for y in (device.conv(x, weight, padding=1), device.call(ndnn.Conv(weight, padding=1), x)):
        np.testing.assert_array_equal(y != 0, reference.conv(x, weight, padding=1) != 0)


@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 1), (np.float32, 1 / 256), (np.float64, 1)])
def test_whole_numbers_and_binary_fractions_are_exact(device, draw, dtype, unit):
    x = draw.values.integers(256, size=(1, 64, side(device), side(device))).astype(dtype)
    assert_exact(device, x, draw.values.integers(-100, 101, size=(32, 64, 3, 3)) * unit, padding=1)


@pytest.mark.parametrize("others", [0, 1e-3])
@pytest.mark.parametrize("alike", [True, False])
def test_equal_channels_under_one_strong_tap(device, draw, alike, others):
    x = np.repeat(np.abs(draw.array((1, 1, 12, 28))) + 0.5, 256, 1)
    weight = np.full((27, 256, 9), others)
    weight[np.arange(27), :, np.arange(27) % 9] = draw.values.uniform(0.5, 1, (27, 1 if alike else 256))
    check(device, "conv", x, weight=weight.reshape(27, 256, 3, 3), padding=1)
