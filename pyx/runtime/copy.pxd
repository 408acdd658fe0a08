# A copy between two arrays of one shape and any strides.
#
# The arrays are cut into boxes that fit the nearest cache, and have long runs in both. So a box can take its axes in
# whatever order suits the inner loops.
# It assumes that the arrays do not overlap, and that elements have 1, 2, 4 or 8 bytes.
from libc.string cimport memset

from common.integers cimport ceil_div, even_part
from common.loops cimport Loop, Offsets, add_loop, start_nest, step_nest
from common.regions cimport Regions, regions_at, take_region
from common.tasks cimport TaskRunner, Worker
from runtime.copy_loops cimport (CACHE_LINE, VECTOR, Ahead, copy_cells, copy_few_channels, copy_lines, copy_rows,
                                 copy_squares, fetch_pixels, has_vectors)
from runtime.span cimport Extent

cdef enum:
    MOST_AXES = 64  # NumPy's
    BOX_BYTES = 16384
    BOX_CYCLES = BOX_BYTES // 8  # to copy one
    FAR_BOXES = 512  # the source and the target then fill half of a shared cache
    SOURCE_RUN = 256  # bytes that a box takes in the source's order, before it grows in the target's
    LONG_SIDE = 32  # elements; a transposition's side takes in further axes until it has as many
    LONGEST_SIDE = 1024  # elements; the other side then has a vector at most
    CROWDING_PITCH = 1024  # bytes; rows that lie a multiple apart fall in too few sets of the cache
    CROWDED_ROWS = 4  # that a set is sure to keep
    SHORT_LINE = 12  # elements; a line of fewer single ones does not repay its loop

cdef struct Copy:
    const char* source
    char* target
    int size, rank
    bint is_far  # whether it comes from memory; a box has more rows than a core can fetch by itself
    Loop[MOST_AXES] axes  # in the target's order, innermost first
    Py_ssize_t[MOST_AXES] box

cdef struct Side:  # axes of a box that make one contiguous run, of the source or of the target
    Py_ssize_t count
    Py_ssize_t* offsets  # of each of its elements, in the other array

cdef struct Rows:  # a dense copy of a matrix
    char* data
    Py_ssize_t* offsets  # of each row

cdef enum Method:
    LINES
    CELLS
    SQUARES
    TO_PLANES
    FROM_PLANES

cdef struct Inner:  # the inner loops of a box
    Method method
    Ahead ahead
    Loop line, lines  # the second runs along the channels, for planes
    Side in_source, in_target  # for squares; the second is also a cell
    Rows read, written  # for squares whose rows are crowded


cdef inline void take_buffers(Inner* inner, Regions* regions) noexcept nogil:
    cdef Py_ssize_t table_bytes = LONGEST_SIDE * sizeof(Py_ssize_t)
    inner.in_source.offsets = <Py_ssize_t*>take_region(regions, table_bytes)
    inner.in_target.offsets = <Py_ssize_t*>take_region(regions, table_bytes)
    inner.read.offsets = <Py_ssize_t*>take_region(regions, table_bytes)
    inner.read.data = <char*>take_region(regions, BOX_BYTES)
    inner.written.offsets = <Py_ssize_t*>take_region(regions, table_bytes)
    inner.written.data = <char*>take_region(regions, BOX_BYTES)


cdef inline Py_ssize_t distance(Py_ssize_t step) noexcept nogil:
    return max(step, -step)


cdef inline void reverse(Copy* copy, Loop* axis) noexcept nogil:
    copy.source += (axis.count - 1) * axis.source
    copy.target += (axis.count - 1) * axis.target
    axis.source, axis.target = -axis.source, -axis.target


cdef inline void add_axis(Copy* copy, Loop axis) noexcept nogil:
    cdef int at = copy.rank
    if axis.count == 1:
        return
    if axis.target < 0:
        reverse(copy, &axis)
    while at and copy.axes[at - 1].target > axis.target:
        copy.axes[at] = copy.axes[at - 1]
        at -= 1
    copy.axes[at] = axis
    copy.rank += 1


