"""Valid calls of the ResNet basic block."""

import math

import reference

from .draw import generates


@generates("resnet_basic_block")
def resnet_basic_block(draw, least_outputs=1, least_channels=1):
    rank, projected = draw.rank(), draw.flag()
    widest = min(draw.elements // 200 // rank, 70)
    inputs, hidden, outputs = (max(least_channels, *draw.lengths(1, widest)) for _ in "iho")
    outputs, stride = (outputs, draw.each_axis(rank, 2, 1)) if projected else (inputs, 1)
    kernels = [reference.per_axis(draw.each_axis(rank, 3, 3, 3, 1, 2), rank) for _ in "12"]
    dilation, groups = draw.each_axis(rank, 1, 1, 1, 2), draw.pick(1, 1, math.gcd(hidden, outputs))
    least = [(math.ceil(least_outputs ** (1 / rank)) - 1) * step + 1 for step in reference.per_axis(stride, rank)]
    batch, sizes = draw.sizes(least, draw.elements // max(inputs, hidden, outputs))
    return draw.image(batch, inputs, sizes, needs_channels=True) | {
        "conv1": draw.unit(hidden, inputs, kernels[0], stride=stride, padding="same"),
        "conv2": draw.unit(outputs, hidden, kernels[1], dilation=dilation, groups=groups, padding="same"),
        "shortcut": draw.unit(outputs, inputs, [1] * rank, stride=stride) if projected else None,
        "epsilon": draw.pick(1e-5, 0.1),
    }


@generates("resnet_basic_block_training")
def resnet_basic_block_training(draw):
    # The statistics of a few values, or of a channel that hardly varies, are ill-conditioned.
    block = resnet_basic_block(draw, least_outputs=25, least_channels=3) | {"epsilon": draw.pick(0.1, 0.3)}
    return block | {"momentum": draw.pick(0.9, 0.5), "use_global_stats": draw.flag(), "find_max": draw.flag()}
