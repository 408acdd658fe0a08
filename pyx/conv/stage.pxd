# Staging copies what a box reads into scratch: padded, in the compute type, and in the layout that its method wants.
# It fills scratch in ascending order, as moves spill past the end of a line.
from common.axis cimport ZEROS, PaddingMode, repeated_element
from common.integers cimport Range
from common.move cimport Move, fill_lines, move_in, plain_move, take_evens
from common.scratch cimport odd_lines
from common.storage cimport Storage, element, for_storage, load
from common.vector cimport LANES, out_of_line, real, v_store, vec
from conv.live cimport steps_inside
from conv.plan cimport ConvBox, Plan, Staging, reserve_reals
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


cdef inline Py_ssize_t source_pixels(const Source* s) noexcept nogil:
    """In one channel of one sample of the array."""
    return s.axes[DEPTH].window.size * s.axes[HEIGHT].window.size * s.axes[WIDTH].window.size


cdef inline Py_ssize_t staged_length(const AxisScheme* axes, const ConvBox* box, int a) noexcept nogil:
    return axes[a].length - (box_length(&axes[a]) - box.padded[a]) * axes[a].advance


cdef inline Py_ssize_t staged_reach(const AxisScheme* axes, const ConvBox* box, int a) noexcept nogil:
    """The inputs from the first that is staged to the last."""
    return (axes[a].segments - 1) * axes[a].segment_step + (staged_length(axes, box, a) - 1) * axes[a].step + 1


cdef inline Py_ssize_t origin_of(const AxisScheme* axes, const ConvBox* box, int a) noexcept nogil:
    """The input at which the box's first window starts."""
    return box.first[a] * axes[a].window.stride - axes[a].window.before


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
        m.source_stride = source_pixels(s)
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


cdef inline Range inside_segment(const Source* s, const ConvBox* box, int a, Py_ssize_t segment) noexcept nogil:
    cdef const AxisScheme* axis = &s.axes[a]
    return inside_of(axis, origin_of(s.axes, box, a) + segment * axis.segment_step, staged_length(s.axes, box, a))


cdef inline vec take_vector(const void* row, Py_ssize_t at, int step, bint is_last, Storage storage) noexcept nogil:
    if step == 1:
        return load(row, at, LANES, storage)
    return take_evens(row, at, LANES if is_last else LANES + 1, storage)


cdef inline out_of_line stage_row(const Source* s, const ConvBox* box, const void* row, real* target) noexcept nogil:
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


cdef inline void copy_rows(Move m, int step, Storage storage) noexcept nogil:
    """A row's last vector overlaps the one before, so nothing spills."""
    cdef Py_ssize_t row, column, at, last = m.length - LANES
    cdef real* target = <real*>m.target
    for row in range(m.lines):
        at = row * m.source_stride
        for column from 0 <= column < last by LANES:
            v_store(target + column, take_vector(m.source, at + step * column, step, False, storage))
        v_store(target + last, take_vector(m.source, at + step * last, step, True, storage))
        target += m.target_stride


cdef inline bint reaches_padding(const Source* s, const ConvBox* box, int a) noexcept nogil:
    cdef Py_ssize_t origin = origin_of(s.axes, box, a)
    return origin < 0 or origin + staged_reach(s.axes, box, a) > s.axes[a].window.size


cdef inline bint has_long_rows(const Source* s, const ConvBox* box) noexcept nogil:
    """Whether `stage_planes` applies."""
    cdef const AxisScheme* axis = &s.axes[WIDTH]
    cdef Py_ssize_t segment
    cdef Range inside
    if not s.plane_stride or s.channels_last or s.padding_mode != ZEROS or axis.step > 2:
        return False
    for segment in range(axis.segments):
        inside = inside_segment(s, box, WIDTH, segment)
        if inside.stop - inside.start < LANES:
            return False
    return True


cdef inline void stage_segments(const Source* s, const ConvBox* box, Py_ssize_t down, Py_ssize_t across,
                                const void* image, real* target) noexcept nogil:
    """One segment of the height by one of the width, in each channel."""
    cdef const AxisScheme* h = &s.axes[HEIGHT]
    cdef const AxisScheme* w = &s.axes[WIDTH]
    cdef Range rows = inside_segment(s, box, HEIGHT, down), columns = inside_segment(s, box, WIDTH, across)
    cdef Py_ssize_t y = origin_of(s.axes, box, HEIGHT) + down * h.segment_step + rows.start * h.step
    cdef Py_ssize_t x = origin_of(s.axes, box, WIDTH) + across * w.segment_step + columns.start * w.step
    cdef Py_ssize_t channel, plane = source_pixels(s)
    cdef Move m = plain_move(NULL, h.step * w.window.size, NULL, h.pitch, rows.stop - rows.start,
                             columns.stop - columns.start)
    target += (down * h.length + rows.start) * h.pitch + across * w.length + columns.start
    for channel in range(s.channels if m.lines else 0):
        m.source = element(image, channel * plane + y * w.window.size + x, s.storage)
        m.target = target + channel * s.plane_stride
        if w.step == 1:
            for_storage(s.storage, copy_rows, m, 1)
        else:
            for_storage(s.storage, copy_rows, m, 2)


cdef inline out_of_line stage_planes(const Source* s, const ConvBox* box, const void* image,
                                     real* target) noexcept nogil:
    """The height and the width at once. Against a row at a time, that gains 15 to 40% on depthwise layers."""
    cdef const AxisScheme* h = &s.axes[HEIGHT]
    cdef Py_ssize_t down, across, rows = (h.segments - 1) * h.length + staged_length(s.axes, box, HEIGHT)
    if reaches_padding(s, box, HEIGHT) or reaches_padding(s, box, WIDTH):
        clear_pixels(s, target, rows * h.pitch)
    for down in range(h.segments):
        for across in range(s.axes[WIDTH].segments):
            stage_segments(s, box, down, across, image, target)


cdef inline out_of_line stage_axis(const Source* s, const ConvBox* box, int a, const void* source, Py_ssize_t stride,
                                   real* target) noexcept nogil:
    """Stage along axis `a`, whose elements are `stride` apart in the array, and the axes after it."""
    cdef const AxisScheme* axis = &s.axes[a]
    cdef Py_ssize_t segment, i, at, pitch = axis.pitch * s.pixel, inner = s.all_channels if s.channels_last else 1
    cdef Py_ssize_t origin = origin_of(s.axes, box, a)
    cdef const void* part
    cdef int later
    if a == HEIGHT and source and has_long_rows(s, box):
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


cdef inline void stage(Source s, const ConvBox* box, real* staged) noexcept nogil:
    cdef Py_ssize_t pixels = source_pixels(&s)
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
    # Clearing the padding once gains up to 15% on the small planes of depthwise layers.
    if has_zero_padding(&plan.problem) and is_one_box(&plan.scheme, DEPTH):
        staging.cleared = size


cdef inline Source channels_of_x(const Problem* problem, const Plan* plan, const void* x, Py_ssize_t first,
                                 Py_ssize_t count) noexcept nogil:
    """To be staged as the plan says, which may be that of a problem with fewer channels."""
    return Source(axes=&plan.scheme.axes[0], array=x, storage=problem.storage, channels_last=problem.x_channels_last,
                  all_channels=problem.groups * problem.channels, first_channel=first, channels=count,
                  padding_mode=problem.padding_mode, pixel=plan.staging.pixel, plane_stride=plan.staging.plane_stride,
                  is_clear=not plan.staging.needs_zeros)


cdef inline out_of_line stage_box(const Plan* plan, const void* x, ConvBox* box, char* scratch) noexcept nogil:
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
