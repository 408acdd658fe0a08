"""What a timm model's config.json says. A value that cannot be honoured is a ValueError that names its key."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from .photos import CROP_MODES, Preprocessing

LARGEST_SIZE = 2048
LONGEST_QUOTE = 60  # characters of a bad value that an error repeats
# Variants such as resnetaa50 have the same keys and other arithmetic, so only their names give them away.
_PLAIN_RESNET = re.compile(
    r"(?:(?:tv|ssl|swsl|ig|gluon)_)?(?:resnet(\d+)(?:_v1b)?|wide_resnet(\d+)_\d+|resnext(\d+)_\d+x\d+d)(?:\..+)?"
)
_BLOCK_CONV = re.compile(r"(?:.*\.)?layer\d+\.\d+\.conv\d\.weight")
# These act only in training, or show in the weights' shapes.
_HARMLESS_MODEL_ARGS = (
    *("drop_rate", "drop_path_rate", "drop_block_rate", "zero_init_last"),
    *("num_classes", "in_chans", "layers", "cardinality", "base_width"),
)
_PLAIN_MODEL_ARGS = {"global_pool": "avg", "output_stride": 32, "act_layer": "relu"}


class Config(NamedTuple):
    preprocessing: Preprocessing
    labels: list[str] | None
    depth: int | None  # the number in the architecture's name

    def check_weights(self, keys: Iterable[str], classes: int) -> None:
        if self.labels and len(self.labels) != classes:
            raise ValueError(f"it has {len(self.labels)} labels, and the model has {classes} classes")
        depth = sum(1 for key in keys if _BLOCK_CONV.fullmatch(key)) + 2  # with the stem and the head
        if self.depth not in (None, depth):
            raise ValueError(f"its architecture has {self.depth} layers, and the weights have {depth}")


def _value(config: dict[str, Any], key: str, default: Any, is_valid: Callable[[Any], object], expected: str) -> Any:
    if key not in config:
        return default
    if not is_valid(config[key]):
        text = json.dumps(config[key])
        raise ValueError(f"{key} is {text[:LONGEST_QUOTE]}{'...' * (len(text) > LONGEST_QUOTE)}; expected {expected}")
    return config[key]


def _choice(config: dict[str, Any], key: str, default: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    return _value(config, key, default, lambda value: str(value).lower() in names, f"one of {', '.join(names)}").lower()


def _section(config: dict[str, Any], key: str, default: dict[str, Any]) -> dict[str, Any]:
    return _value(config, key, default, lambda value: isinstance(value, dict), "an object")


def _is_number(value: Any, least: float, most: float) -> bool:
    return type(value) in (int, float) and least <= value <= most


def _colour(config: dict[str, Any], key: str, default: tuple[float, ...], least: float, most: float) -> Any:
    def is_valid(value: Any) -> bool:
        return isinstance(value, list) and len(value) == 3 and all(_is_number(each, least, most) for each in value)

    return np.array(_value(config, key, default, is_valid, f"three numbers from {least} to {most}"), np.float32)


def _is_size(value: Any) -> bool:
    if not isinstance(value, list) or len(value) < 2 or value[:-2] not in ([], [3]):
        return False
    return all(_is_number(length, 1, LARGEST_SIZE) and length == int(length) for length in value[-2:])


def read_preprocessing(config: dict[str, Any]) -> Preprocessing:
    """From a `pretrained_cfg`, with timm's defaults for what it leaves out."""
    size = _value(config, "input_size", [224, 224], _is_size, f"[3, height, width], each from 1 to {LARGEST_SIZE}")
    filters = {each.name.lower(): each for each in Image.Resampling}
    return Preprocessing(
        (int(size[-1]), int(size[-2])),
        _value(config, "crop_pct", 0.875, lambda value: _is_number(value, 0.1, 1), "a number from 0.1 to 1"),
        _choice(config, "crop_mode", "center", CROP_MODES),
        filters[_choice(config, "interpolation", "bicubic", filters)],
        _colour(config, "mean", (0.485, 0.456, 0.406), 0, 1),
        _colour(config, "std", (0.229, 0.224, 0.225), 0.001, 1000),
    )


def _is_labels(value: Any) -> bool:
    if isinstance(value, dict):
        value = [value.get(str(index)) for index in range(len(value))]
    return value is None or (isinstance(value, list) and all(type(name) in (str, int) for name in value))


def _read_labels(config: dict[str, Any]) -> list[str] | None:
    for key in ("label_names", "id2label", "labels"):
        if names := _value(config, key, None, _is_labels, "a list of names, or names under the keys 0, 1 and so on"):
            return [names[str(index)] for index in range(len(names))] if isinstance(names, dict) else names
    return None


def _read_depth(config: dict[str, Any]) -> int | None:
    """Also refuses any network but a plain ResNet."""
    expected = "a plain ResNet, such as resnet18: ndnn does not compute other networks or variants"
    name = _value(config, "architecture", "", lambda value: _PLAIN_RESNET.fullmatch(str(value)), expected)
    _choice(config, "global_pool", "avg", ["avg"])
    arguments = _section(config, "model_args", {})
    for key, value in arguments.items():
        if key not in _HARMLESS_MODEL_ARGS and (key, value) not in _PLAIN_MODEL_ARGS.items():
            raise ValueError(f"model_args sets {key} to {json.dumps(value)}; expected a plain ResNet")
    match = _PLAIN_RESNET.fullmatch(name)
    return int("".join(match.groups(""))) if match and "layers" not in arguments else None


def read_config(config: Any) -> Config:
    if not isinstance(config, dict):
        raise ValueError("expected a JSON object")
    pretrained = _section(config, "pretrained_cfg", config)  # older files have its keys at the top
    config = pretrained | config
    depth = _read_depth(config)
    return Config(read_preprocessing(pretrained), _read_labels(config), depth)
