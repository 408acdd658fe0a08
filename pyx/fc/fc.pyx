"""The fully connected operator. ndnn._cpu.fc plans it.

A task is a box of rows and columns. Its sums go by chunks in registers, by slabs of chunks in the compute type, and
over slabs in float64. With too few boxes, each is cut along the depth too (split-K), and the parts are added up after.
x is dense, and the weight is packed or else contiguous along the axis that its reading names.
"""
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memcpy

from common.activation cimport Activation, is_floor
from common.epilogue cimport activate_in_place
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, epilogue_size, move_in, move_out, plain_move, prepare_epilogue
from common.scratch cimport Scratch, no_scratch, odd_lines, reserve
from common.storage cimport NATIVE, NPY_HALF, Storage, element, is_float16, itemsize, load
from common.tasks cimport PyArrayObject, PyArray_STRIDE, TaskRunner, Worker, address, import_task_runner
from common.vector cimport CACHE_LINE, LANES, real, v_store
from fc.sharing cimport Sharing, Size, box_for_threads
from product.dot cimport Dots, dots
from product.engine cimport (CHUNK, Engine, Format, Outlet, Panels, Product, Rounding, Run, Unpacked, cell, cell_at,
                             cells_for, engine_in, new_product, packed_cells, panels_at, rounds, row_stride_at)
from product.gains cimport GainJob, measure_gains
from product.half_tiles cimport half_at, multiply_halves
from product.pack cimport PackJob, from_columns, from_rows, pack_all
from product.parts cimport Parts, add_parts
from product.registers cimport PANEL, TILE_ROWS, WIDEST

from ndnn._cpu.compiled.threads import thread_count

cdef TaskRunner run_tasks = import_task_runner()
lanes, panel, tile_rows, widest, chunk = LANES, PANEL, TILE_ROWS, WIDEST, CHUNK

cdef enum Reading:  # how a task gets at the weights, as in ndnn._cpu.fc
    PACKED
    IN_PLACE
    PACK_ROWS
    PACK_COLUMNS
    DOTS
    HALF_PANELS
    WIDEN_PANELS

cdef enum:
    PACKING_TASK_PANELS = 4  # so that a task reads long pieces of each row

cdef struct FCPlan:
    Py_ssize_t rows, depth, columns
    Py_ssize_t box_rows, box_columns, box_depth, chunk, slab
    Reading reading
    Py_ssize_t packed_width  # the columns of packed panels, with any padding
    Storage x_storage, weight_storage, y_storage
    bint x_transposed
    bint copies_x  # to scratch, a slab at a time. A transposed x always is.
    Activation activation
    bint threaded
    Py_ssize_t column_unit  # these two are for `Sharing`
    Size overhead

cdef struct FCRegions:  # offsets in scratch
    Py_ssize_t row_at, y_at, x, rounded, panels, packing_room, sums, totals, epilogue

cdef struct FCJob:
    FCPlan plan
    FCRegions regions
    const Engine* engine
    Format format
    Py_ssize_t x_stride  # of the rows in x or in its copy
    Py_ssize_t a_stride  # of the rows that the product reads: those, or their rounded form
    const real* gains  # or NULL
    const void* x
    const void* weight
    Py_ssize_t weight_stride
    const real* bias
    const void* residual
    void* y
    Parts parts  # each is (rows, columns)

cdef struct FCBox:
    Py_ssize_t part, row, rows, column, columns
    real* sums
    Py_ssize_t sums_stride


cdef inline Unpacked weight_chunk(const FCJob* job, Py_ssize_t k, Py_ssize_t depth, Py_ssize_t column,
                                  Py_ssize_t columns) noexcept nogil:
    cdef Storage storage = job.plan.weight_storage
    cdef Py_ssize_t stride = job.weight_stride
    if job.plan.reading == PACK_COLUMNS:
        return from_columns(element(job.weight, column * stride + k, storage), storage, stride, depth, 1, columns)
    return from_rows(element(job.weight, k * stride + column, storage), storage, stride, depth, columns)


cdef inline Panels chunk_panels(const FCJob* job, Py_ssize_t depth, Py_ssize_t columns, char* at) noexcept nogil:
    """A spare row in each panel spreads the panels over the sets of the cache."""
    return panels_at(at, cells_for(job.format, depth) + 1, columns)


