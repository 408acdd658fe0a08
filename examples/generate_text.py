"""Continue a text with a pretrained DistilGPT-2. A cache of keys and values makes each new token one short step."""

import argparse
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import ndnn

if TYPE_CHECKING or __package__:
    from .tokens import load_tokenizer
    from .transformer import Array, Block, Cache, Layer, State, norm, numbered
else:  # run as a script
    from tokens import load_tokenizer
    from transformer import Array, Block, Cache, Layer, State, norm, numbered

HUB_NAME = "distilbert/distilgpt2"
HEADS, EPSILON, END_OF_TEXT = 12, 1e-5, 50256


def block(state: State, name: str, **options: Any) -> Block:
    def linear(part: str, **more: Any) -> Layer:
        """GPT-2's weights are (in, out) already."""
        return ndnn.FC(state[f"{name}.{part}.weight"], state[f"{name}.{part}.bias"], **more, **options)

    return Block(
        heads=HEADS,
        norm_first=True,
        attention_norm=norm(state, f"{name}.ln_1", EPSILON),
        project=linear("attn.c_attn"),
        merge=linear("attn.c_proj"),
        mlp_norm=norm(state, f"{name}.ln_2", EPSILON),
        widen=linear("mlp.c_fc", activation="gelu_tanh"),
        narrow=linear("mlp.c_proj"),
    )


class GPT2:
    """From Transformers' state dict. The options, such as `precision`, go to each `ndnn.FC`."""

    def __init__(self, state: State, **options: Any) -> None:
        self.words, self.positions = state["transformer.wte.weight"], state["transformer.wpe.weight"]
        self.blocks = [block(state, name, **options) for name in numbered(state, "transformer.h")]
        self.norm = norm(state, "transformer.ln_f", EPSILON)
        self.head = ndnn.FC(self.words.T, **options)

    def new_caches(self) -> list[Cache]:
        most_tokens, channels = self.positions.shape
        return [Cache(most_tokens, HEADS, channels // HEADS) for _ in self.blocks]

    def embed(self, tokens: Sequence[int], start: int) -> Array:
        return self.words[list(tokens)] + self.positions[start : start + len(tokens)]

    def decode(self, x: Array, caches: Sequence[Cache]) -> Array:
        for each, cache in zip(self.blocks, caches, strict=True):
            x = each(x, cache=cache, causal=True)
        return self.head(self.norm(x[-1:]))

    def __call__(self, tokens: Sequence[int], caches: Sequence[Cache]) -> Array:
        """Add the tokens to those in the caches, and give the logits of the next."""
        return self.decode(self.embed(tokens, caches[0].length), caches)[0]


def generate(model: GPT2, tokens: Sequence[int], count: int, temperature: float, seed: int) -> Iterator[int]:
    """Up to `count` more tokens, as far as the model has positions. A temperature of 0 takes the likeliest."""
    caches, random = model.new_caches(), np.random.default_rng(seed)
    for _ in range(min(count, len(model.positions) - len(tokens) + 1)):
        logits = model(tokens, caches)
        tokens = [int(np.argmax(logits + temperature * random.gumbel(size=len(logits))))]  # a draw from the softmax
        if tokens == [END_OF_TEXT]:
            return
        yield tokens[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to add (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["full", "fast"], default="full", help="of the linear layers")
    options = parser.parse_args()
    model = GPT2(load_file(hf_hub_download(HUB_NAME, "model.safetensors")), precision=options.precision)
    tokenizer = load_tokenizer(HUB_NAME, len(model.positions))
    tokens = tokenizer.encode(options.text).ids or [END_OF_TEXT]
    more = generate(model, tokens, options.tokens, options.temperature, options.seed)
    print(tokenizer.decode([*tokens, *more]))


if __name__ == "__main__":
    main()
