"""PyTorch tensors whose values are not at the address that DLPack gives."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import ndnn
from backends import map_arrays


@dataclasses.dataclass
class StandIn:
    """Answers as a PyTorch tensor that holds `array` would, but for what it says of its storage."""

    array: np.ndarray
    address: int = 64
    missing_bytes: int = 0
    is_zero: bool = False

    def __post_init__(self):
        array = self.array
        self.shape, self.__dlpack__, self.__dlpack_device__ = array.shape, array.__dlpack__, array.__dlpack_device__
        self.numel, self.element_size, self.storage_offset = lambda: array.size, lambda: array.itemsize, lambda: 0
        self.stride = lambda: [stride // array.itemsize for stride in array.strides]
        self.resolve_neg, self._is_zerotensor = lambda: self, lambda: self.is_zero

    def new_zeros(self, shape):
        return StandIn(np.zeros(shape))

    def untyped_storage(self):
        return SimpleNamespace(data_ptr=lambda: self.address, nbytes=lambda: self.array.nbytes - self.missing_bytes)


def test_the_storage_is_asked_before_a_tensor_is_read():
    ones = np.ones((2, 2))
    assert (ndnn.fc(StandIn(ones), ones) == 2).all()
    assert ndnn.fc(StandIn(ones[:0], address=0), ones).shape == (0, 2)
    for hollow in (StandIn(ones, address=0), StandIn(ones, missing_bytes=1)):
        with pytest.raises(TypeError, match="weight is a StandIn whose storage"):
            ndnn.fc(ones, hollow)


def test_zeros_with_no_storage_are_not_read():
    assert not ndnn.activate(StandIn(np.ones(3), address=0, is_zero=True), None).any()


def gradient_of_sgn(torch, shape):
    x = torch.ones(shape, requires_grad=True)
    return torch.autograd.grad(torch.sgn(x).sum(), x)[0]


@pytest.mark.peers
def test_the_gradient_of_sgn_is_zeros():
    import torch

    zeros, ones = gradient_of_sgn(torch, (64, 64)), np.ones((64, 64), np.float32)
    assert zeros._is_zerotensor()
    for part in (slice(None), slice(1, None)):
        assert not ndnn.fc(zeros[part], ones).any()
        assert not ndnn.FC(zeros[part].T)(ones).any()
        assert not ndnn.grad.fc(zeros[part], ones[part], ones).weight.any()
    with pytest.raises(TypeError, match="x cannot be read"):
        ndnn.activate(list(zeros), None)


def hollow_tensor(torch, kind, array):
    """Like `array`, and a slice of a larger tensor where that is possible."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.two_tensor import TwoTensor

    larger = torch.from_numpy(np.stack([array, array])).clone()
    if kind in ("freed", "shrunk"):
        tensor = larger[1]
        tensor.untyped_storage().resize_(0 if kind == "freed" else larger.nbytes - 1)
        return tensor
    make = {
        "fake": FakeTensorMode().from_tensor,
        "functional": torch._to_functional_tensor,
        "meta": lambda tensor: tensor.to("meta"),
        "wrapper": lambda tensor: TwoTensor(tensor, tensor),  # made as a DTensor is, but needs no process group
    }
    return make[kind](larger)[1]


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
@pytest.mark.parametrize("kind", ["freed", "shrunk", "fake", "functional", "meta", "wrapper"])
@pytest.mark.parametrize("name", ["conv", "batch_norm", "resnet_basic_block", "grad.fc"])
def test_a_hollow_tensor_is_refused_as_any_argument(draw, name, kind):
    import torch

    case, arrays = draw.case(name), []
    map_arrays(arrays.append, case.arguments)
    for chosen in arrays:
        hollow = hollow_tensor(torch, kind, chosen)
        arguments = map_arrays(lambda array: hollow if array is chosen else array, case.arguments)  # noqa: B023
        for prepared in (False, True):
            with pytest.raises(TypeError, match=r"storage does not hold|no DLPack device"):
                case.function(prepared)(**arguments)
