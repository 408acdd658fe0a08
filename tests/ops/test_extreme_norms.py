"""Norms of float64 data whose squares overflow or underflow."""

import numpy as np
import pytest

import reference
from accuracy import assert_close

# On a GPU, the short channels take one launch and the long ones three.
SHAPES = [("NCL", (2, 4, 301)), ("NLC", (2, 300, 4)), ("NCL", (1, 4, 20_001)), ("NLC", (1, 20_000, 4))]


def channels(array, data_format):
    return np.moveaxis(array, data_format.index("C"), 0)


def ordinary(data_format, shape):
    """Plain data; a large mean; an outlier first; and zeros followed by data that grows."""
    x = np.random.default_rng(0).standard_normal(shape)
    _, shifted, spiked, growing = channels(x, data_format)
    shifted += 1000
    spiked[:, 0] = 1e4
    growing *= np.maximum(np.linspace(-10, 30, growing.shape[1]), 0) ** 2
    return x


@pytest.mark.parametrize(("data_format", "shape"), SHAPES)
@pytest.mark.parametrize(
    ("power", "epsilon"), [(1005, 0), (997, 1e-5), (512, 1e308), (-530, 2.0**-1060), (-997, 0), (-1010, 0)]
)
@pytest.mark.parametrize("name", ["instance_norm", "batch_norm_training"])
def test_a_power_of_two_changes_only_the_statistics(device, name, power, epsilon, data_format, shape):
    x, scale, bias = ordinary(data_format, shape), np.array([1, -2, 0.5, 3]), np.arange(4.0)
    arguments = {"scale": scale, "bias": bias, "data_format": data_format}
    arguments |= {"return_stats": True} if name == "instance_norm" else {"mean": bias, "var": scale**2}
    with np.errstate(over="ignore", under="ignore"):
        expected, moments = getattr(reference, name)(x, epsilon=np.ldexp(epsilon, -2 * power), **arguments)
        x, var = np.ldexp(x, power), np.ldexp(moments.var, 2 * power)
    y, stats = getattr(device, name)(x, epsilon=epsilon, **arguments)
    for actual_channel, expected_channel in zip(channels(y, data_format), channels(expected, data_format), strict=True):
        assert_close(actual_channel, expected_channel)
    assert_close(np.ldexp(stats.mean, -power), moments.mean)
    assert_close(stats.var, var)
    np.testing.assert_allclose(np.ldexp(stats.invstd, power), moments.invstd, rtol=1e-12)


@pytest.mark.parametrize(("data_format", "shape"), SHAPES)
def test_each_channel_has_its_own_range(device, data_format, shape):
    x = np.random.default_rng(0).standard_normal(shape)
    expected = reference.instance_norm(x, epsilon=0, data_format=data_format)
    for channel, factor in zip(channels(x, data_format), [1e300, 1e-300, 1, 1e-160], strict=True):
        channel *= factor
    assert_close(device.instance_norm(x, epsilon=0, data_format=data_format), expected)


@pytest.mark.parametrize(("data_format", "shape"), SHAPES)
def test_epsilon_outweighs_a_tiny_spread_or_none(device, data_format, shape):
    x = np.random.default_rng(0).standard_normal(shape) * 1e-300
    tiny, huge_constant, tiny_constant, with_nan = channels(x, data_format)
    huge_constant[...], tiny_constant[...], with_nan[:, -1] = 1e300, 1e-300, np.nan
    y, stats = device.instance_norm(x, epsilon=0.25, return_stats=True, data_format=data_format)
    y = channels(y, data_format)
    assert_close(y[0], (tiny - tiny.mean(-1, keepdims=True)) * 2)
    assert not y[1:3].any()
    assert np.isnan(y[3]).all()
    assert_close(stats.invstd, np.tile([2, 2, 2, np.nan], (shape[0], 1)))
