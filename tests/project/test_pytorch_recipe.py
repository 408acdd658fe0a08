"""The recipe in docs/training.md puts every function that has a gradient on PyTorch's tape."""

import re
from pathlib import Path

import pytest

import ndnn
from accuracy import BOUNDS, assert_close
from cases.grad import main_result
from taping import TapedCase

pytestmark = pytest.mark.peers
PAGE = Path(__file__).parents[2] / "docs" / "training.md"
CASES_OF_EACH = 12


@pytest.fixture(scope="module")
def differentiable():
    recipe = re.search(r"^import dataclasses\n.*?^    return function\n", PAGE.read_text("utf-8"), re.S | re.M)[0]
    exec(recipe, namespace := {"ndnn": ndnn})
    return namespace["differentiable"]


@pytest.mark.parametrize("name", ndnn.grad.__all__)
@pytest.mark.parametrize("by_position", [False, True])
def test_generated_calls_give_the_gradients_by_hand(draw, differentiable, name, by_position):
    import torch

    draw.elements = 4000
    for _ in range(CASES_OF_EACH):
        draw.dtype = draw.pick(*BOUNDS)
        case = TapedCase(draw, name)
        paths = case.some_paths(draw)
        tensors = {path: torch.tensor(case.arrays[path].copy(), requires_grad=path in paths) for path in case.gradients}
        result = case.call(differentiable(name), tensors, by_position)
        assert isinstance(result, tuple) == isinstance(case.result, tuple)
        assert_close(main_result(result).detach().numpy(), main_result(case.result))
        for _ in range(2):  # the second adds to the first in place, so gradients that shared memory would show
            main_result(result).backward(torch.tensor(case.dy), retain_graph=True)
        for path in paths:
            case.check_gradient(path, tensors[path].grad.numpy() / 2)
