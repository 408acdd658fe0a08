# The planar method: a tile is a few output channels by a few vectors of neighbouring outputs. See planes.pxd.
from common.integers cimport ceil_div
from common.vector cimport LANES, opaque, out_of_line, real, v_all, v_fma, v_load, v_once, vec
from conv.box cimport rows_of
from conv.cost cimport Cost, Setting, Sizes, multiplying_cycles, rounded_up
from conv.emit cimport emit, sums_plane
from conv.method cimport Method, Proposal
from conv.plan cimport ConvBox, ConvJob, Plan, new_indices, new_table
from conv.planes cimport (PlanarOutlet, Planes, enter_planes, filter_at, finish_channels, let_out_channel, planes_cost,
                          planes_for, planes_scheme, prepare_planes, task_outlet, tile_places, widen_weights)
from conv.problem cimport Problem, filter_size, tap_count
from conv.runs cimport fit_chunk
from conv.scheme cimport fit_task_outputs, tap_pixel
from product.engine cimport CHUNK
from product.registers cimport PANEL_VECTORS, TILE_ROWS, WIDEST, add_rows, clear_sums, store_sums

cdef enum:
    PLANAR_TASK_OUTPUTS = 48

cdef struct PlanarPlan:
    Planes planes
    const Py_ssize_t* term_at  # where each term of a filter is staged, for the box's first output
    Py_ssize_t chunk

cdef struct PlanarTile:
    const real* staged
    const Py_ssize_t* vector_at
    const Py_ssize_t* y_at
    const Py_ssize_t* term_at
    Py_ssize_t depth, chunk
    const real* weights
    real* sums
    Py_ssize_t sums_stride
    PlanarOutlet outlet


cdef inline int vectors_in_tile(int channels) noexcept nogil:
    """As many as the registers hold. With several channels, each vector of inputs takes a register too."""
    return min(TILE_ROWS * PANEL_VECTORS // channels, WIDEST if channels == 1 else WIDEST // 2)


cdef inline bint propose_planar(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    proposal.scheme = planes_scheme(problem)
    if proposal.scheme.box_groups == 1:
        proposal.scheme.task_outputs = min(problem.outputs, fit_task_outputs(problem, PLANAR_TASK_OUTPUTS, TILE_ROWS))
    proposal.least_cycles, proposal.packed_size = multiplying_cycles(problem, &proposal.scheme, problem.outputs), 0
    return True


cdef inline Cost planar_cost(const Sizes* s) noexcept nogil:
    cdef int channels = min(s.problem.outputs, <Py_ssize_t>TILE_ROWS)
    cdef double fmas = rounded_up(s.rows, vectors_in_tile(channels)) * s.outputs * s.depth
    return planes_cost(s, fmas * (s.price.planar_fma + s.price.planar_load / channels))


cdef inline const Py_ssize_t* list_terms(const Plan* plan, list tables) except NULL:
    cdef Py_ssize_t term, taps = tap_count(&plan.problem), depth = filter_size(&plan.problem)
    cdef Py_ssize_t* term_at = new_indices(tables, depth)
    for term in range(taps):
        term_at[term] = tap_pixel(&plan.scheme, term)
    for term in range(taps, depth):
        term_at[term] = term_at[term - taps] + plan.staging.plane_stride
    return term_at


cdef inline int prepare_planar(Plan* plan, const Setting* setting, list tables) except -1:
    cdef PlanarPlan* own = <PlanarPlan*>new_table(tables, sizeof(PlanarPlan))
    prepare_planes(plan, &own.planes)
    own.term_at = list_terms(plan, tables)
    own.chunk = fit_chunk(filter_size(&plan.problem), CHUNK, 1)
    return 0


cdef inline void add_planar_term(const PlanarTile* t, vec* sums, const real** inputs, Py_ssize_t term, int channels,
                                 int vectors) noexcept nogil:
    """The shorter side of the tile is held in registers while the longer passes by."""
    cdef vec[WIDEST] values
    cdef vec[TILE_ROWS] weights
    cdef int outer, inner, i, j
    for outer in range(max(channels, vectors)):
        for inner in range(min(channels, vectors)):
            if channels >= vectors:
                i, j = outer, inner
            else:
                i, j = inner, outer
            if j == 0:
                weights[i] = v_all(t.weights[i * t.depth + term])
            if i == 0:
                values[j] = v_load(inputs[j] + t.term_at[term])
                if channels > 1:
                    values[j] = v_once(values[j])
            sums[i * vectors + j] = v_fma(weights[i], values[j], sums[i * vectors + j])


cdef inline void planar_tile(const PlanarTile* t, int channels, int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* inputs[WIDEST]
    cdef Py_ssize_t term, start = 0
    cdef int i, j
    for j in range(vectors):
        inputs[j] = opaque(t.staged + t.vector_at[j])
    while start < t.depth:
        clear_sums(sums, channels * vectors)
        for term in range(start, min(start + t.chunk, t.depth)):
            add_planar_term(t, sums, inputs, term, channels, vectors)
        if start:
            add_rows(sums, channels, vectors, t.sums, t.sums_stride)
        start += t.chunk
        if t.outlet.y and start >= t.depth:
            for i in range(channels):
                let_out_channel(t.outlet, i, sums + i * vectors, t.y_at, vectors)
        else:
            store_sums(sums, channels, vectors, t.sums, t.sums_stride)


cdef inline void planar_tiles(PlanarTile t, Py_ssize_t count, int channels) noexcept nogil:
    cdef int vectors = vectors_in_tile(channels)
    while count > 0:
        planar_tile(&t, channels, vectors)
        t.vector_at += vectors
        t.y_at += vectors
        t.sums += vectors * LANES
        count -= vectors


cdef inline out_of_line any_planar_tiles(PlanarTile t, Py_ssize_t count, int channels) noexcept nogil:
    if channels == 6:
        planar_tiles(t, count, 6)
    elif channels == 5:
        planar_tiles(t, count, 5)
    elif channels == 4:
        planar_tiles(t, count, 4)
    elif channels == 3:
        planar_tiles(t, count, 3)
    elif channels == 2:
        planar_tiles(t, count, 2)
    else:
        planar_tiles(t, count, 1)


cdef inline out_of_line compute_planar(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                       char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const PlanarPlan* own = <const PlanarPlan*>plan.own
    cdef Py_ssize_t left, channels, output = first, outputs = plan.problem.outputs
    cdef PlanarTile t
    t.vector_at, t.y_at = rows_of(plan, scratch), tile_places(plan, scratch)
    t.term_at, t.depth, t.chunk = own.term_at, filter_size(&plan.problem), own.chunk
    t.sums, t.sums_stride = <real*>(scratch + plan.emitting.sums), sums_plane(box.pixels)
    t.outlet = task_outlet(job, box, first, count, scratch)
    while output < first + count:
        left = min(first + count - output, outputs - output % outputs)  # in both the task and the group
        channels = ceil_div(left, ceil_div(left, TILE_ROWS))
        t.staged, t.weights = planes_for(plan, box, output), filter_at(job, output)
        any_planar_tiles(t, box.rows, channels)
        finish_channels(&plan.problem, box, &t.outlet, channels)
        t.sums += channels * t.sums_stride
        output += channels
    if not t.outlet.y:
        emit(job, box, first, count, scratch)


cdef inline Method planar_method() noexcept nogil:
    return Method(name=b"planar", form=b"widened", variants=1, has_panels=False, can_round=False, takes_any_filter=True,
                  propose=propose_planar, cost=planar_cost, prepare=prepare_planar, refuses=NULL, pack=widen_weights,
                  enter_box=enter_planes, compute=compute_planar)
