# Sliding tiles for filters that are too long for one sum, or whose taps mostly meet padding. See planes.pxd.
#
# A tile is WIDEST vectors of outputs, either below each other or in one row, and multiplies only the taps that are live
# for some of them. Tiles lie on a fixed grid, so a sum does not depend on the box. They are always emitted.
#
# Against the planar method, it gains up to 2 times on one large filter, and up to 20 times on that filter's adjoint.
from common.axis cimport ZEROS, Axis, span
from common.integers cimport Range, ceil_div
from common.move cimport fill_lines
from common.storage cimport NATIVE
from common.vector cimport LANES, out_of_line, real, vec
from conv.box cimport rows_of
from conv.cost cimport Cost, Setting, Sizes, multiplying_cycles
from conv.emit cimport emit, sums_plane
from conv.live cimport MOST_LIVE_SHARE, live_share_along, live_taps
from conv.method cimport MOST_UNCHUNKED_TERMS, Method, Proposal
from conv.plan cimport ConvBox, ConvJob, Plan, new_indices, new_table
from conv.planes cimport (Planes, enter_planes, filter_at, planes_cost, planes_for, planes_scheme, prepare_planes,
                          widen_weights)
from conv.problem cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, Problem, filter_size, tap_count
from conv.runs cimport fit_chunk
from conv.scheme cimport Scheme, axis_scheme, tap_position
from conv.sliding cimport SHARING_TAPS, Sliding, TapGroup, add_taps, for_tap_count
from product.engine cimport CHUNK
from product.registers cimport WIDEST, add_rows, clear_sums, store_sums

cdef enum:
    MOST_LONG_OUTPUTS = 16  # in a group. With more, vectors along the output channels are full.

cdef struct TapAxis:
    Axis tiles  # see `tile_windows`
    const Py_ssize_t* x_at  # where each tap is staged
    Py_ssize_t weight_step

cdef struct LongSlidingPlan:
    Planes planes
    TapAxis[AXES] axes
    int along, across  # the axis that a tile's vectors follow, and the other one of the height and the width
    Py_ssize_t period, chunk
    Sliding sliding  # only its steps

cdef struct LongTile:
    const real* x
    const real* weights
    Range[AXES] taps  # that are live
    real* sums
    Py_ssize_t sums_stride


cdef inline int sliding_axis(const Scheme* scheme) noexcept nogil:
    return HEIGHT if scheme.axes[HEIGHT].unit > 1 else WIDTH


cdef inline Py_ssize_t sharing_period(const Scheme* scheme) noexcept nogil:
    """Taps so far apart read the same inputs, for neighbouring vectors of a tile."""
    cdef int along = sliding_axis(scheme)
    return scheme.axes[along].unit // WIDEST * scheme.axes[along].window.stride


cdef inline Axis tile_windows(const Problem* problem, const Scheme* scheme, int a) noexcept nogil:
    """An axis with an output for each tile, for which a tap is live if it may be for any of the tile's outputs."""
    cdef Axis tiles = problem.windows[a]
    cdef Py_ssize_t reach = (scheme.axes[a].unit - 1) * tiles.stride
    tiles.out, tiles.stride = scheme.axes[a].units, scheme.axes[a].unit * tiles.stride
    if problem.padding_mode == ZEROS:
        tiles.size, tiles.before = tiles.size + reach, tiles.before - reach
    else:
        tiles.size, tiles.before = tiles.out * tiles.stride + span(&tiles), 0
    return tiles


cdef inline double multiplied_share(const Problem* problem, const Scheme* scheme, int a) noexcept nogil:
    """Of the taps along an axis."""
    cdef Axis tiles = tile_windows(problem, scheme, a)
    return live_share_along(&tiles)


