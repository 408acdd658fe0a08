"""Run Johnson, Alahi and Fei-Fei's style-transfer network: reflected borders, instance norms and resizing.

The weights are random, so the style is noise. Pass a trained state dict with the same keys to paint.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

import ndnn

Array = Any  # NumPy's or CuPy's
State = Mapping[str, Array]

BLOCKS = 5


def conv(state: State, precision: str, name: str, stride: int = 1) -> ndnn.Conv:
    weight, bias = state[f"{name}.weight"], state[f"{name}.bias"]
    padding = weight.shape[-1] // 2
    return ndnn.Conv(
        weight, bias, stride=stride, padding=padding, padding_mode="reflect", data_format="NHWC", precision=precision
    )


class ConvNorm:
    def __init__(
        self, state: State, precision: str, name: str, activation: str | None = "relu", stride: int = 1
    ) -> None:
        self.conv = conv(state, precision, f"{name}.conv", stride)
        self.scale, self.bias = state[f"{name}.norm.weight"], state[f"{name}.norm.bias"]
        self.activation = activation

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        y = self.conv(x)
        return ndnn.instance_norm(
            y, self.scale, self.bias, activation=self.activation, residual=residual, data_format="NHWC", out=y
        )


class StyleTransfer:
    """It takes (N, H, W, 3) images, and gives images of the same size, rounded up to a multiple of 4."""

    def __init__(self, state: State, precision: str = "full") -> None:
        self.down = [
            ConvNorm(state, precision, f"down.{index}", stride=stride) for index, stride in enumerate((1, 2, 2))
        ]
        self.blocks = [
            (
                ConvNorm(state, precision, f"blocks.{index}.0"),
                ConvNorm(state, precision, f"blocks.{index}.1", activation=None),
            )
            for index in range(BLOCKS)
        ]
        self.up = [ConvNorm(state, precision, "up.0"), ConvNorm(state, precision, "up.1")]
        self.head = conv(state, precision, "head")

    def __call__(self, x: Array) -> Array:
        for layer in self.down:
            x = layer(x)
        for first, second in self.blocks:
            x = second(first(x), residual=x)
        for layer in self.up:
            x = layer(ndnn.resize(x, (2 * x.shape[1], 2 * x.shape[2]), mode="nearest", data_format="NHWC"))
        return self.head(x)


def seeded_state(seed: int = 0, width: int = 32) -> dict[str, Array]:
    rng, state = np.random.default_rng(seed), {}

    def add(name: str, weight: Array) -> None:
        state[f"{name}.weight"] = weight.astype(np.float32)
        state[f"{name}.bias"] = rng.normal(0, 0.1, len(weight)).astype(np.float32)

    def filters(inputs: int, outputs: int, size: int) -> Array:
        return rng.normal(0, (inputs * size**2) ** -0.5, (outputs, inputs, size, size))

    shapes = {"down.0": (3, width, 9), "down.1": (width, 2 * width, 3), "down.2": (2 * width, 4 * width, 3)}
    shapes |= {f"blocks.{index}.{half}": (4 * width, 4 * width, 3) for index in range(BLOCKS) for half in (0, 1)}
    shapes |= {"up.0": (4 * width, 2 * width, 3), "up.1": (2 * width, width, 3)}
    for name, (inputs, outputs, size) in shapes.items():
        add(f"{name}.conv", filters(inputs, outputs, size))
        add(f"{name}.norm", rng.uniform(0.5, 1.5, outputs))
    add("head", filters(width, 3, 9))
    return state


if __name__ == "__main__":
    import skimage.data

    photo = skimage.data.coffee().astype(np.float32) / 255
    painting = StyleTransfer(seeded_state())(photo[None])[0]
    print(f"photo {photo.shape}, painting {painting.shape}, from {painting.min():.2f} to {painting.max():.2f}")
