# fc. A task is a block of rows and columns. Its sum goes by chunks in registers, by slabs of chunks in the compute
# type, and over slabs in float64.

cpdef enum Reading:  # how a task gets at the weights
    PACKED
    IN_PLACE  # rows are contiguous
    PACK_ROWS  # a chunk at a time, from contiguous rows
    PACK_COLUMNS
    DOTS  # columns are contiguous

cdef enum:
    PACK_BAND = 8  # rows of weights read side by side: about as many streams as a core follows

cdef struct FCPlan:
    Py_ssize_t rows, depth, columns, block_rows, block_columns, chunk, slab
    Py_ssize_t copy_stride  # of the rows of x copied to scratch, or 0 to read them in place
    int reading
    bint half, relu, threaded
    # Offsets into scratch, in bytes
    Py_ssize_t row_at, copy, panels, sums, totals, epilogue, scratch_bytes

cdef struct FCJob:
    const FCPlan* plan
    const void* x
    const void* weight
    Py_ssize_t weight_stride
    const real* bias
    void* y


cdef inline void pack_rows(const void* weight, Py_ssize_t stride, Py_ssize_t depth, Py_ssize_t columns, real* panels,
                           Py_ssize_t panel_stride, bint half) noexcept nogil:
    cdef Py_ssize_t band, row, at, whole = columns // PANEL * PANEL
    cdef int i
    for band from 0 <= band < depth by PACK_BAND:
        for at from 0 <= at < whole by PANEL:
            for row in range(band, min(band + PACK_BAND, depth)):
                for i in range(PANEL_VECTORS):
                    v_store(panels + <size_t>at // PANEL * panel_stride + row * PANEL + i * LANES,
                            load(weight, row * stride + at + i * LANES, LANES, half))
    if whole < columns:
        move_in(Move(element(weight, whole, half), stride, 1, panels + whole // PANEL * panel_stride, PANEL, depth,
                     columns - whole), False, half)


