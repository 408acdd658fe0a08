"""Pooling's gradients, where generated calls would seldom go."""

import tracemalloc

import numpy as np
import pytest

import ndnn
from accuracy import assert_close
from cases import Case, check, drawn
from cases.grad import main_result

LINE = {"data_format": "L"}


def check_gradient(device, draw, name, x, scale=1.0, **options):
    """A maximum's both with its indices and without."""
    result = getattr(ndnn, name)(x, **options, **{"return_indices": True} if name.endswith("max_pool") else {})
    case = Case(f"grad.{name}", {"dy": draw.array(main_result(result).shape, scale, 0.1, x.dtype), "x": x, **options})
    expected = case.expected()
    for given in [None, result][: 1 + isinstance(result, tuple)]:
        case.verify(device.call(case.function(), **case.arguments, result=given), expected, magnitude=0.0)


@pytest.mark.parametrize(
    ("name", "x", "options", "expected"),
    [
        ("max_pool", [4, 4], {"kernel_size": 2}, [1, 0]),
        ("max_pool", [1, 9, 2], {"kernel_size": 2, "stride": 1}, [0, 2, 0]),
        ("max_pool", [1, np.nan, np.nan, -np.inf, -np.inf, -np.inf], {"kernel_size": 3}, [0, 1, 0, 1, 0, 0]),
        ("avg_pool", [0] * 3, {"kernel_size": 2, "ceil_mode": True}, [1 / 2, 1 / 2, 1]),
        ("adaptive_avg_pool", [0] * 5, {"output_size": 3}, [1 / 2, 5 / 6, 1 / 3, 5 / 6, 1 / 2]),
    ],
)
def test_known_values(device, name, x, options, expected):
    x = np.float32(x)
    dy = np.ones_like(getattr(ndnn, name)(x, **options, **LINE))
    assert_close(device.call(getattr(ndnn.grad, name), dy, x, **options, **LINE), expected)


@pytest.mark.parametrize("data_format", ["CHW", "HWC"])
@pytest.mark.parametrize("window", [(2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 4, 2)])
def test_the_first_nan_or_maximum_gets_the_gradient(device, draw, data_format, window):
    x = draw.values.choice(np.float32([np.nan, np.inf, 1, 0.0, -0.0, *[-np.inf] * 15]), (19, 9, 51))
    options = dict(zip(("kernel_size", "stride", "padding"), window, strict=True))
    check_gradient(device, draw, "max_pool", x, data_format=data_format, **options)


def test_the_given_indices_decide(device):
    x, dy = np.float32([4, 4, 1, 2]), np.float32([10, 20])
    dx = device.call(ndnn.grad.max_pool, dy, x, 2, result=(dy, np.int32([1, 2])), **LINE)
    assert dx.tolist() == [0, 10, 20, 0]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_indices_outside_the_channel_add_nothing(device, draw, dtype, data_format):
    x, options = draw.array((2, 16, 16, 16), dtype=dtype), {"kernel_size": 3, "stride": 2, "data_format": data_format}
    y, indices = ndnn.max_pool(x, return_indices=True, **options)
    wrong = draw.values.random(y.shape) < 0.5
    indices[wrong] = draw.values.choice([-1, 256, 257, 2**30, 2**31 - 1, -(2**31)], wrong.sum())
    dx = device.call(ndnn.grad.max_pool, np.ones_like(y), x, result=(y, indices), **options)
    assert_close(dx, Case("grad.max_pool", {"dy": ~wrong, "x": x, **options}).expected(), bound=0)
    anywhere = draw.values.integers(0, 256, y.shape, np.int32)
    dx = device.call(ndnn.grad.max_pool, np.ones_like(y), x, result=(y, anywhere), **options)
    assert 0 <= dx.sum(dtype=float) <= y.size


@pytest.mark.parametrize("name", ["avg_pool", "max_pool"])
@pytest.mark.parametrize("channels", [1, 3, 32])
@pytest.mark.parametrize("window", [(2, 2), (3, 2), (2, 3), (20, 1)])
def test_a_nan_stays_in_its_window(device, draw, name, channels, window):
    x, options = draw.array((50, channels)), {"kernel_size": window[0], "stride": window[1], "data_format": "LC"}
    dy = draw.array(ndnn.avg_pool(x, **options).shape)
    dy[5] = np.nan
    check(device, f"grad.{name}", x, dy=dy, **options)


@pytest.mark.parametrize("name", ["avg_pool", "max_pool"])
@pytest.mark.parametrize(
    ("shape", "data_format", "options"),
    [
        ((2500,), "L", {"kernel_size": 1001, "stride": 1, "padding": 500}),
        ((700, 3), "LC", {"kernel_size": 150, "stride": 3, "padding": [(149, 20)], "ceil_mode": True}),
        ((2, 500), "CL", {"kernel_size": 40, "stride": 4, "dilation": 6, "padding": 30}),
        ((2, 500), "CL", {"kernel_size": 60, "stride": 2, "dilation": 7}),
        ((60, 50), "HW", {"kernel_size": (25, 3), "stride": (1, 2), "padding": 1}),
        ((30,), "L", {"kernel_size": 10**6, "stride": 5000, "padding": 10**6 - 1}),
    ],
)
def test_windows_that_overlap_very_much(device, draw, name, shape, data_format, options):
    check_gradient(device, draw, name, draw.array(shape), scale=0, data_format=data_format, **options)
    check_gradient(device, draw, name, draw.array(shape, dtype=np.float16), data_format=data_format, **options)


