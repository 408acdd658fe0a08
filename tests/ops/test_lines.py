"""Softmax and layer norm: each way of dividing the lines, and hard data."""

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close
from cases import Case

# As (outer, length, inner), with the lines along axis 1.
SHORT = [(601, 2, 1), (70, 21, 1), (37, 43, 1), (9, 320, 1), (19, 10, 3), (3, 300, 3), (2, 21, 150), (2, 70, 32)]
SHORT += [(2, 3, 1000), (1, 4, 77)]  # few classes
LONG = [(2, 70_001, 1), (1, 23_001, 3), (1, 2_100, 35)]
each_shape = pytest.mark.parametrize("shape", SHORT + LONG, ids=str)
some_shapes = pytest.mark.parametrize("shape", [(6, 10, 1), (6, 301, 1), (1, 50, 20), (6, 70_001, 1)], ids=str)
SOFTMAXES = ["softmax", "log_softmax"]


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def lines_of(array):
    """A view with a line in each row, for an array whose `outer` or `inner` is 1."""
    return array[..., 0] if array.shape[2] == 1 else array[0].T


def arguments_of(name, shape, dtype):
    arguments = {"x": normal(shape, dtype), "axis": 1}
    if "norm" in name:
        arguments |= {"scale": normal(shape[1], seed=1), "epsilon": 0.1}
    if name == "layer_norm":
        arguments |= {"bias": normal(shape[1], seed=2), "return_stats": True}
    return arguments


@each_shape
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", [*SOFTMAXES, "layer_norm", "rms_norm"])
def test_each_division_of_the_lines(device, name, dtype, shape):
    if device.is_emulated and dtype != np.float32 and shape not in [(9, 320, 1), (1, 2_100, 35)]:
        pytest.skip("each type is a slow compile, and the generated cases cover them")
    case = Case(name, arguments_of(name, shape, dtype))
    result = device.call(case.function(), **case.arguments)
    case.verify(result, magnitude=1.0 if name == "layer_norm" else 0.0)  # a mean cancels
    gradient = Case(f"grad.{name}", case.arguments | {"dy": normal(shape, dtype, seed=3)})
    expected = gradient.expected()
    for given in None, result:
        gradient.verify(device.call(gradient.function(), **gradient.arguments, result=given), expected, magnitude=0.0)


@each_shape
@pytest.mark.parametrize("name", [*SOFTMAXES, "layer_norm", "rms_norm"])
def test_in_place(device, name, shape):
    function, x = getattr(ndnn, name), device.put(normal(shape))
    expected = device.get(function(x, axis=1))
    assert function(x, axis=1, out=x) is x
    np.testing.assert_array_equal(device.get(x), expected)


@pytest.mark.parametrize("shape", [(300, 97, 1), (5, 40, 333), (3000, 10, 1), *LONG], ids=str)
def test_a_layer_norm_s_gradients_have_the_same_bits_on_any_number_of_threads(cpu, shape):
    arguments, before, results = arguments_of("layer_norm", shape, np.float64), ndnn.get_num_threads(), set()
    try:
        for threads in (1, 2, 5):
            ndnn.set_num_threads(threads)
            g = ndnn.grad.layer_norm(normal(shape, np.float64, seed=3), **arguments)
            results.add(g.x.tobytes() + g.scale.tobytes() + g.bias.tobytes())
    finally:
        ndnn.set_num_threads(before)
    assert len(results) == 1


