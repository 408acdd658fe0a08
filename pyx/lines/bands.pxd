# How lines are divided, and brought into the form that steps take. x is (outer, length, inner).
#
# A band is some whole lines: a range of `outer`, or a range of `inner` in one sample. A box is a range of a band's
# places. Unless a box is a matrix of `real` already, it is staged, and columns are padded with lines of zeros to whole
# vectors. It assumes that a transposed box is one dense stretch of x, and that a row has at least LANES elements.
from common.integers cimport ceil_div, round_up
from common.move cimport Move, move_in, move_out_plain, plain_move
from common.regions cimport Regions, take_region
from common.storage cimport NATIVE, Storage, element
from common.vector cimport LANES, out_of_line, real, v_all, v_store
from lines.matrix cimport Matrix, PlaceTable, place_sums_bytes
from norm.channels cimport Moments, take_doubles, take_moments, take_reals

cdef struct LinePlan:
    Py_ssize_t outer, length, inner
    bint by_column, transposed
    Py_ssize_t band_outers, band_inners
    Py_ssize_t task_bands  # that one task takes through every step
    Py_ssize_t parts  # tasks that share each step of a band; 0 if one task takes it whole
    Py_ssize_t box_length  # with parts; the last box of a band also takes what is left over
    bint sums_parameters  # whether it may need the sums for the gradients of scale and bias
    bint about_zero  # whether a norm takes every mean for 0, as RMS norm does
    Py_ssize_t ahead  # how far to prefetch, in elements
    Storage storage
    bint threaded

cdef struct LineJob:
    const LinePlan* plan
    const void* x
    const void* dy  # or NULL
    void* y  # or dx, or NULL
    PlaceTable scale, bias
    double epsilon
    bint from_result
    real* mean  # statistics to write, or for a gradient to read; or NULL
    real* var
    real* invstd
    double* parameter_sums  # (tasks, 2, length), or NULL

cdef struct Band:
    const LineJob* job
    Py_ssize_t outer, inner, outers, inners  # where it starts, and its size
    Py_ssize_t lines  # with those that pad it
    Py_ssize_t inner_step  # in the tables, from one line to the next along `inner`
    bint staged
    const void* source  # the user's array that the next step reads, if the band is in parts
    Matrix matrix  # the band's tables. Unless the band is in parts, its data too
    Moments moments
    double* parameter_sums
    double* part_totals  # (parts, 2, line_room)

cdef struct StagedBox:  # in a thread's scratch
    real* x  # and then the result
    real* dy  # and then the result again, if that must be transposed
    real* place_sums


cdef inline Py_ssize_t count_bands(const LinePlan* plan) noexcept nogil:
    return ceil_div(plan.outer, plan.band_outers) * ceil_div(plan.inner, plan.band_inners)


cdef inline Py_ssize_t line_room(const LinePlan* plan) noexcept nogil:
    """The entries of a table: a band's lines, and those that pad it."""
    return round_up(plan.band_outers * plan.band_inners + LANES, LANES)


cdef inline StagedBox take_staging(Regions* regions, const LinePlan* plan) noexcept nogil:
    cdef Py_ssize_t places = plan.box_length + plan.length % plan.box_length  # of the longest box
    cdef Py_ssize_t size, lines = plan.band_outers * plan.band_inners
    cdef StagedBox staging
    if plan.by_column:
        size = places * (lines + LANES)
    else:
        size = lines * round_up(places, LANES)
    staging.x = take_reals(regions, size)
    staging.dy = take_reals(regions, size)
    staging.place_sums = NULL
    if plan.sums_parameters:
        staging.place_sums = <real*>take_region(regions, place_sums_bytes(places, plan.by_column))
    return staging


cdef inline void take_tables(Band* band, Regions* regions, const LinePlan* plan) noexcept nogil:
    cdef Py_ssize_t room = line_room(plan)
    band.moments = take_moments(regions, room)
    band.matrix.first = take_doubles(regions, room)
    band.matrix.second = take_doubles(regions, room)
    band.matrix.lines.shift = take_reals(regions, room)
    band.matrix.lines.gain = take_reals(regions, room)
    band.matrix.lines.offset = take_reals(regions, room)
    band.matrix.lines.mean = take_reals(regions, room)
    band.matrix.lines.slope = take_reals(regions, room)
    band.matrix.lines.invstd = take_reals(regions, room)


cdef inline void start_bands(Band* band, const LineJob* job, Regions* regions) noexcept nogil:
    """Set what all the bands of a task have in common."""
    take_tables(band, regions, job.plan)
    band.job = job
    band.matrix.scale = job.scale
    band.matrix.bias = job.bias
    band.matrix.by_column = job.plan.by_column
    band.matrix.about_zero = job.plan.about_zero


