# Images of bool and of small integers, all of which float32 holds exactly.
#
# Pooling widens a box of one into scratch, and narrows its maxima again, so its other loops know only floats. A gather
# reads and writes them where they lie, with the vectors of gather/integers.pxd.
from libc.stdint cimport int8_t, int16_t, int32_t, uint8_t, uint16_t

from common.storage cimport Storage, itemsize
from common.vector cimport real

cdef extern from "numpy/ndarraytypes.h" nogil:
    """
    #define is_integer(storage) (REAL_BITS == 32 && (storage) <= NPY_USHORT)
    """
    const Storage NPY_BOOL, NPY_BYTE, NPY_UBYTE, NPY_SHORT
    bint is_integer(Storage storage)


cdef inline Py_ssize_t stored_size(Storage storage) noexcept nogil:
    if is_integer(storage):
        return 1 if storage <= NPY_UBYTE else 2
    return itemsize(storage)


cdef inline void widen_row(const char* source, real* target, Py_ssize_t length, Storage storage) noexcept nogil:
    cdef Py_ssize_t i
    if storage == NPY_BOOL:  # Pillow's true is 255
        for i in range(length):
            target[i] = <int32_t>(source[i] != 0)
    elif storage == NPY_BYTE:
        for i in range(length):
            target[i] = (<const int8_t*>source)[i]
    elif storage == NPY_UBYTE:
        for i in range(length):
            target[i] = (<const uint8_t*>source)[i]
    elif storage == NPY_SHORT:
        for i in range(length):
            target[i] = (<const int16_t*>source)[i]
    else:
        for i in range(length):
            target[i] = (<const uint16_t*>source)[i]


cdef inline void narrow_row(const real* source, char* target, Py_ssize_t length, Storage storage) noexcept nogil:
    """Each value is one of the type's own, so its sign needs no care."""
    cdef Py_ssize_t i
    if stored_size(storage) == 1:
        for i in range(length):
            (<uint8_t*>target)[i] = <int32_t>source[i]
    else:
        for i in range(length):
            (<uint16_t*>target)[i] = <int32_t>source[i]
