"""Devices, streams and the lives of arrays, as far as the emulator models them."""

import gc
import weakref

import numpy as np
import pytest

import ndnn
from accuracy import assert_close
from emulator import emulated
from planning import planned_for, winograd_wherever_it_applies
from workload import Chain, images


@pytest.fixture
def cupy():
    with emulated() as stand_in:
        yield stand_in


class Tensor:
    """Another library's."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_calls_run_on_the_device_of_x(cupy):
    chain = Chain()
    for index in (1, 0):
        with cupy.cuda.Device(index):
            x = cupy.asarray(images())
        with cupy.cuda.Device(1 - index):
            y = chain(x)
            assert cupy.cuda.runtime.getDevice() == 1 - index
        assert y.device.id == index
        assert_close(y.get(), chain(images()), bound=1e-4)


def test_arrays_on_two_devices_are_refused(cupy):
    with cupy.cuda.Device(1):
        scale = cupy.asarray(np.ones(8))
    with pytest.raises(TypeError, match="scale is on cuda:1; expected it on cuda:0"):
        ndnn.affine_channel(cupy.asarray(images()), scale)


def test_x_chooses_among_devices_that_are_all_in_use(cupy):
    copies = []
    for index in (0, 1):
        with cupy.cuda.Device(index):
            copies.append(cupy.asarray(images()))
    assert [ndnn.max_pool(x, 2).data.device_id for x in copies * 2] == [0, 1, 0, 1]
    with pytest.raises(TypeError, match="out is on cuda:1; expected it on cuda:0"):
        ndnn.affine_channel(copies[0], None, out=copies[1])


def test_only_a_first_call_synchronises(cupy):
    chain, x = Chain(), cupy.asarray(images())
    with cupy.cuda.Stream() as first:
        chain(x)
    with cupy.cuda.Stream() as second:
        chain(x)
    assert first.synchronisations > 0
    assert second.synchronisations == 0


@pytest.mark.parametrize("rounded", [False, True])
def test_a_function_judges_its_weight_without_waiting(cupy, rounded):
    weight = np.random.default_rng(0).standard_normal((16, 8, 3, 3), np.float32)
    x, weight = cupy.asarray(images()), cupy.asarray(weight.round() if rounded else weight)
    with winograd_wherever_it_applies(), planned_for(1) as launched, cupy.cuda.Stream() as stream:
        ndnn.conv(x, weight)
    assert launched[0].name == "judge_weight"
    assert stream.synchronisations == 0


class User:
    """Of a pool's memory."""


@pytest.fixture
def no_collections(cupy):
    gc.disable()
    yield
    gc.enable()
    cupy.get_default_memory_pool().hoards.clear()


@pytest.mark.parametrize("holder", ["the default pool", "the user's pool", "garbage"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_pool_gives_way_to_a_layer(cupy, no_collections, holder, index):
    chain, user, own = Chain(), User(), cupy.cuda.MemoryPool()
    if holder == "garbage":
        user.itself = user
    with cupy.cuda.Device(index):
        x = cupy.asarray(images())
        (own if holder == "the user's pool" else cupy.get_default_memory_pool()).hoard(user)
    del user
    with cupy.cuda.using_allocator(own.malloc):
        assert_close(chain(x).get(), chain(images()), bound=1e-4)


def test_a_layer_that_found_no_room_works_later(cupy, no_collections):
    chain, user, x = Chain(), User(), cupy.asarray(images())
    cupy.get_default_memory_pool().hoard(user)
    with pytest.raises(MemoryError, match="cuda:0 has no room for float32 weights"):
        chain(x)
    del user
    assert_close(chain(x).get(), chain(images()), bound=1e-4)


def test_a_tensor_lives_until_its_stream_has_read_it(cupy):
    x = cupy.asarray(images())
    tensor = Tensor(x)
    alive = weakref.ref(tensor)
    with cupy.cuda.Stream() as stream:
        y = ndnn.max_pool(tensor, 2)
    del tensor
    assert_close(y.get(), ndnn.max_pool(images(), 2), bound=0)  # synchronises another stream
    ndnn.max_pool(x, 2)
    assert alive()
    stream.synchronize()
    ndnn.max_pool(x, 2)
    assert not alive()


@pytest.mark.parametrize(("offset", "dtype"), [(1, "<f4"), (4, "<f4"), (0, ">f4")])
def test_any_alignment_and_byte_order(cupy, offset, dtype):
    host = images()
    memory = cupy.asarray(np.frombuffer(bytes(offset) + host.astype(dtype).tobytes(), np.uint8)).data.mem
    x = cupy.ndarray(host.shape, np.dtype(dtype), cupy.cuda.MemoryPointer(memory, offset))
    assert_close(ndnn.max_pool(x[:, ::-1], 2).get(), ndnn.max_pool(host[:, ::-1], 2), bound=0)
    assert_close(ndnn.max_pool(x, 2).get(), ndnn.max_pool(host, 2), bound=0)


@pytest.mark.parametrize("strides", [(4, 4), (8, 4), (0, 4), (4, 0)])
def test_a_weight_whose_lines_overlap(cupy, strides):
    values = np.arange(400, dtype=np.float32) % 7
    x, weight = np.ones((40, 50), np.float32), np.lib.stride_tricks.as_strided(values, (50, 60), strides)
    y = ndnn.fc(cupy.asarray(x), cupy.ndarray(weight.shape, weight.dtype, cupy.asarray(values).data, strides))
    assert_close(y.get(), x @ weight, bound=0)
