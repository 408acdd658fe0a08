# The weight's gradient with vectors along the filter, for long rows of taps and for large weights that meet few pixels.
#
# Each pixel's window is copied to a row, in the order of a filter (im2col). The outer products of those rows and of dy
# are then the filters as they are, so nothing is transposed. A task takes a patch of the weight, some output channels
# by a range of each filter's terms, through one part of the boxes.
from libc.math cimport ceil

from common.integers cimport Range, ceil_div, even_part, round_up
from common.scratch cimport odd_lines
from common.storage cimport NATIVE, store
from common.tasks cimport TaskRunner, Worker
from common.vector cimport LANES, out_of_line, real, v_load, v_store
from conv.box cimport list_rows, locate_box, reserve_row_list, rows_of
from conv.cost cimport Setting, Sizes, box_sizes, staging_cycles
from conv.gradient.dy cimport stage_dy
from conv.gradient.method cimport (GradientChoice, GradientJob, GradientMethod, GradientPlan, Offers, add_up_parts,
                                   boxes_of_part, most_parts, offer, part_at, parts_bytes, shared_cycles, sum_parts)
from conv.gradient.patches cimport CHUNK_ROWS, pixel_length
from conv.method cimport Method
from conv.methods.direct cimport direct_method
from conv.methods.planar cimport list_terms
from conv.plan cimport ConvBox, Plan, list_multiples, new_table, reserve_reals
from conv.problem cimport WIDTH, Problem, filter_size, tap_count
from conv.scheme cimport Scheme, box_rows, boxes_in_group, plain_scheme
from conv.search cimport MOST_SCRATCH, Choice, filled, new_choice
from conv.stage cimport channels_of_x, prepare_staging, stage
from product.engine cimport Outer, Run, new_outer
from product.registers cimport PANEL, TILE_ROWS

cdef enum:
    PATCH_TERMS = 512
    PATCH_OUTPUTS = 192
    MOST_CHUNKS = 128  # in a part, as they are added one after another
    BOX_ROWS = 3 * CHUNK_ROWS
    COPYING_CYCLES = 3  # for each vector that goes to a window's row, or to the weight

cdef struct Im2colGradient:
    const Py_ssize_t* term_at  # in the staged planes
    const Py_ssize_t* window_at  # of each row of a chunk
    const Py_ssize_t* dy_at
    Py_ssize_t dy_pixel, window_stride
    Py_ssize_t dy, windows, sums  # regions

cdef struct FilterPatch:
    Py_ssize_t group, first_output, outputs, first_channel, channels
    Py_ssize_t first_term, terms  # counted from the first channel's first tap


cdef inline Py_ssize_t ranges_in_filter(const Problem* problem, const GradientChoice* choice) noexcept nogil:
    """A range is whole channels, or a piece of one."""
    return ceil_div(problem.channels, choice.patch_channels) * ceil_div(tap_count(problem), choice.patch_terms)


