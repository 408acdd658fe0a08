# The arithmetic that is done once for each channel: from sums to moments, and from those to the table.
#
# Moments come from one pass that sums deviations from a shift, and their squares. That is accurate if the shift is
# within a few deviations of the mean. A sample of the channel gives one; if it proves wrong, the pass is repeated.
# It assumes a box that is a whole band, where a group norm's group counts as one channel. A parameter's channels are
# counted through all samples.
from libc.math cimport INFINITY, NAN, fabs, hypot, ilogb, isinf, isnan, ldexp, sqrt

from common.regions cimport Regions, take_region
from common.storage cimport is_float16, load, load_one
from common.vector cimport (LANES, REAL_BITS, out_of_line, real, v_abs, v_all, v_load, v_load_strided, v_max, v_store,
                            vec)
from norm.box cimport NormArrays, NormBox, NormTable
from norm.parameter cimport Parameters, read_parameter

cdef extern from *:
    """
    #include <float.h>
    #define LARGEST (REAL_BITS == 32 ? FLT_MAX : DBL_MAX)
    #define LEAST_VARIANCE (REAL_BITS == 32 ? 1e-30 : 1e-290) /* below it, squares that matter underflow */
    """
    const double LARGEST, LEAST_VARIANCE

cdef enum:
    MOST_SAMPLED = 16  # elements that a shift is guessed from
    LARGE_CHANNEL = 1 << 16  # elements. The larger a channel, the more a second pass costs, and so the more are sampled
    MEDIUM_CHANNEL = 1 << 10
    FARTHEST_SHIFT = 2  # in standard deviations from the mean; the variance then loses at most three bits
    LEAST_EXPONENT = -1000  # of a scale whose reciprocal is finite

cdef struct StatsArrays:
    real* mean
    real* var
    real* invstd
    real* new_mean
    real* new_var

cdef struct Moments:  # of each channel of a box
    double* offset  # the mean, less the table's shift
    double* var
    double* invstd
    double* gain  # what a deviation is multiplied by, before the scale: invstd, or 0 for a constant channel
    double* spare  # room for a parameter


cdef inline real* take_reals(Regions* regions, Py_ssize_t count) noexcept nogil:
    return <real*>take_region(regions, count * sizeof(real))


cdef inline double* take_doubles(Regions* regions, Py_ssize_t count) noexcept nogil:
    return <double*>take_region(regions, count * sizeof(double))


cdef inline Moments take_moments(Regions* regions, Py_ssize_t room) noexcept nogil:
    cdef Moments moments
    moments.offset = take_doubles(regions, room)
    moments.var = take_doubles(regions, room)
    moments.invstd = take_doubles(regions, room)
    moments.gain = take_doubles(regions, room)
    moments.spare = take_doubles(regions, room)
    return moments


cdef inline vec load_channels(const NormArrays* arrays, const NormBox* box, Py_ssize_t at,
                              Py_ssize_t count) noexcept nogil:
    """One element from each of up to LANES channels."""
    cdef real[LANES] values
    cdef int lane
    if box.channel_step == 1:
        return load(arrays.x, at, count, arrays.storage)
    if count >= LANES and not is_float16(arrays.storage):
        return v_load_strided(<const real*>arrays.x + at, box.channel_step)
    for lane in range(LANES):
        values[lane] = load_one(arrays.x, at + min(lane, count - 1) * box.channel_step, arrays.storage)
    return v_load(values)


