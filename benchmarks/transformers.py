"""The transformers of examples/, with their pretrained weights, from their tokens' embeddings on.

ndnn runs the example's own class. The others run the nodes that tracing it gives: "linear", "layer_norm",
"self_attention" and "last_token", all on values of (batch, tokens, channels).
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from . import photos
from .graph import INPUT, Array, Function, Graph, State
from .networks import import_example

_TOY_WORDS = 1000


@dataclass
class _Tokens:
    """What an example takes for an array."""

    graph: Graph
    number: int

    def then(self, op: str, arrays: State | None = None, channels: int | None = None, **options: Any) -> _Tokens:
        *tokens, own_channels = self.graph.shapes[self.number]
        shape = (*tokens, channels or own_channels)
        return _Tokens(self.graph, self.graph.add(op, self.number, arrays, shape=shape, **options))

    def reshape(self, *shape: int) -> _Tokens:
        """The examples' are between (tokens, channels) and a batch, which the nodes do not tell apart."""
        return self

    def __getitem__(self, last: slice) -> _Tokens:
        assert last == slice(-1, None)
        batch, _, channels = self.graph.shapes[self.number]
        return _Tokens(self.graph, self.graph.add("last_token", self.number, shape=(batch, 1, channels)))


def _traced_fc(weight: Array, bias: Array | None = None, activation: str | None = None, **_: Any) -> Function:
    arrays = {"weight": np.ascontiguousarray(weight)} | ({} if bias is None else {"bias": bias})

    def call(x: _Tokens, residual: _Tokens | None = None) -> _Tokens:
        added = None if residual is None else residual.number
        return x.then("linear", arrays, weight.shape[1], activation=activation, residual=added)

    return call


def _traced_norm(x: _Tokens, scale: Array, bias: Array, epsilon: float) -> _Tokens:
    return x.then("layer_norm", {"scale": scale, "bias": bias}, axis=-1, epsilon=epsilon)


def _traced_attention(
    x: _Tokens, heads: int, cache: Any = None, causal: bool = False, lengths: Sequence[int] = ()
) -> _Tokens:
    """Sequences of one length are a plain batch."""
    past = {}
    if cache is not None and cache.length:
        past = {"past_key": cache.keys[None, : cache.length], "past_value": cache.values[None, : cache.length]}
    batch, _, channels = x.graph.shapes[x.number]
    ragged = tuple(lengths) if len(lengths) > batch else None
    return x.then("self_attention", past, channels // 3, heads=heads, causal=causal, lengths=ragged)


@contextmanager
def _tracing(example: str) -> Iterator[None]:
    ndnn = SimpleNamespace(FC=_traced_fc, layer_norm=_traced_norm, Conv=mock.Mock())
    with (
        mock.patch.multiple(import_example("transformer"), ndnn=ndnn, self_attention=_traced_attention),
        mock.patch.object(import_example(example), "ndnn", ndnn, create=True),
    ):
        yield


def _pretrained(example: str, toy: bool) -> State:
    """A toy has only the first block, and few words."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(import_example(example).HUB_NAME, "model.safetensors"), "numpy") as file:
        keys = [key for key in list(file.keys()) if not (toy and re.search(r"\.[1-9]\d*\.", key))]
        words = slice(_TOY_WORDS if toy else None)
        return {key: file.get_slice(key)[words if re.search("word|wte", key) else slice(None)] for key in keys}


class Run(NamedTuple):
    x: Array  # the embeddings
    bind: Callable[[Any], Function]  # from a model to the function of `x` to time. Workers get it by pickle.


def _bind_minilm(lengths: list[int], shape: tuple[int, ...], model: Any) -> Function:
    return lambda x: model.encode(x.reshape(-1, shape[-1]), lengths).reshape(*shape)


def _minilm(g: Graph, model: Any, shortest: int | None = None) -> Run:
    """With `shortest`, the sentences have lengths from that up to the case's, and lie end to end."""
    batch, tokens = g.shapes[INPUT]
    lengths = g.rng.integers(shortest or tokens, tokens, batch, endpoint=True).tolist()
    x = model.embed([g.rng.integers(len(model.words), size=length) for length in lengths])
    x = x.reshape(1 if shortest else batch, -1, x.shape[-1])
    return Run(x, partial(_bind_minilm, lengths, x.shape))


def _bind_dinov2(model: Any) -> Function:
    return model.encode


def _dinov2(g: Graph, model: Any) -> Run:
    return Run(model.embed(photos.photos(g.shapes[INPUT]).transpose(0, 2, 3, 1)), _bind_dinov2)


def _bind_gpt2(caches: list[Any], past: int, model: Any) -> Function:
    def step(x: Any) -> Any:
        for cache in caches:
            cache.length = past
        return model.decode(x.reshape(-1, model.words.shape[1]), caches).reshape(1, 1, -1)

    return step


def _gpt2(g: Graph, model: Any, past: int = 0) -> Run:
    """The logits of the next token, with `past` tokens in the cache."""
    _, tokens = g.shapes[INPUT]
    text, caches = g.rng.integers(len(model.words), size=past + tokens), model.new_caches()
    if past:
        model(text[:past], caches)
    return Run(model.embed(text[past:], past)[None], partial(_bind_gpt2, caches, past))


class Transformer(NamedTuple):
    example: str
    class_name: str
    run: Callable[..., Run]  # takes the graph, the model and the case's `args`

    def model(self, state: State, **options: str) -> Any:
        return getattr(import_example(self.example), self.class_name)(state, **options)

    def build(self, bind: Callable[[Any], Function], state: State, **options: str) -> Function:
        return bind(self.model(state, **options))

    def describe(self, g: Graph, toy: bool = False, **args: Any) -> Array:
        """Add the nodes, and give the input."""
        state = _pretrained(self.example, toy)
        x, bind = self.run(g, self.model(state), **args)
        g.shapes[INPUT] = x.shape
        traced = Graph(x.shape, g.dtype, fused=False) if g.fused else g
        with _tracing(self.example):
            self.build(bind, state)(_Tokens(traced, INPUT))
        if g.fused:
            g.add("example", INPUT, state, shape=traced.shapes[-1], build=partial(self.build, bind))
        return x


TRANSFORMERS = {
    "minilm": Transformer("search_sentences", "MiniLM", _minilm),
    "dinov2": Transformer("embed_photos", "DINOv2", _dinov2),
    "gpt2": Transformer("generate_text", "GPT2", _gpt2),
}
