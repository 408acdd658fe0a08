# Depthwise convolution. A tile is WIDEST neighbouring outputs, and taps a stride apart share the pixels they load.
# So little is done with each element that staging would double the time: channels last, it works in place.

cdef enum:
    SHARING_TAPS = 3

cdef struct TapGroup:
    Py_ssize_t x_at, weight_at
    Py_ssize_t taps
    size_t inside  # a bit for each of the pixels it loads that is not padding

cdef struct Sliding:
    const void* x
    const TapGroup* groups
    const TapGroup* groups_end
    Py_ssize_t x_step, weight_step  # between a group's pixels, and between its taps

cdef struct Depthwise:
    Sliding window
    Py_ssize_t x_ahead, y_ahead  # to the tile below
    void* y
    Py_ssize_t y_at, y_step, outputs


cdef inline void add_taps(const Sliding* s, const TapGroup* group, const real* weights, Py_ssize_t at, vec* sums,
                          int taps, Py_ssize_t count, bint half, bint planar) noexcept nogil:
    cdef vec[SHARING_TAPS] weight
    cdef vec value
    cdef int pixel, tap
    at += group.x_at
    weights += group.weight_at
    for tap in range(taps):
        weight[tap] = v_all(weights[tap * s.weight_step]) if planar else v_load(weights + tap * s.weight_step)
    for pixel in range(WIDEST + taps - 1):
        if planar or likely(group.inside >> pixel & 1):
            value = v_once(load(s.x, at, count, half))
            for tap in range(taps):
                if 0 <= pixel - tap < WIDEST:
                    sums[pixel - tap] = v_fma(value, weight[tap], sums[pixel - tap])
        at = opaque_index(at + s.x_step)


cdef inline void slide(const Sliding* s, const real* weights, Py_ssize_t at, vec* sums, Py_ssize_t count, bint half,
                       bint planar) noexcept nogil:
    """Sum WIDEST neighbouring windows. If `planar`, a weight serves every lane and the input is staged."""
    cdef const TapGroup* group = s.groups
    clear_sums(sums, WIDEST)
    while group < s.groups_end:
        if likely(group.taps == 3):
            add_taps(s, group, weights, at, sums, 3, count, half, planar)
        elif group.taps == 2:
            add_taps(s, group, weights, at, sums, 2, count, half, planar)
        else:
            add_taps(s, group, weights, at, sums, 1, count, half, planar)
        group += 1


cdef inline void depthwise_tile(const Depthwise* d, const Epilogue* e, const real* weights, Py_ssize_t channel,
                                Py_ssize_t count, bint half) noexcept nogil:
    cdef vec[WIDEST] sums
    cdef Py_ssize_t at = d.y_at + channel
    cdef int i
    slide(&d.window, weights, channel, sums, count, half, False)
    cdef vec scale = v_load(e.scale + channel), bias = v_load(e.bias + channel)
    for i in range(WIDEST):
        if likely(i < d.outputs):
            finish(d.y, at, v_fma(sums[i], scale, bias), count, e, half)
        at = opaque_index(at + d.y_step)


cdef inline const real* weight_column(const real* packed, Py_ssize_t taps, size_t channel) noexcept nogil:
    return packed + channel // PANEL * PANEL * taps + channel % PANEL


cdef inline void fetch_tile_below(const Depthwise* d, Py_ssize_t channel, bint half) noexcept nogil:
    cdef Py_ssize_t x_at = d.x_ahead + channel, y_at = d.y_at + d.y_ahead + channel
    cdef int i
    for i in range(WIDEST):
        prefetch(element(d.window.x, x_at, half))
        prefetch(element(d.y, y_at, half))
        x_at, y_at = opaque_index(x_at + d.window.x_step), opaque_index(y_at + d.y_step)


cdef inline void depthwise_channels(Depthwise d, Epilogue e, const real* weights, Py_ssize_t taps, Py_ssize_t channels,
                                    bint half) noexcept nogil:
    cdef size_t channel
    cdef const real* column
    for channel from 0 <= channel < <size_t>channels by LANES:
        if channel * sizeof(real) % CACHE_LINE == 0:
            fetch_tile_below(&d, channel, half)
        column = weight_column(weights, taps, channel)
        if channel + LANES <= <size_t>channels:
            depthwise_tile(&d, &e, column, channel, LANES, half)
        else:
            depthwise_tile(&d, &e, column, channel, <size_t>channels % LANES, half)


cdef inline Py_ssize_t input_at(const BoxAxis* axis, Py_ssize_t output, Py_ssize_t tap) noexcept nogil:
    return output * axis.stride - axis.before + tap * axis.dilation


