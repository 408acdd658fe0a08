"""Valid calls of softmax and layer norm."""

from .draw import DIFFERENTIABLE, generates


def _lines(draw, scale):
    shape = draw.lengths(draw.pick(2, 1, 2, 3, 3, 4), draw.elements)
    return draw.array(shape, scale), draw.random.randrange(-len(shape), len(shape))


@generates("softmax")
@generates("log_softmax")
def softmax(draw):
    x, axis = _lines(draw, draw.pick(1, 3))
    return {"x": x, "axis": axis}


@generates("layer_norm")
def layer_norm(draw):
    x, axis = _lines(draw, 1)
    first = axis % x.ndim
    stop = draw.pick(first + 1, draw.random.randint(first + 1, x.ndim))
    along = x.shape[first:stop]
    return {
        "x": x,
        "scale": draw.optional(along, mean=1),
        "bias": draw.optional(along),
        "axis": axis if len(along) == 1 and draw.pick(True, True, False) else tuple(range(axis, axis + len(along))),
        "epsilon": draw.pick(1e-5, 0.1),
        "return_stats": draw.flag(),
    }


def _well_conditioned_layer_norm(draw):
    """A short line may have almost no spread. Its gradient's terms are then huge, and cancel."""
    arguments = layer_norm(draw)
    x, axis = arguments["x"], arguments["axis"]
    return arguments if x.size // x.sum(axis).size > 8 else arguments | {"epsilon": 0.1}


DIFFERENTIABLE["layer_norm"] = _well_conditioned_layer_norm


def _as_rms_norm(arguments):
    return {key: arguments[key] for key in ("x", "scale", "axis", "epsilon")}


generates("rms_norm")(lambda draw: _as_rms_norm(layer_norm(draw)))
DIFFERENTIABLE["rms_norm"] = lambda draw: _as_rms_norm(_well_conditioned_layer_norm(draw))
