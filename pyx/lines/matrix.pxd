# The two loops that take a step over a matrix of `real`: across its rows, with totals for each row, or down its
# columns, with totals for each column. Either the rows or the columns are lines, and the others are places on them.
#
# Short sums gather in vectors and are then added to totals in double precision, so the error does not grow with the
# size. It assumes a width of at least LANES, and of whole vectors if the columns are lines. y may be x.
# NORM_SUMS assumes so few lines that a place's sum over them is short.
from libc.math cimport INFINITY
from libc.string cimport memset

from common.integers cimport round_up
from common.vector cimport (CACHE_LINE, LANES, add_to_doubles, i_all, i_count, i_greater, ivec, likely, opaque_index,
                            out_of_line, prefetch_far, real, v_all, v_highest, v_load, v_max, v_select, v_store, v_sum,
                            vec)
from lines.steps cimport (DOT, DY_SUM, EXPONENTIATE, EXP_SUM, HIGHEST, LOG_SOFTMAX_GRADIENT, MOMENTS, MULTIPLY,
                          NORMALISE, NORM_GRADIENT, NORM_SUMS, SCALE, SOFTMAX_GRADIENT, SQUARES, SUBTRACT, LineTerms,
                          Outcome, PlaceTerms, Step, apply_step, count_totals, reads_dy, writes)

cdef enum:
    SIDE_BY_SIDE = 4  # vectors, so that no sum waits for its own last step
    SHORT_COLUMN = 4  # places; more rows of x and dy might not fit one set of the cache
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
    Py_ssize_t ahead  # how far to prefetch
    bint by_column  # whether the columns are the lines
    bint about_zero  # as in the plan
    LineTables lines
    PlaceTable scale, bias
    double* first  # totals, which a step adds to
    double* second
    real* place_sums  # scratch for short sums of the parameters' gradients, or NULL if they are not wanted
    double* dscale  # their totals
    double* dbias


cdef inline vec term(const real* table, Py_ssize_t at, bint by_lane) noexcept nogil:
    return v_load(table + at) if by_lane else v_all(table[at])


cdef inline LineTerms line_terms(const Matrix* m, Py_ssize_t line, bint by_lane) noexcept nogil:
    cdef LineTerms terms
    terms.shift = term(m.lines.shift, line, by_lane)
    terms.gain = term(m.lines.gain, line, by_lane)
    terms.offset = term(m.lines.offset, line, by_lane)
    terms.mean = term(m.lines.mean, line, by_lane)
    terms.slope = term(m.lines.slope, line, by_lane)
    terms.invstd = term(m.lines.invstd, line, by_lane)
    return terms


cdef inline Outcome outcome_at(const Matrix* m, Py_ssize_t row, Py_ssize_t column, LineTerms line, Step step,
                               bint by_column) noexcept nogil:
    cdef Py_ssize_t at = row * m.pitch + column, place = row if by_column else column
    cdef PlaceTerms terms
    terms.scale = term(m.scale.values, place * m.scale.step, not by_column)
    terms.bias = term(m.bias.values, place * m.bias.step, not by_column)
    return apply_step(step, v_load(m.x + at), v_load(m.dy + at) if reads_dy(step) else v_all(0), line, terms)


cdef inline void fetch_ahead(const Matrix* m, Py_ssize_t at, int vectors, Step step) noexcept nogil:
    """A step fetches ahead in the arrays that it is the first to touch. Exponentials leave time to fetch for others."""
    cdef Py_ssize_t i
    if step in (SQUARES, SCALE) and not m.by_column:  # so little arithmetic that fetching costs them a tenth
        return
    for i from 0 <= i < vectors * LANES by CACHE_LINE // sizeof(real):
        if step in (EXP_SUM, EXPONENTIATE, LOG_SOFTMAX_GRADIENT, MOMENTS, SQUARES, DOT, NORM_SUMS):
            prefetch_far(m.x + at + m.ahead + i)
        if step in (LOG_SOFTMAX_GRADIENT, DOT, NORM_SUMS):
            prefetch_far(m.dy + at + m.ahead + i)
        if step in (EXP_SUM, EXPONENTIATE, LOG_SOFTMAX_GRADIENT, NORMALISE, SCALE, SOFTMAX_GRADIENT, NORM_GRADIENT):
            prefetch_far(m.y + at + m.ahead + i)


cdef inline vec nothing(Step step) noexcept nogil:
    return v_all(-INFINITY if step == HIGHEST else 0)


