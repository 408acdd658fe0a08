"""The planner of each problem, and the announcement of its plans."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .._core import problems
from .._core.attention import AttentionGradientProblem, AttentionProblem
from .._core.conversion import ConversionProblem
from .._core.device import Kernel, Planners
from .._core.gather import GatherProblem
from .._core.verbose import announce
from . import activation, adamw, attention, conv, conversion, fc, gather, lines, norm, pool
from .conv import padding, scatter, weight_gradient
from .norm import gradient as norm_gradient
from .runtime.device import CudaDevice
from .runtime.launch import noting_steps

_PLANNERS: Planners = {
    AttentionGradientProblem: attention.plan_gradient,
    AttentionProblem: attention.plan,
    ConversionProblem: conversion.plan,
    GatherProblem: gather.plan,
    problems.AbsMaxProblem: pool.plan_abs_max,
    problems.ActivationGradientProblem: activation.plan_gradient,
    problems.ActivationProblem: activation.plan,
    problems.AdamWProblem: adamw.plan,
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
    problems.ScatterProblem: scatter.plan,
    problems.SoftmaxGradientProblem: lines.plan_softmax_gradient,
    problems.SoftmaxProblem: lines.plan_softmax,
    problems.StandardizeProblem: norm.plan_standardize,
    problems.WeightGradientProblem: weight_gradient.plan,
}


def _plan_and_announce(planner: Callable[[Any, Any], Kernel], device: CudaDevice, problem: Any) -> Kernel:
    """The method is the names of the kernels that the plan may launch. The tasks are the blocks of the largest."""
    with noting_steps() as steps:
        kernel = planner(device, problem)
    names = dict.fromkeys(step.name for step in steps)
    announce(device, problem, "+".join(names), max(step.blocks for step in steps))
    return kernel


PLANNERS: Planners = {kind: partial(_plan_and_announce, planner) for kind, planner in _PLANNERS.items()}
