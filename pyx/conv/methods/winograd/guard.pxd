# Winograd spreads each input's rounding error, or NaN, over its whole tile. The guard finds the outputs whose own
# window is much fainter than their tile. They are computed again directly, or set to 0 if their window is blank.
#
# A pixel near a border meets only some of the taps, which may be tiny, so it may be strong and yet add nothing to any
# result. Such an outer pixel makes its tile strong, but only inner pixels can vouch for a window.
from libc.math cimport INFINITY, ilogb, ldexp
from libc.string cimport memcpy

from common.axis cimport ZEROS, Axis, span
from common.integers cimport Range, round_up
from common.move cimport fill_lines
from common.scratch cimport reserve
from common.storage cimport NATIVE, Storage, load
from common.vector cimport (LANES, i_all, i_count, i_greater, ivec, out_of_line, real, sum_each, v_abs, v_all, v_bits,
                            v_equal, v_fma, v_from_bits, v_highest, v_load, v_load_part, v_max, v_select, v_store,
                            v_sum, vec)
from conv.methods.winograd.hand_made cimport sampled
from conv.methods.winograd.tiling cimport has_inner_pixels
from conv.panels cimport plain_filters, some_filters
from conv.plan cimport ConvBox, ConvJob, Plan, new_indices, reserve_reals
from conv.problem cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, Problem, filter_size, x_pixels
from conv.runs cimport window_runs
from conv.scheme cimport AxisScheme, box_pixels, staged_pixels, tap_position
from conv.stage cimport origin_of
from product.engine cimport Engine, Format, Product, Run, Unpacked, multiply, new_product, packed_cells, panels_at
from product.registers cimport PANEL, clear_sums, store_sums

cdef extern from *:
    """
    #define MOST_CONTRAST 16 /* in energy, between a tile's strongest window and one that is kept */
    #define FAINTEST (REAL_BITS == 32 ? 1e-28 : 1e-280) /* the least energy that underflow does not blur */
    """
    const real MOST_CONTRAST, FAINTEST

cdef enum:
    SPREAD_VECTORS = 4
    SAMPLED_VECTORS = 16
    # Powers of two. Data that the least gain leaves too large to square could overflow in the transforms.
    LEAST_GAIN = -10
    MOST_GAIN = 100

cdef struct Guard:
    const Py_ssize_t* tap_at  # in staged pixels, along each axis in turn
    const Run* runs  # of a staged window
    Py_ssize_t chunk
    Format format
    Py_ssize_t findings, of_any, of_inner, extremes  # regions
    Py_ssize_t panel, packing_room, sums  # and those for computing outputs again

cdef struct Findings:  # in scratch, and followed by the two lists
    real gain  # a power of two that brings x near 1
    Py_ssize_t spoilt, blank  # counts. The spoilt outputs are listed from the front, and the blank ones from the back.
    Py_ssize_t* output
    Py_ssize_t* window  # of each spoilt output

cdef struct Inspection:  # of one box
    const Plan* plan
    const Guard* guard
    const ConvBox* box
    Findings* found
    real* of_any  # for the window that starts at each staged pixel, the highest energy of its pixels
    real* of_inner  # the same of its inner pixels
    real* extremes  # room for two rows
    Py_ssize_t window, output  # where the plane in hand starts, among the staged pixels and among the outputs


cdef inline int prepare_guard(Plan* plan, Guard* guard, Py_ssize_t chunk, list tables) except -1:
    cdef const AxisScheme* axes = &plan.scheme.axes[0]
    cdef Py_ssize_t a, tap, channels = plan.problem.channels, pixels = box_pixels(&plan.scheme)
    cdef Py_ssize_t energies = staged_pixels(&plan.scheme) + SPREAD_VECTORS * LANES
    cdef Py_ssize_t* tap_at = new_indices(
        tables, axes[DEPTH].window.kernel + axes[HEIGHT].window.kernel + axes[WIDTH].window.kernel)
    cdef Unpacked filters = plain_filters(&plan.problem)
    guard.tap_at = tap_at
    for a in range(DEPTH, AXES):
        for tap in range(axes[a].window.kernel):
            tap_at[tap] = tap_position(&axes[a], tap) * axes[a].pitch
        tap_at += axes[a].window.kernel
    guard.chunk, guard.format = chunk, plan.float_engine.format_for(channels)
    guard.runs = window_runs(plan, tables, channels, channels, chunk)
    guard.findings = reserve(&plan.scratch, sizeof(Findings) + 2 * pixels * sizeof(Py_ssize_t))
    guard.of_any = reserve_reals(plan, energies)
    guard.of_inner = reserve_reals(plan, energies)
    guard.extremes = reserve_reals(plan, 2 * round_up(axes[WIDTH].extent, LANES))
    filters.columns = min(plan.problem.outputs, <Py_ssize_t>PANEL)
    guard.panel = reserve_reals(plan, packed_cells(filter_size(&plan.problem), filters.columns))
    guard.packing_room = reserve_reals(plan, plan.float_engine.packing_room(&filters, guard.format))
    guard.sums = reserve_reals(plan, pixels * round_up(filters.columns, LANES))
    return 0


