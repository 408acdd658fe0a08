# A convolution's weights in the micro-kernel's order: (groups, panels, slots, channels, PANEL). Directly computed,
# a slot is a tap. Under Winograd it is a mix of taps, by one matrix for the height and one for the width.
from libc.string cimport memcpy

from common.move cimport fill_lines, move_in, plain_move
from common.storage cimport NATIVE, element, load
from common.vector cimport LANES, out_of_line, real, v_all, v_fma, v_load, v_store, v_sum, vec
from conv.plan cimport Filters, tap_count
from product.tile cimport PANEL, PANEL_VECTORS, WIDEST, clear_sums

cdef enum:
    PACK_PIECE = 64  # elements of a filter transposed at a time
    MIX_PIECE = 32  # channels transposed at a time under Winograd
    MIX_CHANNELS = WIDEST // PANEL_VECTORS

cdef struct PackJob:
    Filters filters
    const void* weight
    real* packed
    # Under Winograd
    const real* scale
    const real* height_mix
    const real* width_mix
    Py_ssize_t height_slots, width_slots
    const Py_ssize_t* slot_order
    real* power  # (groups, panels, channels): the sum of squares of the scaled weights


cdef inline out_of_line transpose_filters(const Filters* f, const void* weight, Py_ssize_t first, Py_ssize_t outputs,
                                          Py_ssize_t at, Py_ssize_t count, real* lines) noexcept nogil:
    cdef Py_ssize_t size = f.channels * tap_count(f)
    move_in(plain_move(element(weight, first * size + at, f.storage), size, lines, PANEL, count, outputs), True,
            f.storage)


cdef inline out_of_line pack_panel(const Filters* f, const void* weight, Py_ssize_t first, Py_ssize_t outputs,
                                   real* panel) noexcept nogil:
    cdef real[PACK_PIECE * PANEL] lines
    cdef Py_ssize_t at, i, count, taps = tap_count(f), tap = 0, channel = 0
    for at from 0 <= at < f.channels * taps by PACK_PIECE:
        count = min(f.channels * taps - at, <Py_ssize_t>PACK_PIECE)
        transpose_filters(f, weight, first, outputs, at, count, lines)
        for i in range(count):
            memcpy(panel + (tap * f.channels + channel) * PANEL, lines + i * PANEL, PANEL * sizeof(real))
            tap += 1
            if tap == taps:
                tap, channel = 0, channel + 1


cdef inline void mix(const real* gains, Py_ssize_t taps, const real* source, Py_ssize_t tap_stride,
                     Py_ssize_t channel_stride, real* target, Py_ssize_t channels) noexcept nogil:
    cdef vec[WIDEST] sums
    cdef Py_ssize_t tap
    cdef int i
    clear_sums(sums, WIDEST)
    for tap in range(taps):
        for i in range(WIDEST):
            sums[i] = v_fma(v_all(gains[tap]), v_load(source + tap * tap_stride + i // PANEL_VECTORS * channel_stride
                                                      + i % PANEL_VECTORS * LANES), sums[i])
    for i in range(WIDEST):
        if i // PANEL_VECTORS < channels:
            v_store(target + i * LANES, sums[i])


cdef inline real filter_power(const real* lines, Py_ssize_t taps, const real* scale, Py_ssize_t outputs) noexcept nogil:
    cdef vec squares, total = v_all(0)
    cdef Py_ssize_t tap, at
    for at from 0 <= at < outputs by LANES:
        squares = v_all(0)
        for tap in range(taps):
            squares = v_fma(v_load(lines + tap * PANEL + at), v_load(lines + tap * PANEL + at), squares)
        if scale:
            squares = squares * load(scale, at, outputs - at, NATIVE) * load(scale, at, outputs - at, NATIVE)
        total = total + squares
    return v_sum(total)


cdef inline out_of_line pack_mixed_panel(const PackJob* job, Py_ssize_t index, Py_ssize_t first, Py_ssize_t outputs,
                                         real* lines) noexcept nogil:
    cdef const Filters* f = &job.filters
    cdef Py_ssize_t taps = tap_count(f), slots = f.depth * job.height_slots * job.width_slots
    cdef real* panel = job.packed + index * slots * f.channels * PANEL
    cdef real* row = lines + MIX_PIECE * taps * PANEL
    cdef Py_ssize_t start, count, channel, z, y, x
    cdef const Py_ssize_t* order
    fill_lines(lines, 0, 1, MIX_PIECE * taps * PANEL, 0)
    for start from 0 <= start < f.channels by MIX_PIECE:
        count = min(f.channels - start, <Py_ssize_t>MIX_PIECE)
        transpose_filters(f, job.weight, first, outputs, start * taps, count * taps, lines)
        for channel in range(count):
            job.power[index * f.channels + start + channel] = filter_power(
                lines + channel * taps * PANEL, taps, job.scale + first if job.scale else NULL, outputs)
        order = job.slot_order
        for z in range(f.depth):
            for y in range(job.height_slots):  # outside the channels, so that few slots are being written at a time
                for channel from 0 <= channel < count by MIX_CHANNELS:
                    for x in range(f.width):
                        mix(job.height_mix + y * f.height, f.height,
                            lines + (channel * taps + z * f.height * f.width + x) * PANEL, f.width * PANEL,
                            taps * PANEL, row + x * WIDEST * LANES, MIX_CHANNELS)
                    for x in range(job.width_slots):
                        mix(job.width_mix + x * f.width, f.width, row, WIDEST * LANES, PANEL,
                            panel + (order[x] * f.channels + start + channel) * PANEL, count - channel)
                order += job.width_slots
