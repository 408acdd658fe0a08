# The innermost loops: each reduces the taps of a few windows in registers, and writes their results.
#
# A maximum keeps NaN. An index is that of the first greatest element. A mean multiplies each tap by a power of two,
# which is exact and keeps the sum finite, and undoes that as it divides.
# It assumes that a window has a tap, and that `how`, `storage` and `vectors` are constants.
from libc.math cimport INFINITY

from common.storage cimport NATIVE, Storage, load, load_one, store
from common.vector cimport (LANES, i_all, i_count, i_greater, ivec, lane_int, real, transpose, v_all, v_at_least,
                            v_bits, v_deal_evens, v_deal_mixed, v_deal_odds, v_equal, v_flip, v_from_bits, v_max,
                            v_once, v_or_nan, v_permute, v_select, v_undeal, vec)
from common.view cimport Buffer

cdef enum Reduction:  # the first three as in ndnn._cpu.pool.sweep
    MAX
    MEAN
    ARGMAX
    ARGMAX_AGAIN  # of partial results, which bring their own indices

cdef enum:
    UNROLL = 4  # vectors reduced side by side, so that none waits for its own last step
    # Indices count from here, so that 0 can stand for an empty window and lose every tie.
    INDEX_ZERO = -2147483647 - 1

cdef enum:
    ONE_ELEMENT = 0  # as a count of lanes to read: one element, in every lane, which needs no mask

cdef enum Deal:  # which elements of two vectors to take
    EVENS
    ODDS
    EVENS_ALONE  # without reading the odd one after the last, which may lie outside the array

cdef struct Fold:  # one pass over some rows; distances are in elements
    Buffer source, target
    Py_ssize_t width  # contiguous elements that share a window's bounds
    Py_ssize_t source_step, target_step  # from one place on the axis to the next
    Py_ssize_t tap_step
    Py_ssize_t lines, line_step, line_divisor  # a window may have several lines of taps
    Py_ssize_t rows, source_row, target_row
    lane_int first_index, index_step, line_index_step
    real weight, scale  # of a mean: for each tap, and for the sum

cdef struct Partial:
    vec value
    ivec index


cdef inline Partial partial(vec value, ivec index) noexcept nogil:
    cdef Partial result  # Cython's own constructor would take vectors for Python numbers
    result.value, result.index = value, index
    return result


cdef inline ivec holds(vec a, vec b) noexcept nogil:
    """Where `a` is no less than `b`, with NaN as the greatest."""
    return v_at_least(a, b) | ~v_equal(a, a)


cdef inline Partial join(Partial a, Partial b, Reduction how) noexcept nogil:
    """With ARGMAX, `a` must be the earlier."""
    if how == MEAN:
        return partial(a.value + b.value, a.index)
    if how == MAX:  # v_max keeps a NaN in `a`
        return partial(v_or_nan(v_max(b.value, a.value), b.value, b.value), a.index)
    cdef ivec keep = holds(a.value, b.value)
    if how == ARGMAX_AGAIN:
        keep = keep & ~(holds(b.value, a.value) & i_greater(a.index, b.index))
    return partial(v_select(keep, a.value, b.value), v_bits(v_select(keep, v_from_bits(a.index), v_from_bits(b.index))))


cdef inline Partial join_two(Partial total, Partial a, Partial b, Reduction how) noexcept nogil:
    if how == MAX:  # one test finds a NaN in either
        return partial(v_or_nan(v_max(v_max(a.value, b.value), total.value), a.value, b.value), total.index)
    return join(join(total, a, how), b, how)


cdef inline Partial nothing(Reduction how) noexcept nogil:
    return partial(v_all(0 if how == MEAN else -INFINITY), i_all(0))


cdef inline Partial tap(const Fold* fold, vec value, ivec index, Reduction how) noexcept nogil:
    return partial(value * v_all(fold.weight) if how == MEAN else v_once(value), index)


cdef inline vec fetch(const void* array, Py_ssize_t at, Py_ssize_t count, Storage storage) noexcept nogil:
    """As `load`, but `count` may be ONE_ELEMENT."""
    if count == ONE_ELEMENT:
        return v_all(load_one(array, at, storage))
    return load(array, at, count, storage)


cdef inline Py_ssize_t lanes_to_store(Py_ssize_t count) noexcept nogil:
    return 1 if count == ONE_ELEMENT else count


cdef inline Partial read(const Fold* fold, Py_ssize_t at, ivec index, Py_ssize_t count, Reduction how,
                         Storage storage) noexcept nogil:
    if how == ARGMAX_AGAIN:
        index = index + v_bits(fetch(fold.source.indices, at, count, NATIVE))
    return tap(fold, fetch(fold.source.values, at, count, storage), index, how)


