# The gradient of a convolution's weight: the forward product, transposed.
#
# A task takes a patch of the weight, some input channels by some output channels of one group, through one part of the
# boxes. It stages x as the forward pass does, and dy beside it, and sums their outer products into the patch's packed
# form. Under Winograd both are transformed first. Every so often it flushes those sums, unpacked, into compensated
# totals. Parts are then added in a fixed order, so the bits do not depend on the threads.
#
# Winograd multiplies inputs by gradients that never meet, and cancels those products as it unpacks. So a task reports
# the largest that it has seen before and after, by which the planner tells whether too much precision was lost.
from libc.math cimport INFINITY

from common.activation cimport IDENTITY, Activation
from common.axis cimport ZEROS, Axis
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, move_floored, plain_move, prepare_epilogue
from common.storage cimport NATIVE, load, store
from common.tasks cimport Worker
from common.vector cimport (CACHE_LINE, LANES, add_compensated, opaque, out_of_line, prefetch, real, v_abs, v_all,
                            v_fma, v_highest, v_load, v_max, v_min, v_once, v_store, vec)
from conv.box cimport list_rows, locate_box
from conv.edges cimport list_needed_rows, needed_rows
from conv.pack cimport MIX_CHANNELS, mix
from conv.plan cimport Box, ConvPlan, Filters, Rows, tap_count
from conv.scheme cimport AXES, HEIGHT, WIDTH, WINOGRAD, AxisScheme, axis_scheme, resize_box
from conv.stage cimport Source, stage
from conv.winograd cimport OF_GRADIENT, input_transform_box, output_side_box
from product.outer cimport Outer, multiply_outer
from product.tile cimport PANEL, PANEL_VECTORS, TILE_ROWS, WIDEST, Run, add_rows, clear_sums, store_sums

cdef enum:
    DEPTHWISE_TAPS = 9  # summed side by side
    PART_STRETCH = 8192  # elements that one task adds up

cdef struct GradientScratch:  # offsets in bytes
    Py_ssize_t row_at, needed, x, dy, x_points, dy_points, between, sums, totals, lost, mixed, epilogue, end

cdef struct GradientPlan:
    ConvPlan patch  # the convolution of one patch. Its channels and outputs are the pixels' lengths in scratch.
    Filters filters  # the whole weight. A depthwise one is a single group with one input channel.
    bint is_depthwise
    Py_ssize_t patch_channels, patch_outputs
    Py_ssize_t boxes, parts, tasks
    Py_ssize_t flushed_chunks  # sums are flushed once they have so many
    Py_ssize_t dy_point_stride
    GradientScratch scratch

cdef struct GradientJob:
    const GradientPlan* plan
    const Run* runs  # of each point in turn; if depthwise, one for each tap
    const Py_ssize_t* point_depths
    const Py_ssize_t* slot_order
    const real* height_mix
    const real* width_mix  # both as (taps, slots)
    const real* slot_gains  # (height, width): the most that a slot counts in any tap
    const void* x
    const void* dy
    real* parts  # (parts, *weight)
    real* levels  # (tasks, 2): the largest magnitudes before and after unpacking

cdef struct Patch:
    Py_ssize_t group, first_channel, channels, first_output, outputs  # within the group
    Py_ssize_t panel_stride  # of the sums
    Py_ssize_t chunks, flushes  # in the sums, and in the totals
    real before, after


cdef inline void stage_operands(const GradientJob* job, const Patch* patch, const Box* box,
                                char* scratch) noexcept nogil:
    cdef const GradientPlan* plan = job.plan
    cdef const ConvPlan* conv = &plan.patch
    cdef const Filters* f = &plan.filters
    cdef AxisScheme[AXES] axes
    cdef Py_ssize_t a, out, pitch = 1
    for a in reversed(range(AXES)):
        out = conv.axes[a].window.out
        axes[a] = axis_scheme(Axis(size=out, out=out, kernel=1, stride=1, dilation=1, before=0, after=0), 1, 1)
        resize_box(&axes[a], box.padded[a])
        axes[a].pitch, pitch = pitch, pitch * box.padded[a]
    cdef Source source = Source(
        axes=&axes[0], array=job.dy, storage=f.storage, channels_last=conv.y_channels_last,
        all_channels=f.groups * f.outputs, first_channel=patch.group * f.outputs + patch.first_output,
        channels=patch.outputs, padding_mode=ZEROS, pixel=conv.filters.outputs, plane_stride=0, is_clear=False)
    stage(source, box, <real*>(scratch + plan.scratch.dy))
    source.axes = &conv.axes[0]
    source.array, source.channels_last = job.x, conv.x_channels_last
    source.padding_mode, source.pixel = conv.padding_mode, conv.filters.channels
    if not plan.is_depthwise:
        source.all_channels, source.channels = f.groups * f.channels, patch.channels
        source.first_channel = patch.group * f.channels + patch.first_channel
    stage(source, box, <real*>(scratch + plan.scratch.x))
    if conv.method == WINOGRAD:
        input_transform_box(conv, box, <real*>(scratch + plan.scratch.x), <real*>(scratch + plan.scratch.x_points),
                            <real*>(scratch + plan.scratch.between))
        output_side_box(conv, box, <real*>(scratch + plan.scratch.dy_points), plan.dy_point_stride,
                        <real*>(scratch + plan.scratch.dy), conv.filters.outputs,
                        <real*>(scratch + plan.scratch.between), OF_GRADIENT)


