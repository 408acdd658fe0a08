"""Padding modes, transposed convolution and the products' gradients, on known values and on hard data."""

import itertools
import pickle

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close
from cases import Case, drawn
from cases.grad import forward_of
from layouts import laid_out

MODES = "reflect", "symmetric", "edge", "wrap"
each_type = pytest.mark.parametrize("dtype", FLOATS)
each_layout = pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])


def check_gradient(device, dy, x, weight, data_format="NCHW", **options):
    arguments = {"dy": laid_out(dy, data_format), "x": laid_out(x, data_format), "weight": weight}
    Case("grad.conv", arguments | options | {"data_format": data_format}).check(device, magnitude=0.0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 2, 5])
def test_padding_is_numpy_s_at_any_width(device, draw, size, mode):
    x, pads = draw.array((size, 3)), [(7, 12), (1, 4)]
    options = {"padding": pads, "padding_mode": mode, "data_format": "HW"}
    np.testing.assert_array_equal(device.conv(x, np.ones((1, 1, 1, 1)), **options), np.pad(x, pads, mode))
    Case("grad.conv", {"dy": draw.array((size + 19, 8)), "x": x, "weight": np.ones((1, 1, 1, 1))} | options).check(
        device
    )


def test_very_wide_padding_folds_within_the_bound(device):
    width = 3000 if device.is_emulated else 300_000
    dy, options = np.full(width + 1, 0.1, np.float32), {"padding": [(width, 0)], "data_format": "L", "wrt": "x"}
    dx = device.call(ndnn.grad.conv, dy, np.ones(1, np.float32), [[[1]]], padding_mode="edge", **options).x
    assert_close(dx, [dy.sum(dtype=np.float64)])


@pytest.mark.parametrize(("theirs", "ours"), [("replicate", "edge"), ("circular", "wrap")])
def test_pytorch_s_padding_modes_are_translated(theirs, ours):
    with pytest.raises(ValueError, match=f"padding_mode is '{theirs}'.* called '{ours}'"):
        ndnn.Conv(np.ones((1, 1, 3)), padding_mode=theirs)


def test_padding_modes_and_output_padding_survive_a_pickle(draw):
    x, unit = draw.array((1, 4, 5, 6)), draw.unit(4, 4, (3, 3), padding=2)
    for layer in (
        ndnn.Conv(unit.weight, padding=2, padding_mode="wrap"),
        ndnn.Conv.from_conv_bn(unit, padding_mode="reflect"),
        ndnn.ConvTranspose(unit.weight, unit.bias, stride=2, output_padding=1, activation=("leaky_relu", 0.2)),
    ):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


@each_type
def test_a_strided_result_of_width_one_stays_inside_its_array(device, dtype):
    x, weight = np.array([1, 2], dtype).reshape(1, 2, 1, 1), [[[[10, 100]]]]
    room = device.put(np.full(8, -1, dtype))
    options = {"stride": (1, 2), "padding": [(0, 0), (0, 1)], "data_format": "NHWC"}
    ndnn.conv_transpose(device.put(x), weight, **options, out=room[2:4].reshape(x.shape))
    assert device.get(room).tolist() == [-1, -1, 10, 20, -1, -1, -1, -1]


def test_the_gradient_of_a_strided_input_of_width_one(device, draw):
    dy, x = draw.array((1, 16, 64, 1)), draw.array((1, 16, 64, 1))
    check_gradient(device, dy, x, draw.array((16, 16, 3, 2)), "NHWC", stride=(1, 2), padding="same")


def test_known_transposed_convolutions(device):
    x, weight, options = np.float32([1, 2]), [[[1, 10, 100]]], {"stride": 2, "data_format": "L"}
    y = device.conv_transpose(x, weight, [0.5], padding=1, output_padding=1, **options)
    assert y.tolist() == [10.5, 102.5, 20.5, 200.5]
    assert device.conv_transpose(x, weight, padding="same", **options).tolist() == [1, 10, 102, 20]
    assert device.conv_transpose(np.ones((1, 4, 5)), np.ones((4, 3, 1)), groups=2).shape == (1, 6, 5)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"output_padding": 2, "stride": 2}, "output_padding"),
        ({"output_padding": 1, "stride": 2, "padding": "same"}, "output_padding"),
        ({"output_padding": -1}, "output_padding"),
        ({"padding": 3}, "padding"),
        ({"groups": 3}, "groups"),
    ],
)
def test_bad_transposed_options_are_named(options, name):
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        ndnn.conv_transpose(np.ones((1, 2, 3)), np.ones((2, 2, 3)), **options)


def test_a_transposed_convolution_with_gaps_may_write_over_its_residual(device, draw):
    x, weight, residual = draw.array((2, 3, 4, 5)), draw.weight(3, 6, (1, 2)), draw.array((2, 6, 10, 14))
    out = device.put(residual.copy())
    ndnn.conv_transpose(device.put(x), device.put(weight), stride=3, residual=out, activation="silu", out=out)
    assert_close(device.get(out), reference.conv_transpose(x, weight, stride=3, residual=residual, activation="silu"))


