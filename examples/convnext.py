"""Name a photo with a pretrained ConvNeXt-atto: 7x7 depthwise convolutions, layer norms and GELU."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import ndnn

Array = Any  # NumPy's or CuPy's
State = Mapping[str, Array]
Layer = Callable[[Array], Array]

HUB_NAME = "timm/convnext_atto.d2_in1k"
DEPTHS = (2, 2, 6, 2)


def conv(state: State, precision: str, name: str, **options: Any) -> ndnn.Conv:
    return ndnn.Conv(state[f"{name}.weight"], state[f"{name}.bias"], **options, data_format="NHWC", precision=precision)


def norm(state: State, name: str) -> Layer:
    """Normalises the channels of each pixel, which are the last axis."""
    return partial(ndnn.layer_norm, scale=state[f"{name}.weight"], bias=state[f"{name}.bias"], epsilon=1e-6)


class Block:
    def __init__(self, state: State, precision: str, name: str) -> None:
        gamma = state[f"{name}.gamma"]
        self.depthwise = conv(state, precision, f"{name}.conv_dw", padding=3, groups=len(gamma))
        self.norm = norm(state, f"{name}.norm")
        self.widen = conv(state, precision, f"{name}.mlp.fc1", activation="gelu")
        # Each channel is then scaled by gamma, which costs nothing once it is in the weights.
        weight, bias = state[f"{name}.mlp.fc2.weight"], state[f"{name}.mlp.fc2.bias"]
        self.narrow = ndnn.Conv(
            weight * gamma.reshape(-1, 1, 1, 1), bias * gamma, data_format="NHWC", precision=precision
        )

    def __call__(self, x: Array) -> Array:
        return self.narrow(self.widen(self.norm(self.depthwise(x))), residual=x)


class ConvNeXt:
    """From timm's state dict. It takes normalised (N, H, W, 3) images, and gives (N, classes) logits."""

    def __init__(self, state: State, precision: str = "full") -> None:
        self.layers: list[Layer] = [conv(state, precision, "stem.0", stride=4), norm(state, "stem.1")]
        for stage, depth in enumerate(DEPTHS):
            name = f"stages.{stage}"
            if stage > 0:
                self.layers += [
                    norm(state, f"{name}.downsample.0"),
                    conv(state, precision, f"{name}.downsample.1", stride=2),
                ]
            self.layers += [Block(state, precision, f"{name}.blocks.{index}") for index in range(depth)]
        self.layers += [
            partial(ndnn.adaptive_avg_pool, output_size=1, data_format="NHWC"),
            norm(state, "head.norm"),
            ndnn.FC(state["head.fc.weight"].T, state["head.fc.bias"], in_num_col_dims=1, precision=precision),
        ]

    def __call__(self, x: Array) -> Array:
        for layer in self.layers:
            x = layer(x)
        return x


if __name__ == "__main__":
    from imagenet import name_sample_photo

    name_sample_photo(ConvNeXt, HUB_NAME)
