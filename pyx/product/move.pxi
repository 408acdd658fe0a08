# Copies between users' arrays and scratch. On the way in they widen and gather; on the way out they apply the
# epilogue. Either way they can transpose. Writes to scratch are whole vectors, so they spill past a line's end:
# fill scratch in ascending order, and leave a vector to spare.

cdef struct Move:
    const void* source
    Py_ssize_t source_stride, step  # from line to line, and along one
    void* target
    Py_ssize_t target_stride, lines, length  # lines and length are the target's
    Py_ssize_t ahead  # how many elements on, in the user's array, a later move will be

cdef struct Epilogue:
    const real* scale  # by channel, in whole vectors
    const real* bias
    const void* residual  # laid out as the target, or NULL
    real floor  # 0 for ReLU

cdef enum Direction:
    INWARD
    OUTWARD_CHANNELS_LAST
    OUTWARD_CHANNELS_FIRST


cdef vec gather(const void* source, Py_ssize_t at, Py_ssize_t step, Py_ssize_t count, bint half) noexcept nogil:
    cdef real[LANES] values
    cdef Py_ssize_t i
    v_store(values, v_all(0))
    for i in range(min(count, <Py_ssize_t>LANES)):
        values[i] = load_one(source, at + i * step, half)
    return v_load(values)


cdef inline vec take(const Move* m, Py_ssize_t at, Py_ssize_t count, Direction direction, bint half) noexcept nogil:
    if direction != INWARD:
        return v_load(<const real*>m.source + at)
    prefetch(element(m.source, at + m.ahead, half))
    if m.step == 1:
        return load(m.source, at, count, half)
    if m.step == 2:
        return v_evens(load(m.source, at, 2 * count - 1, half),
                       load(m.source, at + LANES, 2 * count - 1 - LANES, half) if 2 * count > LANES else v_all(0))
    return gather(m.source, at, m.step, count, half)


cdef inline void put(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column, vec v, Py_ssize_t count,
                     Direction direction, bint half) noexcept nogil:
    cdef Py_ssize_t at = line * m.target_stride + column
    if direction == INWARD:
        v_store(<real*>m.target + at, v)
        return
    if direction == OUTWARD_CHANNELS_LAST:
        v = v_fma(v, v_load(e.scale + column), v_load(e.bias + column))
    else:
        v = v_fma(v, v_all(e.scale[line]), v_all(e.bias[line]))
    if e.residual:
        v = v + load(e.residual, at, count, half)
    store(m.target, at, v_max(v_all(e.floor), v), count, half)


cdef inline void move_lines(Move m, Epilogue e, Direction direction, bint half) noexcept nogil:
    cdef Py_ssize_t line, column, at, whole = m.length // LANES * LANES, rest = m.length % LANES
    for line in range(m.lines):
        at = line * m.source_stride
        for column from 0 <= column < whole by LANES:
            put(&m, &e, line, column, take(&m, at + column * m.step, LANES, direction, half), LANES, direction, half)
        if rest:
            put(&m, &e, line, whole, take(&m, at + whole * m.step, rest, direction, half), rest, direction, half)


cdef inline void move_square(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column, Py_ssize_t lines,
                             Py_ssize_t columns, Direction direction, bint half) noexcept nogil:
    cdef vec[LANES] square
    cdef Py_ssize_t i
    clear_sums(square, LANES)
    for i in range(columns):
        square[i] = take(m, (column + i) * m.source_stride + line * m.step, lines, direction, half)
    transpose(square)
    for i in range(lines):
        put(m, e, line + i, column, square[i], columns, direction, half)


cdef inline void move_transposed(Move m, Epilogue e, Direction direction, bint half) noexcept nogil:
    cdef Py_ssize_t line, lines, columns, column = (m.length - 1) // LANES * LANES
    while column >= 0:  # last columns first, so that what they spill over is written later
        columns = min(m.length - column, <Py_ssize_t>LANES)
        for line from 0 <= line < m.lines by LANES:
            lines = min(m.lines - line, <Py_ssize_t>LANES)
            if lines == LANES and columns == LANES and m.step == 1:
                move_square(&m, &e, line, column, LANES, LANES, direction, half)
            else:
                move_square(&m, &e, line, column, lines, columns, direction, half)
        column -= LANES


cdef inline void move(Move m, Epilogue e, bint transposed, Direction direction, bint half) noexcept nogil:
    if direction != INWARD:
        m.step = 1
    if transposed:
        move_transposed(m, e, direction, half)
    else:
        move_lines(m, e, direction, half)


cdef void move_in(Move m, bint transposed, bint half) noexcept nogil:
    cdef Epilogue unused = Epilogue(NULL, NULL, NULL, 0)
    if is_half(half):
        move(m, unused, transposed, INWARD, True)
    else:
        move(m, unused, transposed, INWARD, False)


cdef void move_out(Move m, const Epilogue* e, bint transposed, bint channels_last, bint half) noexcept nogil:
    if is_half(half) and channels_last:
        move(m, e[0], transposed, OUTWARD_CHANNELS_LAST, True)
    elif is_half(half):
        move(m, e[0], transposed, OUTWARD_CHANNELS_FIRST, True)
    elif channels_last:
        move(m, e[0], transposed, OUTWARD_CHANNELS_LAST, False)
    else:
        move(m, e[0], transposed, OUTWARD_CHANNELS_FIRST, False)


cdef inline void fill_lines(real* target, Py_ssize_t stride, Py_ssize_t lines, Py_ssize_t length,
                            real value) noexcept nogil:
    cdef Py_ssize_t line, column
    for line in range(lines):
        for column from 0 <= column < length by LANES:
            v_store(target + line * stride + column, v_all(value))


cdef Epilogue prepare_epilogue(real* scratch, const real* scale, const real* bias, Py_ssize_t first,
                               Py_ssize_t channels, bint relu) noexcept nogil:
    """The epilogue of a range of channels. It takes two lines of scratch."""
    cdef Py_ssize_t at, length = round_up(channels, LANES)
    for at from 0 <= at < channels by LANES:
        v_store(scratch + at, load(scale, first + at, channels - at, False) if scale else v_all(1))
        v_store(scratch + length + at, load(bias, first + at, channels - at, False) if bias else v_all(0))
    cdef real floor = 0 if relu else -INFINITY
    return Epilogue(scratch, scratch + length, NULL, floor)
