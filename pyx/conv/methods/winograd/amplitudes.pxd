# How much each input channel counts in a convolution's result, by which the guard weighs its inputs. It is the root of
# the channel's power, which is the sum of squares of its scaled weights in the panel where that is largest.
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.math cimport sqrt

from common.integers cimport ceil_div
from common.scratch cimport one_region
from common.storage cimport Storage, element, for_storage, load
from common.tasks cimport TaskRunner, Worker
from common.vector cimport LANES, out_of_line, real, v_all, v_fma, vec
from conv.plan cimport ConvJob
from conv.problem cimport Problem, tap_count
from product.registers cimport PANEL, WIDEST, clear_sums, store_sums

cdef extern from *:
    # Between these the guard can weigh channels, and products of sound inputs cannot overflow.
    const double LEAST_POWER "1e-24"
    const double MOST_POWER "1e24"
    const real SMALLEST_NORMAL "(REAL_BITS == 32 ? 0x1p-126 : 0x1p-1022)"

cdef enum:
    POWER_PIECE = 64  # channels in a task

cdef struct PowerJob:
    const Problem* problem
    const void* weight
    const real* scale
    real* power  # (groups, panels, channels)


cdef inline void add_squares(const void* weights, Py_ssize_t stride, Py_ssize_t outputs, const real* scale,
                             Py_ssize_t length, real* squares, int vectors, Storage storage) noexcept nogil:
    cdef vec[WIDEST] sums
    cdef vec value, factor
    cdef Py_ssize_t output
    cdef int i
    clear_sums(sums, vectors)
    for output in range(outputs):
        factor = v_all(scale[output] if scale else 1)
        for i in range(vectors):
            value = factor * load(weights, output * stride + i * LANES, length, storage)
            sums[i] = v_fma(value, value, sums[i])
    store_sums(sums, 1, vectors, squares, 0)


cdef inline void sum_squares(const void* weights, Py_ssize_t stride, Py_ssize_t outputs, const real* scale,
                             Py_ssize_t length, real* squares, Storage storage) noexcept nogil:
    """Over so many filters, for `length` elements of each."""
    cdef Py_ssize_t at, whole = length // (WIDEST * LANES) * WIDEST * LANES
    for at from 0 <= at < whole by WIDEST * LANES:
        add_squares(element(weights, at, storage), stride, outputs, scale, LANES, squares + at, WIDEST, storage)
    for at from whole <= at < length by LANES:
        add_squares(element(weights, at, storage), stride, outputs, scale, length - at, squares + at, 1, storage)


cdef inline out_of_line power_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const PowerJob* job = <const PowerJob*>context
    cdef const Problem* problem = job.problem
    cdef Py_ssize_t pieces = ceil_div(problem.channels, POWER_PIECE), panels = ceil_div(problem.outputs, PANEL)
    cdef Py_ssize_t panel = index // pieces, start = index % pieces * POWER_PIECE  # panels count through all groups
    cdef Py_ssize_t within = panel % panels * PANEL, first = panel // panels * problem.outputs + within
    cdef Py_ssize_t outputs = min(problem.outputs - within, <Py_ssize_t>PANEL)
    cdef Py_ssize_t channel, tap, taps = tap_count(problem)
    cdef Py_ssize_t count = min(problem.channels - start, <Py_ssize_t>POWER_PIECE)
    cdef const void* weights = element(job.weight, (first * problem.channels + start) * taps, problem.storage)
    cdef const real* scale = job.scale + first if job.scale else NULL
    cdef real* squares = <real*>worker.scratch
    cdef real total
    for_storage(problem.storage, sum_squares, weights, problem.channels * taps, outputs, scale, count * taps, squares)
    for channel in range(count):
        total = 0
        for tap in range(taps):
            total += squares[channel * taps + tap]
        job.power[panel * problem.channels + start + channel] = total


cdef inline bint find_amplitudes(const Problem* problem, const real* power, real* amplitudes) noexcept nogil:
    """Each group's are shares of its largest. False if a group's power is out of range, or NaN."""
    cdef Py_ssize_t _, _panel, channel
    cdef real peak
    cdef bint is_in_range = True
    for _ in range(problem.groups):
        for channel in range(problem.channels):
            amplitudes[channel] = SMALLEST_NORMAL
        for _panel in range(ceil_div(problem.outputs, PANEL)):
            for channel in range(problem.channels):
                is_in_range &= power[channel] < <real>MOST_POWER
                amplitudes[channel] = max(amplitudes[channel], power[channel])
            power += problem.channels
        peak = 0
        for channel in range(problem.channels):
            peak = max(peak, amplitudes[channel])
        is_in_range &= peak > LEAST_POWER
        for channel in range(problem.channels):
            amplitudes[channel] = sqrt(amplitudes[channel]) / sqrt(peak)
        amplitudes += problem.channels
    return is_in_range


cdef inline bint measure_amplitudes(const ConvJob* job, real* amplitudes, bint threaded,
                                    TaskRunner run_tasks) except -1:
    """Write one for each input channel, and tell whether the guard can use them."""
    cdef const Problem* problem = &job.plan.problem
    cdef Py_ssize_t panels = problem.groups * ceil_div(problem.outputs, PANEL)
    cdef bytes power = PyBytes_FromStringAndSize(NULL, panels * problem.channels * sizeof(real))
    cdef PowerJob work = PowerJob(problem=problem, weight=job.weight, scale=job.scale,
                                  power=<real*>PyBytes_AS_STRING(power))
    run_tasks(power_task, &work, panels * ceil_div(problem.channels, POWER_PIECE),
              one_region(POWER_PIECE * tap_count(problem) * sizeof(real)), threaded)
    return find_amplitudes(problem, work.power, amplitudes)