cdef Scratch lay_out(FCJob* job) noexcept:
    cdef const FCPlan* plan = &job.plan
    cdef FCRegions* regions = &job.regions
    cdef Scratch scratch = no_scratch()
    cdef Py_ssize_t box_size = plan.box_rows * plan.box_columns
    cdef Unpacked largest = weight_chunk(job, 0, plan.chunk, 0, plan.box_columns)
    regions.row_at = reserve(&scratch, plan.box_rows * sizeof(Py_ssize_t))
    regions.y_at = reserve(&scratch, plan.box_rows * sizeof(Py_ssize_t))
    if plan.copies_x:
        regions.x = reserve(&scratch, plan.box_rows * job.x_stride * sizeof(real))
    if rounds(job.engine):
        regions.rounded = reserve(&scratch, plan.box_rows * job.a_stride * sizeof(cell))
    if plan.reading not in (PACKED, HALF_PANELS, DOTS):
        regions.panels = reserve(&scratch, (cells_for(job.format, plan.chunk) + 1) * plan.box_columns * sizeof(cell))
        regions.packing_room = reserve(&scratch, job.engine.packing_room(&largest, job.format) * sizeof(real))
    regions.sums = reserve(&scratch, box_size * sizeof(real))
    if plan.slab < plan.box_depth:
        regions.totals = reserve(&scratch, box_size * sizeof(double))
    cdef Py_ssize_t waiting_rows = 0 if is_floor(plan.activation) else plan.box_rows
    regions.epilogue = reserve(&scratch, epilogue_size(plan.box_columns, waiting_rows))
    return scratch


cdef Panels widen_chunk(const Product* p, Py_ssize_t depth, char* at) noexcept nogil:
    """The product's part of float16 panels, in scratch. Each panel has a spare row, which takes any last vector."""
    cdef Panels wide = p.b
    cdef const char* source
    cdef real* target
    cdef Py_ssize_t column, i
    wide.cells, wide.panel_stride = <cell*>at, (depth + 1) * PANEL
    wide.whole_panels -= p.b_column // PANEL
    for column from 0 <= column < p.vectors * LANES by PANEL:
        source = half_at(p.b.cells, cell_at(&p.b, p.b_row, p.b_column + column))
        target = <real*>cell_at(&wide, 0, column)
        for i from 0 <= i < depth * row_stride_at(&wide, column) by LANES:
            v_store(target + i, load(source, i, LANES, NPY_HALF))
    return wide


cdef void multiply_panels(const FCJob* job, const Product* p, bint add, const cell* next_b) noexcept nogil:
    if is_float16(job.plan.weight_storage) and job.plan.reading == HALF_PANELS:
        multiply_halves(p, p.runs.length, add, next_b)
    else:
        job.engine.multiply(p, p.runs.length, add, next_b)


cdef void multiply_packed(const FCJob* job, const FCBox* box, Product p, Py_ssize_t k, bint add,
                          char* scratch) noexcept nogil:
    cdef const FCPlan* plan = &job.plan
    cdef Py_ssize_t depth = p.runs.length, packed_rows = cells_for(job.format, plan.depth)
    p.b = panels_at(job.weight, packed_rows, plan.columns)
    p.b.whole_panels, p.b.last_row_stride = plan.packed_width // PANEL, plan.packed_width % PANEL
    p.b_row, p.b_column = cells_for(job.format, k), box.column
    cdef const cell* next_b = cell_at(&p.b, p.b_row + depth, box.column)
    if p.b_row + depth == packed_rows:  # after the last chunk comes the next task's first
        next_b = cell_at(&p.b, 0, box.column + plan.box_columns)
    if plan.reading == WIDEN_PANELS:
        next_b = <const cell*>half_at(p.b.cells, next_b)
        p.b = widen_chunk(&p, depth, scratch + job.regions.panels)
        p.b_row = p.b_column = 0

    # A wide tile would take a narrower panel that has all its vectors for a whole one, so such a panel goes alone.
    cdef Py_ssize_t whole = p.b.whole_panels * PANEL - p.b_column
    if p.b.last_row_stride > PANEL - LANES and 0 < whole < box.columns:
        p.vectors = whole // LANES
        multiply_panels(job, &p, add, next_b)
        p.b_column += whole
        p.c += whole
        p.vectors = PANEL // LANES
    multiply_panels(job, &p, add, next_b)


