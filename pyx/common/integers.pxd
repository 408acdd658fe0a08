# The integer arithmetic of tiling.

cdef struct Range:
    Py_ssize_t start, stop


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t round_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return ceil_div(a, b) * b


cdef inline Py_ssize_t even_part(Py_ssize_t total, Py_ssize_t most, Py_ssize_t unit) noexcept nogil:
    """The size, in whole units, that cuts `total` most evenly into parts of about `most` or less."""
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit)
