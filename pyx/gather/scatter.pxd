# The gradient of a maximum. A task owns a box of dx, and goes through the windows that reach it, adding each one's dy
# at its index if that lies in the box. So no index, however wrong, leads outside the box.
from libc.stdint cimport int32_t

from common.storage cimport Storage, load_one
from common.vector cimport real
from gather.view cimport CHANNELS, WIDTH, Box, View

cdef enum:
    STRAYS = 16  # places for what is not the box's, which spares a branch; with only one, additions would queue

cdef struct Pixels:  # those of a box are consecutive
    Py_ssize_t first, count, pitch, plane_stride


cdef inline Py_ssize_t sum_bytes(bint in_totals) noexcept nogil:
    return sizeof(double) if in_totals else sizeof(real)


cdef inline void add_windows(char* sums, Pixels pixels, const void* dy, const int32_t* indices, Py_ssize_t at,
                             Py_ssize_t count, Py_ssize_t step, double* strays, bint in_totals,
                             Storage storage) noexcept nogil:
    """`count` neighbouring elements of dy: channels if `step` is 1, or the windows of one channel if it is 0."""
    cdef size_t i, pixel
    cdef char* place
    for i in range(<size_t>count):
        pixel = indices[at + i] - pixels.first
        place = <char*>(strays + i % STRAYS)
        if pixel < <size_t>pixels.count:
            place = sums + (pixel * pixels.pitch + i * step) * sum_bytes(in_totals)
        if in_totals:
            (<double*>place)[0] += load_one(dy, at + i, storage)
        else:
            (<real*>place)[0] += load_one(dy, at + i, storage)


cdef inline void scatter(char* sums, Pixels pixels, const View* dy, const int32_t* indices, bint in_totals,
                         Storage storage) noexcept nogil:
    """`dy` and `indices` start at the first window that reaches the box. `sums` is of `real`, or float64 `in_totals`."""
    cdef double[STRAYS] strays
    cdef Py_ssize_t plane, d, h, w, at, height = dy.shape[2], width = dy.shape[WIDTH]
    cdef Pixels single = pixels
    single.pitch = 1
    for w in range(STRAYS):
        strays[w] = 0
    if dy.strides[2] == width * dy.strides[WIDTH]:
        height, width = 1, height * width
    for plane in range(dy.shape[0]):
        for d in range(dy.shape[1]):
            for h in range(height):
                at = plane * dy.strides[0] + d * dy.strides[1] + h * dy.strides[2]
                if dy.strides[WIDTH] == 1:
                    add_windows(sums, single, dy.data, indices, at, width, 0, strays, in_totals, storage)
                    continue
                for w in range(width):
                    add_windows(sums, pixels, dy.data, indices, at + w * dy.strides[WIDTH], dy.shape[CHANNELS], 1,
                                strays, in_totals, storage)
        sums += pixels.plane_stride * sum_bytes(in_totals)


cdef inline Pixels pixels_of(const Box* box, const Py_ssize_t* shape, const View* sums) noexcept nogil:
    return Pixels(first=(box.start[1] * shape[2] + box.start[2]) * shape[WIDTH] + box.start[WIDTH],
                  count=box.shape[1] * box.shape[2] * box.shape[WIDTH], pitch=sums.strides[WIDTH],
                  plane_stride=sums.strides[0])
