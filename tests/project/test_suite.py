"""The suite's own tools leave nothing out, and can fail."""

import collections
import ctypes
import inspect

import numpy as np
import pytest

import ndnn
import reference
from cases import GENERATORS, Case
from ndnn._core import arrays

NOT_OPERATORS = {"get_num_threads", "set_num_threads", "pad_weights"}
IN_PLACE = {"adamw_step"}  # it returns nothing, so tests/ops/test_adamw.py draws its calls


def public_functions(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_functions(value, f"{prefix}{name}.")
        elif callable(value) and not inspect.isclass(value):
            yield prefix + name


def test_every_public_function_has_generated_cases():
    assert set(public_functions(ndnn)) - NOT_OPERATORS - IN_PLACE == set(GENERATORS)


@pytest.mark.parametrize("activation", ["selu", "", "ReLU", True, ("celu", 1.0)])
def test_the_reference_refuses_an_unknown_activation(activation):
    with pytest.raises(reference.Refused, match="no activation"):
        reference.fc(np.ones(1), np.ones((1, 1)), activation=activation)


def test_only_a_fused_activation_s_result_is_bounded_by_its_input():
    x = np.float32([[[-1000, 1]]])

    def verify(name, error, **arguments):
        case = Case(name, {"x": x, **arguments})
        case.verify((case.expected() + error).astype(np.float32), magnitude=0.0)

    verify("affine_channel", 0.009, scale=[1], activation="tanh")
    for name, error, arguments in [
        ("affine_channel", 0.011, {"scale": [1], "activation": "tanh"}),
        ("affine_channel", 2e-5, {"scale": [1], "activation": "relu"}),
        ("activate", 2e-5, {"activation": "tanh"}),
    ]:
        with pytest.raises(AssertionError, match="an error of"):
            verify(name, error, **arguments)


def test_statistics_keep_their_own_bound_beside_a_fused_activation():
    options = {"scale": [1000], "activation": "tanh", "return_stats": True}
    case = Case("instance_norm", {"x": np.array([[[[0.0, 2.0]]]]), **options})
    y, stats = case.expected()
    case.verify((y + 1e-10, stats))
    stats.mean += 1e-10
    with pytest.raises(AssertionError, match="an error of"):
        case.verify((y, stats))


@pytest.mark.parametrize(("place", "side"), [(-1, "before"), (6, "after"), (1000, "after")])
@pytest.mark.parametrize("allocate", ["empty", "dense"])
def test_a_write_outside_any_array_of_a_call_is_seen(cpu, allocate, place, side):
    def overrun(x):
        array = arrays.CPU.empty(x.shape, x.dtype) if allocate == "empty" else arrays.CPU.dense(x[::-1], x.dtype)
        ctypes.c_float.from_address(array.ctypes.data + place * array.itemsize).value = 1
        return x

    with pytest.raises(AssertionError, match=f"written {side} an array of float32"):
        cpu.call(overrun, np.ones(6, np.float32))


def edges_of_axes(case):
    """For each axis of a convolution, the names of the edges that it has."""
    arguments = case.arguments
    sizes, kernel = (
        reference.standard(arguments["x"], arguments["data_format"])[0].shape[2:],
        arguments["weight"].shape[2:],
    )
    strides = reference.per_axis(arguments["stride"], len(sizes))
    axes = reference.windows(sizes, kernel, strides, arguments["padding"], arguments["dilation"])
    for size, taps, stride, (windows, (before, after)) in zip(sizes, kernel, strides, axes, strict=True):
        positions = np.array(windows)
        edges = {
            "a length of 1": size == 1,
            "a kernel of the stride": taps == stride > 1,
            "a kernel of the input": taps == size > 1,
            "a stride past the input": stride > size,
            "one-sided padding": (before == 0) != (after == 0),
            "a tap that meets only padding": ((positions < 0) | (positions >= size)).all(axis=0).any(),
        }
        yield [name for name, holds in edges.items() if holds]


def test_generated_convolutions_often_have_each_edge(draw):
    axes = [edges for _ in range(300) for edges in edges_of_axes(draw.case("conv"))]
    counts = collections.Counter(name for edges in axes for name in edges)
    assert len(counts) == 6
    assert min(counts.values()) > len(axes) / 30
    assert sum(len(edges) >= 3 for edges in axes) > len(axes) / 20
