# The choice of a specialised loop, by walk, reduction and storage type.
#
# In one large function GCC would keep the variables of inner loops on the stack, so each loop gets its own. Fused types
# make those, with a type standing for each constant. It assumes that only scratch holds indices.
from libc.stdint cimport uint16_t

from common.storage cimport NATIVE, Element, is_float16, storage_of
from common.vector cimport LANES, out_of_line, real
from pool.fold cimport ALTERNATE, BESIDE, NARROW, SCAN, SINGLE, WITHIN, Walk, fold_each
from pool.taps cimport ARGMAX, ARGMAX_AGAIN, MAX, MEAN, Fold, Reduction
from pool.windows cimport Series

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


cdef inline out_of_line fold_variant(const Fold* fold, const Series* all_series, Py_ssize_t count, WalkTag* walk,
                                     ReductionTag* how, const Element* source) noexcept nogil:
    fold_each(
        fold, all_series, count,
        BESIDE if WalkTag is Beside else NARROW if WalkTag is Narrow else SINGLE if WalkTag is Single
        else ALTERNATE if WalkTag is Alternate else WITHIN if WalkTag is Within else SCAN,
        MAX if ReductionTag is Max else MEAN if ReductionTag is Mean
        else ARGMAX if ReductionTag is ArgMax else ARGMAX_AGAIN,
        storage_of(source))


cdef inline void fold_stored(const Fold* fold, const Series* all_series, Py_ssize_t count, WalkTag* walk, Reduction how,
                             const Element* source) noexcept nogil:
    cdef bint scanning = WalkTag is Scan  # which never comes with indices
    if how == MAX:
        fold_variant(fold, all_series, count, walk, <Max*>NULL, source)
    elif how == MEAN or scanning:
        fold_variant(fold, all_series, count, walk, <Mean*>NULL, source)
    elif storage_of(source) != NATIVE or not fold.source.indices:
        fold_variant(fold, all_series, count, walk, <ArgMax*>NULL, source)
    else:
        fold_variant(fold, all_series, count, walk, <ArgMaxAgain*>NULL, source)


cdef inline void fold_any(const Fold* fold, const Series* all_series, Py_ssize_t count, WalkTag* walk,
                          Reduction how) noexcept nogil:
    if is_float16(fold.source.storage):
        fold_stored(fold, all_series, count, walk, how, <const uint16_t*>fold.source.values)
    else:
        fold_stored(fold, all_series, count, walk, how, <const real*>fold.source.values)


cdef inline void fold_within_or_single(const Fold* fold, const Series* series, Py_ssize_t count,
                                       Reduction how) noexcept nogil:
    """A window that an edge has cut may be too short to fill a vector."""
    cdef Py_ssize_t alike
    cdef bint fills
    while count:
        fills, alike = series.taps >= LANES, 1
        while alike < count and (series[alike].taps >= LANES) == fills:
            alike += 1
        if fills:
            fold_any(fold, series, alike, <Within*>NULL, how)
        else:
            fold_any(fold, series, alike, <Single*>NULL, how)
        series += alike
        count -= alike


cdef inline out_of_line fold_all(const Fold* fold, const Series* all_series, Py_ssize_t count, Walk walk,
                                 Reduction how) noexcept nogil:
    """Use `walk` if the shape allows it, or else the plain one that does."""
    if walk == ALTERNATE:
        fold_any(fold, all_series, count, <Alternate*>NULL, how)
    elif walk == SCAN:
        fold_any(fold, all_series, count, <Scan*>NULL, how)
    elif fold.width >= LANES:
        fold_any(fold, all_series, count, <Beside*>NULL, how)
    elif fold.width > 1:
        fold_any(fold, all_series, count, <Narrow*>NULL, how)
    elif walk == WITHIN and fold.tap_step == 1:
        fold_within_or_single(fold, all_series, count, how)
    else:
        fold_any(fold, all_series, count, <Single*>NULL, how)
