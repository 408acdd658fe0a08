# Depthwise convolution where x or y has its channels first, or the padding is not zeros. Staging puts the channels
# last, and sliding tiles run down the box. On planes of 7x7 with 16 lanes, it is 1.75 times as fast as planar.
from common.integers cimport round_up
from common.storage cimport NATIVE
from common.vector cimport LANES, out_of_line, real, vec
from conv.box cimport list_rows, reserve_row_list, rows_of
from conv.cost cimport (Cost, Setting, Sizes, emitting_cycles, multiplying_cycles, new_cost, reordering_cycles,
                        staging_cycles)
from conv.emit cimport emit, prepare_emitting
from conv.method cimport MOST_UNCHUNKED_TERMS, Method, Proposal
from conv.methods.depthwise cimport depthwise_weight_size, pack_depthwise, works_in_place
from conv.plan cimport ConvBox, ConvJob, Plan, new_table
from conv.problem cimport HEIGHT, WIDTH, Problem, is_depthwise, tap_count
from conv.scheme cimport axis_scheme, plain_scheme
from conv.sliding cimport Sliding, slide, slide_down
from conv.stage cimport prepare_staging, stage_box
from product.registers cimport PANEL, WIDEST, store_sums


cdef inline bint propose_staged_depthwise(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    if not is_depthwise(problem) or works_in_place(problem) or tap_count(problem) > MOST_UNCHUNKED_TERMS:
        return False
    proposal.scheme = plain_scheme(problem, PANEL)
    proposal.scheme.box_groups = min(problem.groups, <Py_ssize_t>PANEL)
    proposal.scheme.axes[HEIGHT] = axis_scheme(problem.windows[HEIGHT], WIDEST)
    proposal.least_cycles, proposal.packed_size = multiplying_cycles(problem, &proposal.scheme, 1), 0
    return True


cdef inline Cost staged_depthwise_cost(const Sizes* s) noexcept nogil:
    cdef Cost cost = new_cost(s, staging_cycles(s),
                              s.price.sliding_fma * s.pixels * s.vectors * s.depth + emitting_cycles(s))
    cost.packing = reordering_cycles(s, s.problem.groups)
    return cost


cdef inline int prepare_staged_depthwise(Plan* plan, const Setting* setting, list tables) except -1:
    cdef Sliding* sliding = <Sliding*>new_table(tables, sizeof(Sliding))
    plan.own = sliding
    plan.row_at = reserve_row_list(plan)
    plan.packed_bytes = depthwise_weight_size(&plan.problem) * sizeof(real)
    prepare_staging(plan)
    prepare_emitting(plan)
    return slide_down(sliding, plan, LANES, tables)


cdef inline out_of_line enter_staged_depthwise_box(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil:
    list_rows(job.plan, box, job.plan.staging.pixel, scratch)
    stage_box(job.plan, job.x, box, scratch)


cdef inline out_of_line compute_staged_depthwise(const ConvJob* job, const ConvBox* box, Py_ssize_t first,
                                                 Py_ssize_t count, char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const Py_ssize_t* row_at = rows_of(plan, scratch)
    cdef Py_ssize_t row, i, channel, across = box.units[WIDTH]
    cdef Py_ssize_t pixel = round_up(count, LANES), taps = tap_count(&plan.problem)
    cdef const real* weights = <const real*>job.packed + first * taps
    cdef real* target = <real*>(scratch + plan.emitting.sums)
    cdef vec[WIDEST] sums
    cdef Sliding sliding = (<const Sliding*>plan.own)[0]
    sliding.x = box.staged
    for row from 0 <= row < box.rows by across:
        for i in range(across):
            for channel from 0 <= channel < pixel by LANES:
                slide(&sliding, weights + channel * taps, row_at[row + i] + channel, sums, LANES, NATIVE, False)
                store_sums(sums, WIDEST, 1, target + i * pixel + channel, across * pixel)
        target += WIDEST * across * pixel
    emit(job, box, first, count, scratch)


cdef inline Method staged_depthwise_method() noexcept nogil:
    return Method(name=b"staged depthwise", form=b"depthwise", variants=1, has_panels=False, can_round=False,
                  takes_any_filter=False, propose=propose_staged_depthwise, cost=staged_depthwise_cost,
                  prepare=prepare_staged_depthwise, refuses=NULL, pack=pack_depthwise,
                  enter_box=enter_staged_depthwise_box, compute=compute_staged_depthwise)
