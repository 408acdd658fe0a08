# Staging copies what a box reads into scratch: padded, in the compute type, and in the layout that its method wants.
# It fills scratch in ascending order, as moves spill past the end of a line.
from common.axis cimport ZEROS, PaddingMode, repeated_element
from common.move cimport Move, fill_lines, move_in, plain_move
from common.scratch cimport odd_lines
from common.storage cimport Storage, element
from common.vector cimport LANES, out_of_line, real
from conv.live cimport steps_inside
from conv.plan cimport Box, Plan, Range, Staging, reserve_reals
from conv.problem cimport AXES, BATCH, DEPTH, HEIGHT, WIDTH, Problem
from conv.scheme cimport AxisScheme, box_length, is_one_box, staged_pixels

cdef struct Source:
    const AxisScheme* axes
    const void* array
    Storage storage
    bint channels_last
    Py_ssize_t all_channels, first_channel, channels  # of the array, and those that are staged
    PaddingMode padding_mode
    Py_ssize_t pixel  # elements of scratch from one pixel to the next
    Py_ssize_t plane_stride  # from one channel to the next if they are staged as planes, or else 0
    bint is_clear  # whether scratch already has zeros where the padding goes, or needs none


cdef inline bint stages_by_plane(const AxisScheme* axes, bint channels_last, bint pads_with_zeros) noexcept nogil:
    """Whether planes are staged a channel at a time, or else a row of all channels at a time."""
    return pads_with_zeros and not channels_last and axes[HEIGHT].extent > 1 and axes[WIDTH].units > 1


cdef inline Py_ssize_t staged_length(const AxisScheme* axes, const Box* box, int a) noexcept nogil:
    return axes[a].length - (box_length(&axes[a]) - box.padded[a]) * axes[a].advance


cdef inline Py_ssize_t staged_reach(const AxisScheme* axes, const Box* box, int a) noexcept nogil:
    """The inputs from the first that is staged to the last."""
    return (axes[a].segments - 1) * axes[a].segment_step + (staged_length(axes, box, a) - 1) * axes[a].step + 1


cdef inline Py_ssize_t origin_of(const AxisScheme* axes, const Box* box, int a) noexcept nogil:
    """The input at which the box's first window starts."""
    return box.first[a] * axes[a].window.stride - axes[a].window.before


cdef inline bint touches_padding(const AxisScheme* axes, const Box* box, int a) noexcept nogil:
    cdef Py_ssize_t origin = origin_of(axes, box, a)
    return origin < 0 or origin + staged_reach(axes, box, a) > axes[a].window.size


cdef inline void clear_pixels(const Source* s, real* target, Py_ssize_t pixels) noexcept nogil:
    if s.is_clear or not pixels:
        return
    if s.plane_stride:
        fill_lines(target, s.plane_stride, s.channels, pixels, 0)
    else:
        fill_lines(target, 0, 1, pixels * s.pixel, 0)


cdef inline void copy_pixels(const Source* s, const void* row, Py_ssize_t first, Py_ssize_t count,
                             real* target) noexcept nogil:
    """Stage so many pixels of a row, a step apart."""
    cdef const AxisScheme* axis = &s.axes[WIDTH]
    cdef Move m = plain_move(element(row, first * (s.all_channels if s.channels_last else 1), s.storage),
                             axis.step * s.all_channels, target, s.pixel, count, s.channels)
    if not s.channels_last:
        m.source_stride = s.axes[DEPTH].window.size * s.axes[HEIGHT].window.size * axis.window.size
        m.step = axis.step
    if s.plane_stride:
        m.target_stride, m.lines, m.length = s.plane_stride, s.channels, count
    elif s.channels_last and m.source_stride == s.channels == s.pixel:
        m.target_stride, m.lines, m.length = 0, 1, count * s.channels
    move_in(m, (s.plane_stride > 0) == s.channels_last, s.storage)


cdef inline out_of_line repeat_pixels(const Source* s, const void* row, Py_ssize_t first, Py_ssize_t count,
                                      real* target) noexcept nogil:
    cdef const AxisScheme* axis = &s.axes[WIDTH]
    cdef Py_ssize_t i
    for i in range(count):
        copy_pixels(s, row, repeated_element(first + i * axis.step, axis.window.size, s.padding_mode), 1,
                    target + i * s.pixel)


