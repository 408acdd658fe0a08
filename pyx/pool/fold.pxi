# The inner loops: reduce the taps of windows along one axis. `how`, `half` and `walk` are always constants.

cdef enum Reduction:
    MAX
    MEAN
    ARGMAX
    ARGMAX_AGAIN  # of partial results, which bring their own indices

cdef enum Walk:  # what the lanes of a vector hold
    BESIDE  # neighbouring elements, each of its own window
    ALTERNATE  # every second element, each of its own window
    NARROW  # as BESIDE, where there are fewer elements than lanes
    WITHIN  # neighbouring taps of one window

cdef enum:
    UNROLL = 4
    # Indices count from here, so that 0 can stand for an empty window and lose every tie.
    INDEX_ZERO = -2147483647 - 1

cdef struct Buffer:
    char* values
    lane_int* indices  # or NULL; each is relative to its window's first element
    bint half

cdef struct Fold:  # distances are in elements
    Buffer source, target
    Py_ssize_t width  # contiguous elements that share a window's bounds
    Py_ssize_t source_step, target_step  # from one place on the axis to the next
    Py_ssize_t tap_step
    Py_ssize_t rows, source_row, target_row
    lane_int first_index, index_step
    real weight, scale

cdef struct Partial:
    vec value
    ivec index


cdef inline Partial partial(vec value, ivec index) noexcept nogil:
    cdef Partial result  # Cython's own constructor would take vectors for Python numbers
    result.value, result.index = value, index
    return result


cdef inline Buffer shifted(Buffer buffer, Py_ssize_t by) noexcept nogil:
    buffer.values = element(buffer.values, by, buffer.half)
    if buffer.indices:
        buffer.indices += by
    return buffer


cdef inline ivec holds(vec a, vec b) noexcept nogil:
    """Where `a` is no less than `b`, with NaN as the greatest."""
    return v_at_least(a, b) | ~v_equal(a, a)


cdef inline Partial join(Partial a, Partial b, Reduction how) noexcept nogil:
    """With ARGMAX, `a` must be the earlier."""
    if how == MEAN:
        return partial(a.value + b.value, a.index)
    if how == MAX:
        return partial(v_or_nan(v_max(b.value, a.value), b.value, b.value), a.index)
    cdef ivec keep = holds(a.value, b.value)
    if how == ARGMAX_AGAIN:
        keep = keep & ~(holds(b.value, a.value) & i_greater(a.index, b.index))
    return partial(v_select(keep, a.value, b.value), v_bits(v_select(keep, v_from_bits(a.index), v_from_bits(b.index))))


cdef inline Partial join_two(Partial total, Partial a, Partial b, Reduction how) noexcept nogil:
    if how == MAX:  # one test finds a NaN in either
        return partial(v_or_nan(v_max(v_max(a.value, b.value), total.value), a.value, b.value), total.index)
    return join(join(total, a, how), b, how)


cdef inline Partial read(const Fold* fold, Py_ssize_t at, ivec index, Py_ssize_t count, Reduction how,
                         bint half) noexcept nogil:
    cdef vec value = load(fold.source.values, at, count, half)
    if how == ARGMAX_AGAIN:
        index = index + v_bits(load(fold.source.indices, at, count, False))
    return partial(value * v_all(fold.weight) if how == MEAN else value, index)


cdef inline void write(const Fold* fold, Py_ssize_t to, Partial total, Py_ssize_t count, Reduction how) noexcept nogil:
    cdef vec value = total.value * v_all(fold.scale) if how == MEAN else total.value
    store(fold.target.values, to, value, count, fold.target.half)
    if how >= ARGMAX:
        store(fold.target.indices, to, v_from_bits(total.index), count, False)


