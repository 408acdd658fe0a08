"""Valid calls of `fc`."""

import math

import numpy as np

from .draw import generates


@generates("fc")
def fc(draw):
    depth, columns = draw.lengths(2, draw.elements * 8)
    (rows,) = draw.lengths(1, draw.elements * 2 // max(depth, columns))
    split = math.gcd(depth, 6)
    shape, kept = draw.pick(
        ((rows, depth), None), ((2, rows, depth), None), ((rows, split, depth // split), 1), ((depth,), None)
    )
    padded = draw.pick(False, False, True)
    weight = draw.parameter((depth, columns), depth**-0.5)
    weight = np.pad(weight, (0, 4 * padded), constant_values=np.nan)
    return {
        "x": draw.pick(np.ascontiguousarray, np.asfortranarray)(draw.array(shape)),
        "weight": draw.pick(np.ascontiguousarray, np.asfortranarray)(weight),
        "bias": draw.optional(draw.pick((columns,), (1, columns))),
        **draw.epilogue((*shape[: -1 if kept is None else kept], columns)),
        "in_num_col_dims": kept,
        "padding_weights": padded,
    }
