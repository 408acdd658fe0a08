"""How many threads CPU kernels use."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from .._core.options import integer
from .compiled import threads

_LARGEST_C_INT = 2**31 - 1


def _read(*path: str) -> str:
    with open(os.path.join(*path)) as file:
        return file.read()


def _control_groups(membership: str) -> set[str]:
    """The paths of those that can limit this process's CPU time: its own, and all above them."""
    groups = {""}
    with suppress(OSError):
        for line in _read(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                parts = path.strip("/").split("/")
                groups.update("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    return groups


def cpu_quotas(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> Iterator[int]:
    """The CPUs allowed by each control group that holds this process, in version 1 or 2."""
    for group in _control_groups(membership):
        version_1 = [("cpu", group, "cpu.cfs_quota_us"), ("cpu", group, "cpu.cfs_period_us")]
        version_2 = [(group, "cpu.max")]
        for files in (version_1, version_2):
            with suppress(OSError, ValueError):  # no such group, or its quota is "max"
                text = " ".join(_read(root, *file) for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _requested_threads() -> int:
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(first) if first.isdecimal() else 0


def _stack_bytes(variable: str) -> int:
    """The size that one of OpenMP's variables gives, such as "16M", or else 0. A bare number is in kilobytes."""
    text = os.environ.get(variable, "").strip().upper()
    number = text.rstrip("BKMG")
    unit = text[len(number) :][:1] or "K"
    if not number.strip().isdecimal():
        return 0
    return min(int(number) * 1024 ** "BKMG".index(unit), sys.maxsize)


def _configure() -> None:
    requested, cpus = _requested_threads(), threads.cpu_count()
    stack_bytes = max(map(_stack_bytes, ("OMP_STACKSIZE", "GOMP_STACKSIZE", "KMP_STACKSIZE")))
    threads.describe_openmp(min(requested or cpus, _LARGEST_C_INT), stack_bytes)
    default = requested or min([cpus, *cpu_quotas()])
    set_num_threads(min(default, threads.most_threads))


def set_num_threads(n: int) -> None:
    """Set how many threads CPU kernels use, for the whole process. Results do not depend on it.

    The default is ``OMP_NUM_THREADS``, or else the CPUs that affinity and container quotas allow.

    Parameters
    ----------
    n : int
        From 1 to 1024.

    Examples
    --------
    >>> before = ndnn.get_num_threads()
    >>> ndnn.set_num_threads(1)
    >>> ndnn.get_num_threads()
    1
    >>> ndnn.set_num_threads(before)
    """
    n = integer("n", n)
    if not 1 <= n <= threads.most_threads:
        raise ValueError(f"n is {n}; expected 1 to {threads.most_threads} threads")
    threads.set_thread_count(n)


def get_num_threads() -> int:
    """Tell the most threads that a CPU kernel would use if this thread called it now. A small call uses fewer.

    Returns
    -------
    int
        What `set_num_threads` set, or less under a threadpoolctl limit or if the system had no room for so many.

    Examples
    --------
    >>> ndnn.get_num_threads() >= 1
    True
    """
    return threads.thread_count()


_configure()
