# The sliding tile: WIDEST neighbouring outputs, whose taps a stride apart share the pixels that they load.
# The depthwise methods, the sliding planar ones and their gradients are built on it.
from common.integers cimport ceil_div
from common.storage cimport Storage, load
from common.vector cimport likely, opaque_index, real, v_all, v_fma, v_load, v_once, vec
from conv.plan cimport Plan, new_table
from conv.problem cimport DEPTH, HEIGHT, WIDTH, filter_size
from conv.scheme cimport AxisScheme, tap_position
from product.registers cimport WIDEST, clear_sums

cdef enum:
    SHARING_TAPS = 5  # the most in a group

cdef extern from *:
    """
    #define for_tap_count(taps, loop, ...) \\
        (likely((taps) == 3) ? loop(__VA_ARGS__, 3) : (taps) == 5 ? loop(__VA_ARGS__, 5) : \\
         (taps) == 4 ? loop(__VA_ARGS__, 4) : (taps) == 2 ? loop(__VA_ARGS__, 2) : loop(__VA_ARGS__, 1))
    """
    void for_tap_count(Py_ssize_t taps, ...) noexcept nogil  # calls a loop with its arguments, and then a constant

cdef struct TapGroup:  # taps that share their loads
    Py_ssize_t x_at, weight_at
    Py_ssize_t taps
    size_t inside  # a bit for each of the pixels it loads that is not padding

cdef struct Sliding:
    const void* x
    const TapGroup* groups
    const TapGroup* groups_end
    Py_ssize_t x_step, weight_step  # between a group's pixels, and between its taps


cdef inline Py_ssize_t taps_in_group(const AxisScheme* axis, Py_ssize_t first_tap) noexcept nogil:
    if axis.window.dilation > 1:
        return 1
    return min(ceil_div(axis.window.kernel - first_tap, axis.window.stride), <Py_ssize_t>SHARING_TAPS)


cdef inline int slide_down(Sliding* sliding, const Plan* plan, Py_ssize_t tap_stride, list tables) except -1:
    """Set up tiles of WIDEST rows of a staged box, all but `x`. A filter's taps are `tap_stride` apart."""
    cdef const AxisScheme* d = &plan.scheme.axes[DEPTH]
    cdef const AxisScheme* h = &plan.scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &plan.scheme.axes[WIDTH]
    cdef TapGroup* group = <TapGroup*>new_table(tables, filter_size(&plan.problem) * sizeof(TapGroup))
    cdef Py_ssize_t plane, plane_at, phase, y, x, taps, row_at
    sliding.groups = group
    for plane in range(plan.problem.channels * d.window.kernel):
        plane_at = plane // d.window.kernel * plan.staging.plane_stride
        plane_at += tap_position(d, plane % d.window.kernel) * d.pitch
        for phase in range(min(h.window.stride, h.window.kernel)):
            y = phase
            while y < h.window.kernel:
                taps, row_at = taps_in_group(h, y), plane_at + tap_position(h, y) * h.pitch
                for x in range(w.window.kernel):
                    group.x_at = (row_at + tap_position(w, x)) * plan.staging.pixel
                    group.weight_at = ((plane * h.window.kernel + y) * w.window.kernel + x) * tap_stride
                    group.taps, group.inside = taps, <size_t>-1
                    group += 1
                y += taps * h.window.stride
    sliding.groups_end = group
    sliding.x_step = h.pitch * plan.staging.pixel
    sliding.weight_step = h.window.stride * w.window.kernel * tap_stride
    return 0


cdef inline void add_taps(const Sliding* s, const TapGroup* group, const real* weights, Py_ssize_t at, vec* sums,
                          Py_ssize_t count, Storage storage, bint planar, int taps) noexcept nogil:
    cdef vec[SHARING_TAPS] weight
    cdef vec value
    cdef int pixel, tap
    at += group.x_at
    weights += group.weight_at
    for tap in range(taps):
        weight[tap] = v_all(weights[tap * s.weight_step]) if planar else v_load(weights + tap * s.weight_step)
    for pixel in range(WIDEST + taps - 1):
        if planar or likely(group.inside >> pixel & 1):
            value = v_once(load(s.x, at, count, storage))
            for tap in range(taps):
                if 0 <= pixel - tap < WIDEST:
                    sums[pixel - tap] = v_fma(value, weight[tap], sums[pixel - tap])
        at = opaque_index(at + s.x_step)


cdef inline void slide(const Sliding* s, const real* weights, Py_ssize_t at, vec* sums, Py_ssize_t count,
                       Storage storage, bint planar) noexcept nogil:
    """Sum WIDEST neighbouring windows. If `planar`, a weight serves every lane and the input is staged."""
    cdef const TapGroup* group = s.groups
    clear_sums(sums, WIDEST)
    while group < s.groups_end:
        for_tap_count(group.taps, add_taps, s, group, weights, at, sums, count, storage, planar)
        group += 1
