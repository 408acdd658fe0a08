# Nests of loops that step through two arrays at once. A nest is an array of loops, innermost first.

cdef struct Loop:
    Py_ssize_t count
    Py_ssize_t source, target  # the step in each array

cdef struct Offsets:  # of one place in each array
    Py_ssize_t source, target


cdef inline bint continues(Loop outer, Loop inner) noexcept nogil:
    """Whether each step of `outer` starts just where `inner` would go on, so that one loop can do both."""
    return outer.source == inner.count * inner.source and outer.target == inner.count * inner.target


cdef inline int add_loop(Loop* nest, int depth, Loop outer) noexcept nogil:
    """Put `outer` around a nest of `depth` loops, and give the new depth. It merges loops where their steps allow."""
    if outer.count == 1:
        return depth
    if depth > 0 and continues(outer, nest[depth - 1]):
        nest[depth - 1].count *= outer.count
        return depth
    nest[depth] = outer
    return depth + 1


cdef inline Offsets start_nest(Py_ssize_t* counters, int depth) noexcept nogil:
    cdef int level
    for level in range(depth):
        counters[level] = 0
    return Offsets(source=0, target=0)


cdef inline bint step_nest(const Loop* nest, Py_ssize_t* counters, int depth, Offsets* at) noexcept nogil:
    """Move on to the next place, as an odometer does. False if there is none."""
    cdef int level
    for level in range(depth):
        if counters[level] + 1 < nest[level].count:
            counters[level] += 1
            at.source += nest[level].source
            at.target += nest[level].target
            return True
        at.source -= counters[level] * nest[level].source
        at.target -= counters[level] * nest[level].target
        counters[level] = 0
    return False
