# What the methods with vectors along the width share. They serve groups with too few output channels to fill a vector.
#
# The box is staged as planes, in which each tap of neighbouring outputs is contiguous. Each weight is broadcast, so
# none is packed. With channels first, a tile's vectors are pieces of y, and go there straight from registers. A ragged
# last tile then moves back until it is whole, and writes some outputs a second time. That gains 11 to 19%.
from common.activation cimport floored, is_floor
from common.epilogue cimport activate_in_place
from common.integers cimport even_part, round_up
from common.move cimport Epilogue, move_in, plain_move
from common.tasks cimport TaskRunner
from common.vector cimport LANES, opaque, out_of_line, real, v_all, v_fma, v_load, v_store, vec
from conv.box cimport list_rows, reserve_row_list, rows_of
from conv.cost cimport Cost, Setting, Sizes, emitting_cycles, far_plane_cycles, new_cost, outlet_cycles, staging_cycles
from conv.emit cimport epilogue_for, prepare_emitting
from conv.plan cimport ConvBox, ConvJob, Plan
from conv.problem cimport (BATCH, DEPTH, HEIGHT, WIDTH, Problem, filter_size, placed_pixel, weight_size, widens,
                           y_pixels, y_row_step)
from conv.scheme cimport Scheme, axis_scheme, plain_scheme
from conv.stage cimport prepare_staging, stage_box
from product.registers cimport WIDEST

cdef struct Planes:  # a method's own part of the plan starts with this
    bint writes_in_place  # in boxes that allow it
    Py_ssize_t y_at  # the region that says where each tile goes then

cdef struct PlanarOutlet:  # each field starts at the tile's first channel
    real* y  # or NULL if the sums are to be emitted
    const real* residual  # or NULL
    const real* scale
    const real* bias
    Py_ssize_t plane
    real floor


