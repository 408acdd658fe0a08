"""The bound on the memory of cached plans.

Most plans take a few kilobytes, but the tables of a long filter take megabytes. So each new plan is measured. Once
they add up to the bound, all are forgotten, and those that are still in use are made again.
"""

from __future__ import annotations

import gc
import sys
from types import FunctionType, ModuleType
from typing import TypeVar

from numpy import ndarray

from .options import forget_plans

MOST_PLAN_BYTES = 64 << 20

Plan = TypeVar("Plan")

_planned_bytes = 0  # since plans were last forgotten


def _held_by(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]  # but not its globals
    if isinstance(value, ndarray):
        return [value.base]
    return gc.get_referents(value)


def bytes_of(plan: object) -> int:
    """The size of `plan` and of all that it holds, but for modules and classes.

    This sees what the garbage collector does, so a compiled plan must keep its tables as arrays, not as memoryviews.
    """
    total, seen, waiting = 0, set(), [plan]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, (type, ModuleType)):
            seen.add(id(value))
            total += sys.getsizeof(value)
            waiting += _held_by(value)
    return total


def counted(plan: Plan) -> Plan:
    """Count a new plan towards the bound. It stays whatever its size, so a loop with one huge plan makes it once.

    `make_kernel` does this. A planner need do it only for a table that it caches, or a part that it plans later.
    """
    global _planned_bytes
    if _planned_bytes > MOST_PLAN_BYTES:
        _planned_bytes = 0
        forget_plans()
    _planned_bytes += bytes_of(plan)
    return plan
