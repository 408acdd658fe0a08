"""Channel affine and norms. Channels are taken in groups, and a group's elements in parts."""
from libc.math cimport INFINITY, sqrt
from libc.string cimport memcpy, memset

from common.integers cimport ceil_div, round_up
from common.storage cimport NATIVE, Storage, is_float16
from common.tasks cimport TaskRunner, Worker, address, import_task_runner
from common.vector cimport LANES, real, v_all, v_store
from norm.blocks cimport Arrays, Block, Table, largest_magnitude, map_columns, map_planes, sum_columns, sum_planes
from norm.channels cimport (Moments, Parameter, Parameters, StatsArrays, fill_table, find_moments, finish_moments,
                            guess_shifts, read_parameter, use_stored_moments, write_stats)

from numpy import empty



cdef TaskRunner run_tasks = import_task_runner()
lanes = LANES

cdef struct Job:
    Arrays arrays
    Parameters parameters
    StatsArrays stats
    Py_ssize_t samples, outer, channels, inner
    Py_ssize_t group_size, sample_groups  # channels in a group, and groups in a sample
    Py_ssize_t part_rows, part_length, row_parts, parts
    Py_ssize_t repeat  # how many rows count as one row of columns; 0 for planes
    Py_ssize_t channel_room, column_room  # entries in tables
    Py_ssize_t first_group  # of a round
    char* shared  # in a round, each group's workspace and the sums of its parts

cdef struct Workspace:
    Table channels, columns
    Moments moments


cdef inline void* take(char** memory, Py_ssize_t size) noexcept nogil:
    memory[0] += size
    return memory[0] - size


cdef inline Table take_table(char** memory, Py_ssize_t room) noexcept nogil:
    cdef real* terms = <real*>take(memory, 3 * room * sizeof(real))
    cdef double* sums = <double*>take(memory, 2 * room * sizeof(double))
    return Table(terms, terms + room, terms + 2 * room, sums, sums + room)


cdef inline Workspace workspace(const Job* job, char* memory) noexcept nogil:
    cdef Workspace space
    cdef Py_ssize_t room = job.channel_room
    cdef double* moments = <double*>take(&memory, 5 * room * sizeof(double))
    space.moments = Moments(moments, moments + room, moments + 2 * room, moments + 3 * room, moments + 4 * room)
    space.channels = take_table(&memory, room)
    space.columns = take_table(&memory, job.column_room)
    return space


cdef inline Py_ssize_t workspace_bytes(const Job* job) noexcept nogil:
    cdef Py_ssize_t entry = 3 * sizeof(real) + 2 * sizeof(double)
    return job.channel_room * (5 * sizeof(double) + entry) + job.column_room * entry


cdef inline Py_ssize_t first_channel(const Job* job, Py_ssize_t group) noexcept nogil:
    """Counted through all samples."""
    return group // job.sample_groups * job.channels + group % job.sample_groups * job.group_size


cdef inline Block group_block(const Job* job, Py_ssize_t group) noexcept nogil:
    cdef Py_ssize_t sample = group // job.sample_groups, channel = group % job.sample_groups * job.group_size
    cdef Py_ssize_t row_step = job.channels * job.inner
    return Block(sample * job.outer * row_step + channel * job.inner, job.outer,
                 min(job.group_size, job.channels - channel), job.inner, row_step, job.inner)


cdef inline Block part_block(const Job* job, Py_ssize_t group, Py_ssize_t part) noexcept nogil:
    cdef Block block = group_block(job, group)
    cdef Py_ssize_t row = part // job.row_parts * job.part_rows, done = part % job.row_parts * job.part_length
    block.start += row * block.row_step + done
    block.rows = min(job.part_rows, block.rows - row)
    block.length = min(job.part_length, block.length - done)
    return block


cdef void spread(const Job* job, const real* channels, Py_ssize_t count, real* columns) noexcept nogil:
    """Give each column its channel's value."""
    cdef Py_ssize_t i, j, inner = job.inner, width = count * inner
    if inner == 1:
        memcpy(columns, channels, count * sizeof(real))
    else:
        for i in range(count):
            for j in range(ceil_div(inner, LANES)):
                v_store(columns + i * inner + j * LANES, v_all(channels[i]))
    while width < count * inner * job.repeat:
        memcpy(columns + width, columns, min(width, count * inner * job.repeat - width) * sizeof(real))
        width *= 2


