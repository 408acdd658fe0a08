"""Valid calls of every function, drawn from a `random.Random` that Hypothesis or a seed drives.

Each family has a module here, whose functions are marked with `generates`. A new module is found by itself.
"""

import importlib
import pkgutil

import pytest

import ndnn

from .case import LAYERS, Case, check
from .draw import GENERATORS, Draw, drawn

__all__ = ["GENERATORS", "LAYERS", "NAMES", "Case", "Draw", "check", "drawn", "each_call", "each_function"]

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")

NAMES = [name for name in ndnn.__all__ if name in GENERATORS]  # without those of submodules
each_function = pytest.mark.parametrize("name", NAMES)
each_call = pytest.mark.parametrize("name", GENERATORS)  # the gradients too
