"""A repeated call skips its checks. Nothing but its speed may tell it from a first one."""

import copy
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest

import ndnn
from backends import map_arrays
from cases import LAYERS, NAMES, drawn
from ndnn._core import calls
from ndnn._core.options import forget_plans

IMAGE = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4)
PAIR = np.array([2, -3], np.float32)
WEIGHT = np.arange(4, dtype=np.float32).reshape(2, 2, 1, 1)
UNIT = ndnn.ConvBN(WEIGHT, scale=PAIR, bias=PAIR, mean=PAIR, var=PAIR**2)


def is_replayed(call):
    with mock.patch.object(calls, "deliver", wraps=calls.deliver) as deliver:
        call()
    return not deliver.called


def contents(result):
    return repr(map_arrays(lambda array: (array.dtype, array.shape, array.tobytes()), result))


def assert_as_if_first(call):
    later = contents(call())
    forget_plans()
    assert later == contents(call())


@pytest.mark.parametrize(
    "call",
    [
        partial(ndnn.activate, IMAGE, ("leaky_relu", 0.5), residual=IMAGE),
        partial(ndnn.affine_channel, IMAGE, PAIR, PAIR, out=IMAGE.copy()),
        partial(ndnn.batch_norm, IMAGE, PAIR, PAIR**2, epsilon=0),
        partial(ndnn.batch_norm_training, IMAGE, PAIR, PAIR**2),
        partial(ndnn.instance_norm, IMAGE, return_stats=True),
        partial(ndnn.group_norm, IMAGE, 2, data_format="nchw".upper()),
        partial(ndnn.layer_norm, IMAGE, axis=(2, 3)),
        partial(ndnn.rms_norm, IMAGE, axis=(2, 3)),
        partial(ndnn.prelu, IMAGE, IMAGE[0, :, 0, 0].copy()),
        partial(ndnn.attention, IMAGE, IMAGE[:, ::-1], IMAGE + 1, mask=PAIR > 0, causal=True),
        partial(ndnn.softmax, IMAGE),
        partial(ndnn.log_softmax, x=IMAGE, axis=1),
        partial(ndnn.max_pool, IMAGE.astype(np.uint8), 2, return_indices=True),
        partial(ndnn.avg_pool, IMAGE, [2, 2], padding=[(0, 1), (1, 0)]),
        partial(ndnn.adaptive_avg_pool, IMAGE, 1),
        partial(ndnn.adaptive_max_pool, IMAGE, 3),
        partial(ndnn.pool2d, IMAGE, 2),
        partial(ndnn.pool3d, IMAGE[None], 1),
        partial(ndnn.max_pool2d_with_index, IMAGE, 2),
        partial(ndnn.resize, IMAGE, 7),
        partial(ndnn.fc, IMAGE, IMAGE[0, 0].T),
        partial(ndnn.conv, IMAGE, WEIGHT, PAIR),
        partial(ndnn.conv_transpose, IMAGE, WEIGHT, stride=2),
        partial(ndnn.FC(IMAGE[0, 0]), IMAGE),
        partial(ndnn.Conv.from_conv_bn(UNIT), IMAGE, residual=IMAGE),
        partial(ndnn.ConvTranspose(WEIGHT), IMAGE),
        partial(ndnn.ResNetBasicBlock(UNIT, UNIT), IMAGE),
    ],
    ids=lambda call: getattr(call.func, "__name__", type(call.func).__name__),
)
def test_a_repeated_call_is_replayed(device, call):
    call = partial(call.func, *map_arrays(device.put, call.args), **map_arrays(device.put, call.keywords))
    assert not is_replayed(call)
    assert is_replayed(call)
    assert_as_if_first(lambda: map_arrays(device.get, call()))


@pytest.mark.parametrize(("name", "prepared"), [*((name, False) for name in NAMES), *((name, True) for name in LAYERS)])
@drawn(10)
def test_a_replay_reads_its_own_arrays(cpu, draw, name, prepared):
    arguments, function = draw.case(name).arguments, getattr(ndnn, name)
    if prepared:
        late = {key: arguments.pop(key) for key in ("x", "residual") if key in arguments}
        arguments, function = late, LAYERS[name](**arguments)
    function(**map_arrays(np.ones_like, arguments))
    assert_as_if_first(lambda: function(**arguments))


@pytest.mark.parametrize("size", [2.0, True, "2", (2, 2.0), [2, True], np.float32(2)])
def test_an_equal_value_of_another_type_is_still_refused(size):
    for valid in 1, 2, (2, 2), [2, 1]:
        ndnn.max_pool(IMAGE, valid)
    with pytest.raises(TypeError, match="kernel_size"):
        ndnn.max_pool(IMAGE, size)


