"""Pooling. A task takes one tile of the result through a pass for each axis, in its own cache."""
from libc.stdint cimport int32_t

from common.integers cimport ceil_div, round_up
from common.storage cimport NATIVE
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, lane_int, real
from pool.fold cimport BESIDE, SCAN, WITHIN, Walk
from pool.passes cimport (DIMS, Spare, View, crop, dense_view, lanes_to_rows, merge, next_view, pool_axis,
                          pool_two_axes, rows_to_lanes)
from pool.taps cimport ARGMAX, INDEX_ZERO, MAX, MEAN, Buffer, Reduction, shifted
from pool.windows cimport Axis, Range, Run, Windows, find_windows

from numpy import empty


cdef TaskRunner run_tasks = import_task_runner()
lanes = LANES

cdef enum:
    AXES = 3

cdef struct Job:
    Axis[AXES] axes
    View x, y
    int32_t* indices
    Reduction how
    Py_ssize_t[DIMS] tile, tiles  # a tile's shape, and how many there are along each dimension
    int last_axis  # that is pooled
    int transposed_axis  # from this axis on, earlier dimensions lie in the lanes; AXES for none
    int fused_axis  # reduced in the next one's pass; AXES for none
    Walk[AXES] walks
    Py_ssize_t pass_size, tile_size  # elements in a buffer for a pass's result, and in one for a tile's
    Py_ssize_t parts  # tasks that share a tile, each with some of the taps along `parted_axis`
    int parted_axis
    Buffer part_results

cdef struct Tile:
    Range[DIMS] outputs
    Py_ssize_t[DIMS] shape
    Range[AXES] taps
    Run* runs
    Spare spare


cdef inline Py_ssize_t buffer_bytes(const Job* job, Py_ssize_t size) noexcept nogil:
    return size * sizeof(real) * (2 if job.how == ARGMAX else 1)


cdef inline Buffer carve(const Job* job, char** memory, Py_ssize_t size) noexcept nogil:
    cdef Buffer buffer = Buffer(memory[0], NULL, NATIVE)
    if job.how == ARGMAX:
        buffer.indices = <lane_int*>memory[0] + size
    memory[0] += buffer_bytes(job, size)
    return buffer


cdef inline Py_ssize_t run_bytes(const Job* job) noexcept nogil:
    return round_up((job.tile[1] + job.tile[2] + job.tile[3]) * sizeof(Run), 64)


cdef inline Tile open_tile(const Job* job, Py_ssize_t index, char** memory) noexcept nogil:
    cdef Tile tile
    cdef Py_ssize_t dim, start
    for dim in reversed(range(DIMS)):
        start = 0
        if job.tiles[dim] > 1:
            start = index % job.tiles[dim] * job.tile[dim]
            index //= job.tiles[dim]
        tile.shape[dim] = min(job.tile[dim], job.y.shape[dim] - start)
        tile.outputs[dim] = Range(start, start + tile.shape[dim])
    for dim in range(AXES):
        tile.taps[dim] = Range(0, job.axes[dim].taps)
    tile.runs = <Run*>memory[0]
    memory[0] += run_bytes(job)
    tile.spare.free = carve(job, memory, job.pass_size)
    tile.spare.taken = carve(job, memory, job.pass_size)
    return tile


