"""Every function works on a thread with a small stack."""

import faulthandler
import os
import random
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import backends
import ndnn
from backends import map_arrays
from cases import GENERATORS, Draw
from processes import in_fresh_process, unsanitized

SMALL_STACK = 64 << 10
CASES_OF_EACH = 12


def transposed(array):
    return np.asfortranarray(array) if array.ndim else array


def strided(array):
    return np.repeat(array, 2, axis=-1)[..., ::2] if array.ndim else array


def smallest_stack():
    """Some systems, such as Linux on Arm, allow no stack that small."""
    return max(SMALL_STACK, os.sysconf("SC_THREAD_STACK_MIN"))


def call_everything_on_a_small_stack(backend):
    """The number of calls made. After a crash, the last name on standard error is that of the function."""
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(smallest_stack())
    ndnn.set_num_threads(1)  # so that the small stack does all the work
    calls = 0
    with backends.activated(backend), ThreadPoolExecutor(1) as small:
        small.submit(ndnn.activate, np.ones((1024, 1024), np.float32).T, "relu").result()
        for name in GENERATORS:
            print(name, file=sys.stderr)
            for seed in range(CASES_OF_EACH):
                case = Draw(random.Random(seed), elements=200_000 if seed % 2 else 5000).case(name)
                function = case.function(prepared=seed % 4 < 2)
                arguments = map_arrays((np.asarray, transposed, strided)[seed % 3], case.arguments)
                small.submit(function, **arguments).result()
                calls += 1
    return calls


@unsanitized
def test_every_function_runs_on_a_small_stack(cpu):
    assert in_fresh_process(call_everything_on_a_small_stack, cpu.name) == CASES_OF_EACH * len(GENERATORS)
