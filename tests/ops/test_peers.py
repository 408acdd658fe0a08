"""Each operator against PyTorch and Paddle on drawn configurations, apart from the differences in docs/porting.md."""

import importlib
import math

import hypothesis
import numpy as np
import pytest

import ndnn
import reference
from accuracy import assert_close
from backends import map_arrays
from cases import NAMES, drawn
from processes import python

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("cpu")]


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.fixture
def paddle():
    return importlib.import_module("paddle")


def plain_case(draw, name):
    """A float64 case, channels first."""
    draw.dtype = np.float64
    arguments = map_arrays(lambda array: array.astype(np.float64), draw.case(name).arguments)
    for key in arguments.keys() & {"epsilon", "momentum"}:
        arguments[key] = float(np.float32(arguments[key]))  # as Paddle rounds them
    data_format = arguments.pop("data_format", "AnyLayout")
    if data_format != "AnyLayout":
        for key in [key for key in ("x", "residual") if arguments.get(key) is not None]:
            arguments[key] = reference.standard(arguments[key], data_format)[0]
        if not name.startswith("pool"):
            arguments["data_format"] = "NC" + ("", "L", "HW", "DHW")[arguments["x"].ndim - 2]
    return arguments


def assert_agree(ours, theirs):
    ours, theirs = (each if isinstance(each, tuple | list) else [each] for each in (ours, theirs))
    for one, other in zip(ours, theirs, strict=True):
        assert_close(one.astype(np.float64), other.numpy(), bound=1e-10, magnitude=1.0)


def pads(x, kernel, stride, padding, dilation=1):
    return [pad for _, pad in reference.windows(x.shape[2:], kernel, stride, padding, dilation)]


class Peer:
    """The operators that both peers compose in the same way, on their own tensors."""

    def __init__(self, library):
        self.library, self.functional = library, library.nn.functional
        self.tensor = getattr(library, "to_tensor", None) or library.tensor

    def function(self, pattern, x):
        return getattr(self.functional, pattern.format(x.ndim - 2))

    def epilogue(self, y, activation=None, residual=None, **_):
        y = y if residual is None else y + residual
        name, *slope = activation if isinstance(activation, tuple) else [activation]
        return self.activation(y, name, *slope) if name else y

    def activation(self, y, name, *slope):
        return getattr(self.functional, name)(y, *slope)

    def conv(self, x, weight, bias=None, *, stride, padding, dilation, groups, padding_mode="zeros", **rest):
        widths = [(0, 0)] * 2 + pads(x, list(weight.shape[2:]), stride, padding, dilation)
        padded = np.pad(x.numpy(), widths, padding_mode.replace("zeros", "constant"))
        return self.epilogue(
            self.function("conv{}d", x)(self.tensor(padded), weight, bias, stride, 0, dilation, groups), **rest
        )

    def resnet_basic_block(self, x, conv1, conv2, shortcut, *, epsilon, use_global_stats=True, momentum=0.9, **_):
        def run(unit, source, **epilogue):
            output = self.conv(source, **vars(unit) | {"bias": None})
            norm = output, unit.mean, unit.var, unit.scale, unit.bias
            return self.batch_norm(*norm, epsilon=epsilon, momentum=None if use_global_stats else momentum, **epilogue)

        skip = run(shortcut, x) if shortcut else x
        return run(conv2, run(conv1, x, activation="relu"), activation="relu", residual=skip)

    resnet_basic_block_training = resnet_basic_block

    def batch_norm_training(self, x, mean, var, **options):
        return self.batch_norm(x, mean, var, **options), mean, var  # both peers update these in place

    def scale_and_bias(self, channels, scale, bias):
        return (
            self.tensor(np.full(channels, fill)) if each is None else each for each, fill in ((scale, 1.0), (bias, 0.0))
        )


