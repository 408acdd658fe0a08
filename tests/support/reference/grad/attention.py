"""The gradients of attention."""

import numpy as np

from ..attention import attention_scores, attention_weights, by_head, default_scale, seen_product
from .common import record

__all__ = ["attention"]


def attention(dy, query, key, value, *, return_stats=False, wrt=None, **options):
    heads, key_heads = np.shape(query)[-2], np.shape(key)[-2]
    scores, scale = attention_scores(query, key, **options), default_scale(query, options.get("scale"))
    (weights, _), seen, dy = attention_weights(scores), scores != -np.inf, by_head(dy, heads)
    dweights = np.where(seen, dy @ by_head(value, heads).swapaxes(-1, -2), 0)
    dscores = np.where(seen, weights * (dweights - (weights * dweights).sum(-1, keepdims=True)), 0)

    def for_keys(factors, rows):
        """Each key head gets the sum over its group."""
        each = seen_product(factors.swapaxes(-1, -2), seen.swapaxes(-1, -2), rows).swapaxes(-2, -3)
        return each.reshape(*each.shape[:-2], key_heads, heads // max(key_heads, 1), each.shape[-1]).sum(-2)

    return record(
        wrt,
        {"query": query, "key": key, "value": value},
        query=scale * seen_product(dscores, seen, by_head(key, heads)).swapaxes(-2, -3),
        key=scale * for_keys(dscores, by_head(query, heads)),
        value=for_keys(weights, dy),
    )
