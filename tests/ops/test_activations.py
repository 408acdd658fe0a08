"""Each activation, by itself and fused into every operator that takes one."""

import inspect
import pickle

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS
from backends import map_arrays
from cases import NAMES, Case, check

ACTIVATIONS = [*reference.ACTIVATIONS, ("leaky_relu", 0.2), ("leaky_relu", -3.0), ("leaky_relu", 0)]
ACTIVATIONS += [("elu", -2.5)]
FUSED = [
    "fc",
    "conv",
    "conv_transpose",
    "affine_channel",
    "instance_norm",
    "group_norm",
    "batch_norm",
    "batch_norm_training",
]
# The least magnitude of a result for which docs/accuracy.md promises the bound.
LEAST = {np.float16: 2.0**-14, np.float32: 1e-30, np.float64: 1e-290}
LIMITS = {  # at minus and plus infinity
    None: (-np.inf, np.inf),
    "leaky_relu": (-np.inf, np.inf),
    ("leaky_relu", 0.2): (-np.inf, np.inf),
    ("leaky_relu", -3.0): (np.inf, np.inf),
    "relu6": (0, 6),
    "sigmoid": (0, 1),
    "hardsigmoid": (0, 1),
    "tanh": (-1, 1),
    "elu": (-1, np.inf),
    ("elu", -2.5): (2.5, np.inf),
}
LIMITS |= dict.fromkeys(["relu", ("leaky_relu", 0), "softplus", "hardswish"], (0, np.inf))
LIMITS |= dict.fromkeys(["silu", "gelu", "gelu_tanh", "quick_gelu", "mish"], (0, np.inf))

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
each_type = pytest.mark.parametrize("dtype", FLOATS)


def assert_each_is_close(y, x, activation):
    """Every element of `y` is within the bound of its own right value, however small that is beside the others."""
    with np.errstate(all="ignore"):
        expected = reference.activate(x, activation)
        rounded = expected.astype(y.dtype)
    finite, dtype = np.isfinite(rounded), y.dtype.type
    np.testing.assert_array_equal(y[~finite], rounded[~finite])
    x, y, expected = x[finite], y[finite], expected[finite]
    excess = np.abs(y - expected) / np.maximum(np.abs(expected), LEAST[dtype]) / BOUNDS[dtype]
    assert excess.max() <= 1, f"{excess.max():.3g} times the bound at {x[excess.argmax()]!r}"


def test_every_activation_and_every_operator_that_takes_one_is_tested():
    with pytest.raises(ValueError, match="expected") as refusal:
        ndnn.activate(np.ones(1), "unknown")
    offered = str(refusal.value).partition("expected")[2].split("'")[1::2]
    assert {None, *offered} == set(reference.ACTIVATIONS)
    takers = {name for name in NAMES if "activation" in inspect.signature(getattr(ndnn, name)).parameters}
    assert takers == {"activate", *FUSED}


@each_activation
def test_every_float16(device, activation):
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_each_is_close(device.activate(x, activation), x, activation)


@each_activation
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_dense_grid_and_tiny_and_huge_values(device, activation, dtype):
    limits = np.finfo(dtype)
    corners = np.array([3, 6], dtype)
    magnitudes = [
        np.linspace(0, 6.5, 20_001),
        np.geomspace(float(limits.smallest_subnormal), 1, 3_000),
        np.geomspace(1e3, float(limits.max) / 2, 3_000),
        [limits.max, *np.nextafter(corners, dtype(0)), *corners, *np.nextafter(corners, dtype(9))],
    ]
    x = np.concatenate(magnitudes).astype(dtype)
    x = np.concatenate([x, -x])
    assert_each_is_close(device.activate(x, activation), x, activation)


@each_activation
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_far_tails_keep_their_own_precision(device, activation, dtype):
    x = np.geomspace(6, 1e3, 20_000).astype(dtype)
    x = np.concatenate([x, -x])
    assert_each_is_close(device.activate(x, activation), x, activation)