cdef inline void pad_pixels(const Source* s, const void* row, Py_ssize_t first, Py_ssize_t count,
                            real* target) noexcept nogil:
    if s.padding_mode == ZEROS:
        clear_pixels(s, target, count)
    else:
        repeat_pixels(s, row, first, count, target)


cdef inline Range inside_of(const AxisScheme* axis, Py_ssize_t origin, Py_ssize_t length) noexcept nogil:
    """The elements that are not padding, of a segment that starts at input `origin`."""
    return steps_inside(origin, axis.step, length, axis.window.size)


cdef inline out_of_line stage_row(const Source* s, const Box* box, const void* row, real* target) noexcept nogil:
    """NULL is a row of zeros."""
    cdef const AxisScheme* axis = &s.axes[WIDTH]
    cdef Py_ssize_t _, length = staged_length(s.axes, box, WIDTH), origin = origin_of(s.axes, box, WIDTH)
    cdef Range inside = Range(start=0, stop=0)
    for _ in range(axis.segments):
        if row:
            inside = inside_of(axis, origin, length)
        pad_pixels(s, row, origin, inside.start, target)
        if inside.start < inside.stop:
            copy_pixels(s, row, origin + inside.start * axis.step, inside.stop - inside.start,
                        target + inside.start * s.pixel)
        pad_pixels(s, row, origin + inside.stop * axis.step, length - inside.stop, target + inside.stop * s.pixel)
        origin += axis.segment_step
        target += axis.length * s.pixel


cdef inline bint stage_as_one_row(const Source* s, const Box* box, const void* plane, real* target) noexcept nogil:
    """Do so if the box has whole rows of the plane and no padding. Then fewer moves end in part of a vector."""
    cdef const AxisScheme* h = &s.axes[HEIGHT]
    cdef const AxisScheme* w = &s.axes[WIDTH]
    cdef Py_ssize_t first = origin_of(s.axes, box, HEIGHT), rows = staged_length(s.axes, box, HEIGHT)
    cdef bint is_dense = h.segments == w.segments == h.step == w.step == 1
    cdef bint has_whole_rows = w.length == w.window.size and box.first[WIDTH] == w.window.before == 0
    if not (is_dense and has_whole_rows and 0 <= first <= h.window.size - rows):
        return False
    copy_pixels(s, plane, first * w.length, rows * w.length, target)
    return True


cdef inline out_of_line stage_planes(const Source* s, const Box* box, const void* plane, real* target) noexcept nogil:
    """A channel at a time, which follows the order of memory.

    One move takes a segment of the width through all its rows. So the last segment must not spill into the next row.
    """
    cdef const AxisScheme* h = &s.axes[HEIGHT]
    cdef const AxisScheme* w = &s.axes[WIDTH]
    cdef Py_ssize_t i, j, y, x, channel, in_plane, in_target
    cdef Py_ssize_t size = s.axes[DEPTH].window.size * h.window.size * w.window.size
    cdef Py_ssize_t height = staged_length(s.axes, box, HEIGHT), width = staged_length(s.axes, box, WIDTH)
    cdef Range rows, columns
    cdef Move m
    if touches_padding(s.axes, box, HEIGHT) or touches_padding(s.axes, box, WIDTH):
        clear_pixels(s, target, h.extent * h.pitch)
    for i in range(h.segments):
        y = origin_of(s.axes, box, HEIGHT) + i * h.segment_step
        rows = inside_of(h, y, height)
        for j in range(w.segments):
            x = origin_of(s.axes, box, WIDTH) + j * w.segment_step
            columns = inside_of(w, x, width)
            if rows.start == rows.stop or columns.start == columns.stop:
                continue
            m = Move(source=NULL, source_stride=h.step * w.window.size, step=w.step, target=NULL, target_stride=h.pitch,
                     lines=rows.stop - rows.start, length=columns.stop - columns.start)
            in_plane = (y + rows.start * h.step) * w.window.size + x + columns.start * w.step
            in_target = (i * h.length + rows.start) * h.pitch + j * w.length + columns.start
            for channel in range(s.channels):
                m.source = element(plane, channel * size + in_plane, s.storage)
                m.target = target + channel * s.plane_stride + in_target
                move_in(m, False, s.storage)


