# The end of a kernel, `y = activation(values + residual)`, as one routine for a tile that is still in cache.
#
# Kernels apply a floor themselves. For any other activation they leave their values in scratch, and call `finish`.
from common.activation cimport Activation, Kind, activated, for_activation, through_activation
from common.storage cimport NATIVE, Storage, load, store
from common.vector cimport LANES, out_of_line, real, vec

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


cdef inline void activate_in_place(real* y, Py_ssize_t stride, Py_ssize_t lines, Py_ssize_t length,
                                   Activation activation) noexcept nogil:
    finish(Finishing(values=y, values_stride=stride, values_storage=NATIVE, residual=NULL, y=y, y_stride=stride,
                     lines=lines, length=length, storage=NATIVE, activation=activation))


cdef struct FinishingGradient:  # of `length` elements
    const void* dy
    const void* values  # what went into the activation, less the residual; or with `from_result`, what came out
    Storage values_storage
    const void* residual  # stored as dy, or NULL
    void* dx  # may be the very memory of any of them
    Storage dx_storage
    Py_ssize_t length
    Storage storage
    Activation activation
    bint from_result


cdef inline void read_gradient(const FinishingGradient* g, Py_ssize_t at, Py_ssize_t count, vec* dy,
                               vec* value) noexcept nogil:
    dy[0], value[0] = load(g.dy, at, count, g.storage), load(g.values, at, count, g.values_storage)
    if g.residual:
        value[0] = value[0] + load(g.residual, at, count, g.storage)


cdef inline out_of_line read_gradient_part(const FinishingGradient* g, Py_ssize_t at, vec* pair) noexcept nogil:
    read_gradient(g, at, g.length - at, pair, pair + 1)


cdef inline out_of_line write_gradient_part(const FinishingGradient* g, Py_ssize_t at, vec dx) noexcept nogil:
    store(g.dx, at, dx, g.length - at, g.dx_storage)


cdef inline void finish_gradient_as(const FinishingGradient* shared, int kind) noexcept nogil:
    cdef FinishingGradient g = shared[0]
    cdef Py_ssize_t at, whole = g.length // LANES * LANES
    cdef vec dy, value
    cdef vec[2] part
    for at from 0 <= at < whole by LANES:
        read_gradient(&g, at, LANES, &dy, &value)
        store(g.dx, at, through_activation(dy, value, g.activation.slope, g.from_result, <Kind>kind), LANES,
              g.dx_storage)
    if whole < g.length:
        read_gradient_part(shared, whole, part)
        write_gradient_part(shared, whole, through_activation(part[0], part[1], g.activation.slope, g.from_result,
                                                              <Kind>kind))


cdef inline out_of_line finish_gradient(FinishingGradient g) noexcept nogil:
    for_activation(g.activation.kind, finish_gradient_as, &g)
