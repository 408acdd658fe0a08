"""Valid calls of every function, drawn from a `random.Random` that Hypothesis or a seed drives."""

import inspect
import math
from dataclasses import dataclass

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_matches

# Both sides of every vector width and tile edge.
LENGTHS = [
    *range(1, 20),
    *(edge + step for edge in (24, 32, 48, 64, 96, 128, 256, 384, 512, 1024, 4096, 2**15) for step in (-1, 0, 1)),
]
LAYERS = {"fc": ndnn.FC, "conv": ndnn.Conv, "resnet_basic_block": ndnn.ResNetBasicBlock}


@dataclass(repr=False)
class Case:
    """A function's name and its arguments, by keyword."""

    name: str
    arguments: dict

    def __repr__(self):
        def describe(value):
            if isinstance(value, ndnn.ConvBN):
                return repr(Case("ConvBN", vars(value)))
            return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else repr(value)

        return f"{self.name}({', '.join(f'{key}={describe(value)}' for key, value in self.arguments.items())})"

    def function(self, prepared=False):
        def through_layer(x, **arguments):
            late = {key: arguments.pop(key) for key in ("residual", "out") if key in arguments}
            return LAYERS[self.name](**arguments)(x, **late)

        return through_layer if prepared and self.name in LAYERS else getattr(ndnn, self.name)

    def expected(self):
        with np.errstate(all="ignore"):
            return getattr(reference, self.name)(**self.arguments)

    def verify(self, actual, expected=None, magnitude=1.0):
        dtype = self.arguments["x"].dtype.type
        bound = 0 if self.is_maximum else 2 * BOUNDS[dtype] if "block" in self.name else None
        assert_matches(actual, self.expected() if expected is None else expected, dtype, bound, magnitude)

    def check(self, device, prepared=False, put=None, magnitude=1.0):
        self.verify(device.call(self.function(prepared), put=put, **self.arguments), magnitude=magnitude)

    @property
    def is_maximum(self):
        return "max" in self.name or self.arguments.get("pooling_type") == "max"


def check(device, name, x, **arguments):
    """Compare one call, and its prepared layer if it has one, with the reference. No sum may cancel."""
    case = Case(name, {"x": x, **arguments})
    expected = case.expected()
    for prepared in [False, True][: 1 + (name in LAYERS)]:
        case.verify(device.call(case.function(prepared), **case.arguments), expected, magnitude=0.0)