cdef inline void fold_vectors(const Fold* fold, Py_ssize_t at, Py_ssize_t taps, Partial* totals, int vectors,
                              Py_ssize_t spacing, Py_ssize_t count, Reduction how, bint half) noexcept nogil:
    """Reduce the taps of a few vectors, `spacing` apart, that each have `count` elements."""
    cdef ivec index = i_all(fold.first_index), step = i_all(fold.index_step)
    cdef Partial first, second
    cdef int v
    for v in range(vectors):
        totals[v] = read(fold, at + v * spacing, index, count, how, half)
    while taps > 2:
        for v in range(vectors):
            first = read(fold, at + v * spacing + fold.tap_step, index + step, count, how, half)
            second = read(fold, at + v * spacing + 2 * fold.tap_step, index + step + step, count, how, half)
            totals[v] = join_two(totals[v], first, second, how)
        at += 2 * fold.tap_step
        index = index + step + step
        taps -= 2
    if taps == 2:
        for v in range(vectors):
            first = read(fold, at + v * spacing + fold.tap_step, index + step, count, how, half)
            totals[v] = join(totals[v], first, how)


cdef inline void fold_block(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, int vectors,
                            Py_ssize_t count, Reduction how, bint half) noexcept nogil:
    cdef Partial[UNROLL] totals
    cdef int v
    fold_vectors(fold, at, taps, totals, vectors, LANES, count, how, half)
    for v in range(vectors):
        write(fold, to + v * LANES, totals[v], count, how)


cdef inline void fold_beside(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, Reduction how,
                             bint half) noexcept nogil:
    """The last vector overlaps the one before it, here and below."""
    cdef int vectors = 2 if how >= ARGMAX else UNROLL
    cdef Py_ssize_t done = 0
    while done + vectors * LANES <= fold.width:
        fold_block(fold, at + done, to + done, taps, vectors, LANES, how, half)
        done += vectors * LANES
    while done < fold.width:
        done = min(done, fold.width - LANES)
        fold_block(fold, at + done, to + done, taps, 1, LANES, how, half)
        done += LANES


cdef inline void fold_alternate(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, Reduction how,
                                bint half) noexcept nogil:
    cdef Partial[2] totals
    cdef Py_ssize_t done = 0
    while done < fold.width:
        done = min(done, fold.width - LANES)
        fold_vectors(fold, at + 2 * done, taps, totals, 2, LANES - 1, LANES, how, half)
        totals[0].value = v_evens_overlapping(totals[0].value, totals[1].value)
        totals[0].index = v_bits(v_evens_overlapping(v_from_bits(totals[0].index), v_from_bits(totals[1].index)))
        write(fold, to + done, totals[0], LANES, how)
        done += LANES


cdef inline Partial join_lanes(Partial total, int block, Reduction how) noexcept nogil:
    if block >= LANES:
        return total
    return join(total, partial(v_flip(total.value, block), v_bits(v_flip(v_from_bits(total.index), block))), how)


cdef inline void fold_within(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, Reduction how,
                             bint half) noexcept nogil:
    """Reduce one window of at least LANES contiguous taps."""
    cdef Reduction any_order = ARGMAX_AGAIN if how == ARGMAX else how
    cdef ivec step = i_all(fold.index_step), first = i_all(fold.first_index)
    cdef Py_ssize_t v, done = taps - LANES, blocks = (taps - 1) // (UNROLL * LANES)
    cdef Partial total = read(fold, at + done, first + step * i_all(done), LANES, how, half)
    cdef Partial[UNROLL] totals
    cdef Fold strided = fold[0]
    if how == MEAN:  # the other vectors start at the window's start, and overlap this one
        total.value = v_select(i_greater(i_all(-taps & (LANES - 1)), i_count()), v_all(0), total.value)
    if blocks:
        strided.tap_step = UNROLL * LANES
        strided.index_step *= UNROLL * LANES
        fold_vectors(&strided, at, blocks, totals, UNROLL, LANES, LANES, how, half)
        for v in range(UNROLL):
            totals[v].index = totals[v].index + step * i_all(v * LANES)
            total = join(total, totals[v], any_order)
    done = blocks * UNROLL * LANES
    while done < taps - LANES:
        total = join(total, read(fold, at + done, first + step * i_all(done), LANES, how, half), any_order)
        done += LANES
    total.index = total.index + step * i_count()
    total = join_lanes(join_lanes(total, 8, any_order), 4, any_order)
    write(fold, to, join_lanes(join_lanes(total, 2, any_order), 1, any_order), 1, how)


