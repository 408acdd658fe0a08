"""Users' arrays on the way in and out: which device they are on, and what form kernels get them in."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy import ndarray

from .._cpu.device import CpuDevice
from . import replay
from .conv_bn import ConvBN
from .device import Device
from .geometry import Layout, format_advice
from .types import FLOAT32, FLOAT64, IMAGE_INTEGERS, WIDE, Array, DType, Shape

CPU: Device = CpuDevice()
_gpus_in_use: dict[int, Device] = {}

_DLPACK_HOST = (1, 3)  # plain and pinned
_DLPACK_CUDA = (2, 13)  # plain and managed
_NATIVE_FLOATS = {form: dtype for dtype in WIDE for form in (dtype, dtype.newbyteorder())}
_NATIVE_POOLED = _NATIVE_FLOATS | {form: dtype for dtype in IMAGE_INTEGERS for form in (dtype, dtype.newbyteorder())}


def _cuda_device(index: int) -> Device:
    if index not in _gpus_in_use:
        import cupy

        from .._cuda import device_at

        _gpus_in_use[index] = device_at(index)
        replay.accept_gpu_arrays(cupy.ndarray)
    return _gpus_in_use[index]


def _locate(name: str, value: Any) -> Device | None:
    """The device of a tensor, or None for a list and the like."""
    if isinstance(value, ndarray):
        # Nobody has a masked array before numpy.ma is imported, which is slow.
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; expected a plain one, such as {name}.filled(0)")
        return CPU
    if not hasattr(value, "__dlpack_device__"):
        return None
    if getattr(value, "requires_grad", False) or not getattr(value, "stop_gradient", True):
        raise TypeError(f"{name} needs gradients, which ndnn does not record; pass {name}.detach()")
    try:
        kind, index = value.__dlpack_device__()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is on no DLPack device ({error}); expected the CPU or a CUDA GPU") from None
    if kind in _DLPACK_HOST:
        return CPU
    if kind in _DLPACK_CUDA:
        return _cuda_device(index)
    raise TypeError(f"{name} is on DLPack device type {int(kind)}; expected the CPU or a CUDA GPU")


def _refuse_complex(name: str, dtype: object) -> None:
    """The usual advice, to convert the type, would drop the imaginary part."""
    if "complex" in str(dtype):
        raise TypeError(
            f"{name} is complex, of type {dtype}; expected real numbers: compute on its real and imaginary parts, "
            "by the recipe under 'Complex data' in docs/porting.md"
        ) from None


def _is_bfloat16(name: str, dtype: object, widens: bool) -> bool:
    """It goes by the type's name, so that no library that defines one is imported."""
    if not str(dtype).endswith("bfloat16"):
        return False
    if not widens:
        raise TypeError(
            f"{name} has type {dtype}; expected it converted to float32, as only constant weights are widened"
        )
    return True


def _numbers(device: Device, name: str, array: Array, widens: bool) -> Array:
    if array.dtype.kind in "fiub":
        return array
    if _is_bfloat16(name, array.dtype, widens):
        with device.selected():
            return array.astype(FLOAT32)  # in the same order, so that a transposed weight stays one
    _refuse_complex(name, array.dtype)
    raise TypeError(f"{name} has type {array.dtype}; expected real numbers: convert it with .astype('float32')")


def _from_list(name: str, value: Any, widens: bool) -> ndarray[Any, Any]:
    """A dense host array of a list, or of whatever else NumPy converts."""
    if value is None:
        raise TypeError(f"{name} is None; expected an array")
    if isinstance(value, ConvBN):
        raise TypeError(f"{name} is a ConvBN; expected an array. Conv.from_conv_bn makes a layer of a ConvBN")
    if type(value).__module__.startswith("autograd."):  # NumPy would trace each element, and only then fail
        raise TypeError(f"{name} is traced by autograd; expected a plain array, or a call of ndnn.autograd's function")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; expected a regular array ({error})") from None
    except RuntimeError as error:  # from a tensor in the list
        raise TypeError(f"{name} cannot be read as an array ({error}); expected numbers or plain tensors") from None
    if not array.ndim and array.dtype.kind in "OSU":
        raise TypeError(f"{name} is a {type(value).__name__}; expected an array")
    array = _numbers(CPU, name, array, widens)
    return CPU.dense(array, array.dtype.newbyteorder("="))


