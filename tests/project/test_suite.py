"""The suite's own tools leave nothing out, and can fail."""

import inspect

import numpy as np
import pytest

import ndnn
import reference
from cases import GENERATORS, Case

NOT_OPERATORS = {"get_num_threads", "set_num_threads", "pad_weights"}


def public_functions(module, prefix=""):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_functions(value, f"{prefix}{name}.")
        elif callable(value) and not inspect.isclass(value):
            yield prefix + name


def test_every_public_function_has_generated_cases():
    assert set(public_functions(ndnn)) - NOT_OPERATORS == set(GENERATORS)


@pytest.mark.parametrize("activation", ["mish", "", "ReLU", True, ("elu", 1.0)])
def test_the_reference_refuses_an_unknown_activation(activation):
    with pytest.raises(reference.Refused, match="no activation"):
        reference.fc(np.ones(1), np.ones((1, 1)), activation=activation)


def test_only_a_fused_activation_s_result_is_bounded_by_its_input():
    x = np.float32([[[-1000, 1]]])

    def verify(name, error, **arguments):
        case = Case(name, {"x": x, **arguments})
        case.verify((case.expected() + error).astype(np.float32), magnitude=0.0)

    verify("affine_channel", 0.009, scale=[1], activation="tanh")
    for name, error, arguments in [
        ("affine_channel", 0.011, {"scale": [1], "activation": "tanh"}),
        ("affine_channel", 2e-5, {"scale": [1], "activation": "relu"}),
        ("activate", 2e-5, {"activation": "tanh"}),
    ]:
        with pytest.raises(AssertionError, match="an error of"):
            verify(name, error, **arguments)


def test_statistics_keep_their_own_bound_beside_a_fused_activation():
    options = {"scale": [1000], "activation": "tanh", "return_stats": True}
    case = Case("instance_norm", {"x": np.array([[[[0.0, 2.0]]]]), **options})
    y, stats = case.expected()
    case.verify((y + 1e-10, stats))
    stats.mean += 1e-10
    with pytest.raises(AssertionError, match="an error of"):
        case.verify((y, stats))
