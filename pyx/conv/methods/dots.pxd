# Dot products of each window and each filter, with vectors along the sum. The weights are read as they are, so this
# suits so few outputs that packing or reading the weights would be most of the time. It also serves a layer that
# has no room for the direct method's form, on planes too small for Winograd, which gains 3 to 9 times.
from libc.math cimport ceil

from common.integers cimport round_up
from common.scratch cimport odd_lines
from common.storage cimport element
from common.vector cimport LANES, out_of_line, real
from conv.box cimport list_rows, reserve_row_list, rows_of
from conv.cost cimport (Cost, Setting, Sizes, bytes_in_use, emitting_cycles, multiplying_cycles, new_cost, staged_bytes,
                        staging_cycles)
from conv.emit cimport emit, prepare_emitting
from conv.method cimport Method, Proposal
from conv.panels cimport panel_scheme
from conv.plan cimport ConvBox, ConvJob, Plan, new_indices, new_table, reserve_reals
from conv.problem cimport BATCH, filter_size, tap_count
from conv.runs cimport fit_chunk
from conv.scheme cimport box_rows, is_one_box, tap_pixel
from conv.stage cimport prepare_staging, stage_box
from product.dot cimport Dots, dots
from product.engine cimport CHUNK

cdef enum:
    DOTS_CHUNK = CHUNK * LANES // 2  # each lane has a sum of its own

cdef struct DotsPlan:
    const Py_ssize_t* tap_at  # in the staged box
    Py_ssize_t chunk
    Py_ssize_t windows, window_stride  # the region that has a row for each window (im2col)


cdef inline bint propose_dots(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    proposal.scheme = panel_scheme(setting)
    proposal.least_cycles = multiplying_cycles(&setting.problem, &proposal.scheme, setting.problem.outputs)
    proposal.packed_size = 0
    return True


cdef inline Cost dots_cost(const Sizes* s) noexcept nogil:
    cdef double each_dot = s.price.dot_fma * ceil(s.depth / LANES) + s.price.dot_sum * ceil(s.depth / DOTS_CHUNK)
    cdef Cost cost = new_cost(s, staging_cycles(s) + s.price.dot_gather * s.rows * s.depth,
                              s.rows * s.outputs * each_dot + emitting_cycles(s))
    cost.scratch_bytes = bytes_in_use(s, s.rows * s.depth, 1) + staged_bytes(s)
    if not s.problem.prepared and is_one_box(s.scheme, BATCH):  # the weights are read once, as packing would read them
        cost.read_share = 0
    return cost


cdef inline int prepare_dots(Plan* plan, const Setting* setting, list tables) except -1:
    cdef DotsPlan* own = <DotsPlan*>new_table(tables, sizeof(DotsPlan))
    cdef Py_ssize_t tap, taps = tap_count(&plan.problem), depth = filter_size(&plan.problem)
    cdef Py_ssize_t* tap_at = new_indices(tables, taps)
    for tap in range(taps):
        tap_at[tap] = tap_pixel(&plan.scheme, tap) * plan.problem.channels
    plan.own = own
    plan.row_at = reserve_row_list(plan)
    prepare_staging(plan)
    prepare_emitting(plan)
    own.tap_at, own.chunk = tap_at, fit_chunk(depth, DOTS_CHUNK, LANES)
    own.window_stride = odd_lines(depth, sizeof(real))
    own.windows = reserve_reals(plan, box_rows(&plan.scheme) * own.window_stride)
    return 0


cdef inline out_of_line gather_windows(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil:
    """Copy each output's window to a row, in the order of a filter: channels, then taps."""
    cdef const Plan* plan = job.plan
    cdef const DotsPlan* own = <const DotsPlan*>plan.own
    cdef Py_ssize_t row, tap, channel, taps = tap_count(&plan.problem), channels = plan.problem.channels
    cdef const real* source
    cdef real* target
    list_rows(plan, box, channels, scratch)
    stage_box(plan, job.x, box, scratch)
    for row in range(box.rows):
        for tap in range(taps):
            source = box.staged + rows_of(plan, scratch)[row] + own.tap_at[tap]
            target = <real*>(scratch + own.windows) + row * own.window_stride + tap
            for channel in range(channels):
                target[channel * taps] = source[channel]


cdef inline out_of_line compute_dots(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                     char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const DotsPlan* own = <const DotsPlan*>plan.own
    cdef Py_ssize_t done, chunk = own.chunk, depth = filter_size(&plan.problem)
    for done from 0 <= done < depth by chunk:
        dots(Dots(a=<const real*>(scratch + own.windows) + done, a_stride=own.window_stride, rows=box.rows,
                  b=element(job.weight, first * depth + done, plan.problem.storage), b_stride=depth, columns=count,
                  depth=min(chunk, depth - done), c=<real*>(scratch + plan.emitting.sums),
                  c_stride=round_up(count, LANES), add=done > 0), plan.problem.storage)
    emit(job, box, first, count, scratch)


cdef inline Method dots_method() noexcept nogil:
    return Method(name=b"dots", form=b"unpacked", variants=1, has_panels=True, can_round=False, takes_any_filter=False,
                  propose=propose_dots, cost=dots_cost, prepare=prepare_dots, refuses=NULL, pack=NULL,
                  enter_box=gather_windows, compute=compute_dots)
