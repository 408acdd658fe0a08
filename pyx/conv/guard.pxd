# Winograd spreads each input's rounding error, or NaN, over its whole tile. The guard finds the outputs whose own
# window is much fainter than their tile. They are computed again directly, or set to 0 if their window is blank.
#
# A pixel near a border meets only some of the taps, which may be tiny, so it may be strong and yet add nothing to any
# result. Such an outer pixel makes its tile strong, but only inner pixels can vouch for a window.
from libc.math cimport INFINITY, ilogb, ldexp
from libc.string cimport memcpy

from common.axis cimport ZEROS
from common.integers cimport round_up
from common.move cimport fill_lines
from common.storage cimport NATIVE, Storage, load
from common.vector cimport (LANES, i_all, i_count, i_greater, ivec, out_of_line, real, sum_each, v_abs, v_all, v_bits,
                            v_equal, v_fma, v_from_bits, v_highest, v_load, v_load_part, v_max, v_select, v_store,
                            v_sum, vec)
from conv.hand_made cimport sampled
from conv.pack cimport pack_panel
from conv.plan cimport Box, ConvJob, ConvPlan, tap_count
from conv.scheme cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, AxisScheme
from conv.stage cimport origin_of
from product.tile cimport PANEL, Product, Run, clear_sums, multiply, packed_product, store_sums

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

cdef struct Energies:  # for the window that starts at each staged pixel, the highest energy
    real* of_any  # of its pixels
    real* of_inner
    real* spare  # room for two rows

cdef struct Suspects:  # spoilt outputs are listed from the front, and blank ones from the back
    Py_ssize_t* output
    Py_ssize_t* window


cdef inline Suspects suspects_of(const ConvPlan* plan, const Box* box, char* scratch) noexcept nogil:
    cdef Py_ssize_t* room = <Py_ssize_t*>(scratch + plan.scratch.suspects)
    return Suspects(output=room, window=room + box.pixels)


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


cdef inline bint keep_inner(const ConvPlan* plan, const Box* box, const real* energy, Py_ssize_t pixels,
                            real* inner) noexcept nogil:
    """Copy the energies with those of outer pixels set to 0, if the box has any such."""
    cdef const AxisScheme* axis
    cdef Py_ssize_t a, origin, segment, i, at, start, k
    cdef bint is_zero, found = False
    for a in range(DEPTH, AXES):
        axis = &plan.axes[a]
        origin = origin_of(plan.axes, box, a)
        for segment in range(axis.segments):
            for i in range(axis.length):
                at = origin + segment * axis.segment_step + i * axis.step
                is_zero = plan.padding_mode == ZEROS and not 0 <= at < axis.window.size
                if is_zero or axis.inner_start <= at < axis.inner_stop:
                    continue
                if not found:
                    memcpy(inner, energy, pixels * sizeof(real))
                found = True
                for start from (segment * axis.length + i) * axis.pitch <= start < pixels by plan.axes[a - 1].pitch:
                    inner[start] = 0
                    for k in range(1, axis.pitch):
                        inner[start + k] = 0
    return found


cdef inline out_of_line spread_over_windows(const ConvJob* job, real* energy, Py_ssize_t pixels) noexcept nogil:
    """Give each pixel the highest energy in the window that starts there."""
    cdef const Py_ssize_t* taps = job.axis_taps
    cdef Py_ssize_t at, tap, count
    cdef vec[SPREAD_VECTORS] highest
    cdef int a, i
    for a in range(DEPTH, AXES):
        count = job.plan.axes[a].window.kernel
        if count > 1:
            pixels -= taps[count - 1]
            for at from 0 <= at < pixels by SPREAD_VECTORS * LANES:
                clear_sums(highest, SPREAD_VECTORS)
                for tap in range(count):
                    for i in range(SPREAD_VECTORS):
                        highest[i] = v_max(highest[i], v_load(energy + at + taps[tap] + i * LANES))
                store_sums(highest, 1, SPREAD_VECTORS, energy + at, 0)
        taps += count


cdef inline bint is_blank(const ConvJob* job, const real* window) noexcept nogil:
    """Whether a window holds only zeros. An energy of 0 does not prove it, as squares can underflow."""
    cdef const Run* run = <const Run*>job.taps
    cdef Py_ssize_t at, left = tap_count(&job.plan.filters) * job.plan.filters.channels
    cdef vec total = v_all(0)
    while left:
        for at from 0 <= at < run.length by LANES:
            total = total + v_abs(load(window, run.start + at, run.length - at, NATIVE))
        left -= run.length
        run += 1
    return v_sum(total) == 0


cdef inline bint is_real(const Box* box, int a, Py_ssize_t output) noexcept nogil:
    """Whether an output of the box's tiles lies in the result."""
    return -box.first[a] <= output < box.count[a]


cdef inline out_of_line judge_tile(const ConvJob* job, Box* box, char* scratch, const Energies* energy,
                                   Py_ssize_t window, Py_ssize_t output, Py_ssize_t y, Py_ssize_t x,
                                   real strongest) noexcept nogil:
    """List the suspects of the tile that starts at output (y, x) of the plane at `window` and `output`."""
    cdef const ConvPlan* plan = job.plan
    cdef Suspects suspects = suspects_of(plan, box, scratch)
    cdef const AxisScheme* h = &plan.axes[HEIGHT]
    cdef const AxisScheme* w = &plan.axes[WIDTH]
    cdef Py_ssize_t i, j, at, row, column
    for i in range(h.tile):
        for j in range(w.tile):
            row, column = y + i * h.unit_rows, x + j * w.unit_rows
            if not (is_real(box, HEIGHT, row) and is_real(box, WIDTH, column)):
                continue
            at = window + row * h.advance * h.pitch + column * w.advance
            if energy.of_any[at] == 0 and is_blank(job, box.staged + at * plan.filters.channels):
                box.blank += 1
                suspects.output[box.pixels - box.blank] = output + row * box.padded[WIDTH] + column
            elif not is_sound(energy.of_inner[at], strongest):
                suspects.output[box.spoilt] = output + row * box.padded[WIDTH] + column
                suspects.window[box.spoilt] = at * plan.filters.channels
                box.spoilt += 1