class Draw:
    """Draws cases whose arrays hold about `elements` at most. Terms are scaled so that results are of order 1."""

    def __init__(self, random, elements=40_000, dtype=None):
        self.random, self.elements = random, elements
        self.dtype = dtype or self.pick(np.float32, *FLOATS)
        self.values = np.random.default_rng(random.randrange(2**16))

    def case(self, name):
        return self.noted(name, getattr(self, name)())

    def noted(self, name, arguments):
        """A case that Hypothesis shows if the test fails."""
        case = Case(name, arguments)
        if hypothesis.currently_in_test_context():
            hypothesis.note(repr(case))
        return case

    def pick(self, *choices):
        return self.random.choice(choices)

    def flag(self):
        return self.pick(False, True)

    def lengths(self, count, budget):
        """Lengths whose product is within the budget. Any of them may be the long one."""
        lengths = []
        for _ in range(count):
            lengths.append(self.pick(*(length for length in LENGTHS if length <= max(budget, 1))))
            budget //= lengths[-1]
        return self.random.sample(lengths, count)

    def array(self, shape, scale=1.0, mean=0.0, dtype=None):
        return np.asarray(self.values.standard_normal(shape) * scale + mean).astype(dtype or self.dtype)

    def parameter(self, shape, scale=0.3, mean=0.0):
        return self.array(shape, scale, mean, self.pick(self.dtype, self.dtype, *FLOATS))

    def optional(self, shape, scale=0.3, mean=0.0):
        return self.parameter(shape, scale, mean) if self.pick(True, True, False) else None

    def rank(self):
        return self.pick(2, 2, 2, 1, 3)

    def image(self, batch, channels, sizes, needs_channels=False, least_rank=2):
        """`x` and `data_format`, with any axis of length 1 perhaps left out."""
        spatial = ("", "L", "HW", "DHW")[len(sizes)]
        n = "" if batch == 1 and self.flag() else "N"
        c = "" if channels == 1 and not needs_channels and n + spatial and self.flag() else "C"
        names = n + self.pick(c + spatial, spatial + c)
        lengths = {"N": batch, "C": channels} | dict(zip(spatial, sizes, strict=True))
        is_default = names.startswith("NC") and len(names) >= least_rank
        return {
            "x": self.array([lengths[name] for name in names]),
            "data_format": self.pick(None if is_default else names, names, names.lower()),
        }

    def each_axis(self, rank, *choices):
        return self.pick(*choices) if self.pick(True, True, False) else tuple(self.pick(*choices) for _ in range(rank))

    def window(self, rank, kernel, stride, dilation, overhang=0):
        """A padding in any of its forms, and the least size of each axis that gives data to every window."""
        taps, gaps = reference.per_axis(kernel, rank), reference.per_axis(dilation, rank)
        spans = [gap * (count - 1) + 1 for count, gap in zip(taps, gaps, strict=True)]
        halves = tuple(span // 2 for span in spans)
        pairs = tuple(tuple(self.random.randrange(span + overhang) for _ in "ab") for span in spans)
        padding = self.pick(0, halves, min(halves), pairs, "same", "VALID")
        pads = [pad for _, pad in reference.windows([1000] * rank, kernel, stride, padding, dilation)]
        least = [
            gap if padding == "same" else max(span - sum(pad), gap)
            for span, pad, gap in zip(spans, pads, gaps, strict=True)
        ]
        return padding, least

    def sizes(self, least, budget):
        """A batch size, and spatial sizes of at least `least`."""
        batch = self.pick(1, 1, 2, 3, 7) if budget > 32 * math.prod(least) else 1
        sizes = list(least)
        for axis in self.random.sample(range(len(least)), len(least)):
            most = budget // batch * sizes[axis] // math.prod(sizes)
            sizes[axis] = max(sizes[axis], *self.lengths(1, most if self.flag() else min(most, 33)))
        return batch, sizes

    def epilogue(self, shape):
        activation = self.pick(None, "relu", self.pick(*reference.ACTIVATIONS, ("leaky_relu", -0.5)))
        return {"activation": activation, "residual": self.array(shape) if self.flag() else None}

    def activate(self):
        x = self.array(self.lengths(self.pick(1, 0, 2, 4), self.elements), 3)
        return {"x": x, **self.epilogue(x.shape), "activation": self.pick(*reference.ACTIVATIONS)}

    def fc(self):
        depth, columns = self.lengths(2, self.elements * 8)
        (rows,) = self.lengths(1, self.elements * 2 // max(depth, columns))
        split = math.gcd(depth, 6)
        shape, kept = self.pick(
            ((rows, depth), None), ((2, rows, depth), None), ((rows, split, depth // split), 1), ((depth,), None)
        )
        padded = self.pick(False, False, True)
        weight = self.parameter((depth, columns), depth**-0.5)
        weight = np.pad(weight, (0, 4 * padded), constant_values=np.nan)
        return {
            "x": self.array(shape),
            "weight": self.pick(np.ascontiguousarray, np.asfortranarray)(weight),
            "bias": self.optional(self.pick((columns,), (1, columns))),
            **self.epilogue((*shape[: -1 if kept is None else kept], columns)),
            "in_num_col_dims": kept,
            "padding_weights": padded,
        }

    def weight(self, outputs, inputs, kernel):
        return self.parameter((outputs, inputs, *kernel), (inputs * math.prod(kernel)) ** -0.5)

    def conv(self):
        rank, style = self.rank(), self.pick("3x3", "any", "pointwise", "depthwise", "grouped")
        kernel = {"3x3": 3, "pointwise": 1}.get(style) or self.each_axis(rank, 3, 1, 2, 4, *[5, 7][: 3 - rank])
        stride, dilation = (
            self.each_axis(rank, 1, 1, 1, 2, 2, 3),
            1 if style == "3x3" else self.each_axis(rank, 1, 1, 1, 2, 3),
        )
        padding, least = self.window(rank, kernel, stride, dilation, overhang=2)
        kernel = reference.per_axis(kernel, rank)
        widest = min(self.elements // 150 // rank, 520)
        if style == "depthwise":
            groups, inputs, outputs = *self.lengths(1, widest), 1, self.pick(1, 1, 1, 2, 3)
        else:
            groups = self.pick(2, 3, 4) if style == "grouped" else 1
            inputs, outputs = (self.lengths(1, widest // groups)[0] for _ in "io")
        pixels = min(
            self.elements * 2 // max(inputs, outputs), self.elements * 500 // (inputs * outputs * math.prod(kernel))
        )
        batch, sizes = self.sizes(least, pixels // groups)
        image = self.image(batch, inputs * groups, sizes, needs_channels=outputs > 1)
        counts = [len(taps) for taps, _ in reference.windows(sizes, kernel, stride, padding, dilation)]
        restore = reference.standard(image["x"], image["data_format"])[1]
        return {
            **image,
            **self.epilogue(restore(np.empty((batch, outputs * groups, *counts))).shape),
            "weight": self.weight(outputs * groups, inputs, kernel),
            "bias": self.optional(outputs * groups),
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
        }

    def _scaled(self, rank, least_rank=2):
        channels, pixels = self.lengths(2, self.elements)
        batch, sizes = self.sizes([1] * rank, self.elements // channels) if rank else (pixels, [])
        image = self.image(batch, channels, sizes, least_rank=least_rank)
        return channels, image | {"scale": self.optional(channels, mean=1), "bias": self.optional(channels)}

    def _moments(self, channels):
        return {"mean": self.parameter(channels), "var": np.abs(self.parameter(channels, 0.1, 1))}

    def affine_channel(self):
        _, arguments = self._scaled(self.pick(2, 0, 1, 2, 3))
        gate = reference.standard(arguments["x"], arguments["data_format"])[0].shape[:2]
        gates = {
            name: self.parameter(gate, mean=1) for name in self.pick((), (), ["scale"], ["bias"], ["scale", "bias"])
        }
        return arguments | gates | self.epilogue(arguments["x"].shape)

    def instance_norm(self):
        _, arguments = self._scaled(self.rank(), 4)
        return (
            arguments
            | self.epilogue(arguments["x"].shape)
            | {"epsilon": self.pick(1e-5, 0.1), "return_stats": self.flag()}
        )

    def batch_norm(self):
        channels, arguments = self._scaled(self.pick(2, 0, 1, 2, 3))
        return (
            arguments
            | self._moments(channels)
            | self.epilogue(arguments["x"].shape)
            | {"epsilon": self.pick(1e-5, 0.1)}
        )

    def batch_norm_training(self):
        return self.batch_norm() | {"momentum": self.pick(0.9, 0, 0.25, 1)}

    def _pooled(self, least, ties):
        (channels,) = self.lengths(1, min(self.elements // 4 // math.prod(least), self.pick(4, 4, 70, 130, 1100)))
        batch, sizes = self.sizes(least, self.elements // channels)
        image = self.image(batch, channels, sizes, least_rank=4)
        return image | {"x": image["x"].round()} if ties else image

    def _fixed_pool(self, rank, ties=False, dilated=True):
        kernel = self.each_axis(rank, 2, 3, 1, 2, 3, 4, *[5, 7, 9, 13, 17, 40][: 9 - 3 * rank])
        stride = self.pick(None, *[self.each_axis(rank, 1, 2, 1, 2, 3, 4, 9)] * 2)
        dilation = self.each_axis(rank, 1, 1, 1, 1, 2, 3) if dilated else 1
        padding, least = self.window(rank, kernel, stride or kernel, dilation)
        window = {"kernel_size": kernel, "stride": stride, "padding": padding, "dilation": dilation}
        return self._pooled(least, ties) | window | {"ceil_mode": self.flag()}

    def _adaptive_pool(self, rank, ties=False):
        size = self.each_axis(rank, 1, 1, 2, 3, *[7, 6, 16, 33][: 7 - 2 * rank])
        return self._pooled(reference.per_axis(size, rank) if self.flag() else [1] * rank, ties) | {"output_size": size}

    def max_pool(self):
        return self._fixed_pool(self.rank(), self.flag()) | {"return_indices": self.flag()}

    def avg_pool(self):
        return self._fixed_pool(self.rank()) | {"exclusive": self.flag()}

    def adaptive_max_pool(self):
        return self._adaptive_pool(self.rank(), self.flag()) | {"return_indices": self.flag()}

    def adaptive_avg_pool(self):
        return self._adaptive_pool(self.rank())

    def _paddle_pool(self, rank, dilated=False):
        pool = self._fixed_pool(rank, dilated=dilated)
        paddings = pool["padding"]
        if np.ndim(paddings) == 2 and self.flag():
            paddings = np.ravel(paddings).tolist()
        return {
            "x": reference.standard(pool["x"], pool["data_format"])[0],
            "kernel_size": pool["kernel_size"],
            "strides": pool["stride"] or pool["kernel_size"],
            "paddings": paddings,
            "ceil_mode": pool["ceil_mode"],
            **self.pick({}, {}, {"adaptive": True}, {"global_pooling": True}),
        } | ({"dilations": pool["dilation"]} if dilated else {})

    def pool2d(self, spatial="HW"):
        pool = self._paddle_pool(len(spatial)) | {"exclusive": self.flag(), "pooling_type": self.pick("max", "avg")}
        if isinstance(pool["paddings"], str):
            pool |= {"padding_algorithm": pool["paddings"].upper(), "paddings": 1}
        if self.flag():
            return pool | {"x": np.moveaxis(pool["x"], 1, -1).copy(), "data_format": f"N{spatial}C"}
        return pool | {"data_format": self.pick(f"NC{spatial}", "AnyLayout")}

    def pool3d(self):
        return self.pool2d("DHW")

    def max_pool2d_with_index(self):
        return self._paddle_pool(2, dilated=True)

    def unit(self, outputs, inputs, kernel, **window):
        weight = self.weight(outputs, inputs // window.get("groups", 1), kernel)
        norm = {"scale": self.parameter(outputs, 0.1, 1), "bias": self.parameter(outputs, 0.2)}
        return ndnn.ConvBN(weight, **norm, **self._moments(outputs), **window)

    def resnet_basic_block(self, least_outputs=1, least_channels=1):
        rank, projected = self.rank(), self.flag()
        widest = min(self.elements // 200 // rank, 70)
        inputs, hidden, outputs = (max(least_channels, *self.lengths(1, widest)) for _ in "iho")
        outputs, stride = (outputs, self.each_axis(rank, 2, 1)) if projected else (inputs, 1)
        kernels = [reference.per_axis(self.each_axis(rank, 3, 3, 3, 1, 2), rank) for _ in "12"]
        dilation, groups = self.each_axis(rank, 1, 1, 1, 2), self.pick(1, 1, math.gcd(hidden, outputs))
        least = [(math.ceil(least_outputs ** (1 / rank)) - 1) * step + 1 for step in reference.per_axis(stride, rank)]
        batch, sizes = self.sizes(least, self.elements // max(inputs, hidden, outputs))
        return self.image(batch, inputs, sizes, needs_channels=True) | {
            "conv1": self.unit(hidden, inputs, kernels[0], stride=stride, padding="same"),
            "conv2": self.unit(outputs, hidden, kernels[1], dilation=dilation, groups=groups, padding="same"),
            "shortcut": self.unit(outputs, inputs, [1] * rank, stride=stride) if projected else None,
            "epsilon": self.pick(1e-5, 0.1),
        }

    def resnet_basic_block_training(self):
        # The statistics of a few values, or of a channel that hardly varies, are ill-conditioned.
        block = self.resnet_basic_block(least_outputs=25, least_channels=3) | {"epsilon": self.pick(0.1, 0.3)}
        return block | {"momentum": self.pick(0.9, 0.5), "use_global_stats": self.flag(), "find_max": self.flag()}


NAMES = [name for name in ndnn.__all__ if hasattr(Draw, name)]


def drawn(examples, elements=40_000):
    """Run `test(device, draw, ...)` on so many `Draw`s, or on the emulator on fewer and smaller ones."""

    def decorate(test):
        def run(pytestconfig, device, **fixtures):
            effort, seed = pytestconfig.getoption("effort"), pytestconfig.getoption("seed")
            count, size = (examples / 5, elements // 3) if device.is_emulated else (examples, elements)

            # Hypothesis's own first choices are the simplest, so a handful of examples must be plainly random.
            @hypothesis.seed(f"{test.__name__} {fixtures.get('name')} {seed}")
            @hypothesis.settings(max_examples=math.ceil(count * effort))
            @hypothesis.given(strategies.randoms(use_true_random=count * effort < 40))
            def example(random):
                test(device, Draw(random, size), **fixtures)

            example()

        _, _, *fixtures = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([*list(inspect.signature(run).parameters.values())[:2], *fixtures])
        return run

    return decorate


each_function = pytest.mark.parametrize("name", NAMES)
