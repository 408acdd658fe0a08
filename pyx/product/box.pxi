# A convolution works on boxes of outputs. `stage` copies what a box reads to scratch, padded and in the compute type
# and layout; `emit` writes its sums to the result. No algorithm in between knows of borders, types or layouts.

cdef struct BoxAxis:
    Py_ssize_t size, out, kernel, stride, dilation, before
    Py_ssize_t box  # outputs in a whole box: a multiple of `unit`, the number that are computed together
    Py_ssize_t unit, unit_rows, row_step  # a unit is `unit_rows` rows of the product, `row_step` pixels apart
    # Staged element (s, i), for s < segments and i < length, is input element origin + s * segment_step + i * step.
    Py_ssize_t segments, segment_step, length, step
    Py_ssize_t advance  # staged elements from one output to the next
    Py_ssize_t pitch  # pixels of scratch from one staged element to the next
    Py_ssize_t operand_pitch  # the same in the operand of the product
    Py_ssize_t pieces  # of the filter, each of which reads the transform of the next tile
    Py_ssize_t points, tile, interleave  # Winograd makes `tile` outputs from `points` inputs, `interleave` apart
    Py_ssize_t inner_start, inner_stop  # the inputs that meet all the taps that any input does


cdef struct ConvPlan:
    BoxAxis[AXES] axes
    Filters filters
    int method
    bint x_channels_last, y_channels_last, relu, threaded
    Py_ssize_t box_groups  # groups staged together
    Py_ssize_t block  # output channels in a task
    Py_ssize_t chunk
    Py_ssize_t tiles  # of the micro-kernel in a task, to spread fetching over; or 0 for none
    Py_ssize_t plane_stride  # from channel to channel, when staged for PLANAR
    Py_ssize_t tap_groups  # for sliding tiles on a staged box, or else 0
    Py_ssize_t padded_once  # if all boxes have the same padding, the staged elements for a thread to clear at first
    bint in_place  # whether x is already as it would be staged
    Py_ssize_t panel_depth, point_stride, window_stride
    # Offsets into scratch, in bytes
    Py_ssize_t state, row_at, fetched, staged, sums, epilogue, spectrum, products, between, energy, suspects, panels
    Py_ssize_t windows, scratch_bytes

cdef struct ConvJob:
    const ConvPlan* plan
    const Py_ssize_t* taps  # where a window's elements are staged: as Runs, or for PLANAR singly or as TapGroups
    const Py_ssize_t* axis_taps  # the same in pixels, along each axis in turn
    const Run* point_runs
    const Py_ssize_t* point_depths
    const void* x
    const void* weight
    const real* packed
    const real* amplitudes  # how much each input channel counts in the result
    const real* scale
    const real* bias
    const void* residual
    void* y
    real gain  # a power of two that brings x near 1, for the guard

cdef struct Box:
    Py_ssize_t[AXES] first, count, units
    Py_ssize_t[AXES] padded  # the count, in whole units
    Py_ssize_t group, groups
    const real* staged
    Py_ssize_t rows, pixels  # of the product, and of the padded box
    Py_ssize_t blank, spoilt  # outputs that Winograd must not be trusted with


cdef void locate_box(const ConvPlan* plan, Py_ssize_t index, Box* box) noexcept nogil:
    cdef Py_ssize_t boxes = ceil_div(plan.filters.groups, plan.box_groups)
    cdef const BoxAxis* axis
    cdef int a
    box.rows = box.pixels = 1
    if plan.x_channels_last:  # follow the order of memory
        box.group, index = index % boxes * plan.box_groups, index // boxes
    for a in range(WIDTH, BATCH - 1, -1):
        if a == BATCH and not plan.x_channels_last:
            boxes = ceil_div(plan.filters.groups, plan.box_groups)
            box.group, index = index % boxes * plan.box_groups, index // boxes
        axis = &plan.axes[a]
        boxes = ceil_div(axis.out, axis.box)
        box.first[a], index = index % boxes * axis.box, index // boxes
        box.count[a] = min(axis.box, axis.out - box.first[a])
        box.units[a] = ceil_div(box.count[a], axis.unit)
        box.padded[a] = box.units[a] * axis.unit
        box.rows *= box.units[a] * axis.unit_rows
        box.pixels *= box.padded[a]
    box.groups = min(plan.box_groups, plan.filters.groups - box.group)


