# Windows along one axis, as in ndnn._core.problems.Axis.

cdef struct Axis:  # tap j of output i reads input i * stride + j * dilation - before
    Py_ssize_t size, out, kernel, stride, dilation, before, after


cdef inline Py_ssize_t span(const Axis* axis) noexcept nogil:
    return (axis.kernel - 1) * axis.dilation + 1
