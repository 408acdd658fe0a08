# Convolution. A task is a block of output channels of one box. A thread stages a box once for all the blocks of it
# that it takes in a row.

cdef Product product_of(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels, Fetch* fetch,
                        char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t outputs = plan.filters.outputs, panel_stride = plan.panel_depth * PANEL
    cdef Py_ssize_t within = first - box.group * outputs
    cdef const real* b = job.packed + (box.group * ceil_div(outputs, PANEL) + within // PANEL) * panel_stride
    return Product(box.staged, <const Py_ssize_t*>(scratch + plan.row_at), box.rows,
                   <const Run*>job.taps, b + within % PANEL, PANEL, panel_stride,
                   ceil_div(channels, LANES), <real*>(scratch + plan.sums), round_up(channels, LANES), fetch, NULL)


cdef void convolve_direct(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels, Fetch* fetch,
                          char* scratch) noexcept nogil:
    cdef Product p = product_of(job, box, first, channels, fetch, scratch)
    multiply(&p, job.plan.panel_depth, job.plan.chunk)


cdef void gather_windows(const ConvJob* job, const Box* box, char* scratch) noexcept nogil:
    """Copy each output's window to a row, in the order of a filter that is not packed: channels, then taps."""
    cdef const ConvPlan* plan = job.plan
    cdef const Py_ssize_t* row_at = <const Py_ssize_t*>(scratch + plan.row_at)
    cdef Py_ssize_t row, tap, channel, taps = tap_count(&plan.filters), channels = plan.filters.channels
    cdef const real* source
    cdef real* target
    for row in range(box.rows):
        for tap in range(taps):
            source = box.staged + row_at[row] + job.taps[tap]
            target = <real*>(scratch + plan.windows) + row * plan.window_stride + tap
            for channel in range(channels):
                target[channel * taps] = source[channel]


cdef void convolve_by_dots(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                           char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t start, depth = plan.panel_depth
    cdef Dots d = Dots(a=NULL, a_stride=plan.window_stride, rows=box.rows, b=NULL, b_stride=depth, columns=channels,
                       depth=0, c=<real*>(scratch + plan.sums), c_stride=round_up(channels, LANES), add=False)
    for start from 0 <= start < depth by plan.chunk:
        d.a, d.depth = <const real*>(scratch + plan.windows) + start, min(plan.chunk, depth - start)
        d.b, d.add = element(job.weight, first * depth + start, plan.filters.half), start > 0
        dots(d, plan.filters.half)


cdef void convolve_winograd(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                            Fetch* fetch, char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Product p = product_of(job, box, first, channels, fetch, scratch)
    cdef real* products = <real*>(scratch + plan.products)
    cdef Py_ssize_t index, stride = round_up(box.rows * p.c_stride, 2 * PANEL) + PANEL  # spreads cache sets
    p.runs = job.point_runs
    for index in range(plan.axes[HEIGHT].points * plan.axes[WIDTH].points):
        p.a, p.c = <const real*>(scratch + plan.spectrum) + index * plan.point_stride, products + index * stride
        multiply(&p, job.point_depths[index], plan.chunk)
    backward_box(plan, box, products, stride, <real*>(scratch + plan.sums), p.c_stride, <real*>(scratch + plan.between))
    mend_suspects(job, box, first, channels, scratch)


cdef void enter_box(const ConvJob* job, Py_ssize_t index, Box* box, char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef real* staged = <real*>(scratch + plan.staged)
    locate_box(plan, index, box)
    list_rows(plan, box, <Py_ssize_t*>(scratch + plan.row_at))
    if plan.in_place:
        box.staged = <const real*>job.x + box.first[WIDTH] * plan.filters.channels
        return
    box.staged = staged
    stage(job, box, staged)
    if plan.method == DOT_PRODUCTS:
        gather_windows(job, box, scratch)
    if plan.method == WINOGRAD:
        find_suspects(job, box, scratch)
        forward_box(plan, box, staged, <real*>(scratch + plan.spectrum), <real*>(scratch + plan.between))


cdef inline Py_ssize_t blocks_in_box(const ConvPlan* plan) noexcept nogil:
    return ceil_div(plan.box_groups * plan.filters.outputs, plan.block)


cdef void conv_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const ConvJob* job = <const ConvJob*>context
    cdef const ConvPlan* plan = job.plan
    cdef Box* box = <Box*>(worker.scratch + plan.state)
    cdef Py_ssize_t blocks = blocks_in_box(plan), within = index % blocks * plan.block
    if plan.method == DEPTHWISE:
        locate_box(plan, index, box)
        convolve_depthwise(job, box, worker.scratch)
        return
    if worker.memo < 0:
        fill_lines(<real*>(worker.scratch + plan.staged), 0, 1, plan.padded_once, 0)
    if worker.memo != index // blocks:
        worker.memo = index // blocks
        enter_box(job, worker.memo, box, worker.scratch)
    cdef Py_ssize_t first = box.group * plan.filters.outputs + within
    cdef Py_ssize_t channels = min(plan.block, box.groups * plan.filters.outputs - within)
    cdef const char** lines = <const char**>(worker.scratch + plan.fetched)
    cdef Fetch fetch = Fetch(lines, lines, 0)
    if plan.tiles:
        list_output(&fetch, job, box, first, channels)
        if index % blocks == blocks - 1:
            list_input(&fetch, job, worker.memo + 1)
        fetch.rate = ceil_div(fetch.stop - fetch.next, plan.tiles)
    if plan.method == WINOGRAD:
        convolve_winograd(job, box, first, channels, &fetch, worker.scratch)
    elif plan.method == DIRECT:
        convolve_direct(job, box, first, channels, &fetch, worker.scratch)
    elif plan.method == DOT_PRODUCTS:
        convolve_by_dots(job, box, first, channels, worker.scratch)
    elif plan.method == STAGED_DEPTHWISE:
        convolve_staged_depthwise(job, box, worker.scratch)
    elif plan.tap_groups:
        convolve_sliding(job, box, first, channels, worker.scratch)
    else:
        convolve_planar(job, box, first, channels, worker.scratch)
    emit(job, box, <const real*>(worker.scratch + plan.sums), first, channels, <real*>(worker.scratch + plan.epilogue))


cdef class Conv:
    cdef ConvPlan plan
    cdef tuple tables
    cdef Py_ssize_t boxes

    def __init__(self, ConvPlan plan, taps, axis_taps=None, point_runs=None, point_depths=None):
        self.plan, self.tables = plan, (taps, axis_taps, point_runs, point_depths)
        self.boxes = ceil_div(plan.filters.groups, plan.box_groups)
        for a in range(AXES):
            self.boxes *= ceil_div(plan.axes[a].out, plan.axes[a].box)

    def __call__(self, x, weight, packed, amplitudes, scale, bias, residual, y, int threads, /):
        cdef ConvPlan plan = self.plan
        # Narrower blocks give every thread a task, and change no sum.
        while plan.method <= WINOGRAD and plan.block > 2 * LANES and self.boxes * blocks_in_box(&plan) < threads:
            plan.block = min(plan.block - 2 * LANES, <Py_ssize_t>PANEL)
        taps, axis_taps, point_runs, point_depths = self.tables
        cdef ConvJob job = ConvJob(
            &plan, <Py_ssize_t*>address(taps), <Py_ssize_t*>address(axis_taps), <Run*>address(point_runs),
            <Py_ssize_t*>address(point_depths), address(x), address(weight), <real*>address(packed),
            <real*>address(amplitudes), <real*>address(scale), <real*>address(bias), address(residual), address(y), 1)
        if plan.method == WINOGRAD:
            job.gain = gain_for(job.x, x.size, plan.filters.half)
        run_tasks(conv_task, &job, self.boxes * blocks_in_box(&plan), plan.scratch_bytes, plan.threaded)