cdef inline Py_ssize_t staged_pixel(const ConvPlan* plan) noexcept nogil:
    return 1 if plan.method == PLANAR else plan.box_groups * plan.filters.channels


cdef void list_rows(const ConvPlan* plan, const Box* box, Py_ssize_t* row_at) noexcept nogil:
    """Where each row of the product starts. WIDEST repeats of the last follow, to fill a planar tile."""
    cdef Py_ssize_t i, at, step, count = 1
    cdef int a
    row_at[0] = 0
    for a in range(WIDTH, BATCH - 1, -1):
        step = plan.axes[a].row_step * staged_pixel(plan)
        for at in range(1, box.units[a] * plan.axes[a].unit_rows):
            for i in range(count):
                row_at[at * count + i] = row_at[i] + at * step
        count *= box.units[a] * plan.axes[a].unit_rows
    for i in range(WIDEST):
        row_at[count + i] = row_at[count - 1]


cdef inline Py_ssize_t staged_length(const ConvPlan* plan, const Box* box, int a) noexcept nogil:
    return plan.axes[a].length - (plan.axes[a].box - box.padded[a]) * plan.axes[a].advance


cdef inline void clear_pixels(const ConvPlan* plan, real* target, Py_ssize_t pixels,
                              Py_ssize_t channels) noexcept nogil:
    if plan.padded_once or not pixels:
        return
    if plan.method == PLANAR:
        fill_lines(target, plan.plane_stride, channels, pixels, 0)
    else:
        fill_lines(target, 0, 1, pixels * staged_pixel(plan), 0)


cdef void stage_row(const ConvJob* job, const Box* box, const void* row, real* target) noexcept nogil:
    """Stage one row of the input. NULL is a row of padding."""
    cdef const ConvPlan* plan = job.plan
    cdef const BoxAxis* axis = &plan.axes[WIDTH]
    cdef bint planar = plan.method == PLANAR
    cdef Py_ssize_t channels = box.groups * plan.filters.channels, length = staged_length(plan, box, WIDTH)
    cdef Py_ssize_t x_pixel = plan.filters.groups * plan.filters.channels if plan.x_channels_last else 1
    cdef Py_ssize_t pixel = staged_pixel(plan)
    cdef Py_ssize_t segment, low, high, origin = box.first[WIDTH] * axis.stride - axis.before
    cdef Move m
    if plan.x_channels_last:
        m.source_stride, m.step = axis.step * x_pixel, 1
    else:
        m.source_stride, m.step = plan.axes[DEPTH].size * plan.axes[HEIGHT].size * axis.size, axis.step
    for segment in range(axis.segments):
        low = high = 0
        if row and origin < axis.size:
            low = min(ceil_div(-origin, axis.step), length) if origin < 0 else 0
            high = max(low, min(ceil_div(axis.size - origin, axis.step), length))
        clear_pixels(plan, target, low, channels)
        if low < high:
            m.source = element(row, (origin + low * axis.step) * x_pixel, plan.filters.half)
            m.target = target + low * pixel
            if planar:
                m.target_stride, m.lines, m.length = plan.plane_stride, channels, high - low
            elif plan.x_channels_last and m.source_stride == channels and pixel == channels:
                m.target_stride, m.lines, m.length = 0, 1, (high - low) * channels
            else:
                m.target_stride, m.lines, m.length = pixel, high - low, channels
            move_in(m, planar == plan.x_channels_last, plan.filters.half)
        clear_pixels(plan, target + high * pixel, length - high, channels)
        origin += axis.segment_step
        target += axis.length * pixel


