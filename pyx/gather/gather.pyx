"""Resizing, and the gradients of resizing and of pooling. A task computes one box of the result."""
from libc.stdint cimport int32_t
from libc.string cimport memset

from common.scratch cimport one_region
from common.storage cimport NATIVE, Storage
from common.tasks cimport Task, TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real
from gather.maxima cimport MOST_TAPS, Maxima, follow_maxima
from gather.passes cimport UNROLL, run_pass
from gather.planes cimport move_planes, staged_view
from gather.scatter cimport Sums, scatter, sums_of
from gather.table cimport ALONG, Table, Term, Walk, count_of, list_terms, prepare
from gather.taps cimport Gather, Taps, windows_over
from gather.view cimport (AXES, CHANNELS, DIMENSIONS, WIDTH, Box, View, dense_view, emit_totals, find_box, range_of,
                          size_of, view_of)
from pool.windows cimport Range

cdef TaskRunner run_tasks = import_task_runner()

lanes, unroll, most_followed_taps = LANES, UNROLL, MOST_TAPS
tables_bytes, taps_bytes, term_bytes = AXES * sizeof(Table), sizeof(Taps), sizeof(Term)

cdef enum:
    # In a plane of so few boxes, each has a table of its own. So tasks take one place of every plane in turn.
    FEW_PLACES = 3

cdef Taps one_tap = Taps(first=0, count=1)
cdef real one_weight = 1
cdef Table one_row = Table(targets=Range(0, 1), first_tap=0, piece=1, reach=Range(0, 1), tap_step=1, taps=&one_tap,
                           weights=&one_weight, terms=NULL, source_length=0, target_length=0)

cdef struct Division:
    Py_ssize_t[DIMENSIONS] source_shape, target_shape, box, boxes
    Gather[AXES] gathers
    Storage storage
    bint in_totals  # whether sums are gathered in float64, at the start of scratch
    Py_ssize_t scratch_bytes
    bint threaded

cdef struct Pass:
    Py_ssize_t axis, piece
    Walk walk
    Py_ssize_t taps, weights, terms, result  # offsets in scratch

cdef struct Route:
    Pass[AXES] passes
    Py_ssize_t count
    bint fused  # whether the two passes, along the height and then the width, are made as one
    bint transposed  # whether the passes see the planes of a box as its channels
    Py_ssize_t tables, staged  # offsets in scratch

cdef struct Job:
    const Division* division
    const Route* route
    const void* source
    const int32_t* indices
    void* target


cdef void clear_tables(const Job* job, char* scratch) noexcept nogil:
    cdef Table* tables = <Table*>(scratch + job.route.tables)
    cdef const Pass* each
    cdef Py_ssize_t i
    for i in range(job.route.count):
        each = &job.route.passes[i]
        tables[i] = Table(targets=Range(0, 0), first_tap=0, piece=each.piece, reach=Range(0, 0),
                          tap_step=job.division.gathers[each.axis].tap_step, taps=<Taps*>(scratch + each.taps),
                          weights=<real*>(scratch + each.weights), terms=<Term*>(scratch + each.terms),
                          source_length=0, target_length=0)


cdef void gather_piece(const Job* job, const Box* box, const Py_ssize_t* first_taps, const View* result,
                       char* scratch) noexcept nogil:
    """Take the box through every pass, with a piece of each target's taps."""
    cdef const Division* division = job.division
    cdef Table* tables = <Table*>(scratch + job.route.tables)
    cdef const Pass* each
    cdef const Table* rows = &tables[0] if job.route.fused else &one_row
    cdef bint is_new
    cdef Box reach = box[0]
    cdef View source, target
    cdef Py_ssize_t i, dim
    for i in range(job.route.count):
        each = &job.route.passes[i]
        dim = each.axis + 1
        is_new = prepare(&tables[i], &division.gathers[each.axis], range_of(box, dim), first_taps[i])
        if is_new and each.walk == ALONG:  # if that is fused, every box has the same rows
            list_terms(&tables[i], rows, division.source_shape[WIDTH] * box.shape[CHANNELS], box.shape[CHANNELS])
        reach.start[dim], reach.shape[dim] = tables[i].reach.start, count_of(tables[i].reach)
    source = view_of(job.source, division.source_shape, &reach, division.storage)
    if job.route.transposed:
        move_planes(&source, <real*>(scratch + job.route.staged), True)
        source = staged_view(&source, scratch + job.route.staged)
        reach.shape[0], reach.shape[CHANNELS] = 1, box.shape[0]
    for i in range(job.route.fused, job.route.count):
        each = &job.route.passes[i]
        dim = each.axis + 1
        reach.shape[dim] = box.shape[dim]
        target = result[0] if i == job.route.count - 1 else dense_view(scratch + each.result, reach.shape, NATIVE)
        run_pass(&source, &target, dim, job.route.fused, rows, &tables[i], each.walk)
        source = target


