"""The planner of each problem."""

from __future__ import annotations

from .._core import problems
from .._core.device import Planners
from .._core.gather import GatherProblem
from . import activation, conv, fc, gather, lines, norm, pool
from .conv import padding, weight_gradient
from .norm import gradient as norm_gradient

PLANNERS: Planners = {
    GatherProblem: gather.plan,
    problems.AbsMaxProblem: pool.plan_abs_max,
    problems.ActivationGradientProblem: activation.plan_gradient,
    problems.ActivationProblem: activation.plan,
    problems.AffineProblem: norm.plan_affine,
    problems.ChannelSumProblem: norm_gradient.plan_channel_sum,
    problems.ConvProblem: conv.plan,
    problems.FCProblem: fc.plan,
    problems.FoldNormProblem: norm.plan_fold,
    problems.LayerNormGradientProblem: lines.plan_layer_norm_gradient,
    problems.LayerNormProblem: lines.plan_layer_norm,
    problems.NormGradientProblem: norm_gradient.plan_gradient,
    problems.FoldPaddingProblem: padding.plan_fold,
    problems.MaxPoolGradientProblem: gather.plan_max_gradient,
    problems.PoolProblem: pool.plan,
    problems.SoftmaxGradientProblem: lines.plan_softmax_gradient,
    problems.SoftmaxProblem: lines.plan_softmax,
    problems.StandardizeProblem: norm.plan_standardize,
    problems.WeightGradientProblem: weight_gradient.plan,
}
