"""ndnn.autograd puts every function that has a gradient on autograd's tape."""

import inspect
import pickle
import weakref
from unittest import mock

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.test_util import check_grads
from autograd.tracer import getval, isbox

import ndnn
import ndnn.autograd as nn
from accuracy import BOUNDS, assert_close
from backends import map_arrays
from cases.grad import main_result
from processes import python
from rounding import always_rounding
from taping import TapedCase, by_path

each_name = pytest.mark.parametrize("name", ndnn.grad.__all__)
CASES_OF_EACH = 12
X, WEIGHT = np.linspace(-1, 1, 48).reshape(2, 2, 4, 3), np.cos(np.arange(16.0)).reshape(2, 2, 2, 2)
ZEROS, ONES = np.zeros(2), np.ones(2)


def arrays_in(result):
    return by_path(dict(zip("ab", result if isinstance(result, tuple) else [result], strict=False)))


@each_name
def test_the_table_has_every_function_with_a_gradient(name):
    assert inspect.signature(getattr(nn, name)) == inspect.signature(getattr(ndnn, name))
    assert pickle.loads(pickle.dumps(getattr(nn, name))) is getattr(nn, name)


@each_name
@pytest.mark.parametrize("by_position", [False, True])
def test_generated_calls_give_the_gradients_by_hand(draw, name, by_position):
    draw.elements = 4000
    for _ in range(CASES_OF_EACH):
        draw.dtype = draw.pick(*BOUNDS)
        case = TapedCase(draw, name)
        paths, results = case.some_paths(draw), []

        def forward(arrays, case=case, results=results):
            results.append(case.call(getattr(nn, name), arrays, by_position))
            return main_result(results[0])

        backward, y = autograd.make_vjp(forward)({path: case.arrays[path] for path in paths})
        assert isinstance(results[0], tuple) == isinstance(case.result, tuple)
        result = (y, *results[0][1:]) if isinstance(case.result, tuple) else y
        for key, expected in arrays_in(case.result).items():  # statistics and indices are plain arrays
            np.testing.assert_array_equal(arrays_in(result)[key], expected, strict=True)
        for path, gradient in backward(case.dy.astype(np.float64)).items():
            case.check_gradient(path, gradient)


@each_name
def test_an_untraced_call_is_the_plain_one(draw, name):
    case = TapedCase(draw, name)
    np.testing.assert_equal(arrays_in(case.call(getattr(nn, name), {}, True)), arrays_in(case.result))


@each_name
def test_the_backward_pass_gets_the_result_and_asks_only_for_what_is_traced(draw, name):
    case = TapedCase(draw, name)
    path = draw.pick(*case.gradients)
    backward, y = autograd.make_vjp(lambda array: main_result(case.call(getattr(nn, name), {path: array}, False)))(
        case.arrays[path]
    )
    with mock.patch.object(ndnn.grad, name, wraps=getattr(ndnn.grad, name)) as gradient:
        assert backward(case.dy).dtype == case.arrays[path].dtype
    options = gradient.call_args.kwargs
    assert options["wrt"] == (path.partition(".")[0],)
    assert main_result(options["result"]) is y
    if {"return_stats", "return_indices"} & inspect.signature(getattr(ndnn, name)).parameters.keys():
        assert len(options["result"]) == 2


def test_numpy_code_between_the_calls_is_differentiated():
    def loss(parameters):
        x, weight, scale = parameters
        hidden = nn.conv(x, weight, padding="same", activation="tanh", residual=x)
        joined = anp.concatenate([hidden, nn.activate(hidden, "silu", residual=x)], axis=1)
        normed, stats = nn.instance_norm(joined, scale=scale, return_stats=True)
        assert type(stats.mean) is np.ndarray
        return anp.mean(nn.avg_pool(normed, 2) ** 3)

    check_grads(loss, modes=["rev"], order=1)((X, WEIGHT, np.arange(4.0)))


def test_the_backward_pass_can_run_again():
    jacobian = autograd.jacobian(nn.softmax)(np.zeros(2))
    np.testing.assert_array_equal(jacobian, [[0.25, -0.25], [-0.25, 0.25]])


def test_one_array_may_be_several_arguments():
    np.testing.assert_array_equal(autograd.grad(lambda x: nn.activate(x, None, residual=x).sum())(ONES), [2, 2])


