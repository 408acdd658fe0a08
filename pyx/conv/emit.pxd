# Emitting writes a box's sums to the result, through the epilogue. Between staging and emitting, no method knows of
# borders, types, layouts or phases.
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, Move, move_in, move_out, plain_move, prepare_epilogue, spread_out
from common.storage cimport NATIVE, Storage, element
from common.vector cimport LANES, out_of_line, real
from conv.plan cimport Box, ConvJob, ConvPlan, Placement, placed_pixel, y_pixels
from conv.scheme cimport AXES, BATCH, DEPTH, HEIGHT, PLANAR, WIDTH
from product.tile cimport WIDEST

cdef struct Piece:  # neighbouring filters that make neighbouring channels of y
    Py_ssize_t channel, channels
    Py_ssize_t[AXES] phase
    Py_ssize_t woven  # the phases of the width that it has. With channels first, those are written together.

cdef struct Sums:
    const real* values
    Py_ssize_t pixel, channel  # the distances from one to the next

cdef struct Visible:  # the outputs along an axis of a box that have a place in y
    Py_ssize_t first, count
    Py_ssize_t at  # the first one's place


cdef inline Piece piece_at(const ConvPlan* plan, Py_ssize_t first, Py_ssize_t most) noexcept nogil:
    """The piece that starts at a filter. With channels first, a task has whole blocks."""
    cdef Piece piece = Piece(channel=first, channels=most, phase=[0, 0, 0, 0], woven=1)
    if plan.phases == 1:
        return piece
    cdef Py_ssize_t a, start = first // (plan.phases * plan.block) * plan.block, within = first - start * plan.phases
    cdef Py_ssize_t block = min(plan.block, plan.y_channels - start), phase = within // block
    piece.channel, piece.channels = start + within % block, min(block - within % block, most)
    piece.woven = 1 if plan.y_channels_last else plan.placements[WIDTH].phases
    for a in range(WIDTH, BATCH, -1):
        piece.phase[a], phase = phase % plan.placements[a].phases, phase // plan.placements[a].phases
    return piece


cdef inline Visible visible(Placement place, Py_ssize_t first, Py_ssize_t count, Py_ssize_t phase) noexcept nogil:
    cdef Py_ssize_t at = place.start + first * place.step + phase, skipped = max(-first, 0)
    if at + skipped * place.step < 0:
        skipped = ceil_div(-at, place.step)
    if at + (count - 1) * place.step >= place.size:
        count = ceil_div(place.size - at, place.step)
    return Visible(first=skipped, count=count - skipped, at=at + skipped * place.step)


cdef inline out_of_line list_results(const ConvPlan* plan, const Box* box, Py_ssize_t* y_at) noexcept nogil:
    """Where each output of a box starts in a y whose channels are last."""
    cdef Py_ssize_t n, z, y, x, at, width = box.count[WIDTH], step = plan.placements[WIDTH].step * plan.y_channels
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
            for y in range(box.first[HEIGHT], box.first[HEIGHT] + box.count[HEIGHT]):
                at = (n * y_pixels(plan) + placed_pixel(plan, z, y, box.first[WIDTH])) * plan.y_channels
                for x in range(width):
                    y_at[x] = at + x * step
                y_at += width


cdef inline Py_ssize_t piece_offset(const ConvPlan* plan, const Piece* piece) noexcept nogil:
    """From each of those places to the piece's first channel."""
    cdef Py_ssize_t a, pixel = 0
    for a in range(DEPTH, AXES):
        pixel = pixel * plan.placements[a].size + piece.phase[a]
    return pixel * plan.y_channels + piece.channel


cdef inline void weave(Sums row, Py_ssize_t width, const Piece* piece, real* woven) noexcept nogil:
    """Interleave the phases of a row of sums, as pixels of whole vectors."""
    cdef Py_ssize_t phase, pixel = round_up(piece.channels, LANES)
    for phase in range(piece.woven):
        move_in(plain_move(row.values + phase * piece.channels * row.channel, max(row.pixel, row.channel),
                           woven + phase * pixel, piece.woven * pixel, width, piece.channels), row.pixel == 1, NATIVE)


