"""The fully connected operator. ndnn._cpu.fc plans it.

A task is a box of rows and columns. Its sums go by chunks in registers, by slabs of chunks in the compute type, and
over slabs in float64. With too few boxes, each is cut along the depth too, and the parts are added up after.
x is dense, and the weight is packed or else contiguous along the axis that its reading names.
"""
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcpy

from common.activation cimport Activation, is_floor
from common.epilogue cimport activate_in_place
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, move_in, move_out, plain_move, prepare_epilogue
from common.scratch cimport no_scratch, one_region
from common.storage cimport NATIVE, Storage, element, for_storage, itemsize, load
from common.tasks cimport PyArrayObject, PyArray_STRIDE, TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real, v_all, v_store, vec
from product.dot cimport Dots, dots
from product.tile cimport PANEL, PANEL_VECTORS, TILE_ROWS, WIDEST, Outlet, Product, Run, multiply_chunk, packed_product

cdef TaskRunner run_tasks = import_task_runner()
lanes, panel, tile_rows, widest = LANES, PANEL, TILE_ROWS, WIDEST

cdef enum Reading:  # how a task gets at the weights, as in ndnn._cpu.compiled.fc
    PACKED
    IN_PLACE
    PACK_ROWS
    PACK_COLUMNS
    DOTS

cdef enum:
    PACK_BAND = 8  # rows of weights read side by side: about as many streams as a core follows

cdef struct Scratch:  # offsets in bytes
    Py_ssize_t row_at, y_at, copy, panels, sums, totals, epilogue, end

cdef struct FCPlan:
    Py_ssize_t rows, depth, columns, box_rows, box_columns, box_depth, chunk, slab
    Py_ssize_t copy_stride  # of the rows of x copied to scratch, or 0 to read them in place
    Reading reading
    Storage storage, y_storage
    bint x_transposed  # then it is always copied
    Activation activation
    bint threaded
    Scratch scratch

cdef struct FCJob:
    const FCPlan* plan
    const void* x
    const void* weight
    Py_ssize_t weight_stride
    const real* bias
    const void* residual
    void* y
    real* parts  # (parts, rows, columns), or NULL

cdef struct Box:
    Py_ssize_t part, row, rows, column, columns, stride
    real* sums


cdef inline void pack_rows(const void* weight, Py_ssize_t stride, Py_ssize_t depth, Py_ssize_t columns, real* panels,
                           Py_ssize_t panel_stride, Storage storage) noexcept nogil:
    cdef Py_ssize_t band, row, at, whole = columns // PANEL * PANEL
    cdef int i
    for band from 0 <= band < depth by PACK_BAND:
        for at from 0 <= at < whole by PANEL:
            for row in range(band, min(band + PACK_BAND, depth)):
                for i in range(PANEL_VECTORS):
                    v_store(panels + <size_t>at // PANEL * panel_stride + row * PANEL + i * LANES,
                            load(weight, row * stride + at + i * LANES, LANES, storage))
    if whole < columns:
        move_in(plain_move(element(weight, whole, storage), stride, panels + whole // PANEL * panel_stride, PANEL,
                           depth, columns - whole), False, storage)


