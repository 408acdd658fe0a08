"""Cases of every kind, ordinary and awkward, in shapes drawn from a seed."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .cases import TARGETS, Case, case, in_fast_precision

WIDTHS = (32, 48, 64, 96, 128, 192, 256)
AWKWARD_WIDTHS = (24, 40, 72, 100, 200)
ACTIVATIONS = ("relu6", "leaky_relu", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "hardsigmoid", "hardswish")
REAL_LAYERS = tuple(f"layer{stage}.{unit}" for stage in (1, 2, 3, 4) for unit in ("0.conv2", "1.conv1", "1.conv2"))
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


def _whole_networks(r: Draw) -> Iterator[Case]:
    yield case("resnet18", "real_resnet18", r.randint(1, 2), 3, *r.plane(160, 330))
    for op in ("resnet50", "efficientnet_b0", "mobilenet_v3_small", "convnext_atto"):
        yield case("networks", op, r.choice([1, 1, 2, 4]), 3, *r.plane(128, 288))
    for op in ("style_transfer", "unet"):
        yield case("networks", op, 1, 3, *(8 * size for size in r.plane(16, 36)))
    yield case("training", "resnet18", r.randint(6, 16), 3, *r.plane(128, 224))
    yield case("training", "resnet20", r.randint(24, 128), 3, 32, 32)


def _transposed(r: Draw) -> Iterator[Case]:
    transposed = partial(case, "conv-transpose", "conv_transpose")
    for k in (2, 3, 4):
        yield transposed(
            *r.images(r.width(), 3e5), out=r.choice([r.width(), r.awkward()]), k=k, stride=2, last=r.coin()
        )
    stride = r.choice([2, 4, 8])
    yield transposed(*r.images(r.width(), 1e5, rank=1, most=4), out=r.awkward(), k=2 * stride, stride=stride)
    yield transposed(*r.images(r.choice([32, 48, 64]), 1.5e5, rank=3, most=2), out=r.choice([16, 32]), k=2, stride=2)


def _other_operators(r: Draw, group: str = "other-ops") -> Iterator[Case]:
    other = partial(case, group)
    for activation in r.sample(ACTIVATIONS, 2):
        yield other("activate", *r.images(r.awkward(), 1.5e6), activation=activation)
    yield other("softmax", r.randint(4, 24), *r.plane(100, 300), axis=-1)
    yield other("log_softmax", r.randint(64, 700), r.features(), axis=-1)
    yield other("layer_norm", r.randint(200, 2000), r.features(), axis=-1)
    yield other("group_norm", *r.images(r.width(), 2e6), groups=r.choice([4, 8, 16]), last=r.coin())
    yield other("resize", *r.images(r.width(), 5e5), factor=r.choice([1.5, 2]), mode="linear", last=r.coin())
    yield other("resize", *r.images(r.awkward(), 5e5), factor=2, mode="nearest", last=r.coin())


def _additions(r: Draw) -> Iterator[Case]:
    for group in ("additions", "grad-additions"):
        added = partial(case, group)
        for activation in r.sample(("elu", "softplus", "mish", "quick_gelu"), 2):
            yield added("activate", *r.images(r.awkward(), r.choice([2e5, 1.5e6])), activation=activation)
        yield added("prelu", *r.images(r.choice(WIDTHS + AWKWARD_WIDTHS), 1e6), last=r.coin())
        yield added("rms_norm", r.choice([r.randint(1, 32), r.randint(200, 2000)]), r.features(), axis=-1)
        yield added("resize", *r.images(r.awkward(), 3e5), factor=r.choice([0.7, 1.5, 2]), mode="cubic", last=r.coin())
        shrinking: dict[str, Any] = {"factor": r.randint(15, 80) / 100, "mode": r.choice(["linear", "cubic"])}
        yield added("resize", r.randint(1, 4), 3, *r.plane(300, 900), **shrinking, antialias=True, last=r.coin())

    added = partial(case, "additions")
    yield added("conv", *r.images(r.width(), 4e5, most=2), out=r.width(), k=r.choice([1, 3]), activation="mish")
    shrinking = {"factor": r.randint(15, 60) / 100, "mode": r.choice(["linear", "cubic"]), "antialias": True}
    yield added("resize", 1, 3, *r.plane(600, 1500), **shrinking, last=True, dtype="uint8")
    growing: dict[str, Any] = {"factor": r.randint(2, 4), "mode": "nearest", "last": r.coin()}
    yield added("resize", 1, r.choice([1, 3]), *r.plane(200, 500), **growing, dtype="uint8")


def _further_forward(r: Draw) -> Iterator[Case]:
    yield case("other-ops", "softmax", *r.images(r.randint(2, 40), 1e6, most=2), axis=1)
    yield case("other-ops", "layer_norm", *r.images(r.awkward(), 1e6), axis=1, last=r.coin())
    yield case("other-ops", "resize", 1, 3, *r.plane(500, 1200), factor=r.randint(3, 9) / 10, mode="linear", last=True)
    yield case("conv", "conv", *r.images(r.width(), 5e5, most=2), out=r.width(), k=3, padding_mode="reflect")

    views = partial(case, "views")
    pools = ("max_pool", "avg_pool")
    yield views(r.choice(pools), 1, 3, *r.plane(600, 1500), k=r.randint(2, 3), stride=2, view="last")
    yield views(r.choice(pools), *r.images(r.width(), 2e6), k=r.randint(2, 3), stride=2, view="last")
    yield views(r.choice(pools), 1, 1, *r.plane(800, 1600), k=2, stride=2, view="fortran")
    yield views("instance_norm", *r.images(r.awkward(), 2e6), last=True, view="first")
    yield views("conv", 1, 3, *r.plane(300, 700), out=r.choice([16, 24, 32]), k=3, stride=2, view="last")
    yield views("fc", r.randint(30, 400), r.features(), out=r.features(), view="fortran")
    yield views("max_pool", 1, 3, *r.plane(600, 1500), k=r.randint(2, 3), stride=2, last=True, dtype="uint8")
    side = r.randint(2, 5)
    yield views("avg_pool", 1, 3, *r.plane(600, 1500), k=side, stride=side, dtype="uint8", view="last")
    yield views(r.choice(pools), 1, 1, *r.plane(1000, 2000), k=3, stride=r.randint(1, 2), dtype="int16")
    yield views("activate", *r.images(r.awkward(), 2e6), activation=r.choice(["relu", "silu"]), view="last")
    yield views("batch_norm", *r.images(r.awkward(), 2e6), view="last")


def _real_data(r: Draw) -> Iterator[Case]:
    photos = (r.randint(4, 12), 3, *r.plane(160, 260))
    for group in ("conv", "grad-products"):
        for layer in r.sample(REAL_LAYERS, 2):
            yield case(group, "real_conv", *photos, layer=layer, last=r.coin())


def _gradients(r: Draw) -> Iterator[Case]:
    product = partial(case, "grad-products")
    yield product("conv", *r.images(r.width(), 1e6, most=16), out=r.width(), k=3, last=r.coin())
    yield product("conv", *r.images(r.awkward(), 5e5), out=r.awkward(), k=r.choice([3, 5]), last=r.coin())
    yield product("conv", *r.images(r.width(), 1e6), out=r.width(), k=3, stride=2, last=r.coin())
    yield product("conv", *r.images(r.width(), 1e6), out=r.awkward(), k=1, last=r.coin())
    yield product("conv", *r.images(3, 4e5), out=r.choice([16, 32, 64]), k=r.choice([3, 7]), stride=2, last=r.coin())
    width = r.width()
    yield product("conv", *r.images(width, 1e6), out=width, k=r.choice([3, 5]), groups=width, last=r.coin())
    yield product("conv", *r.images(r.width(), 5e5, rank=1), out=r.width(), k=r.choice([3, 5, 7]))
    yield product("conv_transpose", *r.images(r.width(), 2e5), out=r.width(), k=r.randint(2, 4), stride=2)
    yield product("fc", r.randint(100, 700), r.features(), out=r.features())
    yield product("fc", r.randint(4, 64), r.features(), out=r.features())

    other = partial(case, "grad-others")
    yield other("block_training", *r.images(r.width(), 6e5), out=r.width(), stride=r.randint(1, 2), last=r.coin())
    yield other("batch_norm_training", *r.images(r.width(), 2e6, most=32), activation="relu", last=r.coin())
    for op in ("batch_norm_training", "batch_norm", "affine_channel", "instance_norm"):
        yield other(op, *r.images(r.choice(WIDTHS + AWKWARD_WIDTHS), 1.5e6), last=r.coin())
    for op in ("max_pool", "avg_pool"):
        yield other(op, *r.images(r.width(), 2e6), k=r.randint(2, 3), stride=2, last=r.coin())
    yield other("adaptive_avg_pool", r.randint(8, 32), r.features(), *r.plane(5, 12), size=1, last=r.coin())
    yield other("adaptive_max_pool", *r.images(r.width(), 1.5e6, most=4), size=r.randint(2, 8))
    yield from _other_operators(r, "grad-others")


def _attention(r: Draw) -> Iterator[Case]:
    def heads(most: int = 16) -> tuple[int, int]:
        return 4 * r.randint(1, most // 4), r.choice([32, 48, 64, 64, 80, 96, 128])

    for group in ("attention", "grad-attention"):
        attend = partial(case, group, "attention")
        for causal in (False, True):
            yield attend(r.randint(1, 16), r.randint(2, 60), *heads(), causal=causal)
            yield attend(r.randint(1, 4), r.randint(60, 500), *heads(), causal=causal, shared=r.choice([1, 1, 4]))
            yield attend(1, r.randint(500, 2000), *heads(4), causal=causal)
        yield attend(1, r.randint(20, 1000), *heads(8), keys=r.randint(20, 1000))
    for queries, shared in (1, 1), (1, r.choice([2, 4])), (r.randint(2, 8), 1):
        yield case(
            "attention", "attention", r.randint(1, 3), queries, *heads(), keys=r.randint(50, 2000), shared=shared
        )

    whole = partial(case, "transformers")
    yield whole("minilm", r.randint(1, 8), r.randint(8, 200))
    yield whole("minilm", r.randint(8, 32), r.randint(30, 90), shortest=5)
    yield whole("dinov2", r.randint(1, 2), 3, *(14 * size for size in r.plane(10, 22)))
    yield whole("gpt2", 1, r.randint(8, 300))
    yield whole("gpt2", 1, 1, past=r.randint(20, 600))


def _large_products(r: Draw) -> Iterator[Case]:
    product = partial(case, "fast-products")
    for rows in (r.randint(48, 150), r.randint(150, 600), r.randint(600, 2000)):
        yield product("fc", rows, r.features(), out=r.features())
    for last in (True, True, False):
        yield product("conv", *r.images(4 * r.width(), 6e5, most=8), out=4 * r.width(), k=1, last=last)


def fresh_cases(seed: int) -> list[Case]:
    families: tuple[Callable[[Draw], Iterator[Case]], ...] = (
        _networks,
        _convolutions,
        _products,
        _pools,
        _norms,
        _tiny,
    )
    families += (_whole_networks, _transposed, _other_operators, _further_forward, _real_data, _gradients, _additions)
    families += (_attention, _large_products)
    cases = [drawn for family in families for drawn in family(Draw(f"{seed} {family.__name__}"))]
    return sorted(cases + in_fast_precision(cases), key=lambda drawn: list(TARGETS).index(drawn.group))
