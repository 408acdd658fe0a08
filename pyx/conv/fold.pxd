# The adjoint of padding: each element gathers the padding that repeats it.
#
# A task takes a stretch of one or more rows. It adds up the padded rows that repeat each, in compensated sums, as wide
# padding of a short axis has very many. Both arrays are (outer, depth, height, width, inner).
from common.axis cimport Axis, PaddingMode, repeated_element
from common.integers cimport ceil_div
from common.move cimport fill_lines
from common.scratch cimport Scratch, no_scratch, reserve
from common.storage cimport Storage, load, store
from common.tasks cimport TaskRunner, Worker
from common.vector cimport LANES, add_compensated, out_of_line, real, v_load, v_store, vec

cdef struct FoldPlan:
    Axis[3] axes
    PaddingMode mode
    Storage storage
    Py_ssize_t inner, rows
    Py_ssize_t task_rows, task_width  # more than one row only if they are whole
    Py_ssize_t tasks

cdef struct FoldJob:
    const FoldPlan* plan
    const void* padded
    void* folded
    Py_ssize_t total, lost  # regions

cdef struct Totals:  # of the elements from `first` to `stop` of a row
    Py_ssize_t first, stop
    real* total
    real* lost


cdef inline Py_ssize_t padded_size(const Axis* axis) noexcept nogil:
    return axis.before + axis.size + axis.after


cdef inline Py_ssize_t next_repeat(const Axis* axis, PaddingMode mode, Py_ssize_t index, Py_ssize_t at) noexcept nogil:
    """The first position from `at` on that holds element `index`, or the padded size. Both count the padding."""
    while at < padded_size(axis) and repeated_element(at - axis.before, axis.size, mode) != index:
        if axis.before <= at < axis.before + axis.size:  # skip the other real elements
            at = axis.before + (index if at - axis.before < index else axis.size)
        else:
            at += 1
    return at


cdef inline out_of_line add_pixels(const FoldJob* job, const Totals* t, Py_ssize_t source, Py_ssize_t target,
                                   Py_ssize_t pixels) noexcept nogil:
    cdef Py_ssize_t at, inner = job.plan.inner, count = pixels * inner
    cdef real* totals = t.total + (target - t.first) * inner
    cdef real* losses = t.lost + (target - t.first) * inner
    cdef vec total, lost
    for at from 0 <= at < count by LANES:
        total, lost = v_load(totals + at), v_load(losses + at)
        add_compensated(&total, &lost, load(job.padded, source * inner + at, count - at, job.plan.storage))
        v_store(totals + at, total)
        v_store(losses + at, lost)


cdef inline void add_row(const FoldJob* job, const Totals* t, Py_ssize_t row) noexcept nogil:
    cdef const Axis* w = &job.plan.axes[2]
    cdef Py_ssize_t i, at, index, start = row * padded_size(w) + w.before
    add_pixels(job, t, start + t.first, t.first, t.stop - t.first)
    for i in range(w.before + w.after):
        at = i - w.before if i < w.before else i - w.before + w.size
        index = repeated_element(at, w.size, job.plan.mode)
        if t.first <= index < t.stop:
            add_pixels(job, t, start + at, index, 1)


cdef inline void fold_row(const FoldJob* job, const Totals* t, Py_ssize_t row) noexcept nogil:
    cdef const FoldPlan* plan = job.plan
    cdef const Axis* d = &plan.axes[0]
    cdef const Axis* h = &plan.axes[1]
    cdef Py_ssize_t y, at, count = (t.stop - t.first) * plan.inner
    cdef Py_ssize_t z = next_repeat(d, plan.mode, row // h.size % d.size, 0)
    fill_lines(t.total, t.lost - t.total, 2, count + LANES, 0)
    while z < padded_size(d):
        y = next_repeat(h, plan.mode, row % h.size, 0)
        while y < padded_size(h):
            add_row(job, t, (row // h.size // d.size * padded_size(d) + z) * padded_size(h) + y)
            y = next_repeat(h, plan.mode, row % h.size, y + 1)
        z = next_repeat(d, plan.mode, row // h.size % d.size, z + 1)
    for at from 0 <= at < count by LANES:
        store(job.folded, (row * plan.axes[2].size + t.first) * plan.inner + at, v_load(t.total + at), count - at,
              plan.storage)


cdef inline out_of_line fold_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FoldJob* job = <const FoldJob*>context
    cdef const FoldPlan* plan = job.plan
    cdef Py_ssize_t row, width = plan.axes[2].size, stretches = ceil_div(width, plan.task_width)
    cdef Py_ssize_t first = index % stretches * plan.task_width, first_row = index // stretches * plan.task_rows
    cdef Py_ssize_t stop = min(first + plan.task_width, width)
    cdef Totals t = Totals(first=first, stop=stop, total=<real*>(worker.scratch + job.total),
                           lost=<real*>(worker.scratch + job.lost))
    for row in range(first_row, min(first_row + plan.task_rows, plan.rows)):
        fold_row(job, &t, row)


cdef inline int run_fold(const FoldPlan* plan, const void* padded, void* folded, TaskRunner run_tasks) except -1:
    cdef Scratch scratch = no_scratch()
    cdef Py_ssize_t size = (plan.task_width * plan.inner + LANES) * sizeof(real)
    cdef FoldJob job = FoldJob(plan=plan, padded=padded, folded=folded, total=0, lost=0)
    job.total = reserve(&scratch, size)
    job.lost = reserve(&scratch, size)
    return run_tasks(fold_task, &job, plan.tasks, scratch, plan.tasks > 1)
