# The loops over data. They see a block either as planes, which each have one channel's values in every lane,
# or as rows of columns, with a value from a table in each lane. `half` and the other flags are always constants.
from libc.math cimport isnan

from common.storage cimport Storage, for_storage, load, store
from common.vector cimport (LANES, i_all, i_count, i_greater, out_of_line, real, v_abs, v_all, v_fma, v_lane, v_load,
                            v_max, v_or_nan, v_select, v_store, v_sum, vec)

cdef enum:
    UNROLL = 4
    LONGEST_SUM = 64  # terms, after which sums in vectors move to double precision
    STRIP_ROWS = 8  # read side by side; the prefetcher cannot follow many more

cdef enum Ending:
    NOTHING
    CLAMP
    ADD_AND_CLAMP

cdef struct Arrays:
    const char* x
    const char* residual  # or NULL
    char* y
    Storage storage
    real floor  # 0 for ReLU, or else -inf

cdef struct Block:  # part of one sample
    Py_ssize_t start, rows, channels, length
    Py_ssize_t row_step, channel_step

cdef struct Table:  # an entry for each channel or column, with room for a vector more
    real* shift  # the result is (x - shift) * gain + bias
    real* gain
    real* bias
    double* sum  # of x - shift
    double* squares

cdef struct Terms:
    vec shift, gain, bias

cdef struct Sums:
    vec[UNROLL] sum, squares


cdef inline vec mapped(const Arrays* arrays, Py_ssize_t at, Py_ssize_t count, Terms terms, const Table* table,
                       Py_ssize_t column, bint by_column, Storage storage, Ending end) noexcept nogil:
    if by_column:
        terms.shift = v_load(table.shift + column)
        terms.gain = v_load(table.gain + column)
        terms.bias = v_load(table.bias + column)
    cdef vec value = v_fma(load(arrays.x, at + column, count, storage) - terms.shift, terms.gain, terms.bias)
    if end == ADD_AND_CLAMP:
        value = value + load(arrays.residual, at + column, count, storage)
    return value if end == NOTHING else v_max(v_all(arrays.floor), value)


cdef inline void map_vectors(const Arrays* arrays, Py_ssize_t at, Py_ssize_t column, int vectors, Py_ssize_t spacing,
                             Terms terms, const Table* table, bint by_column, Storage storage, Ending end) noexcept nogil:
    """All are read before any is written, so they may overlap even where y is an input."""
    cdef vec[UNROLL] values
    cdef int v
    for v in range(vectors):
        values[v] = mapped(arrays, at, LANES, terms, table, column + v * spacing, by_column, storage, end)
    for v in range(vectors):
        store(arrays.y, at + column + v * spacing, values[v], LANES, storage)


cdef inline void map_row(const Arrays* arrays, Py_ssize_t at, Py_ssize_t length, Terms terms, const Table* table,
                         bint by_column, Storage storage, Ending end) noexcept nogil:
    cdef Py_ssize_t column = 0
    if length < LANES:
        store(arrays.y, at, mapped(arrays, at, length, terms, table, 0, by_column, storage, end), length, storage)
        return
    if length > 4 * UNROLL * LANES:
        if not by_column:  # align the stores: a large result starts on a cache line
            column = 2 * LANES - (at & (LANES - 1))
            map_vectors(arrays, at, 0, 2, column - LANES, terms, table, by_column, storage, end)
        while length - column > (UNROLL + 1) * LANES:
            map_vectors(arrays, at, column, UNROLL, LANES, terms, table, by_column, storage, end)
            column += UNROLL * LANES
    while length - column > 2 * LANES:
        map_vectors(arrays, at, column, 1, 0, terms, table, by_column, storage, end)
        column += LANES
    map_vectors(arrays, at, column, 2, length - LANES - column, terms, table, by_column, storage, end)


cdef inline void map_typed(Arrays arrays, Block block, Table table, bint by_column, Storage storage,
                           Ending end) noexcept nogil:
    cdef Py_ssize_t row, channel, at
    cdef Terms terms
    for row in range(block.rows):
        at = block.start + row * block.row_step
        for channel in range(1 if by_column else block.channels):
            terms.shift = v_all(table.shift[channel])
            terms.gain = v_all(table.gain[channel])
            terms.bias = v_all(table.bias[channel])
            map_row(&arrays, at + channel * block.channel_step, block.length, terms, &table, by_column, storage, end)


cdef inline void map_stored(Arrays arrays, Block block, Table table, bint by_column, Storage storage) noexcept nogil:
    if arrays.residual:
        map_typed(arrays, block, table, by_column, storage, ADD_AND_CLAMP)
    elif arrays.floor == 0:
        map_typed(arrays, block, table, by_column, storage, CLAMP)
    else:
        map_typed(arrays, block, table, by_column, storage, NOTHING)


cdef inline void map_any(Arrays arrays, Block block, Table table, bint by_column) noexcept nogil:
    for_storage(arrays.storage, map_stored, arrays, block, table, by_column)


cdef inline out_of_line map_planes(const Arrays* arrays, Block block, const Table* table) noexcept nogil:
    map_any(arrays[0], block, table[0], False)


cdef inline out_of_line map_columns(const Arrays* arrays, Block block, const Table* table) noexcept nogil:
    map_any(arrays[0], block, table[0], True)


cdef inline void clear(Sums* sums) noexcept nogil:
    cdef int v
    for v in range(UNROLL):
        sums.sum[v] = v_all(0)
        sums.squares[v] = v_all(0)


