"""What holds for every planner of the CPU."""

import re

import numpy as np
import pytest

from ndnn._core.arrays import CPU
from ndnn._core.epilogue import RELU
from ndnn._core.types import FLOAT32
from ndnn._cpu.compiled import activation_of, variant
from ndnn._cpu.planners import PLANNERS
from processes import python

EVERY_KIND_OF_PROBLEM = """
    import sys
    import numpy as np
    import ndnn
    from ndnn._core.arrays import CPU
    from ndnn._core.conversion import ConversionProblem
    from ndnn._core.device import make_kernel
    from ndnn._core.problems import AbsMaxProblem, FoldNormProblem

    sys.stderr = sys.stdout
    x, weight, ones = np.ones((2, 4, 8, 8), "f4"), np.ones((4, 4, 3, 3), "f4"), np.ones(4, "f4")
    calls = [
        ("activate", ["gelu"], {}),
        ("affine_channel", [ones], {}),
        ("attention", [x, x], {}),
        ("conv", [weight, ones], {"padding": 1, "padding_mode": "reflect"}),
        ("instance_norm", [], {}),
        ("layer_norm", [], {}),
        ("max_pool", [2], {}),
        ("resize", [11], {}),
        ("softmax", [], {}),
    ]
    for round in "first", "second":
        print(round)
        ndnn.fc(ones[None], np.ones((4, 3), "f4"))
        ndnn.adamw_step(ones.copy(), ones, 0 * ones, 0 * ones, step=1, rate=0.1)
        ndnn.conv_transpose(x[..., :1, :1], np.ones((4, 1, 30, 30), "f4"))
        for name, arguments, options in calls:
            y = getattr(ndnn, name)(x, *arguments, **options)
            getattr(ndnn.grad, name)(y, x, *arguments, **options)
        if round == "first":
            make_kernel(CPU, AbsMaxProblem(dtype=x.dtype, size=x.size))
            make_kernel(CPU, ConversionProblem(dtype=x.dtype, target_dtype=np.dtype("f2"), size=x.size))
            make_kernel(CPU, FoldNormProblem(dtype=x.dtype, channels=4))
"""


@pytest.fixture(scope="module")
def announced():
    """What the first round of calls printed, and the second."""
    first, second = python(EVERY_KIND_OF_PROBLEM, NDNN_VERBOSE="1").split("second")
    return first, second


@pytest.mark.parametrize("kind", sorted({kind.__name__ for kind in PLANNERS}))
def test_each_kind_of_problem_announces_its_plan(announced, kind):
    operators = re.findall(r"^ndnn: (\w+) .* on cpu: \w.*, [1-9]\d* tasks?$", announced[0], re.MULTILINE)
    assert kind.removesuffix("Problem").lower() in {operator.replace("_", "") for operator in operators}


def test_a_plan_is_announced_only_when_it_is_new(announced):
    assert announced[1] == ""


def test_plans_are_silent_by_default():
    assert python(EVERY_KIND_OF_PROBLEM, NDNN_VERBOSE="").split() == ["first", "second"]


def test_a_plan_that_lacks_a_field_is_refused():
    """So a misspelt key cannot go unseen, though plans are plain dicts."""
    activate = variant("activation", CPU.isa, FLOAT32).Activate
    plan = {"size": 3, "task_size": 8, "storage": FLOAT32.num, "activation": activation_of(RELU)}
    plan |= {"from_result": False, "threaded": False}
    x = np.array([-1, 0, 2], FLOAT32)
    activate(plan).forward(x, None, x)
    assert x.tolist() == [0, 0, 2]
    for field in plan:
        with pytest.raises(ValueError, match=field):
            activate({key: value for key, value in plan.items() if key != field})
