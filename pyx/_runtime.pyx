"""The baseline code that every kernel variant shares: CPU detection, threads, scratch memory and plain arrays."""
cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New
from cython.parallel cimport parallel, threadid

from tasks cimport Task, TaskRunner, Worker

cdef extern from "platform.h" nogil:
    bint HAS_OPENMP, HAS_AVX2, HAS_AVX512, IS_INTEL
    int sched_getcpu()
    void leave_cpu(int cpu)  # moves this thread to another CPU that it may use, if it is on that one
    int omp_get_max_threads()
    double omp_get_wtime()
    void ASAN_POISON_MEMORY_REGION(void* start, size_t size)
    void ASAN_UNPOISON_MEMORY_REGION(void* start, size_t size)
    Py_ssize_t take_next(Py_ssize_t* counter)

cnp.import_array()

cdef enum:
    LINE = 64
    PAGE = 4096
    IDLE_ARENAS = 4
    STALLS_TOLERATED = 3

cdef double STALL_SECONDS = 1e-3, LONGEST_SOLO_SECONDS = 0.1

cdef struct Share:  # the tasks that one thread starts with
    Py_ssize_t next, stop
    double seconds  # that the thread worked
    char padding[2 * LINE - 24]

cdef int wanted_threads = 1, openmp_default = 1
cdef int stalls = 0
cdef double solo_until = 0
cdef list idle_arenas = []  # fresh scratch costs more in page faults than many kernels take

has_openmp, is_intel = HAS_OPENMP, IS_INTEL


def supported_isas():
    if not HAS_AVX2:
        return ["baseline"]
    return ["baseline", "avx2", "avx512"] if HAS_AVX512 else ["baseline", "avx2"]


def configure_threads(int wanted, int default):
    global wanted_threads, openmp_default
    wanted_threads, openmp_default = wanted if HAS_OPENMP else 1, default


cpdef int thread_count() noexcept:
    # threadpoolctl lowers OpenMP's setting for the calling thread.
    cdef int limit = omp_get_max_threads()
    return wanted_threads if limit == openmp_default else min(wanted_threads, limit)


cdef cnp.ndarray allocate(cnp.npy_intp size):
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)


cdef inline char* aligned(cnp.ndarray block, size_t boundary) noexcept:
    return <char*>((<size_t>cnp.PyArray_DATA(block) + boundary - 1) & ~(boundary - 1))


cdef void work(Task task, const void* job, Share* shares, int threads, int thread, char* scratch) noexcept nogil:
    """Do this thread's share, whose data is likely in its cache, and then help with the others."""
    cdef Worker worker = Worker(scratch, -1)
    cdef Share* share
    cdef Py_ssize_t index
    cdef int turn
    for turn in range(threads):
        share = &shares[(thread + turn) % threads]
        index = take_next(&share.next)
        while index < share.stop:
            task(job, index, &worker)
            index = take_next(&share.next)


cdef void timed_work(Task task, const void* job, Share* shares, int threads, int thread, char* scratch) noexcept nogil:
    cdef double start = omp_get_wtime()
    work(task, job, shares, threads, thread, scratch)
    shares[thread].seconds = omp_get_wtime() - start


cdef void note_stall(const Share* shares, int threads, double start) noexcept:
    """When other programs hold cores, a team waits whole time slices for its last member. One thread is then faster."""
    global stalls, solo_until
    cdef double now = omp_get_wtime(), worked = 0
    cdef int thread
    for thread in range(threads):
        worked += shares[thread].seconds
    stalls = stalls + 1 if now - start > 2 * worked + STALL_SECONDS else 0
    if stalls > STALLS_TOLERATED:
        stalls, solo_until = STALLS_TOLERATED, now + min(10 * (now - start), LONGEST_SOLO_SECONDS)


cdef int run_tasks(Task task, const void* job, Py_ssize_t count, Py_ssize_t scratch_bytes, bint threaded) except -1:
    # One thread or all: libgomp ends the threads that a smaller team leaves out.
    cdef int thread, caller_cpu, threads = thread_count() if threaded and count > 1 else 1
    cdef double start = omp_get_wtime() if threads > 1 else 0
    if start < solo_until:
        threads = 1
    cdef Py_ssize_t header = threads * sizeof(Share) + PAGE
    cdef Py_ssize_t size = header + threads * (scratch_bytes + PAGE)
    cdef cnp.ndarray arena = idle_arenas.pop() if idle_arenas else None
    if arena is None or cnp.PyArray_DIM(arena, 0) < size:
        arena = None
        arena = allocate(size)
    cdef Py_ssize_t slot = (cnp.PyArray_DIM(arena, 0) - header) // threads // PAGE * PAGE
    cdef char* scratch = aligned(arena, PAGE)
    cdef Share* shares = <Share*>(scratch + threads * slot)
    for thread in range(threads):
        shares[thread].next = count * thread // threads
        shares[thread].stop = count * (thread + 1) // threads
        shares[thread].seconds = 0
        ASAN_POISON_MEMORY_REGION(scratch + thread * slot + scratch_bytes, slot - scratch_bytes)
    with nogil:
        if threads == 1:
            work(task, job, shares, 1, 0, scratch)
        else:
            caller_cpu = sched_getcpu()
            with parallel(num_threads=threads):
                if threadid():  # woken on the caller's CPU, it would take turns with it in whole time slices
                    leave_cpu(caller_cpu)
                timed_work(task, job, shares, threads, threadid(), scratch + threadid() * slot)
    ASAN_UNPOISON_MEMORY_REGION(scratch, threads * slot)
    if threads > 1:
        note_stall(shares, threads, start)
    if len(idle_arenas) < IDLE_ARENAS:
        idle_arenas.append(arena)
    return 0


cdef TaskRunner runner = run_tasks
task_runner = PyCapsule_New(<void*>runner, "ndnn._cpu._runtime.task_runner", NULL)

include "runtime/arrays.pxi"
