"""Pooling. ndnn._cpu.pool plans it.

A window's maximum or mean can be taken one axis at a time. So a task takes one box of the result through a pass for
each axis, in its own cache. Long windows are halved into pieces, whose results are merged. With too few boxes, several
tasks each take a part of every window. It assumes that x and y are dense, and that every window holds an element of x.
"""
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from common.integers cimport round_up
from common.scratch cimport one_region
from common.storage cimport NATIVE, Storage
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport CACHE_LINE, LANES, lane_int, opaque_index, real
from pool.fold cimport SCAN, Walk
from pool.image cimport is_integer
from pool.passes cimport (DIMS, Turns, View, convert, crop, dense_view, lanes_to_rows, merge, next_view, pool_axis,
                          pool_two_axes, rows_to_lanes)
from pool.taps cimport ARGMAX, INDEX_ZERO, MAX, UNROLL, Buffer, Reduction, shifted
from pool.windows cimport Range, Series, Sweep, Windows, find_windows

from numpy import empty

cdef TaskRunner run_tasks = import_task_runner()
lanes, unroll = LANES, UNROLL

cdef enum:
    AXES = 3  # the dimensions between planes and channels

cdef struct PoolPlan:
    Py_ssize_t[DIMS] x_shape, y_shape
    Py_ssize_t[DIMS] box, boxes  # a box's shape, and how many there are along each dimension
    Sweep[AXES] sweeps
    Walk[AXES] walks
    Reduction how
    Storage x_storage, y_storage
    int last_axis  # that is pooled
    int transposed_axis  # from this axis on, earlier dimensions lie in the lanes; AXES for none
    int fused_axis  # reduced in the next one's pass; AXES for none
    Py_ssize_t pass_size, box_size  # elements in a buffer for a pass's result, and in one for a box's
    Py_ssize_t held_boxes  # how many of the latter a task needs
    Py_ssize_t parts  # tasks that share a box, each with some of the taps along `parted_axis`
    int parted_axis
    bint threaded

cdef struct Job:
    const PoolPlan* plan
    View x, y
    int32_t* indices
    Buffer part_results

cdef struct Box:
    Range[DIMS] outputs
    Py_ssize_t[DIMS] shape
    Range[AXES] taps  # of each window, that are being reduced
    Series* all_series
    Turns turns


cdef inline Py_ssize_t buffer_bytes(const Job* job, Py_ssize_t size) noexcept nogil:
    return size * sizeof(real) * (2 if job.plan.how == ARGMAX else 1)


cdef inline Buffer carve(const Job* job, char** memory, Py_ssize_t size) noexcept nogil:
    cdef Buffer buffer = Buffer(values=memory[0], indices=NULL, storage=NATIVE)
    if job.plan.how == ARGMAX:
        buffer.indices = <lane_int*>memory[0] + size
    memory[0] += buffer_bytes(job, size)
    return buffer


cdef inline Py_ssize_t series_bytes(const Job* job) noexcept nogil:
    return round_up((job.plan.box[1] + job.plan.box[2] + job.plan.box[3]) * sizeof(Series), CACHE_LINE)


cdef inline Box open_box(const Job* job, Py_ssize_t index, char** memory) noexcept nogil:
    cdef Box box
    cdef Py_ssize_t dim, start
    for dim in reversed(range(DIMS)):
        start = 0
        if job.plan.boxes[dim] > 1:
            start = index % job.plan.boxes[dim] * job.plan.box[dim]
            index //= job.plan.boxes[dim]
        box.shape[dim] = min(job.plan.box[dim], job.y.shape[dim] - start)
        box.outputs[dim] = Range(start, start + box.shape[dim])
    for dim in range(AXES):
        box.taps[dim] = Range(0, job.plan.sweeps[dim].most_taps)
    box.all_series = <Series*>memory[0]
    memory[0] += series_bytes(job)
    box.turns.free = carve(job, memory, job.plan.pass_size)
    box.turns.taken = carve(job, memory, job.plan.pass_size)
    return box


