# A pass: the gather along one axis, from one box to another. It may take the axis before it too, which it calls the
# rows. If it does not, it has one row, of one tap.
from common.storage cimport NATIVE, Storage, element, is_float16, load, load_one, store, store_one
from common.vector cimport (LANES, ivec, opaque_index, out_of_line, real, v_all, v_fma, v_greater, v_once, v_permute,
                            v_select, v_sum, vec)
from gather.table cimport ALONG, BESIDE, WITHIN, Table, Term, Walk, count_of
from gather.taps cimport Taps
from gather.view cimport CHANNELS, View

cdef enum:
    UNROLL = 4  # vectors that are summed side by side

cdef struct Lines:  # a line is (rows, axis, run), and its runs are contiguous
    const char* source
    char* target
    Py_ssize_t count, source_stride, target_stride  # from line to line
    Py_ssize_t source_pitch, target_pitch  # along the axis
    Py_ssize_t source_row_pitch, target_row_pitch
    Py_ssize_t run
    Storage source_storage, target_storage

cdef struct Weighing:  # the taps of one target along one axis
    const real* weights
    Py_ssize_t step


cdef inline void sum_vectors(const Lines* lines, Py_ssize_t source, Py_ssize_t target, Weighing down, Weighing across,
                             Py_ssize_t rows, Py_ssize_t taps, int vectors, Py_ssize_t lanes) noexcept nogil:
    cdef vec[UNROLL] sums
    cdef vec weight
    cdef Py_ssize_t i, row, tap, at
    for i in range(vectors):
        sums[i] = v_all(-0.0 if rows and taps else 0.0)
    for row in range(rows):
        for tap in range(taps):
            weight, at = v_all(down.weights[row] * across.weights[tap]), source + row * down.step + tap * across.step
            for i in range(vectors):
                sums[i] = v_fma(load(lines.source, at + i * LANES, lanes, lines.source_storage), weight, sums[i])
    for i in range(vectors):
        store(lines.target, target + i * LANES, sums[i], lanes, lines.target_storage)


