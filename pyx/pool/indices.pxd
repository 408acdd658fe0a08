# The indices of maxima. The passes find each one's place in its window, and the window's own place is added here.
from libc.stdint cimport int32_t
from libc.string cimport memcpy

from common.integers cimport Range
from common.regions cimport Regions, take_region
from common.vector cimport LANES, lane_int, opaque_index, out_of_line
from common.view cimport AXES, CHANNELS, DEPTH, HEIGHT, PLANES, WIDTH, View
from pool.taps cimport INDEX_ZERO
from pool.windows cimport Series, Sweep, Windows, find_windows

cdef struct Origins:  # what each window of a box adds to an index
    int32_t* along[AXES]
    int32_t* in_plane  # (height, width), if a box has several planes


cdef inline Origins take_origins(Regions* regions, const Py_ssize_t* box) noexcept nogil:
    cdef Py_ssize_t in_plane = box[HEIGHT] * box[WIDTH] if box[PLANES] > 1 else 0
    cdef Origins origins
    cdef int axis
    for axis in range(AXES):
        origins.along[axis] = <int32_t*>take_region(regions, box[axis + 1] * sizeof(int32_t))
    origins.in_plane = <int32_t*>take_region(regions, in_plane * sizeof(int32_t))
    return origins


cdef inline out_of_line list_origins(int32_t* origins, const Sweep* sweep, Range outputs,
                                     Series* all_series) noexcept nogil:
    """Along one axis. `all_series` is scratch."""
    cdef Windows windows = find_windows(sweep, outputs, Range(0, 1), all_series)
    cdef Series series
    cdef Py_ssize_t i
    for series in windows.all_series[:windows.count]:
        for i in range(series.repeats):
            origins[series.output + i] = (windows.reach.start + series.first + i * series.advance) * sweep.pitch


cdef inline void add_origins(const lane_int* found, int32_t origin, const int32_t* origins, int step, int32_t* indices,
                             Py_ssize_t count) noexcept nogil:
    """In pieces of a constant length, which become vectors. The last one overlaps the one before it."""
    cdef int32_t[LANES] piece
    cdef Py_ssize_t start, at, i
    if count < LANES:
        for i in range(count):
            indices[opaque_index(i)] = found[i] - INDEX_ZERO + origin + origins[i * step]
        return
    for start from 0 <= start < count by LANES:
        at = min(start, count - LANES)
        for i in range(LANES):
            piece[i] = found[at + i] - INDEX_ZERO + origin + origins[(at + i) * step]
        memcpy(indices + at, piece, sizeof(piece))


cdef inline out_of_line write_indices(Origins origins, const lane_int* found, int32_t* indices,
                                      const View* y) noexcept nogil:
    """`found` is dense, and `indices` is laid out as the box `y`."""
    cdef Py_ssize_t plane, depth, row, column
    cdef Py_ssize_t height = y.shape[HEIGHT], width = y.shape[WIDTH], channels = y.shape[CHANNELS]
    cdef int32_t* of_depths = origins.along[0]
    cdef int32_t* of_rows = origins.along[1]
    cdef int32_t* of_columns = origins.along[2]
    cdef int32_t* to
    cdef int32_t origin
    if y.strides[HEIGHT] == width and y.shape[PLANES] > 1:
        # Take each plane as one row. That is 1.5 times as fast for 2x2 pooling of 14x14 planes.
        for row in range(height):
            for column in range(width):
                origins.in_plane[row * width + column] = of_rows[row] + of_columns[column]
        of_rows[0] = 0
        of_columns = origins.in_plane
        height, width = 1, height * width
    for plane in range(y.shape[PLANES]):
        for depth in range(y.shape[DEPTH]):
            for row in range(height):
                to = indices + plane * y.strides[PLANES] + depth * y.strides[DEPTH] + row * y.strides[HEIGHT]
                origin = of_depths[depth] + of_rows[row]
                if y.strides[WIDTH] == 1:
                    add_origins(found, origin, of_columns, 1, to, width)
                else:
                    for column in range(width):
                        add_origins(found + column * channels, origin, of_columns + column, 0, to, channels)
                        to += y.strides[WIDTH]
                found += width * channels
