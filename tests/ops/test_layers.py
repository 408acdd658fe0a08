"""Prepared layers hold their own parameters, and functions hold none."""

import copy
import doctest
import io
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close
from backends import map_arrays
from cases import LAYERS, Case, drawn, each_call
from ndnn._core.weights import Memo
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
        "conv_transpose": {"weight": draw.weight(16, 16, (3, 3)), "stride": 2, "padding": 1, "output_padding": [1, 0]},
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


@each_call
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
            assert module.startswith("numpy") or (module, name) == ("ndnn", type(layer).__name__)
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


def test_stored_pickles_with_every_option_load():
    """The file holds layers of each kind, each beside an input and its result. Never write it again."""
    stored = pickle.loads(STORED.with_name("layers-format-1-with-results.pickle").read_bytes())
    assert {type(layer) for layer, _, _ in stored} == {*LAYERS.values(), ndnn.models.ResNet}
    for layer, x, y in stored:
        assert_close(layer(x), y)


def test_pickles_of_the_first_release_load_before_ndnn_is_imported():
    script = f"""
        import pathlib, pickle
        layers = pickle.loads(pathlib.Path({str(STORED)!r}).read_bytes())
        import ndnn
        print([type(layer) for layer in layers] == [ndnn.FC, ndnn.Conv, ndnn.ResNetBasicBlock])
    """
    assert python(script) == "True"


def test_a_conv_bn_pickles_under_its_public_name_and_loads_under_its_first(draw):
    unit = draw.unit(2, 2, [1])
    text = pickle.dumps(unit, protocol=0)
    assert text.count(b"ndnn") == text.count(b"cndnn\nConvBN\n") == 1
    np.testing.assert_equal(vars(pickle.loads(text.replace(b"cndnn\n", b"cndnn._block\n"))), vars(unit))


def test_a_pickle_of_a_later_format_is_refused():
    layer = ndnn.FC(np.eye(2))
    with pytest.raises(ValueError, match="upgrade ndnn"):
        layer.__setstate__(layer.__getstate__() | {"format": 1000})


class Tagged:
    __slots__ = ("__secret", "tag", "unset")

    def __init__(self, arguments, tag):
        super().__init__(**arguments)
        self.tag, self.__secret, self.notes, self.itself = tag, 7, [tag], self

    def secret(self):
        return self.__secret


class TaggedFC(Tagged, ndnn.FC):
    pass


class TaggedConv(Tagged, ndnn.Conv):
    pass


class TaggedConvTranspose(Tagged, ndnn.ConvTranspose):
    pass


class TaggedBlock(Tagged, ndnn.ResNetBasicBlock):
    pass


def repickle(layer):
    return pickle.loads(pickle.dumps(layer))


@each_layer
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, repickle])
def test_a_subclass_keeps_its_own_attributes(draw, name, duplicate):
    (subclass,) = (each for each in Tagged.__subclasses__() if issubclass(each, LAYERS[name]))
    layer, x = subclass(layer_arguments(draw, name), "first"), draw.array((1, 16, 4, 16))
    y, twin = layer(x), duplicate(layer)
    assert (type(twin), twin.tag, twin.secret(), twin.notes) == (subclass, "first", 7, ["first"])
    assert not hasattr(twin, "unset")
    assert (twin.notes is layer.notes) == (duplicate is copy.copy)
    assert twin.itself is (layer if duplicate is copy.copy else twin)
    np.testing.assert_array_equal(twin(x), y)


@each_layer
def test_a_plain_layer_pickles_in_the_first_format(draw, name):
    state = LAYERS[name](**layer_arguments(draw, name)).__getstate__()
    assert (state["format"], set(state)) == (1, {"format", "arguments"})


def test_a_layer_shows_its_shapes_and_options():
    layer = ndnn.FC(np.ones((3, 2)), activation="relu")
    assert repr(layer) == "<FC weight=(3, 2) activation='relu'>"


