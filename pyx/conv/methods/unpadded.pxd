# The direct method without the taps that fall in zero padding, for large dilations and for planes of a few pixels.
#
# The box is cut into blocks of outputs whose windows have the same live taps, and each block is a product of its own.
# With 3 taps at a dilation and a padding of 18, an axis of 33 has three blocks:
#
#     outputs    0 to 14    15 to 17    18 to 32
#     live taps   1 2          1         0 1         63 multiplications, where the direct method takes 99.
#
# No padding is read, so none is staged, and with channels last x is read in place.

from common.axis cimport Axis
from common.integers cimport Range, round_up
from common.move cimport fill_lines
from common.scratch cimport reserve
from common.tasks cimport TaskRunner
from common.vector cimport LANES, out_of_line, real
from conv.box cimport reserve_row_list, rows_of
from conv.cost cimport Cost, Setting, Sizes, bytes_in_use, emitting_cycles, multiplying_cycles, new_cost, staging_cycles
from conv.emit cimport emit, prepare_emitting
from conv.live cimport MOST_LIVE_SHARE, live_outputs, live_share, live_share_along, live_taps
from conv.method cimport Method, Proposal
from conv.panels cimport (Packing, Summing, add_packing_cost, engine_cycles, pack_ahead, panel_scheme, plain_filters,
                          prepare_packing, start_product)
from conv.plan cimport ConvBox, ConvJob, Plan, new_table, reserve_reals
from conv.problem cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, Problem, input_at, tap_count, widens
from conv.runs cimport RunList, add_run, fit_chunk, most_runs
from conv.scheme cimport AxisScheme, box_pixels, tap_position
from conv.stage cimport prepare_staging, stage_box
from product.engine cimport CHUNK, Outlet, Product, Run, cell, cell_at, multiply_chunks

cdef enum:
    MOST_TAP_ROWS = 128  # in a filter. Each is a sum of its own, and those are added one after another.

cdef struct UnpaddedPlan:
    Packing packing
    Py_ssize_t chunk
    bint reads_in_place
    Py_ssize_t[AXES] output_stride, tap_stride  # in the operand
    Py_ssize_t result_at, runs, partial  # regions

cdef struct Block:
    Range[AXES] outputs  # counted from the box's corner
    Range[AXES] taps


cdef inline bint reads_x_in_place(const Problem* problem) noexcept nogil:
    return problem.groups == 1 and problem.x_channels_last and not widens(problem)


