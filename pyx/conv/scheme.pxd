# A way to compute a convolution, and the sizes that follow from it. docs/architecture.md has a picture.
from common.axis cimport Axis, span
from common.integers cimport ceil_div

cdef enum Method:  # as in ndnn._cpu.conv.scheme
    DIRECT  # vectors along output channels
    WINOGRAD  # the same, between transforms
    DOTS  # vectors along the sum, on weights that are not packed
    DEPTHWISE  # vectors along groups of one channel
    STAGED_DEPTHWISE  # the same, where x or y is channels first
    PLANAR  # vectors along the width

cdef enum:  # the axes of a box
    BATCH
    DEPTH
    HEIGHT
    WIDTH
    AXES

cdef struct Problem:
    Axis[AXES] windows
    Py_ssize_t groups, channels, outputs  # the last two within a group
    bint x_channels_last, y_channels_last, prepared
    bint pads_with_zeros
    bint is_spread  # whether neighbouring outputs of a row are apart in y
    bint is_cropped  # whether some outputs have no place in y
    Py_ssize_t phases, block  # as in ConvPlan
    bint is_float32  # float16 is computed in float32, but has a wider bound
    bint widens  # whether x is stored in another type than it is computed in

cdef struct Target:  # the variant of the kernels that is planned for
    Py_ssize_t lanes, itemsize, panel, tile_rows, widest, few_channels, chunk

cdef struct AxisScheme:
    Axis window
    # A unit is the outputs that are computed together: `lanes` of them, or a Winograd tile for each step of a dilation.
    Py_ssize_t lanes, unit, units, box_units
    Py_ssize_t unit_rows  # rows of the product in a unit
    Py_ssize_t points, tile, interleave  # Winograd makes `tile` outputs from `points` inputs, `interleave` apart
    Py_ssize_t pieces  # a filter too long for the points is cut into so many, each of which reads the next tile
    Py_ssize_t slots  # weights along this axis that a unit is multiplied by
    Py_ssize_t stored  # those that differ, and so are packed
    Py_ssize_t lead  # outputs that the first unit has before the real ones; see edges.pxd
    bint ends_short  # whether the last output of each of the last unit's tiles is past the real ones
    # Staged element (s, i), for s < segments and i < length, is input element origin + s * segment_step + i * step.
    Py_ssize_t segments, segment_step, length, step, extent
    Py_ssize_t advance  # staged elements from one output to the next
    Py_ssize_t operand_extent  # the axis's length in the product's operand: as staged, or at one point
    Py_ssize_t pitch, operand_pitch  # pixels from one element to the next, as staged and in the operand
    Py_ssize_t inner_start, inner_stop  # the inputs that meet all the taps that any input does

cdef struct Scheme:
    Method method
    AxisScheme[AXES] axes
    Py_ssize_t box_groups  # groups that are staged together
    Py_ssize_t task_outputs  # output channels in a task


cdef inline Py_ssize_t filter_taps(const Problem* problem) noexcept nogil:
    return problem.windows[DEPTH].kernel * problem.windows[HEIGHT].kernel * problem.windows[WIDTH].kernel


cdef inline double slot_count(const Scheme* scheme) noexcept nogil:
    return <double>scheme.axes[DEPTH].slots * scheme.axes[HEIGHT].slots * scheme.axes[WIDTH].slots


cdef inline double stored_count(const Scheme* scheme) noexcept nogil:
    return <double>scheme.axes[DEPTH].stored * scheme.axes[HEIGHT].stored * scheme.axes[WIDTH].stored


cdef inline double needed_share(const AxisScheme* axis) noexcept nogil:
    """Of the multiplications that whole tiles would take."""
    cdef double at_zero = axis.pieces * axis.window.stride, at_infinity = axis.slots - (axis.points - 1) * at_zero
    return 1 - (at_zero * (axis.lead > 0) + at_infinity * axis.ends_short) / axis.slots / axis.units


