"""How much memory calls take, and what happens when there is none."""

import random
import resource
import threading
import tracemalloc
from functools import partial

import numpy as np
import pytest

import ndnn
from accuracy import assert_close
from backends import map_arrays
from cases import Draw
from processes import cap_memory, in_fresh_process, linux_only, memory_in_use, unsanitized

MB = 2**20
pytestmark = [linux_only, unsanitized]


def calls(channels, rank, data_format):
    """Each kind of call on `x`, and how many activations it may hold beside its results."""
    draw, ones, kernel = Draw(random.Random(0), dtype=np.float32), np.ones(channels), [3] * rank
    unit, options = draw.unit(channels, channels, kernel, padding=1), {"data_format": data_format}
    yield "Conv", ndnn.Conv(unit.weight, padding=1, **options), 0
    for name, *arguments, extra in [
        ("conv", unit.weight, {"stride": 2}),
        ("conv", unit.weight[:, :1], {"groups": channels, "dilation": 2, "padding": 2}),
        ("conv", draw.weight(channels, channels, [1] * rank), {}),
        ("conv", unit.weight, {"padding": 1, "padding_mode": "reflect", "activation": "gelu"}),
        ("conv_transpose", unit.weight[:, :1], {"stride": 2, "activation": "silu"}),
        ("affine_channel", ones, {}),
        ("group_norm", 1, {}),
        ("resize", 7, {}),
        ("instance_norm", {}),
        ("batch_norm_training", ones, ones, {}),
        ("max_pool", 3, 1, 1, {"return_indices": True}),
        ("avg_pool", 3, 2, {}),
        ("adaptive_max_pool", 7, {}),
        ("adaptive_avg_pool", 1, {}),
    ]:
        yield name, lambda x: getattr(ndnn, name)(x, *arguments, **extra, **options), 0  # noqa: B023 (called at once)
    yield "softmax", ndnn.softmax, 0
    yield "layer_norm", lambda x: ndnn.layer_norm(x, axis=1), 0
    weight = np.ones((channels + 4, 20), np.float32)
    yield "fc", lambda x: ndnn.fc(x.reshape(-1, channels), weight, padding_weights=True), 0
    yield "ResNetBasicBlock", ndnn.ResNetBasicBlock(unit, unit, unit, **options), 2


def working_memory(data_format, shape, dtype):
    """The most that any call holds, on one thread. Scratch that is kept from earlier calls counts."""
    ndnn.set_num_threads(1)
    x, results, found = np.ones(shape, dtype), [], []
    tracemalloc.start()
    for name, call, activations in calls(shape[data_format.index("C")], len(shape) - 2, data_format):
        tracemalloc.reset_peak()
        map_arrays(results.append, call(x))  # kept, or their memory would be recycled
        allowed = sum(array.nbytes for array in results) + activations * x.nbytes
        found.append((tracemalloc.get_traced_memory()[1] - allowed, name))
    return max(found)


@pytest.mark.parametrize(
    ("data_format", "shape", "dtype"),
    [
        ("NCHW", (1, 16, 256, 256), np.float32),
        ("NCHW", (10, 16, 256, 256), np.float32),
        ("NCHW", (1, 16, 810, 810), np.float16),
        ("NHWC", (1, 4, 164_000, 16), np.float32),
        ("NHWC", (1, 1500, 1500, 3), np.float16),
        ("NCL", (1, 1, 10_000_000), np.float32),
        ("NCDHW", (1, 2, 4, 1100, 1100), np.float32),
        ("NDHWC", (1, 40, 64, 64, 16), np.float64),
    ],
    ids=str,
)
def test_working_memory_is_bounded(data_format, shape, dtype):
    size, name = in_fresh_process(working_memory, data_format, shape, dtype)
    print(f"{size / MB:.1f} MB in {name}")
    assert size <= 16 * MB, name


def memory_of_a_huge_group(data_format):
    ndnn.set_num_threads(1)
    x = np.ones((2, 40_000, 64) if data_format == "NCL" else (2, 64, 40_000), np.float32)
    tracemalloc.start()
    ndnn.group_norm(x, 1, data_format=data_format, out=x)
    return tracemalloc.get_traced_memory()[1]


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
def test_a_huge_group_of_channels_keeps_the_bound(data_format):
    assert in_fresh_process(memory_of_a_huge_group, data_format) <= 16 * MB


