"""The transformer block that the examples of sentence search, photo embeddings and text generation share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import ndnn

Array = Any
State = Mapping[str, Array]
Layer = Callable[..., Array]


def linear(state: State, *names: str, gain: Array = 1, **options: Any) -> Layer:
    """PyTorch's linear layers of those names, side by side as one. A gain for each output costs nothing there."""
    weight, bias = (np.concatenate([state[f"{name}.{part}"] for name in names]) for part in ("weight", "bias"))
    return ndnn.FC(weight.T * gain, bias * gain, **options)


def norm(state: State, name: str, epsilon: float) -> Layer:
    return partial(ndnn.layer_norm, scale=state[f"{name}.weight"], bias=state[f"{name}.bias"], epsilon=epsilon)


def numbered(state: State, prefix: str) -> list[str]:
    """The names "prefix.0", "prefix.1" and so on that the state has."""
    numbers = {key.removeprefix(f"{prefix}.").partition(".")[0] for key in state if key.startswith(f"{prefix}.")}
    return [f"{prefix}.{number}" for number in range(len(numbers))]


class Cache:
    """One block's keys and values for the tokens so far. Attention reads the filled part in place."""

    def __init__(self, most_tokens: int, heads: int, head_size: int) -> None:
        memory = np.empty((2, heads, most_tokens, head_size), np.float32)  # a head's tokens are read fastest in a row
        self.keys, self.values = memory.swapaxes(1, 2)
        self.length = 0

    def extend(self, key: Array, value: Array) -> tuple[Array, Array]:
        start, self.length = self.length, self.length + len(key)
        self.keys[start : self.length], self.values[start : self.length] = key, value
        return self.keys[: self.length], self.values[: self.length]


def self_attention(projected: Array, heads: int, cache: Cache | None = None, **options: Any) -> Array:
    """The last axis of `projected` has a token's query, key and value. They are read there, with no copy."""
    tokens = projected.shape[:-1]
    parts = projected.reshape(*tokens, 3, heads, -1)
    query, key, value = (parts[..., part, :, :] for part in range(3))
    if cache is not None:
        key, value = cache.extend(key, value)
    return ndnn.attention(query, key, value, **options).reshape(*tokens, -1)


@dataclass
class Block:
    """Attention and then two linear layers, each step with a norm and a residual."""

    heads: int
    norm_first: bool  # whether the norms come before the steps, as in GPT-2, or after them, as in BERT
    attention_norm: Layer
    project: Layer  # to the queries, keys and values
    merge: Layer
    mlp_norm: Layer
    widen: Layer  # with the activation
    narrow: Layer

    def __call__(self, x: Array, **options: Any) -> Array:
        """`x` is (..., tokens, channels). The options are a `cache`, and those of `ndnn.attention`."""
        if self.norm_first:
            x = self.merge(self_attention(self.project(self.attention_norm(x)), self.heads, **options), residual=x)
            return self.narrow(self.widen(self.mlp_norm(x)), residual=x)
        x = self.attention_norm(self.merge(self_attention(self.project(x), self.heads, **options), residual=x))
        return self.mlp_norm(self.narrow(self.widen(x), residual=x))
