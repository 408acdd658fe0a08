# The gradient of few large filters: the planar method, transposed. Vectors run along the width of x and dy, which are
# both staged as planes, and each weight is a dot product of the two.
#
# A task takes a range of the terms of some groups' filters through one part of the boxes, and keeps float64 totals.
# A ragged vector's missing gradients are 0, and meet inputs that may lie in no window. So a result that is not finite
# is refused.
from libc.string cimport memset

from common.integers cimport Range, ceil_div, round_up
from common.scratch cimport odd_lines, reserve
from common.tasks cimport TaskRunner, Worker
from common.vector cimport LANES, opaque, out_of_line, real, v_fma, v_load, v_once, v_sum, vec
from conv.box cimport box_index, list_rows, locate_box, reserve_row_list, rows_of
from conv.cost cimport Setting, Sizes, box_sizes, staging_cycles
from conv.gradient.dy cimport stage_dy
from conv.gradient.method cimport (GradientChoice, GradientJob, GradientMethod, GradientPlan, Offers, add_up_parts,
                                   boxes_of_part, is_finite, most_parts, offer, part_at, parts_bytes, shared_cycles,
                                   sum_parts)
from conv.method cimport Method
from conv.methods.planar cimport list_terms, planar_method
from conv.plan cimport ConvBox, Plan, new_table, reserve_reals
from conv.planes cimport planes_for, planes_scheme
from conv.problem cimport Problem, filter_size
from conv.scheme cimport Scheme, box_pixels, boxes_in_group
from conv.search cimport Choice, filled, new_choice
from conv.stage cimport prepare_staging, stage_box
from product.engine cimport CHUNK
from product.registers cimport PANEL_VECTORS, TILE_ROWS, WIDEST, clear_sums

cdef enum:
    TILE_FILTERS = 3  # that share each load of x
    MOST_PLANAR_OUTPUTS = 16  # in a group. With more, vectors along the output channels are full.
    BOX_VECTORS = CHUNK * 3 // 4  # a box may grow a third past this, and each lane sums all its vectors in a register
    LARGE_FILTER = 4096  # terms. A box then has one group, so that it fits in scratch.
    MOST_TASK_TOTALS = 128 * 1024

cdef struct PlanarGradient:
    const Py_ssize_t* term_at
    Py_ssize_t dy, dy_plane_stride, totals  # the first and the last are regions

cdef struct PlanarDots:  # of one group in one box
    const real* x
    const Py_ssize_t* vector_at
    Py_ssize_t vectors
    const Py_ssize_t* term_at
    Py_ssize_t terms
    const real* dy
    Py_ssize_t dy_stride
    double* totals  # (filters, terms)


