# Rounds both operands of the int16 engine.
#
# A segment of n terms is n / 2 cells of two terms each, and then a cell with their scale. Cell k pairs term k with term
# k + n / 2, so that rounding needs no shuffles. Each segment is scaled by its length (2-norm). By Cauchy-Schwarz the
# sum of two segments' products then fits int32 whatever the data, and it does no harm if that sum wraps on the way.
#
# Before rounding, each term of A is multiplied by its gain (gains.pxd), and each term of B is divided by it. So a term
# of A is rounded as finely as it counts in the result.
from libc.math cimport INFINITY, NAN, sqrt

from common.integers cimport Range, ceil_div, round_up
from common.storage cimport NATIVE, load, store
from common.vector cimport (LANES, i_all, i_shifted, ivec, out_of_line, real, sum_each, v_abs, v_all, v_bits, v_fma,
                            v_from_bits, v_greater, v_highest, v_load, v_max, v_select, v_store, v_sum, vec)
from product.engine cimport (LONGEST_SEGMENT, Format, Panels, Rounding, Unpacked, cell, cell_at, cells_for,
                             packed_cells, panels_at, row_stride_at)
from product.gains cimport FAINTEST_GAIN
from product.registers cimport PANEL, PANEL_VECTORS, clear_sums

cdef extern from *:
    """
    PRIMITIVE vec square_roots(vec v) { for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrtf(v[i]); return v; }
    """
    vec square_roots(vec v) nogil
    const real ROUNDER "0x1.8p23f"  # adding it leaves the nearest integer in the low bits
    # Between these, a sum of squares has neither overflowed nor lost much to underflow.
    const real LEAST_SQUARES "1e-30f"
    const real MOST_SQUARES "1e36f"

cdef enum:
    # The lengths that segments are scaled to. Their product is under 2**31, even if rounding adds 16 to each.
    # A's is so short that no element can pass int16. B's elements are held within that by their own maximum.
    LENGTH_OF_A = 32740
    LENGTH_OF_B = 65400
    LARGEST_ELEMENT = 32766

cdef struct Columns:  # one segment of neighbouring columns, whose terms are rows
    const real* values
    const Py_ssize_t* row_at
    const real* factors  # for each term
    Py_ssize_t terms, pairs
    real length
    real* cells
    Py_ssize_t stride  # from one row of cells to the next


cdef inline Format format_for(Py_ssize_t terms) noexcept nogil:
    cdef Py_ssize_t pairs = ceil_div(terms, 2 * ceil_div(terms, LONGEST_SEGMENT))
    return Format(segment_terms=2 * pairs, segment_cells=pairs + 1)


cdef inline vec paired(vec low, vec high, vec factor) noexcept nogil:
    cdef ivec low_bits = v_bits(v_fma(low, factor, v_all(ROUNDER)))
    cdef ivec high_bits = v_bits(v_fma(high, factor, v_all(ROUNDER)))
    return v_from_bits(low_bits & i_all(0xffff) | i_shifted(high_bits, 16))


# Rounding rows: the terms run along the vectors.

cdef inline vec gained(const real* row, const real* gains, Py_ssize_t at, Py_ssize_t stop) noexcept nogil:
    """Terms from `stop` on are 0."""
    if at >= stop:
        return v_all(0)
    return load(row, at, stop - at, NATIVE) * load(gains, at, stop - at, NATIVE)


cdef inline real careful_length(const real* row, const real* gains, Py_ssize_t terms) noexcept nogil:
    """For a segment whose squares are out of range. It is NaN if a term is infinite."""
    cdef vec value, peaks = v_all(0), squares = v_all(0)
    cdef Py_ssize_t at
    for at from 0 <= at < terms by LANES:
        peaks = v_max(v_abs(gained(row, gains, at, terms)), peaks)
    cdef real peak = v_highest(peaks)
    if peak < FAINTEST_GAIN * LENGTH_OF_A:  # its factor would overflow
        return 0
    for at from 0 <= at < terms by LANES:
        value = gained(row, gains, at, terms) / v_all(peak)
        squares = v_fma(value, value, squares)
    return peak * sqrt(v_sum(squares))


