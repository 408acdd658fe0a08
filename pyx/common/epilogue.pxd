# The end of a kernel, `y = activation(values + residual)`, as one routine for a tile that is still in cache.
#
# Kernels apply a floor themselves. For any other activation they leave their values in scratch, and call `finish`.
from common.activation cimport Activation, Kind, activated, for_activation
from common.storage cimport Storage, load, store
from common.vector cimport LANES, out_of_line, vec

cdef struct Finishing:  # `lines` lines of `length` elements
    const void* values
    Py_ssize_t values_stride
    Storage values_storage
    const void* residual  # laid out and stored as y, or NULL
    void* y  # may be the very memory of either
    Py_ssize_t y_stride, lines, length
    Storage storage
    Activation activation


cdef inline out_of_line read_part(const Finishing* f, Py_ssize_t line, Py_ssize_t at, vec* value) noexcept nogil:
    value[0] = load(f.values, line * f.values_stride + at, f.length - at, f.values_storage)
    if f.residual:
        value[0] = value[0] + load(f.residual, line * f.y_stride + at, f.length - at, f.storage)


cdef inline out_of_line write_part(const Finishing* f, Py_ssize_t line, Py_ssize_t at, vec value) noexcept nogil:
    store(f.y, line * f.y_stride + at, value, f.length - at, f.storage)


cdef inline void finish_as(const Finishing* shared, int kind) noexcept nogil:
    """Beside an activation, branches on the storage type cost little, so only the kind is a constant."""
    cdef Finishing f = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef Py_ssize_t line, at, whole = f.length // LANES * LANES
    cdef vec value, part
    for line in range(f.lines):
        for at from 0 <= at < whole by LANES:
            value = load(f.values, line * f.values_stride + at, LANES, f.values_storage)
            if f.residual:
                value = value + load(f.residual, line * f.y_stride + at, LANES, f.storage)
            store(f.y, line * f.y_stride + at, activated(value, f.activation.slope, <Kind>kind), LANES, f.storage)
        if whole < f.length:
            read_part(shared, line, whole, &part)
            write_part(shared, line, whole, activated(part, f.activation.slope, <Kind>kind))


cdef inline out_of_line finish(Finishing f) noexcept nogil:
    if f.length == f.values_stride == f.y_stride:  # one long line has only one ragged end
        f.lines, f.length = 1, f.lines * f.length
    for_activation(f.activation.kind, finish_as, &f)
