"""What the tests of ndnn.autograd and of the recipe for PyTorch share: a call's arrays and gradients, by path."""

import dataclasses
import inspect

import numpy as np

import ndnn
from accuracy import BOUNDS, assert_close
from cases.grad import forward_of


def by_path(record, prefix=""):
    """The arrays of a record or a dict, under paths such as "x" and "conv1.weight"."""
    found = {}
    for name, value in (record if isinstance(record, dict) else vars(record)).items():
        if dataclasses.is_dataclass(value):
            found |= by_path(value, f"{prefix}{name}.")
        elif isinstance(value, np.ndarray):
            found[prefix + name] = value
    return found


class TapedCase:
    """A drawn call, with the gradients that ndnn.grad gives for it by hand."""

    def __init__(self, draw, name):
        case = draw.case(f"grad.{name}")
        self.name, self.dy, self.arguments = name, case.arguments["dy"], forward_of(case).arguments
        self.result = getattr(ndnn, name)(**self.arguments)
        self.arrays = by_path(self.arguments)
        found = getattr(ndnn.grad, name)(self.dy, **self.arguments, result=self.result)
        if isinstance(found, np.ndarray):
            found = {path: found for path in ("x", "residual") if path in self.arrays}
        with np.errstate(over="ignore"):
            self.gradients = {path: array.astype(self.arrays[path].dtype) for path, array in by_path(found).items()}

    def some_paths(self, draw):
        paths = list(self.gradients)
        return draw.pick(paths, draw.random.sample(paths, draw.random.randint(1, len(paths))))

    def check_gradient(self, path, gradient):
        assert gradient.dtype == self.arrays[path].dtype
        bound = 2 * max(BOUNDS[gradient.dtype.type], BOUNDS[self.dy.dtype.type])
        assert_close(gradient, self.gradients[path], bound, magnitude=1)

    def call(self, function, replacements, by_position):
        """Call with other values at some paths, and with all that may be given by position so, or none."""
        arguments = dict(self.arguments)
        for path, value in replacements.items():
            name, _, field = path.partition(".")
            arguments[name] = dataclasses.replace(arguments[name], **{field: value}) if field else value
        if not by_position:
            return function(**arguments)
        bound = inspect.signature(getattr(ndnn, self.name)).bind(**arguments)
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)