cdef inline void sum_taps(const Outer* p, Py_ssize_t tap, Py_ssize_t channel, int taps) noexcept nogil:
    cdef vec[DEPTHWISE_TAPS] sums
    cdef Py_ssize_t[DEPTHWISE_TAPS] tap_at
    cdef const real* x
    cdef vec dy
    cdef Py_ssize_t term
    cdef int i
    cdef real* c = p.c + channel // PANEL * p.panel_stride + tap * PANEL + channel % PANEL
    clear_sums(sums, taps)
    for i in range(taps):
        tap_at[i] = p.runs[tap + i].start
    for term in range(p.terms):
        x, dy = opaque(p.a + p.a_at[term] + channel), v_once(v_load(p.b + p.b_at[term] + channel))
        for i in range(taps):
            sums[i] = v_fma(v_load(x + tap_at[i]), dy, sums[i])
    if p.add:
        add_rows(sums, taps, 1, c, PANEL)
    store_sums(sums, taps, 1, c, PANEL)


cdef inline out_of_line multiply_depthwise(Outer p) noexcept nogil:
    """As `multiply_outer`, but each lane of A is its own channel's."""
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


cdef inline void multiply_terms(const GradientJob* job, const Patch* patch, const Box* box, int chunk, int chunks,
                                char* scratch) noexcept nogil:
    """Add one of so many chunks of a box's rows to the sums, at every point."""
    cdef const GradientPlan* plan = job.plan
    cdef const ConvPlan* conv = &plan.patch
    cdef bint transformed = conv.method == WINOGRAD
    cdef Py_ssize_t index, first, left, tiles, points = conv.axes[HEIGHT].points * conv.axes[WIDTH].points
    cdef Py_ssize_t x_at = plan.scratch.x_points if transformed else plan.scratch.x
    cdef Py_ssize_t dy_at = plan.scratch.dy_points if transformed else plan.scratch.dy
    cdef const Rows* rows
    cdef Outer p = Outer(
        a=<const real*>(scratch + x_at), a_at=NULL, b_at=NULL, terms=0, runs=job.runs, rows=0,
        b=<const real*>(scratch + dy_at), vectors=ceil_div(patch.outputs, LANES),
        c=<real*>(scratch + plan.scratch.sums), panel_stride=patch.panel_stride, add=patch.chunks > 0,
        a_ahead=NULL, b_ahead=NULL, a_rate=0, b_rate=0)
    for index in range(points):
        rows = needed_rows(conv, box, index)
        first = rows.count * chunk // chunks
        p.a_at, p.b_at = rows.operand_at + first, rows.result_at + first
        p.terms = rows.count * (chunk + 1) // chunks - first
        p.rows = left = job.point_depths[index]
        if transformed:
            tiles = ceil_div(p.rows, TILE_ROWS) * ceil_div(p.vectors, PANEL_VECTORS)
            p.a_ahead, p.b_ahead = <const char*>(p.a + conv.point_stride), <const char*>(p.b + plan.dy_point_stride)
            p.a_rate = ceil_div(conv.point_stride * sizeof(real), tiles * CACHE_LINE)
            p.b_rate = ceil_div(plan.dy_point_stride * sizeof(real), tiles * CACHE_LINE)
        if plan.is_depthwise:
            multiply_depthwise(p)
        else:
            multiply_outer(p)
        p.a, p.b, p.c = p.a + conv.point_stride, p.b + plan.dy_point_stride, p.c + p.rows * PANEL
        while left:
            left -= p.runs.length
            p.runs += 1


