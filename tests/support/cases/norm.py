"""Valid calls of channel affine and the norms."""

from functools import partial

import reference

from .draw import DIFFERENTIABLE, generates


def _scaled(draw, rank, least_rank=2):
    channels, pixels = draw.lengths(2, draw.elements)
    batch, sizes = draw.sizes([1] * rank, draw.elements // channels) if rank else (pixels, [])
    image = draw.image(batch, channels, sizes, least_rank=least_rank)
    return channels, image | {"scale": draw.optional(channels, mean=1), "bias": draw.optional(channels)}


@generates("affine_channel")
def affine_channel(draw):
    _, arguments = _scaled(draw, draw.pick(2, 0, 1, 2, 3))
    gate = reference.standard(arguments["x"], arguments["data_format"])[0].shape[:2]
    gates = {name: draw.parameter(gate, mean=1) for name in draw.pick((), (), ["scale"], ["bias"], ["scale", "bias"])}
    return arguments | gates | draw.epilogue(arguments["x"].shape)


@generates("prelu")
def prelu(draw):
    channels, arguments = _scaled(draw, draw.pick(2, 0, 1, 2, 3))
    return {"x": arguments["x"], "slope": draw.parameter(channels, 1), "data_format": arguments["data_format"]}


@generates("instance_norm")
def instance_norm(draw, rank=None):
    _, arguments = _scaled(draw, draw.rank() if rank is None else rank, 4)
    return (
        arguments | draw.epilogue(arguments["x"].shape) | {"epsilon": draw.pick(1e-5, 0.1), "return_stats": draw.flag()}
    )


@generates("group_norm")
def group_norm(draw):
    arguments = instance_norm(draw, draw.pick(2, 0, 1, 2, 3))
    channels = reference.standard(arguments["x"], arguments["data_format"])[0].shape[1]
    return arguments | {"groups": draw.pick(*(count for count in range(1, channels + 1) if channels % count == 0))}


@generates("batch_norm")
def batch_norm(draw):
    channels, arguments = _scaled(draw, draw.pick(2, 0, 1, 2, 3))
    return arguments | draw.moments(channels) | draw.epilogue(arguments["x"].shape) | {"epsilon": draw.pick(1e-5, 0.1)}


@generates("batch_norm_training")
def batch_norm_training(draw):
    return batch_norm(draw) | {"momentum": draw.pick(0.9, 0, 0.25, 1)}


def _well_conditioned(generator, draw):
    """Over one element or two, the terms of dx cancel entirely, and a small epsilon makes them 300 times `dy`."""
    arguments = generator(draw)
    data = reference.standard(arguments["x"], arguments["data_format"])[0]
    moments = data.shape[1] if "momentum" in arguments else len(data) * arguments.get("groups", data.shape[1])
    return arguments | ({"epsilon": 0.5} if data.size < 8 * moments else {})


for _generator in instance_norm, group_norm, batch_norm_training:
    DIFFERENTIABLE[_generator.__name__] = partial(_well_conditioned, _generator)
