# The tasks of a norm's gradient, on the same bands, parts and rounds as the norm's own.
#
# With `m(v)` for a mean over the elements that share their moments, and `u` for x normalised,
#     dbias = sum(dz),  dscale = sum(dz * u),  dx = invstd * (scale * dz - m(scale * dz) - u * m(scale * dz * u)).
# Stored moments leave only the first term of dx. The passes see `xhat`, which is about a rounded mean, so that
# `u = xhat - offset`. For x's own moments the offset is `m(xhat)`, which the first pass finds at no further cost.
from libc.math cimport INFINITY
from libc.string cimport memset

from common.tasks cimport Worker
from common.vector cimport LANES, out_of_line, real
from norm.backward cimport GRADIENT_SUMS, NONE, SUM, WRITE, GradientArrays, GradientTable, Passes, walk_box
from norm.band cimport (MOMENT_ARRAYS, Job, band_box, collect, column_boxes, first_channel, part_box, part_channel,
                        spread, take, take_moments)
from norm.box cimport Box
from norm.channels cimport Moments, read_stored_moments
from norm.parameter cimport read_parameter

cdef enum:
    GRADIENT_TERMS = 5  # the fields of GradientTerms
    EARLY_TERMS = 3  # the first of them, which need no sums

cdef struct GradientJob:
    Job norm  # its `stats` are x's own moments, or NULL. Its `arrays` play no part
    GradientArrays arrays
    real* dscale  # or NULL
    real* dbias
    Passes first, second  # what is done before the sums are known, and after; or NONE

cdef struct GradientSpace:
    GradientTable channels, columns
    Moments moments


cdef inline GradientTable with_sums(GradientTable table, double* sums, Py_ssize_t room) noexcept nogil:
    table.xhat, table.dz, table.product = sums, sums + room, sums + 2 * room
    return table


cdef inline GradientTable from_entry(GradientTable table, Py_ssize_t entry) noexcept nogil:
    return GradientTable(shift=table.shift + entry, gain=table.gain + entry, factor=table.factor + entry,
                         slope=table.slope + entry, constant=table.constant + entry, xhat=table.xhat + entry,
                         dz=table.dz + entry, product=table.product + entry, short_sums=table.short_sums)


cdef inline GradientTable take_gradient_table(char** memory, Py_ssize_t room) noexcept nogil:
    cdef real* terms = <real*>take(memory, GRADIENT_TERMS * room * sizeof(real))
    cdef GradientTable table = GradientTable(shift=terms, gain=terms + room, factor=terms + 2 * room,
                                             slope=terms + 3 * room, constant=terms + 4 * room, xhat=NULL, dz=NULL,
                                             product=NULL, short_sums=NULL)
    return with_sums(table, <double*>take(memory, GRADIENT_SUMS * room * sizeof(double)), room)


cdef inline GradientSpace gradient_space(const Job* job, char* memory) noexcept nogil:
    cdef GradientSpace space
    space.moments = take_moments(&memory, job.plan.channel_room)
    space.channels = take_gradient_table(&memory, job.plan.channel_room)
    space.columns = take_gradient_table(&memory, job.plan.column_room)
    space.channels.short_sums = space.columns.short_sums = <real*>memory
    return space


cdef inline Py_ssize_t gradient_space_bytes(const Job* job) noexcept nogil:
    cdef Py_ssize_t entry = GRADIENT_TERMS * sizeof(real) + GRADIENT_SUMS * sizeof(double)
    return job.plan.channel_room * (MOMENT_ARRAYS * sizeof(double) + entry) + job.plan.column_room * entry


cdef inline Py_ssize_t gradient_scratch_bytes(const Job* job) noexcept nogil:
    """A space, and its short sums."""
    cdef Py_ssize_t lanes = job.plan.column_room if job.plan.by_column else job.plan.band_size * LANES
    return gradient_space_bytes(job) + GRADIENT_SUMS * lanes * sizeof(real)


cdef inline void clear_sums(const GradientTable* table, Py_ssize_t room) noexcept nogil:
    memset(table.xhat, 0, GRADIENT_SUMS * room * sizeof(double))


cdef inline void choose_passes(GradientJob* job) noexcept nogil:
    cdef int writes = WRITE if job.arrays.dx or job.arrays.dz else NONE
    if job.norm.stats.mean:
        job.first, job.second = SUM, <Passes>writes
        return
    job.first, job.second = <Passes>(SUM | writes), NONE
    if not job.dscale:  # nothing then depends on x, so it need not be read
        job.arrays.x = job.arrays.dy


cdef inline out_of_line read_terms(const Job* job, Py_ssize_t band, const GradientSpace* space) noexcept nogil:
    """Set the terms that need no sums. At full precision, `moments.first` has the gains and `second` the scales."""
    cdef Py_ssize_t i, start = 0, first = first_channel(job, band), count = band_box(job, band).channels
    cdef Py_ssize_t group = first // job.plan.group
    cdef GradientTable table = space.channels
    cdef double* gain = space.moments.first
    cdef double* scale = space.moments.second
    if job.stats.mean:
        while start < count:
            for i in range(start, start + job.plan.group):
                table.shift[i] = job.stats.mean[group]
                gain[i] = 0 if job.stats.invstd[group] == INFINITY else job.stats.invstd[group]
            start += job.plan.group
            group += 1
    else:
        read_stored_moments(&job.parameters, first, count, space.moments, table.shift)
    read_parameter(job.parameters.scale, 1, first, count, scale)
    for i in range(count):
        table.gain[i], table.factor[i] = gain[i], gain[i] * scale[i]


