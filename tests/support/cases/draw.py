"""The random parts of a call, and the table of the functions that put them together."""

import inspect
import math
from random import Random

import hypothesis
import numpy as np
from hypothesis import strategies

import ndnn
import reference
from accuracy import FLOATS

from .case import Case

# Both sides of every vector width and tile edge.
LENGTHS = [
    *range(1, 20),
    *(edge + step for edge in (24, 32, 48, 64, 96, 128, 256, 384, 512, 1024, 4096, 2**15) for step in (-1, 0, 1)),
]
HANDFUL = 40  # of examples. Fewer must be independent, or Hypothesis would try only the simplest.
GENERATORS = {}
DIFFERENTIABLE = {}  # other generators for the gradients, where an operator's own calls would be ill-conditioned


def generates(name):
    """Marks a function that takes a `Draw` and gives valid arguments for `ndnn.<name>`. The name may hold a dot."""

    def register(generator):
        assert name not in GENERATORS
        GENERATORS[name] = generator
        return generator

    return register


class Draw:
    """Draws cases whose arrays hold about `elements` at most. Terms are scaled so that results are of order 1.

    A third of the cases are `at_edges`: there each axis often has a length of 1, and a window from edges.py.
    """

    def __init__(self, random, elements=40_000, dtype=None):
        self.random, self.elements, self.at_edges = random, elements, False
        self.dtype = dtype or self.pick(np.float32, *FLOATS)
        self.values = np.random.default_rng(random.randrange(2**16))

    def case(self, name, at_edges=False):
        self.at_edges = at_edges or self.pick(False, False, True)
        arguments = GENERATORS[name](self)
        self.at_edges = False
        return self.noted(name, arguments)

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
            longest = 1 if self.at_edges and self.pick(False, False, True) else max(budget, 1)
            lengths.append(self.pick(*(length for length in LENGTHS if length <= longest)))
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
        pads = [pad for _, pad in reference.windows(spans, kernel, stride, padding, dilation)]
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
        activation = self.pick(None, "relu", self.pick(*reference.ACTIVATIONS, ("leaky_relu", -0.5), ("elu", 0.3)))
        return {"activation": activation, "residual": self.array(shape) if self.flag() else None}

    def weight(self, outputs, inputs, kernel):
        return self.parameter((outputs, inputs, *kernel), (inputs * math.prod(kernel)) ** -0.5)

    def moments(self, channels):
        return {"mean": self.parameter(channels), "var": np.abs(self.parameter(channels, 0.1, 1))}

    def unit(self, outputs, inputs, kernel, **window):
        weight = self.weight(outputs, inputs // window.get("groups", 1), kernel)
        norm = {"scale": self.parameter(outputs, 0.1, 1), "bias": self.parameter(outputs, 0.2)}
        return ndnn.ConvBN(weight, **norm, **self.moments(outputs), **window)


def drawn(examples, elements=40_000, emulated_examples=None, independent=False):
    """Run `test(device, draw, ...)` on so many `Draw`s, or on the emulator on fewer and smaller ones.

    Hypothesis starts from the simplest choices, and makes many an example by changing another. `independent` ones are
    plainly random instead: they cover more, but a failure is not reduced.
    """

    def decorate(test):
        def run(pytestconfig, device, **fixtures):
            effort, seed = pytestconfig.getoption("effort"), pytestconfig.getoption("seed")
            count, size = examples, elements
            if device.is_emulated:
                count, size = emulated_examples or examples / 5, elements // 3
            label = f"{test.__name__} {fixtures.get('name')} {seed}"
            randoms = strategies.randoms()
            if independent or count * effort < HANDFUL:
                randoms = strategies.integers().map(lambda number: Random(f"{label} {number}"))

            @hypothesis.seed(label)
            @hypothesis.settings(max_examples=math.ceil(count * effort))
            @hypothesis.given(randoms)
            def example(random):
                test(device, Draw(random, size), **fixtures)

            example()

        _, _, *fixtures = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([*list(inspect.signature(run).parameters.values())[:2], *fixtures])
        return run

    return decorate