cdef inline Scheme planes_scheme(const Problem* problem) noexcept nogil:
    cdef Py_ssize_t together = 1
    if problem.x_channels_last or problem.y_channels_last:  # transpositions want whole vectors of channels
        together = even_part(problem.groups, 2 * LANES // min(problem.channels, problem.outputs), 1)
    cdef Scheme scheme = plain_scheme(problem, together * problem.outputs)
    scheme.box_groups, scheme.has_planes = together, True
    scheme.axes[WIDTH] = axis_scheme(problem.windows[WIDTH], LANES)
    return scheme


cdef inline bint may_write_in_place(const Problem* problem, const Scheme* scheme) noexcept nogil:
    if problem.y_channels_last or widens(problem) or problem.phases > 1 or problem.placements[WIDTH].step > 1:
        return False
    return problem.windows[WIDTH].out >= LANES and problem.windows[HEIGHT].out >= scheme.axes[HEIGHT].unit


cdef inline Cost planes_cost(const Sizes* s, double multiplying) noexcept nogil:
    cdef double summing = multiplying + far_plane_cycles(s)
    summing += outlet_cycles(s, s.outputs / LANES) if may_write_in_place(s.problem, s.scheme) else emitting_cycles(s)
    return new_cost(s, staging_cycles(s), summing)


cdef inline void prepare_planes(Plan* plan, Planes* planes) noexcept nogil:
    plan.own = planes
    plan.row_at = reserve_row_list(plan)
    planes.writes_in_place = may_write_in_place(&plan.problem, &plan.scheme)
    if planes.writes_in_place:
        planes.y_at = reserve_row_list(plan)
    if widens(&plan.problem):
        plan.packed_bytes = round_up(weight_size(&plan.problem), LANES) * sizeof(real)
    prepare_staging(plan)
    prepare_emitting(plan)


cdef inline bint widen_weights(const ConvJob* job, const Setting* setting, TaskRunner run_tasks) except -1:
    cdef const Problem* problem = &job.plan.problem
    if widens(problem):
        move_in(plain_move(job.weight, 0, <void*>job.packed, 0, 1, weight_size(problem)), False, problem.storage)
    return True


cdef inline const real* filter_at(const ConvJob* job, Py_ssize_t output) noexcept nogil:
    cdef const void* weights = <const void*>job.packed if widens(&job.plan.problem) else job.weight
    return <const real*>weights + output * filter_size(&job.plan.problem)


cdef inline const real* planes_for(const Plan* plan, const ConvBox* box, Py_ssize_t output) noexcept nogil:
    """The first of the staged planes that a filter reads."""
    cdef Py_ssize_t group = output // plan.problem.outputs - box.group
    return box.staged + group * plan.problem.channels * plan.staging.plane_stride


cdef inline bint box_writes_in_place(const ConvJob* job, const ConvBox* box) noexcept nogil:
    """That needs whole tiles. Writing some outputs twice would add a residual that is y itself twice."""
    cdef bint fills_a_tile = box.count[HEIGHT] >= job.plan.scheme.axes[HEIGHT].unit and box.count[WIDTH] >= LANES
    return (<const Planes*>job.plan.own).writes_in_place and fills_a_tile and job.residual != job.y


cdef inline Py_ssize_t* tile_places(const Plan* plan, char* scratch) noexcept nogil:
    return <Py_ssize_t*>(scratch + (<const Planes*>plan.own).y_at)


cdef inline void list_whole_tiles(const Plan* plan, const ConvBox* box, char* scratch) noexcept nogil:
    """Move ragged tiles back, and list where each goes in the first channel of y. The spare entries repeat the last."""
    cdef const Problem* problem = &plan.problem
    cdef Py_ssize_t* vector_at = rows_of(plan, scratch)
    cdef Py_ssize_t* y_at = tile_places(plan, scratch)
    cdef Py_ssize_t n, z, y, x, row, column, at, count = 0, rows = plan.scheme.axes[HEIGHT].unit
    for n in range(box.count[BATCH]):
        for z in range(box.count[DEPTH]):
            for y from 0 <= y < box.count[HEIGHT] by rows:
                row = min(y, box.count[HEIGHT] - rows)
                at = placed_pixel(problem, box.first[DEPTH] + z, box.first[HEIGHT] + row, box.first[WIDTH])
                at += (box.first[BATCH] + n) * problem.y_channels * y_pixels(problem)
                for x from 0 <= x < box.count[WIDTH] by LANES:
                    column = min(x, box.count[WIDTH] - LANES)
                    vector_at[count] -= (y - row) * plan.scheme.axes[HEIGHT].pitch + x - column
                    y_at[count] = at + column
                    count += 1
    for x in range(WIDEST):
        vector_at[count + x], y_at[count + x] = vector_at[count - 1], y_at[count - 1]


cdef inline out_of_line enter_planes(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil:
    list_rows(job.plan, box, 1, scratch)
    if box_writes_in_place(job, box):
        list_whole_tiles(job.plan, box, scratch)
    stage_box(job.plan, job.x, box, scratch)


cdef inline PlanarOutlet task_outlet(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                     char* scratch) noexcept nogil:
    cdef Py_ssize_t plane = y_pixels(&job.plan.problem)
    if not box_writes_in_place(job, box):
        return PlanarOutlet(y=NULL, residual=NULL, scale=NULL, bias=NULL, plane=0, floor=0)
    cdef Epilogue e = epilogue_for(job, first, count, scratch)
    cdef const real* residual = <const real*>job.residual + first * plane if job.residual else NULL
    return PlanarOutlet(y=<real*>job.y + first * plane, residual=residual, scale=e.scale, bias=e.bias, plane=plane,
                        floor=e.floor)


cdef inline void let_out_channel(PlanarOutlet outlet, int channel, vec* sums, const Py_ssize_t* y_at,
                                 int vectors) noexcept nogil:
    cdef vec scale = v_all(outlet.scale[channel]), bias = v_all(outlet.bias[channel])
    cdef real* y = <real*>opaque(outlet.y + channel * outlet.plane)
    cdef int j
    for j in range(vectors):
        sums[j] = v_fma(sums[j], scale, bias)
    if outlet.residual:
        for j in range(vectors):
            sums[j] = sums[j] + v_load(outlet.residual + channel * outlet.plane + y_at[j])
    for j in range(vectors):
        v_store(y + y_at[j], floored(sums[j], outlet.floor))


cdef inline out_of_line activate_planes(const Problem* problem, const ConvBox* box, real* y,
                                        Py_ssize_t channels) noexcept nogil:
    cdef Py_ssize_t n, z, channel, at
    cdef Py_ssize_t row_stride = y_row_step(problem)
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for channel in range(channels):
            for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
                at = placed_pixel(problem, z, box.first[HEIGHT], box.first[WIDTH])
                at += (n * problem.y_channels + channel) * y_pixels(problem)
                activate_in_place(y + at, row_stride, box.count[HEIGHT], box.count[WIDTH], problem.activation)


cdef inline void finish_channels(const Problem* problem, const ConvBox* box, PlanarOutlet* outlet,
                                 Py_ssize_t channels) noexcept nogil:
    """Apply any activation that is more than a floor to what tiles wrote to y, and move the outlet past it."""
    if not outlet.y:
        return
    if not is_floor(problem.activation):
        activate_planes(problem, box, outlet.y, channels)
    outlet.y += channels * outlet.plane
    outlet.scale += channels
    outlet.bias += channels
    if outlet.residual:
        outlet.residual += channels * outlet.plane
