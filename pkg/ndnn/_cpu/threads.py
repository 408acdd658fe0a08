"""How many threads CPU kernels use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress

from .._core.options import integer
from .compiled import threads


def _read(*path: str) -> str:
    with open(os.path.join(*path)) as file:
        return file.read()


def cpu_quotas(membership: str = "/proc/self/cgroup", root: str = "/sys/fs/cgroup") -> Iterator[int]:
    """The CPUs allowed by each control group that holds this process, in version 1 or 2."""
    groups = {""}
    with suppress(OSError):
        for line in _read(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                parts = path.strip("/").split("/")
                groups.update("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    for group in groups:
        for files in ([(group, "cpu.max")], [("cpu", group, f"cpu.cfs_{part}_us") for part in ("quota", "period")]):
            with suppress(OSError, ValueError):  # no such group, or its quota is "max"
                quota, period = map(int, " ".join(_read(root, *file) for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def _requested_threads() -> int:
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(first) if first.isdecimal() else 0


_CPUS = threads.cpu_count()
_OPENMP_DEFAULT = min(_requested_threads() or _CPUS, 2**31 - 1)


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
    threads.configure(n, _OPENMP_DEFAULT)


def get_num_threads() -> int:
    """Tell the most threads that a CPU kernel would use if this thread called it now. A small call uses fewer.

    Returns
    -------
    int
        What `set_num_threads` set, or less under a threadpoolctl limit.

    Examples
    --------
    >>> ndnn.get_num_threads() >= 1
    True
    """
    return threads.thread_count()


set_num_threads(min(_requested_threads() or min([_CPUS, *cpu_quotas()]), threads.most_threads))
