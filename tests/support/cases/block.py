"""Valid calls of the ResNet basic block."""

import dataclasses
import math

import numpy as np

import reference

from . import edges
from .draw import DIFFERENTIABLE, generates


def _usual_shape(draw, rank, projected, least_outputs, most_pixels):
    """The batch, the sizes, and each convolution's kernel and window."""
    stride = draw.each_axis(rank, 2, 1) if projected else 1
    kernels = [reference.per_axis(draw.each_axis(rank, 3, 3, 3, 1, 2), rank) for _ in "12"]
    least = [(math.ceil(least_outputs ** (1 / rank)) - 1) * step + 1 for step in reference.per_axis(stride, rank)]
    first = {"kernel": kernels[0], "stride": stride, "padding": "same"}
    second = {"kernel": kernels[1], "dilation": draw.each_axis(rank, 1, 1, 1, 2), "padding": "same"}
    return *draw.sizes(least, most_pixels), first, second


def _window_at_edges(draw, axes):
    padding = tuple(edges.same_padding(draw, axis) for axis in axes)
    axes = edges.joined(axes)
    return {"kernel": axes.kernel, "stride": axes.stride, "dilation": axes.dilation, "padding": padding}


def _shape_at_edges(draw, rank, projected, least_outputs):
    """As `_usual_shape`."""
    first = [edges.axis(draw, rank) for _ in range(rank)]
    if not projected:
        first = [axis._replace(stride=1) for axis in first]
    outs = [math.ceil(axis.size / axis.stride) for axis in first]
    second = [edges.axis(draw, rank)._replace(size=out, stride=1) for out in outs]
    batch = max(draw.pick(1, 1, 2, 3), math.ceil(least_outputs / math.prod(outs)))
    return batch, edges.joined(first).size, _window_at_edges(draw, first), _window_at_edges(draw, second)


@generates("resnet_basic_block")
def resnet_basic_block(draw, least_outputs=1, least_channels=1):
    rank, projected = draw.rank(), draw.flag()
    widest = min(draw.elements // 200 // rank, 33 if draw.at_edges else 70)
    inputs, hidden, outputs = (max(least_channels, *draw.lengths(1, widest)) for _ in "iho")
    outputs = outputs if projected else inputs
    if draw.at_edges:
        batch, sizes, first, second = _shape_at_edges(draw, rank, projected, least_outputs)
    else:
        most_pixels = draw.elements // max(inputs, hidden, outputs)
        batch, sizes, first, second = _usual_shape(draw, rank, projected, least_outputs, most_pixels)
    return draw.image(batch, inputs, sizes, needs_channels=True) | {
        "conv1": draw.unit(hidden, inputs, **first),
        "conv2": draw.unit(outputs, hidden, **second, groups=draw.pick(1, 1, math.gcd(hidden, outputs))),
        "shortcut": draw.unit(outputs, inputs, [1] * rank, stride=first["stride"]) if projected else None,
        "epsilon": draw.pick(1e-5, 0.1),
    }


@generates("resnet_basic_block_training")
def resnet_basic_block_training(draw):
    # The statistics of a few values, or of a channel that hardly varies, are ill-conditioned.
    block = resnet_basic_block(draw, least_outputs=25, least_channels=3) | {"epsilon": draw.pick(0.1, 0.3)}
    return block | {"momentum": draw.pick(0.9, 0.5), "use_global_stats": draw.flag(), "find_max": draw.flag()}


def _widest_gap(values, around):
    """The number near `around` that is farthest from all `values`."""
    edges = np.unique([around - 0.5, *values[np.abs(values - around) < 0.5], around + 0.5])
    widest = np.diff(edges).argmax()
    return edges[widest : widest + 2].mean()


def _away_from_corners(draw):
    """A block in which rounding cannot decide the side of a ReLU that any gradient passes.

    The first convolution's outputs are multiples of one number, and its bias puts 0 between two of them. `dy` is 0
    where the last ReLU's input is small.
    """
    block = resnet_basic_block_training(draw)
    first, layout = block["conv1"], {"data_format": block["data_format"]}
    block["x"] = np.round(block["x"])
    weight = np.sign(first.weight) * first.weight.dtype.type(first.weight[0].size ** -0.5)
    block["conv1"] = dataclasses.replace(first, weight=weight, bias=None)

    def normalised(name, saved):
        unit, kept = block[name], getattr(saved, name)
        moments = kept.stats.mean, kept.stats.var
        return reference.batch_norm(kept.output, *moments, unit.scale, unit.bias, epsilon=block["epsilon"], **layout)

    hidden = reference.standard(normalised("conv1", reference.resnet_basic_block_training(**block)[1]), **layout)[0]
    bias = np.array([-_widest_gap(hidden[:, channel], -float(value)) for channel, value in enumerate(first.bias)])
    block["conv1"] = dataclasses.replace(block["conv1"], bias=bias)
    saved = reference.resnet_basic_block_training(**block)[1]
    values = normalised("conv2", saved) + (normalised("shortcut", saved) if block["shortcut"] else block["x"])
    return block | {"dy": draw.array(values.shape) * (np.abs(values) > 0.02)}


DIFFERENTIABLE["resnet_basic_block_training"] = _away_from_corners
