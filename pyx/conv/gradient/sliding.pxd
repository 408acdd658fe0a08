# The gradient of a depthwise weight or of small groups, by the forward pass's own boxes and sliding tiles. A tile
# holds its part of dy in registers, read in place, and adds to the sum of each tap. Each box of a group is a part.
# On a MobileNet's depthwise layers, that is 1.4 to 2 times as fast as the other methods.
#
# A ragged tile's missing gradients are 0, and meet inputs that may lie in no window. So a result that is not finite is
# refused.
from libc.math cimport INFINITY, isfinite
from libc.string cimport memset

from common.integers cimport ceil_div
from common.move cimport fill_lines
from common.storage cimport NATIVE, load
from common.tasks cimport Task, TaskRunner, Worker
from common.vector cimport LANES, likely, opaque_index, out_of_line, real, v_all, v_fma, v_load, v_once, v_sum, vec
from conv.box cimport box_count, list_rows, locate_box, reserve_row_list, rows_of
from conv.cost cimport Setting
from conv.gradient.method cimport GradientChoice, GradientJob, GradientMethod, GradientPlan, Offers, offer
from conv.method cimport Method, Proposal
from conv.methods.depthwise cimport DepthwiseTile, depthwise_method, fetch_tile_below, prepare_tiles, visit_tiles
from conv.methods.sliding_planar cimport sliding_planar_method
from conv.plan cimport ConvBox, Plan, new_table, reserve_reals
from conv.planes cimport planes_for
from conv.problem cimport (AXES, BATCH, DEPTH, HEIGHT, WIDTH, Problem, filter_size, placed_pixel, tap_count,
                           weight_size, widens, y_pixels)
from conv.scheme cimport AxisScheme, box_length, boxes_in_group
from conv.search cimport Choice, filled, new_choice
from conv.sliding cimport SHARING_TAPS, Sliding, TapGroup, for_tap_count, slide_down
from conv.stage cimport prepare_staging, stage_box
from product.registers cimport WIDEST, add_rows, clear_sums, store_sums

cdef enum:
    BOX_TILES = 64  # their sums are added one after another, in the compute type
    MOST_SLIDING_KERNELS = 8  # in a group. With more, sharing each load between filters saves more than between rows.
    TOTALS_AT_A_TIME = 256  # a whole number of vectors

cdef struct SlidingPlanes:
    Sliding sliding
    Py_ssize_t sums  # the region with a vector for each term of a filter

cdef struct DepthwiseSums:  # as (vectors of channels, taps, LANES)
    real* sums
    Py_ssize_t taps


cdef inline void offer_sliding(const Setting* setting, Method forward, double most_bytes,
                               Offers* offers) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    cdef Proposal proposal
    if widens(problem) or problem.x_channels_last != problem.y_channels_last:
        return
    if not forward.propose(setting, 0, &proposal):
        return
    cdef Choice boxed = filled(setting, new_choice(setting, &forward, &proposal.scheme), BOX_TILES, most_bytes)
    cdef GradientChoice choice
    choice.staged, choice.scheme, choice.cycles = problem[0], boxed.scheme, boxed.cycles
    choice.parts = boxes_in_group(&boxed.scheme)
    choice.patches = ceil_div(problem.groups, boxed.scheme.box_groups)
    if choice.parts * filter_size(problem) <= problem.windows[BATCH].out * y_pixels(problem):  # no larger than dy
        offer(offers, &choice)


cdef inline void add_to_taps(const Sliding* s, const TapGroup* group, const vec* dy, Py_ssize_t at, real* sums,
                             bint planar, int taps) noexcept nogil:
    """The transpose of `add_taps`."""
    cdef vec[SHARING_TAPS] totals
    cdef vec value
    cdef int pixel, tap
    at += group.x_at
    sums += group.weight_at
    clear_sums(totals, taps)
    for pixel in range(WIDEST + taps - 1):
        if planar or likely(group.inside >> pixel & 1):
            value = v_once(v_load(<const real*>s.x + at))
            for tap in range(taps):
                if 0 <= pixel - tap < WIDEST:
                    totals[tap] = v_fma(value, dy[pixel - tap], totals[tap])
        at = opaque_index(at + s.x_step)
    add_rows(totals, taps, 1, sums, s.weight_step)
    store_sums(totals, taps, 1, sums, s.weight_step)


