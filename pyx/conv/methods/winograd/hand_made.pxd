# Tells hand-made filters from learned ones, by a sample of their kernels.
#
# Users expect masks, counts and whole numbers to come out exactly, and only a direct sum does that. Filters that are
# alike across channels also round the same way in every term, and Winograd would magnify the sum of those errors.
from libc.math cimport floor, rint

from common.storage cimport element, load_one
from conv.problem cimport Problem, filter_size, tap_count

cdef enum:
    SAMPLED_KERNELS = 128
    SIMPLEST_FRACTIONS = 4096  # a weight is simple if so many times it is a whole number

cdef extern from *:
    const double GOLDEN_RATIO "0.6180339887"  # its multiples spread evenly, and miss patterns that a stride would meet
    const double MOST_REPEATS "0.6"  # the share of a learned filter's weights that may be 0 or as in the channel before


cdef inline Py_ssize_t sampled(Py_ssize_t index, Py_ssize_t samples, Py_ssize_t count) noexcept nogil:
    """Where to take one of so many samples."""
    if count <= samples:
        return index
    cdef double turns = index * GOLDEN_RATIO
    return <Py_ssize_t>((turns - floor(turns)) * count)


cdef inline bint are_hand_made(const Problem* problem, const void* values, Py_ssize_t filters) noexcept nogil:
    """Whether all weights are simple, most are 0 or repeat, or some tap is 0 in every kernel."""
    cdef Py_ssize_t kernels = filters * problem.channels, taps = tap_count(problem)
    cdef Py_ssize_t i, tap, at, samples = min(kernels, SAMPLED_KERNELS), repeats = 0
    cdef Py_ssize_t[SAMPLED_KERNELS] starts
    cdef bint[SAMPLED_KERNELS] follows  # whether the kernel has a channel before it
    cdef bint all_simple = True, all_zero
    cdef double value
    for i in range(samples):
        at = sampled(i, SAMPLED_KERNELS, kernels)
        starts[i], follows[i] = at * taps, at % problem.channels > 0
    for tap in range(taps):
        all_zero = True
        for i in range(samples):
            value = load_one(values, starts[i] + tap, problem.storage)
            all_zero &= value == 0
            all_simple = all_simple and rint(value * SIMPLEST_FRACTIONS) == value * SIMPLEST_FRACTIONS
            if value == 0 or (follows[i] and value == load_one(values, starts[i] + tap - taps, problem.storage)):
                repeats += 1
        if all_zero:
            return True
    return all_simple or repeats > MOST_REPEATS * samples * taps


cdef inline bint looks_hand_made(const Problem* problem, const void* weight) noexcept nogil:
    """Each phase is a filter of its own, and is judged by its first block."""
    cdef Py_ssize_t phase, block_size = problem.block * filter_size(problem)
    if problem.phases == 1:
        return are_hand_made(problem, weight, problem.groups * problem.outputs)
    for phase in range(problem.phases):
        if are_hand_made(problem, element(weight, phase * block_size, problem.storage), problem.block):
            return True
    return False
