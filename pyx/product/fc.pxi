# fc. A task is a block of rows and columns. Its sum goes by chunks in registers, by slabs of chunks in the compute
# type, and over slabs in float64. With too few blocks, each is cut along the depth too, and the parts added after.

cpdef enum Reading:  # how a task gets at the weights
    PACKED
    IN_PLACE  # rows are contiguous
    PACK_ROWS  # a chunk at a time, from contiguous rows
    PACK_COLUMNS
    DOTS  # columns are contiguous

cdef enum:
    PACK_BAND = 8  # rows of weights read side by side: about as many streams as a core follows

cdef struct FCPlan:
    Py_ssize_t rows, depth, columns, block_rows, block_columns, block_depth, chunk, slab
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
    real* parts  # (parts, rows, columns), or NULL

cdef struct Block:
    Py_ssize_t part, row, rows, column, columns, stride
    real* sums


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


cdef inline Py_ssize_t block_count(const FCPlan* plan) noexcept nogil:
    return ceil_div(plan.rows, plan.block_rows) * ceil_div(plan.columns, plan.block_columns)


cdef Block locate_block(const FCPlan* plan, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef Py_ssize_t across = ceil_div(plan.columns, plan.block_columns), blocks = block_count(plan)
    cdef Block b
    b.part = index // blocks
    b.row, b.column = index % blocks // across * plan.block_rows, index % across * plan.block_columns
    b.rows, b.columns = min(plan.block_rows, plan.rows - b.row), min(plan.block_columns, plan.columns - b.column)
    b.stride, b.sums = round_up(b.columns, LANES), <real*>(scratch + plan.sums)
    return b


cdef void sum_slab(const FCJob* job, const Block* b, Py_ssize_t start, Py_ssize_t depth, const Finish* finish,
                   Worker* worker) noexcept nogil:
    cdef const FCPlan* plan = job.plan
    cdef Py_ssize_t i, at = b.row * plan.depth + start, a_stride = plan.copy_stride or plan.depth
    cdef Py_ssize_t* row_at = <Py_ssize_t*>(worker.scratch + plan.row_at)
    cdef Run run = Run(0, 0)
    cdef Product p = Product(<const real*>element(job.x, at, plan.half), row_at, b.rows, &run, NULL, 0, 0,
                             b.stride // LANES, b.sums, b.stride, NULL, NULL)
    for i in range(b.rows):
        row_at[i] = i * a_stride
    if plan.copy_stride:
        if worker.memo != at:
            move_in(Move(p.a, plan.depth, 1, worker.scratch + plan.copy, a_stride, b.rows, depth), False, plan.half)
        worker.memo, p.a = at, <const real*>(worker.scratch + plan.copy)
    while run.start < depth:
        run.length = min(plan.chunk, depth - run.start)
        if run.start + run.length == depth:
            p.finish = finish
        if plan.reading == DOTS:
            at = b.column * job.weight_stride + start + run.start
            dots(Dots(p.a + run.start, a_stride, b.rows, element(job.weight, at, plan.half), job.weight_stride,
                      b.columns, run.length, b.sums, b.stride, run.start > 0), plan.half)
        else:
            multiply_fc_chunk(job, p, start + run.start, b.column, b.columns, run.start > 0,
                              <real*>(worker.scratch + plan.panels))
        run.start += run.length


cdef inline Epilogue block_epilogue(const FCJob* job, const Block* b, char* scratch) noexcept nogil:
    return prepare_epilogue(<real*>(scratch + job.plan.epilogue), NULL, job.bias, b.column, b.columns, job.plan.relu)


cdef void finish_block(const FCJob* job, const Block* b, char* scratch) noexcept nogil:
    cdef const FCPlan* plan = job.plan
    cdef Epilogue e = block_epilogue(job, b, scratch)
    cdef void* y = element(job.y, b.row * plan.columns + b.column, plan.half)
    move_out(Move(b.sums, b.stride, 1, y, plan.columns, b.rows, b.columns), &e, False, True, plan.half)


cdef void sum_and_finish(const FCJob* job, const Block* b, Worker* worker) noexcept nogil:
    """Whole vectors of one slab can be finished by the micro-kernel, while it goes on with the next tile."""
    cdef const FCPlan* plan = job.plan
    cdef Epilogue e = block_epilogue(job, b, worker.scratch)
    cdef Finish finish = Finish(<real*>job.y + b.row * plan.columns + b.column, plan.columns, e.bias, e.floor)
    sum_slab(job, b, 0, plan.depth, &finish, worker)


cdef inline real* part_row(const FCJob* job, const Block* b, Py_ssize_t part, Py_ssize_t row) noexcept nogil:
    return job.parts + (part * job.plan.rows + b.row + row) * job.plan.columns + b.column


cdef void fc_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef const FCPlan* plan = job.plan
    cdef Block b = locate_block(plan, index, worker.scratch)
    cdef double* totals = <double*>(worker.scratch + plan.totals)
    cdef Py_ssize_t i, start, first = b.part * plan.block_depth, stop = min(first + plan.block_depth, plan.depth)
    if plan.slab == plan.depth and b.columns == b.stride and plan.reading != DOTS and not plan.half:
        sum_and_finish(job, &b, worker)
        return
    for start from first <= start < stop by plan.slab:
        sum_slab(job, &b, start, min(plan.slab, stop - start), NULL, worker)
        if plan.slab < plan.block_depth:
            for i in range(b.rows * b.stride):
                totals[i] = totals[i] + b.sums[i] if start > first else b.sums[i]
                b.sums[i] = <real>totals[i]
    if job.parts:
        for i in range(b.rows):
            memcpy(part_row(job, &b, b.part, i), b.sums + i * b.stride, b.columns * sizeof(real))
    else:
        finish_block(job, &b, worker.scratch)


cdef void add_parts_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const FCJob* job = <const FCJob*>context
    cdef Block b = locate_block(job.plan, index, worker.scratch)
    cdef Py_ssize_t row, at, part, parts = ceil_div(job.plan.depth, job.plan.block_depth)
    cdef vec total
    for row in range(b.rows):
        for at from 0 <= at < b.columns by LANES:
            total = v_all(0)
            for part in range(parts):
                total = total + load(part_row(job, &b, part, row), at, b.columns - at, False)
            v_store(b.sums + row * b.stride + at, total)
    finish_block(job, &b, worker.scratch)


cdef class FC:
    cdef FCPlan plan

    def __init__(self, FCPlan plan):
        self.plan = plan

    def __call__(self, x, weight, bias, y, /):
        cdef const FCPlan* plan = &self.plan
        cdef FCJob job = FCJob(plan, address(x), address(weight), 0, <const real*>address(bias), address(y), NULL)
        cdef Py_ssize_t parts = ceil_div(plan.depth, plan.block_depth)
        cdef bytes memory
        if plan.reading != PACKED:
            job.weight_stride = PyArray_STRIDE(<PyArrayObject*>weight, plan.reading in (PACK_COLUMNS, DOTS))
            job.weight_stride //= 2 if plan.half else <Py_ssize_t>sizeof(real)
        if parts > 1:
            memory = PyBytes_FromStringAndSize(NULL, parts * plan.rows * plan.columns * sizeof(real))
            job.parts = <real*><char*>memory
        run_tasks(fc_task, &job, parts * block_count(plan), plan.scratch_bytes, plan.threaded)
        if parts > 1:
            run_tasks(add_parts_task, &job, block_count(plan), plan.scratch_bytes, False)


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
    cdef FCJob job = FCJob(&plan, NULL, address(weight), plan.columns, NULL, address(packed), NULL)
    run_tasks(pack_fc_task, &job, ceil_div(plan.columns, plan.block_columns), 0, True)
