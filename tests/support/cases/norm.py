"""Valid calls of channel affine and the norms."""

import reference

from .draw import generates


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


@generates("instance_norm")
def instance_norm(draw):
    _, arguments = _scaled(draw, draw.rank(), 4)
    return (
        arguments | draw.epilogue(arguments["x"].shape) | {"epsilon": draw.pick(1e-5, 0.1), "return_stats": draw.flag()}
    )


@generates("batch_norm")
def batch_norm(draw):
    channels, arguments = _scaled(draw, draw.pick(2, 0, 1, 2, 3))
    return arguments | draw.moments(channels) | draw.epilogue(arguments["x"].shape) | {"epsilon": draw.pick(1e-5, 0.1)}


@generates("batch_norm_training")
def batch_norm_training(draw):
    return batch_norm(draw) | {"momentum": draw.pick(0.9, 0, 0.25, 1)}
