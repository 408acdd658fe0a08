"""Users' arrays on the way in and out: which device they are on, and what form kernels get them in."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy import ndarray

from ._backend import FLOAT64, WIDE, Array, Backend, DType, Shape
from ._conv_bn import ConvBN
from ._cpu import CpuBackend
from ._geometry import Layout, format_advice

CPU: Backend = CpuBackend()
_gpus_in_use: dict[int, Backend] = {}

_DLPACK_HOST = (1, 3)  # plain and pinned
_DLPACK_CUDA = (2, 13)  # plain and managed
_NATIVE_FLOATS = {form: dtype for dtype in WIDE for form in (dtype, dtype.newbyteorder())}


def _cuda_backend(index: int) -> Backend:
    if index not in _gpus_in_use:
        from ._cuda import backend_for

        _gpus_in_use[index] = backend_for(index)
    return _gpus_in_use[index]


def _locate(name: str, value: Any) -> Backend | None:
    """The back end of a tensor, or None for a list and the like."""
    if isinstance(value, ndarray):
        # Nobody has a masked array before numpy.ma is imported, which is slow.
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; expected a plain one, such as {name}.filled(0)")
        return CPU
    if not hasattr(value, "__dlpack_device__"):
        return None
    if getattr(value, "requires_grad", False) or not getattr(value, "stop_gradient", True):
        raise TypeError(f"{name} needs gradients, which ndnn does not compute; pass {name}.detach()")
    try:
        kind, index = value.__dlpack_device__()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} is on no DLPack device ({error}); expected the CPU or a CUDA GPU") from None
    if kind in _DLPACK_HOST:
        return CPU
    if kind in _DLPACK_CUDA:
        return _cuda_backend(index)
    raise TypeError(f"{name} is on DLPack device type {int(kind)}; expected the CPU or a CUDA GPU")


def _refuse_complex(name: str, dtype: object) -> None:
    """The usual advice, to convert the type, would drop the imaginary part."""
    if "complex" in str(dtype):
        raise TypeError(
            f"{name} is complex, of type {dtype}; expected real numbers: compute on its real and imaginary parts, "
            "by the recipe under 'Complex data' in docs/porting.md"
        ) from None


def _numbers(name: str, array: Array) -> Array:
    if array.dtype.kind not in "fiub":
        _refuse_complex(name, array.dtype)
        raise TypeError(f"{name} has type {array.dtype}; expected real numbers: convert it with .astype('float32')")
    return array


def _from_list(name: str, value: Any) -> ndarray[Any, Any]:
    """A dense host array of a list, or of whatever else NumPy converts."""
    if value is None:
        raise TypeError(f"{name} is None; expected an array")
    if isinstance(value, ConvBN):
        raise TypeError(f"{name} is a ConvBN; expected an array. Conv.from_conv_bn makes a layer of a ConvBN")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged; expected a regular array ({error})") from None
    if not array.ndim and array.dtype.kind in "OSU":
        raise TypeError(f"{name} is a {type(value).__name__}; expected an array")
    return CPU.dense(_numbers(name, array), array.dtype.newbyteorder("="))


def _from_tensor(backend: Backend, name: str, tensor: Any) -> Array:
    if hasattr(tensor, "resolve_neg"):  # PyTorch may hold a minus sign apart from the data, and DLPack drops it
        tensor = tensor.resolve_neg()
    try:
        return backend.view(tensor)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        kind = getattr(tensor, "dtype", "unknown")
        _refuse_complex(name, kind)
        raise TypeError(
            f"{name}, of type {kind}, cannot be read through DLPack ({error}); "
            "convert it to a plain float16, float32 or float64 tensor"
        ) from None


def adopt(backend: Backend, name: str, value: Any) -> Array:
    """`value` as an array of real numbers on the device of `x`, with whatever strides and type it has."""
    if backend.is_ready(value):
        return value
    if backend.holds(value):
        return _numbers(name, value)
    home = _locate(name, value)
    if home is None:
        return backend.upload(_from_list(name, value))
    if home is not backend:
        raise TypeError(f"{name} is on {home.name}; expected it on {backend.name}, where x is")
    if isinstance(value, ndarray):
        value = np.asarray(value)
    elif not backend.owns(value):
        value = _from_tensor(backend, name, value)
    return _numbers(name, value)


def adopt_anywhere(name: str, value: Any) -> tuple[Backend, Array]:
    backend = _locate(name, value) or CPU
    return backend, adopt(backend, name, value)


def _ready_on(x: Any) -> Backend | None:
    """The back end that can use `x` as it is. Asking those in use is quicker than asking `x` through DLPack."""
    if CPU.is_ready(x):
        return CPU
    for gpu in tuple(_gpus_in_use.values()):  # another thread may add one
        if gpu.is_ready(x):
            return gpu
    return None


def check_input(x: Any) -> tuple[Backend, Array, DType]:
    """The back end that `x` chooses, `x` as an array of it with any strides, and the type to compute on."""
    if backend := _ready_on(x):
        return backend, x, x.dtype
    backend, x = (CPU, x) if type(x) is ndarray else adopt_anywhere("x", x)
    dtype = _NATIVE_FLOATS.get(x.dtype)
    if dtype is None:
        _refuse_complex("x", x.dtype)
        raise TypeError(f"x has type {x.dtype}; expected float16, float32 or float64: use x.astype('float32')")
    return backend, x, dtype


def take_input(x: Any) -> tuple[Backend, Array]:
    """The back end that `x` chooses, and `x` as a dense array."""
    if backend := _ready_on(x):
        return backend, x
    backend, x, dtype = check_input(x)
    return backend, backend.dense(x, dtype)


def check_shape(name: str, array: Array, shape: Shape) -> Array:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}")
    return array


def take_residual(backend: Backend, residual: Any, shape: Shape, dtype: DType) -> Array | None:
    if residual is None:
        return None
    return backend.dense(check_shape("residual", adopt(backend, "residual", residual), shape), dtype)


def take_channels(
    backend: Backend, name: str, value: Any, channels: int, dtype: DType | None = None, x: Layout | None = None
) -> Array:
    """A dense array of one value for each channel: of `dtype`, or else of a float type that loses nothing.

    If the channels are those of `x`, an error says how that was read.
    """
    ready = backend.is_ready(value)
    if not ready:
        value = adopt(backend, name, value)
    if value.shape != (channels,):
        advice = format_advice(x, lambda other: value.shape == (other.channels,)) if x else ""
        raise ValueError(f"{name} has shape {value.shape}; expected ({channels},), one value for each channel{advice}")
    if dtype is None:
        return value if ready else backend.dense(value, _NATIVE_FLOATS.get(value.dtype, FLOAT64))
    return backend.dense(value, dtype)


def host_copy(name: str, value: Any) -> ndarray[Any, Any]:
    """A private NumPy copy of a parameter from any device."""
    backend, array = adopt_anywhere(name, value)
    with np.errstate(all="ignore"):
        return np.array(backend.download(array), dtype=_NATIVE_FLOATS.get(array.dtype, FLOAT64), order="C")


def filled(backend: Backend, shape: Shape, dtype: DType, value: float) -> Array:
    array = backend.empty(shape, dtype)
    with backend.selected():
        array.fill(value)
    return array


def result(
    backend: Backend,
    out: Any,
    shape: Shape,
    dtype: DType,
    inputs: tuple[Array | None, ...] = (),
    elementwise: tuple[Array | None, ...] = (),
) -> Array:
    """The array for a kernel to write: `out` where that is safe, or else a new one. Pass it to `deliver` afterwards.

    `out` may be the very memory of an `elementwise` input, but must not overlap any in another way.
    """
    if out is None:
        return backend.empty(shape, dtype)
    ready = backend.is_ready(out)
    if not ready:
        _check_home(backend, out)
    _check_out(out, shape, dtype)
    if out.size and (ready or backend.is_dense(out)) and not _overlaps(backend, out, inputs, elementwise):
        return out
    return backend.empty(shape, dtype)


def _overlaps(
    backend: Backend, out: Array, inputs: tuple[Array | None, ...], elementwise: tuple[Array | None, ...]
) -> bool:
    start, stop = backend.span(out)
    for at, array in enumerate(inputs + elementwise):
        if array is not None and array.size:
            low, high = backend.span(array)
            if low < stop and start < high and (at < len(inputs) or (low, high) != (start, stop)):
                return True
    return False


def _check_home(backend: Backend, out: Any) -> None:
    home = _locate("out", out)
    if home is None or not home.owns(out):
        raise TypeError(f"out is a {type(out).__name__}; expected a NumPy or CuPy array")
    if home is not backend:
        raise TypeError(f"out is on {home.name}; expected it on {backend.name}, where x is")


def _check_out(out: Array, shape: Shape, dtype: DType) -> None:
    if out.dtype.type is not dtype.type:
        raise TypeError(f"out has type {out.dtype}; expected {dtype}, the type of x")
    check_shape("out", out, shape)
    if isinstance(out, ndarray) and not out.flags.writeable:
        raise ValueError("out is read-only; expected a writable array")


def deliver(backend: Backend, y: Array, out: Any) -> Array:
    if out is None or out is y:
        return y
    with backend.selected():
        out[...] = y
    return out
