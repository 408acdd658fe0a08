"""`precision="fast"` reaches every product, and generated calls keep its bounds. test_fast_values.py has hard data."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import ndnn
from accuracy import assert_close
from backends import map_arrays
from cases import LAYERS, Case, drawn
from cases.grad import draw_dy, forward_of, main_result
from rounding import always_rounding, rounds, watched_products
from taping import by_path

DIFFERENTIABLE = ["fc", "conv", "conv_transpose", "resnet_basic_block_training"]
GRADIENTS = [f"grad.{name}" for name in DIFFERENTIABLE]
NAMES = [*DIFFERENTIABLE, "resnet_basic_block", *GRADIENTS]
each_name = pytest.mark.parametrize("name", NAMES)


def fast_case(draw, name):
    case = draw.case(name)
    case.arguments["precision"] = "fast"
    if case.arguments.get("activation") and "dy" in case.arguments:  # rounding now reaches farther from a corner
        forward = forward_of(case)
        case.arguments["dy"] = draw_dy(draw, forward.name, forward.arguments)
    return case


def large_case(draw, name):
    """One that is worth rounding."""
    x, operator = draw.array((4, 20, 20, 128)), name.removeprefix("grad.")
    weight, unit = draw.weight(128, 128, (3, 3)), draw.unit(128, 128, (3, 3), padding=1)
    block = {"conv1": unit, "conv2": unit, "data_format": "NHWC"}
    arguments = {
        "fc": {"x": draw.array((400, 512)), "weight": draw.array((512, 512), 512**-0.5), "activation": "relu"},
        "conv": {"x": x, "weight": weight, "padding": 1, "activation": "relu", "data_format": "NHWC"},
        "conv_transpose": {"x": x, "weight": weight, "padding": 1, "activation": "relu", "data_format": "NHWC"},
    }.get(operator, {"x": x, **block})
    if name != operator:
        arguments["dy"] = draw.array(arguments["x"].shape)
    return Case(name, arguments | {"precision": "fast"})


def arrays_in(result):
    result = main_result(result)
    return {"y": result} if isinstance(result, np.ndarray) else by_path(result)


def forms_of(case):
    return [case.function(prepared) for prepared in [False, True][: 1 + (case.name in LAYERS)]]


@each_name
@drawn(40, emulated_examples=2, independent=True)
def test_generated_calls_keep_the_bounds(device, draw, name):
    draw.dtype = draw.pick(np.float32, np.float32, np.float16)
    with always_rounding():
        fast_case(draw, name).check(device, prepared=draw.flag())


@each_name
def test_a_large_call_is_rounded_and_the_default_is_not(cpu, draw, name):
    case = large_case(draw, name)
    arguments = {key: value for key, value in case.arguments.items() if key != "precision"}
    for function in forms_of(case):
        default = arrays_in(function(**arguments))
        fast = arrays_in(function(**arguments, precision="fast"))
        np.testing.assert_equal(arrays_in(function(**arguments, precision="full")), default)
        for path in {"y", "x", "weight", "conv1.weight"} & set(default):
            assert np.array_equal(fast[path], default[path]) != rounds(cpu), path


@each_name
@drawn(10, emulated_examples=1)
def test_float64_is_never_rounded(device, draw, name):
    draw.dtype = np.float64
    case = fast_case(draw, name)
    function = case.function(prepared=draw.flag())
    with always_rounding():
        fast, full = (device.call(function, **case.arguments | {"precision": each}) for each in ("fast", "full"))
    np.testing.assert_equal(arrays_in(fast), arrays_in(full))


@pytest.mark.parametrize("precision", ["full", "fast"])
@each_name
def test_every_product_of_a_call_has_its_precision(draw, name, precision):
    draw.elements = 4000
    with watched_products() as problems:
        for _ in range(30):
            draw.dtype = draw.pick(np.float16, np.float32)
            case = draw.case(name)
            case.function(prepared=draw.flag())(**case.arguments, precision=precision)
    assert {problem.fast for problem in problems} == {precision == "fast"}


@pytest.mark.parametrize("name", GRADIENTS)
@drawn(15, emulated_examples=1)
def test_the_forward_result_changes_no_bit(device, draw, name):
    """`dy` is not 0 at ReLU's corner here, so a second forward pass must round just as the first did."""
    draw.dtype = draw.pick(np.float32, np.float32, np.float16)
    case = fast_case(draw, name)
    case.arguments["dy"] = draw.array(case.arguments["dy"].shape)
    if "activation" in case.arguments:
        case.arguments["activation"] = draw.pick("relu", "relu6", "tanh", "gelu")
    forward = forward_of(case)
    with always_rounding():
        result = device.call(forward.function(), **forward.arguments)
        told = device.call(case.function(), **case.arguments, result=result)
        np.testing.assert_equal(arrays_in(device.call(case.function(), **case.arguments)), arrays_in(told))


@each_name
def test_any_number_of_threads_gives_the_same_bits(cpu, draw, name, set_threads):
    for case in [large_case(draw, name), *(fast_case(draw, name) for _ in range(5))]:
        results = []
        for threads in (1, 2, 5):
            set_threads(threads)
            with always_rounding():
                results.append([arrays_in(function(**case.arguments)) for function in forms_of(case)])
        np.testing.assert_equal(results[1:], results[:1] * 2)


@pytest.mark.parametrize("name", ["fc", "conv", "conv_transpose"])
def test_a_replay_keeps_its_own_precision_and_reads_new_weights(cpu, draw, name):
    case = large_case(draw, name)
    function, full = case.function(), case.arguments | {"precision": "full"}
    first = function(**case.arguments), function(**full)
    case.arguments["weight"] *= 2
    np.testing.assert_equal((function(**case.arguments), function(**full)), map_arrays(lambda y: 2 * y, first))


@pytest.mark.parametrize("name", LAYERS)
def test_a_pickle_keeps_the_precision_and_the_unrounded_weights(cpu, draw, name):
    arguments = large_case(draw, name).arguments
    x = arguments.pop("x")
    layer, full = LAYERS[name](**arguments), LAYERS[name](**arguments | {"precision": "full"})
    y = layer(x)
    twin = pickle.loads(pickle.dumps(layer))
    np.testing.assert_array_equal(twin(x), y)
    np.testing.assert_equal(twin.__getstate__()["arguments"], full.__getstate__()["arguments"] | {"precision": "fast"})
    assert repr(twin) == repr(full).removesuffix(">") + " precision='fast'>"


def test_from_conv_bn_takes_a_precision(cpu, draw):
    unit, x = draw.unit(128, 128, (3, 3)), draw.array((4, 128, 20, 20))
    full, fast = (ndnn.Conv.from_conv_bn(unit, precision=each) for each in ("full", "fast"))
    assert_close(fast(x), full(x), 3e-3)
    assert np.array_equal(fast(x), full(x)) != rounds(cpu)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fast))(x), fast(x))
    with pytest.raises(ValueError, match="precision is 'half'"):
        ndnn.Conv.from_conv_bn(unit, precision="half")


def test_older_pickles_load_at_full_precision():
    stored = pickle.loads(Path(__file__).with_name("layers-format-1-with-results.pickle").read_bytes())
    with always_rounding():
        for layer, x, y in stored:
            assert "precision" not in repr(layer)
            assert_close(layer(x), y)
