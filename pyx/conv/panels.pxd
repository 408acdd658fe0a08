# What the methods that use the product engine share: their packed weights, a task's product, and the cost of both.
from libc.math cimport ceil

from common.integers cimport ceil_div, round_up
from common.scratch cimport reserve
from common.storage cimport element
from common.tasks cimport TaskRunner
from common.vector cimport CACHE_LINE, LANES, out_of_line, real
from conv.box cimport rows_of
from conv.cost cimport FMAS_IN_FLIGHT, Cost, Setting, Sizes, miss_rate, reordering_cycles
from conv.plan cimport ConvBox, ConvJob, Plan, reserve_reals
from conv.problem cimport BATCH, Problem, filter_size, tap_count, weight_size
from conv.scheme cimport Scheme, fit_task_outputs, is_one_box, plain_scheme, stored_count
from product.engine cimport (LONGEST_SEGMENT, Format, Product, Rounding, Unpacked, cell, cells_for, new_product,
                             packed_cells, panels_at, rounds)
from product.gains cimport GainJob, measure_gains
from product.pack cimport PackJob, from_columns, pack_all, packed_rows

cdef enum:
    USUAL_TASK_OUTPUTS = 32  # the search tries others for the best method
    MOST_TASK_WEIGHTS = 4 * 1024 * 1024  # bytes that a task may pack for itself
    LEAST_ROUNDED_CHANNELS = 8  # with fewer, scaling each pixel's sums costs more than rounding saves
    MOST_ROUNDED_TAPS = 64  # since packing holds a segment of every tap in scratch
    PACKED_IN_A_CYCLE = 2  # elements, roughly

cdef struct Packing:
    Unpacked filters  # of one group, without their address
    Format format
    Py_ssize_t rows  # of B
    Py_ssize_t pixel  # the cells of a pixel in A, and of a slot in B
    Py_ssize_t gains, offset  # of the gains and the panels, in `ConvJob.packed`
    bint in_task  # if so, there are none there, and these two are regions of scratch
    Py_ssize_t panels, room

cdef struct Summing:  # a box's sums, as they bear on the micro-kernel's time
    double points  # separate products
    double runs, stretches  # in all those together
    double chunk
    double needed_share  # of the multiplications that whole tiles would take
    double bytes_in_use


cdef inline Scheme panel_scheme(const Setting* setting) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    return plain_scheme(problem, fit_task_outputs(problem, USUAL_TASK_OUTPUTS, setting.engine.panel))


cdef inline bint suits_engine(const Setting* setting) noexcept nogil:
    if not rounds(setting.engine):
        return True
    return setting.problem.channels >= LEAST_ROUNDED_CHANNELS and tap_count(&setting.problem) <= MOST_ROUNDED_TAPS


cdef inline double task_weight_bytes(const Problem* problem, const Scheme* scheme) noexcept nogil:
    """A task has whole panels, though it may not fill the last."""
    return stored_count(scheme) * problem.channels * scheme.task_outputs * sizeof(cell)


cdef inline bint packs_in_task(const Problem* problem, const Scheme* scheme) noexcept nogil:
    """If each filter serves just one box, a task packs its own, and they stay in cache. That gains 15 to 75%."""
    return (not problem.prepared and is_one_box(scheme, BATCH)
            and task_weight_bytes(problem, scheme) <= MOST_TASK_WEIGHTS)


cdef inline void add_packing_cost(const Sizes* s, Cost* cost) noexcept nogil:
    # A group of few filters still fills a vector of its panel.
    cdef double filters = <double>s.problem.groups * max(s.problem.outputs, <Py_ssize_t>LANES)
    cdef double vectors = filters / LANES * s.stored
    cost.packing += reordering_cycles(s, filters)
    if rounds(s.engine) and not s.problem.prepared:
        cost.packing += s.price.gain * weight_size(s.problem) / LANES + 2 * s.price.round_column * vectors
    cost.packs_in_task = packs_in_task(s.problem, s.scheme)
    if cost.packs_in_task:
        cost.scratch_bytes += task_weight_bytes(s.problem, s.scheme)
    elif not s.problem.prepared:
        cost.packing += s.price.memory_weight * vectors * miss_rate(vectors * LANES * sizeof(cell),
                                                                    s.price.shared_cache)


cdef inline double segments_in_pixel(const Sizes* s) noexcept nogil:
    return ceil_div(s.problem.channels, LONGEST_SEGMENT) if rounds(s.engine) else 0


cdef inline double rounding_cycles(const Sizes* s, double pixels) noexcept nogil:
    if not rounds(s.engine):
        return 0
    return pixels * (s.price.round_row * ceil(s.inputs / LANES)
                     + s.price.round_segment * segments_in_pixel(s))


cdef inline double engine_cycles(const Sizes* s, Summing summing) noexcept nogil:
    cdef double tiles_down = ceil(s.rows / s.engine.tile_rows)
    cdef double tiles = tiles_down * max(ceil(s.outputs / s.engine.panel), s.tasks)
    cdef double fmas = s.rows * s.vectors  # for each term
    cdef double idle = max(FMAS_IN_FLIGHT * tiles - fmas, 0.0)
    cdef double last_task_outputs = s.outputs - (s.tasks - 1) * s.scheme.task_outputs
    if last_task_outputs <= LANES:
        idle = max(idle, FMAS_IN_FLIGHT * tiles_down - s.rows)
    cdef double chunks = summing.stretches * ceil(s.depth / summing.stretches / summing.chunk)
    cdef double operand_vectors = summing.points * s.operand * s.inputs / LANES / s.engine.speed
    cdef double far_vectors = operand_vectors * miss_rate(summing.bytes_in_use, s.price.own_cache)
    cdef double segments = s.depth / s.problem.channels * segments_in_pixel(s)
    cdef double for_a_term = s.price.fma * fmas * summing.needed_share + s.price.latency * idle
    cdef double scaling = s.price.scale_sum * segments * fmas * summing.needed_share
    cdef double for_a_tile = s.price.tile * chunks + s.price.run * summing.runs
    cdef double for_a_task = s.price.point * summing.stretches + s.price.far_operand * far_vectors
    return s.depth / s.engine.speed * for_a_term + scaling + tiles * for_a_tile + s.tasks * for_a_task


