"""`adamw_step`, which is the one function that writes to its arguments."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from test_arrays import read_only, views

import ndnn
import reference
from accuracy import assert_close
from cases import drawn
from ndnn._core import arrays as core_arrays

NAMES = "parameter", "gradient", "mean", "var"
UPDATED = "parameter", "mean", "var"
OPTIONS = {"step": 3, "rate": 0.1, "weight_decay": 0.5}


def four_arrays(draw, shape):
    arrays = {name: draw.array(shape) for name in NAMES}
    arrays["var"][...] = arrays["var"] ** 2 + 0.1
    return arrays


def check_step(device, arrays, **options):
    """`arrays` are on the device."""
    before = {name: device.get(array).copy() for name, array in arrays.items()}
    with device.margins.checked():
        assert ndnn.adamw_step(**arrays, **options) is None
    with np.errstate(all="ignore"):
        expected = reference.adamw_step(**before, **options)
    for name, values in zip(UPDATED, expected, strict=True):
        assert_close(device.get(arrays[name]), values, magnitude=1)


@drawn(30, elements=100_000)
def test_generated_steps(device, draw):
    draw.dtype = draw.pick(np.float32, np.float64)
    host = four_arrays(draw, draw.lengths(draw.pick(1, 0, 2, 4), draw.elements))
    forms = [device.put] + views(device) * (host["mean"].ndim > 0 and draw.flag())
    arrays = {name: draw.pick(*forms)(array.copy()) for name, array in host.items()}
    options = {
        "step": draw.pick(1, 2, 1000, 10**12, np.int16(7)),
        "rate": draw.pick(1e-3, 0.5, 0, 1),
        "betas": draw.pick((0.9, 0.999), [0, 0], np.array([0.5, 0.95])),
        "epsilon": draw.pick(1e-8, 0.1, 0),
        "weight_decay": draw.pick(0, 0.01, 0.9),
    }
    check_step(device, arrays, **options)
    np.testing.assert_array_equal(device.get(arrays["gradient"]), host["gradient"])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [0, 1, 3, 17, 8193])
def test_nothing_beside_the_arrays_is_written(device, draw, dtype, size):
    draw.dtype, margin = dtype, 16
    host = four_arrays(draw, size + 2 * margin)
    whole = {name: device.put(array.copy()) for name, array in host.items()}
    check_step(device, {name: array[margin:-margin] for name, array in whole.items()}, **OPTIONS)
    outside = np.r_[:margin, -margin:0]
    for name, array in whole.items():
        np.testing.assert_array_equal(device.get(array)[outside], host[name][outside])


def test_the_bits_depend_on_neither_the_threads_nor_the_addresses(cpu, draw, set_threads):
    start, results = four_arrays(draw, 100_003), []
    for threads, offset in [(1, 0), (2, 1), (5, 7)]:
        set_threads(threads)
        results.append({name: np.pad(array, (offset, 0))[offset:] for name, array in start.items()})
        ndnn.adamw_step(**results[-1], **OPTIONS)
        np.testing.assert_equal(results[-1], results[0])


def test_arrays_that_are_transposed_alike_need_no_copy(cpu, draw, monkeypatch):
    arrays = {name: array.transpose(2, 0, 1) for name, array in four_arrays(draw, (3, 4, 5)).items()}
    monkeypatch.setattr(core_arrays.CPU, "copy", None)
    check_step(cpu, arrays, **OPTIONS)


def test_the_arrays_may_be_columns_of_one(device, draw):
    table = device.put(np.stack(list(four_arrays(draw, 50).values()), axis=1))
    check_step(device, {name: table[:, column] for column, name in enumerate(NAMES)}, **OPTIONS)


@pytest.mark.parametrize("name", UPDATED)
@pytest.mark.parametrize("shift", [0, 4, -64])
def test_the_gradient_is_read_before_an_array_that_it_overlaps_is_written(device, draw, name, shift):
    arrays = {key: device.put(array) for key, array in four_arrays(draw, 3000).items()}
    whole = device.put(np.abs(draw.array(3200)) + 0.1)
    arrays[name], arrays["gradient"] = whole[64:3064], whole[64 + shift : 3064 + shift]
    check_step(device, arrays, **OPTIONS)


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations(UPDATED, 2)))
@pytest.mark.parametrize("part", [np.s_[:4], np.s_[3:7], np.s_[9::-3]])
def test_updated_arrays_may_not_share_memory(device, draw, first, second, part):
    arrays = {name: device.put(array) for name, array in four_arrays(draw, 4).items()}
    whole = device.put(np.ones(10, np.float32))
    with pytest.raises(ValueError, match=f"{second} shares memory with {first}"):
        ndnn.adamw_step(**arrays | {first: whole[:4], second: whole[part]}, **OPTIONS)


def test_nan_and_infinity_stay_in_their_elements(device, draw):
    host = four_arrays(draw, 40)
    host["gradient"][[3, 20, 39]] = np.nan, np.inf, -np.inf
    check_step(device, {name: device.put(array) for name, array in host.items()}, **OPTIONS)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_moments_decay_to_zero_and_not_to_denormals(cpu, dtype):
    tiny = np.finfo(dtype).tiny
    parameter, mean, var = np.ones(2, dtype), np.array([-tiny, 4 * tiny]), np.array([tiny, 4 * tiny])
    ndnn.adamw_step(parameter, np.zeros(2, dtype), mean, var, step=9, rate=0.1, betas=(0.5, 0.5))
    assert mean.tolist() == var.tolist() == [0, 2 * tiny]


def test_a_scalar_or_a_broadcast_may_be_the_gradient():
    for shape, gradient in [((), np.float32(2)), ((3,), np.broadcast_to(np.float32(2), 3))]:
        parameter, mean, var = (np.zeros(shape, np.float32) for _ in UPDATED)
        ndnn.adamw_step(parameter, gradient, mean, var, step=1, rate=0.5)
        assert_close(parameter, np.full(shape, -0.5))


def test_a_mapped_file_is_updated(tmp_path):
    mapped = np.memmap(tmp_path / "weight", np.float64, "w+", shape=3)
    ndnn.adamw_step(mapped, np.ones(3), np.zeros(3), np.zeros(3), step=1, rate=0.5, epsilon=0)
    mapped.flush()
    assert_close(np.fromfile(tmp_path / "weight"), [-0.5] * 3)


SQUARE = np.ones((2, 2), np.float32)
BAD_UPDATED = [
    (SQUARE.tolist(), TypeError, "is a list"),
    (read_only(SQUARE), ValueError, "is read-only"),
    (as_strided(SQUARE, strides=(0, 4)), ValueError, "has elements that share memory"),
    (as_strided(SQUARE, strides=(4, 4)), ValueError, "has elements that share memory"),
]
BAD_ARRAYS = [
    (None, TypeError, "is None"),
    (SQUARE.astype(np.float16), TypeError, "has type float16"),
    (SQUARE.astype(np.int32), TypeError, "has type int32"),
    (np.ma.masked_array(SQUARE), TypeError, "is a masked array"),
]
BAD_NUMBERS = [(-0.1, ValueError), (np.nan, ValueError), (np.inf, ValueError), ("1", TypeError), (None, TypeError)]


@pytest.mark.parametrize(
    ("name", "value", "error", "words"),
    [
        *((name, *row) for name in UPDATED for row in BAD_UPDATED),
        *((name, *row) for name in NAMES for row in BAD_ARRAYS),
        *((name, SQUARE.astype(np.float64), TypeError, "has type float64") for name in NAMES[1:]),
        *((name, SQUARE.ravel(), ValueError, "has shape") for name in NAMES[1:]),
        *((name, *row, "is") for name in ("rate", "epsilon", "weight_decay") for row in BAD_NUMBERS),
        *(("step", step, ValueError, "is") for step in (0, -1, 10**400)),
        *(("step", step, TypeError, "is") for step in (1.0, True, None)),
        *(("betas", betas, ValueError, "is") for betas in [(1, 0.9), (0.9, 1), (-0.1, 0.9), (0.9, np.nan)]),
        *(("betas", betas, TypeError, "") for betas in [0.9, (0.9,), (0.9,) * 3, (0.9, None)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named_before_anything_is_written(name, value, error, words):
    arrays = {key: SQUARE.copy() for key in NAMES}
    with pytest.raises(error, match=f"^{name} ?{words}.*; expected"):
        ndnn.adamw_step(**arrays | OPTIONS | {name: value})
    np.testing.assert_array_equal([SQUARE, *arrays.values()], 1)


@pytest.mark.parametrize("name", NAMES[1:])
def test_an_array_on_another_device_is_named(device, name):
    if device.is_cpu:
        pytest.skip("needs a second device")
    arrays = {key: device.put(SQUARE) for key in NAMES}
    with pytest.raises(TypeError, match=f"{name} is on cpu; expected it on cuda:0, where parameter is"):
        ndnn.adamw_step(**arrays | {name: SQUARE.copy()}, **OPTIONS)


@pytest.mark.peers
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_steps_follow_pytorch(draw, dtype):
    import torch

    draw.dtype = dtype
    parameter = draw.array(1000)
    tensor = torch.tensor(parameter, requires_grad=True)
    mean, var = np.zeros_like(parameter), np.zeros_like(parameter)
    optimiser = torch.optim.AdamW([tensor], 0.01, weight_decay=0.1)
    for step in range(1, 101):
        tensor.grad = torch.from_numpy(draw.array(1000))
        optimiser.step()
        ndnn.adamw_step(parameter, tensor.grad, mean, var, step=step, rate=0.01, weight_decay=0.1)
    assert_close(parameter, tensor.detach().numpy())
    with pytest.raises(TypeError, match="parameter is a Tensor; expected a NumPy or CuPy array"):
        ndnn.adamw_step(tensor.detach(), tensor.grad, mean, var, step=1, rate=0.01)
