"""Fast precision keeps its bounds on data that is hard to round."""

from typing import NamedTuple

import numpy as np
import pytest

import ndnn
from accuracy import BOUNDS, FAST_BOUND, assert_close
from cases import Case, check
from rounding import always_rounding, rounds

CHANNELS, SIDE = 64, 14
F16, F32 = np.float16, np.float32


class Product(NamedTuple):
    """Its methods take and give channels first, and the weight as (outputs, inputs, *kernel), whatever the operator."""

    name: str
    kernel: int
    options: dict
    channels_last: bool = True

    def _case(self, name, weight, **images):
        options = self.options | {"precision": "fast"}
        if self.name != "fc":
            options["data_format"] = "NHWC" if self.channels_last else "NCHW"
        if self.channels_last:
            images = {key: np.moveaxis(image, 1, -1).copy() for key, image in images.items()}
        weight = {"fc": weight[:, :, 0, 0].T, "conv_transpose": weight.swapaxes(0, 1)}.get(self.name, weight)
        return Case(name, {**images, "weight": weight.copy(), **options})

    def _channels_first(self, image):
        return np.moveaxis(image, -1, 1) if self.channels_last else image

    def expected(self, x, weight):
        return self._channels_first(self._case(self.name, weight, x=x).expected())

    def results(self, device, x, weight):
        """Of the function, and of its layer."""
        case = self._case(self.name, weight, x=x)
        return [self._channels_first(device.call(case.function(each), **case.arguments)) for each in (False, True)]

    def gradients(self, device, dy, x, weight):
        """That of x and that of the weight, each beside the reference's."""
        case = self._case(f"grad.{self.name}", weight, dy=dy, x=x)
        found, expected = device.call(case.function(), **case.arguments), case.expected()
        return (self._channels_first(found.x), self._channels_first(expected.x)), (found.weight, expected.weight)

    def operands(self, draw, inputs=CHANNELS, outputs=CHANNELS, side=SIDE):
        """A random dy, x and weight."""
        x = draw.array((2, inputs, side, side))
        weight = draw.array((outputs, inputs, self.kernel, self.kernel), inputs**-0.5 / self.kernel)
        return draw.array(self.expected(x, weight).shape), x, weight

    def check(self, device, dy, x, weight):
        """Forward and backward."""
        expected = self.expected(x, weight)
        for y in self.results(device, x, weight):
            assert_within_bound(y, expected)
        for pair in self.gradients(device, dy, x, weight):
            assert_within_bound(*pair)


PRODUCTS = {
    "fc": Product("fc", 1, {}),
    "pointwise": Product("conv", 1, {}),
    "pointwise, channels first": Product("conv", 1, {}, channels_last=False),
    "3x3": Product("conv", 3, {"padding": 1}),
    "3x3, channels first": Product("conv", 3, {"padding": 1}, channels_last=False),
    "strided": Product("conv", 3, {"padding": 1, "stride": 2}),
    "dilated, reflected": Product("conv", 3, {"padding": 2, "dilation": 2, "padding_mode": "reflect"}, False),
    "transposed": Product("conv_transpose", 4, {"padding": 1, "stride": 2}),
}


@pytest.fixture(params=PRODUCTS)
def product(request, device):
    if device.is_emulated and request.param != "fc":
        pytest.skip("too large for the emulator, and a GPU rounds only in fc")
    if device.name == "baseline" and request.param != "fc":
        pytest.skip("it runs at full precision, which has stricter tests")
    with always_rounding():
        yield PRODUCTS[request.param]


def assert_within_bound(actual, expected):
    """Where NaN or an infinity is expected, NaN will do."""
    settled = np.isfinite(expected) | ~np.isnan(actual)
    assert_close(actual[settled], expected[settled], FAST_BOUND)


def along(axis, values):
    return np.expand_dims(values, [other for other in range(4) if other != axis]).astype(F32)


def millionfold(draw):
    return draw.values.permutation(np.geomspace(1e-3, 1e3, CHANNELS))


def diagonal(weight):
    """Each output reads one channel."""
    return weight * np.eye(CHANNELS, dtype=F32)[..., None, None]


def test_the_products_of_these_tests_are_really_rounded(cpu, product, draw):
    dy, x, weight = product.operands(draw)
    pairs = [(y, product.expected(x, weight)) for y in product.results(cpu, x, weight)]
    of_x, of_weight = product.gradients(cpu, dy, x, weight)
    may_scatter = product is PRODUCTS["strided"]  # which does not round
    for actual, expected in [*pairs, of_weight] if may_scatter else [*pairs, of_weight, of_x]:
        assert (np.abs(actual - expected).max() > BOUNDS[F32] * np.abs(expected).max()) == rounds(cpu)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("is_diagonal", [False, True])
def test_the_weights_make_up_for_input_channels_a_millionfold_apart(device, product, draw, is_diagonal, dtype):
    (dy, x, weight), sizes = product.operands(draw), along(1, millionfold(draw))
    weight = diagonal(weight) if is_diagonal else weight
    product.check(device, *(array.astype(dtype) for array in (dy, x * sizes, weight / sizes)))


