# Depthwise convolution with channels last. Vectors run along the channels, and sliding tiles along the width.
# So little is done with each element that staging would double the time, so it reads x and writes y in place.
from common.activation cimport floored, is_floor
from common.axis cimport ZEROS, Axis
from common.epilogue cimport Finishing, finish
from common.integers cimport ceil_div, even_part, round_up
from common.move cimport Epilogue, epilogue_size, move_in, plain_move
from common.scratch cimport reserve
from common.storage cimport NATIVE, Storage, element, for_storage, itemsize, store
from common.tasks cimport TaskRunner
from common.vector cimport CACHE_LINE, LANES, likely, opaque_index, out_of_line, prefetch, real, v_fma, v_load, vec
from conv.cost cimport Cost, Setting, Sizes, multiplying_cycles, new_cost, reordering_cycles
from conv.emit cimport epilogue_for
from conv.live cimport live_share
from conv.method cimport MOST_UNCHUNKED_TERMS, Method, Proposal
from conv.plan cimport ConvBox, ConvJob, Plan, new_table
from conv.problem cimport (AXES, BATCH, DEPTH, HEIGHT, WIDTH, Problem, elements_moved, input_at, is_depthwise,
                           placed_pixel, tap_count, y_pixels)
from conv.scheme cimport AxisScheme, axis_scheme, plain_scheme
from conv.sliding cimport Sliding, TapGroup, slide, taps_in_group
from product.registers cimport PANEL, WIDEST, store_sums

cdef enum:
    MOST_BOX_GROUPS = 256  # so that a few rows of a box stay in the nearest cache
    MOST_LISTED_TAPS = 16384  # in scratch

cdef struct DepthwisePlan:
    Py_ssize_t tap_groups  # the region for those of a row of the filter, and then those of a window
    bint fetches

cdef struct DepthwiseTile:
    Sliding sliding
    Py_ssize_t first_channel, channels
    const void* y
    Py_ssize_t y_at, y_step
    Py_ssize_t outputs  # that are left in the row, which may be more than the tile has
    bint fetches
    Py_ssize_t x_below, y_below  # the distances to the tile below

cdef struct Finish:  # what the forward pass does with a tile
    const real* weights
    Py_ssize_t taps
    Storage storage
    Epilogue epilogue
    bint uses_spare  # whether there is more to the epilogue than a floor

ctypedef void (*TileVisitor)(const DepthwiseTile* tile, const void* context) noexcept nogil


cdef inline Py_ssize_t most_live_taps(const Problem* problem) noexcept nogil:
    """In one window. Only those are summed, all in one register."""
    cdef const Axis* window
    cdef Py_ssize_t a, taps = 1
    for a in range(DEPTH, AXES):
        window = &problem.windows[a]
        taps *= min(window.kernel, ceil_div(window.size, window.dilation))
    return taps


cdef inline bint works_in_place(const Problem* problem) noexcept nogil:
    return problem.x_channels_last and problem.y_channels_last and problem.padding_mode == ZEROS


