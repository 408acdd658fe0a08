# The loops over runs of windows. `walk` is a constant here too.
from libc.stdint cimport uint16_t

from common.integers cimport ceil_div
from common.storage cimport NATIVE, NPY_HALF, Storage, is_float16
from common.vector cimport LANES, i_count, ivec, lane_int, out_of_line, real, v_bits, v_load
from pool.scan cimport mean_scale, scan_runs
from pool.taps cimport (ARGMAX, ARGMAX_AGAIN, MAX, MEAN, UNROLL, Fold, Reduction, fold_alternate, fold_block,
                        fold_packed, fold_within, fold_within_each, nothing, write)
from pool.windows cimport Run

cdef enum Walk:  # what the lanes of a vector hold
    BESIDE  # neighbouring elements, each of its own window
    NARROW  # the same, where there are fewer elements than lanes
    SINGLE  # the same, where there is one
    ALTERNATE  # every second element, each of its own window
    WITHIN  # neighbouring taps of one window
    SCAN  # as BESIDE, for windows that share most of their taps

cdef enum:
    SHORT_WINDOW = 16 * LANES

cdef struct Loop:
    Py_ssize_t count, source, target

cdef struct Packing:
    int windows  # how many narrow ones start within a vector
    ivec order  # of their lanes


cdef inline Packing find_packing(int width, Py_ssize_t spacing) noexcept nogil:
    cdef Packing packing
    cdef lane_int[LANES] order
    cdef int lane
    for lane in range(LANES):  # vectors can divide floats, but not integers
        order[lane] = lane + <int>((lane + <float>0.5) / width) * (min(spacing, LANES) - width)
    packing.order = v_bits(v_load(<real*>order))
    packing.windows = (LANES - width) // <int>min(spacing, LANES) + 1
    return packing


cdef inline void fold_step(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t done, Py_ssize_t taps, Walk walk,
                           Reduction how, Storage storage) noexcept nogil:
    if walk == ALTERNATE:
        fold_alternate(fold, at + 2 * done, to + done, taps, how, storage)
    else:
        fold_block(fold, at + done, to + done, taps, 1, LANES, how, storage)


cdef inline void fold_row(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Py_ssize_t taps, int vectors, Walk walk,
                          Reduction how, Storage storage) noexcept nogil:
    """The last vector overlaps the one before it."""
    cdef Py_ssize_t done = 0, last = fold.width - LANES
    if walk == BESIDE and vectors == UNROLL and fold.lines == 1:  # taps may lie far apart, so use more of each
        while done + 2 * UNROLL * LANES <= fold.width:
            fold_block(fold, at + done, to + done, taps, 2 * UNROLL, LANES, how, storage)
            done += 2 * UNROLL * LANES
    if walk == BESIDE and vectors > 1:
        while done + vectors * LANES <= fold.width:
            fold_block(fold, at + done, to + done, taps, vectors, LANES, how, storage)
            done += vectors * LANES
        if done == fold.width:
            return
    while done < last:
        fold_step(fold, at, to, done, taps, walk, how, storage)
        done += LANES
    fold_step(fold, at, to, last, taps, walk, how, storage)


