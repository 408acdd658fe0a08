"""Group norm, and the gradients of the norms and of the block: hard data, and shapes that reach each algorithm."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close
from cases import Case, check
from cases.grad import forward_of
from layouts import laid_out

OWN_MOMENTS = ["instance_norm", "group_norm", "batch_norm_training"]
each_norm = pytest.mark.parametrize("name", OWN_MOMENTS)
each_layout = pytest.mark.parametrize("data_format", ["NCL", "NLC"])


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def gradient_case(name, x, data_format, **options):
    """`x` is (N, 6, L)."""
    own = {
        "group_norm": {"groups": 2, "return_stats": True},
        "instance_norm": {"return_stats": True},
        "batch_norm_training": {"mean": np.zeros(6), "var": np.ones(6)},
    }
    arrays = {"dy": laid_out(normal(x.shape, 1).astype(x.dtype), data_format), "x": laid_out(x, data_format)}
    parameters = {"scale": np.array([1, -2, 0, 0.5, 1, 3]), "bias": normal(6, 2), "data_format": data_format}
    return Case(f"grad.{name}", arrays | parameters | own.get(name, {}) | options)


def with_and_without_result(device, case):
    forward = forward_of(case)
    for result in None, device.call(forward.function(), **forward.arguments):
        yield device.call(case.function(), **case.arguments, result=result)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("data_format", "shape"), [("NCL", (3, 5, 3001)), ("NLC", (2, 5000, 6))])
def test_a_product_s_bias_gets_the_sum_of_each_channel(device, data_format, shape, dtype):
    dy = (normal(shape) + 1).astype(dtype)
    channels = shape[data_format.index("C")]
    weight, bias = np.ones((channels, channels, 1), dtype), np.ones(channels, dtype)
    g = device.call(ndnn.grad.conv, dy, dy, weight, bias, data_format=data_format, wrt="bias")
    assert_close(g.bias, dy.sum((0, data_format.index("L")), dtype=np.float64))


def test_stored_statistics_are_constants_and_the_batch_s_are_not(device):
    x, dy, options = np.array([[1], [3]], np.float32), np.ones((2, 1), np.float32), {"mean": [2], "var": [4]}
    assert device.call(ndnn.grad.batch_norm, dy, x, epsilon=0, **options).x.tolist() == [[0.5], [0.5]]
    assert device.call(ndnn.grad.batch_norm_training, dy, x, epsilon=0, **options).x.tolist() == [[0], [0]]


@each_norm
@each_layout
@pytest.mark.parametrize(
    ("dtype", "mean", "spread", "activation"),
    [
        (np.float32, 1000, 0.1, None),
        (np.float32, 1000, 0.1, "silu"),
        (np.float32, 1e6, 0.1, None),
        (np.float64, 1e6, 0.1, None),
        (np.float32, 0, 1e25, None),
        (np.float32, 0, 1e-25, None),
    ],
)
def test_hard_data(device, name, data_format, dtype, mean, spread, activation):
    x = (normal((2, 6, 1201)) * spread + mean).astype(dtype)
    case = gradient_case(name, x, data_format, epsilon=0, activation=activation)
    if name == "group_norm" and not activation:
        forward_of(case).check(device, magnitude=0)
    case.arguments["dy"] += 1  # so that an error in the mean does not cancel out
    for gradients in with_and_without_result(device, case):
        case.verify(gradients, magnitude=0)


@each_norm
@each_layout
@pytest.mark.parametrize("power", [-900, 900])
def test_float64_whose_squares_leave_the_range(device, name, data_format, power):
    case = gradient_case(name, normal((2, 6, 301)), data_format, epsilon=0)
    expected = case.expected()
    expected.x, case.arguments["x"] = np.ldexp(expected.x, -power), np.ldexp(case.arguments["x"], power)
    for gradients in with_and_without_result(device, case):
        case.verify(gradients, expected, magnitude=0)


@each_layout
def test_a_stored_mean_keeps_all_its_precision(device, data_format):
    x, moments = (normal((2, 6, 301)) / 10 + 1000).astype(np.float32), {"mean": 1000 + normal(6) / 100}
    case = gradient_case("batch_norm", x, data_format, **moments, var=np.full(6, 0.01))
    case.arguments["dy"] += 1
    case.check(device, magnitude=0)


@each_norm
@each_layout
@pytest.mark.parametrize("epsilon", [1e-5, 0])
def test_constant_data(device, name, data_format, epsilon):
    case = gradient_case(name, np.full((2, 6, 301), 100.1, np.float32), data_format, epsilon=epsilon)
    forward = forward_of(case)
    y, stats = device.call(forward.function(), **forward.arguments)
    assert (reference.standard(y, data_format)[0] == case.arguments["bias"].astype(np.float32)[:, None]).all()
    assert not stats.var.any()
    for gradients in with_and_without_result(device, case):
        case.verify(gradients)
        assert not gradients.scale.any()


@each_layout
@pytest.mark.parametrize("name", [*OWN_MOMENTS, "affine_channel"])
def test_nan_reaches_only_what_depends_on_it(device, name, data_format):
    x = normal((2, 6, 301)).astype(np.float32)
    x[1, 4, -1] = np.nan
    gradient_case(name, x, data_format).check(device)


@each_norm
@each_layout
def test_long_sums_behind_relu(device, name, data_format):
    x = np.tile([-1.1, 0.7, 1.3], (2, 6, 7_001 if device.is_emulated else 100_001)).astype(np.float32)
    case = gradient_case(name, x, data_format, bias=np.full(6, 0.05), activation="relu")
    case.arguments["dy"] = case.arguments["dy"] / 10 + case.arguments["x"] ** 2
    first, second = with_and_without_result(device, case)
    case.verify(first, magnitude=0)
    assert first.x.tobytes() == second.x.tobytes()


@each_layout
@pytest.mark.parametrize(("shape", "groups"), [((1, 6, 20_001), 2), ((2, 600, 70), 1), ((3, 600, 1), 3)])
def test_large_groups_whose_channels_differ(device, shape, groups, data_format):
    x = laid_out(normal(shape) + 30 * normal((shape[1], 1), 1), data_format).astype(np.float32)
    options = {"groups": groups, "scale": normal(shape[1]), "bias": normal(shape[1], 1), "data_format": data_format}
    check(device, "group_norm", x, return_stats=True, **options)
    check(device, "grad.group_norm", x, dy=normal(x.shape, 2).astype(np.float32), **options)


def test_gates_of_an_empty_batch(device):
    x = np.ones((0, 3, 2), np.float32)
    g = device.call(ndnn.grad.affine_channel, x, x, np.ones((0, 3)), np.ones(3), activation="sigmoid")
    assert (g.x.shape, g.scale.shape, g.bias.tolist()) == (x.shape, (0, 3), [0, 0, 0])


@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        (0, ValueError, "groups has 0"),
        (2.0, TypeError, "groups is 2.0"),
        (None, TypeError, "groups is None"),
        (4, ValueError, "groups is 4; expected a divisor of the 6 channels.*'NHWC'.* would fit"),
    ],
)
def test_wrong_groups_are_named(groups, error, message):
    x = np.ones((1, 6, 6, 8))
    with pytest.raises(error, match=message):
        ndnn.group_norm(x, groups)
    with pytest.raises(error, match=message):
        ndnn.grad.group_norm(x, x, groups)


def test_instance_norm_with_no_spatial_axis_points_to_layer_norm():
    x = np.ones((2, 3))
    with pytest.raises(ValueError, match=r"no spatial axis.*layer_norm"):
        ndnn.instance_norm(x, data_format="NC")
    with pytest.raises(ValueError, match=r"no spatial axis.*layer_norm"):
        ndnn.grad.instance_norm(x, x, data_format="NC")


def block_arguments(shape, stride):
    def unit(kernel, stride):
        weight, ones = normal((shape[1], shape[1], kernel, kernel)).astype(np.float32) / 4, np.ones(shape[1])
        return ndnn.ConvBN(weight, scale=ones, bias=ones / 9, mean=ones, var=ones, stride=stride, padding=kernel // 2)

    return normal(shape).astype(np.float32), unit(3, stride), unit(3, 1), unit(1, stride) if stride > 1 else None


def test_statistics_and_saved_arrays_are_checked():
    arguments = block_arguments((2, 4, 6, 6), 2)
    (y, saved), x = ndnn.resnet_basic_block_training(*arguments), arguments[0]
    short = dataclasses.replace(saved.conv1, output=saved.conv1.output[:1])
    for wrong, error, message in [
        (y, TypeError, "result has no saved conv1.output"),
        ((y, dataclasses.replace(saved, shortcut=None)), TypeError, "result has no saved shortcut.output"),
        ((y, dataclasses.replace(saved, conv1=short)), ValueError, r"result\[1\].conv1.output has shape"),
    ]:
        with pytest.raises(error, match=message):
            ndnn.grad.resnet_basic_block_training(y, *arguments, result=wrong)
    with pytest.raises(TypeError, match=r"result\[1\] is a ndarray"):
        ndnn.grad.instance_norm(x, x, result=(x, x))
    with pytest.raises(ValueError, match=r"result\[1\].mean has shape \(2, 4\); expected \(2, 2\)"):
        ndnn.grad.group_norm(x, x, 2, result=ndnn.instance_norm(x, return_stats=True))


@pytest.mark.parametrize("stride", [1, 2])
def test_a_block_s_gradient_holds_two_activations_beside_its_result(cpu, device, stride):
    arguments = block_arguments((16, 8, 64, 64), stride)
    result = ndnn.resnet_basic_block_training(*arguments)
    ndnn.grad.resnet_basic_block_training(result[0], *arguments, result=result)
    tracemalloc.start()
    try:
        g = ndnn.grad.resnet_basic_block_training(result[0], *arguments, result=result)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert g.x.nbytes <= peak <= g.x.nbytes + 2.3 * result[0].nbytes


@pytest.mark.peers
@pytest.mark.parametrize("name", [*OWN_MOMENTS, "batch_norm"])
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_pytorch_has_the_same_gradients(name, activation):
    torch = pytest.importorskip("torch")
    functional, moments = torch.nn.functional, {"mean": normal(6), "var": np.full(6, 2.0)}
    options = {"activation": activation, "residual": normal((3, 6, 50), 3)} | (moments if "batch" in name else {})
    case = gradient_case(name, normal((3, 6, 50)), "NCL", **options)
    fields = {key: torch.tensor(case.arguments[key], requires_grad=True) for key in ("x", "scale", "bias", "residual")}
    x, scale, bias, residual = fields.values()
    if "batch" in name:
        y = functional.batch_norm(x, *map(torch.tensor, moments.values()), scale, bias, "training" in name)
    else:
        y = functional.group_norm(x, case.arguments.get("groups", 6), scale, bias)
    getattr(functional, activation)(y + residual).backward(torch.tensor(case.arguments["dy"]))
    g = case.function()(**case.arguments)
    for field, tensor in fields.items():
        assert_close(getattr(g, field), tensor.grad.numpy(), 2 * BOUNDS[np.float64])


@pytest.mark.peers
@pytest.mark.parametrize("stride", [1, 2])
def test_pytorch_has_the_same_gradients_of_a_block(stride):
    torch = pytest.importorskip("torch")
    functional, (x, *units) = torch.nn.functional, block_arguments((2, 4, 9, 9), stride)
    leaves = {}

    def leaf(key, array):
        return leaves.setdefault(key, torch.tensor(array, dtype=torch.float64, requires_grad=True))

    def run(name, unit, source):
        weight, scale, bias = (leaf((name, field), getattr(unit, field)) for field in ("weight", "scale", "bias"))
        output = functional.conv2d(source, weight, None, unit.stride, unit.padding)
        return functional.batch_norm(output, None, None, scale, bias, training=True)

    source = leaf("x", x)
    skip = run("shortcut", units[2], source) if units[2] else source
    y = (run("conv2", units[1], run("conv1", units[0], source).relu()) + skip).relu()
    dy = normal(y.shape, 1)
    y.backward(torch.tensor(dy))
    g = ndnn.grad.resnet_basic_block_training(dy, x.astype(np.float64), *units)
    for key, tensor in leaves.items():
        assert_close(g.x if key == "x" else getattr(getattr(g, key[0]), key[1]), tensor.grad.numpy(), 4e-12)
