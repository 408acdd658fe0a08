"""Each operator in plain float64 NumPy, under ndnn's signatures. It shares no code with ndnn.

Arguments are trusted, except that windows which do not fit raise `Refused`.
"""

import math
from types import SimpleNamespace

import numpy as np


class Refused(ValueError):
    pass


def _wide(array, rounded_to=None, default=None):
    array = np.asarray(default if array is None else array)
    return array.astype(rounded_to or array.dtype).astype(np.float64)


def standard(x, data_format):
    """`x` as (N, C, *spatial), and the function that gives such an array the axes of `x` again."""
    if data_format is None:
        return x, lambda y: y
    names = data_format.upper()
    missing = "".join(name for name in "NC" if name not in names)
    places = [(missing + names).index(name) for name in "NC"]
    x = np.moveaxis(x[(None,) * len(missing)], places, (0, 1))
    return np.ascontiguousarray(x), lambda y: np.moveaxis(y, (0, 1), places)[(0,) * len(missing)]


def _times(v, factor):
    """`v * factor`, which is 0 where the factor is, even for an infinite `v`."""
    return np.where(factor == 0, 0, v) * factor


def _sigmoid(v):
    return np.exp(np.minimum(v, 0)) / (1 + np.exp(-np.abs(v)))


def _hardsigmoid(v):
    return np.clip(v + 3, 0, 6) / 6