cdef inline void set_pitches(Scheme* scheme) noexcept nogil:
    cdef Py_ssize_t axis, pitch = 1, operand_pitch = 1
    for axis in reversed(range(AXES)):
        scheme.axes[axis].pitch, scheme.axes[axis].operand_pitch = pitch, operand_pitch
        if axis != BATCH:
            pitch, operand_pitch = pitch * scheme.axes[axis].extent, operand_pitch * scheme.axes[axis].operand_extent
        if axis == WIDTH and scheme.method == PLANAR and scheme.axes[axis].segments > 1:  # see `stage_planes`
            pitch = operand_pitch = pitch + scheme.axes[axis].lanes


cdef inline bint has_inner_pixels(const Axis* window) noexcept nogil:
    """Whether every window holds an input that is far enough from both ends to meet all the taps."""
    return window.out * window.stride - (span(window) - window.stride) >= max(window.stride, window.dilation)


cdef inline bint stages_planes(const AxisScheme* axes, bint channels_last, bint pads_with_zeros) noexcept nogil:
    """Whether the planar method stages a channel at a time, or else a row of all channels at a time."""
    return pads_with_zeros and not channels_last and axes[HEIGHT].extent > 1 and axes[WIDTH].units > 1


cdef inline void set_staging(AxisScheme* axis, Py_ssize_t segments, Py_ssize_t segment_step, Py_ssize_t length,
                             Py_ssize_t step) noexcept nogil:
    axis.segments, axis.segment_step, axis.length, axis.step = segments, segment_step, length, step
    axis.operand_extent = axis.extent = segments * length
    axis.advance = axis.window.stride // step


cdef inline void resize_box(AxisScheme* axis, Py_ssize_t units) noexcept nogil:
    """Give the box so many units, and stage the fewest elements that serve them."""
    cdef Py_ssize_t stride = axis.window.stride, outputs = units * axis.unit, reach = span(&axis.window) - 1
    axis.box_units = units
    if axis.points > 1:
        set_staging(axis, 1, 0, ((units + axis.pieces - 2) * axis.tile + axis.points) * axis.interleave, 1)
        axis.operand_extent = (units + axis.pieces - 1) * axis.interleave
        return
    if axis.lanes > 1:  # a segment for each phase of the stride makes every tap contiguous
        set_staging(axis, min(stride, reach + 1), 1, outputs + reach // stride, stride)
    else:
        set_staging(axis, 1, 0, (outputs - 1) * stride + reach + 1, 1)
    if axis.extent > <double>axis.window.kernel * outputs:  # most of that is never read
        set_staging(axis, axis.window.kernel, axis.window.dilation, outputs, stride)


cdef inline AxisScheme axis_scheme(Axis window, Py_ssize_t points, Py_ssize_t lanes) noexcept nogil:
    """One axis with a box of one unit: computed directly, by Winograd with `points` points, or `lanes` at a time."""
    cdef AxisScheme axis
    cdef Py_ssize_t taps = ceil_div(window.kernel, window.stride)  # in the longest phases
    cdef Py_ssize_t longest_phases = (window.kernel - 1) % window.stride + 1
    axis.window, axis.points, axis.lanes = window, points, lanes
    axis.tile = axis.interleave = axis.unit_rows = axis.pieces = axis.pitch = axis.operand_pitch = 1
    axis.unit, axis.slots, axis.stored = lanes, window.kernel, window.kernel
    if points > 1:
        axis.tile = points + 1 - taps if taps < points else points // 2
        axis.pieces = 1 if taps < points else taps // axis.tile
        axis.interleave = window.stride * window.dilation
        axis.unit, axis.unit_rows = axis.tile * window.dilation, window.dilation
        # The point at infinity picks the last tap, which only the longest phases have.
        axis.slots = (points - 1) * axis.pieces * window.stride + longest_phases
        axis.stored = axis.slots - (points - 2) * (window.stride - longest_phases) * (taps == 2)
    axis.units = ceil_div(window.out, axis.unit)
    cdef Py_ssize_t spare = (axis.units * axis.unit - window.out) // window.dilation if points > 1 else 0
    axis.ends_short, axis.lead = spare >= 1, window.dilation if spare >= 2 else 0
    axis.inner_start, axis.inner_stop = 0, window.size
    if has_inner_pixels(&window):
        axis.inner_start = span(&window) - window.stride - window.before
        axis.inner_stop = window.out * window.stride - window.before
    resize_box(&axis, 1)
    return axis