cdef inline out_of_line guess_shifts(const NormArrays* arrays, const NormBox* box, real* shifts) noexcept nogil:
    """The mean of a few elements, spread unevenly so as to miss patterns. It is exact for a constant channel."""
    cdef Py_ssize_t[MOST_SAMPLED] places
    cdef Py_ssize_t i, place, channel = 0, size = box.rows * box.length
    cdef Py_ssize_t count = MOST_SAMPLED // 4
    cdef vec first, value, total, spread
    if size >= LARGE_CHANNEL:
        count = MOST_SAMPLED
    elif size >= MEDIUM_CHANNEL:
        count = MOST_SAMPLED // 2
    for i in range(count):
        place = (16 * i + (7 * i + 5) % 16) * size // (16 * count)  # some sixteenths into the i-th share
        places[i] = box.start + place // box.length * box.row_step + place % box.length
    while channel < box.channels:
        first = load_channels(arrays, box, places[0] + channel * box.channel_step, box.channels - channel)
        total = spread = v_all(0)
        for i in range(1, count):
            value = load_channels(arrays, box, places[i] + channel * box.channel_step, box.channels - channel)
            total = total + (value - first)
            spread = v_max(spread, v_abs(value - first))
        # Round off digits far below the spread, which every subtraction would lose in the same direction.
        spread = spread * v_all(2.0**15 if REAL_BITS == 32 else 2.0**44)
        v_store(shifts + channel, (first + total * v_all(1.0 / count) + spread) - spread)
        channel += LANES


cdef inline bint find_moments(const NormBox* box, NormTable table, Moments moments, bint last_try) noexcept nogil:
    """Turn sums into moments. If a shift was too far from the mean, mend them all and return False."""
    cdef double share = 1.0 / (box.rows * box.length)
    cdef double offset, var
    cdef Py_ssize_t i, far = 0, count = box.channels
    for i in range(count):
        offset = moments.offset[i] = table.sum[i] * share
        var = moments.var[i] = table.squares[i] * share - offset * offset
        far |= offset * offset > FARTHEST_SHIFT * FARTHEST_SHIFT * var
    if last_try or not far:
        return True
    for i in range(count):
        table.shift[i] += moments.offset[i]
    return False


cdef struct CompensatedSum:
    double value, lost


cdef inline void add_compensated(CompensatedSum* total, double term) noexcept nogil:
    cdef double before = total.value
    term += total.lost
    total.value += term
    total.lost = term - (total.value - before)


cdef inline out_of_line rescue(const NormArrays* arrays, const NormBox* box, Py_ssize_t channel, double epsilon,
                               real* shift, Moments moments) noexcept nogil:
    """The moments of a channel whose squares are out of range, found one element at a time after scaling."""
    cdef Py_ssize_t row, i, start = box.start + channel * box.channel_step
    cdef double value, low = INFINITY, high = -INFINITY, size = box.rows * box.length
    for row in range(box.rows):
        for i in range(box.length):
            value = load_one(arrays.x, start + row * box.row_step + i, arrays.storage)
            if isnan(value):
                shift[0] = moments.var[channel] = moments.invstd[channel] = value
                return
            low, high = min(low, value), max(high, value)
    shift[0] = low
    moments.offset[channel] = 0
    if isinf(low) or isinf(high):
        shift[0] = low + high
        moments.var[channel] = moments.invstd[channel] = NAN
        return
    cdef double unit = ldexp(1, max(ilogb(max(-low, high)), <int>LEAST_EXPONENT)), offset = 0, deviation = 0
    cdef CompensatedSum total, squares
    for _ in range(2):  # the first round finds the shift for the second
        if not low < high:  # a constant channel
            break
        shift[0] = (shift[0] / unit + offset) * unit
        total = squares = CompensatedSum(0, 0)
        for row in range(box.rows):
            for i in range(box.length):
                value = load_one(arrays.x, start + row * box.row_step + i, arrays.storage) / unit - shift[0] / unit
                add_compensated(&total, value)
                add_compensated(&squares, value * value)
        offset = total.value / size
        deviation = sqrt(max(squares.value / size - offset * offset, 0.0)) * unit
    moments.offset[channel] = offset * unit
    moments.var[channel] = deviation * deviation
    moments.invstd[channel] = 1 / hypot(deviation, sqrt(epsilon))
    moments.gain[channel] = moments.invstd[channel] if deviation else 0
    if isinf(<real>(high - low)):  # x - shift could overflow, and nothing cancels without it
        moments.offset[channel] += shift[0]
        shift[0] = 0


