"""Converts a flat array between its storage type and its compute type."""
from common.integers cimport ceil_div
from common.scratch cimport no_scratch
from common.storage cimport Storage, load, store
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES

cdef TaskRunner run_tasks = import_task_runner()

cdef struct ConversionPlan:
    Py_ssize_t size, task_size
    Storage source_storage, target_storage
    bint threaded

cdef struct Conversion:
    ConversionPlan plan
    const void* source
    void* target


cdef void convert_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef Conversion job = (<const Conversion*>context)[0]
    cdef Py_ssize_t at, start = index * job.plan.task_size
    cdef Py_ssize_t stop = min(start + job.plan.task_size, job.plan.size)
    for at from start <= at < stop by LANES:
        store(job.target, at, load(job.source, at, stop - at, job.plan.source_storage), stop - at,
              job.plan.target_storage)


def convert(ConversionPlan plan, source, target, /):
    cdef Conversion job = Conversion(plan=plan, source=address(source), target=address(target))
    run_tasks(convert_task, &job, ceil_div(plan.size, plan.task_size), no_scratch(), plan.threaded)