def test_scalars_and_whole_numbers():
    assert autograd.grad(lambda x: nn.activate(x, "sigmoid"))(0.0) == 0.25
    weight = np.ones((2, 1), np.int32)
    np.testing.assert_array_equal(autograd.grad(lambda w: nn.fc(ONES / 2, w).sum())(weight), [[0.5], [0.5]])


def test_a_float64_loss_leaves_the_gradients_in_float32():
    x, weight = map_arrays(lambda array: array.astype(np.float32), (X, WEIGHT))
    gradient = autograd.grad(lambda weight: anp.mean(nn.conv(x, weight) * np.float64(2)))(weight)
    assert gradient.dtype == np.float32
    assert_close(gradient, autograd.grad(lambda weight: anp.mean(nn.conv(X, weight) * 2))(WEIGHT))


def test_out_is_refused_only_in_a_traced_call():
    out = np.empty(2)
    assert nn.softmax(ONES, out=out) is out
    np.testing.assert_array_equal(autograd.grad(lambda x: nn.softmax(x, out=None)[0])(ONES), [0.25, -0.25])
    with pytest.raises(TypeError, match="out is given in a call that autograd traces"):
        autograd.grad(lambda x: nn.softmax(x, out=out)[0])(ONES)
    with pytest.raises(TypeError, match="out is given in a call that autograd traces"):
        autograd.grad(lambda out: nn.softmax(ONES, out=out)[0])(out)


def test_a_traced_constant_is_refused():
    def block(var):
        unit = ndnn.ConvBN(WEIGHT, scale=ONES, bias=ZEROS, mean=ZEROS, var=var, padding="same")
        return nn.resnet_basic_block_training(X, unit, unit)[0].sum()

    with pytest.raises(TypeError, match=r"conv1\.var is traced, but resnet_basic_block_training has no gradient"):
        autograd.grad(block)(ONES)
    with pytest.raises(TypeError, match="mean is traced, but batch_norm has no gradient"):
        autograd.grad(lambda mean: nn.batch_norm(X, mean, ONES).sum())(ZEROS)
    assert not autograd.grad(lambda mean: nn.batch_norm(X, getval(mean), ONES).sum() + 0 * mean[0])(ZEROS).any()


def test_an_option_that_the_adapter_sets_is_still_checked():
    with pytest.raises(TypeError, match="return_stats is 'no'"):
        autograd.grad(lambda x: nn.layer_norm(x, return_stats="no").sum())(X)


def test_second_derivatives_are_refused():
    def through_dy(factor):
        return autograd.grad(lambda x: nn.softmax(x)[0] * factor)(ONES)[0]

    with pytest.raises(NotImplementedError, match="softmax has no second derivative"):
        autograd.hessian(lambda x: nn.softmax(x)[0])(ONES)
    with pytest.raises(NotImplementedError, match="softmax has no second derivative"):
        autograd.grad(through_dy)(1.0)


def test_a_traced_array_in_a_plain_function_is_named():
    with pytest.raises(TypeError, match=r"weight is traced by autograd.*ndnn\.autograd"):
        autograd.grad(lambda weight: ndnn.conv(X, weight).sum())(WEIGHT)


def test_the_tape_s_arrays_are_freed_with_no_garbage_collection():
    kept = []

    def loss(x):
        hidden = nn.layer_norm(x)
        assert isbox(hidden)
        kept.append(weakref.ref(getval(hidden)))
        return nn.softmax(hidden).sum()

    autograd.grad(loss)(X)
    assert kept[0]() is None


def test_only_the_module_itself_needs_autograd():
    script = """
        import inspect, sys
        sys.modules["autograd"] = None
        from ndnn import *
        import ndnn
        inspect.getmembers(ndnn)
        try:
            ndnn.autograd
        except ImportError as error:
            print(error)
    """
    assert python(script) == "ndnn.autograd needs autograd: install ndnn's autograd extra"


@pytest.mark.parametrize("name", ["fc", "conv", "conv_transpose", "resnet_basic_block_training"])
def test_the_precision_reaches_both_passes(draw, name):
    case = TapedCase(draw, name)
    case.arguments["precision"] = "fast"

    def forward(x):
        return main_result(case.call(getattr(nn, name), {"x": x}, by_position=False))

    with always_rounding(), mock.patch.object(ndnn.grad, name, wraps=getattr(ndnn.grad, name)) as gradient:
        backward, y = autograd.make_vjp(forward)(case.arrays["x"])
        backward(case.dy)
        np.testing.assert_array_equal(y, main_result(getattr(ndnn, name)(**case.arguments)))
    assert gradient.call_args.kwargs["precision"] == "fast"