@some_shapes
@pytest.mark.parametrize("name", SOFTMAXES)
def test_softmax_of_extreme_values(device, name, shape):
    x = normal(shape)
    masked, all_masked, with_nan, with_infinity, huge, _ = lines_of(x)[:6]
    masked[:-2], all_masked[:], with_nan[-1], with_infinity[3] = -np.inf, -np.inf, np.nan, np.inf
    huge += 1e4
    y = lines_of(getattr(device, name)(x, axis=1))
    assert (y[0, :-2] == (0 if name == "softmax" else -np.inf)).all()
    assert np.isnan(y[1:4]).all()
    for line, expected in zip(y, lines_of(Case(name, {"x": x, "axis": 1}).expected()), strict=True):
        assert_close(line, expected)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_200_and_minus_200(device, dtype):
    def rounded(array):
        return array.astype(float).round(6).tolist()

    x, dy = np.array([200, -200], dtype), np.ones(2, dtype)
    assert rounded(device.softmax(x)) == [1, 0]
    assert device.log_softmax(x).tolist() == [0, -400]
    assert rounded(device.call(ndnn.grad.softmax, dy, x)) == [0, 0]
    assert device.call(ndnn.grad.log_softmax, dy, x).tolist() == [-1, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logarithm_of_any_sum(device, dtype):
    x = np.where(np.tri(300, dtype=bool), 0, -np.inf).astype(dtype)
    np.testing.assert_allclose(device.log_softmax(x)[:, 0], -np.log(np.arange(1, 301)), rtol=4 * np.finfo(dtype).eps)


def test_millions_of_equal_terms_keep_the_bound(cpu):
    x = np.full(3_000_000, -0.1, np.float32)
    x[0] = 0
    assert_close(ndnn.softmax(x), reference.softmax(x))
    rows = np.tile(np.float32([1, 5]), (len(x) // 2, 1))
    g = ndnn.grad.layer_norm(np.full_like(rows, 0.1), rows, [1, 1], [0, 0], epsilon=0)
    assert_close(np.stack([g.scale, g.bias]), np.array([[-0.1, 0.1], [0.1, 0.1]]) * len(rows))


@some_shapes
@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 1e25), (np.float64, 1e280)])
def test_layer_norm_of_hard_lines(device, dtype, far, shape):
    x, dy = normal(shape, dtype), normal(shape, dtype, seed=3)
    options = {"scale": normal(shape[1], seed=1), "bias": normal(shape[1], seed=2), "axis": 1, "epsilon": 0}
    shifted, constant, with_nan, spiked, huge, tiny = lines_of(x)[:6]
    shifted[:], constant[:], with_nan[-1], spiked[0] = 1000 + shifted / 10, 0.1, np.nan, 1e4
    expected, expected_dx = (
        lines_of(Case("layer_norm", {"x": x, **options}).expected()),
        lines_of(Case("grad.layer_norm", {"dy": dy, "x": x, **options}).expected().x),
    )
    huge *= far
    tiny /= far
    expected_dx[4:6] *= [[1 / far], [far]]
    result = device.layer_norm(x, return_stats=True, **options)
    y, dx = lines_of(result[0]), lines_of(device.call(ndnn.grad.layer_norm, dy, x, result=result, **options).x)
    np.testing.assert_array_equal(y[1], options["bias"])
    for line in range(len(y)):
        assert_close(y[line], expected[line])
        assert_close(dx[line], expected_dx[line], 2 * BOUNDS[dtype])


@some_shapes
@pytest.mark.parametrize(("dtype", "far"), [(np.float32, 1e25), (np.float64, 1e280)])
def test_rms_norm_of_hard_lines(device, dtype, far, shape):
    x, dy = normal(shape, dtype), normal(shape, dtype, seed=3)
    options = {"scale": normal(shape[1], seed=1), "axis": 1, "epsilon": 0}
    zeros, with_nan, with_infinity, huge_constant, huge, tiny = lines_of(x)[:6]
    zeros[:], with_nan[-1], with_infinity[0], huge_constant[:] = 0, np.nan, -np.inf, -3
    huge += 1
    expected = lines_of(Case("rms_norm", {"x": x, **options}).expected())
    expected_dx = lines_of(Case("grad.rms_norm", {"dy": dy, "x": x, **options}).expected().x)
    huge_constant *= far
    huge *= far
    tiny /= far
    expected_dx[3:6] *= [[1 / far], [1 / far], [far]]
    y, dx = lines_of(device.rms_norm(x, **options)), lines_of(device.call(ndnn.grad.rms_norm, dy, x, **options).x)
    assert not y[0].any()
    for line in range(len(y)):
        assert_close(y[line], expected[line])
        assert_close(dx[line], expected_dx[line], 2 * BOUNDS[dtype])