cdef inline vec squares_of_rows(const real** rows, Py_ssize_t first, const real* gains,
                                Py_ssize_t terms) noexcept nogil:
    cdef vec[LANES] sums
    cdef vec gain, value
    cdef Py_ssize_t at, whole = terms // LANES * LANES
    cdef int i
    clear_sums(sums, LANES)
    for at from 0 <= at < whole by LANES:
        gain = v_load(gains + at)
        for i in range(LANES):
            value = v_load(rows[i] + first + at) * gain
            sums[i] = v_fma(value, value, sums[i])
    if whole < terms:
        gain = load(gains, whole, terms % LANES, NATIVE)
        for i in range(LANES):
            value = load(rows[i], first + whole, terms % LANES, NATIVE) * gain
            sums[i] = v_fma(value, value, sums[i])
    return sum_each(sums)


cdef inline void round_row(const real* row, const real* gains, Py_ssize_t terms, Py_ssize_t pairs, vec factor,
                           real* cells) noexcept nogil:
    cdef Py_ssize_t at, whole = max(terms - pairs, 0) // LANES * LANES
    for at from 0 <= at < whole by LANES:
        v_store(cells + at, paired(v_load(row + at) * v_load(gains + at),
                                   v_load(row + pairs + at) * v_load(gains + pairs + at), factor))
    for at from whole <= at < pairs by LANES:
        store(cells, at, paired(gained(row, gains, at, min(pairs, terms)), gained(row, gains, pairs + at, terms),
                                factor), pairs - at, NATIVE)


cdef inline void round_some_rows(const Rounding* r, const real** rows, Py_ssize_t count, real* cells) noexcept nogil:
    """Up to LANES rows, whose lengths are found together."""
    cdef Py_ssize_t i, segment, first, terms, pairs = r.format.segment_cells - 1
    cdef Py_ssize_t segments = ceil_div(r.terms, r.format.segment_terms)
    cdef real[LANES] squares, factors, scales
    cdef real length
    cdef vec lengths
    cdef real* target
    for segment in range(segments):
        first = segment * r.format.segment_terms
        terms = min(r.format.segment_terms, r.terms - first)
        v_store(squares, squares_of_rows(rows, first, r.gains + first, terms))
        lengths = square_roots(v_load(squares))
        v_store(factors, v_all(LENGTH_OF_A) / lengths)
        v_store(scales, lengths * v_all(1.0 / LENGTH_OF_A))
        for i in range(count):
            if squares[i] < LEAST_SQUARES or squares[i] > MOST_SQUARES:
                length = careful_length(rows[i] + first, r.gains + first, terms)
                factors[i], scales[i] = LENGTH_OF_A / length if length else 0, length / LENGTH_OF_A
            target = cells + i * r.cells_stride + segment * r.format.segment_cells
            round_row(rows[i] + first, r.gains + first, terms, pairs, v_all(factors[i]), target)
            target[pairs] = scales[i]


cdef inline out_of_line round_rows(const Rounding* shared) noexcept nogil:
    cdef Rounding r = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef const real* rows[LANES]
    cdef Py_ssize_t first, i, row
    for first from 0 <= first < r.rows by LANES:
        for i in range(LANES):
            row = min(first + i, r.rows - 1)
            rows[i] = r.values + (r.row_at[row] if r.row_at else row * r.stride)
        round_some_rows(&r, rows, min(r.rows - first, <Py_ssize_t>LANES), <real*>r.cells + first * r.cells_stride)


# Rounding columns: each lane has a segment of its own.

cdef inline vec column_term(const Columns* c, Py_ssize_t term, int vector) noexcept nogil:
    return v_load(c.values + c.row_at[term] + vector * LANES) * v_all(c.factors[term])


cdef inline vec column_scale(vec squares, vec peaks, const Columns* c) noexcept nogil:
    """Where the squares are out of range, the largest term bounds the length. NaN and infinity give NaN."""
    cdef ivec in_range = v_greater(squares, v_all(LEAST_SQUARES)) & v_greater(v_all(MOST_SQUARES), squares)
    cdef vec lengths = v_select(in_range, square_roots(squares), peaks * v_all(sqrt(c.terms)))
    cdef vec scales = v_max(lengths / v_all(c.length), peaks * v_all(1.0 / LARGEST_ELEMENT))
    scales = v_max(scales, v_all(FAINTEST_GAIN))
    return v_select(v_greater(v_all(INFINITY), peaks) & v_greater(squares, v_all(-1)), scales, v_all(NAN))