cdef void stage_axis(const ConvJob* job, const Box* box, int a, const void* source, Py_ssize_t stride,
                     real* target) noexcept nogil:
    """Stage along axis `a`, whose elements are `stride` apart in x, and the axes after it."""
    cdef const ConvPlan* plan = job.plan
    cdef const BoxAxis* axis = &plan.axes[a]
    cdef Py_ssize_t pitch = axis.pitch * staged_pixel(plan)
    cdef Py_ssize_t segment, i, at, inner = 1
    cdef const void* part
    cdef int later
    if plan.x_channels_last:
        inner = plan.filters.groups * plan.filters.channels
    for later in range(a + 2, AXES):
        inner *= plan.axes[later].size
    for segment in range(axis.segments):
        for i in range(staged_length(plan, box, a)):
            at = box.first[a] * axis.stride - axis.before + segment * axis.segment_step + i * axis.step
            part = element(source, at * stride, plan.filters.half) if source and 0 <= at < axis.size else NULL
            if a == HEIGHT:
                stage_row(job, box, part, target + (segment * axis.length + i) * pitch)
            else:
                stage_axis(job, box, a + 1, part, inner, target + (segment * axis.length + i) * pitch)


cdef void stage(const ConvJob* job, const Box* box, real* staged) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t pixels = plan.axes[DEPTH].size * plan.axes[HEIGHT].size * plan.axes[WIDTH].size
    cdef Py_ssize_t first = box.group * plan.filters.channels * (1 if plan.x_channels_last else pixels)
    stage_axis(job, box, BATCH, element(job.x, first, plan.filters.half),
               pixels * plan.filters.groups * plan.filters.channels, staged)


cdef void emit(const ConvJob* job, const Box* box, const real* sums, Py_ssize_t first, Py_ssize_t channels,
               real* scratch) noexcept nogil:
    """Finish `channels` output channels. Their sums are (channels, pixels) if planar, or else (pixels, vectors)."""
    cdef const ConvPlan* plan = job.plan
    cdef const BoxAxis* axes = &plan.axes[0]
    cdef bint planar = plan.method == PLANAR, last = plan.y_channels_last, half = plan.filters.half
    cdef Py_ssize_t y_channels = plan.filters.groups * plan.filters.outputs
    cdef Py_ssize_t y_pixels = axes[DEPTH].out * axes[HEIGHT].out * axes[WIDTH].out
    cdef Py_ssize_t pixel = 1 if planar else round_up(channels, LANES)
    cdef Py_ssize_t n, z, y, at, rows = box.count[HEIGHT], width = box.count[WIDTH]
    cdef Epilogue e = prepare_epilogue(scratch, job.scale, job.bias, first, channels, plan.relu)
    if width == axes[WIDTH].out and width == box.padded[WIDTH]:  # the rows are one run
        rows, width = 1, rows * width
    cdef Move m = Move(NULL, pixel, 1, NULL, y_channels, width, channels)
    if planar:
        m.source_stride = box.pixels + WIDEST * LANES
    if not last:
        m.target_stride, m.lines, m.length = y_pixels, channels, width
    for n in range(box.count[BATCH]):
        for z in range(box.count[DEPTH]):
            for y in range(rows):
                m.source = sums + ((n * box.padded[DEPTH] + z) * box.padded[HEIGHT] + y) * box.padded[WIDTH] * pixel
                at = ((box.first[DEPTH] + z) * axes[HEIGHT].out + box.first[HEIGHT] + y) * axes[WIDTH].out
                at += box.first[WIDTH]
                at = at * y_channels + first if last else first * y_pixels + at
                at += (box.first[BATCH] + n) * y_channels * y_pixels
                m.target = element(job.y, at, half)
                e.residual = element(job.residual, at, half) if job.residual else NULL
                move_out(m, &e, planar == last, last, half)
