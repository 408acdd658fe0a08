"""The planner of each problem."""

from __future__ import annotations

from .._core import problems
from .._core.device import Planners
from .._core.gather import GatherProblem
from . import activation, fc, gather, lines, norm, pool
from .conv import fold, forward, weight_gradient

PLANNERS: Planners = {
    GatherProblem: gather.plan,
    problems.AbsMaxProblem: norm.plan_abs_max,
    problems.ActivationGradientProblem: activation.plan_gradient,
    problems.ActivationProblem: activation.plan,
    problems.AffineProblem: norm.plan_affine,
    problems.ChannelSumProblem: norm.plan_channel_sum,
    problems.ConvProblem: forward.plan,
    problems.FCProblem: fc.plan,
    problems.FoldNormProblem: norm.plan_fold,
    problems.FoldPaddingProblem: fold.plan,
    problems.LayerNormGradientProblem: lines.plan_layer_norm_gradient,
    problems.LayerNormProblem: lines.plan_layer_norm,
    problems.MaxPoolGradientProblem: gather.plan_max_gradient,
    problems.NormGradientProblem: norm.plan_gradient,
    problems.PoolProblem: pool.plan,
    problems.SoftmaxGradientProblem: lines.plan_softmax_gradient,
    problems.SoftmaxProblem: lines.plan_softmax,
    problems.StandardizeProblem: norm.plan_standardize,
    problems.WeightGradientProblem: weight_gradient.plan,
}
