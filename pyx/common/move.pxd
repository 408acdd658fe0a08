# Copies between users' arrays and scratch. On the way in they widen and gather; on the way out they apply the
# epilogue. Either way they can transpose. Writes to scratch are whole vectors, so they spill past a line's end:
# fill scratch in ascending order, and leave a vector to spare.
from libc.math cimport INFINITY
from libc.string cimport memset

from common.activation cimport IDENTITY, Activation, floor_of, floored, is_floor
from common.epilogue cimport Finishing, activate_in_place, finish
from common.integers cimport ceil_div, round_up
from common.storage cimport (NATIVE, Storage, element, for_storage, is_float16, itemsize, load, load_one, store,
                             store_one)
from common.vector cimport (CACHE_LINE, LANES, likely, opaque_index, out_of_line, prefetch, prefetch_far, real,
                            transpose, transpose_fours, v_all, v_evens, v_fma, v_four, v_load, v_spread, v_store, vec)

cdef enum:
    SHORT_LINE_BYTES = 512
    PIXELS_AHEAD_BYTES = 1024
    FEW_CHANNELS = 4  # as in a photo. A square would be mostly empty, so they are transposed four at a time.

cdef struct Move:
    const void* source
    Py_ssize_t source_stride, step  # from line to line, and along one
    void* target
    Py_ssize_t target_stride, lines, length  # lines and length are the target's

cdef struct Epilogue:  # activation(sum * scale + bias + residual)
    const real* scale  # by channel, in whole vectors
    const real* bias
    const void* residual  # laid out as the target, or NULL
    Activation activation
    real floor
    real* spare  # unless the activation is a floor, room for one move's values

cdef enum Direction:
    INWARD
    OUTWARD_PLAIN  # with no epilogue, so that any bits stay as they are
    OUTWARD_CHANNELS_LAST
    OUTWARD_CHANNELS_FIRST


cdef inline Move plain_move(const void* source, Py_ssize_t source_stride, void* target, Py_ssize_t target_stride,
                            Py_ssize_t lines, Py_ssize_t length) noexcept nogil:
    return Move(source=source, source_stride=source_stride, step=1, target=target, target_stride=target_stride,
                lines=lines, length=length)


cdef inline vec take_evens(const void* source, Py_ssize_t at, Py_ssize_t count, Storage storage) noexcept nogil:
    return v_evens(load(source, at, 2 * count - 1, storage),
                   load(source, at + LANES, 2 * count - 1 - LANES, storage) if 2 * count > LANES else v_all(0))


cdef inline out_of_line gather(const void* source, Py_ssize_t at, Py_ssize_t step, Py_ssize_t count, real* values,
                               Storage storage) noexcept nogil:
    cdef Py_ssize_t i
    if step <= 2:
        v_store(values, load(source, at, count, storage) if step == 1 else take_evens(source, at, count, storage))
        return
    v_store(values, v_all(0))
    for i in range(count):
        values[i] = load_one(source, at + i * step, storage)


cdef inline vec take(const Move* m, Py_ssize_t at, Py_ssize_t count, Direction direction,
                     Storage storage) noexcept nogil:
    cdef real[LANES] values
    if direction != INWARD:
        return v_load(<const real*>m.source + at)
    if likely(m.step == 1 and (count == LANES or not is_float16(storage))):
        return load(m.source, at, count, storage)
    if m.step == 2 and count == LANES:
        return take_evens(m.source, at, LANES, storage)
    gather(m.source, at, m.step, count, values, storage)
    return v_load(values)


cdef inline void put_finished(void* y, Py_ssize_t at, vec v, Py_ssize_t count, const Epilogue* e,
                              Storage storage) noexcept nogil:
    if e.residual:
        v = v + load(e.residual, at, count, storage)
    store(y, at, floored(v, e.floor), count, storage)


cdef inline void put(const Move* m, const Epilogue* e, Py_ssize_t at, Py_ssize_t line, Py_ssize_t column, vec v,
                     Py_ssize_t count, Direction direction, Storage storage) noexcept nogil:
    if direction == INWARD:
        v_store(<real*>m.target + at, v)
    elif direction == OUTWARD_PLAIN:
        store(m.target, at, v, count, storage)
    elif direction == OUTWARD_CHANNELS_LAST:
        put_finished(m.target, at, v_fma(v, v_load(e.scale + column), v_load(e.bias + column)), count, e, storage)
    else:
        put_finished(m.target, at, v_fma(v, v_all(e.scale[line]), v_all(e.bias[line])), count, e, storage)


