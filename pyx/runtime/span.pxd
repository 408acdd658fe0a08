# The memory that an array reaches.
cimport numpy as cnp

cdef struct Extent:  # of an array on any device
    size_t data
    Py_ssize_t itemsize, rank
    const cnp.npy_intp* shape
    const cnp.npy_intp* strides

cdef struct Span:
    size_t start, stop


cdef inline Extent extent_of(cnp.ndarray array) noexcept:
    return Extent(data=<size_t>cnp.PyArray_DATA(array), itemsize=cnp.PyArray_ITEMSIZE(array),
                  rank=cnp.PyArray_NDIM(array), shape=cnp.PyArray_DIMS(array), strides=cnp.PyArray_STRIDES(array))


cdef inline Span span_of(Extent array) noexcept:
    """It means nothing for an empty array."""
    cdef Span span = Span(start=array.data, stop=array.data + array.itemsize)
    cdef Py_ssize_t axis, reach
    for axis in range(array.rank):
        reach = (array.shape[axis] - 1) * array.strides[axis]
        span.start += min(reach, 0)
        span.stop += max(reach, 0)
    return span
