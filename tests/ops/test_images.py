"""Pooling and resizing of images as people have them: integers, and permuted views."""

from unittest import mock

import numpy as np
import pytest

import ndnn
from accuracy import assert_close
from cases import Case, drawn
from ndnn._core import arrays as _arrays

POOLS = ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "pool2d", "pool3d", "max_pool2d_with_index"]
INTEGERS = ["bool", "uint8", "int8", "uint16", "int16"]


def image(rng, shape, element):
    """Over the type's whole range, with many at its lowest value, which padding must not beat."""
    low, high = (0, 1) if element == "bool" else (np.iinfo(element).min, np.iinfo(element).max)
    values = rng.integers(low, high, shape, endpoint=True)
    return np.where(rng.random(shape) < rng.choice([0, 0.9]), low, values).astype(element)


def check_integers(device, case, put=None):
    x, expected = case.arguments["x"], case.expected()
    y = device.call(case.function(), put=put, **case.arguments)
    if isinstance(y, tuple):
        np.testing.assert_array_equal(y[1], expected[1])
        y, expected = y[0], expected[0]
    is_exact = case.is_maximum or case.arguments.get("mode", "").startswith("nearest")
    assert y.dtype == (x.dtype if is_exact else np.float32)
    if is_exact:
        assert y.tobytes() == expected.astype(x.dtype).tobytes()
    else:
        assert_close(y, expected, magnitude=np.abs(x.astype(float)).max(initial=0))


def in_any_order(device, rng):
    def put(array):
        order = rng.permutation(array.ndim)
        return device.put(array.transpose(order).copy()).transpose(tuple(np.argsort(order).tolist()))

    return put


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", POOLS)
@drawn(30)
def test_any_pooling_of_integers(device, draw, name):
    case = draw.case(name)
    case.arguments["x"] = image(draw.values, case.arguments["x"].shape, draw.pick(*INTEGERS))
    check_integers(device, case, draw.pick(None, in_any_order(device, draw.values)))


@pytest.mark.usefixtures("cpu")
@drawn(150)
def test_any_resizing_of_integers(device, draw):
    case = draw.case("resize")
    case.arguments["x"] = image(draw.values, case.arguments["x"].shape, draw.pick(*INTEGERS))
    check_integers(device, case, draw.pick(None, in_any_order(device, draw.values)))


@pytest.mark.parametrize(
    ("element", "name", "shape", "arguments"),
    [
        ("uint8", "max_pool", (1, 3, 130, 256), {"kernel_size": 2}),
        ("int8", "max_pool", (1, 3, 121, 131), {"kernel_size": 3, "stride": 1, "padding": 1, "return_indices": True}),
        ("int16", "avg_pool", (1, 70, 71, 8), {"kernel_size": 3, "stride": 1, "padding": 1, "data_format": "NHWC"}),
        ("uint16", "adaptive_max_pool", (1, 1, 301, 301), {"output_size": 1}),
        ("bool", "adaptive_avg_pool", (2, 9, 11, 3), {"output_size": 4, "data_format": "NHWC"}),
        ("int8", "max_pool", (1, 1, 300, 300), {"kernel_size": 101, "stride": 1}),
        ("uint8", "resize", (1, 200, 301, 3), {"output_size": 56, "antialias": True, "data_format": "NHWC"}),
        ("int8", "resize", (1, 9, 11, 24), {"output_size": 20, "mode": "nearest", "data_format": "NHWC"}),
        ("int16", "resize", (2, 9001), {"output_size": 10, "antialias": True, "data_format": "CL"}),
        ("uint16", "resize", (1, 2, 31, 45), {"output_size": 70, "mode": "cubic"}),
        ("bool", "resize", (1, 2, 31, 45), {"output_size": (31, 45)}),
        ("bool", "resize", (77,), {"output_size": 50, "mode": "nearest_exact", "data_format": "L"}),
    ],
)
def test_each_kernel_takes_integers(device, element, name, shape, arguments):
    check_integers(device, Case(name, {"x": image(np.random.default_rng(0), shape, element), **arguments}))


def test_any_nonzero_byte_is_true(device):
    """As in the masks that Pillow gives."""
    mask = np.array([[0, 255], [1, 0]], np.uint8).view(bool)
    assert device.call(ndnn.adaptive_avg_pool, mask, 1, data_format="HW") == 0.5
    assert device.call(ndnn.resize, mask, 1, data_format="HW") == 0.5
    assert device.call(ndnn.resize, np.tile(mask, (1, 32)), (2, 32), data_format="HW").max() == 0.5


def test_out_has_the_type_of_the_result(cpu):
    x = np.array([[1, 2], [3, 255]], np.uint8)
    assert ndnn.avg_pool(x, 2, data_format="HW", out=np.empty((1, 1), np.float32)) == 65.25
    assert ndnn.max_pool(x.astype(">i2"), 2, data_format="HW", out=np.empty((1, 1), np.int16)) == 255
    with pytest.raises(TypeError, match="out has type uint8; expected float32"):
        ndnn.avg_pool(x, 2, data_format="HW", out=np.empty((1, 1), np.uint8))


@pytest.mark.parametrize("element", ["int32", "uint32", "int64"])
def test_wider_integers_are_refused(element):
    with pytest.raises(TypeError, match=f"x has type {element}; expected bool, an integer of 8 or 16 bits"):
        ndnn.max_pool(np.ones((1, 1, 2, 2), element), 2)


def test_the_maximum_of_no_integers_is_zero(cpu):
    y, indices = ndnn.max_pool2d_with_index(np.ones((1, 1, 0, 2), np.uint8), 1, global_pooling=True)
    assert (y.dtype, y.item(), indices.item()) == (np.uint8, 0, 0)


@pytest.mark.parametrize("name", POOLS)
@drawn(20)
def test_any_pooling_of_a_permuted_view(device, draw, name):
    draw.case(name).check(device, put=in_any_order(device, draw.values))


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0), (2, 0, 3, 1)])
def test_a_permuted_view_is_not_copied(cpu, order):
    x = image(np.random.default_rng(0), (2, 16, 12, 14), "uint8")
    view = x.transpose(order).copy().transpose(np.argsort(order))
    with mock.patch.object(_arrays.CPU, "dense", side_effect=AssertionError("x was copied")):
        y = ndnn.max_pool(view, (2, 3))
    assert y.flags.c_contiguous
    np.testing.assert_array_equal(y, ndnn.max_pool(x, (2, 3)))