cdef inline void emit_piece(const ConvJob* job, const Box* box, Sums sums, const Piece* piece,
                            char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef const Placement* places = &plan.placements[0]
    cdef Placement across = places[WIDTH]
    cdef bint last = plan.y_channels_last, planar = plan.method == PLANAR and piece.woven == 1
    cdef Storage storage = plan.filters.storage
    cdef Py_ssize_t n, z, y, at, plane = y_pixels(plan)
    cdef Py_ssize_t pixel = sums.pixel if piece.woven == 1 else round_up(piece.channels, LANES)
    cdef real* woven = <real*>(scratch + plan.scratch.woven)
    cdef Epilogue e = prepare_epilogue(<real*>(scratch + plan.scratch.epilogue), job.scale, job.bias, piece.channel,
                                       piece.channels, plan.activation)
    if piece.woven > 1:
        across.step = 1
    cdef Visible d = visible(places[DEPTH], box.first[DEPTH], box.count[DEPTH], piece.phase[DEPTH])
    cdef Visible h = visible(places[HEIGHT], box.first[HEIGHT], box.count[HEIGHT], piece.phase[HEIGHT])
    cdef Visible w = visible(across, box.first[WIDTH] * piece.woven, box.count[WIDTH] * piece.woven, piece.phase[WIDTH])
    if min(h.count, w.count) <= 0:
        return
    cdef bint rows_touch_in_y = w.count == across.size and across.step == 1 and places[HEIGHT].step == 1
    cdef bint rows_touch_in_sums = w.count == box.padded[WIDTH] and piece.woven == 1
    if rows_touch_in_y and rows_touch_in_sums:
        h.count, w.count = 1, h.count * w.count
    cdef Move m = plain_move(NULL, sums.channel if planar else pixel, NULL, plan.y_channels * across.step, w.count,
                             piece.channels)
    if not last:
        m.target_stride, m.lines, m.length = plane, piece.channels, w.count
    cdef Sums row = sums
    for n in range(box.count[BATCH]):
        for z in range(d.count):
            for y in range(h.count):
                at = (n * box.padded[DEPTH] + d.first + z) * box.padded[HEIGHT] + h.first + y
                row.values = sums.values + at * box.padded[WIDTH] * sums.pixel
                if piece.woven > 1:
                    weave(row, box.count[WIDTH], piece, woven)
                    row.values = woven
                m.source = row.values + w.first * pixel
                at = (d.at + z * places[DEPTH].step) * places[HEIGHT].size + h.at + y * places[HEIGHT].step
                at = at * across.size + w.at
                at = at * plan.y_channels + piece.channel if last else piece.channel * plane + at
                at += (box.first[BATCH] + n) * plan.y_channels * plane
                m.target = element(job.y, at, storage)
                e.residual = element(job.residual, at, storage) if job.residual else NULL
                if last or across.step == 1:
                    move_out(m, &e, planar == last, last, storage)
                else:
                    spread_out(m, across.step, &e, not planar, storage)


cdef inline out_of_line emit(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t filters,
                             char* scratch) noexcept nogil:
    """Finish so many filters. Their sums are (filters, pixels) if planar, or else (pixels, vectors)."""
    cdef Sums sums = Sums(values=<const real*>(scratch + job.plan.scratch.sums), pixel=round_up(filters, LANES),
                          channel=1)
    cdef Py_ssize_t stop = first + filters
    cdef Piece piece
    if job.plan.method == PLANAR:
        sums.pixel, sums.channel = 1, box.pixels + WIDEST * LANES
    while first < stop:
        piece = piece_at(job.plan, first, stop - first)
        emit_piece(job, box, sums, &piece, scratch)
        first += piece.channels * piece.woven
        sums.values += piece.channels * piece.woven * sums.channel
