"""The transformers of examples/, as Hugging Face's library defines them, on one sequence with no cache."""

import math

import numpy as np

from .activation import activate
from .attention import attention
from .common import wide
from .conv import conv
from .lines import layer_norm
from .resize import resize

__all__ = ["dinov2", "gpt2", "minilm"]


def _linear(state, name, x, transposed=True):
    weight = wide(state[f"{name}.weight"])
    return x @ (weight.T if transposed else weight) + state[f"{name}.bias"]


def _norm(state, name, x, epsilon):
    return layer_norm(x, state[f"{name}.weight"], state[f"{name}.bias"], epsilon=epsilon)


def _attend(projections, heads, causal=False):
    query, key, value = (part.reshape(len(part), heads, -1) for part in projections)
    return attention(query, key, value, causal=causal).reshape(len(query), -1)


def _projections(state, name, x):
    return [_linear(state, f"{name}.{part}", x) for part in ("query", "key", "value")]


def minilm(state, tokens):
    """A sentence's embedding: the mean over its tokens, with a length of 1."""
    x = wide(state["embeddings.word_embeddings.weight"][tokens]) + state["embeddings.token_type_embeddings.weight"][0]
    x = _norm(state, "embeddings.LayerNorm", x + state["embeddings.position_embeddings.weight"][: len(x)], 1e-12)
    for name in (f"encoder.layer.{number}" for number in range(6)):
        mixed = _attend(_projections(state, f"{name}.attention.self", x), 12)
        x = x + _linear(state, f"{name}.attention.output.dense", mixed)
        x = _norm(state, f"{name}.attention.output.LayerNorm", x, 1e-12)
        hidden = activate(_linear(state, f"{name}.intermediate.dense", x), "gelu")
        x = _norm(state, f"{name}.output.LayerNorm", x + _linear(state, f"{name}.output.dense", hidden), 1e-12)
    return x.mean(0) / np.linalg.norm(x.mean(0))


def dinov2(state, photo):
    """The class token of a (3, H, W) photo."""
    name, [positions] = "embeddings.patch_embeddings.projection", wide(state["embeddings.position_embeddings"])
    patches = conv(wide(photo)[None], state[f"{name}.weight"], state[f"{name}.bias"], stride=14)
    grid = positions[1:].T.reshape(1, -1, math.isqrt(len(positions)), math.isqrt(len(positions)))
    [patches] = patches + resize(grid, patches.shape[2:], mode="cubic")
    x = np.concatenate([state["embeddings.cls_token"][0] + positions[0], patches.reshape(len(patches), -1).T])
    for name in (f"encoder.layer.{number}" for number in range(12)):
        mixed = _attend(_projections(state, f"{name}.attention.attention", _norm(state, f"{name}.norm1", x, 1e-6)), 6)
        x = x + _linear(state, f"{name}.attention.output.dense", mixed) * state[f"{name}.layer_scale1.lambda1"]
        hidden = activate(_linear(state, f"{name}.mlp.fc1", _norm(state, f"{name}.norm2", x, 1e-6)), "gelu")
        x = x + _linear(state, f"{name}.mlp.fc2", hidden) * state[f"{name}.layer_scale2.lambda1"]
    return _norm(state, "layernorm", x, 1e-6)[0]


def gpt2(state, tokens):
    """The logits after each token."""
    words = state["transformer.wte.weight"]
    x = wide(words[tokens]) + state["transformer.wpe.weight"][: len(tokens)]
    for name in (f"transformer.h.{number}" for number in range(6)):
        projected = _linear(state, f"{name}.attn.c_attn", _norm(state, f"{name}.ln_1", x, 1e-5), False)
        x = x + _linear(state, f"{name}.attn.c_proj", _attend(np.split(projected, 3, -1), 12, True), False)
        hidden = _linear(state, f"{name}.mlp.c_fc", _norm(state, f"{name}.ln_2", x, 1e-5), False)
        x = x + _linear(state, f"{name}.mlp.c_proj", activate(hidden, "gelu_tanh"), False)
    x = _norm(state, "transformer.ln_f", x, 1e-5)
    return np.concatenate([x @ wide(some).T for some in np.array_split(words, 16)], -1)  # to spare memory