cdef inline void write(const Fold* fold, Py_ssize_t to, Partial total, Py_ssize_t count, Reduction how) noexcept nogil:
    cdef vec value = total.value * v_all(fold.scale) if how == MEAN else total.value
    store(fold.target.values, to, value, count, fold.target.storage)
    if how >= ARGMAX:
        store(fold.target.indices, to, v_from_bits(total.index), count, NATIVE)


cdef inline void fold_vectors(const Fold* fold, Py_ssize_t at, Py_ssize_t taps, Partial* totals, int vectors,
                              Py_ssize_t spacing, Py_ssize_t count, Reduction how, Storage storage) noexcept nogil:
    """Reduce the taps of a few vectors, `spacing` apart, that each have `count` elements."""
    cdef ivec index = i_all(fold.first_index), step = i_all(fold.index_step)
    cdef Partial first, second
    cdef int v
    for v in range(vectors):
        totals[v] = read(fold, at + v * spacing, index, count, how, storage)
    while taps > 2:
        for v in range(vectors):
            first = read(fold, at + v * spacing + fold.tap_step, index + step, count, how, storage)
            second = read(fold, at + v * spacing + 2 * fold.tap_step, index + step + step, count, how, storage)
            totals[v] = join_two(totals[v], first, second, how)
        at += 2 * fold.tap_step
        index = index + step + step
        taps -= 2
    if taps == 2:
        for v in range(vectors):
            first = read(fold, at + v * spacing + fold.tap_step, index + step, count, how, storage)
            totals[v] = join(totals[v], first, how)


cdef inline Partial join_line(const Fold* fold, Partial total, Partial more, Py_ssize_t line,
                              Reduction how) noexcept nogil:
    return join(total, partial(more.value, more.index + i_all(line * fold.line_index_step)), how)


cdef inline void fold_lines(const Fold* fold, Py_ssize_t at, Py_ssize_t taps, Partial* totals, int vectors,
                            Py_ssize_t count, Reduction how, Storage storage) noexcept nogil:
    cdef Partial[2 * UNROLL] more
    cdef Py_ssize_t line, v
    fold_vectors(fold, at, taps, totals, vectors, LANES, count, how, storage)
    for line in range(1, fold.lines):
        fold_vectors(fold, at + line * fold.line_step, taps, more, vectors, LANES, count, how, storage)
        for v in range(vectors):
            totals[v] = join_line(fold, totals[v], more[v], line, how)


cdef inline void fold_beside(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, int vectors,
                             Py_ssize_t count, Reduction how, Storage storage) noexcept nogil:
    """Neighbouring elements, each of its own window."""
    cdef Partial[2 * UNROLL] totals
    cdef int v
    fold_lines(fold, at, taps, totals, vectors, count, how, storage)
    for v in range(vectors):
        write(fold, to + v * LANES, totals[v], lanes_to_store(count), how)


cdef inline void fold_packed(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, ivec order, Reduction how,
                             Storage storage) noexcept nogil:
    """As `fold_beside`, but the lanes of the wanted windows are then moved together."""
    cdef Partial total
    fold_lines(fold, at, taps, &total, 1, LANES, how, storage)
    total = partial(v_permute(total.value, order), v_bits(v_permute(v_from_bits(total.index), order)))
    write(fold, to, total, LANES, how)


cdef inline vec deal(const void* array, Py_ssize_t at, Deal which, Storage storage) noexcept nogil:
    """Every second element, in the order that `v_undeal` puts right."""
    cdef vec low = v_once(load(array, at, LANES, storage))
    if which == EVENS_ALONE:
        return v_deal_mixed(low, v_once(load(array, at + LANES - 1, LANES, storage)))
    cdef vec high = v_once(load(array, at + LANES, LANES, storage))
    return v_deal_odds(low, high) if which == ODDS else v_deal_evens(low, high)


cdef inline Partial read_dealt(const Fold* fold, Py_ssize_t at, Deal which, ivec index, Reduction how,
                               Storage storage) noexcept nogil:
    if how == ARGMAX_AGAIN:
        index = index + v_bits(deal(fold.source.indices, at, which, NATIVE))
    return tap(fold, deal(fold.source.values, at, which, storage), index, how)


cdef inline Partial fold_dealt(const Fold* fold, Py_ssize_t at, Py_ssize_t taps, Reduction how,
                               Storage storage) noexcept nogil:
    """One pair of loads serves two taps."""
    cdef ivec index = i_all(fold.first_index), step = i_all(fold.index_step)
    cdef bint is_odd = taps & 1
    cdef Partial total = read_dealt(fold, at, EVENS_ALONE if is_odd else EVENS, index, how, storage)
    cdef Py_ssize_t done = 1
    if not is_odd:
        index = index + step
        total = join(total, read_dealt(fold, at, ODDS, index, how, storage), how)
        done = 2
    while done < taps:
        total = join_two(total, read_dealt(fold, at + done, EVENS, index + step, how, storage),
                         read_dealt(fold, at + done, ODDS, index + step + step, how, storage), how)
        index = index + step + step
        done += 2
    return total