def test_known_input_gradients(device):
    def dx(x, weight, **options):
        dy = np.ones_like(reference.conv(x, weight, stride=2, **options), x.dtype)
        return device.call(ndnn.grad.conv, dy, x, weight, stride=2, **options).x.tolist()

    assert dx(np.ones(6, np.float32), np.array([[[1, 2, 3]]]), data_format="L") == [1, 2, 4, 2, 3, 0]
    depthwise = np.array([[[2]], [[3]]])
    assert dx(np.ones((2, 3), np.float32), depthwise, groups=2, data_format="CL") == [[2, 0, 2], [3, 0, 3]]


@each_type
@pytest.mark.parametrize("activation", reference.ACTIVATIONS)
def test_derivatives_at_corners_and_far_out(device, activation, dtype):
    x = np.array([-np.inf, -6e4, -200, -3, 0, 3, 6, 200, 6e4, np.inf, *np.linspace(-9, 9, 301)], dtype)
    dy = np.ones_like(x)
    for result in (None, device.activate(x, activation)):
        dx = device.call(ndnn.grad.activate, dy, x, activation, result=result)
        with np.errstate(all="ignore"):
            assert_close(dx, reference.grad.activate(dy, x, activation))


def test_a_flat_activation_stops_any_gradient(device):
    dy = np.float32([np.nan, np.inf])
    assert not device.call(ndnn.grad.activate, dy, np.float32([-1, -7]), "relu").any()


