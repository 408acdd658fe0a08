# Lists the cache lines of users' arrays that a task is about to need, so that memory works while the product runs.
from common.storage cimport Storage, element
from common.vector cimport CACHE_LINE, out_of_line
from conv.box cimport locate_box
from conv.plan cimport ConvBox, ConvJob, Plan
from conv.problem cimport AXES
from conv.scheme cimport AxisScheme
from conv.stage cimport origin_of, staged_reach
from product.engine cimport Fetch

cdef enum:
    MOST_FETCHED = 4096  # lines in a task; more would push its own data out of cache

cdef struct Region:  # a box of an array's pixels, and a range of its channels
    Py_ssize_t[AXES] size, first, count
    Py_ssize_t channels, first_channel, channel_count
    bint channels_last


cdef inline out_of_line list_lines(Fetch* fetch, const void* array, const Region* r, Storage storage) noexcept nogil:
    cdef Py_ssize_t[5] first, count, size
    cdef Py_ssize_t a, i, n, j, k, m, run, at
    cdef int channel_axis = 4 if r.channels_last else 1
    for a in range(AXES):
        i = a + (a >= channel_axis)
        first[i], count[i], size[i] = r.first[a], r.count[a], r.size[a]
    first[channel_axis], count[channel_axis], size[channel_axis] = r.first_channel, r.channel_count, r.channels
    run = count[4]
    i = 4
    while i > 0 and count[i] == size[i]:  # whole inner axes are one run
        i -= 1
        run *= count[i]
    for a in range(i, 4):
        count[a] = 1
    cdef const char* line
    cdef const char* stop
    cdef const char** listed = fetch.stop
    cdef const char** full = fetch.next + <Py_ssize_t>MOST_FETCHED
    for n in range(first[0], first[0] + count[0]):
        for j in range(first[1], first[1] + count[1]):
            for k in range(first[2], first[2] + count[2]):
                for m in range(first[3], first[3] + count[3]):
                    at = (((n * size[1] + j) * size[2] + k) * size[3] + m) * size[4] + first[4]
                    line = <const char*>(<size_t>element(array, at, storage) & ~<size_t>(CACHE_LINE - 1))
                    stop = element(array, at + run, storage)
                    while line < stop and listed < full:
                        listed[0] = line
                        listed += 1
                        line += CACHE_LINE
    fetch.stop = listed


cdef inline out_of_line list_output(Fetch* fetch, const ConvJob* job, const ConvBox* box, Py_ssize_t first,
                                    Py_ssize_t channels) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef Region r
    cdef int a
    for a in range(AXES):
        r.size[a], r.first[a] = plan.scheme.axes[a].window.out, max(box.first[a], 0)
        r.count[a] = box.first[a] + box.count[a] - r.first[a]
    r.channels, r.first_channel, r.channel_count = plan.problem.y_channels, first, channels
    r.channels_last = plan.problem.y_channels_last
    list_lines(fetch, job.y, &r, plan.problem.storage)
    if job.residual and job.residual != job.y:
        list_lines(fetch, job.residual, &r, plan.problem.storage)


cdef inline out_of_line list_input(Fetch* fetch, const ConvJob* job, Py_ssize_t index) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const AxisScheme* axis
    cdef ConvBox box
    cdef Region r
    cdef Py_ssize_t origin, reach
    cdef int a
    locate_box(plan, index, &box)
    for a in range(AXES):
        axis = &plan.scheme.axes[a]
        origin, reach = origin_of(plan.scheme.axes, &box, a), staged_reach(plan.scheme.axes, &box, a)
        if reach > 2 * axis.segments * axis.length:  # most of it is never read
            return
        r.size[a], r.first[a] = axis.window.size, max(origin, 0)
        r.count[a] = min(origin + reach, axis.window.size) - r.first[a]
        if r.count[a] <= 0:
            return
    r.channels, r.channels_last = plan.problem.groups * plan.problem.channels, plan.problem.x_channels_last
    r.first_channel, r.channel_count = box.group * plan.problem.channels, box.groups * plan.problem.channels
    list_lines(fetch, job.x, &r, plan.problem.storage)
