# Which axes Winograd suits, how it tiles them, and which weights each point multiplies: its slots.
#
# Winograd needs a stride of 1, so a strided filter is a sum of phases. A filter with too many taps for the points is a
# sum of pieces. A finite point has a slot for each phase of each piece. The point at infinity picks a polynomial's
# last tap, so it has one only for the longest phases of the last piece.
#
# A phase of one tap has the same weight at every point, so the forward pass stores it once. That gains up to 16% on
# a ResNet's strided layers.
from common.axis cimport Axis, span
from common.integers cimport ceil_div
from conv.plan cimport new_indices
from conv.problem cimport DEPTH, HEIGHT, WIDTH
from conv.scheme cimport AxisScheme, Scheme, axis_scheme, resize_box, slot_count, tap_position

cdef struct Slot:  # along one axis
    Py_ssize_t piece, phase

cdef struct Slots:  # of all three axes, point by point
    Py_ssize_t* point_starts  # where each point's slots start in the next two, and then where the last one's end
    Py_ssize_t* pixels  # of the operand at that point, that each slot meets in the product's first row
    Py_ssize_t* places  # of each slot's weights in a packed panel, in the order that points first use them
    Py_ssize_t* place_by_number  # for the stored slots, as (depth, height, width)


cdef inline bint has_inner_pixels(const Axis* window) noexcept nogil:
    """Whether every window holds an input that is far enough from both ends to meet all the taps."""
    return window.out * window.stride - (span(window) - window.stride) >= max(window.stride, window.dilation)


cdef inline Py_ssize_t longest_phase(const Axis* window) noexcept nogil:
    """Its taps."""
    return ceil_div(window.kernel, window.stride)


cdef inline Py_ssize_t long_phases(const Axis* window) noexcept nogil:
    """How many phases are that long. They are the first."""
    return (window.kernel - 1) % window.stride + 1


cdef inline bint suits_winograd(const Axis* window, Py_ssize_t points) noexcept nogil:
    if window.kernel <= window.stride or min(window.stride, window.dilation) > 1 or not has_inner_pixels(window):
        return False
    # Pieces must fill their tiles, or the transform would read inputs that the guard does not look at.
    return longest_phase(window) < points or longest_phase(window) % (points // 2) == 1


cdef inline Py_ssize_t lone_phases(const Axis* window) noexcept nogil:
    """Those of one tap, beside others of two."""
    return window.stride - long_phases(window) if longest_phase(window) == 2 else 0


cdef inline AxisScheme winograd_axis(Axis window, Py_ssize_t points) noexcept nogil:
    """With a box of one unit."""
    cdef AxisScheme axis = axis_scheme(window, 1)
    cdef Py_ssize_t taps = longest_phase(&window)
    if points == 1:
        return axis
    axis.points, axis.interleave = points, window.stride * window.dilation
    if taps < points:
        axis.tile = points + 1 - taps
    else:
        axis.tile = points // 2
        axis.pieces = taps // axis.tile
    axis.unit, axis.unit_rows = axis.tile * window.dilation, window.dilation
    axis.units = ceil_div(window.out, axis.unit)
    axis.slots = (points - 1) * axis.pieces * window.stride + long_phases(&window)
    axis.stored = axis.slots - (points - 2) * lone_phases(&window)
    cdef Py_ssize_t spare_outputs = (axis.units * axis.unit - window.out) // window.dilation  # of each last tile
    axis.ends_short = spare_outputs >= 1
    if spare_outputs >= 2:
        axis.lead = window.dilation
    resize_box(&axis, 1)
    return axis


cdef inline Py_ssize_t point_count(const Scheme* scheme) noexcept nogil:
    return scheme.axes[HEIGHT].points * scheme.axes[WIDTH].points


cdef inline int transformed_axes(const Scheme* scheme) noexcept nogil:
    return <int>(scheme.axes[HEIGHT].points > 1) + <int>(scheme.axes[WIDTH].points > 1)


cdef inline Py_ssize_t slots_at(const AxisScheme* axis, Py_ssize_t point) noexcept nogil:
    if axis.points == 1:
        return axis.window.kernel
    if point == axis.points - 1:
        return long_phases(&axis.window)
    return axis.pieces * axis.window.stride


cdef inline Slot slot_at(const AxisScheme* axis, Py_ssize_t point, Py_ssize_t index) noexcept nogil:
    if point == axis.points - 1:
        return Slot(piece=axis.pieces - 1, phase=index)
    return Slot(piece=index // axis.window.stride, phase=index % axis.window.stride)


cdef inline Py_ssize_t slot_pixel(const AxisScheme* axis, Py_ssize_t point, Py_ssize_t index) noexcept nogil:
    if axis.points == 1:
        return tap_position(axis, index) * axis.operand_pitch
    cdef Slot slot = slot_at(axis, point, index)
    return (slot.piece * axis.interleave + slot.phase) * axis.operand_pitch


cdef inline Py_ssize_t slot_number(const AxisScheme* axis, Py_ssize_t point, Py_ssize_t index) noexcept nogil:
    """Among the axis's stored slots. Those that points share are the first point's last."""
    if point == 0:
        return index
    cdef Py_ssize_t shared = (axis.slots - axis.stored) // (axis.points - 2)
    cdef Py_ssize_t own = slots_at(axis, 0) - shared
    return index if index >= own else shared + point * own + index


cdef inline int list_slots(Slots* slots, const Scheme* scheme, list tables) except -1:
    cdef const AxisScheme* d = &scheme.axes[DEPTH]
    cdef const AxisScheme* h = &scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &scheme.axes[WIDTH]
    cdef Py_ssize_t point, down, across, z, y, x, number, count = 0, places = 0
    cdef Py_ssize_t stored = d.stored * h.stored * w.stored
    slots.point_starts = new_indices(tables, point_count(scheme) + 1)
    slots.pixels = new_indices(tables, <Py_ssize_t>slot_count(scheme))
    slots.places = new_indices(tables, <Py_ssize_t>slot_count(scheme))
    slots.place_by_number = new_indices(tables, stored)
    for number in range(stored):
        slots.place_by_number[number] = -1
    for point in range(point_count(scheme)):
        down, across = point // w.points, point % w.points
        for z in range(d.slots):
            for y in range(slots_at(h, down)):
                for x in range(slots_at(w, across)):
                    number = (z * h.stored + slot_number(h, down, y)) * w.stored + slot_number(w, across, x)
                    if slots.place_by_number[number] < 0:
                        slots.place_by_number[number] = places
                        places += 1
                    slots.pixels[count] = slot_pixel(d, 0, z) + slot_pixel(h, down, y) + slot_pixel(w, across, x)
                    slots.places[count] = slots.place_by_number[number]
                    count += 1
        slots.point_starts[point + 1] = count
    return 0
