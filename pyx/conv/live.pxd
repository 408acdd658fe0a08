# A tap is *live* for an output if it meets x there, and not zero padding. This finds where taps are live.
from common.axis cimport ZEROS, Axis
from common.integers cimport Range, ceil_div
from conv.problem cimport AXES, DEPTH, Problem, input_at

cdef enum:
    SAMPLED_TAPS = 32  # along an axis, by which an estimate goes

cdef extern from *:
    const double MOST_LIVE_SHARE "0.8"  # with more, skipping the rest cannot repay its shorter products


cdef inline Range steps_inside(Py_ssize_t origin, Py_ssize_t step, Py_ssize_t count, Py_ssize_t size) noexcept nogil:
    """The i below `count` for which `origin + i * step` is an index below `size`."""
    cdef Py_ssize_t start = min(ceil_div(max(-origin, 0), step), count)
    cdef Py_ssize_t stop = min(ceil_div(max(size - origin, 0), step), count)
    return Range(start=start, stop=max(start, stop))


cdef inline Range live_taps(const Axis* window, Py_ssize_t output) noexcept nogil:
    return steps_inside(input_at(window, output, 0), window.dilation, window.kernel, window.size)


cdef inline Range live_outputs(const Axis* window, Py_ssize_t tap, Py_ssize_t first, Py_ssize_t count) noexcept nogil:
    """Of so many outputs, counted from the first, those for which the tap is live."""
    return steps_inside(input_at(window, first, tap), window.stride, count, window.size)


cdef inline double live_share_along(const Axis* window) noexcept nogil:
    cdef Py_ssize_t i, samples = min(window.kernel, <Py_ssize_t>SAMPLED_TAPS)
    cdef double live = 0
    cdef Range outputs
    for i in range(samples):
        outputs = live_outputs(window, (2 * i + 1) * window.kernel // (2 * samples), 0, window.out)
        live += outputs.stop - outputs.start
    return live / samples / window.out


cdef inline double live_share(const Problem* problem) noexcept nogil:
    """Of all the multiplications."""
    cdef double share = 1
    cdef int a
    if problem.padding_mode == ZEROS:
        for a in range(DEPTH, AXES):
            share *= live_share_along(&problem.windows[a])
    return share
