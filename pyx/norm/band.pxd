# How a norm's data is divided. x is (samples, outer, channels, inner), and a row is one place on `outer`.
#
# A band is a range of one sample's channels, and has a table of their terms. A box is a band, or one of its parts.
# It assumes that a box has whole planes if it is taken as columns, or has several channels of a group. Rows are joined
# only if the band has every channel.
from libc.string cimport memcpy, memset

from common.activation cimport Activation
from common.integers cimport ceil_div
from common.regions cimport Regions, regions_at
from common.storage cimport Storage
from common.vector cimport LANES, out_of_line, real, v_all, v_store
from norm.box cimport NormArrays, NormBox, NormTable
from norm.channels cimport Moments, StatsArrays, take_doubles, take_moments, take_reals
from norm.map cimport map_columns, map_planes, take_map_buffer
from norm.parameter cimport Parameters
from norm.sums cimport sum_columns, sum_planes

cdef struct NormPlan:
    Py_ssize_t outer, channels, inner
    Py_ssize_t group  # neighbouring channels that share their moments. A band has whole groups
    Py_ssize_t band_size, sample_bands, bands  # channels in a band, bands in a sample, and bands in all
    Py_ssize_t part_rows, part_length, parts_of_a_row, parts
    Py_ssize_t part_channels  # if not 0, a band has groups in one row, and its parts take so many channels
    Py_ssize_t round_bands  # that all threads standardise together
    bint by_column
    Py_ssize_t joined_rows  # how many rows count as one row of columns
    Py_ssize_t channel_room, column_room  # entries in tables
    Storage storage
    Activation activation
    bint rectifies  # whether it is PReLU, or its gradient
    bint threaded

cdef struct NormJob:
    const NormPlan* plan
    NormArrays arrays
    Parameters parameters
    StatsArrays stats
    Py_ssize_t first_band  # of a round
    char* shared  # memory that all threads use. In a round, it has a slot for each band
    Py_ssize_t slot_bytes

cdef struct Workspace:  # in a thread's scratch
    NormTable channels, columns
    Moments moments
    real* buffer  # for `map_box`


cdef inline NormTable take_table(Regions* regions, Py_ssize_t room) noexcept nogil:
    cdef NormTable table
    table.shift = take_reals(regions, room)
    table.gain = take_reals(regions, room)
    table.bias = take_reals(regions, room)
    table.sum = take_doubles(regions, room)
    table.squares = take_doubles(regions, room)
    return table


cdef inline Workspace take_workspace(Regions* regions, const NormPlan* plan) noexcept nogil:
    cdef Workspace space
    space.moments = take_moments(regions, plan.channel_room)
    space.channels = take_table(regions, plan.channel_room)
    space.columns = take_table(regions, plan.column_room)
    space.buffer = take_map_buffer(regions)
    return space


cdef inline Workspace workspace(const NormJob* job, char* scratch) noexcept nogil:
    cdef Regions regions = regions_at(scratch)
    return take_workspace(&regions, job.plan)


cdef inline Regions slot_regions(const NormJob* job, Py_ssize_t slot) noexcept nogil:
    return regions_at(job.shared + slot * job.slot_bytes)


cdef inline Py_ssize_t first_channel(const NormJob* job, Py_ssize_t band) noexcept nogil:
    """Counted through all samples."""
    cdef const NormPlan* plan = job.plan
    return band // plan.sample_bands * plan.channels + band % plan.sample_bands * plan.band_size


cdef inline NormBox band_box(const NormJob* job, Py_ssize_t band) noexcept nogil:
    cdef const NormPlan* plan = job.plan
    cdef Py_ssize_t sample = band // plan.sample_bands, channel = band % plan.sample_bands * plan.band_size
    cdef Py_ssize_t row_step = plan.channels * plan.inner
    return NormBox(start=sample * plan.outer * row_step + channel * plan.inner, rows=plan.outer,
                   channels=min(plan.band_size, plan.channels - channel), length=plan.inner, row_step=row_step,
                   channel_step=plan.inner)


cdef inline Py_ssize_t part_channel(const NormJob* job, Py_ssize_t part) noexcept nogil:
    """Where a part starts in its band's table."""
    return part // job.plan.parts_of_a_row * job.plan.part_channels


cdef inline NormBox part_box(const NormJob* job, Py_ssize_t band, Py_ssize_t part) noexcept nogil:
    cdef NormBox box = band_box(job, band)
    cdef Py_ssize_t row = part // job.plan.parts_of_a_row * job.plan.part_rows
    cdef Py_ssize_t done = part % job.plan.parts_of_a_row * job.plan.part_length
    if job.plan.part_channels:
        row = 0
        box.channels = min(job.plan.part_channels, box.channels - part_channel(job, part))
    box.start += row * box.row_step + part_channel(job, part) * box.channel_step + done
    box.rows = min(job.plan.part_rows, box.rows - row)
    box.length = min(job.plan.part_length, box.length - done)
    return box


