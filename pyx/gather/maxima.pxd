# The gradient of a maximum over small fixed windows, where a vector holds neighbouring channels. Each pixel of dx is
# the sum of dy over the windows that hold it, in the lanes whose index names it. So it is written only once.
from libc.stdint cimport int32_t

from common.storage cimport Storage, for_storage, load, store
from common.vector cimport (LANES, REAL_BITS, i_all, i_equal, ivec, lane_int, opaque_index, out_of_line, real, v_all,
                            v_bits, v_from_bits, v_load, vec)
from common.view cimport CHANNELS, DEPTH, HEIGHT, PLANES, WIDTH, Box
from gather.taps cimport Gather, Taps, windows_holding

cdef enum:
    MOST_TAPS = 16  # of a window, and so the most windows that hold a pixel
    SIDE_BY_SIDE = 8  # vectors of channels

cdef struct Maxima:
    const void* dy
    const int32_t* indices
    void* dx
    Py_ssize_t channels

cdef struct Holders:  # the windows that hold a pixel: in each of some rows of dy, the same few
    const Py_ssize_t* row_starts
    Py_ssize_t rows, first, count, step


cdef inline ivec load_indices(const int32_t* indices) noexcept nogil:
    cdef lane_int[LANES] widened
    cdef Py_ssize_t lane
    if REAL_BITS == 32:
        return v_bits(v_load(<const real*>indices))
    for lane in range(LANES):
        widened[lane] = indices[lane]
    return v_bits(v_load(<real*>widened))


cdef inline void sum_holders(const Maxima* m, Holders holders, Py_ssize_t pixel, Py_ssize_t target, Py_ssize_t channel,
                             int vectors, Storage storage) noexcept nogil:
    cdef vec[SIDE_BY_SIDE] sums
    cdef Py_ssize_t row, i, at
    cdef ivec is_named
    for i in range(vectors):
        sums[i] = v_all(0)
    for row in range(holders.rows):
        at = holders.row_starts[row] + holders.first + channel
        for _ in range(holders.count):
            for i in range(vectors):
                is_named = i_equal(load_indices(m.indices + at + i * LANES), i_all(pixel))
                sums[i] = sums[i] + v_from_bits(is_named & v_bits(load(m.dy, at + i * LANES, LANES, storage)))
            at = opaque_index(at + holders.step)
    for i in range(vectors):
        store(m.dx, target + channel + i * LANES, sums[i], LANES, storage)


cdef inline void sum_pixels(Maxima m, const Box* box, Holders holders, const Taps* columns, Py_ssize_t pixel,
                            Py_ssize_t target, Storage storage) noexcept nogil:
    """A row of the box. A pixel's last vector overlaps the one before it."""
    cdef Py_ssize_t w, channel, first = box.start[CHANNELS], stop = first + box.shape[CHANNELS]
    for w in range(box.shape[WIDTH]):
        holders.first = columns[w].first * m.channels
        holders.count = columns[w].count
        channel = first
        while channel + SIDE_BY_SIDE * LANES <= stop:
            sum_holders(&m, holders, pixel + w, target, channel, SIDE_BY_SIDE, storage)
            channel += SIDE_BY_SIDE * LANES
        while channel + 2 * LANES <= stop:
            sum_holders(&m, holders, pixel + w, target, channel, 2, storage)
            channel = opaque_index(channel + 2 * LANES)  # or the compiler would unroll it
        while channel < stop:
            sum_holders(&m, holders, pixel + w, target, min(channel, stop - LANES), 1, storage)
            channel = opaque_index(channel + LANES)
        target += m.channels


cdef inline out_of_line follow_maxima(const Maxima* m, const Gather* gathers, const Box* box, Taps* columns,
                                      Storage storage) noexcept nogil:
    """It assumes a box with at least a vector of channels. `columns` is scratch, with room for its width."""
    cdef Py_ssize_t[MOST_TAPS] row_starts
    cdef Holders holders = Holders(row_starts=&row_starts[0], rows=0, first=0, count=0,
                                   step=gathers[2].tap_step * m.channels)
    cdef Py_ssize_t plane, d, h, w, i, j, row, pixel
    cdef Py_ssize_t pixels = gathers[0].targets * gathers[1].targets * gathers[2].targets
    cdef Taps deep, high
    for w in range(box.shape[WIDTH]):
        columns[w] = windows_holding(&gathers[2], box.start[WIDTH] + w)
    for d in range(box.start[DEPTH], box.start[DEPTH] + box.shape[DEPTH]):
        deep = windows_holding(&gathers[0], d)
        for plane in range(box.start[PLANES], box.start[PLANES] + box.shape[PLANES]):
            for h in range(box.start[HEIGHT], box.start[HEIGHT] + box.shape[HEIGHT]):
                high = windows_holding(&gathers[1], h)
                holders.rows = 0
                for i in range(deep.count):
                    row = (plane * gathers[0].sources + deep.first + i * gathers[0].tap_step) * gathers[1].sources
                    for j in range(high.count):
                        row_starts[holders.rows] = ((row + high.first + opaque_index(j) * gathers[1].tap_step)
                                                    * gathers[2].sources * m.channels)
                        holders.rows += 1
                pixel = (d * gathers[1].targets + h) * gathers[2].targets + box.start[WIDTH]
                for_storage(storage, sum_pixels, m[0], box, holders, columns, pixel,
                            (plane * pixels + pixel) * m.channels)
