"""Attention and its gradients, which ndnn._cpu.attention plans. No array of all the scores is made."""
from common.integers cimport ceil_div, round_up
from common.scratch cimport Scratch
from common.tasks cimport TaskRunner, address, import_task_runner
from common.vector cimport LANES, real
from product.engine cimport CHUNK, engine_in
from product.registers cimport PANEL, TILE_ROWS

from attention.backward cimport Backward, BackwardSpace, backward_task, take_backward_space
from attention.forward cimport (Forward, ForwardSpace, add_parts_task, box_count, forward_task, sums_length,
                                take_forward_space)
from attention.operands cimport matrix
from attention.problem cimport Call, LeadingAxis, Plan

from ndnn._cpu.compiled import arrays, threads

cdef TaskRunner run_tasks = import_task_runner()
lanes, panel, tile_rows, chunk = LANES, PANEL, TILE_ROWS, CHUNK

cdef enum:
    TASKS_FOR_A_THREAD = 3  # so that the last to finish keeps the others waiting only briefly


cdef void share_out(Plan* plan, Py_ssize_t thread_count) noexcept:
    """Shrink the boxes until every thread has work. Their tiles stay the same, and so do the result's bits."""
    while box_count(plan) * plan.parts < TASKS_FOR_A_THREAD * thread_count:
        if plan.box_heads > 1:
            plan.box_heads = ceil_div(plan.box_heads, 2)
        elif plan.box_rows > plan.tile_rows:
            plan.box_rows = round_up(ceil_div(plan.box_rows, 2), plan.tile_rows)
        else:
            return


cdef class Attention:
    cdef Call call  # all but the arrays and the scale
    cdef object axes, starts, compute_type
    cdef readonly Py_ssize_t boxes

    def __init__(self, Plan plan, engine, axes, starts, compute_type):
        """`axes` has a row for each LeadingAxis. It and `starts` are arrays of `intp`, or None."""
        self.axes, self.starts, self.compute_type = axes, starts, compute_type
        self.call.plan, self.call.engine = plan, engine_in(engine)
        self.call.axes = <const LeadingAxis*>address(axes)
        self.call.axis_count = 0 if axes is None else len(axes)
        self.call.starts = <const Py_ssize_t*>address(starts)
        self.boxes = box_count(&plan)

    cdef Call with_arrays(self, query, key, value, mask, double scale, y, maxima, totals) noexcept:
        cdef Call call = self.call
        call.query, call.key, call.value = address(query), address(key), address(value)
        call.mask, call.scale, call.y = <const char*>address(mask), <real>scale, address(y)
        call.maxima, call.totals = <real*>address(maxima), <real*>address(totals)
        return call

    def forward(self, query, key, value, mask, double scale, y, maxima, totals, /):
        cdef Forward job
        cdef Plan* plan = &job.call.plan
        cdef ForwardSpace space
        job.call = self.with_arrays(query, key, value, mask, scale, y, maxima, totals)
        if plan.threaded:
            share_out(plan, threads.thread_count())
        cdef Scratch scratch = take_forward_space(&job.call, NULL, &space)
        if plan.parts == 1:
            run_tasks(forward_task, &job, box_count(plan), scratch, plan.threaded)
            return
        cdef Py_ssize_t rows = plan.sequences * plan.key_heads * plan.parts * plan.queries * plan.group
        parts = arrays.empty((rows * (sums_length(plan) + 1),), self.compute_type)
        job.parts.sums = matrix(address(parts), sums_length(plan))
        job.parts.largest = job.parts.sums.values + rows * sums_length(plan)
        run_tasks(forward_task, &job, box_count(plan) * plan.parts, scratch, plan.threaded)
        run_tasks(add_parts_task, &job, box_count(plan), scratch, plan.threaded and not plan.reads_in_place)

    def backward(self, query, key, value, mask, double scale, dy, y, maxima, totals, dquery, dkey, dvalue, /):
        cdef Backward job
        cdef const Plan* plan = &job.call.plan
        cdef BackwardSpace space
        cdef Py_ssize_t number
        dy_dot_y = arrays.empty(totals.shape, self.compute_type)
        job.call = self.with_arrays(query, key, value, mask, scale, y, maxima, totals)
        job.dy, job.dy_dot_y = address(dy), <real*>address(dy_dot_y)
        job.dquery, job.dkey, job.dvalue = <real*>address(dquery), <real*>address(dkey), <real*>address(dvalue)
        cdef Scratch scratch = take_backward_space(&job.call, NULL, &space)
        for number in range(plan.parts):
            job.round = number
            run_tasks(backward_task, &job, plan.sequences * plan.key_heads * plan.parts, scratch, plan.threaded)