cdef void run_passes(const Job* job, Box* box, const View* target) noexcept nogil:
    cdef Windows[AXES] windows
    cdef View result, view = job.x
    cdef Series* all_series = box.all_series
    cdef int axis
    # A scan writes only the compute type, so another pass must narrow its result.
    cdef bint narrows = target.data.storage != NATIVE and job.plan.walks[job.plan.last_axis] == SCAN
    crop(&view, 0, box.outputs[0])
    crop(&view, DIMS - 1, box.outputs[DIMS - 1])
    for axis in range(AXES):
        windows[axis].reach = box.outputs[axis + 1]
        if job.plan.sweeps[axis].pooled:
            windows[axis] = find_windows(&job.plan.sweeps[axis], box.outputs[axis + 1], box.taps[axis], all_series)
            all_series += windows[axis].count
        crop(&view, axis + 1, windows[axis].reach)
    if is_integer(view.data.storage):
        result = next_view(&box.turns, view.shape, False)
        convert(&view, &result)
        view = result
    for axis in range(AXES):
        if not job.plan.sweeps[axis].pooled:
            continue
        if axis == job.plan.transposed_axis:
            view = rows_to_lanes(view, axis + 1, &box.turns, job.plan.how)
        if axis == job.plan.fused_axis:
            continue
        if axis == job.plan.last_axis and job.plan.transposed_axis == AXES and not narrows:
            result = target[0]
        else:
            result = view
            result.shape[axis + 1] = box.shape[axis + 1]
            if axis == job.plan.fused_axis + 1:
                result.shape[axis] = box.shape[axis]
            result = next_view(&box.turns, result.shape, True)
        if axis == job.plan.fused_axis + 1:
            pool_two_axes(&view, &result, axis, &windows[axis - 1], job.plan.how)
        else:
            pool_axis(&view, &result, axis + 1, &windows[axis], job.plan.walks[axis], job.plan.how)
        view = result
    if job.plan.transposed_axis < AXES:
        lanes_to_rows(view.data, target, job.plan.transposed_axis + 1, &box.turns, job.plan.how)
    elif narrows:
        merge(&view, 1, 0, target, job.plan.how)


cdef void pool_box(const Job* job, Box* box, const View* target, char* memory) noexcept nogil:
    """Halve long windows until the pieces are short. That bounds both scratch and the rounding error of sums."""
    cdef int axis = 0
    while box.taps[axis].stop - box.taps[axis].start <= job.plan.sweeps[axis].piece:
        axis += 1
        if axis == AXES:
            run_passes(job, box, target)
            return
    cdef Range taps = box.taps[axis]
    cdef View first = dense_view(carve(job, &memory, 2 * job.plan.box_size), box.shape), second = first
    second.data = shifted(first.data, job.plan.box_size)
    box.taps[axis].stop = (taps.start + taps.stop) // 2
    pool_box(job, box, &first, memory)
    box.taps[axis] = Range(box.taps[axis].stop, taps.stop)
    pool_box(job, box, &second, memory)
    box.taps[axis] = taps
    merge(&first, 2, job.plan.box_size, target, job.plan.how)


cdef inline void add_origins(const lane_int* found, int32_t origin, const int32_t* origins, int step, int32_t* indices,
                             Py_ssize_t count) noexcept nogil:
    """In pieces of a constant length, which become vectors. The last one overlaps the one before it."""
    cdef int32_t[LANES] piece
    cdef Py_ssize_t start, at, i
    for start from 0 <= start < count by LANES:
        at = min(start, count - LANES)
        if at < 0:
            for i in range(count):
                indices[opaque_index(i)] = found[i] - INDEX_ZERO + origin + origins[i * step]
            return
        for i in range(LANES):
            piece[i] = found[at + i] - INDEX_ZERO + origin + origins[(at + i) * step]
        memcpy(indices + at, piece, sizeof(piece))


