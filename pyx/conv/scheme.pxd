# How a convolution is cut into boxes and tasks, and what a box stages. docs/architecture.md has a picture.
from common.axis cimport Axis, span
from common.integers cimport ceil_div, even_part, round_up
from conv.problem cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, Problem

cdef struct AxisScheme:
    Axis window
    # A unit is the outputs that are computed together: `lanes` of them, or a Winograd tile for each step of a dilation.
    Py_ssize_t lanes, unit, units, box_units
    Py_ssize_t unit_rows  # rows of the product in a unit
    # Winograd makes `tile` outputs from `points` inputs, `interleave` apart. All three are 1 on any other axis.
    Py_ssize_t points, tile, interleave
    Py_ssize_t pieces  # a filter too long for the points is cut into so many, each of which reads the next tile
    Py_ssize_t slots  # weights along this axis that a unit is multiplied by
    Py_ssize_t stored  # those that differ, and so are packed
    Py_ssize_t lead  # outputs that the first unit has before the real ones; see methods/winograd/edges.pxd
    bint ends_short  # whether the last output of each of the last unit's tiles is past the real ones
    # Staged element (s, i), for s < segments and i < length, is input element origin + s * segment_step + i * step.
    Py_ssize_t segments, segment_step, length, step, extent
    Py_ssize_t advance  # staged elements from one output to the next
    Py_ssize_t operand_extent  # the axis's length in the product's operand: as staged, or at one point
    Py_ssize_t pitch, operand_pitch  # pixels from one element to the next, as staged and in the operand

cdef struct Scheme:
    AxisScheme[AXES] axes
    Py_ssize_t box_groups  # groups that are staged together
    Py_ssize_t task_outputs  # output channels in a task
    bint has_planes  # whether the staged inputs and the sums are a plane for each channel, or else pixels of channels


cdef inline void set_staging(AxisScheme* axis, Py_ssize_t segments, Py_ssize_t segment_step, Py_ssize_t length,
                             Py_ssize_t step) noexcept nogil:
    axis.segments, axis.segment_step, axis.length, axis.step = segments, segment_step, length, step
    axis.operand_extent = axis.extent = segments * length
    axis.advance = axis.window.stride // step


