# What a method of the weight's gradient provides. Each is a file in this folder, and a line in all.pxd.
#
# All of them split the sum over the outputs (split-K): tasks add up parts of the boxes, and the parts are then added in
# a fixed order. So the bits do not depend on the threads.
from libc.math cimport log2

from common.integers cimport Range, ceil_div, round_up
from common.scratch cimport no_scratch
from common.storage cimport NATIVE, load
from common.tasks cimport Task, TaskRunner, Worker
from common.vector cimport LANES, out_of_line, real, v_all, v_sum, vec
from conv.cost cimport Setting
from conv.plan cimport Plan
from conv.problem cimport Problem, weight_size
from conv.scheme cimport Scheme, boxes_in_group
from product.parts cimport Parts, add_parts

cdef enum:
    TOTAL_TASK_SIZE = 8192  # elements of the weight that a task adds up from the parts
    MOST_PARTS_BYTES = 4 * 1024 * 1024
    FEWEST_PARTS = 2  # so many are allowed however large the weight is

cdef extern from *:
    const double FEW_TASKS_PENALTY "0.02"  # for each halving, for the sake of more cores

cdef struct GradientMethod

cdef struct GradientChoice:
    const GradientMethod* method
    Problem staged  # the convolution whose boxes a task stages, which may have fewer channels than the real one
    Scheme scheme  # of that
    # A patch is the piece of the weight that a task takes. A method uses the sides that it has.
    Py_ssize_t patch_channels, patch_outputs, patch_terms
    Py_ssize_t patches, parts
    double cycles

cdef struct Offers:  # keeps the cheapest choice, or for a test the one whose number is `wanted`
    const GradientMethod* method  # that is offering
    GradientChoice kept
    Py_ssize_t count, wanted

cdef struct GradientPlan:
    Problem problem
    GradientChoice choice
    Plan boxes  # for `choice.staged`
    bint threaded
    Py_ssize_t work_bytes  # that a call needs beside its threads' scratch
    const void* own  # the method's own part of the plan

cdef struct GradientJob:
    const GradientPlan* plan
    const void* x
    const void* dy
    real* dweight
    char* work

cdef struct GradientMethod:
    const char* name
    bint is_decisive  # if it has an offer, no later method is asked
    bint can_round  # whether it works with an engine that rounds
    bint may_refuse  # the data of a call
    void (*offer)(const Setting* setting, Offers* offers) noexcept nogil  # the test of fit, and the costs
    # Cuts the patches smaller, which changes no sum, to give more threads a task. Or NULL.
    void (*share_out)(const Setting* setting, int threads, GradientChoice* choice) noexcept nogil
    int (*prepare)(GradientPlan* plan, const Setting* setting, list tables) except -1
    bint (*run)(const GradientJob* job, TaskRunner run_tasks) except -1  # tells whether the result can be trusted

cdef struct TotalJob:
    Parts parts
    real* totals


cdef inline out_of_line offer(Offers* offers, GradientChoice* choice) noexcept nogil:
    choice.method = offers.method
    if offers.count == offers.wanted or (offers.wanted < 0 and choice.cycles < offers.kept.cycles):
        offers.kept = choice[0]
    offers.count += 1


cdef inline Py_ssize_t most_parts(const Setting* setting, Py_ssize_t boxes, Py_ssize_t patches) noexcept nogil:
    cdef Py_ssize_t affordable = MOST_PARTS_BYTES // (weight_size(&setting.problem) * sizeof(real))
    cdef Py_ssize_t useful = ceil_div(<Py_ssize_t>setting.price.planned_cores, patches)
    return min(boxes, useful, max(affordable, <Py_ssize_t>FEWEST_PARTS))


cdef inline double shared_cycles(const Setting* setting, double task_cycles, Py_ssize_t tasks) noexcept nogil:
    """Of all tasks. Two threads must finish together."""
    cdef double halvings = max(log2(setting.price.planned_cores / tasks), 0.0)
    return task_cycles * round_up(tasks, 2) * (1 + FEW_TASKS_PENALTY * halvings)


cdef inline Py_ssize_t parts_bytes(const GradientPlan* plan) noexcept nogil:
    """A lone part is the result itself."""
    return plan.choice.parts * weight_size(&plan.problem) * sizeof(real) if plan.choice.parts > 1 else 0


cdef inline real* part_at(const GradientJob* job, Py_ssize_t part) noexcept nogil:
    if job.plan.choice.parts == 1:
        return job.dweight
    return <real*>job.work + part * weight_size(&job.plan.problem)


cdef inline Range boxes_of_part(const GradientPlan* plan, Py_ssize_t part) noexcept nogil:
    cdef Py_ssize_t boxes = boxes_in_group(&plan.boxes.scheme), parts = plan.choice.parts
    return Range(start=boxes * part // parts, stop=boxes * (part + 1) // parts)


cdef inline int sum_parts(const GradientJob* job, Task task, TaskRunner run_tasks) except -1:
    """Run a task for each patch of the first part, and then of each other."""
    cdef const GradientPlan* plan = job.plan
    return run_tasks(task, job, plan.choice.patches * plan.choice.parts, plan.boxes.scratch, plan.threaded)


cdef inline out_of_line total_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const TotalJob* job = <const TotalJob*>context
    cdef Py_ssize_t first = index * TOTAL_TASK_SIZE
    add_parts(job.parts, first, min(job.parts.size - first, <Py_ssize_t>TOTAL_TASK_SIZE), job.totals + first)


cdef inline bint is_finite(const GradientJob* job) noexcept nogil:
    cdef Py_ssize_t at, size = weight_size(&job.plan.problem)
    cdef vec zeros = v_all(0)
    for at from 0 <= at < size by LANES:
        zeros = zeros + v_all(0) * load(job.dweight, at, size - at, NATIVE)
    return v_sum(zeros) == 0


cdef inline int add_up_parts(const GradientJob* job, TaskRunner run_tasks) except -1:
    cdef Parts parts = Parts(sums=part_at(job, 0), count=job.plan.choice.parts, size=weight_size(&job.plan.problem))
    cdef TotalJob total = TotalJob(parts=parts, totals=job.dweight)
    if parts.count > 1:
        run_tasks(total_task, &total, ceil_div(parts.size, TOTAL_TASK_SIZE), no_scratch(), job.plan.threaded)
    return 0
