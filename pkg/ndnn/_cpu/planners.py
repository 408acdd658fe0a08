"""The planner of each problem."""

import importlib
from collections.abc import Callable
from typing import Any

from .._core import problems
from .._core.attention import AttentionGradientProblem, AttentionProblem
from .._core.conversion import ConversionProblem
from .._core.device import Kernel, Planners
from .._core.gather import GatherProblem


def _planner(module: str, name: str) -> Callable[[Any, Any], Kernel]:
    """Its module is imported on first use, so that a program loads only the families that it needs."""
    return lambda cpu, problem: getattr(importlib.import_module(f"{__package__}.{module}"), name)(cpu, problem)


PLANNERS: Planners = {
    AttentionGradientProblem: _planner("attention", "plan_gradient"),
    AttentionProblem: _planner("attention", "plan"),
    ConversionProblem: _planner("conversion", "plan"),
    GatherProblem: _planner("gather", "plan"),
    problems.AbsMaxProblem: _planner("norm", "plan_abs_max"),
    problems.ActivationGradientProblem: _planner("activation", "plan_gradient"),
    problems.ActivationProblem: _planner("activation", "plan"),
    problems.AdamWProblem: _planner("adamw", "plan"),
    problems.AffineProblem: _planner("norm", "plan_affine"),
    problems.ChannelSumProblem: _planner("norm", "plan_channel_sum"),
    problems.ConvProblem: _planner("conv.forward", "plan"),
    problems.FCProblem: _planner("fc", "plan"),
    problems.FoldNormProblem: _planner("norm", "plan_fold"),
    problems.FoldPaddingProblem: _planner("conv.fold", "plan"),
    problems.LayerNormGradientProblem: _planner("lines", "plan_layer_norm_gradient"),
    problems.LayerNormProblem: _planner("lines", "plan_layer_norm"),
    problems.MaxPoolGradientProblem: _planner("gather.maxima", "plan"),
    problems.NormGradientProblem: _planner("norm", "plan_gradient"),
    problems.PoolProblem: _planner("pool", "plan"),
    problems.ScatterProblem: _planner("conv.scatter", "plan"),
    problems.SoftmaxGradientProblem: _planner("lines", "plan_softmax_gradient"),
    problems.SoftmaxProblem: _planner("lines", "plan_softmax"),
    problems.StandardizeProblem: _planner("norm", "plan_standardize"),
    problems.WeightGradientProblem: _planner("conv.weight_gradient", "plan"),
}
