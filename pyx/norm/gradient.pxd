# The tasks of a norm's gradient, on the same bands, parts and rounds as the norm's own.
#
# With `m(v)` for a mean over the elements that share their moments, and `u` for x normalised,
#     dbias = sum(dz),  dscale = sum(dz * u),  dx = invstd * (scale * dz - m(scale * dz) - u * m(scale * dz * u)).
# Stored moments leave only the first term of dx. The passes see `xhat`, which is about a rounded mean, so that
# `u = xhat - offset`. For x's own moments the offset is `m(xhat)`, which the first pass finds at no further cost.
from libc.math cimport INFINITY
from libc.string cimport memset

from common.regions cimport Regions, regions_at
from common.tasks cimport Worker
from common.vector cimport LANES, out_of_line, real
from norm.backward cimport GRADIENT_SUMS, NONE, RECTIFIED, SUM, WRITE, GradientArrays, GradientTable, Passes, walk_box
from norm.band cimport (NormJob, NormPlan, band_box, collect, column_boxes, first_channel, part_box, part_channel,
                        slot_regions, spread)
from norm.box cimport NormBox
from norm.channels cimport Moments, read_stored_moments, take_doubles, take_moments, take_reals
from norm.parameter cimport read_parameter

cdef struct NormGradientJob:
    NormJob norm  # `norm.stats` has the moments of x itself, unless the moments were stored. `norm.arrays` is unused
    GradientArrays arrays
    real* dscale  # or NULL
    real* dbias
    Passes first, second  # what is done before the sums are known, and after; or NONE

cdef struct GradientSpace:  # in a thread's scratch
    GradientTable channels, columns
    Moments moments

cdef struct GradientSlot:  # what the threads of a round share of one band
    GradientTable channels
    Moments moments
    double* part_sums  # (parts, GRADIENT_SUMS, channel_room)


cdef inline GradientTable from_entry(GradientTable table, Py_ssize_t entry) noexcept nogil:
    return GradientTable(shift=table.shift + entry, gain=table.gain + entry, factor=table.factor + entry,
                         slope=table.slope + entry, constant=table.constant + entry, xhat=table.xhat + entry,
                         dz=table.dz + entry, product=table.product + entry, short_sums=table.short_sums)


cdef inline GradientTable take_gradient_table(Regions* regions, Py_ssize_t room) noexcept nogil:
    cdef GradientTable table
    table.shift = take_reals(regions, room)
    table.gain = take_reals(regions, room)
    table.factor = take_reals(regions, room)
    table.slope = take_reals(regions, room)
    table.constant = take_reals(regions, room)
    table.xhat = take_doubles(regions, room)
    table.dz = take_doubles(regions, room)
    table.product = take_doubles(regions, room)
    table.short_sums = NULL
    return table


cdef inline GradientSpace take_gradient_space(Regions* regions, const NormPlan* plan) noexcept nogil:
    cdef Py_ssize_t summed_lanes = plan.column_room if plan.by_column else plan.band_size * LANES
    cdef GradientSpace space
    space.moments = take_moments(regions, plan.channel_room)
    space.channels = take_gradient_table(regions, plan.channel_room)
    space.columns = take_gradient_table(regions, plan.column_room)
    space.channels.short_sums = space.columns.short_sums = take_reals(regions, GRADIENT_SUMS * summed_lanes)
    return space


cdef inline GradientSpace gradient_space(const NormJob* job, char* scratch) noexcept nogil:
    cdef Regions regions = regions_at(scratch)
    return take_gradient_space(&regions, job.plan)


cdef inline GradientSlot take_gradient_slot(Regions* regions, const NormPlan* plan) noexcept nogil:
    cdef GradientSlot slot
    slot.moments = take_moments(regions, plan.channel_room)
    slot.channels = take_gradient_table(regions, plan.channel_room)
    slot.part_sums = take_doubles(regions, plan.parts * GRADIENT_SUMS * plan.channel_room)
    return slot


cdef inline GradientSlot gradient_slot(const NormJob* job, Py_ssize_t slot) noexcept nogil:
    cdef Regions regions = slot_regions(job, slot)
    return take_gradient_slot(&regions, job.plan)


