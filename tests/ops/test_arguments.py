"""What each argument accepts, and how it refuses the rest."""

import dataclasses
import inspect
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ndnn
import reference
from accuracy import assert_close
from backends import map_arrays
from cases import LAYERS, NAMES, Case, each_function
from processes import python

X, ONES, WEIGHT = np.ones((2, 4, 6, 6), np.float32), np.ones(4), np.ones((4, 4, 3, 3))
UNIT = ndnn.ConvBN(WEIGHT, scale=ONES, bias=ONES, mean=ONES, var=ONES, padding=1)
REQUIRED = {"x": X, "weight": WEIGHT, "kernel_size": 2, "output_size": 2, "conv1": UNIT, "conv2": UNIT}
REQUIRED |= dict.fromkeys(("query", "key", "value"), X)
REQUIRED |= {"activation": "tanh", "groups": 2}
REQUIRED |= dict.fromkeys(("scale", "slope", "mean", "var"), ONES)


def valid(name, **changes):
    required = {key: REQUIRED[key] for key, each in parameters(name).items() if each.default is each.empty}
    special = {"fc": {"weight": np.ones((6, 4))}, "pool3d": {"x": X[..., None].repeat(2, -1)}}
    return Case(name, required | special.get(name, {}) | changes)


def parameters(name):
    return inspect.signature(getattr(ndnn, name)).parameters


def unit(**changes):
    return dataclasses.replace(UNIT, **changes)


def tensor(device=1, **attributes):
    return SimpleNamespace(__dlpack__=X.__dlpack__, __dlpack_device__=lambda: (device, 0), **attributes)


NO_ARRAYS = ["text", X.astype(complex), np.ma.masked_array(ONES), tensor(requires_grad=True), tensor(device=4), {}]
NO_INTEGERS = [1.5, 2.0, True, "2", [1.0, 1], b"2", {1, 2}]
NO_FLAGS = ["no", ONES, None]
BAD_SIZES = [0, -1, 2**31, 10**30, [1, 0], [], [1] * 5, range(1, 10**12)]
BAD_CHANNELS = [np.ones(3), np.ones((4, 1)), 1.0, [[1], [1, 2]]]
# For each argument of any function: values that are a TypeError, and values that are a ValueError.
REFUSED = {
    "x": ([*NO_ARRAYS, None, X.astype(int), X.astype(bool), X.astype(object)], [np.float32(1), [[1.0], [1.0, 2.0]]]),
    "weight": (
        [*NO_ARRAYS, None],
        [ONES, WEIGHT[0], WEIGHT[:, :3], np.ones((5, 4)), np.ones((4, 4, 7, 7)), WEIGHT[:0]],
    ),
    "query key value": ([*NO_ARRAYS, None, X.astype(int), X.astype(bool)], [X[0, 0], X[:1], X[..., :4, :]]),
    "mask": ([*NO_ARRAYS, np.ones(4, int), [1, 0, 1, 1]], [np.ones(3), X[None, ..., :4], np.ones((2, 4), bool)]),
    "lengths": ([4, "4", [4.0], [True], ONES, [[4]], {4}], [[4], [], [5, -1]]),
    "attention.scale": (["1", ONES, 1j], [np.nan, np.inf, 10**400]),
    "scale bias": (NO_ARRAYS, BAD_CHANNELS),
    "mean var slope": ([*NO_ARRAYS, None], BAD_CHANNELS),
    "residual": (NO_ARRAYS, [ONES, X[:1], 0.0]),
    "out": ([[0.0], X.astype(np.float64), tensor(), np.ma.masked_array(X)], [X[:1], X.ravel()]),
    "stride strides dilation dilations output_size": (NO_INTEGERS, BAD_SIZES),
    "kernel_size": ([*NO_INTEGERS, None], BAD_SIZES),
    "padding paddings": (
        [1.5, True, None, [1, 0.5]],
        [-1, 2**31, "full", "", [1] * 5, [(1, 1, 1)] * 2, [(0, -1)] * 2],
    ),
    "output_padding": (NO_INTEGERS, [-1, 1, 2**31, [0] * 5]),
    "precision": ([None, True, 16], ["half", "Fast", ""]),
    "padding_mode": ([1, ["reflect"]], ["mirror", "", "Zeros"]),
    "mode": ([1], ["bicubic", "", None]),
    "groups": ([1.0, "1", None, [1]], [0, -1, 2, 3, 2**64]),
    "axis": ([1.0, "1", None, True, [0.5]], [4, -5, 2**64]),
    "in_num_col_dims": ([1.0, "1", True], [-1, 1, 4, 2**64]),
    "activation": ([True, np.maximum], ["selu", "", "ReLU", ("relu", 0.1), ("leaky_relu", np.nan)]),
    "data_format": ([1, list("NCHW")], ["NCL", "", "NCWH", "NHWCC", "CNHW"]),
    "epsilon": (["1e-5", None, 1j, ONES], [-1e-9, np.nan, np.inf, 10**400]),
    "momentum": (["0.9", None], [-0.1, 1.1, np.nan]),
    "pooling_type padding_algorithm": ([1], ["lp", None]),
    "conv1 conv2 shortcut": (
        [WEIGHT, vars(UNIT), unit(mean=None), unit(weight=np.ma.masked_array(WEIGHT))],
        [
            unit(var=ONES[:3]),
            unit(weight=WEIGHT[:, :3]),
            unit(stride=0),
            unit(groups=0),
        ],
    ),
    "ceil_mode exclusive return_indices global_pooling adaptive align_corners antialias": (NO_FLAGS, []),
    "causal return_stats padding_weights use_global_stats find_max": (NO_FLAGS, []),
}
REFUSED = {argument: values for arguments, values in REFUSED.items() for argument in arguments.split()}


