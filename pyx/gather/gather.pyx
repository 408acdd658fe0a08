"""Resizing, and the gradients of resizing and of pooling. ndnn._cpu.gather plans them. A task computes one box."""
from libc.stdint cimport int32_t
from libc.string cimport memset

from common.integers cimport Range
from common.regions cimport Regions, regions_at, take_region
from common.scratch cimport Scratch
from common.storage cimport NATIVE, Storage
from common.tasks cimport Task, TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real
from common.view cimport (AXES, CHANNELS, DEPTH, DIMS, HEIGHT, WIDTH, Box, Buffer, Grid, View, box_view, dense_view,
                          find_box, plain_buffer, range_of, set_range, size_of)
from gather.maxima cimport MOST_TAPS, Maxima, follow_maxima
from gather.passes cimport UNROLL, run_pass
from gather.planes cimport emit_planes, stage_planes, staged_view
from gather.scatter cimport BoxSums, scatter, sums_of
from gather.table cimport ACROSS, ALONG, TapTable, Walk, list_terms, prepare, take_table, take_terms
from gather.taps cimport Gather, Taps, windows_over
from gather.totals cimport emit_totals, take_totals

cdef TaskRunner run_tasks = import_task_runner()

lanes, unroll, most_followed_taps = LANES, UNROLL, MOST_TAPS

cdef Taps one_tap = Taps(first=0, count=1)
cdef real one_weight = 1
cdef TapTable one_row = TapTable(targets=Range(0, 1), first_tap=0, piece=1, reach=Range(0, 1), tap_step=1,
                                 taps=&one_tap, weights=&one_weight, has_zeros=False, terms=NULL, source_length=0,
                                 target_length=0, columns=NULL, sums=NULL)

cdef struct GatherPlan:
    Py_ssize_t[DIMS] source_shape
    Grid grid  # of the target
    Gather[AXES] gathers
    Storage storage, target_storage  # they differ only where integers become float32
    bint in_totals  # whether sums are gathered in float64
    bint threaded

cdef struct Pass:
    Py_ssize_t axis, piece
    Walk walk
    Py_ssize_t result_size  # the most elements that it writes
    Py_ssize_t reach  # the most sources that it reads along its axis

cdef struct Route:
    Pass[AXES] passes
    Py_ssize_t count
    bint fused  # whether the two passes, along the height and then the width, are made as one
    bint transposed  # whether the passes see the planes of a box as its channels
    Py_ssize_t staged_size  # the elements of a box's sources, if they are transposed

cdef struct GatherJob:
    const GatherPlan* plan
    const Route* route  # NULL for a maximum's gradient
    Buffer source, target
    const int32_t* indices

cdef struct GatherSpace:  # the first region of a thread's scratch, which lasts from one of its tasks to the next
    TapTable[AXES] tables  # for each pass
    Buffer[AXES] results  # of each pass that does not write the target itself
    Buffer staged
    double* totals


cdef inline Buffer take_buffer(Regions* regions, Py_ssize_t size) noexcept nogil:
    return plain_buffer(take_region(regions, size * sizeof(real)), NATIVE)


cdef GatherSpace take_space(Regions* regions, const GatherPlan* plan, const Route* route) noexcept nogil:
    cdef const Py_ssize_t* box = &plan.grid.box[0]
    cdef const Pass* each
    cdef Py_ssize_t i, length, taps
    cdef bint in_scratch
    cdef GatherSpace space
    memset(&space, 0, sizeof(space))
    take_region(regions, sizeof(GatherSpace))
    for i in range(route.count):
        each = &route.passes[i]
        space.tables[i] = take_table(regions, &plan.gathers[each.axis], box[each.axis + 1], each.piece)
        if each.walk == ALONG:
            length, taps = box[WIDTH] * box[CHANNELS], each.piece
            if route.fused:
                length *= box[HEIGHT]
                taps *= route.passes[0].piece
            space.tables[i].terms = take_terms(regions, length, taps)
        elif each.walk == ACROSS:  # with a vector to spare
            space.tables[i].columns = <real*>take_buffer(regions, (each.reach * box[CHANNELS] + 1) * LANES).values
            space.tables[i].sums = <real*>take_buffer(regions, (box[WIDTH] * box[CHANNELS] + 1) * LANES).values
        if i == route.count - 1:
            in_scratch = plan.in_totals or route.transposed
        else:
            in_scratch = not route.fused
        if in_scratch:
            space.results[i] = take_buffer(regions, each.result_size)
    if route.transposed:
        space.staged = take_buffer(regions, route.staged_size)
    if plan.in_totals:
        space.totals = take_totals(regions, box)
    return space


