# What a convolution's tasks are told: the plan of its shapes, the arrays of one call, and the box in hand.
from common.activation cimport Activation
from common.axis cimport PaddingMode
from common.storage cimport Storage
from common.vector cimport real
from conv.scheme cimport AXES, DEPTH, HEIGHT, WIDTH, AxisScheme, Method
from product.tile cimport Run

cdef struct Filters:
    Py_ssize_t groups, outputs, channels  # the last two within a group
    Py_ssize_t depth, height, width
    Storage storage

cdef struct Mixes:  # how taps become the slots of packed weights
    Py_ssize_t height_slots, width_slots
    const real* height  # as (slots, taps). These three are NULL if a slot is a tap.
    const real* width
    const Py_ssize_t* slot_order

cdef struct Scratch:  # offsets in bytes; ndnn._cpu.conv.tables says what each holds
    Py_ssize_t box, row_at, y_at, needed, fetched, staged, sums, epilogue, windows, woven
    Py_ssize_t spectrum, products, between, energy, suspects, panels, packed, mixed
    Py_ssize_t end

cdef struct Placement:  # output i of phase p goes to element start + i * step + p of an axis of y that has `size`
    Py_ssize_t size, start, step, phases

cdef struct ConvPlan:
    AxisScheme[AXES] axes
    Placement[AXES] placements
    Py_ssize_t y_channels
    Py_ssize_t phases, block  # of all axes together; and the channels of y whose phases are neighbouring filters
    PaddingMode padding_mode
    Filters filters
    Activation activation
    Method method
    bint x_channels_last, y_channels_last, threaded
    bint reads_in_place  # whether x is already as it would be staged
    bint writes_in_place  # whether tiles are stored into y, in boxes that allow it
    Py_ssize_t box_groups, task_outputs, chunk
    Py_ssize_t fetching_tiles  # of the micro-kernel in a task, to spread fetching over; or 0 for none
    Py_ssize_t tap_groups  # for sliding tiles on a staged box, or else 0
    Py_ssize_t padded_once  # if all boxes have the same padding, the staged elements for a thread to clear at first
    Py_ssize_t panel_depth  # rows of a packed panel
    Py_ssize_t plane_stride, point_stride, window_stride  # in scratch, for PLANAR, WINOGRAD and DOTS
    Scratch scratch

cdef struct Stretch:  # terms of a point's sum whose weights are neighbouring rows of a packed panel
    Py_ssize_t point, first_row, depth

cdef struct ConvJob:
    const ConvPlan* plan
    const Py_ssize_t* taps  # where a window's elements are staged: as Runs, singly or as TapGroups, by the method
    const Py_ssize_t* axis_taps  # the same in pixels, along each axis in turn
    const Run* point_runs
    const Stretch* stretches  # of each point in turn, and then one past the last point
    const void* x
    const void* weight
    const real* packed  # or NULL if each task packs its own
    Mixes mixes
    const real* amplitudes  # how much each input channel counts in the result
    const real* scale
    const real* bias
    const void* residual
    void* y
    real gain  # a power of two that brings x near 1, for the guard

cdef struct Range:
    Py_ssize_t start, stop

cdef struct Rows:  # some of the rows of a box's product
    const Py_ssize_t* operand_at
    const Py_ssize_t* result_at
    Py_ssize_t count

cdef struct Box:
    Py_ssize_t[AXES] first, count, units  # the first output is negative where an axis has a lead
    Py_ssize_t[AXES] padded  # the count, in whole units
    Py_ssize_t group, groups
    const real* staged
    bint writes_in_place
    Py_ssize_t rows, pixels  # of the product, and of the padded box
    Py_ssize_t blank, spoilt  # outputs that Winograd must not be trusted with
    Rows[3][3] needed  # by the kind of point down and across; see edges.pxd
    Py_ssize_t listed_stride  # of the result, in those lists


cdef inline Py_ssize_t tap_count(const Filters* f) noexcept nogil:
    return f.depth * f.height * f.width


cdef inline Py_ssize_t placed_pixel(const ConvPlan* plan, Py_ssize_t z, Py_ssize_t y, Py_ssize_t x) noexcept nogil:
    """Where an output goes in one channel of one sample of y."""
    cdef const Placement* d = &plan.placements[DEPTH]
    cdef const Placement* h = &plan.placements[HEIGHT]
    cdef const Placement* w = &plan.placements[WIDTH]
    return ((d.start + z * d.step) * h.size + h.start + y * h.step) * w.size + w.start + x * w.step


cdef inline Py_ssize_t y_pixels(const ConvPlan* plan) noexcept nogil:
    return plan.placements[DEPTH].size * plan.placements[HEIGHT].size * plan.placements[WIDTH].size


cdef inline Py_ssize_t box_length(const AxisScheme* axis) noexcept nogil:
    """The outputs of a whole box."""
    return axis.box_units * axis.unit
