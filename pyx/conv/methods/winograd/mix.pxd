# Winograd's transform of the weights. Each slot is a mix of taps, by one matrix for the height and one for the width.
from libc.math cimport pow

from common.integers cimport Range
from common.move cimport fill_lines
from common.vector cimport LANES, out_of_line, real, v_all, v_fma, v_load, v_store, vec
from conv.methods.winograd.tiling cimport Slot, longest_phase, slot_at, slot_number, slots_at
from conv.methods.winograd.transforms cimport finite_point
from conv.panels cimport plain_filters
from conv.plan cimport Plan, new_table
from conv.problem cimport DEPTH, HEIGHT, WIDTH, Problem, tap_count
from conv.scheme cimport AxisScheme, stored_count
from product.engine cimport Panels, Unpacked, cell_at, row_stride_at
from product.pack cimport transpose_columns
from product.registers cimport PANEL, PANEL_VECTORS, WIDEST, clear_sums

cdef enum:
    MIX_CHANNELS = WIDEST // PANEL_VECTORS  # whose rows of a panel are mixed side by side
    MIX_SIZE = WIDEST * LANES  # their elements
    TRANSPOSED_CHANNELS = 32  # at a time

cdef struct Mixes:
    Py_ssize_t depth, height, width  # taps
    Py_ssize_t height_slots, width_slots
    const real* down  # (slots, taps)
    const real* across
    const Py_ssize_t* place_by_number


