"""Run a U-Net on a photo: pooling on the way down, transposed convolutions on the way up.

The weights are random, so the classes mean nothing. train_unet.py trains a state dict with the same keys.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

import ndnn

Array = Any  # NumPy's or CuPy's
State = Mapping[str, Array]


def channels_last(array: Array) -> str:
    """The format of images or of volumes, by the axes of the data or of a weight."""
    return "NDHWC" if len(array.shape) == 5 else "NHWC"


def conv(precision: str, weight: Array, bias: Array = None, activation: str | None = None) -> ndnn.Conv:
    return ndnn.Conv(
        weight, bias, padding="same", activation=activation, data_format=channels_last(weight), precision=precision
    )


def parameters(state: State, name: str) -> tuple[Array, Array]:
    return state[f"{name}.weight"], state[f"{name}.bias"]


class Down:
    def __init__(self, state: State, precision: str, name: str) -> None:
        self.conv1 = conv(precision, *parameters(state, f"{name}.conv1"), "relu")
        self.conv2 = conv(precision, *parameters(state, f"{name}.conv2"), "relu")

    def __call__(self, x: Array) -> Array:
        return self.conv2(self.conv1(x))


class Up:
    """Double the size, and convolve the result together with the features of the same size from the way down."""

    def __init__(self, state: State, precision: str, name: str) -> None:
        weight, bias = parameters(state, f"{name}.enlarge")
        self.enlarge = ndnn.ConvTranspose(
            weight, bias, stride=2, data_format=channels_last(weight), precision=precision
        )
        # A convolution of two concatenated arrays is the sum of a convolution of each, which needs no copy.
        weight, bias = parameters(state, f"{name}.conv1")
        half = weight.shape[1] // 2
        self.conv1_skip, self.conv1 = conv(precision, weight[:, :half]), conv(precision, weight[:, half:], bias, "relu")
        self.conv2 = conv(precision, *parameters(state, f"{name}.conv2"), "relu")

    def __call__(self, x: Array, skip: Array) -> Array:
        return self.conv2(self.conv1(self.enlarge(x), residual=self.conv1_skip(skip)))


class UNet:
    """It takes images or volumes with channels last, and gives each pixel's logits. Sizes must halve at each level."""

    def __init__(self, state: State, precision: str = "full") -> None:
        levels = sum(key.endswith(".enlarge.weight") for key in state)
        self.down = [Down(state, precision, f"down.{level}") for level in range(levels)]
        self.bottom = Down(state, precision, f"down.{levels}")
        self.up = [Up(state, precision, f"up.{level}") for level in reversed(range(levels))]
        self.head = conv(precision, *parameters(state, "head"))

    def __call__(self, x: Array) -> Array:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = ndnn.max_pool(skips[-1], 2, data_format=channels_last(x))
        x = self.bottom(x)
        for up in self.up:
            x = up(x, skips.pop())
        return self.head(x)


def seeded_state(
    seed: int = 0, widths: Sequence[int] = (16, 32, 64, 128), classes: int = 4, channels: int = 3, rank: int = 2
) -> dict[str, Array]:
    rng, state = np.random.default_rng(seed), {}

    def add(name: str, shape: tuple[int, ...], terms: int, outputs: int) -> None:
        state[f"{name}.weight"] = rng.normal(0, (2 / terms) ** 0.5, shape).astype(np.float32)
        state[f"{name}.bias"] = rng.normal(0, 0.1, outputs).astype(np.float32)

    def add_pair(name: str, inputs: int, width: int) -> None:
        add(f"{name}.conv1", (width, inputs, *[3] * rank), 3**rank * inputs, width)
        add(f"{name}.conv2", (width, width, *[3] * rank), 3**rank * width, width)

    for level, (inputs, width) in enumerate(pairwise([channels, *widths])):
        add_pair(f"down.{level}", inputs, width)
    for level, (width, below) in enumerate(pairwise(widths)):
        add(f"up.{level}.enlarge", (below, width, *[2] * rank), below, width)
        add_pair(f"up.{level}", 2 * width, width)
    add("head", (classes, widths[0], *[1] * rank), widths[0], classes)
    return state


if __name__ == "__main__":
    import skimage.data

    photo = skimage.data.coffee().astype(np.float32) / 255
    probabilities = ndnn.softmax(UNet(seeded_state())(photo[None]))[0]
    print(f"photo {photo.shape}, probabilities {probabilities.shape}")
    print("pixels in each class:", *np.bincount(probabilities.argmax(axis=-1).ravel()))