cdef inline void move_piece(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column, Py_ssize_t count,
                            Direction direction, Storage storage) noexcept nogil:
    cdef vec v = take(m, line * m.source_stride + column * m.step, count, direction, storage)
    put(m, e, line * m.target_stride + column, line, column, v, count, direction, storage)


cdef inline void move_lines(Move m, Epilogue e, Direction direction, Storage storage) noexcept nogil:
    cdef Py_ssize_t line, column, whole = m.length // LANES * LANES
    for line in range(m.lines):
        for column from 0 <= column < whole by LANES:
            move_piece(&m, &e, line, column, LANES, direction, storage)
        if whole < m.length:
            move_piece(&m, &e, line, whole, m.length % LANES, direction, storage)


cdef inline void move_evens(Move m, Storage storage) noexcept nogil:
    cdef Py_ssize_t line, column, at, whole = (m.length - 1) // LANES * LANES
    cdef real* target = <real*>m.target
    for line in range(m.lines):
        at = line * m.source_stride
        for column from 0 <= column < whole by LANES:
            v_store(target + column, take_evens(m.source, at + 2 * column, LANES + 1, storage))
        v_store(target + whole, take_evens(m.source, at + 2 * whole, m.length - whole, storage))
        target += m.target_stride


cdef inline void move_square(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column, Py_ssize_t lines,
                             Py_ssize_t columns, Direction direction, Storage storage) noexcept nogil:
    cdef vec[LANES] square
    cdef Py_ssize_t i, at = column * m.source_stride + line * m.step
    for i in range(LANES):
        square[i] = take(m, at, lines, direction, storage) if likely(i < columns) else v_all(0)
        at = opaque_index(at + m.source_stride)
    transpose(square)
    at, line = line * m.target_stride + column, opaque_index(line)
    for i in range(LANES):
        if likely(i < lines):
            put(m, e, at, line + i, column, square[i], columns, direction, storage)
        at = opaque_index(at + m.target_stride)


cdef inline void move_any_square(const Move* m, const Epilogue* e, Py_ssize_t line, Py_ssize_t column,
                                 Direction direction, Storage storage) noexcept nogil:
    cdef Py_ssize_t lines = min(m.lines - line, <Py_ssize_t>LANES), columns = min(m.length - column, <Py_ssize_t>LANES)
    if lines == LANES and columns == LANES and m.step == 1:
        move_square(m, e, line, column, LANES, LANES, direction, storage)
    else:
        move_square(m, e, line, column, lines, columns, direction, storage)


cdef inline void fetch_following(const Move* m, Py_ssize_t column, Storage storage) noexcept nogil:
    """Ask for what follows each of a square's short source lines, as a core cannot follow so many streams itself."""
    cdef Py_ssize_t i, at, size = m.lines * m.step * itemsize(storage)
    if size > SHORT_LINE_BYTES or m.length < 2 * LANES or m.source_stride * itemsize(storage) <= CACHE_LINE:
        return
    if m.source_stride == m.lines:  # the lines follow each other, as one stream
        return
    for i in range(column, min(column + LANES, m.length)):
        for at from size <= at < 2 * size + CACHE_LINE by CACHE_LINE:
            prefetch_far(element(m.source, i * m.source_stride, storage) + at)


cdef inline Py_ssize_t pixels_in_vectors(Py_ssize_t pixels, Py_ssize_t channels, Py_ssize_t reach) noexcept nogil:
    """How many can be taken a vector at a time, if each touches `reach` elements and none may pass the last one."""
    if not 0 < channels <= FEW_CHANNELS <= LANES:
        return 0
    return max(pixels + 1 - ceil_div(reach, channels), 0) & -LANES


