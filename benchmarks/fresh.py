"""Cases of every kind, ordinary and awkward, in shapes drawn from a seed."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from .cases import Case, case

WIDTHS = (32, 48, 64, 96, 128, 192, 256)
AWKWARD_WIDTHS = (24, 40, 72, 100, 200)
FEATURES = (384, 512, 640, 768, 1000, 1280, 1536, 2048)


class Draw(random.Random):
    def plane(self, low: int, high: int, rank: int = 2) -> list[int]:
        return [self.randint(low, high) for _ in range(rank)]

    def images(self, channels: int, elements: float, rank: int = 2, most: int = 12) -> list[int]:
        """A shape of about that many elements, with at most `most` samples."""
        batch = self.randint(1, most)
        side = (elements / batch / channels) ** (1 / rank)
        return [batch, channels, *self.plane(round(side * 0.75), round(side * 1.25), rank)]

    def width(self) -> int:
        return self.choice(WIDTHS)

    def awkward(self) -> int:
        return self.choice(AWKWARD_WIDTHS)

    def features(self) -> int:
        return self.choice(FEATURES)

    def coin(self) -> bool:
        return self.random() < 0.5


def _networks(r: Draw) -> Iterator[Case]:
    yield case("resnet18", "resnet18", 1, 3, *r.plane(160, 330))
    yield case("resnet18", "resnet18", r.randint(2, 8), 3, *r.plane(96, 240))

    block = partial(case, "block", "block")
    for width, last, most in [(r.width(), False, 1), (r.width(), True, 12), (r.awkward(), r.coin(), 12)]:
        yield block(*r.images(width, 3e5 * most**0.5, most=most), out=width, stride=1, last=last)
    width = r.width()
    yield block(*r.images(width, 1e6), out=2 * width, stride=2, last=r.coin())
    width = r.choice([256, 384, 512])
    yield block(r.randint(1, 8), width, *r.plane(3, 10), out=width, stride=1)

    training = partial(case, "block-training", "block_training")
    width = r.width()
    yield training(*r.images(width, 1e6), out=width, stride=1, last=r.coin())
    yield training(*r.images(r.awkward(), 1e6), out=r.width(), stride=2)


def _convolutions(r: Draw) -> Iterator[Case]:
    conv = partial(case, "conv", "conv")
    yield conv(*r.images(r.width(), 1e6), out=r.width(), k=3, last=r.coin())
    yield conv(*r.images(r.awkward(), 5e5), out=r.awkward(), k=3, last=r.coin())
    yield conv(*r.images(r.width(), 1e6), out=r.width(), k=3, stride=2)
    yield conv(*r.images(r.width(), 1e6), out=r.awkward(), k=1, last=r.coin())
    yield conv(*r.images(r.awkward(), 3e5), out=r.width(), k=5)
    yield conv(*r.images(r.width(), 5e5, most=4), out=r.width(), k=3, dilation=r.randint(2, 4), last=r.coin())
    yield conv(1, 3, *r.plane(300, 700), out=r.choice([16, 24, 32]), k=r.choice([3, 5, 7]), stride=2, last=True)
    yield conv(r.randint(1, 16), 2 * r.width(), *r.plane(2, 6), out=2 * r.width(), k=3)
    for last in (False, True):
        width = r.choice(WIDTHS + AWKWARD_WIDTHS)
        window: dict[str, Any] = {"k": r.choice([3, 5]), "stride": r.randint(1, 2), "groups": width}
        yield conv(*r.images(width, 1.5e6), out=width, last=last, **window)
    width = r.choice([64, 128, 256])
    yield conv(*r.images(width, 1e6), out=width, k=3, groups=r.choice([2, 8, 16]))
    yield conv(*r.images(r.width(), 5e5, rank=1), out=r.width(), k=r.choice([3, 5, 7, 9]), last=r.coin())
    yield conv(*r.images(r.choice([16, 24, 32]), 4e5, rank=3, most=2), out=r.choice([16, 32, 48]), k=3)
    yield conv(*r.images(r.width(), 1e5, most=4), out=r.width(), k=3, dtype="float16")
    yield conv(*r.images(r.awkward(), 2e5, most=4), out=r.width(), k=3, dtype="float64")
    yield conv(*r.images(r.width(), 8e5, most=4), out=r.width(), k=3, data="sparse")

    unprepared = partial(case, "unprepared", "conv")
    yield unprepared(1, r.width(), *r.plane(14, 40), out=r.width(), k=3)
    yield unprepared(*r.images(r.choice([1, 3]), 8e5, most=4), out=r.randint(1, 8), k=r.choice([3, 5, 7]))


def _products(r: Draw) -> Iterator[Case]:
    unprepared = partial(case, "unprepared", "fc")
    yield unprepared(1, r.features(), out=r.features())
    yield unprepared(r.randint(20, 200), r.features(), out=r.features())
    yield unprepared(r.randint(2, 24), r.features(), out=r.features(), weight="padded")
    yield unprepared(r.randint(1, 8), r.features(), out=r.features(), weight="transposed")
    yield unprepared(r.randint(20, 200), r.features(), out=r.features(), weight="transposed")

    fc = partial(case, "fc", "fc")
    yield fc(1, r.features(), out=r.features())
    yield fc(r.randint(2, 16), r.features(), out=r.features())
    yield fc(r.randint(100, 700), r.features(), out=r.features())
    yield fc(r.randint(200, 3000), r.features(), out=10)
    yield fc(r.randint(2000, 9000), r.awkward(), out=r.awkward())
    yield fc(r.randint(4, 64), r.features(), out=r.features(), dtype="float16")
    yield fc(r.randint(4, 64), r.features(), out=r.features(), dtype="float64")


def _pools(r: Draw) -> Iterator[Case]:
    def pool(op: str, shape: list[int], k: int, stride: int, last: bool = False, dtype: str = "float32") -> Case:
        return Case("pool", op, tuple(shape), {"k": k, "stride": stride, "pad": (k - 1) // 2}, last, dtype)

    yield pool("max_pool", r.images(r.width(), 2e6), 3, 2)
    yield pool("max_pool", r.images(r.awkward(), 3e6), r.randint(2, 3), 2, last=True)
    yield pool(r.choice(["max_pool", "avg_pool"]), [1, 3, *r.plane(600, 1500)], r.randint(2, 3), 2, last=True)
    yield pool("max_pool", r.images(r.width(), 4e5, most=2), r.choice([5, 7, 9]), 1, last=r.coin())
    yield pool("max_pool", [r.randint(8, 32), 2 * r.width(), *r.plane(4, 9)], 2, 2)
    yield pool("max_pool", r.images(r.width(), 1e6), 2, 2, last=r.coin(), dtype="float16")
    yield pool("max_pool", r.images(r.awkward(), 1e6, rank=1), r.randint(2, 4), r.randint(2, 3))
    yield pool("max_pool_index", r.images(r.awkward(), 1e6), r.randint(2, 3), 2)
    yield pool("avg_pool", r.images(r.width(), 1e6), r.choice([3, 5]), 1, last=r.coin())
    yield pool("avg_pool", r.images(r.awkward(), 1e6), 2, 2, dtype="float64")
    yield pool("avg_pool", r.images(r.choice([8, 16, 24]), 2e6, rank=3, most=2), r.randint(2, 3), 2, last=r.coin())
    yield case("pool", "adaptive_avg_pool", r.randint(8, 32), r.features(), *r.plane(5, 12), size=1, last=r.coin())
    adaptive = r.choice(["adaptive_avg_pool", "adaptive_max_pool"])
    yield case("pool", adaptive, *r.images(r.width(), 1.5e6, most=4), size=r.randint(2, 8))


def _norms(r: Draw) -> Iterator[Case]:
    instance = partial(case, "norm", "instance_norm")
    yield instance(*r.images(r.width(), 2e6, most=4))
    yield instance(*r.images(r.awkward(), 3e6), last=True)
    yield instance(1, 3, *r.plane(500, 1200), last=r.coin())
    yield instance(r.randint(8, 32), 2 * r.width(), *r.plane(5, 12))
    yield instance(*r.images(r.width(), 1.5e6), dtype=r.choice(["float16", "float64"]))
    yield case("norm", "batch_norm_training", *r.images(r.width(), 2e6, most=32))
    yield case("norm", "batch_norm_training", *r.images(r.awkward(), 2e6, most=32), last=True)

    yield case("stream", "batch_norm", *r.images(r.awkward(), 2e6), last=r.coin())
    yield case("stream", "batch_norm", r.randint(8, 32), 2 * r.width(), *r.plane(5, 12))
    affine = partial(case, "stream", "affine_channel")
    yield affine(*r.images(r.width(), 6e6))
    yield affine(1, 3, *r.plane(600, 1500), last=True)
    yield affine(*r.images(r.width(), 1e6), dtype=r.choice(["float16", "float64"]))


def _tiny(r: Draw) -> Iterator[Case]:
    yield case("tiny", "fc", r.randint(1, 4), r.randint(8, 64), out=r.randint(4, 64))
    yield case("tiny", r.choice(["max_pool", "avg_pool"]), 1, r.randint(1, 8), *r.plane(4, 12), k=2, stride=2)
    for op in ("instance_norm", "affine_channel"):
        yield case("tiny", op, 1, r.randint(2, 8), *r.plane(4, 12))


def fresh_cases(seed: int) -> list[Case]:
    families = (_networks, _convolutions, _products, _pools, _norms, _tiny)
    return [drawn for family in families for drawn in family(Draw(f"{seed} {family.__name__}"))]
