"""Pooling. ndnn._cpu.pool plans it.

A window's maximum or mean can be taken one axis at a time. So a task takes one box of the result through a pass for
each axis, in its own cache. Long windows are halved into pieces, whose results are merged. With too few boxes, several
tasks each take a part of every window. It assumes that x and y are dense, and that every window holds an element of x.
"""
from libc.stdint cimport int32_t

from common.image cimport is_integer
from common.integers cimport Range, round_up
from common.regions cimport Regions, regions_at, take_region
from common.scratch cimport Scratch
from common.storage cimport NATIVE, Storage
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, lane_int, out_of_line, real
from common.view cimport (AXES, DIMS, PLANES, Box, Buffer, Grid, View, box_view, count_of, dense_view, find_box,
                          offset_of, plain_buffer, range_of, set_range, shifted, size_of)
from pool.fold cimport SCAN, Walk
from pool.indices cimport Origins, list_origins, take_origins, write_indices
from pool.passes cimport Turns, convert, lanes_to_rows, merge, next_view, pool_axis, pool_two_axes, rows_to_lanes
from pool.taps cimport ARGMAX, MAX, UNROLL, Reduction
from pool.windows cimport Series, Sweep, Windows, find_windows

from numpy import empty

cdef TaskRunner run_tasks = import_task_runner()
lanes, unroll = LANES, UNROLL

cdef struct PoolPlan:
    Py_ssize_t[DIMS] x_shape
    Grid grid  # of y
    Sweep[AXES] sweeps
    Walk[AXES] walks
    Reduction how
    Storage x_storage, y_storage
    int last_axis  # that is pooled
    int transposed_axis  # from this axis on, earlier dimensions lie in the lanes; AXES for none
    int fused_axis  # reduced in the next one's pass; AXES for none
    Py_ssize_t pass_size  # the most elements that a pass writes
    Py_ssize_t halvings  # the most that it takes to cut windows into pieces
    Py_ssize_t parts  # tasks that share a box, each with some of the taps along `parted_axis`
    int parted_axis
    bint threaded

cdef struct PoolJob:
    const PoolPlan* plan
    Buffer x, y
    int32_t* indices
    Buffer part_results  # (boxes, parts, box_room), if there are several parts

cdef struct PoolTask:
    Box box  # of y
    Range[AXES] taps  # of each window, that are being reduced
    Series* all_series[AXES]
    Turns turns
    Buffer halves  # (halvings, 2, box_room)
    Buffer result  # of the box, where the passes cannot write y itself
    Origins origins


cdef inline Py_ssize_t box_room(const PoolPlan* plan) noexcept nogil:
    return round_up(size_of(plan.grid.box), LANES)


cdef inline Buffer take_buffer(Regions* regions, const PoolPlan* plan, Py_ssize_t size) noexcept nogil:
    cdef Buffer buffer = plain_buffer(take_region(regions, size * sizeof(real)), NATIVE)
    if plan.how == ARGMAX:
        buffer.indices = <lane_int*>take_region(regions, size * sizeof(lane_int))
    return buffer


cdef void take_buffers(PoolTask* task, Regions* regions, const PoolPlan* plan) noexcept nogil:
    cdef int axis
    for axis in range(AXES):
        task.all_series[axis] = <Series*>take_region(regions, plan.grid.box[axis + 1] * sizeof(Series))
    task.turns.free = take_buffer(regions, plan, plan.pass_size)
    task.turns.taken = take_buffer(regions, plan, plan.pass_size)
    task.halves = take_buffer(regions, plan, plan.halvings * 2 * box_room(plan))
    task.result = take_buffer(regions, plan, box_room(plan))
    if plan.how == ARGMAX:
        task.origins = take_origins(regions, plan.grid.box)


cdef void start_task(PoolTask* task, const PoolPlan* plan, Py_ssize_t box_index, char* scratch) noexcept nogil:
    cdef Regions regions = regions_at(scratch)
    cdef int axis
    take_buffers(task, &regions, plan)
    task.box = find_box(&plan.grid, box_index, PLANES)
    for axis in range(AXES):
        task.taps[axis] = Range(0, plan.sweeps[axis].most_taps)


cdef inline View find_inputs(const PoolJob* job, PoolTask* task, Windows* windows) noexcept nogil:
    """List the windows along each pooled axis, and give the part of x that they read."""
    cdef Box inputs = task.box
    cdef int axis
    for axis in range(AXES):
        if job.plan.sweeps[axis].pooled:
            windows[axis] = find_windows(&job.plan.sweeps[axis], range_of(&task.box, axis + 1), task.taps[axis],
                                         task.all_series[axis])
            set_range(&inputs, axis + 1, windows[axis].reach)
    return box_view(job.x, job.plan.x_shape, &inputs)