cdef void collect(const Job* job, double* columns, Py_ssize_t count, double* channels) noexcept nogil:
    """Give each channel the sum of its columns."""
    cdef Py_ssize_t i, j, inner = job.inner, width = count * inner
    for i in range(1, job.repeat):
        for j in range(width):
            columns[j] += columns[i * width + j]
    for j in range(inner):
        for i in range(count):
            channels[i] += columns[i * inner + j]


ctypedef void (*BlockLoop)(const Arrays* arrays, Block block, const Table* table) noexcept nogil


cdef inline void over_columns(const Job* job, Block block, const Table* table, BlockLoop loop) noexcept nogil:
    cdef Py_ssize_t width = block.channels * block.length, rows = block.rows // job.repeat
    cdef Py_ssize_t left = block.rows - rows * job.repeat, step = block.row_step * job.repeat
    loop(&job.arrays, Block(block.start, rows, 1, width * job.repeat, step, 0), table)
    if left:
        loop(&job.arrays, Block(block.start + rows * step, 1, 1, width * left, 0, 0), table)


cdef void sum_block(const Job* job, Block block, const Table* channels, const Table* columns) noexcept nogil:
    memset(channels.sum, 0, block.channels * sizeof(double))
    memset(channels.squares, 0, block.channels * sizeof(double))
    if not job.repeat:
        sum_planes(&job.arrays, block, channels)
        return
    spread(job, channels.shift, block.channels, columns.shift)
    memset(columns.sum, 0, 2 * job.column_room * sizeof(double))
    over_columns(job, block, columns, sum_columns)
    collect(job, columns.sum, block.channels, channels.sum)
    collect(job, columns.squares, block.channels, channels.squares)


cdef void map_block(const Job* job, Block block, const Table* channels, const Table* columns,
                    bint fresh) noexcept nogil:
    """Unless `fresh`, the table of columns is already this group's."""
    if not job.repeat:
        map_planes(&job.arrays, block, channels)
        return
    if fresh:
        spread(job, channels.shift, block.channels, columns.shift)
        spread(job, channels.gain, block.channels, columns.gain)
        spread(job, channels.bias, block.channels, columns.bias)
    over_columns(job, block, columns, map_columns)


cdef void use_own_moments(const Job* job, Py_ssize_t group, const Workspace* space) noexcept nogil:
    cdef Block block = group_block(job, group)
    cdef Py_ssize_t channel = first_channel(job, group)
    finish_moments(&job.arrays, &block, job.parameters.epsilon, space.moments, space.channels.shift)
    if job.stats.mean:
        write_stats(&job.parameters, channel, block.channels, space.moments, space.channels.shift, job.stats)
    fill_table(&job.parameters, channel, block.channels, space.moments, space.channels)


