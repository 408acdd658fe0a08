# A pass: the gather along one axis, from one view to another. A fused pass also gathers along the axis before, whose
# places are its rows. Any other pass has one row, of one tap.
from common.image cimport NPY_UBYTE, is_integer, narrow_row, stored_size, widen_row
from common.loops cimport Loop, Offsets, start_nest, step_nest
from common.move cimport move_in, move_out_plain, plain_move
from common.storage cimport NATIVE, Storage, element, is_float16, load, load_one, store, store_one
from common.vector cimport (LANES, opaque_index, out_of_line, real, v_all, v_equal, v_fma, v_once,
                            v_permute, v_select, v_sum, vec)
from common.view cimport DIMS, View, add_loops, count_of, find_loops, shifted
from gather.integers cimport load_integers, store_integers
from gather.table cimport ACROSS, ALONG, BESIDE, WITHIN, TapTable, Term, Walk
from gather.taps cimport Taps

cdef enum:
    UNROLL = 4  # vectors that are summed side by side

cdef enum Stored:  # the types that a copy of the walks serves
    AS_REAL
    AS_FLOATS
    AS_INTEGERS  # or `real`

cdef struct LineSet:  # a line is (rows, axis, run), and its runs are contiguous
    const char* source
    char* target
    Py_ssize_t count, source_stride, target_stride  # from line to line
    Py_ssize_t source_pitch, target_pitch  # along the axis
    Py_ssize_t source_row_pitch, target_row_pitch
    Py_ssize_t run
    Storage source_storage, target_storage
    Stored stored  # a constant
    bint skips_zeros  # a constant: whether the walks BESIDE and WITHIN look for weights of 0

cdef struct Weighing:  # the taps of one target along one axis
    const real* weights
    Py_ssize_t step


cdef inline vec read(const LineSet* lines, Py_ssize_t at, Py_ssize_t count) noexcept nogil:
    if lines.stored == AS_INTEGERS and is_integer(lines.source_storage):
        return load_integers(lines.source, at, count, lines.source_storage)
    return load(lines.source, at, count, lines.source_storage if lines.stored == AS_FLOATS else NATIVE)


cdef inline real read_one(const LineSet* lines, Py_ssize_t at) noexcept nogil:
    cdef real value
    if lines.stored == AS_INTEGERS and is_integer(lines.source_storage):
        widen_row(lines.source + at * stored_size(lines.source_storage), &value, 1, lines.source_storage)
        return value
    return load_one(lines.source, at, lines.source_storage if lines.stored == AS_FLOATS else NATIVE)


cdef inline void write(const LineSet* lines, Py_ssize_t at, vec v, Py_ssize_t count) noexcept nogil:
    if lines.stored == AS_INTEGERS and is_integer(lines.target_storage):
        store_integers(lines.target, at, v, count, lines.target_storage)
    else:
        store(lines.target, at, v, count, lines.target_storage if lines.stored == AS_FLOATS else NATIVE)


cdef inline void write_one(const LineSet* lines, Py_ssize_t at, real value) noexcept nogil:
    if lines.stored == AS_INTEGERS and is_integer(lines.target_storage):
        narrow_row(&value, lines.target + at * stored_size(lines.target_storage), 1, lines.target_storage)
    else:
        store_one(lines.target, at, value, lines.target_storage if lines.stored == AS_FLOATS else NATIVE)


cdef inline vec unless_idle(vec values, vec weights) noexcept nogil:
    """A lane whose weight is 0 is cleared before it is weighed, as it may hold NaN."""
    return v_select(v_equal(weights, v_all(0)), v_all(0), values)


cdef inline void sum_vectors(const LineSet* lines, Py_ssize_t source, Py_ssize_t target, Weighing down, Weighing across,
                             Py_ssize_t rows, Py_ssize_t taps, int vectors, Py_ssize_t lanes) noexcept nogil:
    cdef vec[UNROLL] sums
    cdef real weight
    cdef Py_ssize_t i, row, tap, at
    for i in range(vectors):
        sums[i] = v_all(-0.0 if rows and taps else 0.0)
    for row in range(rows):
        for tap in range(taps):
            weight = down.weights[row] * across.weights[tap]
            if lines.skips_zeros and weight == 0:
                continue
            at = source + row * down.step + tap * across.step
            for i in range(vectors):
                sums[i] = v_fma(read(lines, at + i * LANES, lanes), v_all(weight), sums[i])
    for i in range(vectors):
        write(lines, target + i * LANES, sums[i], lanes)