cdef bint next_piece(const Job* job, Py_ssize_t* first_taps) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(job.route.count):
        first_taps[i] += job.route.passes[i].piece
        if first_taps[i] < job.division.gathers[job.route.passes[i].axis].most_taps:
            return True
        first_taps[i] = 0
    return False


cdef void gather_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Division* division = job.division
    cdef Py_ssize_t[AXES] first_taps = [0, 0, 0]
    cdef Py_ssize_t planes = division.boxes[0], places = size_of(division.boxes) // planes
    cdef Box box
    if places <= FEW_PLACES:
        index = index % planes * places + index // planes
    find_box(&box, index, division.target_shape, division.box, division.boxes)
    cdef View target = view_of(job.target, division.target_shape, &box, division.storage)
    if worker.memo < 0:
        clear_tables(job, worker.scratch)
        worker.memo = 0
    if not (division.in_totals or job.route.transposed):
        gather_piece(job, &box, first_taps, &target, worker.scratch)
        return
    cdef View part = dense_view(worker.scratch + job.route.passes[job.route.count - 1].result, box.shape, NATIVE)
    if job.route.transposed:
        part = staged_view(&part, part.data)
        gather_piece(job, &box, first_taps, &part, worker.scratch)
        move_planes(&target, <real*>part.data, False)
        return
    cdef double* totals = <double*>worker.scratch
    cdef Py_ssize_t i, size = size_of(box.shape)
    memset(totals, 0, size * sizeof(double))
    while True:
        gather_piece(job, &box, first_taps, &part, worker.scratch)
        for i in range(size):
            totals[i] += (<real*>part.data)[i]
        if not next_piece(job, first_taps):
            break
    emit_totals(totals, &target)


cdef void scatter_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Division* division = job.division
    cdef Box box, windows
    cdef Range reaching
    cdef Py_ssize_t dim
    find_box(&box, index, division.target_shape, division.box, division.boxes)
    windows = box
    for dim in range(1, CHANNELS):
        reaching = windows_over(&division.gathers[dim - 1], range_of(&box, dim))
        windows.start[dim], windows.shape[dim] = reaching.start, max(count_of(reaching), 0)
    cdef View dx = view_of(job.target, division.target_shape, &box, division.storage)
    cdef View target = dense_view(worker.scratch, box.shape, NATIVE) if division.in_totals else dx
    cdef Sums sums = sums_of(&target, &box, division.target_shape, division.in_totals)
    memset(sums.data, 0, size_of(box.shape) * (sizeof(double) if division.in_totals else sizeof(real)))
    scatter(sums, job.source, job.indices, division.source_shape, &windows, division.storage)
    if division.in_totals:
        emit_totals(<double*>sums.data, &dx)


cdef void maxima_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef const Division* division = job.division
    cdef Maxima maxima = Maxima(dy=job.source, indices=job.indices, dx=job.target,
                                channels=division.target_shape[CHANNELS])
    cdef Box box
    find_box(&box, index, division.target_shape, division.box, division.boxes)
    follow_maxima(&maxima, division.gathers, &box, <Taps*>worker.scratch, division.storage)


cdef int run(Task task, const Job* job) except -1:
    return run_tasks(task, job, size_of(job.division.boxes), one_region(job.division.scratch_bytes),
                     job.division.threaded)


cdef class WeightedGather:
    cdef Division division
    cdef Route route

    def __init__(self, Division division, Route route):
        self.division, self.route = division, route

    def __call__(self, source, target, /):
        cdef Job job = Job(division=&self.division, route=&self.route, source=address(source), indices=NULL,
                           target=address(target))
        run(gather_task, &job)


cdef class MaxPoolGradient:
    cdef Division division
    cdef Task task

    def __init__(self, Division division, bint by_pixel):
        self.division = division
        self.task = maxima_task if by_pixel else scatter_task

    def __call__(self, dy, x, indices, dx, /):
        cdef Job job = Job(division=&self.division, route=NULL, source=address(dy),
                           indices=<const int32_t*>address(indices), target=address(dx))
        run(self.task, &job)
