# Winograd's method: the direct method's product at each of a few points, between an input and an output transform.
#
# tiling.pxd has the tiles and their slots, transforms.pxd and mix.pxd the arithmetic, and edges.pxd the points that
# need not be computed. guard.pxd keeps a strong input from spoiling its neighbours, with the help of amplitudes.pxd.
# hand_made.pxd and peaks.pxd tell which weights it refuses, and fetch.pxd lists what to fetch ahead.
from libc.math cimport ceil

from common.integers cimport ceil_div, round_up
from common.scratch cimport odd_lines, reserve
from common.storage cimport NPY_FLOAT, itemsize
from common.tasks cimport TaskRunner
from common.vector cimport CACHE_LINE, LANES, out_of_line, real
from conv.box cimport list_rows, reserve_row_list
from conv.cost cimport (Cost, Setting, Sizes, bytes_in_use, emitting_cycles, multiplying_cycles, new_cost, staged_bytes,
                        staging_cycles)
from conv.emit cimport emit, prepare_emitting
from conv.method cimport MOST_UNCHUNKED_TERMS, Method, Proposal
from conv.methods.winograd.amplitudes cimport measure_amplitudes
from conv.methods.winograd.edges cimport (NeededRows, Rows, list_needed_rows, needed_rows, needed_share,
                                          reserve_needed_rows)
from conv.methods.winograd.fetch cimport MOST_FETCHED, list_input, list_output
from conv.methods.winograd.guard cimport Guard, find_suspects, mend_suspects, prepare_guard
from conv.methods.winograd.hand_made cimport looks_hand_made
from conv.methods.winograd.mix cimport mixing_fmas, set_mixed_filters
from conv.methods.winograd.peaks cimport are_peaked
from conv.methods.winograd.tiling cimport (Slots, list_slots, point_count, slots_at, suits_winograd, transformed_axes,
                                           winograd_axis)
from conv.methods.winograd.transforms cimport (OF_OUTPUT, Transforms, input_transform_box, output_side_box,
                                               prepare_transforms)
from conv.panels cimport (Packing, Summing, add_packing_cost, engine_cycles, is_worth_threads, pack_ahead, panel_scheme,
                          pixels_to_round, prepare_packing, rounding_cycles, start_product, suits_engine)
from conv.plan cimport ConvBox, ConvJob, Plan, new_table, reserve_indices, reserve_reals
from conv.problem cimport (BATCH, DEPTH, HEIGHT, WIDTH, Problem, elements_moved, tap_count, weight_size, x_pixels,
                           y_pixels)
from conv.runs cimport RunList, add_run, fit_chunk, start_runs, start_sum
from conv.scheme cimport AxisScheme, Scheme, box_rows, operand_pixels, slot_count, stored_count
from conv.stage cimport prepare_staging, stage_box
from product.engine cimport (CHUNK, Fetch, Outlet, Product, Rounding, Run, Unpacked, cell, cell_at, multiply_chunks,
                             rounds)
from product.registers cimport PANEL

cdef enum:
    POINT_CHOICES = 4  # for an axis: 1, which leaves it direct, or 4, 6 or 8
    MOST_FLOAT32_POINTS = 36  # in both axes together; more lose too much precision
    FEW_POINTS = 16
    USUAL_SPREAD_TAPS = 14  # down and across together, that the guard's price for a pixel covers
    FETCHED_FROM = 3 * 1024 * 1024  # bytes of x and y; less is soon in the cores' own caches anyway
    CLASHING_PLANES = 16384  # bytes; planes a multiple of this apart would evict each other between fetch and use

cdef struct Stretch:  # terms of a point's sum whose weights are neighbouring rows of a packed panel
    Py_ssize_t point, first_row, depth

cdef struct WinogradPlan:
    Transforms transforms
    Packing packing
    Guard guard
    const Run* runs  # of each stretch in turn
    const Stretch* stretches  # of each point in turn, and then one of no point
    Py_ssize_t chunk
    Py_ssize_t fetching_tiles  # the tiles in a task, to spread fetching over; or 0 for none
    Py_ssize_t needed, products, fetched  # regions
    Py_ssize_t operand, operand_stride  # the spectrum, or its rounded form, and the cells from point to point


cdef inline bint suits_points(const Setting* setting, Py_ssize_t down, Py_ssize_t across) noexcept nogil:
    """float16 is computed in float32 too, but its error bound is wider, so it may have more points unless it rounds."""
    cdef const Problem* problem = &setting.problem
    cdef bint is_limited = problem.storage == NPY_FLOAT or rounds(setting.engine)
    if down == across == 1 or (is_limited and down * across > MOST_FLOAT32_POINTS):
        return False
    if down > 1 and not suits_winograd(&problem.windows[HEIGHT], down):
        return False
    return across == 1 or suits_winograd(&problem.windows[WIDTH], across)


