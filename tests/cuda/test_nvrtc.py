"""The kernels that everyday calls choose on a large GPU compile with NVRTC, which needs no GPU."""

import functools
import importlib
import re
import sys
from unittest import mock

import numpy as np
import pytest

import ndnn
from accuracy import FLOATS
from emulator import emulated
from planning import planned_for

nvrtc = pytest.importorskip("cupy.cuda", reason="needs CuPy and NVRTC: make test-cuda").nvrtc

LAST = {"data_format": "NHWC"}


def norms(new):
    for shape, options in [((8, 64, 56, 56), {}), ((8, 64, 7, 7), {}), ((8, 256, 256, 64), LAST)]:
        ndnn.affine_channel(new(*shape), new(64), **options)
        ndnn.instance_norm(new(*shape), **options)
    for shape in [(8, 33, 33, 5), (64, 28, 28, 256)]:
        ndnn.instance_norm(new(*shape), **LAST)
    for x in new(8, 64, 128, 128), new(8, 64, 171, 171), new(1, 3, 1024, 1024):
        ndnn.instance_norm(x)
    for x in new(8, 64, 55, 55), new(16, 64, 56, 56), new(900, 64):
        ndnn.batch_norm_training(x, new(64), new(64), residual=x)
    unit = ndnn.ConvBN(new(2, 2, 1), scale=None, bias=None, mean=new(2), var=new(2))
    ndnn.resnet_basic_block(new(1, 2, 1), unit, unit)


def norm_gradients(new):
    for x, options in [(new(8, 64, 56, 56), {}), (new(8, 64, 55, 55), {}), (new(8, 56, 56, 64), LAST)]:
        ndnn.grad.group_norm(x, x, 8, new(64), **options)
    for x, options in [(new(8, 64, 55, 55), {}), (new(8, 56, 56, 64), LAST)]:
        ndnn.grad.prelu(ndnn.prelu(x, new(64), **options), x, new(64), **options)


def pooling(new):
    for x, options in [(new(8, 64, 56, 56), {}), (new(8, 56, 56, 64), LAST)]:
        ndnn.max_pool(x, 3, 2, 1, **options)
        ndnn.max_pool(x, 3, 2, 1, return_indices=True, **options)
        ndnn.max_pool(x, 13, 1, 6, **options)
        ndnn.avg_pool(x, 3, 1, 1, **options)
        ndnn.adaptive_avg_pool(x, 1, **options)
    ndnn.adaptive_max_pool(new(1, 1024, 1024, 8), 1, return_indices=True, **LAST)
    ndnn.adaptive_avg_pool(new(1, 2, 1024, 1024), 1)
    ndnn.avg_pool(new(1, 1, 2**20), 10_001, 1, data_format="NCL")
    ndnn.max_pool(new(1, 1, 1024, 1024), 201, 1)


def lines(new):
    for x in new(4096, 768), new(64, 50_257), new(8, 96, 56, 56):
        ndnn.softmax(x, 1)
        ndnn.grad.layer_norm(x, x, new(x.shape[1]), axis=1)
    ndnn.rms_norm(new(4096, 768), new(768))


def attention(new):
    long, short, cache = new(2, 1024, 8, 128), new(500, 12, 64), new(8, 4096, 4, 128)
    ndnn.grad.attention(long, long, long, long, causal=True, mask=new(1024))
    ndnn.attention(short, short, short, lengths=[100, 400])
    ndnn.attention(new(8, 1, 16, 128), cache, cache)
    ndnn.attention(new(2**11, 1, 16, 64), *[new(2**11, 2**10, 16, 64)] * 2)  # 64-bit indices


def gathers(new):
    for x, options in [(new(8, 64, 56, 56), {}), (new(8, 56, 56, 64), LAST)]:
        ndnn.resize(x, 112, mode="nearest", **options)
        for size in (112, 448):
            ndnn.grad.resize(ndnn.resize(x, size, **options), x, size, **options)
        for size in (20, 112):
            ndnn.resize(x, size, mode="cubic", antialias=True, **options)
        for window in [(3, 2, 1), (13, 1, 6)]:
            result = ndnn.max_pool(x, *window, return_indices=True, **options)
            ndnn.grad.max_pool(result[0], x, *window, result=result, **options)


def fc(new):
    ndnn.fc(new(1, 512), new(512, 1000))
    ndnn.fc(new(512, 2).T, new(512, 1000))
    ndnn.fc(new(1024, 1024), new(1024, 1024), activation="relu")


