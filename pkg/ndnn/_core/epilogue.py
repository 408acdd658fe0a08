"""What a kernel does last, before it stores a value: `activation(value + residual)`."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from .options import real
from .types import WIDE, DType

ActivationName: TypeAlias = "str | tuple[str, float] | None"  # as users give it

_LEAST_SLOPE, _LARGEST_SLOPE = 1.2e-38, 3.4e38  # float32's range


class Activation(IntEnum):
    """Users' names for these are in lower case. Each device has their formulas in a file named `activation`."""

    IDENTITY = 0
    RELU = 1
    RELU6 = 2
    LEAKY_RELU = 3
    SIGMOID = 4
    TANH = 5
    SILU = 6
    GELU = 7
    GELU_TANH = 8
    HARDSIGMOID = 9
    HARDSWISH = 10
    ELU = 11
    SOFTPLUS = 12
    MISH = 13
    QUICK_GELU = 14


_MONOTONIC = (
    Activation.RELU,
    Activation.RELU6,
    Activation.LEAKY_RELU,
    Activation.SIGMOID,
    Activation.TANH,
    Activation.HARDSIGMOID,
    Activation.ELU,
    Activation.SOFTPLUS,
)


class _Parameter(NamedTuple):
    name: str
    default: float


_PARAMETERS = {Activation.LEAKY_RELU: _Parameter("slope", 0.01), Activation.ELU: _Parameter("alpha", 1.0)}


class Epilogue(NamedTuple):
    activation: Activation = Activation.IDENTITY
    slope: float = 0.0  # of LEAKY_RELU, or ELU's alpha; never 0 for those

    def is_told_by_result(self, dtype: DType) -> bool:
        """Whether the activation's derivative follows from its result, as stored, so that its input is not needed.

        A float16 result never tells it: rounding can move one onto a corner, and `1 - y` magnifies the rounding.
        """
        return dtype == WIDE[dtype] and self.activation in _MONOTONIC and self.slope >= 0

    @property
    def is_mask(self) -> bool:
        """Whether the derivative is always 0 or 1."""
        return self.activation in (Activation.RELU, Activation.RELU6)


PLAIN, RELU = Epilogue(), Epilogue(Activation.RELU)
NAMED = {each.name.lower(): Epilogue(each) for each in Activation if each is not Activation.IDENTITY}
NAMED |= {each.name.lower(): Epilogue(each, parameter.default) for each, parameter in _PARAMETERS.items()}


def check_activation(activation: Any) -> Epilogue:
    if activation is None:
        return PLAIN
    if isinstance(activation, str) and activation in NAMED:
        return NAMED[activation]
    is_pair = isinstance(activation, tuple | list) and len(activation) == 2 and isinstance(activation[0], str)
    if is_pair and (kind := NAMED.get(activation[0], PLAIN).activation) in _PARAMETERS:
        label = f"activation's {_PARAMETERS[kind].name}"
        slope = real(label, activation[1])
        if not abs(slope) <= _LARGEST_SLOPE:
            raise ValueError(f"{label} is {activation[1]!r}; expected a finite number")
        # Times a slope of 0, minus infinity would be NaN.
        return Epilogue(kind, slope) if abs(slope) >= _LEAST_SLOPE else RELU
    error = ValueError if is_pair or isinstance(activation, str) else TypeError
    names = ", ".join(map(repr, NAMED))
    raise error(f"activation is {activation!r}; expected None, {names}, ('leaky_relu', slope) or ('elu', alpha)")


def activation_name(epilogue: Epilogue) -> ActivationName:
    """What a layer pickles."""
    if epilogue.activation in _PARAMETERS:
        return epilogue.activation.name.lower(), epilogue.slope
    return None if epilogue == PLAIN else epilogue.activation.name.lower()
