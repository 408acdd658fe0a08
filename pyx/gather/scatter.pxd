# The gradient of a maximum. A task owns a box of dx, and goes through the windows that reach it, adding each one's dy
# at its index if that lies in the box. So no index, however wrong, leads outside the box.
from libc.stdint cimport int32_t

from common.storage cimport NATIVE, Storage, load_one
from common.vector cimport opaque_index, out_of_line, real
from common.view cimport CHANNELS, DEPTH, HEIGHT, PLANES, WIDTH, Box, View, dense_view, offset_of, plain_buffer

cdef enum:
    # Indices that are loaded together, as some CPUs hold back a load until earlier stores have addresses. That is
    # 1.2 times as fast for ResNet's pooling.
    BATCH = 8

cdef struct BoxSums:  # those of a box, whose pixels are consecutive: dx itself, or float64 totals in scratch
    char* data
    bint in_totals
    Py_ssize_t first_pixel, pixels, pitch, plane_stride


cdef inline BoxSums sums_of(const View* view, const Box* box, const Py_ssize_t* shape, bint in_totals) noexcept nogil:
    cdef BoxSums sums
    sums.data = view.data.values
    sums.in_totals = in_totals
    sums.first_pixel = (box.start[DEPTH] * shape[HEIGHT] + box.start[HEIGHT]) * shape[WIDTH] + box.start[WIDTH]
    sums.pixels = box.shape[DEPTH] * box.shape[HEIGHT] * box.shape[WIDTH]
    sums.pitch = view.strides[WIDTH]
    sums.plane_stride = view.strides[PLANES]
    return sums


cdef inline bint holds(const BoxSums* sums, Py_ssize_t pixel) noexcept nogil:
    return <size_t>(pixel - sums.first_pixel) < <size_t>sums.pixels


cdef inline void add_at(const BoxSums* sums, Py_ssize_t origin, Py_ssize_t pixel, real value) noexcept nogil:
    """`origin` is the place of the channel in the first pixel of its plane of the box."""
    if not holds(sums, pixel):
        return
    if sums.in_totals:
        (<double*>sums.data)[origin + (pixel - sums.first_pixel) * sums.pitch] += value
    else:
        (<real*>sums.data)[origin + (pixel - sums.first_pixel) * sums.pitch] += value


cdef inline void add_each(BoxSums sums, Py_ssize_t origin, Py_ssize_t step, const int32_t* indices, const void* dy,
                          Py_ssize_t at, Py_ssize_t count, Storage storage) noexcept nogil:
    """Neighbouring elements of dy: channels if `step` is 1, or the windows of the only channel if it is 0."""
    cdef Py_ssize_t[BATCH] pixels
    cdef Py_ssize_t start, i, whole = count // BATCH * BATCH
    if step == 0:
        sums.pitch = 1
    for start from 0 <= start < whole by BATCH:
        for i in range(BATCH):
            pixels[i] = opaque_index(indices[start + i])
        for i in range(BATCH):
            add_at(&sums, origin + (start + i) * step, pixels[i], load_one(dy, at + start + i, storage))
    for i in range(whole, count):
        add_at(&sums, origin + i * step, indices[i], load_one(dy, at + i, storage))


cdef inline void scatter_box(BoxSums sums, const void* dy, const int32_t* indices, View whole, Box windows,
                             bint in_totals, Storage storage) noexcept nogil:
    cdef Py_ssize_t plane, d, h, at, start = offset_of(&windows, &whole)
    cdef Py_ssize_t height = windows.shape[HEIGHT], width = windows.shape[WIDTH]
    sums.in_totals = in_totals
    if width == whole.shape[WIDTH]:
        height, width = 1, height * width
    for plane in range(windows.shape[PLANES]):
        for d in range(windows.shape[DEPTH]):
            for h in range(height):
                at = start + plane * whole.strides[PLANES] + d * whole.strides[DEPTH] + h * whole.strides[HEIGHT]
                if whole.shape[CHANNELS] == 1:
                    add_each(sums, plane * sums.plane_stride, 0, indices + at, dy, at, width, storage)
                    continue
                for _ in range(width):
                    add_each(sums, plane * sums.plane_stride, 1, indices + at, dy, at, windows.shape[CHANNELS], storage)
                    at += whole.strides[WIDTH]


cdef inline out_of_line scatter(BoxSums sums, const void* dy, const int32_t* indices, const Py_ssize_t* shape,
                                const Box* windows, Storage storage) noexcept nogil:
    cdef View whole = dense_view(plain_buffer(dy, storage), shape)
    if sums.in_totals:
        scatter_box(sums, dy, indices, whole, windows[0], True, storage)
    else:
        scatter_box(sums, dy, indices, whole, windows[0], False, NATIVE)