def test_options_that_can_change_in_place_are_read_again():
    size, epsilon, scale = np.array([2], np.int16), np.array(0.0), [1.0, 1.0]
    sizes = [2, 2]
    for call, option in [
        (lambda: ndnn.adaptive_max_pool(size, size, data_format="L"), size),
        (lambda: ndnn.max_pool(IMAGE, sizes), sizes),
        (lambda: ndnn.affine_channel(IMAGE, scale), scale),
        (lambda: ndnn.instance_norm(IMAGE, epsilon=epsilon), epsilon[None]),
    ]:
        call()
        option[0] += 1
        assert_as_if_first(call)


def test_arrays_that_were_one_may_be_two():
    ndnn.affine_channel(IMAGE, PAIR, PAIR)
    assert_as_if_first(partial(ndnn.affine_channel, IMAGE, PAIR, PAIR + 1))


@pytest.mark.parametrize("form", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[:, ::-1], np.float16])
def test_arrays_of_another_form_are_not_taken_for_dense_ones(form):
    ndnn.activate(IMAGE, None)
    for x in IMAGE, IMAGE + 1:
        np.testing.assert_array_equal(ndnn.activate(form(x), None), form(x))


def test_out_is_checked_again_when_it_differs():
    out = np.empty_like(IMAGE)
    assert ndnn.activate(IMAGE, "relu", out=out) is ndnn.activate(IMAGE, "relu", out=out) is out
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        ndnn.activate(IMAGE, "relu", out=out)
    with pytest.raises(TypeError, match="masked"):
        ndnn.activate(np.ma.array(IMAGE), "relu", out=out.copy())


def test_each_overlap_of_out_is_told_apart(device):
    layer, values = ndnn.Conv(np.ones((1, 1, 3)), padding=1, data_format="L"), np.arange(310.0)
    for function in layer, partial(ndnn.activate, activation=None):
        expected = device.call(function, values[100:200])
        for start in [200, 100, 102, 98, 201] * 2:
            memory = device.put(values.copy())
            y = function(memory[100:200], out=memory[start : start + 100])
            np.testing.assert_array_equal(device.get(y), expected)


def test_an_array_at_another_alignment_is_not_taken_for_the_last(device):
    values = np.arange(100, dtype=np.float32)
    memory = device.put(values)
    for start in [0, 4, 1, 2] * 2:
        y = ndnn.activate(memory[start : start + 64], None)
        np.testing.assert_array_equal(device.get(y), values[start : start + 64])


def test_layers_of_one_shape_keep_their_own_weights():
    x = np.ones((1, 1))
    layers = [ndnn.FC([[weight]]) for weight in (1, 2)]
    assert [layer(x).item() for layer in [*layers, *layers, copy.copy(layers[0])]] == [1, 2, 1, 2, 1]
    layers[0].__init__([[3]])
    assert layers[0](x).item() == 3


def test_a_replay_keeps_no_array_or_layer_alive():
    x, scale, layer = IMAGE.copy(), PAIR.copy(), ndnn.Conv(WEIGHT)
    y, stats = ndnn.batch_norm_training(layer(x), scale, scale, scale)
    references = [weakref.ref(each) for each in (x, scale, y, stats.mean, layer, layer._weights)]
    del x, scale, y, stats, layer
    assert [reference() for reference in references] == [None] * 6


def test_a_layer_keeps_few_replays():
    layer = ndnn.FC([[1]])
    for rows in range(1, 100):
        layer(np.ones((rows, 1)))
    assert 0 < len(layer._replays) <= 16


def test_threads_record_their_own_calls():
    x = np.ones(100_000)

    def slopes(first):
        return [ndnn.activate(-x, ("leaky_relu", float(first + at % 50)))[0] for at in range(100)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(slopes, [1, 101, 201, 301]))
    assert found == [[-(first + at % 50) for at in range(100)] for first in (1, 101, 201, 301)]


def test_a_replayed_function_passes_for_a_plain_one():
    assert pickle.loads(pickle.dumps(ndnn.conv)) is copy.deepcopy(ndnn.conv) is ndnn.conv
    assert inspect.isroutine(ndnn.conv)
    assert list(inspect.signature(ndnn.softmax).parameters) == ["x", "axis", "out"]
    assert list(inspect.signature(ndnn.FC([[1]]).__call__).parameters) == ["x", "residual", "out"]
    assert weakref.ref(ndnn.conv)() is ndnn.conv
