"""Name a photo with a pretrained EfficientNet-B0: depthwise convolutions, SiLU and squeeze-and-excitation gates."""

from collections.abc import Mapping
from typing import Any

import ndnn

Array = Any  # NumPy's or CuPy's
State = Mapping[str, Array]

HUB_NAME = "timm/efficientnet_b0.ra_in1k"
DEPTHS = (1, 2, 2, 3, 3, 4, 1)
STRIDES = (1, 2, 2, 2, 1, 2, 1)


def conv_bn(
    state: State, precision: str, conv: str, norm: str, activation: str | None, stride: int = 1, groups: int = 1
) -> ndnn.Conv:
    """A convolution, its batch norm and its activation as one layer."""
    weight = state[f"{conv}.weight"]
    unit = ndnn.ConvBN(
        weight,
        scale=state[f"{norm}.weight"],
        bias=state[f"{norm}.bias"],
        mean=state[f"{norm}.running_mean"],
        var=state[f"{norm}.running_var"],
        stride=stride,
        padding=weight.shape[-1] // 2,
        groups=groups,
    )
    return ndnn.Conv.from_conv_bn(unit, activation=activation, data_format="NHWC", precision=precision)


def dense(state: State, precision: str, name: str, activation: str | None = None) -> ndnn.FC:
    """A linear layer, or a 1x1 convolution, for pooled features."""
    weight, bias = state[f"{name}.weight"], state[f"{name}.bias"]
    matrix = weight.reshape(len(weight), -1).T
    return ndnn.FC(matrix, bias, activation=activation, in_num_col_dims=1, precision=precision)


class Block:
    """Widen, filter each channel, weigh the channels, and narrow again."""

    def __init__(self, state: State, precision: str, name: str, stride: int) -> None:
        channels = len(state[f"{name}.conv_dw.weight"])
        if f"{name}.conv_pwl.weight" in state:
            self.widen: ndnn.Conv | None = conv_bn(state, precision, f"{name}.conv_pw", f"{name}.bn1", "silu")
            self.depthwise = conv_bn(state, precision, f"{name}.conv_dw", f"{name}.bn2", "silu", stride, channels)
            self.narrow = conv_bn(state, precision, f"{name}.conv_pwl", f"{name}.bn3", None)
        else:
            self.widen = None
            self.depthwise = conv_bn(state, precision, f"{name}.conv_dw", f"{name}.bn1", "silu", stride, channels)
            self.narrow = conv_bn(state, precision, f"{name}.conv_pw", f"{name}.bn2", None)
        self.squeeze = dense(state, precision, f"{name}.se.conv_reduce", "silu")
        self.excite = dense(state, precision, f"{name}.se.conv_expand", "sigmoid")

    def __call__(self, x: Array, residual: Array | None) -> Array:
        y = self.depthwise(self.widen(x) if self.widen else x)
        gate = self.excite(self.squeeze(ndnn.adaptive_avg_pool(y, 1, data_format="NHWC")))
        ndnn.affine_channel(y, gate, data_format="NHWC", out=y)
        return self.narrow(y, residual=residual)


class EfficientNet:
    """From timm's state dict. It takes normalised (N, H, W, 3) images, and gives (N, classes) logits."""

    def __init__(self, state: State, precision: str = "full") -> None:
        self.stem = conv_bn(state, precision, "conv_stem", "bn1", "silu", stride=2)
        self.stages = [
            [Block(state, precision, f"blocks.{stage}.{index}", stride if index == 0 else 1) for index in range(depth)]
            for stage, (depth, stride) in enumerate(zip(DEPTHS, STRIDES, strict=True))
        ]
        self.head = conv_bn(state, precision, "conv_head", "bn2", "silu")
        self.classifier = dense(state, precision, "classifier")

    def __call__(self, x: Array) -> Array:
        x = self.stem(x)
        for first, *others in self.stages:
            x = first(x, residual=None)  # it changes the shape
            for block in others:
                x = block(x, residual=x)
        return self.classifier(ndnn.adaptive_avg_pool(self.head(x), 1, data_format="NHWC"))


if __name__ == "__main__":
    from imagenet import name_sample_photo

    name_sample_photo(EfficientNet, HUB_NAME)
