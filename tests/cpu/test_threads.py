"""Calls from many threads and after a fork, and how many threads a call uses."""

import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import ndnn
from backends import map_arrays
from cases import LAYERS, NAMES, Case, drawn, each_call
from ndnn._cpu.compiled import threads as team
from ndnn._cpu.threads import cpu_quotas
from processes import linux_only, python

with_openmp = pytest.mark.skipif(not team.has_openmp, reason="built without OpenMP")


def bits(result):
    found = []
    map_arrays(lambda array: found.append(array.tobytes()), result)
    return found


@pytest.mark.usefixtures("cpu")
@each_call
@drawn(6, elements=400_000)
def test_bits_do_not_depend_on_the_number_of_threads(device, draw, name, set_threads):
    case, prepared, results = draw.case(name), draw.flag(), []
    x = case.arguments[case.first]
    if draw.flag():
        x.flat[x.size // 2] = 1e4  # may send one tile down another path
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        if threads == 3:  # leaves NaN in the scratch memory that the next call gets
            case.function(prepared)(**case.arguments | {case.first: np.full_like(x, np.nan)})
        results.append(bits(case.function(prepared)(**case.arguments)))
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("name", LAYERS)
def test_eight_threads_share_a_new_layer(cpu, draw, name):
    units = [draw.unit(32, 32, (3, 3), padding=1) for _ in "12"]
    arguments = {
        "fc": {"weight": draw.array((32, 200), 0.2)},
        "conv": {"weight": units[0].weight},
        "conv_transpose": {"weight": units[0].weight, "stride": 2},
        "resnet_basic_block": {"conv1": units[0], "conv2": units[1]},
    }[name]
    layer, start = LAYERS[name](**arguments), threading.Barrier(8)
    inputs = [draw.array((1, 32, 3 + 4 * index, 32), dtype=(np.float32, np.float64)[index % 2]) for index in range(8)]

    def work(x):
        start.wait()
        return [layer(x) for _ in range(5)]

    with ThreadPoolExecutor(8) as pool:
        for x, (first, *others) in zip(inputs, pool.map(work, inputs), strict=True):
            Case(name, arguments | {"x": x}).verify(first)
            assert all(bits(other) == bits(first) for other in others)


def test_eight_threads_call_every_function(draw):
    cases = [draw.case(name) for name in NAMES] * 8
    draw.random.shuffle(cases)

    def work(case):
        return bits(case.function()(**case.arguments))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, cases)) == list(map(work, cases))


@pytest.mark.parametrize("name", ["fc", "conv", "max_pool", "affine_channel", "instance_norm"])
def test_calls_release_the_gil(name):
    x, ones = np.ones((8, 16, 64, 64), np.float32), np.ones(16, np.float32)
    second = {"fc": np.ones((64, 64), np.float32), "conv": np.ones((16, 16, 1, 1), np.float32), "max_pool": 2}
    ticks, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def call():
        getattr(ndnn, name)(x, second.get(name, ones))

    def tick():
        while not stop.is_set():
            ticks.append(time.sleep(1e-4))

    call()
    sys.setswitchinterval(1000)  # so that the other thread runs only when this one lets go
    try:
        threading.Thread(target=tick).start()
        before = len(ticks)
        assert any(call() or len(ticks) > before for _ in range(10_000))
    finally:
        stop.set()
        sys.setswitchinterval(interval)


@pytest.mark.parametrize(("is_enabled", "printed"), [(True, "imported"), (False, "ndnn needs the GIL")])
def test_the_import_is_refused_without_the_gil(is_enabled, printed):
    """The script stands in for free-threaded Python, which has this function."""
    script = f"""
        import sys, numpy
        sys._is_gil_enabled = lambda: {is_enabled}
        try:
            import ndnn
            print("imported")
        except ImportError as error:
            print(error)
    """
    assert python(script).startswith(printed)


def _repeat_in_child(cases, results):
    ndnn.set_num_threads(4)
    assert [bits(case.function(True)(**case.arguments)) for case in cases] == results


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_repeats_threaded_calls(draw, set_threads):
    set_threads(3)
    x = draw.array((4, 32, 64, 64))
    cases = [Case("conv", {"x": x, "weight": draw.weight(32, 32, (3, 3))}), Case("instance_norm", {"x": x})]
    cases += [draw.case(name) for name in NAMES]
    results = [bits(case.function(True)(**case.arguments)) for case in cases]
    child = multiprocessing.get_context("fork").Process(target=_repeat_in_child, args=(cases, results), daemon=True)
    child.start()
    child.join(600)
    assert child.exitcode == 0


def threads_used(setup="", **variables):
    """What `get_num_threads` says in a fresh process after `setup`, which must be how many threads a call runs on."""
    script = f"""
        import builtins, io, os, time, numpy, threadpoolctl
        {setup}
        import ndnn
        before = set(os.listdir("/proc/self/task"))
        ndnn.instance_norm(numpy.ones((8, 16, 128, 128), "f"))
        time.sleep(0.1)
        while len(started := set(os.listdir("/proc/self/task")) - before) + 1 < ndnn.get_num_threads():
            time.sleep(0.01)  # the call does not wait for its helpers to start
        while any(os.sched_getaffinity(int(thread)) != os.sched_getaffinity(0) for thread in started):
            time.sleep(0.01)  # a helper may be in the midst of leaving the caller's CPU
        print(ndnn.get_num_threads(), len(started) + 1)
    """
    reported, counted = map(int, python(script, **variables).split())
    assert reported == counted
    return counted