ACTIVATIONS = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "relu6": lambda v: np.clip(v, 0, 6),
    "leaky_relu": lambda v, slope=0.01: _times(v, np.where(v > 0, 1, np.where(np.isnan(v), 1, slope))),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda v: _times(v, _sigmoid(v)),
    "gelu": lambda v: _times(v, np.vectorize(math.erfc, otypes=[float])(-v / math.sqrt(2)) / 2),
    "gelu_tanh": lambda v: _times(v, _sigmoid(2 * math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v: _times(v, _hardsigmoid(v)),
}


def _epilogue(y, like, activation, residual=None):
    name, *slope = activation if isinstance(activation, tuple | list) else [activation]
    return ACTIVATIONS[name](y + _wide(residual, like.dtype, default=0), *slope)


def activate(x, activation, *, residual=None):
    return _epilogue(_wide(x), x, activation, residual)


def _channels(values, default, ndim):
    """One value for each channel, or a row of them for each sample."""
    values = np.atleast_1d(_wide(values, default=default))
    return values.reshape(values.shape + (1,) * (ndim - 2))


def per_axis(value, rank):
    return [int(item) for item in value] if np.ndim(value) else [int(value)] * rank


def windows(sizes, kernel, stride, padding, dilation, ceil_mode=False):
    """For each axis: every window's taps as a range of positions in the data, and the padding (before, after)."""
    rank = len(sizes)
    pads = padding if isinstance(padding, list | tuple | np.ndarray) else [padding] * rank
    for size, taps, step, gap, pad in zip(
        sizes, *(per_axis(v, rank) for v in (kernel, stride, dilation)), pads, strict=True
    ):
        span = gap * (taps - 1) + 1
        if isinstance(pad, str):
            total = max((math.ceil(size / step) - 1) * step + span - size, 0) if pad.lower() == "same" else 0
            pad = total // 2, total - total // 2
        before, after = per_axis(pad, 2)
        room = size + before + after - span
        starts = range(-before, (-(-room // step) if ceil_mode else room // step) * step - before + 1, step)
        if ceil_mode and starts and starts[-1] >= size:
            starts = starts[:-1]
        if not starts:
            raise Refused("no output")
        yield [range(start, start + span, gap) for start in starts], (before, after)


def _within(taps, low, high):
    return taps[max(0, -((taps.start - low) // taps.step)) : max(0, -((taps.start - high) // taps.step))]


def fc(x, weight, bias=None, *, activation=None, residual=None, in_num_col_dims=None, padding_weights=False):
    weight = np.asarray(weight)[:-4, :-4] if padding_weights else weight
    kept = x.shape[: -1 if in_num_col_dims is None else in_num_col_dims]
    y = _wide(x).reshape(*kept, len(weight)) @ _wide(weight, x.dtype)
    return _epilogue(y + _wide(bias, default=0).ravel(), x, activation, residual)


def conv(
    x, weight, bias=None, *, stride=1, padding=0, dilation=1, groups=1, activation=None, residual=None, data_format=None
):
    data, restore = standard(_wide(x), data_format)
    weight = _wide(weight, x.dtype)
    (batch, _, *sizes), (outputs, inputs, *kernel) = data.shape, weight.shape
    axes = [np.array(taps) for taps, _ in windows(sizes, kernel, stride, padding, dilation)]
    axes = [np.where((taps >= 0) & (taps < size), taps, size) for taps, size in zip(axes, sizes, strict=True)]
    data = np.pad(data, [(0, 0)] * 2 + [(0, 1)] * len(sizes))  # one zero, past each axis, stands for all padding
    shape = [len(taps) for taps in axes]
    y = np.zeros((batch, groups, outputs // groups, math.prod(shape)))
    for tap in np.ndindex(*kernel):
        seen = data
        for axis, taps in enumerate(axes):
            seen = seen.take(taps[:, tap[axis]], axis + 2)
        matrix = np.ascontiguousarray(weight[(..., *tap)]).reshape(groups, -1, inputs)
        y += matrix @ seen.reshape(batch, groups, inputs, y.shape[-1])
    y = y.reshape(batch, outputs, *shape) + _channels(bias, 0, data.ndim)
    return _epilogue(restore(y), x, activation, residual)


def affine_channel(x, scale, bias=None, *, activation=None, residual=None, data_format=None):
    data, restore = standard(_wide(x), data_format)
    y = restore(data * _channels(scale, 1, data.ndim) + _channels(bias, 0, data.ndim))
    return _epilogue(y, x, activation, residual)


def batch_norm(x, mean, var, scale=None, bias=None, *, epsilon=1e-5, activation=None, residual=None, data_format=None):
    data, restore = standard(_wide(x), data_format)
    y = (data - _channels(mean, 0, data.ndim)) / np.sqrt(_channels(var, 1, data.ndim) + epsilon)
    return _epilogue(restore(affine_channel(y, scale, bias)), x, activation, residual)


def _standardize(data, kept_axes, epsilon):
    rows = np.ascontiguousarray(data).reshape(*data.shape[:kept_axes], math.prod(data.shape[kept_axes:]))
    if not rows.size:
        zeros = np.zeros(rows.shape[:-1])
        return data, SimpleNamespace(mean=zeros, var=zeros, invstd=zeros)
    mean = rows.mean(-1)
    centred = rows - mean[..., None]
    centred -= centred.mean(-1, keepdims=True)  # what rounding took off the mean
    var = (centred**2).mean(-1)
    invstd = 1 / np.sqrt(var + epsilon)
    y = np.where(var[..., None] == 0, 0, centred * invstd[..., None])
    return y.reshape(data.shape), SimpleNamespace(mean=mean, var=var, invstd=invstd)


def instance_norm(
    x, scale=None, bias=None, *, epsilon=1e-5, activation=None, residual=None, return_stats=False, data_format=None
):
    data, restore = standard(_wide(x), data_format)
    y, stats = _standardize(data, 2, epsilon)
    y = _epilogue(restore(affine_channel(y, scale, bias)), x, activation, residual)
    return (y, stats) if return_stats else y


def batch_norm_training(
    x, mean, var, scale=None, bias=None, *, momentum=0.9, epsilon=1e-5, activation=None, residual=None, data_format=None
):
    data, restore = standard(_wide(x), data_format)
    y, stats = _standardize(data.swapaxes(0, 1), 1, epsilon)
    momentum = float(momentum) if x.size else 1
    stats.running_mean = momentum * _wide(mean) + (1 - momentum) * stats.mean
    stats.running_var = momentum * _wide(var) + (1 - momentum) * stats.var
    return _epilogue(restore(affine_channel(y.swapaxes(0, 1), scale, bias)), x, activation, residual), stats


def _fixed(sizes, kernel_size, stride, padding, dilation, ceil_mode, exclusive=True):
    """For each axis: the positions of each window's data, and each window's divisor."""
    axes = windows(sizes, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)
    for size, (taps, (before, after)) in zip(sizes, axes, strict=True):
        counted = (0, size) if exclusive else (-before, size + after)
        yield [_within(each, 0, size) for each in taps], [len(_within(each, *counted)) for each in taps]


def _adaptive(sizes, output_size):
    for size, count in zip(sizes, per_axis(output_size, len(sizes)), strict=True):
        taps = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        yield taps, [len(each) for each in taps]


def _pool(x, data_format, find_windows, *window, average=False, return_indices=False):
    y, restore = standard(_wide(x), data_format)
    sizes = y.shape[2:]
    indices = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), y.shape)
    # The last axis goes first, so that the first maximum is the first in row-major order.
    for axis, (taps, divisors) in reversed(list(enumerate(find_windows(sizes, *window), 2))):
        if not all(taps):
            raise Refused("a window with no data")
        lengths, (starts, steps) = np.array([len(each) for each in taps]), np.array([(t.start, t.step) for t in taps]).T
        slots = np.arange(lengths.max())
        places = starts[:, None] + np.minimum(slots, lengths[:, None] - 1) * steps[:, None]  # short ones repeat a tap
        values = np.moveaxis(y, axis, -1).take(places, -1)
        if average:
            y = np.moveaxis(np.where(slots < lengths[:, None], values, 0).sum(-1) / divisors, -1, axis)
        else:
            best = np.moveaxis(places[np.arange(len(taps)), values.argmax(-1)], -1, axis)
            y, indices = np.take_along_axis(y, best, axis), np.take_along_axis(indices, best, axis)
    return (restore(y), restore(indices)) if return_indices else restore(y)


def max_pool(
    x, kernel_size, stride=None, padding=0, *, dilation=1, ceil_mode=False, return_indices=False, data_format=None
):
    return _pool(
        x, data_format, _fixed, kernel_size, stride, padding, dilation, ceil_mode, return_indices=return_indices
    )


def avg_pool(x, kernel_size, stride=None, padding=0, *, dilation=1, ceil_mode=False, exclusive=True, data_format=None):
    return _pool(x, data_format, _fixed, kernel_size, stride, padding, dilation, ceil_mode, exclusive, average=True)


def adaptive_max_pool(x, output_size, *, return_indices=False, data_format=None):
    return _pool(x, data_format, _adaptive, output_size, return_indices=return_indices)


def adaptive_avg_pool(x, output_size, *, data_format=None):
    return _pool(x, data_format, _adaptive, output_size, average=True)


def _or_filled(x, data_format, value):
    """`x`, or if a spatial axis is empty, one element of `value` in each channel."""
    data, restore = standard(x, data_format)
    return x if all(data.shape[2:]) else restore(np.full(data.shape[:2] + (1,) * (data.ndim - 2), float(value)))


def paddle_pairs(paddings, rank):
    flat = isinstance(paddings, list | tuple) and len(paddings) == 2 * rank
    return np.reshape(paddings, (rank, 2)) if flat else paddings


def pool2d(
    x,
    kernel_size,
    strides=1,
    paddings=0,
    *,
    ceil_mode=False,
    exclusive=True,
    data_format=None,
    pooling_type="max",
    global_pooling=False,
    adaptive=False,
    padding_algorithm="EXPLICIT",
):
    data_format = None if data_format == "AnyLayout" else data_format
    sizes, average = standard(x, data_format)[0].shape[2:], pooling_type == "avg"
    if global_pooling or adaptive:
        x = _or_filled(x, data_format, np.nan if average and len(sizes) == 2 else 0)
        return _pool(x, data_format, _adaptive, 1 if global_pooling else kernel_size, average=average)
    padding = paddle_pairs(paddings, len(sizes)) if padding_algorithm == "EXPLICIT" else padding_algorithm
    pads = [pad for _, pad in windows(sizes, 1, 2**31, padding, 1)]
    if str(padding).lower() != "same":
        kernel_size = np.minimum(kernel_size, np.add(sizes, np.sum(pads, 1)))
    return _pool(x, data_format, _fixed, kernel_size, strides, padding, 1, ceil_mode, exclusive, average=average)


pool3d = pool2d


def max_pool2d_with_index(
    x, kernel_size, strides=1, paddings=0, *, dilations=1, global_pooling=False, adaptive=False, ceil_mode=False
):
    if global_pooling or adaptive:
        return adaptive_max_pool(_or_filled(x, None, np.nan), 1 if global_pooling else kernel_size, return_indices=True)
    return _pool(
        x, None, _fixed, kernel_size, strides, paddle_pairs(paddings, 2), dilations, ceil_mode, return_indices=True
    )


def resnet_basic_block_training(
    x,
    conv1,
    conv2,
    shortcut=None,
    *,
    momentum=0.9,
    epsilon=1e-5,
    use_global_stats=False,
    find_max=False,
    data_format=None,
):
    def run(unit, source, activation=None, residual=None):
        weight = _wide(unit.weight, x.dtype)
        window = {name: getattr(unit, name) for name in ("stride", "padding", "dilation", "groups")}
        output = conv(source, weight, data_format=data_format, **window)
        if residual is not None and residual.shape != output.shape:
            raise Refused("branches differ")
        norm = output, unit.mean, unit.var, unit.scale, unit.bias
        options = {"epsilon": epsilon, "activation": activation, "residual": residual, "data_format": data_format}
        if use_global_stats:
            y, mean, var = batch_norm(*norm, **options), _wide(unit.mean), _wide(unit.var)
            stats = SimpleNamespace(
                mean=mean, var=var, invstd=(var + epsilon) ** -0.5, running_mean=mean, running_var=var
            )
        else:
            y, stats = batch_norm_training(*norm, momentum=momentum, **options)
        input_max, weight_max = (np.abs(array).max(initial=0) if find_max else None for array in (source, weight))
        return y, SimpleNamespace(input=source, output=output, stats=stats, input_max=input_max, weight_max=weight_max)

    hidden, first = run(conv1, _wide(x), "relu")
    skip, third = run(shortcut, _wide(x)) if shortcut else (_wide(x), None)
    y, second = run(conv2, hidden, "relu", skip)
    return y, SimpleNamespace(conv1=first, conv2=second, shortcut=third)


def resnet_basic_block(*arguments, **options):
    return resnet_basic_block_training(*arguments, use_global_stats=True, **options)[0]


def resnet(state, x):
    def unit(source, convolution, norm, stride=1, **epilogue):
        weight = _wide(state[f"{convolution}.weight"], x.dtype)
        parameters = (state[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return batch_norm(conv(source, weight, stride=stride, padding=weight.shape[-1] // 2), *parameters, **epilogue)

    y = max_pool(unit(_wide(x), "conv1", "bn1", 2, activation="relu"), 3, 2, 1)
    for name in sorted(key.removesuffix(".conv2.weight") for key in state if key.endswith(".conv2.weight")):
        stride = 2 if f"{name}.downsample.0.weight" in state else 1
        skip = unit(y, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else y
        hidden = unit(y, f"{name}.conv1", f"{name}.bn1", stride, activation="relu")
        y = unit(hidden, f"{name}.conv2", f"{name}.bn2", activation="relu", residual=skip)
    return fc(y.mean((2, 3)), _wide(state["fc.weight"], x.dtype).T, state["fc.bias"])
