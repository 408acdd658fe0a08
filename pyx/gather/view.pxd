# Boxes of arrays of (planes, depth, height, width, channels), in a user's memory or in scratch.
from common.storage cimport Storage, element, store
from common.vector cimport LANES, out_of_line, real, v_load
from pool.windows cimport Range

cdef enum:
    AXES = 3  # axis `a` is dimension `a + 1`
    WIDTH = 3
    CHANNELS = 4
    DIMENSIONS = 5

cdef struct View:
    char* data
    Py_ssize_t[DIMENSIONS] shape, strides  # in elements; that of the channels is 1
    Storage storage

cdef struct Box:
    Py_ssize_t[DIMENSIONS] start, shape


cdef inline View dense_view(const void* data, const Py_ssize_t* shape, Storage storage) noexcept nogil:
    cdef View view
    cdef Py_ssize_t dim, stride = 1
    view.data, view.storage = <char*>data, storage
    for dim in range(CHANNELS, -1, -1):
        view.shape[dim], view.strides[dim] = shape[dim], stride
        stride *= shape[dim]
    return view


cdef inline View view_of(const void* array, const Py_ssize_t* shape, const Box* box, Storage storage) noexcept nogil:
    cdef View view = dense_view(array, shape, storage)
    cdef Py_ssize_t dim
    for dim in range(DIMENSIONS):
        view.data, view.shape[dim] = element(view.data, box.start[dim] * view.strides[dim], storage), box.shape[dim]
    return view


cdef inline Range range_of(const Box* box, Py_ssize_t dim) noexcept nogil:
    return Range(box.start[dim], box.start[dim] + box.shape[dim])


cdef inline Py_ssize_t size_of(const Py_ssize_t* shape) noexcept nogil:
    return shape[0] * shape[1] * shape[2] * shape[WIDTH] * shape[CHANNELS]


cdef inline out_of_line find_box(Box* box, Py_ssize_t task, const Py_ssize_t* shape, const Py_ssize_t* box_shape,
                                 const Py_ssize_t* boxes) noexcept nogil:
    """The width changes most slowly, as its table costs the most."""
    cdef Py_ssize_t[DIMENSIONS] order = [CHANNELS, 2, 1, 0, WIDTH]
    cdef Py_ssize_t i, dim
    for i in range(DIMENSIONS):
        dim = order[i]
        box.start[dim] = task % boxes[dim] * box_shape[dim]
        box.shape[dim] = min(box_shape[dim], shape[dim] - box.start[dim])
        task //= boxes[dim]


cdef inline out_of_line emit_totals(const double* totals, const View* target) noexcept nogil:
    """Round a dense box of float64 sums into `target`."""
    cdef real[LANES] rounded
    cdef Py_ssize_t line, at, dim, rest, i, lane, first = CHANNELS, run = target.shape[CHANNELS]
    while first and target.strides[first - 1] == run:
        first -= 1
        run *= target.shape[first]
    for line in range(size_of(target.shape) // run):
        at, rest = 0, line
        for dim in range(first - 1, -1, -1):
            at += rest % target.shape[dim] * target.strides[dim]
            rest //= target.shape[dim]
        for i from 0 <= i < run by LANES:
            for lane in range(LANES):  # scratch has a vector to spare
                rounded[lane] = totals[line * run + i + lane]
            store(target.data, at + i, v_load(rounded), run - i, target.storage)
