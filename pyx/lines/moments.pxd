# What layer and RMS norm do between steps: see lines as the other norms' channels, and read and write statistics.
from libc.math cimport fabs, hypot, isnan

from common.storage cimport NATIVE
from common.vector cimport real
from lines.bands cimport Band, LineJob, LinePlan, box_start, fill, stats_start
from lines.matrix cimport LineTables, Matrix
from norm.box cimport NormArrays, NormBox
from norm.channels cimport rescue

cdef enum:
    FARTHEST_MEAN = 8  # in standard deviations from 0; beyond it, a mean that was rounded to `real` is too coarse


cdef inline NormBox as_channels(const Band* band, NormArrays* arrays) noexcept nogil:
    """The band's lines as the channels of a norm: in its matrix, or if it is in parts, in the user's array."""
    cdef const LinePlan* plan = band.job.plan
    cdef const Matrix* m = &band.matrix
    cdef Py_ssize_t start = 0, lines = band.lines, line_step = m.pitch, place_step = 1
    arrays.x, arrays.storage = <const char*>m.x, NATIVE
    if plan.parts:
        arrays.x, arrays.storage = <const char*>band.job.x, plan.storage
        start, lines = box_start(band, 0), band.outers * band.inners
        line_step = plan.length if plan.inner == 1 else 1
        place_step = plan.inner
    elif m.by_column:
        line_step, place_step = 1, m.pitch
    return NormBox(start=start, rows=plan.length, channels=lines, length=1, row_step=place_step, channel_step=line_step)


cdef inline double rescued_gain(Band* band, Py_ssize_t line) noexcept nogil:
    """That of RMS norm, for a line whose squares are out of range. The mean square is mean**2 + var."""
    cdef NormArrays arrays
    cdef NormBox box = as_channels(band, &arrays)
    cdef real shift
    rescue(&arrays, &box, line, band.job.epsilon, &shift, band.moments)
    if isnan(band.moments.invstd[line]):  # only an infinity, or NaN, is to blame
        return 1 / band.matrix.first[line]
    cdef double root = hypot(1 / band.moments.invstd[line], shift + band.moments.offset[line])
    return 1 / root if root else 0


cdef inline bint standardise_by_stats(Band* band) noexcept nogil:
    """Take the terms from the forward call's statistics, if they are precise enough.

    That saves a step, and makes the gradient of 1576x768 1.5 times as fast.
    """
    cdef LineTables terms = band.matrix.lines
    cdef Py_ssize_t outer, inner, line, at
    cdef real mean, invstd
    fill(band, terms.shift, 0)
    fill(band, terms.gain, 0)
    fill(band, terms.offset, 0)
    fill(band, terms.invstd, 0)
    for outer in range(band.outers):
        for inner in range(band.inners):
            line = inner * band.inner_step + outer
            at = stats_start(band, outer) + inner
            mean, invstd = band.job.mean[at], band.job.invstd[at]
            if not fabs(mean * invstd) <= FARTHEST_MEAN:
                return False
            terms.shift[line], terms.gain[line], terms.invstd[line] = mean, invstd, invstd
    return True


cdef inline void write_stats(const Band* band) noexcept nogil:
    cdef const LineJob* job = band.job
    cdef Py_ssize_t outer, inner, line, at
    for outer in range(band.outers):
        for inner in range(band.inners):
            line = inner * band.inner_step + outer
            at = stats_start(band, outer) + inner
            job.mean[at] = band.matrix.lines.shift[line] + band.moments.offset[line]
            job.var[at] = band.moments.var[line]
            job.invstd[at] = band.moments.invstd[line]