cdef inline void use_part_sums(GradientTable* table, const NormJob* job, Py_ssize_t slot,
                               Py_ssize_t part) noexcept nogil:
    cdef Py_ssize_t room = job.plan.channel_room
    table.xhat = gradient_slot(job, slot).part_sums + part * GRADIENT_SUMS * room
    table.dz = table.xhat + room
    table.product = table.dz + room


cdef inline void clear_sums(const GradientTable* table, Py_ssize_t room) noexcept nogil:
    memset(table.xhat, 0, room * sizeof(double))
    memset(table.dz, 0, room * sizeof(double))
    memset(table.product, 0, room * sizeof(double))


cdef inline void choose_passes(NormGradientJob* job) noexcept nogil:
    cdef Passes writes = WRITE if job.arrays.dx or job.arrays.dz else NONE
    if job.norm.stats.mean:
        job.first = SUM
        job.second = writes
        return
    job.first = <Passes>(SUM | writes)
    job.second = NONE
    if job.norm.plan.rectifies:
        job.first = RECTIFIED
    elif not job.dscale:  # nothing then depends on x. Not reading it makes a frozen batch norm 1.3 times as fast
        job.arrays.x = job.arrays.dy


cdef inline out_of_line read_terms(const NormJob* job, Py_ssize_t band, const GradientTable* channels,
                                   const Moments* moments) noexcept nogil:
    """Set the terms that need no sums. The gains and the scales stay in `moments` too, at full precision."""
    cdef Py_ssize_t i, start = 0, first = first_channel(job, band), count = band_box(job, band).channels
    cdef Py_ssize_t group = first // job.plan.group
    cdef GradientTable table = channels[0]
    cdef double* gain = moments.gain
    cdef double* scale = moments.spare
    if job.stats.mean:
        while start < count:
            for i in range(start, start + job.plan.group):
                table.shift[i] = job.stats.mean[group]
                gain[i] = 0 if job.stats.invstd[group] == INFINITY else job.stats.invstd[group]
            start += job.plan.group
            group += 1
    else:
        read_stored_moments(&job.parameters, first, count, moments[0], table.shift)
    read_parameter(job.parameters.scale, 1, first, count, scale)
    for i in range(count):
        table.gain[i], table.factor[i] = gain[i], gain[i] * scale[i]


cdef inline out_of_line take_passes(const NormGradientJob* job, NormBox box, const GradientTable* channels,
                                    const GradientTable* columns, Passes passes, bint fresh) noexcept nogil:
    """Unless `fresh`, the terms of the columns are already this band's."""
    cdef const NormJob* norm = &job.norm
    cdef NormBox[2] boxes
    cdef Py_ssize_t i, inner = norm.plan.inner
    if passes == NONE:
        return
    if not norm.plan.by_column:
        walk_box(&job.arrays, box, channels, False, passes)
        return
    if fresh:
        spread(norm, channels.shift, box.channels, inner, columns.shift)
        spread(norm, channels.gain, box.channels, inner, columns.gain)
        spread(norm, channels.factor, box.channels, inner, columns.factor)
    if fresh and passes == WRITE:  # only a second pass has the terms that come from the sums
        spread(norm, channels.slope, box.channels, inner, columns.slope)
        spread(norm, channels.constant, box.channels, inner, columns.constant)
    if passes & SUM:
        clear_sums(columns, norm.plan.column_room)
    for i in range(column_boxes(norm, box, boxes)):
        walk_box(&job.arrays, boxes[i], columns, True, passes)
    if passes & SUM:
        collect(norm, columns.xhat, box.channels, inner, channels.xhat)
        collect(norm, columns.dz, box.channels, inner, channels.dz)
        collect(norm, columns.product, box.channels, inner, channels.product)


