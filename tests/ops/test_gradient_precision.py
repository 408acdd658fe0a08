"""Gradients whose steps would lose too much in float16, and those of saturated activations."""

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, assert_close
from cases import Case
from cases.grad import forward_of

F16 = np.float16
PRODUCTS = "fc", "conv", "conv_transpose"
NORMS = "affine_channel", "batch_norm", "batch_norm_training", "instance_norm", "group_norm"
each_fused_operator = pytest.mark.parametrize("name", PRODUCTS + NORMS)


def gradient_case(name, dy, x, gain, bias, **options):
    """The operator on one channel, whose `gain` is its weight or its scale. `x` and `dy` are flat."""
    shape = (-1, 1) if name == "fc" else (1, 1, -1)
    arguments = {"dy": dy.reshape(shape), "x": x.reshape(shape), "bias": np.array([bias], np.float32), **options}
    if "residual" in options:
        arguments["residual"] = options["residual"].reshape(shape)
    if name in PRODUCTS:
        arguments["weight"] = np.full((1,) * len(shape), gain, x.dtype)
    else:
        arguments |= {"scale": np.array([gain], np.float32), "data_format": "NCL"}
    if name.startswith("batch_norm"):
        arguments |= {"mean": np.zeros(1), "var": np.ones(1)}
    if name == "group_norm":
        arguments["groups"] = 1
    return Case(f"grad.{name}", arguments)


def check_with_and_without_result(device, case):
    forward = forward_of(case)
    alone = device.call(case.function(), **case.arguments)
    case.verify(alone, magnitude=0.0)
    result = device.call(forward.function(), **forward.arguments)
    helped = device.call(case.function(), **case.arguments, result=result)
    np.testing.assert_array_equal(helped.x, alone.x)


@each_fused_operator
@pytest.mark.parametrize("activation", ["sigmoid", "gelu", "leaky_relu", "hardsigmoid"])
def test_a_tiny_float16_dy_keeps_its_precision(device, name, activation):
    x, dy = np.linspace(-1, 0.5, 40).astype(F16), np.linspace(1e-6, 3e-6, 40).astype(F16)
    check_with_and_without_result(device, gradient_case(name, dy, x, 1.0, -0.5, activation=activation))


@each_fused_operator
@pytest.mark.parametrize(
    ("activation", "value"),
    [
        ("relu6", 5.999),
        ("hardsigmoid", 2.9995),
        ("hardswish", 2.9995),
        ("hardswish", -2.9995),
        ("relu", 1e-8),
        ("leaky_relu", 1e-8),
    ],
)
def test_rounding_to_float16_moves_no_value_onto_a_corner(device, name, activation, value):
    x, dy = np.array([0, 0, 0], F16), np.array([1, 2, 4], F16)
    case = gradient_case(name, dy, x, 1.0, value, activation=activation, residual=x)
    check_with_and_without_result(device, case)


def test_just_under_relu6_s_corner(device):
    one = np.ones((1, 1), F16)
    assert device.call(ndnn.grad.fc, one, one, one, [4.999], activation="relu6").x == 1


@each_fused_operator
def test_the_gradient_inside_an_activation_may_exceed_float16(device, name):
    """A slope of 4 takes `dy` past 65,504, and the small gain brings it back."""
    x, dy = np.array([1, 2, 4], F16), np.array([30_000, 20_000, 40_000], F16)
    check_with_and_without_result(device, gradient_case(name, dy, x, 2**-6, -1, activation=("leaky_relu", 4)))


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("data_format", ["NCL", "NLC", "NCDHW"])
def test_float16_repeats_that_cancel(device, mode, data_format):
    x, weight = np.ones((1,) * len(data_format), F16), np.full((1,) * len(data_format), 4, F16)
    padding = [(0, 0)] * (len(data_format) - 3) + [(1, 0)]
    options = {"padding": padding, "padding_mode": mode, "data_format": data_format}
    dy = np.array([20_000, -19_008], F16).reshape(reference.conv(x, weight, **options).shape)
    assert device.call(ndnn.grad.conv, dy, x, weight, **options).x == 3968


@pytest.mark.parametrize("dy_size", [1, 1e-6])
def test_a_float16_block_s_gradients(device, draw, dy_size):
    x, dy = draw.array((2, 4, 9, 9), dtype=F16), draw.array((2, 4, 9, 9), dy_size, dtype=F16)
    units = {name: draw.unit(4, 4, [3, 3], padding=1) for name in ("conv1", "conv2", "shortcut")}
    check_with_and_without_result(device, Case("grad.resnet_basic_block_training", {"dy": dy, "x": x, **units}))


@pytest.mark.parametrize("name", ["activate", "fc", "conv", "affine_channel"])
@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_saturated_gradient_is_right_as_a_fraction_of_dy(device, name, activation, dtype):
    x = np.concatenate([np.linspace(-40, -9, 50), np.linspace(9, 40, 50)]).astype(dtype)
    dy = np.full_like(x, 1000)
    if name == "activate":
        case = Case("grad.activate", {"dy": dy, "x": x, "activation": activation})
    else:
        case = gradient_case(name, dy, x, 1.0, 0.0, activation=activation)
    forward = forward_of(case)
    for result in (None, device.call(forward.function(), **forward.arguments)):
        gradients = device.call(case.function(), **case.arguments, result=result)
        dx = gradients if name == "activate" else gradients.x.ravel()
        assert_close(dx, reference.grad.activate(dy, x, activation), BOUNDS[dtype], magnitude=dy.max())