def _is_in_its_storage(tensor: Any) -> bool:
    """Whether the storage of a PyTorch tensor has memory for all its elements."""
    if not tensor.numel():
        return True
    try:
        storage = tensor.untyped_storage()
        steps = [(length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        needed_bytes = (tensor.storage_offset() + sum(steps) + 1) * tensor.element_size()
        return storage.data_ptr() != 0 and storage.nbytes() >= needed_bytes
    except RuntimeError:
        return False


def _plain_pytorch_tensor(name: str, tensor: Any) -> Any:
    """PyTorch exports an address through DLPack even if the tensor's values are not there."""
    if tensor._is_zerotensor():  # zeros with no memory, such as the gradient of torch.sgn
        tensor = tensor.new_zeros(tensor.shape)
    if not _is_in_its_storage(tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__} whose storage does not hold its elements, as with a distributed, "
            "fake, sparse or freed tensor; expected a plain one, such as a DTensor's full_tensor()"
        )
    return tensor.resolve_neg()  # a minus sign may be held apart from the data


def _from_tensor(device: Device, name: str, tensor: Any, widens: bool) -> Array:
    is_pytorch, kind = hasattr(tensor, "untyped_storage"), getattr(tensor, "dtype", "unknown")
    if is_pytorch:
        tensor = _plain_pytorch_tensor(name, tensor)
    is_bfloat16 = _is_bfloat16(name, kind, widens)
    try:
        if is_bfloat16:  # NumPy cannot read it, so its own library widens it
            tensor = tensor.float() if is_pytorch else tensor.astype("float32")
        return device.view(tensor)
    except (AttributeError, BufferError, RuntimeError, TypeError, ValueError) as error:
        _refuse_complex(name, kind)
        raise TypeError(
            f"{name}, of type {kind}, cannot be read through DLPack ({error}); "
            "convert it to a plain float16, float32 or float64 tensor"
        ) from None


def adopt(device: Device, name: str, value: Any, widens: bool = True, first: str = "x") -> Array:
    """`value` as an array of real numbers on the device of the `first` argument, with any strides and type.

    bfloat16 becomes float32 if it `widens`. Otherwise it is refused, as for an array whose type is that of a result.
    """
    if device.is_ready(value):
        return value
    if device.holds(value):
        return _numbers(device, name, value, widens)
    home = _locate(name, value)
    if home is None:
        return device.upload(_from_list(name, value, widens))
    if home is not device:
        raise TypeError(f"{name} is on {home.name}; expected it on {device.name}, where {first} is")
    if isinstance(value, ndarray):
        value = np.asarray(value)
    elif not device.owns(value):
        value = _from_tensor(device, name, value, widens)
    return _numbers(device, name, value, widens)


def adopt_anywhere(name: str, value: Any, widens: bool = True) -> tuple[Device, Array]:
    device = _locate(name, value) or CPU
    return device, adopt(device, name, value, widens)


def _ready_on(x: Any) -> Device | None:
    """The device that can use `x` as it is. Asking those in use is quicker than asking `x` through DLPack."""
    for device in (CPU, *_gpus_in_use.values()):  # a copy, as another thread may add one
        if device.is_ready(x):
            return device
    return None


def check_input(x: Any, integers: bool = False) -> tuple[Device, Array, DType]:
    """The device that `x` chooses, `x` as an array of it with any strides, and the type to compute on.

    With `integers`, that may be one of IMAGE_INTEGERS.
    """
    if device := _ready_on(x):
        return device, x, x.dtype
    device, x = (CPU, x) if CPU.holds(x) else adopt_anywhere("x", x, widens=False)
    dtype = (_NATIVE_POOLED if integers else _NATIVE_FLOATS).get(x.dtype)
    if dtype is None:
        _refuse_complex("x", x.dtype)
        others = "bool, an integer of 8 or 16 bits, " * integers
        raise TypeError(f"x has type {x.dtype}; expected {others}float16, float32 or float64: use x.astype('float32')")
    return device, x, dtype


def take_input(x: Any) -> tuple[Device, Array]:
    """The device that `x` chooses, and `x` as a dense array."""
    device, x, dtype = check_input(x)
    return device, device.dense(x, dtype)


def take_input_and_out(x: Any, out: Any) -> tuple[Device, Array, Any]:
    """As `take_input`, for a kernel that can work in place: a copy that `x` needs stands in for a missing `out`."""
    device, x, dtype = check_input(x)
    dense = device.dense(x, dtype)
    return device, dense, dense if out is None and dense is not x else out


def check_shape(name: str, array: Array, shape: Shape) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")
    return array


def take_residual(device: Device, residual: Any, shape: Shape, dtype: DType) -> Array | None:
    if residual is None:
        return None
    return device.dense(check_shape("residual", adopt(device, "residual", residual), shape), dtype)


def _lossless_type(array: Array) -> DType:
    return _NATIVE_FLOATS.get(array.dtype, FLOAT64)


def lossless(device: Device, array: Array) -> Array:
    """A dense array of a float type that loses nothing."""
    return device.dense(array, _lossless_type(array))


def take_channels(
    device: Device, name: str, value: Any, channels: int, dtype: DType | None = None, x: Layout | None = None
) -> Array:
    """A dense array of one value for each channel: of `dtype`, or else of a float type that loses nothing.

    If the channels are those of `x`, an error says how that was read.
    """
    ready = device.is_ready(value)
    if not ready:
        value = adopt(device, name, value)
    if value.shape != (channels,):
        advice = format_advice(x, lambda other: value.shape == (other.channels,)) if x else ""
        raise ValueError(f"{name} has shape {value.shape}; expected ({channels},), one value for each channel{advice}")
    if dtype is None:
        return value if ready else lossless(device, value)
    return device.dense(value, dtype)


def host_copy(name: str, value: Any) -> ndarray[Any, Any]:
    """A private NumPy copy of a parameter from any device."""
    device, array = adopt_anywhere(name, value)
    with np.errstate(all="ignore"):
        return np.array(device.download(array), dtype=_lossless_type(array), order="C")


def filled(device: Device, shape: Shape, dtype: DType, value: float) -> Array:
    array = device.empty(shape, dtype)
    with device.selected():
        array.fill(value)
    return array


def result(
    device: Device,
    out: Any,
    shape: Shape,
    dtype: DType,
    inputs: tuple[Array | None, ...] = (),
    elementwise: tuple[Array | None, ...] = (),
    first: str = "x",
) -> Array:
    """The array for a kernel to write: `out` where that is safe, or else a new one. `deliver` takes it from there.

    `out` may be the very memory of an `elementwise` input, but must not overlap any in another way. It must be on
    the device of the `first` argument.
    """
    if out is None:
        return device.empty(shape, dtype)
    ready = device.is_ready(out)
    if not ready:
        _check_home(device, out, first)
    _check_out(out, shape, dtype)
    if out.size and (ready or device.is_dense(out)) and not _overlaps(device, out, inputs, elementwise):
        return out
    return device.empty(shape, dtype)


def _overlaps(
    device: Device, out: Array, inputs: tuple[Array | None, ...], elementwise: tuple[Array | None, ...]
) -> bool:
    start, stop = device.span(out)
    for at, array in enumerate(inputs + elementwise):
        if array is not None and array.size:
            low, high = device.span(array)
            if low < stop and start < high:
                is_in_place = at >= len(inputs) and (low, high) == (start, stop)
                if not is_in_place:
                    return True
    return False


def _check_home(device: Device, out: Any, first: str) -> None:
    home = _locate("out", out)
    if home is None or not home.owns(out):
        raise TypeError(f"out is a {type(out).__name__}; expected a NumPy or CuPy array")
    if home is not device:
        raise TypeError(f"out is on {home.name}; expected it on {device.name}, where {first} is")


def _check_out(out: Array, shape: Shape, dtype: DType) -> None:
    if out.dtype.type is not dtype.type:
        raise TypeError(f"out has type {out.dtype}; expected {dtype}, the type of the result")
    check_shape("out", out, shape)
    if isinstance(out, ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; expected a writable array")


def deliver(device: Device, y: Array, out: Any) -> Array:
    """What to return, once a kernel has written the `y` that `result` gave."""
    if out is None or out is y:
        return y
    device.copy(y, out)
    return out
