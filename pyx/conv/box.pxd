# A convolution works on boxes of outputs. This finds a box, and what it reads.
from common.integers cimport ceil_div
from common.vector cimport out_of_line, real
from conv.plan cimport Box, ConvJob, ConvPlan, box_length
from conv.scheme cimport AXES, BATCH, PLANAR, WIDTH, AxisScheme
from conv.stage cimport Source, origin_of
from product.tile cimport WIDEST


cdef inline out_of_line locate_box(const ConvPlan* plan, Py_ssize_t index, Box* box) noexcept nogil:
    cdef Py_ssize_t boxes = ceil_div(plan.filters.groups, plan.box_groups)
    cdef const AxisScheme* axis
    cdef int a
    box.rows = box.pixels = 1
    box.listed_stride = 0
    if plan.x_channels_last:  # follow the order of memory
        box.group, index = index % boxes * plan.box_groups, index // boxes
    for a in range(WIDTH, BATCH - 1, -1):
        if a == BATCH and not plan.x_channels_last:
            boxes = ceil_div(plan.filters.groups, plan.box_groups)
            box.group, index = index % boxes * plan.box_groups, index // boxes
        axis = &plan.axes[a]
        boxes = ceil_div(axis.window.out, box_length(axis))
        box.first[a], index = index % boxes * box_length(axis) - axis.lead, index // boxes
        box.count[a] = min(box_length(axis), axis.window.out - box.first[a])
        box.units[a] = ceil_div(box.count[a], axis.unit)
        box.padded[a] = box.units[a] * axis.unit
        box.rows *= box.units[a] * axis.unit_rows
        box.pixels *= box.padded[a]
    box.groups = min(plan.box_groups, plan.filters.groups - box.group)


cdef inline Py_ssize_t staged_pixel(const ConvPlan* plan) noexcept nogil:
    return 1 if plan.method == PLANAR else plan.box_groups * plan.filters.channels


cdef inline out_of_line list_rows(const ConvPlan* plan, const Box* box, Py_ssize_t* row_at) noexcept nogil:
    """Where each row of the product starts. WIDEST repeats of the last follow, to fill a planar tile."""
    cdef Py_ssize_t i, at, step, rows, count = 1
    cdef int a
    row_at[0] = 0
    for a in range(WIDTH, BATCH - 1, -1):
        step = plan.axes[a].advance * plan.axes[a].lanes * plan.axes[a].operand_pitch * staged_pixel(plan)
        rows = box.units[a] * plan.axes[a].unit_rows
        if count == 1:  # the same, but vectorised
            for at in range(rows):
                row_at[at] = at * step
        else:
            for at in range(1, rows):
                for i in range(count):
                    row_at[at * count + i] = row_at[i] + at * step
        count *= rows
    for i in range(WIDEST):
        row_at[count + i] = row_at[count - 1]


cdef inline const real* first_input(const ConvJob* job, const Box* box) noexcept nogil:
    """Where the box's first window starts, in an x that is read in place."""
    cdef const AxisScheme* axes = &job.plan.axes[0]
    cdef Py_ssize_t a, pixel = 0
    for a in range(AXES):
        pixel += origin_of(axes, box, a) * axes[a].pitch
    return <const real*>job.x + pixel * job.plan.filters.channels


cdef inline Source source_of(const ConvJob* job, const Box* box) noexcept nogil:
    """The channels of x that the box's groups read."""
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t channels = plan.filters.channels, plane_stride = plan.plane_stride if plan.method == PLANAR else 0
    return Source(axes=&plan.axes[0], array=job.x, storage=plan.filters.storage, channels_last=plan.x_channels_last,
                  all_channels=plan.filters.groups * channels, first_channel=box.group * channels,
                  channels=box.groups * channels, padding_mode=plan.padding_mode, pixel=staged_pixel(plan),
                  plane_stride=plane_stride, is_clear=plan.padded_once > 0)
