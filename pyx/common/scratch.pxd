# The layout of a thread's scratch. The code that uses a region reserves it, once for each plan, and keeps its offset.
from common.integers cimport ceil_div, round_up

cdef extern from *:
    """
    #ifdef __SANITIZE_ADDRESS__
    #define REDZONE_BYTES 512
    #else
    #define REDZONE_BYTES 0
    #endif
    """
    # Under AddressSanitizer, a gap of this size follows each region. The task runner poisons it.
    const Py_ssize_t REDZONE_BYTES

cdef enum:
    MOST_REGIONS = 24
    WIDEST_VECTOR_BYTES = 64

cdef struct Scratch:
    Py_ssize_t size  # in bytes, of all regions and their gaps
    int regions
    Py_ssize_t[MOST_REGIONS] region_ends


cdef inline Scratch no_scratch() noexcept nogil:
    cdef Scratch scratch
    scratch.size = scratch.regions = 0
    return scratch


cdef inline Py_ssize_t reserve(Scratch* scratch, Py_ssize_t size) noexcept nogil:
    """Add a region of `size` bytes, and give its offset. It starts on a cache line, and a vector may spill past it."""
    cdef Py_ssize_t start = scratch.size
    cdef Py_ssize_t end = start + round_up(size, WIDEST_VECTOR_BYTES) + WIDEST_VECTOR_BYTES
    if scratch.regions < MOST_REGIONS:  # any more would go unwatched
        scratch.region_ends[scratch.regions] = end
        scratch.regions += 1
    scratch.size = end + REDZONE_BYTES
    return start


cdef inline Py_ssize_t odd_lines(Py_ssize_t elements, Py_ssize_t itemsize) noexcept nogil:
    """A stride with a vector to spare, of an odd number of cache lines so that rows fall in different cache sets."""
    cdef Py_ssize_t line = WIDEST_VECTOR_BYTES // itemsize
    cdef Py_ssize_t lines = ceil_div(elements, line) + 1
    return (lines | 1) * line


cdef inline Scratch one_region(Py_ssize_t size) noexcept nogil:
    """A scratch whose only region starts at offset 0."""
    cdef Scratch scratch = no_scratch()
    reserve(&scratch, size)
    return scratch