cdef TapGroup* group_row(const BoxAxis* w, Py_ssize_t x, Py_ssize_t channels, TapGroup* group) noexcept nogil:
    """Group the taps of one row of the filter, for the tile that starts at output `x`."""
    cdef Py_ssize_t tap, pixel, phase, most = SHARING_TAPS if w.dilation == 1 else 1
    for phase in range(min(w.stride, w.kernel)):
        tap = phase
        while tap < w.kernel:
            group[0] = TapGroup(input_at(w, x, tap) * channels, tap * PANEL, 0, 0)
            group.taps = min(most, ceil_div(w.kernel - tap, w.stride))
            for pixel in range(WIDEST + group.taps - 1):
                group.inside |= <size_t>(0 <= input_at(w, x + pixel, tap) < w.size) << pixel
            if not group.inside:  # its offset could overflow
                group.x_at = 0
            tap += group.taps * w.stride
            group += 1
    return group


cdef TapGroup* group_window(const ConvPlan* plan, Py_ssize_t n, Py_ssize_t z, Py_ssize_t y, const TapGroup* row,
                            TapGroup* group) noexcept nogil:
    """Repeat the groups from `row` up to `group` for each row of the window that is not padding."""
    cdef const BoxAxis* d = &plan.axes[DEPTH]
    cdef const BoxAxis* h = &plan.axes[HEIGHT]
    cdef Py_ssize_t i, j, k, line, count = group - row
    for i in range(d.kernel):
        for j in range(h.kernel):
            if 0 <= input_at(d, z, i) < d.size and 0 <= input_at(h, y, j) < h.size:
                line = (n * d.size + input_at(d, z, i)) * h.size + input_at(h, y, j)
                for k in range(count):
                    group[0] = row[k]
                    group.x_at += line * plan.axes[WIDTH].size * plan.filters.groups
                    group.weight_at += (i * h.kernel + j) * plan.axes[WIDTH].kernel * PANEL
                    group += 1
    return group


cdef void convolve_depthwise(const ConvJob* job, const Box* box, char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef const BoxAxis* h = &plan.axes[HEIGHT]
    cdef const BoxAxis* w = &plan.axes[WIDTH]
    cdef Py_ssize_t n, z, y, x, channels = plan.filters.groups, taps = tap_count(&plan.filters)
    cdef TapGroup* row = <TapGroup*>(scratch + plan.row_at)
    cdef TapGroup* window
    cdef Epilogue e = prepare_epilogue(<real*>(scratch + plan.epilogue), job.scale, job.bias, box.group, box.groups,
                                       plan.relu)
    cdef Depthwise d
    d.window = Sliding(element(job.x, box.group, plan.filters.half), NULL, NULL, w.stride * channels, w.stride * PANEL)
    d.y, d.y_step, d.y_ahead, e.residual = job.y, channels, w.out * channels, job.residual
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
            for x from box.first[WIDTH] <= x < box.first[WIDTH] + box.count[WIDTH] by WIDEST:
                d.window.groups = window = group_row(w, x, channels, row)
                d.outputs = w.out - x
                for y in range(box.first[HEIGHT], box.first[HEIGHT] + box.count[HEIGHT]):
                    d.window.groups_end = group_window(plan, n, z, y, row, window)
                    d.x_ahead = (d.window.groups_end - 1).x_at + w.size * channels
                    d.y_at = (((n * plan.axes[DEPTH].out + z) * h.out + y) * w.out + x) * channels + box.group
                    if is_half(plan.filters.half):
                        depthwise_channels(d, e, job.packed + box.group * taps, taps, box.groups, True)
                    else:
                        depthwise_channels(d, e, job.packed + box.group * taps, taps, box.groups, False)


cdef inline Sliding sliding_down(const ConvJob* job, const Box* box, Py_ssize_t weight_size) noexcept nogil:
    """Tiles of WIDEST rows of a staged box."""
    cdef const BoxAxis* h = &job.plan.axes[HEIGHT]
    return Sliding(box.staged, <const TapGroup*>job.taps, <const TapGroup*>job.taps + job.plan.tap_groups,
                   h.pitch * staged_pixel(job.plan), h.stride * job.plan.filters.width * weight_size)


cdef void convolve_staged_depthwise(const ConvJob* job, const Box* box, char* scratch) noexcept nogil:
    cdef const Py_ssize_t* row_at = <const Py_ssize_t*>(scratch + job.plan.row_at)
    cdef Sliding s = sliding_down(job, box, PANEL)
    cdef vec[WIDEST] sums
    cdef Py_ssize_t row, i, channel, across = box.units[WIDTH], pixel = round_up(box.groups, LANES)
    cdef real* target = <real*>(scratch + job.plan.sums)
    for row from 0 <= row < box.rows by across:
        for i in range(across):
            for channel from 0 <= channel < pixel by LANES:
                slide(&s, weight_column(job.packed, job.plan.panel_depth, box.group + channel),
                      row_at[row + i] + channel, sums, LANES, False, False)
                store_sums(sums, WIDEST, 1, target + i * pixel + channel, across * pixel)
        target += WIDEST * across * pixel
