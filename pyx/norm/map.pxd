# The last pass of a norm: `y = activation((x - shift) * gain + bias + residual)`. In PReLU, the gain is the slope.
#
# A floor is applied as the values are stored. For any other activation they gather in a small buffer, which `finish`
# empties. Short planes that follow each other in memory share the buffer, so they reach it as whole vectors.
# y may be the very memory of x or of the residual. `by_column`, `storage`, `end` and `vectors` are constants.
from libc.math cimport INFINITY

from common.activation cimport RELU, floor_of, floored, is_floor
from common.epilogue cimport Finishing, finish
from common.regions cimport Regions, take_region
from common.storage cimport NATIVE, Storage, element, for_storage, load, store
from common.vector cimport (LANES, out_of_line, real, v_all, v_equal, v_fma, v_greater, v_load, v_max, v_select,
                            v_store, vec)
from norm.box cimport UNROLL, NormArrays, NormBox, NormTable

cdef enum:
    BUFFERED = 512  # elements: they stay in the nearest cache, and repay the call of `finish`
    LONG_ROW = 4 * UNROLL * LANES  # worth unrolling

cdef enum Ending:
    NOTHING
    FLOOR
    ADD_AND_FLOOR
    RECTIFY

cdef struct Terms:
    vec shift, gain, bias
    real floor


cdef inline real* take_map_buffer(Regions* regions) noexcept nogil:
    return <real*>take_region(regions, BUFFERED * sizeof(real))


cdef inline Py_ssize_t runs_in_row(NormBox box, bint by_column) noexcept nogil:
    """Of `box.length` contiguous elements each."""
    return 1 if by_column else box.channels


cdef inline vec rectified(vec x, vec slope) noexcept nogil:
    """A slope of 0 is ReLU, so it takes minus infinity to 0."""
    x = v_max(v_select(v_equal(slope, v_all(0)), slope, v_all(-INFINITY)), x)
    return v_select(v_greater(x, v_all(0)), x, x * slope)


cdef inline vec mapped(const NormArrays* arrays, Py_ssize_t at, Py_ssize_t count, Terms terms, const NormTable* table,
                       Py_ssize_t column, bint by_column, Storage storage, Ending end) noexcept nogil:
    if by_column:
        terms.shift = v_load(table.shift + column)
        terms.gain = v_load(table.gain + column)
        terms.bias = v_load(table.bias + column)
    cdef vec value = load(arrays.x, at + column, count, storage)
    if end == RECTIFY:
        return rectified(value, terms.gain)
    value = v_fma(value - terms.shift, terms.gain, terms.bias)
    if end == ADD_AND_FLOOR:
        value = value + load(arrays.residual, at + column, count, storage)
    return value if end == NOTHING else floored(value, terms.floor)


cdef inline void map_vectors(const NormArrays* arrays, Py_ssize_t at, Py_ssize_t column, int vectors,
                             Py_ssize_t spacing, Terms terms, const NormTable* table, bint by_column, Storage storage,
                             Ending end) noexcept nogil:
    """All are read before any is written, so they may overlap even where y is an input."""
    cdef vec[UNROLL] values
    cdef int v
    for v in range(vectors):
        values[v] = mapped(arrays, at, LANES, terms, table, column + v * spacing, by_column, storage, end)
    for v in range(vectors):
        store(arrays.y, at + column + v * spacing, values[v], LANES, storage)


cdef inline void map_row(const NormArrays* arrays, Py_ssize_t at, Py_ssize_t length, Terms terms,
                         const NormTable* table, bint by_column, Storage storage, Ending end) noexcept nogil:
    cdef Py_ssize_t column = 0
    if length < LANES:
        store(arrays.y, at, mapped(arrays, at, length, terms, table, 0, by_column, storage, end), length, storage)
        return
    if length > LONG_ROW:
        while length - column > (UNROLL + 1) * LANES:
            map_vectors(arrays, at, column, UNROLL, LANES, terms, table, by_column, storage, end)
            column += UNROLL * LANES
    while length - column > 2 * LANES:
        map_vectors(arrays, at, column, 1, 0, terms, table, by_column, storage, end)
        column += LANES
    map_vectors(arrays, at, column, 2, length - LANES - column, terms, table, by_column, storage, end)


cdef inline Terms terms_of(const NormTable* table, Py_ssize_t channel, real floor) noexcept nogil:
    cdef Terms terms
    terms.shift = v_all(table.shift[channel])
    terms.gain = v_all(table.gain[channel])
    terms.bias = v_all(table.bias[channel])
    terms.floor = floor
    return terms