cdef inline void fold_run(const Fold* fold, const Run* run, Py_ssize_t taps, Walk walk, Reduction how,
                          bint half) noexcept nogil:
    cdef Py_ssize_t row, repeat, at, to, repeats = run.repeats, advance = run.advance * fold.source_step
    cdef Py_ssize_t start = run.first * fold.source_step, target_start = run.output * fold.target_step
    cdef Py_ssize_t roomy = 0  # windows whose spare lanes fall on later ones, so that whole vectors will do
    if walk == NARROW and repeats > 2 and advance > 0 and fold.target_step == fold.width:
        roomy = repeats - (LANES - 1) // <int>fold.width
    for row in range(fold.rows):
        at = start + row * fold.source_row
        to = target_start + row * fold.target_row
        for repeat in range(repeats):
            if walk == BESIDE:
                fold_beside(fold, at, to, taps, how, half)
            elif walk == ALTERNATE:
                fold_alternate(fold, at, to, taps, how, half)
            elif walk == WITHIN:
                fold_within(fold, at, to, taps, how, half)
            elif fold.width == 1:
                fold_block(fold, at, to, taps, 1, 1, how, half)
            elif repeat < roomy:
                fold_block(fold, at, to, taps, 1, LANES, how, half)
            else:
                fold_block(fold, at, to, taps, 1, fold.width, how, half)
            at += advance
            to += fold.target_step


cdef void fill_empty(const Fold* fold, const Run* run, Reduction how) noexcept nogil:
    cdef Partial nothing = partial(v_all(0 if how == MEAN else -INFINITY), i_all(0))
    cdef Py_ssize_t row, output, v, to
    for row in range(fold.rows):
        for output in range(run.output, run.output + run.repeats):
            to = row * fold.target_row + output * fold.target_step
            for v in range(ceil_div(fold.width, LANES)):
                write(fold, to + v * LANES, nothing, fold.width - v * LANES, MAX if how == MEAN else how)


cdef inline void fold_typed(const Fold* shared, const Run* runs, Py_ssize_t count, Walk walk, Reduction how,
                            bint half) noexcept nogil:
    cdef Fold fold = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef const Run* run
    cdef Py_ssize_t i
    for i in range(count):
        run = &runs[i]
        if how == MEAN:
            fold.scale = 1 / (<double>fold.weight * run.divisor)
        if run.taps == 0:
            fill_empty(shared, run, how)
        elif walk == WITHIN and run.taps < LANES:
            fold_narrow(shared, run, 1, how)
        elif walk != WITHIN and how < ARGMAX and run.taps == 2:
            fold_run(&fold, run, 2, walk, how, half)
        elif walk != WITHIN and how < ARGMAX and run.taps == 3:
            fold_run(&fold, run, 3, walk, how, half)
        else:
            fold_run(&fold, run, run.taps, walk, how, half)


cdef inline void fold_stored(const Fold* fold, const Run* runs, Py_ssize_t count, Walk walk, Reduction how,
                             bint half) noexcept nogil:
    if how == MAX:
        fold_typed(fold, runs, count, walk, MAX, half)
    elif how == MEAN:
        fold_typed(fold, runs, count, walk, MEAN, half)
    elif half or not fold.source.indices:
        fold_typed(fold, runs, count, walk, ARGMAX, half)
    else:
        fold_typed(fold, runs, count, walk, ARGMAX_AGAIN, False)


cdef inline void fold_any(const Fold* fold, const Run* runs, Py_ssize_t count, Walk walk, Reduction how) noexcept nogil:
    if is_half(fold.source.half):
        fold_stored(fold, runs, count, walk, how, True)
    else:
        fold_stored(fold, runs, count, walk, how, False)


cdef void fold_narrow(const Fold* fold, const Run* runs, Py_ssize_t count, Reduction how) noexcept nogil:
    fold_any(fold, runs, count, NARROW, how)


cdef void fold_runs(const Fold* fold, const Run* runs, Py_ssize_t count, Walk walk, Reduction how) noexcept nogil:
    if walk == ALTERNATE:
        fold_any(fold, runs, count, ALTERNATE, how)
    elif fold.width >= LANES:
        fold_any(fold, runs, count, BESIDE, how)
    elif walk == WITHIN:
        fold_any(fold, runs, count, WITHIN, how)
    else:
        fold_narrow(fold, runs, count, how)
