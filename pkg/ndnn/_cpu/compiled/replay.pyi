from collections.abc import Callable
from typing import Any

from ..._core.device import Kernel
from ..._core.types import Array, DType, Shape

class Replayed:
    def __init__(self, function: Callable[..., Any], is_method: bool, /) -> None: ...
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

def note(
    empty: Callable[[Shape, DType], Array], kernel: Kernel, arguments: tuple[Any, ...], y: Array, paired: bool, /
) -> None: ...
def forget() -> None: ...
