# The end of a kernel, `y = activation(values + residual)`, as one routine for a tile that is still in cache.
#
# Kernels apply a floor themselves. For any other activation they leave their values in scratch, and call `finish`.
from common.activation cimport (SIGMOID, TANH, Activation, Kind, activated, for_activation, has_exponential,
                                through_activation)
from common.storage cimport NATIVE, Storage, is_float16, load, store
from common.vector cimport LANES, opaque_index, out_of_line, real, vec

cdef enum:
    # Vectors that are all read before any is written. A load waits for an earlier store whose address in a page is the
    # same, and that costs a cheap activation a fifth of its speed.
    TOGETHER = 4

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


cdef inline void finish_vectors(const Finishing* f, Py_ssize_t line, Py_ssize_t at, int vectors,
                                int kind) noexcept nogil:
    cdef vec[TOGETHER] values
    cdef int v
    for v in range(vectors):
        values[v] = load(f.values, line * f.values_stride + at + v * LANES, LANES, f.values_storage)
    if f.residual:
        for v in range(vectors):
            values[v] = values[v] + load(f.residual, line * f.y_stride + at + v * LANES, LANES, f.storage)
    for v in range(vectors):
        values[v] = activated(values[v], f.activation.slope, <Kind>kind)
    for v in range(vectors):
        store(f.y, line * f.y_stride + at + v * LANES, values[v], LANES, f.storage)


cdef inline void finish_as(const Finishing* shared, int kind) noexcept nogil:
    """Beside an activation, branches on the storage type cost little, so only the kind is a constant."""
    cdef Finishing f = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef Py_ssize_t line, at, whole = f.length // LANES * LANES
    cdef Py_ssize_t grouped = 0 if has_exponential(<Kind>kind) else f.length & -(TOGETHER * LANES)
    cdef vec part
    for line in range(f.lines):
        for at from 0 <= at < grouped by TOGETHER * LANES:
            finish_vectors(&f, line, at, TOGETHER, kind)
        for at from grouped <= at < whole by LANES:
            finish_vectors(&f, line, opaque_index(at), 1, kind)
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
    const void* residual  # or NULL
    void* dx  # may be the very memory of any of them
    Py_ssize_t length
    Storage storage
    Activation activation
    bint from_result


cdef inline void read_gradient(const FinishingGradient* g, Py_ssize_t at, Py_ssize_t count, vec* dy,
                               vec* value) noexcept nogil:
    dy[0], value[0] = load(g.dy, at, count, g.storage), load(g.values, at, count, g.storage)
    if g.residual:
        value[0] = value[0] + load(g.residual, at, count, g.storage)


cdef inline out_of_line read_gradient_part(const FinishingGradient* g, Py_ssize_t at, vec* pair) noexcept nogil:
    read_gradient(g, at, g.length - at, pair, pair + 1)


cdef inline out_of_line write_gradient_part(const FinishingGradient* g, Py_ssize_t at, vec dx) noexcept nogil:
    store(g.dx, at, dx, g.length - at, g.storage)


cdef inline void gradient_vectors(const FinishingGradient* g, Py_ssize_t at, int vectors, bint from_result,
                                  int kind) noexcept nogil:
    cdef vec[TOGETHER] dx
    cdef vec dy, value
    cdef int v
    for v in range(vectors):
        read_gradient(g, at + v * LANES, LANES, &dy, &value)
        dx[v] = through_activation(dy, value, g.activation.slope, from_result, <Kind>kind)
    for v in range(vectors):
        store(g.dx, at + v * LANES, dx[v], LANES, g.storage)


cdef inline void finish_gradient_as(const FinishingGradient* shared, int kind) noexcept nogil:
    cdef FinishingGradient g = shared[0]
    cdef Py_ssize_t at, whole = g.length // LANES * LANES
    cdef Py_ssize_t grouped = 0
    cdef FinishingGradient plain = g
    cdef vec[2] part
    cdef bint is_cheap = not has_exponential(<Kind>kind) or (g.from_result and (kind == SIGMOID or kind == TANH))
    if is_cheap and not (g.residual or is_float16(g.storage)):
        plain.residual, plain.storage = NULL, NATIVE  # constants from here on
        grouped = g.length & -(TOGETHER * LANES)
        for at from 0 <= at < grouped by TOGETHER * LANES:
            gradient_vectors(&plain, at, TOGETHER, g.from_result, kind)
    for at from grouped <= at < whole by LANES:
        gradient_vectors(&g, at, 1, g.from_result, kind)
    if whole < g.length:
        read_gradient_part(shared, whole, part)
        write_gradient_part(shared, whole, through_activation(part[0], part[1], g.activation.slope, g.from_result,
                                                              <Kind>kind))


cdef inline out_of_line finish_gradient(FinishingGradient g) noexcept nogil:
    for_activation(g.activation.kind, finish_gradient_as, &g)