cdef inline void fold_windows(const Fold* fold, Py_ssize_t at, Py_ssize_t to, Loop windows, Packing packing,
                              Py_ssize_t taps, int vectors, Walk walk, Reduction how, Storage storage) noexcept nogil:
    cdef Py_ssize_t i, done = 0
    if walk == WITHIN and how < ARGMAX and windows.target == 1 and taps < SHORT_WINDOW:
        while done + LANES <= windows.count:
            fold_within_each(fold, at + done * windows.source, windows.source, to + done, taps, how, storage)
            done += LANES
    # Whole vectors will do for narrow windows, as long as their spare lanes fall on later ones.
    if LANES >= 8 and packing.windows > 1:
        while done * fold.width + LANES <= windows.count * fold.width:
            fold_packed(fold, at + done * windows.source, to + done * fold.width, taps, packing.order, how, storage)
            done += packing.windows
    elif walk == NARROW and packing.windows:
        while done * fold.width + LANES <= windows.count * fold.width:
            fold_block(fold, at + done * windows.source, to + done * fold.width, taps, 1, LANES, how, storage)
            done += 1
    for i in range(done, windows.count):
        if walk == WITHIN:
            fold_within(fold, at + i * windows.source, to + i * windows.target, taps, how, storage)
        elif walk == NARROW or walk == SINGLE:
            fold_block(fold, at + i * windows.source, to + i * windows.target, taps, 1,
                       0 if walk == SINGLE else fold.width, how, storage)
        else:
            fold_row(fold, at + i * windows.source, to + i * windows.target, taps, vectors, walk, how, storage)


cdef inline void fold_run(const Fold* fold, const Run* run, Py_ssize_t taps, int vectors, Walk walk, Reduction how,
                          Storage storage) noexcept nogil:
    cdef Loop rows = Loop(fold.rows, fold.source_row, fold.target_row)
    cdef Loop windows = Loop(run.repeats, run.advance * fold.source_step, fold.target_step)
    cdef Py_ssize_t row, at = run.first * fold.source_step, to = run.output * fold.target_step
    if windows.count == 1:
        windows = rows
        rows.count = 1
    elif rows.source == windows.count * windows.source and rows.target == windows.count * windows.target:
        windows.count *= rows.count
        rows.count = 1
    cdef Packing packing
    packing.windows = 0
    packing.order = i_count()
    cdef bint dense = windows.source >= windows.target == fold.width and windows.count * fold.width >= LANES
    if dense and (walk == NARROW or walk == SINGLE and LANES >= 8):
        packing = find_packing(fold.width, windows.source)
    for row in range(rows.count):
        fold_windows(fold, at + row * rows.source, to + row * rows.target, windows, packing, taps, vectors, walk, how,
                     storage)


cdef inline out_of_line fill_empty(const Fold* fold, const Run* run, Reduction how) noexcept nogil:
    cdef Py_ssize_t row, output, v, to
    for row in range(fold.rows):
        for output in range(run.output, run.output + run.repeats):
            to = row * fold.target_row + output * fold.target_step
            for v in range(ceil_div(fold.width, LANES)):
                write(fold, to + v * LANES, nothing(how), fold.width - v * LANES, MAX if how == MEAN else how)


cdef inline bint fold_sized(Fold fold, const Run* run, int lines, int taps, Walk walk, Reduction how,
                            Storage storage) noexcept nogil:
    if fold.lines != lines or run.taps != taps:
        return False
    fold.lines = lines  # a constant from here on
    fold_run(&fold, run, taps, 1, walk, how, storage)
    return True


cdef inline bint fold_common(const Fold* fold, const Run* run, Walk walk, Reduction how, Storage storage) noexcept nogil:
    """Take small windows through unrolled loops. 3 by 2 is what padding leaves of 3 by 3 at each end of a row."""
    return (fold_sized(fold[0], run, 1, 2, walk, how, storage) or fold_sized(fold[0], run, 1, 3, walk, how, storage)
            or fold_sized(fold[0], run, 2, 2, walk, how, storage) or fold_sized(fold[0], run, 3, 3, walk, how, storage)
            or walk == SINGLE and (fold_sized(fold[0], run, 3, 2, walk, how, storage)
                                   or fold_sized(fold[0], run, 1, 4, walk, how, storage)))