cdef inline bint is_sound(real energy, real strongest) noexcept nogil:
    return energy >= FAINTEST and strongest < INFINITY and strongest / MOST_CONTRAST <= energy


cdef inline out_of_line judge_row(const ConvJob* job, Box* box, char* scratch, const Energies* energy,
                                  Py_ssize_t window, Py_ssize_t output, Py_ssize_t y) noexcept nogil:
    cdef real* extremes = energy.spare
    cdef const ConvPlan* plan = job.plan
    cdef const AxisScheme* h = &plan.axes[HEIGHT]
    cdef const AxisScheme* w = &plan.axes[WIDTH]
    cdef Py_ssize_t last = (box.padded[WIDTH] - 1) * w.advance, length = round_up(last + 1, LANES)
    cdef Py_ssize_t first_real = max(-box.first[WIDTH], 0) * w.advance, last_real = (box.count[WIDTH] - 1) * w.advance
    cdef Py_ssize_t i, at, pixel, unit, x
    cdef vec high, low, row_high = v_all(0), row_low = v_all(-INFINITY)
    cdef ivec inside
    cdef real strongest, faintest
    for at from 0 <= at < length by LANES:
        high, low = v_all(0), v_all(-INFINITY)
        for i in range(h.tile):
            pixel = window + (y + i * h.unit_rows) * h.advance * h.pitch + at
            high = v_max(high, v_load(energy.of_any + pixel))
            if is_real(box, HEIGHT, y + i * h.unit_rows):
                low = v_max(low, -v_load(energy.of_inner + pixel))
        inside = i_greater(i_all(last_real + 1 - at), i_count()) & i_greater(i_count(), i_all(first_real - 1 - at))
        low = v_select(inside, low, v_all(-INFINITY))
        v_store(extremes + at, high)
        v_store(extremes + length + at, -low)
        inside = i_greater(i_all(last + 1 - at), i_count())
        row_high = v_max(row_high, v_select(inside, high, v_all(0)))
        row_low = v_max(row_low, low)
    if is_sound(-v_highest(row_low), v_highest(row_high)):
        return
    for unit in range(box.units[WIDTH]):
        for x in range(unit * w.unit, unit * w.unit + w.unit_rows):
            strongest, faintest = 0, INFINITY
            for i in range(w.tile):
                at = (x + i * w.unit_rows) * w.advance
                strongest, faintest = max(strongest, extremes[at]), min(faintest, extremes[length + at])
            if strongest > 0 and not is_sound(faintest, strongest):
                judge_tile(job, box, scratch, energy, window, output, y, x, strongest)


cdef inline out_of_line find_suspects(const ConvJob* job, Box* box, char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef const AxisScheme* h = &plan.axes[HEIGHT]
    cdef Py_ssize_t n, z, unit, y, window, output = 0, pixels = box.count[BATCH] * plan.axes[BATCH].pitch
    cdef real* room = <real*>(scratch + plan.scratch.energy)
    cdef Py_ssize_t size = pixels + SPREAD_VECTORS * LANES
    cdef Energies energy = Energies(of_any=room, of_inner=room + size, spare=room + 2 * size)
    measure_energy(box.staged, pixels, plan.filters.channels, job.amplitudes + box.group * plan.filters.channels,
                   job.gain, energy.of_any)
    if keep_inner(plan, box, energy.of_any, pixels, energy.of_inner):
        spread_over_windows(job, energy.of_inner, pixels)
    else:
        energy.of_inner = energy.of_any
    spread_over_windows(job, energy.of_any, pixels)
    box.blank = box.spoilt = 0
    for n in range(box.count[BATCH]):
        for z in range(box.count[DEPTH]):
            window = n * plan.axes[BATCH].pitch + z * plan.axes[DEPTH].advance * plan.axes[DEPTH].pitch
            for unit in range(box.units[HEIGHT]):
                for y in range(unit * h.unit, unit * h.unit + h.unit_rows):
                    judge_row(job, box, scratch, &energy, window, output, y)
            output += box.padded[HEIGHT] * box.padded[WIDTH]


cdef inline out_of_line mend_suspects(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                                      char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef Suspects suspects = suspects_of(plan, box, scratch)
    cdef real* sums = <real*>(scratch + plan.scratch.sums)
    cdef real* panel = <real*>(scratch + plan.scratch.panels)
    cdef Py_ssize_t i, j, at, outputs, pixel = round_up(channels, LANES)
    cdef Product p
    for i in range(box.pixels - box.blank, box.pixels):
        fill_lines(sums + suspects.output[i] * pixel, 0, 1, pixel, 0)
    if not box.spoilt:
        return
    for at from 0 <= at < channels by PANEL:
        outputs = min(channels - at, <Py_ssize_t>PANEL)
        pack_panel(&plan.filters, job.weight, first + at, outputs, panel)
        p = packed_product(box.staged, suspects.window, box.spoilt, <const Run*>job.taps, panel, 0, outputs,
                           <real*>(scratch + plan.scratch.products))
        multiply(&p, tap_count(&plan.filters) * plan.filters.channels, plan.chunk)
        for i in range(box.spoilt):
            for j from 0 <= j < outputs by LANES:
                v_store(sums + suspects.output[i] * pixel + at + j, v_load(p.c + i * p.c_stride + j))