@pytest.mark.parametrize("function", [partial(ndnn.activate, activation="relu"), ndnn.instance_norm, ndnn.softmax])
def test_a_view_is_copied_straight_into_the_result(function):
    x = np.ones((2, 100, 100, 64), np.float32).transpose(0, 3, 1, 2)
    function(x)
    tracemalloc.start()
    function(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert x.nbytes <= peak < 1.5 * x.nbytes


def memory_of_large_weights():
    ndnn.set_num_threads(1)
    x, weight = np.ones((40, 3000), np.float32), np.ones((3004, 3004), np.float32)
    tracemalloc.start()
    for rows in (x[:1], x):
        for each in (weight, weight.T):
            ndnn.fc(rows, each, padding_weights=True)
    return tracemalloc.get_traced_memory()[1]


def test_padded_and_transposed_weights_are_read_in_place():
    assert in_fresh_process(memory_of_large_weights) <= 16 * MB


def growth_over_shapes_and_threads():
    layer = ndnn.Conv(np.ones((16, 16, 3, 3)), padding=1)
    large = np.ones((1, 16, 64, 64), np.float32)

    def work(heights):
        for height in heights:
            for width in range(2, 52):
                ndnn.instance_norm(ndnn.max_pool(layer(np.ones((1, 16, height, width), np.float32)), 2))
            for _ in range(5):
                thread = threading.Thread(target=layer, args=[large])
                thread.start()
                thread.join()
        return memory_in_use()[1]

    before = work(range(53, 41, -1))
    return work(range(41, 1, -1)) - before


def test_memory_stays_flat_over_thousands_of_shapes_and_short_lived_threads():
    assert in_fresh_process(growth_over_shapes_and_threads) < 4 * MB


def page_faults_of_later_steps():
    """Each step holds many results of several sizes and then frees them, as training does."""
    x = np.ones(MB, np.float32)

    def step():
        return sum(map(len, [ndnn.activate(x[: MB >> index % 6], "relu") for index in range(40)]))

    step()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_a_repeated_step_needs_no_fresh_pages():
    assert in_fresh_process(page_faults_of_later_steps) < 500


def resident_after_dropping(count, size):
    x = np.ones(size // 4, np.float32)
    np.ones(30 * MB, np.uint8)  # once this is freed, glibc serves all smaller blocks from its heap
    ndnn.activate(x, "relu")
    before = memory_in_use()[1]
    results = [ndnn.activate(x, "relu") for _ in range(count)]
    for index in range(count):
        results[index] = None
    return memory_in_use()[1] - before


@pytest.mark.parametrize(("count", "size"), [(400, 3 * MB), (30, 20 * MB), (2400, MB // 4)])
def test_at_most_256_mb_of_freed_results_stay_resident(count, size):
    assert in_fresh_process(resident_after_dropping, count, size) <= 256 * MB + 16 * MB  # the last, for edges


def run_out_of_memory():
    """Leave less and less room, so that results, copies, packed weights and scratch each fail to allocate in turn."""
    x, weight, failures = np.ones((1, 128, 64, 64), np.float32), np.ones((128, 128, 3, 3), np.float32), 0
    layer = ndnn.Conv(weight)
    ndnn.instance_norm(
        ndnn.max_pool(ndnn.conv(x, weight[:1, :, :1, :1]).repeat(128, 1), 2)
    )  # loads code, starts threads
    for headroom in range(0, 32 * MB, MB // 2):
        cap_memory(headroom)
        try:
            y = ndnn.max_pool(ndnn.conv(x[..., ::-1], weight, residual=layer(x)), 2)
        except MemoryError:
            failures += 1
        else:
            cap_memory(1000 * MB)
            assert_close(y, np.full(y.shape, 2 * 128 * 9))
            return failures


def test_a_failed_allocation_is_a_memory_error_and_does_no_harm():
    assert in_fresh_process(run_out_of_memory) > 0


def test_a_large_result_is_an_ordinary_array():
    for length in (10, 10**4, 10**5, 10**7):
        y = ndnn.affine_channel(np.ones((1, 1, length), np.float32), [2])
        assert y.flags.owndata
        y.setflags(write=False)
        y.setflags(write=True)
        y.resize(2 * length, refcheck=False)
        assert (y == np.repeat([2, 0], length)).all()


def packed_over_weight(kernel, stride, dtype):
    """What a layer comes to hold, and whether its bits are then those of a new one."""
    draw = Draw(random.Random(0), dtype=dtype)
    weight = draw.array((96, 96, *kernel))
    sizes = [(1, 1), (2, 3), (4, 4), (7, 7), (7, 13), (13, 7), (14, 14), (3, 40), (40, 3), (30, 1), (40, 50)]
    inputs = [draw.array((batch, 96, *size)) for batch in (1, 4) for size in sizes]
    fresh = [ndnn.Conv(weight, stride=stride, padding="same")(x) for x in inputs]
    layer = ndnn.Conv(weight, stride=stride, padding="same")
    tracemalloc.start()
    same = all((layer(x) == y).all() for x, y in zip(inputs[::-1], fresh[::-1], strict=True))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held / weight.nbytes, same


@pytest.mark.parametrize(
    ("kernel", "stride", "dtype"),
    [((3, 3), 1, "f4"), ((3, 3), 2, "f4"), ((3, 3), 1, "f8"), ((5, 5), 1, "f4"), ((3, 1), 1, "f4"), ((7, 3), 2, "f4")],
    ids=str,
)
def test_a_layer_packs_at_most_six_times_its_weight_whatever_shapes_came_before(kernel, stride, dtype):
    ratio, same_bits = packed_over_weight(kernel, stride, dtype)
    assert 0 < ratio <= 6.1  # the rest is Python's own objects
    assert same_bits
