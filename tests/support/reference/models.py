"""Whole models, from a state dict. Images have their channels first."""

import itertools

import numpy as np

from .common import wide
from .conv import conv, conv_transpose
from .fc import fc
from .norm import batch_norm, instance_norm
from .pool import max_pool


def _modules(state, pattern):
    """`pattern` with 0, 1 and so on in it, for as long as `state` has such a module."""
    names = map(pattern.format, itertools.count())
    return list(itertools.takewhile(lambda name: any(key.startswith(f"{name}.") for key in state), names))


def _parameters(state, name):
    return wide(state[f"{name}.weight"]), wide(state[f"{name}.bias"])


def _conv_bn(state, x, convolution, norm, stride=1, rounded_to=None, **epilogue):
    weight = wide(state[f"{convolution}.weight"], rounded_to)
    y = conv(x, weight, stride=stride, padding=weight.shape[-1] // 2, groups=x.shape[1] // weight.shape[1])
    return batch_norm(
        y, state[f"{norm}.running_mean"], state[f"{norm}.running_var"], *_parameters(state, norm), **epilogue
    )


def resnet_features(state, x):
    def unit(source, convolution, norm, stride=1, **epilogue):
        return _conv_bn(state, source, convolution, norm, stride, x.dtype, **epilogue)

    y = max_pool(unit(wide(x), "conv1", "bn1", 2, activation="relu"), 3, 2, 1)
    for stage in range(1, 5):
        for index, name in enumerate(_modules(state, f"layer{stage}.{{}}")):
            stride, skip = 2 if stage > 1 and index == 0 else 1, y
            if f"{name}.downsample.0.weight" in state:
                skip = unit(y, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            strides = (1, stride, 1) if f"{name}.conv3.weight" in state else (stride, 1)
            for place, step in enumerate(strides, 1):
                residual = skip if place == len(strides) else None
                y = unit(y, f"{name}.conv{place}", f"{name}.bn{place}", step, activation="relu", residual=residual)
    return y.mean((2, 3))


def resnet(state, x):
    return fc(resnet_features(state, x), wide(state["fc.weight"], x.dtype).T, state["fc.bias"])


def efficientnet(state, x):
    y = _conv_bn(state, wide(x), "conv_stem", "bn1", 2, activation="silu")
    for stage, stride in enumerate([1, 2, 2, 2, 1, 2, 1]):
        for index, name in enumerate(_modules(state, f"blocks.{stage}.{{}}")):
            source, norms = y, (f"{name}.bn{place}" for place in (1, 2, 3))
            if stage:
                y = _conv_bn(state, y, f"{name}.conv_pw", next(norms), activation="silu")
            y = _conv_bn(state, y, f"{name}.conv_dw", next(norms), 1 if index else stride, activation="silu")
            gate = conv(y.mean((2, 3), keepdims=True), *_parameters(state, f"{name}.se.conv_reduce"), activation="silu")
            y = y * conv(gate, *_parameters(state, f"{name}.se.conv_expand"), activation="sigmoid")
            y = _conv_bn(state, y, f"{name}.conv_pwl" if stage else f"{name}.conv_pw", next(norms))
            y = y + source if y.shape == source.shape else y
    y = _conv_bn(state, y, "conv_head", "bn2", activation="silu")
    return fc(y.mean((2, 3)), state["classifier.weight"].T, state["classifier.bias"])


def mobilenet(state, x):
    y = _conv_bn(state, wide(x), "conv_stem", "bn1", 2, activation="hardswish")
    for stage, stride in enumerate([2, 2, 2, 1, 2]):
        activation = "relu" if stage < 2 else "hardswish"
        for index, name in enumerate(_modules(state, f"blocks.{stage}.{{}}")):
            source, norms = y, (f"{name}.bn{place}" for place in (1, 2, 3))
            if stage:
                y = _conv_bn(state, y, f"{name}.conv_pw", next(norms), activation=activation)
            y = _conv_bn(state, y, f"{name}.conv_dw", next(norms), 1 if index else stride, activation=activation)
            if stage != 1:
                gate = conv(y.mean((2, 3), keepdims=True), *_parameters(state, f"{name}.se.conv_reduce")).clip(0)
                y = y * conv(gate, *_parameters(state, f"{name}.se.conv_expand"), activation="hardsigmoid")
            y = _conv_bn(state, y, f"{name}.conv_pwl" if stage else f"{name}.conv_pw", next(norms))
            y = y + source if y.shape == source.shape else y
    y = _conv_bn(state, y, "blocks.5.0.conv", "blocks.5.0.bn1", activation="hardswish")
    y = conv(y.mean((2, 3), keepdims=True), *_parameters(state, "conv_head"), activation="hardswish")
    return fc(y[:, :, 0, 0], state["classifier.weight"].T, state["classifier.bias"])


def convnext(state, x):
    def norm(y, name):
        scale, bias = (array[:, None, None] for array in _parameters(state, name))
        return (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-6) * scale + bias

    y = norm(conv(wide(x), *_parameters(state, "stem.0"), stride=4), "stem.1")
    for stage in _modules(state, "stages.{}"):
        if f"{stage}.downsample.0.weight" in state:
            y = conv(norm(y, f"{stage}.downsample.0"), *_parameters(state, f"{stage}.downsample.1"), stride=2)
        for name in _modules(state, f"{stage}.blocks.{{}}"):
            branch = conv(y, *_parameters(state, f"{name}.conv_dw"), padding=3, groups=y.shape[1])
            branch = conv(norm(branch, f"{name}.norm"), *_parameters(state, f"{name}.mlp.fc1"), activation="gelu")
            y = y + state[f"{name}.gamma"][:, None, None] * conv(branch, *_parameters(state, f"{name}.mlp.fc2"))
    y = norm(y.mean((2, 3), keepdims=True), "head.norm")
    return fc(y[:, :, 0, 0], state["head.fc.weight"].T, state["head.fc.bias"])


def unet(state, x):
    def twice(y, name):
        y = conv(y, *_parameters(state, f"{name}.conv1"), padding=1, activation="relu")
        return conv(y, *_parameters(state, f"{name}.conv2"), padding=1, activation="relu")

    def level(y, depth):
        y = twice(y, f"down.{depth}")
        if f"up.{depth}.conv1.weight" not in state:
            return y
        below = conv_transpose(level(max_pool(y, 2), depth + 1), *_parameters(state, f"up.{depth}.enlarge"), stride=2)
        return twice(np.concatenate([y, below], axis=1), f"up.{depth}")

    return conv(level(wide(x), 0), *_parameters(state, "head"))


def style_transfer(state, x):
    def reflected(y, name, stride=1):
        weight, bias = _parameters(state, name)
        return conv(
            np.pad(y, [(0, 0)] * 2 + [(weight.shape[-1] // 2,) * 2] * 2, "reflect"), weight, bias, stride=stride
        )

    def unit(y, name, stride=1):
        return instance_norm(reflected(y, f"{name}.conv", stride), *_parameters(state, f"{name}.norm"))

    y = wide(x)
    for index, name in enumerate(_modules(state, "down.{}")):
        y = unit(y, name, 2 if index else 1).clip(0)
    for name in _modules(state, "blocks.{}"):
        y = y + unit(unit(y, f"{name}.0").clip(0), f"{name}.1")
    for name in _modules(state, "up.{}"):
        y = unit(y.repeat(2, 2).repeat(2, 3), name).clip(0)
    return reflected(y, "head")
