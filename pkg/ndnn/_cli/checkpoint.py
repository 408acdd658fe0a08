"""A model with its preprocessing and labels, from the Hugging Face Hub or from disk."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ..models import ResNet
from .errors import UserError, reason
from .photos import Preprocessing

WEIGHTS, CONFIG = "model.safetensors", "config.json"
IMAGENET_CLASSES, IMAGENET_LABELS_FROM = 1000, "microsoft/resnet-18"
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
        why = f"it is not in the cache, and the Hub did not give it ({reason(error.__cause__ or error)})"
    except Exception as error:  # the HTTP client's own types come through
        why = reason(error)
    raise UserError(f"cannot download {name} of {repository}: {why}")


def _locate(name: str) -> tuple[Path, Path | None]:
    """The weights, and the configuration if there is one."""
    if os.path.exists(name):
        weights = Path(name, WEIGHTS) if os.path.isdir(name) else Path(name)
        config = weights.with_name(CONFIG)
        if weights.exists():
            return weights, config if config.exists() else None
    elif name.endswith(".safetensors") or not _HUB_NAME.fullmatch(name):
        raise UserError(f"--model {name} is no file or folder, and no Hub name of the form owner/model")
    elif downloaded := _download(name, WEIGHTS):
        return downloaded, _download(name, CONFIG)
    raise UserError(f"{name} has no {WEIGHTS}")


def _read_config(path: Path | None, classes: int) -> tuple[Preprocessing, list[str] | None]:
    try:
        config: dict[str, Any] = json.loads(path.read_bytes()) if path else {}
        names = config.get("label_names") or config.get("id2label")
        if isinstance(names, dict):
            names = [names[key] for key in sorted(names, key=int)]
        if names and len(names) != classes:
            raise ValueError(f"it has {len(names)} labels, and the model has {classes} classes")
        return Preprocessing.from_config(config.get("pretrained_cfg", {})), names
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise UserError(f"cannot use {path} as a timm configuration: {reason(error)}") from None


def load_checkpoint(name: str) -> Checkpoint:
    weights, config = _locate(name)
    try:
        state_dict = load_file(weights)
    except (SafetensorError, OSError, TypeError, AttributeError) as error:  # the last two, for types NumPy lacks
        raise UserError(f"cannot read {weights} as float16, 32 or 64 safetensors: {reason(error)}") from None
    try:
        model = ResNet(state_dict)
    except (ValueError, TypeError) as error:
        raise UserError(f"cannot use {name}: {error}") from None
    classes = len(state_dict["fc.bias"])
    preprocessing, labels = _read_config(config, classes)
    if not labels and classes == IMAGENET_CLASSES:
        labels = _read_config(_download(IMAGENET_LABELS_FROM, CONFIG), classes)[1]
    return Checkpoint(model, preprocessing, labels or [f"class {index}" for index in range(classes)])