cdef inline out_of_line fill_table(const Parameters* parameters, Py_ssize_t channel, Py_ssize_t count, Moments moments,
                                   NormTable table) noexcept nogil:
    """From the moments' gains and offsets, and the parameters."""
    cdef double* gain = moments.gain
    cdef double* values = moments.spare
    cdef double offset, factor
    cdef Py_ssize_t i
    read_parameter(parameters.scale, 1, channel, count, values)
    for i in range(count):
        gain[i] *= values[i]
        table.gain[i] = gain[i]
    read_parameter(parameters.bias, 0, channel, count, values)
    for i in range(count):
        offset, factor = moments.offset[i], gain[i]
        table.bias[i] = values[i] - offset * (factor if offset else 0)  # the gain may be infinite


cdef inline out_of_line read_stored_moments(const Parameters* parameters, Py_ssize_t channel, Py_ssize_t count,
                                            Moments moments, real* shifts) noexcept nogil:
    """Set the shifts, and what `fill_table` needs."""
    cdef double* offset = moments.offset
    cdef double* gain = moments.gain
    cdef double epsilon = parameters.epsilon
    cdef Py_ssize_t i
    read_parameter(parameters.mean, 0, channel, count, offset)
    read_parameter(parameters.var, 1, channel, count, gain)
    for i in range(count):
        shifts[i] = min(max(offset[i], -LARGEST), LARGEST)
    for i in range(count):
        offset[i] -= shifts[i]
    if parameters.var.values:
        for i in range(count):
            gain[i] = 1 / sqrt(gain[i] + epsilon)


cdef inline out_of_line share_moments(Py_ssize_t groups, Py_ssize_t group, Moments moments,
                                      real* shifts) noexcept nogil:
    """Give each channel its group's shift, and what `fill_table` needs. Last first, as it works in place."""
    cdef Py_ssize_t i, channel
    cdef double offset, gain
    cdef real shift
    for i in reversed(range(groups)):
        shift, offset, gain = shifts[i], moments.offset[i], moments.gain[i]
        for channel in range(i * group, (i + 1) * group):
            shifts[channel], moments.offset[channel], moments.gain[channel] = shift, offset, gain


cdef inline out_of_line finish_moments(const NormArrays* arrays, const NormBox* box, double epsilon, Moments moments,
                                       real* shifts) noexcept nogil:
    cdef double* var = moments.var
    cdef double* invstd = moments.invstd
    cdef Py_ssize_t i
    for i in range(box.channels):
        invstd[i] = 1 / sqrt(fabs(var[i]) + epsilon)
    for i in range(box.channels):
        moments.gain[i] = invstd[i]
        if not (0 <= var[i] < INFINITY and var[i] + epsilon > LEAST_VARIANCE):
            rescue(arrays, box, i, epsilon, shifts + i, moments)


cdef inline out_of_line write_stats(const Parameters* parameters, Py_ssize_t channel, Py_ssize_t count, Moments moments,
                                    const real* shifts, StatsArrays stats) noexcept nogil:
    cdef double* old = moments.spare
    cdef double kept = parameters.momentum
    cdef Py_ssize_t i
    for i in range(count):
        stats.mean[channel + i] = shifts[i] + moments.offset[i]
        stats.var[channel + i] = moments.var[i]
        stats.invstd[channel + i] = moments.invstd[i]
    if parameters.mean.values:
        read_parameter(parameters.mean, 0, channel, count, old)
        for i in range(count):
            stats.new_mean[channel + i] = kept * old[i] + (1 - kept) * (shifts[i] + moments.offset[i])
        read_parameter(parameters.var, 0, channel, count, old)
        for i in range(count):
            stats.new_var[channel + i] = kept * old[i] + (1 - kept) * moments.var[i]
