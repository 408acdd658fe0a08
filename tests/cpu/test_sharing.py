"""With many threads, products are cut into more tasks. That changes no bit."""

import random
from contextlib import nullcontext

import numpy as np
import pytest

import ndnn
from backends import map_arrays
from cases import Draw
from ndnn._core.epilogue import PLAIN
from ndnn._core.geometry import three_axes, window_axis
from ndnn._core.problems import ConvProblem, WeightGradientProblem
from ndnn._core.types import FLOAT32
from ndnn._cpu.conv import choice, weight_gradient
from ndnn._cpu.device import CpuDevice
from rounding import always_rounding

THREADS = 1, 5, 24


@pytest.fixture
def seeds(request):
    start = 1000 * request.config.getoption("seed")
    return range(start, start + max(round(30 * request.config.getoption("effort")), 1))


def assert_same_bits(set_threads, call, description):
    results = []
    for threads in THREADS:
        set_threads(threads)
        results.append([])
        map_arrays(lambda array: results[-1].append(array.tobytes()), call())
    assert [result == results[0] for result in results] == [True] * len(THREADS), description


def draw_convolution(draw, transposed):
    """Of the sizes in a network, where there are few boxes."""
    channels, outputs = draw.pick(3, 16, 40, 64, 130), draw.pick(8, 16, 48, 64, 100, 192)
    groups, kernel = draw.pick(1, 1, 1, 1, channels), draw.pick(1, 2, 3, 3, 3, 5)
    outputs = outputs if groups == 1 else channels
    sizes = {"N": draw.pick(1, 1, 3), "C": channels, "H": draw.pick(5, 7, 14, 23), "W": draw.pick(6, 14, 29)}
    data_format = draw.pick("NCHW", "NHWC")
    x = draw.array(tuple(sizes[name] for name in data_format))
    if draw.flag():
        x.flat[x.size // 2] = 1e3  # which Winograd's guard finds
    sides = (channels, outputs // groups) if transposed else (outputs, channels // groups)
    arguments = {"weight": draw.array((*sides, kernel, kernel), 0.1), "bias": draw.array(outputs), "groups": groups}
    arguments |= {"stride": draw.pick(1, 1, 2), "padding": kernel // 2, "data_format": data_format}
    return x, arguments | {"activation": draw.pick(None, "relu", "silu")}


@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize(("name", "layer"), [("conv", "Conv"), ("conv_transpose", "ConvTranspose")])
def test_convolutions_and_their_gradients(cpu, seeds, set_threads, name, layer, precision):
    with always_rounding() if precision == "fast" else nullcontext():
        for seed in seeds:
            draw = Draw(random.Random(seed), dtype=(np.float32, np.float32, np.float16, np.float64)[seed % 4])
            x, arguments = draw_convolution(draw, transposed=name == "conv_transpose")
            arguments["precision"] = precision
            prepared = getattr(ndnn, layer)(**arguments)

            def call(x=x, arguments=arguments, prepared=prepared):
                y = getattr(ndnn, name)(x, **arguments)
                return y, prepared(x, residual=y), getattr(ndnn.grad, name)(y, x, **arguments)

            assert_same_bits(set_threads, call, f"seed {seed}")


@pytest.mark.parametrize(("size", "kernel"), [((75, 83), (41, 37)), ((43, 90), (40, 75)), ((1, 3000), (1, 2100))])
@pytest.mark.parametrize("padding", [0, "same"])
def test_long_filters_whose_tiles_skip_padding(cpu, draw, set_threads, size, kernel, padding):
    x, weight = draw.array((1, 1, *size)), draw.array((1, 1, *kernel))

    def call():
        y = ndnn.conv(x, weight, padding=padding)
        return y, ndnn.grad.conv(y, x, weight, padding=padding)

    assert_same_bits(set_threads, call, "")


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_fc_and_its_gradients(cpu, seeds, set_threads, precision):
    with always_rounding() if precision == "fast" else nullcontext():
        for seed in seeds:
            draw = Draw(random.Random(seed), dtype=(np.float32, np.float32, np.float16, np.float64)[seed % 4])
            rows, depth, columns = draw.pick(1, 3, 7, 16, 50, 130), draw.pick(96, 300, 1100), draw.pick(5, 70, 250, 640)
            x, weight = draw.array((rows, depth)), draw.array((depth, columns), 0.05)
            weight = np.asarray(weight, draw.pick(weight.dtype, np.float16), order=draw.pick("C", "F"))
            arguments = {"weight": weight, "bias": draw.array(columns), "activation": draw.pick(None, "relu", "gelu")}
            arguments["precision"] = precision
            prepared = ndnn.FC(**arguments)

            def call(x=x, arguments=arguments, prepared=prepared):
                y = ndnn.fc(x, **arguments)
                return y, prepared(x, residual=y), ndnn.grad.fc(y, x, **arguments)

            assert_same_bits(set_threads, call, f"seed {seed}")


@pytest.mark.parametrize(("batch", "channels", "side"), [(1, 256, 14), (1, 128, 28), (16, 128, 28), (64, 64, 8)])
def test_a_resnets_layers_have_a_task_for_most_of_16_threads(cpu, batch, channels, side):
    axes = three_axes([window_axis("weight", side, 3, 1, 1, (1, 1))] * 2)
    problem = ConvProblem(
        dtype=FLOAT32,
        batch=batch,
        in_channels=channels,
        out_channels=channels,
        groups=1,
        axes=axes,
        x_channels_last=True,
        y_channels_last=True,
        epilogue=PLAIN,
        prepared=True,
    )
    device = CpuDevice(cpu.name)
    gradient = weight_gradient.choose(device, WeightGradientProblem(conv=problem), may_refuse=True)
    for plan in choice.choose(device, problem), gradient:
        assert plan.for_threads(1) is plan
        assert plan.for_threads(16).tasks >= 12
