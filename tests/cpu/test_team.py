"""What the thread team needs of its process, and what it leaves alone: memory, process slots, CPUs and signals."""

import os
import signal
import sys
import textwrap

import pytest

from ndnn._cpu import threads as settings
from ndnn._cpu.compiled import threads as team
from processes import linux_only, python, unsanitized

pytestmark = [linux_only, pytest.mark.skipif(not team.has_openmp, reason="built without OpenMP")]
two_cpus = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")

PRELUDE = """
import os, resource, signal, threading, time
import numpy, ndnn

x = numpy.ones((8, 16, 128, 128), "f")
y = numpy.empty_like(x)

def large_call(threads):
    ndnn.set_num_threads(threads)
    y.fill(0)
    ndnn.affine_channel(x, [2] * 16, out=y)
    assert y.min() == y.max() == 2

def members(least=0):
    '''The ids of all threads but this and the main one, once there are so many.'''
    while True:
        found = set(map(int, os.listdir("/proc/self/task"))) - {os.getpid(), threading.get_native_id()}
        if len(found) >= least:
            return found
        time.sleep(0.01)

def is_asleep(thread):
    with open(f"/proc/self/task/{thread}/stat") as file:
        return file.read().split()[2] == "S"

def team_cpus(least):
    '''The CPUs of each member, once none is in the midst of leaving a caller's.'''
    while not all(map(is_asleep, members(least))):
        time.sleep(0.01)
    return [os.sched_getaffinity(thread) for thread in members()]

def cap_memory(megabytes):
    with open("/proc/self/statm") as file:
        in_use = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (megabytes << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))

def in_child(function, *arguments):
    if not (child := os.fork()):
        signal.alarm(300)
        function(*arguments)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, arguments

large_call(1)  # loads the code
"""


def run(script, **variables):
    return python(PRELUDE + textwrap.dedent(script), OPENBLAS_NUM_THREADS="1", **variables)


@unsanitized
@pytest.mark.parametrize("first_size", [1, 3], ids=["new team", "growing team"])
@pytest.mark.parametrize("variables", [{}, {"OMP_STACKSIZE": "40M"}, {"OMP_PROC_BIND": "spread"}], ids=str)
def test_the_team_makes_do_with_little_address_space(first_size, variables):
    script = f"""
        def call_within(megabytes):
            large_call({first_size})
            cap_memory(megabytes)
            large_call(8)
            time.sleep(0.02)  # time for a failed start to end the process
            large_call(8)

        for megabytes in [4, 12, 30, 50, 70, 90, 110, 140, 180]:
            in_child(call_within, megabytes)
    """
    run(script, **variables)


@unsanitized
def test_a_team_that_had_no_room_grows_when_it_is_asked_again():
    script = """
        usual = resource.getrlimit(resource.RLIMIT_AS)
        cap_memory(30)
        large_call(8)
        print(ndnn.get_num_threads() == len(members()) + 1 < 8)
        resource.setrlimit(resource.RLIMIT_AS, usual)
        large_call(8)
        print(ndnn.get_num_threads(), len(members(7)) + 1)
    """
    assert run(script, OMP_STACKSIZE="8M").split() == ["True", "8", "8"]


LIMIT_PROCESSES = """
        def limit_processes(count):
            if os.getuid() == 0:
                os.setuid(65534)  # the limit does not bind root
            resource.setrlimit(resource.RLIMIT_NPROC, (count, count))
"""


def can_limit_processes():
    """Some sandboxes ignore the limit, and some have no user but root."""
    script = f"""{LIMIT_PROCESSES}
        try:
            limit_processes(1)
            threading.Thread().start()
        except (OSError, RuntimeError) as error:
            print(type(error).__name__)
    """
    return run(script) == "RuntimeError"


@unsanitized
def test_the_team_makes_do_with_few_processes():
    if not can_limit_processes():
        pytest.skip("this system cannot limit the number of processes")
    script = f"""{LIMIT_PROCESSES}
        def call_within(processes):
            limit_processes(processes)
            for threads in (3, 16, 16):
                large_call(threads)
                time.sleep(0.02)  # time for a failed start to end the process
            assert ndnn.get_num_threads() <= processes

        for processes in range(1, 12):
            in_child(call_within, processes)
    """
    run(script)


@unsanitized
def test_workers_that_share_a_limit_on_processes_can_begin_together():
    if not can_limit_processes():
        pytest.skip("this system cannot limit the number of processes")
    script = f"""{LIMIT_PROCESSES}
        import multiprocessing

        def work(together):
            limit_processes(20)
            together.wait()
            large_call(8)
            time.sleep(0.02)  # keeps its threads while the others start theirs

        context = multiprocessing.get_context("fork")
        for _ in range(10):
            together = context.Barrier(6)
            workers = [context.Process(target=work, args=[together], daemon=True) for _ in range(6)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
                assert worker.exitcode == 0
    """
    run(script)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("", 0), ("300", 300 << 10), ("70000B", 70_000), (" 16 m ", 16 << 20), ("1G", 1 << 30), ("much", 0), ("-1", 0)],
)
def test_the_size_of_openmps_stacks_is_read(monkeypatch, text, expected):
    monkeypatch.setenv("OMP_STACKSIZE", text)
    assert settings._stack_bytes("OMP_STACKSIZE") == expected


@two_cpus
@pytest.mark.parametrize("start", ["on_thread(pinned_call)", "pinned_call()", "on_thread(in_child, pinned_call)"])
def test_a_pinned_caller_does_not_pin_the_team(start):
    script = f"""
        cpus = os.sched_getaffinity(0)

        def pinned_call():
            os.sched_setaffinity(0, [min(cpus)])
            large_call(2)
            large_call(3)
            print(team_cpus(2) == [cpus, cpus], os.sched_getaffinity(0) == {{min(cpus)}}, flush=True)

        def on_thread(function, *arguments):
            thread = threading.Thread(target=function, args=arguments)
            thread.start()
            thread.join()

        {start}
    """
    assert run(script) == "True True"


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 3, reason="needs three CPUs")
def test_a_process_that_narrows_its_cpus_and_its_threads_keeps_the_team_there():
    script = """
        cpus = set(sorted(os.sched_getaffinity(0))[:2])
        os.sched_setaffinity(0, cpus)
        large_call(2)
        print(team_cpus(1) == [cpus])
    """
    assert run(script) == "True"


def test_the_team_takes_no_signals():
    script = """
        large_call(2)
        large_call(4)
        team_cpus(3)
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])  # the caller's own mask is as it was
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGALRM, signal.SIGRTMIN):
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
            os.kill(os.getpid(), number)
            time.sleep(0.02)  # time for another thread to take it
            assert signal.sigwait([number]) == number
    """
    run(script)


def test_the_team_leaves_the_signals_of_faults_unblocked():
    """Otherwise a fault on its threads would bypass faulthandler, sanitizers and crash reporters."""
    script = """
        large_call(3)
        team_cpus(2)
        for thread in members():
            with open(f"/proc/self/task/{thread}/status") as file:
                print(*[line.split()[1] for line in file if line.startswith("SigBlk")])
    """
    masks = [int(mask, 16) for mask in run(script).split()]
    faults = sum(1 << number - 1 for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE))
    assert [mask & faults for mask in masks] == [0, 0]
