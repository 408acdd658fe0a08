# The direct method: a row of the product is an output's window, and vectors run along the output channels.
#
# With channels last, the micro-kernel can read x in place if no window has padding, and store its tiles into y.
# Each gains 8 to 16% on pointwise layers.
from common.activation cimport is_floor
from common.axis cimport Axis, span
from common.epilogue cimport activate_in_place
from common.integers cimport round_up
from common.move cimport Epilogue
from common.scratch cimport reserve
from common.tasks cimport TaskRunner
from common.vector cimport LANES, out_of_line, real
from conv.box cimport list_rows, reserve_row_list, rows_of
from conv.cost cimport (Cost, Setting, Sizes, bytes_in_use, emitting_cycles, far_plane_cycles, multiplying_cycles,
                        new_cost, outlet_cycles, staging_cycles)
from conv.emit cimport Piece, emit, epilogue_for, list_results, piece_at, piece_offset, prepare_emitting
from conv.method cimport Method, Proposal
from conv.panels cimport (Packing, Summing, add_packing_cost, engine_cycles, pack_ahead, panel_scheme, pixels_to_round,
                          plain_filters, prepare_packing, rounding_cycles, start_product, suits_engine)
from conv.plan cimport ConvBox, ConvJob, Plan, new_table
from conv.problem cimport AXES, BATCH, WIDTH, Problem, is_cropped, tap_count, widens
from conv.runs cimport fit_chunk, window_runs
from conv.scheme cimport AxisScheme, box_rows, set_pitches, set_staging, slot_count, staged_pixels
from conv.stage cimport origin_of, prepare_staging, stage_box
from product.engine cimport CHUNK, Engine, Outlet, Product, Rounding, Run, cell, multiply, rounds

cdef struct DirectPlan:
    Packing packing
    const Run* runs
    Py_ssize_t chunk
    bint reads_in_place, writes_in_place
    Py_ssize_t rounded  # the region for the operand, if the engine rounds
    Py_ssize_t y_at  # the region that says where each row goes, if it writes in place


cdef inline bint reads_in_place(const Problem* problem, const Engine* engine) noexcept nogil:
    """An engine that rounds reads each pixel once, so it takes only windows of one pixel from x itself."""
    cdef const Axis* window
    cdef int a
    for a in range(AXES):
        window = &problem.windows[a]
        if window.before > 0 or (window.out - 1) * window.stride + span(window) - window.before > window.size:
            return False
    if rounds(engine) and tap_count(problem) > 1:
        return False
    return problem.groups == 1 and problem.x_channels_last and not widens(problem)


cdef inline bint writes_in_place(const Problem* problem, const Engine* engine) noexcept nogil:
    """Whether a tile's vectors are pieces of y as they are."""
    if not problem.y_channels_last or widens(problem) or is_cropped(problem):
        return False
    if problem.phases == 1:
        return problem.outputs % LANES == 0
    return problem.block % engine.panel == 0