cdef void run_passes(const Job* job, Tile* tile, const View* target) noexcept nogil:
    cdef Windows[AXES] windows
    cdef View result, view = job.x
    cdef Run* runs = tile.runs
    cdef int axis
    cdef bint narrows = target.data.storage != NATIVE and job.walks[job.last_axis] == SCAN  # which a scan cannot do
    crop(&view, 0, tile.outputs[0])
    crop(&view, DIMS - 1, tile.outputs[DIMS - 1])
    for axis in range(AXES):
        windows[axis].reach = tile.outputs[axis + 1]
        if job.axes[axis].pooled:
            windows[axis] = find_windows(&job.axes[axis], tile.outputs[axis + 1], tile.taps[axis], runs)
            runs += windows[axis].count
        crop(&view, axis + 1, windows[axis].reach)
    for axis in range(AXES):
        if not job.axes[axis].pooled:
            continue
        if axis == job.transposed_axis:
            view = rows_to_lanes(view, axis + 1, &tile.spare, job.how)
        if axis == job.fused_axis:
            continue
        if axis == job.last_axis and job.transposed_axis == AXES and not narrows:
            result = target[0]
        else:
            result = view
            result.shape[axis + 1] = tile.shape[axis + 1]
            if axis == job.fused_axis + 1:
                result.shape[axis] = tile.shape[axis]
            result = next_view(&tile.spare, result.shape, True)
        if axis == job.fused_axis + 1:
            pool_two_axes(&view, &result, axis, &windows[axis - 1], job.how)
        else:
            pool_axis(&view, &result, axis + 1, &windows[axis], job.walks[axis], job.how)
        view = result
    if job.transposed_axis < AXES:
        lanes_to_rows(view.data, target, job.transposed_axis + 1, &tile.spare, job.how)
    elif narrows:
        merge(&view, 1, 0, target, job.how)


cdef void pool_tile(const Job* job, Tile* tile, const View* target, char* memory) noexcept nogil:
    """Halve long windows until the pieces are short. That bounds both scratch and the rounding error of sums."""
    cdef int axis = 0
    while tile.taps[axis].stop - tile.taps[axis].start <= job.axes[axis].piece:
        axis += 1
        if axis == AXES:
            run_passes(job, tile, target)
            return
    cdef Range taps = tile.taps[axis]
    cdef View first = dense_view(carve(job, &memory, 2 * job.tile_size), tile.shape), second = first
    second.data = shifted(first.data, job.tile_size)
    tile.taps[axis].stop = (taps.start + taps.stop) // 2
    pool_tile(job, tile, &first, memory)
    tile.taps[axis] = Range(tile.taps[axis].stop, taps.stop)
    pool_tile(job, tile, &second, memory)
    tile.taps[axis] = taps
    merge(&first, 2, job.tile_size, target, job.how)


cdef void write_indices(const Job* job, const Tile* tile, const lane_int* found, int32_t* indices) noexcept nogil:
    """Add to each index the position of its window."""
    cdef int32_t* origins[AXES]
    cdef int32_t* free = <int32_t*>tile.spare.free.values
    cdef Py_ssize_t axis, i, plane, depth, row, column, width = tile.shape[3], channels = tile.shape[4]
    cdef const Py_ssize_t* stride = &job.y.stride[0]
    cdef Windows windows
    cdef Run run
    for axis in range(AXES):
        windows = find_windows(&job.axes[axis], tile.outputs[axis + 1], Range(0, 1), tile.runs)
        origins[axis] = free
        for run in windows.runs[:windows.count]:
            for i in range(run.repeats):
                free[i] = (windows.reach.start + run.first + i * run.advance) * job.axes[axis].pitch
            free += run.repeats
    cdef int32_t origin
    cdef int32_t* to
    for plane in range(tile.shape[0]):
        for depth in range(tile.shape[1]):
            for row in range(tile.shape[2]):
                to = indices + plane * stride[0] + depth * stride[1] + row * stride[2]
                origin = origins[0][depth] + origins[1][row]
                if stride[3] == 1:
                    for column in range(width):
                        to[column] = found[column] - INDEX_ZERO + origin + origins[2][column]
                else:
                    for column in range(width):
                        for i in range(channels):
                            to[i] = found[column * channels + i] - INDEX_ZERO + origin + origins[2][column]
                        to += stride[3]
                found += width * channels


cdef inline View part_result(const Job* job, const Tile* tile, Py_ssize_t index) noexcept nogil:
    return dense_view(shifted(job.part_results, index * job.tile_size), tile.shape)