cdef inline void sum_run(const Lines* lines, Py_ssize_t source, Py_ssize_t target, Weighing down, Weighing across,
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


cdef inline void sum_few(const Lines* lines, Py_ssize_t source, Py_ssize_t target, Weighing down, Weighing across,
                         int rows, int taps) noexcept nogil:
    """Copies of the weights can stay in registers, as no store to the target could change them."""
    cdef real[UNROLL] row_weights, weights
    cdef int i
    for i in range(rows):
        row_weights[i] = down.weights[i]
    for i in range(taps):
        weights[i] = across.weights[i]
    down.weights, across.weights = row_weights, weights
    sum_run(lines, source, target, down, across, rows, taps)


cdef inline void sum_row(const Lines* lines, const Table* table, Py_ssize_t row_source, Py_ssize_t target,
                         Weighing down, Py_ssize_t rows, bint native) noexcept nogil:
    cdef Weighing across = Weighing(weights=table.weights, step=table.tap_step * lines.source_pitch)
    cdef Py_ssize_t i, source, taps
    for i in range(count_of(table.targets)):
        source, taps = row_source + table.taps[i].first * lines.source_pitch, table.taps[i].count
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


cdef inline void walk_beside(Lines lines, Table rows, Table table, bint native) noexcept nogil:
    cdef Py_ssize_t line, row
    cdef Weighing down
    for line in range(lines.count):
        for row in range(count_of(rows.targets)):
            down = Weighing(weights=rows.weights + row * rows.piece, step=rows.tap_step * lines.source_row_pitch)
            sum_row(&lines, &table, line * lines.source_stride + rows.taps[row].first * lines.source_row_pitch,
                    line * lines.target_stride + row * lines.target_row_pitch, down, rows.taps[row].count, native)


cdef inline void sum_terms(const Lines* lines, const Term* term, Py_ssize_t line, int count, Py_ssize_t length,
                           Py_ssize_t loaded, bint has_one_source) noexcept nogil:
    """`count` lines at once, of `length` targets. An idle lane is cleared before it is weighed, as it may hold NaN."""
    cdef Py_ssize_t i, at, start, stored = min(length, <Py_ssize_t>LANES)
    cdef vec[UNROLL] sums
    cdef vec values
    cdef ivec used
    for start from 0 <= start < length by LANES:
        for i in range(count):
            sums[i] = v_all(-0.0)
        while True:
            used = v_greater(term.weights, v_all(0))
            for i in range(count):
                at = (line + i) * lines.source_stride + term.at
                if has_one_source:
                    values = v_all(load_one(lines.source, at, lines.source_storage))
                else:
                    values = v_once(load(lines.source, at, loaded, lines.source_storage))  # or AMD permutes it slowly
                    values = v_permute(values, term.order)
                sums[i] = v_fma(v_select(used, values, v_all(0)), term.weights, sums[i])
            term += 1
            if (term - 1).is_last:
                break
        for i in range(count):
            store(lines.target, (line + i) * lines.target_stride + min(start, length - stored), sums[i], stored,
                  lines.target_storage)


cdef inline void walk_along(Lines lines, const Table* table) noexcept nogil:
    cdef Py_ssize_t line, whole = lines.count // UNROLL * UNROLL
    cdef Py_ssize_t length = table.target_length, loaded = min(table.source_length, <Py_ssize_t>LANES)
    for line from 0 <= line < whole by UNROLL:
        if loaded == LANES and length >= LANES:
            sum_terms(&lines, table.terms, line, UNROLL, length, LANES, False)
        elif loaded == 1 and length >= LANES:
            sum_terms(&lines, table.terms, line, UNROLL, length, 1, True)
        else:
            sum_terms(&lines, table.terms, line, UNROLL, length, loaded, False)
    for line in range(whole, lines.count):
        sum_terms(&lines, table.terms, line, 1, length, loaded, False)


cdef inline void walk_within(Lines lines, const Table* table) noexcept nogil:
    cdef Py_ssize_t line, i, tap, source
    cdef Taps taps
    cdef vec total
    for line in range(lines.count):
        for i in range(count_of(table.targets)):
            taps, total = table.taps[i], v_all(0)
            source = line * lines.source_stride + taps.first
            for tap from 0 <= tap < taps.count by LANES:
                total = v_fma(load(lines.source, source + tap, taps.count - tap, lines.source_storage),
                              load(table.weights, i * table.piece + tap, taps.count - tap, NATIVE), total)
            store_one(lines.target, line * lines.target_stride + i, v_sum(total), lines.target_storage)


cdef inline void walk_singly(Lines lines, Table table) noexcept nogil:
    cdef Py_ssize_t line, channel, i, tap, source
    cdef real total
    for line in range(lines.count):
        for channel in range(lines.run):
            for i in range(count_of(table.targets)):
                source = line * lines.source_stride + table.taps[i].first * lines.run + channel
                total = -0.0 if table.taps[i].count else 0.0
                for tap in range(table.taps[i].count):
                    total += table.weights[i * table.piece + tap] * load_one(lines.source, source, lines.source_storage)
                    source = opaque_index(source + table.tap_step * lines.run)  # too few taps to vectorise
                store_one(lines.target, line * lines.target_stride + i * lines.run + channel, total,
                          lines.target_storage)


cdef inline void walk_lines(Lines lines, const Table* rows, const Table* table, Walk walk, bint native) noexcept nogil:
    if native:
        lines.source_storage = lines.target_storage = NATIVE
    if walk == BESIDE:
        walk_beside(lines, rows[0], table[0], native)
    elif walk == ALONG:
        walk_along(lines, table)
    elif walk == WITHIN:
        walk_within(lines, table)
    else:
        walk_singly(lines, table[0])


cdef inline out_of_line gather_lines(const Lines* lines, const Table* rows, const Table* table,
                                     Walk walk) noexcept nogil:
    if is_float16(lines.source_storage) or is_float16(lines.target_storage):
        walk_lines(lines[0], rows, table, walk, False)
    else:
        walk_lines(lines[0], rows, table, walk, True)


cdef inline out_of_line run_pass(const View* source, const View* target, Py_ssize_t along, bint with_rows,
                                 const Table* rows, const Table* table, Walk walk) noexcept nogil:
    """Merges the other dimensions into a run and as few loops as their strides allow."""
    cdef Py_ssize_t[3] counts = [1, 1, 1], source_strides = [0, 0, 0], target_strides = [0, 0, 0]
    cdef Py_ssize_t i, j, dim, loop = 0, first = CHANNELS, run = target.shape[CHANNELS]
    while first - 1 > along and source.strides[first - 1] == run and target.strides[first - 1] == run:
        first -= 1
        run *= target.shape[first]
    for dim in range(first - 1, -1, -1):
        if along - with_rows <= dim <= along or target.shape[dim] == 1:
            continue
        if counts[loop] > 1 and (source.strides[dim] != counts[loop] * source_strides[loop]
                                 or target.strides[dim] != counts[loop] * target_strides[loop]):
            loop += 1
        if counts[loop] == 1:
            source_strides[loop], target_strides[loop] = source.strides[dim], target.strides[dim]
        counts[loop] *= target.shape[dim]
    cdef Lines lines = Lines(source=NULL, target=NULL, count=counts[0], source_stride=source_strides[0],
                             target_stride=target_strides[0], source_pitch=source.strides[along],
                             target_pitch=target.strides[along], source_row_pitch=source.strides[along - 1],
                             target_row_pitch=target.strides[along - 1], run=run, source_storage=source.storage,
                             target_storage=target.storage)
    for i in range(counts[2]):
        for j in range(counts[1]):
            lines.source = element(source.data, i * source_strides[2] + j * source_strides[1], source.storage)
            lines.target = element(target.data, i * target_strides[2] + j * target_strides[1], target.storage)
            gather_lines(&lines, rows, table, walk)