cdef out_of_line run_passes(const PoolJob* job, PoolTask* task, const View* target) noexcept nogil:
    cdef const PoolPlan* plan = job.plan
    cdef Windows[AXES] windows
    cdef View result, view = find_inputs(job, task, windows)
    cdef bint transposes = plan.transposed_axis < AXES
    # A scan writes only the compute type, so another pass must narrow its result.
    cdef bint narrows = target.data.storage != NATIVE and plan.walks[plan.last_axis] == SCAN
    cdef bint takes_two_axes
    cdef int axis
    if is_integer(view.data.storage):
        result = next_view(&task.turns, view.shape, False)
        convert(&view, &result)
        view = result
    for axis in range(AXES):
        if not plan.sweeps[axis].pooled:
            continue
        if axis == plan.transposed_axis:
            view = rows_to_lanes(view, axis + 1, &task.turns, plan.how)
        if axis == plan.fused_axis:
            continue
        takes_two_axes = axis == plan.fused_axis + 1
        if axis == plan.last_axis and not transposes and not narrows:
            result = target[0]
        else:
            result = view
            result.shape[axis + 1] = task.box.shape[axis + 1]
            if takes_two_axes:
                result.shape[axis] = task.box.shape[axis]
            result = next_view(&task.turns, result.shape, True)
        if takes_two_axes:
            pool_two_axes(&view, &result, axis, &windows[axis - 1], plan.how)
        else:
            pool_axis(&view, &result, axis + 1, &windows[axis], plan.walks[axis], plan.how)
        view = result
    if transposes:
        lanes_to_rows(view.data, target, plan.transposed_axis + 1, &task.turns, plan.how)
    elif narrows:
        merge(&view, 1, 0, target, plan.how)


cdef out_of_line pool_box(const PoolJob* job, PoolTask* task, const View* target, Py_ssize_t halvings) noexcept nogil:
    """Halve long windows until the pieces are short. That bounds both scratch and the rounding error of sums."""
    cdef int axis = 0
    while axis < AXES and count_of(task.taps[axis]) <= job.plan.sweeps[axis].piece:
        axis += 1
    if axis == AXES:
        run_passes(job, task, target)
        return
    cdef Range taps = task.taps[axis]
    cdef Py_ssize_t middle = (taps.start + taps.stop) // 2, room = box_room(job.plan)
    cdef View half = dense_view(shifted(task.halves, halvings * 2 * room), task.box.shape)
    task.taps[axis] = Range(taps.start, middle)
    pool_box(job, task, &half, halvings + 1)

    half.data = shifted(half.data, room)
    task.taps[axis] = Range(middle, taps.stop)
    pool_box(job, task, &half, halvings + 1)

    half.data = shifted(half.data, -room)
    task.taps[axis] = taps
    merge(&half, 2, room, target, job.plan.how)


cdef inline View part_result(const PoolJob* job, const PoolTask* task, Py_ssize_t index) noexcept nogil:
    return dense_view(shifted(job.part_results, index * box_room(job.plan)), task.box.shape)


cdef void part_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const PoolJob* job = <const PoolJob*>context
    cdef const PoolPlan* plan = job.plan
    cdef Py_ssize_t part = index % plan.parts, taps = plan.sweeps[plan.parted_axis].most_taps
    cdef PoolTask task
    start_task(&task, plan, index // plan.parts, worker.scratch)
    task.taps[plan.parted_axis] = Range(taps * part // plan.parts, taps * (part + 1) // plan.parts)
    cdef View target = part_result(job, &task, index)
    pool_box(job, &task, &target, 0)


cdef void box_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const PoolJob* job = <const PoolJob*>context
    cdef const PoolPlan* plan = job.plan
    cdef PoolTask task
    cdef int axis
    start_task(&task, plan, index, worker.scratch)
    cdef View y = box_view(job.y, plan.grid.shape, &task.box)
    cdef View parts, target = y
    if plan.how == ARGMAX or is_integer(y.data.storage):
        target = dense_view(task.result, task.box.shape)

    if plan.parts > 1:
        parts = part_result(job, &task, index * plan.parts)
        merge(&parts, plan.parts, box_room(plan), &target, plan.how)
    else:
        pool_box(job, &task, &target, 0)

    if is_integer(y.data.storage):
        convert(&target, &y)
    elif plan.how == ARGMAX:
        merge(&target, 1, 0, &y, MAX)
    if plan.how == ARGMAX:
        for axis in range(AXES):
            list_origins(task.origins.along[axis], &plan.sweeps[axis], range_of(&task.box, axis + 1),
                         task.all_series[axis])
        write_indices(task.origins, target.data.indices, job.indices + offset_of(&task.box, &y), &y)


cdef class Pool:
    cdef PoolPlan plan
    cdef Scratch scratch

    def __init__(self, PoolPlan plan):
        cdef Regions regions = regions_at(NULL)
        cdef PoolTask unused
        take_buffers(&unused, &regions, &plan)
        self.plan = plan
        self.scratch = regions.scratch

    def __call__(self, x, y, indices, /):
        cdef const PoolPlan* plan = &self.plan
        cdef Py_ssize_t boxes = size_of(plan.grid.counts)
        cdef Py_ssize_t parts_size = boxes * plan.parts * box_room(plan)
        cdef Regions shared = regions_at(NULL)
        cdef PoolJob job
        job.plan = plan
        job.x = plain_buffer(address(x), plan.x_storage)
        job.y = plain_buffer(address(y), plan.y_storage)
        job.indices = <int32_t*>address(indices)
        if plan.parts > 1:
            take_buffer(&shared, plan, parts_size)
            memory = empty(shared.scratch.size, "u1")
            shared = regions_at(address(memory))
            job.part_results = take_buffer(&shared, plan, parts_size)
            run_tasks(part_task, &job, boxes * plan.parts, self.scratch, plan.threaded)
        run_tasks(box_task, &job, boxes, self.scratch, plan.threaded)
