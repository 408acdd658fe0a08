# The gradient of a maximum over small fixed windows, where a vector holds the channels of one window. Without indices,
# it finds the maxima in x as it goes.
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from common.axis cimport Axis
from common.storage cimport NATIVE, Storage, load, load_one
from common.vector cimport (LANES, REAL_BITS, i_all, i_equal, ivec, lane_int, out_of_line, real, v_all, v_at_least,
                            v_bits, v_equal, v_from_bits, v_load, v_max, v_select, v_store, vec)
from gather.scatter cimport Sums, add_at, holds
from gather.taps cimport Gather
from gather.view cimport CHANNELS, WIDTH, Box

cdef enum:
    MOST_TAPS = 32
    SIDE_BY_SIDE = 4  # vectors of channels

cdef struct Pooling:
    const Gather* gathers
    Py_ssize_t channels
    const void* x
    const void* dy
    const int32_t* indices  # or NULL
    Storage storage

cdef struct Row:  # of windows, in one plane
    Py_ssize_t x_start, dy_start, origin  # the plane in x, the row in dy, the plane in the sums
    Py_ssize_t count
    Py_ssize_t[MOST_TAPS] pixels, columns  # the first window's taps, in order, without those above or below the data

cdef struct Best:
    vec value
    ivec pixel


cdef inline void list_row(Row* row, const Gather* gathers, Py_ssize_t d, Py_ssize_t h) noexcept nogil:
    cdef Axis depth = gathers[0].axis, height = gathers[1].axis, width = gathers[2].axis
    cdef Py_ssize_t i, j, k, z, y, count = 0
    for i in range(depth.kernel):
        for j in range(height.kernel):
            z = d * depth.stride + i * depth.dilation - depth.before
            y = h * height.stride + j * height.dilation - height.before
            for k in range(width.kernel if 0 <= z < depth.size and 0 <= y < height.size else 0):
                row.columns[count] = k * width.dilation - width.before
                row.pixels[count] = (z * height.size + y) * width.size + row.columns[count]
                count += 1
    row.count = count


cdef inline Best no_best() noexcept nogil:
    cdef Best best
    best.value, best.pixel = v_all(-INFINITY), i_all(0)
    return best


cdef inline void challenge(Best* best, vec value, ivec pixel) noexcept nogil:
    """Taps come last to first, so the first NaN wins, or else the first maximum."""
    cdef ivec is_nan = ~v_equal(value, value), wins = v_at_least(value, best.value) | is_nan
    best.value = v_from_bits(v_bits(v_max(value, best.value)) | is_nan)  # all ones are NaN
    best.pixel = v_bits(v_select(wins, v_from_bits(pixel), v_from_bits(best.pixel)))


cdef inline ivec load_indices(const int32_t* indices, Py_ssize_t count) noexcept nogil:
    if REAL_BITS == 32:
        return v_bits(load(indices, 0, count, NATIVE))
    cdef lane_int[LANES] widened
    cdef Py_ssize_t lane
    for lane in range(LANES):
        widened[lane] = indices[lane] if lane < count else 0
    return v_bits(v_load(<real*>widened))


cdef inline void store_indices(int32_t* indices, ivec pixels) noexcept nogil:
    cdef lane_int[LANES] wide
    cdef Py_ssize_t lane
    v_store(<real*>wide, v_from_bits(pixels))
    for lane in range(LANES):
        indices[lane] = wide[lane]


