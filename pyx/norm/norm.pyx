"""Channel affine, norms and PReLU. ndnn._cpu.norm plans them.

Each is `y = epilogue((x - shift) * gain + bias)`, with three terms for each channel. They come from parameters, or from
a first pass that finds the channel's moments. A task takes a small band through both passes while it is in cache.
Large bands are cut into parts, and all threads take a round of a few bands through one pass and then the other.
gradient.pxd has the gradient's tasks.
It assumes that x is dense. y may be the very memory of x or of the residual.
"""
from libc.math cimport sqrt
from libc.string cimport memset

from common.integers cimport ceil_div
from common.regions cimport Regions, regions_at
from common.scratch cimport Scratch, no_scratch
from common.storage cimport NATIVE, Storage
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real
from norm.backward cimport GradientArrays
from norm.band cimport (NormJob, NormPlan, Workspace, band_box, by_group, first_channel, map_box, part_box,
                        part_channel, slot_regions, sum_box, take_table, take_workspace, workspace)
from norm.box cimport UNROLL, NormArrays, NormBox, NormTable
from norm.channels cimport (Moments, fill_table, find_moments, finish_moments, guess_shifts, read_stored_moments,
                            share_moments, take_doubles, take_moments, write_stats)
from norm.gradient cimport (NormGradientJob, choose_passes, conclude_task, first_pass_task, second_pass_task,
                            take_gradient_slot, take_gradient_space, whole_gradient_task)
from norm.magnitude cimport MOST_SEARCHES, Search, largest_magnitude, search_task
from norm.parameter cimport as_parameter, read_parameter

from numpy import empty

cdef TaskRunner run_tasks = import_task_runner()
lanes, unroll, most_searches = LANES, UNROLL, MOST_SEARCHES

cdef enum:
    FOLDED_TOGETHER = 32  # channels: so few that their parameters take little of the stack

cdef struct NormSlot:  # what the threads of a round share of one band
    NormTable channels
    Moments moments
    double* part_sums  # (parts, channel_room)
    double* part_squares