cdef inline bint propose_long_sliding(const Setting* setting, int variant, Proposal* proposal) noexcept nogil:
    """Variant 0 slides down, and variant 1 along a row."""
    cdef const Problem* problem = &setting.problem
    cdef int a, along = HEIGHT + variant
    cdef double share = 1
    if problem.outputs > MOST_LONG_OUTPUTS or problem.windows[along].dilation > 1:
        return False
    proposal.scheme = planes_scheme(problem)
    proposal.scheme.axes[along] = axis_scheme(problem.windows[along], WIDEST * proposal.scheme.axes[along].unit)
    if problem.windows[along].kernel <= sharing_period(&proposal.scheme):
        return False
    for a in range(DEPTH, AXES):
        share *= multiplied_share(problem, &proposal.scheme, a)
    proposal.least_cycles = share * multiplying_cycles(problem, &proposal.scheme, problem.outputs)
    proposal.packed_size = 0
    return filter_size(problem) > MOST_UNCHUNKED_TERMS or share <= MOST_LIVE_SHARE or along == WIDTH


cdef inline Cost long_sliding_cost(const Sizes* s) noexcept nogil:
    cdef double[AXES] taps
    cdef int a, along = sliding_axis(s.scheme), across = HEIGHT + WIDTH - along
    for a in range(DEPTH, AXES):
        taps[a] = multiplied_share(s.problem, s.scheme, a) * s.problem.windows[a].kernel
    cdef double groups = max(taps[along] / SHARING_TAPS, min(taps[along], sharing_period(s.scheme)))
    cdef double line = WIDEST * (s.price.fma * taps[along] + s.price.planar_load * groups)
    cdef double plane = taps[across] * line + 2 * s.price.run * groups + s.price.tile
    cdef Cost cost = planes_cost(s, s.rows * s.outputs * (s.problem.channels * taps[DEPTH] * plane + s.price.block))
    cost.read_share = 0  # as each weight is one element, which serves a whole tile
    return cost


cdef inline int prepare_long_sliding(Plan* plan, const Setting* setting, list tables) except -1:
    cdef LongSlidingPlan* own = <LongSlidingPlan*>new_table(tables, sizeof(LongSlidingPlan))
    cdef const Scheme* scheme = &plan.scheme
    cdef Py_ssize_t a, tap, weight_step = 1
    cdef Py_ssize_t* x_at
    prepare_planes(plan, &own.planes)
    own.planes.writes_in_place = False  # which would move ragged tiles off the grid
    for a in range(WIDTH, BATCH, -1):
        x_at = new_indices(tables, plan.problem.windows[a].kernel)
        for tap in range(plan.problem.windows[a].kernel):
            x_at[tap] = tap_position(&scheme.axes[a], tap) * scheme.axes[a].pitch
        own.axes[a] = TapAxis(tiles=tile_windows(&plan.problem, scheme, a), x_at=x_at, weight_step=weight_step)
        weight_step *= plan.problem.windows[a].kernel
    own.along = sliding_axis(scheme)
    own.across = HEIGHT + WIDTH - own.along
    own.period, own.chunk = sharing_period(scheme), fit_chunk(filter_size(&plan.problem), CHUNK, 1)
    own.sliding.x_step = scheme.axes[HEIGHT].pitch if own.along == HEIGHT else LANES
    own.sliding.weight_step = own.period * own.axes[own.along].weight_step
    return 0


cdef inline void end_chunk(const LongTile* t, vec* sums) noexcept nogil:
    add_rows(sums, WIDEST, 1, t.sums, t.sums_stride)
    store_sums(sums, WIDEST, 1, t.sums, t.sums_stride)
    clear_sums(sums, WIDEST)


cdef inline void add_groups(const LongSlidingPlan* own, const LongTile* t, const real* weights, Py_ssize_t at,
                            vec* sums, Py_ssize_t* terms, int taps) noexcept nogil:
    """One group of so many taps, at each live tap across. `terms` counts those in `sums`."""
    cdef const TapAxis* across = &own.axes[own.across]
    cdef Sliding sliding = own.sliding
    cdef TapGroup group
    cdef Py_ssize_t tap
    sliding.x = t.x
    for tap in range(t.taps[own.across].start, t.taps[own.across].stop):
        group.x_at, group.weight_at = across.x_at[tap], tap * across.weight_step
        add_taps(&sliding, &group, weights, at, sums, LANES, NATIVE, True, taps)
        terms[0] += taps
        if terms[0] >= own.chunk:
            end_chunk(t, sums)
            terms[0] = 0


