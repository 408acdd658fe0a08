# The taps and the weights of a box's targets along one axis. A thread keeps a table for as long as it fits its tasks.
from common.vector cimport LANES, ivec, lane_int, out_of_line, real, vec
from gather.taps cimport Gather, Taps, find_weights, taps_of
from pool.windows cimport Range

cdef enum Walk:  # what the lanes of a vector hold
    BESIDE  # the neighbouring elements that follow the axis, which share their weights
    ALONG  # neighbouring targets, where few elements follow the axis
    WITHIN  # neighbouring taps of one target

cdef struct Term:  # one load towards a vector of targets: a lane adds `weights` times the lane that `order` names
    vec weights  # 0 in a lane that takes nothing
    ivec order
    Py_ssize_t at
    bint is_last  # of its vector

cdef struct Table:
    Range targets
    Py_ssize_t first_tap, piece  # each target has only `piece` of its taps here, from this one
    Range reach  # the sources that those cover; each `first` counts from its start
    Py_ssize_t tap_step
    Taps* taps
    real* weights  # `piece` for each target
    Term* terms  # only for the walk ALONG


cdef inline Term* list_vector(const Table* table, Py_ssize_t start, Py_ssize_t lanes, Py_ssize_t run,
                              Term* term) noexcept nogil:
    """Each load starts at the lowest tap that is left, and serves every lane whose next tap it holds."""
    cdef Py_ssize_t[LANES] source, left
    cdef (const real*)[LANES] weight
    cdef real[LANES] idle  # adding -0 changes nothing, not even a zero's sign
    cdef Py_ssize_t lane, target = start // run, channel = start % run, total = 0
    cdef Py_ssize_t last_load = max((table.reach.stop - table.reach.start) * run - <Py_ssize_t>LANES, 0)
    for lane in range(LANES):
        left[lane] = table.taps[target].count if lane < lanes else 0
        source[lane], weight[lane] = table.taps[target].first * run + channel, table.weights + target * table.piece
        idle[lane] = -0.0 if left[lane] else 0.0
        total += left[lane]
        channel += 1
        if channel == run and lane + 1 < lanes:
            target, channel = target + 1, 0
    while True:
        term.at = last_load
        for lane in range(LANES):
            if left[lane]:
                term.at = min(term.at, source[lane])
        for lane in range(LANES):
            (<real*>&term.weights)[lane], (<lane_int*>&term.order)[lane] = idle[lane], 0
            if left[lane] and source[lane] - term.at < LANES:
                (<real*>&term.weights)[lane], (<lane_int*>&term.order)[lane] = weight[lane][0], source[lane] - term.at
                source[lane] += table.tap_step * run
                weight[lane] += 1
                left[lane] -= 1
                total -= 1
        term.is_last = total == 0
        term += 1
        if total == 0:
            return term


cdef inline out_of_line list_terms(Table* table, Py_ssize_t run) noexcept nogil:
    """The last vector of a line overlaps the one before it, so that it is whole."""
    cdef Py_ssize_t start, length = (table.targets.stop - table.targets.start) * run
    cdef Py_ssize_t lanes = min(length, <Py_ssize_t>LANES)
    cdef Term* term = table.terms
    for start from 0 <= start < length by LANES:
        term = list_vector(table, min(start, length - lanes), lanes, run, term)


cdef inline out_of_line list_taps(Table* table, const Gather* g) noexcept nogil:
    cdef Py_ssize_t i, count = table.targets.stop - table.targets.start
    cdef Range reach = Range(g.sources - 1, 0)
    cdef Taps taps
    for i in range(count):
        taps = taps_of(g, table.targets.start + i)
        taps.first += table.first_tap * g.tap_step
        taps.count = min(max(taps.count - table.first_tap, 0), table.piece)
        if taps.count:
            reach = Range(min(reach.start, taps.first), max(reach.stop, taps.first + (taps.count - 1) * g.tap_step + 1))
        table.taps[i] = taps
        find_weights(g, table.targets.start + i, taps, table.weights + i * table.piece)
    table.reach = Range(reach.start, max(reach.stop, reach.start + 1))
    for i in range(count):
        table.taps[i].first -= reach.start


cdef inline bint repeats(const Gather* g, Range targets) noexcept nogil:
    """Whether these are clear of the ends, and at least one period."""
    return g.margin <= targets.start and targets.start + g.period <= targets.stop <= g.targets - g.margin


cdef inline void prepare(Table* table, const Gather* g, Range targets, Py_ssize_t first_tap, Walk walk,
                         Py_ssize_t run) noexcept nogil:
    """Make it the table of these targets. Often it is that already, or but for a shift."""
    cdef Py_ssize_t moved = targets.start - table.targets.start, shift
    cdef bint alike = first_tap == table.first_tap and targets.stop - table.targets.stop == moved
    if alike and moved == 0:
        return
    if alike and first_tap == 0 and repeats(g, targets) and repeats(g, table.targets) and moved % g.period == 0:
        shift = moved // g.period * g.shift
        table.targets, table.reach = targets, Range(table.reach.start + shift, table.reach.stop + shift)
        return
    table.targets, table.first_tap = targets, first_tap
    list_taps(table, g)
    if walk == ALONG:
        list_terms(table, run)