def is_fit_to_transpose(argument, value):
    """A transposed convolution takes its output channels from the weight, and any size of filter."""
    if argument == "weight":
        return np.shape(value) in [(4, 3, 3, 3), (4, 4, 7, 7)]
    return argument == "groups" and value == 2


@pytest.mark.parametrize(("name", "argument"), [(name, argument) for name in NAMES for argument in parameters(name)])
def test_a_bad_argument_is_named_before_anything_is_written(name, argument):
    y = valid(name).function()(**valid(name).arguments)
    out = {"out": np.full_like(y[0] if isinstance(y, tuple) else y, 7)} if "out" in parameters(name) else {}
    for error, values in zip(
        (TypeError, ValueError), REFUSED.get(f"{name}.{argument}", REFUSED[argument]), strict=True
    ):
        for value in values:
            if name == "activate" and argument == "x" and np.isscalar(value) and error is ValueError:
                continue  # it takes any shape
            if ("pool" in name or name == "resize") and argument == "x" and getattr(value, "dtype", None) == np.bool_:
                continue  # it takes masks
            if name == "conv_transpose" and is_fit_to_transpose(argument, value):
                continue
            if name == "group_norm" and argument == "groups" and value == 2:
                continue  # it has no weight to disagree with
            case = valid(name, **out | {argument: value})
            for prepared in (False, True):
                with pytest.raises(error, match=rf"(?s)(?=.*\b{argument}\b).*; (expected|pass|name its axes)"):
                    case.function(prepared)(**case.arguments)
    assert all((array == 7).all() for array in out.values())


def test_a_read_only_out_is_refused():
    with pytest.raises(ValueError, match="out is read-only"):
        ndnn.affine_channel(X, ONES, out=np.broadcast_to(X, X.shape))


@pytest.mark.parametrize(
    ("x", "advice"),
    [
        (X.astype(np.uint8), "astype"),
        ([[1, 2]], "astype"),
        (tensor(requires_grad=True), r"\.detach\(\)"),
        (tensor(stop_gradient=False), r"\.detach\(\)"),
    ],
)
def test_a_wrong_x_says_how_to_convert(x, advice):
    with pytest.raises(TypeError, match=advice):
        ndnn.affine_channel(x, ONES)


