"""Attention, with every score in memory."""

from types import SimpleNamespace

import numpy as np

from .common import wide

__all__ = ["attention"]


def by_head(array, heads):
    """(..., tokens, G, D) as (..., H, tokens, D), with each head repeated for its group."""
    array = wide(array)
    return np.repeat(array, heads // max(array.shape[-2], 1), -2).swapaxes(-2, -3)


def default_scale(query, scale):
    return max(np.shape(query)[-1], 1) ** -0.5 if scale is None else float(scale)


def attention_scores(query, key, *, mask=None, causal=False, lengths=None, scale=None):
    """(..., H, T, S), with -inf for a hidden key."""
    heads = np.shape(query)[-2]
    scores = by_head(query, heads) @ by_head(key, heads).swapaxes(-1, -2) * default_scale(query, scale)
    queries, keys = scores.shape[-2:]
    seen = np.tri(queries, keys, keys - queries, bool) if causal else np.ones((queries, keys), bool)
    if lengths is not None:
        sequence = np.repeat(np.arange(len(lengths)), np.asarray(lengths, int))
        seen &= sequence[:, None] == sequence
    if mask is not None and np.asarray(mask).dtype == bool:
        seen = seen & np.asarray(mask)
    elif mask is not None:
        seen, scores = seen & (wide(mask) != -np.inf), scores + wide(mask)
    return np.where(seen, scores, -np.inf)


def attention_weights(scores):
    """The softmax, with zeros for a query that sees nothing, and its statistics."""
    largest = scores.max(-1, keepdims=True, initial=-np.inf)
    terms = np.where(scores == -np.inf, 0, np.exp(scores - largest))
    total = terms.sum(-1, keepdims=True)
    largest[np.isnan(total)] = np.nan
    stats = SimpleNamespace(max=largest[..., 0].swapaxes(-1, -2), sum=total[..., 0].swapaxes(-1, -2))
    return np.where(scores == -np.inf, 0, terms / total), stats


def seen_product(weights, seen, tokens):
    """`weights @ tokens`, without the terms that are not seen."""
    if np.isfinite(tokens).all():
        return weights @ tokens
    return np.where(seen[..., None], weights[..., None] * tokens[..., None, :, :], 0).sum(-2)


def attention(query, key, value, *, return_stats=False, **options):
    scores = attention_scores(query, key, **options)
    weights, stats = attention_weights(scores)
    y = seen_product(weights, scores != -np.inf, by_head(value, np.shape(query)[-2])).swapaxes(-2, -3)
    return (y, stats) if return_stats else y
