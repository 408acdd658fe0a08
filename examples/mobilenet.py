"""Name a photo with a pretrained MobileNetV3-small: thin layers, hard activations, and gates in some blocks."""

from collections.abc import Mapping
from typing import Any

import ndnn

Array = Any  # NumPy's or CuPy's
State = Mapping[str, Array]

HUB_NAME = "timm/mobilenetv3_small_100.lamb_in1k"
# Each stage's blocks, the first one's stride, and their activation.
STAGES = ((1, 2, "relu"), (2, 2, "relu"), (3, 2, "hardswish"), (2, 1, "hardswish"), (3, 2, "hardswish"))


def conv_bn(
    state: State, precision: str, conv: str, norm: str, activation: str | None, stride: int = 1, groups: int = 1
) -> ndnn.Conv:
    """A convolution, its batch norm and its activation as one layer."""
    weight = state[f"{conv}.weight"]
    scale, bias, mean, var = (state[f"{norm}.{key}"] for key in ("weight", "bias", "running_mean", "running_var"))
    padding = weight.shape[-1] // 2
    unit = ndnn.ConvBN(
        weight, scale=scale, bias=bias, mean=mean, var=var, stride=stride, padding=padding, groups=groups
    )
    return ndnn.Conv.from_conv_bn(unit, activation=activation, data_format="NHWC", precision=precision)


def dense(state: State, precision: str, name: str, activation: str | None = None) -> ndnn.FC:
    """A linear layer, or a 1x1 convolution, for pooled features."""
    weight, bias = state[f"{name}.weight"], state[f"{name}.bias"]
    matrix = weight.reshape(len(weight), -1).T
    return ndnn.FC(matrix, bias, activation=activation, in_num_col_dims=1, precision=precision)


class Gate:
    """Weighs each channel, in place, by what the whole image holds."""

    def __init__(self, state: State, precision: str, name: str) -> None:
        self.squeeze = dense(state, precision, f"{name}.conv_reduce", "relu")
        self.excite = dense(state, precision, f"{name}.conv_expand", "hardsigmoid")

    def __call__(self, x: Array) -> Array:
        weights = self.excite(self.squeeze(ndnn.adaptive_avg_pool(x, 1, data_format="NHWC")))
        return ndnn.affine_channel(x, weights, data_format="NHWC", out=x)


class Block:
    """Widen, filter each channel, perhaps weigh the channels, and narrow again. The very first does not widen."""

    def __init__(self, state: State, precision: str, name: str, stride: int, activation: str) -> None:
        channels, widens = len(state[f"{name}.conv_dw.weight"]), f"{name}.conv_pwl.weight" in state
        norms = (f"{name}.bn{index}" for index in (1, 2, 3))
        self.layers: list[ndnn.Conv | Gate] = []
        if widens:
            self.layers.append(conv_bn(state, precision, f"{name}.conv_pw", next(norms), activation))
        self.layers.append(conv_bn(state, precision, f"{name}.conv_dw", next(norms), activation, stride, channels))
        if f"{name}.se.conv_reduce.weight" in state:
            self.layers.append(Gate(state, precision, f"{name}.se"))
        self.narrow = conv_bn(state, precision, f"{name}.conv_pwl" if widens else f"{name}.conv_pw", next(norms), None)

    def __call__(self, x: Array, residual: Array | None) -> Array:
        for layer in self.layers:
            x = layer(x)
        return self.narrow(x, residual=residual)


class MobileNetV3:
    """From timm's state dict. It takes normalised (N, H, W, 3) images, and gives (N, classes) logits."""

    def __init__(self, state: State, precision: str = "full") -> None:
        self.stem = conv_bn(state, precision, "conv_stem", "bn1", "hardswish", stride=2)
        self.stages = [
            [
                Block(state, precision, f"blocks.{stage}.{index}", stride if index == 0 else 1, activation)
                for index in range(depth)
            ]
            for stage, (depth, stride, activation) in enumerate(STAGES)
        ]
        self.widen = conv_bn(state, precision, "blocks.5.0.conv", "blocks.5.0.bn1", "hardswish")
        self.head = dense(state, precision, "conv_head", "hardswish")
        self.classifier = dense(state, precision, "classifier")

    def __call__(self, x: Array) -> Array:
        x = self.stem(x)
        for first, *others in self.stages:
            x = first(x, residual=None)  # it changes the shape
            for block in others:
                x = block(x, residual=x)
        return self.classifier(self.head(ndnn.adaptive_avg_pool(self.widen(x), 1, data_format="NHWC")))


if __name__ == "__main__":
    from imagenet import name_sample_photo

    name_sample_photo(MobileNetV3, HUB_NAME)
