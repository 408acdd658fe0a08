"""An `FC` keeps one copy of its weight, which serves every call and every pickle."""

import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close

ROWS = 1, 3, 7, 100
each_pair_of_types = pytest.mark.parametrize(
    ("weight_dtype", "dtype"), [("f2", "f2"), ("f2", "f4"), ("f4", "f4"), ("f8", "f8")]
)


def pickled_weight(layer):
    return pickle.loads(pickle.dumps(layer)).__getstate__()["arguments"]["weight"]


def used_layer(weight, dtype):
    layer = ndnn.FC(weight)
    for rows in ROWS:
        layer(np.ones((rows, len(weight)), dtype))
    return layer


def bytes_in_arrays():
    snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    return sum(trace.size for trace in snapshot.traces)


@each_pair_of_types
@pytest.mark.parametrize("columns", [1, 10, 17, 100, 120, 256])
def test_a_layer_holds_little_more_than_its_weight(cpu, set_threads, columns, weight_dtype, dtype):
    set_threads(1)
    weight = np.ones((1000, columns), weight_dtype)
    used_layer(weight, dtype)  # so that the thread has its scratch space
    tracemalloc.start()
    try:
        layer = used_layer(weight, dtype)
        pickle.dumps(layer)
        held = bytes_in_arrays()
    finally:
        tracemalloc.stop()
    assert weight.nbytes <= held <= 1.1 * weight.nbytes


@each_pair_of_types
@pytest.mark.parametrize("columns", [9, 17, 25, 29, 41, 49, 57, 63, 64, 65, 100, 113, 127, 145, 300])
def test_any_last_panel_is_right_and_keeps_an_infinity_in_its_column(cpu, draw, columns, weight_dtype, dtype):
    weight, bias = draw.array((530, columns), 0.05, dtype=weight_dtype), draw.array(columns, dtype=dtype)
    spoiled = weight.copy()
    spoiled[:, [0, columns // 8 * 8 - 8]] = np.inf
    is_finite = np.isfinite(spoiled[0])
    layer, spoiled_layer = ndnn.FC(weight, bias), ndnn.FC(spoiled, bias)
    for rows in ROWS:
        x = draw.array((rows, 530), dtype=dtype)
        y = layer(x)
        assert_close(y, reference.fc(x, weight, bias))
        np.testing.assert_array_equal(spoiled_layer(x)[:, is_finite], y[:, is_finite])


@pytest.mark.parametrize("weight_dtype", FLOATS)
@pytest.mark.parametrize("shape", [(300, 1), (300, 3), (1, 70), (40, 100), (40, 125), (40, 128), (0, 5), (5, 0)])
def test_a_pickle_has_every_bit_of_the_weight_after_calls(cpu, shape, weight_dtype):
    size = shape[0] * shape[1] * np.dtype(weight_dtype).itemsize
    weight = np.frombuffer(np.random.default_rng(0).bytes(size), weight_dtype).reshape(shape)
    layer = ndnn.FC(weight)
    unused = pickle.dumps(layer)
    for dtype in FLOATS:
        layer(np.ones((2, shape[0]), dtype))
        assert pickled_weight(layer).tobytes() == weight.tobytes()
        assert pickle.dumps(layer) == unused


@pytest.mark.parametrize("weight_dtype", ["f2", "f4"])
@pytest.mark.parametrize("columns", [2, 100])
def test_a_packed_layer_serves_other_types_and_devices(device, draw, columns, weight_dtype):
    weight = draw.array((70, columns), 0.1, dtype=weight_dtype)
    layer = ndnn.FC(weight)
    layer(np.ones(70, np.float32))
    for dtype in ("f8", "f4"):
        x = draw.array((5, 70), dtype=dtype)
        assert_close(device.call(layer, x), reference.fc(x, weight))


@pytest.mark.parametrize("weight_dtype", ["f2", "f4"])
def test_a_fast_layer_takes_few_rows_and_then_many(cpu, draw, weight_dtype):
    weight = draw.array((512, 200), 0.1, dtype=weight_dtype)
    layer = ndnn.FC(weight, precision="fast")
    for rows in (1, 200):
        x = draw.array((rows, 512))
        expected = reference.fc(x, weight)
        assert np.abs(layer(x) - expected).max() <= 3e-3 * np.abs(expected).max()
    np.testing.assert_array_equal(pickled_weight(layer), weight)


def test_threads_may_make_the_first_calls_and_a_pickle_at_once(draw):
    weight = draw.array((300, 200), 0.1, dtype="f2")
    inputs = [draw.array((rows, 300), dtype=dtype) for rows in (1, 100) for dtype in FLOATS]
    layer, start = ndnn.FC(weight), threading.Barrier(len(inputs))

    def work(x):
        start.wait()
        return layer(x), pickled_weight(layer)

    with ThreadPoolExecutor(len(inputs)) as threads:
        for x, (y, pickled) in zip(inputs, threads.map(work, inputs), strict=True):
            assert_close(y, reference.fc(x, weight))
            np.testing.assert_array_equal(pickled, weight)
