"""Calls with valid and invalid arguments, under a cap on memory: each gives the right answer or a clear error."""

import collections
import dataclasses
import random
import re
import warnings

import numpy as np
import pytest

import backends
import ndnn
from cases import NAMES, Draw
from processes import cap_memory, in_fresh_process, linux_only

HUGE = [2**30, 2**31 - 2, 2**31 - 1]
INTEGERS = [0, -1, 1, 2, 3, 7, *HUGE, 2**31, 2**32 + 1, 2**63 - 1, 2**63, 2**64 + 1, -(2**63), 10**30, np.int8(2)]
OTHERS = [None, 1.5, np.nan, -np.inf, "same", "", "NHWC", [], [[]], (None,), 1j, True, object(), np.ones((2, 2))]


def spoiled(draw, value):
    """Something like `value`, and likely wrong."""
    if isinstance(value, ndnn.ConvBN) and draw.pick(True, True, False):
        field = draw.pick(*vars(value))
        return dataclasses.replace(value, **{field: spoiled(draw, getattr(value, field))})
    if isinstance(value, np.ndarray) and value.ndim and draw.pick(True, True, False):
        axis = draw.random.randrange(value.ndim)
        return draw.pick(
            lambda: value.take([], axis),
            lambda: value.take([0], axis),
            lambda: value.take(0, axis),
            lambda: value.repeat(2, axis),
            lambda: value[None],
            lambda: value.T,
            lambda: np.nan_to_num(value).astype(draw.pick(np.int32, np.complex64, object)),
            lambda: np.broadcast_to(value[(slice(1),) * value.ndim], (2 ** (56 // value.ndim),) * value.ndim),
        )()
    if isinstance(value, tuple | list) and value and draw.flag():
        return [spoiled(draw, item) if draw.flag() else item for item in value]
    return draw.pick(*INTEGERS) if draw.pick(True, True, False) else draw.pick(*OTHERS)


def generate(seed):
    """A case, and whether it is sure to be valid."""
    draw = Draw(random.Random(seed), elements=(2_000, 2_000, 2_000, 20_000)[seed % 4])
    case = draw.case(draw.pick(*NAMES))
    arguments, changes = case.arguments, draw.pick(0, 1, 1, 2, "huge windows")
    if changes == "huge windows":  # valid only together, and then positions overflow 32 bits
        huge = draw.pick(*HUGE)
        for key in [key for key in arguments if key.startswith(("stride", "padding", "dilation", "kernel"))]:
            if "_" not in key.removesuffix("_size"):
                arguments[key] = huge if key.startswith("stride") else draw.pick(huge, huge - 1, arguments[key])
        arguments.pop("residual", None)
    else:
        for key in draw.random.sample(sorted(arguments), changes):
            arguments[key] = spoiled(draw, arguments[key])
    return case, changes == 0


def outcome(seed):
    case, is_valid = generate(seed)
    try:
        result = case.function(prepared=seed % 3 == 0)(**case.arguments)
    except (TypeError, ValueError, MemoryError) as error:
        names = "|".join([*case.arguments, *ndnn.ConvBN.__annotations__, "result"])
        assert not is_valid, error
        assert isinstance(error, MemoryError) or re.search(rf"\b({names})\b.*[;,] ", str(error), re.DOTALL), error
        return "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    x = case.arguments[case.first] = np.asarray(case.arguments[case.first])
    y = result[0] if isinstance(result, tuple) else result
    if max(y.shape, default=0) >= min(HUGE) // 2:  # more windows than the reference can list
        assert y.size == x.size == 0
    else:
        case.verify(result)
    return "right"


def run(isa, seeds):
    warnings.simplefilter("ignore")
    outcomes = collections.Counter()
    cap_memory(2**30)
    with backends.activated(isa) as device:
        for seed in seeds:
            try:
                with device.margins.checked():
                    outcomes[outcome(seed)] += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}: {generate(seed)[0]}") from error
    return outcomes


@linux_only
@pytest.mark.parametrize("count", [1_500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_generated_calls(cpu, pytestconfig, count):
    first = pytestconfig.getoption("seed") * count
    outcomes = in_fresh_process(run, cpu.name, range(first, first + count))
    print(dict(outcomes))
    assert outcomes["right"] > count / 4
    assert set(outcomes) == {"right", "TypeError", "ValueError", "MemoryError"}
