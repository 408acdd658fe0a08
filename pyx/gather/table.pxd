# The taps and the weights of a box's targets along one axis. A thread keeps a table for as long as it fits its tasks.
from common.integers cimport Range
from common.regions cimport Regions, take_region
from common.vector cimport LANES, ivec, lane_int, out_of_line, real, vec
from common.view cimport count_of
from gather.taps cimport Gather, Taps, find_weights, taps_of

cdef enum Walk:  # what the lanes of a vector hold
    BESIDE  # the neighbouring elements that follow the axis, which share their weights
    ALONG  # neighbouring targets, where few elements follow the axis
    WITHIN  # neighbouring taps of one target
    SINGLY  # one target, where so few lines share a table that listing its terms would not pay
    ACROSS  # one element from each of several lines, which are transposed in scratch

cdef struct Term:  # one load towards a vector of targets: a lane adds `weights` times the lane that `order` names
    vec weights  # 0 in a lane that takes nothing
    ivec order
    Py_ssize_t at
    bint is_last  # of its vector

cdef struct TapTable:
    Range targets
    Py_ssize_t first_tap, piece  # each target has only `piece` of its taps here, from this one
    Range reach  # the sources that those cover; each `first` counts from its start
    Py_ssize_t tap_step
    Taps* taps
    real* weights  # `piece` for each target
    bint has_zeros  # among its weights
    Term* terms  # for the walk ALONG
    Py_ssize_t source_length, target_length  # for the walk ALONG: the elements of a line
    real* columns  # for the walk ACROSS: room for LANES lines of sources
    real* sums  # and for as many of targets

cdef struct Lane:  # the taps that one lane has yet to take
    Py_ssize_t left, source, column, columns
    const real* weights
    const real* row_weight


cdef inline TapTable take_table(Regions* regions, const Gather* g, Py_ssize_t targets, Py_ssize_t piece) noexcept nogil:
    """An empty table, with room for so many targets, and none for terms."""
    cdef Taps* taps = <Taps*>take_region(regions, targets * sizeof(Taps))
    cdef real* weights = <real*>take_region(regions, targets * piece * sizeof(real))
    return TapTable(targets=Range(0, 0), first_tap=0, piece=piece, reach=Range(0, 0), tap_step=g.tap_step, taps=taps,
                    weights=weights, has_zeros=False, terms=NULL, source_length=0, target_length=0,
                    columns=NULL, sums=NULL)


cdef inline Term* take_terms(Regions* regions, Py_ssize_t length, Py_ssize_t taps) noexcept nogil:
    """For a line of `length` elements. Each term takes a tap or more, and the last vector repeats some lanes."""
    return <Term*>take_region(regions, (length + LANES) * taps * sizeof(Term))


cdef inline void take_tap(Lane* lane, Py_ssize_t step, Py_ssize_t row_step) noexcept nogil:
    lane.left -= 1
    lane.source += step
    lane.column += 1
    if lane.column == lane.columns:
        lane.source += row_step - lane.columns * step
        lane.column = 0
        lane.row_weight += 1


cdef inline Term* list_vector(Lane* lanes, Py_ssize_t step, Py_ssize_t row_step, Py_ssize_t last_load,
                              Term* term) noexcept nogil:
    """Each load starts at the lowest tap that is left, and serves every lane whose next tap it holds."""
    cdef real[LANES] idle  # adding -0 changes nothing, not even a zero's sign
    cdef Py_ssize_t i, left = 0
    cdef Lane* lane
    for i in range(LANES):
        idle[i] = -0.0 if lanes[i].left else 0.0
        left += lanes[i].left
    while True:
        term.at = last_load
        for i in range(LANES):
            if lanes[i].left:
                term.at = min(term.at, lanes[i].source)
        for i in range(LANES):
            lane = &lanes[i]
            (<real*>&term.weights)[i] = idle[i]
            (<lane_int*>&term.order)[i] = 0
            if lane.left and lane.source - term.at < LANES:
                (<real*>&term.weights)[i] = lane.row_weight[0] * lane.weights[lane.column]
                (<lane_int*>&term.order)[i] = lane.source - term.at
                take_tap(lane, step, row_step)
                left -= 1
        term.is_last = left == 0
        term += 1
        if left == 0:
            return term


