"""Arrays in any form, on the way in and out: strides, alignment, page edges, `out=` and DLPack."""

import ctypes
import inspect
import mmap
from functools import partial
from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close
from backends import map_arrays
from cases import LAYERS, NAMES, check, drawn, each_call
from ndnn._core import arrays as _arrays
from ndnn._core.geometry import read_layout

each_function_with_out = pytest.mark.parametrize(
    "name", [name for name in NAMES if "out" in inspect.signature(getattr(ndnn, name)).parameters]
)


def views(device, put=None):
    """Functions that put an array on the device with the same values, and some form in memory."""
    put = put or device.put

    def misaligned(array):
        buffer = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
        buffer[...] = array
        return buffer

    forms = [
        lambda array: put(array[..., ::-1].copy())[..., ::-1],
        lambda array: put(array[::-1].copy())[::-1],
        lambda array: put(np.concatenate([array, np.full_like(array, np.nan)], -1))[..., : array.shape[-1]],
        lambda array: put(np.repeat(array, 2, 0))[::2],
        lambda array: put(array.T.copy()).T,
        lambda array: put(np.insert(array, 0, np.nan))[1:].reshape(array.shape),  # dense, but off every vector boundary
    ]
    return forms + [misaligned, lambda array: array.astype(array.dtype.newbyteorder())] * device.is_cpu


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@each_call
@drawn(12)
def test_any_view_works_as_a_copy_does(device, draw, name):
    forms = views(device) + [read_only] * device.is_cpu
    draw.case(name).check(
        device, draw.flag(), put=lambda array: (draw.pick(*forms) if array.ndim else device.put)(array)
    )


def permuted(device, array, order):
    """The array on the device, with its axes in that order in memory."""
    return device.put(array.transpose(order).copy()).transpose(tuple(map(int, np.argsort(order))))


@pytest.mark.parametrize("name", ["conv", "resnet_basic_block"])
@drawn(12)
def test_convolutions_of_a_view_of_the_other_layout(device, draw, name):
    case = draw.case(name)
    x = case.arguments["x"]
    layout = read_layout(x.shape, case.arguments["data_format"])
    view = permuted(device, x, layout.other_order() if layout.has_channels else range(x.ndim))
    case.check(device, draw.flag(), put=lambda array: view if array is x else device.put(array))


@pytest.mark.parametrize(("data_format", "order"), [("NCHW", (0, 2, 3, 1)), ("NHWC", (0, 3, 1, 2))])
def test_convolutions_read_the_other_layout_in_place(cpu, draw, data_format, order):
    x, unit = permuted(cpu, draw.array((2, 8, 8, 8)), order), draw.unit(8, 8, [1, 1])

    def dense(array, dtype, copy=_arrays.CPU.dense):
        assert not np.shares_memory(array, x)
        return copy(array, dtype)

    with mock.patch.object(_arrays.CPU, "dense", dense):
        check(cpu, "conv", x, weight=unit.weight, data_format=data_format)
        for shortcut in (unit, None):
            check(cpu, "resnet_basic_block", x, conv1=unit, conv2=unit, shortcut=shortcut, data_format=data_format)


def test_broadcast_views(cpu, draw):
    x, weight, ones = (np.broadcast_to(draw.array(5), shape) for shape in [(2, 5, 6, 5), (5, 5, 3, 5), (5, 5)])
    check(cpu, "conv", x, weight=weight, bias=ones[:, 0], padding="same", residual=x)
    check(cpu, "max_pool", x, kernel_size=2, return_indices=True)
    check(cpu, "instance_norm", x, scale=ones[:, 1])
    for matrix in (ones, ones.T, np.lib.stride_tricks.sliding_window_view(draw.array(9), 5)):
        check(cpu, "fc", x, weight=matrix)


def call_with_out(device, case, arguments, out, prepared):
    with device.margins.checked():
        result = case.function(prepared)(**arguments, out=out)
    y, *others = result if isinstance(result, tuple) else [result]
    assert y is out
    y = device.get(y).astype(y.dtype.type)
    return (y, *map_arrays(device.get, tuple(others))) if others else y


def result_shape(expected):
    return (expected[0] if isinstance(expected, tuple) else expected).shape


@each_function_with_out
@drawn(10)
def test_out_with_any_strides(device, draw, name):
    case = draw.case(name)
    expected = case.expected()
    shape = result_shape(expected)
    wholes = []

    def put(array):
        wholes.append(device.margins.moved(device.put(array)))
        return wholes[-1]

    with device.margins.checked():
        out = draw.pick(put, *views(device, put) * bool(shape))(np.full(shape, np.nan, draw.dtype))
        case.verify(call_with_out(device, case, map_arrays(device.put, case.arguments), out, draw.flag()), expected)
    out.fill(np.nan)
    for whole in wholes:
        assert np.isnan(device.get(whole)).all(), "memory was written between the elements of out"


@each_function_with_out
@drawn(24)
def test_out_may_overlap_any_input(device, draw, name):
    case, inputs = draw.case(name), []
    map_arrays(lambda array: inputs.append(array) if array.dtype == draw.dtype else None, case.arguments)
    shared, expected = draw.pick(case.arguments[case.first], *inputs), case.expected()
    shape = result_shape(expected)
    size = np.prod(shape, dtype=int)
    start = size + draw.pick(0, 0, 1, -1, shared.size - 1, 1 - size)
    before = np.pad(shared.ravel(), size + 1)[1:]
    memory = device.put(before.copy())
    moved = memory[size : size + shared.size].reshape(shared.shape)
    arguments = map_arrays(lambda array: moved if array is shared else device.put(array), case.arguments)
    out = memory[start : start + size].reshape(shape)
    case.verify(call_with_out(device, case, arguments, out, draw.flag()), expected)
    outside = np.r_[:start, start + size : len(before)]
    np.testing.assert_array_equal(device.get(memory)[outside], before[outside])


