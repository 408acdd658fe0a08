"""Whole networks. They compute with ndnn's public layers alone, and share only argument checks and pickling."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import FC, Conv, ConvBN, ResNetBasicBlock, adaptive_avg_pool, max_pool
from ._core.arrays import check_input, host_copy
from ._core.layers import Layer
from ._core.types import Array, Shape

__all__ = ["ResNet"]

_NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_FIRST_KEY = "conv1.weight"
_PARAMETER_SUFFIXES = tuple(f".{key}" for key in _NORM_KEYS.values())
# Keys that never change a model's result: counters that a module may have, and what a training script notes beside it.
_COUNTERS = "num_batches_tracked", "total_ops", "total_params"
_TRAINING_NOTES = "arch", "epoch", "global_step", "n_averaged", "step"
_STEM_VALUES = 16  # in the stem's result for each pixel of x: 64 channels at a stride of 2
_PART_BYTES = 8 << 20  # of the stem's result, for the images that the CPU takes through the first stage at once

# A bottleneck is a plain tuple of layers, so that a pickle names no private class.
_Block = ResNetBasicBlock | tuple[Conv, Conv, Conv, Conv | None]


def _run_block(block: _Block, x: Array) -> Array:
    if isinstance(block, ResNetBasicBlock):
        return block(x)
    narrow, spatial, widen, shortcut = block
    hidden = spatial(narrow(x))
    if shortcut is None:
        return widen(hidden, residual=x)
    skip = shortcut(x)
    return widen(hidden, residual=skip, out=skip)


def _is_harmless(key: object) -> bool:
    return key in _TRAINING_NOTES or str(key).rpartition(".")[2] in _COUNTERS


def _naming_advice(state_dict: Mapping[str, Any]) -> str:
    """A sentence to end an error with, if the first array seems to be there under another name."""
    for key in state_dict:
        name = str(key)
        if "embedder.embedder." in name:
            return (
                f". It has Transformers' key names, such as {name!r}, and ndnn needs torchvision's or timm's, "
                f"such as {_FIRST_KEY!r}: rename them, by the recipe in docs/porting.md"
            )
        if name.endswith(f".{_FIRST_KEY}") and "layer" not in name:
            return f". Only some of its keys have the prefix {name.removesuffix(_FIRST_KEY)!r}: pass those alone"
    for key, value in state_dict.items():
        if isinstance(value, Mapping) and any(str(name).endswith(_FIRST_KEY) for name in value):
            return f". Pass state_dict[{key!r}], which holds them"
    return ""


def _axes_advice(shape: Shape) -> str:
    """A sentence to end an error with, if `x` seems to hold images on other axes."""
    if len(shape) == 4 and shape[3] == 3 != shape[1]:
        return ". x was read as 'NCHW'. If it is 'NHWC', pass x.transpose(0, 3, 1, 2)"
    if len(shape) == 3 and shape[2] == 3:
        return ". For one 'HWC' image, pass x.transpose(2, 0, 1)[None]"
    return ". For one 'CHW' image, pass x[None]" if len(shape) == 3 and shape[0] == 3 else ""


class _StateReader:
    """Makes layers of a state dict, in the order in which they run, and refuses what is missing or left over."""

    def __init__(self, state_dict: Mapping[str, Any], precision: str) -> None:
        if isinstance(state_dict, str | os.PathLike):
            raise TypeError(
                "state_dict is a path; expected a mapping from names to arrays: read a .safetensors file with "
                "safetensors.numpy.load_file, or a PyTorch .pth file with torch.load"
            )
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict is a {type(state_dict).__name__}; expected a mapping from names to arrays")
        keys = [key for key in state_dict if isinstance(key, str) and key.endswith(_PARAMETER_SUFFIXES)]
        shared = os.path.commonprefix(keys)  # noqa: RUF071, as these are no paths
        self._source, self._prefix = state_dict, shared[: shared.rfind(".") + 1]
        self._unread = dict.fromkeys(key.removeprefix(self._prefix) for key in keys)  # an ordered set
        parameters = set(keys)
        self._unknown = [key for key in state_dict if key not in parameters and not _is_harmless(key)]
        self._precision = precision
        self._channels = 3  # of the result of the layers so far
        if _FIRST_KEY not in self._unread:
            advice = _naming_advice(state_dict)
            raise ValueError(f"state_dict has no {_FIRST_KEY!r}; expected the keys of a plain ResNet{advice}")

    def stem(self) -> Conv:
        unit = self._unit("conv1", "bn1", self._channels, kernel=7, stride=2)
        self._channels = len(unit.weight)
        return self._layer(unit)

    def stages(self) -> list[list[_Block]]:
        stages: list[list[_Block]] = []
        while not stages or self._has(f"layer{len(stages) + 1}"):
            stage = f"layer{len(stages) + 1}"
            blocks = [self._block(f"{stage}.0", stride=2 if stages else 1)]
            while self._has(f"{stage}.{len(blocks)}"):
                blocks.append(self._block(f"{stage}.{len(blocks)}", stride=1))
            stages.append(blocks)
        return stages

    def head(self) -> FC | None:
        if not self._has("fc"):
            return None
        weight = self._array("fc.weight", ("classes", self._channels))
        return FC(weight.T, self._array("fc.bias", weight.shape[:1], "fc.weight"), precision=self._precision)

    def check_all_read(self) -> None:
        left_over = [self._prefix + key for key in self._unread] + self._unknown
        if left_over:
            raise ValueError(f"state_dict has {left_over[0]!r}; expected only the parameters of a plain ResNet")

    def _layer(self, unit: ConvBN, activation: str | None = "relu") -> Conv:
        return Conv.from_conv_bn(unit, activation=activation, data_format="NHWC", precision=self._precision)

    def _has(self, module: str) -> bool:
        return any(key.startswith(f"{module}.") for key in self._unread)

    def _array(self, key: str, shape: tuple[int | str, ...], fitting: str = "") -> Array:
        """A word in `shape` stands for any length but 0. An error names `fitting` as the source of the others."""
        name = self._prefix + key
        if key not in self._unread:
            raise ValueError(f"state_dict has no {name!r}; expected the keys of a plain ResNet")
        del self._unread[key]
        array = host_copy(f"state_dict[{name!r}]", self._source[name])
        lengths = zip(array.shape, shape, strict=False)
        if array.ndim != len(shape) or not all(got if isinstance(want, str) else got == want for got, want in lengths):
            why = f"to fit {self._prefix + fitting!r}" if fitting else "as in a plain ResNet"
            expected = str(shape).replace("'", "")
            raise ValueError(f"state_dict[{name!r}] has shape {array.shape}; expected {expected}, {why}")
        return array

    def _unit(
        self,
        conv: str,
        norm: str,
        inputs: int,
        outputs: int | str = "outputs",
        *,
        kernel: int,
        stride: int = 1,
        may_group: bool = False,
    ) -> ConvBN:
        key = f"{conv}.weight"
        weight = self._array(key, (outputs, f"{inputs} / groups" if may_group else inputs, kernel, kernel))
        groups, spare = divmod(inputs, weight.shape[1])
        if spare or len(weight) % groups:
            raise ValueError(
                f"state_dict[{self._prefix + key!r}] has shape {weight.shape}; "
                f"expected equal groups of its outputs and of {inputs} inputs, as in a plain ResNet"
            )
        arrays = {field: self._array(f"{norm}.{name}", weight.shape[:1], key) for field, name in _NORM_KEYS.items()}
        return ConvBN(weight, **arrays, stride=stride, padding=kernel // 2, groups=groups)

    def _block(self, name: str, stride: int) -> _Block:
        inputs = self._channels

        def unit(index: int, **window: Any) -> ConvBN:
            unit = self._unit(f"{name}.conv{index}", f"{name}.bn{index}", self._channels, **window)
            self._channels = len(unit.weight)
            return unit

        def shortcut() -> ConvBN | None:
            if stride == 1 and inputs == self._channels and not self._has(f"{name}.downsample"):
                return None
            conv, norm = f"{name}.downsample.0", f"{name}.downsample.1"
            return self._unit(conv, norm, inputs, self._channels, kernel=1, stride=stride)

        if not (self._has(f"{name}.conv3") or self._has(f"{name}.bn3")):
            first, second = unit(1, kernel=3, stride=stride), unit(2, kernel=3)
            return ResNetBasicBlock(first, second, shortcut(), data_format="NHWC", precision=self._precision)
        narrow, spatial, widen = unit(1, kernel=1), unit(2, kernel=3, stride=stride, may_group=True), unit(3, kernel=1)
        skip = shortcut()
        return self._layer(narrow), self._layer(spatial), self._layer(widen), self._layer(skip, None) if skip else None


class ResNet(Layer):
    """A ResNet, wide ResNet or ResNeXt of any depth, as a prepared layer.

    ``model(x, *, out=None)`` takes normalised images ``(N, 3, H, W)`` of any size, and gives ``(N, classes)`` logits
    on the device of `x`.

    Parameters
    ----------
    state_dict : mapping from str to array
        Under torchvision's and timm's key names, after any prefix that they all share. The shapes give the
        architecture. The arrays are copied. Counters such as ``num_batches_tracked`` and ``epoch`` are ignored, and
        any other key is a ValueError.
    precision : {"full", "fast"}
        As in `conv`, for every layer. In fast precision, the bound on the error is 1e-2.

    Examples
    --------
    >>> from huggingface_hub import hf_hub_download
    >>> from safetensors.numpy import load_file
    >>> model = ndnn.models.ResNet(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    >>> x = np.zeros((1, 3, 224, 224), np.float32)
    >>> model(x).shape, model.features(x).shape
    ((1, 1000), (1, 512))
    """

    _derived = "_stem", "_stages", "_head"

    def __init__(self, state_dict: Mapping[str, Any], *, precision: str = "full") -> None:
        self._prepare(state_dict, precision=precision)

    def _prepare(self, state_dict: Any = None, layers: Any = None, precision: str = "full") -> None:
        """A pickle holds `layers`, so that the weights are kept once. The earliest ones hold `state_dict`."""
        if layers is None:
            reader = _StateReader(state_dict, precision)
            layers = reader.stem(), reader.stages(), reader.head()
            reader.check_all_read()
        self._stem, self._stages, self._head = layers
        self._arguments = {"layers": layers}

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        if self._head is None:
            raise ValueError("state_dict had no 'fc.weight', so the model gives no logits; call model.features(x)")
        return self._head(self.features(x), out=out)

    def features(self, x: Array) -> Array:
        """Compute the embedding that the classifier reads. The state dict need not have had ``fc``.

        Parameters
        ----------
        x : array of shape (N, 3, H, W)
            Normalised images.

        Returns
        -------
        array of shape (N, channels)
            The last block's result, averaged over its pixels.
        """
        if getattr(x, "dtype", None) == np.uint8:  # converting its type alone would give a wrong answer
            raise TypeError("x has type uint8; expected normalised floats: ((x / 255 - mean) / std).astype('float32')")
        _, x, _ = check_input(x)
        if x.ndim != 4 or x.shape[1] != 3 or 0 in x.shape[2:]:
            raise ValueError(f"x has shape {x.shape}; expected (N, 3, H, W){_axes_advice(x.shape)}")
        x = _in_cached_parts(self._first_stage, x)
        for block in itertools.chain(*self._stages[1:]):
            x = _run_block(block, x)
        return adaptive_avg_pool(x, 1, data_format="NHWC").reshape(len(x), x.shape[3])

    def _first_stage(self, x: Array) -> Array:
        x = max_pool(self._stem(x.transpose(0, 2, 3, 1)), 3, 2, 1, data_format="NHWC")
        for block in self._stages[0]:
            x = _run_block(block, x)
        return x


def _in_cached_parts(stage: Callable[[Array], Array], x: Array) -> Array:
    """The first stage has the largest activations and the smallest weights, so the CPU gains from a few images at once.

    A GPU gains more from having the whole batch to fill it.
    """
    images = max(_PART_BYTES // (x.shape[2] * x.shape[3] * _STEM_VALUES * x.itemsize), 1)
    if len(x) <= images or not isinstance(x, np.ndarray):
        return stage(x)
    return np.concatenate([stage(x[start : start + images]) for start in range(0, len(x), images)])