cdef inline void follow_channels(const Pooling* p, const Sums* sums, const Py_ssize_t* pixels, Py_ssize_t taps,
                                 Py_ssize_t x_start, Py_ssize_t dy_start, Py_ssize_t origin, int vectors,
                                 Py_ssize_t lanes) noexcept nogil:
    """Some channels of one window. Each tap adds dy in the lanes that name it, and 0 in the others."""
    cdef Best[SIDE_BY_SIDE] best
    cdef int32_t[SIDE_BY_SIDE * LANES] found
    cdef Py_ssize_t tap, i, pixel
    cdef real* place
    cdef vec dy
    for i in range(vectors):
        best[i] = no_best()
        if p.indices:
            best[i].pixel = load_indices(p.indices + dy_start + i * LANES, lanes)
    for tap in range(-1 if p.indices else taps - 1, -1, -1):
        for i in range(vectors):
            challenge(&best[i], load(p.x, x_start + pixels[tap] * p.channels + i * LANES, lanes, p.storage),
                      i_all(pixels[tap]))
    if sums.in_totals or lanes < LANES:
        for i in range(vectors):
            store_indices(&found[i * LANES], best[i].pixel)
        for i in range(vectors * lanes):
            add_at(sums, origin + i, found[i], load_one(p.dy, dy_start + i, p.storage))
        return
    for tap in range(taps):
        pixel = pixels[tap]
        if holds(sums, pixel):
            place = <real*>sums.data + origin + (pixel - sums.first_pixel) * sums.pitch
            for i in range(vectors):
                dy = v_select(i_equal(best[i].pixel, i_all(pixel)), load(p.dy, dy_start + i * LANES, LANES, NATIVE),
                              v_all(0))
                v_store(place + i * LANES, v_load(place + i * LANES) + dy)


cdef inline void follow_pixels(const Pooling* p, const Sums* sums, const Row* row, const Box* windows) noexcept nogil:
    cdef Py_ssize_t[MOST_TAPS] pixels
    cdef Py_ssize_t w, tap, taps, c, x_start, dy_start, channels = windows.shape[CHANNELS]
    cdef Py_ssize_t stride = p.gathers[2].axis.stride, size = p.gathers[2].axis.size
    cdef Py_ssize_t unrolled = channels - channels % (SIDE_BY_SIDE * LANES)
    for w in range(windows.start[WIDTH], windows.start[WIDTH] + windows.shape[WIDTH]):
        taps = 0
        for tap in range(row.count):
            pixels[taps] = row.pixels[tap] + w * stride
            taps += <size_t>(row.columns[tap] + w * stride) < <size_t>size
        x_start = row.x_start + windows.start[CHANNELS]
        dy_start = row.dy_start + w * p.channels + windows.start[CHANNELS]
        for c from 0 <= c < unrolled by SIDE_BY_SIDE * LANES:
            follow_channels(p, sums, pixels, taps, x_start + c, dy_start + c, row.origin + c, SIDE_BY_SIDE, LANES)
        for c from unrolled <= c < channels by LANES:
            follow_channels(p, sums, pixels, taps, x_start + c, dy_start + c, row.origin + c, 1,
                            min(channels - c, <Py_ssize_t>LANES))


cdef inline void follow_rows(Pooling p, Box windows, Sums sums, bint in_totals) noexcept nogil:
    cdef Py_ssize_t plane, d, h, depth = p.gathers[0].sources, height = p.gathers[1].sources
    cdef Py_ssize_t plane_size = p.gathers[0].targets * p.gathers[1].targets * p.gathers[2].targets * p.channels
    cdef Row row
    sums.in_totals = in_totals
    if not in_totals:
        p.storage = NATIVE
    for plane in range(windows.start[0], windows.start[0] + windows.shape[0]):
        row.x_start, row.origin = plane * plane_size, (plane - windows.start[0]) * sums.plane_stride
        for d in range(windows.start[1], windows.start[1] + windows.shape[1]):
            for h in range(windows.start[2], windows.start[2] + windows.shape[2]):
                list_row(&row, p.gathers, d, h)
                row.dy_start = ((plane * depth + d) * height + h) * p.gathers[2].sources * p.channels
                follow_pixels(&p, &sums, &row, &windows)


cdef inline out_of_line follow_maxima(const Pooling* pooling, const Box* windows, const Sums* sums) noexcept nogil:
    if sums.in_totals:
        follow_rows(pooling[0], windows[0], sums[0], True)
    else:
        follow_rows(pooling[0], windows[0], sums[0], False)
