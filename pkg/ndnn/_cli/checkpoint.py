"""A model with its preprocessing and labels, from the Hugging Face Hub or from disk."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401, as it teaches NumPy and safetensors bfloat16
from huggingface_hub import _CACHED_NO_EXIST, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ..models import ResNet
from .config import Config, read_config
from .errors import UserError, reason
from .photos import Preprocessing

WEIGHTS, CONFIG = "model.safetensors", "config.json"
IMAGENET_CLASSES, IMAGENET_LABELS_FROM = 1000, "microsoft/resnet-18"
_PYTORCH_SUFFIXES = ".pth", ".pt", ".bin", ".ckpt", ".pth.tar"
_PYTORCH_MARKS = b"/data.pkl", b"\x80\x02\x8a\x0a"  # near the start of its zip files, and of its older pickles
_CONVERT = (
    "ndnn reads only safetensors. Convert it with "
    f"safetensors.torch.save_file(torch.load(PATH, weights_only=True), '{WEIGHTS}')"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Checkpoint(NamedTuple):
    model: ResNet
    preprocessing: Preprocessing
    labels: list[str]


def _download(repository: str, name: str) -> Path | None:
    """The cached file, or None if the repository has none of that name."""
    try:
        return Path(hf_hub_download(repository, name))
    except RemoteEntryNotFoundError:
        return None
    except RepositoryNotFoundError:
        why = "the Hub has no such model, or it is private or gated"
    except LocalEntryNotFoundError as error:
        if try_to_load_from_cache(repository, name) is _CACHED_NO_EXIST:  # as the Hub told an earlier run
            return None
        why = f"it is not in the cache, and the Hub did not give it ({reason(error.__cause__ or error)})"
    except Exception as error:  # the HTTP client's own types come through
        why = reason(error)
    raise UserError(f"cannot download {name} of {repository}: {why}")


def _download_weights(repository: str) -> Path | None:
    try:
        return _download(repository, WEIGHTS)
    except UserError as error:  # a mistyped folder may look like a Hub name
        raise UserError(f"{error}. There is no folder of that name either") from None


def _download_config(repository: str) -> Path | None:
    if constants.HF_HUB_OFFLINE and try_to_load_from_cache(repository, CONFIG) is None:
        # The cache does not say whether the Hub has one, so the defaults may be wrong.
        print(f"ndnn: no {CONFIG} of {repository} is cached, so the defaults apply", file=sys.stderr)
        return None
    return _download(repository, CONFIG)


def _locate(name: str) -> tuple[Path, Path | None]:
    """The weights, and the configuration if there is one."""
    if os.path.exists(name):
        weights = Path(name, WEIGHTS) if os.path.isdir(name) else Path(name)
        config = weights.with_name(CONFIG)
        if weights.exists():
            return weights, config if config.exists() else None
        for other in sorted(weights.parent.glob("*")):
            if other.name.endswith(".safetensors"):
                raise UserError(f"{name} has no {WEIGHTS}; to use {other.name}, give its path")
        for other in sorted(weights.parent.glob("*")):
            if other.name.endswith(_PYTORCH_SUFFIXES):
                raise UserError(f"{name} has no {WEIGHTS}. {other.name} is a PyTorch checkpoint, and {_CONVERT}")
    elif name.endswith((".safetensors", *_PYTORCH_SUFFIXES)) or not _HUB_NAME.fullmatch(name):
        raise UserError(f"--model {name} is no file or folder, and no Hub name of the form owner/model")
    elif downloaded := _download_weights(name):
        return downloaded, _download_config(name)
    raise UserError(f"{name} has no {WEIGHTS}, and ndnn reads only safetensors")


@contextmanager
def _blaming(config: Path | None) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot use {config} as a timm configuration: {reason(error)}") from None


def _load_config(path: Path | None) -> Config:
    with _blaming(path):
        return read_config(json.loads(path.read_bytes()) if path else {})


def _load_weights(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            start = file.read(512)
        if start[8:9] != b"{" and any(mark in start for mark in _PYTORCH_MARKS):  # safetensors has JSON there
            raise UserError(f"{path} is a PyTorch checkpoint, and {_CONVERT}")
        return load_file(path)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:  # the last two, for types NumPy lacks
        if path.name.endswith(_PYTORCH_SUFFIXES):
            raise UserError(f"{path} is named as a PyTorch checkpoint, and {_CONVERT}") from None
        raise UserError(f"cannot read {path} as safetensors of bfloat16, float16, 32 or 64: {reason(error)}") from None


def load_checkpoint(name: str, precision: str = "full") -> Checkpoint:
    weights, config_path = _locate(name)
    state_dict, config = _load_weights(weights), _load_config(config_path)
    try:
        model = ResNet(state_dict, precision=precision)
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot use {name}: {error}") from None
    classes = next((len(array) for key, array in state_dict.items() if key.endswith("fc.bias")), None)
    if classes is None:
        raise UserError(f"cannot use {name}: it has no classifier, fc.weight and fc.bias, so it gives no labels")
    labels = config.labels
    with _blaming(config_path):
        config.check_weights(state_dict, classes)
    if not labels and classes == IMAGENET_CLASSES:
        labels = _load_config(_download(IMAGENET_LABELS_FROM, CONFIG)).labels
    return Checkpoint(model, config.preprocessing, labels or [f"class {index}" for index in range(classes)])
