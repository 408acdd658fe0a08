# The weight's gradient as outer products of each staged window and its pixel of dy. See patches.pxd.
#
# For a depthwise weight, each lane of a vector has its own channel of x too, so that takes a loop of its own.
from common.integers cimport ceil_div
from common.vector cimport LANES, opaque, out_of_line, real, v_fma, v_load, v_once, vec
from conv.box cimport rows_of
from conv.cost cimport Setting
from conv.gradient.method cimport GradientChoice, GradientJob, GradientMethod, GradientPlan, Offers
from conv.gradient.patches cimport (CHUNK_ROWS, LARGEST_PATCH, MOST_PATCH_SCRATCH, SMALLEST_PATCH, Patch, PatchCosts,
                                    Patches, choose_patch, end_chunks, flush_taps, offer_patches, patch_product,
                                    prepare_patches, run_patches, share_patches, take_chunk)
from conv.method cimport Method
from conv.methods.direct cimport direct_method
from conv.panels cimport panel_scheme
from conv.plan cimport ConvBox, list_multiples, new_table
from conv.problem cimport is_depthwise, tap_count
from conv.runs cimport window_runs
from conv.scheme cimport Scheme, box_rows
from conv.search cimport Choice, filled, new_choice
from product.engine cimport Outer, Run
from product.registers cimport PANEL, add_rows, clear_sums, store_sums

cdef enum:
    DIRECT_BOX_ROWS = 2048
    DIRECT_BOX_BYTES = 256 * 1024  # of staged x and dy: half of a core's own cache
    MOST_BOX_GROWTH = 8  # past that, for padding that is not staged
    DEPTHWISE_PLANES = 32  # channels in a depthwise patch, so that memory is read in long runs: with channels first
    DEPTHWISE_CHANNELS = 256  # and last
    DEPTHWISE_TAPS = 9  # summed side by side

cdef struct DirectGradient:
    Patches patches
    const Run* runs  # of a window. If depthwise, one for each tap.
    const Py_ssize_t* dy_at  # where each row's pixel of dy is staged


cdef inline out_of_line fill_direct_box(const Setting* setting, Py_ssize_t side, double staged_share,
                                        GradientChoice* choice) noexcept nogil:
    """Choose a patch of about that side, and a box for it, of whose x only a share may be staged."""
    cdef Setting of_a_patch
    choose_patch(setting, side, choice, &of_a_patch)
    cdef Method forward = direct_method()
    cdef Scheme smallest = panel_scheme(&of_a_patch)
    cdef Py_ssize_t x_pixel = choice.staged.channels, dy_pixel = choice.staged.outputs
    cdef Py_ssize_t x_bytes = DIRECT_BOX_BYTES * x_pixel // (x_pixel + dy_pixel)
    cdef Choice boxed = new_choice(&of_a_patch, &forward, &smallest)
    boxed = filled(&of_a_patch, boxed, DIRECT_BOX_ROWS, x_bytes / max(staged_share, 1.0 / MOST_BOX_GROWTH))
    # Each box reads and writes all the sums, so even one of large windows must have enough terms to repay that.
    choice.scheme = filled(&of_a_patch, boxed, CHUNK_ROWS // 2, MOST_PATCH_SCRATCH // 4).scheme


cdef inline void offer_direct_patch(const Setting* setting, Py_ssize_t side, Offers* offers) noexcept nogil:
    cdef GradientChoice choice
    fill_direct_box(setting, side, 1, &choice)
    offer_patches(setting, &choice, PatchCosts(box_cycles=0, products=1, staged_share=1, needed_share=1,
                                               flush_cycles=0, flushed_boxes=1, scratch_elements=0), offers)


cdef inline out_of_line offer_direct(const Setting* setting, Offers* offers) noexcept nogil:
    cdef Py_ssize_t side = SMALLEST_PATCH
    if is_depthwise(&setting.problem):
        offer_direct_patch(setting, DEPTHWISE_CHANNELS if setting.problem.x_channels_last else DEPTHWISE_PLANES, offers)
        return
    while side <= LARGEST_PATCH:
        offer_direct_patch(setting, side, offers)
        side *= 2


cdef inline void sum_taps(const Outer* p, Py_ssize_t first_tap, Py_ssize_t channel, int taps) noexcept nogil:
    cdef vec[DEPTHWISE_TAPS] sums
    cdef Py_ssize_t[DEPTHWISE_TAPS] tap_at
    cdef const real* x
    cdef vec dy
    cdef Py_ssize_t term
    cdef int i
    cdef real* c = p.c + channel // PANEL * p.panel_stride + first_tap * PANEL + channel % PANEL
    clear_sums(sums, taps)
    for i in range(taps):
        tap_at[i] = p.runs[first_tap + i].start
    for term in range(p.terms):
        x = opaque(p.a + p.a_at[term] + channel)
        dy = v_once(v_load(p.b + p.b_at[term] + channel))
        for i in range(taps):
            sums[i] = v_fma(v_load(x + tap_at[i]), dy, sums[i])
    if p.add:
        add_rows(sums, taps, 1, c, PANEL)
    store_sums(sums, taps, 1, c, PANEL)


cdef inline out_of_line multiply_depthwise(Outer p) noexcept nogil:
    cdef Py_ssize_t tap, channel
    for channel from 0 <= channel < p.vectors * LANES by LANES:
        tap = 0
        while tap < p.rows:
            if p.rows - tap >= DEPTHWISE_TAPS:
                sum_taps(&p, tap, channel, DEPTHWISE_TAPS)
                tap += DEPTHWISE_TAPS
            elif p.rows - tap >= 3:
                sum_taps(&p, tap, channel, 3)
                tap += 3
            else:
                sum_taps(&p, tap, channel, 1)
                tap += 1


cdef inline out_of_line add_windows(const GradientJob* job, Patch* patch, const ConvBox* box,
                                    char* scratch) noexcept nogil:
    cdef const GradientPlan* plan = job.plan
    cdef const DirectGradient* own = <const DirectGradient*>plan.own
    cdef Py_ssize_t chunk, chunks = ceil_div(box.rows, CHUNK_ROWS)
    cdef Outer p
    for chunk in range(chunks):
        p = patch_product(job, patch, scratch)
        p.runs, p.rows = own.runs, tap_count(&plan.problem) * plan.choice.patch_channels
        take_chunk(&p, rows_of(&plan.boxes, scratch), own.dy_at, box.rows, chunk, chunks)
        if is_depthwise(&plan.problem):
            multiply_depthwise(p)
        else:
            plan.boxes.engine.multiply_outer(&p)
        end_chunks(job, patch, 1, scratch)


cdef inline int prepare_direct_gradient(GradientPlan* plan, const Setting* setting, list tables) except -1:
    cdef DirectGradient* own = <DirectGradient*>new_table(tables, sizeof(DirectGradient))
    cdef Py_ssize_t channels = plan.choice.patch_channels
    prepare_patches(plan, &own.patches, add_windows, flush_taps)
    own.dy_at = list_multiples(box_rows(&plan.boxes.scheme), plan.boxes.problem.outputs, tables)
    own.runs = window_runs(&plan.boxes, tables, plan.boxes.problem.channels, channels,
                           tap_count(&plan.problem) * channels)
    return 0


cdef inline GradientMethod direct_gradient() noexcept nogil:
    return GradientMethod(name=b"direct", is_decisive=False, can_round=True, may_refuse=False, offer=offer_direct,
                          share_out=share_patches, prepare=prepare_direct_gradient, run=run_patches)
