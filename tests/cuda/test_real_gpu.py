"""What the emulator cannot show: real streams, real libraries and large arrays."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import backends
import ndnn
import reference
from accuracy import FLOATS, assert_close
from workload import Chain, images

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not backends.has_gpu(), reason="needs CuPy and a real GPU")]

_SPIN = 'extern "C" __global__ void spin(long long cycles) { for (auto end = clock64() + cycles; clock64() < end;); }'


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    return torch


def stall(cupy):
    """Keep the current stream busy for a second or so."""
    cupy.RawKernel(_SPIN, "spin")((1,), (1,), (2 * 10**9,))


def test_a_chain_on_a_busy_stream_is_ordered_and_does_not_wait(cupy):
    chain, source = Chain(), cupy.asarray(images(32))
    expected = chain(source).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.zeros_like(source)
        chain(x)  # fills this stream's pool
        stream.synchronize()
        stall(cupy)
        x[...] = source
        y = chain(x)
        assert not stream.done
        np.testing.assert_array_equal(y.get(), expected)
    assert_close(expected, chain(images(32)), bound=1e-4)


def test_threads_share_a_new_layer_on_their_own_streams(cupy):
    chain = Chain()

    def run(_):
        with cupy.cuda.Stream(non_blocking=True):
            return chain(cupy.asarray(images(32))).get()

    with ThreadPoolExecutor(8) as threads:
        for y in threads.map(run, range(32)):
            assert_close(y, chain(images(32)), bound=1e-4)


def test_a_layer_may_be_dropped_while_another_stream_uses_it(cupy):
    chain, x = Chain(), cupy.asarray(images(32))
    expected = chain(x).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stall(cupy)
        y = chain(x)
    del chain
    litter = [cupy.full(2**power, np.nan, np.float32) for power in range(7, 17) for _ in range(8)]
    stream.synchronize()
    np.testing.assert_array_equal(y.get(), expected)
    del litter


def test_a_block_replays_from_a_graph(cupy):
    block, x = Chain().block, cupy.zeros((2, 8, 32, 32), np.float32)
    block(x).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        y = block(x)
        graph = stream.end_capture()
        x.set(images(32))
        graph.launch()
        assert_close(y.get(), block(images(32)), bound=2e-5)


def test_a_torch_tensor_is_read_in_place_and_kept_alive(cupy, torch):
    host = images(64)
    x = torch.from_numpy(host).cuda()
    assert ndnn._core.arrays.take_input(x)[1].data.ptr == x.data_ptr()
    ndnn.max_pool(x, 2).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stall(cupy)
        y = ndnn.max_pool(x, 2)
    del x
    litter = [torch.full(host.shape, torch.nan, device="cuda") for _ in range(4)]
    stream.synchronize()
    assert type(y) is cupy.ndarray
    np.testing.assert_array_equal(y.get(), ndnn.max_pool(host, 2))
    del litter


def test_torch_weights(cupy, torch):
    linear, x = torch.nn.Linear(512, 384).cuda(), torch.randn(100, 512, device="cuda")
    with pytest.raises(TypeError, match="detach"):
        ndnn.fc(x, linear.weight.T)
    arguments = x, linear.weight.detach().T, linear.bias.detach()
    assert_close(ndnn.fc(*arguments).get(), reference.fc(*(tensor.cpu().numpy() for tensor in arguments)))


def test_fc_is_true_float32_under_cupy_tf32():
    script = (
        "import cupy, ndnn; x = cupy.full((512, 512), 1 + 2**-16, 'f4');"
        "assert (ndnn.fc(x, cupy.eye(512, dtype='f4')) == x).all()"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"CUPY_TF32": "1"}, check=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("rows", "depth", "columns"), [(300, 5000, 257), (1, 4096, 4096), (8, 10**6, 8)])
def test_cublas_keeps_the_bound(cupy, rows, depth, columns, dtype):
    rng = np.random.default_rng(0)
    x, weight = rng.random((rows, depth)).astype(dtype), (rng.random((depth, columns)) / 16).astype(dtype)
    assert_close(ndnn.fc(cupy.asarray(x), cupy.asarray(weight)).get(), reference.fc(x, weight))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, weight: ndnn.max_pool(x, 5),
        lambda x, weight: ndnn.adaptive_avg_pool(x, 3),
        lambda x, weight: ndnn.instance_norm(x),
        lambda x, weight: ndnn.conv(x, weight, stride=3),
        lambda x, weight: ndnn.conv(x, weight[:, :1], stride=3, groups=32),
        lambda x, weight: ndnn.fc(x, weight.reshape(-1, 8)[:100]),
    ],
    ids=["max_pool", "adaptive_avg_pool", "instance_norm", "conv", "depthwise", "fc"],
)
def test_over_two_billion_elements(cupy, call):
    if cupy.cuda.Device().mem_info[0] < 20 * 2**30:
        pytest.skip("needs 20 GB of free GPU memory")
    x = cupy.empty((70, 32, 100, 100, 100), np.float16)
    for sample in x:
        sample[...] = cupy.random.standard_normal(sample.shape, np.float32)
    weight = cupy.random.standard_normal((32, 32, 3, 3, 3), np.float32).astype(np.float16)
    y = call(x, weight)
    for sample in (0, 67, 69):  # the second holds element 2**31
        assert_close(y[sample].get(), call(x[sample : sample + 1], weight)[0].get())


def test_a_result_too_large_is_a_memory_error(cupy):
    with pytest.raises(MemoryError):
        ndnn.adaptive_avg_pool(cupy.ones((1, 1, 2, 2), np.float32), 2**21)