cdef void use_own_moments(const NormJob* job, Py_ssize_t band, NormTable channels, Moments moments) noexcept nogil:
    cdef NormBox box = by_group(job, band_box(job, band))
    cdef Py_ssize_t channel = first_channel(job, band), group = job.plan.group
    finish_moments(&job.arrays, &box, job.parameters.epsilon, moments, channels.shift)
    if job.stats.mean:
        write_stats(&job.parameters, channel // group, box.channels, moments, channels.shift, job.stats)
    if group > 1:
        share_moments(box.channels, group, moments, channels.shift)
    fill_table(&job.parameters, channel, box.channels * group, moments, channels)


cdef void affine_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const NormJob* job = <const NormJob*>context
    cdef Workspace space = workspace(job, worker.scratch)
    cdef Py_ssize_t band = index // job.plan.parts, channel = first_channel(job, band)
    cdef NormBox box = part_box(job, band, index % job.plan.parts)
    cdef bint is_new_band = worker.memo != band
    if is_new_band:
        read_stored_moments(&job.parameters, channel, box.channels, space.moments, space.channels.shift)
        fill_table(&job.parameters, channel, box.channels, space.moments, space.channels)
    map_box(job, box, &space.channels, &space, is_new_band)
    worker.memo = band


cdef void whole_band_task(const void* context, Py_ssize_t band, Worker* worker) noexcept nogil:
    """Standardise a band while it is in this thread's cache."""
    cdef const NormJob* job = <const NormJob*>context
    cdef Workspace space = workspace(job, worker.scratch)
    cdef NormBox box = band_box(job, band), groups = by_group(job, box)
    guess_shifts(&job.arrays, &groups, space.channels.shift)
    for attempt in range(2):
        sum_box(job, groups, &space.channels, &space.columns)
        if find_moments(&groups, space.channels, space.moments, attempt):
            break
    use_own_moments(job, band, space.channels, space.moments)
    map_box(job, box, &space.channels, &space, True)


cdef inline NormSlot take_slot(Regions* regions, const NormPlan* plan) noexcept nogil:
    cdef NormSlot slot
    slot.moments = take_moments(regions, plan.channel_room)
    slot.channels = take_table(regions, plan.channel_room)
    slot.part_sums = take_doubles(regions, plan.parts * plan.channel_room)
    slot.part_squares = take_doubles(regions, plan.parts * plan.channel_room)
    return slot


cdef NormSlot shared_slot(const NormJob* job, Py_ssize_t slot) noexcept nogil:
    cdef Regions regions = slot_regions(job, slot)
    return take_slot(&regions, job.plan)


cdef inline NormTable part_table(const NormJob* job, NormSlot shared, Py_ssize_t part) noexcept nogil:
    """The table of a band's channels, with the sums of one part."""
    cdef NormTable table = shared.channels
    table.sum = shared.part_sums + part * job.plan.channel_room
    table.squares = shared.part_squares + part * job.plan.channel_room
    return table


cdef void sum_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const NormJob* job = <const NormJob*>context
    cdef Py_ssize_t slot = index // job.plan.parts, part = index % job.plan.parts
    cdef NormTable channels = part_table(job, shared_slot(job, slot), part)
    cdef NormTable columns = workspace(job, worker.scratch).columns
    sum_box(job, by_group(job, part_box(job, job.first_band + slot, part)), &channels, &columns)


cdef void moments_task(const void* context, Py_ssize_t slot, Worker* worker) noexcept nogil:
    cdef const NormJob* job = <const NormJob*>context
    cdef NormSlot shared = shared_slot(job, slot)
    use_own_moments(job, job.first_band + slot, shared.channels, shared.moments)


cdef void map_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const NormJob* job = <const NormJob*>context
    cdef Py_ssize_t slot = index // job.plan.parts
    cdef NormTable channels = shared_slot(job, slot).channels
    cdef Workspace space = workspace(job, worker.scratch)
    cdef NormBox box = part_box(job, job.first_band + slot, index % job.plan.parts)
    cdef Py_ssize_t skipped = part_channel(job, index % job.plan.parts)
    channels.shift += skipped
    channels.gain += skipped
    channels.bias += skipped
    map_box(job, box, &channels, &space, worker.memo != slot)
    worker.memo = slot


cdef bint merge_parts(const NormJob* job, Py_ssize_t slot, bint last_try) noexcept nogil:
    cdef NormSlot shared = shared_slot(job, slot)
    cdef NormBox box = by_group(job, band_box(job, job.first_band + slot))
    cdef NormTable other, total = part_table(job, shared, 0)
    cdef Py_ssize_t part, i
    for part in range(1, job.plan.parts):
        other = part_table(job, shared, part)
        for i in range(box.channels):
            total.sum[i] += other.sum[i]
            total.squares[i] += other.squares[i]
    return find_moments(&box, total, shared.moments, last_try)


cdef int run_round(const NormJob* job, Py_ssize_t bands, Scratch scratch) except -1:
    """Standardise a few large bands with all threads, so that the second pass finds them in the shared cache."""
    cdef Py_ssize_t slot
    cdef NormBox box
    cdef bint settled
    for slot in range(bands):
        box = by_group(job, band_box(job, job.first_band + slot))
        guess_shifts(&job.arrays, &box, shared_slot(job, slot).channels.shift)
    for attempt in range(2):
        run_tasks(sum_task, job, bands * job.plan.parts, scratch, job.plan.threaded)
        settled = True
        for slot in range(bands):
            settled &= merge_parts(job, slot, attempt)
        if settled:
            break
    run_tasks(moments_task, job, bands, no_scratch(), job.plan.threaded)
    return run_tasks(map_task, job, bands * job.plan.parts, scratch, job.plan.threaded)


cdef class Planned:
    cdef NormPlan plan
    cdef Scratch scratch
    cdef Py_ssize_t slot_bytes

    def __init__(self, NormPlan plan):
        cdef Regions own = regions_at(NULL), slot = regions_at(NULL)
        self.plan = plan
        self.take_regions(&own, &slot)
        self.scratch = own.scratch
        self.slot_bytes = slot.scratch.size

    cdef void take_regions(self, Regions* own, Regions* slot) noexcept:
        take_workspace(own, &self.plan)
        take_slot(slot, &self.plan)

    cdef inline NormJob job_for(self, x, scale, bias, double epsilon, residual, y) noexcept:
        cdef NormJob job
        memset(&job, 0, sizeof(job))
        job.plan = &self.plan
        job.slot_bytes = self.slot_bytes
        job.arrays = NormArrays(x=<char*>address(x), residual=<char*>address(residual), y=<char*>address(y),
                                storage=self.plan.storage, activation=self.plan.activation,
                                rectifies=self.plan.rectifies)
        job.parameters.scale = as_parameter(scale)
        job.parameters.bias = as_parameter(bias)
        job.parameters.epsilon = epsilon
        return job


cdef class Affine(Planned):
    def __call__(self, x, mean, var, scale, bias, double epsilon, residual, y, /):
        cdef NormJob job = self.job_for(x, scale, bias, epsilon, residual, y)
        job.parameters.mean, job.parameters.var = as_parameter(mean), as_parameter(var)
        run_tasks(affine_task, &job, self.plan.bands * self.plan.parts, self.scratch, self.plan.threaded)


cdef class Standardize(Planned):
    def __call__(self, x, scale, bias, double epsilon, residual, y, stats, running, /):
        cdef NormJob job = self.job_for(x, scale, bias, epsilon, residual, y)
        if stats:
            job.stats.mean = <real*>address(stats.mean)
            job.stats.var = <real*>address(stats.var)
            job.stats.invstd = <real*>address(stats.invstd)
        if running:
            job.parameters.mean = as_parameter(running.old_mean)
            job.parameters.var = as_parameter(running.old_var)
            job.parameters.momentum = running.momentum
            job.stats.new_mean = <real*>address(running.new_mean)
            job.stats.new_var = <real*>address(running.new_var)
        if job.plan.parts == 1:
            run_tasks(whole_band_task, &job, self.plan.bands, self.scratch, self.plan.threaded)
            return
        shared = empty(self.plan.round_bands * self.slot_bytes, "u1")
        job.shared = <char*>address(shared)
        while job.first_band < self.plan.bands:
            run_round(&job, min(self.plan.round_bands, self.plan.bands - job.first_band), self.scratch)
            job.first_band += self.plan.round_bands


cdef class Gradient(Planned):
    cdef void take_regions(self, Regions* own, Regions* slot) noexcept:
        take_gradient_space(own, &self.plan)
        take_gradient_slot(slot, &self.plan)

    def __call__(self, dy, x, y, moments, scale, out, /):
        cdef NormGradientJob job
        cdef NormJob* norm = &job.norm
        job.norm = self.job_for(x, scale, None, moments.epsilon, None, None)
        job.arrays = GradientArrays(dy=<char*>address(dy), x=<char*>address(x), y=<char*>address(y),
                                    dx=<char*>address(out.x), dz=<char*>address(out.residual),
                                    storage=self.plan.storage)
        job.dscale, job.dbias = <real*>address(out.scale), <real*>address(out.bias)
        if moments.invstd is None:
            norm.parameters.mean = as_parameter(moments.mean)
            norm.parameters.var = as_parameter(moments.var)
        else:
            norm.stats.mean = <real*>address(moments.mean)
            norm.stats.invstd = <real*>address(moments.invstd)
        cdef Py_ssize_t bands
        choose_passes(&job)
        if self.plan.parts == 1:
            run_tasks(whole_gradient_task, &job, self.plan.bands, self.scratch, self.plan.threaded)
            return
        shared = empty(self.plan.round_bands * self.slot_bytes, "u1")
        norm.shared = <char*>address(shared)
        while norm.first_band < self.plan.bands:
            bands = min(self.plan.round_bands, self.plan.bands - norm.first_band)
            run_tasks(first_pass_task, &job, bands * self.plan.parts, self.scratch, self.plan.threaded)
            run_tasks(conclude_task, &job, bands, no_scratch(), self.plan.threaded)
            if job.second:
                run_tasks(second_pass_task, &job, bands * self.plan.parts, self.scratch, self.plan.threaded)
            norm.first_band += bands


cdef void channel_sum_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const NormJob* job = <const NormJob*>context
    cdef Workspace space = workspace(job, worker.scratch)
    cdef Py_ssize_t band = index // job.plan.parts, part = index % job.plan.parts
    cdef NormBox box = part_box(job, band, part)
    memset(space.channels.shift, 0, job.plan.channel_room * sizeof(real))
    space.channels.sum = <double*>job.shared + (part * job.plan.bands + band) * job.plan.band_size
    sum_box(job, box, &space.channels, &space.columns)


cdef class ChannelSum(Planned):
    def __call__(self, x, sums, /):
        cdef NormJob job = self.job_for(x, None, None, 0, None, None)
        cdef Py_ssize_t part, channel, pitch = self.plan.bands * self.plan.band_size
        shared = empty(self.plan.parts * pitch)
        cdef double* parts = <double*>address(shared)
        job.shared = <char*>parts
        run_tasks(channel_sum_task, &job, self.plan.bands * self.plan.parts, self.scratch, self.plan.threaded)
        for part in range(1, self.plan.parts):
            for channel in range(self.plan.channels):
                parts[channel] += parts[part * pitch + channel]
        for channel in range(self.plan.channels):
            (<real*>address(sums))[channel] = parts[channel]


def fold(mean, var, scale, bias, double epsilon, folded_scale, folded_bias, /):
    """Write the scale and bias that stand for a norm."""
    cdef double[FOLDED_TOGETHER] means, variances, scales, biases
    cdef real* gain = <real*>address(folded_scale)
    cdef real* offset = <real*>address(folded_bias)
    cdef Py_ssize_t i, count, first = 0, channels = len(mean)
    while first < channels:
        count = min(channels - first, FOLDED_TOGETHER)
        read_parameter(as_parameter(mean), 0, first, count, means)
        read_parameter(as_parameter(var), 1, first, count, variances)
        read_parameter(as_parameter(scale), 1, first, count, scales)
        read_parameter(as_parameter(bias), 0, first, count, biases)
        for i in range(count):
            scales[i] /= sqrt(variances[i] + epsilon)
            gain[first + i] = scales[i]
            offset[first + i] = biases[i] - scales[i] * means[i]
        first += count


def abs_max(x, Storage storage, Py_ssize_t share, bint threaded, /):
    """Each task searches `share` elements, which makes at most `most_searches` tasks."""
    cdef real[MOST_SEARCHES] found
    cdef real largest
    cdef Py_ssize_t size = x.size
    cdef Search search = Search(x=<char*>address(x), storage=storage, size=size, share=share, found=&found[0])
    run_tasks(search_task, &search, ceil_div(size, share), no_scratch(), threaded)
    largest_magnitude(<char*>found, 0, ceil_div(size, share), &largest, NATIVE)
    return largest
