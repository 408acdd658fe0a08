"""The base of the records that functions return."""

from dataclasses import FrozenInstanceError, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, eq_default=False)
    class Record: ...

else:

    class Record:
        """Subclasses are frozen dataclasses. They share these methods, as generating their own slows the import."""

        def __init_subclass__(cls) -> None:
            dataclass(cls, init=False, repr=False, eq=False)

        def __init__(self, *values: Any, **named: Any) -> None:
            vars(self).update(zip(self.__dataclass_fields__, values, strict=False), **named)

        def __repr__(self) -> str:
            fields = (f"{name}={getattr(self, name)!r}" for name in self.__dataclass_fields__)
            return f"{type(self).__name__}({', '.join(fields)})"

        def __setattr__(self, name: str, value: Any = None) -> None:
            raise FrozenInstanceError(f"cannot change field {name!r}")

        __delattr__ = __setattr__
