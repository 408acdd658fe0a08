"""Fresh interpreters, for tests of what a process does at import, or that limit or measure its memory."""

import multiprocessing
import os
import resource
import subprocess
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
unsanitized = pytest.mark.skipif(SANITIZED, reason="AddressSanitizer holds memory of its own")


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def python(source, **variables):
    """Run a script with no thread or instruction-set settings but `variables`, and give what it printed."""
    inherited = {key: value for key, value in os.environ.items() if not key.endswith(("_NUM_THREADS", "NDNN_ISA"))}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=inherited | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def memory_in_use():
    """This process's address space and its resident memory, in bytes."""
    return [int(pages) * resource.getpagesize() for pages in Path("/proc/self/statm").read_text().split()[:2]]


def cap_memory(headroom):
    """Let the address space grow by so many bytes. Under AddressSanitizer, its max_allocation_size_mb stands in."""
    if not SANITIZED:
        resource.setrlimit(
            resource.RLIMIT_AS, (memory_in_use()[0] + headroom, resource.getrlimit(resource.RLIMIT_AS)[1])
        )
