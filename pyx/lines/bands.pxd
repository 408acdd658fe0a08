# How lines are divided, and brought into the form that sweeps take. x is (outer, length, inner).
#
# A band is some whole lines: a range of `outer`, or a range of `inner` in one sample. A box is a range of a band's
# places. Unless a box is a matrix of `real` already, it is staged, and columns are padded with lines of zeros to whole
# vectors. It assumes that a transposed box is one dense stretch of x, and that a row has at least LANES elements.
from common.integers cimport ceil_div, round_up
from common.move cimport Move, move_in, plain_move
from common.storage cimport NATIVE, Storage, element, for_storage, store
from common.vector cimport LANES, out_of_line, real, v_load
from lines.sweeps cimport LineTables, Matrix, PlaceTable
from norm.channels cimport Moments

cdef enum:  # the fields of LineTables, and those of Moments with two totals
    REAL_TABLES = 6
    DOUBLE_TABLES = 7

cdef struct LinePlan:
    Py_ssize_t outer, length, inner
    bint by_column, transposed
    Py_ssize_t band_outers, band_inners
    Py_ssize_t task_bands  # that one task takes through every step
    Py_ssize_t parts  # tasks that share each step of a band; 0 if one task takes it whole
    Py_ssize_t box_length  # with parts; the last box of a band also takes what is left over
    Py_ssize_t line_room, box_room  # entries in a table, and elements in a staged box
    Py_ssize_t place_room  # short sums of the gradient of one parameter
    Py_ssize_t ahead  # how far to prefetch, in elements
    Storage storage
    bint threaded

cdef struct Job:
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
    const Job* job
    Py_ssize_t outer, inner, outers, inners  # where it starts, and its size
    Py_ssize_t lines, inner_step  # with padding; from one line to the next along `inner`, in the tables
    bint staged
    const void* source  # the user's array that the next step reads, if the band is in parts
    Matrix matrix  # its tables, and unless it is in parts, its data
    Moments moments
    double* parameter_sums
    double* part_totals  # (parts, 2, line_room)


cdef inline Py_ssize_t count_bands(const LinePlan* plan) noexcept nogil:
    return ceil_div(plan.outer, plan.band_outers) * ceil_div(plan.inner, plan.band_inners)


cdef inline Py_ssize_t table_bytes(const LinePlan* plan) noexcept nogil:
    return plan.line_room * (REAL_TABLES * sizeof(real) + DOUBLE_TABLES * sizeof(double))


cdef inline Py_ssize_t staging_bytes(const Job* job) noexcept nogil:
    """For x, for dy or a result on its way back through a transposition, and for the short sums of places."""
    return 2 * (job.plan.box_room + job.plan.place_room) * sizeof(real)


cdef inline void lay_out_tables(Band* band, const Job* job, char* memory) noexcept nogil:
    cdef Py_ssize_t room = job.plan.line_room
    cdef double* wide = <double*>memory
    cdef real* terms = <real*>(wide + DOUBLE_TABLES * room)
    band.job = job
    band.moments = Moments(offset=wide, var=wide + room, invstd=wide + 2 * room, first=wide + 3 * room,
                           second=wide + 4 * room)
    band.matrix.first, band.matrix.second = wide + 5 * room, wide + 6 * room
    band.matrix.lines = LineTables(shift=terms, gain=terms + room, offset=terms + 2 * room, mean=terms + 3 * room,
                                   slope=terms + 4 * room, invstd=terms + 5 * room)
    band.matrix.scale, band.matrix.bias, band.matrix.by_column = job.scale, job.bias, job.plan.by_column


cdef inline void choose_band(Band* band, Py_ssize_t index) noexcept nogil:
    cdef const LinePlan* plan = band.job.plan
    cdef Py_ssize_t sample_bands = ceil_div(plan.inner, plan.band_inners)
    band.outer, band.inner = index // sample_bands * plan.band_outers, index % sample_bands * plan.band_inners
    band.outers = min(plan.band_outers, plan.outer - band.outer)
    band.inners = min(plan.band_inners, plan.inner - band.inner)
    band.inner_step = round_up(band.outers, LANES) if plan.by_column and plan.transposed else band.outers
    band.lines = round_up(band.inners * band.inner_step, LANES if plan.by_column else 1)
    band.staged = plan.transposed or plan.storage != NATIVE or band.lines > band.outers * band.inners
    band.source = band.job.x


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


cdef inline out_of_line open_box(const Band* band, Py_ssize_t place, Py_ssize_t places, bint with_dy, real* scratch,
                                 Matrix* m) noexcept nogil:
    """Point `m` at the box's data."""
    cdef const Job* job = band.job
    cdef const LinePlan* plan = job.plan
    cdef Py_ssize_t start = box_start(band, place)
    m.rows, m.width = places if plan.by_column else band.lines, band.lines if plan.by_column else places
    m.ahead, m.place_sums = 0, NULL
    if band.parameter_sums:
        m.place_sums = scratch + 2 * plan.box_room
        m.dscale, m.dbias = band.parameter_sums + place, band.parameter_sums + plan.length + place
    if not band.staged:
        m.x, m.pitch = <const real*>band.source + start, plan.inner if plan.by_column else plan.length
        m.ahead = plan.ahead
        m.dy = <const real*>job.dy + start if with_dy else NULL
        m.y = <real*>job.y + start if job.y else <real*>m.x  # with no result, it is only prefetched
        return
    cdef Move move = staging_move(band, places)
    m.x, m.y, m.dy = scratch, scratch, scratch + plan.box_room
    m.pitch = band.lines if plan.by_column and plan.transposed else move.target_stride
    move.source, move.target = element(band.source, start, plan.storage), scratch
    move_in(move, plan.transposed, plan.storage)
    if with_dy:
        move.source, move.target = element(job.dy, start, plan.storage), scratch + plan.box_room
        move_in(move, plan.transposed, plan.storage)


cdef inline void store_rows(Move m, Storage storage) noexcept nogil:
    cdef Py_ssize_t row, column, whole = m.length & -LANES
    cdef const real* source
    for row in range(m.lines):
        source = <const real*>m.source + row * m.source_stride
        for column from 0 <= column < whole by LANES:
            store(m.target, row * m.target_stride + column, v_load(source + column), LANES, storage)
        if whole < m.length:
            store(m.target, row * m.target_stride + whole, v_load(source + whole), m.length % LANES, storage)


cdef inline out_of_line emit_box(const Band* band, Py_ssize_t place, Py_ssize_t places, real* scratch) noexcept nogil:
    """Write a staged box to the result. That uses up the staged dy."""
    cdef const LinePlan* plan = band.job.plan
    cdef Move inward = staging_move(band, places)
    cdef char* y = element(band.job.y, box_start(band, place), plan.storage)
    cdef real* spare = scratch + plan.box_room
    cdef Move outward = plain_move(scratch, inward.target_stride, y, inward.source_stride, inward.lines, inward.length)
    if plan.transposed:
        move_in(plain_move(scratch, inward.target_stride, spare, inward.lines, inward.length, inward.lines), True,
                NATIVE)
        outward = plain_move(spare, 0, y, 0, 1, inward.lines * inward.length)
    for_storage(plan.storage, store_rows, outward)
