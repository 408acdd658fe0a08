from collections.abc import Callable
from typing import Any

from .types import Array, DType, Shape

class Replayed:
    def __init__(self, function: Callable[..., Any], is_method: bool, /) -> None: ...
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

def note(
    empty: Callable[[Shape, DType], Array],
    kernel: Callable[..., Any],
    arguments: tuple[Any, ...],
    y: Array,
    paired: bool,
    /,
) -> None: ...
def forget() -> None: ...
def accept_gpu_arrays(array_type: type, /) -> None: ...