cdef inline void fold_alternate(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, Reduction how,
                                Storage storage) noexcept nogil:
    """Windows of contiguous taps, at a stride of 2."""
    cdef Partial total = fold_dealt(fold, at, taps, how, storage)
    cdef Py_ssize_t line
    for line in range(1, fold.lines):
        total = join_line(fold, total, fold_dealt(fold, at + line * fold.line_step, taps, how, storage), line, how)
    write(fold, to, partial(v_undeal(total.value), v_bits(v_undeal(v_from_bits(total.index)))), LANES, how)


cdef inline Partial join_lanes(Partial total, int distance, Reduction how) noexcept nogil:
    if distance >= LANES:
        return total
    return join(total, partial(v_flip(total.value, distance), v_bits(v_flip(v_from_bits(total.index), distance))), how)


cdef inline Partial read_end(const Fold* fold, Py_ssize_t at, Py_ssize_t taps, Reduction how,
                             Storage storage) noexcept nogil:
    """The last LANES taps of a window. Other vectors count from its start, so one may overlap these."""
    cdef ivec index = i_all(fold.first_index) + i_all(fold.index_step) * i_all(taps - LANES)
    cdef Partial end = read(fold, at + taps - LANES, index, LANES, how, storage)
    cdef Py_ssize_t overlap = -taps & (LANES - 1)
    if how == MEAN:
        end.value = v_select(i_greater(i_all(overlap), i_count()), v_all(0), end.value)
    return end


cdef inline void fold_within(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, Reduction how,
                             Storage storage) noexcept nogil:
    """One window of at least LANES contiguous taps."""
    cdef Reduction any_order = ARGMAX_AGAIN if how == ARGMAX else how
    cdef ivec step = i_all(fold.index_step), first = i_all(fold.first_index)
    cdef Py_ssize_t v, done, steps = <size_t>(taps - 1) // (UNROLL * LANES)
    cdef Partial total = read_end(fold, at, taps, how, storage)
    cdef Partial[UNROLL] totals
    cdef Fold strided = fold[0]
    if steps:
        strided.tap_step = UNROLL * LANES
        strided.index_step *= UNROLL * LANES
        fold_vectors(&strided, at, steps, totals, UNROLL, LANES, LANES, how, storage)
        for v in range(UNROLL):
            totals[v].index = totals[v].index + step * i_all(v * LANES)
            total = join(total, totals[v], any_order)
    done = steps * UNROLL * LANES
    while done < taps - LANES:
        total = join(total, read(fold, at + done, first + step * i_all(done), LANES, how, storage), any_order)
        done += LANES
    total.index = total.index + step * i_count()
    total = join_lanes(join_lanes(total, 8, any_order), 4, any_order)
    write(fold, to, join_lanes(join_lanes(total, 2, any_order), 1, any_order), 1, how)


cdef inline void fold_short_each(const Fold* fold, Py_ssize_t at, Py_ssize_t advance, Py_ssize_t to, Py_ssize_t taps,
                                 Reduction how, Storage storage) noexcept nogil:
    """LANES windows of under LANES contiguous taps, without indices. It reads a whole vector from each one's start."""
    cdef vec[LANES] values
    cdef int v
    for v in range(LANES):
        values[v] = load(fold.source.values, at + v * advance, LANES, storage)
    transpose(values)
    cdef Partial total = tap(fold, values[0], i_all(0), how)
    for v in range(1, LANES - 1):
        if v < taps:
            total = join(total, tap(fold, values[v], total.index, how), how)
    write(fold, to, total, LANES, how)


cdef inline void fold_within_each(const Fold* fold, Py_ssize_t at, Py_ssize_t advance, Py_ssize_t to, Py_ssize_t taps,
                                  Reduction how, Storage storage) noexcept nogil:
    """As `fold_within` for LANES windows, without indices. One transposition brings together the lanes of them all."""
    cdef vec[LANES] values
    cdef Py_ssize_t v, done = 0
    cdef Partial total
    for v in range(LANES):
        values[v] = read_end(fold, at + v * advance, taps, how, storage).value
    while done < taps - LANES:
        for v in range(LANES):
            total = read(fold, at + v * advance + done, i_all(0), LANES, how, storage)
            values[v] = join(partial(values[v], total.index), total, how).value
        done += LANES
    transpose(values)
    total = partial(values[0], i_all(0))
    for v in range(1, LANES):
        total = join(total, partial(values[v], total.index), how)
    write(fold, to, total, LANES, how)