cdef inline real gain_for(const void* x, Py_ssize_t size, Storage storage) noexcept nogil:
    """A factor that keeps squares in range. It goes by a sample's mean exponent, which outliers move little."""
    cdef Py_ssize_t i, at, exponents = 0, count = 0
    cdef real peak
    for i in range(min(size, SAMPLED_VECTORS)):
        at = sampled(i, SAMPLED_VECTORS, size)
        peak = v_highest(v_abs(load(x, at, size - at, storage)))
        if 0 < peak < INFINITY:
            exponents, count = exponents + ilogb(peak), count + 1
    return ldexp(1, min(max(-exponents // max(count, 1), LEAST_GAIN), MOST_GAIN))


cdef inline out_of_line measure_energy(const real* staged, Py_ssize_t pixels, Py_ssize_t channels,
                                       const real* amplitudes, real gain, real* energy) noexcept nogil:
    """Each pixel's sum of squares, with channels weighed by their amplitudes. NaN becomes infinity."""
    cdef vec[LANES] sums
    cdef vec total, value, weight
    cdef Py_ssize_t first, at, whole = channels // LANES * LANES
    cdef ivec in_rest = i_greater(i_all(channels - whole), i_count())
    cdef vec rest_weight = v_load_part(amplitudes + whole, channels - whole) * v_all(gain)
    cdef int i
    for first from 0 <= first < pixels by LANES:
        clear_sums(sums, LANES)
        for at from 0 <= at < whole by LANES:
            weight = v_load(amplitudes + at) * v_all(gain)
            for i in range(LANES):
                value = v_load(staged + i * channels + at) * weight
                sums[i] = v_fma(value, value, sums[i])
        if whole < channels:
            for i in range(LANES):
                value = v_from_bits(in_rest & v_bits(v_load(staged + i * channels + whole))) * rest_weight
                sums[i] = v_fma(value, value, sums[i])
        total = sum_each(sums)
        v_store(energy + first, v_select(v_equal(total, total), total, v_all(INFINITY)))
        staged += LANES * channels


cdef inline Range inner_inputs(const Axis* window) noexcept nogil:
    """Those that meet all the taps that any input does."""
    if not has_inner_pixels(window):
        return Range(start=0, stop=window.size)
    return Range(start=span(window) - window.stride - window.before, stop=window.out * window.stride - window.before)


cdef inline void clear_slice(real* energy, Py_ssize_t pixels, const AxisScheme* axes, int a,
                             Py_ssize_t position) noexcept nogil:
    """Set to 0 all pixels at one position of an axis."""
    cdef Py_ssize_t start, i
    for start from position * axes[a].pitch <= start < pixels by axes[a - 1].pitch:
        energy[start] = 0  # before the inner loop, so that the width, whose pitch is 1, never enters it
        for i in range(1, axes[a].pitch):
            energy[start + i] = 0


cdef inline bint keep_inner(const Inspection* look, Py_ssize_t pixels) noexcept nogil:
    """Copy the energies with those of outer pixels set to 0, if the box has any such."""
    cdef const AxisScheme* axes = &look.plan.scheme.axes[0]
    cdef Py_ssize_t a, origin, segment, i, at
    cdef Range inner
    cdef bint is_zero, found = False
    for a in range(DEPTH, AXES):
        origin, inner = origin_of(axes, look.box, a), inner_inputs(&axes[a].window)
        for segment in range(axes[a].segments):
            for i in range(axes[a].length):
                at = origin + segment * axes[a].segment_step + i * axes[a].step
                is_zero = look.plan.problem.padding_mode == ZEROS and not 0 <= at < axes[a].window.size
                if is_zero or inner.start <= at < inner.stop:
                    continue
                if not found:
                    memcpy(look.of_inner, look.of_any, pixels * sizeof(real))
                found = True
                clear_slice(look.of_inner, pixels, axes, a, segment * axes[a].length + i)
    return found


cdef inline out_of_line spread_over_windows(const Inspection* look, real* energy, Py_ssize_t pixels) noexcept nogil:
    """Give each pixel the highest energy in the window that starts there."""
    cdef const Py_ssize_t* tap_at = look.guard.tap_at
    cdef Py_ssize_t at, tap, taps
    cdef vec[SPREAD_VECTORS] highest
    cdef int a, i
    for a in range(DEPTH, AXES):
        taps = look.plan.problem.windows[a].kernel
        if taps > 1:
            pixels -= tap_at[taps - 1]
            for at from 0 <= at < pixels by SPREAD_VECTORS * LANES:
                clear_sums(highest, SPREAD_VECTORS)
                for tap in range(taps):
                    for i in range(SPREAD_VECTORS):
                        highest[i] = v_max(highest[i], v_load(energy + at + tap_at[tap] + i * LANES))
                store_sums(highest, 1, SPREAD_VECTORS, energy + at, 0)
        tap_at += taps


cdef inline bint is_blank(const Inspection* look, const real* window) noexcept nogil:
    """Whether a window holds only zeros. An energy of 0 does not prove it, as squares can underflow."""
    cdef const Run* run = look.guard.runs
    cdef Py_ssize_t at, left = filter_size(&look.plan.problem)
    cdef vec total = v_all(0)
    while left:
        for at from 0 <= at < run.length by LANES:
            total = total + v_abs(load(window, run.start + at, run.length - at, NATIVE))
        left -= run.length
        run += 1
    return v_sum(total) == 0


cdef inline bint is_real(const ConvBox* box, int a, Py_ssize_t output) noexcept nogil:
    """Whether an output of the box's tiles lies in the result."""
    return -box.first[a] <= output < box.count[a]


cdef inline bint is_sound(real energy, real strongest) noexcept nogil:
    return energy >= FAINTEST and strongest < INFINITY and strongest / MOST_CONTRAST <= energy


cdef inline out_of_line judge_tile(const Inspection* look, Py_ssize_t y, Py_ssize_t x, real strongest) noexcept nogil:
    """List the suspects of the tile that starts at output (y, x) of the plane."""
    cdef const ConvBox* box = look.box
    cdef const AxisScheme* h = &look.plan.scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &look.plan.scheme.axes[WIDTH]
    cdef Findings* found = look.found
    cdef Py_ssize_t i, j, row, column, window, output, channels = look.plan.problem.channels
    for i in range(h.tile):
        for j in range(w.tile):
            row, column = y + i * h.unit_rows, x + j * w.unit_rows
            if not (is_real(box, HEIGHT, row) and is_real(box, WIDTH, column)):
                continue
            window = look.window + row * h.advance * h.pitch + column * w.advance
            output = look.output + row * box.padded[WIDTH] + column
            if look.of_any[window] == 0 and is_blank(look, box.staged + window * channels):
                found.blank += 1
                found.output[box.pixels - found.blank] = output
            elif not is_sound(look.of_inner[window], strongest):
                found.output[found.spoilt], found.window[found.spoilt] = output, window * channels
                found.spoilt += 1


cdef inline ivec lanes_between(Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    return i_greater(i_count(), i_all(first - 1)) & i_greater(i_all(last + 1), i_count())


cdef inline out_of_line judge_row(const Inspection* look, Py_ssize_t y) noexcept nogil:
    """Judge a row of tiles as a whole, and then one by one if it fails. The lowest energies are found as the highest
    of their negatives."""
    cdef const ConvBox* box = look.box
    cdef const AxisScheme* h = &look.plan.scheme.axes[HEIGHT]
    cdef const AxisScheme* w = &look.plan.scheme.axes[WIDTH]
    cdef Py_ssize_t last = (box.padded[WIDTH] - 1) * w.advance, length = round_up(last + 1, LANES)
    cdef Py_ssize_t first_real = max(-box.first[WIDTH], 0) * w.advance, last_real = (box.count[WIDTH] - 1) * w.advance
    cdef real* highs = look.extremes  # of each column of windows
    cdef real* lows = highs + length
    cdef Py_ssize_t i, at, pixel, unit, x
    cdef vec high, low, row_high = v_all(0), row_low = v_all(-INFINITY)
    cdef real strongest, faintest
    for at from 0 <= at < length by LANES:
        high, low = v_all(0), v_all(-INFINITY)
        for i in range(h.tile):
            pixel = look.window + (y + i * h.unit_rows) * h.advance * h.pitch + at
            high = v_max(high, v_load(look.of_any + pixel))
            if is_real(box, HEIGHT, y + i * h.unit_rows):
                low = v_max(low, -v_load(look.of_inner + pixel))
        low = v_select(lanes_between(first_real - at, last_real - at), low, v_all(-INFINITY))
        v_store(highs + at, high)
        v_store(lows + at, -low)
        row_high = v_max(row_high, v_select(lanes_between(0, last - at), high, v_all(0)))
        row_low = v_max(row_low, low)
    if is_sound(-v_highest(row_low), v_highest(row_high)):
        return
    for unit in range(box.units[WIDTH]):
        for x in range(unit * w.unit, unit * w.unit + w.unit_rows):
            strongest, faintest = 0, INFINITY
            for i in range(w.tile):
                at = (x + i * w.unit_rows) * w.advance
                strongest, faintest = max(strongest, highs[at]), min(faintest, lows[at])
            if strongest > 0 and not is_sound(faintest, strongest):
                judge_tile(look, y, x, strongest)


cdef inline out_of_line find_suspects(const ConvJob* job, const Guard* guard, const ConvBox* box,
                                      const real* amplitudes, char* scratch) noexcept nogil:
    cdef const Problem* problem = &job.plan.problem
    cdef const AxisScheme* axes = &job.plan.scheme.axes[0]
    cdef Py_ssize_t n, z, unit, y, pixels = box.count[BATCH] * axes[BATCH].pitch
    cdef Findings* found = <Findings*>(scratch + guard.findings)
    cdef Inspection look = Inspection(
        plan=job.plan, guard=guard, box=box, found=found, of_any=<real*>(scratch + guard.of_any),
        of_inner=<real*>(scratch + guard.of_inner), extremes=<real*>(scratch + guard.extremes), window=0, output=0)
    cdef Py_ssize_t x_size = problem.windows[BATCH].size * problem.groups * problem.channels * x_pixels(problem)
    if box.is_threads_first:
        found.gain = gain_for(job.x, x_size, problem.storage)
    found.blank = found.spoilt = 0
    found.output = <Py_ssize_t*>(found + 1)
    found.window = found.output + box.pixels
    measure_energy(box.staged, pixels, problem.channels, amplitudes, found.gain, look.of_any)
    if keep_inner(&look, pixels):
        spread_over_windows(&look, look.of_inner, pixels)
    else:
        look.of_inner = look.of_any
    spread_over_windows(&look, look.of_any, pixels)
    for n in range(box.count[BATCH]):
        for z in range(box.count[DEPTH]):
            look.window = n * axes[BATCH].pitch + z * axes[DEPTH].advance * axes[DEPTH].pitch
            for unit in range(box.units[HEIGHT]):
                for y in range(axes[HEIGHT].unit_rows):
                    judge_row(&look, unit * axes[HEIGHT].unit + y)
            look.output += box.padded[HEIGHT] * box.padded[WIDTH]


cdef inline out_of_line mend_suspects(const ConvJob* job, const Guard* guard, const ConvBox* box, Py_ssize_t first,
                                      Py_ssize_t count, char* scratch) noexcept nogil:
    """Put right the sums of so many filters."""
    cdef const Plan* plan = job.plan
    cdef const Engine* engine = plan.float_engine
    cdef const Findings* found = <const Findings*>(scratch + guard.findings)
    cdef real* sums = <real*>(scratch + plan.emitting.sums)
    cdef Py_ssize_t i, j, at, pixel = round_up(count, LANES), depth = filter_size(&plan.problem)
    cdef Unpacked filters
    cdef Product p
    for i in range(box.pixels - found.blank, box.pixels):
        fill_lines(sums + found.output[i] * pixel, 0, 1, pixel, 0)
    if not found.spoilt:
        return
    for at from 0 <= at < count by PANEL:
        filters = some_filters(plain_filters(&plan.problem), job.weight, first + at, min(count - at, <Py_ssize_t>PANEL))
        p = new_product(box.staged, found.window, found.spoilt, guard.runs, guard.format,
                        panels_at(scratch + guard.panel, depth, filters.columns), filters.columns,
                        <real*>(scratch + guard.sums))
        engine.pack(&filters, p.format, p.b, <real*>(scratch + guard.packing_room))
        multiply(engine, &p, depth, guard.chunk)
        for i in range(found.spoilt):
            for j from 0 <= j < filters.columns by LANES:
                v_store(sums + found.output[i] * pixel + at + j, v_load(p.c + i * p.c_stride + j))