cdef inline void sum_run(const LineSet* lines, Py_ssize_t source, Py_ssize_t target, Weighing down, Weighing across,
                         Py_ssize_t rows, Py_ssize_t taps) noexcept nogil:
    cdef Py_ssize_t at = 0, last = lines.run - LANES
    if last < 0:
        sum_vectors(lines, source, target, down, across, rows, taps, 1, lines.run)
        return
    while at + UNROLL * LANES <= lines.run:
        sum_vectors(lines, source + at, target + at, down, across, rows, taps, UNROLL, LANES)
        at += UNROLL * LANES
    while at < lines.run:  # the last vector overlaps the one before it
        sum_vectors(lines, source + min(at, last), target + min(at, last), down, across, rows, taps, 1, LANES)
        at += LANES


cdef inline void sum_few(const LineSet* lines, Py_ssize_t source, Py_ssize_t target, Weighing down, Weighing across,
                         int rows, int taps) noexcept nogil:
    """Copies of the weights can stay in registers, as no store to the target could change them.

    With AVX2 that is 1.3 times as fast for doubling an image with channels last.
    """
    cdef real[UNROLL] row_weights, weights
    cdef int i
    for i in range(rows):
        row_weights[i] = down.weights[i]
    for i in range(taps):
        weights[i] = across.weights[i]
    down.weights, across.weights = row_weights, weights
    sum_run(lines, source, target, down, across, rows, taps)


cdef inline void sum_row(const LineSet* lines, const TapTable* table, Py_ssize_t row_source, Py_ssize_t target,
                         Weighing down, Py_ssize_t rows, bint native) noexcept nogil:
    cdef Weighing across = Weighing(weights=table.weights, step=table.tap_step * lines.source_pitch)
    cdef Py_ssize_t i, source, taps
    for i in range(count_of(table.targets)):
        source = row_source + table.taps[i].first * lines.source_pitch
        taps = table.taps[i].count
        if native and rows == 1 and taps == 1:
            sum_few(lines, source, target, down, across, 1, 1)
        elif native and rows == 1 and taps == 2:
            sum_few(lines, source, target, down, across, 1, 2)
        elif native and rows == 1 and taps == 3:
            sum_few(lines, source, target, down, across, 1, 3)
        elif native and rows == 1 and taps == 4:
            sum_few(lines, source, target, down, across, 1, 4)
        elif native and rows == 2 and taps == 1:
            sum_few(lines, source, target, down, across, 2, 1)
        elif native and rows == 2 and taps == 2:
            sum_few(lines, source, target, down, across, 2, 2)
        else:
            sum_run(lines, source, target, down, across, rows, taps)
        across.weights += table.piece
        target += lines.target_pitch


cdef inline void walk_beside(LineSet lines, TapTable rows, TapTable table) noexcept nogil:
    cdef Py_ssize_t line, row
    cdef bint native = lines.stored == AS_REAL
    cdef Weighing down
    for line in range(lines.count):
        for row in range(count_of(rows.targets)):
            down = Weighing(weights=rows.weights + row * rows.piece, step=rows.tap_step * lines.source_row_pitch)
            sum_row(&lines, &table, line * lines.source_stride + rows.taps[row].first * lines.source_row_pitch,
                    line * lines.target_stride + row * lines.target_row_pitch, down, rows.taps[row].count, native)


