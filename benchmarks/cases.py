"""The fixed workloads, and the speed that each group of them must reach."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Target(NamedTuple):
    """The least that the fastest peer's time over ndnn's may be."""

    geomean: float
    worst: float


TARGETS = {
    "resnet18": Target(1.5, 1.3),
    "block": Target(1.6, 1.0),
    "block-training": Target(1.8, 1.3),
    "conv": Target(1.4, 0.9),
    "unprepared": Target(1.4, 0.9),
    "fc": Target(1.15, 0.9),
    "pool": Target(2.0, 0.9),
    "norm": Target(3.0, 1.5),
    "stream": Target(1.3, 0.9),
    "tiny": Target(1.0, 0.6),
}


@dataclass(frozen=True)
class Case:
    group: str  # shares a target; in "unprepared", every contender gets plain weights at each call
    op: str
    shape: tuple[int, ...]  # always written channels first
    args: dict[str, Any] = field(default_factory=dict)
    channels_last: bool = False
    dtype: str = "float32"

    @property
    def name(self) -> str:
        words = [self.op, "x".join(map(str, self.shape))]
        words += [f"{key}={value}".replace(" ", "") for key, value in self.args.items()]
        words += ["last"] * self.channels_last + [self.dtype] * (self.dtype != "float32")
        return " ".join(words)

    def shrunk(self) -> Case:
        """A case of the same kind that takes no time."""
        batch, channels, *plane = self.shape
        if self.op == "fc":
            return replace(self, shape=(min(batch, 9), min(channels, 70)))
        return replace(self, shape=(min(batch, 2), channels, *(min(size, 11 + i) for i, size in enumerate(plane))))


def case(group: str, op: str, *shape: int, last: bool = False, dtype: str = "float32", **args: Any) -> Case:
    return Case(group, op, shape, args, last, dtype)


FIXED = [
    case("resnet18", "resnet18", 1, 3, 224, 224),
    case("resnet18", "resnet18", 16, 3, 224, 224),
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
    case("unprepared", "conv", 1, 128, 28, 28, out=128, k=3),
    case("unprepared", "conv", 4, 1, 512, 512, out=4, k=5),
    case("unprepared", "fc", 1, 2048, out=2048),
    case("unprepared", "fc", 64, 512, out=512),
    case("unprepared", "fc", 16, 1024, out=1024, weight="padded"),
    case("unprepared", "fc", 4, 768, out=3072, weight="transposed"),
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
    case("tiny", "fc", 1, 32, out=32),
    case("tiny", "max_pool", 1, 4, 8, 8, k=2, stride=2),
    case("tiny", "instance_norm", 1, 4, 8, 8),
    case("tiny", "affine_channel", 1, 4, 8, 8),
]
