# What the methods' estimates share. An estimate counts each kind of work, and multiplies by that kind's price.
from libc.math cimport ceil

from common.axis cimport ZEROS
from common.move cimport FEW_CHANNELS
from common.vector cimport LANES, real
from conv.problem cimport AXES, WIDTH, Problem, filter_size
from conv.scheme cimport AxisScheme, Scheme, box_length, slot_count, stored_count
from product.engine cimport CHUNK, Engine, cells_for

cdef enum:
    FMAS_IN_A_CYCLE = 2  # of whole vectors
    FMAS_IN_FLIGHT = 10  # a tile with fewer sums waits for its own results

cdef struct Prices:  # ndnn._cpu.conv.prices says what each is
    double box, row_in, transpose_in, copy_in, gather, input_transform, guard_vector, guard_pixel
    double sliding_fma, planar_fma, planar_load, far_plane, fma, latency, tile, run, point, far_operand
    double block, block_weight
    double round_row, round_segment, round_column, column_rows, scale_sum, gain
    double dot_gather, dot_fma, dot_sum
    double depthwise_out, ragged_depthwise, register_row, register_out, thin_pixel
    double task, row_out, transpose_out, copy_out, pixel_out, output_transform
    double shared_weight, far_weight, memory_weight, pack, mix, mixed_call
    double nearest_cache, own_cache, shared_cache, planned_cores, enough_tasks, threaded_cycles

cdef struct Setting:  # all that planning may go by
    Problem problem
    Prices price
    const Engine* engine
    const Engine* float_engine

cdef struct Sizes:  # of one box. They are floats, as a scheme that is only tried may be past any integer.
    const Problem* problem
    const Prices* price
    const Engine* engine
    const Scheme* scheme
    double staged, operand  # pixels, as staged and in the product's operand
    double rows, pixels  # of the product, and of the outputs
    double inputs, outputs  # channels
    double vectors, tasks  # that the output channels make
    double depth  # terms of a sum, at all points together
    double stored  # rows of packed weights

cdef struct Cost:
    double staging, summing  # cycles for one box. Summing includes emitting.
    double packing  # cycles for the whole call
    double scratch_bytes
    double read_share  # of the packed weights, that a box reads
    bint packs_in_task  # if so, no box reads packed weights from afar


cdef inline Sizes box_sizes(const Setting* setting, const Scheme* scheme) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    cdef const AxisScheme* axis
    cdef Sizes s
    cdef int a
    s.problem, s.price, s.engine, s.scheme = problem, &setting.price, setting.engine, scheme
    s.staged = s.operand = s.rows = s.pixels = 1
    for a in range(AXES):
        axis = &scheme.axes[a]
        s.staged *= axis.extent
        s.operand *= axis.operand_extent
        s.rows *= axis.box_units * axis.unit_rows
        s.pixels *= box_length(axis)
    s.inputs = scheme.box_groups * problem.channels
    s.outputs = scheme.box_groups * problem.outputs
    s.vectors = ceil(s.outputs / LANES)
    s.tasks = ceil(s.outputs / scheme.task_outputs)
    s.depth = slot_count(scheme) * problem.channels
    s.stored = stored_count(scheme) * cells_for(s.engine.format_for(problem.channels), problem.channels)
    return s


cdef inline double rounded_up(double count, double unit) noexcept nogil:
    return ceil(count / unit) * unit


cdef inline double miss_rate(double size, double cache) noexcept nogil:
    return 1 - cache / size if size > cache else 0


cdef inline double multiplying_cycles(const Problem* problem, const Scheme* scheme, double outputs) noexcept nogil:
    """For the whole call at the FMA peak, with so many output channels in each group."""
    cdef double products = slot_count(scheme) * problem.channels * problem.groups * outputs
    cdef int a
    for a in range(AXES):
        products *= <double>scheme.axes[a].units * scheme.axes[a].unit_rows * scheme.axes[a].lanes
    return products / LANES / FMAS_IN_A_CYCLE


cdef inline double bytes_in_use(const Sizes* s, double operand, double points) noexcept nogil:
    """While a task sums: an operand of so many elements, its products at each point, and its finished sums."""
    return sizeof(real) * (operand + (points * s.rows + s.pixels) * s.scheme.task_outputs)


cdef inline double staged_bytes(const Sizes* s) noexcept nogil:
    return sizeof(real) * s.staged * s.inputs