@pytest.mark.parametrize(
    "name", ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "instance_norm", "group_norm"]
)
@pytest.mark.parametrize(("x", "likely"), [(X[0], "'HWC', 'CHW'.*'NCL'"), (X[0, 0], "'HW'"), (X[0, 0, 0], "'L'")])
def test_a_lone_image_is_never_misread(name, x, likely):
    with pytest.raises(ValueError, match=f"data_format.*{likely}"):
        getattr(ndnn, name)(**valid(name, x=x).arguments)


@pytest.mark.parametrize("name", ["resnet_basic_block", "resnet_basic_block_training"])
@pytest.mark.parametrize("argument", ["conv1", "conv2", "shortcut"])
def test_branches_of_different_shapes_are_refused(name, argument):
    for other in (unit(stride=(1, 2)), unit(padding=0), unit(stride=6)):  # the last would broadcast
        with pytest.raises(ValueError, match=r"shortcut.*shape.*conv2"):
            getattr(ndnn, name)(**valid(name, **{argument: other}).arguments)


@each_function
def test_complex_data_is_sent_to_the_recipe(name):
    for argument, array in valid(name).arguments.items():
        if isinstance(array, np.ndarray):
            for value in (array.astype(np.complex64), (array * 1j).tolist()):
                case = valid(name, **{argument: value})
                for prepared in (False, True):
                    with pytest.raises(TypeError, match=rf"^{argument} is complex.*docs/porting\.md") as error:
                        case.function(prepared)(**case.arguments)
                    assert "astype" not in str(error.value)


WITH_CHANNELS = [
    name for name in NAMES if "data_format" in parameters(name) and "pool" not in name and name != "resize"
]


@pytest.mark.parametrize("name", WITH_CHANNELS)
@pytest.mark.parametrize(
    ("shape", "given", "read", "fits"),
    [
        ((2, 6, 6, 4), None, "NCHW", "NHWC"),
        ((6, 6, 4), None, "NCL", "HWC"),
        ((4, 6, 6), None, "NCL", "CHW"),
        ((2, 4, 6, 6), "nhwc", "NHWC", "NCHW"),
    ],
)
def test_a_wrong_format_says_how_x_was_read_and_what_would_fit(name, shape, given, read, fits):
    if name in ("instance_norm", "group_norm") and len(shape) == 3:
        given = read
    case = valid(name, x=np.ones(shape, np.float32), data_format=given, **{"scale": ONES} if "norm" in name else {})
    for prepared in (False, True):
        with pytest.raises(ValueError, match=f"read as '{read}'. data_format='{fits}'.* would fit"):
            case.function(prepared)(**case.arguments)
    case.arguments["data_format"] = fits
    case.function()(**case.arguments)


def test_no_format_is_suggested_if_none_fits():
    with pytest.raises(ValueError, match=r"read as 'NCHW'$"):
        ndnn.conv(X[:, :3], WEIGHT)


@pytest.mark.parametrize("pool", [ndnn.max_pool, ndnn.avg_pool])
def test_a_window_wider_than_the_channels_suggests_channels_last(pool):
    with pytest.raises(ValueError, match=r"read as 'NCHW'. data_format='NHWC'"):
        pool(np.ones((1, 8, 8, 3)), 4)


@pytest.mark.parametrize(
    ("shape", "advice"),
    [((5, 6), "weight.T"), ((144, 5), "in_num_col_dims=1"), ((5, 144), "weight.T with in_num_col_dims=1")],
)
def test_fc_says_what_would_fit(shape, advice):
    weight = np.ones(shape)
    for call in (lambda: ndnn.fc(X, weight, np.ones(5)), lambda: ndnn.FC(weight)(X)):
        with pytest.raises(ValueError, match=re.escape(f". {advice} would fit")):
            call()


def test_a_layer_tells_a_transposed_weight_by_its_bias():
    with pytest.raises(ValueError, match=r"weight\.T would fit"):
        ndnn.FC(np.ones((5, 6)), np.ones(5))