class Torch(Peer):
    def activation(self, y, name, *slope):
        if name == "gelu_tanh":
            return self.functional.gelu(y, approximate="tanh")
        if name == "quick_gelu":
            return y * (1.702 * y).sigmoid()
        if name == "softplus":  # by default it is `y` from 20 on, which float64 can tell
            return self.functional.softplus(y, threshold=40)
        return super().activation(y, name, *slope)

    def activate(self, x, **epilogue):
        return self.epilogue(x, **epilogue)

    def fc(self, x, weight, bias, activation, residual, in_num_col_dims, padding_weights):
        y = self.functional.linear(
            x.flatten(in_num_col_dims or -1), (weight[:-4, :-4] if padding_weights else weight).T
        )
        return self.epilogue(y if bias is None else y + bias.ravel(), activation, residual)

    def affine_channel(self, x, scale, bias, **rest):
        scale, bias = (each[(..., *[None] * (x.ndim - 2))] for each in self.scale_and_bias(x.shape[1], scale, bias))
        return self.epilogue(self.library.addcmul(bias, x, scale), **rest)

    def instance_norm(self, x, scale, bias, epsilon, **rest):
        hypothesis.assume(math.prod(x.shape[2:]) > 1)
        y = self.functional.instance_norm(x, None, None, *self.scale_and_bias(x.shape[1], scale, bias), eps=epsilon)
        return self.epilogue(y, **rest)

    def group_norm(self, x, groups, scale, bias, epsilon, **rest):
        y = self.library.group_norm(x, groups, *self.scale_and_bias(x.shape[1], scale, bias), epsilon)
        return self.epilogue(y, **rest)

    def batch_norm(self, x, mean, var, scale, bias, epsilon, momentum=None, **rest):
        training, count, old = momentum is not None, x.numel() // x.shape[1], var * (momentum or 0)
        hypothesis.assume(count > training)
        y = self.functional.batch_norm(x, mean, var, scale, bias, training, 1 - (momentum or 0), epsilon)
        if training:
            var.copy_(old + (var - old) * (count - 1) / count)  # from the unbiased variance to the biased
        return self.epilogue(y, **rest)

    def window(self, x, kernel_size, stride, padding, dilation):
        before, after = zip(*pads(x, kernel_size, stride or kernel_size, padding, dilation), strict=True)
        hypothesis.assume(before == after and (2 * np.array(before) <= kernel_size).all())  # all that PyTorch takes
        return x, kernel_size, stride or kernel_size, before

    def max_pool(self, x, kernel_size, stride, padding, dilation, ceil_mode, return_indices, **_):
        window = self.window(x, kernel_size, stride, padding, dilation)
        return self.function("max_pool{}d", x)(*window, dilation, ceil_mode, return_indices)

    def avg_pool(self, x, kernel_size, stride, padding, dilation, ceil_mode, exclusive, **_):
        hypothesis.assume(dilation == 1 and (x.ndim < 5 or (np.array(x.shape[2:]) >= kernel_size).all()))
        return self.function("avg_pool{}d", x)(
            *self.window(x, kernel_size, stride, padding, 1), ceil_mode, not exclusive
        )

    def adaptive_max_pool(self, x, output_size, return_indices, **_):
        return self.function("adaptive_max_pool{}d", x)(x, output_size, return_indices)

    def adaptive_avg_pool(self, x, output_size, **_):
        return self.function("adaptive_avg_pool{}d", x)(x, output_size)


