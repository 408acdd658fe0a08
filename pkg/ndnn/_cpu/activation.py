"""Plans an activation by itself, and its gradient."""

from __future__ import annotations

from typing import Any

from .._core.device import Kernel
from .._core.epilogue import Activation
from .._core.geometry import ceil_div
from .._core.problems import ActivationGradientProblem, ActivationProblem
from .._core.verbose import announce
from .compiled import Cpu, activation_of, variant
from .machine import THREADED_CYCLES

_TASK_SIZE = 8192  # elements: a few microseconds of work
_PIECEWISE_LINEAR = Activation.IDENTITY, Activation.RELU, Activation.RELU6, Activation.LEAKY_RELU
_LINEAR_CYCLES, _CURVED_CYCLES = 0.35, 1.4  # for each element


def _compiled(cpu: Cpu, problem: ActivationProblem | ActivationGradientProblem, from_result: bool) -> Any:
    element_cycles = _LINEAR_CYCLES if problem.epilogue.activation in _PIECEWISE_LINEAR else _CURVED_CYCLES
    planned = {
        "size": problem.size,
        "task_size": _TASK_SIZE,
        "storage": problem.dtype.num,
        "activation": activation_of(problem.epilogue),
        "from_result": from_result,
        "threaded": problem.size * element_cycles > THREADED_CYCLES,
    }
    announce(cpu, problem, "elementwise", ceil_div(problem.size, _TASK_SIZE))
    return variant("activation", cpu.isa, problem.dtype).Activate(planned)


def plan(cpu: Cpu, problem: ActivationProblem) -> Kernel:
    return _compiled(cpu, problem, False).forward


def plan_gradient(cpu: Cpu, problem: ActivationGradientProblem) -> Kernel:
    return _compiled(cpu, problem, problem.from_result).backward