cdef inline void sum_terms(const LineSet* lines, const Term* term, Py_ssize_t line, int count, Py_ssize_t length,
                           Py_ssize_t loaded, bint has_one_source) noexcept nogil:
    """`count` lines at once, of `length` targets."""
    cdef Py_ssize_t i, at, start, stored = min(length, <Py_ssize_t>LANES)
    cdef vec[UNROLL] sums
    cdef vec values
    for start from 0 <= start < length by LANES:
        for i in range(count):
            sums[i] = v_all(-0.0)
        while True:
            for i in range(count):
                at = (line + i) * lines.source_stride + term.at
                if has_one_source:
                    values = v_all(read_one(lines, at))
                else:
                    values = v_once(read(lines, at, loaded))  # or AMD permutes it slowly
                    values = v_permute(values, term.order)
                sums[i] = v_fma(unless_idle(values, term.weights), term.weights, sums[i])
            term += 1
            if (term - 1).is_last:
                break
        for i in range(count):
            write(lines, (line + i) * lines.target_stride + min(start, length - stored), sums[i], stored)


cdef inline void walk_along(LineSet lines, const TapTable* table) noexcept nogil:
    cdef Py_ssize_t line, whole = lines.count // UNROLL * UNROLL
    cdef Py_ssize_t length = table.target_length, loaded = min(table.source_length, <Py_ssize_t>LANES)
    for line from 0 <= line < whole by UNROLL:
        if loaded == LANES and length >= LANES:
            sum_terms(&lines, table.terms, line, UNROLL, length, LANES, False)
        elif loaded == 1 and length >= LANES and lines.stored != AS_INTEGERS:
            # 1.3 times as fast for the gradient of a global average
            sum_terms(&lines, table.terms, line, UNROLL, length, 1, True)
        else:
            sum_terms(&lines, table.terms, line, UNROLL, length, loaded, False)
    for line in range(whole, lines.count):
        sum_terms(&lines, table.terms, line, 1, length, loaded, False)


cdef inline void walk_within(LineSet lines, const TapTable* table) noexcept nogil:
    cdef Py_ssize_t line, i, tap, source
    cdef Taps taps
    cdef vec total, values, weights
    for line in range(lines.count):
        for i in range(count_of(table.targets)):
            taps = table.taps[i]
            total = v_all(0)
            source = line * lines.source_stride + taps.first
            for tap from 0 <= tap < taps.count by LANES:
                weights = load(table.weights, i * table.piece + tap, taps.count - tap, NATIVE)
                values = read(&lines, source + tap, taps.count - tap)
                total = v_fma(unless_idle(values, weights) if lines.skips_zeros else values, weights, total)
            write_one(&lines, line * lines.target_stride + i, v_sum(total))


cdef inline void walk_singly(LineSet lines, TapTable table) noexcept nogil:
    cdef Py_ssize_t line, channel, i, tap, source
    cdef real total, weight
    for line in range(lines.count):
        for channel in range(lines.run):
            for i in range(count_of(table.targets)):
                source = line * lines.source_stride + table.taps[i].first * lines.run + channel
                total = -0.0 if table.taps[i].count else 0.0
                for tap in range(table.taps[i].count):
                    weight = table.weights[i * table.piece + tap]
                    if weight != 0:
                        total += weight * read_one(&lines, source)
                    source = opaque_index(source + table.tap_step * lines.run)  # too few taps to vectorise
                write_one(&lines, line * lines.target_stride + i * lines.run + channel, total)


cdef inline void walk_lines(LineSet lines, const TapTable* rows, const TapTable* table, Walk walk,
                            Stored stored) noexcept nogil:
    lines.stored, lines.skips_zeros = stored, False
    if walk == BESIDE:
        walk_beside(lines, rows[0], table[0])
    elif walk == ALONG:
        walk_along(lines, table)
    elif walk == WITHIN:
        walk_within(lines, table)
    else:
        walk_singly(lines, table[0])


cdef inline void walk_photo(LineSet lines, const TapTable* rows, const TapTable* table) noexcept nogil:
    """From uint8 to `real`. With those as constants, shrinking a photo is about twice as fast."""
    lines.stored, lines.skips_zeros = AS_INTEGERS, False
    lines.source_storage, lines.target_storage = NPY_UBYTE, NATIVE
    walk_beside(lines, rows[0], table[0])


