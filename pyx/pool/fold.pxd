# The loops over series of windows. To fold is to reduce each window's taps; a walk says what the lanes hold meanwhile.
#
# Wide rows go by whole vectors, and the last one overlaps the one before it. Narrow windows share a vector.
# It assumes that source and target do not overlap, and that `walk`, `how` and `storage` are constants.
from common.integers cimport ceil_div
from common.loops cimport Loop, continues
from common.storage cimport NATIVE, Storage
from common.vector cimport LANES, i_count, ivec, lane_int, out_of_line, real, v_bits, v_load
from pool.scan cimport mean_scale, scan_all
from pool.taps cimport (ARGMAX, MAX, MEAN, ONE_ELEMENT, UNROLL, Fold, Reduction, fold_alternate, fold_beside,
                        fold_packed, fold_short_each, fold_within, fold_within_each, nothing, write)
from pool.windows cimport Series

cdef enum Walk:  # what the lanes of a vector hold; the planner picks one of the first three
    BESIDE  # neighbouring elements, each of its own window
    SCAN  # the same, for windows that share most of their taps
    WITHIN  # neighbouring taps of one window, which has at least LANES
    NARROW  # as BESIDE, where there are fewer elements than lanes
    SINGLE  # the same, where there is one
    ALTERNATE  # every second element, each of its own window

cdef enum:
    SHORT_WINDOW = 16 * LANES  # below this many taps, reducing across the lanes is a large share of the work
    LEAST_PERMUTED_LANES = 8  # narrower vectors have no instruction for v_permute
    # Short windows are transposed if they have this many taps, and if so few of them start within a vector.
    LEAST_TRANSPOSED_TAPS = 4
    MOST_TRANSPOSED_IN_A_VECTOR = 2

cdef struct LanePacking:
    int windows  # how many narrow ones start within a vector
    ivec order  # of their lanes


cdef inline LanePacking find_packing(int width, Py_ssize_t spacing) noexcept nogil:
    cdef LanePacking packing
    cdef lane_int[LANES] order
    cdef int lane, window, gap = min(spacing, LANES) - width  # between one window's lanes and the next one's
    for lane in range(LANES):
        window = <int>((lane + <float>0.5) / width)  # vectors can divide floats, but not integers
        order[lane] = lane + window * gap
    packing.order = v_bits(v_load(<real*>order))
    packing.windows = (LANES - width) // <int>min(spacing, LANES) + 1
    return packing


cdef inline void fold_step(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t done, Py_ssize_t taps, Walk walk,
                           Reduction how, Storage storage) noexcept nogil:
    if walk == ALTERNATE:
        fold_alternate(fold, at + 2 * done, to + done, taps, how, storage)
    else:
        fold_beside(fold, at + done, to + done, taps, 1, LANES, how, storage)


cdef inline void fold_row(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, int vectors, Walk walk,
                          Reduction how, Storage storage) noexcept nogil:
    """The last vector overlaps the one before it."""
    cdef Py_ssize_t done = 0, last = fold.width - LANES
    # Taps may lie far apart, so use more of each: 1.2 times as fast for a global average of 7x7x512.
    if walk == BESIDE and vectors == UNROLL and fold.lines == 1:
        while done + 2 * UNROLL * LANES <= fold.width:
            fold_beside(fold, at + done, to + done, taps, 2 * UNROLL, LANES, how, storage)
            done += 2 * UNROLL * LANES
    if walk == BESIDE and vectors > 1:
        while done + vectors * LANES <= fold.width:
            fold_beside(fold, at + done, to + done, taps, vectors, LANES, how, storage)
            done += vectors * LANES
        if done == fold.width:
            return
    while done < last:
        fold_step(fold, at, to, done, taps, walk, how, storage)
        done += LANES
    fold_step(fold, at, to, last, taps, walk, how, storage)


cdef inline Py_ssize_t count_squared(const Fold* fold, Loop windows, LanePacking packing, Py_ssize_t taps, Walk walk,
                                     Reduction how) noexcept nogil:
    """How many of the first windows go through transpositions, LANES at a time."""
    if how >= ARGMAX:
        return 0
    if walk == WITHIN and windows.target == 1 and taps < SHORT_WINDOW:
        return windows.count  # 1.3 times as fast for a global average of 7x7 planes
    cdef bint is_short = LEAST_TRANSPOSED_TAPS <= taps < LANES and fold.lines == fold.tap_step == 1
    if walk == SINGLE and is_short and 0 < packing.windows <= MOST_TRANSPOSED_IN_A_VECTOR:
        # 3 times as fast for blocks of 5 or 10 samples of a signal. Vectors from the last windows would reach too far.
        return windows.count - ceil_div(LANES - taps, windows.source)
    return 0