cdef void affine_task(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Workspace space = workspace(job, worker.scratch)
    cdef Py_ssize_t group = index // job.parts
    cdef Block block = part_block(job, group, index % job.parts)
    if worker.memo != group:
        use_stored_moments(&job.parameters, first_channel(job, group), block.channels, space.moments, space.channels)
    map_block(job, block, &space.channels, &space.columns, worker.memo != group)
    worker.memo = group


cdef void whole_group_task(const void* shared, Py_ssize_t group, Worker* worker) noexcept nogil:
    """Standardise a group while it is in this thread's cache."""
    cdef const Job* job = <const Job*>shared
    cdef Workspace space = workspace(job, worker.scratch)
    cdef Block block = group_block(job, group)
    guess_shifts(&job.arrays, &block, space.channels.shift)
    for attempt in range(2):
        sum_block(job, block, &space.channels, &space.columns)
        if find_moments(&block, space.channels, space.moments, attempt):
            break
    use_own_moments(job, group, &space)
    map_block(job, block, &space.channels, &space.columns, True)


cdef inline Py_ssize_t shared_bytes(const Job* job) noexcept nogil:
    return workspace_bytes(job) + job.parts * 2 * job.channel_room * sizeof(double)


cdef inline Workspace shared_workspace(const Job* job, Py_ssize_t slot) noexcept nogil:
    return workspace(job, job.shared + slot * shared_bytes(job))


cdef inline Table part_table(const Job* job, Py_ssize_t slot, Py_ssize_t part) noexcept nogil:
    """The table of a group's channels, with the sums of one part."""
    cdef Table table = shared_workspace(job, slot).channels
    table.sum = <double*>(job.shared + slot * shared_bytes(job) + workspace_bytes(job)) + part * 2 * job.channel_room
    table.squares = table.sum + job.channel_room
    return table


cdef void sum_task(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t slot = index // job.parts, part = index % job.parts
    cdef Table channels = part_table(job, slot, part), columns = workspace(job, worker.scratch).columns
    sum_block(job, part_block(job, job.first_group + slot, part), &channels, &columns)


cdef void moments_task(const void* shared, Py_ssize_t slot, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Workspace space = shared_workspace(job, slot)
    use_own_moments(job, job.first_group + slot, &space)


cdef void map_task(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Job* job = <const Job*>shared
    cdef Py_ssize_t slot = index // job.parts
    cdef Table channels = shared_workspace(job, slot).channels, columns = workspace(job, worker.scratch).columns
    map_block(job, part_block(job, job.first_group + slot, index % job.parts), &channels, &columns, worker.memo != slot)
    worker.memo = slot


cdef bint merge_parts(const Job* job, Py_ssize_t slot, bint last_try) noexcept nogil:
    cdef Workspace space = shared_workspace(job, slot)
    cdef Block block = group_block(job, job.first_group + slot)
    cdef Table other, total = part_table(job, slot, 0)
    cdef Py_ssize_t part, i
    for part in range(1, job.parts):
        other = part_table(job, slot, part)
        for i in range(block.channels):
            total.sum[i] += other.sum[i]
            total.squares[i] += other.squares[i]
    return find_moments(&block, total, space.moments, last_try)


cdef int run_round(const Job* job, Py_ssize_t groups) except -1:
    """Standardise a few large groups with all threads, so that the second pass finds them in the shared cache."""
    cdef Py_ssize_t slot, scratch = workspace_bytes(job)
    cdef Block block
    cdef bint settled
    for slot in range(groups):
        block = group_block(job, job.first_group + slot)
        guess_shifts(&job.arrays, &block, shared_workspace(job, slot).channels.shift)
    for attempt in range(2):
        run_tasks(sum_task, job, groups * job.parts, scratch, True)
        settled = True
        for slot in range(groups):
            settled &= merge_parts(job, slot, attempt)
        if settled:
            break
    run_tasks(moments_task, job, groups, 0, True)
    return run_tasks(map_task, job, groups * job.parts, scratch, True)


cdef inline Parameter parameter(array) except *:
    cdef Py_ssize_t itemsize = 0 if array is None else array.itemsize
    return Parameter(address(array), itemsize)


cdef class Kernel:
    """Carries out a `ndnn._cpu.norm.Plan`."""

    cdef Job job
    cdef Py_ssize_t groups, round_groups
    cdef bint threaded

    def __init__(self, problem, plan):
        cdef Job* job = &self.job
        job.arrays.storage = problem.dtype.num
        job.arrays.floor = 0 if problem.epilogue.activation == 1 else -INFINITY
        job.parameters.channels = problem.shape.channels
        job.samples, job.outer, job.channels, job.inner = plan.shape
        job.group_size, job.repeat = plan.group_size, plan.repeat
        job.part_rows, job.part_length = plan.part_rows, plan.part_length
        job.sample_groups = ceil_div(job.channels, job.group_size)
        job.row_parts = ceil_div(job.inner, job.part_length)
        job.parts = job.row_parts * ceil_div(job.outer, job.part_rows)
        job.channel_room = round_up(job.group_size, 16) + 16
        job.column_room = round_up(job.group_size * job.inner * job.repeat, 16) + 16
        self.groups = job.samples * job.sample_groups
        self.round_groups, self.threaded = plan.round_groups, plan.threaded

    cdef inline Job job_for(self, x, mean, var, scale, bias, double epsilon, residual, y) except *:
        cdef Job job = self.job
        job.arrays.x = <char*>address(x)
        job.arrays.residual = <char*>address(residual)
        job.arrays.y = <char*>address(y)
        job.parameters.mean, job.parameters.var = parameter(mean), parameter(var)
        job.parameters.scale, job.parameters.bias = parameter(scale), parameter(bias)
        job.parameters.epsilon = epsilon
        return job


cdef class Affine(Kernel):
    def __call__(self, x, mean, var, scale, bias, double epsilon, residual, y, /):
        cdef Job job = self.job_for(x, mean, var, scale, bias, epsilon, residual, y)
        run_tasks(affine_task, &job, self.groups * job.parts, workspace_bytes(&job), self.threaded)


cdef class Standardize(Kernel):
    def __call__(self, x, scale, bias, double epsilon, residual, y, stats, running, /):
        mean, var, momentum = (running.old_mean, running.old_var, running.momentum) if running else (None, None, 0.0)
        cdef Job job = self.job_for(x, mean, var, scale, bias, epsilon, residual, y)
        job.parameters.momentum = momentum
        if stats:
            job.stats.mean, job.stats.var = <real*>address(stats.mean), <real*>address(stats.var)
            job.stats.invstd = <real*>address(stats.invstd)
        if running:
            job.stats.new_mean, job.stats.new_var = <real*>address(running.new_mean), <real*>address(running.new_var)
        if job.parts == 1:
            run_tasks(whole_group_task, &job, self.groups, workspace_bytes(&job), self.threaded)
            return
        shared = empty(self.round_groups * shared_bytes(&job), "u1")
        job.shared = <char*>address(shared)
        while job.first_group < self.groups:
            run_round(&job, min(self.round_groups, self.groups - job.first_group))
            job.first_group += self.round_groups


cdef enum:
    FOLDED_TOGETHER = 256


def fold(mean, var, scale, bias, double epsilon, gains, shifts, /):
    """Write the `gains` and `shifts` that stand for a norm."""
    cdef double[FOLDED_TOGETHER] means, variances, scales, biases
    cdef real* gain = <real*>address(gains)
    cdef real* shift = <real*>address(shifts)
    cdef Py_ssize_t i, count, first = 0, channels = len(mean)
    while first < channels:
        count = min(channels - first, FOLDED_TOGETHER)
        read_parameter(parameter(mean), 0, channels, first, count, means)
        read_parameter(parameter(var), 1, channels, first, count, variances)
        read_parameter(parameter(scale), 1, channels, first, count, scales)
        read_parameter(parameter(bias), 0, channels, first, count, biases)
        for i in range(count):
            scales[i] /= sqrt(variances[i] + epsilon)
            gain[first + i] = scales[i]
            shift[first + i] = biases[i] - scales[i] * means[i]
        first += count


cdef enum:
    MOST_SEARCHES = 128

cdef struct Search:
    const char* x
    Storage storage
    Py_ssize_t size, share
    real* found


cdef void search_task(const void* shared, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Search* search = <const Search*>shared
    cdef Py_ssize_t start = index * search.share, stop = min(start + search.share, search.size)
    if is_float16(search.storage):
        search.found[index] = largest_magnitude(search.x, start, stop, search.storage)
    else:
        search.found[index] = largest_magnitude(search.x, start, stop, NATIVE)


def abs_max(x, Py_ssize_t least_share, /):
    cdef real[MOST_SEARCHES] found
    cdef Py_ssize_t size = x.size, share = round_up(max(ceil_div(size, MOST_SEARCHES), least_share), LANES)
    cdef Search search = Search(<char*>address(x), x.dtype.num, size, share, &found[0])
    run_tasks(search_task, &search, ceil_div(size, share), 0, True)
    return largest_magnitude(<char*>found, 0, ceil_div(size, share), NATIVE)