cdef inline void map_typed(NormArrays arrays, NormBox box, NormTable table, bint by_column, Storage storage,
                           Ending end) noexcept nogil:
    cdef Py_ssize_t row, channel, at
    cdef real floor = floor_of(arrays.activation)
    for row in range(box.rows):
        at = box.start + row * box.row_step
        for channel in range(runs_in_row(box, by_column)):
            map_row(&arrays, at + channel * box.channel_step, box.length, terms_of(&table, channel, floor), &table,
                    by_column, storage, end)


cdef inline void map_stored(NormArrays arrays, NormBox box, NormTable table, bint by_column,
                            Storage storage) noexcept nogil:
    if arrays.residual:
        map_typed(arrays, box, table, by_column, storage, ADD_AND_FLOOR)
    elif arrays.rectifies:
        map_typed(arrays, box, table, by_column, storage, RECTIFY)
    elif arrays.activation.kind == RELU:
        map_typed(arrays, box, table, by_column, storage, FLOOR)
    else:
        map_typed(arrays, box, table, by_column, storage, NOTHING)


cdef inline void finish_buffer(const NormArrays* arrays, const real* buffer, Py_ssize_t at,
                               Py_ssize_t count) noexcept nogil:
    cdef const char* residual = element(arrays.residual, at, arrays.storage) if arrays.residual else NULL
    finish(Finishing(values=buffer, values_stride=count, values_storage=NATIVE, residual=residual,
                     y=element(arrays.y, at, arrays.storage), y_stride=count, lines=1, length=count,
                     storage=arrays.storage, activation=arrays.activation))


cdef inline void map_to_buffer(const NormArrays* arrays, Py_ssize_t at, Py_ssize_t column, Py_ssize_t count,
                               Terms terms, const NormTable* table, real* to, bint by_column,
                               Storage storage) noexcept nogil:
    """The last vector overlaps the one before it. A lone one may spill."""
    cdef Py_ssize_t done, last = max(count - LANES, 0)
    for done from 0 <= done < last by LANES:
        v_store(to + done, mapped(arrays, at, LANES, terms, table, column + done, by_column, storage, NOTHING))
    v_store(to + last, mapped(arrays, at, count, terms, table, column + last, by_column, storage, NOTHING))


cdef inline void map_buffered(NormArrays arrays, NormBox box, NormTable table, real* buffer, bint by_column,
                              Storage storage) noexcept nogil:
    cdef Py_ssize_t row, channel, column, at, count
    cdef Py_ssize_t start = box.start, held = 0  # the buffer stands for y[start:start + held]
    for row in range(box.rows):
        for channel in range(runs_in_row(box, by_column)):
            at = box.start + row * box.row_step + channel * box.channel_step
            for column from 0 <= column < box.length by BUFFERED:
                count = min(box.length - column, <Py_ssize_t>BUFFERED)
                if held + count > BUFFERED or start + held != at + column:
                    finish_buffer(&arrays, buffer, start, held)
                    start, held = at + column, 0
                map_to_buffer(&arrays, at, column, count, terms_of(&table, channel, 0), &table, &buffer[held],
                              by_column, storage)
                held += count
    finish_buffer(&arrays, buffer, start, held)


cdef inline out_of_line map_any_activation(const NormArrays* arrays, NormBox box, const NormTable* table, real* buffer,
                                           bint by_column) noexcept nogil:
    if by_column:
        for_storage(arrays.storage, map_buffered, arrays[0], box, table[0], buffer, True)
    else:
        for_storage(arrays.storage, map_buffered, arrays[0], box, table[0], buffer, False)


cdef inline void map_any(const NormArrays* arrays, NormBox box, const NormTable* table, real* buffer,
                         bint by_column) noexcept nogil:
    if is_floor(arrays.activation):
        for_storage(arrays.storage, map_stored, arrays[0], box, table[0], by_column)
    else:
        map_any_activation(arrays, box, table, buffer, by_column)


cdef inline out_of_line map_planes(const NormArrays* arrays, NormBox box, const NormTable* table,
                                   real* buffer) noexcept nogil:
    map_any(arrays, box, table, buffer, False)


cdef inline out_of_line map_columns(const NormArrays* arrays, NormBox box, const NormTable* table,
                                    real* buffer) noexcept nogil:
    map_any(arrays, box, table, buffer, True)
