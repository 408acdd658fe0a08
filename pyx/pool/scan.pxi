# Long windows that overlap, in a time that hardly grows with their length (after van Herk, Gil and Werman).
#
# The windows of a cluster all reach one pivot. A scan backwards from it gives each window's first part, and a scan
# forwards gives the rest. Nothing is subtracted, so a NaN or an outlier stays in the windows that hold it.

cdef enum:
    CLUSTER = 64

cdef struct Cluster:
    Py_ssize_t output, count
    Py_ssize_t[CLUSTER] starts, stops  # the first stop is the pivot
    real[CLUSTER] scales


cdef inline real mean_scale(const Fold* fold, const Run* run) noexcept nogil:
    return 1 / (<double>fold.weight * fold.line_divisor * run.divisor)


cdef inline void scan_tap(const Fold* fold, Py_ssize_t at, Partial* totals, int vectors, Py_ssize_t count,
                          Reduction how, bint half) noexcept nogil:
    cdef int v
    for v in range(vectors):
        totals[v] = join(totals[v], read(fold, at + v * LANES, i_all(0), count, how, half), how)


cdef inline void scan_block(Fold* fold, const Cluster* cluster, Py_ssize_t at, Py_ssize_t to, int vectors,
                            Py_ssize_t count, Reduction how, bint half) noexcept nogil:
    cdef vec[CLUSTER][UNROLL] first_parts
    cdef Partial[UNROLL] totals
    cdef Py_ssize_t i, v, place = cluster.stops[0]
    for v in range(vectors):
        totals[v] = nothing(how)
    for i in reversed(range(cluster.count)):
        while place > cluster.starts[i]:
            place -= 1
            scan_tap(fold, at + place * fold.source_step, totals, vectors, count, how, half)
        for v in range(vectors):
            first_parts[i][v] = totals[v].value
    for v in range(vectors):
        totals[v] = nothing(how)
    place = cluster.stops[0]
    for i in range(cluster.count):
        while place < cluster.stops[i]:
            scan_tap(fold, at + place * fold.source_step, totals, vectors, count, how, half)
            place += 1
        fold.scale = cluster.scales[i]
        for v in range(vectors):
            write(fold, to + v * LANES, join(partial(first_parts[i][v], i_all(0)), totals[v], how), count, how)
        to += fold.target_step


cdef inline void scan_cluster(Fold* fold, const Cluster* cluster, Reduction how, bint half) noexcept nogil:
    cdef Py_ssize_t row, at, to, done
    for row in range(fold.rows):
        at = row * fold.source_row
        to = row * fold.target_row + cluster.output * fold.target_step
        done = 0
        while done < fold.width:
            if done + UNROLL * LANES <= fold.width:
                scan_block(fold, cluster, at + done, to + done, UNROLL, LANES, how, half)
                done += UNROLL * LANES
            else:
                done = max(min(done, fold.width - LANES), 0)
                scan_block(fold, cluster, at + done, to + done, 1, fold.width, how, half)
                done += LANES


cdef inline void scan_runs(Fold* fold, const Run* run, Py_ssize_t count, Reduction how, bint half) noexcept nogil:
    cdef const Run* end = run + count
    cdef Py_ssize_t start, stop, i, repeat = 0
    cdef Cluster cluster
    while run < end:
        cluster.output = run.output + repeat
        i = 0
        while run < end and i < CLUSTER:
            start = run.first + repeat * run.advance
            stop = start + run.taps
            if i and not (cluster.starts[i - 1] <= start <= cluster.stops[0] and cluster.stops[i - 1] <= stop):
                break
            cluster.starts[i], cluster.stops[i], cluster.scales[i] = start, stop, mean_scale(fold, run)
            i += 1
            repeat += 1
            if repeat == run.repeats:
                run += 1
                repeat = 0
        cluster.count = i
        scan_cluster(fold, &cluster, how, half)
