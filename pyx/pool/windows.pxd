# Where the windows of one axis fall, clipped to the data.
from common.integers cimport ceil_div
from common.vector cimport real

cdef struct Axis:
    Py_ssize_t size, out, kernel, stride, dilation, before, after
    Py_ssize_t spare  # if not 0, windows are adaptive, and size is out * stride + spare
    bint exclusive
    bint pooled  # or else each output is the input at its place
    Py_ssize_t taps  # no window holds more elements
    Py_ssize_t piece  # the most taps to reduce at once
    Py_ssize_t pitch  # what a step along this axis adds to an index
    real weight  # a power of two that keeps the sum of a piece from overflowing

cdef struct Range:
    Py_ssize_t start, stop

cdef struct Run:  # consecutive windows that differ only by a constant shift
    Py_ssize_t output, repeats
    Py_ssize_t first, advance  # where the first one starts, and the shift
    Py_ssize_t taps
    Py_ssize_t divisor

cdef struct Windows:
    const Axis* axis
    Py_ssize_t first_tap
    Run* runs
    Py_ssize_t count
    Range reach  # the inputs that they cover; each run's `first` counts from its start


cdef inline Py_ssize_t taps_within(const Axis* axis, Py_ssize_t distance) noexcept nogil:
    return min(axis.kernel, distance if axis.dilation == 1 else ceil_div(distance, axis.dilation))


cdef inline Run run_from(const Axis* axis, Py_ssize_t output) noexcept nogil:
    """The window of `output`, together with those that follow it if they are clear of the edges."""
    cdef Run run = Run(output, 1, output * axis.stride - axis.before, axis.stride, axis.kernel, axis.kernel)
    cdef Py_ssize_t room = axis.size - 1 - (axis.kernel - 1) * axis.dilation - run.first
    cdef Py_ssize_t skipped
    if axis.spare:
        skipped = output * axis.spare // axis.out
        run.first += skipped
        run.taps = run.divisor = axis.stride + ceil_div((output + 1) * axis.spare, axis.out) - skipped
    elif run.first >= 0 and room >= 0:
        run.repeats += room // axis.stride
    else:
        skipped = taps_within(axis, max(-run.first, 0))
        run.taps = taps_within(axis, axis.size - run.first) - skipped
        run.divisor = run.taps if axis.exclusive else taps_within(axis, axis.size + axis.after - run.first)
        run.first += skipped * axis.dilation
    return run


cdef inline bint extend(Run* run, const Run* following) noexcept nogil:
    cdef Py_ssize_t advance = following.first - run.first - (run.repeats - 1) * run.advance
    if following.repeats > 1 or following.taps != run.taps or following.divisor != run.divisor:
        return False
    if run.repeats > 1 and advance != run.advance:
        return False
    run.advance = advance
    run.repeats += 1
    return True


cdef inline Windows find_windows(const Axis* axis, Range outputs, Range taps, Run* runs) noexcept nogil:
    """The windows of `outputs`, each cut to a range of its taps. Those count from the first that lies in the data."""
    cdef Windows found = Windows(axis, taps.start, runs, 0, Range(axis.size - 1, 0))
    cdef Py_ssize_t i, last, output = outputs.start
    cdef Run run
    while output < outputs.stop:
        run = run_from(axis, output)
        run.output -= outputs.start
        run.repeats = min(run.repeats, outputs.stop - output)
        run.advance *= run.repeats > 1
        run.taps = max(min(run.taps, taps.stop) - taps.start, 0)
        run.first += taps.start * axis.dilation
        if run.taps:
            last = run.first + (run.repeats - 1) * run.advance + (run.taps - 1) * axis.dilation
            found.reach = Range(min(found.reach.start, run.first), max(found.reach.stop, last + 1))
        output += run.repeats
        if not (found.count and extend(&runs[found.count - 1], &run)):
            runs[found.count] = run
            found.count += 1
    found.reach.stop = max(found.reach.stop, found.reach.start + 1)
    for i in range(found.count):
        runs[i].first -= found.reach.start
    return found