cdef inline out_of_line spread(const NormJob* job, const real* channels, Py_ssize_t count, Py_ssize_t inner,
                               real* columns) noexcept nogil:
    """Give each column its channel's value."""
    cdef Py_ssize_t i, j, width = count * inner, joined_width = width * job.plan.joined_rows
    if inner == 1:
        memcpy(columns, channels, count * sizeof(real))
    else:
        for i in range(count):
            for j in range(ceil_div(inner, LANES)):
                v_store(columns + i * inner + j * LANES, v_all(channels[i]))
    while width < joined_width:
        memcpy(columns + width, columns, min(width, joined_width - width) * sizeof(real))
        width *= 2


cdef inline out_of_line collect(const NormJob* job, double* columns, Py_ssize_t count, Py_ssize_t inner,
                                double* channels) noexcept nogil:
    """Give each channel the sum of its columns."""
    cdef Py_ssize_t i, j, half, pitch = inner, width = count * inner
    for i in range(1, job.plan.joined_rows):
        for j in range(width):
            columns[j] += columns[i * width + j]
    # Halve the columns of few channels, so that no sum waits long for its own last step. That is 2.7 times as fast
    # for a group norm of 4x4x512 with one group.
    while inner > count:
        half = inner // 2
        inner -= half
        for i in range(count):
            for j in range(half):
                columns[i * pitch + j] += columns[i * pitch + inner + j]
    for j in range(inner):
        for i in range(count):
            channels[i] += columns[i * pitch + j]


cdef inline int column_boxes(const NormJob* job, NormBox box, NormBox* boxes) noexcept nogil:
    """A box as columns: its joined rows, and any that are left over. Returns how many of the two there are."""
    cdef Py_ssize_t width = box.channels * box.length, rows = box.rows // job.plan.joined_rows
    cdef Py_ssize_t left = box.rows - rows * job.plan.joined_rows, step = box.row_step * job.plan.joined_rows
    boxes[0] = NormBox(start=box.start, rows=rows, channels=1, length=width * job.plan.joined_rows, row_step=step,
                       channel_step=0)
    boxes[1] = NormBox(start=box.start + rows * step, rows=1, channels=1, length=width * left, row_step=0,
                       channel_step=0)
    return 2 if left else 1


cdef inline NormBox by_group(const NormJob* job, NormBox box) noexcept nogil:
    """A box with each group of channels, or its part of one, as one channel."""
    cdef Py_ssize_t group = min(job.plan.group, box.channels)
    if group > 1:
        box.length *= group
        box.channels //= group
        box.channel_step *= group
    return box


cdef inline out_of_line sum_box(const NormJob* job, NormBox box, const NormTable* groups,
                                const NormTable* columns) noexcept nogil:
    """`box` is by group, as are the shifts and the sums."""
    cdef NormBox[2] boxes
    cdef int i
    memset(groups.sum, 0, box.channels * sizeof(double))
    memset(groups.squares, 0, box.channels * sizeof(double))
    if not job.plan.by_column:
        sum_planes(&job.arrays, box, groups)
        return
    spread(job, groups.shift, box.channels, box.length, columns.shift)
    memset(columns.sum, 0, job.plan.column_room * sizeof(double))
    memset(columns.squares, 0, job.plan.column_room * sizeof(double))
    for i in range(column_boxes(job, box, boxes)):
        sum_columns(&job.arrays, boxes[i], columns)
    collect(job, columns.sum, box.channels, box.length, groups.sum)
    collect(job, columns.squares, box.channels, box.length, groups.squares)


cdef inline out_of_line map_box(const NormJob* job, NormBox box, const NormTable* channels, const Workspace* space,
                                bint fresh) noexcept nogil:
    """Unless `fresh`, the workspace's table of columns is already this band's."""
    cdef const NormTable* columns = &space.columns
    cdef NormBox[2] boxes
    cdef int i
    if not job.arrays.y:
        return
    if not job.plan.by_column:
        map_planes(&job.arrays, box, channels, space.buffer)
        return
    if fresh:
        spread(job, channels.shift, box.channels, box.length, columns.shift)
        spread(job, channels.gain, box.channels, box.length, columns.gain)
        spread(job, channels.bias, box.channels, box.length, columns.bias)
    for i in range(column_boxes(job, box, boxes)):
        map_columns(&job.arrays, boxes[i], columns, space.buffer)
