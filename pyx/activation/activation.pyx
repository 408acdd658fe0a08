"""`activate`: the epilogue alone, over equal stretches of flat arrays."""
from common.activation cimport Activation
from common.epilogue cimport Finishing, finish
from common.integers cimport ceil_div
from common.storage cimport Storage, element
from common.tasks cimport TaskRunner, Worker, address, import_task_runner

cdef TaskRunner run_tasks = import_task_runner()

cdef struct Plan:
    Py_ssize_t size, task_size
    Storage storage
    Activation activation
    bint threaded

cdef struct Job:
    const Plan* plan
    const void* x
    const void* residual
    void* y


cdef void activate_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Storage storage = job.plan.storage
    cdef Py_ssize_t start = index * job.plan.task_size
    cdef const void* residual = element(job.residual, start, storage) if job.residual else NULL
    cdef Py_ssize_t length = min(job.plan.task_size, job.plan.size - start)
    finish(Finishing(values=element(job.x, start, storage), values_stride=0, values_storage=storage, residual=residual,
                     y=element(job.y, start, storage), y_stride=0, lines=1, length=length, storage=storage,
                     activation=job.plan.activation))


cdef class Activate:
    cdef Plan plan

    def __init__(self, Plan plan):
        self.plan = plan

    def __call__(self, x, residual, y, /):
        cdef Job job = Job(plan=&self.plan, x=address(x), residual=address(residual), y=address(y))
        run_tasks(activate_task, &job, ceil_div(self.plan.size, self.plan.task_size), 0, self.plan.threaded)
