# Depthwise convolution. A tile is WIDEST neighbouring outputs, and taps a stride apart share the pixels they load.
# So little is done with each element that staging would double the time: channels last, it works in place.
from common.activation cimport floored, is_floor
from common.axis cimport Axis
from common.epilogue cimport Finishing, finish
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, prepare_epilogue
from common.storage cimport NATIVE, Storage, element, for_storage, load, store
from common.vector cimport (CACHE_LINE, LANES, likely, opaque_index, out_of_line, prefetch, real, v_all, v_fma, v_load,
                            v_once, vec)
from conv.box cimport staged_pixel
from conv.plan cimport Box, ConvJob, ConvPlan, placed_pixel, tap_count, y_pixels
from conv.scheme cimport BATCH, DEPTH, HEIGHT, WIDTH, AxisScheme
from product.tile cimport PANEL, WIDEST, clear_sums, store_sums

cdef enum:
    SHARING_TAPS = 5

cdef struct TapGroup:
    Py_ssize_t x_at, weight_at
    Py_ssize_t taps
    size_t inside  # a bit for each of the pixels it loads that is not padding

cdef struct Sliding:
    const void* x
    const TapGroup* groups
    const TapGroup* groups_end
    Py_ssize_t x_step, weight_step  # between a group's pixels, and between its taps

cdef struct Depthwise:  # a tile of a channels-last result
    Sliding sliding
    bint fetches
    Py_ssize_t x_ahead, y_ahead  # to the tile below
    void* y
    Py_ssize_t y_at, y_step, outputs
    Py_ssize_t channels  # of the box, in whole vectors
    bint uses_spare  # whether there is more to the epilogue than a floor


ctypedef void (*TileRoutine)(const Depthwise* d, const Epilogue* e, const real* weights, Py_ssize_t taps,
                             Py_ssize_t channels, Storage storage) noexcept nogil


cdef inline void add_taps(const Sliding* s, const TapGroup* group, const real* weights, Py_ssize_t at, vec* sums,
                          int taps, Py_ssize_t count, Storage storage, bint planar) noexcept nogil:
    cdef vec[SHARING_TAPS] weight
    cdef vec value
    cdef int pixel, tap
    at += group.x_at
    weights += group.weight_at
    for tap in range(taps):
        weight[tap] = v_all(weights[tap * s.weight_step]) if planar else v_load(weights + tap * s.weight_step)
    for pixel in range(WIDEST + taps - 1):
        if planar or likely(group.inside >> pixel & 1):
            value = v_once(load(s.x, at, count, storage))
            for tap in range(taps):
                if 0 <= pixel - tap < WIDEST:
                    sums[pixel - tap] = v_fma(value, weight[tap], sums[pixel - tap])
        at = opaque_index(at + s.x_step)


cdef inline void slide(const Sliding* s, const real* weights, Py_ssize_t at, vec* sums, Py_ssize_t count,
                       Storage storage, bint planar) noexcept nogil:
    """Sum WIDEST neighbouring windows. If `planar`, a weight serves every lane and the input is staged."""
    cdef const TapGroup* group = s.groups
    clear_sums(sums, WIDEST)
    while group < s.groups_end:
        if likely(group.taps == 3):
            add_taps(s, group, weights, at, sums, 3, count, storage, planar)
        elif group.taps == 5:
            add_taps(s, group, weights, at, sums, 5, count, storage, planar)
        elif group.taps == 4:
            add_taps(s, group, weights, at, sums, 4, count, storage, planar)
        elif group.taps == 2:
            add_taps(s, group, weights, at, sums, 2, count, storage, planar)
        else:
            add_taps(s, group, weights, at, sums, 1, count, storage, planar)
        group += 1


cdef inline void depthwise_tile(const Depthwise* d, const Epilogue* e, const real* weights, Py_ssize_t channel,
                                Py_ssize_t count, Storage storage) noexcept nogil:
    cdef vec[WIDEST] sums
    cdef Py_ssize_t at = d.y_at + channel
    cdef int i
    slide(&d.sliding, weights, channel, sums, count, storage, False)
    cdef vec scale = v_load(e.scale + channel), bias = v_load(e.bias + channel)
    if d.uses_spare:
        for i in range(WIDEST):
            sums[i] = v_fma(sums[i], scale, bias)
        store_sums(sums, WIDEST, 1, e.spare + channel, d.channels)
        return
    for i in range(WIDEST):
        if likely(i < d.outputs):
            store(d.y, at, floored(v_fma(sums[i], scale, bias), e.floor), count, storage)
        at = opaque_index(at + d.y_step)


