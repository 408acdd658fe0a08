"""Arrays of over 2**31 elements, in each family of operators. These need up to 13 GB."""

import numpy as np
import pytest

import ndnn
import reference
from accuracy import assert_close

pytestmark = pytest.mark.slow
ONES = np.ones(32, np.float32)
WEIGHT = np.random.default_rng(0).normal(0, 0.1, (32, 32, 3, 3)).astype(np.float16)


def mostly_zeros(shape):
    """Random at both ends of the first axis. The rest is never written, so it takes no memory."""
    x = np.zeros(shape, np.float16)
    assert x[:-1].size > 2**31
    x[[0, -1]] = np.random.default_rng(1).standard_normal((2, *shape[1:]), np.float32)
    return x


@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("max_pool", (70, 32, 100, 100, 100), {"kernel_size": 5}),
        ("avg_pool", (2100, 180, 180, 32), {"kernel_size": 2, "stride": 1, "data_format": "NHWC"}),
        ("adaptive_avg_pool", (2100, 32, 180, 180), {"output_size": 1}),
        ("affine_channel", (2100, 180, 180, 32), {"scale": 2 * ONES, "bias": ONES, "data_format": "NHWC"}),
        ("instance_norm", (2100, 32, 180, 180), {}),
        ("fc", (2100, 32400, 32), {"weight": WEIGHT[..., 0, 0], "bias": ONES}),
        ("conv", (2100, 32, 180, 180), {"weight": WEIGHT, "padding": 1}),
        ("conv", (2100, 180, 180, 32), {"weight": WEIGHT[:, :1], "padding": 1, "groups": 32, "data_format": "NHWC"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_huge_batch_is_as_sample_by_sample(device, name, shape, arguments):
    x = mostly_zeros(shape)
    lists = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in arguments.items()}
    y = getattr(ndnn, name)(device.put(x), **lists)
    for sample in (0, len(x) // 2, len(x) - 1):
        assert_close(device.get(y[sample]), getattr(reference, name)(x[sample][None], **arguments)[0])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("max_pool", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("conv", {"weight": WEIGHT[:1, :1, 0].tolist(), "stride": 2, "padding": 1}),
    ],
    ids=["max_pool", "conv"],
)
def test_a_huge_axis(device, name, arguments):
    x = mostly_zeros((2**21 + 2, 1024)).ravel()
    y = getattr(ndnn, name)(device.put(x), **arguments, data_format="L")
    assert_close(device.get(y[-1024:]), getattr(reference, name)(x[-2048:], **arguments, data_format="L"))


def test_the_moments_of_a_huge_channel(device):
    x = mostly_zeros((2**21 + 2, 1, 1024))
    ends = x[[0, -1]].astype(np.float64)
    mean, var = ends.sum() / x.size, (ends**2).sum() / x.size
    y, stats = ndnn.batch_norm_training(device.put(x), [0], [1])
    assert_close(device.get(stats.var), [var - mean**2])
    assert_close(device.get(y[-1]), (ends[-1] - mean) / np.sqrt(var + 1e-5))


def test_a_huge_weight(device):
    weight = mostly_zeros((2**16 + 2, 2**15))
    x = np.ones((1, len(weight)), np.float16)
    assert_close(device.get(ndnn.fc(device.put(x), device.put(weight))), weight[[0, -1]].sum(0, np.float64)[None])
    y = device.get(ndnn.fc(device.put(weight[:1]), device.put(weight).T))
    assert_close(y[:, [0, -1]], reference.fc(weight[:1], weight[[0, -1]].T))