def test_out_may_be_both_x_and_the_residual(device, draw):
    x, weight, ones = draw.array((2, 8, 9, 9)), draw.weight(8, 8, (3, 3)), np.ones(8)
    for name, arguments in {
        "conv": {"weight": weight, "padding": 1},
        "batch_norm": {"mean": ones, "var": ones},
    }.items():
        y = device.put(x.copy())
        assert getattr(ndnn, name)(y, **map_arrays(device.put, arguments), residual=y, out=y) is y
        assert_close(device.get(y), getattr(reference, name)(x, **arguments, residual=x))


def beside_unreadable_pages(shape, dtype, at_end):
    page, size = mmap.PAGESIZE, int(np.prod(shape)) * dtype.itemsize
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + (room - size) * at_end
    memory[start : start + size] = 0xFF
    return memory[start : start + size].view(dtype).reshape(shape)


@pytest.mark.usefixtures("cpu")
@each_call
@drawn(20)
def test_arrays_that_start_or_end_at_an_unreadable_page(device, draw, name):
    at_end = draw.pick(True, True, False)

    def empty(shape, dtype):
        return beside_unreadable_pages(shape, dtype, at_end)

    def put(array):
        guarded = empty(array.shape, array.dtype) if array.flags.c_contiguous else empty(array.T.shape, array.dtype).T
        guarded[...] = array
        return guarded

    with mock.patch.object(_arrays.CPU, "empty", empty):
        draw.case(name).check(device, draw.flag(), put=put)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_photos_of_any_width_that_end_at_an_unreadable_page(cpu, draw, channels, dtype):
    """Pixels of few channels are read and written past their own ends."""
    empty = partial(beside_unreadable_pages, at_end=True)
    options = {"bias": draw.array(channels), "activation": "relu", "padding": "same", "data_format": "HWC"}
    with mock.patch.object(_arrays.CPU, "empty", empty):
        for width in range(62, 83):
            x = empty((9, width, channels), np.dtype(dtype))
            x[...] = draw.array(x.shape)
            planes = x.reshape(channels, 9, width).transpose(1, 2, 0)
            check(cpu, "conv", x, weight=draw.weight(channels, channels, (1, 1)), **options)
            check(cpu, "conv", x, weight=draw.weight(channels, 1, (3, 3)), groups=channels, **options)
            check(cpu, "conv", planes, weight=draw.weight(32, channels, (1, 1)), data_format="HWC")


class Tensor:
    """Another library's tensor, which speaks only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.usefixtures("cpu")
@each_call
@drawn(2)
def test_dlpack_tensors(device, draw, name):
    case = draw.case(name)
    with device.margins.checked():
        case.verify(case.function(draw.flag())(**map_arrays(Tensor, case.arguments)))


def test_dlpack_tensors_are_not_copied(draw):
    x, unit = draw.array((1, 2, 4)), draw.unit(2, 2, [1])
    assert np.shares_memory(ndnn.resnet_basic_block_training(Tensor(x), unit, unit)[1].conv1.input, x)


@each_call
@drawn(2, elements=3000)
def test_lists_follow_x(device, draw, name):
    case = draw.case(name)
    lists = map_arrays(np.ndarray.tolist, case.arguments) | {case.first: case.arguments[case.first]}
    case.verify(device.call(case.function(draw.flag()), **lists))


def test_subclasses_and_lists_give_plain_arrays(tmp_path):
    mapped = np.memmap(tmp_path / "x", np.float64, "w+", shape=(2, 2))
    mapped[...] = np.eye(2)
    for x in (mapped, np.eye(2).view(np.matrix), [[1.0, 0], [0, 1]]):
        y = ndnn.fc(x, x)
        assert type(y) is np.ndarray
        assert_close(y, np.eye(2))
    assert ndnn.fc(mapped, [[1, 2], [3, 4]], out=mapped) is mapped
    assert_close(np.asarray(mapped), [[1, 2], [3, 4]])


@pytest.mark.parametrize("name", LAYERS)
def test_arrays_on_two_devices_are_refused(device, draw, name):
    case = draw.case(name)
    if device.is_cpu:
        pytest.skip("needs a second device")
    x = case.arguments.pop("x")
    for first, rest in ((device.put(x), case.arguments), (x, map_arrays(device.put, case.arguments))):
        with pytest.raises(TypeError, match=r"weight is on .*where x is"):
            case.function()(first, **rest)
    layer = LAYERS[name](
        **{key: value for key, value in map_arrays(device.put, case.arguments).items() if key != "residual"}
    )
    assert_close(device.call(layer, x), y := layer(x), bound=4e-5)
    with pytest.raises(TypeError, match="out is on cpu"):
        layer(device.put(x), out=y)


def test_an_out_on_another_device_is_told_where_the_query_is(device):
    if device.is_cpu:
        pytest.skip("needs a second device")
    out = np.zeros((2, 1, 4), np.float32)
    tokens = device.put(out)
    with pytest.raises(TypeError, match=r"out is on cpu; .*where query is"):
        ndnn.attention(tokens, tokens, tokens, out=out)