cdef inline void add_tile(const Sliding* s, const vec* dy, Py_ssize_t at, real* sums, bint planar) noexcept nogil:
    cdef const TapGroup* group = s.groups
    while group < s.groups_end:
        for_tap_count(group.taps, add_to_taps, s, group, dy, at, sums, planar)
        group += 1


cdef inline void load_tile(vec* dy, const void* array, Py_ssize_t at, Py_ssize_t step, Py_ssize_t outputs,
                           Py_ssize_t count) noexcept nogil:
    cdef int i
    for i in range(WIDEST):
        dy[i] = load(array, at, count, NATIVE) if likely(i < outputs) else v_all(0)
        at = opaque_index(at + step)


cdef inline real* sums_of_box(const GradientJob* job, const ConvBox* box) noexcept nogil:
    """The box's part, which has the size of the weight."""
    cdef const AxisScheme* axis
    cdef Py_ssize_t a, part = 0
    for a in range(AXES):
        axis = &job.plan.boxes.scheme.axes[a]
        part = part * ceil_div(axis.units, axis.box_units) + box.first[a] // box_length(axis)
    return <real*>job.work + part * weight_size(&job.plan.problem)


cdef inline bint add_up_boxes(const GradientJob* job, Py_ssize_t side_by_side) noexcept nogil:
    """Add the many parts in float64, and tell whether all is finite. Their filters are interleaved so many together."""
    cdef Py_ssize_t size = weight_size(&job.plan.problem), terms = filter_size(&job.plan.problem)
    cdef Py_ssize_t first, count, part, i, row, output
    cdef const real* sums
    cdef double[TOTALS_AT_A_TIME] totals
    cdef bint are_finite = True
    for first from 0 <= first < size by TOTALS_AT_A_TIME:
        count = min(size - first, <Py_ssize_t>TOTALS_AT_A_TIME)
        memset(totals, 0, sizeof(totals))
        for part in range(job.plan.choice.parts):
            sums = <const real*>job.work + part * size + first
            for i in range(count):
                totals[i] += sums[i]
        for row in range(first // side_by_side, (first + count) // side_by_side):
            for i in range(side_by_side):
                output = row // terms * side_by_side + i
                job.dweight[output * terms + row % terms] = <real>totals[row * side_by_side + i - first]
        for i in range(count):
            are_finite &= isfinite(<real>totals[i]) != 0
    return are_finite


cdef inline bint run_sliding(const GradientJob* job, Task task, Py_ssize_t side_by_side,
                             TaskRunner run_tasks) except -1:
    run_tasks(task, job, box_count(&job.plan.boxes), job.plan.boxes.scratch, job.plan.threaded)
    return add_up_boxes(job, side_by_side)


# With channels last

cdef inline out_of_line offer_depthwise(const Setting* setting, Offers* offers) noexcept nogil:
    if setting.problem.groups % LANES == 0:
        offer_sliding(setting, depthwise_method(), INFINITY, offers)


cdef inline int prepare_depthwise_gradient(GradientPlan* plan, const Setting* setting, list tables) except -1:
    plan.work_bytes = plan.choice.parts * weight_size(&plan.problem) * sizeof(real)
    return prepare_tiles(&plan.boxes, setting, tables)


cdef inline out_of_line add_depthwise_tile(const DepthwiseTile* shared, const void* context) noexcept nogil:
    cdef DepthwiseTile tile = shared[0]  # copies can stay in registers, as no store can reach them
    cdef DepthwiseSums target = (<const DepthwiseSums*>context)[0]
    cdef vec[WIDEST] dy
    cdef size_t channel
    for channel from 0 <= channel < <size_t>tile.channels by LANES:
        fetch_tile_below(&tile, channel, NATIVE)
        load_tile(dy, tile.y, tile.y_at + channel, tile.y_step, tile.outputs, LANES)
        add_tile(&tile.sliding, dy, channel, target.sums + channel * target.taps, False)


cdef inline out_of_line depthwise_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef Py_ssize_t taps = tap_count(&job.plan.problem)
    cdef ConvBox box
    locate_box(&job.plan.boxes, index, &box)
    cdef DepthwiseSums target = DepthwiseSums(sums=sums_of_box(job, &box) + box.group * taps, taps=taps)
    fill_lines(target.sums, 0, 1, box.groups * taps, 0)
    visit_tiles(&job.plan.boxes, &box, job.x, job.dy, add_depthwise_tile, &target, worker.scratch)


cdef inline bint run_depthwise_gradient(const GradientJob* job, TaskRunner run_tasks) except -1:
    return run_sliding(job, depthwise_task, LANES, run_tasks)


cdef inline GradientMethod depthwise_gradient() noexcept nogil:
    return GradientMethod(name=b"depthwise", is_decisive=True, can_round=False, may_refuse=True, offer=offer_depthwise,
                          share_out=NULL, prepare=prepare_depthwise_gradient, run=run_depthwise_gradient)


# With channels first

cdef inline out_of_line offer_sliding_planar(const Setting* setting, Offers* offers) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    cdef bint has_few_kernels = problem.channels * problem.outputs <= MOST_SLIDING_KERNELS
    if has_few_kernels and not problem.y_channels_last and problem.windows[WIDTH].out > LANES:
        offer_sliding(setting, sliding_planar_method(), 2 * setting.price.nearest_cache, offers)


cdef inline int prepare_sliding_planar_gradient(GradientPlan* plan, const Setting* setting, list tables) except -1:
    cdef SlidingPlanes* own = <SlidingPlanes*>new_table(tables, sizeof(SlidingPlanes))
    cdef Plan* boxes = &plan.boxes
    plan.own = own
    plan.work_bytes = plan.choice.parts * weight_size(&plan.problem) * sizeof(real)
    boxes.row_at = reserve_row_list(boxes)
    prepare_staging(boxes)
    own.sums = reserve_reals(boxes, filter_size(&plan.problem) * LANES)
    return slide_down(&own.sliding, boxes, LANES, tables)


cdef inline void add_plane(const GradientJob* job, const ConvBox* box, const Sliding* sliding, Py_ssize_t output,
                           const Py_ssize_t* vector_at, real* sums) noexcept nogil:
    cdef const Problem* problem = &job.plan.problem
    cdef vec[WIDEST] dy
    cdef Py_ssize_t n, z, y, x, at
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
            for y from 0 <= y < box.count[HEIGHT] by WIDEST:
                at = placed_pixel(problem, z, box.first[HEIGHT] + y, box.first[WIDTH])
                at += (n * problem.y_channels + output) * y_pixels(problem)
                for x from 0 <= x < box.count[WIDTH] by LANES:
                    load_tile(dy, job.dy, at + x, problem.windows[WIDTH].out, box.count[HEIGHT] - y,
                              box.count[WIDTH] - x)
                    add_tile(sliding, dy, vector_at[0], sums, True)
                    vector_at += 1


cdef inline out_of_line sliding_planar_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    """Each term's sum is a vector until its filter ends."""
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const Plan* boxes = &job.plan.boxes
    cdef const SlidingPlanes* own = <const SlidingPlanes*>job.plan.own
    cdef Py_ssize_t output, term, terms = filter_size(&boxes.problem), outputs = boxes.problem.outputs
    cdef real* sums = <real*>(worker.scratch + own.sums)
    cdef Sliding sliding = own.sliding
    cdef ConvBox box
    locate_box(boxes, index, &box)
    box.is_threads_first, worker.memo = worker.memo < 0, index
    list_rows(boxes, &box, 1, worker.scratch)
    stage_box(boxes, job.x, &box, worker.scratch)
    cdef real* part = sums_of_box(job, &box)
    for output in range(box.group * outputs, (box.group + box.groups) * outputs):
        sliding.x = planes_for(boxes, &box, output)
        fill_lines(sums, 0, 1, terms * LANES, 0)
        add_plane(job, &box, &sliding, output, rows_of(boxes, worker.scratch), sums)
        for term in range(terms):
            part[output * terms + term] = v_sum(v_load(sums + term * LANES))


cdef inline bint run_sliding_planar_gradient(const GradientJob* job, TaskRunner run_tasks) except -1:
    return run_sliding(job, sliding_planar_task, 1, run_tasks)


cdef inline GradientMethod sliding_planar_gradient() noexcept nogil:
    return GradientMethod(name=b"sliding planar", is_decisive=True, can_round=False, may_refuse=True,
                          offer=offer_sliding_planar, share_out=NULL, prepare=prepare_sliding_planar_gradient,
                          run=run_sliding_planar_gradient)
