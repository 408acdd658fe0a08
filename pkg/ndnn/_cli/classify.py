"""Name what photos show."""

from __future__ import annotations

import importlib.util
import json
import logging
import os
import sys
import timeit
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from .. import get_num_threads, softmax
from .._core.types import Array
from ..models import ResNet
from .checkpoint import load_checkpoint
from .errors import UserError
from .info import count_gpus
from .photos import Preprocessing, find_photos

BATCH = 16
MOST_DECODERS = 4  # each holds a whole photo


def sample_photo() -> str:
    """scikit-image's cup of espresso (CC0, by Rachel Michetti), found without the cost of importing the package."""
    package = importlib.util.find_spec("skimage")
    if package is None or package.origin is None:
        raise UserError("the sample photo comes with scikit-image: install ndnn's models extra, or name a photo")
    return os.path.join(os.path.dirname(package.origin), "data", "coffee.png")


def _batches(paths: Sequence[str], preprocessing: Preprocessing) -> Iterator[tuple[list[str], Array]]:
    """The photos that can be read, a few at a time. The others are reported."""
    progress = tqdm(total=len(paths), unit="photo", leave=False, disable=None if len(paths) > BATCH else True)
    with progress, ThreadPoolExecutor(min(get_num_threads(), MOST_DECODERS)) as decoders:
        for start in range(0, len(paths), BATCH):
            reads = [(path, decoders.submit(preprocessing.read, path)) for path in paths[start : start + BATCH]]
            names, photos = [], []
            for path, read in reads:
                try:
                    photos.append(read.result())
                    names.append(path)
                except UserError as error:
                    with tqdm.external_write_mode():
                        error.show()
            if photos:
                yield names, np.stack(photos)
            progress.update(len(reads))


def _logits(model: ResNet, device: str, batch: Array) -> Array:
    if device == "cpu":
        return model(batch)
    import cupy

    return model(cupy.asarray(batch)).get()


class _Guess(NamedTuple):
    label: str
    class_index: int
    probability: float


def _guesses(path: str, logits: Array, labels: Sequence[str], top: int) -> list[_Guess]:
    if not np.isfinite(logits).all():
        raise UserError(f"the model gave NaN or infinity for {path}: its weights or configuration are damaged")
    probabilities = softmax(logits)
    best = np.argsort(-logits, kind="stable")[:top].tolist()
    return [_Guess(str(labels[index]), index, float(probabilities[index])) for index in best]


def _as_text(path: str, guesses: Sequence[_Guess]) -> str:
    return "\n".join([path, *(f"  {guess.probability:6.1%}  {guess.label}" for guess in guesses)])


def _as_json(path: str, guesses: Sequence[_Guess]) -> str:
    return json.dumps({"photo": path, "top": [guess._asdict() for guess in guesses]})


def classify(
    paths: Sequence[str], model_name: str, device: str, *, precision: str, top: int, as_json: bool, timed: bool
) -> int:
    """Print each photo's labels, and give the exit status."""
    warnings.filterwarnings("ignore", module="PIL")  # about metadata that we do not use
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it logs each retry
    paths = [photo for path in paths or [sample_photo()] for photo in find_photos(path)]
    if device == "cuda":
        count_gpus()
    model, preprocessing, labels = load_checkpoint(model_name, precision)
    describe = _as_json if as_json else _as_text
    done = 0
    for names, batch in _batches(paths, preprocessing):
        rows = zip(names, _logits(model, device, batch), strict=True)
        tqdm.write("\n".join(describe(name, _guesses(name, logits, labels, top)) for name, logits in rows), sys.stdout)
        done += len(names)
    if timed and done:
        seconds = min(timeit.repeat(partial(_logits, model, device, batch), number=1, repeat=10))
        timing = f"{seconds / len(batch) * 1e3:.1f} ms a photo on {device}, in a batch of {len(batch)} (best of 10)"
        print(timing, file=sys.stderr if as_json else sys.stdout)
    return int(done < len(paths))