cdef inline void resize_box(AxisScheme* axis, Py_ssize_t units) noexcept nogil:
    """Give the box so many units, and stage the fewest elements that serve them."""
    cdef Py_ssize_t stride = axis.window.stride, outputs = units * axis.unit, reach = span(&axis.window) - 1
    cdef Py_ssize_t tiles = units + axis.pieces - 1
    axis.box_units = units
    if axis.points > 1:
        set_staging(axis, 1, 0, ((tiles - 1) * axis.tile + axis.points) * axis.interleave, 1)
        axis.operand_extent = tiles * axis.interleave
        return
    if axis.lanes > 1:  # a segment for each phase of the stride makes every tap contiguous
        set_staging(axis, min(stride, reach + 1), 1, outputs + reach // stride, stride)
    else:
        set_staging(axis, 1, 0, (outputs - 1) * stride + reach + 1, 1)
    if axis.extent > <double>axis.window.kernel * outputs:  # most of that is never read, so stage each tap's inputs
        set_staging(axis, axis.window.kernel, axis.window.dilation, outputs, stride)


cdef inline AxisScheme axis_scheme(Axis window, Py_ssize_t lanes) noexcept nogil:
    """An axis that is summed tap by tap, `lanes` outputs at a time, with a box of one unit."""
    cdef AxisScheme axis
    axis.window = window
    axis.lanes = axis.unit = lanes
    axis.units = ceil_div(window.out, lanes)
    axis.points = axis.tile = axis.interleave = axis.unit_rows = axis.pieces = axis.pitch = axis.operand_pitch = 1
    axis.slots = axis.stored = window.kernel
    axis.lead, axis.ends_short = 0, False
    resize_box(&axis, 1)
    return axis


cdef inline Scheme plain_scheme(const Problem* problem, Py_ssize_t task_outputs) noexcept nogil:
    """A box of one output of one group."""
    cdef Scheme scheme
    cdef int a
    for a in range(AXES):
        scheme.axes[a] = axis_scheme(problem.windows[a], 1)
    scheme.box_groups, scheme.task_outputs, scheme.has_planes = 1, task_outputs, False
    return scheme


cdef inline Py_ssize_t fit_task_outputs(const Problem* problem, Py_ssize_t most, Py_ssize_t unit) noexcept nogil:
    """About `most` or fewer, in whole units. With channels first a task has whole blocks, to weave their phases."""
    cdef Py_ssize_t whole = unit
    if problem.phases > 1 and not problem.y_channels_last:
        while whole % (problem.phases * problem.block):
            whole += unit
    return min(even_part(problem.outputs, most, whole), round_up(problem.outputs, unit))


cdef inline void set_pitches(Scheme* scheme) noexcept nogil:
    cdef Py_ssize_t pitch = 1, operand_pitch = 1
    cdef AxisScheme* axis
    cdef int a
    for a in range(WIDTH, BATCH, -1):
        axis = &scheme.axes[a]
        axis.pitch, axis.operand_pitch = pitch, operand_pitch
        pitch *= axis.extent
        operand_pitch *= axis.operand_extent
    scheme.axes[BATCH].pitch, scheme.axes[BATCH].operand_pitch = pitch, operand_pitch


cdef inline Py_ssize_t box_length(const AxisScheme* axis) noexcept nogil:
    """The outputs of a whole box."""
    return axis.box_units * axis.unit


cdef inline Py_ssize_t box_pixels(const Scheme* scheme) noexcept nogil:
    cdef Py_ssize_t a, pixels = 1
    for a in range(AXES):
        pixels *= box_length(&scheme.axes[a])
    return pixels


cdef inline Py_ssize_t box_rows(const Scheme* scheme) noexcept nogil:
    """Of a whole box's product."""
    cdef Py_ssize_t a, rows = 1
    for a in range(AXES):
        rows *= scheme.axes[a].box_units * scheme.axes[a].unit_rows
    return rows


cdef inline Py_ssize_t boxes_in_group(const Scheme* scheme) noexcept nogil:
    cdef Py_ssize_t a, boxes = 1
    for a in range(AXES):
        boxes *= ceil_div(scheme.axes[a].units, scheme.axes[a].box_units)
    return boxes


cdef inline bint is_one_box(const Scheme* scheme, int first_axis) noexcept nogil:
    """Whether a box spans the result on all axes from that one on."""
    cdef int a
    for a in range(first_axis, AXES):
        if scheme.axes[a].box_units < scheme.axes[a].units:
            return False
    return True


cdef inline Py_ssize_t staged_pixels(const Scheme* scheme) noexcept nogil:
    return scheme.axes[BATCH].extent * scheme.axes[BATCH].pitch


cdef inline Py_ssize_t operand_pixels(const Scheme* scheme) noexcept nogil:
    return scheme.axes[BATCH].operand_extent * scheme.axes[BATCH].operand_pitch


cdef inline double slot_count(const Scheme* scheme) noexcept nogil:
    return <double>scheme.axes[DEPTH].slots * scheme.axes[HEIGHT].slots * scheme.axes[WIDTH].slots


cdef inline double stored_count(const Scheme* scheme) noexcept nogil:
    return <double>scheme.axes[DEPTH].stored * scheme.axes[HEIGHT].stored * scheme.axes[WIDTH].stored


cdef inline Py_ssize_t tap_position(const AxisScheme* axis, Py_ssize_t tap) noexcept nogil:
    """Where a tap of the box's first output is staged along the axis."""
    cdef Py_ssize_t offset = tap * axis.window.dilation
    if axis.segments == axis.window.kernel and axis.segment_step == axis.window.dilation:
        return tap * axis.length
    return offset % axis.step * axis.length + offset // axis.step


cdef inline Py_ssize_t tap_pixel(const Scheme* scheme, Py_ssize_t tap) noexcept nogil:
    """The same in pixels, for a tap that is counted through all axes."""
    cdef const AxisScheme* axis
    cdef Py_ssize_t pixel = 0
    cdef int a
    for a in range(WIDTH, BATCH, -1):
        axis = &scheme.axes[a]
        pixel += tap_position(axis, tap % axis.window.kernel) * axis.pitch
        tap //= axis.window.kernel
    return pixel
