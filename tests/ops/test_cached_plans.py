"""Cached plans are bounded in bytes, whoever holds them."""

import gc
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest

import ndnn
from ndnn._core.arrays import check_input
from ndnn._core.options import forget_plans

MB = 2**20
BOUND = 64 * MB  # in docs/accuracy.md


@pytest.fixture
def weigh_down(device):
    """Gives every later kernel a table of some size. It returns a list, of a weak reference to each table."""
    planners = check_input(device.put(np.ones(1)))[0].planners

    def start(size):
        tables = []

        def with_table(planner):
            def plan(*arguments):
                kernel, table = planner(*arguments), np.empty(size, np.uint8)
                tables.append(weakref.ref(table))
                return lambda *arrays, view=table[1:]: kernel(*arrays)

            return plan

        planners.update({kind: with_table(planner) for kind, planner in planners.items()})
        return tables

    forget_plans()
    with mock.patch.dict(planners):
        yield start
    forget_plans()


def count_alive(references):
    return sum(reference() is not None for reference in references)


@pytest.mark.parametrize("holder", ["function", "layers", "gradient"])
def test_large_plans_are_dropped(device, weigh_down, holder):
    size, weight = 8 * MB, np.ones((1, 1, 2), np.float32)
    tables, layers = weigh_down(size), []
    for length in range(2, 32):
        x = np.ones((1, 1, length), np.float32)
        for _ in range(2):
            if holder == "function":
                assert (device.conv(x, weight) == 2).all()
            elif holder == "layers":
                layers.append(ndnn.Conv(weight))
                assert (device.call(layers[-1], x) == 2).all()
            else:  # its kernels are planned when they are first needed
                assert (device.call(ndnn.grad.conv, x[..., 1:].copy(), x, weight).weight == length - 1).all()
        assert count_alive(tables) * size <= BOUND + 2 * size
    assert len(tables) >= 30


def test_a_plan_over_the_bound_is_not_made_at_each_call(device, weigh_down):
    tables = weigh_down(2 * BOUND)
    for _ in range(5):
        assert device.activate(np.ones(3, np.float32), "relu").sum() == 3
    assert len(tables) == 1


def test_a_layer_whose_plan_was_dropped_gives_the_same_bits(device, draw):
    layer, x = ndnn.Conv(draw.weight(4, 4, (3, 3))), draw.array((1, 4, 8, 8))
    before = [device.call(layer, x) for _ in range(2)]
    forget_plans()
    np.testing.assert_array_equal([device.call(layer, x) for _ in range(2)], before)


def long_filter():
    layer = ndnn.Conv(np.ones((1, 64, 4000), np.float32))
    return lambda index: layer(np.ones((1, 64, 4020 + index), np.float32))


def inverse_stft():
    layer = ndnn.ConvTranspose(np.ones((1026, 1, 1024), np.float32), stride=256)
    return lambda index: layer(np.ones((1, 1026, 30 + index), np.float32))


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize(("make_call", "lengths"), [(long_filter, 60), (inverse_stft, 13)])
def test_long_filters_on_ever_new_lengths_keep_the_bound(device, make_call, lengths):
    call = make_call()
    call(lengths)  # packs the weights, and makes the scratch
    tracemalloc.start()
    for index in range(lengths):
        call(index)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held <= 1.5 * BOUND  # the rest is for the last plan, and for recycled results