cdef inline Unpacked plain_filters(const Problem* problem) noexcept nogil:
    """A slot for each tap."""
    return from_columns(NULL, problem.storage, filter_size(problem), problem.channels, tap_count(problem),
                        problem.outputs)


cdef inline Unpacked some_filters(Unpacked filters, const void* weight, Py_ssize_t first,
                                  Py_ssize_t count) noexcept nogil:
    filters.values, filters.columns = element(weight, first * filters.stride, filters.storage), count
    return filters


cdef inline out_of_line prepare_packing(Plan* plan, Packing* packing, Unpacked filters) noexcept nogil:
    cdef const Problem* problem = &plan.problem
    packing.filters = filters
    packing.format = plan.engine.format_for(problem.channels)
    packing.pixel = cells_for(packing.format, problem.channels)
    packing.rows = packed_rows(&filters, packing.format)
    packing.gains = plan.packed_bytes
    if rounds(plan.engine):
        plan.packed_bytes += round_up(problem.groups * problem.channels * sizeof(real), CACHE_LINE)
    packing.offset = plan.packed_bytes
    packing.in_task = packs_in_task(problem, &plan.scheme)
    if packing.in_task:
        filters.columns = min(plan.scheme.task_outputs, problem.outputs)
        packing.panels = reserve(&plan.scratch, packed_cells(packing.rows, filters.columns) * sizeof(cell))
        packing.room = reserve_reals(plan, plan.engine.packing_room(&filters, packing.format))
    else:
        plan.packed_bytes += problem.groups * packed_cells(packing.rows, problem.outputs) * sizeof(cell)


cdef inline bint is_worth_threads(const Setting* setting, double elements) noexcept nogil:
    """For a pass over so many weights."""
    return elements / PACKED_IN_A_CYCLE > setting.price.threaded_cycles


cdef inline real* gains_of(const ConvJob* job, const Packing* packing, Py_ssize_t group) noexcept nogil:
    if not rounds(job.plan.engine):
        return NULL
    return <real*>(job.packed + packing.gains) + group * job.plan.problem.channels


cdef inline bint pack_ahead(const ConvJob* job, const Packing* packing, const Setting* setting,
                            TaskRunner run_tasks) except -1:
    """Tells whether the engine takes the weights."""
    cdef const Plan* plan = job.plan
    cdef const Problem* problem = &plan.problem
    cdef Unpacked filters = some_filters(packing.filters, job.weight, 0, problem.outputs)
    cdef GainJob gains = GainJob(
        weight=job.weight, storage=problem.storage, has_columns=True, stride=filters.stride, groups=problem.groups,
        channels=problem.channels, taps=tap_count(problem), columns=problem.outputs, scale=job.scale,
        gains=gains_of(job, packing, 0))
    if gains.gains and not measure_gains(gains, is_worth_threads(setting, weight_size(problem)), run_tasks):
        return False
    filters.gains = gains.gains
    cdef PackJob work = PackJob(engine=plan.engine, format=packing.format, b=filters, column_stride=filters.stride,
                                task_columns=plan.engine.panel, packed=<cell*>(job.packed + packing.offset))
    if not packing.in_task:
        pack_all(work, problem.groups, is_worth_threads(setting, plan.packed_bytes // sizeof(cell)), run_tasks)
    return True


cdef inline Rounding pixels_to_round(const ConvJob* job, const ConvBox* box, const Packing* packing, const real* values,
                                     Py_ssize_t pixels, void* cells) noexcept nogil:
    """Dense pixels of the box's group."""
    cdef Py_ssize_t channels = job.plan.problem.channels
    return Rounding(values=values, row_at=NULL, stride=channels, rows=pixels, terms=channels,
                    gains=gains_of(job, packing, box.group), format=packing.format, cells=<cell*>cells,
                    cells_stride=packing.pixel)


cdef inline out_of_line start_product(const ConvJob* job, const ConvBox* box, const Packing* packing, Py_ssize_t first,
                                      Py_ssize_t count, char* scratch, Product* p) noexcept nogil:
    """The product of the staged box and so many filters, into the sums that are emitted. It lacks only its runs."""
    cdef const Plan* plan = job.plan
    cdef Py_ssize_t outputs = plan.problem.outputs
    cdef const cell* group = <const cell*>(job.packed + packing.offset)
    cdef Unpacked filters
    p[0] = new_product(box.staged, rows_of(plan, scratch), box.rows, NULL, packing.format,
                       panels_at(scratch + packing.panels, packing.rows, count), count,
                       <real*>(scratch + plan.emitting.sums))
    if packing.in_task:
        filters = some_filters(packing.filters, job.weight, first, count)
        filters.gains = gains_of(job, packing, box.group)
        plan.engine.pack(&filters, packing.format, p.b, <real*>(scratch + packing.room))
    else:
        p.b = panels_at(group + box.group * packed_cells(packing.rows, outputs), packing.rows, outputs)
        p.b_column = first - box.group * outputs