cdef void gather_piece(const GatherJob* job, GatherSpace* space, const Box* box, const Py_ssize_t* first_taps,
                       const View* result) noexcept nogil:
    """Take the box through every pass, with a piece of each target's taps."""
    cdef const GatherPlan* plan = job.plan
    cdef const Route* route = job.route
    cdef const TapTable* rows = &space.tables[0] if route.fused else &one_row
    cdef const Pass* each
    cdef TapTable* table
    cdef Box reach = box[0]
    cdef Py_ssize_t i, dim, channels = box.shape[CHANNELS]
    cdef bint is_new
    for i in range(route.count):
        each = &route.passes[i]
        table = &space.tables[i]
        dim = each.axis + 1
        is_new = prepare(table, &plan.gathers[each.axis], range_of(box, dim), first_taps[i])
        if is_new and each.walk == ALONG:  # in a fused pass, every box has the same rows
            list_terms(table, rows, plan.source_shape[WIDTH] * channels, channels)
        set_range(&reach, dim, table.reach)

    cdef View target, source = box_view(job.source, plan.source_shape, &reach)
    if route.transposed:
        source = stage_planes(&source, space.staged)
    cdef Py_ssize_t first_pass = 1 if route.fused else 0
    for i in range(first_pass, route.count):
        each = &route.passes[i]
        dim = each.axis + 1
        if i == route.count - 1:
            target = result[0]
        else:
            target = source
            target.shape[dim] = box.shape[dim]
            target = dense_view(space.results[i], target.shape)
        run_pass(&source, &target, dim, route.fused, rows, &space.tables[i], each.walk)
        source = target


cdef bint next_piece(const GatherJob* job, Py_ssize_t* first_taps) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(job.route.count):
        first_taps[i] += job.route.passes[i].piece
        if first_taps[i] < job.plan.gathers[job.route.passes[i].axis].most_taps:
            return True
        first_taps[i] = 0
    return False


cdef void gather_in_totals(const GatherJob* job, GatherSpace* space, const Box* box) noexcept nogil:
    cdef Py_ssize_t[AXES] first_taps = [0, 0, 0]
    cdef View piece = dense_view(space.results[job.route.count - 1], box.shape)
    cdef const real* sums = <const real*>piece.data.values
    cdef double* totals = space.totals
    cdef Py_ssize_t i, size = size_of(box.shape)
    memset(totals, 0, size * sizeof(double))
    while True:
        gather_piece(job, space, box, first_taps, &piece)
        for i in range(size):
            totals[i] += sums[i]
        if not next_piece(job, first_taps):
            return


cdef inline Box box_of(const GatherJob* job, Py_ssize_t index) noexcept nogil:
    """The width changes most slowly, as its table costs the most."""
    return find_box(&job.plan.grid, index, WIDTH)