cdef inline Py_ssize_t chosen_points(int choice) noexcept nogil:
    return 2 * choice + 2 if choice else 1


cdef inline bint propose_winograd(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    cdef Py_ssize_t down = chosen_points(variant // POINT_CHOICES), across = chosen_points(variant % POINT_CHOICES)
    if tap_count(problem) > MOST_UNCHUNKED_TERMS or not suits_points(setting, down, across):
        return False
    proposal.scheme = panel_scheme(setting)
    proposal.scheme.axes[HEIGHT] = winograd_axis(problem.windows[HEIGHT], down)
    proposal.scheme.axes[WIDTH] = winograd_axis(problem.windows[WIDTH], across)
    proposal.least_cycles = multiplying_cycles(problem, &proposal.scheme, round_up(problem.outputs, LANES))
    proposal.least_cycles *= needed_share(&proposal.scheme)
    proposal.packed_size = stored_count(&proposal.scheme) / tap_count(problem)
    return suits_engine(setting)


cdef inline Py_ssize_t longest_chunk(const Scheme* scheme) noexcept nogil:
    """The transforms magnify what a sum rounds off, and more so with more points."""
    return CHUNK // 2 if point_count(scheme) <= FEW_POINTS else CHUNK * 3 // 8


cdef inline Summing summing_at_points(const Sizes* s) noexcept nogil:
    cdef const AxisScheme* across = &s.scheme.axes[WIDTH]
    cdef double points = point_count(s.scheme), slots = slot_count(s.scheme)
    cdef double rows_of_slots = slots / across.slots * across.points
    cdef Summing summing = Summing(points=points, runs=slots, stretches=points, chunk=longest_chunk(s.scheme),
                                   needed_share=needed_share(s.scheme),
                                   bytes_in_use=bytes_in_use(s, points * s.operand * s.inputs, points))
    if across.points > 1 or across.segments == across.window.dilation == 1:  # the slots of a row are one run
        summing.runs = rows_of_slots
    if across.stored < across.slots:  # a stretch ends at each weight that points share
        summing.stretches = slots
    elif stored_count(s.scheme) < slots:
        summing.stretches = rows_of_slots
    return summing


cdef inline Cost winograd_cost(const Sizes* s) noexcept nogil:
    cdef const AxisScheme* across = &s.scheme.axes[WIDTH]
    cdef Summing summing = summing_at_points(s)
    cdef double passes = transformed_axes(s.scheme) * summing.points
    cdef double line = s.inputs * (across.interleave if across.points > 1 else across.extent)  # transformed together
    cdef double staging = staging_cycles(s), mixing
    cdef double spread_taps = s.problem.windows[HEIGHT].kernel + s.problem.windows[WIDTH].kernel
    staging += s.price.input_transform * passes * s.operand * s.inputs / line * ceil(line / LANES)
    staging += s.staged * (s.price.guard_vector * ceil(s.inputs / LANES) + s.price.guard_pixel)
    staging += s.staged / LANES * max(spread_taps - USUAL_SPREAD_TAPS, 0.0)
    staging += rounding_cycles(s, summing.points * s.operand)
    cdef double finishing = emitting_cycles(s) + s.price.output_transform * passes * s.rows * s.vectors
    cdef Cost cost = new_cost(s, staging, engine_cycles(s, summing) + finishing)
    cost.scratch_bytes = summing.bytes_in_use + staged_bytes(s)
    add_packing_cost(s, &cost)
    if not s.problem.prepared:
        mixing = max(s.price.mix, mixing_fmas(s.problem))
        mixing *= <double>s.problem.groups * s.problem.outputs / LANES * stored_count(s.scheme) * s.problem.channels
        cost.packing += mixing + s.price.mixed_call
    return cost


cdef inline Py_ssize_t usual_stretch(const Scheme* scheme) noexcept nogil:
    """In slots."""
    cdef const AxisScheme* h = &scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &scheme.axes[WIDTH]
    if w.stored < w.slots:
        return 1
    if h.stored < h.slots:
        return slots_at(w, 0)
    return scheme.axes[DEPTH].slots * slots_at(h, 0) * slots_at(w, 0)


cdef inline int list_stretches(const Plan* plan, WinogradPlan* own, const Slots* slots, list tables) except -1:
    cdef Py_ssize_t point, i, pixel = own.packing.pixel, count = <Py_ssize_t>slot_count(&plan.scheme)
    cdef Stretch* stretches = <Stretch*>new_table(tables, (count + 1) * sizeof(Stretch))
    cdef Py_ssize_t last = -1
    cdef RunList listed
    start_runs(&listed, tables, count, pixel, own.chunk)
    for point in range(point_count(&plan.scheme)):
        for i in range(slots.point_starts[point], slots.point_starts[point + 1]):
            if i == slots.point_starts[point] or slots.places[i] != slots.places[i - 1] + 1:
                last += 1
                stretches[last] = Stretch(point=point, first_row=slots.places[i] * pixel, depth=0)
                start_sum(&listed)
            stretches[last].depth += pixel
            add_run(&listed, slots.pixels[i] * pixel, pixel)
    stretches[last + 1] = Stretch(point=-1, first_row=own.packing.rows, depth=0)
    own.runs, own.stretches = listed.runs, stretches
    return 0


cdef inline Py_ssize_t count_fetching_tiles(const Plan* plan, const Slots* slots, Py_ssize_t pixel,
                                            Py_ssize_t chunk) noexcept nogil:
    """Fetching x and y ahead gains 10 to 18% where they are large and reused little, as with 32 channels."""
    cdef const Problem* problem = &plan.problem
    cdef Py_ssize_t point, size = itemsize(problem.storage), chunks = 0
    if problem.is_placed or elements_moved(problem) * size < FETCHED_FROM:
        return 0
    if not problem.x_channels_last and x_pixels(problem) * size % CLASHING_PLANES == 0:
        return 0
    if not problem.y_channels_last and y_pixels(problem) * size % CLASHING_PLANES == 0:
        return 0
    for point in range(point_count(&plan.scheme)):
        chunks += ceil_div((slots.point_starts[point + 1] - slots.point_starts[point]) * pixel, chunk)
    cdef Py_ssize_t tiles_down = ceil_div(box_rows(&plan.scheme), plan.engine.tile_rows)
    return tiles_down * ceil_div(plan.scheme.task_outputs, plan.engine.panel) * chunks


cdef inline Py_ssize_t products_stride(Py_ssize_t size) noexcept nogil:
    """From one point's products to the next. An odd number of panels spreads them over the sets of the cache."""
    return round_up(size, 2 * PANEL) + PANEL


cdef inline int prepare_winograd(Plan* plan, const Setting* setting, list tables) except -1:
    cdef WinogradPlan* own = <WinogradPlan*>new_table(tables, sizeof(WinogradPlan))
    cdef const Scheme* scheme = &plan.scheme
    cdef Py_ssize_t channels = plan.problem.channels
    cdef Unpacked filters
    cdef Slots slots
    plan.own = own
    plan.row_at = reserve_row_list(plan)
    own.needed = reserve_needed_rows(plan)
    prepare_staging(plan)
    prepare_emitting(plan)
    prepare_transforms(plan, &own.transforms, scheme.task_outputs)
    own.products = reserve_reals(plan, point_count(scheme) * products_stride(box_rows(scheme) * scheme.task_outputs))
    list_slots(&slots, scheme, tables)
    set_mixed_filters(&filters, plan, slots.place_by_number, tables)
    plan.packed_bytes = round_up(plan.problem.groups * channels * sizeof(real), CACHE_LINE)  # the amplitudes
    prepare_packing(plan, &own.packing, filters)
    own.operand, own.operand_stride = own.transforms.spectrum, own.transforms.point_stride
    if rounds(plan.engine):
        own.operand_stride = odd_lines(operand_pixels(scheme) * own.packing.pixel, sizeof(cell))
        own.operand = reserve(&plan.scratch, point_count(scheme) * own.operand_stride * sizeof(cell))
    own.chunk = fit_chunk(usual_stretch(scheme) * own.packing.pixel, longest_chunk(scheme),
                          own.packing.format.segment_cells)
    list_stretches(plan, own, &slots, tables)
    own.fetching_tiles = count_fetching_tiles(plan, &slots, own.packing.pixel, own.chunk)
    if own.fetching_tiles:
        own.fetched = reserve_indices(plan, MOST_FETCHED)
    return prepare_guard(plan, &own.guard, own.chunk, tables)


cdef inline bint pack_winograd(const ConvJob* job, const Setting* setting, TaskRunner run_tasks) except -1:
    cdef const Problem* problem = &job.plan.problem
    if rounds(job.plan.engine) and are_peaked(problem, job.weight, job.scale):
        return False
    if not measure_amplitudes(job, <real*>job.packed, is_worth_threads(setting, weight_size(problem)), run_tasks):
        return False
    return pack_ahead(job, &(<const WinogradPlan*>job.plan.own).packing, setting, run_tasks)


cdef inline void round_spectrum(const ConvJob* job, const ConvBox* box, char* scratch) noexcept nogil:
    cdef const WinogradPlan* own = <const WinogradPlan*>job.plan.own
    cdef Py_ssize_t _, pixels = box.count[BATCH] * job.plan.scheme.axes[BATCH].operand_pitch
    cdef Rounding rounding = pixels_to_round(job, box, &own.packing, <const real*>(scratch + own.transforms.spectrum),
                                             pixels, scratch + own.operand)
    for _ in range(point_count(&job.plan.scheme)):
        job.plan.engine.round_rows(&rounding)
        rounding.values += own.transforms.point_stride
        rounding.cells += own.operand_stride


cdef inline out_of_line enter_winograd_box(const ConvJob* job, ConvBox* box, char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const WinogradPlan* own = <const WinogradPlan*>plan.own
    list_rows(plan, box, own.packing.pixel, scratch)
    (<NeededRows*>(scratch + own.needed)).result_stride = 0
    stage_box(plan, job.x, box, scratch)
    find_suspects(job, &own.guard, box, <const real*>job.packed + box.group * plan.problem.channels, scratch)
    input_transform_box(plan, &own.transforms, box, scratch)
    if rounds(plan.engine):
        round_spectrum(job, box, scratch)


cdef inline void list_fetched(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count, Fetch* fetch,
                              char* scratch) noexcept nogil:
    """The task's part of y, and for a box's last task the next box's part of x."""
    cdef const WinogradPlan* own = <const WinogradPlan*>job.plan.own
    fetch.next = fetch.stop = <const char**>(scratch + own.fetched)
    list_output(fetch, job, box, first, count)
    if first + count == (box.group + 1) * job.plan.problem.outputs:
        list_input(fetch, job, box.index + 1)
    fetch.rate = ceil_div(fetch.stop - fetch.next, own.fetching_tiles)


cdef inline void multiply_at_points(const Plan* plan, Product* p, const NeededRows* needed, real* products,
                                    Py_ssize_t stride, char* scratch) noexcept nogil:
    """A point's stretches add up in `p.c`, and its last one lets the sums out to the point's products."""
    cdef const WinogradPlan* own = <const WinogradPlan*>plan.own
    cdef const Stretch* stretch = own.stretches
    cdef Outlet outlet = Outlet(y=NULL, row_at=NULL, scale=NULL, bias=NULL, residual=NULL, floor=0)
    cdef const Rows* rows
    cdef Py_ssize_t point
    cdef bint add
    p.runs = own.runs
    for point in range(point_count(&plan.scheme)):
        rows = needed_rows(plan, needed, point)
        p.a = <const cell*>(scratch + own.operand) + point * own.operand_stride
        p.row_at, p.rows = rows.operand_at, rows.count
        outlet.y, outlet.row_at = products + point * stride, rows.result_at
        add = False
        while stretch.point == point:
            p.b_row = stretch.first_row
            p.outlet = NULL if stretch[1].point == point else &outlet
            multiply_chunks(plan.engine, p, stretch.depth, own.chunk, add,
                            cell_at(&p.b, stretch[1].first_row, p.b_column))
            stretch += 1
            add = True


cdef inline out_of_line compute_winograd(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                         char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef const WinogradPlan* own = <const WinogradPlan*>plan.own
    cdef NeededRows* needed = <NeededRows*>(scratch + own.needed)
    cdef real* products = <real*>(scratch + own.products)
    cdef Product p
    cdef Fetch fetch
    start_product(job, box, &own.packing, first, count, scratch, &p)
    if own.fetching_tiles:
        list_fetched(job, box, first, count, &fetch, scratch)
        p.fetch = &fetch
    if needed.result_stride != p.c_stride:
        list_needed_rows(plan, box, p.c_stride, needed, scratch)
    cdef Py_ssize_t stride = products_stride(box.rows * p.c_stride)
    multiply_at_points(plan, &p, needed, products, stride, scratch)
    output_side_box(plan, box, products, stride, p.c, p.c_stride, <real*>(scratch + own.transforms.between), OF_OUTPUT)
    mend_suspects(job, &own.guard, box, first, count, scratch)
    emit(job, box, first, count, scratch)


cdef inline Method winograd_method() noexcept nogil:
    return Method(name=b"Winograd", form=b"mixed panels", variants=POINT_CHOICES * POINT_CHOICES, has_panels=True,
                  can_round=True, takes_any_filter=False, propose=propose_winograd, cost=winograd_cost,
                  prepare=prepare_winograd, refuses=looks_hand_made, pack=pack_winograd, enter_box=enter_winograd_box,
                  compute=compute_winograd)
