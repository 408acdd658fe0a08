# A pass: the gather along one axis, from one box to another. Nothing outside either box is touched.
from common.storage cimport NATIVE, Storage, element, is_float16, load, store, store_one
from common.vector cimport (LANES, ivec, out_of_line, real, v_all, v_fma, v_greater, v_permute, v_select, v_sum, vec)
from gather.table cimport ALONG, BESIDE, Table, Term, Walk
from gather.taps cimport Taps
from gather.view cimport CHANNELS, View

cdef enum:
    UNROLL = 4  # vectors that are summed side by side

cdef struct Lines:  # a line is (axis, run), and its runs are contiguous
    const char* source
    char* target
    Py_ssize_t count, source_stride, target_stride  # from line to line
    Py_ssize_t source_pitch, target_pitch  # along the axis
    Py_ssize_t run
    Storage source_storage, target_storage


cdef inline void sum_vectors(const Lines* lines, Py_ssize_t source, Py_ssize_t target, const real* weights,
                             Py_ssize_t taps, Py_ssize_t step, int vectors, Py_ssize_t lanes) noexcept nogil:
    cdef vec[UNROLL] sums
    cdef Py_ssize_t i, tap
    for i in range(vectors):
        sums[i] = v_all(0)
        if taps:
            sums[i] = load(lines.source, source + i * LANES, lanes, lines.source_storage) * v_all(weights[0])
    for tap in range(1, taps):
        for i in range(vectors):
            sums[i] = v_fma(load(lines.source, source + tap * step + i * LANES, lanes, lines.source_storage),
                            v_all(weights[tap]), sums[i])
    for i in range(vectors):
        store(lines.target, target + i * LANES, sums[i], lanes, lines.target_storage)


cdef inline void sum_run(const Lines* lines, Py_ssize_t source, Py_ssize_t target, const real* weights, Py_ssize_t taps,
                         Py_ssize_t step) noexcept nogil:
    cdef Py_ssize_t at = 0, last = lines.run - LANES
    if last < 0:
        sum_vectors(lines, source, target, weights, taps, step, 1, lines.run)
        return
    while at + UNROLL * LANES <= lines.run:
        sum_vectors(lines, source + at, target + at, weights, taps, step, UNROLL, LANES)
        at += UNROLL * LANES
    while at < lines.run:  # the last vector overlaps the one before it
        sum_vectors(lines, source + min(at, last), target + min(at, last), weights, taps, step, 1, LANES)
        at += LANES


cdef inline void walk_beside(Lines lines, Table table) noexcept nogil:
    cdef Py_ssize_t line, i, source, target, step = table.tap_step * lines.source_pitch
    cdef const real* weights
    cdef Taps taps
    for line in range(lines.count):
        for i in range(table.targets.stop - table.targets.start):
            taps, weights = table.taps[i], table.weights + i * table.piece
            source = line * lines.source_stride + taps.first * lines.source_pitch
            target = line * lines.target_stride + i * lines.target_pitch
            if taps.count == 1:
                sum_run(&lines, source, target, weights, 1, step)
            elif taps.count == 2:
                sum_run(&lines, source, target, weights, 2, step)
            else:
                sum_run(&lines, source, target, weights, taps.count, step)


cdef inline void sum_terms(const Lines* lines, const Term* term, Py_ssize_t line, int count, Py_ssize_t length,
                           Py_ssize_t loaded) noexcept nogil:
    """`count` lines at once, of `length` targets. An idle lane is cleared before it is weighed, as it may hold NaN."""
    cdef Py_ssize_t i, start, stored = min(length, <Py_ssize_t>LANES)
    cdef vec[UNROLL] sums
    cdef vec values
    cdef ivec used
    for start from 0 <= start < length by LANES:
        for i in range(count):
            sums[i] = v_all(-0.0)
        while True:
            used = v_greater(term.weights, v_all(0))
            for i in range(count):
                values = load(lines.source, (line + i) * lines.source_stride + term.at, loaded, lines.source_storage)
                sums[i] = v_fma(v_select(used, v_permute(values, term.order), v_all(0)), term.weights, sums[i])
            term += 1
            if (term - 1).is_last:
                break
        for i in range(count):
            store(lines.target, (line + i) * lines.target_stride + min(start, length - stored), sums[i], stored,
                  lines.target_storage)