cdef inline const real* weight_column(const real* packed, Py_ssize_t taps, size_t channel) noexcept nogil:
    return packed + channel // PANEL * PANEL * taps + channel % PANEL


cdef inline void fetch_tile_below(const Depthwise* d, Py_ssize_t channel, Storage storage) noexcept nogil:
    cdef Py_ssize_t x_at = d.x_ahead + channel, y_at = d.y_at + d.y_ahead + channel
    cdef int _
    for _ in range(WIDEST):
        prefetch(element(d.sliding.x, x_at, storage))
        prefetch(element(d.y, y_at, storage))
        x_at, y_at = opaque_index(x_at + d.sliding.x_step), opaque_index(y_at + d.y_step)


cdef inline out_of_line finish_tile(Depthwise d, Epilogue e, Py_ssize_t channels, Storage storage) noexcept nogil:
    cdef const void* residual = element(e.residual, d.y_at, storage) if e.residual else NULL
    cdef Py_ssize_t outputs = min(d.outputs, WIDEST)
    finish(Finishing(values=e.spare, values_stride=d.channels, values_storage=NATIVE, residual=residual,
                     y=element(d.y, d.y_at, storage), y_stride=d.y_step, lines=outputs, length=channels,
                     storage=storage, activation=e.activation))


cdef inline void depthwise_channels(Depthwise d, Epilogue e, const real* weights, Py_ssize_t taps, Py_ssize_t channels,
                                    Storage storage) noexcept nogil:
    cdef size_t channel
    cdef const real* column
    for channel from 0 <= channel < <size_t>channels by LANES:
        if d.fetches and channel * sizeof(real) % CACHE_LINE == 0:
            fetch_tile_below(&d, channel, storage)
        column = weight_column(weights, taps, channel)
        if channel + LANES <= <size_t>channels:
            depthwise_tile(&d, &e, column, channel, LANES, storage)
        else:
            depthwise_tile(&d, &e, column, channel, <size_t>channels % LANES, storage)
    if d.uses_spare:
        finish_tile(d, e, channels, storage)


cdef inline out_of_line convolve_tile(const Depthwise* d, const Epilogue* e, const real* weights, Py_ssize_t taps,
                                      Py_ssize_t channels, Storage storage) noexcept nogil:
    for_storage(storage, depthwise_channels, d[0], e[0], weights, taps, channels)


cdef inline Py_ssize_t input_at(const Axis* axis, Py_ssize_t output, Py_ssize_t tap) noexcept nogil:
    return output * axis.stride - axis.before + tap * axis.dilation


cdef inline TapGroup* group_row(Axis w, Py_ssize_t x, Py_ssize_t channels, TapGroup* group) noexcept nogil:
    """Group the taps of one row of the filter, for the tile that starts at output `x`."""
    cdef Py_ssize_t tap, taps, pixel, phase, most = SHARING_TAPS if w.dilation == 1 else 1
    cdef size_t inside
    for phase in range(min(w.stride, w.kernel)):
        tap = phase
        while tap < w.kernel:
            taps, inside = min(most, ceil_div(w.kernel - tap, w.stride)), 0
            for pixel in range(WIDEST + taps - 1):
                inside |= <size_t>(<size_t>input_at(&w, x + pixel, tap) < <size_t>w.size) << pixel
            # With nothing inside, the offset could overflow.
            group[0] = TapGroup(x_at=input_at(&w, x, tap) * channels if inside else 0, weight_at=tap * PANEL, taps=taps,
                                inside=inside)
            tap += taps * w.stride
            group += 1
    return group


cdef inline TapGroup* group_window(const ConvPlan* plan, Py_ssize_t n, Py_ssize_t z, Py_ssize_t y, const TapGroup* row,
                                   TapGroup* group) noexcept nogil:
    """Repeat the groups from `row` up to `group` for each row of the window that is not padding."""
    cdef Axis d = plan.axes[DEPTH].window, h = plan.axes[HEIGHT].window, w = plan.axes[WIDTH].window
    cdef Py_ssize_t i, j, k, line, count = group - row, line_size = w.size * plan.filters.groups
    for i in range(d.kernel):
        for j in range(h.kernel):
            if 0 <= input_at(&d, z, i) < d.size and 0 <= input_at(&h, y, j) < h.size:
                line = (n * d.size + input_at(&d, z, i)) * h.size + input_at(&h, y, j)
                for k in range(count):
                    group[0] = TapGroup(x_at=row[k].x_at + line * line_size, taps=row[k].taps, inside=row[k].inside,
                                        weight_at=row[k].weight_at + (i * h.kernel + j) * w.kernel * PANEL)
                    group += 1
    return group


