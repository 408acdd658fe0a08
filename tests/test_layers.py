"""Prepared layers hold their own parameters, and functions hold none."""

import io
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close
from backends import map_arrays
from cases import LAYERS, Case, each_function
from processes import python

each_layer = pytest.mark.parametrize("name", LAYERS)
STORED = Path(__file__).with_name("layers-format-1.pickle")


def layer_arguments(draw, name):
    """Parameters that take any `x` of shape (N, 16, H, 16)."""
    units = (
        draw.unit(8, 16, (3, 3), stride=2, padding=1),
        draw.unit(8, 8, (3, 3), padding=1),
        draw.unit(8, 16, (1, 1), stride=2),
    )
    return {
        "fc": {"weight": draw.array((16, 9), 0.3), "bias": draw.array(9), "activation": "relu"},
        "conv": {"weight": draw.weight(16, 16, (3, 3)), "bias": draw.array(16), "padding": [1, 1]},
        "resnet_basic_block": dict(zip(("conv1", "conv2", "shortcut"), units, strict=True)),
    }[name]


@each_layer
def test_one_layer_takes_any_shape_and_type(device, draw, name):
    arguments = layer_arguments(draw, name)
    layer = LAYERS[name](**arguments)
    for batch, height in [(1, 1), (2, 5)] + [(3, 40), (1, 1)] * device.is_cpu:
        for dtype in FLOATS:
            x = draw.array((batch, 16, height, 16), dtype=dtype)
            Case(name, arguments | {"x": x}).verify(device.call(layer, x))


@each_layer
def test_a_layer_ignores_later_changes_to_its_parameters(device, draw, name):
    case = Case(name, layer_arguments(draw, name))
    parameters = map_arrays(lambda array: device.put(array.copy()), case.arguments)
    layer = LAYERS[name](**parameters)
    map_arrays(lambda array: array.fill(np.nan), parameters)
    x = case.arguments["x"] = draw.array((1, 16, 4, 16))
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        case.verify(device.call(each, x))


@each_layer
def test_a_function_sees_changes_to_its_parameters(device, draw, name):
    case = Case(name, layer_arguments(draw, name) | {"x": draw.array((1, 16, 4, 16))})
    arguments = map_arrays(lambda array: device.put(array.copy()), case.arguments)
    changed = "conv2" if "conv2" in arguments else "weight"
    for _ in range(2):
        case.verify(device.get(case.function()(**arguments)))
        map_arrays(lambda array: array.fill(0.25), tuple(each[changed] for each in (arguments, case.arguments)))


@each_function
def test_a_function_keeps_none_of_its_arrays(draw, name):
    case, references = draw.case(name), []
    arguments = map_arrays(np.copy, case.arguments)
    result = case.function()(**arguments)
    map_arrays(lambda array: references.append(weakref.ref(array)), (arguments, result))
    del arguments, result
    assert not any(each() is not None for each in references)


@each_layer
def test_a_pickle_holds_only_plain_parameters(device, draw, name):
    layer = LAYERS[name](**map_arrays(device.put, layer_arguments(draw, name)))
    fresh = pickle.dumps(layer)
    device.call(layer, draw.array((1, 16, 4, 16)))
    assert pickle.dumps(layer) == fresh

    class Plain(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith("numpy") or name == type(layer).__name__
            return super().find_class(module, name)

    assert type(Plain(io.BytesIO(fresh)).load()) is type(layer)


def test_a_pickle_from_any_instruction_set_loads_under_the_default_one(cpu, draw, tmp_path):
    x = draw.array((1, 16, 12, 16))
    layers = [LAYERS[name](**layer_arguments(draw, name)) for name in LAYERS]
    results, path = [layer(x) for layer in layers], tmp_path / "pickle"
    path.write_bytes(pickle.dumps((layers, x)))
    script = f"""
        import pathlib, pickle
        path = pathlib.Path({str(path)!r})
        layers, x = pickle.loads(path.read_bytes())
        path.write_bytes(pickle.dumps([layer(x) for layer in layers]))
    """
    python(script)
    for pair in zip(pickle.loads(path.read_bytes()), results, strict=True):
        assert_close(*pair, bound=4e-5)


def test_pickles_of_the_first_release_load(draw):
    """The file holds FC(w[..., 0], w[0, :, 0], activation="relu"), and the two layers below. Never write it again."""
    x, w = draw.array((2, 2, 2)), np.arange(12.0).reshape(2, 2, 3) / 8 - 0.5
    unit = ndnn.ConvBN(w, scale=[1, 2], bias=[0, 1], mean=[1, 0], var=[2, 3], padding="same")
    fc, conv, block = pickle.loads(STORED.read_bytes())
    assert_close(fc(x), reference.fc(x, w[..., 0], w[0, :, 0], activation="relu"))
    assert_close(conv(x), reference.conv(x, w, [1, 2], stride=2, padding=[(1, 2)], data_format="NLC"))
    assert_close(block(x), reference.resnet_basic_block(x, unit, unit, unit, epsilon=0.5))


def test_a_pickle_of_a_later_format_is_refused():
    layer = ndnn.FC(np.eye(2))
    with pytest.raises(ValueError, match="upgrade ndnn"):
        layer.__setstate__(layer.__getstate__() | {"format": 1000})
