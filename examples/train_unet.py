"""Train the U-Net of unet.py to tell balls from cubes in noisy 3-D volumes, with a Dice loss."""

import argparse
from collections.abc import Iterable, Iterator
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad
from tqdm import trange

import ndnn
import ndnn.autograd as nn

Array = Any
State = dict[str, Array]

SIDE, BATCH, WIDTHS, RATE = 32, 2, (16, 24, 32), 1e-3
CLASSES = "background", "ball", "cube"
LAST: dict[str, Any] = {"data_format": "NDHWC"}


def volumes(rng: np.random.Generator, count: int = BATCH) -> tuple[Array, Array]:
    """Each has a bright ball and a dark cube, which the noise nearly hides. The labels are one-hot."""
    labels = np.zeros((count, SIDE, SIDE, SIDE), int)
    for volume in labels:
        for label, norm in [(2, np.inf), (1, 2)]:
            offsets = np.indices(volume.shape) - rng.uniform(SIDE / 4, 3 * SIDE / 4, (3, 1, 1, 1))
            volume[np.linalg.norm(offsets, norm, axis=0) < rng.uniform(SIDE / 6, SIDE / 3)] = label
    x = rng.normal(np.array([0, 1, -1])[labels], 1)
    return x[..., None].astype(np.float32), np.eye(len(CLASSES), dtype=np.float32)[labels]


def network(state: State, x: Array) -> Array:
    """What `unet.UNet(state)(x)` gives, from functions that autograd can differentiate."""

    def apply(function: Any, name: str, x: Array, **options: Any) -> Array:
        return function(x, state[f"{name}.weight"], state[f"{name}.bias"], **options, **LAST)

    def pair(name: str, x: Array) -> Array:
        x = apply(nn.conv, f"{name}.conv1", x, padding="same", activation="relu")
        return apply(nn.conv, f"{name}.conv2", x, padding="same", activation="relu")

    skips, levels = [], len(WIDTHS) - 1
    for level in range(levels):
        skips.append(pair(f"down.{level}", x))
        x = nn.max_pool(skips[-1], 2, **LAST)
    x = pair(f"down.{levels}", x)
    for level in reversed(range(levels)):
        enlarged = apply(nn.conv_transpose, f"up.{level}.enlarge", x, stride=2)
        x = pair(f"up.{level}", anp.concatenate([skips[level], enlarged], axis=-1))
    return apply(nn.conv, "head", x)


def dice(probabilities: Array, one_hot: Array) -> Array:
    """Each class's overlap with its labels, from 0 to 1."""
    voxels = 0, 1, 2, 3
    return 2 * anp.sum(probabilities * one_hot, axis=voxels) / anp.sum(probabilities + one_hot, axis=voxels)


def loss(state: State, x: Array, one_hot: Array) -> Array:
    """Dice alone can lose a small class for good, as its gradient fades. So the cross entropy is added."""
    logs = nn.log_softmax(network(state, x))
    return 1 - anp.mean(dice(anp.exp(logs), one_hot)) - anp.sum(logs * one_hot) / x.size


def train(state: State, batches: Iterable[tuple[Array, Array]]) -> Iterator[float]:
    """It changes `state`, and yields each loss."""
    moments = {key: (np.zeros_like(array), np.zeros_like(array)) for key, array in state.items()}
    for step, batch in enumerate(batches, 1):
        value, gradients = value_and_grad(loss)(state, *batch)
        for key, array in state.items():
            ndnn.adamw_step(array, gradients[key], *moments[key], step=step, rate=RATE)
        yield float(value)


if __name__ == "__main__":
    from unet import UNet, seeded_state

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=int, default=100, help="batches to train on")
    parser.add_argument("--seed", type=int, default=0, help="chooses the first weights and the volumes")
    options = parser.parse_args()
    rng, progress = np.random.default_rng(options.seed), trange(options.steps, unit="step")

    state = seeded_state(options.seed, WIDTHS, len(CLASSES), channels=1, rank=3)
    for value in train(state, (volumes(rng) for _ in progress)):
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    x, one_hot = volumes(rng, 8)
    guesses = np.eye(len(CLASSES))[UNet(state)(x).argmax(axis=-1)]
    for name, score in zip(CLASSES, dice(guesses, one_hot), strict=True):
        print(f"{score:.3f}  Dice of {name} in {len(x)} new volumes")