cdef void pack_chunk(const FCJob* job, Py_ssize_t k, Py_ssize_t depth, Py_ssize_t column, Py_ssize_t columns,
                     real* panels, Py_ssize_t panel_stride) noexcept nogil:
    cdef bint half = job.plan.half
    cdef Py_ssize_t at, length, stride = job.weight_stride
    if job.plan.reading == PACK_COLUMNS:
        for at from 0 <= at < columns by PANEL:
            length = min(columns - at, <Py_ssize_t>PANEL)
            move_in(Move(element(job.weight, (column + at) * stride + k, half), stride, 1,
                         panels + at // PANEL * panel_stride, PANEL, depth, length), True, half)
    elif is_half(half):
        pack_rows(element(job.weight, k * stride + column, True), stride, depth, columns, panels, panel_stride, True)
    else:
        pack_rows(element(job.weight, k * stride + column, False), stride, depth, columns, panels, panel_stride, False)


cdef void multiply_fc_chunk(const FCJob* job, Product p, Py_ssize_t k, Py_ssize_t column, Py_ssize_t columns,
                            bint add, real* panels) noexcept nogil:
    cdef const FCPlan* plan = job.plan
    cdef Py_ssize_t depth = p.runs.length, whole = 0
    if plan.reading == PACKED:
        p.b_step, p.panel_stride = PANEL, plan.depth * PANEL
        p.b = <const real*>job.weight + column * plan.depth + k * PANEL
        # After the last chunk comes the next task's first.
        multiply_chunk(&p, depth, add, p.b + depth * PANEL if k + depth < plan.depth
                       else p.b - k * PANEL + plan.block_columns * plan.depth)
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


cdef void fc_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef const FCPlan* plan = job.plan
    cdef Py_ssize_t across = ceil_div(plan.columns, plan.block_columns)
    cdef Py_ssize_t row = index // across * plan.block_rows, column = index % across * plan.block_columns
    cdef Py_ssize_t rows = min(plan.block_rows, plan.rows - row)
    cdef Py_ssize_t columns = min(plan.block_columns, plan.columns - column)
    cdef Py_ssize_t a_stride = plan.copy_stride or plan.depth, c_stride = round_up(columns, LANES)
    cdef Py_ssize_t* row_at = <Py_ssize_t*>(worker.scratch + plan.row_at)
    cdef real* sums = <real*>(worker.scratch + plan.sums)
    cdef double* totals = <double*>(worker.scratch + plan.totals)
    cdef Run run
    cdef Product p = Product(NULL, row_at, rows, &run, NULL, 0, 0, c_stride // LANES, sums, c_stride, NULL)
    cdef Py_ssize_t i, k, slab, start = 0
    for i in range(rows):
        row_at[i] = i * a_stride
    while start < plan.depth:
        slab = min(plan.slab, plan.depth - start)
        p.a = <const real*>element(job.x, row * plan.depth + start, plan.half)
        if plan.copy_stride:
            if worker.memo != row or slab < plan.depth:
                move_in(Move(p.a, plan.depth, 1, worker.scratch + plan.copy, a_stride, rows, slab),
                        False, plan.half)
            worker.memo, p.a = row, <const real*>(worker.scratch + plan.copy)
        run.start = 0
        while run.start < slab:
            k, run.length = start + run.start, min(plan.chunk, slab - run.start)
            if plan.reading == DOTS:
                dots(Dots(p.a + run.start, a_stride, rows, element(job.weight, column * job.weight_stride + k, plan.half),
                          job.weight_stride, columns, run.length, sums, c_stride, k > start), plan.half)
            else:
                multiply_fc_chunk(job, p, k, column, columns, k > start, <real*>(worker.scratch + plan.panels))
            run.start += run.length
        if slab < plan.depth:
            for i in range(rows * c_stride):
                totals[i] = totals[i] + sums[i] if start else sums[i]
                sums[i] = <real>totals[i]
        start += slab
    cdef Epilogue e = prepare_epilogue(<real*>(worker.scratch + plan.epilogue), NULL, job.bias, column, columns,
                                       plan.relu)
    move_out(Move(sums, c_stride, 1, element(job.y, row * plan.columns + column, plan.half), plan.columns, rows,
                  columns), &e, False, True, plan.half)


cdef class FC:
    cdef FCPlan plan

    def __init__(self, FCPlan plan):
        self.plan = plan

    def __call__(self, x, weight, bias, y, /):
        cdef const FCPlan* plan = &self.plan
        cdef FCJob job = FCJob(plan, address(x), address(weight), 0, <const real*>address(bias), address(y))
        if plan.reading != PACKED:
            job.weight_stride = PyArray_STRIDE(<PyArrayObject*>weight, plan.reading in (PACK_COLUMNS, DOTS))
            job.weight_stride //= 2 if plan.half else <Py_ssize_t>sizeof(real)
        run_tasks(fc_task, &job, ceil_div(plan.rows, plan.block_rows) * ceil_div(plan.columns, plan.block_columns),
                  plan.scratch_bytes, plan.threaded)


cdef void pack_fc_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef Py_ssize_t depth = job.plan.depth, column = index * job.plan.block_columns
    pack_chunk(job, 0, depth, column, min(job.plan.block_columns, job.plan.columns - column),
               <real*>job.y + column * depth, depth * PANEL)


def pack_fc(weight, packed, bint half):
    """Lay a dense (K, N) weight out as (panels, K, PANEL)."""
    cdef FCPlan plan
    plan.depth, plan.columns = weight.shape
    plan.block_columns, plan.reading, plan.half = 8 * PANEL, PACK_ROWS, half
    cdef FCJob job = FCJob(&plan, NULL, address(weight), plan.columns, NULL, address(packed))
    run_tasks(pack_fc_task, &job, ceil_div(plan.columns, plan.block_columns), 0, True)