cdef inline double tap_share(const AxisScheme* axis, Py_ssize_t point, Py_ssize_t index, Py_ssize_t tap) noexcept nogil:
    """How much a tap counts in a slot, which is one piece of one phase as a polynomial, evaluated at the point."""
    if axis.points == 1:
        return tap == index
    cdef Slot slot = slot_at(axis, point, index)
    cdef Py_ssize_t step = tap // axis.window.stride
    if tap % axis.window.stride != slot.phase or min(step // axis.tile, axis.pieces - 1) != slot.piece:
        return 0
    if point == axis.points - 1:
        return step == longest_phase(&axis.window) - 1
    return pow(finite_point(axis.points, point), step - slot.piece * axis.tile)


cdef inline double mixing_fmas(const Problem* problem) noexcept nogil:
    """For each vector of a slot, roughly. The matrices are dense, so for long filters this outweighs moving it."""
    return max(problem.windows[HEIGHT].kernel, problem.windows[WIDTH].kernel)


cdef inline const real* mix_matrix(const AxisScheme* axis, bint transposed, list tables) except NULL:
    """As (slots, taps), unless transposed."""
    cdef Py_ssize_t point, index, tap, number, at, taps = axis.window.kernel
    cdef real* matrix = <real*>new_table(tables, axis.stored * taps * sizeof(real))
    for point in range(axis.points):
        for index in range(slots_at(axis, point)):
            number = slot_number(axis, point, index)
            for tap in range(taps):
                at = tap * axis.stored + number if transposed else number * taps + tap
                matrix[at] = tap_share(axis, point, index, tap)
    return matrix


cdef inline void mix(const real* shares, Py_ssize_t taps, const real* source, Py_ssize_t tap_stride,
                     Py_ssize_t channel_stride, vec* sums) noexcept nogil:
    """Weigh and add up MIX_CHANNELS rows of a panel for each tap."""
    cdef const real* row
    cdef Py_ssize_t tap
    cdef int channel, i
    clear_sums(sums, WIDEST)
    for tap in range(taps):
        for channel in range(MIX_CHANNELS):
            row = source + tap * tap_stride + channel * channel_stride
            for i in range(PANEL_VECTORS):
                sums[channel * PANEL_VECTORS + i] = v_fma(v_all(shares[tap]), v_load(row + i * LANES),
                                                          sums[channel * PANEL_VECTORS + i])


cdef inline void store_mixed(const vec* sums, real* target, Py_ssize_t channels, Py_ssize_t width) noexcept nogil:
    """As up to so many rows of a panel of that width."""
    cdef int channel, i
    for channel in range(MIX_CHANNELS):
        for i in range(PANEL_VECTORS):
            if channel < channels and i * LANES < width:
                v_store(target + channel * width + i * LANES, sums[channel * PANEL_VECTORS + i])


cdef inline void mix_channels(const Mixes* m, const real* lines, Py_ssize_t count, real* target, Py_ssize_t slot_stride,
                              Py_ssize_t width, real* mixed_down) noexcept nogil:
    """Mix `lines`, which is (channels, taps, PANEL), into a panel of that width."""
    cdef Py_ssize_t z, y, x, channel, taps = m.depth * m.height * m.width
    cdef const Py_ssize_t* places = m.place_by_number
    cdef const real* plane
    cdef vec[WIDEST] sums
    for z in range(m.depth):
        for y in range(m.height_slots):  # outside the channels, so that few slots are being written at a time
            for channel from 0 <= channel < count by MIX_CHANNELS:
                plane = lines + (channel * taps + z * m.height * m.width) * PANEL
                for x in range(m.width):
                    mix(m.down + y * m.height, m.height, plane + x * PANEL, m.width * PANEL, taps * PANEL, sums)
                    store_mixed(sums, mixed_down + x * MIX_SIZE, MIX_CHANNELS, PANEL)
                for x in range(m.width_slots):
                    mix(m.across + x * m.width, m.width, mixed_down, MIX_SIZE, PANEL, sums)
                    store_mixed(sums, target + places[x] * slot_stride + channel * width, count - channel, width)
            places += m.width_slots


cdef inline out_of_line reorder_mixed(const Unpacked* b, Range taken, Range held, Panels target,
                                      real* room) noexcept nogil:
    cdef Mixes m = (<const Mixes*>b.details)[0]  # a copy can stay in registers, as no store can reach it
    cdef Py_ssize_t column, first, count, width, taps = m.depth * m.height * m.width
    cdef real* lines = room + m.width * MIX_SIZE
    cdef real* panel
    if b.columns % PANEL or (taken.stop - taken.start) % MIX_CHANNELS:
        # What is mixed and never used should be no slow subnormal.
        fill_lines(lines, 0, 1, TRANSPOSED_CHANNELS * taps * PANEL, 0)
    for column from 0 <= column < b.columns by PANEL:
        panel, width = <real*>cell_at(&target, 0, column), row_stride_at(&target, column)
        for first from taken.start <= first < taken.stop by TRANSPOSED_CHANNELS:
            count = min(taken.stop - first, <Py_ssize_t>TRANSPOSED_CHANNELS)
            transpose_columns(b, column, first * taps, count * taps, lines, PANEL)
            mix_channels(&m, lines, count, panel + (first - held.start) * width, (held.stop - held.start) * width,
                         width, room)


cdef inline int set_mixed_filters(Unpacked* filters, const Plan* plan, const Py_ssize_t* place_by_number,
                                  list tables) except -1:
    cdef const AxisScheme* axes = &plan.scheme.axes[0]
    cdef Mixes* m = <Mixes*>new_table(tables, sizeof(Mixes))
    m.depth, m.height, m.width = axes[DEPTH].window.kernel, axes[HEIGHT].window.kernel, axes[WIDTH].window.kernel
    m.height_slots, m.width_slots = axes[HEIGHT].stored, axes[WIDTH].stored
    m.down = mix_matrix(&axes[HEIGHT], False, tables)
    m.across = mix_matrix(&axes[WIDTH], False, tables)
    m.place_by_number = place_by_number
    filters[0] = plain_filters(&plan.problem)
    filters.reorder = reorder_mixed
    filters.details = m
    filters.slots = <Py_ssize_t>stored_count(&plan.scheme)
    filters.room = m.width * MIX_SIZE + TRANSPOSED_CHANNELS * tap_count(&plan.problem) * PANEL
    return 0
