"""The baseline code that every kernel variant shares: CPU detection, threads, scratch memory and plain arrays."""
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_New

from tasks cimport Task, TaskRunner

cdef extern from "platform.h" nogil:
    bint HAS_OPENMP, HAS_AVX2, HAS_AVX512, IS_INTEL
    int omp_get_max_threads()
    int omp_get_num_procs()
    void ASAN_POISON_MEMORY_REGION(void* start, size_t size)
    void ASAN_UNPOISON_MEMORY_REGION(void* start, size_t size)

cnp.import_array()

cdef enum:
    LINE = 64
    PAGE = 4096
    IDLE_ARENAS = 4

include "runtime/team.pxi"
include "runtime/arrays.pxi"

cdef int wanted_threads = 1, openmp_default = 1
cdef list idle_arenas = []  # fresh scratch costs more in page faults than many kernels take

has_openmp, is_intel = HAS_OPENMP, IS_INTEL


def supported_isas():
    if not HAS_AVX2:
        return ["baseline"]
    return ["baseline", "avx2", "avx512"] if HAS_AVX512 else ["baseline", "avx2"]


def cpu_count():
    """The CPUs that affinity allows. OpenMP remembers them, though OMP_PROC_BIND has tied this thread to one."""
    return omp_get_num_procs()


def configure_threads(int wanted, int default):
    global wanted_threads, openmp_default
    wanted_threads, openmp_default = wanted if HAS_OPENMP else 1, default


cpdef int thread_count() noexcept:
    # threadpoolctl lowers OpenMP's setting for the calling thread.
    cdef int limit = omp_get_max_threads()
    return wanted_threads if limit == openmp_default else min(wanted_threads, limit)


cdef cnp.ndarray take_arena(cnp.npy_intp size):
    cdef cnp.ndarray arena = idle_arenas.pop() if idle_arenas else None
    if arena is not None and cnp.PyArray_DIM(arena, 0) >= size:
        return arena
    arena = None
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, 0)


cdef int run_tasks(Task task, const void* context, Py_ssize_t count, Py_ssize_t scratch_bytes, bint threaded) except -1:
    cdef int seat, threads = min(thread_count(), count) if threaded and count > 1 else 1
    cdef Py_ssize_t header = threads * sizeof(Share) + PAGE
    cdef cnp.ndarray arena = take_arena(header + threads * (scratch_bytes + PAGE))
    cdef Job job
    job.task, job.context, job.threads = task, context, threads
    job.scratch = aligned(cnp.PyArray_DATA(arena), PAGE)
    job.scratch_stride = (cnp.PyArray_DIM(arena, 0) - header) // threads // PAGE * PAGE
    job.shares = <Share*>(job.scratch + threads * job.scratch_stride)
    for seat in range(threads):
        job.shares[seat].next, job.shares[seat].stop = count * seat // threads, count * (seat + 1) // threads
        ASAN_POISON_MEMORY_REGION(job.scratch + seat * job.scratch_stride + scratch_bytes,
                                  job.scratch_stride - scratch_bytes)
    run_job(&job)
    ASAN_UNPOISON_MEMORY_REGION(job.scratch, threads * job.scratch_stride)
    if len(idle_arenas) < IDLE_ARENAS:
        idle_arenas.append(arena)
    return 0


cdef TaskRunner runner = run_tasks
task_runner = PyCapsule_New(<void*>runner, "ndnn._cpu._runtime.task_runner", NULL)