cdef inline void add(Sums* sums, int v, vec deviation) noexcept nogil:
    sums.sum[v] = sums.sum[v] + deviation
    sums.squares[v] = v_fma(deviation, deviation, sums.squares[v])


cdef inline void add_span(Sums* sums, const char* x, Py_ssize_t at, Py_ssize_t length, vec shift,
                          Storage storage) noexcept nogil:
    cdef Py_ssize_t v, stop = at + length, rest = length & (LANES - 1)
    while at + UNROLL * LANES <= stop:
        for v in range(UNROLL):
            add(sums, v, load(x, at + v * LANES, LANES, storage) - shift)
        at += UNROLL * LANES
    for v in range(UNROLL - 1):
        if at + (v + 1) * LANES <= stop:
            add(sums, v, load(x, at + v * LANES, LANES, storage) - shift)
    if length < LANES:
        add(sums, UNROLL - 1, v_select(i_greater(i_all(rest), i_count()), load(x, at, rest, storage) - shift, v_all(0)))
    elif rest:
        add(sums, UNROLL - 1,
            v_select(i_greater(i_all(LANES - rest), i_count()), v_all(0), load(x, stop - LANES, LANES, storage) - shift))


cdef inline void empty_into(Sums* sums, const Table* table, Py_ssize_t channel) noexcept nogil:
    table.sum[channel] += v_sum((sums.sum[0] + sums.sum[1]) + (sums.sum[2] + sums.sum[3]))
    table.squares[channel] += v_sum((sums.squares[0] + sums.squares[1]) + (sums.squares[2] + sums.squares[3]))
    clear(sums)


cdef inline void sum_planes_typed(const char* x, Block block, Table table, Storage storage) noexcept nogil:
    cdef Py_ssize_t channel, row, at, stop, span, terms
    cdef Sums sums
    clear(&sums)
    for channel in range(block.channels):
        terms = 0
        for row in range(block.rows):
            at = block.start + row * block.row_step + channel * block.channel_step
            stop = at + block.length
            while at < stop:
                if terms >= LONGEST_SUM // 2:  # so that one more span cannot make them too long
                    empty_into(&sums, &table, channel)
                    terms = 0
                span = min(stop - at, LONGEST_SUM // 2 * UNROLL * LANES)
                add_span(&sums, x, at, span, v_all(table.shift[channel]), storage)
                terms += <size_t>span // (UNROLL * LANES) + 1
                at += span
        empty_into(&sums, &table, channel)


cdef inline out_of_line sum_planes(const Arrays* arrays, Block block, const Table* table) noexcept nogil:
    for_storage(arrays.storage, sum_planes_typed, arrays.x, block, table[0])


cdef inline void sum_strip(const char* x, Block block, const Table* table, Py_ssize_t column, int vectors,
                           Py_ssize_t count, bint fresh, Storage storage) noexcept nogil:
    cdef Py_ssize_t row, v, at = block.start + column
    cdef Sums sums
    for v in range(vectors):
        sums.sum[v] = v_all(0) if fresh else v_load(table.gain + column + v * LANES)
        sums.squares[v] = v_all(0) if fresh else v_load(table.bias + column + v * LANES)
    for row in range(block.rows):
        for v in range(vectors):
            add(&sums, v, load(x, at + v * LANES, count, storage) - v_load(table.shift + column + v * LANES))
        at += block.row_step
    for v in range(vectors):
        v_store(table.gain + column + v * LANES, sums.sum[v])
        v_store(table.bias + column + v * LANES, sums.squares[v])


cdef inline void sum_columns_typed(const char* x, Block block, Table table, Storage storage) noexcept nogil:
    """Short sums gather in the table's `gain` and `bias`, which are not yet in use."""
    cdef Py_ssize_t column, terms = 0, rows = block.rows
    while rows:
        block.rows = min(rows, STRIP_ROWS)
        column = 0
        while column + UNROLL * LANES <= block.length:
            sum_strip(x, block, &table, column, UNROLL, LANES, not terms, storage)
            column += UNROLL * LANES
        while column < block.length:
            sum_strip(x, block, &table, column, 1, block.length - column, not terms, storage)
            column += LANES
        block.start += block.rows * block.row_step
        rows -= block.rows
        terms += block.rows
        if terms >= LONGEST_SUM or not rows:
            terms = 0
            for column in range(block.length):
                table.sum[column] += table.gain[column]
            for column in range(block.length):
                table.squares[column] += table.bias[column]


cdef inline out_of_line sum_columns(const Arrays* arrays, Block block, const Table* table) noexcept nogil:
    for_storage(arrays.storage, sum_columns_typed, arrays.x, block, table[0])


cdef inline real largest_magnitude(const char* x, Py_ssize_t at, Py_ssize_t stop, Storage storage) noexcept nogil:
    cdef vec first, second, largest = v_all(0)
    cdef real result = 0
    cdef int lane
    while at < stop:
        first = second = v_abs(load(x, at, stop - at, storage))
        if at + LANES < stop:
            second = v_abs(load(x, at + LANES, stop - at - LANES, storage))
        largest = v_or_nan(v_max(v_max(first, second), largest), first, second)
        at += 2 * LANES
    for lane in range(LANES):
        if v_lane(largest, lane) > result or isnan(v_lane(largest, lane)):
            result = v_lane(largest, lane)
    return result