cdef void gather_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GatherJob* job = <const GatherJob*>context
    cdef GatherSpace* space = <GatherSpace*>worker.scratch
    cdef Regions regions = regions_at(worker.scratch)
    if worker.memo < 0:
        space[0] = take_space(&regions, job.plan, job.route)
        worker.memo = 0
    cdef Box box = box_of(job, index)
    cdef View staged, target = box_view(job.target, job.plan.grid.shape, &box)
    cdef Py_ssize_t[AXES] first_taps = [0, 0, 0]
    if job.route.transposed:
        staged = dense_view(space.results[job.route.count - 1], box.shape)
        staged = staged_view(&staged, staged.data)
        gather_piece(job, space, &box, first_taps, &staged)
        emit_planes(staged.data, &target)
    elif job.plan.in_totals:
        gather_in_totals(job, space, &box)
        emit_totals(space.totals, &target)
    else:
        gather_piece(job, space, &box, first_taps, &target)


cdef void scatter_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GatherJob* job = <const GatherJob*>context
    cdef const GatherPlan* plan = job.plan
    cdef Box box = box_of(job, index), windows = box
    cdef Range reaching
    cdef Py_ssize_t dim
    for dim in range(DEPTH, CHANNELS):
        reaching = windows_over(&plan.gathers[dim - 1], range_of(&box, dim))
        reaching.stop = max(reaching.stop, reaching.start)
        set_range(&windows, dim, reaching)

    cdef View dx = box_view(job.target, plan.grid.shape, &box), target = dx
    cdef Py_ssize_t itemsize = sizeof(real)
    if plan.in_totals:  # the only region of scratch
        target = dense_view(plain_buffer(worker.scratch, NATIVE), box.shape)
        itemsize = sizeof(double)
    cdef BoxSums sums = sums_of(&target, &box, plan.grid.shape, plan.in_totals)
    memset(sums.data, 0, size_of(box.shape) * itemsize)
    scatter(sums, job.source.values, job.indices, plan.source_shape, &windows, plan.storage)
    if plan.in_totals:
        emit_totals(<double*>sums.data, &dx)


cdef inline Taps* take_columns(Regions* regions, const GatherPlan* plan) noexcept nogil:
    return <Taps*>take_region(regions, plan.grid.box[WIDTH] * sizeof(Taps))


cdef void maxima_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GatherJob* job = <const GatherJob*>context
    cdef Regions regions = regions_at(worker.scratch)
    cdef Maxima maxima = Maxima(dy=job.source.values, indices=job.indices, dx=job.target.values,
                                channels=job.plan.grid.shape[CHANNELS])
    cdef Box box = box_of(job, index)
    follow_maxima(&maxima, job.plan.gathers, &box, take_columns(&regions, job.plan), job.plan.storage)


cdef class Planned:
    cdef GatherPlan plan
    cdef Scratch scratch

    cdef int run(self, Task task, const Route* route, source, indices, target) except -1:
        cdef GatherJob job = GatherJob(plan=&self.plan, route=route,
                                       source=plain_buffer(address(source), self.plan.storage),
                                       target=plain_buffer(address(target), self.plan.target_storage),
                                       indices=<const int32_t*>address(indices))
        return run_tasks(task, &job, size_of(self.plan.grid.counts), self.scratch, self.plan.threaded)


cdef class WeightedGather(Planned):
    cdef Route route

    def __init__(self, GatherPlan plan, Route route):
        cdef Regions regions = regions_at(NULL)
        take_space(&regions, &plan, &route)
        self.plan = plan
        self.route = route
        self.scratch = regions.scratch

    def __call__(self, source, target, /):
        self.run(gather_task, &self.route, source, None, target)


cdef class MaxPoolGradient(Planned):
    cdef Task task

    def __init__(self, GatherPlan plan, bint by_pixel):
        cdef Regions regions = regions_at(NULL)
        if by_pixel:
            take_columns(&regions, &plan)
        elif plan.in_totals:
            take_totals(&regions, plan.grid.box)
        self.plan = plan
        self.task = maxima_task if by_pixel else scatter_task
        self.scratch = regions.scratch

    def __call__(self, dy, x, indices, dx, /):
        self.run(self.task, NULL, dy, indices, dx)