cdef inline out_of_line take_passes(const GradientJob* job, Box box, const GradientTable* channels,
                                    const GradientTable* columns, Passes passes, bint fresh) noexcept nogil:
    """Unless `fresh`, the terms of the columns are already this band's."""
    cdef const Job* norm = &job.norm
    cdef Box[2] boxes
    cdef Py_ssize_t i, inner = norm.plan.inner
    if passes == NONE:
        return
    if not norm.plan.by_column:
        walk_box(&job.arrays, box, channels, False, passes)
        return
    for i in range(0 if not fresh else GRADIENT_TERMS if passes == WRITE else EARLY_TERMS):  # they follow each other
        spread(norm, channels.shift + i * norm.plan.channel_room, box.channels, inner,
               columns.shift + i * norm.plan.column_room)
    if passes & SUM:
        clear_sums(columns, norm.plan.column_room)
    for i in range(column_boxes(norm, box, boxes)):
        walk_box(&job.arrays, boxes[i], columns, True, passes)
    if passes & SUM:
        collect(norm, columns.xhat, box.channels, inner, channels.xhat)
        collect(norm, columns.dz, box.channels, inner, channels.dz)
        collect(norm, columns.product, box.channels, inner, channels.product)


cdef inline out_of_line conclude(const GradientJob* job, Py_ssize_t band, const GradientSpace* space) noexcept nogil:
    """From the sums to the parameters' gradients, and to the terms of dx."""
    cdef Box box = band_box(&job.norm, band)
    cdef GradientTable table = space.channels
    cdef Py_ssize_t i, start = 0, first = first_channel(&job.norm, band), group = job.norm.plan.group
    cdef double* offset = space.moments.offset
    cdef double* gain = space.moments.first
    cdef double* scale = space.moments.second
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
                offset[i], table.slope[i], table.constant[i] = xhat, slope, -gain[start] * share * dz - slope * xhat
            start += group
    else:
        for i in range(box.channels):
            offset[i] *= gain[i] if offset[i] else 0  # the gain may be infinite
    for i in range(box.channels if job.dscale else 0):
        job.dscale[first + i] = table.product[i] - offset[i] * table.dz[i]
    for i in range(box.channels if job.dbias else 0):
        job.dbias[first + i] = table.dz[i]


cdef inline out_of_line whole_gradient_task(const void* context, Py_ssize_t band, Worker* worker) noexcept nogil:
    """Both passes of a band, while it is in this thread's cache."""
    cdef const GradientJob* job = <const GradientJob*>context
    cdef GradientSpace space = gradient_space(&job.norm, worker.scratch)
    cdef Box box = band_box(&job.norm, band)
    read_terms(&job.norm, band, &space)
    clear_sums(&space.channels, job.norm.plan.channel_room)
    take_passes(job, box, &space.channels, &space.columns, job.first, True)
    conclude(job, band, &space)
    take_passes(job, box, &space.channels, &space.columns, job.second, True)


cdef inline Py_ssize_t gradient_slot_bytes(const Job* job) noexcept nogil:
    """What a round shares for each band: a space, and then the sums of its parts."""
    return gradient_space_bytes(job) + job.plan.parts * GRADIENT_SUMS * job.plan.channel_room * sizeof(double)


cdef inline GradientSpace slot_space(const Job* job, Py_ssize_t slot) noexcept nogil:
    return gradient_space(job, job.shared + slot * gradient_slot_bytes(job))


cdef inline double* part_sums(const Job* job, Py_ssize_t slot, Py_ssize_t part) noexcept nogil:
    cdef double* sums = <double*>(job.shared + slot * gradient_slot_bytes(job) + gradient_space_bytes(job))
    return sums + part * GRADIENT_SUMS * job.plan.channel_room


cdef inline out_of_line first_pass_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const Job* norm = &job.norm
    cdef Py_ssize_t slot = index // norm.plan.parts, part = index % norm.plan.parts
    cdef GradientSpace space = gradient_space(norm, worker.scratch)
    if worker.memo != slot:
        read_terms(norm, norm.first_band + slot, &space)
    space.channels = with_sums(space.channels, part_sums(norm, slot, part), norm.plan.channel_room)
    clear_sums(&space.channels, norm.plan.channel_room)
    space.channels = from_entry(space.channels, part_channel(norm, part))
    take_passes(job, part_box(norm, norm.first_band + slot, part), &space.channels, &space.columns, job.first,
                worker.memo != slot)
    worker.memo = slot


cdef inline out_of_line conclude_task(const void* context, Py_ssize_t slot, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const Job* norm = &job.norm
    cdef GradientSpace space = slot_space(norm, slot)
    cdef Py_ssize_t part, i, count = GRADIENT_SUMS * norm.plan.channel_room
    cdef double* totals = part_sums(norm, slot, 0)
    for part in range(1, norm.plan.parts):
        for i in range(count):
            totals[i] += totals[part * count + i]
    space.channels = with_sums(space.channels, totals, norm.plan.channel_room)
    read_terms(norm, norm.first_band + slot, &space)
    conclude(job, norm.first_band + slot, &space)


cdef inline out_of_line second_pass_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const Job* norm = &job.norm
    cdef Py_ssize_t slot = index // norm.plan.parts
    cdef GradientTable channels = slot_space(norm, slot).channels
    cdef GradientTable columns = gradient_space(norm, worker.scratch).columns
    cdef Box box = part_box(norm, norm.first_band + slot, index % norm.plan.parts)
    channels = from_entry(channels, part_channel(norm, index % norm.plan.parts))
    take_passes(job, box, &channels, &columns, job.second, worker.memo != slot)
    worker.memo = slot
