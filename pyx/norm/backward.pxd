# The passes of a norm's gradient. `dz` is `dy` behind ReLU's mask, and `xhat` is `(x - shift) * gain`.
#
# One adds to three sums for each channel, as sums.pxd does. The other writes `dz * factor + xhat * slope + constant`.
# Both go through memory in its own order. `passes`, `storage`, `rows` and `vectors` are constants.
from libc.string cimport memset

from common.activation cimport RELU, through_activation
from common.integers cimport ceil_div, round_up
from common.storage cimport Storage, element, for_storage, itemsize, load, store
from common.vector cimport (CACHE_LINE, LANES, add_to_doubles, i_all, i_count, i_greater, ivec, likely, opaque_index,
                            out_of_line, prefetch, real, v_all, v_fma, v_greater, v_load, v_min, v_select, v_store,
                            v_sum, vec)
from norm.box cimport NormBox
from norm.sums cimport LONGEST_SUM

cdef enum:
    PAIR = 2  # vectors side by side, so that no sum waits for its own last step
    LONGEST_STRETCH = LONGEST_SUM * PAIR * LANES
    PREFETCH_BYTES = 2048  # how far ahead
    # For a shorter run, the next row is prefetched instead: 1.2 times as fast for a batch norm of 32x256x14x14.
    SHORT_RUN_BYTES = 32512
    GRADIENT_SUMS = 3  # the fields of GradientSums

cdef enum Passes:
    NONE = 0
    SUM = 1
    WRITE = 2
    BOTH = 3  # at once, for stored moments: their terms do not depend on the sums
    RECTIFIED = 7  # BOTH for PReLU, where `dz` is the part of `dy` that meets the slope, and `xhat` the part of x

cdef struct GradientArrays:
    const char* dy
    const char* x
    const char* y  # ReLU's result, or NULL
    char* dx  # or NULL. It may be the very memory of dy or y
    char* dz  # or NULL
    Storage storage

cdef struct GradientTable:  # an entry for each channel or column, with room for a vector more
    real* shift
    real* gain
    real* factor
    real* slope
    real* constant
    double* xhat  # the sums
    double* dz
    double* product
    real* short_sums  # three vectors for each channel, or for each vector of columns

cdef struct GradientSums:
    vec xhat, dz, product

cdef struct GradientTerms:
    vec shift, gain, factor, slope, constant

cdef struct Operands:
    vec xhat, dz
    vec passed  # the rest of dy, in PReLU


cdef inline vec term(const real* terms, Py_ssize_t entry, bint by_column) noexcept nogil:
    return v_load(terms + entry) if by_column else v_all(terms[entry])


cdef inline GradientTerms gradient_terms(const GradientTable* table, Py_ssize_t entry, bint by_column) noexcept nogil:
    return GradientTerms(shift=term(table.shift, entry, by_column), gain=term(table.gain, entry, by_column),
                         factor=term(table.factor, entry, by_column), slope=term(table.slope, entry, by_column),
                         constant=term(table.constant, entry, by_column))


cdef inline Operands operands_at(const GradientArrays* arrays, Py_ssize_t at, Py_ssize_t count, GradientTerms terms,
                                 Passes passes, Storage storage) noexcept nogil:
    cdef vec dz = load(arrays.dy, at, count, storage), x = load(arrays.x, at, count, storage), zero = v_all(0)
    cdef ivec is_positive = v_greater(x, zero)
    if passes == RECTIFIED:
        return Operands(xhat=v_min(zero, x), dz=v_select(is_positive, zero, dz), passed=v_select(is_positive, dz, zero))
    if arrays.y:
        dz = through_activation(dz, load(arrays.y, at, count, storage), 0, True, RELU)
    return Operands(xhat=(x - terms.shift) * terms.gain, dz=dz, passed=zero)


cdef inline void add_terms(GradientSums* sums, vec xhat, vec dz) noexcept nogil:
    sums.xhat = sums.xhat + xhat
    sums.dz = sums.dz + dz
    sums.product = v_fma(xhat, dz, sums.product)


cdef inline void write_gradients(const GradientArrays* arrays, Py_ssize_t at, Py_ssize_t count, Operands operands,
                                 GradientTerms terms, Passes passes, Storage storage) noexcept nogil:
    cdef vec rest = operands.passed if passes & SUM else v_fma(operands.xhat, terms.slope, terms.constant)
    if passes & WRITE and likely(arrays.dx != NULL):
        store(arrays.dx, at, v_fma(operands.dz, terms.factor, rest), count, storage)
    if passes & WRITE and not likely(arrays.dz == NULL):
        store(arrays.dz, at, operands.dz, count, storage)


