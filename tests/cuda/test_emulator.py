"""The emulator can fail: it catches the faults that a GPU would punish."""

import os
import platform
import sys
from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from emulator import EmulatorError, emulated
from planning import planned_for

ORDERS = [False, True]
UNSANITIZED = pytest.mark.skipif(
    "-fsanitize" in os.environ.get("CXXFLAGS", ""), reason="a sanitizer would stop the run"
)


def kernel(cupy, body, parameters="float* y"):
    return cupy.RawKernel(f'extern "C" __global__ void __launch_bounds__(64, 1) run({parameters}) {{ {body} }}', "run")


def convolution_error(reverse, right="", wrong=""):
    """Of the real kernel, with one piece of its source replaced."""
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((1, 8, 8, 16)), rng.standard_normal((64, 16, 3, 3))
    with emulated(reverse) as cupy, planned_for(1):
        source = sys.modules["ndnn._cuda.conv.gemm"].CONV_GEMM
        assert right in source
        with mock.patch("ndnn._cuda.conv.gemm.CONV_GEMM", source.replace(right, wrong, 1)):
            y = ndnn.conv(cupy.asarray(x), cupy.asarray(weight), data_format="NHWC").get()
    return np.abs(y - reference.conv(x, weight, data_format="NHWC")).max()


@pytest.mark.parametrize("reverse", ORDERS)
def test_an_untouched_kernel_is_right(reverse):
    assert convolution_error(reverse) < 1e-12


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("__syncthreads();  // this slab", "//"),
        ("__syncthreads();  // the bands", "//"),
        ("__syncwarp();", ""),
        ("await_copies<STAGES - 2>", "await_copies<STAGES - 1>"),
    ],
)
def test_a_removed_barrier_is_caught(right, wrong):
    assert not all(convolution_error(reverse, right, wrong) < 1 for reverse in ORDERS)


def test_each_order_exposes_its_own_race():
    def first_result(reverse):
        with emulated(reverse) as cupy:
            y = cupy.ndarray((64,), np.float32)
            kernel(cupy, "__shared__ float s; if (!threadIdx.x) s = 1; y[threadIdx.x] = s;")((1,), (64,), (y,))
            return y.get()

    assert (first_result(False) == 1).all()
    assert (first_result(True)[1:] != 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({1: 3}, "argument 1 of run is i8; the kernel takes i4"),
        ({2: 0.5}, "argument 2 of run is f8; the kernel takes f4"),
        ({0: np.float64}, r"argument 0 of run is f8\*; the kernel takes f4\*"),
        ({0: None}, "NoneType is not an argument"),
        ({3: 0}, "takes 3 arguments, not 4"),
    ],
)
def test_a_wrong_argument_is_caught(change, message):
    with emulated() as cupy:
        run = kernel(cupy, "*y = n * a;", "float* y, int n, float a")
        right = {0: cupy.ndarray((1,), np.float32), 1: np.int32(3), 2: np.float32(0.5)}
        run((1,), (1,), tuple(right.values()))
        assert right[0].get() == 1.5
        wrong = [cupy.ndarray((1,), value) if value is np.float64 else value for value in (right | change).values()]
        with pytest.raises(EmulatorError, match=message):
            run((1,), (1,), wrong)


@pytest.mark.parametrize(
    ("grid", "block"),
    [((2**31,), (1,)), ((1, 65536), (1,)), ((1, 1, 65536), (1,)), ((0,), (1,)), ((1,), (1025,)), ((1,), (64, 32))],
)
def test_an_oversized_launch_is_caught(grid, block):
    with emulated() as cupy, pytest.raises(EmulatorError, match="is launched with"):
        kernel(cupy, "")(grid, block, (0,))


@pytest.mark.parametrize(
    ("body", "threads", "message"),
    [
        ("", 128, "launch bounds"),
        ("if (threadIdx.x < 32) __syncthreads();", 64, "only part of a block"),
        ("if (threadIdx.x % 2) __syncwarp();", 64, "only part of a warp"),
        pytest.param("y[threadIdx.x + 1] = 0;", 64, "out of bounds", marks=UNSANITIZED),
        pytest.param("*(double*)(y + 1) = 0;", 1, "misaligned", marks=UNSANITIZED),
        pytest.param("__shared__ float s[13000]; s[int(*y)] = 1; *y = *s;", 1, "over 48 KB", marks=UNSANITIZED),
    ],
)
def test_a_faulty_kernel_is_caught(body, threads, message):
    with emulated() as cupy, pytest.raises(EmulatorError, match=message):
        kernel(cupy, body)((1,), (threads,), (cupy.ndarray((64,), np.float32),))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulator flushes denormals on x86-64 alone")
def test_denormals_are_flushed_inside_a_kernel_alone():
    with emulated() as cupy:
        y = cupy.asarray(np.float32([2e-38, 1e-40]))
        kernel(cupy, "y[0] /= 4, y[1] *= 1e10f;")((1,), (1,), (y,))
        assert not y.get().any()
    assert np.float32(2e-38) / np.float32(4) > 0


def test_an_array_of_another_device_is_caught():
    with emulated() as cupy:
        with cupy.cuda.Device(1):
            y = cupy.ndarray((1,), np.float32)
        with pytest.raises(EmulatorError, match="device 1 is used while device 0"):
            kernel(cupy, "")((1,), (1,), (y,))
