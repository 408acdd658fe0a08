"""Valid calls of pooling."""

import math

import numpy as np

import reference

from . import edges
from .draw import generates


def _pooled(draw, least, ties):
    """An image with at least these sizes, or with just these if the case is at the edges."""
    (channels,) = draw.lengths(1, min(draw.elements // 4 // math.prod(least), draw.pick(4, 4, 70, 130, 1100)))
    batch, sizes = (draw.pick(1, 1, 2, 3), least) if draw.at_edges else draw.sizes(least, draw.elements // channels)
    image = draw.image(batch, channels, sizes, least_rank=4)
    return image | {"x": image["x"].round()} if ties else image


def _fixed_pool_at_edges(draw, rank, ties, dilated):
    ceil_mode = draw.flag()
    axes = edges.joined([edges.axis_with_data_in_each_window(draw, rank, dilated, ceil_mode) for _ in range(rank)])
    window = {"kernel_size": axes.kernel, "stride": axes.stride, "padding": axes.padding, "dilation": axes.dilation}
    return _pooled(draw, axes.size, ties) | window | {"ceil_mode": ceil_mode}


def _fixed_pool(draw, rank, ties=False, dilated=True):
    if draw.at_edges:
        return _fixed_pool_at_edges(draw, rank, ties, dilated)
    kernel = draw.each_axis(rank, 2, 3, 1, 2, 3, 4, *[5, 7, 9, 13, 17, 40][: 9 - 3 * rank])
    stride = draw.pick(None, *[draw.each_axis(rank, 1, 2, 1, 2, 3, 4, 9)] * 2)
    dilation = draw.each_axis(rank, 1, 1, 1, 1, 2, 3) if dilated else 1
    padding, least = draw.window(rank, kernel, stride or kernel, dilation)
    window = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return _pooled(draw, least, ties) | window | {"ceil_mode": draw.flag()}


def _adaptive_pool(draw, rank, ties=False):
    if draw.at_edges:
        sizes = [edges.length(draw, rank) for _ in range(rank)]
        return _pooled(draw, sizes, ties) | {"output_size": tuple(edges.output_size(draw, size) for size in sizes)}
    size = draw.each_axis(rank, 1, 1, 2, 3, *[7, 6, 16, 33][: 7 - 2 * rank])
    return _pooled(draw, reference.per_axis(size, rank) if draw.flag() else [1] * rank, ties) | {"output_size": size}


@generates("max_pool")
def max_pool(draw):
    return _fixed_pool(draw, draw.rank(), draw.flag()) | {"return_indices": draw.flag()}


@generates("avg_pool")
def avg_pool(draw):
    return _fixed_pool(draw, draw.rank()) | {"exclusive": draw.flag()}


@generates("adaptive_max_pool")
def adaptive_max_pool(draw):
    return _adaptive_pool(draw, draw.rank(), draw.flag()) | {"return_indices": draw.flag()}


@generates("adaptive_avg_pool")
def adaptive_avg_pool(draw):
    return _adaptive_pool(draw, draw.rank())


def _paddle_pool(draw, rank, dilated=False):
    pool = _fixed_pool(draw, rank, dilated=dilated)
    paddings = pool["padding"]
    if np.ndim(paddings) == 2 and draw.flag():
        paddings = np.ravel(paddings).tolist()
    return {
        "x": reference.standard(pool["x"], pool["data_format"])[0],
        "kernel_size": pool["kernel_size"],
        "strides": pool["stride"] or pool["kernel_size"],
        "paddings": paddings,
        "ceil_mode": pool["ceil_mode"],
        **draw.pick({}, {}, {"adaptive": True}, {"global_pooling": True}),
    } | ({"dilations": pool["dilation"]} if dilated else {})


@generates("pool2d")
def pool2d(draw, spatial="HW"):
    pool = _paddle_pool(draw, len(spatial)) | {"exclusive": draw.flag(), "pooling_type": draw.pick("max", "avg")}
    if isinstance(pool["paddings"], str):
        pool |= {"padding_algorithm": pool["paddings"].upper(), "paddings": 1}
    if draw.flag():
        return pool | {"x": np.moveaxis(pool["x"], 1, -1).copy(), "data_format": f"N{spatial}C"}
    return pool | {"data_format": draw.pick(f"NC{spatial}", "AnyLayout")}


@generates("pool3d")
def pool3d(draw):
    return pool2d(draw, "DHW")


@generates("max_pool2d_with_index")
def max_pool2d_with_index(draw):
    return _paddle_pool(draw, 2, dilated=True)
