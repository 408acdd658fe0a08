"""What holds for every gradient, beside agreeing with the reference, which test_operators.py checks."""

import dataclasses

import numpy as np
import pytest

import ndnn
from backends import map_arrays
from cases import Case, drawn
from cases.grad import forward_of, main_result

each_gradient = pytest.mark.parametrize("name", [f"grad.{name}" for name in ndnn.grad.__all__])
LINEAR = [
    name
    for name in ndnn.grad.__all__
    if name in ("fc", "conv", "conv_transpose", "affine_channel", "resize") or "avg_pool" in name
]
STEP = 1e-6


def arrays_of(gradients, prefix=()):
    """The arrays in a gradient's result, by the path of their arguments."""
    if not dataclasses.is_dataclass(gradients):
        return {} if gradients is None else {prefix or ("x",): gradients}
    return {
        key: array for name, part in vars(gradients).items() for key, array in arrays_of(part, (*prefix, name)).items()
    }


def in_float64(draw, name):
    draw.dtype = np.float64
    case = draw.case(name)
    return Case(name, map_arrays(lambda array: array.astype(np.float64), case.arguments))


def moved(arguments, path, change):
    first, *rest = path
    value = (
        dataclasses.replace(arguments[first], **moved(vars(arguments[first]), rest, change))
        if rest
        else arguments[first] + change
    )
    return arguments | {first: np.asarray(value) if not rest else value}


@each_gradient
@drawn(20)
def test_with_the_result_of_the_forward_call(device, draw, name):
    case = draw.case(name)
    forward = forward_of(case)
    result = device.call(forward.function(), **forward.arguments)
    case.verify(device.call(case.function(), **case.arguments, result=result))


@each_gradient
@drawn(10, elements=3000)
def test_central_differences(device, draw, name):
    case = in_float64(draw, name)
    x, has_maxima = case.arguments[case.first], "max" in name or "pool2d" in name or "pool3d" in name
    x += draw.array(x.shape, 0.1 if has_maxima else 1e-4)  # parts ties
    forward, dy = forward_of(case), case.arguments["dy"]

    def loss(arguments):
        return (main_result(device.call(forward.function(), **arguments)) * dy).sum()

    for path, gradient in arrays_of(device.call(case.function(), **case.arguments)).items():
        direction = draw.array(gradient.shape)
        above, below = (loss(moved(forward.arguments, path, step * direction)) for step in (STEP, -STEP))
        allowed = 1e-5 * (np.linalg.norm(gradient) + np.linalg.norm(dy))
        assert abs((above - below) / (2 * STEP) - (gradient * direction).sum()) <= allowed, path


@pytest.mark.parametrize("name", LINEAR)
@drawn(10)
def test_a_linear_operator_s_gradient_is_its_adjoint(device, draw, name):
    case = in_float64(draw, f"grad.{name}")
    case.arguments.update({key: None for key in ("bias", "activation", "residual", "wrt") if key in case.arguments})
    forward, x, dy = forward_of(case), case.arguments["x"], case.arguments["dy"]
    y = device.call(forward.function(), **forward.arguments)
    dx = arrays_of(device.call(case.function(), **case.arguments))["x",]
    assert abs((y * dy).sum() - (x * dx).sum()) <= 1e-12 * (np.abs(y * dy).sum() + np.abs(x * dx).sum())


@each_gradient
def test_each_gradient_is_a_new_array(draw, name):
    for _ in range(10):
        case, arrays = draw.case(name), []
        forward = forward_of(case)
        arguments = case.arguments | {"result": forward.function()(**forward.arguments)}
        map_arrays(arrays.append, arguments)
        for gradient in arrays_of(case.function()(**arguments)).values():
            assert not any(np.may_share_memory(gradient, other) for other in arrays)
            arrays.append(gradient)


@each_gradient
@drawn(4)
def test_an_empty_batch_gives_zeros(device, draw, name):
    case = draw.case(name)
    case.empty_the_batch()
    for path, gradient in arrays_of(device.call(case.function(), **case.arguments)).items():
        argument = case.arguments[path[0]]
        assert gradient.shape == (getattr(argument, path[1]) if path[1:] else argument).shape
        assert not gradient.any()


@each_gradient
@pytest.mark.parametrize("argument", ["dy", "result"])
def test_a_wrong_dy_or_result_is_named(device, draw, name, argument):
    case = draw.case(name)
    forward = forward_of(case)
    right = case.arguments["dy"] if argument == "dy" else forward.function()(**forward.arguments)
    y = main_result(right)

    def attempt(wrong, put=None):
        value = (wrong, *right[1:]) if isinstance(right, tuple) else wrong
        device.call(case.function(), put=put, **case.arguments | {argument: value})

    with pytest.raises(ValueError, match=f"{argument}.* has shape"):
        attempt(y[None])
    with pytest.raises(TypeError, match=f"{argument}.* has type float64"):
        attempt(y.astype(np.float64))
    if not device.is_cpu:
        with pytest.raises(TypeError, match=f"{argument}.* is on cpu"):
            attempt(host := y.copy(), put=lambda array: array if array is host else device.put(array))


@pytest.mark.parametrize(("wrt", "error"), [("weights", ValueError), (("x", "scale"), ValueError), (1, TypeError)])
def test_a_wrong_wrt_is_named(wrt, error):
    with pytest.raises(error, match="wrt is"):
        ndnn.grad.fc(np.ones(1), np.ones(1), np.ones((1, 1)), wrt=wrt)


@each_gradient
def test_every_gradient_takes_wrt(draw, name):
    case = draw.case(name)

    def gradients(wrt):
        return arrays_of(case.function()(**case.arguments | {"wrt": wrt}))

    every = gradients(None)
    first = next(iter(every))
    for wrt in (first[0], first):
        np.testing.assert_equal(gradients(wrt), {first: every[first]})
    assert gradients(()) == {}
    with pytest.raises(ValueError, match="wrt is 'dy'"):
        gradients("dy")
