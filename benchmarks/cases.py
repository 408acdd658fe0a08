"""The fixed workloads, and the speed that each group of them must reach."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple


class Target(NamedTuple):
    """The least that a rival's time over ndnn's may be."""

    geomean: float
    worst: float
    title: str  # of the group, in the chart
    rival: str | None = None  # a contender; by default the fastest peer, at full precision


# The groups in which ndnn runs in fast precision. The mean of the first is for a CPU with VNNI; without, it is 1.6.
FAST_TARGETS = {
    "fast-products": Target(1.9, 0.97, "Large FC and pointwise layers", rival="float32"),
    "fast-networks": Target(2.0, 1.3, "ResNet-18 and six other networks"),
    "fast-training": Target(2.5, 2.0, "Training steps"),
    "fast-transformers": Target(1.8, 1.4, "Whole transformers"),
}
# A second comparison of the same cases.
FURTHER_TARGETS = {"fast-networks": Target(1.1, 0.8, "ResNet-18 and six other networks", rival="openvino-default")}
TARGETS = {
    "resnet18": Target(2.0, 1.75, "ResNet-18"),
    "networks": Target(1.4, 1.0, "Six other networks"),
    "training": Target(2.5, 2.0, "Training steps"),
    "block": Target(2.0, 1.4, "ResNet block"),
    "block-training": Target(2.3, 1.6, "The block's training forward"),
    "conv": Target(2.0, 1.0, "Convolution"),
    "unprepared": Target(2.0, 1.0, "conv and fc, unprepared"),
    "conv-transpose": Target(1.7, 1.0, "Transposed convolution"),
    "fc": Target(1.2, 1.0, "Fully connected"),
    "pool": Target(4.0, 1.3, "Pooling"),
    "norm": Target(3.5, 1.6, "Instance and batch norm"),
    "stream": Target(2.95, 1.22, "Affine, stored batch norm"),
    "other-ops": Target(1.6, 1.0, "Other operators"),  # activations, softmax, layer and group norm, resize
    "additions": Target(2.0, 1.0, "ELU, mish, PReLU, RMS norm, cubic"),
    "views": Target(2.0, 1.0, "Views, integer images"),
    "tiny": Target(2.63, 1.63, "Tiny calls"),
    "grad-products": Target(2.0, 1.0, "Gradients of conv and fc"),
    "grad-others": Target(2.0, 1.0, "Other gradients"),
    "attention": Target(1.5, 1.0, "Attention"),
    "grad-attention": Target(1.5, 1.0, "Gradients of attention"),
    "transformers": Target(1.1, 1.0, "Whole transformers"),
    "grad-additions": Target(2.0, 1.0, "Gradients of ELU, PReLU and so on"),
    **FAST_TARGETS,
}


class Mode(Enum):
    """What is timed. The value starts the names of its cases."""

    FORWARD = ""
    GRADIENT = "grad."  # every gradient, given the forward call's result
    TRAINING = "train."  # the forward pass, the loss, the parameters' gradients and their update


_MODES = {
    "grad-products": Mode.GRADIENT,
    "grad-others": Mode.GRADIENT,
    "grad-additions": Mode.GRADIENT,
    "grad-attention": Mode.GRADIENT,
    "training": Mode.TRAINING,
    "fast-training": Mode.TRAINING,
}


@dataclass(frozen=True)
class Case:
    group: str  # shares a target; in "unprepared", every contender gets plain weights at each call
    op: str  # a key of `kinds.KINDS`
    shape: tuple[int, ...]  # always written channels first. Attention's is the query's.
    args: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    dtype: str = "float32"
    view: str = ""  # x is a view of memory that has channels "first" or "last", or is in "fortran" order

    @property
    def mode(self) -> Mode:
        return _MODES.get(self.group, Mode.FORWARD)

    @property
    def is_fast(self) -> bool:
        """Whether ndnn runs it in fast precision. The peers never do."""
        return self.group in FAST_TARGETS

    @property
    def operator(self) -> str:
        return self.mode.value + self.op

    @property
    def float_type(self) -> str:
        """An integer image's average is float32."""
        return self.dtype if self.dtype.startswith("float") else "float32"

    @property
    def name(self) -> str:
        words = [self.operator, "x".join(map(str, self.shape))]
        words += [f"{key}={value}".replace(" ", "") for key, value in self.args.items()]
        words += ["last"] * self.channels_last + [self.dtype] * (self.dtype != "float32")
        return " ".join(words + [f"view={self.view}"] * bool(self.view) + ["fast"] * self.is_fast)