cdef inline Outcome no_outcome(Step step) noexcept nogil:
    cdef Outcome none
    none.first = nothing(step)
    none.value = none.second = none.gradients.scale = none.gradients.bias = v_all(0)
    return none


cdef inline void merge(Outcome* total, Outcome more, Step step) noexcept nogil:
    total.first = v_max(total.first, more.first) if step == HIGHEST else total.first + more.first
    total.second = total.second + more.second
    total.gradients = PlaceTerms(scale=total.gradients.scale + more.gradients.scale,
                                 bias=total.gradients.bias + more.gradients.bias)


cdef inline double merged(double total, double more, Step step) noexcept nogil:
    return max(total, more) if step == HIGHEST else total + more


cdef inline Py_ssize_t place_sums_bytes(Py_ssize_t places, bint by_column) noexcept nogil:
    """For each of the two parameters, a place has a vector if the columns are lines, and otherwise a lane."""
    cdef Py_ssize_t lanes = places * LANES if by_column else round_up(places, LANES)
    return 2 * lanes * sizeof(real)


cdef inline void add_to_places(const Matrix* m, Py_ssize_t at, PlaceTerms gradients, Step step) noexcept nogil:
    """`at` is a multiple of LANES. The sums for scale and for bias take turns, a vector at a time."""
    if step == NORM_SUMS and m.place_sums:
        v_store(m.place_sums + 2 * at, v_load(m.place_sums + 2 * at) + gradients.scale)
        v_store(m.place_sums + 2 * at + LANES, v_load(m.place_sums + 2 * at + LANES) + gradients.bias)


cdef inline Outcome visit_in_row(const Matrix* m, Py_ssize_t row, Py_ssize_t column, int vectors, LineTerms line,
                                 Step step, bint by_column) noexcept nogil:
    """The totals of a few vectors. `line` serves only if the row is a line.

    All are read before any is written: a load waits for an earlier store whose address in a page is the same.
    """
    cdef Outcome[SIDE_BY_SIDE] outcomes
    cdef Py_ssize_t v, at
    for v in range(vectors):
        at = column + v * LANES
        outcomes[v] = outcome_at(m, row, at, line_terms(m, at, True) if by_column else line, step, by_column)
        add_to_places(m, at, outcomes[v].gradients, step)
    if writes(step):
        for v in range(vectors):
            v_store(m.y + row * m.pitch + column + v * LANES, outcomes[v].value)
    for v in range(1, vectors):
        merge(&outcomes[0], outcomes[v], step)
    return outcomes[0]


cdef inline void empty_into_row(const Matrix* m, Py_ssize_t row, Outcome* total, Step step) noexcept nogil:
    if count_totals(step):
        m.first[row] = merged(m.first[row], v_highest(total.first) if step == HIGHEST else v_sum(total.first), step)
    if count_totals(step) == 2:
        m.second[row] += v_sum(total.second)
    total[0] = no_outcome(step)


cdef inline void run_row(const Matrix* m, Py_ssize_t row, Step step, bint by_column) noexcept nogil:
    """A ragged row's last vector overlaps the one before, so it is worked out just before that one is written."""
    cdef Py_ssize_t column, whole = m.width & -LANES, last = m.width - LANES
    cdef bint is_ragged = not by_column and whole < m.width
    cdef Py_ssize_t unrolled = last if is_ragged and writes(step) else whole
    unrolled &= -(SIDE_BY_SIDE * LANES)
    cdef ivec repeated = i_greater(i_all(whole - last), i_count())
    cdef Outcome total, end
    cdef LineTerms held
    total = end = no_outcome(step)
    held = line_terms(m, 0 if by_column else row, False)
    for column from 0 <= column < unrolled by SIDE_BY_SIDE * LANES:
        fetch_ahead(m, row * m.pitch + column, SIDE_BY_SIDE, step)
        merge(&total, visit_in_row(m, row, column, SIDE_BY_SIDE, held, step, by_column), step)
        if not likely((column + SIDE_BY_SIDE * LANES) & (CHUNK * SIDE_BY_SIDE * LANES - 1) != 0):
            empty_into_row(m, row, &total, step)
    column = unrolled
    if column < m.width:
        fetch_ahead(m, row * m.pitch + column, SIDE_BY_SIDE, step)
    if is_ragged:
        end = outcome_at(m, row, last, held, step, by_column)
        end.first = v_select(repeated, nothing(step), end.first)
        end.second = v_select(repeated, v_all(0), end.second)
        merge(&total, end, step)
        add_to_places(m, whole, end.gradients, step)
    while column < whole:
        merge(&total, visit_in_row(m, row, column, 1, held, step, by_column), step)
        column = opaque_index(column + LANES)  # or the compiler would unroll it
    if is_ragged and writes(step):
        v_store(m.y + row * m.pitch + last, end.value)
    empty_into_row(m, row, &total, step)


