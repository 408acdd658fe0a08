# Windows along one axis, as in ndnn._core.problems.Axis.

cdef struct Axis:  # tap j of output i reads input i * stride + j * dilation - before
    Py_ssize_t size, out, kernel, stride, dilation, before, after


cdef inline Py_ssize_t span(const Axis* axis) noexcept nogil:
    return (axis.kernel - 1) * axis.dilation + 1


cdef enum PaddingMode:  # as in ndnn._core.problems
    ZEROS
    REFLECT
    SYMMETRIC
    EDGE
    WRAP


cdef inline Py_ssize_t repeated_element(Py_ssize_t at, Py_ssize_t size, PaddingMode mode) noexcept nogil:
    """The element that position `at` of a padded axis holds, counted from the first real one; or -1 for a zero."""
    if 0 <= at < size:
        return at
    if mode == ZEROS:
        return -1
    if mode == EDGE or size == 1:
        return 0 if at < 0 else size - 1
    if mode == WRAP:
        return (at % size + size) % size
    # Element `i` and its image in the mirror at the far end add up to `mirror`.
    cdef Py_ssize_t period = 2 * size if mode == SYMMETRIC else 2 * size - 2
    cdef Py_ssize_t mirror = period - 1 if mode == SYMMETRIC else period
    at = (at % period + period) % period
    return at if at < size else mirror - at