cdef inline void add_to_totals(const GradientPlan* plan, const Patch* patch, Py_ssize_t at, vec value,
                               char* scratch) noexcept nogil:
    cdef vec* total = <vec*>(<real*>(scratch + plan.scratch.totals) + at)
    cdef vec* lost = <vec*>(<real*>(scratch + plan.scratch.lost) + at)
    if not patch.flushes:
        total[0] = value
        return
    if patch.flushes == 1:
        lost[0] = v_all(0)
    add_compensated(total, lost, value)


cdef inline vec larger_magnitude(vec largest, vec v) noexcept nogil:
    """NaN counts as infinite."""
    return v_max(v_min(v_abs(v), v_all(INFINITY)), largest)


cdef inline void unmix_kernels(const GradientJob* job, const Patch* patch, const real* sums, Py_ssize_t at,
                               Py_ssize_t channels, int vectors, vec* levels, char* scratch) noexcept nogil:
    """Undo packing's mix of taps, by its transpose, for up to MIX_CHANNELS channels of one panel."""
    cdef const GradientPlan* plan = job.plan
    cdef const Filters* f = &plan.filters
    cdef Py_ssize_t z, y, x, slot, height_slots = plan.patch.axes[HEIGHT].slots, slots = plan.patch.axes[WIDTH].slots
    cdef Py_ssize_t taps = tap_count(f), pixel = round_up(plan.patch_outputs, LANES), piece = WIDEST * LANES
    cdef const Py_ssize_t* order = job.slot_order
    cdef const real* source
    cdef real* gathered = <real*>(scratch + plan.scratch.mixed)
    cdef real* rows = gathered + slots * piece
    cdef vec value, largest, before = levels[0], after = levels[1]
    cdef int i
    for z in range(f.depth):
        for y in range(height_slots):
            for slot in range(slots):
                source = sums + order[slot] * plan.patch_channels * PANEL
                for i in range(piece * <int>sizeof(real) // CACHE_LINE):  # a core cannot follow a stream for each slot
                    prefetch(<const char*>(source + piece) + i * CACHE_LINE)
                for i in range(WIDEST):
                    value = v_all(0)
                    if i // PANEL_VECTORS < channels and i % PANEL_VECTORS < vectors:
                        value = v_load(source + i * LANES)
                    v_store(gathered + slot * piece + i * LANES, value)
                    largest = v_max(v_abs(value), largest) if i else v_abs(value)
                before = v_max(largest * v_all(job.slot_gains[y * slots + slot]), before)
            order += slots
            for x in range(f.width):
                mix(job.width_mix + x * slots, slots, gathered, piece, PANEL, rows + (y * f.width + x) * piece,
                    MIX_CHANNELS)
        for y in range(f.height):
            for x in range(f.width):
                mix(job.height_mix + y * height_slots, height_slots, rows + x * piece, f.width * piece, PANEL,
                    gathered, MIX_CHANNELS)
                for i in range(WIDEST):
                    if i // PANEL_VECTORS < channels and i % PANEL_VECTORS < vectors:
                        value = v_load(gathered + i * LANES)
                        after = larger_magnitude(after, value)
                        add_to_totals(plan, patch, at + (i // PANEL_VECTORS * taps + (z * f.height + y) * f.width + x)
                                      * pixel + i % PANEL_VECTORS * LANES, value, scratch)
    levels[0], levels[1] = before, after


cdef inline out_of_line flush(const GradientJob* job, Patch* patch, char* scratch) noexcept nogil:
    """Move the sums, which are (panels, slots, channels, PANEL), to the totals, which are (channels, taps, outputs)."""
    cdef const GradientPlan* plan = job.plan
    cdef Py_ssize_t output, channel, tap, i, at, taps = tap_count(&plan.filters)
    cdef Py_ssize_t pixel = round_up(plan.patch_outputs, LANES)
    cdef const real* sums
    cdef int vectors
    cdef vec[2] levels
    clear_sums(levels, 2)
    for output from 0 <= output < patch.outputs by PANEL:
        sums = <const real*>(scratch + plan.scratch.sums) + output // PANEL * patch.panel_stride
        vectors = min(ceil_div(patch.outputs - output, LANES), <Py_ssize_t>PANEL_VECTORS)
        if plan.patch.method == WINOGRAD:
            for channel from 0 <= channel < patch.channels by MIX_CHANNELS:
                at = channel * taps * pixel + output
                if vectors == PANEL_VECTORS and patch.channels - channel >= MIX_CHANNELS:
                    unmix_kernels(job, patch, sums + channel * PANEL, at, MIX_CHANNELS, PANEL_VECTORS, levels, scratch)
                else:
                    unmix_kernels(job, patch, sums + channel * PANEL, at, patch.channels - channel, vectors, levels,
                                  scratch)
            continue
        for channel in range(patch.channels):
            for tap in range(taps):
                for i in range(vectors):
                    add_to_totals(plan, patch, (channel * taps + tap) * pixel + output + i * LANES,
                                  v_load(sums + (tap * plan.patch_channels + channel) * PANEL + i * LANES), scratch)
    patch.before, patch.after = max(patch.before, v_highest(levels[0])), max(patch.after, v_highest(levels[1]))
    patch.chunks, patch.flushes = 0, patch.flushes + 1


cdef inline Patch locate_patch(const GradientPlan* plan, Py_ssize_t index) noexcept nogil:
    cdef const Filters* f = &plan.filters
    cdef Py_ssize_t across = ceil_div(f.outputs, plan.patch_outputs), down = ceil_div(f.channels, plan.patch_channels)
    cdef Patch patch
    patch.first_output, index = index % across * plan.patch_outputs, index // across
    patch.first_channel, patch.group = index % down * plan.patch_channels, index // down
    patch.outputs = min(plan.patch_outputs, f.outputs - patch.first_output)
    patch.channels = min(plan.patch_channels, f.channels - patch.first_channel)
    patch.panel_stride = plan.patch.panel_depth * PANEL
    patch.chunks = patch.flushes = 0
    patch.before = patch.after = 0
    return patch


cdef inline void write_patch(const GradientJob* job, const Patch* patch, Py_ssize_t part, char* scratch) noexcept nogil:
    cdef const GradientPlan* plan = job.plan
    cdef const Filters* f = &plan.filters
    cdef Py_ssize_t taps = tap_count(f), output = (part * f.groups + patch.group) * f.outputs + patch.first_output
    cdef Epilogue none = prepare_epilogue(<real*>(scratch + plan.scratch.epilogue), NULL, NULL, 0, patch.outputs,
                                          Activation(kind=IDENTITY, slope=0))
    move_floored(plain_move(scratch + plan.scratch.totals, round_up(plan.patch_outputs, LANES),
                            job.parts + (output * f.channels + patch.first_channel) * taps, f.channels * taps,
                            patch.outputs, patch.channels * taps), &none, True, False, NATIVE)


cdef inline out_of_line weight_gradient_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const GradientPlan* plan = job.plan
    cdef Py_ssize_t number, chunk, chunks, patches = plan.tasks // plan.parts, part = index // patches
    cdef Patch patch = locate_patch(plan, index % patches)
    cdef Py_ssize_t* row_at = <Py_ssize_t*>(worker.scratch + plan.scratch.row_at)
    cdef Box box
    for number in range(plan.boxes * part // plan.parts, plan.boxes * (part + 1) // plan.parts):
        locate_box(&plan.patch, number, &box)
        list_rows(&plan.patch, &box, row_at)
        list_needed_rows(&plan.patch, &box, row_at, plan.patch.filters.outputs,
                         <Py_ssize_t*>(worker.scratch + plan.scratch.needed))
        stage_operands(job, &patch, &box, worker.scratch)
        chunks = ceil_div(box.rows, plan.patch.chunk)
        for chunk in range(chunks):
            multiply_terms(job, &patch, &box, chunk, chunks, worker.scratch)
            patch.chunks += 1
            if patch.chunks >= plan.flushed_chunks:
                flush(job, &patch, worker.scratch)
    if patch.chunks:
        flush(job, &patch, worker.scratch)
    write_patch(job, &patch, part, worker.scratch)
    job.levels[2 * index], job.levels[2 * index + 1] = patch.before, patch.after


cdef struct Parts:
    const real* parts
    Py_ssize_t count, size
    real* total


cdef inline out_of_line add_parts_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Parts* job = <const Parts*>context
    cdef Py_ssize_t at, part, stop = min((index + 1) * PART_STRETCH, job.size)
    cdef vec total
    for at from index * PART_STRETCH <= at < stop by LANES:
        total = load(job.parts, at, stop - at, NATIVE)
        for part in range(1, job.count):
            total = total + load(job.parts, part * job.size + at, stop - at, NATIVE)
        store(job.total, at, total, stop - at, NATIVE)