cdef inline void choose_im2col_box(const Setting* setting, GradientChoice* choice) noexcept nogil:
    cdef Setting of_a_patch = setting[0]
    cdef Method forward = direct_method()
    of_a_patch.problem.groups = of_a_patch.problem.outputs = 1
    of_a_patch.problem.channels = choice.patch_channels
    cdef Scheme scheme = plain_scheme(&of_a_patch.problem, 1)
    cdef Choice smallest = new_choice(&of_a_patch, &forward, &scheme)
    choice.staged = of_a_patch.problem
    choice.scheme = filled(&of_a_patch, smallest, BOX_ROWS, MOST_SCRATCH // 8).scheme
    choice.scheme.has_planes = True


cdef inline void offer_im2col(const Setting* setting, Offers* offers) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    cdef Py_ssize_t taps = tap_count(problem), width = problem.windows[WIDTH].kernel
    if width == 1 or problem.windows[WIDTH].dilation > 1:
        return
    cdef GradientChoice choice
    choice.patch_outputs = even_part(problem.outputs, PATCH_OUTPUTS, 1)
    choice.patch_channels = even_part(problem.channels, PATCH_TERMS // taps, 1)
    choice.patch_terms = choice.patch_channels * taps
    if taps > 2 * PATCH_TERMS:
        choice.patch_terms = even_part(taps, PATCH_TERMS, LANES)
    choice.patches = (problem.groups * ceil_div(problem.outputs, choice.patch_outputs)
                      * ranges_in_filter(problem, &choice))
    choose_im2col_box(setting, &choice)
    if choice.scheme.axes[WIDTH].segments > 1:  # a row's taps are not staged side by side
        return
    cdef Setting of_a_patch = setting[0]
    of_a_patch.problem = choice.staged
    cdef Sizes s = box_sizes(&of_a_patch, &choice.scheme)
    cdef Py_ssize_t boxes = boxes_in_group(&choice.scheme), chunks = ceil_div(<Py_ssize_t>s.rows, CHUNK_ROWS)
    cdef double sums = max(choice.patch_outputs, <Py_ssize_t>TILE_ROWS // 2) * ceil(<double>choice.patch_terms / LANES)
    cdef double each_row = COPYING_CYCLES * ceil(<double>choice.patch_terms / width) * ceil_div(width, LANES)
    each_row += s.price.fma * sums + s.price.transpose_in * ceil_div(choice.patch_outputs, LANES)
    cdef double box = staging_cycles(&s) + s.price.box + s.rows * each_row + chunks * sums, task
    choice.parts = 1
    while choice.parts <= most_parts(setting, boxes, choice.patches):
        task = ceil_div(boxes, choice.parts) * box + COPYING_CYCLES * sums
        choice.cycles = shared_cycles(setting, task, choice.patches * choice.parts)
        if ceil_div(boxes, choice.parts) * chunks <= MOST_CHUNKS:
            offer(offers, &choice)
        choice.parts *= 2


cdef inline int prepare_im2col(GradientPlan* plan, const Setting* setting, list tables) except -1:
    cdef Im2colGradient* own = <Im2colGradient*>new_table(tables, sizeof(Im2colGradient))
    cdef Plan* boxes = &plan.boxes
    cdef Py_ssize_t rows = box_rows(&boxes.scheme)
    plan.own, plan.work_bytes = own, parts_bytes(plan)
    boxes.row_at = reserve_row_list(boxes)
    prepare_staging(boxes)
    own.term_at = list_terms(boxes, tables)
    own.dy_pixel = pixel_length(round_up(plan.choice.patch_outputs, LANES))
    own.dy_at = list_multiples(rows, own.dy_pixel, tables)
    own.dy = reserve_reals(boxes, rows * own.dy_pixel)
    own.window_stride = odd_lines(plan.choice.patch_terms, sizeof(real))
    own.window_at = list_multiples(CHUNK_ROWS, own.window_stride, tables)
    own.windows = reserve_reals(boxes, CHUNK_ROWS * own.window_stride)
    own.sums = reserve_reals(boxes, plan.choice.patch_outputs * round_up(plan.choice.patch_terms, PANEL))
    return 0


cdef inline FilterPatch locate_filter_patch(const GradientPlan* plan, Py_ssize_t number) noexcept nogil:
    cdef const Problem* problem = &plan.problem
    cdef const GradientChoice* choice = &plan.choice
    cdef Py_ssize_t ranges = ranges_in_filter(problem, choice), across = ceil_div(problem.outputs, choice.patch_outputs)
    cdef Py_ssize_t in_channel = ceil_div(tap_count(problem), choice.patch_terms)
    cdef FilterPatch patch
    patch.first_term = number % in_channel * choice.patch_terms
    patch.first_channel = number % ranges // in_channel * choice.patch_channels
    patch.first_output = number // ranges % across * choice.patch_outputs
    patch.group = number // ranges // across
    patch.outputs = min(choice.patch_outputs, problem.outputs - patch.first_output)
    patch.channels = min(choice.patch_channels, problem.channels - patch.first_channel)
    patch.terms = min(choice.patch_terms, patch.channels * tap_count(problem) - patch.first_term)
    return patch


cdef inline out_of_line copy_window(const real* window, const Py_ssize_t* term_at, Py_ssize_t terms, Py_ssize_t width,
                                    Py_ssize_t first_length, real* row) noexcept nogil:
    """A row of taps at a time, each of which spills over the place of the next."""
    cdef Py_ssize_t at, done = 0, length = first_length
    while done < terms:
        for at from 0 <= at < min(length, terms - done) by LANES:
            v_store(row + done + at, v_load(window + term_at[done] + at))
        done += length
        length = width


cdef inline void add_im2col_box(const GradientJob* job, const FilterPatch* patch, const ConvBox* box, bint add,
                                char* scratch) noexcept nogil:
    cdef const Problem* problem = &job.plan.problem
    cdef const Plan* boxes = &job.plan.boxes
    cdef const Im2colGradient* own = <const Im2colGradient*>job.plan.own
    cdef real* staged = <real*>(scratch + boxes.staging.region)
    cdef real* windows = <real*>(scratch + own.windows)
    cdef Py_ssize_t first, row, chunk = even_part(box.rows, CHUNK_ROWS, 1), width = problem.windows[WIDTH].kernel
    cdef Run run = Run(start=0, length=patch.outputs)
    cdef Outer p = new_outer(<const real*>(scratch + own.dy), windows, ceil_div(patch.terms, LANES),
                             <real*>(scratch + own.sums), patch.outputs * PANEL, add)
    p.b_at, p.runs, p.rows = own.window_at, &run, patch.outputs
    list_rows(boxes, box, 1, scratch)
    stage(channels_of_x(problem, boxes, job.x, patch.group * problem.channels + patch.first_channel, patch.channels),
          box, staged)
    stage_dy(job, box, patch.group * problem.outputs + patch.first_output, patch.outputs, own.dy_pixel, 0,
             <real*>(scratch + own.dy))
    for first from 0 <= first < box.rows by chunk:
        p.a_at, p.terms = own.dy_at + first, min(chunk, box.rows - first)
        for row in range(p.terms):
            copy_window(staged + rows_of(boxes, scratch)[first + row], own.term_at + patch.first_term, patch.terms,
                        width, width - patch.first_term % width, windows + own.window_at[row])
        boxes.engine.multiply_outer(&p)
        p.add = True


cdef inline void write_filters(const Problem* problem, const FilterPatch* patch, const real* sums,
                               real* part) noexcept nogil:
    cdef Py_ssize_t output, term, at, size = filter_size(problem)
    part += (patch.group * problem.outputs + patch.first_output) * size
    part += patch.first_channel * tap_count(problem) + patch.first_term
    for output in range(patch.outputs):
        for term from 0 <= term < patch.terms by LANES:
            at = (term // PANEL * patch.outputs + output) * PANEL + term % PANEL
            store(part, output * size + term, v_load(sums + at), patch.terms - term, NATIVE)


cdef inline out_of_line im2col_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const GradientJob* job = <const GradientJob*>context
    cdef const GradientPlan* plan = job.plan
    cdef Py_ssize_t number, part = index // plan.choice.patches
    cdef Range numbers = boxes_of_part(plan, part)
    cdef FilterPatch patch = locate_filter_patch(plan, index % plan.choice.patches)
    cdef ConvBox box
    for number in range(numbers.start, numbers.stop):
        locate_box(&plan.boxes, number, &box)
        add_im2col_box(job, &patch, &box, number > numbers.start, worker.scratch)
    write_filters(&plan.problem, &patch, <const real*>(worker.scratch + (<const Im2colGradient*>plan.own).sums),
                  part_at(job, part))


cdef inline bint run_im2col(const GradientJob* job, TaskRunner run_tasks) except -1:
    sum_parts(job, im2col_task, run_tasks)
    add_up_parts(job, run_tasks)
    return True


cdef inline GradientMethod im2col_gradient() noexcept nogil:
    return GradientMethod(name=b"im2col", is_decisive=False, can_round=False, may_refuse=False, offer=offer_im2col,
                          share_out=NULL, prepare=prepare_im2col, run=run_im2col)