cdef inline Cost new_cost(const Sizes* s, double staging, double summing) noexcept nogil:
    """Of a method that packs nothing, and whose operand is the staged box."""
    return Cost(staging=staging, summing=summing, packing=0, read_share=1, packs_in_task=False,
                scratch_bytes=bytes_in_use(s, s.operand * s.inputs, 1) + staged_bytes(s))


cdef inline double far_plane_cycles(const Sizes* s) noexcept nogil:
    """For going across the channels of a staged box that overflows the nearest cache."""
    return s.price.far_plane * s.staged * s.inputs / LANES * miss_rate(staged_bytes(s), s.price.nearest_cache)


cdef inline bint are_few(double channels) noexcept nogil:
    """Whether `move` has a cheaper way to transpose so many."""
    return channels <= FEW_CHANNELS and FEW_CHANNELS <= LANES


cdef inline double transposing_cycles(const Sizes* s, double pixels, double channels, double price) noexcept nogil:
    """For one row, at a price for each vector. With few channels, only the row's end goes by whole squares."""
    if are_few(channels):
        return s.price.thin_pixel * max(pixels - LANES, 0.0) + price * LANES
    return price * rounded_up(pixels, LANES) * ceil(channels / LANES)


cdef inline bint stages_whole_planes(const Sizes* s) noexcept nogil:
    """Whether most boxes go by `stage_planes`."""
    cdef const AxisScheme* across = &s.scheme.axes[WIDTH]
    if not s.scheme.has_planes or s.problem.x_channels_last or s.problem.padding_mode != ZEROS or across.step > 2:
        return False
    return min(across.length, across.window.size // across.step) >= LANES


cdef inline double staging_cycles(const Sizes* s) noexcept nogil:
    cdef const AxisScheme* across = &s.scheme.axes[WIDTH]
    cdef const Prices* price = s.price
    cdef bint planes = s.scheme.has_planes, channels_last = s.problem.x_channels_last
    cdef double rows = s.staged / across.length, vectors = s.staged / LANES, cycles = price.box
    if stages_whole_planes(s):
        return cycles + price.copy_in * s.inputs * rows * ceil(<double>across.length / LANES) * across.step
    cycles += price.row_in * rows
    if planes == channels_last:
        cycles += rows * transposing_cycles(s, across.length, s.inputs, price.transpose_in)
    elif planes:  # each row ends in part of a vector
        cycles += price.copy_in * s.inputs * (vectors + 2 * rows)
    else:
        cycles += price.copy_in * s.inputs * vectors
    if across.step == 2 and not channels_last:
        cycles += price.gather * s.staged * s.inputs / (LANES // 2)
    elif across.step > 2 and not channels_last:
        cycles += price.gather * s.staged * s.inputs
    return cycles


cdef inline double outlet_cycles(const Sizes* s, double vectors) noexcept nogil:
    """For tiles that store into y themselves, with so many vectors for each pixel."""
    return s.tasks * (s.price.task + s.price.register_row * s.rows) + s.price.register_out * s.pixels * vectors


cdef inline double emitting_cycles(const Sizes* s) noexcept nogil:
    cdef const Problem* problem = s.problem
    cdef const Prices* price = s.price
    cdef bint planes = s.scheme.has_planes
    cdef double width = box_length(&s.scheme.axes[WIDTH]), rows = s.pixels / width
    cdef double cycles = s.tasks * (price.task + price.row_out * rows)
    if planes and problem.y_channels_last and are_few(problem.groups * problem.outputs):
        return cycles + rows * transposing_cycles(s, width, s.outputs, price.transpose_out + price.pixel_out)
    if planes == problem.y_channels_last:
        cycles += price.transpose_out * rows * rounded_up(width, LANES) * s.vectors
    elif planes:  # each row ends in part of a vector
        cycles += price.copy_out * s.outputs * (s.pixels / LANES + rows)
    else:
        cycles += price.copy_out * s.outputs * (s.pixels / LANES)
    if problem.y_channels_last:
        cycles += price.pixel_out * s.pixels * s.tasks
    elif problem.phases > 1 and planes:  # the sums are transposed to be woven, and back again
        cycles += 2 * price.transpose_out * s.pixels * problem.phases * ceil(<double>problem.block / LANES)
    return cycles


cdef inline double reordering_cycles(const Sizes* s, double filters) noexcept nogil:
    """For reading and transposing so many filters, unless a layer has done that."""
    if s.problem.prepared:
        return 0
    return s.price.pack * filters / LANES * filter_size(s.problem)