cdef inline out_of_line conclude(const NormGradientJob* job, Py_ssize_t band, const GradientTable* channels,
                                 const Moments* moments) noexcept nogil:
    """From the sums to the parameters' gradients, and to the terms of dx."""
    cdef NormBox box = band_box(&job.norm, band)
    cdef GradientTable table = channels[0]
    cdef Py_ssize_t i, start = 0, first = first_channel(&job.norm, band), group = job.norm.plan.group
    cdef double* offset = moments.offset
    cdef double* gain = moments.gain
    cdef double* scale = moments.spare
    cdef double xhat, dz, product, slope, share = 1.0 / (box.rows * box.length * group)
    if job.norm.stats.mean:
        while start < box.channels:
            xhat = dz = product = 0
            for i in range(start, start + group):
                xhat += table.xhat[i]
                dz += table.dz[i] * scale[i]
                product += table.product[i] * scale[i]
            xhat *= share
            slope = -gain[start] * share * (product - xhat * dz)
            for i in range(start, start + group):
                offset[i] = xhat
                table.slope[i] = slope
                table.constant[i] = -gain[start] * share * dz - slope * xhat
            start += group
    else:
        for i in range(box.channels):
            offset[i] *= gain[i] if offset[i] else 0  # the gain may be infinite
    if job.dscale:
        for i in range(box.channels):
            job.dscale[first + i] = table.product[i] - offset[i] * table.dz[i]
    if job.dbias:
        for i in range(box.channels):
            job.dbias[first + i] = table.dz[i]


cdef inline out_of_line whole_gradient_task(const void* context, Py_ssize_t band, Worker* worker) noexcept nogil:
    """Both passes of a band, while it is in this thread's cache."""
    cdef const NormGradientJob* job = <const NormGradientJob*>context
    cdef GradientSpace space = gradient_space(&job.norm, worker.scratch)
    cdef NormBox box = band_box(&job.norm, band)
    read_terms(&job.norm, band, &space.channels, &space.moments)
    clear_sums(&space.channels, job.norm.plan.channel_room)
    take_passes(job, box, &space.channels, &space.columns, job.first, True)
    conclude(job, band, &space.channels, &space.moments)
    take_passes(job, box, &space.channels, &space.columns, job.second, True)


cdef inline out_of_line first_pass_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const NormGradientJob* job = <const NormGradientJob*>context
    cdef const NormJob* norm = &job.norm
    cdef Py_ssize_t slot = index // norm.plan.parts, part = index % norm.plan.parts
    cdef GradientSpace space = gradient_space(norm, worker.scratch)
    if worker.memo != slot:
        read_terms(norm, norm.first_band + slot, &space.channels, &space.moments)
    use_part_sums(&space.channels, norm, slot, part)
    clear_sums(&space.channels, norm.plan.channel_room)
    space.channels = from_entry(space.channels, part_channel(norm, part))
    take_passes(job, part_box(norm, norm.first_band + slot, part), &space.channels, &space.columns, job.first,
                worker.memo != slot)
    worker.memo = slot


cdef inline out_of_line conclude_task(const void* context, Py_ssize_t slot, Worker* worker) noexcept nogil:
    cdef const NormGradientJob* job = <const NormGradientJob*>context
    cdef const NormJob* norm = &job.norm
    cdef GradientSlot shared = gradient_slot(norm, slot)
    cdef Py_ssize_t part, i, count = GRADIENT_SUMS * norm.plan.channel_room
    cdef double* totals = shared.part_sums
    for part in range(1, norm.plan.parts):
        for i in range(count):
            totals[i] += totals[part * count + i]
    use_part_sums(&shared.channels, norm, slot, 0)
    read_terms(norm, norm.first_band + slot, &shared.channels, &shared.moments)
    conclude(job, norm.first_band + slot, &shared.channels, &shared.moments)


cdef inline out_of_line second_pass_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const NormGradientJob* job = <const NormGradientJob*>context
    cdef const NormJob* norm = &job.norm
    cdef Py_ssize_t slot = index // norm.plan.parts
    cdef GradientTable channels = gradient_slot(norm, slot).channels
    cdef GradientTable columns = gradient_space(norm, worker.scratch).columns
    cdef NormBox box = part_box(norm, norm.first_band + slot, index % norm.plan.parts)
    channels = from_entry(channels, part_channel(norm, index % norm.plan.parts))
    take_passes(job, box, &channels, &columns, job.second, worker.memo != slot)
    worker.memo = slot