cdef inline void run_across(Matrix m, Step step, bint by_column) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(m.rows):
        run_row(&m, row, step, by_column)


cdef inline void add_to_totals(double* totals, vec more, Step step) noexcept nogil:
    cdef real[LANES] lanes
    cdef int i
    if step != HIGHEST:
        add_to_doubles(totals, more)
        return
    v_store(lanes, more)
    for i in range(LANES):
        totals[i] = merged(totals[i], lanes[i], step)


cdef inline void run_strip(const Matrix* m, Py_ssize_t column, int vectors, Step step) noexcept nogil:
    cdef Py_ssize_t start, row, v
    cdef Outcome[SIDE_BY_SIDE] totals
    cdef Outcome outcome, group
    cdef LineTerms[SIDE_BY_SIDE] held
    for v in range(vectors):
        held[v] = line_terms(m, column + v * LANES, True)
    for start from 0 <= start < m.rows by CHUNK:
        for v in range(vectors):
            totals[v] = no_outcome(step)
        for row in range(start, min(start + CHUNK, m.rows)):
            if vectors > 1:
                fetch_ahead(m, row * m.pitch + column, vectors, step)
            group = no_outcome(step)
            for v in range(vectors):
                outcome = outcome_at(m, row, column + v * LANES, held[v], step, True)
                if writes(step):
                    v_store(m.y + row * m.pitch + column + v * LANES, outcome.value)
                merge(&totals[v], outcome, step)
                merge(&group, outcome, step)
            add_to_places(m, row * LANES, group.gradients, step)
        for v in range(vectors):
            add_to_totals(m.first + column + v * LANES, totals[v].first, step)
            if count_totals(step) == 2:
                add_to_totals(m.second + column + v * LANES, totals[v].second, step)


cdef inline void run_down(Matrix m, Step step) noexcept nogil:
    cdef Py_ssize_t column = 0
    while column + SIDE_BY_SIDE * LANES <= m.width:
        run_strip(&m, column, SIDE_BY_SIDE, step)
        column += SIDE_BY_SIDE * LANES
    while column < m.width:
        run_strip(&m, column, 1, step)
        column = opaque_index(column + LANES)


cdef inline out_of_line empty_place_sums(const Matrix* m) noexcept nogil:
    """Add the short sums to the totals. Those of a ragged row's last vector come after those of the whole ones."""
    cdef const real* sums = m.place_sums
    cdef Py_ssize_t place, whole = m.width & -LANES
    if m.by_column:
        for place in range(m.rows):
            m.dscale[place] += v_sum(v_load(sums + 2 * place * LANES))
            m.dbias[place] += v_sum(v_load(sums + 2 * place * LANES + LANES))
        return
    for place from 0 <= place < whole by LANES:
        add_to_doubles(m.dscale + place, v_load(sums + 2 * place))
        add_to_doubles(m.dbias + place, v_load(sums + 2 * place + LANES))
    sums += 2 * whole + LANES - m.width
    place = whole
    while place < m.width:
        m.dscale[place] += sums[place]
        m.dbias[place] += sums[place + LANES]
        place = opaque_index(place + 1)


cdef inline void set_gradient_terms(const Matrix* m, Py_ssize_t line, double share, Step sums) noexcept nogil:
    """From a line's totals of the step `sums`, DOT or NORM_SUMS. `share` is one over the length."""
    if sums == DOT:
        m.lines.mean[line] = <real>m.first[line] * m.lines.gain[line]
    else:
        m.lines.mean[line] = 0 if m.about_zero else (m.first[line] + m.second[line] * m.lines.offset[line]) * share
        m.lines.slope[line] = m.second[line] * share * m.lines.gain[line]