cdef inline void walk_along(Lines lines, const Table* table) noexcept nogil:
    cdef Py_ssize_t line, whole = lines.count // UNROLL * UNROLL
    cdef Py_ssize_t length = (table.targets.stop - table.targets.start) * lines.run
    cdef Py_ssize_t loaded = min((table.reach.stop - table.reach.start) * lines.run, <Py_ssize_t>LANES)
    for line from 0 <= line < whole by UNROLL:
        if loaded == LANES and length >= LANES:
            sum_terms(&lines, table.terms, line, UNROLL, length, LANES)
        else:
            sum_terms(&lines, table.terms, line, UNROLL, length, loaded)
    for line in range(whole, lines.count):
        sum_terms(&lines, table.terms, line, 1, length, loaded)


cdef inline void walk_within(Lines lines, const Table* table) noexcept nogil:
    cdef Py_ssize_t line, i, tap, source
    cdef Taps taps
    cdef vec total
    for line in range(lines.count):
        for i in range(table.targets.stop - table.targets.start):
            taps, total = table.taps[i], v_all(0)
            source = line * lines.source_stride + taps.first
            for tap from 0 <= tap < taps.count by LANES:
                total = v_fma(load(lines.source, source + tap, taps.count - tap, lines.source_storage),
                              load(table.weights, i * table.piece + tap, taps.count - tap, NATIVE), total)
            store_one(lines.target, line * lines.target_stride + i, v_sum(total), lines.target_storage)


cdef inline void walk_lines(Lines lines, const Table* table, Walk walk, bint native) noexcept nogil:
    if native:
        lines.source_storage = lines.target_storage = NATIVE
    if walk == BESIDE:
        walk_beside(lines, table[0])
    elif walk == ALONG:
        walk_along(lines, table)
    else:
        walk_within(lines, table)


cdef inline out_of_line gather_lines(const Lines* lines, const Table* table, Walk walk) noexcept nogil:
    if is_float16(lines.source_storage) or is_float16(lines.target_storage):
        walk_lines(lines[0], table, walk, False)
    else:
        walk_lines(lines[0], table, walk, True)


cdef inline out_of_line run_pass(const View* source, const View* target, Py_ssize_t along, const Table* table,
                                 Walk walk) noexcept nogil:
    """Merges the dimensions other than `along` into a run and as few loops as their strides allow."""
    cdef Py_ssize_t[3] counts = [1, 1, 1], source_strides = [0, 0, 0], target_strides = [0, 0, 0]
    cdef Py_ssize_t i, j, dim, loop = 0, first = CHANNELS, run = target.shape[CHANNELS]
    while first - 1 > along and source.strides[first - 1] == run and target.strides[first - 1] == run:
        first -= 1
        run *= target.shape[first]
    for dim in range(first - 1, -1, -1):
        if dim == along or target.shape[dim] == 1:
            continue
        if counts[loop] > 1 and (source.strides[dim] != counts[loop] * source_strides[loop]
                                 or target.strides[dim] != counts[loop] * target_strides[loop]):
            loop += 1
        if counts[loop] == 1:
            source_strides[loop], target_strides[loop] = source.strides[dim], target.strides[dim]
        counts[loop] *= target.shape[dim]
    cdef Lines lines = Lines(source=NULL, target=NULL, count=counts[0], source_stride=source_strides[0],
                             target_stride=target_strides[0], source_pitch=source.strides[along],
                             target_pitch=target.strides[along], run=run, source_storage=source.storage,
                             target_storage=target.storage)
    for i in range(counts[2]):
        for j in range(counts[1]):
            lines.source = element(source.data, i * source_strides[2] + j * source_strides[1], source.storage)
            lines.target = element(target.data, i * target_strides[2] + j * target_strides[1], target.storage)
            gather_lines(&lines, table, walk)
