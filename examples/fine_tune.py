"""Fine-tune a pretrained ResNet-18 on a folder that has a subfolder of photos for each class."""

import argparse
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

import ndnn
import ndnn.autograd as nn

Array = Any
State = dict[str, Array]

HUB_NAME = "timm/resnet18.a1_in1k"
FRAME, SIZE = 256, 224  # a photo is scaled to the frame, and then cropped
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
BATCH, RATE, WEIGHT_DECAY, DROPOUT = 16, 1e-3, 0.05, 0.2
SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".bmp"
LAST: dict[str, Any] = {"data_format": "NHWC"}


def pretrained(classes: int) -> tuple[State, State]:
    """The parameters, with a new head, and the norms' running statistics. Both have PyTorch's keys and layouts."""
    state = load_file(hf_hub_download(HUB_NAME, "model.safetensors"))
    state["fc.weight"], state["fc.bias"] = np.zeros((classes, 512), np.float32), np.zeros(classes, np.float32)
    parameters = {key: array for key, array in state.items() if key.endswith(("weight", "bias"))}
    return parameters, {key: array for key, array in state.items() if ".running_" in key}


def network(parameters: State, statistics: State, x: Array, rng: np.random.Generator | None = None) -> Array:
    """The logits. With `rng` it trains: it drops features at random, and moves the running statistics."""

    def unit(conv: str, norm: str, stride: int = 1) -> ndnn.ConvBN:
        weight, scale, bias = parameters[f"{conv}.weight"], parameters[f"{norm}.weight"], parameters[f"{norm}.bias"]
        moments = {name: statistics[f"{norm}.running_{name}"] for name in ("mean", "var")}
        return ndnn.ConvBN(weight, scale=scale, bias=bias, **moments, stride=stride, padding=weight.shape[-1] // 2)

    def keep(norm: str, stats: Any) -> None:
        statistics[f"{norm}.running_mean"], statistics[f"{norm}.running_var"] = stats.running_mean, stats.running_var

    stem = unit("conv1", "bn1")
    x = nn.conv(x, stem.weight, stride=2, padding=3, **LAST)
    if rng:
        x, stats = nn.batch_norm_training(x, stem.mean, stem.var, stem.scale, stem.bias, activation="relu", **LAST)
        keep("bn1", stats)
    else:
        x = nn.batch_norm(x, stem.mean, stem.var, stem.scale, stem.bias, activation="relu", **LAST)
    x = nn.max_pool(x, 3, 2, 1, **LAST)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in parameters else 1
        conv1, conv2 = unit(f"{block}.conv1", f"{block}.bn1", stride), unit(f"{block}.conv2", f"{block}.bn2")
        shortcut = unit(f"{block}.downsample.0", f"{block}.downsample.1", stride) if stride > 1 else None
        x, saved = nn.resnet_basic_block_training(x, conv1, conv2, shortcut, use_global_stats=not rng, **LAST)
        for norm, step in {"bn1": saved.conv1, "bn2": saved.conv2, "downsample.1": saved.shortcut}.items():
            if step:
                keep(f"{block}.{norm}", step.stats)
    features = nn.adaptive_avg_pool(x, 1, **LAST).reshape(len(x), -1)
    if rng:
        features = features * (rng.random(features.shape) >= DROPOUT) / (1 - DROPOUT)
    return nn.fc(features, parameters["fc.weight"].T, parameters["fc.bias"])


def loss(parameters: State, statistics: State, x: Array, labels: Array, rng: np.random.Generator) -> Array:
    return -anp.mean(nn.log_softmax(network(parameters, statistics, x, rng))[np.arange(len(x)), labels])


def train(
    parameters: State, statistics: State, batches: Iterable[tuple[Array, Array]], steps: int, rng: np.random.Generator
) -> Iterator[float]:
    """AdamW, at a rate that falls to 0. It changes both dicts, and yields each loss."""
    moments = {key: (np.zeros_like(array), np.zeros_like(array)) for key, array in parameters.items()}
    for step, (x, labels) in enumerate(batches, 1):
        value, gradients = value_and_grad(loss)(parameters, statistics, x, labels, rng)
        rate = RATE * (1 - (step - 1) / steps)
        for key, array in parameters.items():
            ndnn.adamw_step(array, gradients[key], *moments[key], step=step, rate=rate, weight_decay=WEIGHT_DECAY)
        yield float(value)


def read(paths: Iterable[Path], rng: np.random.Generator | None = None) -> Array:
    """Normalised crops of the photos: the centres, or with `rng` random parts, of which half are mirrored."""
    crops = []
    for path in paths:
        with Image.open(path) as photo:
            pixels = np.asarray(ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (FRAME, FRAME)))
        top, left = rng.integers(FRAME - SIZE + 1, size=2) if rng else [(FRAME - SIZE) // 2] * 2
        crop = pixels[top : top + SIZE, left : left + SIZE]
        crops.append(crop[:, ::-1] if rng and rng.random() < 0.5 else crop)
    return ndnn.affine_channel(np.array(crops, np.float32), 1 / (255 * STD), -MEAN / STD, **LAST)


def save(parameters: State, statistics: State, names: Sequence[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # safetensors writes an array's memory as it lies, whatever its strides say.
    arrays = {key: np.ascontiguousarray(array) for key, array in (parameters | statistics).items()}
    save_file(arrays, folder / "model.safetensors")
    preprocessing = {"input_size": [3, SIZE, SIZE], "crop_pct": SIZE / FRAME}
    config = {"architecture": "resnet18", "label_names": list(names), "pretrained_cfg": preprocessing}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def make_samples(folder: Path, rng: np.random.Generator) -> Path:
    """A class for each of three photos that come with scikit-image, with 20 random parts of it."""
    import skimage.data

    for name in ("astronaut", "cat", "coffee"):
        photo = getattr(skimage.data, name)()
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index, (top, left) in enumerate(rng.integers(np.subtract(photo.shape[:2], 200), size=(20, 2))):
            Image.fromarray(photo[top : top + 200, left : left + 200]).save(folder / name / f"{index}.jpg")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="without one, a small one is made in OUTPUT/samples")
    parser.add_argument("--output", type=Path, default="fine-tuned", help="the folder to save the model in")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the photos")
    parser.add_argument("--seed", type=int, default=0, help="chooses the split, the batches, the crops and the dropout")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)

    folder = options.folder or make_samples(options.output / "samples", rng)
    paths = np.array([path for path in sorted(folder.glob("[!.]*/[!.]*")) if path.suffix.lower() in SUFFIXES])
    names, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    if len(names) < 2:
        parser.error(f"{folder} needs a subfolder of photos for each class, and at least two classes")
    held_out, kept = np.split(rng.permutation(len(paths)), [-(-len(paths) // 5)])
    orders = [rng.permutation(kept) for _ in range(options.epochs)]
    steps = [batch for order in orders for batch in np.array_split(order, -(-len(order) // BATCH))]

    parameters, statistics = pretrained(len(names))
    batches = ((read(paths[batch], rng), labels[batch]) for batch in steps)
    for value in (progress := tqdm(train(parameters, statistics, batches, len(steps), rng), total=len(steps))):
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    save(parameters, statistics, names.tolist(), options.output)
    right = [network(parameters, statistics, read([paths[index]])).argmax() == labels[index] for index in held_out]
    print(f"{np.mean(right):.1%} right on {len(right)} held-out photos. To use the model:")
    print(f"python -m ndnn classify --model {options.output} {paths[held_out[0]]}")