@pytest.mark.parametrize("activation", ["elu", "softplus", "mish", "quick_gelu"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_derivatives_keep_their_precision_in_the_tails_and_have_limits(device, activation, dtype):
    x = np.concatenate([-np.geomspace(3, 1e3, 2_000), np.geomspace(1e-3, 1e3, 2_000), [-np.inf, np.inf, np.nan]])
    x, dy = x.astype(dtype), np.ones(x.shape, dtype)
    expected = reference.grad.activate(dy, x, activation)
    dx = device.call(ndnn.grad.activate, dy, x, activation)
    np.testing.assert_allclose(dx, expected, rtol=BOUNDS[dtype], atol=BOUNDS[dtype] * LEAST[dtype])


def through_each_operator(device, x, activation):
    """Yield `activation(x)`, for a column `x`, from every operator."""
    one, zero, blank = np.ones(1), np.zeros(1), np.zeros_like(x)
    yield device.activate(x, activation)
    yield device.activate(blank, activation, residual=x)
    yield device.fc(x, one[None], activation=activation)
    yield device.conv(x, one[None, None], activation=activation, data_format="LC")
    yield device.affine_channel(x, one, activation=activation)
    yield device.batch_norm(x, zero, one, epsilon=0, activation=activation)
    yield device.instance_norm(blank, residual=x, activation=activation, data_format="LC")
    yield device.batch_norm_training(blank, zero, one, residual=x, activation=activation)[0]


@each_activation
def test_nan_stays_and_infinities_give_the_limits(device, activation):
    for dtype in [np.float32] if device.is_emulated else FLOATS:  # there, each kernel is a C++ compile
        x = np.array([np.nan, -np.inf, np.inf] * 13, dtype)[:, None]
        for y in through_each_operator(device, x, activation):
            np.testing.assert_array_equal(y.ravel(), [np.nan, *LIMITS[activation]] * 13)


def fused_case(draw, name, activation, channels_last=False):
    """A call with a residual, whose result has the shape of `x` and reaches well past the activations' corners."""
    channels = 19
    x = draw.array((2, 9, 11, channels) if channels_last or name == "fc" else (2, channels, 9, 11))
    layout = {"data_format": "NHWC" if channels_last else "NCHW"}
    scaled = layout | {"scale": draw.array(channels, 3)}
    own = {
        "fc": {"weight": draw.array((channels, channels))},
        "conv": layout | {"weight": draw.array((channels, channels, 3, 3), 0.3), "padding": 1},
        "conv_transpose": layout | {"weight": draw.array((channels, channels, 3, 3), 0.3), "padding": 1},
        "affine_channel": layout | {"scale": draw.array((2, channels), 3)},
        "instance_norm": scaled,
        "group_norm": scaled | {"groups": 1},
        "batch_norm": scaled | draw.moments(channels),
        "batch_norm_training": scaled | draw.moments(channels),
    }[name]
    shared = {"x": x, "bias": draw.array(channels), "residual": draw.array(x.shape), "activation": activation}
    return Case(name, shared | own)


@each_activation
@pytest.mark.parametrize("name", FUSED)
def test_fused(device, draw, name, activation):
    settings = [(dtype, channels_last) for dtype in FLOATS for channels_last in (False, True)]
    if device.is_emulated:  # each activation takes another one
        settings = [settings[ACTIVATIONS.index(activation) % len(settings)]]
    for draw.dtype, channels_last in settings:
        arguments = fused_case(draw, name, activation, channels_last).arguments
        check(device, name, **arguments)
        if not device.is_emulated:
            check(device, name, **arguments | {"residual": None})


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shared", [["x"], ["residual"], ["x", "residual"]], ids="+".join)
def test_out_may_be_x_or_the_residual(device, draw, name, channels_last, shared):
    case = fused_case(draw, name, "silu", channels_last)
    case.arguments |= dict.fromkeys(shared, case.arguments["x"] / 2)
    for prepared in (False, True):
        out = device.put(case.arguments[shared[0]].copy())
        arguments = map_arrays(device.put, case.arguments) | dict.fromkeys(shared, out)
        result = case.function(prepared)(**arguments, out=out)
        assert (result[0] if isinstance(result, tuple) else result) is out
        case.verify(map_arrays(device.get, result))


@each_type
def test_activate_in_place(device, draw, dtype):
    x = draw.array((3, 1001), 3, dtype=dtype)
    y = device.put(x.copy())
    assert ndnn.activate(y, "gelu", residual=y, out=y) is y
    Case("activate", {"x": x, "activation": "gelu", "residual": x}).verify(device.get(y))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("activation", ["sigmoid", ("leaky_relu", 2.0**-8)], ids=str)
def test_float16_is_not_rounded_before_the_activation(device, activation, channels_last):
    """In float16, -8 - 2**-8 would be -8, which moves its sigmoid by 0.4%, and -120,000 would be infinite."""
    first, second = (-8, -(2.0**-8)) if activation == "sigmoid" else (-60_000, -60_000)
    channels, side = 20, 20
    shape = (1, side, side, channels) if channels_last else (1, channels, side, side)
    x, residual = np.full(shape, first, np.float16), np.full(shape, second, np.float16)
    ones, zeros, bias = np.ones(channels), np.zeros(channels), np.full(channels, float(first))
    centre = np.pad(np.ones((1, 1)), 1)
    epilogue = {"activation": activation, "residual": residual}
    image = epilogue | {"data_format": "NHWC" if channels_last else "NCHW"}
    for y in (
        device.activate(x, **epilogue),
        device.fc(x, np.eye(channels), **epilogue),
        device.conv(x, np.eye(channels)[..., None, None] * centre, padding=1, **image),
        device.conv(x, ones[:, None, None, None] * centre, padding=1, groups=channels, **image),
        device.affine_channel(x, ones, **image),
        device.batch_norm(x, zeros, ones, epsilon=0, **image),
        device.instance_norm(x, None, bias, **image),
        device.batch_norm_training(x, zeros, ones, None, bias, **image)[0],
    ):
        assert_each_is_close(y, np.full(shape, float(first + second)), activation)


@pytest.mark.parametrize("name", ["activate", *FUSED])
@pytest.mark.parametrize(
    ("activation", "error", "text"),
    [
        ("swish", ValueError, "activation is 'swish'; expected None, .*'silu'"),
        (("gelu", 1), ValueError, r"activation is \('gelu', 1\); expected"),
        (("leaky_relu",), TypeError, r"activation is \('leaky_relu',\); expected .*\('leaky_relu', slope\)"),
        (("leaky_relu", "0.1"), TypeError, "activation's slope"),
        (("leaky_relu", np.inf), ValueError, "activation's slope is inf; expected a finite number"),
        (("elu", np.nan), ValueError, "activation's alpha is nan; expected a finite number"),
        (np.tanh, TypeError, "activation is <ufunc 'tanh'>; expected"),
    ],
)
def test_a_bad_activation_is_named(draw, name, activation, error, text):
    case = fused_case(draw, name, activation) if name in FUSED else Case(name, {"x": [1.0], "activation": activation})
    for prepared in (False, True):
        with pytest.raises(error, match=text):
            case.function(prepared)(**case.arguments)


@each_activation
def test_layers_keep_their_activation_in_a_pickle(draw, activation):
    x, weight, unit = draw.array((2, 5, 5), 3), draw.array((5, 5)), draw.unit(5, 5, [1])
    folded = reference.batch_norm(
        reference.conv(x, unit.weight), unit.mean, unit.var, unit.scale, unit.bias, activation=activation
    )
    for layer, expected in [
        (ndnn.FC(weight, activation=activation), reference.fc(x, weight, activation=activation)),
        (ndnn.Conv(unit.weight, activation=activation), reference.conv(x, unit.weight, activation=activation)),
        (ndnn.Conv.from_conv_bn(unit, activation=activation), folded),
    ]:
        y = pickle.loads(pickle.dumps(layer))(x)
        np.testing.assert_array_equal(y, layer(x))
        np.testing.assert_allclose(y, expected, rtol=0, atol=1e-4)
