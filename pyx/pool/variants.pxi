# The choice of a specialised loop. In one large function GCC would keep the variables of inner loops on the stack,
# so each loop gets its own. Fused types make those, with a type standing for each constant.

cdef extern from *:
    """
    struct Beside; struct Narrow; struct Single; struct Alternate; struct Within; struct Scan;
    struct Max; struct Mean; struct ArgMax; struct ArgMaxAgain;
    """
    ctypedef void out_of_line "__attribute__((noinline)) void"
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

ctypedef fused Storage:
    real
    uint16_t


cdef out_of_line fold_variant(const Fold* fold, const Run* runs, Py_ssize_t count, WalkTag* walk, ReductionTag* how,
                              const Storage* source) noexcept nogil:
    fold_typed(
        fold, runs, count,
        BESIDE if WalkTag is Beside else NARROW if WalkTag is Narrow else SINGLE if WalkTag is Single
        else ALTERNATE if WalkTag is Alternate else WITHIN if WalkTag is Within else SCAN,
        MAX if ReductionTag is Max else MEAN if ReductionTag is Mean
        else ARGMAX if ReductionTag is ArgMax else ARGMAX_AGAIN,
        Storage is uint16_t)


cdef inline void fold_stored(const Fold* fold, const Run* runs, Py_ssize_t count, WalkTag* walk, Reduction how,
                             const Storage* source) noexcept nogil:
    cdef bint scanning = WalkTag is Scan  # which never comes with indices
    if how == MAX:
        fold_variant(fold, runs, count, walk, <Max*>NULL, source)
    elif how == MEAN or scanning:
        fold_variant(fold, runs, count, walk, <Mean*>NULL, source)
    elif sizeof(Storage) == 2 or not fold.source.indices:
        fold_variant(fold, runs, count, walk, <ArgMax*>NULL, source)
    else:
        fold_variant(fold, runs, count, walk, <ArgMaxAgain*>NULL, source)


cdef inline void fold_any(const Fold* fold, const Run* runs, Py_ssize_t count, WalkTag* walk,
                          Reduction how) noexcept nogil:
    if is_half(fold.source.half):
        fold_stored(fold, runs, count, walk, how, <const uint16_t*>fold.source.values)
    else:
        fold_stored(fold, runs, count, walk, how, <const real*>fold.source.values)


cdef void fold_runs(const Fold* fold, const Run* runs, Py_ssize_t count, Walk walk, Reduction how) noexcept nogil:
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