def test_float16_squares_do_not_overflow(device):
    x = np.full((3, 100), -60_000, np.float16)
    np.testing.assert_array_equal(device.rms_norm(x), np.full_like(x, -1))


def test_a_rounded_mean_does_not_spoil_the_gradient(device):
    x = 1000 + normal((5, 50)) / 10
    case = Case("grad.layer_norm", {"dy": normal(x.shape, seed=3), "x": x, "scale": normal(50, seed=1)})
    case.verify(device.call(case.function(), **case.arguments, result=device.layer_norm(x, return_stats=True)))


@pytest.mark.parametrize("shape", [(0, 5, 2), (3, 0, 2)], ids=str)
def test_empty_arrays(device, shape):
    x, scale = np.ones(shape, np.float32), np.ones(shape[1], np.float32)
    assert device.softmax(x, 1).shape == device.call(ndnn.grad.log_softmax, x, x, 1).shape == shape
    y, stats = device.layer_norm(x, scale, axis=1, return_stats=True)
    g = device.call(ndnn.grad.layer_norm, x, x, scale, scale, axis=1)
    assert y.shape == g.x.shape == shape
    np.testing.assert_array_equal(stats.mean, np.zeros((shape[0], 2)), strict=False)
    np.testing.assert_array_equal([g.scale, g.bias], np.zeros((2, shape[1])))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("softmax", {"axis": 3}, ValueError, "axis is 3.*expected -3 to 2"),
        ("softmax", {"axis": (1, 2)}, TypeError, "axis is .*expected an integer"),
        ("log_softmax", {"x": np.ones(())}, ValueError, "at least one axis"),
        ("layer_norm", {"axis": (0, 2)}, ValueError, "axis is .*neighbours"),
        ("layer_norm", {"axis": (2, -1)}, ValueError, "axis is .*different"),
        ("layer_norm", {"axis": ()}, ValueError, "axis is"),
        ("layer_norm", {"axis": 1, "bias": np.ones(4)}, ValueError, r"bias has shape \(4,\); expected \(3,\)"),
    ],
)
def test_a_bad_argument_is_named(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(ndnn, name)(**{"x": np.ones((2, 3, 4))} | arguments)


@pytest.mark.peers
@pytest.mark.parametrize("shape", SHORT, ids=str)
@pytest.mark.parametrize("name", [*SOFTMAXES, "layer_norm"])
def test_agreement_with_pytorch(name, shape):
    torch = pytest.importorskip("torch")
    x, dy = normal(shape, np.float64), normal(shape, np.float64, seed=3)
    arrays = [x, *normal((2, *shape[1:]), np.float64, seed=1)] if name == "layer_norm" else [x]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    if name == "layer_norm":
        axis, expected = (1, 2), torch.nn.functional.layer_norm(tensors[0], shape[1:], *tensors[1:])
    else:
        axis, expected = 1, getattr(torch, name)(tensors[0], 1)
    expected.backward(torch.tensor(dy))
    assert_close(getattr(ndnn, name)(*arrays, axis=axis), expected.detach().numpy())
    g = getattr(ndnn.grad, name)(dy, *arrays, axis=axis)
    for actual, tensor in zip([g.x, g.scale, g.bias] if name == "layer_norm" else [g], tensors, strict=True):
        assert_close(actual, tensor.grad.numpy(), 2e-12)


@pytest.mark.peers
def test_pytorch_has_the_same_rms_norm():
    torch = pytest.importorskip("torch")
    x, scale, dy = normal((3, 4, 50), np.float64), normal((4, 50), np.float64, 1), normal((3, 4, 50), np.float64, 2)
    tensors = [torch.tensor(array, requires_grad=True) for array in (x, scale)]
    y = torch.nn.functional.rms_norm(tensors[0], scale.shape, tensors[1], eps=1e-6)
    y.backward(torch.tensor(dy))
    g = ndnn.grad.rms_norm(dy, x, scale, axis=(1, 2))
    assert_close(ndnn.rms_norm(x, scale, axis=(1, 2)), y.detach().numpy())
    assert_close(g.x, tensors[0].grad.numpy())
    assert_close(g.scale, tensors[1].grad.numpy())