def test_a_bare_kernel_is_told_to_add_its_channels():
    with pytest.raises(ValueError, match=r"pass weight\[None, None\]"):
        ndnn.conv(np.ones((5, 5)), np.ones((3, 3)), data_format="HW")


def test_an_activation_s_name_points_to_activate():
    with pytest.raises(AttributeError, match=r"Use ndnn.activate\(x, 'relu'\)"):
        ndnn.relu  # noqa: B018


def test_a_conv_bn_is_no_weight():
    for call in (lambda: ndnn.conv(X, UNIT), lambda: ndnn.Conv(UNIT)):
        with pytest.raises(TypeError, match=r"weight is a ConvBN.*Conv\.from_conv_bn"):
            call()


@each_function
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "factor", [1e-21, 1e-60, 1e60, np.finfo(np.longdouble).tiny, np.finfo(np.longdouble).max], ids=str
)
def test_numpy_s_error_settings_do_not_reach_our_arithmetic(cpu, name, dtype, factor):
    optional = {"bias": ONES, "scale": ONES, "residual": X, "padding": 1, "use_global_stats": True, "find_max": True}
    case = valid(name, **{key: value for key, value in optional.items() if key in parameters(name)})
    if name == "fc":
        case.arguments["residual"] = X[..., :4]
    if name in ("layer_norm", "rms_norm"):
        case.arguments["axis"] = 1
    if name == "attention":  # only its mask may have another type
        case.arguments |= {"mask": ONES, "scale": None}
    arguments = map_arrays(lambda array: np.full(array.shape, factor), case.arguments)
    for prepared in (False, True):
        for batch in (len(X), 0):
            typed = {"x", "query", "key", "value"} & case.arguments.keys()
            changes = {key: case.arguments[key][:batch].astype(dtype) for key in typed}
            changes |= {} if batch else {"residual": None}
            changes = {key: value for key, value in changes.items() if key in arguments}
            with np.errstate(all="ignore"):
                quiet = case.function(prepared)(**arguments | changes)
            with np.errstate(all="raise"), warnings.catch_warnings():
                warnings.simplefilter("error")
                strict = case.function(prepared)(**arguments | changes)
            np.testing.assert_array_equal(*(each[0] if isinstance(each, tuple) else each for each in (strict, quiet)))


def test_numpy_s_error_settings_do_not_reach_the_packing_of_a_faint_filter(cpu, draw):
    x, weight = draw.array((1, 64, 28, 28)), draw.weight(64, 64, (3, 3))
    weight[3] *= 1e-21
    weight[:, 5] *= 1e-21
    with np.errstate(all="raise"):
        results = ndnn.conv(x, weight), ndnn.Conv(weight)(x)
    for y in results:
        assert_close(y, reference.conv(x, weight))


def test_conv_needs_a_channel_axis_for_several_outputs():
    with pytest.raises(ValueError, match="data_format has no C"):
        ndnn.conv(X[0, 0], WEIGHT[:, :1], data_format="HW")


def test_padded_weights_must_have_their_padding():
    with pytest.raises(ValueError, match=r"weight.*padding_weights"):
        ndnn.fc(X, np.ones((10, 3)), padding_weights=True)


def test_indices_of_a_huge_channel_are_refused_before_it_is_read():
    x = np.broadcast_to(np.float16(0), (2**10, 1, 2**16, 2**15))
    for pool in (ndnn.max_pool, ndnn.adaptive_max_pool, ndnn.max_pool2d_with_index):
        with pytest.raises(ValueError, match=r"2\*\*31"):
            pool(x, 2, **{} if pool is ndnn.max_pool2d_with_index else {"return_indices": True})


@pytest.mark.parametrize("size", [2**22, 2**31 - 1])
def test_a_result_too_large_to_allocate_is_refused(size):
    for call in (
        lambda: ndnn.adaptive_avg_pool(X, size),
        lambda: ndnn.conv(X, WEIGHT, padding=size),
        lambda: ndnn.max_pool(X, size, 1, size - 1),
        lambda: ndnn.fc(np.ones((size, 4, 0)), np.ones((0, size))),
    ):
        with pytest.raises((MemoryError, ValueError)):
            call()


