"""Valid calls of attention."""

import math

import numpy as np

from .draw import generates

HEAD_SIZES = [1, 3, 8, 15, 16, 17, 32, 48, 64, 64, 65, 80, 128, 130, 260]
SCORES_PER_ELEMENT = 4  # the reference holds every score


def _mask(draw, full):
    shape = [draw.pick(1, length, length) for length in full][draw.pick(0, 0, 1, len(full) - 2, len(full)) :]
    seen = draw.values.random(shape) < draw.pick(0.1, 0.7, 0.7, 1)
    if shape and draw.flag():  # padding at both ends
        start, stop = sorted(draw.random.randint(0, shape[-1]) for _ in "ab")
        seen[..., :start] = seen[..., stop + 1 :] = False
    if draw.flag():
        return np.asarray(seen)
    bias = draw.parameter(shape)
    return np.where(seen, bias, bias.dtype.type(-np.inf))


def _sequence_lengths(draw, tokens):
    cuts = sorted(draw.random.randint(0, tokens) for _ in range(draw.pick(0, 1, 2, 12)))
    return np.diff([0, *cuts, tokens]).tolist()


@generates("attention")
def attention(draw):
    kind = draw.pick("plain", "mask", "mask", "lengths")
    leading = () if kind == "lengths" else draw.pick((), (), (1,), (2,), (3, 1, 2))
    key_heads, group = draw.pick(1, 1, 2, 3), draw.pick(1, 1, 1, 2, 5)
    depth = draw.pick(*HEAD_SIZES)
    width = draw.pick(depth, depth, draw.pick(*HEAD_SIZES))
    each = max(draw.elements // (math.prod(leading) * key_heads * group), 1)
    most_tokens = max(2 * each // (depth + width), 1)
    queries, keys = (min(length, most_tokens) for length in draw.lengths(2, SCORES_PER_ELEMENT * each))
    if kind == "lengths" or draw.pick(False, False, True):
        queries = keys = min(max(queries, keys), math.isqrt(SCORES_PER_ELEMENT * each))
    return {
        "query": draw.array((*leading, queries, key_heads * group, depth)),
        "key": draw.array((*leading, keys, key_heads, depth)),
        "value": draw.array((*leading, keys, key_heads, width)),
        "mask": _mask(draw, (*leading, key_heads * group, queries, keys)) if kind == "mask" else None,
        "causal": draw.flag(),
        "lengths": _sequence_lengths(draw, keys) if kind == "lengths" else None,
        "scale": draw.pick(None, None, 1 / depth, -(depth**-0.5)),
        "return_stats": draw.flag(),
    }