cdef inline out_of_line list_terms(TapTable* table, const TapTable* rows, Py_ssize_t row_pitch,
                                   Py_ssize_t run) noexcept nogil:
    """A line is (rows, targets, run). Its last vector overlaps the one before it, so that it is whole."""
    cdef Py_ssize_t start, first, i, row, target, channel, width = count_of(table.targets)
    cdef Py_ssize_t length = count_of(rows.targets) * width * run, used = min(length, <Py_ssize_t>LANES)
    cdef Term* term = table.terms
    cdef Lane[LANES] lanes
    table.source_length = (count_of(rows.reach) - 1) * row_pitch + count_of(table.reach) * run
    table.target_length = length
    for start from 0 <= start < length by LANES:
        first = min(start, length - used)
        row = first // run // width
        target = first // run % width
        channel = first % run
        for i in range(LANES):
            lanes[i] = Lane(left=rows.taps[row].count * table.taps[target].count,
                            source=rows.taps[row].first * row_pitch + table.taps[target].first * run + channel,
                            column=0, columns=table.taps[target].count, weights=table.weights + target * table.piece,
                            row_weight=rows.weights + row * rows.piece)
            if i >= used:
                lanes[i].left = 0
            if i + 1 < used:
                channel += 1
            if channel == run:
                target, channel = target + 1, 0
            if target == width:
                row, target = row + 1, 0
        term = list_vector(lanes, table.tap_step * run, rows.tap_step * row_pitch,
                           max(table.source_length - <Py_ssize_t>LANES, 0), term)


cdef inline out_of_line list_taps(TapTable* table, const Gather* gather) noexcept nogil:
    cdef Gather g = gather[0]  # a copy, which no store to the table can change
    cdef Py_ssize_t i, tap, count = count_of(table.targets)
    cdef Range reach = Range(g.sources - 1, 0)
    cdef Taps taps
    cdef bint has_zeros = False
    for i in range(count):
        taps = taps_of(&g, table.targets.start + i)
        taps.first += table.first_tap * g.tap_step
        taps.count = min(max(taps.count - table.first_tap, 0), table.piece)
        if taps.count:
            reach = Range(min(reach.start, taps.first), max(reach.stop, taps.first + (taps.count - 1) * g.tap_step + 1))
        table.taps[i] = taps
        find_weights(&g, table.targets.start + i, taps, table.weights + i * table.piece)
        if g.filter:
            for tap in range(taps.count):
                has_zeros |= table.weights[i * table.piece + tap] == 0
    table.has_zeros = has_zeros
    table.reach = Range(reach.start, max(reach.stop, reach.start + 1))
    for i in range(count):
        table.taps[i].first -= reach.start


cdef inline bint repeats(const Gather* g, Range targets) noexcept nogil:
    """Whether these are clear of the ends, and at least one period."""
    return g.margin <= targets.start and targets.start + g.period <= targets.stop <= g.targets - g.margin


cdef inline bint prepare(TapTable* table, const Gather* g, Range targets, Py_ssize_t first_tap) noexcept nogil:
    """Make `table` that of `targets`. False if its weights could stay, as they often can, at most with a shift."""
    cdef Py_ssize_t moved = targets.start - table.targets.start, shift
    cdef bint alike = first_tap == table.first_tap and targets.stop - table.targets.stop == moved
    if alike and moved == 0:
        return False
    if alike and first_tap == 0 and repeats(g, targets) and repeats(g, table.targets) and moved % g.period == 0:
        shift = moved // g.period * g.shift
        table.targets = targets
        table.reach = Range(table.reach.start + shift, table.reach.stop + shift)
        return False
    table.targets, table.first_tap = targets, first_tap
    list_taps(table, g)
    return True
