"""Parameters in bfloat16 give the bits that the same values give in float32."""

import pickle

import numpy as np
import pytest

import ndnn
from backends import map_arrays
from cases import GENERATORS, drawn
from processes import python

bfloat16 = pytest.importorskip("ml_dtypes").bfloat16

PARAMETERS = ("weight", "bias", "scale", "slope", "mean", "var", "conv1", "conv2", "shortcut")
WITH_PARAMETERS = [
    name for name in GENERATORS if any(word in name for word in ("fc", "conv", "norm", "affine", "block", "prelu"))
]


def rounded(array):
    return array.astype(bfloat16)


def widened(array):
    return rounded(array).astype(np.float32)


def bits(result):
    found = []
    map_arrays(lambda array: found.append((array.dtype, array.tobytes())), result)
    assert found
    return found


def check_parameters(draw, name, convert):
    case = draw.case(name)
    case.arguments.pop("wrt", None)
    for prepared in (False, True):
        results = []
        for form in (convert, widened):
            parameters = {key: map_arrays(form, value) for key, value in case.arguments.items() if key in PARAMETERS}
            results.append(bits(case.function(prepared)(**case.arguments | parameters)))
        assert results[0] == results[1]


@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", WITH_PARAMETERS)
@drawn(3, elements=2000)
def test_every_parameter_may_be_an_array_of_ml_dtypes(device, draw, name):
    check_parameters(draw, name, rounded)


@pytest.mark.peers
@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", WITH_PARAMETERS)
@drawn(3, elements=2000)
def test_every_parameter_may_be_a_tensor(device, draw, name):
    torch = pytest.importorskip("torch")
    check_parameters(draw, name, lambda array: torch.tensor(widened(array)).bfloat16())


def test_every_value_is_widened_exactly(cpu):
    patterns = np.arange(2**16, dtype=np.uint16)
    expected = (patterns.astype(np.uint32) << 16).view(np.float32)
    y = cpu.affine_channel(np.ones((1, 2**16), np.float32), patterns.view(bfloat16))
    np.testing.assert_array_equal(y[0], expected)


def test_views_lists_and_changed_weights(draw):
    x, weight = draw.array((3, 5), dtype=np.float32), rounded(draw.array((8, 5)))
    for _ in range(3):  # a repeated call must not keep the widened copy
        for view in (weight.T, weight[::-2].T, np.broadcast_to(weight[0], (2, 5)).T, list(weight.T)):
            np.testing.assert_allclose(ndnn.fc(x, view), x @ np.asarray(view, np.float32), atol=1e-5)
        weight *= bfloat16(-0.5)


def test_a_layer_takes_weights_from_any_device(device, draw):
    x, weight = draw.array((3, 5)), rounded(draw.array((5, 8)))
    expected = device.fc(x, widened(weight))
    np.testing.assert_array_equal(device.fc(x, weight), expected)
    np.testing.assert_allclose(device.call(ndnn.FC(device.put(weight)), x), expected, atol=1e-5)


def test_ml_dtypes_is_not_imported():
    assert python("import sys, ndnn; ndnn.fc([1.0], [[1]]); print('ml_dtypes' in sys.modules)") == "False"


def test_a_layer_s_pickle_needs_no_ml_dtypes(draw):
    unit = map_arrays(rounded, draw.unit(4, 4, [3, 3], padding=1))
    for layer in (ndnn.FC(unit.weight[..., 0, 0]), ndnn.Conv.from_conv_bn(unit), ndnn.ResNetBasicBlock(unit, unit)):
        assert b"ml_dtypes" not in pickle.dumps(layer)


def test_data_in_bfloat16_is_refused():
    x = np.ones((2, 3), np.float32)
    for wrong in (rounded(x), list(rounded(x)), rounded(x).view(np.matrix)):
        with pytest.raises(TypeError, match=r"^x has type bfloat16.*float32"):
            ndnn.softmax(wrong)
        with pytest.raises(TypeError, match=r"^dy has type bfloat16.*float32"):
            ndnn.grad.softmax(wrong, x)


@pytest.mark.parametrize("name", ["parameter", "gradient", "mean", "var"])
@pytest.mark.parametrize("form", ["array", pytest.param("tensor", marks=pytest.mark.peers)])
def test_an_update_in_place_never_goes_to_a_widened_copy(name, form):
    arrays = {each: np.ones(3, np.float32) for each in ("parameter", "gradient", "mean", "var")}
    arrays[name] = rounded(arrays[name]) if form == "array" else pytest.importorskip("torch").ones(3).bfloat16()
    with pytest.raises(TypeError, match=rf"^{name} has type .*bfloat16"):
        ndnn.adamw_step(**arrays, step=1, rate=0.1)