cdef inline void fold_typed(const Fold* shared, const Run* runs, Py_ssize_t count, Walk walk, Reduction how,
                            Storage storage) noexcept nogil:
    cdef Fold fold = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef const Run* run
    cdef Py_ssize_t i
    if walk == SCAN:
        scan_runs(&fold, runs, count, how, storage)
        return
    for i in range(count):
        run = &runs[i]
        if how == MEAN:
            fold.scale = mean_scale(&fold, run)
        if run.taps == 0 or fold.lines == 0:
            fill_empty(shared, run, how)
        elif walk == WITHIN and run.taps < LANES:
            fold_runs(shared, run, 1, SINGLE, how)
        elif not (walk != WITHIN and how < ARGMAX and fold_common(&fold, run, walk, how, storage)):
            fold_run(&fold, run, run.taps, UNROLL if how < ARGMAX else 2, walk, how, storage)


# The choice of a specialised loop. In one large function GCC would keep the variables of inner loops on the stack,
# so each loop gets its own. Fused types make those, with a type standing for each constant.

cdef extern from *:
    """
    struct Beside; struct Narrow; struct Single; struct Alternate; struct Within; struct Scan;
    struct Max; struct Mean; struct ArgMax; struct ArgMaxAgain;
    """
    struct Beside
    struct Narrow
    struct Single
    struct Alternate
    struct Within
    struct Scan
    struct Max
    struct Mean
    struct ArgMax
    struct ArgMaxAgain

ctypedef fused WalkTag:
    Beside
    Narrow
    Single
    Alternate
    Within
    Scan

ctypedef fused ReductionTag:
    Max
    Mean
    ArgMax
    ArgMaxAgain

ctypedef fused Element:
    real
    uint16_t


cdef inline out_of_line fold_variant(const Fold* fold, const Run* runs, Py_ssize_t count, WalkTag* walk, ReductionTag* how,
                              const Element* source) noexcept nogil:
    fold_typed(
        fold, runs, count,
        BESIDE if WalkTag is Beside else NARROW if WalkTag is Narrow else SINGLE if WalkTag is Single
        else ALTERNATE if WalkTag is Alternate else WITHIN if WalkTag is Within else SCAN,
        MAX if ReductionTag is Max else MEAN if ReductionTag is Mean
        else ARGMAX if ReductionTag is ArgMax else ARGMAX_AGAIN,
        NPY_HALF if Element is uint16_t else NATIVE)


cdef inline void fold_stored(const Fold* fold, const Run* runs, Py_ssize_t count, WalkTag* walk, Reduction how,
                             const Element* source) noexcept nogil:
    cdef bint scanning = WalkTag is Scan  # which never comes with indices
    if how == MAX:
        fold_variant(fold, runs, count, walk, <Max*>NULL, source)
    elif how == MEAN or scanning:
        fold_variant(fold, runs, count, walk, <Mean*>NULL, source)
    elif sizeof(Element) == 2 or not fold.source.indices:
        fold_variant(fold, runs, count, walk, <ArgMax*>NULL, source)
    else:
        fold_variant(fold, runs, count, walk, <ArgMaxAgain*>NULL, source)


cdef inline void fold_any(const Fold* fold, const Run* runs, Py_ssize_t count, WalkTag* walk,
                          Reduction how) noexcept nogil:
    if is_float16(fold.source.storage):
        fold_stored(fold, runs, count, walk, how, <const uint16_t*>fold.source.values)
    else:
        fold_stored(fold, runs, count, walk, how, <const real*>fold.source.values)


cdef inline out_of_line fold_runs(const Fold* fold, const Run* runs, Py_ssize_t count, Walk walk, Reduction how) noexcept nogil:
    """Use `walk` if the shape allows it, or else the plain one that does."""
    if walk == ALTERNATE:
        fold_any(fold, runs, count, <Alternate*>NULL, how)
    elif walk == SCAN:
        fold_any(fold, runs, count, <Scan*>NULL, how)
    elif fold.width >= LANES:
        fold_any(fold, runs, count, <Beside*>NULL, how)
    elif fold.width > 1:
        fold_any(fold, runs, count, <Narrow*>NULL, how)
    elif walk == WITHIN and fold.tap_step == 1:
        fold_any(fold, runs, count, <Within*>NULL, how)
    else:
        fold_any(fold, runs, count, <Single*>NULL, how)
