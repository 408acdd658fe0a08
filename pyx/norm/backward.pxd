# The two passes of a norm's gradient. `dz` is `dy` behind ReLU's mask, and `xhat` is `(x - shift) * gain`.
#
# The first adds to three sums for each channel, as sums.pxd does. The second writes `dz * factor + xhat * slope +
# constant`. Beside so much memory traffic a branch costs little, so only `by_column` and `storage` are constants.
from common.activation cimport RELU, through_activation
from common.storage cimport Storage, for_storage, load, store
from common.vector cimport (LANES, i_all, i_count, i_greater, ivec, out_of_line, real, v_all, v_fma, v_load, v_select,
                            v_store, v_sum, vec)
from norm.box cimport Box
from norm.sums cimport LONGEST_SUM, STRIP_ROWS

cdef enum:
    PAIR = 2  # vectors side by side, so that no sum waits for its own last step

cdef struct GradientArrays:
    const char* dy
    const char* x  # NULL in the second pass if the moments do not depend on it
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

cdef struct GradientSums:
    vec xhat, dz, product

cdef struct GradientTerms:
    vec shift, gain, factor, slope, constant

cdef struct Gradients:
    vec dx, dz


cdef inline vec load_dz(const GradientArrays* arrays, Py_ssize_t at, Py_ssize_t count, Storage storage) noexcept nogil:
    cdef vec dy = load(arrays.dy, at, count, storage)
    return through_activation(dy, load(arrays.y, at, count, storage), 0, True, RELU) if arrays.y else dy


cdef inline vec load_xhat(const GradientArrays* arrays, Py_ssize_t at, Py_ssize_t count, vec shift, vec gain,
                          Storage storage) noexcept nogil:
    return (load(arrays.x, at, count, storage) - shift) * gain


cdef inline GradientSums no_sums() noexcept nogil:
    return GradientSums(xhat=v_all(0), dz=v_all(0), product=v_all(0))


cdef inline void add_terms(GradientSums* sums, vec xhat, vec dz) noexcept nogil:
    sums.xhat = sums.xhat + xhat
    sums.dz = sums.dz + dz
    sums.product = v_fma(xhat, dz, sums.product)


cdef inline void add_gradient_stretch(GradientSums* sums, const GradientArrays* arrays, Py_ssize_t at,
                                      Py_ssize_t length, vec shift, vec gain, Storage storage) noexcept nogil:
    """To a pair of sums. The last vector ends where the stretch does, and counts only its fresh lanes."""
    cdef Py_ssize_t v, done = 0, last = max(length - LANES, 0)
    cdef ivec fresh = i_greater(i_count(), i_all((-length & (LANES - 1)) - 1))
    if length < LANES:
        fresh = i_greater(i_all(length), i_count())
    while done + LANES < last:
        for v in range(PAIR):
            add_terms(sums + v, load_xhat(arrays, at + done + v * LANES, LANES, shift, gain, storage),
                      load_dz(arrays, at + done + v * LANES, LANES, storage))
        done += PAIR * LANES
    if done < last:
        add_terms(sums, load_xhat(arrays, at + done, LANES, shift, gain, storage),
                  load_dz(arrays, at + done, LANES, storage))
    add_terms(sums + 1, v_select(fresh, load_xhat(arrays, at + last, length, shift, gain, storage), v_all(0)),
              v_select(fresh, load_dz(arrays, at + last, length, storage), v_all(0)))


cdef inline void empty_gradient_sums(GradientSums* sums, const GradientTable* table, Py_ssize_t channel) noexcept nogil:
    table.xhat[channel] += v_sum(sums[0].xhat + sums[1].xhat)
    table.dz[channel] += v_sum(sums[0].dz + sums[1].dz)
    table.product[channel] += v_sum(sums[0].product + sums[1].product)
    sums[0] = sums[1] = no_sums()


cdef inline void sum_gradient_planes_typed(GradientArrays arrays, Box box, GradientTable table,
                                           Storage storage) noexcept nogil:
    cdef Py_ssize_t channel, row, at, stop, stretch, terms
    cdef GradientSums[PAIR] sums
    sums[0] = sums[1] = no_sums()
    for channel in range(box.channels):
        terms = 0
        for row in range(box.rows):
            at = box.start + row * box.row_step + channel * box.channel_step
            stop = at + box.length
            while at < stop:
                stretch = min(stop - at, LONGEST_SUM * PAIR * LANES)
                if terms + stretch > LONGEST_SUM * PAIR * LANES:
                    empty_gradient_sums(sums, &table, channel)
                    terms = 0
                add_gradient_stretch(sums, &arrays, at, stretch, v_all(table.shift[channel]),
                                     v_all(table.gain[channel]), storage)
                terms += max(stretch, <Py_ssize_t>(PAIR * LANES))
                at += stretch
        empty_gradient_sums(sums, &table, channel)


