# Split-K: tasks sum parts of a product's terms, and the parts are then added in order, whatever the threads.
from common.storage cimport NATIVE, load, store
from common.vector cimport LANES, out_of_line, real, vec

cdef struct Parts:
    real* sums  # (count, size)
    Py_ssize_t count, size


cdef inline out_of_line add_parts(Parts parts, Py_ssize_t first, Py_ssize_t length, real* totals) noexcept nogil:
    """Add up `length` elements of every part, from `first` on."""
    cdef Py_ssize_t at, part
    cdef vec total
    for at from 0 <= at < length by LANES:
        total = load(parts.sums, first + at, length - at, NATIVE)
        for part in range(1, parts.count):
            total = total + load(parts.sums, part * parts.size + first + at, length - at, NATIVE)
        store(totals, at, total, length - at, NATIVE)
