"""Plans an activation by itself, and its gradient."""

from __future__ import annotations

from .._core.device import Kernel
from .._core.epilogue import Activation
from .._core.problems import ActivationGradientProblem, ActivationProblem
from .compiled import Cpu, activation, activation_of

_TASK_SIZE = 8192  # elements: a few microseconds of work
_PIECEWISE_LINEAR = Activation.IDENTITY, Activation.RELU, Activation.RELU6, Activation.LEAKY_RELU


def _compiled(
    cpu: Cpu, problem: ActivationProblem | ActivationGradientProblem, from_result: bool
) -> activation.Activate:
    least_tasks = 4 if problem.epilogue.activation in _PIECEWISE_LINEAR else 1  # that repay a second thread
    planned = activation.Plan(
        size=problem.size,
        task_size=_TASK_SIZE,
        storage=problem.dtype.num,
        activation=activation_of(problem.epilogue),
        from_result=from_result,
        threaded=problem.size > least_tasks * _TASK_SIZE,
    )
    return activation.load(cpu, problem.dtype).Activate(planned)


def plan(cpu: Cpu, problem: ActivationProblem) -> Kernel:
    return _compiled(cpu, problem, False).forward


def plan_gradient(cpu: Cpu, problem: ActivationGradientProblem) -> Kernel:
    return _compiled(cpu, problem, problem.from_result).backward