cdef inline void add_plane(const LongSlidingPlan* own, const LongTile* t, const real* weights, Py_ssize_t at, vec* sums,
                           Py_ssize_t* terms) noexcept nogil:
    """The live taps of one channel at one depth."""
    cdef const TapAxis* along = &own.axes[own.along]
    cdef Range live = t.taps[own.along]
    cdef Py_ssize_t first, tap, left, taps
    for first in range(live.start, min(live.start + own.period, live.stop)):
        tap, left = first, ceil_div(live.stop - first, own.period)
        while left:
            taps = min(left, <Py_ssize_t>SHARING_TAPS)
            for_tap_count(taps, add_groups, own, t, weights + tap * along.weight_step, at + along.x_at[tap], sums,
                          terms)
            tap += taps * own.period
            left -= taps


cdef inline out_of_line add_tile(const Plan* plan, LongTile t) noexcept nogil:
    cdef const LongSlidingPlan* own = <const LongSlidingPlan*>plan.own
    cdef const TapAxis* deep = &own.axes[DEPTH]
    cdef Py_ssize_t channel, z, terms = 0
    cdef vec[WIDEST] sums
    clear_sums(sums, WIDEST)
    for channel in range(plan.problem.channels):
        for z in range(t.taps[DEPTH].start, t.taps[DEPTH].stop):
            add_plane(own, &t, t.weights + channel * tap_count(&plan.problem) + z * deep.weight_step,
                      channel * plan.staging.plane_stride + deep.x_at[z], sums, &terms)
    end_chunk(&t, sums)


cdef inline Py_ssize_t locate_tile(const Plan* plan, const ConvBox* box, Py_ssize_t row, Range* taps) noexcept nogil:
    """Write the live taps of the tile that is a row of the box's product. Tells where it is in a plane of sums."""
    cdef const LongSlidingPlan* own = <const LongSlidingPlan*>plan.own
    cdef Py_ssize_t a, index, unit, at = 0, pitch = 1
    for a in range(WIDTH, BATCH, -1):
        index, unit = row % box.units[a], plan.scheme.axes[a].unit
        taps[a] = live_taps(&own.axes[a].tiles, box.first[a] // unit + index)
        at += index * unit * pitch
        pitch *= box.padded[a]
        row //= box.units[a]
    return at + row * pitch


cdef inline out_of_line compute_long_sliding(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t count,
                                             char* scratch) noexcept nogil:
    cdef const Plan* plan = job.plan
    cdef real* sums = <real*>(scratch + plan.emitting.sums)
    cdef Py_ssize_t row, channel, at, plane = sums_plane(box.pixels)
    cdef LongTile t
    t.sums_stride = box.padded[WIDTH] if sliding_axis(&plan.scheme) == HEIGHT else LANES
    fill_lines(sums, plane, count, box.pixels, 0)
    for channel in range(count):
        t.weights = filter_at(job, first + channel)
        for row in range(box.rows):
            at = locate_tile(plan, box, row, &t.taps[0])
            t.x = planes_for(plan, box, first + channel) + rows_of(plan, scratch)[row]
            t.sums = sums + channel * plane + at
            add_tile(plan, t)
    emit(job, box, first, count, scratch)


cdef inline Method long_sliding_method() noexcept nogil:
    return Method(name=b"long sliding", form=b"widened", variants=2, has_panels=False, can_round=False,
                  takes_any_filter=True, propose=propose_long_sliding, cost=long_sliding_cost,
                  prepare=prepare_long_sliding, refuses=NULL, pack=widen_weights, enter_box=enter_planes,
                  compute=compute_long_sliding)
