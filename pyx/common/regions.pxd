# Regions of scratch as pointers.
#
# Each kind of task has one function that takes all of its regions. A task calls it on its thread's scratch. The code
# that starts the tasks calls it on no memory, and gives the task runner the `scratch` that this leaves.
from common.scratch cimport Scratch, no_scratch, reserve

cdef struct Regions:
    size_t start  # an address, or 0 if the regions are only being measured
    Scratch scratch  # those taken so far


cdef inline Regions regions_at(const void* memory) noexcept nogil:
    cdef Regions regions
    regions.start = <size_t>memory
    regions.scratch = no_scratch()
    return regions


cdef inline void* take_region(Regions* regions, Py_ssize_t size) noexcept nogil:
    """The next `size` bytes. As for `reserve`, a vector may spill past them."""
    return <void*>(regions.start + reserve(&regions.scratch, size))