def direct(new):
    ndnn.conv(new(8, 56, 56, 144), new(144, 1, 7, 7), groups=144, **LAST)
    ndnn.conv(new(8, 144, 56, 56), new(144, 1, 3, 3), stride=2, groups=144)
    ndnn.conv(new(8, 1, 512, 512), new(4, 1, 5, 5))


def gemm(new):
    from ndnn._cuda.conv import gemm as conv_gemm

    ndnn.conv(new(1, 7, 7, 512), new(512, 512, 3, 3), stride=2, **LAST)
    dtype = new(1).dtype
    for index, box in enumerate(conv_gemm.BOXES[dtype]):
        with mock.patch.dict(conv_gemm.BOXES, {dtype: [box]}):
            ndnn.conv(new(64 + index, 28, 28, 128), new(128, 128, 3, 5), padding=1, **LAST)
            ndnn.conv(new(64 + index, 128, 55, 55), new(128, 128, 3, 3), stride=2)
    ndnn.conv(new(8, 32, 16, 32, 32), new(32, 32, 3, 3, 3), padding=1)


def winograd(new):
    ndnn.conv(new(64, 28, 28, 256), new(256, 256, 3, 3), padding=1, **LAST)
    ndnn.conv(new(64, 256, 28, 28), new(256, 256, 3, 3), padding=1)
    weight_gradient(new, (64, 256, 28, 28), (256, 256, 3, 3), padding=1)


def repeats_and_phases(new):
    """Padding that repeats x, and results that fill part of y, in the kernels with the fewest registers to spare."""
    from ndnn._cuda.conv import gemm as conv_gemm

    reflect, dtype = {"padding": 1, "padding_mode": "reflect"}, new(1).dtype
    ndnn.conv(new(8, 56, 56, 144), new(144, 1, 7, 7), groups=144, **reflect, **LAST)
    ndnn.conv(new(64, 256, 28, 28), new(256, 256, 3, 3), **reflect)
    ndnn.conv(new(8, 32, 16, 32, 32), new(32, 32, 3, 3, 3), **reflect)
    ndnn.grad.conv(new(8, 1, 64, 64), new(8, 1, 64, 64), new(1, 1, 3, 3), **reflect, wrt="x")
    ndnn.conv_transpose(new(1, 512, 4, 4), new(512, 256, 4, 4), stride=2)
    ndnn.conv_transpose(new(1, 1026, 130), new(1026, 1, 1024), stride=256)
    largest = max(conv_gemm.BOXES[dtype], key=lambda box: box.rows * box.columns)
    with mock.patch.dict(conv_gemm.BOXES, {dtype: [largest]}):
        ndnn.conv(new(64, 128, 55, 55), new(128, 128, 3, 3), stride=2, **reflect)
        ndnn.conv_transpose(new(64, 128, 28, 28), new(128, 128, 4, 4), stride=2)


def weight_gradient(new, shape, weight_shape, **options):
    x, weight = new(*shape), new(*weight_shape)
    with mock.patch("ndnn._cuda.runtime.launch.Launch.__call__"):  # only the result's shape is wanted
        dy = ndnn.conv(x, weight, **options)
    ndnn.grad.conv(dy, x, weight, **options, wrt="weight")


def weight_gradients(new):
    from ndnn._cuda.conv.weight_gradient.gemm import BOXES

    dtype = new(1).dtype
    weight_gradient(new, (8, 56, 56, 144), (144, 1, 7, 7), groups=144, **LAST)
    weight_gradient(new, (8, 56, 56, 144), (144, 1, 3, 3), groups=144, stride=2, **LAST)
    weight_gradient(new, (8, 1, 512, 512), (4, 1, 3, 3), padding=1, padding_mode="wrap")
    weight_gradient(new, (2**12, 64, 96, 96), (128, 64, 3, 3), stride=2)  # 64-bit indices
    for index, box in enumerate(BOXES[dtype]):
        with mock.patch.dict(BOXES, {dtype: [box]}):
            weight_gradient(new, (64 + index, 28, 28, 128), (128, 128, 3, 3), stride=2, **LAST)
    with mock.patch.dict(BOXES, {dtype: [box]}):
        weight_gradient(new, (8, 32, 16, 32, 32), (32, 32, 3, 3, 3), padding=1, padding_mode="reflect")


