"""`activate`: the epilogue alone, and its gradient, over equal stretches of flat arrays."""
from common.activation cimport Activation
from common.epilogue cimport Finishing, FinishingGradient, finish, finish_gradient
from common.integers cimport ceil_div
from common.scratch cimport no_scratch
from common.storage cimport Storage, element
from common.tasks cimport Task, TaskRunner, Worker, address, import_task_runner

cdef TaskRunner run_tasks = import_task_runner()

cdef struct ActivationPlan:
    Py_ssize_t size, task_size
    Storage storage
    Activation activation
    bint from_result, threaded

cdef struct ActivationJob:
    const ActivationPlan* plan
    const void* dy
    const void* x
    const void* residual
    void* y


cdef void activate_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const ActivationJob* job = <const ActivationJob*>context
    cdef Storage storage = job.plan.storage
    cdef Py_ssize_t start = index * job.plan.task_size
    cdef const void* residual = element(job.residual, start, storage) if job.residual else NULL
    cdef Py_ssize_t length = min(job.plan.task_size, job.plan.size - start)
    finish(Finishing(values=element(job.x, start, storage), values_stride=0, values_storage=storage, residual=residual,
                     y=element(job.y, start, storage), y_stride=0, lines=1, length=length, storage=storage,
                     activation=job.plan.activation))


cdef void gradient_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const ActivationJob* job = <const ActivationJob*>context
    cdef Storage storage = job.plan.storage
    cdef Py_ssize_t start = index * job.plan.task_size
    cdef const void* residual = element(job.residual, start, storage) if job.residual else NULL
    cdef Py_ssize_t length = min(job.plan.task_size, job.plan.size - start)
    finish_gradient(FinishingGradient(
        dy=element(job.dy, start, storage), values=element(job.x, start, storage), residual=residual,
        dx=element(job.y, start, storage), length=length, storage=storage, activation=job.plan.activation,
        from_result=job.plan.from_result))


cdef class Activate:
    cdef ActivationPlan plan

    def __init__(self, ActivationPlan plan):
        self.plan = plan

    cdef int run(self, Task task, dy, x, residual, y) except -1:
        cdef ActivationJob job = ActivationJob(plan=&self.plan, dy=address(dy), x=address(x),
                                               residual=address(residual), y=address(y))
        return run_tasks(task, &job, ceil_div(self.plan.size, self.plan.task_size), no_scratch(), self.plan.threaded)

    def forward(self, x, residual, y, /):
        self.run(activate_task, None, x, residual, y)

    def backward(self, dy, values, residual, dx, /):
        self.run(gradient_task, dy, values, residual, dx)
