"""One call, and its comparison with the reference."""

from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace

import numpy as np

import ndnn
import reference
from accuracy import BOUNDS, FAST_BLOCK_BOUND, FAST_BOUND, assert_matches

LAYERS = {
    "fc": ndnn.FC,
    "conv": ndnn.Conv,
    "conv_transpose": ndnn.ConvTranspose,
    "resnet_basic_block": ndnn.ResNetBasicBlock,
}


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

    @property
    def first(self):
        """The name of the array that chooses the device and the type."""
        return "query" if "query" in self.arguments else "x"

    def function(self, prepared=False):
        def through_layer(x, **arguments):
            late = {key: arguments.pop(key) for key in ("residual", "out") if key in arguments}
            return LAYERS[self.name](**arguments)(x, **late)

        return through_layer if prepared and self.name in LAYERS else attrgetter(self.name)(ndnn)

    def empty_the_batch(self):
        """Leave no sample in any array that has them. If `x` has no batch axis, it gets one."""
        arguments, name = self.arguments, self.name.removeprefix("grad.")
        if name == "attention":
            arrays = {key: arguments[key][None][:0] for key in ("query", "key", "value", "dy") if key in arguments}
            arguments |= arrays | {"lengths": None}
            return
        x, names = arguments["x"], (arguments.get("data_format") or "N").upper()
        has_batch = x.ndim > (name == "fc") and name != "activate"
        if not names.startswith(("N", "ANY")):
            has_batch, arguments["data_format"] = False, "N" + names
        if "axis" in arguments:
            has_batch, arguments["axis"] = False, (np.mod(arguments["axis"], x.ndim) + 1).tolist()
        for key in ("x", "dy", "residual"):
            if arguments.get(key) is not None:
                arguments[key] = (arguments[key] if has_batch else arguments[key][None])[:0]
        if name == "affine_channel":  # a gate has a row for each sample
            arguments |= {key: arguments[key][:0] for key in ("scale", "bias") if np.ndim(arguments[key]) == 2}

    def expected(self):
        arguments = {key: value for key, value in self.arguments.items() if key != "precision"}
        with np.errstate(all="ignore"):
            return attrgetter(self.name)(reference)(**arguments)

    @property
    def fast_bound(self):
        """None unless the call may round its operands."""
        if self.arguments.get("precision") != "fast" or self.arguments["x"].dtype == np.float64:
            return None
        return FAST_BLOCK_BOUND if "block" in self.name else FAST_BOUND

    def activation_input(self, where=...):
        """The largest finite magnitude that goes into a fused activation at `where`. Its bound is a fraction of that.

        It is 0 for ReLU and for `activate`, which the tests hold to a fraction of the result alone.
        """
        is_fused = self.name in ndnn.__all__ and self.name != "activate"
        if not is_fused or self.arguments.get("activation") in (None, "relu"):
            return 0.0
        plain = Case(self.name, self.arguments | {"activation": None}).expected()
        values = (plain[0] if isinstance(plain, tuple) else plain)[where]
        return np.abs(values[np.isfinite(values)]).max(initial=0)

    def verify(self, actual, expected=None, magnitude=1.0):
        dtype = self.arguments[self.first].dtype.type
        if self.name.startswith("grad."):
            self._verify_gradient(actual, self.expected() if expected is None else expected, dtype, magnitude)
            return
        bound = 0 if self.is_maximum else 2 * BOUNDS[dtype] if "block" in self.name else None
        expected = self.expected() if expected is None else expected
        assert_matches(actual, expected, dtype, self.fast_bound or bound, magnitude, self.activation_input())

    def _verify_gradient(self, actual, expected, dtype, magnitude):
        """A parameter's gradient sums many terms. If it has few elements, all those sums may cancel by luck."""
        bound = self.fast_bound or BOUNDS[dtype] * (4 if "block" in self.name else 2 if "norm" in self.name else 1)

        def compare(field, got, want):
            if isinstance(want, SimpleNamespace):
                for name, part in vars(want).items():
                    compare(name, getattr(got, name), part)
            elif field in ("x", "residual", "query", "key", "value") or want is None:
                assert_matches(got, want, dtype, bound, magnitude)
            else:
                terms = max(self.arguments["dy"].size // max(len(np.atleast_1d(want)), 1), 1) if want.size < 32 else 1
                assert_matches(got, want, np.promote_types(dtype, np.float32), bound, magnitude * terms**0.5)

        compare("x", actual, expected)

    def check(self, device, prepared=False, put=None, magnitude=1.0):
        self.verify(device.call(self.function(prepared), put=put, **self.arguments), magnitude=magnitude)

    @property
    def is_maximum(self):
        return "max_pool" in self.name or self.arguments.get("pooling_type") == "max"


def check(device, name, x, **arguments):
    """Compare one call, and its prepared layer if it has one, with the reference. No sum may cancel."""
    case = Case(name, {"x": x, **arguments})
    expected = case.expected()
    for prepared in [False, True][: 1 + (name in LAYERS)]:
        case.verify(device.call(case.function(prepared), **case.arguments), expected, magnitude=0.0)
