# A convolution works on boxes of outputs. This finds a box, and emits its sums to the result. Between staging and
# emitting, no method knows of borders, types or layouts.
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, Move, move_out, plain_move, prepare_epilogue, spread_out
from common.storage cimport Storage, element
from common.vector cimport LANES, out_of_line, real
from conv.plan cimport Box, ConvJob, ConvPlan, Placement, box_length, placed_pixel, y_pixels
from conv.scheme cimport BATCH, DEPTH, HEIGHT, PLANAR, WIDTH, AxisScheme
from conv.stage cimport Source
from product.tile cimport WIDEST


cdef inline out_of_line locate_box(const ConvPlan* plan, Py_ssize_t index, Box* box) noexcept nogil:
    cdef Py_ssize_t boxes = ceil_div(plan.filters.groups, plan.box_groups)
    cdef const AxisScheme* axis
    cdef int a
    box.rows = box.pixels = 1
    if plan.x_channels_last:  # follow the order of memory
        box.group, index = index % boxes * plan.box_groups, index // boxes
    for a in range(WIDTH, BATCH - 1, -1):
        if a == BATCH and not plan.x_channels_last:
            boxes = ceil_div(plan.filters.groups, plan.box_groups)
            box.group, index = index % boxes * plan.box_groups, index // boxes
        axis = &plan.axes[a]
        boxes = ceil_div(axis.window.out, box_length(axis))
        box.first[a], index = index % boxes * box_length(axis), index // boxes
        box.count[a] = min(box_length(axis), axis.window.out - box.first[a])
        box.units[a] = ceil_div(box.count[a], axis.unit)
        box.padded[a] = box.units[a] * axis.unit
        box.rows *= box.units[a] * axis.unit_rows
        box.pixels *= box.padded[a]
    box.groups = min(plan.box_groups, plan.filters.groups - box.group)


cdef inline Py_ssize_t staged_pixel(const ConvPlan* plan) noexcept nogil:
    return 1 if plan.method == PLANAR else plan.box_groups * plan.filters.channels


cdef inline out_of_line list_rows(const ConvPlan* plan, const Box* box, Py_ssize_t* row_at) noexcept nogil:
    """Where each row of the product starts. WIDEST repeats of the last follow, to fill a planar tile."""
    cdef Py_ssize_t i, at, step, count = 1
    cdef int a
    row_at[0] = 0
    for a in range(WIDTH, BATCH - 1, -1):
        step = plan.axes[a].advance * plan.axes[a].lanes * plan.axes[a].operand_pitch * staged_pixel(plan)
        for at in range(1, box.units[a] * plan.axes[a].unit_rows):
            for i in range(count):
                row_at[at * count + i] = row_at[i] + at * step
        count *= box.units[a] * plan.axes[a].unit_rows
    for i in range(WIDEST):
        row_at[count + i] = row_at[count - 1]


cdef inline out_of_line list_results(const ConvPlan* plan, const Box* box, Py_ssize_t* y_at) noexcept nogil:
    """Where each output of a box starts in a y whose channels are last."""
    cdef Py_ssize_t n, z, y, x, at, channels = plan.filters.groups * plan.filters.outputs
    cdef Py_ssize_t width = box.count[WIDTH], step = plan.placements[WIDTH].step * channels
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
            for y in range(box.first[HEIGHT], box.first[HEIGHT] + box.count[HEIGHT]):
                at = (n * y_pixels(plan) + placed_pixel(plan, z, y, box.first[WIDTH])) * channels
                for x in range(width):
                    y_at[x] = at + x * step
                y_at += width


cdef inline out_of_line emit(const ConvJob* job, const Box* box, const real* sums, Py_ssize_t first,
                             Py_ssize_t channels, real* scratch) noexcept nogil:
    """Finish `channels` output channels. Their sums are (channels, pixels) if planar, or else (pixels, vectors)."""
    cdef const ConvPlan* plan = job.plan
    cdef const Placement* across = &plan.placements[WIDTH]
    cdef bint planar = plan.method == PLANAR, last = plan.y_channels_last
    cdef Storage storage = plan.filters.storage
    cdef Py_ssize_t y_channels = plan.filters.groups * plan.filters.outputs, plane = y_pixels(plan)
    cdef Py_ssize_t pixel = 1 if planar else round_up(channels, LANES)
    cdef Py_ssize_t n, z, y, at, rows = box.count[HEIGHT], width = box.count[WIDTH]
    cdef Epilogue e = prepare_epilogue(scratch, job.scale, job.bias, first, channels, plan.activation)
    if width == across.size == box.padded[WIDTH] and plan.placements[HEIGHT].step == 1:  # the rows are one run
        rows, width = 1, rows * width
    cdef Move m = plain_move(NULL, pixel, NULL, y_channels * across.step, width, channels)
    if planar:
        m.source_stride = box.pixels + WIDEST * LANES
    if not last:
        m.target_stride, m.lines, m.length = plane, channels, width
    for n in range(box.count[BATCH]):
        for z in range(box.count[DEPTH]):
            for y in range(rows):
                m.source = sums + ((n * box.padded[DEPTH] + z) * box.padded[HEIGHT] + y) * box.padded[WIDTH] * pixel
                at = placed_pixel(plan, box.first[DEPTH] + z, box.first[HEIGHT] + y, box.first[WIDTH])
                at = at * y_channels + first if last else first * plane + at
                at += (box.first[BATCH] + n) * y_channels * plane
                m.target = element(job.y, at, storage)
                e.residual = element(job.residual, at, storage) if job.residual else NULL
                if last or across.step == 1:
                    move_out(m, &e, planar == last, last, storage)
                else:
                    spread_out(m, across.step, &e, not planar, storage)


cdef inline Source source_of(const ConvJob* job, const Box* box) noexcept nogil:
    """The channels of x that the box's groups read."""
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t channels = plan.filters.channels, plane_stride = plan.plane_stride if plan.method == PLANAR else 0
    return Source(axes=&plan.axes[0], array=job.x, storage=plan.filters.storage, channels_last=plan.x_channels_last,
                  all_channels=plan.filters.groups * channels, first_channel=box.group * channels,
                  channels=box.groups * channels, padding_mode=plan.padding_mode, pixel=staged_pixel(plan),
                  plane_stride=plane_stride, is_clear=plan.padded_once > 0)
