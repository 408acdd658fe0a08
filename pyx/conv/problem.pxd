# A convolution's shapes and options, as in ndnn._core.problems.ConvProblem. The batch is one more axis.
from common.activation cimport Activation
from common.axis cimport Axis, PaddingMode
from common.storage cimport NATIVE, Storage

cdef enum:  # the axes of a box
    BATCH
    DEPTH
    HEIGHT
    WIDTH
    AXES

cdef struct Placement:  # output i of phase p goes to element start + i * step + p of an axis of y that has `size`
    Py_ssize_t size, start, step, phases

cdef struct Problem:
    Axis[AXES] windows
    Placement[AXES] placements
    bint is_placed  # whether the placements are other than one output to each element
    Py_ssize_t groups, channels, outputs  # the last two within a group
    Py_ssize_t y_channels
    Py_ssize_t phases  # of all axes together
    Py_ssize_t block  # the channels of y whose phases are neighbouring filters
    bint x_channels_last, y_channels_last
    bint prepared  # whether the weights serve many calls
    Storage storage
    PaddingMode padding_mode
    Activation activation


cdef inline Py_ssize_t tap_count(const Problem* problem) noexcept nogil:
    return problem.windows[DEPTH].kernel * problem.windows[HEIGHT].kernel * problem.windows[WIDTH].kernel


cdef inline Py_ssize_t filter_size(const Problem* problem) noexcept nogil:
    return problem.channels * tap_count(problem)


cdef inline Py_ssize_t weight_size(const Problem* problem) noexcept nogil:
    return problem.groups * problem.outputs * filter_size(problem)


cdef inline bint is_depthwise(const Problem* problem) noexcept nogil:
    return problem.channels == 1 and problem.outputs == 1 and problem.groups > 1


cdef inline bint widens(const Problem* problem) noexcept nogil:
    """Whether the arrays are stored in another type than the compute type."""
    return problem.storage != NATIVE


cdef inline Py_ssize_t x_pixels(const Problem* problem) noexcept nogil:
    """In one channel of one sample."""
    return problem.windows[DEPTH].size * problem.windows[HEIGHT].size * problem.windows[WIDTH].size


cdef inline Py_ssize_t y_pixels(const Problem* problem) noexcept nogil:
    return problem.placements[DEPTH].size * problem.placements[HEIGHT].size * problem.placements[WIDTH].size


cdef inline Py_ssize_t y_row_step(const Problem* problem) noexcept nogil:
    """The pixels of y from one row of outputs to the next."""
    return problem.placements[HEIGHT].step * problem.placements[WIDTH].size


cdef inline double outputs_in_plane(const Problem* problem) noexcept nogil:
    return <double>problem.windows[DEPTH].out * problem.windows[HEIGHT].out * problem.windows[WIDTH].out


cdef inline double elements_moved(const Problem* problem) noexcept nogil:
    """Those that a call reads from x and writes to y."""
    cdef double in_group = <double>problem.channels * x_pixels(problem) + problem.outputs * outputs_in_plane(problem)
    return in_group * problem.groups * problem.windows[BATCH].out


cdef inline Py_ssize_t input_at(const Axis* window, Py_ssize_t output, Py_ssize_t tap) noexcept nogil:
    return output * window.stride - window.before + tap * window.dilation


cdef inline Py_ssize_t placed_pixel(const Problem* problem, Py_ssize_t z, Py_ssize_t y, Py_ssize_t x) noexcept nogil:
    """Where an output goes in one channel of one sample of y."""
    cdef const Placement* d = &problem.placements[DEPTH]
    cdef const Placement* h = &problem.placements[HEIGHT]
    cdef const Placement* w = &problem.placements[WIDTH]
    cdef Py_ssize_t row = (d.start + z * d.step) * h.size + h.start + y * h.step
    return row * w.size + w.start + x * w.step


cdef inline bint is_cropped(const Problem* problem) noexcept nogil:
    """Whether some outputs have no place in y."""
    cdef const Placement* place
    cdef int a
    for a in range(DEPTH, AXES):
        place = &problem.placements[a]
        if place.start < 0 or place.start + (problem.windows[a].out - 1) * place.step + place.phases > place.size:
            return True
    return False
