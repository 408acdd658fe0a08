"""Whole networks, built from ndnn's operators."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._core.arrays import host_copy, take_input
from ._core.conv_bn import UnitArrays
from ._core.device import Device
from ._core.epilogue import RELU
from ._core.geometry import Layout, ceil_div
from ._core.layers import Layer, StoredWeights
from ._core.options import memoised
from ._core.types import Array, DType, Shape
from ._ops.block import plan_block
from ._ops.conv import ConvPlan, plan_conv
from ._ops.fc import FC
from ._ops.filters import Filters, check_filters
from ._ops.pool import adaptive_avg_pool, max_pool
from ._ops.units import store_unit

__all__ = ["ResNet"]

_EPSILON = 1e-5
_WIDTHS = (64, 128, 256, 512)
_RESNET18_DEPTHS, _RESNET34_DEPTHS = (2, 2, 2, 2), (3, 4, 6, 3)
_NORM_KEYS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_FIRST_KEY = "conv1.weight"
_PARAMETER_SUFFIXES = tuple(f".{key}" for key in _NORM_KEYS.values())


class _Unit(NamedTuple):
    filters: Filters
    weights: StoredWeights


def _naming_advice(state_dict: Mapping[str, Any]) -> str:
    """A sentence to end an error with, if the arrays seem to be there under other names."""
    if _FIRST_KEY in state_dict:
        return ""
    for key in state_dict:
        name = str(key)
        if "embedder.embedder." in name:
            return (
                f". It has Transformers' key names, such as {name!r}, and ndnn needs torchvision's or timm's, "
                f"such as {_FIRST_KEY!r}: use a checkpoint from one of those"
            )
        if name.endswith(f".{_FIRST_KEY}") and "layer" not in name:
            return f". Remove the prefix {name.removesuffix(_FIRST_KEY)!r} from its keys"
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
    """Copies the arrays of a state dict as they are asked for, and refuses what is missing or left over."""

    def __init__(self, state_dict: Mapping[str, Any]) -> None:
        if isinstance(state_dict, str | os.PathLike):
            raise TypeError(
                "state_dict is a path; expected a mapping from names to arrays: read a .safetensors file with "
                "safetensors.numpy.load_file, or a PyTorch .pth file with torch.load"
            )
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict is a {type(state_dict).__name__}; expected a mapping from names to arrays")
        self._source = state_dict
        self.copies: dict[str, Array] = {}

    def array(self, key: str, shape: tuple[int | None, ...]) -> Array:
        if key not in self._source:
            advice = _naming_advice(self._source)
            raise ValueError(f"state_dict has no {key!r}; expected the keys of a ResNet-18 or ResNet-34{advice}")
        array = self.copies[key] = host_copy(f"state_dict[{key!r}]", self._source[key])
        if array.ndim != len(shape) or any(
            want not in (got, None) for got, want in zip(array.shape, shape, strict=True)
        ):
            raise ValueError(f"state_dict[{key!r}] has shape {array.shape}; expected {shape}, as in ResNet-18 or -34")
        return array

    def unit(self, conv: str, norm: str, in_channels: int, out_channels: int, kernel: int, stride: int) -> _Unit:
        weight = self.array(f"{conv}.weight", (out_channels, in_channels, kernel, kernel))
        arrays = {field: self.array(f"{norm}.{key}", (out_channels,)) for field, key in _NORM_KEYS.items()}
        filters = check_filters(f"{conv}.weight", weight.shape, stride, kernel // 2, 1, 1)
        return _Unit(filters, store_unit(UnitArrays(weight, **arrays), _EPSILON))

    def block(self, name: str, in_channels: int, width: int) -> list[_Unit]:
        stride = width // in_channels
        units = [
            self.unit(f"{name}.conv1", f"{name}.bn1", in_channels, width, 3, stride),
            self.unit(f"{name}.conv2", f"{name}.bn2", width, width, 3, 1),
        ]
        if stride > 1:
            units.append(self.unit(f"{name}.downsample.0", f"{name}.downsample.1", in_channels, width, 1, stride))
        return units

    def check_all_read(self) -> None:
        for key in self._source:
            if key not in self.copies and str(key).endswith(_PARAMETER_SUFFIXES):
                raise ValueError(f"state_dict has {key!r}; expected only the parameters of a ResNet-18 or ResNet-34")


def _images_at_a_time(device: Device, shape: Shape, dtype: DType) -> int:
    """The first stage has the largest activations and the smallest weights, so it gains from staying in cache."""
    if len(shape) != 4 or shape[1] != 3 or 0 in shape[2:]:
        raise ValueError(f"x has shape {shape}; expected (N, 3, H, W){_axes_advice(shape)}")
    return max(device.cached_bytes // (shape[2] * shape[3] * _WIDTHS[0] // 4 * dtype.itemsize), 1)


@memoised
def _plan_stem(device: Device, shape: Shape, dtype: DType, filters: Filters) -> ConvPlan:
    x = Layout(shape[0], 3, shape[2:])
    return plan_conv(device, x, dtype, filters, channels_last=True, epilogue=RELU, prepared=True)


def _run_blocks(device: Device, blocks: list[list[_Unit]], x: Array, y: Array | None = None) -> Array:
    """Run channels-last blocks. The last one writes to `y`, if that is given."""
    for units in blocks:
        layout = Layout(x.shape[0], x.shape[3], x.shape[1:3], channels_last=True)
        plan = plan_block(device, layout, x.dtype, tuple([unit.filters for unit in units]), True)
        target = y if y is not None and units is blocks[-1] else device.empty(plan.conv2.shape, x.dtype)
        x = plan.run(device, x, [unit.weights.on(device, x.dtype) for unit in units], target)
    return x


class ResNet(Layer):
    """ResNet-18 or ResNet-34, as a prepared layer.

    ``model(x, *, out=None)`` takes normalised images ``(N, 3, H, W)`` of any size, and gives ``(N, classes)`` logits
    on the device of `x`.

    Parameters
    ----------
    state_dict : mapping from str to array
        Under torchvision's and timm's key names. The arrays are copied. Keys that are no parameter, such as
        ``num_batches_tracked``, are ignored.

    Examples
    --------
    >>> from huggingface_hub import hf_hub_download
    >>> from safetensors.numpy import load_file
    >>> model = ndnn.models.ResNet(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    >>> model(np.zeros((1, 3, 224, 224), np.float32)).shape
    (1, 1000)
    """

    _derived = "_stem", "_stages", "_head"

    def __init__(self, state_dict: Mapping[str, Any]) -> None:
        self._prepare(state_dict)

    def _prepare(self, state_dict: Mapping[str, Any]) -> None:
        reader = _StateReader(state_dict)
        channels = _WIDTHS[0]
        self._stem = reader.unit("conv1", "bn1", 3, channels, 7, 2)
        self._stages: list[list[list[_Unit]]] = []
        depths = _RESNET34_DEPTHS if "layer1.2.conv1.weight" in state_dict else _RESNET18_DEPTHS
        for stage, (width, depth) in enumerate(zip(_WIDTHS, depths, strict=True), 1):
            self._stages.append([])
            for index in range(depth):
                self._stages[-1].append(reader.block(f"layer{stage}.{index}", channels, width))
                channels = width
        weight = reader.array("fc.weight", (None, channels))
        self._head = FC(weight.T, reader.array("fc.bias", weight.shape[:1]), in_num_col_dims=1)
        reader.check_all_read()
        self._arguments = {"state_dict": reader.copies}

    def __call__(self, x: Array, *, out: Array | None = None) -> Array:
        device, x = take_input(x)
        images = _images_at_a_time(device, x.shape, x.dtype)
        if len(x) <= images:
            features = self._first_stage(device, x)
        else:
            height, width = (ceil_div(size, 4) for size in x.shape[2:])
            features = device.empty((len(x), height, width, _WIDTHS[0]), x.dtype)
            for start in range(0, len(x), images):
                self._first_stage(device, x[start : start + images], features[start : start + images])
        for blocks in self._stages[1:]:
            features = _run_blocks(device, blocks, features)
        return self._head(adaptive_avg_pool(features, 1, data_format="NHWC"), out=out)

    def _first_stage(self, device: Device, x: Array, y: Array | None = None) -> Array:
        stem = _plan_stem(device, x.shape, x.dtype, self._stem.filters)
        x = stem.run(x, self._stem.weights.on(device, x.dtype), None, device.empty(stem.shape, x.dtype))
        x = max_pool(x, 3, 2, 1, data_format="NHWC")
        return _run_blocks(device, self._stages[0], x, y)
