"""Valid calls of every gradient: those of its operator, with a `dy` and perhaps a `wrt`."""

import inspect
from functools import partial

import numpy as np

import ndnn
import reference

from .case import Case
from .draw import DIFFERENTIABLE, GENERATORS, generates

# So near a corner, rounding decides the side. A float16 result of about 6 or 1 is that coarse.
NEAR = {np.float16: 2e-2, np.float32: 1e-3, np.float64: 1e-3}
NEAR_IN_FAST_PRECISION = 2e-2
FIELDS = ("x", "weight", "scale", "slope", "bias", "residual", "conv1", "conv2", "shortcut")


def main_result(result):
    return result[0] if isinstance(result, tuple) else result


def forward_of(case):
    """The call whose gradient this is."""
    arguments = {key: value for key, value in case.arguments.items() if key not in ("dy", "wrt", "result")}
    return Case(case.name.removeprefix("grad."), arguments)


def draw_dy(draw, name, arguments):
    """Random, but 0 where the activation's input is at a corner."""
    activation = arguments.get("activation")
    values = main_result(Case(name, arguments | {"activation": None} if activation else arguments).expected())
    dy = draw.array(np.shape(values), dtype=arguments[Case(name, arguments).first].dtype)
    near = NEAR_IN_FAST_PRECISION if arguments.get("precision") == "fast" else NEAR[dy.dtype.type]
    for corner in reference.grad.CORNERS.get(activation[0] if isinstance(activation, tuple) else activation, ()):
        dy[np.abs(values - corner) < near] = 0
    return dy


def gradient(name, draw):
    arguments = DIFFERENTIABLE.get(name, GENERATORS[name])(draw)
    parameters = inspect.signature(getattr(ndnn.grad, name)).parameters
    options = {}
    fields = ["query", "key", "value"] if name == "attention" else [field for field in FIELDS if field in parameters]
    if len(fields) > 1 and name != "activate":  # it returns a record
        options["wrt"] = draw.pick(None, None, draw.pick(*fields), tuple(draw.random.sample(fields, 2)))
    return {"dy": arguments["dy"] if "dy" in arguments else draw_dy(draw, name, arguments), **arguments, **options}


for name in ndnn.grad.__all__:
    generates(f"grad.{name}")(partial(gradient, name))