cdef void pack_and_multiply(const FCJob* job, const FCBox* box, Product p, Py_ssize_t k, Py_ssize_t terms, bint add,
                            char* scratch) noexcept nogil:
    """Whole vectors of a weight that is read in place need no packing."""
    cdef Py_ssize_t in_place = 0
    if job.plan.reading == IN_PLACE:
        in_place = box.columns // LANES * LANES
        p.b = Panels(cells=<cell*>job.weight + k * job.weight_stride + box.column, panel_stride=PANEL, whole_panels=0,
                     row_stride=job.weight_stride, last_row_stride=job.weight_stride)
        p.vectors = in_place // LANES
        job.engine.multiply(&p, terms, add, NULL)
    if in_place == box.columns:
        return
    cdef Unpacked rest = weight_chunk(job, k, terms, box.column + in_place, box.columns - in_place)
    p.b = chunk_panels(job, terms, rest.columns, scratch + job.regions.panels)
    p.c += in_place
    p.vectors = ceil_div(rest.columns, LANES)
    job.engine.pack(&rest, job.format, p.b, <real*>(scratch + job.regions.packing_room))
    job.engine.multiply(&p, p.runs.length, add, NULL)


cdef void multiply_by_dots(const FCJob* job, const FCBox* box, const real* x, Py_ssize_t k, Py_ssize_t terms,
                           bint add) noexcept nogil:
    cdef Storage storage = job.plan.weight_storage
    cdef const void* columns = element(job.weight, box.column * job.weight_stride + k, storage)
    dots(Dots(a=x, a_stride=job.x_stride, rows=box.rows, b=columns, b_stride=job.weight_stride, columns=box.columns,
              depth=terms, c=box.sums, c_stride=box.sums_stride, add=add), storage)


cdef void copy_slab(const FCJob* job, const FCBox* box, Py_ssize_t start, Py_ssize_t depth, real* copy) noexcept nogil:
    cdef const FCPlan* plan = &job.plan
    cdef Py_ssize_t at = box.row * plan.depth + start, stride = plan.depth
    if plan.x_transposed:
        at, stride = start * plan.rows + box.row, plan.rows
    move_in(plain_move(element(job.x, at, plan.x_storage), stride, copy, job.x_stride, box.rows, depth),
            plan.x_transposed, plan.x_storage)


cdef const void* slab_of_x(const FCJob* job, const FCBox* box, Py_ssize_t start, Py_ssize_t depth,
                           Worker* worker) noexcept nogil:
    """The box's rows: in place, or copied or rounded to scratch, where the thread's next task may use them too."""
    cdef const FCPlan* plan = &job.plan
    cdef Py_ssize_t at = box.row * plan.depth + start
    cdef const void* rows = element(job.x, at, plan.x_storage)
    cdef bint is_new = worker.memo != at
    cdef Rounding rounding
    worker.memo = at
    if plan.copies_x:
        rows = worker.scratch + job.regions.x
        if is_new:
            copy_slab(job, box, start, depth, <real*>rows)
    if not rounds(job.engine):
        return rows
    rounding = Rounding(values=<const real*>rows, row_at=NULL, stride=job.x_stride, rows=box.rows, terms=depth,
                        gains=job.gains + start, format=job.format, cells=<cell*>(worker.scratch + job.regions.rounded),
                        cells_stride=job.a_stride)
    if is_new:
        job.engine.round_rows(&rounding)
    return rounding.cells


cdef void sum_slab(const FCJob* job, const FCBox* box, Py_ssize_t start, Py_ssize_t depth, const Outlet* outlet,
                   Worker* worker) noexcept nogil:
    cdef const FCPlan* plan = &job.plan
    cdef Py_ssize_t* row_at = <Py_ssize_t*>(worker.scratch + job.regions.row_at)
    cdef Py_ssize_t row, done, terms, chunk = plan.chunk
    cdef Run run
    cdef Product p = new_product(slab_of_x(job, box, start, depth, worker), row_at, box.rows, &run, job.format,
                                 panels_at(NULL, 0, 0), box.columns, box.sums)
    for row in range(box.rows):
        row_at[row] = row * job.a_stride
    for done from 0 <= done < depth by chunk:
        terms = min(chunk, depth - done)
        run = Run(start=cells_for(job.format, done), length=cells_for(job.format, terms))
        if done + terms == depth:
            p.outlet = outlet
        if plan.reading == DOTS:
            multiply_by_dots(job, box, <const real*>p.a + done, start + done, terms, done > 0)
        elif plan.reading in (PACKED, HALF_PANELS, WIDEN_PANELS):
            multiply_packed(job, box, p, start + done, done > 0, worker.scratch)
        else:
            pack_and_multiply(job, box, p, start + done, terms, done > 0, worker.scratch)


