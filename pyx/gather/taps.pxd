# The taps and the weights of each target along one axis, by the rules of ndnn._core.gather. Positions are integers.
from common.axis cimport Axis, span
from common.integers cimport Range, ceil_div
from common.vector cimport real
from gather.filters cimport Filter, Filtering, filter_total, filter_weight, inputs_before
from pool.windows cimport Sweep, series_from

cdef enum Rule:
    NEAREST
    LINEAR
    NEAREST_ADJOINT
    LINEAR_ADJOINT
    WINDOWS
    ADAPTIVE_WINDOWS
    WINDOW_STARTS
    FILTERED
    FILTERED_ADJOINT

cdef struct Gather:
    Rule rule
    Axis axis
    Py_ssize_t step, start, unit
    bint exclusive
    Filter filter
    Py_ssize_t sources, targets, most_taps, tap_step, stride_inverse, period, shift, margin, width, radius

cdef struct Taps:  # of one target
    Py_ssize_t first, count


cdef inline Py_ssize_t position(const Gather* g, Py_ssize_t output) noexcept nogil:
    """In a resize, as a multiple of 1 / unit."""
    return min(max(output * g.step + g.start, 0), (g.axis.size - 1) * g.unit)


cdef inline Py_ssize_t outputs_before(const Gather* g, Py_ssize_t place) noexcept nogil:
    return min(ceil_div(max(place - g.start, 0), g.step), g.axis.out)


cdef inline Filtering filtering_of(const Gather* g, Py_ssize_t output) noexcept nogil:
    return Filtering(filter=g.filter, place=output * g.step + g.start, inputs=g.axis.size, unit=g.unit, width=g.width,
                     radius=g.radius)


cdef inline Range windows_over(const Gather* g, Range inputs) noexcept nogil:
    """The windows whose spans meet these inputs."""
    cdef const Axis* axis = &g.axis
    if g.rule == ADAPTIVE_WINDOWS:
        return Range(inputs.start * axis.out // axis.size, ceil_div(inputs.stop * axis.out, axis.size))
    return Range(ceil_div(max(inputs.start + axis.before - span(axis) + 1, 0), axis.stride),
                 min(ceil_div(inputs.stop + axis.before, axis.stride), axis.out))


cdef inline Taps windows_holding(const Gather* g, Py_ssize_t target) noexcept nogil:
    """With a dilation, they solve `window * stride = place` modulo that."""
    cdef Range windows = windows_over(g, Range(target, target + 1))
    cdef Py_ssize_t common, solution, place = target + g.axis.before
    if g.axis.dilation == 1:
        return Taps(windows.start, max(windows.stop - windows.start, 0))
    common = g.axis.dilation // g.tap_step
    if place % common:
        return Taps(0, 0)
    solution = place // common % g.tap_step * g.stride_inverse % g.tap_step
    windows.start += (solution + g.tap_step - windows.start % g.tap_step) % g.tap_step
    return Taps(windows.start, ceil_div(max(windows.stop - windows.start, 0), g.tap_step))


cdef inline Taps taps_of(const Gather* g, Py_ssize_t target) noexcept nogil:
    cdef Py_ssize_t first, stop, place
    cdef Filtering filtering
    if g.rule == NEAREST or g.rule == LINEAR:
        place = position(g, target)
        if g.rule == LINEAR and place % g.unit != 0:  # between two inputs
            return Taps(place // g.unit, 2)
        return Taps(place // g.unit, 1)
    if g.rule == NEAREST_ADJOINT or g.rule == LINEAR_ADJOINT:
        place = target * g.unit
        first = outputs_before(g, place if g.rule == NEAREST_ADJOINT else place - g.unit + 1)
        stop = outputs_before(g, place + g.unit)
        return Taps(first, stop - first)
    if g.rule == FILTERED:
        filtering = filtering_of(g, target)
        first = inputs_before(&filtering, 1 - g.radius)
        return Taps(first, inputs_before(&filtering, g.radius) - first)
    if g.rule == FILTERED_ADJOINT:
        place = target * g.unit
        first = outputs_before(g, place + 1 - g.radius)
        return Taps(first, outputs_before(g, place + g.radius) - first)
    if g.rule == WINDOW_STARTS:
        first = target // g.axis.stride
        if target % g.axis.stride == 0 and first < g.axis.out:
            return Taps(first, 1)
        return Taps(first, 0)
    return windows_holding(g, target)


cdef inline Py_ssize_t divisor_of(const Gather* g, Py_ssize_t window) noexcept nogil:
    cdef Sweep sweep
    sweep.axis, sweep.exclusive, sweep.remainder = g.axis, g.exclusive, 0
    if g.rule == ADAPTIVE_WINDOWS:
        sweep.axis.stride = g.axis.size // g.axis.out
        sweep.remainder = g.axis.size % g.axis.out
    return series_from(&sweep, window).divisor


cdef inline real closeness(const Gather* g, Py_ssize_t output, Py_ssize_t input) noexcept nogil:
    cdef Py_ssize_t distance = position(g, output) - input * g.unit
    return <double>(g.unit - max(distance, -distance)) / <double>g.unit


cdef inline void find_weights(const Gather* g, Py_ssize_t target, Taps taps, real* weights) noexcept nogil:
    cdef Py_ssize_t i
    cdef double gain
    cdef Filtering filtering
    if g.rule == NEAREST or g.rule == NEAREST_ADJOINT:
        for i in range(taps.count):
            weights[i] = 1
    elif g.rule == LINEAR:
        for i in range(taps.count):
            weights[i] = closeness(g, target, taps.first + i)
    elif g.rule == LINEAR_ADJOINT:
        for i in range(taps.count):
            weights[i] = closeness(g, taps.first + i, target)
    elif g.rule == FILTERED:
        filtering = filtering_of(g, target)
        gain = 1 / filter_total(&filtering)
        for i in range(taps.count):
            weights[i] = filter_weight(&filtering, taps.first + i) * gain
    elif g.rule == FILTERED_ADJOINT:
        for i in range(taps.count):
            filtering = filtering_of(g, taps.first + i)
            weights[i] = filter_weight(&filtering, target) / filter_total(&filtering)
    else:
        gain = g.axis.kernel if g.rule == WINDOW_STARTS else 1
        for i in range(taps.count):
            weights[i] = gain / divisor_of(g, taps.first + i * g.tap_step)
