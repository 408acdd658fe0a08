# Estimates what a convolution's scheme costs: it counts each kind of work, and multiplies by that kind's price.
from libc.math cimport ceil, log2

from common.axis cimport Axis, span
from conv.scheme cimport (AXES, BATCH, DEPTHWISE, DIRECT, DOTS, HEIGHT, PLANAR, STAGED_DEPTHWISE, WIDTH, WINOGRAD,
                          AxisScheme, Problem, Scheme, Target, filter_taps, needed_share, slot_count,
                          stages_planes, stored_count)

cdef enum:
    ENOUGH_TASKS = 32  # for 16 cores
    MOST_TASK_WEIGHTS = 4 * 1024 * 1024  # bytes that a task may pack for itself
    FMAS_IN_FLIGHT = 10  # a tile with fewer sums waits for its own results

cdef struct Prices:  # ndnn._cpu.conv.prices says what each is
    double box, row_in, plane_in, transpose_in, copy_in, gather, input_transform, guard_vector, guard_pixel
    double sliding_fma, planar_fma, planar_load, far_plane, fma, latency, tile, run, point, far_operand
    double dot_gather, dot_fma, dot_sum
    double depthwise_out, ragged_depthwise, register_row, register_out, thin_pixel
    double task, row_out, transpose_out, copy_out, pixel_out, output_transform
    double shared_weight, far_weight, memory_weight, pack, mix, mixed_call
    double nearest_cache, own_cache, shared_cache

cdef struct Estimate:
    double cycles, scratch_bytes, rows
    double roomy_bytes  # a box with more scratch than this gains nothing by growing
    Py_ssize_t chunk

cdef struct Sizes:  # of one box
    const Problem* problem
    const Target* target
    const Prices* price
    const Scheme* scheme
    double staged, operand, rows, pixels  # staged pixels, the operand's pixels, the product's rows, and outputs
    double inputs, outputs, vectors, tasks  # channels in and out, and the vectors and tasks that the latter make
    double depth, points, passes  # terms of a sum at all points together, and how many axes are transformed
    double stored  # the rows of a packed panel
    double lanes, chunk, misses  # the last is the share of the scratch in use that is not in the core's cache


cdef inline double rounded_up(double count, double unit) noexcept nogil:
    return ceil(count / unit) * unit


cdef inline double miss_rate(double size, double cache) noexcept nogil:
    return 1 - cache / size if size > cache else 0


cdef inline bint reads_in_place(const Problem* problem, const Scheme* scheme) noexcept nogil:
    """Whether the micro-kernel can read x as it is, which needs every window to lie inside it."""
    cdef const Axis* window
    cdef int axis
    for axis in range(AXES):
        window = &problem.windows[axis]
        if window.before > 0 or (window.out - 1) * window.stride + span(window) - window.before > window.size:
            return False
    return problem.groups == 1 and problem.x_channels_last and not problem.widens and scheme.method == DIRECT


cdef inline bint writes_in_place(const Problem* problem, const Target* target, const Scheme* scheme) noexcept nogil:
    """Whether a tile's vectors are pieces of y as they are."""
    if scheme.method == PLANAR:
        return (not (problem.y_channels_last or problem.widens or problem.is_spread) and problem.phases == 1
                and problem.windows[WIDTH].out >= target.lanes
                and problem.windows[HEIGHT].out >= scheme.axes[HEIGHT].unit)
    return (scheme.method == DIRECT and problem.y_channels_last and not problem.widens and not problem.is_cropped
            and (problem.outputs % target.lanes if problem.phases == 1 else problem.block % target.panel) == 0)


cdef inline double task_weight_bytes(const Problem* problem, const Target* target, const Scheme* scheme) noexcept nogil:
    return stored_count(scheme) * problem.channels * rounded_up(scheme.task_outputs, target.panel) * target.itemsize