cdef inline void walk_over_zeros(LineSet lines, const TapTable* rows, const TapTable* table, Walk walk) noexcept nogil:
    """Few tables have a weight of 0, and looking for one would cost the others up to a fifth of their speed."""
    lines.stored, lines.skips_zeros = AS_FLOATS, True
    if walk == BESIDE:
        walk_beside(lines, rows[0], table[0])
    else:
        walk_within(lines, table)


cdef inline out_of_line gather_lines(const LineSet* lines, const TapTable* rows, const TapTable* table,
                                     Walk walk) noexcept nogil:
    cdef bint is_photo = is_integer(lines.source_storage) and lines.source_storage == NPY_UBYTE  # never in float64
    if is_photo and lines.target_storage == NATIVE and walk == BESIDE:
        walk_photo(lines[0], rows, table)
    elif is_integer(lines.source_storage) or is_integer(lines.target_storage):  # which hold no NaN
        walk_lines(lines[0], rows, table, walk, AS_INTEGERS)
    elif (rows.has_zeros or table.has_zeros) and (walk == BESIDE or walk == WITHIN):
        walk_over_zeros(lines[0], rows, table, walk)
    elif is_float16(lines.source_storage) or is_float16(lines.target_storage):
        walk_lines(lines[0], rows, table, walk, AS_FLOATS)
    else:
        walk_lines(lines[0], rows, table, walk, AS_REAL)


cdef inline out_of_line walk_across(const LineSet* lines, const TapTable* rows, const TapTable* table) noexcept nogil:
    """Transposed, LANES lines are one whose runs are whole vectors. It assumes floats, and one row."""
    cdef Py_ssize_t line, count, run = lines.run * LANES
    cdef Py_ssize_t sources = count_of(table.reach) * lines.run, targets = count_of(table.targets) * lines.run
    cdef char* start
    cdef LineSet transposed = LineSet(
        source=<const char*>table.columns, target=<char*>table.sums, count=1, source_stride=0, target_stride=0,
        source_pitch=run, target_pitch=run, source_row_pitch=0, target_row_pitch=0, run=run, source_storage=NATIVE,
        target_storage=NATIVE, stored=AS_REAL, skips_zeros=False)
    for line from 0 <= line < lines.count by LANES:
        count = min(lines.count - line, <Py_ssize_t>LANES)
        start = element(lines.source, line * lines.source_stride, lines.source_storage)
        move_in(plain_move(start, lines.source_stride, table.columns, LANES, sources, count), True,
                lines.source_storage)
        gather_lines(&transposed, rows, table, BESIDE)
        start = element(lines.target, line * lines.target_stride, lines.target_storage)
        move_out_plain(plain_move(table.sums, LANES, start, lines.target_stride, count, targets), True,
                       lines.target_storage)


cdef inline out_of_line run_pass(const View* source, const View* target, int along, bint fused, const TapTable* rows,
                                 const TapTable* table, Walk walk) noexcept nogil:
    """The other dimensions become a contiguous run, a loop over lines, and as few more loops as their strides allow."""
    cdef Loop[DIMS] loops
    cdef Py_ssize_t[DIMS] counters
    cdef int first_gathered = along - 1 if fused else along
    cdef int depth = find_loops(loops, source, target, along + 1, DIMS)
    depth = 1 + add_loops(loops + 1, depth - 1, source, target, 0, first_gathered)  # these never join the run
    cdef LineSet lines = LineSet(
        source=NULL, target=NULL, count=loops[1].count, source_stride=loops[1].source, target_stride=loops[1].target,
        source_pitch=source.strides[along], target_pitch=target.strides[along],
        source_row_pitch=source.strides[along - 1], target_row_pitch=target.strides[along - 1], run=loops[0].count,
        source_storage=source.data.storage, target_storage=target.data.storage, stored=AS_REAL, skips_zeros=False)
    cdef Offsets at = start_nest(counters, depth - 2)
    while True:
        lines.source = shifted(source.data, at.source).values
        lines.target = shifted(target.data, at.target).values
        if walk == ACROSS:
            walk_across(&lines, rows, table)
        else:
            gather_lines(&lines, rows, table, walk)
        if not step_nest(loops + 2, counters, depth - 2, &at):
            return