cdef void sum_slabs(const FCJob* job, const FCBox* box, Worker* worker) noexcept nogil:
    cdef const FCPlan* plan = &job.plan
    cdef double* totals = <double*>(worker.scratch + job.regions.totals)
    cdef Py_ssize_t i, start, slab = plan.slab
    cdef Py_ssize_t first = box.part * plan.box_depth, stop = min(first + plan.box_depth, plan.depth)
    for start from first <= start < stop by slab:
        sum_slab(job, box, start, min(slab, stop - start), NULL, worker)
        if slab < plan.box_depth:
            for i in range(box.rows * box.sums_stride):
                totals[i] = totals[i] + box.sums[i] if start > first else box.sums[i]
                box.sums[i] = <real>totals[i]


cdef inline Epilogue box_epilogue(const FCJob* job, const FCBox* box, char* scratch) noexcept nogil:
    return prepare_epilogue(<real*>(scratch + job.regions.epilogue), NULL, job.bias, box.column, box.columns,
                            job.plan.activation)


cdef void emit(const FCJob* job, const FCBox* box, char* scratch) noexcept nogil:
    cdef const FCPlan* plan = &job.plan
    cdef Epilogue e = box_epilogue(job, box, scratch)
    cdef Py_ssize_t at = box.row * plan.columns + box.column
    if job.residual:
        e.residual = element(job.residual, at, plan.y_storage)
    move_out(plain_move(box.sums, box.sums_stride, element(job.y, at, plan.y_storage), plan.columns, box.rows,
                        box.columns), &e, False, True, plan.y_storage)


cdef inline bint can_write_in_place(const FCPlan* plan, const FCBox* box) noexcept nogil:
    """Whether the micro-kernel's tiles are finished sums, and pieces of y as they are."""
    return (plan.slab == plan.depth and plan.reading != DOTS and box.columns == box.sums_stride
            and plan.y_storage == NATIVE)


cdef void sum_into_result(const FCJob* job, const FCBox* box, Worker* worker) noexcept nogil:
    """With nothing to emit, the waits for y's memory are hidden behind the product. That gains up to 10%."""
    cdef const FCPlan* plan = &job.plan
    cdef Epilogue e = box_epilogue(job, box, worker.scratch)
    cdef Py_ssize_t* y_at = <Py_ssize_t*>(worker.scratch + job.regions.y_at)
    cdef Py_ssize_t row
    for row in range(box.rows):
        y_at[row] = (box.row + row) * plan.columns + box.column
    cdef Outlet outlet = Outlet(y=<real*>job.y, row_at=y_at, scale=e.scale, bias=e.bias,
                                residual=<const real*>job.residual, floor=e.floor)
    sum_slab(job, box, 0, plan.depth, &outlet, worker)
    if not is_floor(plan.activation):
        activate_in_place(outlet.y + y_at[0], plan.columns, box.rows, box.columns, plan.activation)


cdef inline Py_ssize_t box_count(const FCPlan* plan) noexcept nogil:
    return ceil_div(plan.rows, plan.box_rows) * ceil_div(plan.columns, plan.box_columns)