@pytest.mark.parametrize("two", [np.int8(2), np.uint64(2), np.array(2), np.array([2, 2]), [2, np.int32(2)]], ids=repr)
def test_numpy_integers_are_integers(draw, two):
    x = draw.array(X.shape)
    assert_close(ndnn.avg_pool(x, two, two, two, dilation=two), reference.avg_pool(x, 2, 2, 2, dilation=2))
    y = ndnn.conv(x, WEIGHT[:, :2], stride=two, padding=two, dilation=two, groups=np.int64(2))
    assert_close(y, reference.conv(x, WEIGHT[:, :2], stride=2, padding=2, dilation=2, groups=2))


def test_numpy_scalars_are_numbers_and_flags(draw):
    options = {"epsilon": np.float32(0.5), "momentum": np.array(0.25), "use_global_stats": np.False_, "find_max": 1}
    case = valid("resnet_basic_block_training", x=draw.array(X.shape), **options)
    case.verify(case.function()(**case.arguments))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.longdouble])
def test_parameters_may_have_any_real_type(dtype):
    for name in ("fc", "conv", "batch_norm"):
        case = valid(name, bias=ONES)
        case.arguments = {key: value if key == "x" else value.astype(dtype) for key, value in case.arguments.items()}
        for prepared in (False, True):
            case.verify(case.function(prepared)(**case.arguments))


def test_global_and_adaptive_paddle_pooling_ignore_strides_and_padding():
    assert ndnn.pool2d(X, [0, 0], 0, -1, global_pooling=True).shape == (2, 4, 1, 1)
    assert ndnn.max_pool2d_with_index(X, 3, 0, -1, adaptive=True)[1].shape == (2, 4, 3, 3)


@each_function
def test_defaults(draw, name):
    case = valid(name)
    case.arguments[case.first] = draw.array(case.arguments[case.first].shape)
    case.verify(case.function()(**case.arguments))


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_the_defaults_of_its_function(name):
    for key, parameter in inspect.signature(LAYERS[name]).parameters.items():
        assert (parameter.default, parameter.kind) == (parameters(name)[key].default, parameters(name)[key].kind)


def test_records_are_frozen_and_do_not_unpack():
    saved = ndnn.resnet_basic_block_training(X, UNIT, UNIT)[1]
    for record in (UNIT, saved, saved.conv1, saved.conv1.stats, ndnn.instance_norm(X, return_stats=True)[1]):
        with pytest.raises(TypeError):
            iter(record)
        with pytest.raises(AttributeError):
            setattr(record, dataclasses.fields(record)[0].name, None)


def test_import_brings_nothing_but_numpy():
    script = """
        import sys, numpy
        before = set(sys.modules)
        import ndnn
        ndnn.max_pool(numpy.ones((1, 1, 2, 2)), 2)
        print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
    """
    assert {name for name in python(script).split() if "cython" not in name.lower()} <= {"ndnn", "numpy"}


def test_the_stub_has_every_public_name():
    stub = {"__package__": "ndnn"}
    exec(Path(ndnn.__file__).with_suffix(".pyi").read_text(), stub)
    assert {name: stub[name] for name in stub["__all__"]} == {name: getattr(ndnn, name) for name in ndnn.__all__}


@pytest.mark.parametrize(
    ("channels", "shape", "advice"),
    [(3, (5, 5, 3, 8), "weight.transpose(3, 2, 0, 1)"), (8, (8, 1, 3, 3), "groups=8"), (8, (6, 4, 3, 3), "groups=2")],
)
def test_a_convolution_names_the_order_or_the_groups_that_would_fit_its_weight(channels, shape, advice):
    with pytest.raises(ValueError, match=re.escape(f"{advice} would fit")):
        ndnn.conv(np.ones((20, 21, channels)), np.ones(shape), data_format="HWC")
