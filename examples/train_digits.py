"""Train a small ResNet from scratch on scikit-learn's 8x8 digits, and plot its loss."""

import argparse
import importlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import ndnn

Array = Any  # NumPy's or CuPy's
State = dict[str, Array]

WIDTH, CLASSES = 16, 10
STRIDES = {"block1": 1, "block2": 2}  # a block with a stride also doubles the channels
EPOCHS, BATCH = 15, 32
RATE, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4
NHWC: dict[str, Any] = {"data_format": "NHWC"}


def initial_state(rng: np.random.Generator, dtype: Any = np.float32, xp: Any = np) -> State:
    """The parameters and running statistics, as arrays of `xp`, which is NumPy or CuPy."""
    state = {}

    def add_unit(name: str, inputs: int, outputs: int, size: int) -> None:
        state[f"{name}.weight"] = rng.normal(0, math.sqrt(2 / (inputs * size**2)), (outputs, inputs, size, size))
        for field, value in {"scale": 1, "bias": 0, "mean": 0, "var": 1}.items():
            state[f"{name}.{field}"] = np.full(outputs, value)

    add_unit("stem", 1, WIDTH, 3)
    channels = WIDTH
    for block, stride in STRIDES.items():
        add_unit(f"{block}.conv1", channels, channels * stride, 3)
        add_unit(f"{block}.conv2", channels * stride, channels * stride, 3)
        if stride > 1:
            add_unit(f"{block}.shortcut", channels, channels * stride, 1)
        channels *= stride
    state["head.weight"], state["head.bias"] = rng.normal(0, channels**-0.5, (channels, CLASSES)), np.zeros(CLASSES)
    return {key: xp.asarray(array.astype(dtype)) for key, array in state.items()}


