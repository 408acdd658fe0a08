# Emitting writes a box's sums to the result, through the epilogue. Between staging and emitting, no method knows of
# borders, types, layouts or phases.
from common.activation cimport is_floor
from common.integers cimport ceil_div, round_up
from common.move cimport Epilogue, Move, epilogue_size, move_in, move_out, plain_move, prepare_epilogue, spread_out
from common.scratch cimport reserve
from common.storage cimport NATIVE, element
from common.vector cimport LANES, out_of_line, real
from conv.plan cimport ConvBox, ConvJob, Plan, reserve_reals
from conv.problem cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, Placement, Problem, placed_pixel, y_pixels
from conv.scheme cimport box_length, box_pixels
from product.registers cimport WIDEST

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


cdef inline Py_ssize_t sums_plane(Py_ssize_t pixels) noexcept nogil:
    """From one channel's sums to the next, if they are planes. A last tile may overhang."""
    return pixels + WIDEST * LANES


cdef inline out_of_line prepare_emitting(Plan* plan) noexcept nogil:
    cdef const Problem* problem = &plan.problem
    cdef Py_ssize_t outputs = round_up(plan.scheme.task_outputs, LANES), pixels = box_pixels(&plan.scheme)
    cdef Py_ssize_t phases_across = problem.placements[WIDTH].phases
    cdef bint may_spread = problem.is_placed and not problem.y_channels_last
    cdef Py_ssize_t waiting_pixels = 0 if is_floor(problem.activation) and not may_spread else pixels
    plan.emitting.sums = reserve_reals(plan, outputs * (sums_plane(pixels) if plan.scheme.has_planes else pixels))
    plan.emitting.epilogue = reserve(&plan.scratch, epilogue_size(outputs, waiting_pixels))
    if may_spread and phases_across > 1:
        plan.emitting.woven = reserve_reals(
            plan, box_length(&plan.scheme.axes[WIDTH]) * phases_across * round_up(problem.block, LANES))


cdef inline Epilogue epilogue_for(const ConvJob* job, Py_ssize_t first, Py_ssize_t channels,
                                  char* scratch) noexcept nogil:
    return prepare_epilogue(<real*>(scratch + job.plan.emitting.epilogue), job.scale, job.bias, first, channels,
                            job.plan.problem.activation)


cdef inline Piece piece_at(const Problem* problem, Py_ssize_t first, Py_ssize_t most) noexcept nogil:
    """The piece that starts at a filter. With channels first, a task has whole blocks."""
    cdef Piece piece = Piece(channel=first, channels=most, phase=[0, 0, 0, 0], woven=1)
    if problem.phases == 1:
        return piece
    cdef Py_ssize_t block_start = first // (problem.phases * problem.block) * problem.block
    cdef Py_ssize_t block = min(problem.block, problem.y_channels - block_start)
    cdef Py_ssize_t within = first - block_start * problem.phases
    cdef Py_ssize_t a, phase = within // block
    piece.channel = block_start + within % block
    piece.channels = min(block - within % block, most)
    if not problem.y_channels_last:
        piece.woven = problem.placements[WIDTH].phases
    for a in range(WIDTH, BATCH, -1):
        piece.phase[a] = phase % problem.placements[a].phases
        phase //= problem.placements[a].phases
    return piece


cdef inline Visible visible(Placement place, Py_ssize_t first, Py_ssize_t count, Py_ssize_t phase) noexcept nogil:
    cdef Py_ssize_t at = place.start + first * place.step + phase, skipped = max(-first, 0)
    if at + skipped * place.step < 0:
        skipped = ceil_div(-at, place.step)
    if at + (count - 1) * place.step >= place.size:
        count = ceil_div(place.size - at, place.step)
    return Visible(first=skipped, count=count - skipped, at=at + skipped * place.step)


cdef inline out_of_line list_results(const Problem* problem, const ConvBox* box, Py_ssize_t* y_at) noexcept nogil:
    """Where each output of a box starts in a y whose channels are last."""
    cdef Py_ssize_t n, z, y, x, at, width = box.count[WIDTH]
    cdef Py_ssize_t step = problem.placements[WIDTH].step * problem.y_channels
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
            for y in range(box.first[HEIGHT], box.first[HEIGHT] + box.count[HEIGHT]):
                at = (n * y_pixels(problem) + placed_pixel(problem, z, y, box.first[WIDTH])) * problem.y_channels
                for x in range(width):
                    y_at[x] = at + x * step
                y_at += width


cdef inline Py_ssize_t piece_offset(const Problem* problem, const Piece* piece) noexcept nogil:
    """From each of those places to the piece's first channel."""
    cdef Py_ssize_t a, pixel = 0
    for a in range(DEPTH, AXES):
        pixel = pixel * problem.placements[a].size + piece.phase[a]
    return pixel * problem.y_channels + piece.channel