cdef inline void fetch_pixels(const void* pixels) noexcept nogil:
    """Ask for those some way ahead. Their small moves keep few misses in flight, so it gains 35%."""
    cdef int line
    for line in range(max(<int>(FEW_CHANNELS * sizeof(vec) // CACHE_LINE), 1)):
        prefetch(<const char*>pixels + PIXELS_AHEAD_BYTES + line * CACHE_LINE)


cdef inline void pixels_to_planes(const Move* m, Py_ssize_t pixels, Storage storage) noexcept nogil:
    """Inward, for few channels. The compiler drops the steps that lead only to the square's other lines."""
    cdef vec[LANES] square
    cdef Py_ssize_t i, pixel, at = 0
    for pixel from 0 <= pixel < pixels by LANES:
        fetch_pixels(element(m.source, at, storage))
        for i in range(LANES):
            square[i] = load(m.source, at, LANES, storage)
            at = opaque_index(at + m.source_stride)
        transpose(square)
        for i in range(min(<int>FEW_CHANNELS, <int>LANES)):
            if i < m.lines:
                v_store(<real*>m.target + i * m.target_stride + pixel, square[i])


cdef inline void planes_to_pixels(const Move* m, const Epilogue* e, Py_ssize_t pixels, Direction direction,
                                  Storage storage) noexcept nogil:
    """For few channels, and a dense target. Each pixel's store spills over the next."""
    cdef vec[FEW_CHANNELS] planes
    cdef Py_ssize_t i, pixel, at = 0
    for pixel from 0 <= pixel < pixels by LANES:
        for i in range(FEW_CHANNELS):
            planes[i] = load(m.source, min(i, m.length - 1) * m.source_stride + pixel, LANES,
                             storage if direction == INWARD else NATIVE)
            if direction == OUTWARD_CHANNELS_LAST:
                planes[i] = floored(v_fma(planes[i], v_all(e.scale[i]), v_all(e.bias[i])), e.floor)
        transpose_fours(planes)
        if direction != INWARD:
            fetch_pixels(element(m.target, at, storage))
        for i in range(LANES):
            store(m.target, at, v_four(planes[i % FEW_CHANNELS], i // FEW_CHANNELS), FEW_CHANNELS,
                  NATIVE if direction == INWARD else storage)
            at = opaque_index(at + m.length)


cdef inline void move_transposed(Move m, Epilogue e, Direction direction, Storage storage) noexcept nogil:
    """Go along the lines of the user's array. Inward, the last columns go first, as they spill over the first."""
    cdef Py_ssize_t line, column, first_line = 0, first_column = 0, last = (m.length - 1) // LANES * LANES
    cdef Py_ssize_t group, together = CACHE_LINE // sizeof(real)
    if direction != OUTWARD_CHANNELS_FIRST and m.target_stride == m.length and m.step == 1 and not e.residual:
        first_line = pixels_in_vectors(m.lines, m.length, FEW_CHANNELS)
        planes_to_pixels(&m, &e, first_line, direction, storage)
    if direction == INWARD:
        if m.step == 1 and m.source_stride >= m.lines:
            first_column = pixels_in_vectors(m.length, m.lines, LANES)
        for column from last >= column >= first_column by LANES:
            fetch_following(&m, column, storage)
            for line from first_line <= line < m.lines by LANES:
                move_any_square(&m, &e, line, column, direction, storage)
        pixels_to_planes(&m, first_column, storage)
    elif direction == OUTWARD_PLAIN:
        # Take enough lines together to use up each cache line of the source. With AVX2, that is 1.3 times as fast for
        # enlarging planes of 20x20.
        for group from first_line <= group < m.lines by together:
            for column from 0 <= column < m.length by LANES:
                for line from group <= line < min(group + together, m.lines) by LANES:
                    move_any_square(&m, &e, line, column, direction, storage)
    else:
        for line from first_line <= line < m.lines by LANES:
            for column from 0 <= column < m.length by LANES:
                move_any_square(&m, &e, line, column, direction, storage)


cdef inline void move(Move m, Epilogue e, bint transposed, Direction direction, Storage storage) noexcept nogil:
    if direction != INWARD:
        m.step = 1
    if transposed:
        move_transposed(m, e, direction, storage)
    elif m.step == 2:
        move_evens(m, storage)
    else:
        move_lines(m, e, direction, storage)


cdef inline out_of_line move_in(Move m, bint transposed, Storage storage) noexcept nogil:
    cdef Epilogue unused
    memset(&unused, 0, sizeof(unused))
    for_storage(storage, move, m, unused, transposed, INWARD)


cdef inline out_of_line move_out_plain(Move m, bint transposed, Storage storage) noexcept nogil:
    """The reverse of `move_in`. It reads whole vectors of scratch, and writes only the target's own elements."""
    cdef Epilogue unused
    memset(&unused, 0, sizeof(unused))
    for_storage(storage, move, m, unused, transposed, OUTWARD_PLAIN)


cdef inline out_of_line move_floored(Move m, const Epilogue* e, bint transposed, bint channels_last,
                                     Storage storage) noexcept nogil:
    if channels_last:
        for_storage(storage, move, m, e[0], transposed, OUTWARD_CHANNELS_LAST)
    else:
        for_storage(storage, move, m, e[0], transposed, OUTWARD_CHANNELS_FIRST)


cdef inline void move_out(Move m, const Epilogue* e, bint transposed, bint channels_last,
                          Storage storage) noexcept nogil:
    if is_floor(e.activation):
        move_floored(m, e, transposed, channels_last, storage)
        return
    cdef Finishing rest = Finishing(values=e.spare, values_stride=m.length, values_storage=NATIVE, residual=e.residual,
                                    y=m.target, y_stride=m.target_stride, lines=m.lines, length=m.length,
                                    storage=storage, activation=e.activation)
    cdef Epilogue affine = e[0]
    affine.residual = NULL
    m.target, m.target_stride = e.spare, m.length
    move_floored(m, &affine, transposed, channels_last, NATIVE)
    finish(rest)


cdef inline void add_spread(real* values, const void* array, Py_ssize_t step, Py_ssize_t count,
                            Storage storage) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        values[i] += load_one(array, i * step, storage)


cdef inline void store_spread(const real* values, void* array, Py_ssize_t step, Py_ssize_t count,
                              Storage storage) noexcept nogil:
    cdef Py_ssize_t i, done = 0
    while step == 2 and done + LANES // 2 < count:  # the elements between are written back as they were
        prefetch_far(element(array, 2 * done + 4 * count, storage))  # likely the next row that this phase has
        store(array, 2 * done, v_spread(v_load(values + done), load(array, 2 * done, LANES, storage)), LANES, storage)
        done += LANES // 2
    for i in range(done, count):
        store_one(array, i * step, values[i], storage)


cdef inline out_of_line spread_out(Move m, Py_ssize_t step, const Epilogue* e, bint transposed,
                                   Storage storage) noexcept nogil:
    """As `move_out` with channels first, to every `step`th element of the target's lines. It needs the spare room."""
    cdef Epilogue affine = e[0]
    cdef Move gathered = m
    cdef Py_ssize_t line, size = m.lines * m.length
    affine.residual, affine.floor = NULL, -INFINITY
    gathered.target, gathered.target_stride = e.spare, m.length
    move_floored(gathered, &affine, transposed, False, NATIVE)
    if e.residual:
        for line in range(m.lines):
            for_storage(storage, add_spread, e.spare + line * m.length,
                        element(e.residual, line * m.target_stride, storage), step, m.length)
    if e.activation.kind != IDENTITY:
        activate_in_place(e.spare, 0, 1, size, e.activation)
    for line in range(m.lines):
        for_storage(storage, store_spread, e.spare + line * m.length,
                    element(m.target, line * m.target_stride, storage), step, m.length)


cdef inline void fill_lines(real* target, Py_ssize_t stride, Py_ssize_t lines, Py_ssize_t length,
                            real value) noexcept nogil:
    cdef Py_ssize_t line, column
    for line in range(lines):
        for column from 0 <= column < length by LANES:
            v_store(target + line * stride + column, v_all(value))


cdef inline Py_ssize_t epilogue_size(Py_ssize_t channels, Py_ssize_t waiting_pixels) noexcept nogil:
    """The bytes of scratch for `prepare_epilogue`, with spare room for so many pixels that await their activation."""
    return (2 + waiting_pixels) * round_up(channels, LANES) * sizeof(real)


cdef inline Epilogue prepare_epilogue(real* scratch, const real* scale, const real* bias, Py_ssize_t first,
                                      Py_ssize_t channels, Activation activation) noexcept nogil:
    """The epilogue of a range of channels. It takes two lines of scratch, and the spare room follows them."""
    cdef Py_ssize_t at, length = round_up(channels, LANES)
    for at from 0 <= at < channels by LANES:
        v_store(scratch + at, load(scale, first + at, channels - at, NATIVE) if scale else v_all(1))
        v_store(scratch + length + at, load(bias, first + at, channels - at, NATIVE) if bias else v_all(0))
    return Epilogue(scale=scratch, bias=scratch + length, residual=NULL, activation=activation,
                    floor=floor_of(activation), spare=scratch + 2 * length)