cdef void pack_chunk(const FCJob* job, Py_ssize_t k, Py_ssize_t depth, Py_ssize_t column, Py_ssize_t columns,
                     real* panels, Py_ssize_t panel_stride) noexcept nogil:
    cdef Storage storage = job.plan.storage
    cdef Py_ssize_t at, length, stride = job.weight_stride
    if job.plan.reading == PACK_COLUMNS:
        for at from 0 <= at < columns by PANEL:
            length = min(columns - at, <Py_ssize_t>PANEL)
            move_in(plain_move(element(job.weight, (column + at) * stride + k, storage), stride,
                               panels + at // PANEL * panel_stride, PANEL, depth, length), True, storage)
    else:
        for_storage(storage, pack_rows, element(job.weight, k * stride + column, storage), stride, depth, columns,
                    panels, panel_stride)


cdef void multiply_fc_chunk(const FCJob* job, Product p, Py_ssize_t k, Py_ssize_t column, Py_ssize_t columns, bint add,
                            real* panels) noexcept nogil:
    cdef const FCPlan* plan = job.plan
    cdef Py_ssize_t depth = p.runs.length, whole = 0
    if plan.reading == PACKED:
        p.b_step, p.panel_stride = PANEL, plan.depth * PANEL
        p.b = <const real*>job.weight + column * plan.depth + k * PANEL
        # After the last chunk comes the next task's first.
        multiply_chunk(&p, depth, add, p.b + depth * PANEL if k + depth < plan.depth
                       else p.b - k * PANEL + plan.box_columns * plan.depth)
        return
    if plan.reading == IN_PLACE:
        whole = columns // LANES * LANES
        p.b = <const real*>job.weight + k * job.weight_stride + column
        p.b_step, p.panel_stride, p.vectors = job.weight_stride, PANEL, whole // LANES
        multiply_chunk(&p, depth, add, NULL)
    if whole < columns:
        p.b, p.b_step, p.panel_stride = panels, PANEL, (depth + 1) * PANEL  # the spare row spreads cache sets
        p.c, p.vectors = p.c + whole, ceil_div(columns - whole, LANES)
        pack_chunk(job, k, depth, column + whole, columns - whole, panels, p.panel_stride)
        multiply_chunk(&p, depth, add, NULL)


cdef inline Py_ssize_t box_count(const FCPlan* plan) noexcept nogil:
    return ceil_div(plan.rows, plan.box_rows) * ceil_div(plan.columns, plan.box_columns)


cdef Box locate_box(const FCPlan* plan, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef Py_ssize_t across = ceil_div(plan.columns, plan.box_columns), boxes = box_count(plan)
    cdef Box b
    b.part = index // boxes
    b.row, b.column = index % boxes // across * plan.box_rows, index % across * plan.box_columns
    b.rows, b.columns = min(plan.box_rows, plan.rows - b.row), min(plan.box_columns, plan.columns - b.column)
    b.stride, b.sums = round_up(b.columns, LANES), <real*>(scratch + plan.scratch.sums)
    return b


cdef void sum_slab(const FCJob* job, const Box* b, Py_ssize_t start, Py_ssize_t depth, const Outlet* outlet,
                   Worker* worker) noexcept nogil:
    cdef const FCPlan* plan = job.plan
    cdef Py_ssize_t i, at = b.row * plan.depth + start, a_stride = plan.copy_stride or plan.depth
    cdef Py_ssize_t* row_at = <Py_ssize_t*>(worker.scratch + plan.scratch.row_at)
    cdef Run run = Run(start=0, length=0)
    cdef Product p = packed_product(<const real*>element(job.x, at, plan.storage), row_at, b.rows, &run, NULL, 0,
                                    b.columns, b.sums)
    for i in range(b.rows):
        row_at[i] = i * a_stride
    if plan.copy_stride:
        if worker.memo != at and plan.x_transposed:
            move_in(plain_move(element(job.x, start * plan.rows + b.row, plan.storage), plan.rows,
                               worker.scratch + plan.scratch.copy, a_stride, b.rows, depth), True, plan.storage)
        elif worker.memo != at:
            move_in(plain_move(p.a, plan.depth, worker.scratch + plan.scratch.copy, a_stride, b.rows, depth), False,
                    plan.storage)
        worker.memo, p.a = at, <const real*>(worker.scratch + plan.scratch.copy)
    while run.start < depth:
        run.length = min(plan.chunk, depth - run.start)
        if run.start + run.length == depth:
            p.outlet = outlet
        if plan.reading == DOTS:
            at = b.column * job.weight_stride + start + run.start
            dots(Dots(a=p.a + run.start, a_stride=a_stride, rows=b.rows, b=element(job.weight, at, plan.storage),
                      b_stride=job.weight_stride, columns=b.columns, depth=run.length, c=b.sums, c_stride=b.stride,
                      add=run.start > 0), plan.storage)
        else:
            multiply_fc_chunk(job, p, start + run.start, b.column, b.columns, run.start > 0,
                              <real*>(worker.scratch + plan.scratch.panels))
        run.start += run.length


cdef inline Epilogue box_epilogue(const FCJob* job, const Box* b, char* scratch) noexcept nogil:
    return prepare_epilogue(<real*>(scratch + job.plan.scratch.epilogue), NULL, job.bias, b.column, b.columns,
                            job.plan.activation)


cdef void finish_box(const FCJob* job, const Box* b, char* scratch) noexcept nogil:
    cdef const FCPlan* plan = job.plan
    cdef Epilogue e = box_epilogue(job, b, scratch)
    cdef Py_ssize_t at = b.row * plan.columns + b.column
    e.residual = element(job.residual, at, plan.storage) if job.residual else NULL
    move_out(plain_move(b.sums, b.stride, element(job.y, at, plan.y_storage), plan.columns, b.rows, b.columns), &e,
             False, True, plan.y_storage)


cdef void sum_and_finish(const FCJob* job, const Box* b, Worker* worker) noexcept nogil:
    """Whole vectors of one slab can be finished by the micro-kernel, while it goes on with the next tile."""
    cdef const FCPlan* plan = job.plan
    cdef Epilogue e = box_epilogue(job, b, worker.scratch)
    cdef Py_ssize_t* y_at = <Py_ssize_t*>(worker.scratch + plan.scratch.y_at)
    cdef Py_ssize_t row
    for row in range(b.rows):
        y_at[row] = (b.row + row) * plan.columns + b.column
    cdef Outlet outlet = Outlet(y=<real*>job.y, row_at=y_at, scale=e.scale, bias=e.bias,
                                residual=<const real*>job.residual, floor=e.floor)
    sum_slab(job, b, 0, plan.depth, &outlet, worker)
    if not is_floor(plan.activation):
        activate_in_place(outlet.y + y_at[0], plan.columns, b.rows, b.columns, plan.activation)


cdef inline real* part_row(const FCJob* job, const Box* b, Py_ssize_t part, Py_ssize_t row) noexcept nogil:
    return job.parts + (part * job.plan.rows + b.row + row) * job.plan.columns + b.column


cdef void fc_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef const FCPlan* plan = job.plan
    cdef Box b = locate_box(plan, index, worker.scratch)
    cdef double* totals = <double*>(worker.scratch + plan.scratch.totals)
    cdef Py_ssize_t i, start, first = b.part * plan.box_depth, stop = min(first + plan.box_depth, plan.depth)
    if (plan.slab == plan.depth and b.columns == b.stride and plan.reading != DOTS
            and plan.storage == plan.y_storage == NATIVE):
        sum_and_finish(job, &b, worker)
        return
    for start from first <= start < stop by plan.slab:
        sum_slab(job, &b, start, min(plan.slab, stop - start), NULL, worker)
        if plan.slab < plan.box_depth:
            for i in range(b.rows * b.stride):
                totals[i] = totals[i] + b.sums[i] if start > first else b.sums[i]
                b.sums[i] = <real>totals[i]
    if job.parts:
        for i in range(b.rows):
            memcpy(part_row(job, &b, b.part, i), b.sums + i * b.stride, b.columns * sizeof(real))
    else:
        finish_box(job, &b, worker.scratch)


cdef void add_parts_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef Box b = locate_box(job.plan, index, worker.scratch)
    cdef Py_ssize_t row, at, part, parts = ceil_div(job.plan.depth, job.plan.box_depth)
    cdef vec total
    for row in range(b.rows):
        for at from 0 <= at < b.columns by LANES:
            total = v_all(0)
            for part in range(parts):
                total = total + load(part_row(job, &b, part, row), at, b.columns - at, NATIVE)
            v_store(b.sums + row * b.stride + at, total)
    finish_box(job, &b, worker.scratch)


cdef class FC:
    cdef FCPlan plan

    def __init__(self, FCPlan plan):
        self.plan = plan

    def __call__(self, x, weight, bias, residual, y, /):
        cdef const FCPlan* plan = &self.plan
        cdef FCJob job = FCJob(plan=plan, x=address(x), weight=address(weight), weight_stride=0,
                               bias=<const real*>address(bias), residual=address(residual), y=address(y), parts=NULL)
        cdef Py_ssize_t parts = ceil_div(plan.depth, plan.box_depth)
        cdef bytes memory
        if plan.reading != PACKED:
            job.weight_stride = PyArray_STRIDE(<PyArrayObject*>weight, plan.reading in (PACK_COLUMNS, DOTS))
            job.weight_stride //= itemsize(plan.storage)
        if parts > 1:
            memory = PyBytes_FromStringAndSize(NULL, parts * plan.rows * plan.columns * sizeof(real))
            job.parts = <real*><char*>memory
        run_tasks(fc_task, &job, parts * box_count(plan), one_region(plan.scratch.end), plan.threaded)
        if parts > 1:
            run_tasks(add_parts_task, &job, box_count(plan), one_region(plan.scratch.end), False)


cdef void pack_fc_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef Py_ssize_t depth = job.plan.depth, column = index * job.plan.box_columns
    pack_chunk(job, 0, depth, column, min(job.plan.box_columns, job.plan.columns - column),
               <real*>job.y + column * depth, depth * PANEL)


def pack(weight, packed, Storage storage):
    """Lay a dense (K, N) weight out as (panels, K, PANEL)."""
    cdef FCPlan plan
    plan.depth, plan.columns = weight.shape
    plan.box_columns, plan.reading, plan.storage = 8 * PANEL, PACK_ROWS, storage
    cdef FCJob job = FCJob(plan=&plan, x=NULL, weight=address(weight), weight_stride=plan.columns, bias=NULL,
                           residual=NULL, y=address(packed), parts=NULL)
    run_tasks(pack_fc_task, &job, ceil_div(plan.columns, plan.box_columns), no_scratch(), True)
