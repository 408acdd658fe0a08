# Small planes give a vector little to hold. So a box of them is transposed in scratch, where they are its channels.
#
# All of a plane from the box's first element to its last is moved. It assumes one channel, stored as `real`.
from common.move cimport move_in, move_out_plain, plain_move
from common.storage cimport NATIVE
from common.view cimport CHANNELS, DEPTH, PLANES, Buffer, View


cdef inline Py_ssize_t moved_length(const View* view) noexcept nogil:
    """Of each plane."""
    cdef Py_ssize_t dim, length = 1
    for dim in range(DEPTH, CHANNELS):
        length += (view.shape[dim] - 1) * view.strides[dim]
    return length


cdef inline View staged_view(const View* view, Buffer staged) noexcept nogil:
    """The transposition of `view`, in scratch."""
    cdef View transposed = view[0]
    cdef Py_ssize_t dim, planes = view.shape[PLANES]
    transposed.data = staged
    transposed.shape[PLANES] = 1
    transposed.shape[CHANNELS] = planes
    for dim in range(CHANNELS):
        transposed.strides[dim] *= planes
    return transposed


cdef inline View stage_planes(const View* source, Buffer staged) noexcept nogil:
    cdef Py_ssize_t planes = source.shape[PLANES], length = moved_length(source)
    move_in(plain_move(source.data.values, source.strides[PLANES], staged.values, planes, length, planes), True, NATIVE)
    return staged_view(source, staged)


cdef inline void emit_planes(Buffer staged, const View* target) noexcept nogil:
    cdef Py_ssize_t planes = target.shape[PLANES], length = moved_length(target)
    move_out_plain(plain_move(staged.values, planes, target.data.values, target.strides[PLANES], planes, length), True,
                   NATIVE)