cdef inline bint propose_direct(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    proposal.scheme = panel_scheme(setting)
    proposal.least_cycles = multiplying_cycles(&setting.problem, &proposal.scheme,
                                               round_up(setting.problem.outputs, LANES))
    proposal.packed_size = 1
    return suits_engine(setting)


cdef inline Cost direct_cost(const Sizes* s) noexcept nogil:
    cdef const AxisScheme* across = &s.scheme.axes[WIDTH]
    cdef double staging = s.price.box, runs = slot_count(s.scheme)
    if not reads_in_place(s.problem, s.engine):
        staging = staging_cycles(s)
    if not s.problem.x_channels_last:
        staging += far_plane_cycles(s)
    staging += rounding_cycles(s, s.staged)
    if across.segments == across.window.dilation == 1:  # the taps of a row are one run
        runs /= across.slots
    cdef double summing = engine_cycles(s, Summing(
        points=1, runs=runs, stretches=1, chunk=CHUNK, needed_share=1,
        bytes_in_use=bytes_in_use(s, s.operand * s.inputs, 1)))
    summing += outlet_cycles(s, s.vectors) if writes_in_place(s.problem, s.engine) else emitting_cycles(s)
    cdef Cost cost = new_cost(s, staging, summing)
    add_packing_cost(s, &cost)
    return cost


cdef inline int prepare_direct(Plan* plan, const Setting* setting, list tables) except -1:
    cdef DirectPlan* own = <DirectPlan*>new_table(tables, sizeof(DirectPlan))
    cdef Py_ssize_t a, pixels
    plan.own = own
    own.reads_in_place = reads_in_place(&plan.problem, plan.engine)
    own.writes_in_place = writes_in_place(&plan.problem, plan.engine)
    if own.reads_in_place:  # x is its own staged box
        for a in range(AXES):
            set_staging(&plan.scheme.axes[a], 1, 0, plan.problem.windows[a].size, 1)
        set_pitches(&plan.scheme)
    else:
        prepare_staging(plan)
    plan.row_at = reserve_row_list(plan)
    if own.writes_in_place:
        own.y_at = reserve_row_list(plan)
    prepare_emitting(plan)
    prepare_packing(plan, &own.packing, plain_filters(&plan.problem))
    own.chunk = fit_chunk(own.packing.rows, CHUNK, own.packing.format.segment_cells)
    own.runs = window_runs(plan, tables, own.packing.pixel, own.packing.pixel, own.chunk)
    if rounds(plan.engine):
        pixels = box_rows(&plan.scheme) if own.reads_in_place else staged_pixels(&plan.scheme)
        own.rounded = reserve(&plan.scratch, pixels * own.packing.pixel * sizeof(cell))
    return 0


cdef inline bint pack_direct(const ConvJob* job, const Setting* setting, TaskRunner run_tasks) except -1:
    return pack_ahead(job, &(<const DirectPlan*>job.plan.own).packing, setting, run_tasks)


cdef inline const real* first_input(const ConvJob* job, const ConvBox* box) noexcept nogil:
    """Where the box's first window starts, in an x that is read in place."""
    cdef const AxisScheme* axes = &job.plan.scheme.axes[0]
    cdef Py_ssize_t a, pixel = 0
    for a in range(AXES):
        pixel += origin_of(axes, box, a) * axes[a].pitch
    return <const real*>job.x + pixel * job.plan.problem.channels


cdef inline void round_operand(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil:
    """The rounded pixels take the place of the staged ones."""
    cdef const Plan* plan = job.plan
    cdef const DirectPlan* own = <const DirectPlan*>plan.own
    cdef Py_ssize_t row, pixels = box.count[BATCH] * plan.scheme.axes[BATCH].pitch
    cdef Rounding rounding = pixels_to_round(job, box, &own.packing, box.staged, pixels, scratch + own.rounded)
    if own.reads_in_place:
        rounding.row_at, rounding.rows = rows_of(plan, scratch), box.rows
    plan.engine.round_rows(&rounding)
    box.staged = <const real*>rounding.cells
    if own.reads_in_place:
        for row in range(box.rows):
            rows_of(plan, scratch)[row] = row * own.packing.pixel


cdef inline out_of_line enter_direct_box(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const DirectPlan* own = <const DirectPlan*>plan.own
    list_rows(plan, box, plan.problem.channels if own.reads_in_place else own.packing.pixel, scratch)
    if own.writes_in_place:
        list_results(&plan.problem, box, <Py_ssize_t*>(scratch + own.y_at))
    if own.reads_in_place:
        box.staged = first_input(job, box)
    else:
        stage_box(plan, job.x, box, scratch)
    if rounds(plan.engine):
        round_operand(job, box, scratch)


cdef inline void sum_windows(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                             const Outlet* outlet, char* scratch) noexcept nogil:
    cdef const DirectPlan* own = <const DirectPlan*>job.plan.own
    cdef Product p
    start_product(job, box, &own.packing, first, count, scratch, &p)
    p.runs, p.outlet = own.runs, outlet
    multiply(job.plan.engine, &p, own.packing.rows, own.chunk)


cdef inline void sum_into_result(const ConvJob* job, const ConvBox* box, Py_ssize_t first, const Piece* piece,
                                 char* scratch) noexcept nogil:
    """With nothing to emit, the waits for y's memory are hidden behind the product."""
    cdef const Problem* problem = &job.plan.problem
    cdef const DirectPlan* own = <const DirectPlan*>job.plan.own
    cdef Py_ssize_t row, at = piece_offset(problem, piece), width = box.count[WIDTH]
    cdef Epilogue e = epilogue_for(job, piece.channel, piece.channels, scratch)
    cdef Outlet outlet = Outlet(y=<real*>job.y + at, row_at=<const Py_ssize_t*>(scratch + own.y_at), scale=e.scale,
                                bias=e.bias, residual=NULL, floor=e.floor)
    if job.residual:
        outlet.residual = <const real*>job.residual + at
    sum_windows(job, box, first, piece.channels, &outlet, scratch)
    if not is_floor(problem.activation):
        for row from 0 <= row < box.rows by width:
            activate_in_place(outlet.y + outlet.row_at[row], problem.placements[WIDTH].step * problem.y_channels,
                              width, piece.channels, problem.activation)


cdef inline out_of_line compute_direct(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                       char* scratch) noexcept nogil:
    cdef Piece piece
    if not (<const DirectPlan*>job.plan.own).writes_in_place:
        sum_windows(job, box, first, count, NULL, scratch)
        emit(job, box, first, count, scratch)
        return
    while count:
        piece = piece_at(&job.plan.problem, first, count)
        sum_into_result(job, box, first, &piece, scratch)
        first += piece.channels
        count -= piece.channels


cdef inline Method direct_method() noexcept nogil:
    return Method(name=b"direct", form=b"panels", variants=1, has_panels=True, can_round=True, takes_any_filter=True,
                  propose=propose_direct, cost=direct_cost, prepare=prepare_direct, refuses=NULL, pack=pack_direct,
                  enter_box=enter_direct_box, compute=compute_direct)
