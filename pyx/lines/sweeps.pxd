# The two loops that take a step over a matrix of `real`: across its rows, with totals for each row, or down its
# columns, with totals for each column. Either the rows or the columns are lines, and the others are places on them.
#
# Short sums gather in vectors and are then added to totals in double precision, so the error does not grow with the
# size. It assumes a width of at least LANES, and of whole vectors if the columns are lines. y may be x.
from libc.math cimport INFINITY

from common.vector cimport (CACHE_LINE, LANES, i_all, i_count, i_greater, opaque_index, out_of_line, prefetch_far, real,
                            v_all, v_highest, v_load, v_max, v_select, v_store, v_sum, vec)
from lines.steps cimport (DOT, DY_SUM, EXP_SUM, EXPONENTIATE, HIGHEST, LOG_SOFTMAX_GRADIENT, MOMENTS, MULTIPLY,
                          NORM_GRADIENT, NORM_SUMS, NORMALISE, PARAMETER_SUMS, SOFTMAX_GRADIENT, SUBTRACT, LineTerms,
                          Outcome, PlaceTerms, Step, apply_step, count_totals, reads_dy, writes)

cdef enum:
    SIDE_BY_SIDE = 4  # vectors, so that no sum waits for its own last step
    CHUNK = 64  # terms of one sum in a vector

cdef struct LineTables:  # the fields of LineTerms, for each line
    real* shift
    real* gain
    real* offset
    real* mean
    real* slope
    real* invstd

cdef struct PlaceTable:
    const real* values
    Py_ssize_t step  # 1, or 0 if `values` is one vector that serves every place

cdef struct Matrix:
    const real* x
    const real* dy
    real* y
    Py_ssize_t rows, width, pitch
    Py_ssize_t ahead  # from an element to its like in the next band, or 0
    bint by_column  # whether the columns are the lines
    LineTables lines
    PlaceTable scale, bias
    double* first  # totals, which a sweep adds to
    double* second


cdef inline vec term(const real* table, Py_ssize_t at, bint by_lane) noexcept nogil:
    return v_load(table + at) if by_lane else v_all(table[at])


cdef inline LineTerms line_terms(const Matrix* m, Py_ssize_t line, bint by_lane) noexcept nogil:
    cdef LineTerms terms
    terms.shift, terms.gain = term(m.lines.shift, line, by_lane), term(m.lines.gain, line, by_lane)
    terms.offset, terms.mean = term(m.lines.offset, line, by_lane), term(m.lines.mean, line, by_lane)
    terms.slope, terms.invstd = term(m.lines.slope, line, by_lane), term(m.lines.invstd, line, by_lane)
    return terms


cdef inline bint crosses_lines(Step step, bint by_column) noexcept nogil:
    """A step with no totals goes in the order of memory."""
    return step == PARAMETER_SUMS or (by_column and not count_totals(step))


cdef inline Outcome outcome_at(const Matrix* m, Py_ssize_t row, Py_ssize_t column, const LineTerms* held, Step step,
                               bint by_column) noexcept nogil:
    """`held` has the terms of the lines there, unless the sweep crosses lines."""
    cdef Py_ssize_t at = row * m.pitch + column, place = row if by_column else column
    cdef LineTerms line = held[0]
    cdef PlaceTerms terms
    if crosses_lines(step, by_column):
        line = line_terms(m, column if by_column else row, by_column)
    terms.scale = term(m.scale.values, place * m.scale.step, not by_column)
    terms.bias = term(m.bias.values, place * m.bias.step, not by_column)
    return apply_step(step, v_load(m.x + at), v_load(m.dy + at) if reads_dy(step) else v_all(0), line, terms)


cdef inline void fetch_ahead(const Matrix* m, Py_ssize_t at, int vectors, Step step) noexcept nogil:
    """Only a recipe's first step reads new memory, and only one writes it. So the others fetch the next band's."""
    cdef Py_ssize_t i
    if not m.ahead:
        return
    for i from 0 <= i < vectors * LANES by CACHE_LINE // sizeof(real):
        if step in (EXP_SUM, EXPONENTIATE, NORMALISE, SOFTMAX_GRADIENT, LOG_SOFTMAX_GRADIENT, NORM_GRADIENT):
            prefetch_far(m.x + at + m.ahead + i)
        if step in (SOFTMAX_GRADIENT, LOG_SOFTMAX_GRADIENT, NORM_GRADIENT):
            prefetch_far(m.dy + at + m.ahead + i)
        if step in (EXP_SUM, EXPONENTIATE, MOMENTS, DOT, LOG_SOFTMAX_GRADIENT, NORM_SUMS):
            prefetch_far(m.y + at + m.ahead + i)


cdef inline vec nothing(Step step) noexcept nogil:
    return v_all(-INFINITY if step == HIGHEST else 0)


cdef inline void merge(Outcome* total, Outcome more, Step step) noexcept nogil:
    total.first = v_max(total.first, more.first) if step == HIGHEST else total.first + more.first
    total.second = total.second + more.second


cdef inline double merged(double total, double more, Step step) noexcept nogil:
    return max(total, more) if step == HIGHEST else total + more


cdef inline void visit(const Matrix* m, Py_ssize_t row, Py_ssize_t column, const LineTerms* held, Outcome* total,
                       Step step, bint by_column) noexcept nogil:
    cdef Outcome outcome = outcome_at(m, row, column, held, step, by_column)
    merge(total, outcome, step)
    if writes(step):
        v_store(m.y + row * m.pitch + column, outcome.value)


