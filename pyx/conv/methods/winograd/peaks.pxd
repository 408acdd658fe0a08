# Tells whether filters are too peaked for Winograd's method on an engine that rounds.
#
# The errors are in proportion to a filter's length (2-norm), while the bound is a share of the largest result. Even on
# data of ±1, a sum of many weights reaches several lengths somewhere. A filter that one weight dominates reaches only
# one length, which leaves the errors too little room. So does one that a tap dominates, if a channel dominates x.
from libc.math cimport fabs, sqrt

from common.storage cimport Storage, element, for_storage, load, load_one
from common.vector cimport LANES, real, v_abs, v_all, v_fma, v_highest, v_max, v_sum, vec
from conv.methods.winograd.hand_made cimport SAMPLED_KERNELS, sampled
from conv.problem cimport Problem, filter_size, tap_count
from product.engine cimport LONGEST_SEGMENT

cdef enum:
    LEAST_REACH = 3  # in lengths, with the longest segments. A reach of 1 gives errors of 7e-3.

cdef struct Extent:  # the largest of each, over filters
    double length
    double reach  # its length squared over its largest weight. That is exact for equal weights on data of ±1.


cdef inline void add_filter(const void* weights, Py_ssize_t size, double scale, Extent* extent,
                            Storage storage) noexcept nogil:
    cdef vec value, squares = v_all(0), peaks = v_all(0)
    cdef Py_ssize_t at
    for at from 0 <= at < size by LANES:
        value = load(weights, at, size - at, storage)
        squares, peaks = v_fma(value, value, squares), v_max(v_abs(value), peaks)
    cdef double power = v_sum(squares), peak = v_highest(peaks)
    if peak > 0:
        extent.length = max(extent.length, scale * sqrt(power))
        extent.reach = max(extent.reach, scale * power / peak)


cdef inline bint a_tap_dominates(const Problem* problem, const void* weight) noexcept nogil:
    """Whether one has over half of the power, and twice its share, in a sample of the kernels."""
    cdef Py_ssize_t i, tap, taps = tap_count(problem), kernels = problem.groups * problem.outputs * problem.channels
    cdef double value, power, most = 0, total = 0
    for tap in range(taps):
        power = 0
        for i in range(min(kernels, SAMPLED_KERNELS)):
            value = load_one(weight, sampled(i, SAMPLED_KERNELS, kernels) * taps + tap, problem.storage)
            power += value * value
        most, total = max(most, power), total + power
    return most > total / 2 and most > 2 * total / taps


cdef inline bint are_peaked(const Problem* problem, const void* weight, const real* scale) noexcept nogil:
    """Shorter segments are rounded more finely, and need less reach."""
    cdef Py_ssize_t group, output, size = filter_size(problem)
    cdef double least_reach = LEAST_REACH * sqrt(min(<double>problem.channels / LONGEST_SEGMENT, 1.0))
    cdef Extent extent
    for group in range(problem.groups):
        extent = Extent(length=0, reach=0)
        for output in range(group * problem.outputs, (group + 1) * problem.outputs):
            for_storage(problem.storage, add_filter, element(weight, output * size, problem.storage), size,
                        fabs(scale[output]) if scale else 1.0, &extent)
        if extent.reach < least_reach * extent.length:
            return True
    return a_tap_dominates(problem, weight)
