# The planar method for one output channel at a time, with sliding tiles that run down the box. See planes.pxd.
# On depthwise layers and grey photos, it is 1.4 to 1.8 times as fast as the planar method.
from common.storage cimport NATIVE
from common.vector cimport LANES, opaque_index, out_of_line, real, vec
from conv.box cimport rows_of
from conv.cost cimport Cost, Setting, Sizes, multiplying_cycles
from conv.emit cimport emit, sums_plane
from conv.method cimport MOST_UNCHUNKED_TERMS, Method, Proposal
from conv.plan cimport ConvBox, ConvJob, Plan, new_table
from conv.planes cimport (PlanarOutlet, Planes, enter_planes, filter_at, finish_channels, let_out_channel, planes_cost,
                          planes_for, planes_scheme, prepare_planes, task_outlet, tile_places, widen_weights)
from conv.problem cimport HEIGHT, WIDTH, Problem, filter_size, y_row_step
from conv.scheme cimport axis_scheme
from conv.sliding cimport Sliding, slide, slide_down
from product.registers cimport WIDEST, store_sums

cdef enum:
    MOST_SLIDING_OUTPUTS = 4  # with more, sharing each load between output channels saves more than between rows

cdef struct SlidingPlanarPlan:
    Planes planes
    Sliding sliding


cdef inline bint propose_sliding_planar(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    if problem.outputs > MOST_SLIDING_OUTPUTS or problem.windows[HEIGHT].kernel == 1:
        return False
    if filter_size(problem) > MOST_UNCHUNKED_TERMS:
        return False
    proposal.scheme = planes_scheme(problem)
    proposal.scheme.axes[HEIGHT] = axis_scheme(problem.windows[HEIGHT], WIDEST)
    proposal.least_cycles, proposal.packed_size = multiplying_cycles(problem, &proposal.scheme, problem.outputs), 0
    return True


cdef inline Cost sliding_planar_cost(const Sizes* s) noexcept nogil:
    return planes_cost(s, s.price.sliding_fma * s.pixels / LANES * s.outputs * s.depth)


cdef inline int prepare_sliding_planar(Plan* plan, const Setting* setting, list tables) except -1:
    cdef SlidingPlanarPlan* own = <SlidingPlanarPlan*>new_table(tables, sizeof(SlidingPlanarPlan))
    prepare_planes(plan, &own.planes)
    return slide_down(&own.sliding, plan, 1, tables)


cdef inline void let_out_rows(PlanarOutlet outlet, vec* sums, Py_ssize_t at, Py_ssize_t row_stride) noexcept nogil:
    cdef Py_ssize_t[WIDEST] y_at
    cdef int i
    for i in range(WIDEST):
        y_at[i] = at
        at = opaque_index(at + row_stride)
    let_out_channel(outlet, 0, sums, y_at, WIDEST)


cdef inline out_of_line compute_sliding_planar(const ConvJob* job, const ConvBox* box, Py_ssize_t first,
                                               Py_ssize_t count, char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const Problem* problem = &plan.problem
    cdef const Py_ssize_t* vector_at = rows_of(plan, scratch)
    cdef const Py_ssize_t* y_at = tile_places(plan, scratch)
    cdef Sliding sliding = (<const SlidingPlanarPlan*>plan.own).sliding
    cdef PlanarOutlet outlet = task_outlet(job, box, first, count, scratch)
    cdef Py_ssize_t channel, row, i, width = box.padded[WIDTH], across = box.units[WIDTH]
    cdef Py_ssize_t y_row_stride = y_row_step(problem)
    cdef vec[WIDEST] sums
    cdef const real* weights
    cdef real* target
    for channel in range(count):
        sliding.x, weights = planes_for(plan, box, first + channel), filter_at(job, first + channel)
        target = <real*>(scratch + plan.emitting.sums) + channel * sums_plane(box.pixels)
        for row from 0 <= row < box.rows by across:
            for i in range(across):
                slide(&sliding, weights, vector_at[row + i], sums, LANES, NATIVE, True)
                if outlet.y:
                    let_out_rows(outlet, sums, y_at[row + i], y_row_stride)
                else:
                    store_sums(sums, WIDEST, 1, target + i * LANES, width)
            target += WIDEST * width
        finish_channels(problem, box, &outlet, 1)
    if not outlet.y:
        emit(job, box, first, count, scratch)


cdef inline Method sliding_planar_method() noexcept nogil:
    return Method(name=b"sliding planar", form=b"widened", variants=1, has_panels=False, can_round=False,
                  takes_any_filter=True, propose=propose_sliding_planar, cost=sliding_planar_cost,
                  prepare=prepare_sliding_planar, refuses=NULL, pack=widen_weights, enter_box=enter_planes,
                  compute=compute_sliding_planar)