cdef inline bint packs_in_task(const Problem* problem, const Target* target, const Scheme* scheme) noexcept nogil:
    """Whether each filter serves just one box, so that a task can pack its own and use them while they are in cache."""
    cdef int axis
    for axis in range(AXES):
        if scheme.axes[axis].box_units < scheme.axes[axis].units:
            return False
    return (scheme.method in (DIRECT, WINOGRAD) and not problem.prepared
            and task_weight_bytes(problem, target, scheme) <= MOST_TASK_WEIGHTS)


cdef inline double far_plane_cycles(const Sizes* s) noexcept nogil:
    """For going across the channels of a staged box that overflows the nearest cache."""
    cdef double staged = s.staged * s.inputs
    return s.price.far_plane * staged / s.lanes * miss_rate(staged * s.target.itemsize, s.price.nearest_cache)


cdef inline double transposing_cycles(const Sizes* s, double pixels, double channels, double price) noexcept nogil:
    """For one row, at a price for each vector. With few channels, only the row's end goes by whole squares."""
    if channels <= s.target.few_channels:
        return s.price.thin_pixel * max(pixels - s.lanes, 0.0) + price * s.lanes
    return price * rounded_up(pixels, s.lanes) * ceil(channels / s.lanes)


cdef inline double staging_cycles(const Sizes* s) noexcept nogil:
    cdef const AxisScheme* across = &s.scheme.axes[WIDTH]
    cdef const Prices* price = s.price
    cdef bint planar = s.scheme.method == PLANAR
    if s.scheme.method == DEPTHWISE or reads_in_place(s.problem, s.scheme):
        return price.box
    cdef double item, lines = s.staged / across.length, cycles = price.box + price.row_in * lines
    if planar and stages_planes(s.scheme.axes, s.problem.x_channels_last, s.problem.pads_with_zeros):
        cycles = price.box + price.row_in * s.inputs * lines / s.scheme.axes[HEIGHT].length
        cycles += price.plane_in * s.inputs * (s.staged / s.lanes + lines)
    elif planar == s.problem.x_channels_last:
        cycles += lines * transposing_cycles(s, across.length, s.inputs, price.transpose_in)
        if s.scheme.method == DIRECT:
            cycles += far_plane_cycles(s)
    else:  # each row of a plane ends in part of a vector
        cycles += price.copy_in * s.inputs * (s.staged / s.lanes + 2 * lines * planar)
    if across.step > 1 and not s.problem.x_channels_last:
        cycles += price.gather * s.staged * s.inputs / (s.lanes / 2 if across.step == 2 else 1)
    if s.scheme.method == DOTS:
        cycles += price.dot_gather * s.rows * s.depth
    if s.passes:
        item = s.inputs * (across.interleave if across.points > 1 else across.extent)
        cycles += price.input_transform * s.passes * s.points * s.operand * s.inputs / item * ceil(item / s.lanes)
        cycles += s.staged * (price.guard_vector * ceil(s.inputs / s.lanes) + price.guard_pixel)
    return cycles


