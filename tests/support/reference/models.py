"""Whole models, from a state dict."""

from .common import wide
from .conv import conv
from .fc import fc
from .norm import batch_norm
from .pool import max_pool


def resnet(state, x):
    def unit(source, convolution, norm, stride=1, **epilogue):
        weight = wide(state[f"{convolution}.weight"], x.dtype)
        parameters = (state[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return batch_norm(conv(source, weight, stride=stride, padding=weight.shape[-1] // 2), *parameters, **epilogue)

    y = max_pool(unit(wide(x), "conv1", "bn1", 2, activation="relu"), 3, 2, 1)
    for name in sorted(key.removesuffix(".conv2.weight") for key in state if key.endswith(".conv2.weight")):
        stride = 2 if f"{name}.downsample.0.weight" in state else 1
        skip = unit(y, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else y
        hidden = unit(y, f"{name}.conv1", f"{name}.bn1", stride, activation="relu")
        y = unit(hidden, f"{name}.conv2", f"{name}.bn2", activation="relu", residual=skip)
    return fc(y.mean((2, 3)), wide(state["fc.weight"], x.dtype).T, state["fc.bias"])