@pytest.mark.parametrize("is_diagonal", [False, True])
def test_the_weights_make_up_for_channels_of_dy_a_millionfold_apart(device, product, draw, is_diagonal):
    (dy, x, weight), sizes = product.operands(draw), millionfold(draw)
    weight = diagonal(weight) if is_diagonal else weight
    product.check(device, dy * along(1, sizes), x, weight / along(0, sizes))


@pytest.mark.parametrize("axis", [0, 2, 3])
def test_dy_makes_up_for_samples_or_pixels_a_millionfold_apart(device, product, draw, axis):
    """The first half of x is huge where dy is tiny. One window may meet both halves, so dy is 0 between them."""
    dy, x, weight = product.operands(draw)
    x_places, dy_places = (np.linspace(0, 1, array.shape[axis]) for array in (x, dy))
    x_sizes = np.where(x_places < 0.5, 1e3, 1e-3)
    dy_sizes = np.select([dy_places < 0.2, dy_places > 0.8], [1e-3, 1e3])
    product.check(device, dy * along(axis, dy_sizes), x * along(axis, x_sizes), weight)


@pytest.mark.parametrize("size", [1e6, 1e25])
def test_a_huge_channel_with_weights_of_zero(device, product, draw, size):
    dy, x, weight = product.operands(draw)
    x[:, 5] *= size
    weight[:, 5] = 0
    product.check(device, dy, x, weight)
    dy, x, weight = product.operands(draw)
    dy[:, 5] *= size
    weight[5] = 0
    product.check(device, dy, x, weight)


@pytest.mark.parametrize("size", [5, 1e3, 1e20])
@pytest.mark.parametrize(
    "place", [np.s_[1, 7, 5, 4], np.s_[1, :, 5, 4], np.s_[0, :, 3], np.s_[0]], ids=["value", "pixel", "row", "sample"]
)
def test_a_huge_value_spoils_no_output_outside_its_windows(device, product, draw, place, size):
    dy, x, weight = product.operands(draw)
    hot_dy, hot_x, ones = np.zeros_like(dy), np.zeros_like(x), np.ones_like(weight)
    hot_dy[place] = hot_x[place] = 1
    huge_x = np.where(hot_x, x * F32(size), x)
    expected, apart = product.expected(huge_x, weight), product.expected(hot_x, ones) == 0
    for y in product.results(device, huge_x, weight):
        assert_within_bound(y, expected)
        assert_within_bound(y[apart], expected[apart])

    (dx, expected), of_weight = product.gradients(device, np.where(hot_dy, dy * F32(size), dy), x, weight)
    (_, reached), _ = product.gradients(device, hot_dy, x, ones)
    assert_within_bound(*of_weight)
    assert_within_bound(dx, expected)
    assert_within_bound(dx[reached == 0], expected[reached == 0])


@pytest.mark.parametrize("kind", ["flat", "flat, negative", "one sign", "parallel", "one-hot", "two-hot", "four-hot"])
@pytest.mark.parametrize(("inputs", "outputs", "side"), [(520, 32, 6), (32, 520, 6), (32, 32, 30)])
def test_no_sum_overflows(device, product, draw, kind, inputs, outputs, side):
    """All terms of a sum have one sign, and the two operands point the same way. Each shape has one long sum."""
    arrays = product.operands(draw, inputs, outputs, side)
    dy, x, weight = (np.ones_like(array) for array in arrays)
    of_dy, of_x = draw.array(outputs), draw.array(inputs)
    if kind == "one sign":
        dy, x, weight = map(np.abs, arrays)
    elif kind.startswith("flat"):
        dy, x, weight = dy * F32(0.7), x * F32(-1.3 if "negative" in kind else 1.3), weight * F32(0.11)
    else:
        if kind != "parallel":
            count = {"one-hot": 1, "two-hot": 2, "four-hot": 4}[kind]
            of_dy, of_x = (-1.0 * (np.arange(length) < count) for length in (outputs, inputs))
        dy, x, weight = dy * along(1, of_dy), x * along(1, of_x), weight * along(0, of_dy) * along(1, of_x)
    product.check(device, dy, x, weight)


@pytest.mark.parametrize("tap", [0, 1, 2])
def test_filters_that_one_weight_dominates(device, product, draw, tap):
    """Every result is as large as the largest, which leaves Winograd's errors the least room."""
    dy, x, weight = product.operands(draw, 128, 128, side=24)
    weight, tap = weight / 30, min(tap, product.kernel - 1)
    weight[:, :, tap, tap] += np.eye(128, dtype=F32)
    product.check(device, np.sign(dy), np.sign(x), weight)


def test_one_pixel_of_dy_dominates_each_channel(device, product, draw):
    """As after a global maximum. Every element of the weight's gradient is then as large as the largest."""
    dy, x, weight = product.operands(draw, 128, 128, side=40)
    spikes = dy == dy.max((0, 2, 3), keepdims=True)
    product.check(device, dy / 10_000 + spikes, np.sign(x), weight)