cdef inline void choose_band(Band* band, Py_ssize_t index) noexcept nogil:
    cdef const LinePlan* plan = band.job.plan
    cdef Py_ssize_t sample_bands = ceil_div(plan.inner, plan.band_inners)
    band.outer = index // sample_bands * plan.band_outers
    band.inner = index % sample_bands * plan.band_inners
    band.outers = min(plan.band_outers, plan.outer - band.outer)
    band.inners = min(plan.band_inners, plan.inner - band.inner)
    band.inner_step = round_up(band.outers, LANES) if plan.by_column and plan.transposed else band.outers
    band.lines = round_up(band.inners * band.inner_step, LANES if plan.by_column else 1)
    band.staged = plan.transposed or plan.storage != NATIVE or band.lines > band.outers * band.inners
    band.source = band.job.x


cdef inline out_of_line fill(const Band* band, real* table, real value) noexcept nogil:
    cdef Py_ssize_t i, lines = band.lines
    for i from 0 <= i < lines by LANES:
        v_store(table + i, v_all(value))


cdef inline Py_ssize_t box_start(const Band* band, Py_ssize_t place) noexcept nogil:
    return (band.outer * band.job.plan.length + place) * band.job.plan.inner + band.inner


cdef inline Py_ssize_t stats_start(const Band* band, Py_ssize_t outer) noexcept nogil:
    return (band.outer + outer) * band.job.plan.inner + band.inner


cdef inline Move staging_move(const Band* band, Py_ssize_t places) noexcept nogil:
    """From the user's array to scratch, with neither address."""
    cdef const LinePlan* plan = band.job.plan
    cdef Py_ssize_t sample = plan.length * plan.inner
    if not plan.by_column:
        return plain_move(NULL, plan.inner if plan.transposed else sample, NULL, round_up(places, LANES), band.lines,
                          places)
    if plan.transposed:
        return plain_move(NULL, sample, NULL, band.inner_step, sample, band.outers)
    # An odd number of vectors spreads a column over the cache's sets.
    return plain_move(NULL, plan.inner, NULL, band.lines | LANES, places, band.inners)


cdef inline out_of_line open_box(const Band* band, Py_ssize_t place, Py_ssize_t places, bint with_dy,
                                 StagedBox staging, Matrix* m) noexcept nogil:
    """Point `m` at the box's data."""
    cdef const LineJob* job = band.job
    cdef const LinePlan* plan = job.plan
    cdef Py_ssize_t start = box_start(band, place)
    if plan.by_column:
        m.rows, m.width = places, band.lines
    else:
        m.rows, m.width = band.lines, places
    m.ahead, m.place_sums = 0, NULL
    if band.parameter_sums:
        m.place_sums = staging.place_sums
        m.dscale = band.parameter_sums + place
        m.dbias = band.parameter_sums + plan.length + place
    if not band.staged:
        m.x = <const real*>band.source + start
        m.pitch = plan.inner if plan.by_column else plan.length
        m.ahead = plan.ahead
        m.dy = <const real*>job.dy + start if with_dy else NULL
        m.y = <real*>job.y + start if job.y else <real*>m.x  # with no result, it is only prefetched
        return
    cdef Move move = staging_move(band, places)
    m.x = m.y = staging.x
    m.dy = staging.dy
    m.pitch = band.lines if plan.by_column and plan.transposed else move.target_stride
    move.source, move.target = element(band.source, start, plan.storage), staging.x
    move_in(move, plan.transposed, plan.storage)
    if with_dy:
        move.source, move.target = element(job.dy, start, plan.storage), staging.dy
        move_in(move, plan.transposed, plan.storage)


cdef inline out_of_line emit_box(const Band* band, Py_ssize_t place, Py_ssize_t places,
                                 StagedBox staging) noexcept nogil:
    """Write a staged box to the result. That uses up the staged dy."""
    cdef const LinePlan* plan = band.job.plan
    cdef Move inward = staging_move(band, places)
    cdef char* y = element(band.job.y, box_start(band, place), plan.storage)
    cdef Move outward = plain_move(staging.x, inward.target_stride, y, inward.source_stride, inward.lines,
                                   inward.length)
    if plan.transposed:  # within scratch, where short lines can be stored as whole vectors
        move_in(plain_move(staging.x, inward.target_stride, staging.dy, inward.lines, inward.length, inward.lines),
                True, NATIVE)
        outward = plain_move(staging.dy, 0, y, 0, 1, inward.lines * inward.length)
    move_out_plain(outward, False, plan.storage)
