# A convolution works on boxes of outputs. `stage` copies what a box reads to scratch, padded and in the compute type
# and layout; `emit` writes its sums to the result. No algorithm in between knows of borders, types or layouts.
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, Move, fill_lines, move_in, move_out, plain_move, prepare_epilogue
from common.storage cimport Storage, element
from common.vector cimport LANES, out_of_line, real
from conv.plan cimport Box, ConvJob, ConvPlan, box_length
from conv.scheme cimport AXES, BATCH, DEPTH, HEIGHT, PLANAR, WIDTH, AxisScheme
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


cdef inline Py_ssize_t staged_length(const ConvPlan* plan, const Box* box, int a) noexcept nogil:
    return plan.axes[a].length - (box_length(&plan.axes[a]) - box.padded[a]) * plan.axes[a].advance


cdef inline void clear_pixels(const ConvPlan* plan, real* target, Py_ssize_t pixels,
                              Py_ssize_t channels) noexcept nogil:
    if plan.padded_once or not pixels:
        return
    if plan.method == PLANAR:
        fill_lines(target, plan.plane_stride, channels, pixels, 0)
    else:
        fill_lines(target, 0, 1, pixels * staged_pixel(plan), 0)


cdef inline out_of_line stage_row(const ConvJob* job, const Box* box, const void* row, real* target) noexcept nogil:
    """Stage one row of the input. NULL is a row of padding."""
    cdef const ConvPlan* plan = job.plan
    cdef const AxisScheme* axis = &plan.axes[WIDTH]
    cdef bint planar = plan.method == PLANAR
    cdef Py_ssize_t channels = box.groups * plan.filters.channels, length = staged_length(plan, box, WIDTH)
    cdef Py_ssize_t x_pixel = plan.filters.groups * plan.filters.channels if plan.x_channels_last else 1
    cdef Py_ssize_t pixel = staged_pixel(plan)
    cdef Py_ssize_t segment, low, high, origin = box.first[WIDTH] * axis.window.stride - axis.window.before
    cdef Move m
    if plan.x_channels_last:
        m.source_stride, m.step = axis.step * x_pixel, 1
    else:
        m.source_stride, m.step = plan.axes[DEPTH].window.size * plan.axes[HEIGHT].window.size * axis.window.size, axis.step
    for segment in range(axis.segments):
        low = high = 0
        if row and origin < axis.window.size:
            low = min(ceil_div(-origin, axis.step), length) if origin < 0 else 0
            high = max(low, min(ceil_div(axis.window.size - origin, axis.step), length))
        clear_pixels(plan, target, low, channels)
        if low < high:
            m.source = element(row, (origin + low * axis.step) * x_pixel, plan.filters.storage)
            m.target = target + low * pixel
            if planar:
                m.target_stride, m.lines, m.length = plan.plane_stride, channels, high - low
            elif plan.x_channels_last and m.source_stride == channels and pixel == channels:
                m.target_stride, m.lines, m.length = 0, 1, (high - low) * channels
            else:
                m.target_stride, m.lines, m.length = pixel, high - low, channels
            move_in(m, planar == plan.x_channels_last, plan.filters.storage)
        clear_pixels(plan, target + high * pixel, length - high, channels)
        origin += axis.segment_step
        target += axis.length * pixel


cdef inline out_of_line stage_axis(const ConvJob* job, const Box* box, int a, const void* source, Py_ssize_t stride,
                     real* target) noexcept nogil:
    """Stage along axis `a`, whose elements are `stride` apart in x, and the axes after it."""
    cdef const ConvPlan* plan = job.plan
    cdef const AxisScheme* axis = &plan.axes[a]
    cdef Py_ssize_t pitch = axis.pitch * staged_pixel(plan)
    cdef Py_ssize_t segment, i, at, inner = 1
    cdef const void* part
    cdef int later
    if plan.x_channels_last:
        inner = plan.filters.groups * plan.filters.channels
    for later in range(a + 2, AXES):
        inner *= plan.axes[later].window.size
    for segment in range(axis.segments):
        for i in range(staged_length(plan, box, a)):
            at = box.first[a] * axis.window.stride - axis.window.before + segment * axis.segment_step + i * axis.step
            part = element(source, at * stride, plan.filters.storage) if source and 0 <= at < axis.window.size else NULL
            if a == HEIGHT:
                stage_row(job, box, part, target + (segment * axis.length + i) * pitch)
            else:
                stage_axis(job, box, a + 1, part, inner, target + (segment * axis.length + i) * pitch)


cdef inline out_of_line stage(const ConvJob* job, const Box* box, real* staged) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t pixels = plan.axes[DEPTH].window.size * plan.axes[HEIGHT].window.size * plan.axes[WIDTH].window.size
    cdef Py_ssize_t first = box.group * plan.filters.channels * (1 if plan.x_channels_last else pixels)
    stage_axis(job, box, BATCH, element(job.x, first, plan.filters.storage),
               pixels * plan.filters.groups * plan.filters.channels, staged)


cdef inline out_of_line emit(const ConvJob* job, const Box* box, const real* sums, Py_ssize_t first, Py_ssize_t channels,
               real* scratch) noexcept nogil:
    """Finish `channels` output channels. Their sums are (channels, pixels) if planar, or else (pixels, vectors)."""
    cdef const ConvPlan* plan = job.plan
    cdef const AxisScheme* axes = &plan.axes[0]
    cdef bint planar = plan.method == PLANAR, last = plan.y_channels_last
    cdef Storage storage = plan.filters.storage
    cdef Py_ssize_t y_channels = plan.filters.groups * plan.filters.outputs
    cdef Py_ssize_t y_pixels = axes[DEPTH].window.out * axes[HEIGHT].window.out * axes[WIDTH].window.out
    cdef Py_ssize_t pixel = 1 if planar else round_up(channels, LANES)
    cdef Py_ssize_t n, z, y, at, rows = box.count[HEIGHT], width = box.count[WIDTH]
    cdef Epilogue e = prepare_epilogue(scratch, job.scale, job.bias, first, channels, plan.activation)
    if width == axes[WIDTH].window.out and width == box.padded[WIDTH]:  # the rows are one run
        rows, width = 1, rows * width
    cdef Move m = plain_move(NULL, pixel, NULL, y_channels, width, channels)
    if planar:
        m.source_stride = box.pixels + WIDEST * LANES
    if not last:
        m.target_stride, m.lines, m.length = y_pixels, channels, width
    for n in range(box.count[BATCH]):
        for z in range(box.count[DEPTH]):
            for y in range(rows):
                m.source = sums + ((n * box.padded[DEPTH] + z) * box.padded[HEIGHT] + y) * box.padded[WIDTH] * pixel
                at = ((box.first[DEPTH] + z) * axes[HEIGHT].window.out + box.first[HEIGHT] + y) * axes[WIDTH].window.out
                at += box.first[WIDTH]
                at = at * y_channels + first if last else first * y_pixels + at
                at += (box.first[BATCH] + n) * y_channels * y_pixels
                m.target = element(job.y, at, storage)
                e.residual = element(job.residual, at, storage) if job.residual else NULL
                move_out(m, &e, planar == last, last, storage)