cdef inline void sum_gradient_strip(const GradientArrays* arrays, Box box, const GradientTable* table,
                                    Py_ssize_t column, int vectors, Py_ssize_t count, bint fresh,
                                    Storage storage) noexcept nogil:
    cdef Py_ssize_t v, entry, at = box.start
    cdef GradientSums[PAIR] sums
    for v in range(vectors):
        entry = column + v * LANES
        sums[v] = no_sums()
        if not fresh:
            sums[v] = GradientSums(xhat=v_load(table.factor + entry), dz=v_load(table.slope + entry),
                                   product=v_load(table.constant + entry))
    for _ in range(box.rows):
        for v in range(vectors):
            entry = column + v * LANES
            add_terms(&sums[v], load_xhat(arrays, at + entry, count, v_load(table.shift + entry),
                                          v_load(table.gain + entry), storage),
                      load_dz(arrays, at + entry, count, storage))
        at += box.row_step
    for v in range(vectors):
        entry = column + v * LANES
        v_store(table.factor + entry, sums[v].xhat)
        v_store(table.slope + entry, sums[v].dz)
        v_store(table.constant + entry, sums[v].product)


cdef inline out_of_line add_short_sums(double* totals, const real* sums, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        totals[i] += sums[i]


cdef inline void sum_gradient_columns_typed(GradientArrays arrays, Box box, GradientTable table,
                                            Storage storage) noexcept nogil:
    """Short sums gather in the table's last three terms, which are not yet in use."""
    cdef Py_ssize_t column, terms = 0, rows = box.rows, whole = box.length // (PAIR * LANES) * PAIR * LANES
    while rows:
        box.rows = min(rows, STRIP_ROWS)
        for column from 0 <= column < whole by PAIR * LANES:
            sum_gradient_strip(&arrays, box, &table, column, PAIR, LANES, not terms, storage)
        for column from whole <= column < box.length by LANES:
            sum_gradient_strip(&arrays, box, &table, column, 1, box.length - column, not terms, storage)
        box.start += box.rows * box.row_step
        rows -= box.rows
        terms += box.rows
        if terms >= LONGEST_SUM or not rows:
            terms = 0
            add_short_sums(table.xhat, table.factor, box.length)
            add_short_sums(table.dz, table.slope, box.length)
            add_short_sums(table.product, table.constant, box.length)


cdef inline out_of_line sum_gradient_planes(const GradientArrays* arrays, Box box,
                                            const GradientTable* table) noexcept nogil:
    for_storage(arrays.storage, sum_gradient_planes_typed, arrays[0], box, table[0])


cdef inline out_of_line sum_gradient_columns(const GradientArrays* arrays, Box box,
                                             const GradientTable* table) noexcept nogil:
    for_storage(arrays.storage, sum_gradient_columns_typed, arrays[0], box, table[0])


cdef inline vec term(const real* terms, Py_ssize_t entry, bint by_column) noexcept nogil:
    return v_load(terms + entry) if by_column else v_all(terms[entry])


cdef inline GradientTerms gradient_terms(const GradientTable* table, Py_ssize_t entry, bint by_column) noexcept nogil:
    return GradientTerms(shift=term(table.shift, entry, by_column), gain=term(table.gain, entry, by_column),
                         factor=term(table.factor, entry, by_column), slope=term(table.slope, entry, by_column),
                         constant=term(table.constant, entry, by_column))


cdef inline Gradients gradients_at(const GradientArrays* arrays, Py_ssize_t at, Py_ssize_t count, GradientTerms terms,
                                   Storage storage) noexcept nogil:
    cdef vec rest = v_all(0), dz = load_dz(arrays, at, count, storage)
    if arrays.x:
        rest = v_fma(load_xhat(arrays, at, count, terms.shift, terms.gain, storage), terms.slope, terms.constant)
    return Gradients(dx=v_fma(dz, terms.factor, rest), dz=dz)


cdef inline void store_gradients(const GradientArrays* arrays, Py_ssize_t at, Gradients values, Py_ssize_t count,
                                 Storage storage) noexcept nogil:
    if arrays.dx:
        store(arrays.dx, at, values.dx, count, storage)
    if arrays.dz:
        store(arrays.dz, at, values.dz, count, storage)


cdef inline void map_gradient_typed(GradientArrays arrays, Box box, GradientTable table, bint by_column,
                                    Storage storage) noexcept nogil:
    """A row's last vector overlaps the one before it, so it is read before anything is written."""
    cdef Py_ssize_t row, channel, column, at, last = max(box.length - LANES, 0)
    cdef GradientTerms terms
    cdef Gradients end
    for row in range(box.rows):
        for channel in range(1 if by_column else box.channels):
            at = box.start + row * box.row_step + channel * box.channel_step
            terms = gradient_terms(&table, last if by_column else channel, by_column)
            end = gradients_at(&arrays, at + last, box.length, terms, storage)
            for column from 0 <= column < last by LANES:
                if by_column:
                    terms = gradient_terms(&table, column, True)
                store_gradients(&arrays, at + column, gradients_at(&arrays, at + column, LANES, terms, storage), LANES,
                                storage)
            store_gradients(&arrays, at + last, end, box.length, storage)


cdef inline out_of_line map_gradient_planes(const GradientArrays* arrays, Box box,
                                            const GradientTable* table) noexcept nogil:
    for_storage(arrays.storage, map_gradient_typed, arrays[0], box, table[0], False)


cdef inline out_of_line map_gradient_columns(const GradientArrays* arrays, Box box,
                                             const GradientTable* table) noexcept nogil:
    for_storage(arrays.storage, map_gradient_typed, arrays[0], box, table[0], True)