cdef inline double product_cycles(const Sizes* s) noexcept nogil:
    cdef const Scheme* scheme = s.scheme
    cdef const AxisScheme* across = &scheme.axes[WIDTH]
    cdef const Prices* price = s.price
    cdef double fmas, tile_rows, tile_vectors, far_planes = far_plane_cycles(s)
    if scheme.method in (DEPTHWISE, STAGED_DEPTHWISE):
        return price.sliding_fma * s.pixels * s.vectors * s.depth
    if scheme.axes[HEIGHT].lanes > 1:
        return price.sliding_fma * s.pixels / s.lanes * s.outputs * s.depth + far_planes
    if scheme.method == DOTS:
        return s.rows * s.outputs * (price.dot_fma * ceil(s.depth / s.lanes) + price.dot_sum * ceil(s.depth / s.chunk))
    if scheme.method == PLANAR:
        tile_rows = min(s.problem.outputs, s.target.tile_rows)
        tile_vectors = s.target.tile_rows * s.target.panel / s.lanes // tile_rows
        tile_vectors = min(tile_vectors, s.target.widest if tile_rows == 1 else s.target.widest // 2)
        fmas = rounded_up(s.rows, tile_vectors) * s.outputs * s.depth
        return fmas * (price.planar_fma + price.planar_load / tile_rows) + far_planes
    cdef double tiles = ceil(s.rows / s.target.tile_rows) * ceil(s.outputs / s.target.panel), runs = slot_count(scheme)
    if across.points > 1 or across.segments == across.window.dilation == 1:  # the taps of a row are one run
        runs *= <double>across.points / across.slots
    cdef double stretches = s.points  # of the packed weights. One ends at each weight that points share.
    if across.stored < across.slots:
        stretches = slot_count(scheme)
    elif s.stored < s.depth:
        stretches = slot_count(scheme) / across.slots * across.points
    fmas = s.rows * s.vectors
    cdef double idle = max(FMAS_IN_FLIGHT * tiles - fmas, 0.0)
    if s.outputs - (s.tasks - 1) * scheme.task_outputs <= s.lanes:  # the last task has a lone vector
        idle = max(idle, FMAS_IN_FLIGHT * ceil(s.rows / s.target.tile_rows) - s.rows)
    fmas *= needed_share(&scheme.axes[HEIGHT]) * needed_share(across)
    return (s.depth * (price.fma * fmas + price.latency * idle)
            + tiles * (price.tile * stretches * ceil(s.depth / stretches / s.chunk) + price.run * runs)
            + s.tasks * (price.point * stretches
                         + price.far_operand * s.points * s.misses * s.operand * s.inputs / s.lanes))


cdef inline double finishing_cycles(const Sizes* s) noexcept nogil:
    cdef const Prices* price = s.price
    cdef bint planar = s.scheme.method == PLANAR
    if s.scheme.method == DEPTHWISE:
        return s.pixels * (price.depthwise_out * s.vectors + price.ragged_depthwise * (s.vectors * s.lanes > s.outputs))
    if writes_in_place(s.problem, s.target, s.scheme):
        return (s.tasks * (price.task + price.register_row * s.rows)
                + price.register_out * s.pixels * (s.outputs / s.lanes if planar else s.vectors))
    cdef double width = s.scheme.axes[WIDTH].box_units * s.scheme.axes[WIDTH].unit, lines = s.pixels / width
    cdef double cycles = s.tasks * (price.task + price.row_out * lines)
    if planar and s.problem.y_channels_last and s.problem.groups * s.problem.outputs <= s.target.few_channels:
        return cycles + lines * transposing_cycles(s, width, s.outputs, price.transpose_out + price.pixel_out)
    if planar == s.problem.y_channels_last:
        cycles += price.transpose_out * lines * rounded_up(width, s.lanes) * s.vectors
    else:
        cycles += price.copy_out * s.outputs * (s.pixels / s.lanes + lines * planar)
    if s.problem.y_channels_last:
        cycles += price.pixel_out * s.pixels * s.tasks
    elif s.problem.phases > 1:  # a planar sum is transposed to be woven, and back again
        cycles += 2 * price.transpose_out * planar * s.pixels * s.problem.phases * ceil(s.problem.block / s.lanes)
    return cycles + price.output_transform * s.passes * s.points * s.rows * s.vectors


cdef inline double starved_cycles(const Sizes* s, double vectors) noexcept nogil:
    """How long a box waits for so many vectors of weights from memory, beyond what its product hides."""
    return max(vectors * s.price.memory_weight - s.rows * s.vectors * s.depth / 2, 0.0)


cdef inline double weight_cycles(const Sizes* s) noexcept nogil:
    cdef double total = s.problem.groups * s.problem.outputs * s.stored * s.target.itemsize
    cdef double vectors = s.outputs * s.stored / s.lanes, far = vectors * miss_rate(total, s.price.shared_cache)
    cdef double shared = vectors * miss_rate(total, s.price.own_cache / 2)
    return s.price.shared_weight * shared + s.price.far_weight * far + starved_cycles(s, far)


cdef inline double packing_cycles(const Sizes* s) noexcept nogil:
    if s.problem.prepared or s.scheme.method in (PLANAR, DOTS):
        return 0
    cdef double vectors = s.problem.groups * s.problem.outputs / s.lanes
    cdef double cycles = s.price.pack * vectors * s.problem.channels * filter_taps(s.problem)
    cdef double size = vectors * s.stored * s.lanes * s.target.itemsize
    if not packs_in_task(s.problem, s.target, s.scheme):
        cycles += s.price.memory_weight * vectors * s.stored * miss_rate(size, s.price.shared_cache)
    return cycles + s.price.mix * vectors * s.stored + s.price.mixed_call if s.passes else cycles


cdef inline Py_ssize_t longest_chunk(const Sizes* s) noexcept nogil:
    """The most terms that are summed in one go. Winograd's transforms magnify what that rounds off."""
    if s.scheme.method == DOTS:
        return s.target.chunk * s.target.lanes // 2
    return s.target.chunk if s.points == 1 else s.target.chunk // 2 if s.points <= 16 else s.target.chunk * 3 // 8


cdef inline Estimate estimate(const Problem* problem, const Target* target, const Prices* price,
                              const Scheme* scheme) noexcept nogil:
    cdef Sizes s
    cdef Estimate result
    cdef const AxisScheme* axis
    cdef double share = <double>problem.groups / scheme.box_groups, boxes = ceil(share), full_boxes = share
    cdef int a
    s.problem, s.target, s.price, s.scheme, s.lanes = problem, target, price, scheme, target.lanes
    s.staged = s.operand = s.rows = s.pixels = s.points = 1
    s.passes = 0
    for a in range(BATCH, AXES):
        axis = &scheme.axes[a]
        s.staged, s.operand = s.staged * axis.extent, s.operand * axis.operand_extent
        s.rows, s.pixels = s.rows * axis.box_units * axis.unit_rows, s.pixels * axis.box_units * axis.unit
        s.points, s.passes = s.points * axis.points, s.passes + (axis.points > 1)
        share = <double>axis.units / axis.box_units
        boxes, full_boxes = boxes * ceil(share), full_boxes * share
    s.inputs, s.outputs = scheme.box_groups * problem.channels, scheme.box_groups * problem.outputs
    s.depth, s.vectors = slot_count(scheme) * problem.channels, ceil(s.outputs / s.lanes)
    s.stored = stored_count(scheme) * problem.channels
    s.tasks = ceil(s.outputs / scheme.task_outputs)
    result.rows = s.rows
    s.chunk = result.chunk = longest_chunk(&s)
    cdef double in_use = s.rows * s.depth if scheme.method == DOTS else s.points * s.operand * s.inputs
    in_use = target.itemsize * (in_use + (s.points * s.rows + s.pixels) * scheme.task_outputs)
    s.misses = miss_rate(in_use, price.own_cache)
    result.scratch_bytes = in_use + target.itemsize * s.staged * s.inputs
    cdef bint packs = packs_in_task(problem, target, scheme)
    result.scratch_bytes += packs * task_weight_bytes(problem, target, scheme)
    # Only reading large weights fewer times is worth a box that overflows the core's cache.
    result.roomy_bytes = max(price.own_cache, s.outputs * s.stored * target.itemsize)

    cdef double staging = staging_cycles(&s), rest = product_cycles(&s) + finishing_cycles(&s)
    # A box at an edge does less work, though not quite in proportion, and it reads all the weights.
    cdef double cycles = (0.9 * full_boxes + 0.1 * boxes) * (staging + rest) + packing_cycles(&s)
    # Threads do not finish together, and two stage the box that they share. An odd number of boxes always has one.
    cycles += rest / s.tasks / 2 + staging * (1 if boxes % 2 else 0.5)
    if not packs:  # in a network, the first pass over the weights finds them in no cache
        cycles += boxes * weight_cycles(&s) + min(boxes, 2.0) * starved_cycles(&s, s.vectors * s.stored)
    # Each halving of the tasks costs a hundredth, so that of two like schemes, the one that suits more cores wins.
    result.cycles = cycles * (1 + 0.01 * max(log2(ENOUGH_TASKS / (boxes * s.tasks)), 0.0))
    return result