class Paddle(Peer):
    def activation(self, y, name, *slope):
        hypothesis.assume(name == "relu")  # PyTorch vouches for the others
        return super().activation(y, name)

    def fc(self, x, weight, bias, activation, residual, in_num_col_dims, padding_weights):
        hypothesis.assume(x.ndim > 1)
        is_fused = activation == "relu" and bias is not None and residual is None
        options = "in_num_col_dims", in_num_col_dims or x.ndim - 1, "activation_type", "relu" if is_fused else ""
        y = self.library._legacy_C_ops.fc(x, weight, bias, *options, "padding_weights", padding_weights)
        return y if is_fused else self.epilogue(y, activation, residual)

    def affine_channel(self, x, scale, bias, **rest):
        scale, bias = self.scale_and_bias(x.shape[1], scale, bias)
        hypothesis.assume(scale.ndim == bias.ndim == 1)
        return self.epilogue(self.library._C_ops.affine_channel(x, scale, bias, "NCHW"), **rest)

    def instance_norm(self, x, scale, bias, epsilon, **rest):
        return self.epilogue(self.library._legacy_C_ops.instance_norm(x, scale, bias, "epsilon", epsilon)[0], **rest)

    def batch_norm(self, x, mean, var, scale, bias, epsilon, momentum=None, **rest):
        stored = momentum is None
        hypothesis.assume(stored or math.prod(x.shape) > x.shape[1])
        options = stored, momentum or 0.0, epsilon, "NCHW", stored, False
        return self.epilogue(self.library._C_ops.batch_norm(x, mean, var, scale, bias, *options)[0], **rest)

    def window(self, x, kernel_size, strides, paddings, ceil_mode, whole):
        """Paddle's kernel, strides and paddings, and whether each axis is padded evenly."""
        rank = x.ndim - 2
        sizes = [reference.per_axis(each, rank) for each in (kernel_size, strides)]
        if whole:
            return *sizes, [0] * rank, True
        paddings = pads(x, *sizes, reference.paddle_pairs(paddings, rank))
        for size, kernel, stride, pad in zip(x.shape[2:], *sizes, paddings, strict=True):
            last_start = -(-(size + sum(pad) - kernel) // stride) * stride - pad[0]
            hypothesis.assume(not ceil_mode or last_start < size)
        return *sizes, np.ravel(paddings).tolist(), all(before == after for before, after in paddings)

    def pool2d(self, x, kernel_size, strides, paddings, ceil_mode, exclusive, pooling_type, **options):
        whole, algorithm = (
            [options.get(key, False) for key in ("global_pooling", "adaptive")],
            options.get("padding_algorithm", "EXPLICIT"),
        )
        padding = paddings if algorithm == "EXPLICIT" else algorithm
        *window, is_even = self.window(x, kernel_size, strides, padding, ceil_mode, any(whole))
        hypothesis.assume(not whole[1] if pooling_type == "max" else is_even or exclusive)
        pool, layout = getattr(self.library._C_ops, f"pool{x.ndim - 2}d"), "NCHW" if x.ndim == 4 else "NCDHW"
        return pool(x, *window, ceil_mode, exclusive, layout, pooling_type, *whole, algorithm)

    pool3d = pool2d

    def max_pool2d_with_index(
        self, x, kernel_size, strides, paddings, dilations, ceil_mode, global_pooling=False, adaptive=False
    ):
        whole = global_pooling or adaptive
        kernel, strides, paddings, is_even = self.window(x, kernel_size, strides, paddings, ceil_mode, whole)
        hypothesis.assume(is_even and dilations == 1)  # this release of Paddle has no dilations
        window = kernel, strides, paddings if whole else paddings[::2]
        return self.library._C_ops.max_pool2d_with_index(x, *window, global_pooling, adaptive, ceil_mode)


def compare(peer, draw, name):
    arguments = plain_case(draw, name)
    ours = getattr(ndnn, name)(**arguments)
    if name == "batch_norm_training":
        ours = ours[0], ours[1].running_mean, ours[1].running_var
    elif "norm" in name or "block" in name:
        ours = ours[0] if isinstance(ours, tuple) else ours
    assert_agree(ours, getattr(peer, name)(**map_arrays(peer.tensor, arguments)))


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(Torch, name)])
@drawn(100, elements=10_000)
def test_pytorch_agrees(device, draw, name, torch):
    compare(Torch(torch), draw, name)


@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(Paddle, name)])
@drawn(100, elements=10_000)
def test_paddle_agrees(device, draw, name, paddle):
    compare(Paddle(paddle), draw, name)