ONE_CPU_QUOTA = (
    "builtins.open = lambda path, *a, real=open, **k: "
    "io.StringIO('100000 100000') if path == '/sys/fs/cgroup/cpu.max' else real(path, *a, **k)"
)


@linux_only
@with_openmp
@pytest.mark.parametrize(
    ("setup", "variables", "expected"),
    [
        ("", {"OMP_NUM_THREADS": "3"}, 3),
        ("", {"OMP_NUM_THREADS": "1,4"}, 1),
        ("import ndnn; ndnn.set_num_threads(5)", {"OMP_NUM_THREADS": "1"}, 5),
        ("import ndnn; threadpoolctl.threadpool_limits(2)", {"OMP_NUM_THREADS": "4"}, 2),
        ("os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])", {}, 1),
        (ONE_CPU_QUOTA, {}, 1),
    ],
    ids=["variable", "nested variable", "set_num_threads", "threadpoolctl", "affinity", "quota"],
)
def test_thread_settings_are_honoured(setup, variables, expected):
    assert threads_used(setup, **variables) == expected


HELPED = """
    import os, time, numpy

    def is_helped():
        '''Whether other threads take part in ndnn's calls.'''
        import ndnn
        x, weight = numpy.ones((8, 16, 128, 128), "f"), numpy.ones((16, 16, 3, 3), "f")
        others, own = time.process_time() - time.thread_time(), time.thread_time()
        while time.thread_time() - own < 20:
            assert (ndnn.conv(x, weight) == 144).all()
            if time.process_time() - time.thread_time() - others > 0.3:
                return True

    def in_child(function):
        if not (child := os.fork()):
            __import__("signal").alarm(100)
            os._exit(not function())
        assert os.waitpid(child, 0)[1] == 0
"""
TORCH = """
    def torch_works():
        import torch
        return (torch.ones(10**6).exp() > 2).all()
"""


@with_openmp
@pytest.mark.parametrize("parent", ["import ndnn", "assert is_helped()"])
def test_a_forked_child_has_its_threads(parent):
    python(f"{HELPED}\n    {parent}\n    in_child(is_helped)", OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")


@with_openmp
@pytest.mark.peers
@pytest.mark.parametrize(
    "script",
    [
        "import torch; assert is_helped(); in_child(torch_works)",
        "assert is_helped(); in_child(torch_works)",
        "assert torch_works(); in_child(is_helped)",
        "assert is_helped() and torch_works(); in_child(is_helped)",
    ],
)
def test_forks_beside_pytorch(script):
    python(f"{HELPED}{TORCH}\n    {script}", OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1")


@linux_only
@with_openmp
def test_bound_threads_take_a_cpu_each():
    script = f"""{HELPED}
    import ndnn
    assert ndnn.get_num_threads() == 1 or is_helped()
    places = {{min(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}}
    print(ndnn.get_num_threads(), len(places))
    """
    cpus = min([len(os.sched_getaffinity(0)), *cpu_quotas()])
    assert python(script, OMP_PROC_BIND="true", OPENBLAS_NUM_THREADS="1") == f"{cpus} {cpus}"


@linux_only
@with_openmp
def test_idle_threads_go_to_sleep():
    script = f"""{HELPED}
    assert is_helped()
    others = set(os.listdir("/proc/self/task")) - {{str(os.getpid())}}
    while any(open(f"/proc/self/task/{{thread}}/stat").read().split()[2] != "S" for thread in others):
        time.sleep(0.01)
    """
    python(script, OMP_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="active")


@with_openmp
@pytest.mark.peers
def test_every_thread_flushes_subnormals_as_the_caller_does(set_threads):
    import torch

    set_threads(3)
    x = np.full((64, 16, 64, 64), 1e-40, np.float32)
    for flush in (False, True, False):
        assert torch.set_flush_denormal(flush)
        try:
            counts = {np.count_nonzero(ndnn.affine_channel(x, [2] * 16).view(np.int32)) for _ in range(10)}
        finally:
            torch.set_flush_denormal(False)
        assert counts == {0 if flush else x.size}


@with_openmp
def test_set_num_threads_is_process_wide_and_threadpoolctl_is_not(set_threads):
    with ThreadPoolExecutor(1) as other:
        other.submit(set_threads, 3).result()
        assert ndnn.get_num_threads() == 3
        with threadpoolctl.threadpool_limits(1, "openmp"):
            assert (ndnn.get_num_threads(), other.submit(ndnn.get_num_threads).result()) == (1, 3)
        assert ndnn.get_num_threads() == 3


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (-1, ValueError), (10**6, ValueError), (2.0, TypeError)])
def test_a_bad_number_of_threads_is_refused(n, error):
    with pytest.raises(error, match=f"n is {n}"):
        ndnn.set_num_threads(n)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/pod/app", {"pod/cpu.max": "100000 100000", "pod/app/cpu.max": "400000 100000"}, [1, 4]),
        ("4:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"}, [1]),
        ("4:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_quotas_are_read(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert sorted(cpu_quotas(str(tmp_path / "membership"), str(tmp_path))) == expected
