"""With NDNN_VERBOSE=1, each new plan is described on standard error."""

from __future__ import annotations

import os
import sys
from typing import Any

IS_ON = os.environ.get("NDNN_VERBOSE", "").strip() not in ("", "0")


def announce(device: Any, problem: Any, method: str, tasks: int) -> None:
    """A planner calls this once for each plan. On a GPU, a task is a block of threads."""
    if IS_ON:
        print(f"ndnn: {problem} on {device.name}: {method}, {tasks} tasks", file=sys.stderr)
