# Copies between users' arrays and scratch. On the way in they widen and gather; on the way out they apply the
# epilogue. Either way they can transpose. Writes to scratch are whole vectors, so they spill past a line's end:
# fill scratch in ascending order, and leave a vector to spare.

cdef struct Move:
    const void* source
    Py_ssize_t source_stride, step  # from line to line, and along one
    void* target
    Py_ssize_t target_stride, lines, length  # lines and length are the target's

cdef struct Epilogue:
    const real* scale  # by channel, in whole vectors
    const real* bias
    const void* residual  # laid out as the target, or NULL
    real floor  # 0 for ReLU

cdef enum Direction:
    INWARD
    OUTWARD_CHANNELS_LAST
    OUTWARD_CHANNELS_FIRST


cdef inline vec take_evens(const void* source, Py_ssize_t at, Py_ssize_t count, bint half) noexcept nogil:
    return v_evens(load(source, at, 2 * count - 1, half),
                   load(source, at + LANES, 2 * count - 1 - LANES, half) if 2 * count > LANES else v_all(0))


cdef vec gather(const void* source, Py_ssize_t at, Py_ssize_t step, Py_ssize_t count, bint half) noexcept nogil:
    cdef real[LANES] values
    cdef Py_ssize_t i
    if step == 1:
        return load(source, at, count, half)
    if step == 2:
        return take_evens(source, at, count, half)
    v_store(values, v_all(0))
    for i in range(count):
        values[i] = load_one(source, at + i * step, half)
    return v_load(values)


cdef inline vec take(const Move* m, Py_ssize_t at, Py_ssize_t count, Direction direction, bint half) noexcept nogil:
    if direction != INWARD:
        return v_load(<const real*>m.source + at)
    if likely(m.step == 1 and (count == LANES or not half)):
        return load(m.source, at, count, half)
    return gather(m.source, at, m.step, count, half)


cdef inline void finish(void* y, Py_ssize_t at, vec v, Py_ssize_t count, const Epilogue* e, bint half) noexcept nogil:
    if e.residual:
        v = v + load(e.residual, at, count, half)
    store(y, at, v_max(v_all(e.floor), v), count, half)


cdef inline void put(const Move* m, const Epilogue* e, Py_ssize_t at, Py_ssize_t line, Py_ssize_t column, vec v,
                     Py_ssize_t count, Direction direction, bint half) noexcept nogil:
    if direction == INWARD:
        v_store(<real*>m.target + at, v)
    elif direction == OUTWARD_CHANNELS_LAST:
        finish(m.target, at, v_fma(v, v_load(e.scale + column), v_load(e.bias + column)), count, e, half)
    else:
        finish(m.target, at, v_fma(v, v_all(e.scale[line]), v_all(e.bias[line])), count, e, half)


cdef inline void move_piece(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column, Py_ssize_t count,
                            Direction direction, bint half) noexcept nogil:
    cdef vec v = take(m, line * m.source_stride + column * m.step, count, direction, half)
    put(m, e, line * m.target_stride + column, line, column, v, count, direction, half)


cdef inline void move_lines(Move m, Epilogue e, Direction direction, bint half) noexcept nogil:
    cdef Py_ssize_t line, column, whole = m.length // LANES * LANES
    for line in range(m.lines):
        for column from 0 <= column < whole by LANES:
            move_piece(&m, &e, line, column, LANES, direction, half)
        if whole < m.length:
            move_piece(&m, &e, line, whole, m.length % LANES, direction, half)


cdef inline void move_evens(Move m, bint half) noexcept nogil:
    cdef Py_ssize_t line, column, at, whole = (m.length - 1) // LANES * LANES
    cdef real* target = <real*>m.target
    for line in range(m.lines):
        at = line * m.source_stride
        for column from 0 <= column < whole by LANES:
            v_store(target + column, take_evens(m.source, at + 2 * column, LANES + 1, half))
        v_store(target + whole, take_evens(m.source, at + 2 * whole, m.length - whole, half))
        target += m.target_stride


cdef inline void move_square(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column, Py_ssize_t lines,
                             Py_ssize_t columns, Direction direction, bint half) noexcept nogil:
    cdef vec[LANES] square
    cdef Py_ssize_t i, at = column * m.source_stride + line * m.step
    for i in range(LANES):
        square[i] = take(m, at, lines, direction, half) if likely(i < columns) else v_all(0)
        at = opaque_index(at + m.source_stride)
    transpose(square)
    at, line = line * m.target_stride + column, opaque_index(line)
    for i in range(LANES):
        if likely(i < lines):
            put(m, e, at, line + i, column, square[i], columns, direction, half)
        at = opaque_index(at + m.target_stride)


cdef inline void move_any_square(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column,
                                 Direction direction, bint half) noexcept nogil:
    cdef Py_ssize_t lines = min(m.lines - line, <Py_ssize_t>LANES), columns = min(m.length - column, <Py_ssize_t>LANES)
    if lines == LANES and columns == LANES and m.step == 1:
        move_square(m, e, line, column, LANES, LANES, direction, half)
    else:
        move_square(m, e, line, column, lines, columns, direction, half)


cdef inline void move_transposed(Move m, Epilogue e, Direction direction, bint half) noexcept nogil:
    """Go along the lines of the user's array. Inward, the last columns go first, as they spill over the first."""
    cdef Py_ssize_t line, column, last = (m.length - 1) // LANES * LANES
    if direction == INWARD:
        for column from last >= column >= 0 by LANES:
            for line from 0 <= line < m.lines by LANES:
                move_any_square(&m, &e, line, column, direction, half)
    else:
        for line from 0 <= line < m.lines by LANES:
            for column from 0 <= column < m.length by LANES:
                move_any_square(&m, &e, line, column, direction, half)


cdef inline void move(Move m, Epilogue e, bint transposed, Direction direction, bint half) noexcept nogil:
    if direction != INWARD:
        m.step = 1
    if transposed:
        move_transposed(m, e, direction, half)
    elif m.step == 2:
        move_evens(m, half)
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
