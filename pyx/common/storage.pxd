# Users' arrays, in the type that they are stored in. Kernels compute in `real`, and convert as they load and store.
#
# A loop takes its storage type as its last argument. `for_storage` calls it with a constant there, once for each type,
# so that every other type's branch is compiled away.
from libc.stdint cimport uint16_t, uint64_t
from libc.string cimport memcpy

from common.vector cimport (LANES, h_load, h_load_part, h_store, h_store_part, real, v_all, v_lane, v_load, v_load_part,
                            v_narrow, v_store, v_store_part, v_widen, vec)

cdef extern from "numpy/ndarraytypes.h" nogil:
    """
    #define NATIVE (REAL_BITS == 32 ? NPY_FLOAT : NPY_DOUBLE)
    #define is_float16(storage) (REAL_BITS == 32 && (storage) == NPY_HALF)
    #define for_storage(storage, loop, ...) \\
        (is_float16(storage) ? loop(__VA_ARGS__, NPY_HALF) : loop(__VA_ARGS__, NATIVE))
    """
    ctypedef int Storage "int"  # NumPy's number for the type: `dtype.num`
    const Storage NATIVE  # that of `real`
    const Storage NPY_HALF, NPY_FLOAT, NPY_DOUBLE
    bint is_float16(Storage storage)
    void for_storage(Storage storage, ...)  # the loop, and its other arguments

ctypedef fused Element:  # for a loop that needs a function of its own for each storage type
    real
    uint16_t


cdef inline Storage storage_of(const Element* array) noexcept nogil:
    return NATIVE if Element is real else NPY_HALF


cdef inline Py_ssize_t itemsize(Storage storage) noexcept nogil:
    return 2 if is_float16(storage) else <Py_ssize_t>sizeof(real)


cdef inline char* element(const void* array, Py_ssize_t at, Storage storage) noexcept nogil:
    return <char*>array + at * itemsize(storage)


cdef inline vec load(const void* array, Py_ssize_t at, Py_ssize_t count, Storage storage) noexcept nogil:
    """Read min(count, LANES) elements and nothing beyond them. The other lanes are 0."""
    if is_float16(storage):
        if count >= LANES:
            return v_widen(h_load(<const uint16_t*>array + at))
        return v_widen(h_load_part(<const uint16_t*>array + at, count))
    if count >= LANES:
        return v_load(<const real*>array + at)
    return v_load_part(<const real*>array + at, count)


cdef inline void store(void* array, Py_ssize_t at, vec v, Py_ssize_t count, Storage storage) noexcept nogil:
    """Write min(count, LANES) elements."""
    if is_float16(storage):
        if count >= LANES:
            h_store(<uint16_t*>array + at, v_narrow(v))
        else:
            h_store_part(<uint16_t*>array + at, v_narrow(v), count)
    elif count >= LANES:
        v_store(<real*>array + at, v)
    else:
        v_store_part(<real*>array + at, v, count)


cdef inline real load_one(const void* array, Py_ssize_t at, Storage storage) noexcept nogil:
    return v_lane(load(array, at, 1, storage), 0) if is_float16(storage) else (<const real*>array)[at]


cdef inline double from_float16(uint16_t bits) noexcept nogil:
    cdef uint64_t size = bits & 0x7fff, wide = size << 42 | <uint64_t>(bits >> 15) << 63
    cdef double value
    if size >= 0x7c00:
        wide |= <uint64_t>0x7ff << 52
    memcpy(&value, &wide, sizeof(value))
    return value * 2.0**1008  # the difference of the exponents' biases


cdef inline void load_doubles(const void* array, Py_ssize_t at, Py_ssize_t count, double* to,
                              Storage storage) noexcept nogil:
    """Read a small array of any float type, whatever `real` is."""
    cdef Py_ssize_t i
    if storage == NPY_HALF:
        for i in range(count):
            to[i] = from_float16((<const uint16_t*>array)[at + i])
    elif storage == NPY_FLOAT:
        for i in range(count):
            to[i] = (<const float*>array)[at + i]
    elif storage == NPY_DOUBLE:
        memcpy(to, <const double*>array + at, count * sizeof(double))


cdef inline void store_one(void* array, Py_ssize_t at, real value, Storage storage) noexcept nogil:
    if is_float16(storage):
        store(array, at, v_all(value), 1, storage)
    else:
        (<real*>array)[at] = value
