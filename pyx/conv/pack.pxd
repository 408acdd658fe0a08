# A convolution's weights in the micro-kernel's order: (groups, panels, slots, channels, PANEL). Directly computed,
# a slot is a tap. Under Winograd it is a mix of taps, by one matrix for the height and one for the width.
from libc.string cimport memcpy

from common.integers cimport ceil_div
from common.move cimport fill_lines, move_in, plain_move
from common.storage cimport element
from common.tasks cimport Worker
from common.vector cimport LANES, out_of_line, real, v_all, v_fma, v_load, v_store, vec
from conv.plan cimport Filters, Mixes, tap_count
from product.tile cimport PANEL, PANEL_VECTORS, WIDEST, clear_sums

cdef enum:
    PACK_PIECE = 64  # elements of a filter transposed at a time
    MIX_PIECE = 32  # channels transposed at a time under Winograd
    MIX_CHANNELS = WIDEST // PANEL_VECTORS

cdef struct PackJob:
    Filters filters
    const void* weight
    Mixes mixes
    real* packed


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


cdef inline out_of_line pack_mixed_panel(const Filters* f, const void* weight, Mixes mixes, Py_ssize_t first,
                                         Py_ssize_t outputs, real* panel, real* lines) noexcept nogil:
    cdef Py_ssize_t start, count, channel, z, y, x, taps = tap_count(f)
    cdef Py_ssize_t height = f.height, width = f.width, channels = f.channels
    cdef real* row = lines + MIX_PIECE * taps * PANEL
    cdef const Py_ssize_t* order
    if outputs < PANEL or channels % MIX_CHANNELS:  # what is mixed and never used should be no slow subnormal
        fill_lines(lines, 0, 1, MIX_PIECE * taps * PANEL, 0)
    for start from 0 <= start < channels by MIX_PIECE:
        count = min(channels - start, <Py_ssize_t>MIX_PIECE)
        transpose_filters(f, weight, first, outputs, start * taps, count * taps, lines)
        order = mixes.slot_order
        for z in range(f.depth):
            for y in range(mixes.height_slots):  # outside the channels, so that few slots are being written at a time
                for channel from 0 <= channel < count by MIX_CHANNELS:
                    for x in range(width):
                        mix(mixes.height + y * height, height,
                            lines + (channel * taps + z * height * width + x) * PANEL, width * PANEL, taps * PANEL,
                            row + x * WIDEST * LANES, MIX_CHANNELS)
                    for x in range(mixes.width_slots):
                        mix(mixes.width + x * width, width, row, WIDEST * LANES, PANEL,
                            panel + (order[x] * channels + start + channel) * PANEL, count - channel)
                order += mixes.width_slots


cdef inline Py_ssize_t panel_size(const Filters* f, const Mixes* mixes) noexcept nogil:
    return f.depth * mixes.height_slots * mixes.width_slots * f.channels * PANEL


cdef inline out_of_line pack_panels(const Filters* f, const void* weight, const Mixes* mixes, Py_ssize_t first,
                                    Py_ssize_t outputs, real* panels, real* lines) noexcept nogil:
    """So many filters of one group. Mixing needs the room at `lines`."""
    cdef Py_ssize_t at, count
    for at from 0 <= at < outputs by PANEL:
        count = min(outputs - at, <Py_ssize_t>PANEL)
        if mixes.slot_order:
            pack_mixed_panel(f, weight, mixes[0], first + at, count, panels, lines)
        else:
            pack_panel(f, weight, first + at, count, panels)
        panels += panel_size(f, mixes)


cdef inline out_of_line pack_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const PackJob* job = <const PackJob*>context
    cdef const Filters* f = &job.filters
    cdef Py_ssize_t panels = ceil_div(f.outputs, PANEL), within = index % panels * PANEL
    pack_panels(f, job.weight, &job.mixes, index // panels * f.outputs + within,
                min(f.outputs - within, <Py_ssize_t>PANEL), job.packed + index * panel_size(f, &job.mixes),
                <real*>worker.scratch)