@each_layout
@pytest.mark.parametrize("fill", [-9999, -300, -30, 1e20])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1)])
def test_a_fill_value_that_no_gradient_reads_stays_out_of_the_weight_s(device, draw, kernel, stride, fill, data_format):
    side = 12 if device.is_emulated else 40
    x, weight = draw.array((4, 32, side, side)), draw.weight(32, 32, (kernel, kernel))
    window = {"stride": stride, "padding": kernel // 2}
    missing = draw.values.random((4, 1, side, side)) < 0.01
    missing[0, :, : side // 2, 5:] = True
    is_read = reference.conv(missing.astype(float), np.ones((1, 1, kernel, kernel)), **window) > 0
    dy = draw.array((4, 32, *is_read.shape[2:])) * ~is_read
    check_gradient(device, dy, np.where(missing, np.float32(fill), x), weight, data_format, wrt="weight", **window)


@each_layout
def test_a_huge_gradient_that_reads_only_zeros_stays_out_of_the_weight_s(device, draw, data_format):
    x, dy = draw.array((2, 4, 32, 12, 12))
    x[..., 3:6, 4:7], dy[..., 4, 5] = 0, 1e6
    check_gradient(device, dy, x, draw.weight(32, 32, (3, 3)), data_format, padding=1, wrt="weight")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("channels", "groups", "kernel"), [(16, 1, 3), (16, 1, 1), (16, 16, 3), (1, 1, 5)])
@pytest.mark.parametrize(("value", "gradient"), [(0.7, 0.01), (1.31, 1.71)])
def test_long_flat_sums_in_the_gradients_of_parameters(device, channels, groups, kernel, dtype, value, gradient):
    batch, side = (4, 36) if device.is_emulated else (40, 164)
    x = np.full((batch, channels, side + kernel - 1, side + kernel - 1), value, dtype)
    dy, weight = (
        np.full((batch, channels, side, side), gradient, dtype),
        np.ones((channels, channels // groups, kernel, kernel)),
    )
    g = device.call(ndnn.grad.conv, dy, x, weight, np.ones(channels), groups=groups, wrt=("weight", "bias"))
    total = batch * side**2 * float(dy.flat[0])
    assert_close(g.bias, np.full(channels, total))
    assert_close(g.weight, np.full(weight.shape, total * float(x.flat[0])))


@pytest.mark.parametrize("scale", [1e-25, 1e12])
def test_gradients_at_any_scale(device, draw, scale):
    x, dy = draw.array((2, 2, 32, 12, 12))
    check_gradient(device, dy * np.float32(scale), x, draw.weight(32, 32, (3, 3)), padding=1)


@pytest.mark.parametrize("fill", [np.nan, np.inf])
def test_nan_and_infinity_stay_in_their_filters(device, draw, fill):
    (x, dy), weight = draw.array((2, 2, 32, 12, 12)), draw.weight(32, 32, (3, 3))
    expected = reference.grad.conv(dy, x, weight, padding=1).weight
    x[1, 7, 5, 6] = fill
    dweight = device.call(ndnn.grad.conv, dy, x, weight, padding=1, wrt="weight").weight
    assert not np.isfinite(dweight[:, 7]).any()
    assert_close(np.delete(dweight, 7, 1), np.delete(expected, 7, 1))


def test_a_float16_weight_s_gradient_may_exceed_float16(device):
    x = np.full((300, 2), 100, np.float16)
    for gradient, weight in [(ndnn.grad.fc, np.ones((2, 2))), (ndnn.grad.conv, np.ones((2, 2, 1)))]:
        options = {"data_format": "LC"} if weight.ndim == 3 else {}
        assert (device.call(gradient, x, x, weight, **options).weight == 3e6).all()


@pytest.mark.parametrize(("rows", "depth", "columns"), list(itertools.product((0, 2), repeat=3)))
def test_fc_s_gradients_with_empty_axes(device, rows, depth, columns):
    arguments = {"dy": np.ones((rows, columns)), "x": np.ones((rows, depth)), "weight": np.ones((depth, columns))}
    Case("grad.fc", arguments | {"bias": np.ones(columns)}).check(device)


@each_type
def test_fc_reads_a_transposed_x(device, draw, dtype):
    x, weight = draw.array((300, 70), dtype=dtype), draw.array((300, 45), 0.06)
    expected = reference.fc(x.T, weight)
    assert_close(device.get(ndnn.fc(device.put(x).T, device.put(weight))), expected)
    assert_close(device.get(ndnn.FC(weight)(device.put(x).T)), expected)


@pytest.mark.peers
@pytest.mark.usefixtures("cpu")
@pytest.mark.parametrize("name", ["conv", "conv_transpose", "fc", "activate"])
@drawn(40, elements=8000)
def test_pytorch_s_autograd_agrees(device, draw, name):
    import torch
    from torch.nn import functional as F

    draw.dtype = np.float64
    case = draw.case(f"grad.{name}")
    a = {key: value for key, value in case.arguments.items() if key != "wrt"}
    leaves = {
        key: torch.tensor(a[key].astype(float), requires_grad=True)
        for key in ("x", "weight", "bias", "residual")
        if a.get(key) is not None
    }
    y = leaves["x"]
    if name == "fc":
        weight = leaves["weight"][:-4, :-4] if a["padding_weights"] else leaves["weight"]
        y = y.reshape(*a["dy"].shape[:-1], -1) @ weight + (leaves["bias"].ravel() if "bias" in leaves else 0)
    elif name != "activate":
        y = torch_convolution(torch, name, a, leaves)
    activation, *slope = a["activation"] if isinstance(a["activation"], tuple) else [a["activation"]]
    functions = {None: lambda v: v + 0, "gelu_tanh": lambda v: F.gelu(v, approximate="tanh")}
    functions["quick_gelu"] = lambda v: v * torch.sigmoid(1.702 * v)
    functions["softplus"] = lambda v: F.softplus(v, threshold=40)  # float64 can tell the default of 20
    functions["hardsigmoid"] = lambda v: F.relu6(v + 3) / 6  # PyTorch's own has a float32 sixth in its gradient
    y = (functions.get(activation) or getattr(F, activation))(y + leaves.get("residual", 0), *slope)
    y.backward(torch.tensor(a["dy"]))
    forward = forward_of(case)
    assert_close(forward.function()(**forward.arguments), y.detach().numpy(), magnitude=1.0)
    ours = case.function()(**a)
    for key, leaf in leaves.items():
        assert_close(getattr(ours, key, ours), leaf.grad.numpy(), BOUNDS[np.float64], magnitude=1.0)


def torch_convolution(torch, name, a, leaves):
    """PyTorch pads evenly and with few modes, so padding is a gather here, and cropping a slice."""
    order = reference.standard(np.arange(a["x"].size).reshape(a["x"].shape), a["data_format"])[0]
    x, weight, sizes = leaves["x"].ravel()[order.copy()], leaves["weight"], order.shape[2:]
    options = {key: a[key] for key in ("stride", "dilation", "groups")}
    if name == "conv":
        pads = [pad for _, pad in reference.windows(sizes, weight.shape[2:], a["stride"], a["padding"], a["dilation"])]
        places = np.pad(
            np.arange(1, x.numel() + 1).reshape(x.shape), [(0, 0)] * 2 + pads, a.get("padding_mode", "constant")
        )
        y = getattr(torch, f"conv{len(sizes)}d")(torch.cat([torch.zeros(1), x.ravel()])[places], weight, **options)
    else:
        window = {key: a[key] for key in ("stride", "padding", "output_padding", "dilation")}
        outs = reference.transposed_taps(sizes, weight.shape[2:], **window).sizes
        befores = [
            pad[0]
            for _, pad in reference.windows(
                [out + 99 * 6 for out in outs], weight.shape[2:], a["stride"], a["padding"], a["dilation"]
            )
        ]
        y = getattr(torch, f"conv_transpose{len(sizes)}d")(x, weight, **options)
        y = torch.nn.functional.pad(y, [0, 20] * len(sizes))[
            (..., *(slice(at, at + out) for at, out in zip(befores, outs, strict=True)))
        ]
    if "bias" in leaves:
        y = y + leaves["bias"].reshape(-1, *[1] * len(sizes))
    back = reference.standard(a["x"], a["data_format"])[1](np.arange(y.numel()).reshape(y.shape))
    return y.ravel()[back.copy()]