cdef void pool_part(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef char* memory = worker.scratch
    cdef Tile tile = open_tile(job, index // job.parts, &memory)
    cdef Py_ssize_t part = index % job.parts, taps = job.axes[job.parted_axis].taps
    cdef View target = part_result(job, &tile, index)
    tile.taps[job.parted_axis] = Range(taps * part // job.parts, taps * (part + 1) // job.parts)
    pool_tile(job, &tile, &target, memory)


cdef void finish_tile(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef char* memory = worker.scratch
    cdef Tile tile = open_tile(job, index, &memory)
    cdef View parts, y = job.y
    cdef Py_ssize_t dim, offset = 0
    for dim in range(DIMS):
        offset += tile.outputs[dim].start * y.stride[dim]
        y.shape[dim] = tile.shape[dim]
    y.data = shifted(y.data, offset)
    cdef View target = dense_view(carve(job, &memory, job.tile_size), tile.shape) if job.how == ARGMAX else y
    if job.parts > 1:
        parts = part_result(job, &tile, index * job.parts)
        merge(&parts, job.parts, job.tile_size, &target, job.how)
    else:
        pool_tile(job, &tile, &target, memory)
    if job.how == ARGMAX:
        merge(&target, 1, 0, &y, MAX)
        write_indices(job, &tile, target.data.indices, job.indices + offset)


cdef class Kernel:
    """Carries out a `ndnn._cpu.pool.Plan`."""

    cdef Job job
    cdef Py_ssize_t tile_count, scratch_bytes
    cdef bint threaded

    def __init__(self, problem, plan):
        cdef Job* job = &self.job
        cdef Buffer data = Buffer(NULL, NULL, problem.dtype.num)
        cdef Py_ssize_t[DIMS] x_shape, y_shape
        cdef Py_ssize_t dim, pitch = 1
        self.threaded, self.tile_count = plan.threaded, plan.tiles
        x_shape[0] = y_shape[0] = plan.planes
        x_shape[DIMS - 1] = y_shape[DIMS - 1] = plan.channels
        for dim in reversed(range(AXES)):
            axis, piece = plan.axes[dim], plan.pieces[dim]
            job.axes[dim] = Axis(
                axis.size, axis.out, axis.kernel, axis.stride, axis.dilation, axis.before, axis.after, axis.spare,
                problem.exclusive, axis.pooled, axis.taps, piece, pitch, 1 / <double>(1 << (piece - 1).bit_length()))
            x_shape[dim + 1], y_shape[dim + 1] = axis.size, axis.out
            job.walks[dim] = {"beside": BESIDE, "within": WITHIN, "scan": SCAN}[plan.route.walks[dim]]
            pitch *= axis.size
            if axis.pooled:
                job.last_axis = max(job.last_axis, dim)
        job.x, job.y = dense_view(data, x_shape), dense_view(data, y_shape)
        job.how = {"mean": MEAN, "max": MAX, "argmax": ARGMAX}[plan.reduction]
        job.tile_size = 1
        for dim in range(DIMS):
            job.tile[dim] = plan.tile[dim]
            job.tiles[dim] = ceil_div(y_shape[dim], job.tile[dim])
            job.tile_size *= job.tile[dim]
        job.tile_size = round_up(job.tile_size, 16)
        job.pass_size = round_up(plan.pass_size + AXES, 16)
        job.transposed_axis = AXES if plan.route.transposed_axis is None else plan.route.transposed_axis
        job.fused_axis = AXES if plan.route.fused_axis is None else plan.route.fused_axis
        job.parts, job.parted_axis = plan.parts, plan.parted_axis
        self.scratch_bytes = run_bytes(job) + buffer_bytes(job, 2 * job.pass_size + plan.held_tiles * job.tile_size)

    def __call__(self, x, y, indices, /):
        cdef Job job = self.job
        cdef Py_ssize_t part_count = self.tile_count * job.parts
        cdef char* memory
        job.x.data.values = <char*>address(x)
        job.y.data.values = <char*>address(y)
        job.indices = <int32_t*>address(indices)
        if job.parts > 1:
            part_results = empty(buffer_bytes(&job, part_count * job.tile_size), "u1")
            memory = <char*>address(part_results)
            job.part_results = carve(&job, &memory, part_count * job.tile_size)
            run_tasks(pool_part, &job, part_count, self.scratch_bytes, True)
        run_tasks(finish_tile, &job, self.tile_count, self.scratch_bytes, self.threaded)
