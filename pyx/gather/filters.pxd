# The weights of a resize's filters, as ndnn._core.gather describes them. Places are multiples of 1 / unit.
from libc.math cimport fabs

from common.integers cimport ceil_div

cdef enum Filter:
    NO_FILTER
    CUBIC
    ANTIALIASED_LINEAR
    ANTIALIASED_CUBIC

cdef struct Filtering:  # of one output
    Filter filter
    Py_ssize_t place  # of the output
    Py_ssize_t inputs, unit, width, radius


cdef inline double filter_at(Filter filter, double distance) noexcept nogil:
    """The factors make it exactly 0 at 1 and at 2."""
    cdef double a = -0.75 if filter == CUBIC else -0.5
    if filter == ANTIALIASED_LINEAR:
        return 1 - distance
    if distance < 1:
        return (distance - 1) * (((a + 2) * distance - 1) * distance - 1)
    return a * (distance - 1) * (distance - 2) * (distance - 2) if distance < 2 else 0


cdef inline double curvature_at(Filter filter, double distance) noexcept nogil:
    """The second derivative of an antialiased filter."""
    if filter == ANTIALIASED_LINEAR:
        return 0
    return 9 * distance - 5 if distance < 1 else 5 - 3 * distance


cdef inline double distance_to(const Filtering* f, Py_ssize_t place) noexcept nogil:
    return fabs(<double>(place - f.place) / <double>f.width)


cdef inline Py_ssize_t inputs_before(const Filtering* f, Py_ssize_t offset) noexcept nogil:
    """Those before the place that lies `offset` from the output."""
    return min(ceil_div(max(f.place + offset, 0), f.unit), f.inputs)


cdef inline double filter_total(const Filtering* f) noexcept nogil:
    """What the output's weights are divided by.

    A gradient needs that for each weight, so it takes no loop over taps. Each lobe is a cubic, whose mean over evenly
    spaced points is its value at their middle, plus half its curvature there times their variance.
    """
    if f.filter == CUBIC:
        return 1
    cdef Py_ssize_t stop, offset = -f.radius, start = inputs_before(f, offset)
    cdef double count, middle, variance, total = 0, spacing = <double>f.unit / <double>f.width
    while offset < f.radius:
        offset += f.width
        stop = inputs_before(f, offset)
        count = stop - start
        middle = distance_to(f, (start + stop - 1) * (f.unit // 2))
        variance = spacing * spacing * (count * count - 1) * (1.0 / 12)
        total += count * (filter_at(f.filter, middle) + curvature_at(f.filter, middle) * variance / 2)
        start = stop
    return total


cdef inline double filter_weight(const Filtering* f, Py_ssize_t input) noexcept nogil:
    """That of an input within the radius, before it is divided by the total."""
    cdef Py_ssize_t place = input * f.unit, outward = f.unit if input else -f.unit
    cdef double weight = filter_at(f.filter, distance_to(f, place))
    if f.filter == CUBIC and (input == 0 or input == f.inputs - 1):  # up to two taps lie beyond it
        weight += filter_at(CUBIC, distance_to(f, place + outward))
        weight += filter_at(CUBIC, distance_to(f, place + 2 * outward))
    return weight
