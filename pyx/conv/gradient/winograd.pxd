# The weight's gradient at Winograd's points: x and dy are both transformed, and a flush mixes the sums back into taps.
# See patches.pxd.
#
# The sums hold products of inputs and gradients that never meet, which cancel as they are mixed. So each task reports
# the largest magnitude before and after, and the result is refused if too much precision was lost.
from libc.math cimport INFINITY, fabs

from common.integers cimport ceil_div
from common.scratch cimport odd_lines
from common.tasks cimport TaskRunner
from common.vector cimport (CACHE_LINE, LANES, REAL_BITS, out_of_line, prefetch, real, v_abs, v_all, v_highest, v_load,
                            v_max, v_store, vec)
from conv.cost cimport Setting, Sizes, box_sizes
from conv.gradient.method cimport (GradientChoice, GradientJob, GradientMethod, GradientPlan, Offers, add_up_parts,
                                   sum_parts)
from conv.gradient.patches cimport (CHUNK_ROWS, LARGEST_PATCH, MOST_PATCH_SCRATCH, SMALLEST_PATCH, Patch, PatchCosts,
                                    Patches, add_to_totals, choose_patch, end_chunks, offer_patches, patch_product,
                                    patch_task, prepare_patches, share_patches, take_chunk)
from conv.method cimport Method, Proposal
from conv.methods.winograd.edges cimport (NeededRows, Rows, list_needed_rows, needed_rows, needed_share,
                                          reserve_needed_rows)
from conv.methods.winograd.method cimport winograd_method
from conv.methods.winograd.mix cimport MIX_CHANNELS, MIX_SIZE, mix, mix_matrix, mixing_fmas, store_mixed
from conv.methods.winograd.tiling cimport Slots, list_slots, point_count, transformed_axes
from conv.methods.winograd.transforms cimport (OF_GRADIENT, Transforms, input_transform_box, output_side_box,
                                               prepare_transforms)
from conv.plan cimport ConvBox, Plan, new_table, reserve_reals
from conv.problem cimport DEPTH, HEIGHT, WIDTH, is_depthwise, tap_count
from conv.runs cimport RunList, add_run, start_runs, start_sum
from conv.scheme cimport AxisScheme, box_rows, slot_count
from conv.search cimport Choice, filled, new_choice
from product.engine cimport Outer, Run
from product.gains cimport larger_magnitude
from product.registers cimport PANEL, PANEL_VECTORS, WIDEST

cdef enum:
    WINOGRAD_BOX_ROWS = 56  # each box reads and writes all the sums, of which there are many
    FLUSHED_WINOGRAD_CHUNKS = 12  # few, as mixing magnifies what the sums round off
    UNMIXING_CYCLES = 6  # for each vector of the sums
    # The most by which mixing may shrink the largest magnitude. On random data that is up to 5 for float32's forms, and
    # each unit of it costs up to 8e-7 there.
    MOST_FLOAT32_CANCELLATION = 8
    MOST_FLOAT64_CANCELLATION = 256

cdef struct WinogradGradient:
    Patches patches
    Transforms transforms
    Slots slots
    const Run* runs  # of each point in turn
    const real* down  # the transposed mixing matrices, as (taps, slots)
    const real* across
    const real* slot_shares  # (height, width): the most that a slot counts in any tap
    Py_ssize_t needed, dy_spectrum, gathered, unmixed_across  # regions
    Py_ssize_t dy_point_stride
    Py_ssize_t levels  # the offset in `GradientJob.work` of each task's Levels

cdef struct Levels:  # the largest magnitudes
    real before, after

cdef struct Unmixing:  # up to MIX_CHANNELS channels of one panel
    const real* sums
    Py_ssize_t at  # in the totals
    Py_ssize_t channels, vectors
    vec before, after


