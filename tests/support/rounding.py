"""What the tests of fast precision share."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from ndnn._core.arrays import take_input
from ndnn._core.options import forget_plans
from ndnn._core.problems import ConvProblem, FCProblem, ScatterProblem, WeightGradientProblem
from ndnn._cpu import engines

LOGITS_BOUND = 2.5e-3  # of a pretrained network on a real photo, against full precision


@contextmanager
def always_rounding():
    """Have the CPU take its int16 engine wherever that applies, however small the call is."""
    with mock.patch.object(engines, "ALWAYS_ROUND", True):
        forget_plans()
        try:
            yield
        finally:
            forget_plans()


@contextmanager
def watched_products():
    """Plan afresh, and yield a list that gathers the `FCProblem` or `ConvProblem` of each product on the CPU."""
    device, problems = take_input(np.zeros(1))[0], []

    def watched(planner):
        def plan(device, problem):
            problems.append(getattr(problem, "conv", problem))
            return planner(device, problem)

        return plan

    kinds = FCProblem, ConvProblem, ScatterProblem, WeightGradientProblem
    forget_plans()
    with mock.patch.dict(device.planners, {kind: watched(device.planners[kind]) for kind in kinds}):
        yield problems


def rounds(device):
    """Whether it is an instruction set that has the int16 engine."""
    return device.name in ("avx2", "avx512")


def real_photos():
    """Normalised, with channels last."""
    from skimage import data

    from examples import imagenet

    return np.concatenate([imagenet.prepare(photo()) for photo in (data.coffee, data.chelsea, data.astronaut)])
