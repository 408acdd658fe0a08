# Long windows that overlap, in a time that does not grow with their length (after van Herk, Gil and Werman).
#
# The windows of a cluster all reach one pivot. A scan backwards from it gives each window's first part, which waits in
# the target, and a scan forwards gives the rest. Nothing is subtracted, so a NaN or an outlier stays in the windows
# that hold it. It assumes a dilation of 1, no indices, and a target of the compute type.
# It is 1.6 times as fast as plain sums for a blur of 31x31, and 25 times for a moving average of 501 samples.
from common.storage cimport NATIVE, Storage, store
from common.vector cimport LANES, add_compensated, i_all, likely, real, v_all, vec
from pool.taps cimport (MEAN, ONE_ELEMENT, UNROLL, Fold, Partial, Reduction, fetch, join, lanes_to_store, nothing,
                        partial, read, write)
from pool.windows cimport Series

cdef enum:
    SCAN_STRETCH = 64  # terms added in turn, after which they join a compensated total

cdef struct Window:
    const Series* series
    Py_ssize_t repeat

cdef struct Cluster:  # consecutive windows that all reach `pivot`
    Window first, last
    Py_ssize_t count, pivot

cdef struct ScanState:  # the state of a few vectors' scan
    vec[UNROLL] recent
    vec[UNROLL] total, lost  # of a mean's earlier stretches
    Py_ssize_t place, stretch_end


cdef inline real mean_scale(const Fold* fold, const Series* series) noexcept nogil:
    return 1 / (<double>fold.weight * fold.line_divisor * series.divisor)


cdef inline Py_ssize_t start_of(Window window) noexcept nogil:
    return window.series.first + window.repeat * window.series.advance


cdef inline Window after(Window window) noexcept nogil:
    if window.repeat + 1 == window.series.repeats:
        return Window(series=window.series + 1, repeat=0)
    return Window(series=window.series, repeat=window.repeat + 1)


cdef inline void start_scan(ScanState* scan, Py_ssize_t place, int direction, int vectors,
                            Reduction how) noexcept nogil:
    cdef int v
    scan.place, scan.stretch_end = place, place + direction * SCAN_STRETCH
    for v in range(vectors):
        scan.recent[v] = nothing(how).value
        scan.total[v] = scan.lost[v] = v_all(0)


cdef inline void end_stretch(ScanState* scan, int vectors) noexcept nogil:
    cdef int v
    for v in range(vectors):
        add_compensated(&scan.total[v], &scan.lost[v], scan.recent[v])
        scan.recent[v] = v_all(0)


cdef inline void scan_to(const Fold* fold, ScanState* scan, Py_ssize_t at, Py_ssize_t goal, int direction, int vectors,
                         Py_ssize_t count, Reduction how, Storage storage) noexcept nogil:
    cdef Py_ssize_t v, tap_at
    while (goal - scan.place) * direction > 0:
        tap_at = at + (scan.place - 1 if direction < 0 else scan.place) * fold.source_step
        for v in range(vectors):
            scan.recent[v] = join(partial(scan.recent[v], i_all(0)),
                                  read(fold, tap_at + v * LANES, i_all(0), count, how, storage), how).value
        scan.place += direction
        if how == MEAN and not likely(scan.place != scan.stretch_end):
            end_stretch(scan, vectors)
            scan.stretch_end += direction * SCAN_STRETCH


cdef inline Partial so_far(const ScanState* scan, int v, Reduction how) noexcept nogil:
    return partial(scan.recent[v] + scan.total[v] if how == MEAN else scan.recent[v], i_all(0))


cdef inline void scan_vectors(Fold* fold, const Cluster* cluster, Py_ssize_t at, Py_ssize_t to, int vectors,
                              Py_ssize_t count, Reduction how, Storage storage) noexcept nogil:
    """`count` is as for `fetch`."""
    cdef const Series* series = cluster.last.series
    cdef Py_ssize_t v, repeat, low, high, stored = lanes_to_store(count)
    cdef Partial first_part
    cdef ScanState scan
    to += cluster.count * fold.target_step
    start_scan(&scan, cluster.pivot, -1, vectors, how)
    while series >= cluster.first.series:
        low = cluster.first.repeat if series == cluster.first.series else 0
        high = cluster.last.repeat + 1 if series == cluster.last.series else series.repeats
        for repeat in reversed(range(low, high)):
            scan_to(fold, &scan, at, series.first + repeat * series.advance, -1, vectors, count, how, storage)
            to -= fold.target_step
            for v in range(vectors):
                store(fold.target.values, to + v * LANES, so_far(&scan, v, how).value, stored, NATIVE)
        series -= 1
    start_scan(&scan, cluster.pivot, 1, vectors, how)
    fold.target.storage = NATIVE
    while series < cluster.last.series:
        series += 1
        low = cluster.first.repeat if series == cluster.first.series else 0
        high = cluster.last.repeat + 1 if series == cluster.last.series else series.repeats
        if how == MEAN:
            fold.scale = mean_scale(fold, series)
        for repeat in range(low, high):
            scan_to(fold, &scan, at, series.first + repeat * series.advance + series.taps, 1, vectors, count, how,
                    storage)
            for v in range(vectors):
                first_part = partial(fetch(fold.target.values, to + v * LANES, count, NATIVE), i_all(0))
                write(fold, to + v * LANES, join(first_part, so_far(&scan, v, how), how), stored, how)
            to += fold.target_step


cdef inline void scan_cluster(Fold* fold, const Cluster* cluster, Reduction how, Storage storage) noexcept nogil:
    cdef Py_ssize_t row, at, to, done, output = cluster.first.series.output + cluster.first.repeat
    for row in range(fold.rows):
        at = row * fold.source_row
        to = row * fold.target_row + output * fold.target_step
        done = 0
        while done < fold.width:
            if done + UNROLL * LANES <= fold.width:
                scan_vectors(fold, cluster, at + done, to + done, UNROLL, LANES, how, storage)
                done += UNROLL * LANES
            elif fold.width == 1:
                scan_vectors(fold, cluster, at, to, 1, ONE_ELEMENT, how, storage)
                done = 1
            else:
                done = max(min(done, fold.width - LANES), 0)
                scan_vectors(fold, cluster, at + done, to + done, 1, fold.width, how, storage)
                done += LANES


cdef inline void scan_all(Fold* fold, const Series* all_series, Py_ssize_t count, Reduction how,
                          Storage storage) noexcept nogil:
    cdef Window window = Window(series=all_series, repeat=0)
    cdef Py_ssize_t start, stop, taken
    cdef Cluster cluster
    while window.series < all_series + count:
        start = start_of(window)
        stop = start + window.series.taps
        cluster = Cluster(first=window, last=window, count=0, pivot=stop)
        while (window.series < all_series + count and start <= start_of(window) <= cluster.pivot
               and stop <= start_of(window) + window.series.taps):
            taken = window.series.repeats - window.repeat if window.series.advance >= 0 else 1
            if window.series.advance > 0:
                taken = min(taken, (cluster.pivot - start_of(window)) // window.series.advance + 1)
            cluster.last = Window(series=window.series, repeat=window.repeat + taken - 1)
            cluster.count += taken
            start = start_of(cluster.last)
            stop = start + window.series.taps
            window = after(cluster.last)
        scan_cluster(fold, &cluster, how, storage)
