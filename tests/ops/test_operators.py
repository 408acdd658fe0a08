"""Every function and layer against the reference, on drawn shapes, windows, types and layouts."""

import itertools

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FLOATS, assert_close
from cases import GENERATORS, LAYERS, check, drawn, each_call, each_function


@each_call
@drawn(80)
def test_function(device, draw, name):
    draw.case(name).check(device)


@pytest.mark.parametrize("name", LAYERS)
@drawn(80)
def test_layer(device, draw, name):
    draw.case(name).check(device, prepared=True)


@pytest.mark.parametrize("name", [name for name in GENERATORS if "conv" in name])
@drawn(1000, emulated_examples=20, independent=True)
def test_convolutions_with_several_edges_at_once(device, draw, name):
    draw.case(name, at_edges=True).check(device, prepared=draw.flag())


@pytest.mark.parametrize("name", [name for name in GENERATORS if "conv" not in name])
@drawn(60, emulated_examples=2, independent=True)
def test_other_calls_with_several_edges_at_once(device, draw, name):
    draw.case(name, at_edges=True).check(device, prepared=draw.flag())


@each_function
@drawn(5, elements=600_000)
def test_calls_of_many_tasks(device, draw, name):
    draw.case(name).check(device, prepared=draw.flag())


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "conv"])
def test_every_small_window_is_computed_or_refused(cpu, name):
    refused = 0
    for size, kernel, stride, dilation, ceil_mode in itertools.product(range(5), (1, 2, 3), (1, 2, 3), (1, 3), (0, 1)):
        x = np.random.default_rng(size).uniform(1, 2, (1, 2, size))
        own = {
            "max_pool": {"kernel_size": kernel, "ceil_mode": ceil_mode, "return_indices": True},
            "avg_pool": {"kernel_size": kernel, "ceil_mode": ceil_mode, "exclusive": False},
            "conv": {"weight": np.ones((1, 2, kernel)), "bias": np.ones(1) if ceil_mode else None},
        }[name]
        for padding in ["same", *([pair] for pair in itertools.product((0, 1, 3), repeat=2))]:
            options = own | {"stride": stride, "padding": padding, "dilation": dilation, "data_format": "NCL"}
            try:
                check(cpu, name, x, **options)
            except reference.Refused:
                refused += 1
                with pytest.raises(ValueError, match="expected"):
                    getattr(cpu, name)(x, **options)
    assert 0 < refused < 1500


@pytest.mark.parametrize(("size", "count"), [(1, 5), (7, 10), (49, 49), (14, 6), (1000, 999), (70_001, 40_003)])
def test_adaptive_windows_are_found_in_integers(device, size, count):
    x = np.arange(size, dtype=np.float32)
    check(device, "adaptive_max_pool", x, output_size=count, return_indices=True, data_format="L")
    check(device, "adaptive_avg_pool", x, output_size=count, data_format="L")


@pytest.mark.parametrize("dtype", FLOATS)
def test_training_block_saves_what_each_step_read_and_wrote(device, draw, dtype):
    x = draw.array((2, 5, 7, 6), dtype=dtype)
    units = {
        "conv1": draw.unit(4, 5, (3, 1), stride=(2, 1), padding=(1, 0)),
        "conv2": draw.unit(6, 4, (3, 3), dilation=2, padding=2, groups=2),
        "shortcut": draw.unit(6, 5, (1, 1), stride=(2, 1)),
    }
    y, saved = device.resnet_basic_block_training(x, **units, momentum=0.75, find_max=True)
    normalised = {}
    for name, unit in units.items():
        step, window = (
            getattr(saved, name),
            {key: vars(unit)[key] for key in ("stride", "padding", "dilation", "groups")},
        )
        assert_close(step.output, reference.conv(step.input, unit.weight, **window))
        normalised[name], stats = reference.batch_norm_training(
            step.output, unit.mean, unit.var, unit.scale, unit.bias, momentum=0.75
        )
        for field, expected in vars(stats).items():
            assert_close(getattr(step.stats, field), expected)
        assert_close(step.input_max, np.abs(step.input).max(), bound=0)
        assert_close(step.weight_max, np.abs(unit.weight.astype(dtype)).max(), bound=0)
    np.testing.assert_array_equal([saved.conv1.input, saved.shortcut.input], [x, x])
    assert_close(saved.conv2.input, np.maximum(normalised["conv1"], 0))
    assert_close(y, np.maximum(normalised["conv2"] + normalised["shortcut"], 0))


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("channels", [256, 257, 600])
def test_blocks_fold_norms_of_many_channels_and_mixed_types(device, draw, channels, prepared):
    def unit(scale, bias, mean, var):
        norm = {"scale": scale, "bias": bias, "mean": mean, "var": var}
        arrays = {name: kind and (draw.array(channels) ** 2 + 0.5).astype(kind) for name, kind in norm.items()}
        return ndnn.ConvBN(draw.array((channels, 1, 1)), groups=channels, **arrays)

    x, units = draw.array((2, channels, 3)), (unit("f2", "f8", "f4", "f2"), unit(None, None, "f2", "f8"))
    y = device.call(ndnn.ResNetBasicBlock(*units), x) if prepared else device.resnet_basic_block(x, *units)
    assert_close(y, reference.resnet_basic_block(x, *units))