@drawn(60, elements=10_000)
def test_pytorch_agrees_on_attention_and_its_gradients(device, draw, torch):
    arguments = draw.case("attention").arguments
    arrays = [arguments[name].astype(np.float64) for name in ("query", "key", "value")]
    (queries, keys), mask = (len(array.swapaxes(0, -3)) for array in arrays[:2]), arguments["mask"]
    options = {"mask": mask, "causal": arguments["causal"], "scale": arguments["scale"]}
    bias = np.where(np.tri(queries, keys, keys - queries if options["causal"] else keys), 0, -np.inf)
    if mask is not None:
        bias = bias + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *(leaf.swapaxes(-2, -3) for leaf in leaves), torch.tensor(bias), scale=options["scale"], enable_gqa=True
    ).swapaxes(-2, -3)
    y = ndnn.attention(*arrays, **options)
    assert_agree(y, theirs.detach())
    gradients = ndnn.grad.attention(y, *arrays, **options)
    assert_agree(list(vars(gradients).values()), torch.autograd.grad(theirs, leaves, torch.tensor(y)))


@pytest.mark.parametrize("activation", [*reference.ACTIVATIONS, ("leaky_relu", 0.2)], ids=str)
def test_pytorch_has_the_same_activations(activation, torch):
    x = np.linspace(-12, 12, 4801)
    assert_agree(ndnn.activate(x, activation), Torch(torch).activate(torch.tensor(x), activation=activation))


def test_tensors_of_pytorch_and_paddle(draw, torch, paddle):
    x, weight = draw.array((3, 5)), draw.array((4, 5))
    for tensor in (torch.tensor, paddle.to_tensor):
        assert_close(ndnn.fc(tensor(x), tensor(weight).T), reference.fc(x, weight.T))
        assert_close(ndnn.FC(tensor(weight).T)(tensor(x)[1:]), reference.fc(x[1:], weight.T))
    for parameter in (torch.nn.Linear(5, 4).weight.T, paddle.nn.Linear(5, 4).weight):
        with pytest.raises(TypeError, match=r"weight\.detach\(\)"):
            ndnn.fc(x, parameter)
        assert_close(ndnn.fc(x, parameter.detach()), reference.fc(x, parameter.detach().numpy()))
    for wrong in (
        torch.ones(3, 5, dtype=torch.bfloat16),
        torch.ones(3, 5).int(),
        torch.ones(3, 5).to_sparse(),
        torch.ones(3, 5, device="meta"),
    ):
        with pytest.raises(TypeError, match=r"^x\b"):
            ndnn.fc(wrong, weight.T)


@pytest.mark.parametrize("name", NAMES)
@drawn(3)
def test_a_lazy_minus_sign_is_kept(device, draw, name, torch):
    def lazy(array):
        if array.dtype == bool:
            return array
        values = torch.tensor(array.astype(np.float64))
        tensor = torch.complex(torch.zeros_like(values), -values)
        tensor = tensor.to(torch.complex64 if array.dtype == np.float32 else torch.complex128).conj().imag
        assert tensor.is_neg()
        return array if array.dtype == np.float16 else tensor

    case = draw.case(name)
    case.verify(case.function(draw.flag())(**map_arrays(lazy, case.arguments)))


def test_complex_tensors_are_sent_to_the_recipe(torch):
    for x in (torch.tensor([1j]), torch.tensor([1j]).conj()):
        with pytest.raises(TypeError, match=r"x is complex.*porting\.md"):
            ndnn.fc(x, [[1]])


@pytest.mark.parametrize("ndnn_first", [True, False])
@pytest.mark.parametrize(
    ("other", "work"),
    [
        ("torch", "torch.ones(999, 999).exp().sum()"),
        ("sklearn.cluster", "sklearn.cluster.KMeans(2).fit(x[0, 0].cumsum(0))"),
    ],
    ids=["torch", "sklearn"],
)
def test_another_openmp_library_in_the_process(other, work, ndnn_first):
    script = f"""
        import {f"ndnn, {other}" if ndnn_first else f"{other}, ndnn"}, numpy
        x = numpy.ones((8, 16, 128, 128), "f")
        for _ in range(3):
            {work}
            total = ndnn.affine_channel(x, [2] * 16).sum()
        print(total / x.size, ndnn.get_num_threads())
    """
    assert python(script, OMP_NUM_THREADS="2") == "2.0 2"
