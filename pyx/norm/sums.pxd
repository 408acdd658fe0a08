# The first pass of a norm: for each channel, the sum of `x - shift` and of its square.
#
# Short sums gather in vectors and are then added to totals in double precision, so the error does not grow with the
# size. It assumes that the table's shifts are set, and adds to its sums. `storage` and `vectors` are constants.
from common.integers cimport ceil_div
from common.storage cimport Storage, for_storage, load
from common.vector cimport (LANES, i_all, i_count, i_greater, out_of_line, v_all, v_fma, v_load, v_select, v_store,
                            v_sum, vec)
from norm.box cimport UNROLL, NormArrays, NormBox, NormTable

cdef enum:
    LONGEST_SUM = 64  # terms, after which sums in vectors move to double precision
    STRIP_ROWS = 4  # read side by side; many more would crowd the sets of the cache

cdef struct ShortSums:
    vec[UNROLL] sum, squares


cdef inline void clear(ShortSums* sums) noexcept nogil:
    cdef int v
    for v in range(UNROLL):
        sums.sum[v] = v_all(0)
        sums.squares[v] = v_all(0)


cdef inline void add(ShortSums* sums, int v, vec deviation) noexcept nogil:
    sums.sum[v] = sums.sum[v] + deviation
    sums.squares[v] = v_fma(deviation, deviation, sums.squares[v])


cdef inline void add_stretch(ShortSums* sums, const char* x, Py_ssize_t at, Py_ssize_t length, vec shift,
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
            v_select(i_greater(i_all(LANES - rest), i_count()), v_all(0),
                     load(x, stop - LANES, LANES, storage) - shift))


cdef inline void empty_into(ShortSums* sums, const NormTable* table, Py_ssize_t channel) noexcept nogil:
    table.sum[channel] += v_sum((sums.sum[0] + sums.sum[1]) + (sums.sum[2] + sums.sum[3]))
    table.squares[channel] += v_sum((sums.squares[0] + sums.squares[1]) + (sums.squares[2] + sums.squares[3]))
    clear(sums)


cdef inline void sum_planes_typed(const char* x, NormBox box, NormTable table, Storage storage) noexcept nogil:
    cdef Py_ssize_t channel, row, at, stop, stretch, terms
    cdef ShortSums sums
    clear(&sums)
    for channel in range(box.channels):
        terms = 0
        for row in range(box.rows):
            at = box.start + row * box.row_step + channel * box.channel_step
            stop = at + box.length
            while at < stop:
                if terms >= LONGEST_SUM // 2:  # so that one more stretch cannot make them too long
                    empty_into(&sums, &table, channel)
                    terms = 0
                stretch = min(stop - at, LONGEST_SUM // 2 * UNROLL * LANES)
                add_stretch(&sums, x, at, stretch, v_all(table.shift[channel]), storage)
                terms += <size_t>stretch // (UNROLL * LANES) + 1
                at += stretch
        empty_into(&sums, &table, channel)


cdef inline out_of_line sum_planes(const NormArrays* arrays, NormBox box, const NormTable* table) noexcept nogil:
    for_storage(arrays.storage, sum_planes_typed, arrays.x, box, table[0])


cdef inline void sum_strip(const char* x, NormBox box, const NormTable* table, Py_ssize_t column, int vectors,
                           Py_ssize_t count, bint fresh, Storage storage) noexcept nogil:
    cdef Py_ssize_t v, at = box.start + column
    cdef ShortSums sums
    for v in range(vectors):
        sums.sum[v] = v_all(0) if fresh else v_load(table.gain + column + v * LANES)
        sums.squares[v] = v_all(0) if fresh else v_load(table.bias + column + v * LANES)
    for _ in range(box.rows):
        for v in range(vectors):
            add(&sums, v, load(x, at + v * LANES, count, storage) - v_load(table.shift + column + v * LANES))
        at += box.row_step
    for v in range(vectors):
        v_store(table.gain + column + v * LANES, sums.sum[v])
        v_store(table.bias + column + v * LANES, sums.squares[v])


cdef inline void sum_columns_typed(const char* x, NormBox box, NormTable table, Storage storage) noexcept nogil:
    """Short sums gather in the table's `gain` and `bias`, which are not yet in use.

    The rows of a strip lie far apart, as the hardware's prefetcher cannot follow several streams in one page.
    """
    cdef Py_ssize_t first, column, terms = 0, rows = box.rows, step = box.row_step, strips = ceil_div(rows, STRIP_ROWS)
    box.row_step *= strips
    for first in range(strips):
        box.rows = STRIP_ROWS
        while first + (box.rows - 1) * strips >= rows:
            box.rows -= 1
        column = 0
        while column + UNROLL * LANES <= box.length:
            sum_strip(x, box, &table, column, UNROLL, LANES, not terms, storage)
            column += UNROLL * LANES
        while column < box.length:
            sum_strip(x, box, &table, column, 1, box.length - column, not terms, storage)
            column += LANES
        box.start += step
        terms += box.rows
        if terms >= LONGEST_SUM or first + 1 == strips:
            terms = 0
            for column in range(box.length):
                table.sum[column] += table.gain[column]
            for column in range(box.length):
                table.squares[column] += table.bias[column]


cdef inline out_of_line sum_columns(const NormArrays* arrays, NormBox box, const NormTable* table) noexcept nogil:
    for_storage(arrays.storage, sum_columns_typed, arrays.x, box, table[0])