def test_pad_weights(device):
    weight = np.arange(6, dtype=np.float16).reshape(2, 3)
    np.testing.assert_array_equal(device.pad_weights(weight), np.pad(weight, (0, 4)), strict=True)


@pytest.mark.parametrize("pooling_type", ["max", "avg"])
@pytest.mark.parametrize("name", ["pool2d", "pool3d"])
def test_paddle_pooling_shrinks_a_large_kernel(device, draw, name, pooling_type):
    x = draw.array((1, 2, 3, 4, 5)[: 2 + int(name[4])])
    check(device, name, x, kernel_size=6, paddings=1, pooling_type=pooling_type, exclusive=False)


@pytest.mark.parametrize("how", ["global_pooling", "adaptive"])
def test_paddle_pooling_of_an_empty_axis(device, how):
    flat, solid, options = np.ones((2, 3, 0, 4), np.float32), np.ones((2, 3, 0, 4, 4), np.float32), {how: True}
    size = 2 if how == "adaptive" else 1
    for y, value in [
        (device.pool2d(flat, 2, **options), 0),
        (device.pool2d(flat, 2, pooling_type="avg", **options), np.nan),
        (device.pool3d(solid, 2, **options)[..., 0], 0),
        (device.pool3d(solid, 2, pooling_type="avg", **options)[..., 0], 0),
        *zip(device.max_pool2d_with_index(flat, 2, **options), (np.nan, 0), strict=True),
    ]:
        assert y.shape == (2, 3, size, size)
        np.testing.assert_array_equal(y, value)


@each_function
@drawn(4)
def test_empty_batch(device, draw, name):
    case = draw.case(name)
    case.empty_the_batch()
    case.check(device, prepared=draw.flag())


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("axis", "CH")
def test_norms_of_no_elements(device, data_format, axis):
    x = np.ones([0 if name == axis else 3 for name in data_format], np.float32)
    old = np.full(x.shape[data_format.index("C")], 2.0)
    check(device, "affine_channel", x, scale=old, data_format=data_format)
    check(device, "instance_norm", x, return_stats=True, data_format=data_format)
    for name in ("batch_norm", "batch_norm_training"):
        check(device, name, x, mean=old, var=old, data_format=data_format)


def test_pooling_of_no_channels(device):
    x = np.ones((2, 0, 6, 6), np.float32)
    for name in ("max_pool", "avg_pool", "pool2d", "max_pool2d_with_index"):
        check(device, name, x, kernel_size=2)
    for name in ("adaptive_max_pool", "adaptive_avg_pool"):
        check(device, name, x, output_size=2)


@pytest.mark.parametrize(("depth", "columns"), [(0, 3), (3, 0), (0, 0)])
def test_fc_of_empty_weights(device, depth, columns):
    weight, bias = np.ones((depth, columns)), np.arange(columns) - 1.0
    check(device, "fc", np.ones((2, depth), np.float32), weight=weight, bias=bias, activation="relu")


def test_norms_take_any_number_of_axes_by_default(device, draw):
    x = draw.array((2, 3, 2, 2, 2, 2))
    check(device, "batch_norm_training", x, mean=np.zeros(3), var=np.ones(3))