cdef inline bint propose_depthwise(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    cdef const Problem* problem = &setting.problem
    if not (is_depthwise(problem) and works_in_place(problem)):
        return False
    if tap_count(problem) > MOST_LISTED_TAPS or most_live_taps(problem) > MOST_UNCHUNKED_TERMS:
        return False
    cdef Py_ssize_t together = even_part(problem.groups, MOST_BOX_GROUPS, PANEL)
    proposal.scheme = plain_scheme(problem, together)
    proposal.scheme.box_groups = min(together, problem.groups)
    proposal.scheme.axes[WIDTH] = axis_scheme(problem.windows[WIDTH], WIDEST)
    proposal.least_cycles = live_share(problem) * multiplying_cycles(problem, &proposal.scheme, 1)
    proposal.packed_size = 0
    return True


cdef inline Cost depthwise_cost(const Sizes* s) noexcept nogil:
    cdef double each_pixel = s.price.depthwise_out * s.vectors
    if s.vectors * LANES > s.outputs:
        each_pixel += s.price.ragged_depthwise
    each_pixel += s.price.sliding_fma * s.vectors * s.depth * live_share(s.problem)
    cdef Cost cost = new_cost(s, s.price.box, s.pixels * each_pixel)
    cost.packing = reordering_cycles(s, s.problem.groups)
    return cost


cdef inline Py_ssize_t depthwise_weight_size(const Problem* problem) noexcept nogil:
    """The packed weights are (vectors of channels, taps, LANES)."""
    return round_up(problem.groups, LANES) * tap_count(problem)


cdef inline bint pack_depthwise(const ConvJob* job, const Setting* setting, TaskRunner run_tasks) except -1:
    cdef const Problem* problem = &job.plan.problem
    cdef Py_ssize_t first, taps = tap_count(problem)
    for first from 0 <= first < problem.groups by LANES:
        move_in(plain_move(element(job.weight, first * taps, problem.storage), taps, <real*>job.packed + first * taps,
                           LANES, taps, min(problem.groups - first, <Py_ssize_t>LANES)), True, problem.storage)
    return True


cdef inline int prepare_tiles(Plan* plan, const Setting* setting, list tables) except -1:
    """What `visit_tiles` needs."""
    cdef DepthwisePlan* own = <DepthwisePlan*>new_table(tables, sizeof(DepthwisePlan))
    cdef Py_ssize_t most_groups = plan.problem.windows[WIDTH].kernel + tap_count(&plan.problem)
    plan.own = own
    own.tap_groups = reserve(&plan.scratch, most_groups * sizeof(TapGroup))
    # Fetching from memory halves the time, but the tiles are too short to gain from fetching out of a cache.
    own.fetches = elements_moved(&plan.problem) * itemsize(plan.problem.storage) > setting.price.shared_cache
    return 0


cdef inline int prepare_depthwise(Plan* plan, const Setting* setting, list tables) except -1:
    plan.emitting.epilogue = reserve(&plan.scratch, epilogue_size(plan.scheme.box_groups, WIDEST))
    plan.packed_bytes = depthwise_weight_size(&plan.problem) * sizeof(real)
    return prepare_tiles(plan, setting, tables)


cdef inline TapGroup* group_row(const AxisScheme* axis, Py_ssize_t x, Py_ssize_t channels,
                                TapGroup* group) noexcept nogil:
    """Group the taps of one row of the filter, for the tile that starts at output `x`."""
    cdef const Axis* w = &axis.window
    cdef Py_ssize_t tap, pixel, phase
    for phase in range(min(w.stride, w.kernel)):
        tap = phase
        while tap < w.kernel:
            group[0] = TapGroup(x_at=0, weight_at=tap * LANES, taps=taps_in_group(axis, tap), inside=0)
            for pixel in range(WIDEST + group.taps - 1):
                if 0 <= input_at(w, x + pixel, tap) < w.size:
                    group.inside |= <size_t>1 << pixel
            if group.inside:  # or else the offset could overflow
                group.x_at = input_at(w, x, tap) * channels
            tap += group.taps * w.stride
            group += 1
    return group


cdef inline TapGroup* group_window(const Problem* problem, Py_ssize_t n, Py_ssize_t z, Py_ssize_t y,
                                   const TapGroup* row, TapGroup* group) noexcept nogil:
    """Repeat the groups from `row` up to `group` for each row of the window that is not padding."""
    cdef Axis d = problem.windows[DEPTH], h = problem.windows[HEIGHT], w = problem.windows[WIDTH]
    cdef Py_ssize_t i, j, k, line, count = group - row, line_size = w.size * problem.groups
    for i in range(d.kernel):
        for j in range(h.kernel):
            if 0 <= input_at(&d, z, i) < d.size and 0 <= input_at(&h, y, j) < h.size:
                line = (n * d.size + input_at(&d, z, i)) * h.size + input_at(&h, y, j)
                for k in range(count):
                    group[0] = row[k]
                    group.x_at += line * line_size
                    group.weight_at += (i * h.kernel + j) * w.kernel * LANES
                    group += 1
    return group


cdef inline out_of_line visit_tiles(const Plan* plan, const ConvBox* box, const void* x, const void* y,
                                    TileVisitor visit, const void* context, char* scratch) noexcept nogil:
    """Go down each column of the box's tiles."""
    cdef const Problem* problem = &plan.problem
    cdef const DepthwisePlan* own = <const DepthwisePlan*>plan.own
    cdef const Axis* h = &problem.windows[HEIGHT]
    cdef const Axis* w = &problem.windows[WIDTH]
    cdef Py_ssize_t n, z, row, column, channels = problem.groups, line_size = w.size * channels
    cdef TapGroup* of_a_row = <TapGroup*>(scratch + own.tap_groups)
    cdef TapGroup* of_the_window
    cdef bint keeps_groups
    cdef DepthwiseTile tile
    tile.sliding.x_step, tile.sliding.weight_step = w.stride * channels, w.stride * LANES
    tile.first_channel, tile.channels, tile.fetches = box.group, box.groups, own.fetches
    tile.y, tile.y_step = y, problem.placements[WIDTH].step * channels
    tile.y_below = (placed_pixel(problem, 0, 1, 0) - placed_pixel(problem, 0, 0, 0)) * channels
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
            for column from box.first[WIDTH] <= column < box.first[WIDTH] + box.count[WIDTH] by WIDEST:
                tile.sliding.groups = of_the_window = group_row(&plan.scheme.axes[WIDTH], column, channels, of_a_row)
                tile.outputs = w.out - column
                for row in range(box.first[HEIGHT], box.first[HEIGHT] + box.count[HEIGHT]):
                    keeps_groups = input_at(h, row - 1, 0) >= 0 and input_at(h, row, h.kernel - 1) < h.size
                    if row > box.first[HEIGHT] and keeps_groups:
                        tile.sliding.x = element(tile.sliding.x, h.stride * line_size, problem.storage)
                    else:
                        tile.sliding.x = element(x, box.group, problem.storage)
                        tile.sliding.groups_end = group_window(problem, n, z, row, of_a_row, of_the_window)
                        tile.x_below = (tile.sliding.groups_end - 1).x_at + line_size
                    tile.y_at = (n * y_pixels(problem) + placed_pixel(problem, z, row, column)) * channels + box.group
                    visit(&tile, context)


cdef inline void fetch_tile_below(const DepthwiseTile* tile, size_t channel, Storage storage) noexcept nogil:
    if not tile.fetches or channel * sizeof(real) % CACHE_LINE:
        return
    cdef Py_ssize_t x_at = tile.x_below + channel, y_at = tile.y_at + tile.y_below + channel
    cdef int _
    for _ in range(WIDEST):
        prefetch(element(tile.sliding.x, x_at, storage))
        prefetch(element(tile.y, y_at, storage))
        x_at = opaque_index(x_at + tile.sliding.x_step)
        y_at = opaque_index(y_at + tile.y_step)


cdef inline void convolve_vector(const DepthwiseTile* tile, const Finish* f, Py_ssize_t channel, Py_ssize_t count,
                                 Storage storage) noexcept nogil:
    cdef vec[WIDEST] sums
    cdef Py_ssize_t at = tile.y_at + channel
    cdef int i
    slide(&tile.sliding, f.weights + channel * f.taps, channel, sums, count, storage, False)
    cdef vec scale = v_load(f.epilogue.scale + channel), bias = v_load(f.epilogue.bias + channel)
    if f.uses_spare:
        for i in range(WIDEST):
            sums[i] = v_fma(sums[i], scale, bias)
        store_sums(sums, WIDEST, 1, f.epilogue.spare + channel, round_up(tile.channels, LANES))
        return
    for i in range(WIDEST):
        if likely(i < tile.outputs):
            store(<void*>tile.y, at, floored(v_fma(sums[i], scale, bias), f.epilogue.floor), count, storage)
        at = opaque_index(at + tile.y_step)


cdef inline out_of_line finish_spare(const DepthwiseTile* tile, const Finish* f) noexcept nogil:
    cdef const void* residual = element(f.epilogue.residual, tile.y_at, f.storage) if f.epilogue.residual else NULL
    finish(Finishing(values=f.epilogue.spare, values_stride=round_up(tile.channels, LANES), values_storage=NATIVE,
                     residual=residual, y=element(tile.y, tile.y_at, f.storage), y_stride=tile.y_step,
                     lines=min(tile.outputs, <Py_ssize_t>WIDEST), length=tile.channels, storage=f.storage,
                     activation=f.epilogue.activation))


cdef inline void convolve_vectors(DepthwiseTile tile, Finish f, Storage storage) noexcept nogil:
    """The copies of the arguments can stay in registers, as no store can reach them."""
    cdef size_t channel, channels = tile.channels
    for channel from 0 <= channel < channels by LANES:
        fetch_tile_below(&tile, channel, storage)
        if channel + LANES <= channels:
            convolve_vector(&tile, &f, channel, LANES, storage)
        else:
            convolve_vector(&tile, &f, channel, channels % LANES, storage)


cdef inline out_of_line convolve_tile(const DepthwiseTile* tile, const void* context) noexcept nogil:
    cdef const Finish* f = <const Finish*>context
    for_storage(f.storage, convolve_vectors, tile[0], f[0])
    if f.uses_spare:
        finish_spare(tile, f)


cdef inline out_of_line compute_depthwise(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                          char* scratch) noexcept nogil:
    cdef const Problem* problem = &job.plan.problem
    cdef Finish f = Finish(weights=<const real*>job.packed + first * tap_count(problem), taps=tap_count(problem),
                           storage=problem.storage, epilogue=epilogue_for(job, first, count, scratch),
                           uses_spare=job.residual != NULL or not is_floor(problem.activation))
    f.epilogue.residual = job.residual
    visit_tiles(job.plan, box, job.x, job.y, convolve_tile, &f, scratch)


cdef inline Method depthwise_method() noexcept nogil:
    return Method(name=b"depthwise", form=b"depthwise", variants=1, has_panels=False, can_round=False,
                  takes_any_filter=False, propose=propose_depthwise, cost=depthwise_cost, prepare=prepare_depthwise,
                  refuses=NULL, pack=pack_depthwise, enter_box=NULL, compute=compute_depthwise)