cdef inline Sums weave(Sums row, Py_ssize_t width, const Piece* piece, real* woven) noexcept nogil:
    """Interleave the phases of a row of sums, as pixels of whole vectors."""
    cdef Py_ssize_t phase, pixel = round_up(piece.channels, LANES)
    for phase in range(piece.woven):
        move_in(plain_move(row.values + phase * piece.channels * row.channel, max(row.pixel, row.channel),
                           woven + phase * pixel, piece.woven * pixel, width, piece.channels), row.pixel == 1, NATIVE)
    return Sums(values=woven, pixel=pixel, channel=1)


cdef inline void emit_row(const ConvJob* job, Sums row, Py_ssize_t width, Py_ssize_t channels, Py_ssize_t at,
                          Py_ssize_t step, Epilogue* e) noexcept nogil:
    """Write a row of sums to every `step`th pixel of y, from element `at` on."""
    cdef const Problem* problem = &job.plan.problem
    cdef bint has_planes = row.pixel == 1
    cdef Py_ssize_t source_stride = row.channel if has_planes else row.pixel
    cdef void* target = element(job.y, at, problem.storage)
    if job.residual:
        e.residual = element(job.residual, at, problem.storage)
    if problem.y_channels_last:
        move_out(plain_move(row.values, source_stride, target, step * problem.y_channels, width, channels), e,
                 has_planes, True, problem.storage)
        return
    cdef Move m = plain_move(row.values, source_stride, target, y_pixels(problem), channels, width)
    if step == 1:
        move_out(m, e, not has_planes, False, problem.storage)
    else:
        spread_out(m, step, e, not has_planes, problem.storage)


cdef inline void emit_piece(const ConvJob* job, const ConvBox* box, Sums sums, const Piece* piece,
                            char* scratch) noexcept nogil:
    cdef const Problem* problem = &job.plan.problem
    cdef const Placement* places = &problem.placements[0]
    cdef Placement across = places[WIDTH]
    if piece.woven > 1:
        across.step = 1
    cdef Visible d = visible(places[DEPTH], box.first[DEPTH], box.count[DEPTH], piece.phase[DEPTH])
    cdef Visible h = visible(places[HEIGHT], box.first[HEIGHT], box.count[HEIGHT], piece.phase[HEIGHT])
    cdef Visible w = visible(across, box.first[WIDTH] * piece.woven, box.count[WIDTH] * piece.woven, piece.phase[WIDTH])
    if min(h.count, w.count) <= 0:
        return
    cdef bint rows_touch_in_y = w.count == across.size and across.step == 1 and places[HEIGHT].step == 1
    cdef bint rows_touch_in_sums = w.count == box.padded[WIDTH] and piece.woven == 1
    if rows_touch_in_y and rows_touch_in_sums:  # one long row gains up to 20% on planes of a few pixels
        h.count, w.count = 1, h.count * w.count
    cdef Py_ssize_t plane = y_pixels(problem)
    cdef Py_ssize_t pixel_stride = problem.y_channels if problem.y_channels_last else 1
    cdef Py_ssize_t channel_stride = 1 if problem.y_channels_last else plane
    cdef Py_ssize_t n, z, y, corner, row_in_box, row_in_y
    cdef Epilogue e = epilogue_for(job, piece.channel, piece.channels, scratch)
    cdef Sums row
    for n in range(box.count[BATCH]):
        corner = (box.first[BATCH] + n) * problem.y_channels * plane + piece.channel * channel_stride
        for z in range(d.count):
            for y in range(h.count):
                row_in_box = (n * box.padded[DEPTH] + d.first + z) * box.padded[HEIGHT] + h.first + y
                row_in_y = (d.at + z * places[DEPTH].step) * places[HEIGHT].size + h.at + y * places[HEIGHT].step
                row = sums
                row.values += row_in_box * box.padded[WIDTH] * sums.pixel
                if piece.woven > 1:
                    row = weave(row, box.count[WIDTH], piece, <real*>(scratch + job.plan.emitting.woven))
                row.values += w.first * row.pixel
                emit_row(job, row, w.count, piece.channels, corner + (row_in_y * across.size + w.at) * pixel_stride,
                         across.step, &e)


cdef inline out_of_line emit(const ConvJob* job, const ConvBox* box, Py_ssize_t first, Py_ssize_t filters,
                             char* scratch) noexcept nogil:
    """Finish so many filters. Their sums are (filters, pixels) if the scheme has planes, or else (pixels, vectors)."""
    cdef const real* values = <const real*>(scratch + job.plan.emitting.sums)
    cdef Sums sums = Sums(values=values, pixel=round_up(filters, LANES), channel=1)
    cdef Py_ssize_t stop = first + filters
    cdef Piece piece
    if job.plan.scheme.has_planes:
        sums.pixel, sums.channel = 1, sums_plane(box.pixels)
    while first < stop:
        piece = piece_at(&job.plan.problem, first, stop - first)
        emit_piece(job, box, sums, &piece, scratch)
        first += piece.channels * piece.woven
        sums.values += piece.channels * piece.woven * sums.channel
