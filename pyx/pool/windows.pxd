# Where the windows of one axis fall, clipped to the data.
#
# Windows that are clear of both edges differ only by a shift, so they are listed as one series. Each window at an edge
# has bounds of its own. Loops over a series then need no test for padding. It assumes that every window holds data.
from common.axis cimport Axis, span
from common.integers cimport Range, ceil_div
from common.vector cimport real

cdef struct Sweep:  # how one axis is pooled
    Axis axis
    Py_ssize_t remainder  # if not 0, windows are adaptive, and size is out * stride + remainder
    bint exclusive  # whether padding is left out of a mean's divisor
    bint summed  # whether a mean is left undivided
    bint pooled  # or else each output is the input at its place
    Py_ssize_t most_taps  # in a window
    Py_ssize_t piece  # the most taps to reduce at once
    Py_ssize_t pitch  # what a step along this axis adds to an index
    real weight  # a power of two that keeps the sum of a piece from overflowing

cdef struct Series:  # consecutive windows that differ only by a constant shift
    Py_ssize_t output, repeats
    Py_ssize_t first, advance  # where the first one starts, and the shift
    Py_ssize_t taps
    Py_ssize_t divisor

cdef struct Windows:
    const Sweep* sweep
    Py_ssize_t first_tap
    Series* all_series
    Py_ssize_t count
    Range reach  # the inputs that they cover; each `first` counts from its start


cdef inline Py_ssize_t taps_within(const Axis* axis, Py_ssize_t distance) noexcept nogil:
    return min(axis.kernel, distance if axis.dilation == 1 else ceil_div(distance, axis.dilation))


cdef inline Series series_from(const Sweep* sweep, Py_ssize_t output) noexcept nogil:
    """The window of `output`, together with those that follow it if they are clear of the edges."""
    cdef const Axis* axis = &sweep.axis
    cdef Series series = Series(output=output, repeats=1, first=output * axis.stride - axis.before, advance=axis.stride,
                                taps=axis.kernel, divisor=axis.kernel)
    cdef Py_ssize_t room = axis.size - span(axis) - series.first
    cdef Py_ssize_t skipped
    if sweep.remainder:
        skipped = output * sweep.remainder // axis.out
        series.first += skipped
        series.taps = series.divisor = axis.stride + ceil_div((output + 1) * sweep.remainder, axis.out) - skipped
    elif series.first >= 0 and room >= 0:
        series.repeats += room // axis.stride
    else:
        skipped = taps_within(axis, max(-series.first, 0))
        series.taps = taps_within(axis, axis.size - series.first) - skipped
        series.divisor = series.taps if sweep.exclusive else taps_within(axis, axis.size + axis.after - series.first)
        series.first += skipped * axis.dilation
    return series


cdef inline bint extend(Series* series, const Series* following) noexcept nogil:
    cdef Py_ssize_t advance = following.first - series.first - (series.repeats - 1) * series.advance
    if following.repeats > 1 or following.taps != series.taps or following.divisor != series.divisor:
        return False
    if series.repeats > 1 and advance != series.advance:
        return False
    series.advance = advance
    series.repeats += 1
    return True


cdef inline Windows find_windows(const Sweep* sweep, Range outputs, Range taps, Series* all_series) noexcept nogil:
    """The windows of `outputs`, each cut to a range of its taps. Those count from the first that lies in the data."""
    cdef const Axis* axis = &sweep.axis
    cdef Windows found = Windows(sweep=sweep, first_tap=taps.start, all_series=all_series, count=0,
                                 reach=Range(axis.size - 1, 0))
    cdef Py_ssize_t i, last, output = outputs.start
    cdef Series series
    while output < outputs.stop:
        series = series_from(sweep, output)
        series.output -= outputs.start
        if sweep.summed:
            series.divisor = 1
        series.repeats = min(series.repeats, outputs.stop - output)
        if series.repeats == 1:
            series.advance = 0
        series.taps = max(min(series.taps, taps.stop) - taps.start, 0)
        series.first += taps.start * axis.dilation
        if series.taps:
            last = series.first + (series.repeats - 1) * series.advance + (series.taps - 1) * axis.dilation
            found.reach = Range(min(found.reach.start, series.first), max(found.reach.stop, last + 1))
        output += series.repeats
        if not (found.count and extend(&all_series[found.count - 1], &series)):
            all_series[found.count] = series
            found.count += 1
    found.reach.stop = max(found.reach.stop, found.reach.start + 1)
    for i in range(found.count):
        all_series[i].first -= found.reach.start
    return found
