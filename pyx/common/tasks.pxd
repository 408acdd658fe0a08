# What a kernel module needs to run: the addresses of arrays, and the thread team of runtime/threads.pyx.
from cpython.pycapsule cimport PyCapsule_Import

from common.scratch cimport Scratch

cdef extern from "numpy/ndarraytypes.h":
    ctypedef struct PyArrayObject
    void* PyArray_DATA(PyArrayObject* array)
    Py_ssize_t PyArray_STRIDE(PyArrayObject* array, int axis)

# For kernels that cut their tasks smaller, to suit the number of threads.
cdef enum:
    PLENTY_OF_TASKS = 8  # for each thread

cdef extern from *:
    const double LEAST_SPEED_UP "1.04"  # that an estimate must promise, for smaller tasks to be taken


cdef struct Worker:
    char* scratch  # this thread's own, aligned to 64 bytes, holding anything at first
    Py_ssize_t memo  # -1 at first; lets a task tell the thread's next one what the scratch holds

ctypedef void (*Task)(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil

# Releases the GIL, and calls `task` for each index below `count`: on all threads if `threaded`, else on this one.
ctypedef int (*TaskRunner)(Task task, const void* context, Py_ssize_t count, Scratch scratch, bint threaded) except -1


cdef inline TaskRunner import_task_runner() except NULL:
    return <TaskRunner>PyCapsule_Import("ndnn._cpu.compiled.threads.task_runner", 0)


cdef inline void* address(object array) noexcept:
    return NULL if array is None else PyArray_DATA(<PyArrayObject*>array)
