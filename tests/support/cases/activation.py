"""Valid calls of `activate`."""

import reference

from .draw import generates


@generates("activate")
def activate(draw):
    x = draw.array(draw.lengths(draw.pick(1, 0, 2, 4), draw.elements), 3)
    return {"x": x, **draw.epilogue(x.shape), "activation": draw.pick(*reference.ACTIVATIONS)}