cdef inline void visit(const GradientArrays* arrays, Py_ssize_t at, int vectors, Py_ssize_t count,
                       const GradientTerms* terms, GradientSums* sums, Passes passes, Storage storage) noexcept nogil:
    cdef Operands[PAIR] operands
    cdef int v
    for v in range(vectors):
        operands[v] = operands_at(arrays, at + v * LANES, count, terms[v], passes, storage)
    for v in range(vectors):
        add_terms(sums + v, operands[v].xhat, operands[v].dz)
        write_gradients(arrays, at + v * LANES, count, operands[v], terms[v], passes, storage)


cdef inline void fetch_pair(const GradientArrays* arrays, Py_ssize_t at, Passes passes, Storage storage) noexcept nogil:
    cdef Py_ssize_t i
    for i from 0 <= i < PAIR * LANES by CACHE_LINE // itemsize(storage):
        prefetch(element(arrays.dy, at + i, storage))
        prefetch(element(arrays.x, at + i, storage))
        if arrays.y:
            prefetch(element(arrays.y, at + i, storage))
        if passes & WRITE and likely(arrays.dx != NULL):
            prefetch(element(arrays.dx, at + i, storage))


cdef inline GradientSums no_sums() noexcept nogil:
    return GradientSums(xhat=v_all(0), dz=v_all(0), product=v_all(0))


cdef inline GradientSums load_sums(const real* sums) noexcept nogil:
    return GradientSums(xhat=v_load(sums), dz=v_load(sums + LANES), product=v_load(sums + 2 * LANES))


cdef inline void store_sums(real* to, GradientSums sums) noexcept nogil:
    v_store(to, sums.xhat)
    v_store(to + LANES, sums.dz)
    v_store(to + 2 * LANES, sums.product)


cdef inline GradientSums walk_stretch(const GradientArrays* arrays, Py_ssize_t at, Py_ssize_t length, Py_ssize_t ahead,
                                      GradientTerms channel, GradientSums before, Passes passes,
                                      Storage storage) noexcept nogil:
    """The last vector overlaps the one before it. So it is read before that is written, and counts only its own lanes.

    It is read no earlier than that, or the loop would first wait for memory that is far ahead.
    """
    cdef Py_ssize_t last = at + max(length - LANES, 0)
    cdef Py_ssize_t overlap = -length & (LANES - 1)
    cdef ivec own = i_greater(i_count(), i_all(overlap - 1))
    cdef GradientTerms[PAIR] terms
    cdef GradientSums[PAIR] sums
    if length < LANES:
        own = i_greater(i_all(length), i_count())
    terms[0] = terms[1] = channel
    sums[0], sums[1] = before, no_sums()
    while at + PAIR * LANES <= last:
        fetch_pair(arrays, at + ahead, passes, storage)
        visit(arrays, at, PAIR, LANES, terms, sums, passes, storage)
        at += PAIR * LANES
    fetch_pair(arrays, at + ahead, passes, storage)
    cdef Operands end = operands_at(arrays, last, length, channel, passes, storage)
    while at < last:
        visit(arrays, at, 1, LANES, terms, sums, passes, storage)
        at = opaque_index(at + LANES)  # or the compiler would unroll it
    add_terms(sums + 1, v_select(own, end.xhat, v_all(0)), v_select(own, end.dz, v_all(0)))
    write_gradients(arrays, last, length, end, channel, passes, storage)
    return GradientSums(xhat=sums[0].xhat + sums[1].xhat, dz=sums[0].dz + sums[1].dz,
                        product=sums[0].product + sums[1].product)