cdef inline void join_axes(Copy* copy) noexcept nogil:
    """Leave as few as the strides allow, and at least one."""
    cdef int at, rank = 0
    for at in range(copy.rank):
        rank = add_loop(copy.axes, rank, copy.axes[at])
    if rank == 0:
        copy.axes[0] = Loop(count=1, source=0, target=0)
        rank = 1
    copy.rank = rank


cdef inline void ease_transposition(Copy* copy) noexcept nogil:
    """Take a short pixel, such as RGBA, as one element, and read the source's rows forwards."""
    cdef Py_ssize_t at, pixel = copy.axes[0].count * copy.size
    if copy.rank > 1 and copy.axes[0].source == copy.axes[0].target == copy.size and pixel in (2, 4, 8):
        copy.size, copy.rank = pixel, copy.rank - 1
        for at in range(copy.rank):
            copy.axes[at] = copy.axes[at + 1]
    for at in range(1, copy.rank):
        if copy.axes[at].source == -copy.size:
            reverse(copy, &copy.axes[at])


cdef inline Py_ssize_t cut_into_boxes(Copy* copy) noexcept nogil:
    """Choose the box, and tell how many there are."""
    cdef Py_ssize_t others, most, boxes = 1, taken = copy.size
    cdef int at, nearest
    for at in range(copy.rank):
        copy.box[at] = 1
    while 2 * taken <= SOURCE_RUN:
        nearest = -1
        for at in range(copy.rank):
            if copy.box[at] == 1 < copy.axes[at].count and (
                    nearest < 0 or distance(copy.axes[at].source) < distance(copy.axes[nearest].source)):
                nearest = at
        if nearest < 0:
            break
        copy.box[nearest] = min(copy.axes[nearest].count, SOURCE_RUN // taken)
        taken *= copy.box[nearest]
    for at in range(copy.rank):
        others = taken // copy.box[at]
        most = BOX_BYTES // others
        if copy.axes[at].count <= most:
            copy.box[at] = copy.axes[at].count
        elif most >= VECTOR:
            copy.box[at] = even_part(copy.axes[at].count, most - most % VECTOR, VECTOR)
        else:
            copy.box[at] = most
        taken = others * copy.box[at]
        boxes *= ceil_div(copy.axes[at].count, copy.box[at])
    copy.is_far = boxes >= FAR_BOXES
    return boxes


cdef inline Loop take(Loop* axis) noexcept nogil:
    """Leave no more of an axis to the outer loops."""
    cdef Loop taken = axis[0]
    axis.count = 1
    return taken


cdef inline Loop* longest(Loop* axes, int rank) noexcept nogil:
    cdef int at, best = 0
    for at in range(1, rank):
        if axes[at].count > axes[best].count:
            best = at
    return &axes[best]


cdef inline Loop* with_step(Loop* axes, int rank, Py_ssize_t step, bint in_source) noexcept nogil:
    cdef int at
    for at in range(rank):
        if axes[at].count > 1 and step == (axes[at].source if in_source else axes[at].target):
            return &axes[at]
    return NULL


cdef inline bint extend(Side* side, Loop* axes, int rank, bint in_source, int size) noexcept nogil:
    """Take in the axis that continues a short side, if there is one."""
    cdef Loop* found = with_step(axes, rank, side.count * size, in_source)
    cdef Py_ssize_t i, step
    if not found or side.count >= LONG_SIDE or side.count * found.count > LONGEST_SIDE:
        return False
    step = found.target if in_source else found.source
    if side.count == 1:
        for i in range(found.count):
            side.offsets[i] = i * step
    else:
        for i in range(side.count, side.count * found.count):
            side.offsets[i] = side.offsets[i - side.count] + step
    side.count *= take(found).count
    return True


cdef inline bint find_squares(Inner* inner, Loop* axes, int rank, int size) noexcept nogil:
    cdef Loop[MOST_AXES] rest
    cdef int at
    for at in range(rank):
        rest[at] = axes[at]
    inner.in_source.count = inner.in_target.count = 1
    while True:  # the shorter side has the first pick
        if inner.in_source.count < inner.in_target.count and extend(&inner.in_source, rest, rank, True, size):
            continue
        if not (extend(&inner.in_target, rest, rank, False, size) or extend(&inner.in_source, rest, rank, True, size)):
            break
    if min(inner.in_source.count, inner.in_target.count) * size < VECTOR:
        return False
    for at in range(rank):
        axes[at] = rest[at]
    return True


cdef inline bint are_interleaved(const Loop* channels, const Loop* pixels, Py_ssize_t step, int size) noexcept nogil:
    return step == channels.count * size < VECTOR and pixels.count * size >= 2 * VECTOR


cdef inline void choose_inner(Inner* inner, Loop* axes, int rank, int size) noexcept nogil:
    """It takes the axes that it covers out of `axes`."""
    cdef Loop* read = with_step(axes, rank, size, True)
    cdef Loop* written = &axes[0]
    if read != NULL and read != written and written.target == size and written.source != 0:
        if are_interleaved(read, written, written.source, size):
            inner.method, inner.line, inner.lines = TO_PLANES, take(written), take(read)
            return
        if are_interleaved(written, read, read.target, size):
            inner.method, inner.line, inner.lines = FROM_PLANES, take(read), take(written)
            return
        if find_squares(inner, axes, rank, size):
            inner.method = SQUARES
            return
    inner.method = LINES
    if (1 < written.count < SHORT_LINE and written.target == size and not has_vectors(written[0], size)
            and distance(longest(axes, rank).source) > CACHE_LINE and written != longest(axes, rank)):
        inner.method, inner.in_target.count = CELLS, 1
        while (written < axes + rank and written.count < SHORT_LINE
               and extend(&inner.in_target, written, 1, False, size)):
            written += 1
        inner.line = take(written if written < axes + rank else axes)
        inner.lines = take(longest(axes, rank))
        return
    inner.line = take(written if written.count >= SHORT_LINE or has_vectors(written[0], size) else longest(axes, rank))
    inner.lines = take(&axes[1] if rank > 1 and axes[1].count >= SHORT_LINE else longest(axes, rank))


cdef inline bint is_crowded(const Side* side) noexcept nogil:
    return side.offsets[1] % CROWDING_PITCH == 0


cdef inline void transpose_box(Inner* inner, const char* source, char* target, int size) noexcept nogil:
    """Rows that would evict each other from the cache, between one square and the next, go through a buffer."""
    cdef Py_ssize_t* source_rows = inner.in_target.offsets
    cdef Py_ssize_t* target_rows = inner.in_source.offsets
    cdef Py_ssize_t row, height = inner.in_target.count, width = inner.in_source.count
    cdef Ahead ahead = inner.ahead
    cdef bint buffers_target = VECTOR // size > CROWDED_ROWS and is_crowded(&inner.in_source)
    if height > CROWDED_ROWS and is_crowded(&inner.in_target):
        for row in range(height):
            inner.read.offsets[row] = row * width * size
        copy_rows(source, source_rows, inner.read.data, inner.read.offsets, height, width * size,
                  Ahead(source=ahead.source, target=0))
        ahead.source = 0
        source = inner.read.data
        source_rows = inner.read.offsets
    if buffers_target:
        for row in range(width):
            inner.written.offsets[row] = row * height * size
        target_rows, ahead.target = inner.written.offsets, 0
    copy_squares(source, inner.written.data if buffers_target else target, source_rows, height, target_rows, width,
                 ahead, size)
    if buffers_target:
        copy_rows(inner.written.data, inner.written.offsets, target, inner.in_source.offsets, width, height * size,
                  Ahead(source=0, target=inner.ahead.target))


cdef inline void run_inner(Inner* inner, const char* source, char* target, int size) noexcept nogil:
    if inner.method == LINES:
        fetch_pixels(source, target, inner.lines, inner.line.count * size, inner.ahead)
        copy_lines(source, target, inner.lines, inner.line, size)
    elif inner.method == SQUARES:
        transpose_box(inner, source, target, size)
    elif inner.method == CELLS:
        copy_cells(source, target, inner.lines, inner.line, inner.in_target.offsets, inner.in_target.count, size)
    elif inner.method == TO_PLANES:
        copy_few_channels(source, target, inner.line.count, inner.lines.target, inner.lines.count, True, size)
    else:
        copy_few_channels(source, target, inner.line.count, inner.lines.source, inner.lines.count, False, size)


cdef inline Offsets find_box(const Copy* copy, Py_ssize_t index, Loop* axes, Ahead* ahead) noexcept nogil:
    """Where a box starts. It also sets the box's axes, and for a far copy, the way to the next box."""
    cdef Offsets origin = Offsets(source=0, target=0)
    cdef Py_ssize_t boxes, start, to_next
    cdef bint next_differs = copy.is_far  # along this axis: true until one does not wrap around
    cdef int at
    ahead[0] = Ahead(source=0, target=0)
    for at in range(max(copy.rank, 1)):  # which tells the compiler that there is a first axis
        axes[at] = copy.axes[at]
        if copy.box[at] >= axes[at].count:
            continue
        boxes = ceil_div(axes[at].count, copy.box[at])
        start = index % boxes * copy.box[at]
        index //= boxes
        if next_differs:
            next_differs = start + copy.box[at] >= axes[at].count
            to_next = -start if next_differs else copy.box[at]
            ahead.source += to_next * axes[at].source
            ahead.target += to_next * axes[at].target
        axes[at].count = min(copy.box[at], axes[at].count - start)
        origin.source += start * axes[at].source
        origin.target += start * axes[at].target
    return origin


cdef inline void copy_box(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const Copy* copy = <const Copy*>context
    cdef Regions regions = regions_at(worker.scratch)
    cdef Loop[MOST_AXES] axes
    cdef Py_ssize_t[MOST_AXES] counters
    cdef Inner inner
    memset(&inner, 0, sizeof(inner))  # each method sets only the fields that it uses
    cdef Offsets origin = find_box(copy, index, axes, &inner.ahead)
    cdef Offsets at = start_nest(counters, copy.rank)
    cdef const char* source
    cdef char* target
    take_buffers(&inner, &regions)
    choose_inner(&inner, axes, copy.rank, copy.size)
    while True:
        source = copy.source + origin.source + at.source
        target = copy.target + origin.target + at.target
        if copy.size == 1:
            run_inner(&inner, source, target, 1)
        elif copy.size == 2:
            run_inner(&inner, source, target, 2)
        elif copy.size == 4:
            run_inner(&inner, source, target, 4)
        else:
            run_inner(&inner, source, target, 8)
        if not step_nest(axes, counters, copy.rank, &at):
            return


cdef inline int run_copy(TaskRunner run_tasks, Extent source, Extent target, Py_ssize_t threaded_cycles) except -1:
    """Copy an array that is not empty. `threaded_cycles` is the least work that repays a second thread."""
    cdef Copy copy
    cdef Py_ssize_t axis, boxes
    copy.source = <const char*>source.data
    copy.target = <char*>target.data
    copy.size = source.itemsize
    copy.rank = 0
    for axis in reversed(range(source.rank)):
        add_axis(&copy, Loop(count=source.shape[axis], source=source.strides[axis], target=target.strides[axis]))
    join_axes(&copy)
    ease_transposition(&copy)
    boxes = cut_into_boxes(&copy)

    cdef Regions regions = regions_at(NULL)
    cdef Inner unused
    take_buffers(&unused, &regions)
    return run_tasks(copy_box, &copy, boxes, regions.scratch, boxes * BOX_CYCLES > threaded_cycles)