cdef inline void round_vectors(Columns c, int vectors) noexcept nogil:
    cdef vec[PANEL_VECTORS] squares, peaks, factors
    cdef vec value, scale
    cdef Py_ssize_t term, both = max(c.terms - c.pairs, 0)
    cdef int j
    clear_sums(squares, vectors)
    clear_sums(peaks, vectors)
    for term in range(c.terms):
        for j in range(vectors):
            value = column_term(&c, term, j)
            squares[j], peaks[j] = v_fma(value, value, squares[j]), v_max(v_abs(value), peaks[j])
    for j in range(vectors):
        scale = column_scale(squares[j], peaks[j], &c)
        v_store(c.cells + c.pairs * c.stride + j * LANES, scale)
        factors[j] = v_all(1) / scale
    for term in range(both):
        for j in range(vectors):
            v_store(c.cells + term * c.stride + j * LANES,
                    paired(column_term(&c, term, j), column_term(&c, c.pairs + term, j), factors[j]))
    for term in range(both, c.pairs):
        for j in range(vectors):
            value = column_term(&c, term, j) if term < c.terms else v_all(0)
            v_store(c.cells + term * c.stride + j * LANES, paired(value, v_all(0), factors[j]))


cdef inline out_of_line round_columns(Columns c, Py_ssize_t vectors) noexcept nogil:
    """Several vectors at a time hide the latency of each one's sum."""
    cdef int taken
    while vectors:
        taken = min(vectors, <Py_ssize_t>PANEL_VECTORS)
        if taken >= PANEL_VECTORS:
            round_vectors(c, PANEL_VECTORS)
        elif taken >= 3:
            round_vectors(c, PANEL_VECTORS - 1)
        elif taken >= 2:
            round_vectors(c, PANEL_VECTORS // 2)
        else:
            round_vectors(c, 1)
        c.values += taken * LANES
        c.cells += taken * LANES
        vectors -= taken


cdef inline real inverse_of(real gain) noexcept nogil:
    return 1 / gain if gain else 0


cdef inline Py_ssize_t packing_room(const Unpacked* b, Format format) noexcept nogil:
    """For a segment of every slot in the compute type, and for its rows' places and factors."""
    cdef Py_ssize_t terms = round_up(format.segment_terms, LANES)
    return round_up(b.room, LANES) + packed_cells(b.slots * terms, b.columns) + 3 * terms + LANES


cdef inline out_of_line pack(const Unpacked* b, Format format, Panels target, real* room) noexcept nogil:
    cdef Py_ssize_t first, term, slot, row, column
    cdef Py_ssize_t step = format.segment_terms, most = round_up(step, LANES)
    cdef Py_ssize_t* row_at = <Py_ssize_t*>(room + round_up(b.room, LANES) + LANES)
    cdef real* factors = <real*>(row_at + most)
    cdef Panels reordered
    cdef Range segment
    cdef Columns c
    c.row_at, c.factors, c.pairs, c.length = row_at, factors, format.segment_cells - 1, LENGTH_OF_B
    for first from b.taken.start <= first < b.taken.stop by step:
        c.terms = min(step, b.channels - first)
        reordered = panels_at(factors + most, b.slots * c.terms, b.columns)
        segment = Range(start=first, stop=first + c.terms)
        b.reorder(b, segment, segment, reordered, room)
        for term in range(c.terms):
            factors[term] = inverse_of(b.gains[first + term])
        for column from 0 <= column < b.columns by PANEL:
            for term in range(c.terms):
                row_at[term] = term * row_stride_at(&reordered, column)
            c.stride = row_stride_at(&target, column)
            for slot in range(b.slots):
                c.values = <real*>cell_at(&reordered, slot * c.terms, column)
                row = slot * cells_for(format, b.channels) + cells_for(format, first)
                c.cells = <real*>cell_at(&target, row, column)
                round_columns(c, row_stride_at(&reordered, column) // LANES)
