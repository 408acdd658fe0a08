"""Convolution. ndnn._cpu.conv plans it, and docs/architecture.md traces a call.

A task is a range of output channels of one box. A thread stages a box once for all the tasks of it that it takes in a
row, computes their sums by the plan's method, and emits them. Every array is dense, and the tables fit the plan.
"""
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.string cimport memset

from common.activation cimport is_floor
from common.epilogue cimport activate_in_place
from common.integers cimport ceil_div, round_up
from common.move cimport FEW_CHANNELS, Epilogue, fill_lines, prepare_epilogue
from common.scratch cimport no_scratch, one_region
from common.storage cimport element
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real
from conv.amplitudes cimport POWER_PIECE, PowerJob, find_amplitudes, power_task
from conv.box cimport first_input, list_rows, locate_box, source_of
from conv.depthwise cimport SHARING_TAPS, convolve_staged_depthwise, convolve_tile, for_each_tile
from conv.edges cimport list_needed_rows, needed_rows
from conv.emit cimport Piece, emit, list_results, piece_at, piece_offset
from conv.fetch cimport MOST_FETCHED, list_input, list_output
from conv.fold cimport FoldJob, FoldPlan, fold_task
from conv.guard cimport find_suspects, gain_for, mend_suspects
from conv.hand_made cimport looks_hand_made
from conv.pack cimport MIX_PIECE, PackJob, pack_panels, pack_task
from conv.plan cimport Box, ConvJob, ConvPlan, Filters, Mixes, Rows, Stretch, box_length, tap_count
from conv.planar cimport convolve_planar, convolve_sliding, fills_tiles, list_whole_tiles
from conv.scheme cimport AXES, DEPTHWISE, DIRECT, DOTS, HEIGHT, PLANAR, STAGED_DEPTHWISE, WIDTH, WINOGRAD
from conv.sliding_gradient cimport sliding_gradient_task
from conv.stage cimport stage
from conv.weight_gradient cimport PART_STRETCH, GradientJob, GradientPlan, Parts, add_parts_task, weight_gradient_task
from conv.winograd cimport BETWEEN, OF_OUTPUT, input_transform_box, output_side_box, point
from product.dot cimport Dots, dots
from product.tile cimport (PANEL, TILE_ROWS, WIDEST, Fetch, Outlet, Product, Run, multiply, multiply_more,
                           packed_product)

cdef TaskRunner run_tasks = import_task_runner()