def unit(state: State, name: str, stride: int = 1) -> ndnn.ConvBN:
    arrays = {field: state[f"{name}.{field}"] for field in ("weight", "scale", "bias", "mean", "var")}
    return ndnn.ConvBN(**arrays, stride=stride, padding=arrays["weight"].shape[-1] // 2)


def block_units(state: State, block: str) -> dict[str, Any]:
    units = {"conv1": unit(state, f"{block}.conv1", STRIDES[block]), "conv2": unit(state, f"{block}.conv2")}
    if STRIDES[block] > 1:
        units["shortcut"] = unit(state, f"{block}.shortcut", STRIDES[block])
    return units


def predict(state: State, images: Array, precision: str = "full") -> Array:
    """Logits, from the running statistics."""
    x = ndnn.Conv.from_conv_bn(unit(state, "stem"), activation="relu", **NHWC, precision=precision)(images)
    for block in STRIDES:
        x = ndnn.resnet_basic_block(x, **block_units(state, block), **NHWC, precision=precision)
    pooled = ndnn.adaptive_avg_pool(x, 1, **NHWC)
    return ndnn.fc(pooled, state["head.weight"], state["head.bias"], in_num_col_dims=1, precision=precision)


def loss_and_gradients(state: State, images: Array, one_hot: Array, precision: str = "full") -> tuple[float, State]:
    """The mean cross entropy, and its gradient for each parameter. The running statistics in `state` move too."""
    stem, head = unit(state, "stem"), (state["head.weight"], state["head.bias"])
    norm = stem.mean, stem.var, stem.scale, stem.bias
    gradients = {}

    def keep_statistics(name: str, stats: Any) -> None:
        state[f"{name}.mean"], state[f"{name}.var"] = stats.running_mean, stats.running_var

    def keep_gradients(name: str, record: Any, *fields: str) -> None:
        gradients.update({f"{name}.{field}": getattr(record, field) for field in fields})

    # Forward, keeping what each call took and gave.
    filtered = ndnn.conv(images, stem.weight, padding=1, **NHWC, precision=precision)
    normed = ndnn.batch_norm_training(filtered, *norm, activation="relu", **NHWC)
    x, calls = normed[0], []
    for block in STRIDES:
        units = block_units(state, block)
        result = ndnn.resnet_basic_block_training(x, **units, **NHWC, precision=precision)
        calls.append((block, x, units, result))
        x = result[0]
    pooled = ndnn.adaptive_avg_pool(x, 1, **NHWC)
    logits = ndnn.fc(pooled, *head, in_num_col_dims=1, precision=precision)
    log_probabilities = ndnn.log_softmax(logits)
    dy = one_hot * (-1 / len(images))
    loss = float((log_probabilities * dy).sum())

    # Backward: the same calls in reverse, each with the gradient of its result in front.
    dy = ndnn.grad.log_softmax(dy, logits, result=log_probabilities)
    of_head = ndnn.grad.fc(dy, pooled, *head, in_num_col_dims=1, precision=precision)
    keep_gradients("head", of_head, "weight", "bias")
    dy = ndnn.grad.adaptive_avg_pool(of_head.x, x, 1, **NHWC)
    for block, x, units, result in reversed(calls):
        of_block = ndnn.grad.resnet_basic_block_training(dy, x, **units, **NHWC, precision=precision, result=result)
        for name in units:
            keep_gradients(f"{block}.{name}", getattr(of_block, name), "weight", "scale", "bias")
            keep_statistics(f"{block}.{name}", getattr(result[1], name).stats)
        dy = of_block.x
    of_norm = ndnn.grad.batch_norm_training(dy, filtered, *norm, activation="relu", **NHWC, result=normed)
    keep_gradients("stem", of_norm, "scale", "bias")
    of_conv = ndnn.grad.conv(of_norm.x, images, stem.weight, padding=1, **NHWC, precision=precision, wrt="weight")
    keep_gradients("stem", of_conv, "weight")
    keep_statistics("stem", normed[1])
    return loss, gradients


def batches(rng: np.random.Generator, examples: int, epochs: int) -> list[Array]:
    """The indices of each step's examples."""
    orders = [rng.permutation(examples) for _ in range(epochs)]
    return [order[start : start + BATCH] for order in orders for start in range(0, examples - BATCH + 1, BATCH)]


def train(
    state: State, images: Array, labels: Array, steps: list[Array], xp: Any = np, precision: str = "full"
) -> Iterator[float]:
    """Gradient descent with momentum, at a rate that falls along a cosine. It changes `state`, and yields each loss."""
    one_hot = np.eye(CLASSES, dtype=images.dtype)[labels]
    velocities: State = {}
    for step, batch in enumerate(steps):
        loss, gradients = loss_and_gradients(state, xp.asarray(images[batch]), xp.asarray(one_hot[batch]), precision)
        rate = RATE * (1 + math.cos(math.pi * step / len(steps))) / 2
        for key, gradient in gradients.items():
            velocities[key] = gradient + WEIGHT_DECAY * state[key] + MOMENTUM * velocities.get(key, 0)
            state[key] -= rate * velocities[key]
        yield loss


def digits(seed: int, dtype: Any = np.float32) -> list[Array]:
    """Images to train on, images held out, and the labels of each."""
    data = load_digits()
    images = (data.images[..., None] / data.images.max()).astype(dtype)
    return train_test_split(images, data.target, test_size=0.2, stratify=data.target, random_state=seed)


def plot(losses: list[float], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    figure.add_subplot(title=title, xlabel="step", ylabel="loss on the batch", yscale="log").plot(losses, linewidth=1)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--arrays", choices=["numpy", "cupy"], default="numpy", help="cupy trains on the GPU")
    parser.add_argument("--epochs", type=int, default=EPOCHS, help="passes over the data")
    parser.add_argument("--precision", choices=["full", "fast"], default="full", help="that of the products")
    parser.add_argument("--seed", type=int, default=0, help="chooses the split, the first weights and the batches")
    parser.add_argument("--plot", type=Path, default="loss.png", help="where to save the plot")
    options = parser.parse_args()
    xp, rng = importlib.import_module(options.arrays), np.random.default_rng(options.seed)

    images, held_out, labels, answers = digits(options.seed)
    state, steps = initial_state(rng, xp=xp), batches(rng, len(images), options.epochs)
    losses = list(tqdm(train(state, images, labels, steps, xp, options.precision), total=len(steps), unit="step"))
    guesses = predict(state, xp.asarray(held_out), options.precision).argmax(axis=1).tolist()
    summary = f"{np.mean(answers == guesses):.1%} right on {len(answers)} held-out digits"
    plot(losses, summary, options.plot)
    print(f"{summary}; the loss is plotted in {options.plot}")