cdef void write_indices(const Job* job, const Box* box, const lane_int* found, int32_t* indices) noexcept nogil:
    """Add to each index the position of its window."""
    cdef int32_t* origins[AXES]
    cdef int32_t* free = <int32_t*>box.turns.free.values
    cdef Py_ssize_t axis, i, plane, depth, row, column
    cdef Py_ssize_t height = box.shape[2], width = box.shape[3], channels = box.shape[4]
    cdef const Py_ssize_t* stride = &job.y.stride[0]
    cdef Windows windows
    cdef Series series
    for axis in range(AXES):
        windows = find_windows(&job.plan.sweeps[axis], box.outputs[axis + 1], Range(0, 1), box.all_series)
        origins[axis] = free
        for series in windows.all_series[:windows.count]:
            for i in range(series.repeats):
                free[i] = (windows.reach.start + series.first + i * series.advance) * job.plan.sweeps[axis].pitch
            free += series.repeats
    cdef int32_t origin
    cdef int32_t* to
    if stride[2] == width and box.shape[0] > 1:  # the planes share a table, in which the rows are joined
        for row in range(height):
            for column in range(width):
                free[row * width + column] = origins[1][row] + origins[2][column]
        origins[1][0], origins[2] = 0, free
        height, width = 1, height * width
    for plane in range(box.shape[0]):
        for depth in range(box.shape[1]):
            for row in range(height):
                to = indices + plane * stride[0] + depth * stride[1] + row * stride[2]
                origin = origins[0][depth] + origins[1][row]
                if stride[3] == 1:
                    add_origins(found, origin, origins[2], 1, to, width)
                else:
                    for column in range(width):
                        add_origins(found + column * channels, origin, origins[2] + column, 0, to, channels)
                        to += stride[3]
                found += width * channels


cdef inline View part_result(const Job* job, const Box* box, Py_ssize_t index) noexcept nogil:
    return dense_view(shifted(job.part_results, index * job.plan.box_size), box.shape)


cdef void part_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef char* memory = worker.scratch
    cdef Box box = open_box(job, index // job.plan.parts, &memory)
    cdef Py_ssize_t part = index % job.plan.parts, taps = job.plan.sweeps[job.plan.parted_axis].most_taps
    cdef View target = part_result(job, &box, index)
    box.taps[job.plan.parted_axis] = Range(taps * part // job.plan.parts, taps * (part + 1) // job.plan.parts)
    pool_box(job, &box, &target, memory)


cdef void box_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef char* memory = worker.scratch
    cdef Box box = open_box(job, index, &memory)
    cdef View parts, y = job.y
    cdef Py_ssize_t dim, offset = 0
    for dim in range(DIMS):
        offset += box.outputs[dim].start * y.stride[dim]
        y.shape[dim] = box.shape[dim]
    y.data = shifted(y.data, offset)
    cdef View target = y
    if job.plan.how == ARGMAX or is_integer(y.data.storage):
        target = dense_view(carve(job, &memory, job.plan.box_size), box.shape)
    if job.plan.parts > 1:
        parts = part_result(job, &box, index * job.plan.parts)
        merge(&parts, job.plan.parts, job.plan.box_size, &target, job.plan.how)
    else:
        pool_box(job, &box, &target, memory)
    if is_integer(y.data.storage):
        convert(&target, &y)
    elif job.plan.how == ARGMAX:
        merge(&target, 1, 0, &y, MAX)
    if job.plan.how == ARGMAX:
        write_indices(job, &box, target.data.indices, job.indices + offset)


cdef class Pool:
    cdef PoolPlan plan
    cdef Job job
    cdef Py_ssize_t box_count, scratch_bytes

    def __init__(self, PoolPlan plan):
        cdef int dim
        self.plan = plan
        self.job.plan = &self.plan
        self.job.x = dense_view(Buffer(values=NULL, indices=NULL, storage=plan.x_storage), plan.x_shape)
        self.job.y = dense_view(Buffer(values=NULL, indices=NULL, storage=plan.y_storage), plan.y_shape)
        self.box_count = 1
        for dim in range(DIMS):
            self.box_count *= plan.boxes[dim]
        self.scratch_bytes = series_bytes(&self.job)
        self.scratch_bytes += buffer_bytes(&self.job, 2 * plan.pass_size + plan.held_boxes * plan.box_size)

    def __call__(self, x, y, indices, /):
        cdef Job job = self.job
        cdef Py_ssize_t part_count = self.box_count * job.plan.parts
        cdef char* memory
        job.x.data.values = <char*>address(x)
        job.y.data.values = <char*>address(y)
        job.indices = <int32_t*>address(indices)
        if job.plan.parts > 1:
            part_results = empty(buffer_bytes(&job, part_count * job.plan.box_size), "u1")
            memory = <char*>address(part_results)
            job.part_results = carve(&job, &memory, part_count * job.plan.box_size)
            run_tasks(part_task, &job, part_count, one_region(self.scratch_bytes), True)
        run_tasks(box_task, &job, self.box_count, one_region(self.scratch_bytes), job.plan.threaded)