def activations(new):
    """The variant for any activation, of the kernels that have the fewest registers to spare."""
    from ndnn._cuda.conv import gemm as conv_gemm

    gelu, dtype = {"activation": "gelu"}, new(1).dtype
    for activation in ("relu", "gelu"):
        ndnn.activate(new(1001), activation)
        ndnn.grad.activate(new(1001), new(1001), activation)
    ndnn.fc(new(1, 512), new(512, 1000), **gelu)
    ndnn.fc(new(1024, 1024), new(1024, 1024), **gelu)
    for x, options in [(new(8, 64, 128, 128), {}), (new(8, 64, 171, 171), {}), (new(64, 28, 28, 256), LAST)]:
        ndnn.instance_norm(x, residual=x, **gelu, **options)
    ndnn.affine_channel(new(8, 56, 56, 64), new(8, 64), **gelu, **LAST)
    ndnn.conv(new(8, 56, 56, 144), new(144, 1, 7, 7), groups=144, **gelu, **LAST)
    ndnn.conv(new(64, 28, 28, 256), new(256, 256, 3, 3), padding=1, **gelu, **LAST)
    ndnn.conv_transpose(new(1, 1026, 130), new(1026, 1, 1024), stride=256)
    largest = max(conv_gemm.BOXES[dtype], key=lambda box: box.rows * box.columns)
    with mock.patch.dict(conv_gemm.BOXES, {dtype: [largest]}):
        ndnn.conv(new(64, 128, 55, 55), new(128, 128, 3, 3), stride=2, **gelu)


def huge(new):
    """Over 2**31 elements, for 64-bit indices."""
    x = new(2**12, 64, 96, 96)
    ndnn.instance_norm(x)
    ndnn.max_pool(x, 3, 2)
    ndnn.adaptive_avg_pool(x, 7)
    ndnn.resize(x, 64)
    ndnn.conv(x, new(64, 1, 3, 3), groups=64)
    ndnn.conv(x, new(128, 64, 3, 3), stride=2)


FAMILIES = {
    norms: {"affine", "standardize", "partial_moments", "merge_moments", "fold_norm"},
    norm_gradients: {"partial_moments", "partial_sums", "merge_sums", "group_sums", "input_gradient"},
    pooling: {"pool_tiles", "pool_teams", "merge_pooled", "pyramid_level", "pool_axis"},
    lines: {"softmax", "layer_norm", "parameter_sums"},
    attention: {"attention", "merge_attention", "attention_dy_dot_y", "attention_gradient"},
    gathers: {"gather_few", "gather_teams"},
    fc: {"dot_products", "finish"},
    direct: {"conv_direct", "repack"},
    gemm: {"conv_gemm", "repack", "finish"},
    winograd: {"judge_weight", "winograd_weight", "winograd_input", "conv_gemm", "winograd_output"}
    | {"winograd_x", "winograd_dy", "weight_gradient_gemm", "winograd_taps", "judge_taps"},
    repeats_and_phases: {"conv_direct", "conv_gemm", "finish", "fold_padding", "gather_windows"},
    weight_gradients: {"weight_gradient_direct", "weight_gradient_gemm", "add_splits"},
    activations: {"activate", "dot_products", "finish", "standardize", "affine", "conv_direct", "conv_gemm"},
    huge: {"gather_few", "pool_tiles", "pool_teams", "conv_direct", "conv_gemm"},
}


@functools.cache
def kernels_of(family, dtype):
    with emulated(run=False) as cupy, planned_for(132) as kernels:
        family(lambda *shape: cupy.ndarray(shape, dtype))
        return list(dict.fromkeys(kernels))


@functools.cache
def options_of_cupy(options, architecture):
    """What CuPy passes to NVRTC for a RawKernel with these options. All that is stood in for is the GPU's model."""
    from cupy._core.core import compile_with_cache
    from cupy.cuda import compiler

    with (
        mock.patch.object(compiler, "_get_arch", return_value=architecture.removeprefix("sm_")),
        mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", return_value=(f"-arch={architecture}", "cubin")),
        mock.patch.object(compiler, "_preprocess", return_value=""),  # it only makes the key of CuPy's cache
        mock.patch.object(nvrtc, "compileProgram", side_effect=InterruptedError) as compile_program,
        pytest.raises(InterruptedError),
    ):
        compile_with_cache("", options, prepend_cupy_headers=False)
    return compile_program.call_args.args[1]


