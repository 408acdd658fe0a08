"""`adamw_step`: one pass over equal stretches of four flat arrays."""
from libc.float cimport DBL_MIN, FLT_MIN
from libc.math cimport sqrt

from common.integers cimport ceil_div
from common.scratch cimport no_scratch
from common.storage cimport NATIVE, load, store
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, REAL_BITS, real, v_abs, v_all, v_fma, v_greater, v_load, v_select, v_store, vec

cdef TaskRunner run_tasks = import_task_runner()

cdef struct Plan:
    Py_ssize_t size, task_size
    bint threaded

cdef struct Step:
    Plan plan
    real* parameter
    const real* gradient
    real* mean
    real* var
    real shrink, beta1, beta2, mean_gain, var_gain, rate, root_gain, epsilon


cdef inline vec square_root(vec v) noexcept nogil:
    """Compilers make one instruction of this."""
    cdef real lanes[LANES]
    cdef int i
    v_store(lanes, v)
    for i in range(LANES):
        lanes[i] = <real>sqrt(lanes[i])
    return v_load(lanes)


cdef inline vec flushed(vec moment) noexcept nogil:
    """With no gradient, a moment would decay to a denormal and stay one. Many CPUs are slow with those."""
    cdef vec least_normal = v_all(FLT_MIN if REAL_BITS == 32 else DBL_MIN)
    return v_select(v_greater(least_normal, v_abs(moment)), v_all(0), moment)


cdef inline void update(const Step* step, Py_ssize_t at, Py_ssize_t count) noexcept nogil:
    cdef vec gradient = load(step.gradient, at, count, NATIVE)
    cdef vec parameter = load(step.parameter, at, count, NATIVE)
    cdef vec mean = load(step.mean, at, count, NATIVE)
    cdef vec var = load(step.var, at, count, NATIVE)
    mean = v_fma(v_all(step.mean_gain), gradient, v_all(step.beta1) * mean)
    var = v_fma(v_all(step.var_gain) * gradient, gradient, v_all(step.beta2) * var)
    cdef vec direction = mean / v_fma(square_root(var), v_all(step.root_gain), v_all(step.epsilon))
    parameter = v_fma(v_all(-step.rate), direction, v_all(step.shrink) * parameter)
    store(step.parameter, at, parameter, count, NATIVE)
    store(step.mean, at, flushed(mean), count, NATIVE)
    store(step.var, at, flushed(var), count, NATIVE)


cdef void update_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef Step step = (<const Step*>context)[0]  # a copy, which the stores cannot change
    cdef Py_ssize_t at = index * step.plan.task_size
    cdef Py_ssize_t stop = min(at + step.plan.task_size, step.plan.size)
    # NumPy's large arrays all start 16 bytes into a cache line. A short first vector aligns the rest, which gains 10%.
    cdef Py_ssize_t count = LANES - <size_t>(step.parameter + at) // sizeof(real) % LANES
    while at < stop:
        update(&step, at, min(count, stop - at))
        at += count
        count = LANES


cdef class AdamW:
    cdef Plan plan

    def __init__(self, Plan plan):
        self.plan = plan

    def run(self, parameter, gradient, mean, var, factors, /):
        cdef double beta1 = factors.beta1, beta2 = factors.beta2
        cdef Step step = Step(
            plan=self.plan, parameter=<real*>address(parameter), gradient=<const real*>address(gradient),
            mean=<real*>address(mean), var=<real*>address(var), shrink=factors.shrink, beta1=beta1, beta2=beta2,
            mean_gain=1 - beta1, var_gain=1 - beta2, rate=factors.rate, root_gain=factors.root_gain,
            epsilon=factors.epsilon)
        run_tasks(update_task, &step, ceil_div(self.plan.size, self.plan.task_size), no_scratch(), self.plan.threaded)
