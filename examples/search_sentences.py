"""Find the sentences nearest in meaning to a question, with a pretrained MiniLM. Batches need no padding."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

if TYPE_CHECKING or __package__:
    from .tokens import load_tokenizer
    from .transformer import Array, Block, State, linear, norm, numbered
else:  # run as a script
    from tokens import load_tokenizer
    from transformer import Array, Block, State, linear, norm, numbered

HUB_NAME = "sentence-transformers/all-MiniLM-L6-v2"
HEADS, EPSILON, MOST_TOKENS, BATCH = 12, 1e-12, 256, 64
SENTENCES = [
    "A man is playing the guitar on a street corner.",
    "The central bank raised interest rates again.",
    "Grind the beans finely, and press hot water through them.",
    "Two dogs chase a ball across the park.",
    "The telescope has found a planet with water in its air.",
]


def block(state: State, name: str, **options: Any) -> Block:
    return Block(
        heads=HEADS,
        norm_first=False,
        project=linear(state, *(f"{name}.attention.self.{part}" for part in ("query", "key", "value")), **options),
        merge=linear(state, f"{name}.attention.output.dense", **options),
        attention_norm=norm(state, f"{name}.attention.output.LayerNorm", EPSILON),
        widen=linear(state, f"{name}.intermediate.dense", activation="gelu", **options),
        narrow=linear(state, f"{name}.output.dense", **options),
        mlp_norm=norm(state, f"{name}.output.LayerNorm", EPSILON),
    )


class MiniLM:
    """From Transformers' state dict of a BERT. The options, such as `precision`, go to each `ndnn.FC`."""

    def __init__(self, state: State, **options: Any) -> None:
        self.words = state["embeddings.word_embeddings.weight"]
        first_type = state["embeddings.token_type_embeddings.weight"][0]
        self.positions = state["embeddings.position_embeddings.weight"] + first_type
        self.norm = norm(state, "embeddings.LayerNorm", EPSILON)
        self.blocks = [block(state, name, **options) for name in numbered(state, "encoder.layer")]

    def embed(self, sentences: Sequence[Sequence[int]]) -> Array:
        """The tokens of all sentences, end to end: (tokens, channels)."""
        return np.concatenate([self.words[list(tokens)] + self.positions[: len(tokens)] for tokens in sentences])

    def encode(self, x: Array, lengths: Sequence[int]) -> Array:
        x = self.norm(x)
        for each in self.blocks:
            x = each(x, lengths=lengths)
        return x

    def __call__(self, sentences: Sequence[Sequence[int]]) -> Array:
        """For each sentence's tokens, a vector of length 1."""
        lengths = [len(tokens) for tokens in sentences]
        sums = np.add.reduceat(self.encode(self.embed(sentences), lengths), np.cumsum([0, *lengths[:-1]]))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def tokenize(texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in load_tokenizer(HUB_NAME, MOST_TOKENS).encode_batch(list(texts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How do I make an espresso?")
    parser.add_argument("--file", type=Path, help="with a sentence on each line (default: five samples)")
    parser.add_argument("--precision", choices=["full", "fast"], default="full", help="of the linear layers")
    options = parser.parse_args()
    lines = options.file.read_text(encoding="utf-8").splitlines() if options.file else SENTENCES
    model = MiniLM(load_file(hf_hub_download(HUB_NAME, "model.safetensors")), precision=options.precision)
    tokens = tokenize([options.question, *lines])
    vectors = np.concatenate([model(tokens[start : start + BATCH]) for start in range(0, len(tokens), BATCH)])
    similarities = vectors[1:] @ vectors[0]
    for index in np.argsort(-similarities)[:5]:
        print(f"{similarities[index]:5.2f}  {lines[index]}")


if __name__ == "__main__":
    main()