cdef inline void walk_planes(GradientArrays arrays, NormBox box, GradientTable table, Passes passes,
                             Storage storage) noexcept nogil:
    """The short planes of several rows share a channel's short sums."""
    cdef Py_ssize_t row, channel, at, stop, length, ahead
    cdef Py_ssize_t summed = 0, shared_by = max(LONGEST_STRETCH // max(box.length, <Py_ssize_t>(PAIR * LANES)), 1)
    cdef bint is_full
    cdef real* short_sums
    cdef GradientSums sums
    for row in range(box.rows):
        is_full = summed + 1 == shared_by or row + 1 == box.rows
        ahead = PREFETCH_BYTES // itemsize(storage)
        if row + 1 < box.rows and box.channels * box.length * itemsize(storage) < SHORT_RUN_BYTES:
            ahead = max(box.row_step, ahead)
        for channel in range(box.channels):
            at = box.start + row * box.row_step + channel * box.channel_step
            stop = at + box.length
            short_sums = table.short_sums + GRADIENT_SUMS * LANES * channel
            while at < stop:
                length = min(stop - at, <Py_ssize_t>LONGEST_STRETCH) if passes & SUM else stop - at
                sums = walk_stretch(&arrays, at, length, ahead, gradient_terms(&table, channel, False),
                                    load_sums(short_sums) if summed else no_sums(), passes, storage)
                at += length
                if passes & SUM and is_full:
                    table.xhat[channel] += v_sum(sums.xhat)
                    table.dz[channel] += v_sum(sums.dz)
                    table.product[channel] += v_sum(sums.product)
                elif passes & SUM:
                    store_sums(short_sums, sums)
        summed = 0 if is_full else summed + 1


cdef inline void walk_strip(const GradientArrays* arrays, NormBox box, const GradientTable* table, Py_ssize_t column,
                            int rows, int vectors, Py_ssize_t count, Passes passes, Storage storage) noexcept nogil:
    cdef Py_ssize_t v, row, at
    cdef GradientTerms[PAIR] terms
    cdef GradientSums[PAIR] sums
    for v in range(vectors):
        terms[v] = gradient_terms(table, column + v * LANES, True)
        sums[v] = load_sums(table.short_sums + GRADIENT_SUMS * (column + v * LANES))
    for row in range(rows):
        at = opaque_index(box.start + row * box.row_step + column)
        visit(arrays, at, vectors, count, terms, sums, passes, storage)
    if passes & SUM:
        for v in range(vectors):
            store_sums(table.short_sums + GRADIENT_SUMS * (column + v * LANES), sums[v])


cdef inline out_of_line empty_short_sums(const GradientTable* table, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t column
    cdef GradientSums sums
    cdef ivec used
    for column from 0 <= column < columns by LANES:
        sums = load_sums(table.short_sums + GRADIENT_SUMS * column)
        store_sums(table.short_sums + GRADIENT_SUMS * column, no_sums())
        used = i_greater(i_all(columns - column), i_count())
        add_to_doubles(table.xhat + column, v_select(used, sums.xhat, v_all(0)))
        add_to_doubles(table.dz + column, sums.dz)
        add_to_doubles(table.product + column, v_select(used, sums.product, v_all(0)))


cdef inline void walk_columns(GradientArrays arrays, NormBox box, const GradientTable* shared, Passes passes,
                              Storage storage) noexcept nogil:
    """Two rows share the loads of their terms. As in sums.pxd, they lie far apart."""
    cdef GradientTable table = shared[0]
    cdef Py_ssize_t row, column, rows, done, step = box.row_step, half = ceil_div(box.rows, 2)
    if passes & SUM:
        memset(table.short_sums, 0, GRADIENT_SUMS * round_up(box.length, LANES) * sizeof(real))
    box.row_step *= half
    for row in range(half):
        rows = 2 if row + half < box.rows else 1
        done = 0
        if rows == 2:
            done = box.length & -(PAIR * LANES)
        for column from 0 <= column < done by PAIR * LANES:
            walk_strip(&arrays, box, &table, column, 2, PAIR, LANES, passes, storage)
        for column from done <= column < box.length by LANES:
            walk_strip(&arrays, box, &table, column, opaque_index(rows), 1, box.length - column, passes, storage)
        box.start += step
        if passes & SUM and ((row + 1) % (LONGEST_SUM // 2) == 0 or row + 1 == half):
            empty_short_sums(shared, box.length)


cdef inline void walk(GradientArrays arrays, NormBox box, const GradientTable* table, bint by_column, Passes passes,
                      Storage storage) noexcept nogil:
    if by_column:
        walk_columns(arrays, box, table, passes, storage)
    else:
        walk_planes(arrays, box, table[0], passes, storage)


cdef inline void walk_rectified(GradientArrays arrays, NormBox box, const GradientTable* table, bint by_column,
                                Storage storage) noexcept nogil:
    arrays.y = arrays.dz = NULL  # constants from here on
    walk(arrays, box, table, by_column, RECTIFIED, storage)


cdef inline out_of_line walk_box(const GradientArrays* arrays, NormBox box, const GradientTable* table, bint by_column,
                                 Passes passes) noexcept nogil:
    if passes == RECTIFIED:
        for_storage(arrays.storage, walk_rectified, arrays[0], box, table, by_column)
    elif passes == SUM:
        for_storage(arrays.storage, walk, arrays[0], box, table, by_column, SUM)
    elif passes == WRITE:
        for_storage(arrays.storage, walk, arrays[0], box, table, by_column, WRITE)
    else:
        for_storage(arrays.storage, walk, arrays[0], box, table, by_column, BOTH)