cdef inline void sweep_across(Matrix m, Step step, bint by_column) noexcept nogil:
    """A ragged row's last vector overlaps the one before, so it is worked out before any is written."""
    cdef Py_ssize_t row, column, stop, v, whole = m.width & -LANES, last = m.width - LANES
    cdef Outcome[SIDE_BY_SIDE] totals
    cdef Outcome end
    cdef LineTerms held
    end.value = v_all(0)
    for row in range(m.rows):
        held = line_terms(&m, 0 if by_column else row, False)
        totals[0].first, totals[0].second = nothing(step), v_all(0)
        if not by_column and whole < m.width:
            end = outcome_at(&m, row, last, &held, step, by_column)
            totals[0].first = v_select(i_greater(i_all(whole - last), i_count()), nothing(step), end.first)
            totals[0].second = v_select(i_greater(i_all(whole - last), i_count()), v_all(0), end.second)
        column = 0
        while column < whole:
            stop = min(column + CHUNK * SIDE_BY_SIDE * LANES, whole)
            for v in range(1, SIDE_BY_SIDE):
                totals[v].first, totals[v].second = nothing(step), v_all(0)
            while column + SIDE_BY_SIDE * LANES <= stop:
                fetch_ahead(&m, row * m.pitch + column, SIDE_BY_SIDE, step)
                for v in range(SIDE_BY_SIDE):
                    visit(&m, row, column + v * LANES, &held, &totals[v], step, by_column)
                column += SIDE_BY_SIDE * LANES
            while column < stop:
                visit(&m, row, column, &held, &totals[1], step, by_column)
                column = opaque_index(column + LANES)  # or the compiler would unroll it
            for v in range(1, SIDE_BY_SIDE):
                merge(&totals[0], totals[v], step)
            if count_totals(step):
                m.first[row] = merged(
                    m.first[row], v_highest(totals[0].first) if step == HIGHEST else v_sum(totals[0].first), step)
            if count_totals(step) == 2:
                m.second[row] += v_sum(totals[0].second)
            totals[0].first, totals[0].second = nothing(step), v_all(0)
        if writes(step) and not by_column and whole < m.width:
            v_store(m.y + row * m.pitch + last, end.value)


cdef inline out_of_line add_to_totals(double* totals, const vec* more, int skipped, int count,
                                      Step step) noexcept nogil:
    cdef const real* lanes = <const real*>more
    cdef int i
    for i in range(skipped, count):
        totals[i] = merged(totals[i], lanes[i], step)


cdef inline void sweep_strip(const Matrix* m, Py_ssize_t column, int vectors, int skipped, Step step,
                             bint by_column) noexcept nogil:
    """The first `skipped` columns have been counted already."""
    cdef Py_ssize_t start, row, v
    cdef Outcome[SIDE_BY_SIDE] totals
    cdef LineTerms[SIDE_BY_SIDE] held
    cdef vec[SIDE_BY_SIDE] firsts, seconds
    for v in range(vectors):
        held[v] = line_terms(m, column + v * LANES if by_column else 0, by_column)
    for start from 0 <= start < m.rows by CHUNK:
        for v in range(vectors):
            totals[v].first, totals[v].second = nothing(step), v_all(0)
        for row in range(start, min(start + CHUNK, m.rows)):
            if vectors > 1:
                fetch_ahead(m, row * m.pitch + column, vectors, step)
            for v in range(vectors):
                visit(m, row, column + v * LANES, &held[v], &totals[v], step, by_column)
        for v in range(vectors):
            firsts[v], seconds[v] = totals[v].first, totals[v].second
        add_to_totals(m.first + column, firsts, skipped, vectors * LANES, step)
        if count_totals(step) == 2:
            add_to_totals(m.second + column, seconds, skipped, vectors * LANES, step)


cdef inline void sweep_down(Matrix m, Step step, bint by_column) noexcept nogil:
    cdef Py_ssize_t start, column = 0
    while column + SIDE_BY_SIDE * LANES <= m.width:
        sweep_strip(&m, column, SIDE_BY_SIDE, 0, step, by_column)
        column += SIDE_BY_SIDE * LANES
    while column < m.width:
        start = column if by_column else min(column, m.width - LANES)
        sweep_strip(&m, start, 1, column - start, step, by_column)
        column = opaque_index(column + LANES)


cdef inline void sweep_if(const Matrix* m, Step wanted, Step step) noexcept nogil:
    """`step` is a constant, and so is whether columns are lines in each call below."""
    if wanted != step:
        return
    if m.by_column:
        if crosses_lines(step, True):
            sweep_across(m[0], step, True)
        else:
            sweep_down(m[0], step, True)
    elif crosses_lines(step, False):
        sweep_down(m[0], step, False)
    else:
        sweep_across(m[0], step, False)


cdef inline out_of_line sweep(const Matrix* m, Step step) noexcept nogil:
    sweep_if(m, step, HIGHEST)
    sweep_if(m, step, EXP_SUM)
    sweep_if(m, step, EXPONENTIATE)
    sweep_if(m, step, MULTIPLY)
    sweep_if(m, step, SUBTRACT)
    sweep_if(m, step, MOMENTS)
    sweep_if(m, step, NORMALISE)
    sweep_if(m, step, DY_SUM)
    sweep_if(m, step, DOT)
    sweep_if(m, step, SOFTMAX_GRADIENT)
    sweep_if(m, step, LOG_SOFTMAX_GRADIENT)
    sweep_if(m, step, NORM_SUMS)
    sweep_if(m, step, PARAMETER_SUMS)
    sweep_if(m, step, NORM_GRADIENT)