cdef inline bint propose_unpadded(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    cdef double live = live_share(problem)
    if live > MOST_LIVE_SHARE or problem.windows[DEPTH].kernel * problem.windows[HEIGHT].kernel > MOST_TAP_ROWS:
        return False
    proposal.scheme = panel_scheme(setting)
    proposal.least_cycles = live * multiplying_cycles(problem, &proposal.scheme, round_up(problem.outputs, LANES))
    proposal.packed_size = 1
    return True


cdef inline double blocks_in_box(const AxisScheme* axis) noexcept nogil:
    """Along an axis, on average. A new one starts wherever a tap comes to life or dies."""
    cdef Range first = live_taps(&axis.window, 0), last = live_taps(&axis.window, axis.window.out - 1)
    cdef double changes = min(first.start - last.start + first.stop - last.stop, axis.window.out - 1)
    return 1 + changes * (axis.box_units - 1) / max(axis.window.out - 1, 1)


cdef inline Cost unpadded_cost(const Sizes* s) noexcept nogil:
    cdef double live = live_share(s.problem), blocks = 1, staging = s.price.box
    cdef const Axis* across = &s.problem.windows[WIDTH]
    cdef int a
    for a in range(DEPTH, AXES):
        blocks *= blocks_in_box(&s.scheme.axes[a])
    cdef double taps = max(live * tap_count(s.problem), 1.0)
    cdef double tap_rows = max(taps / max(live_share_along(across) * across.kernel, 1.0), 1.0)
    cdef Sizes block = s[0]
    block.rows, block.depth, block.operand = s.rows / blocks, taps * s.problem.channels, s.operand * live / blocks
    cdef double summing = engine_cycles(&block, Summing(
        points=1, runs=taps, stretches=tap_rows, chunk=CHUNK, needed_share=1,
        bytes_in_use=bytes_in_use(s, s.operand * s.inputs * live, 1)))
    summing += s.price.block_weight * block.depth * s.vectors + s.price.block * s.tasks
    if not reads_x_in_place(s.problem):
        staging += (staging_cycles(s) - s.price.box) * live
    cdef Cost cost = new_cost(s, staging, blocks * summing + emitting_cycles(s))
    cost.read_share = min(live * blocks, 1.0)
    add_packing_cost(s, &cost)
    return cost


cdef inline int prepare_unpadded(Plan* plan, const Setting* setting, list tables) except -1:
    cdef UnpaddedPlan* own = <UnpaddedPlan*>new_table(tables, sizeof(UnpaddedPlan))
    cdef const Problem* problem = &plan.problem
    cdef const AxisScheme* axis
    cdef Py_ssize_t a, pitch = problem.channels
    plan.own = own
    own.reads_in_place = reads_x_in_place(problem)
    for a in reversed(range(AXES)):
        axis = &plan.scheme.axes[a]
        if own.reads_in_place:  # a step past the whole axis is never taken, and could overflow
            own.output_stride[a] = min(axis.window.stride, axis.window.size) * pitch
            own.tap_stride[a] = min(axis.window.dilation, axis.window.size) * pitch
            pitch *= axis.window.size
        else:
            own.output_stride[a] = axis.advance * axis.pitch * problem.channels
            own.tap_stride[a] = tap_position(axis, min(axis.window.kernel - 1, 1)) * axis.pitch * problem.channels
    if not own.reads_in_place:
        prepare_staging(plan)
        plan.staging.needs_zeros = False
    prepare_emitting(plan)
    prepare_packing(plan, &own.packing, plain_filters(problem))
    own.chunk = fit_chunk(problem.windows[WIDTH].kernel * problem.channels, CHUNK, 1)
    plan.row_at = reserve_row_list(plan)
    own.result_at = reserve_row_list(plan)
    own.runs = reserve(&plan.scratch,
                       most_runs(problem.windows[WIDTH].kernel, problem.channels, own.chunk) * sizeof(Run))
    own.partial = reserve_reals(plan, box_pixels(&plan.scheme) * plan.scheme.task_outputs)
    return 0


cdef inline bint pack_unpadded(const ConvJob* job, const Setting* setting, TaskRunner run_tasks) except -1:
    return pack_ahead(job, &(<const UnpaddedPlan*>job.plan.own).packing, setting, run_tasks)


cdef inline out_of_line enter_unpadded_box(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil:
    if (<const UnpaddedPlan*>job.plan.own).reads_in_place:
        box.staged = <const real*>job.x
    else:
        stage_box(job.plan, job.x, box, scratch)


cdef inline void start_block(const Problem* problem, const ConvBox* box, Block* block, int a,
                             Py_ssize_t start) noexcept nogil:
    """Along one axis, take the outputs from `start` on that have the same live taps."""
    cdef const Axis* window = &problem.windows[a]
    cdef Range taps = live_taps(window, box.first[a] + start)
    cdef Py_ssize_t stop = box.count[a]
    if taps.start > 0:  # until the tap before comes to life
        stop = min(stop, live_outputs(window, taps.start - 1, box.first[a], box.count[a]).start)
    if taps.stop > taps.start:  # or the last one dies
        stop = min(stop, live_outputs(window, taps.stop - 1, box.first[a], box.count[a]).stop)
    block.outputs[a], block.taps[a] = Range(start=start, stop=max(stop, start + 1)), taps


cdef inline Py_ssize_t first_live_input(const Plan* plan, const ConvBox* box, const Block* block) noexcept nogil:
    """Where the first live tap of the block's first output is, in the operand."""
    cdef const UnpaddedPlan* own = <const UnpaddedPlan*>plan.own
    cdef const Axis* window
    cdef Py_ssize_t a, at = 0
    for a in range(AXES):
        window = &plan.problem.windows[a]
        if own.reads_in_place:
            at = at * window.size + input_at(window, box.first[a] + block.outputs[a].start, block.taps[a].start)
        else:
            at += block.outputs[a].start * own.output_stride[a] + block.taps[a].start * own.tap_stride[a]
    return at * plan.problem.channels if own.reads_in_place else at


cdef inline Py_ssize_t list_block(const UnpaddedPlan* own, const ConvBox* box, const Block* block,
                                  Py_ssize_t result_stride, Py_ssize_t* row_at, Py_ssize_t* result_at) noexcept nogil:
    """Where each row is in the operand, counted from the first, and in the box's sums. Tells how many there are."""
    cdef const Range* outputs = &block.outputs[0]
    cdef Py_ssize_t n, z, y, x, in_operand, in_box, rows = 0
    for n in range(box.count[BATCH]):
        for z in range(outputs[DEPTH].start, outputs[DEPTH].stop):
            for y in range(outputs[HEIGHT].start, outputs[HEIGHT].stop):
                in_operand = n * own.output_stride[BATCH] + (z - outputs[DEPTH].start) * own.output_stride[DEPTH]
                in_operand += (y - outputs[HEIGHT].start) * own.output_stride[HEIGHT]
                in_box = ((n * box.count[DEPTH] + z) * box.count[HEIGHT] + y) * box.count[WIDTH]
                for x in range(outputs[WIDTH].start, outputs[WIDTH].stop):
                    row_at[rows] = in_operand + (x - outputs[WIDTH].start) * own.output_stride[WIDTH]
                    result_at[rows] = (in_box + x) * result_stride
                    rows += 1
    return rows


cdef inline out_of_line sum_block(const Plan* plan, const ConvBox* box, const Block* block, Product p,
                                  char* scratch) noexcept nogil:
    """The rows of live taps add up in scratch, and the last one lets the sums out to their places in the box."""
    cdef const UnpaddedPlan* own = <const UnpaddedPlan*>plan.own
    cdef const Axis* windows = &plan.problem.windows[0]
    cdef Py_ssize_t* result_at = <Py_ssize_t*>(scratch + own.result_at)
    cdef Outlet outlet = Outlet(y=p.c, row_at=result_at, scale=NULL, bias=NULL, residual=NULL, floor=0)
    cdef Range deep = block.taps[DEPTH], down = block.taps[HEIGHT], across = block.taps[WIDTH]
    cdef Py_ssize_t z, y, x, tap, channels = plan.problem.channels
    p.rows = list_block(own, box, block, p.c_stride, rows_of(plan, scratch), result_at)
    if deep.start == deep.stop or down.start == down.stop or across.start == across.stop:
        for y in range(p.rows):
            fill_lines(outlet.y + result_at[y], 0, 1, p.c_stride, 0)
        return
    cdef RunList listed = RunList(runs=<Run*>(scratch + own.runs), count=0, chunk=own.chunk, in_chunk=0)
    for x in range(across.stop - across.start):
        add_run(&listed, x * own.tap_stride[WIDTH], channels)
    cdef const cell* corner = p.a + first_live_input(plan, box, block)
    p.c = <real*>(scratch + own.partial)
    for z in range(deep.start, deep.stop):
        for y in range(down.start, down.stop):
            tap = (z * windows[HEIGHT].kernel + y) * windows[WIDTH].kernel + across.start
            p.a = corner + (z - deep.start) * own.tap_stride[DEPTH] + (y - down.start) * own.tap_stride[HEIGHT]
            p.runs, p.b_row = listed.runs, tap * channels
            p.outlet = &outlet if z == deep.stop - 1 and y == down.stop - 1 else NULL
            multiply_chunks(plan.engine, &p, (across.stop - across.start) * channels, own.chunk,
                            z > deep.start or y > down.start,
                            cell_at(&p.b, (tap + windows[WIDTH].kernel) * channels, p.b_column))


cdef inline out_of_line sum_blocks(const Plan* plan, const ConvBox* box, Block* block, int a, const Product* p,
                                   char* scratch) noexcept nogil:
    """All the blocks along axis `a` and the axes after it."""
    cdef Py_ssize_t start = 0
    while start < box.count[a]:
        start_block(&plan.problem, box, block, a, start)
        if a == WIDTH:
            sum_block(plan, box, block, p[0], scratch)
        else:
            sum_blocks(plan, box, block, a + 1, p, scratch)
        start = block.outputs[a].stop


cdef inline out_of_line compute_unpadded(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                         char* scratch) noexcept nogil:
    cdef Product p
    cdef Block block
    block.outputs[BATCH], block.taps[BATCH] = Range(start=0, stop=box.count[BATCH]), Range(start=0, stop=1)
    start_product(job, box, &(<const UnpaddedPlan*>job.plan.own).packing, first, count, scratch, &p)
    sum_blocks(job.plan, box, &block, DEPTH, &p, scratch)
    emit(job, box, first, count, scratch)


cdef inline Method unpadded_method() noexcept nogil:
    return Method(name=b"unpadded", form=b"panels", variants=1, has_panels=True, can_round=False,
                  takes_any_filter=False, propose=propose_unpadded, cost=unpadded_cost, prepare=prepare_unpadded,
                  refuses=NULL, pack=pack_unpadded, enter_box=enter_unpadded_box, compute=compute_unpadded)