cdef inline out_of_line for_each_tile(const ConvJob* job, const Box* box, TileRoutine routine,
                                      char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef const AxisScheme* w = &plan.axes[WIDTH]
    cdef Py_ssize_t n, z, y, x, channels = plan.filters.groups, taps = tap_count(&plan.filters)
    cdef const Axis* h = &plan.axes[HEIGHT].window
    cdef Py_ssize_t line_size = w.window.size * channels
    cdef Storage storage = plan.filters.storage
    cdef TapGroup* row = <TapGroup*>(scratch + plan.scratch.row_at)
    cdef TapGroup* window
    cdef Epilogue e = prepare_epilogue(<real*>(scratch + plan.scratch.epilogue), job.scale, job.bias, box.group,
                                       box.groups, plan.activation)
    cdef Depthwise d
    d.sliding = Sliding(x=NULL, groups=NULL, groups_end=NULL, x_step=w.window.stride * channels,
                        weight_step=w.window.stride * PANEL)
    d.channels, d.uses_spare = round_up(box.groups, LANES), job.residual != NULL or not is_floor(plan.activation)
    d.y, d.y_step, e.residual = job.y, plan.placements[WIDTH].step * channels, job.residual
    d.fetches = plan.fetching_tiles > 0
    d.y_ahead = (placed_pixel(plan, 0, 1, 0) - placed_pixel(plan, 0, 0, 0)) * channels
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
            for x from box.first[WIDTH] <= x < box.first[WIDTH] + box.count[WIDTH] by WIDEST:
                d.sliding.groups = window = group_row(w.window, x, channels, row)
                d.outputs = w.window.out - x
                for y in range(box.first[HEIGHT], box.first[HEIGHT] + box.count[HEIGHT]):
                    if y > box.first[HEIGHT] and input_at(h, y - 1, 0) >= 0 and input_at(h, y, h.kernel - 1) < h.size:
                        d.sliding.x = element(d.sliding.x, h.stride * line_size, storage)  # the groups are the same
                    else:
                        d.sliding.x = element(job.x, box.group, storage)
                        d.sliding.groups_end = group_window(plan, n, z, y, row, window)
                        d.x_ahead = (d.sliding.groups_end - 1).x_at + line_size
                    d.y_at = (n * y_pixels(plan) + placed_pixel(plan, z, y, x)) * channels + box.group
                    routine(&d, &e, job.packed + box.group * taps, taps, box.groups, storage)


cdef inline Sliding sliding_down(const ConvJob* job, const Box* box, Py_ssize_t weight_size) noexcept nogil:
    """Tiles of WIDEST rows of a staged box."""
    cdef const AxisScheme* h = &job.plan.axes[HEIGHT]
    return Sliding(x=box.staged, groups=<const TapGroup*>job.taps,
                   groups_end=<const TapGroup*>job.taps + job.plan.tap_groups, x_step=h.pitch * staged_pixel(job.plan),
                   weight_step=h.window.stride * job.plan.filters.width * weight_size)


cdef inline out_of_line convolve_staged_depthwise(const ConvJob* job, const Box* box, char* scratch) noexcept nogil:
    cdef const Py_ssize_t* row_at = <const Py_ssize_t*>(scratch + job.plan.scratch.row_at)
    cdef Sliding s = sliding_down(job, box, PANEL)
    cdef vec[WIDEST] sums
    cdef Py_ssize_t row, i, channel, across = box.units[WIDTH], pixel = round_up(box.groups, LANES)
    cdef real* target = <real*>(scratch + job.plan.scratch.sums)
    for row from 0 <= row < box.rows by across:
        for i in range(across):
            for channel from 0 <= channel < pixel by LANES:
                slide(&s, weight_column(job.packed, job.plan.panel_depth, box.group + channel),
                      row_at[row + i] + channel, sums, LANES, NATIVE, False)
                store_sums(sums, WIDEST, 1, target + i * pixel + channel, across * pixel)
        target += WIDEST * across * pixel