cdef inline void take_turns(Matrix m, bint summing, bint writing, Step sums, Step gradient) noexcept nogil:
    """Memory sets the pace of these steps. Row by row, the reading of one overlaps the writing of the other.

    Softmax's gradient is then 1.1 times as fast for attention of 12x197x197, and 1.3 times for 48x512x512.
    """
    cdef Py_ssize_t row
    cdef double share = 1.0 / m.width
    for row in range(m.rows + 1):
        if summing and row < m.rows:
            run_row(&m, row, sums, False)
            if writing:
                set_gradient_terms(&m, row, share, sums)
        if writing and row:  # a row behind, so as not to wait for its terms
            run_row(&m, row - 1, gradient, False)


cdef inline void run_short_columns(Matrix m) noexcept nogil:
    """Both steps of softmax's gradient at once. With so few places, the tables of totals would be most of the work.

    It is 1.5 times as fast for a segmentation into two classes, and 1.3 times for four.
    """
    cdef Py_ssize_t column, row
    cdef LineTerms line
    cdef vec total
    for column from 0 <= column < m.width by LANES:
        line, total = line_terms(&m, column, True), v_all(0)
        for row in range(m.rows):
            fetch_ahead(&m, row * m.pitch + column, 1, DOT)
            total = total + outcome_at(&m, row, column, line, DOT, True).first
        line.mean = total * line.gain
        for row in range(m.rows):
            fetch_ahead(&m, row * m.pitch + column, 1, SOFTMAX_GRADIENT)
            v_store(m.y + row * m.pitch + column, outcome_at(&m, row, column, line, SOFTMAX_GRADIENT, True).value)


cdef inline out_of_line run_gradient_of_rows(const Matrix* m, Step step, bint both) noexcept nogil:
    """One of the steps of a gradient; or its sums and then its other step, if the rows are whole lines."""
    cdef bint summing = not writes(step), writing = both or writes(step)
    if step == DOT or step == SOFTMAX_GRADIENT:
        take_turns(m[0], summing, writing, DOT, SOFTMAX_GRADIENT)
    else:
        take_turns(m[0], summing, writing, NORM_SUMS, NORM_GRADIENT)


cdef inline void run_if(const Matrix* m, Step wanted, bint by_column, Step step) noexcept nogil:
    """`by_column` and `step` are constants."""
    if wanted != step:
        return
    if by_column and count_totals(step):
        run_down(m[0], step)
    else:  # in the order of memory
        run_across(m[0], step, by_column)


cdef inline void run_plain_step(const Matrix* m, Step step, bint by_column) noexcept nogil:
    """Any step but the four that take turns along rows."""
    run_if(m, step, by_column, HIGHEST)
    run_if(m, step, by_column, EXP_SUM)
    run_if(m, step, by_column, EXPONENTIATE)
    run_if(m, step, by_column, MULTIPLY)
    run_if(m, step, by_column, SUBTRACT)
    run_if(m, step, by_column, MOMENTS)
    run_if(m, step, by_column, NORMALISE)
    run_if(m, step, by_column, SQUARES)
    run_if(m, step, by_column, SCALE)
    run_if(m, step, by_column, DY_SUM)
    run_if(m, step, by_column, LOG_SOFTMAX_GRADIENT)


cdef inline out_of_line run_step_of_rows(const Matrix* m, Step step) noexcept nogil:
    run_plain_step(m, step, False)


cdef inline out_of_line run_step_of_columns(const Matrix* m, Step step) noexcept nogil:
    run_plain_step(m, step, True)


cdef inline out_of_line run_gradient_of_columns(const Matrix* m, Step step) noexcept nogil:
    run_if(m, step, True, DOT)
    run_if(m, step, True, SOFTMAX_GRADIENT)
    run_if(m, step, True, NORM_SUMS)
    run_if(m, step, True, NORM_GRADIENT)


cdef inline out_of_line run_step(const Matrix* m, Step step, bint both) noexcept nogil:
    """`both` is as for `run_gradient_of_rows`."""
    cdef bint sums_places = step == NORM_SUMS and m.place_sums
    cdef bint is_paired = step in (DOT, SOFTMAX_GRADIENT, NORM_SUMS, NORM_GRADIENT)
    if sums_places:
        memset(m.place_sums, 0, place_sums_bytes(m.rows if m.by_column else m.width, m.by_column))
    if is_paired and m.by_column:
        run_gradient_of_columns(m, step)
    elif is_paired:
        run_gradient_of_rows(m, step, both)
    elif m.by_column:
        run_step_of_columns(m, step)
    else:
        run_step_of_rows(m, step)
    if sums_places:
        empty_place_sums(m)