cdef inline int terms_in_tile(int filters) noexcept nogil:
    return min(TILE_ROWS * PANEL_VECTORS // filters, <int>WIDEST)


cdef inline Scheme planar_gradient_scheme(const Setting* setting) noexcept nogil:
    cdef Scheme scheme = planes_scheme(&setting.problem)
    cdef Method forward = planar_method()
    if filter_size(&setting.problem) > LARGE_FILTER:
        scheme.box_groups, scheme.task_outputs = 1, setting.problem.outputs
    cdef Setting of_a_box = setting[0]
    of_a_box.problem.groups = scheme.box_groups  # so that the box grows along the batch, and takes no more groups
    cdef Choice smallest = new_choice(&of_a_box, &forward, &scheme)
    return filled(&of_a_box, smallest, BOX_VECTORS, setting.price.own_cache / 2 + 2 * smallest.scratch_bytes).scheme


cdef inline void offer_planar(const Setting* setting, Offers* offers) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    if problem.outputs > MOST_PLANAR_OUTPUTS:
        return
    cdef GradientChoice choice
    choice.staged, choice.scheme = problem[0], planar_gradient_scheme(setting)
    cdef Sizes s = box_sizes(setting, &choice.scheme)
    cdef Py_ssize_t boxes = boxes_in_group(&choice.scheme), filters = min(problem.outputs, <Py_ssize_t>TILE_FILTERS)
    cdef Py_ssize_t terms = filter_size(problem), ranges = ceil_div(<Py_ssize_t>s.outputs * terms, MOST_TASK_TOTALS)
    cdef double staging = staging_cycles(&s) + s.price.box + s.price.transpose_in * s.outputs * s.rows, box
    cdef double each_dot = s.rows * (s.price.planar_fma + s.price.planar_load / filters) + s.price.dot_sum
    while True:
        choice.patch_terms = round_up(ceil_div(terms, ranges), terms_in_tile(filters))
        choice.patches = ceil_div(problem.groups, choice.scheme.box_groups) * ceil_div(terms, choice.patch_terms)
        choice.parts = most_parts(setting, boxes, choice.patches)
        box = staging + s.outputs * choice.patch_terms * each_dot
        choice.cycles = shared_cycles(setting, ceil_div(boxes, choice.parts) * box, choice.patches * choice.parts)
        offer(offers, &choice)
        if choice.patches * choice.parts >= setting.price.planned_cores or choice.patch_terms <= WIDEST:
            return
        ranges *= 2


cdef inline int prepare_planar_gradient(GradientPlan* plan, const Setting* setting, list tables) except -1:
    cdef PlanarGradient* own = <PlanarGradient*>new_table(tables, sizeof(PlanarGradient))
    cdef Plan* boxes = &plan.boxes
    cdef Py_ssize_t filters = boxes.scheme.box_groups * plan.problem.outputs
    plan.own, plan.work_bytes = own, parts_bytes(plan)
    boxes.row_at = reserve_row_list(boxes)
    prepare_staging(boxes)
    own.term_at = list_terms(boxes, tables)
    own.dy_plane_stride = odd_lines(box_pixels(&boxes.scheme), sizeof(real))
    own.dy = reserve_reals(boxes, filters * own.dy_plane_stride)
    own.totals = reserve(&boxes.scratch, filters * plan.choice.patch_terms * sizeof(double))
    return 0


cdef inline void dot_planes(const PlanarDots* d, Py_ssize_t first_term, int filters, int terms) noexcept nogil:
    """A last tile repeats its last term, and drops those sums."""
    cdef vec[TILE_FILTERS * WIDEST] sums
    cdef vec[TILE_FILTERS] dy
    cdef const real* x[WIDEST]
    cdef vec value
    cdef Py_ssize_t vector, at
    cdef int i, j
    clear_sums(sums, filters * terms)
    for j in range(terms):
        x[j] = opaque(d.x + d.term_at[min(first_term + j, d.terms - 1)])
    for vector in range(d.vectors):
        at = d.vector_at[vector]
        for i in range(filters):
            dy[i] = v_once(v_load(d.dy + i * d.dy_stride + vector * LANES))
        for j in range(terms):
            value = v_load(x[j] + at)
            if filters > 1:
                value = v_once(value)
            for i in range(filters):
                sums[i * terms + j] = v_fma(dy[i], value, sums[i * terms + j])
    for i in range(filters):
        for j in range(terms):
            if first_term + j < d.terms:
                d.totals[i * d.terms + first_term + j] += v_sum(sums[i * terms + j])


cdef inline void dot_all_terms(const PlanarDots* d, int filters) noexcept nogil:
    cdef Py_ssize_t term = 0
    while term < d.terms:
        dot_planes(d, term, filters, terms_in_tile(filters))
        term += terms_in_tile(filters)


cdef inline out_of_line dot_filters(PlanarDots d, Py_ssize_t count) noexcept nogil:
    cdef Py_ssize_t filters
    while count:
        filters = ceil_div(count, ceil_div(count, TILE_FILTERS))
        if filters == 3:
            dot_all_terms(&d, 3)
        elif filters == 2:
            dot_all_terms(&d, 2)
        else:
            dot_all_terms(&d, 1)
        d.dy += filters * d.dy_stride
        d.totals += filters * d.terms
        count -= filters


cdef inline void add_planar_box(const GradientJob* job, ConvBox* box, PlanarDots d, char* scratch) noexcept nogil:
    cdef const Plan* boxes = &job.plan.boxes
    cdef const PlanarGradient* own = <const PlanarGradient*>job.plan.own
    cdef Py_ssize_t group, outputs = boxes.problem.outputs
    list_rows(boxes, box, 1, scratch)
    stage_box(boxes, job.x, box, scratch)
    stage_dy(job, box, box.group * outputs, box.groups * outputs, 1, own.dy_plane_stride, <real*>(scratch + own.dy))
    d.vector_at, d.vectors = rows_of(boxes, scratch), box.rows
    d.dy, d.dy_stride = <const real*>(scratch + own.dy), own.dy_plane_stride
    for group in range(box.group, box.group + box.groups):
        d.x = planes_for(boxes, box, group * outputs)
        dot_filters(d, outputs)
        d.dy += outputs * d.dy_stride
        d.totals += outputs * d.terms


cdef inline out_of_line planar_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const GradientChoice* choice = &job.plan.choice
    cdef const Plan* boxes = &job.plan.boxes
    cdef const PlanarGradient* own = <const PlanarGradient*>job.plan.own
    cdef Py_ssize_t size = filter_size(&boxes.problem), outputs = boxes.problem.outputs
    cdef Py_ssize_t ranges = ceil_div(size, choice.patch_terms)
    cdef Py_ssize_t part = index // choice.patches, first_term = index % ranges * choice.patch_terms
    cdef Py_ssize_t number, output, term, which_groups = index % choice.patches // ranges
    cdef Range numbers = boxes_of_part(job.plan, part)
    cdef PlanarDots d
    cdef ConvBox box
    locate_box(boxes, box_index(boxes, which_groups, 0), &box)
    cdef Py_ssize_t filters = box.groups * outputs
    cdef real* target = part_at(job, part) + box.group * outputs * size + first_term
    d.term_at, d.terms = own.term_at + first_term, min(choice.patch_terms, size - first_term)
    d.totals = <double*>(worker.scratch + own.totals)
    memset(d.totals, 0, filters * d.terms * sizeof(double))
    for number in range(numbers.start, numbers.stop):
        locate_box(boxes, box_index(boxes, which_groups, number), &box)
        box.is_threads_first, worker.memo = worker.memo < 0, index
        add_planar_box(job, &box, d, worker.scratch)
    for output in range(filters):
        for term in range(d.terms):
            target[output * size + term] = <real>d.totals[output * d.terms + term]


cdef inline bint run_planar_gradient(const GradientJob* job, TaskRunner run_tasks) except -1:
    sum_parts(job, planar_task, run_tasks)
    add_up_parts(job, run_tasks)
    return is_finite(job)


cdef inline GradientMethod planar_gradient() noexcept nogil:
    return GradientMethod(name=b"planar", is_decisive=False, can_round=False, may_refuse=True, offer=offer_planar,
                          share_out=NULL, prepare=prepare_planar_gradient, run=run_planar_gradient)