cdef FCBox locate_box(const FCJob* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const FCPlan* plan = &job.plan
    cdef Py_ssize_t across = ceil_div(plan.columns, plan.box_columns), boxes = box_count(plan)
    cdef FCBox box
    box.part = index // boxes
    box.row = index % boxes // across * plan.box_rows
    box.column = index % across * plan.box_columns
    box.rows = min(plan.box_rows, plan.rows - box.row)
    box.columns = min(plan.box_columns, plan.columns - box.column)
    box.sums, box.sums_stride = <real*>(scratch + job.regions.sums), round_up(box.columns, LANES)
    return box


cdef void box_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef FCBox box = locate_box(job, index, worker.scratch)
    if can_write_in_place(&job.plan, &box):
        sum_into_result(job, &box, worker)
    else:
        sum_slabs(job, &box, worker)
        emit(job, &box, worker.scratch)


cdef void part_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef FCBox box = locate_box(job, index, worker.scratch)
    cdef real* part = job.parts.sums + box.part * job.parts.size
    cdef Py_ssize_t row
    sum_slabs(job, &box, worker)
    for row in range(box.rows):
        memcpy(part + (box.row + row) * job.plan.columns + box.column, box.sums + row * box.sums_stride,
               box.columns * sizeof(real))


cdef void total_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef FCBox box = locate_box(job, index, worker.scratch)
    cdef Py_ssize_t row
    for row in range(box.rows):
        add_parts(job.parts, (box.row + row) * job.plan.columns + box.column, box.columns,
                  box.sums + row * box.sums_stride)
    emit(job, &box, worker.scratch)


def segment_terms(engine, Py_ssize_t depth, /):
    """Parts, slabs and chunks must be whole segments."""
    return engine_in(engine).format_for(depth).segment_terms


cdef class FC:
    cdef FCJob job  # all but the arrays
    cdef Scratch scratch
    cdef Py_ssize_t gains_bytes  # that come before the packed panels
    cdef int threads
    cdef Size shared_box  # that suits so many threads
    cdef readonly Py_ssize_t tasks, packed_bytes

    def __init__(self, FCPlan plan, engine):
        cdef FCJob* job = &self.job
        job.plan, job.engine = plan, engine_in(engine)
        job.format = job.engine.format_for(plan.depth)
        job.x_stride = odd_lines(plan.slab, sizeof(real)) if plan.copies_x else plan.depth
        job.a_stride, self.gains_bytes = job.x_stride, 0
        if rounds(job.engine):
            job.a_stride = odd_lines(cells_for(job.format, plan.slab), sizeof(cell))
            self.gains_bytes = round_up(plan.depth * sizeof(real), CACHE_LINE)
        job.parts = Parts(sums=NULL, count=ceil_div(plan.depth, plan.box_depth), size=plan.rows * plan.columns)
        self.scratch = lay_out(job)
        self.tasks = job.parts.count * box_count(&plan)
        self.packed_bytes = packed_cells(cells_for(job.format, plan.depth), plan.columns) * sizeof(cell)
        self.packed_bytes += self.gains_bytes

    def pack(self, weight, packed, /):
        """For an engine that rounds. Tells whether it takes the weight."""
        cdef const FCPlan* plan = &self.job.plan
        cdef Storage storage = plan.weight_storage
        cdef bint has_columns = PyArray_STRIDE(<PyArrayObject*>weight, 1) != itemsize(storage)
        cdef Py_ssize_t stride = PyArray_STRIDE(<PyArrayObject*>weight, has_columns) // itemsize(storage)
        cdef PackJob job = PackJob(
            engine=self.job.engine, format=self.job.format,
            b=from_rows(address(weight), storage, stride, plan.depth, plan.columns), column_stride=1,
            task_columns=PACKING_TASK_PANELS * PANEL, packed=<cell*>(<char*>address(packed) + self.gains_bytes))
        cdef GainJob gains = GainJob(
            weight=address(weight), storage=storage, has_columns=has_columns, stride=stride, groups=1,
            channels=plan.depth, taps=1, columns=plan.columns, scale=NULL, gains=<real*>address(packed))
        if has_columns:
            job.b = from_columns(address(weight), storage, stride, plan.depth, 1, plan.columns)
            job.column_stride, job.task_columns = stride, PANEL
        if not measure_gains(gains, True, run_tasks):
            return False
        job.b.gains = gains.gains
        pack_all(job, 1, True, run_tasks)
        return True

    cdef void share_out(self, FCPlan* plan, int threads) noexcept:
        """The box only shrinks, so the scratch still fits it."""
        cdef Sharing sharing
        if threads != self.threads:
            sharing = Sharing(result=Size(rows=plan.rows, columns=plan.columns), parts=self.job.parts.count,
                              column_unit=plan.column_unit, overhead=plan.overhead)
            self.shared_box = box_for_threads(&sharing, Size(rows=plan.box_rows, columns=plan.box_columns), threads)
            self.threads = threads
        plan.box_rows, plan.box_columns = self.shared_box.rows, self.shared_box.columns

    def __call__(self, x, weight, bias, residual, y, /):
        cdef FCJob job = self.job
        if job.plan.threaded:
            self.share_out(&job.plan, thread_count())
        cdef const FCPlan* plan = &job.plan
        cdef int strided_axis = 1 if plan.reading in (PACK_COLUMNS, DOTS) else 0
        job.x, job.weight, job.bias = address(x), address(weight), <const real*>address(bias)
        job.residual, job.y = address(residual), address(y)
        if plan.reading == PACKED:
            job.gains, job.weight = <const real*>job.weight, <const char*>job.weight + self.gains_bytes
        else:
            job.weight_stride = PyArray_STRIDE(<PyArrayObject*>weight, strided_axis) // itemsize(plan.weight_storage)
        if job.parts.count == 1:
            run_tasks(box_task, &job, box_count(plan), self.scratch, plan.threaded)
            return
        cdef bytes parts = PyBytes_FromStringAndSize(NULL, job.parts.count * job.parts.size * sizeof(real))
        job.parts.sums = <real*><char*>parts
        run_tasks(part_task, &job, job.parts.count * box_count(plan), self.scratch, plan.threaded)
        run_tasks(total_task, &job, box_count(plan), self.scratch, False)
