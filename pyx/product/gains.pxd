# How much each channel of A counts in a product, for an engine that rounds: the largest magnitude of its weights.
#
# Without gains, a huge channel with tiny weights would set the scale, and all the others would round to nothing.
from libc.math cimport INFINITY

from common.integers cimport ceil_div
from common.move cimport fill_lines
from common.scratch cimport one_region
from common.storage cimport Storage, element, for_storage, load
from common.tasks cimport TaskRunner, Worker
from common.vector cimport LANES, out_of_line, real, v_abs, v_all, v_highest, v_load, v_max, v_min, v_store, vec

cdef extern from *:
    const real FAINTEST_GAIN "1e-37f"  # a fainter one counts as 0, since its inverse could overflow

cdef enum:
    TASK_TERMS = 1024  # of each filter
    TASK_ELEMENTS = 65536  # in rows

cdef struct GainJob:
    const void* weight
    Storage storage
    bint has_columns  # whether its columns are contiguous, as (channels, taps), or else its rows
    Py_ssize_t stride
    Py_ssize_t groups, channels, taps, columns  # the last three within a group
    const real* scale  # for each column, or NULL. Only with contiguous columns.
    real* gains  # (groups, channels)


cdef inline vec larger_magnitude(vec peaks, vec v) noexcept nogil:
    """NaN counts as infinite."""
    return v_max(v_min(v_abs(v), v_all(INFINITY)), peaks)


cdef inline Py_ssize_t task_channels(const GainJob* job) noexcept nogil:
    return max(TASK_TERMS // job.taps if job.has_columns else TASK_ELEMENTS // job.columns, 1)


cdef inline void measure_rows(const GainJob* job, Py_ssize_t first, Py_ssize_t count, Storage storage) noexcept nogil:
    cdef Py_ssize_t row, at
    cdef vec peaks
    for row in range(first, first + count):
        peaks = v_all(0)
        for at from 0 <= at < job.columns by LANES:
            peaks = larger_magnitude(peaks, load(job.weight, row * job.stride + at, job.columns - at, storage))
        job.gains[row] = v_highest(peaks)


cdef inline void measure_columns(const GainJob* job, Py_ssize_t group, Py_ssize_t first, Py_ssize_t count, real* peaks,
                                 Storage storage) noexcept nogil:
    cdef Py_ssize_t column, at, channel, tap, terms = count * job.taps
    cdef const void* weights
    cdef vec scale
    cdef real peak
    fill_lines(peaks, 0, 1, terms, 0)
    for column in range(group * job.columns, (group + 1) * job.columns):
        weights = element(job.weight, column * job.stride + first * job.taps, storage)
        scale = v_all(job.scale[column] if job.scale else 1)
        for at from 0 <= at < terms by LANES:
            v_store(peaks + at, larger_magnitude(v_load(peaks + at), load(weights, at, terms - at, storage) * scale))
    for channel in range(count):
        peak = 0
        for tap in range(job.taps):
            peak = max(peak, peaks[channel * job.taps + tap])
        job.gains[group * job.channels + first + channel] = peak


cdef inline out_of_line gain_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GainJob* job = <const GainJob*>context
    cdef Py_ssize_t most = task_channels(job), tasks_in_group = ceil_div(job.channels, most)
    cdef Py_ssize_t first = index % tasks_in_group * most, count = min(most, job.channels - first)
    if job.has_columns:
        for_storage(job.storage, measure_columns, job, index // tasks_in_group, first, count, <real*>worker.scratch)
    else:
        for_storage(job.storage, measure_rows, job, first, count)


cdef inline bint measure_gains(GainJob job, bint threaded, TaskRunner run_tasks) except -1:
    """Tells whether all are finite. If not, the weight cannot be rounded."""
    cdef Py_ssize_t i, most = task_channels(&job)
    cdef bint are_finite = True
    run_tasks(gain_task, &job, job.groups * ceil_div(job.channels, most),
              one_region(most * job.taps * sizeof(real) if job.has_columns else 0), threaded)
    for i in range(job.groups * job.channels):
        are_finite &= job.gains[i] < INFINITY
        job.gains[i] = job.gains[i] if job.gains[i] > FAINTEST_GAIN else 0
    return are_finite
