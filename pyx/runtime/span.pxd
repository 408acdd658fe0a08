# The memory that an array reaches.
cimport numpy as cnp

cdef struct Span:
    size_t start, stop


cdef inline Span span_of(cnp.ndarray array) noexcept:
    """It means nothing for an empty array."""
    cdef Span span
    cdef Py_ssize_t reach
    cdef int axis
    span.start = <size_t>cnp.PyArray_DATA(array)
    span.stop = span.start + cnp.PyArray_ITEMSIZE(array)
    for axis in range(cnp.PyArray_NDIM(array)):
        reach = (cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis)
        span.start += min(reach, 0)
        span.stop += max(reach, 0)
    return span