cdef inline void offer_winograd_box(const Setting* setting, const Setting* of_a_patch, GradientChoice* choice,
                                    Offers* offers) noexcept nogil:
    cdef Sizes s = box_sizes(of_a_patch, &choice.scheme)
    cdef double spectra = point_count(s.scheme) * (s.operand * s.inputs + s.rows * s.outputs)
    cdef double unmixing = max(<double>UNMIXING_CYCLES, mixing_fmas(s.problem))
    offer_patches(setting, choice, PatchCosts(
        box_cycles=s.price.input_transform * transformed_axes(s.scheme) * spectra / LANES,
        products=point_count(s.scheme), staged_share=1, needed_share=needed_share(s.scheme), flush_cycles=unmixing,
        flushed_boxes=FLUSHED_WINOGRAD_CHUNKS, scratch_elements=spectra), offers)


cdef inline out_of_line offer_winograd(const Setting* setting, Offers* offers) noexcept nogil:
    cdef Method forward = winograd_method()
    cdef Proposal proposal
    cdef Choice smallest
    cdef GradientChoice choice
    cdef Setting of_a_patch
    cdef Py_ssize_t side = SMALLEST_PATCH
    cdef int variant
    if is_depthwise(&setting.problem):
        return
    while side <= LARGEST_PATCH:
        choose_patch(setting, side, &choice, &of_a_patch)
        for variant in range(forward.variants):
            if forward.propose(&of_a_patch, variant, &proposal):
                smallest = new_choice(&of_a_patch, &forward, &proposal.scheme)
                choice.scheme = filled(&of_a_patch, smallest, WINOGRAD_BOX_ROWS, MOST_PATCH_SCRATCH // 4).scheme
                offer_winograd_box(setting, &of_a_patch, &choice, offers)
        side *= 2


cdef inline void multiply_at_each_point(const GradientJob* job, const Patch* patch, Py_ssize_t chunk, Py_ssize_t chunks,
                                        char* scratch) noexcept nogil:
    """Add one chunk of the rows."""
    cdef const Plan* boxes = &job.plan.boxes
    cdef const WinogradGradient* own = <const WinogradGradient*>job.plan.own
    cdef const Py_ssize_t* starts = own.slots.point_starts
    cdef Py_ssize_t point, left
    cdef const Rows* rows
    cdef Outer p = patch_product(job, patch, scratch)
    p.a, p.b = <const real*>(scratch + own.transforms.spectrum), <const real*>(scratch + own.dy_spectrum)
    p.runs = own.runs
    for point in range(point_count(&boxes.scheme)):
        rows = needed_rows(boxes, <const NeededRows*>(scratch + own.needed), point)
        take_chunk(&p, rows.operand_at, rows.result_at, rows.count, chunk, chunks)
        p.rows = left = (starts[point + 1] - starts[point]) * job.plan.choice.patch_channels
        boxes.engine.multiply_outer(&p)
        p.a += own.transforms.point_stride
        p.b += own.dy_point_stride
        p.c += p.rows * PANEL
        while left:
            left -= p.runs.length
            p.runs += 1


cdef inline out_of_line add_spectra(const GradientJob* job, Patch* patch, const ConvBox* box,
                                    char* scratch) noexcept nogil:
    cdef const Plan* boxes = &job.plan.boxes
    cdef const WinogradGradient* own = <const WinogradGradient*>job.plan.own
    cdef Py_ssize_t chunk, chunks = ceil_div(box.rows, CHUNK_ROWS), dy_pixel = boxes.problem.outputs
    list_needed_rows(boxes, box, dy_pixel, <NeededRows*>(scratch + own.needed), scratch)
    input_transform_box(boxes, &own.transforms, box, scratch)
    output_side_box(boxes, box, <real*>(scratch + own.dy_spectrum), own.dy_point_stride,
                    <real*>(scratch + own.patches.dy), dy_pixel, <real*>(scratch + own.transforms.between), OF_GRADIENT)
    for chunk in range(chunks):
        multiply_at_each_point(job, patch, chunk, chunks, scratch)
        end_chunks(job, patch, 1, scratch)


cdef inline bint is_in_patch(const Unmixing* u, int i) noexcept nogil:
    """Of vector `i` of the MIX_SIZE elements."""
    return i // PANEL_VECTORS < u.channels and i % PANEL_VECTORS < u.vectors


cdef inline vec gather_slot(const Unmixing* u, const real* source, real* gathered) noexcept nogil:
    """Copy a slot's sums, with zeros for what the patch lacks, and give their largest magnitudes."""
    cdef vec value, largest
    cdef int i
    for i in range(MIX_SIZE * <int>sizeof(real) // CACHE_LINE):  # a core cannot follow a stream for each slot
        prefetch(<const char*>(source + MIX_SIZE) + i * CACHE_LINE)
    for i in range(WIDEST):
        value = v_load(source + i * LANES) if is_in_patch(u, i) else v_all(0)
        v_store(gathered + i * LANES, value)
        largest = v_max(v_abs(value), largest) if i else v_abs(value)
    return largest


cdef inline void unmix(const GradientJob* job, const Patch* patch, Unmixing* u, char* scratch) noexcept nogil:
    """Undo the forward pass's mix of taps, by its transpose: across, and then down."""
    cdef const WinogradGradient* own = <const WinogradGradient*>job.plan.own
    cdef const GradientChoice* choice = &job.plan.choice
    cdef const AxisScheme* axes = &job.plan.boxes.scheme.axes[0]
    cdef Py_ssize_t height = axes[HEIGHT].window.kernel, width = axes[WIDTH].window.kernel
    cdef Py_ssize_t height_slots = axes[HEIGHT].slots, width_slots = axes[WIDTH].slots
    cdef Py_ssize_t _z, y, x, slot, at = u.at, channel_stride = tap_count(&job.plan.problem) * choice.patch_outputs
    cdef const Py_ssize_t* places = own.slots.place_by_number
    cdef real* gathered = <real*>(scratch + own.gathered)
    cdef real* rows = <real*>(scratch + own.unmixed_across)
    cdef vec[WIDEST] sums
    cdef vec largest
    cdef int i
    for _z in range(axes[DEPTH].window.kernel):
        for y in range(height_slots):
            for slot in range(width_slots):
                largest = gather_slot(u, u.sums + places[slot] * choice.patch_channels * PANEL,
                                      gathered + slot * MIX_SIZE)
                u.before = v_max(largest * v_all(own.slot_shares[y * width_slots + slot]), u.before)
            places += width_slots
            for x in range(width):
                mix(own.across + x * width_slots, width_slots, gathered, MIX_SIZE, PANEL, sums)
                store_mixed(sums, rows + (y * width + x) * MIX_SIZE, MIX_CHANNELS, PANEL)
        for y in range(height):
            for x in range(width):
                mix(own.down + y * height_slots, height_slots, rows + x * MIX_SIZE, width * MIX_SIZE, PANEL, sums)
                for i in range(WIDEST):
                    if is_in_patch(u, i):
                        u.after = larger_magnitude(u.after, sums[i])
                        add_to_totals(&own.patches, patch,
                                      at + i // PANEL_VECTORS * channel_stride + i % PANEL_VECTORS * LANES, sums[i],
                                      scratch)
                at += choice.patch_outputs


cdef inline Levels* levels_of(const GradientJob* job) noexcept nogil:
    return <Levels*>(job.work + (<const WinogradGradient*>job.plan.own).levels)


cdef inline out_of_line flush_points(const GradientJob* job, const Patch* patch, char* scratch) noexcept nogil:
    cdef const Patches* patches = <const Patches*>job.plan.own
    cdef Py_ssize_t output, channel, taps = tap_count(&job.plan.problem)
    cdef Levels* levels = levels_of(job) + patch.index
    cdef Unmixing u
    u.before = v_all(levels.before if patch.flushes else 0)
    u.after = v_all(levels.after if patch.flushes else 0)
    for output from 0 <= output < patch.outputs by PANEL:
        for channel from 0 <= channel < patch.channels by MIX_CHANNELS:
            u.sums = <const real*>(scratch + patches.sums) + output // PANEL * patches.panel_stride + channel * PANEL
            u.at = channel * taps * job.plan.choice.patch_outputs + output
            u.channels, u.vectors = patch.channels - channel, ceil_div(patch.outputs - output, LANES)
            unmix(job, patch, &u, scratch)
    levels[0] = Levels(before=v_highest(u.before), after=v_highest(u.after))


cdef inline real largest_share(const real* matrix, const AxisScheme* axis, Py_ssize_t slot) noexcept nogil:
    cdef Py_ssize_t tap
    cdef real largest = 0
    for tap in range(axis.window.kernel):
        largest = max(largest, <real>fabs(matrix[tap * axis.slots + slot]))
    return largest


cdef inline int prepare_unmixing(Plan* boxes, WinogradGradient* own, list tables) except -1:
    cdef const AxisScheme* h = &boxes.scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &boxes.scheme.axes[WIDTH]
    cdef real* shares = <real*>new_table(tables, h.slots * w.slots * sizeof(real))
    cdef Py_ssize_t y, x
    own.down = mix_matrix(h, True, tables)
    own.across = mix_matrix(w, True, tables)
    for y in range(h.slots):
        for x in range(w.slots):
            shares[y * w.slots + x] = largest_share(own.down, h, y) * largest_share(own.across, w, x)
    own.slot_shares = shares
    own.gathered = reserve_reals(boxes, w.slots * MIX_SIZE)
    own.unmixed_across = reserve_reals(boxes, h.slots * w.window.kernel * MIX_SIZE)
    return 0


cdef inline int prepare_winograd_gradient(GradientPlan* plan, const Setting* setting, list tables) except -1:
    cdef WinogradGradient* own = <WinogradGradient*>new_table(tables, sizeof(WinogradGradient))
    cdef Plan* boxes = &plan.boxes
    cdef Py_ssize_t a, point, i, slots = <Py_ssize_t>slot_count(&boxes.scheme), channels = plan.choice.patch_channels
    cdef RunList listed
    for a in range(HEIGHT, WIDTH + 1):  # points that share a weight still have sums of their own
        boxes.scheme.axes[a].stored = boxes.scheme.axes[a].slots
    prepare_patches(plan, &own.patches, add_spectra, flush_points)
    own.patches.flushed_chunks = FLUSHED_WINOGRAD_CHUNKS
    own.levels = plan.work_bytes
    plan.work_bytes += plan.choice.patches * plan.choice.parts * sizeof(Levels)
    own.needed = reserve_needed_rows(boxes)
    prepare_transforms(boxes, &own.transforms, boxes.problem.outputs)
    own.dy_point_stride = odd_lines(box_rows(&boxes.scheme) * boxes.problem.outputs, sizeof(real))
    own.dy_spectrum = reserve_reals(boxes, point_count(&boxes.scheme) * own.dy_point_stride)
    list_slots(&own.slots, &boxes.scheme, tables)
    start_runs(&listed, tables, slots, channels, slots * channels)
    for point in range(point_count(&boxes.scheme)):
        start_sum(&listed)
        for i in range(own.slots.point_starts[point], own.slots.point_starts[point + 1]):
            add_run(&listed, own.slots.pixels[i] * boxes.problem.channels, channels)
    own.runs = listed.runs
    return prepare_unmixing(boxes, own, tables)


cdef inline bint run_winograd_gradient(const GradientJob* job, TaskRunner run_tasks) except -1:
    cdef double before = 0, after = 0
    cdef double most_cancellation = MOST_FLOAT32_CANCELLATION if REAL_BITS == 32 else MOST_FLOAT64_CANCELLATION
    cdef Py_ssize_t task
    sum_parts(job, patch_task, run_tasks)
    for task in range(job.plan.choice.patches * job.plan.choice.parts):
        before, after = max(before, levels_of(job)[task].before), max(after, levels_of(job)[task].after)
    if not before <= most_cancellation * after < INFINITY:
        return False
    add_up_parts(job, run_tasks)
    return True


cdef inline GradientMethod winograd_gradient() noexcept nogil:
    return GradientMethod(name=b"Winograd", is_decisive=False, can_round=True, may_refuse=True, offer=offer_winograd,
                          share_out=share_patches, prepare=prepare_winograd_gradient, run=run_winograd_gradient)