cdef inline out_of_line stage_axis(const Source* s, const Box* box, int a, const void* source, Py_ssize_t stride,
                                   real* target) noexcept nogil:
    """Stage along axis `a`, whose elements are `stride` apart in the array, and the axes after it."""
    cdef const AxisScheme* axis = &s.axes[a]
    cdef Py_ssize_t segment, i, at, pitch = axis.pitch * s.pixel, inner = s.all_channels if s.channels_last else 1
    cdef Py_ssize_t origin = origin_of(s.axes, box, a)
    cdef const void* part
    cdef int later
    if a == HEIGHT and source != NULL:
        if stage_as_one_row(s, box, source, target):
            return
        if s.plane_stride > 0 and stages_by_plane(s.axes, s.channels_last, s.padding_mode == ZEROS):
            stage_planes(s, box, source, target)
            return
    for later in range(a + 2, AXES):
        inner *= s.axes[later].window.size
    for segment in range(axis.segments):
        for i in range(staged_length(s.axes, box, a)):
            at = repeated_element(origin + segment * axis.segment_step + i * axis.step, axis.window.size,
                                  s.padding_mode)
            part = element(source, at * stride, s.storage) if source and at >= 0 else NULL
            if a == HEIGHT:
                stage_row(s, box, part, target + (segment * axis.length + i) * pitch)
            else:
                stage_axis(s, box, a + 1, part, inner, target + (segment * axis.length + i) * pitch)


cdef inline void stage(Source s, const Box* box, real* staged) noexcept nogil:
    cdef Py_ssize_t pixels = s.axes[DEPTH].window.size * s.axes[HEIGHT].window.size * s.axes[WIDTH].window.size
    cdef Py_ssize_t channel_stride = 1 if s.channels_last else pixels
    stage_axis(&s, box, BATCH, element(s.array, s.first_channel * channel_stride, s.storage), pixels * s.all_channels,
               staged)


cdef inline bint has_zero_padding(const Problem* problem) noexcept nogil:
    cdef int a
    for a in range(DEPTH, AXES):
        if problem.windows[a].before or problem.windows[a].after:
            return problem.padding_mode == ZEROS
    return False


cdef inline out_of_line prepare_staging(Plan* plan) noexcept nogil:
    cdef Staging* staging = &plan.staging
    cdef Py_ssize_t size, channels = plan.scheme.box_groups * plan.problem.channels
    if plan.scheme.has_planes:
        staging.pixel, staging.plane_stride = 1, odd_lines(staged_pixels(&plan.scheme), sizeof(real))
        size = channels * staging.plane_stride
    else:  # the spare pixels let a loop read a vector's worth of pixels at a time
        staging.pixel, staging.plane_stride = channels, 0
        size = channels * (staged_pixels(&plan.scheme) + LANES)
    staging.region = reserve_reals(plan, size)
    if has_zero_padding(&plan.problem) and is_one_box(&plan.scheme, DEPTH):
        staging.cleared = size


cdef inline Source channels_of_x(const Problem* problem, const Plan* plan, const void* x, Py_ssize_t first,
                                 Py_ssize_t count) noexcept nogil:
    """To be staged as the plan says, which may be that of a problem with fewer channels."""
    return Source(axes=&plan.scheme.axes[0], array=x, storage=problem.storage, channels_last=problem.x_channels_last,
                  all_channels=problem.groups * problem.channels, first_channel=first, channels=count,
                  padding_mode=problem.padding_mode, pixel=plan.staging.pixel, plane_stride=plan.staging.plane_stride,
                  is_clear=not plan.staging.needs_zeros)


cdef inline out_of_line stage_box(const Plan* plan, const void* x, Box* box, char* scratch) noexcept nogil:
    """Stage the channels of x that the box's groups read, and set `box.staged`."""
    cdef Py_ssize_t channels = plan.problem.channels
    cdef real* staged = <real*>(scratch + plan.staging.region)
    cdef Source source = channels_of_x(&plan.problem, plan, x, box.group * channels, box.groups * channels)
    if plan.staging.cleared and not source.is_clear:
        if box.is_threads_first:
            fill_lines(staged, 0, 1, plan.staging.cleared, 0)
        source.is_clear = True
    box.staged = staged
    stage(source, box, staged)