@drawn(6)
def test_from_conv_bn(device, draw):
    window = {"stride": draw.pick(1, 2), "padding": draw.pick(0, "same"), "dilation": (1, 2), "groups": draw.pick(1, 2)}
    unit, data_format = draw.unit(6, 8, (3, 3), **window), draw.pick("NCHW", "NHWC")
    x, options = draw.array((2, 8, 8, 8)), {"epsilon": 0.25, "activation": draw.pick(None, "relu")}
    layer = ndnn.Conv.from_conv_bn(map_arrays(device.put, unit), data_format=data_format, **options)
    weight = unit.weight.astype(x.dtype)
    y = reference.conv(x.astype(np.float64), weight, data_format=data_format, **window)
    residual = draw.array(y.shape)
    norm = unit.mean, unit.var, unit.scale, unit.bias
    expected = reference.batch_norm(y, *norm, residual=residual, data_format=data_format, **options)
    for each in (layer, repickle(repickle(layer))):
        assert_close(device.call(each, x, residual=residual), expected)


def test_from_conv_bn_takes_a_scale_that_float16_lacks():
    unit = ndnn.ConvBN([[[1000.0]]], scale=[1], bias=None, mean=[0], var=[2.0**-20])
    assert ndnn.Conv.from_conv_bn(unit, epsilon=0)(np.full((1, 1, 1), 2.0**-10, np.float16)) == 1000


@pytest.mark.parametrize("options", [{}, {"precision": "fast"}])
def test_from_conv_bn_keeps_the_precision_that_a_subclass_sets(options):
    class FastConv(ndnn.Conv):
        def __init__(self, *arguments, **others):
            super().__init__(*arguments, **others, precision="fast")

    layer = FastConv.from_conv_bn(ndnn.ConvBN([[[2]]], scale=[3], bias=[1], mean=[2], var=[4]), epsilon=0, **options)
    assert "precision='fast'" in repr(layer)
    assert layer(np.full((1, 1, 1), 3.0)) == 7


def test_the_example_of_from_conv_bn():
    (example,) = doctest.DocTestFinder().find(ndnn.Conv.from_conv_bn, "from_conv_bn", globs={"np": np, "ndnn": ndnn})
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 2)


def test_from_conv_bn_names_a_bad_argument(draw):
    with pytest.raises(TypeError, match="unit is a ndarray; expected a ConvBN"):
        ndnn.Conv.from_conv_bn(np.ones((1, 1, 1)))
    with pytest.raises(ValueError, match=r"unit\.var has shape"):
        ndnn.Conv.from_conv_bn(ndnn.ConvBN([[[1]]], scale=[1], bias=[0], mean=[0], var=[1, 1]))
    with pytest.raises(ValueError, match="epsilon"):
        ndnn.Conv.from_conv_bn(draw.unit(1, 1, [1]), epsilon=-1)


def test_only_those_who_want_the_same_value_wait_for_it():
    memo, started, finish, builds = Memo(), threading.Event(), threading.Event(), []

    def slow():
        builds.append(1)
        started.set()
        finish.wait()
        return "slow"

    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(memo.get, "key", slow) for _ in range(2)]
        try:
            started.wait()
            assert threads.submit(memo.get, "other", int).result(timeout=30) == 0
            assert threads.submit(ndnn.FC([[2]]), np.ones(1)).result(timeout=30) == 2
        finally:
            finish.set()
    assert ([each.result() for each in waiting], builds) == (["slow", "slow"], [1])


def test_a_forked_child_builds_what_another_thread_was_building():
    script = """
        import os, signal, threading
        from ndnn._core.weights import Memo
        memo, started = Memo(), threading.Event()
        build = lambda: (started.set(), threading.Event().wait())
        threading.Thread(target=memo.get, args=("key", build), daemon=True).start()
        started.wait()
        if not os.fork():
            signal.alarm(60)
            os._exit(memo.get("key", lambda: 7))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script) == "7"
