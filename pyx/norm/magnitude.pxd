# The largest magnitude in an array. Each task searches a share of it, and the same loop then searches what they found.
# NaN counts as the largest. It assumes a dense array that is not empty.
from libc.math cimport isnan

from common.storage cimport Storage, for_storage, load
from common.tasks cimport Worker
from common.vector cimport LANES, out_of_line, real, v_abs, v_all, v_lane, v_max, v_or_nan, vec

cdef enum:
    MOST_SEARCHES = 128  # so that their results fit on the stack

cdef struct Search:
    const char* x
    Storage storage
    Py_ssize_t size, share
    real* found


cdef inline void largest_magnitude(const char* x, Py_ssize_t at, Py_ssize_t stop, real* found,
                                   Storage storage) noexcept nogil:
    cdef vec first, second, largest = v_all(0)
    cdef real result = 0
    cdef int lane
    while at < stop:
        first = second = v_abs(load(x, at, stop - at, storage))
        if at + LANES < stop:
            second = v_abs(load(x, at + LANES, stop - at - LANES, storage))
        largest = v_or_nan(v_max(v_max(first, second), largest), first, second)
        at += 2 * LANES
    for lane in range(LANES):
        if v_lane(largest, lane) > result or isnan(v_lane(largest, lane)):
            result = v_lane(largest, lane)
    found[0] = result


cdef inline out_of_line search_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Search* search = <const Search*>context
    cdef Py_ssize_t start = index * search.share, stop = min(start + search.share, search.size)
    for_storage(search.storage, largest_magnitude, search.x, start, stop, search.found + index)