# What the planner needs to know
lanes, panel, tile_rows, widest, sharing_taps = LANES, PANEL, TILE_ROWS, WIDEST, SHARING_TAPS
between_size, box_bytes, most_fetched, mix_piece = BETWEEN, sizeof(Box), MOST_FETCHED, MIX_PIECE
few_channels = FEW_CHANNELS if FEW_CHANNELS <= LANES else 0
winograd_points = {size: [point(size, pair) for pair in range(size // 2 - 1)] for size in (4, 6, 8)}


cdef Product product_of(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels, Fetch* fetch,
                        char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t outputs = plan.filters.outputs, panel_stride = plan.panel_depth * PANEL
    cdef Py_ssize_t within = first - box.group * outputs
    cdef real* b = <real*>(scratch + plan.scratch.packed)
    if job.packed:
        b = <real*>job.packed + (box.group * ceil_div(outputs, PANEL) + within // PANEL) * panel_stride + within % PANEL
    else:
        pack_panels(&plan.filters, job.weight, &job.mixes, first, channels, b, <real*>(scratch + plan.scratch.mixed))
    cdef Product p = packed_product(box.staged, <const Py_ssize_t*>(scratch + plan.scratch.row_at), box.rows,
                                    <const Run*>job.taps, b, panel_stride, channels,
                                    <real*>(scratch + plan.scratch.sums))
    p.fetch = fetch
    return p


cdef void convolve_direct(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels, Fetch* fetch,
                          char* scratch) noexcept nogil:
    cdef Product p = product_of(job, box, first, channels, fetch, scratch)
    multiply(&p, job.plan.panel_depth, job.plan.chunk)


cdef void convolve_into_result(const ConvJob* job, const Box* box, Py_ssize_t first, const Piece* piece,
                               char* scratch) noexcept nogil:
    """With nothing to emit, the waits for y's memory are hidden behind the product."""
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t row, at = piece_offset(plan, piece), step = plan.placements[WIDTH].step * plan.y_channels
    cdef Epilogue e = prepare_epilogue(<real*>(scratch + plan.scratch.epilogue), job.scale, job.bias, piece.channel,
                                       piece.channels, plan.activation)
    cdef Outlet outlet = Outlet(
        y=<real*>job.y + at, row_at=<const Py_ssize_t*>(scratch + plan.scratch.y_at), scale=e.scale, bias=e.bias,
        residual=NULL, floor=e.floor)
    if job.residual:
        outlet.residual = <const real*>job.residual + at
    cdef Product p = product_of(job, box, first, piece.channels, NULL, scratch)
    p.outlet = &outlet
    multiply(&p, plan.panel_depth, plan.chunk)
    if not is_floor(plan.activation):
        for row from 0 <= row < box.rows by box.count[WIDTH]:
            activate_in_place(outlet.y + outlet.row_at[row], step, box.count[WIDTH], piece.channels, plan.activation)


cdef void gather_windows(const ConvJob* job, const Box* box, char* scratch) noexcept nogil:
    """Copy each output's window to a row, in the order of a filter that is not packed: channels, then taps."""
    cdef const ConvPlan* plan = job.plan
    cdef const Py_ssize_t* row_at = <const Py_ssize_t*>(scratch + plan.scratch.row_at)
    cdef Py_ssize_t row, tap, channel, taps = tap_count(&plan.filters), channels = plan.filters.channels
    cdef const real* source
    cdef real* target
    for row in range(box.rows):
        for tap in range(taps):
            source = box.staged + row_at[row] + job.taps[tap]
            target = <real*>(scratch + plan.scratch.windows) + row * plan.window_stride + tap
            for channel in range(channels):
                target[channel * taps] = source[channel]


cdef void convolve_by_dots(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                           char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t start, depth = plan.panel_depth
    cdef Dots d = Dots(a=NULL, a_stride=plan.window_stride, rows=box.rows, b=NULL, b_stride=depth, columns=channels,
                       depth=0, c=<real*>(scratch + plan.scratch.sums), c_stride=round_up(channels, LANES), add=False)
    for start from 0 <= start < depth by plan.chunk:
        d.a, d.depth = <const real*>(scratch + plan.scratch.windows) + start, min(plan.chunk, depth - start)
        d.b, d.add = element(job.weight, first * depth + start, plan.filters.storage), start > 0
        dots(d, plan.filters.storage)


cdef void convolve_winograd(const ConvJob* job, Box* box, Py_ssize_t first, Py_ssize_t channels, Fetch* fetch,
                            char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Product p = product_of(job, box, first, channels, fetch, scratch)
    cdef real* products = <real*>(scratch + plan.scratch.products)
    cdef Py_ssize_t index, stride = round_up(box.rows * p.c_stride, 2 * PANEL) + PANEL  # spreads cache sets
    cdef Outlet outlet = Outlet(y=NULL, row_at=NULL, scale=NULL, bias=NULL, residual=NULL, floor=0)
    cdef const Rows* rows
    if box.listed_stride != p.c_stride:
        list_needed_rows(plan, box, p.row_at, p.c_stride, <Py_ssize_t*>(scratch + plan.scratch.needed))
    cdef const real* packed = p.b
    cdef const Stretch* stretch = job.stretches
    cdef bint add
    p.runs = job.point_runs
    for index in range(plan.axes[HEIGHT].points * plan.axes[WIDTH].points):
        rows = needed_rows(plan, box, index)
        p.a = <const real*>(scratch + plan.scratch.spectrum) + index * plan.point_stride
        p.row_at, p.rows, add = rows.operand_at, rows.count, False
        outlet.y, outlet.row_at = products + index * stride, rows.result_at
        while stretch.point == index:
            p.b, p.outlet = packed + stretch.first_row * PANEL, NULL if stretch[1].point == index else &outlet
            multiply_more(&p, stretch.depth, plan.chunk, add, packed + stretch[1].first_row * PANEL)
            stretch, add = stretch + 1, True
    output_side_box(plan, box, products, stride, <real*>(scratch + plan.scratch.sums), p.c_stride,
                    <real*>(scratch + plan.scratch.between), OF_OUTPUT)
    mend_suspects(job, box, first, channels, scratch)


cdef void enter_box(const ConvJob* job, Py_ssize_t index, Box* box, char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef real* staged = <real*>(scratch + plan.scratch.staged)
    locate_box(plan, index, box)
    list_rows(plan, box, <Py_ssize_t*>(scratch + plan.scratch.row_at))
    box.writes_in_place = plan.writes_in_place and (plan.method == DIRECT or fills_tiles(job, box))
    if box.writes_in_place and plan.method == PLANAR:
        list_whole_tiles(plan, box, <Py_ssize_t*>(scratch + plan.scratch.row_at),
                         <Py_ssize_t*>(scratch + plan.scratch.y_at))
    elif box.writes_in_place:
        list_results(plan, box, <Py_ssize_t*>(scratch + plan.scratch.y_at))
    if plan.reads_in_place:
        box.staged = first_input(job, box)
        return
    box.staged = staged
    stage(source_of(job, box), box, staged)
    if plan.method == DOTS:
        gather_windows(job, box, scratch)
    if plan.method == WINOGRAD:
        find_suspects(job, box, scratch)
        input_transform_box(plan, box, staged, <real*>(scratch + plan.scratch.spectrum),
                            <real*>(scratch + plan.scratch.between))


cdef inline Py_ssize_t tasks_in_box(const ConvPlan* plan) noexcept nogil:
    return ceil_div(plan.box_groups * plan.filters.outputs, plan.task_outputs)


cdef void conv_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const ConvJob* job = <const ConvJob*>context
    cdef const ConvPlan* plan = job.plan
    cdef Box* box = <Box*>(worker.scratch + plan.scratch.box)
    cdef Py_ssize_t tasks = tasks_in_box(plan), within = index % tasks * plan.task_outputs
    if plan.method == DEPTHWISE:
        locate_box(plan, index, box)
        for_each_tile(job, box, convolve_tile, worker.scratch)
        return
    if worker.memo < 0:
        fill_lines(<real*>(worker.scratch + plan.scratch.staged), 0, 1, plan.padded_once, 0)
    if worker.memo != index // tasks:
        worker.memo = index // tasks
        enter_box(job, worker.memo, box, worker.scratch)
    cdef Py_ssize_t first = box.group * plan.filters.outputs + within
    cdef Py_ssize_t channels = min(plan.task_outputs, box.groups * plan.filters.outputs - within)
    cdef Piece piece
    if plan.writes_in_place and plan.method == DIRECT:
        while channels:
            piece = piece_at(plan, first, channels)
            convolve_into_result(job, box, first, &piece, worker.scratch)
            first, channels = first + piece.channels, channels - piece.channels
        return
    cdef const char** lines = <const char**>(worker.scratch + plan.scratch.fetched)
    cdef Fetch fetch = Fetch(next=lines, stop=lines, rate=0)
    if plan.fetching_tiles:
        list_output(&fetch, job, box, first, channels)
        if index % tasks == tasks - 1:
            list_input(&fetch, job, worker.memo + 1)
        fetch.rate = ceil_div(fetch.stop - fetch.next, plan.fetching_tiles)
    if plan.method == WINOGRAD:
        convolve_winograd(job, box, first, channels, &fetch, worker.scratch)
    elif plan.method == DIRECT:
        convolve_direct(job, box, first, channels, &fetch, worker.scratch)
    elif plan.method == DOTS:
        convolve_by_dots(job, box, first, channels, worker.scratch)
    elif plan.method == STAGED_DEPTHWISE:
        convolve_staged_depthwise(job, box, worker.scratch)
    elif plan.tap_groups:
        convolve_sliding(job, box, first, channels, worker.scratch)
    else:
        convolve_planar(job, box, first, channels, worker.scratch)
    if not box.writes_in_place:
        emit(job, box, first, channels, worker.scratch)


cdef Mixes mixes_of(const Filters* filters, tuple mixes):
    if not mixes:
        return Mixes(height_slots=filters.height, width_slots=filters.width, height=NULL, width=NULL, slot_order=NULL)
    height, width, slot_order = mixes
    return Mixes(height_slots=len(height), width_slots=len(width), height=<real*>address(height),
                 width=<real*>address(width), slot_order=<Py_ssize_t*>address(slot_order))


cdef class Conv:
    cdef ConvPlan plan
    cdef tuple tables
    cdef Py_ssize_t boxes

    def __init__(self, ConvPlan plan, taps, axis_taps=None, point_runs=None, stretches=None):
        self.plan, self.tables = plan, (taps, axis_taps, point_runs, stretches)
        self.boxes = ceil_div(plan.filters.groups, plan.box_groups)
        for a in range(AXES):
            self.boxes *= ceil_div(plan.axes[a].window.out, box_length(&plan.axes[a]))

    def __call__(self, x, weight, packed, tuple mixes, amplitudes, scale, bias, residual, y, int threads, /):
        cdef ConvPlan plan = self.plan
        # Narrower tasks give every thread one, and change no sum.
        cdef bint can_narrow = plan.method <= WINOGRAD and (plan.phases == 1 or plan.y_channels_last)
        while can_narrow and plan.task_outputs > 2 * LANES and self.boxes * tasks_in_box(&plan) < threads:
            plan.task_outputs = min(plan.task_outputs - 2 * LANES, <Py_ssize_t>PANEL)
        taps, axis_taps, point_runs, stretches = self.tables
        cdef ConvJob job = ConvJob(
            plan=&plan, taps=<Py_ssize_t*>address(taps), axis_taps=<Py_ssize_t*>address(axis_taps),
            point_runs=<Run*>address(point_runs), stretches=<Stretch*>address(stretches), x=address(x),
            weight=address(weight), packed=<real*>address(packed), mixes=mixes_of(&plan.filters, mixes),
            amplitudes=<real*>address(amplitudes), scale=<real*>address(scale), bias=<real*>address(bias),
            residual=address(residual), y=address(y), gain=1)
        if plan.method == WINOGRAD:
            job.gain = gain_for(job.x, x.size, plan.filters.storage)
        run_tasks(conv_task, &job, self.boxes * tasks_in_box(&plan), one_region(plan.scratch.end), plan.threaded)

    def sliding_gradient(self, x, dy, parts, /):
        cdef ConvJob job
        memset(&job, 0, sizeof(job))
        job.plan, job.taps = &self.plan, <Py_ssize_t*>address(self.tables[0])
        job.x, job.y, job.packed = address(x), address(dy), <real*>address(parts)
        run_tasks(sliding_gradient_task, &job, self.boxes, one_region(self.plan.scratch.end), self.plan.threaded)


def pack(Filters filters, weight, packed, bint threaded, tuple mixes, /):
    cdef PackJob job = PackJob(filters=filters, weight=address(weight), mixes=mixes_of(&filters, mixes),
                               packed=<real*>address(packed))
    cdef Py_ssize_t scratch = MIX_PIECE * tap_count(&filters) * PANEL + filters.width * WIDEST * LANES if mixes else 0
    run_tasks(pack_task, &job, filters.groups * ceil_div(filters.outputs, PANEL), one_region(scratch * sizeof(real)),
              threaded)


def measure_amplitudes(Filters filters, weight, scale, amplitudes, bint threaded, /):
    cdef Py_ssize_t panels = filters.groups * ceil_div(filters.outputs, PANEL)
    cdef bytes power = PyBytes_FromStringAndSize(NULL, panels * filters.channels * sizeof(real))
    cdef PowerJob job = PowerJob(filters=filters, weight=address(weight), scale=<real*>address(scale),
                                 power=<real*><char*>power)
    run_tasks(power_task, &job, panels, one_region((POWER_PIECE * tap_count(&filters) + LANES) * sizeof(real)),
              threaded)
    return find_amplitudes(&filters, job.power, <real*>address(amplitudes))


def is_hand_made(Filters filters, weight):
    return looks_hand_made(&filters, address(weight))


cdef class WeightGradient:
    cdef GradientPlan plan
    cdef tuple tables

    def __init__(self, GradientPlan plan, runs, point_depths, slot_order, height_mix, width_mix, slot_gains):
        self.plan, self.tables = plan, (runs, point_depths, slot_order, height_mix, width_mix, slot_gains)

    def __call__(self, x, dy, parts, levels, /):
        runs, point_depths, slot_order, height_mix, width_mix, slot_gains = self.tables
        cdef GradientJob job = GradientJob(
            plan=&self.plan, runs=<Run*>address(runs), point_depths=<Py_ssize_t*>address(point_depths),
            slot_order=<Py_ssize_t*>address(slot_order), height_mix=<real*>address(height_mix),
            width_mix=<real*>address(width_mix), slot_gains=<real*>address(slot_gains), x=address(x), dy=address(dy),
            parts=<real*>address(parts), levels=<real*>address(levels))
        run_tasks(weight_gradient_task, &job, self.plan.tasks, one_region(self.plan.scratch.end),
                  self.plan.patch.threaded)


def add_parts(parts, total, bint threaded, /):
    cdef Parts job = Parts(parts=<real*>address(parts), count=len(parts), size=total.size, total=<real*>address(total))
    run_tasks(add_parts_task, &job, ceil_div(job.size, PART_STRETCH), no_scratch(), threaded)


def fold_padding(FoldPlan plan, padded, folded, /):
    cdef FoldJob job = FoldJob(plan=&plan, padded=address(padded), folded=address(folded))
    run_tasks(fold_task, &job, plan.tasks, one_region(plan.scratch_bytes), plan.tasks > 1)