def case(
    group: str, op: str, *shape: int, last: bool = False, dtype: str = "float32", view: str = "", **args: Any
) -> Case:
    return Case(group, op, shape, args, last, dtype, view)


_FAST_GROUPS = {
    "resnet18": "fast-networks",
    "networks": "fast-networks",
    "training": "fast-training",
    "transformers": "fast-transformers",
}


def in_fast_precision(cases: list[Case]) -> list[Case]:
    """The whole networks among them, again."""
    return [replace(each, group=_FAST_GROUPS[each.group]) for each in cases if each.group in _FAST_GROUPS]


FIXED = [
    case("resnet18", "resnet18", 1, 3, 224, 224),
    case("resnet18", "resnet18", 16, 3, 224, 224),
    case("resnet18", "real_resnet18", 1, 3, 224, 224),
    case("networks", "resnet50", 1, 3, 224, 224),
    case("networks", "efficientnet_b0", 1, 3, 224, 224),
    case("networks", "mobilenet_v3_small", 1, 3, 224, 224),
    case("networks", "convnext_atto", 1, 3, 224, 224),
    case("networks", "style_transfer", 1, 3, 256, 256),
    case("networks", "unet", 1, 3, 256, 256),
    case("training", "resnet18", 16, 3, 224, 224),
    case("training", "resnet20", 64, 3, 32, 32),
    case("block", "block", 1, 64, 56, 56, out=64, stride=1),
    case("block", "block", 1, 256, 14, 14, out=256, stride=1),
    case("block", "block", 1, 512, 7, 7, out=512, stride=1),
    case("block", "block", 16, 64, 56, 56, out=64, stride=1),
    case("block", "block", 16, 128, 28, 28, out=128, stride=1, last=True),
    case("block", "block", 16, 64, 56, 56, out=128, stride=2),
    case("block", "block", 16, 512, 7, 7, out=512, stride=1),
    case("block-training", "block_training", 16, 64, 56, 56, out=64, stride=1),
    case("block-training", "block_training", 16, 128, 28, 28, out=256, stride=2),
    case("conv", "conv", 8, 3, 224, 224, out=64, k=7, stride=2),
    case("conv", "conv", 8, 256, 28, 28, out=64, k=1),
    case("conv", "conv", 1, 32, 256, 256, out=32, k=3),
    case("conv", "conv", 4, 64, 48, 48, out=64, k=3, dilation=2, last=True),
    case("conv", "conv", 4, 144, 56, 56, out=144, k=3, groups=144, last=True),
    case("conv", "conv", 1, 32, 16, 32, 32, out=32, k=3),
    case("conv", "conv", 8, 64, 2000, out=64, k=5),
    case("conv", "conv", 4, 64, 40, 40, out=64, k=3, dtype="float16"),
    case("conv", "conv", 4, 32, 96, 96, out=64, k=3, data="sparse"),
    case("conv", "conv", 1, 64, 96, 96, out=64, k=3, padding_mode="reflect", last=True),
    case("conv", "real_conv", 8, 3, 224, 224, layer="layer1.1.conv2"),
    case("conv", "real_conv", 8, 3, 224, 224, layer="layer3.1.conv1", last=True),
    case("unprepared", "conv", 1, 128, 28, 28, out=128, k=3),
    case("unprepared", "conv", 4, 1, 512, 512, out=4, k=5),
    case("unprepared", "fc", 1, 2048, out=2048),
    case("unprepared", "fc", 64, 512, out=512),
    case("unprepared", "fc", 16, 1024, out=1024, weight="padded"),
    case("unprepared", "fc", 4, 768, out=3072, weight="transposed"),
    case("conv-transpose", "conv_transpose", 1, 128, 64, 64, out=64, k=2, stride=2, last=True),
    case("conv-transpose", "conv_transpose", 16, 256, 8, 8, out=128, k=4, stride=2),
    case("conv-transpose", "conv_transpose", 1, 64, 96, 96, out=32, k=3, stride=2),
    case("conv-transpose", "conv_transpose", 2, 128, 500, out=64, k=16, stride=8),
    case("conv-transpose", "conv_transpose", 1, 64, 12, 16, 16, out=32, k=2, stride=2),
    case("fc", "fc", 32, 768, out=768, dtype="float16"),
    case("fc", "fc", 1, 512, out=1000),
    case("fc", "fc", 1, 768, out=768),
    case("fc", "fc", 8, 1024, out=1024),
    case("fc", "fc", 64, 768, out=3072),
    case("fc", "fc", 4096, 64, out=64),
    case("fc", "fc", 1024, 1024, out=1024),
    case("fc", "fc", 32, 512, out=512, dtype="float64"),
    case("pool", "max_pool", 1, 64, 112, 112, k=3, stride=2, pad=1),
    case("pool", "max_pool", 16, 64, 112, 112, k=3, stride=2, pad=1, last=True),
    case("pool", "max_pool", 1, 3, 1080, 1920, k=2, stride=2, last=True),
    case("pool", "max_pool", 1, 256, 40, 40, k=13, stride=1, pad=6),
    case("pool", "max_pool", 8, 64, 56, 56, k=2, stride=2, dtype="float16"),
    case("pool", "max_pool", 2, 16, 32, 64, 64, k=2, stride=2),
    case("pool", "max_pool_index", 8, 64, 56, 56, k=3, stride=2, pad=1),
    case("pool", "avg_pool", 8, 192, 35, 35, k=3, stride=1, pad=1),
    case("pool", "avg_pool", 2, 16, 32, 64, 64, k=3, stride=2, pad=1, last=True),
    case("pool", "adaptive_avg_pool", 32, 512, 7, 7, size=1),
    case("pool", "adaptive_avg_pool", 2, 256, 60, 60, size=7),
    case("norm", "instance_norm", 1, 64, 128, 128),
    case("norm", "instance_norm", 6, 64, 128, 128, last=True),
    case("norm", "instance_norm", 4, 128, 64, 64, dtype="float16"),
    case("norm", "instance_norm", 1, 16, 64, 64, 64),
    case("norm", "batch_norm_training", 32, 64, 28, 28),
    case("stream", "batch_norm", 8, 64, 56, 56),
    case("stream", "affine_channel", 8, 256, 56, 56),
    case("stream", "affine_channel", 1, 3, 1080, 1920, last=True),
    case("stream", "affine_channel", 8, 64, 28, 28, dtype="float64"),
    case("other-ops", "activate", 8, 96, 56, 56, activation="silu"),
    case("other-ops", "activate", 512, 3072, activation="gelu"),
    case("other-ops", "activate", 1, 72, 56, 56, activation="hardswish"),
    case("other-ops", "softmax", 12, 197, 197, axis=-1),
    case("other-ops", "softmax", 1, 21, 256, 256, axis=1),
    case("other-ops", "log_softmax", 256, 1000, axis=-1),
    case("other-ops", "layer_norm", 1576, 768, axis=-1),
    case("other-ops", "layer_norm", 4, 96, 56, 56, axis=1),
    case("other-ops", "group_norm", 2, 320, 64, 64, groups=32, activation="silu"),
    case("other-ops", "group_norm", 8, 128, 28, 28, groups=32, last=True),
    case("other-ops", "resize", 1, 128, 64, 64, factor=2, mode="nearest", last=True),
    case("other-ops", "resize", 2, 64, 64, 64, factor=2, mode="linear"),
    case("other-ops", "resize", 1, 3, 720, 1280, factor=0.6, mode="linear", last=True),
    case("additions", "activate", 4, 64, 56, 56, activation="elu"),
    case("additions", "activate", 256, 1536, activation="softplus"),
    case("additions", "activate", 1, 64, 152, 152, activation="mish"),
    case("additions", "activate", 400, 3072, activation="quick_gelu"),
    case("additions", "conv", 1, 64, 76, 76, out=64, k=3, activation="mish"),
    case("additions", "prelu", 4, 64, 56, 56),
    case("additions", "prelu", 1, 64, 128, 128, last=True),
    case("additions", "rms_norm", 512, 768, axis=-1),
    case("additions", "rms_norm", 2048, 2048, axis=-1),
    case("additions", "rms_norm", 1, 4096, axis=-1),
    case("additions", "resize", 1, 384, 37, 37, factor=0.43, mode="cubic", last=True),
    case("additions", "resize", 1, 3, 360, 640, factor=2, mode="cubic"),
    case("additions", "resize", 1, 3, 720, 1280, factor=0.3, mode="cubic", antialias=True),
    case("additions", "resize", 8, 3, 375, 500, factor=0.6, mode="linear", antialias=True, last=True),
    case("additions", "resize", 1, 3, 1080, 1920, factor=0.25, mode="cubic", antialias=True, last=True, dtype="uint8"),
    case("additions", "resize", 1, 1, 512, 512, factor=2, mode="nearest", dtype="uint8"),
    case("views", "max_pool", 1, 3, 1080, 1920, k=2, stride=2, view="last"),
    case("views", "avg_pool", 8, 64, 56, 56, k=3, stride=2, pad=1, view="last"),
    case("views", "instance_norm", 2, 64, 128, 128, view="last"),
    case("views", "batch_norm", 8, 64, 56, 56, view="last"),
    case("views", "activate", 8, 96, 56, 56, activation="silu", view="last"),
    case("views", "activate", 8, 64, 56, 56, activation="relu", view="last"),
    case("views", "conv", 1, 3, 480, 640, out=32, k=3, stride=2, view="last"),
    case("views", "fc", 256, 768, out=768, view="fortran"),
    case("views", "max_pool", 1, 3, 1080, 1920, k=3, stride=2, pad=1, last=True, dtype="uint8"),
    case("views", "avg_pool", 1, 3, 1080, 1920, k=4, stride=4, dtype="uint8", view="last"),
    case("views", "adaptive_avg_pool", 1, 1, 2048, 2048, size=224, dtype="uint16"),
    case("tiny", "fc", 1, 32, out=32),
    case("tiny", "max_pool", 1, 4, 8, 8, k=2, stride=2),
    case("tiny", "instance_norm", 1, 4, 8, 8),
    case("tiny", "affine_channel", 1, 4, 8, 8),
    case("grad-products", "conv", 16, 64, 56, 56, out=64, k=3),
    case("grad-products", "conv", 16, 256, 14, 14, out=256, k=3, last=True),
    case("grad-products", "conv", 8, 64, 56, 56, out=128, k=3, stride=2, last=True),
    case("grad-products", "conv", 16, 256, 28, 28, out=64, k=1),
    case("grad-products", "conv", 4, 3, 224, 224, out=64, k=7, stride=2),
    case("grad-products", "conv", 4, 144, 56, 56, out=144, k=3, groups=144, last=True),
    case("grad-products", "real_conv", 8, 3, 224, 224, layer="layer1.1.conv2", last=True),
    case("grad-products", "real_conv", 8, 3, 224, 224, layer="layer2.1.conv1"),
    case("grad-products", "real_conv", 8, 3, 224, 224, layer="layer4.1.conv1", last=True),
    case("grad-products", "conv_transpose", 8, 128, 16, 16, out=64, k=4, stride=2),
    case("grad-products", "fc", 256, 768, out=3072),
    case("grad-products", "fc", 16, 512, out=1000),
    case("grad-others", "block_training", 8, 64, 56, 56, out=64, stride=1, last=True),
    case("grad-others", "batch_norm_training", 16, 64, 56, 56, activation="relu", last=True),
    case("grad-others", "batch_norm_training", 32, 256, 14, 14),
    case("grad-others", "batch_norm", 8, 64, 56, 56),
    case("grad-others", "affine_channel", 8, 128, 28, 28),
    case("grad-others", "instance_norm", 2, 64, 128, 128),
    case("grad-others", "group_norm", 8, 128, 32, 32, groups=32),
    case("grad-others", "layer_norm", 1576, 768, axis=-1),
    case("grad-others", "max_pool", 8, 64, 112, 112, k=3, stride=2, pad=1, last=True),
    case("grad-others", "avg_pool", 8, 128, 56, 56, k=2, stride=2),
    case("grad-others", "adaptive_avg_pool", 32, 512, 7, 7, size=1, last=True),
    case("grad-others", "adaptive_max_pool", 2, 256, 60, 60, size=7),
    case("grad-others", "resize", 2, 64, 64, 64, factor=2, mode="linear"),
    case("grad-others", "activate", 512, 3072, activation="gelu"),
    case("grad-others", "softmax", 12, 197, 197, axis=-1),
    case("grad-others", "log_softmax", 256, 1000, axis=-1),
    case("grad-additions", "activate", 4, 64, 56, 56, activation="elu"),
    case("grad-additions", "activate", 1, 64, 152, 152, activation="mish"),
    case("grad-additions", "prelu", 4, 64, 56, 56),
    case("grad-additions", "rms_norm", 1024, 768, axis=-1),
    case("grad-additions", "resize", 2, 32, 64, 64, factor=2, mode="cubic"),
    case("grad-additions", "resize", 4, 3, 512, 512, factor=0.4375, mode="linear", antialias=True),
    case("attention", "attention", 1, 257, 6, 64),
    case("attention", "attention", 1, 16, 12, 32),
    case("attention", "attention", 32, 24, 12, 32),
    case("attention", "attention", 8, 256, 12, 32),
    case("attention", "attention", 4, 197, 12, 64),
    case("attention", "attention", 1, 1500, 6, 64),
    case("attention", "attention", 1, 1024, 8, 80, keys=77),
    case("attention", "attention", 1, 128, 12, 64, causal=True),
    case("attention", "attention", 1, 2000, 4, 128, causal=True),
    case("attention", "attention", 1, 512, 16, 64, causal=True, shared=4),
    case("attention", "attention", 1, 1, 12, 64, keys=100),
    case("attention", "attention", 1, 1, 12, 64, keys=1000),
    case("attention", "attention", 1, 1, 32, 128, keys=2000, shared=4),
    case("attention", "attention", 8, 1, 8, 64, keys=500),
    case("grad-attention", "attention", 4, 197, 6, 64),
    case("grad-attention", "attention", 32, 32, 4, 32),
    case("grad-attention", "attention", 8, 256, 6, 64, causal=True),
    case("grad-attention", "attention", 1, 2000, 2, 128, causal=True),
    case("grad-attention", "attention", 1, 1024, 8, 32, shared=4),
    case("transformers", "minilm", 1, 16),
    case("transformers", "minilm", 8, 256),
    case("transformers", "minilm", 32, 60, shortest=8),
    case("transformers", "dinov2", 1, 3, 224, 224),
    case("transformers", "gpt2", 1, 128),
    case("transformers", "gpt2", 1, 1, past=200),
    case("fast-products", "fc", 64, 768, out=3072),
    case("fast-products", "fc", 257, 1536, out=384),
    case("fast-products", "fc", 1024, 1024, out=1024),
    case("fast-products", "fc", 2048, 384, out=1152),
    case("fast-products", "conv", 1, 256, 56, 56, out=128, k=1, last=True),
    case("fast-products", "conv", 8, 256, 14, 14, out=1024, k=1, last=True),
    case("fast-products", "conv", 1, 2048, 7, 7, out=512, k=1, last=True),
    case("fast-products", "conv", 4, 512, 28, 28, out=256, k=1),
]
FIXED += in_fast_precision(FIXED)