cdef inline void fold_windows(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Loop windows, LanePacking packing,
                              Py_ssize_t taps, int vectors, Walk walk, Reduction how, Storage storage) noexcept nogil:
    cdef Py_ssize_t i, done = 0, squared = count_squared(fold, windows, packing, taps, walk, how)
    while squared >= LANES and squared - done > 1:
        done = min(done, squared - LANES)
        if walk == WITHIN:
            fold_within_each(fold, at + done * windows.source, windows.source, to + done, taps, how, storage)
        else:
            fold_short_each(fold, at + done * windows.source, windows.source, to + done, taps, how, storage)
        done += LANES
    # Whole vectors will do for narrow windows, as long as their spare lanes fall on later ones. For a photo with
    # channels last, several windows in each are twice as fast at 2x2, and one in each is 1.1 times as fast at 8x8.
    if LANES >= LEAST_PERMUTED_LANES and packing.windows > 1:
        while done * fold.width + LANES <= windows.count * fold.width:
            fold_packed(fold, at + done * windows.source, to + done * fold.width, taps, packing.order, how, storage)
            done += packing.windows
    elif walk == NARROW and packing.windows:
        while done * fold.width + LANES <= windows.count * fold.width:
            fold_beside(fold, at + done * windows.source, to + done * fold.width, taps, 1, LANES, how, storage)
            done += 1
    for i in range(done, windows.count):
        if walk == WITHIN:
            fold_within(fold, at + i * windows.source, to + i * windows.target, taps, how, storage)
        elif walk == NARROW or walk == SINGLE:
            fold_beside(fold, at + i * windows.source, to + i * windows.target, taps, 1,
                        ONE_ELEMENT if walk == SINGLE else fold.width, how, storage)
        else:
            fold_row(fold, at + i * windows.source, to + i * windows.target, taps, vectors, walk, how, storage)


cdef inline void fold_series(const Fold* fold, const Series* series, Py_ssize_t taps, int vectors, Walk walk,
                             Reduction how, Storage storage) noexcept nogil:
    cdef Loop rows = Loop(count=fold.rows, source=fold.source_row, target=fold.target_row)
    cdef Loop windows = Loop(count=series.repeats, source=series.advance * fold.source_step, target=fold.target_step)
    cdef Py_ssize_t row, at = series.first * fold.source_step, to = series.output * fold.target_step
    if windows.count == 1:
        windows = rows
        rows.count = 1
    elif continues(rows, windows):
        windows.count *= rows.count
        rows.count = 1
    cdef LanePacking packing
    packing.windows = 0
    packing.order = i_count()
    cdef bint dense = windows.source >= windows.target == fold.width and windows.count * fold.width >= LANES
    if dense and (walk == NARROW or (walk == SINGLE and LANES >= LEAST_PERMUTED_LANES)):
        packing = find_packing(fold.width, windows.source)
    for row in range(rows.count):
        fold_windows(fold, at + row * rows.source, to + row * rows.target, windows, packing, taps, vectors, walk, how,
                     storage)


cdef inline out_of_line fill_empty(const Fold* fold, const Series* series, Reduction how) noexcept nogil:
    cdef Py_ssize_t row, output, v, to
    for row in range(fold.rows):
        for output in range(series.output, series.output + series.repeats):
            to = row * fold.target_row + output * fold.target_step
            for v in range(ceil_div(fold.width, LANES)):
                write(fold, to + v * LANES, nothing(how), fold.width - v * LANES, MAX if how == MEAN else how)


cdef inline bint fold_sized(Fold fold, const Series* series, int lines, int taps, Walk walk, Reduction how,
                            Storage storage) noexcept nogil:
    if fold.lines != lines or series.taps != taps:
        return False
    fold.lines = lines  # a constant from here on
    fold_series(&fold, series, taps, 1, walk, how, storage)
    return True


cdef inline bint fold_common(const Fold* fold, const Series* series, Walk walk, Reduction how,
                             Storage storage) noexcept nogil:
    """Take small windows through unrolled loops, which is 1.3 times as fast for ResNet's pooling. False for others.

    3 by 2 is what padding leaves of 3 by 3 at each end of a row.
    """
    cdef bint is_usual_with_indices = how == ARGMAX and storage == NATIVE and walk != NARROW
    if how >= ARGMAX and not is_usual_with_indices:
        return False
    if how < ARGMAX:
        if fold_sized(fold[0], series, 1, 2, walk, how, storage):
            return True
        if fold_sized(fold[0], series, 1, 3, walk, how, storage):
            return True
    if fold_sized(fold[0], series, 2, 2, walk, how, storage):
        return True
    if fold_sized(fold[0], series, 3, 3, walk, how, storage):
        return True
    if walk == SINGLE and fold_sized(fold[0], series, 3, 2, walk, how, storage):
        return True
    return walk == SINGLE and how < ARGMAX and fold_sized(fold[0], series, 1, 4, walk, how, storage)


cdef inline void fold_each(const Fold* shared, const Series* all_series, Py_ssize_t count, Walk walk, Reduction how,
                           Storage storage) noexcept nogil:
    cdef Fold fold = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef const Series* series
    cdef Py_ssize_t i
    if walk == SCAN:
        scan_all(&fold, all_series, count, how, storage)
        return
    for i in range(count):
        series = &all_series[i]
        if how == MEAN:
            fold.scale = mean_scale(&fold, series)
        if series.taps == 0 or fold.lines == 0:
            fill_empty(shared, series, how)
            continue
        if walk != WITHIN and fold_common(&fold, series, walk, how, storage):
            continue
        fold_series(&fold, series, series.taps, UNROLL if how < ARGMAX else 2, walk, how, storage)