def test_a_long_moving_average_is_not_summed_tap_by_tap(cpu):
    """That would be 10**12 additions."""
    size, window = 3_000_000, 1_000_001
    dx = ndnn.grad.avg_pool(np.ones(size - window + 1, np.float32), np.zeros(size, np.float32), window, 1, **LINE)
    at = np.arange(size)
    assert_close(dx, np.minimum(np.minimum(at + 1, size - at), window) / window)


@pytest.mark.parametrize("name", ["avg_pool", "max_pool"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    ("shape", "data_format", "options"),
    [
        ((90_001,), "L", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((400, 301), "HW", {"kernel_size": 2, "stride": 3, "ceil_mode": True}),
        ((70, 60, 40), "HWC", {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((2, 2, 70_000), "HWC", {"kernel_size": 2}),
        ((3, 9, 200, 50), "CDHW", {"kernel_size": 2, "dilation": (1, 3, 2)}),
        ((600, 600), "HW", {"kernel_size": 2, "stride": 1, "dilation": 290}),
    ],
)
def test_arrays_of_many_boxes(cpu, draw, name, dtype, shape, data_format, options):
    check_gradient(cpu, draw, name, draw.array(shape, dtype=dtype), data_format=data_format, **options)


@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
def test_more_adaptive_windows_than_elements(device, draw, name):
    check_gradient(device, draw, name, draw.array((3, 2)), scale=0, output_size=(1000, 7), data_format="HW")


@pytest.mark.parametrize("pooling_type", ["max", "avg"])
def test_paddle_s_special_cases(device, draw, pooling_type):
    check_gradient(device, draw, "pool2d", draw.array((2, 3, 4, 9)), kernel_size=7, pooling_type=pooling_type)
    for name, shape in [("pool2d", (2, 3, 0, 4)), ("pool3d", (2, 3, 1, 0, 4))]:
        check_gradient(device, draw, name, draw.array(shape), kernel_size=2, adaptive=True, pooling_type=pooling_type)
    check_gradient(device, draw, "max_pool2d_with_index", draw.array((2, 3, 0, 4)), kernel_size=2, global_pooling=True)


@pytest.mark.parametrize("name", [name for name in ndnn.grad.__all__ if "pool" in name or name == "resize"])
def test_an_integer_image_has_no_gradient(name):
    x = np.zeros((1,) * (5 if name == "pool3d" else 4), np.uint8)
    with pytest.raises(TypeError, match="x has type uint8"):
        getattr(ndnn.grad, name)(x, x, 1)


@pytest.mark.parametrize(
    ("name", "indices", "error", "message"),
    [
        ("max_pool", np.zeros(2, np.int64), TypeError, r"result\[1\] has type int64"),
        ("max_pool", np.zeros(3, np.int32), ValueError, r"result\[1\] has shape"),
        ("avg_pool", np.zeros(2, np.int32), TypeError, "result is a tuple"),
    ],
)
def test_wrong_indices_are_named(name, indices, error, message):
    with pytest.raises(error, match=message):
        getattr(ndnn.grad, name)(np.ones(2), np.ones(4), 2, result=(np.ones(2), indices), **LINE)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "resize"])
@pytest.mark.parametrize(("shape", "data_format"), [((2**23,), "L"), ((2, 2**22), "LC")])
def test_working_memory_is_bounded(cpu, set_threads, name, shape, data_format):
    set_threads(1)
    x = np.zeros(shape, np.float16)
    options = {"data_format": data_format} | ({"return_indices": True} if name == "max_pool" else {})
    result = getattr(ndnn, name)(x, 2, **options)
    tracemalloc.start()
    dx = getattr(ndnn.grad, name)(main_result(result), x, 2, result=result, **options)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak <= dx.nbytes + 2**24


@pytest.mark.peers
@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"])
@drawn(20)
def test_gradients_agree_with_pytorch(device, draw, name):
    torch = pytest.importorskip("torch")
    rank, kernel = draw.rank(), draw.pick(2, 3, 4)
    x = draw.array((2, 3, *(draw.random.randint(4, 12) for _ in range(rank))), dtype=np.float64).round()  # for ties
    options = {
        "kernel_size": kernel,
        "stride": draw.pick(1, 2, 3),
        "padding": draw.flag() * 1,
        "ceil_mode": draw.flag(),
    }
    if name.startswith("adaptive"):
        options = {"output_size": draw.pick(1, 3, 7)}
    ours = {"exclusive": False} if name == "avg_pool" else {}
    tensor = torch.tensor(x, requires_grad=True)
    y = getattr(torch.nn.functional, f"{name}{rank}d")(tensor, **options)
    dy = draw.array(y.shape, dtype=np.float64)
    y.backward(torch.tensor(dy))
    ours["data_format"] = "NC" + ("L", "HW", "DHW")[rank - 1]
    assert_close(device.call(getattr(ndnn.grad, name), dy, x, **options, **ours), tensor.grad.numpy())
