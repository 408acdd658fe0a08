# A convolution works on boxes of outputs. This finds a box, and the rows of its product.
from common.integers cimport ceil_div
from common.scratch cimport no_scratch
from common.vector cimport out_of_line
from conv.cost cimport Setting
from conv.plan cimport ConvBox, Plan, reserve_indices
from conv.problem cimport BATCH, WIDTH
from conv.scheme cimport AxisScheme, Scheme, box_length, box_rows, boxes_in_group, set_pitches
from product.registers cimport WIDEST


cdef inline out_of_line start_plan(Plan* plan, const Setting* setting, const Scheme* scheme) noexcept nogil:
    """All that comes before a method's own preparations. `plan` starts as zeros."""
    plan.problem, plan.scheme = setting.problem, scheme[0]
    plan.engine, plan.float_engine = setting.engine, setting.float_engine
    plan.scratch = no_scratch()
    plan.staging.needs_zeros = True
    set_pitches(&plan.scheme)


cdef inline Py_ssize_t box_count(const Plan* plan) noexcept nogil:
    return ceil_div(plan.problem.groups, plan.scheme.box_groups) * boxes_in_group(&plan.scheme)


cdef inline Py_ssize_t take_groups(const Plan* plan, Py_ssize_t index, ConvBox* box) noexcept nogil:
    """Read the box's groups from the fastest digit of its index, and give the other digits."""
    cdef Py_ssize_t boxes = ceil_div(plan.problem.groups, plan.scheme.box_groups)
    box.group = index % boxes * plan.scheme.box_groups
    box.groups = min(plan.scheme.box_groups, plan.problem.groups - box.group)
    return index // boxes


cdef inline out_of_line locate_box(const Plan* plan, Py_ssize_t index, ConvBox* box) noexcept nogil:
    """Boxes are numbered in the order of x's memory."""
    cdef const AxisScheme* axis
    cdef Py_ssize_t boxes
    cdef int a
    box.index = index
    box.rows = box.pixels = 1
    if plan.problem.x_channels_last:
        index = take_groups(plan, index, box)
    for a in range(WIDTH, BATCH - 1, -1):
        if a == BATCH and not plan.problem.x_channels_last:
            index = take_groups(plan, index, box)
        axis = &plan.scheme.axes[a]
        boxes = ceil_div(axis.window.out, box_length(axis))
        box.first[a] = index % boxes * box_length(axis) - axis.lead
        index //= boxes
        box.count[a] = min(box_length(axis), axis.window.out - box.first[a])
        box.units[a] = ceil_div(box.count[a], axis.unit)
        box.padded[a] = box.units[a] * axis.unit
        box.rows *= box.units[a] * axis.unit_rows
        box.pixels *= box.padded[a]


cdef inline Py_ssize_t box_index(const Plan* plan, Py_ssize_t which_groups, Py_ssize_t number) noexcept nogil:
    """For `locate_box`, of the box with that number among those that have the same groups."""
    cdef Py_ssize_t sets = ceil_div(plan.problem.groups, plan.scheme.box_groups)
    cdef const AxisScheme* batch = &plan.scheme.axes[BATCH]
    cdef Py_ssize_t in_sample = boxes_in_group(&plan.scheme) // ceil_div(batch.units, batch.box_units)
    if plan.problem.x_channels_last:
        return number * sets + which_groups
    return (number // in_sample * sets + which_groups) * in_sample + number % in_sample


cdef inline Py_ssize_t reserve_row_list(Plan* plan) noexcept nogil:
    """A region with an index for each row of the product, and for WIDEST more that fill a last planar tile."""
    return reserve_indices(plan, box_rows(&plan.scheme) + WIDEST)


cdef inline Py_ssize_t* rows_of(const Plan* plan, char* scratch) noexcept nogil:
    return <Py_ssize_t*>(scratch + plan.row_at)


cdef inline out_of_line list_rows(const Plan* plan, const ConvBox* box, Py_ssize_t pixel, char* scratch) noexcept nogil:
    """Where each row starts in an operand whose pixels are `pixel` apart. The spare entries repeat the last."""
    cdef Py_ssize_t* row_at = rows_of(plan, scratch)
    cdef Py_ssize_t i, at, step, rows, count = 1
    cdef const AxisScheme* axis
    cdef int a
    row_at[0] = 0
    for a in range(WIDTH, BATCH - 1, -1):
        axis = &plan.scheme.axes[a]
        step = axis.advance * axis.lanes * axis.operand_pitch * pixel
        rows = box.units[a] * axis.unit_rows
        if count == 1:  # the same, but vectorised, which gains 10 to 20% on pointwise layers of few channels
            for at in range(rows):
                row_at[at] = at * step
        else:
            for at in range(1, rows):
                for i in range(count):
                    row_at[at * count + i] = row_at[i] + at * step
        count *= rows
    for i in range(WIDEST):
        row_at[count + i] = row_at[count - 1]
