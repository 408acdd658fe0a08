# Small planes give a vector little to hold. So a box of them is transposed in scratch, where they are its channels.
#
# All of a plane from the box's first element to its last is moved. It assumes one channel, stored as `real`.
from common.vector cimport LANES, opaque, opaque_index, out_of_line, real, transpose, v_load, v_store, vec
from gather.view cimport CHANNELS, View

cdef enum:
    TOGETHER = 2 * LANES  # planes, so that whole lines of the cache are written


cdef inline void transpose_square(const real* source, Py_ssize_t source_pitch, real* target,
                                  Py_ssize_t target_pitch) noexcept nogil:
    cdef vec[LANES] square
    cdef Py_ssize_t i
    for i in range(LANES):
        square[i] = v_load(source)
        source = opaque(source + source_pitch)
    transpose(square)
    for i in range(LANES):
        v_store(target, square[i])
        target = <real*>opaque(target + target_pitch)


cdef inline void move_squares(real* user, Py_ssize_t pitch, real* staged, Py_ssize_t planes, Py_ssize_t length,
                              bint inward) noexcept nogil:
    """The last square in each direction overlaps the one before it."""
    cdef Py_ssize_t group, first, start, plane, at
    for group from 0 <= group < planes by TOGETHER:
        for start from 0 <= start < length by LANES:
            at = min(start, length - LANES)
            for first from group <= first < min(group + TOGETHER, planes) by LANES:
                plane = opaque_index(min(first, planes - LANES))
                if inward:
                    transpose_square(user + plane * pitch + at, pitch, staged + at * planes + plane, planes)
                else:
                    transpose_square(staged + at * planes + plane, planes, user + plane * pitch + at, pitch)


cdef inline out_of_line move_planes(const View* view, real* staged, bint inward) noexcept nogil:
    cdef real* user = <real*>view.data
    cdef Py_ssize_t dim, plane, at, length = 1, planes = view.shape[0], pitch = view.strides[0]
    for dim in range(1, CHANNELS):
        length += (view.shape[dim] - 1) * view.strides[dim]
    if planes >= LANES and length >= LANES:
        if inward:
            move_squares(user, pitch, staged, planes, length, True)
        else:
            move_squares(user, pitch, staged, planes, length, False)
        return
    for plane in range(planes):
        for at in range(length):
            if inward:
                staged[opaque_index(at) * planes + plane] = user[plane * pitch + at]
            else:
                user[plane * pitch + at] = staged[opaque_index(at) * planes + plane]


cdef inline View staged_view(const View* view, char* staged) noexcept nogil:
    cdef View transposed = view[0]
    cdef Py_ssize_t dim
    transposed.data, transposed.shape[0], transposed.shape[CHANNELS] = staged, 1, view.shape[0]
    for dim in range(CHANNELS):
        transposed.strides[dim] *= view.shape[0]
    return transposed
