"""PReLU and its gradient, where generated calls would seldom go."""

import numpy as np
import pytest

import ndnn
from accuracy import FLOATS, assert_close
from cases import check

each_layout = pytest.mark.parametrize("data_format", ["CL", "LC"])


def as_laid_out(channels_first, data_format):
    return channels_first if data_format == "CL" else channels_first.T.copy()


@each_layout
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_channel_is_a_leaky_relu(device, dtype, data_format):
    line = np.tile(np.array([np.nan, -np.inf, np.inf, 0, -3, 2, np.finfo(dtype).max], dtype), 11)
    slopes, dy = np.array([0.25, 0, -2]), np.ones((3, len(line)), dtype)
    x = as_laid_out(np.tile(line, (3, 1)), data_format)
    y = as_laid_out(device.prelu(x, slopes, data_format=data_format), data_format)
    np.testing.assert_array_equal(y, [device.activate(line, ("leaky_relu", slope)) for slope in slopes])
    g = device.call(ndnn.grad.prelu, as_laid_out(dy, data_format), x, slopes, data_format=data_format)
    np.testing.assert_array_equal(as_laid_out(g.x, data_format), np.where(line > 0, 1, slopes[:, None]))


@each_layout
def test_positive_elements_play_no_part_in_the_slope_s_gradient(device, data_format):
    x, dy = np.tile(np.float32([np.inf, 1, -2]), (2, 20)), np.tile(np.float32([1, np.nan, 3]), (2, 20))
    x, dy = as_laid_out(x, data_format), as_laid_out(dy, data_format)
    g = device.call(ndnn.grad.prelu, dy, x, [0.5, 0], data_format=data_format)
    np.testing.assert_array_equal(g.slope, [-120, -120])


@pytest.mark.parametrize(
    ("shape", "data_format"), [((2, 3, 400, 500), "NCHW"), ((2, 400, 500, 3), "NHWC"), ((40, 200, 5, 5), "NCHW")]
)
def test_arrays_of_many_parts(cpu, draw, shape, data_format):
    x, slope = draw.array(shape), draw.array(shape[data_format.index("C")])
    check(cpu, "prelu", x, slope=slope, data_format=data_format)
    for wrt in (None, "x", "slope"):
        check(cpu, "grad.prelu", x, dy=draw.array(shape, mean=1), slope=slope, data_format=data_format, wrt=wrt)


def test_in_place(device, draw):
    x, slope = device.put(draw.array((2, 5, 37))), device.put(draw.array(5))
    expected = device.get(ndnn.prelu(x, slope))
    assert ndnn.prelu(x, slope, out=x) is x
    np.testing.assert_array_equal(device.get(x), expected)


@pytest.mark.peers
def test_pytorch_agrees(draw):
    torch = pytest.importorskip("torch")
    x, dy, slope = (draw.array(shape, dtype=np.float64) for shape in [(3, 5, 40), (3, 5, 40), 5])
    x[..., ::4] = 0
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, slope)]
    y = torch.nn.functional.prelu(*tensors)
    y.backward(torch.tensor(dy))
    g = ndnn.grad.prelu(dy, x, slope)
    assert_close(ndnn.prelu(x, slope), y.detach().numpy())
    assert_close(g.x, tensors[0].grad.numpy())
    assert_close(g.slope, tensors[1].grad.numpy())