def test_cupy_flushes_denormals_as_the_emulator_does():
    assert {"--std=c++17", "-arch=sm_75", "-ftz=true"} <= set(options_of_cupy(("--std=c++17",), "sm_75"))


@functools.cache
def compiled(kernel, architecture):
    """The PTX, and the assembler's report."""
    program = nvrtc.createProgram(kernel.code, f"{kernel.name}.cu", (), ())
    try:
        nvrtc.compileProgram(program, [*options_of_cupy(tuple(kernel.options), architecture), "--ptxas-options=-v"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program), pytrace=False)
    else:
        return nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize(
    ("family", "dtype", "architecture"),
    [
        (family, dtype, architecture)
        for family in FAMILIES
        for dtype in ([np.float32] if family is winograd else FLOATS)
        # sm_80 gets the same source as sm_90, and only the products have PTX that it could refuse.
        for architecture in ["sm_75", "sm_90"] + ["sm_80"] * (family in (gemm, weight_gradients))
    ],
)
def test_kernels_compile(family, dtype, architecture):
    kernels = kernels_of(family, dtype)
    assert {kernel.name for kernel in kernels} >= FAMILIES[family]
    for kernel in kernels:
        ptx, report = compiled(kernel, architecture)
        assert not re.search(r"\b(atom|red)\.|\b(div|rem)\.[us]64|tf32", ptx)
        assert ("mma.sync" in ptx) == (dtype is np.float16 and kernel.name.endswith("_gemm"))
        if family is pooling and dtype is np.float32 and "#define AVERAGE 1" not in kernel.code:
            assert ".ftz" not in ptx, "a maximum must keep denormals"
        if family is attention and dtype is not np.float64:
            assert set(re.findall(r"\b(\w+)[.\w]*\.f64", ptx)) <= {"ld", "cvt", "param"}, "only the scale is a float64"
        if architecture == "sm_90":
            constants = re.findall(r"#define (\w+ \d+)", kernel.code)
            assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}, constants


def test_all_activations_take_two_kernels():
    with emulated(run=False) as cupy, planned_for(132) as kernels:
        for activation in (None, "relu", "relu6", "gelu", "leaky_relu", ("leaky_relu", 0.5)):
            ndnn.activate(cupy.ndarray((9,), np.float32), activation)
    assert kernels[0] is kernels[1]
    assert len(set(kernels[2:])) == 1


def integer_pooling(new):
    for x, options in [(new(8, 3, 224, 224), {}), (new(8, 56, 56, 64), LAST)]:
        ndnn.max_pool(x, 3, 2, 1, return_indices=True, **options)
        ndnn.avg_pool(x, 2, **options)
        ndnn.resize(x, 30, mode="nearest", **options)
        ndnn.resize(x, 10, antialias=True, **options)
        ndnn.adaptive_avg_pool(x, 1, **options)
    ndnn.max_pool(new(1, 1, 1024, 1024), 201, 1)


@pytest.mark.parametrize("dtype", [np.bool_, np.int16])
def test_pooling_and_resizing_of_integers_compile(dtype):
    kernels = kernels_of(integer_pooling, dtype)
    assert {kernel.name for kernel in kernels} >= {"pool_tiles", "pool_teams", "pyramid_level", "pool_axis"}
    for kernel in kernels:
        assert " 0 bytes spill stores" in compiled(kernel, "sm_90")[1]


def optimiser(new):
    for size in (1001, 2**31):
        ndnn.adamw_step(*(new(size) for _ in range(4)), step=1, rate=0.1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_optimiser_compiles(dtype):
    kernels = kernels_of(optimiser, dtype)
    assert [kernel.name for kernel in kernels] == ["adamw", "adamw"]
    for kernel in kernels:
        assert " 0 bytes spill stores" in compiled(kernel, "sm_90")[1]


def test_cupy_has_what_the_emulator_stands_in_for():
    real = {name: importlib.import_module(name) for name in ("cupy", "cupy.cuda", "cupy.cuda.runtime")}
    with emulated():
        names = [(module, name) for module in real for name in vars(sys.modules[module]) if name[0] != "_"]
    # Loading `cublas` takes a library that compiling does not.
    assert [pair for pair in names if pair[1] != "cublas" and not hasattr(real[pair[0]], pair[1])] == []