def test_one_channel_of_x_and_one_tap_dominate(device, product, draw):
    dy, x, weight = product.operands(draw, 128, 128, side=24)
    x, taps = np.sign(x), np.full(weight.shape[2:], 0.01, F32)
    x[:, 1:] /= 1000
    taps[-1, -1] = 1
    product.check(device, dy, x, np.sign(weight) * taps + weight / 100)


@pytest.mark.parametrize("channels", [256, 384])
@pytest.mark.parametrize("operand", ["x", "weight"])
def test_tiny_terms_of_one_sign_beside_a_large_one(device, product, draw, operand, channels):
    """As in a softmax. Each is just under half a step of int16, so all are rounded one way."""
    dy, x, weight = (np.full_like(array, 0.7) for array in product.operands(draw, channels, channels, side=6))
    peaked = np.eye(channels, dtype=F32)[..., None, None] + F32(1.4e-5)
    if operand == "x":
        dy, x = dy * peaked[:2], x * peaked[:2]
    else:
        weight = weight * peaked
    product.check(device, dy, x, weight)


def test_a_large_mean_and_rectified_data(device, product, draw):
    dy, x, weight = product.operands(draw)
    product.check(device, dy + 30, x + 100, weight)
    product.check(device, dy * (dy > 2), x * (x > 2), weight)


def test_zeros_give_zeros(device, product, draw):
    dy, x, weight = product.operands(draw)
    product.check(device, dy, 0 * x, weight)
    product.check(device, dy, x, 0 * weight)
    product.check(device, 0 * dy, x, weight)


ONE_EXTREME = [(1, 1e-28, 1), (1, 1e27, 1), (1, 1, 1e-27), (1, 1, 1e28), (1e-28, 1, 1), (1e27, 1, 1)]
OPPOSITE_EXTREMES = [(1, 1e-26, 1e26), (1, 1e26, 1e-26), (1e-26, 1e26, 1), (1e26, 1e-26, 1)]


@pytest.mark.parametrize("sizes", [*ONE_EXTREME, *OPPOSITE_EXTREMES, (1e-14,) * 3, (1e13,) * 3], ids=str)
def test_magnitudes_near_the_ends_of_the_range(device, product, draw, sizes):
    """Their squares are past the ends of float32's."""
    product.check(device, *(array * F32(size) for array, size in zip(product.operands(draw), sizes, strict=True)))


def test_float16_near_its_largest(device, product, draw):
    dy, x, weight = product.operands(draw)
    product.check(device, (dy * 1e4).astype(F16), (x * 1e4).astype(F16), (weight / 4).astype(F16))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", ["dy", "x", "weight"])
def test_nan_and_infinities_stay_in_their_windows(device, product, draw, operand, value):
    dy, x, weight = product.operands(draw)
    # None of these meets zero padding, where their products may count as 0 or as NaN.
    if operand != "weight":
        {"dy": dy, "x": x}[operand][1, 9, 4, 3] = value
    elif product.name == "conv_transpose":
        weight[3, 9, 1, 1] = value
    else:
        weight[3, 9, product.kernel // 2, product.kernel // 2] = value
    product.check(device, dy, x, weight)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_a_block_whose_hidden_channels_are_a_millionfold_apart(device, draw, data_format):
    if device.is_emulated:
        pytest.skip("too large for the emulator")
    sizes, x = millionfold(draw).astype(F32), draw.array((2, CHANNELS, SIDE, SIDE))
    first, second = (vars(draw.unit(CHANNELS, CHANNELS, (3, 3), padding=1)) for _ in "12")
    conv1 = ndnn.ConvBN(**first | {"scale": first["scale"] * sizes, "bias": first["bias"] * sizes})
    conv2 = ndnn.ConvBN(**second | {"weight": second["weight"] / along(1, sizes)})
    x = np.moveaxis(x, 1, -1).copy() if data_format == "NHWC" else x
    with always_rounding():
        for name in ("resnet_basic_block", "resnet_basic_block_training"):
            check(device, name, x, conv1=conv1, conv2=conv2, data_format=data_format, precision="fast")


def test_a_norm_makes_up_for_filters_a_millionfold_apart(device, draw):
    if device.is_emulated:
        pytest.skip("too large for the emulator")
    sizes, x = millionfold(draw), draw.array((2, CHANNELS, SIDE, SIDE))
    plain = vars(draw.unit(CHANNELS, CHANNELS, (3, 3), padding=1))
    moments = {"mean": plain["mean"] * sizes, "var": plain["var"] * sizes**2}
    unit = ndnn.ConvBN(**plain | moments | {"weight": plain["weight"] * along(0, sizes)})
    with always_rounding():
        check(device, "resnet_basic_block", x, conv1=unit, conv2=unit, epsilon=0, precision="fast")
