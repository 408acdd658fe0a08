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
from runtime.copy_loops cimport (CACHE_LINE, VECTOR, Ahead, copy_cells, copy_few_channels, copy_lines, copy_squares,
                                 fetch_pixels, gather_rows, has_vectors)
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
    # Whether the source is too large for the caches. A box has more rows than a core can fetch by itself, so each then
    # fetches the next. That is 1.7 times as fast for transposing 32x64x56x56.
    bint is_far
    Loop[MOST_AXES] axes  # in the target's order, innermost first
    Py_ssize_t[MOST_AXES] box

cdef struct Side:  # axes of a box that make one contiguous run, of the source or of the target
    Py_ssize_t count
    Py_ssize_t* offsets  # of each of its elements, in the other array

cdef struct RowBuffer:  # a dense copy of a matrix
    char* data
    Py_ssize_t* offsets  # of each row

cdef enum InnerLoop:
    LINES
    CELLS  # 1.3 to 3.7 times as fast as lines, for the phases of a strided filter
    SQUARES
    TO_PLANES  # this and the next are 4 times as fast as lines for a photo of bytes, and 1.7 times in float32
    FROM_PLANES

cdef struct Inner:  # the inner loops of a box
    InnerLoop method
    Ahead ahead
    Loop line, lines  # for planes, `line` runs along the pixels and `lines` along the channels
    Side in_source, in_target  # for squares. For cells, `in_target` is a cell
    RowBuffer read  # for squares whose source rows are crowded


cdef inline void take_buffers(Inner* inner, Regions* regions) noexcept nogil:
    cdef Py_ssize_t table_bytes = LONGEST_SIDE * sizeof(Py_ssize_t)
    inner.in_source.offsets = <Py_ssize_t*>take_region(regions, table_bytes)
    inner.in_target.offsets = <Py_ssize_t*>take_region(regions, table_bytes)
    inner.read.offsets = <Py_ssize_t*>take_region(regions, table_bytes)
    inner.read.data = <char*>take_region(regions, BOX_BYTES)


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
    """Take a short pixel, such as RGBA, as one element, and read the source's rows forwards.

    Rotating or flipping a photo of RGBA bytes is then 3 to 4 times as fast.
    """
    cdef Py_ssize_t at, pixel = copy.axes[0].count * copy.size
    if copy.rank > 1 and copy.axes[0].source == copy.axes[0].target == copy.size and pixel in (2, 4, 8):
        copy.size, copy.rank = pixel, copy.rank - 1
        for at in range(copy.rank):
            copy.axes[at] = copy.axes[at + 1]
    for at in range(1, copy.rank):
        if copy.axes[at].source == -copy.size:
            reverse(copy, &copy.axes[at])


cdef inline int nearest_in_source(const Copy* copy) noexcept nogil:
    """Of the axes that the box does not yet take, the one with the shortest step in the source; or -1."""
    cdef int at, nearest = -1
    for at in range(copy.rank):
        if copy.box[at] > 1 or copy.axes[at].count == 1:
            continue
        if nearest < 0 or distance(copy.axes[at].source) < distance(copy.axes[nearest].source):
            nearest = at
    return nearest


cdef inline Py_ssize_t cut_into_boxes(Copy* copy) noexcept nogil:
    """Choose the box, and tell how many there are."""
    cdef Py_ssize_t others, most, boxes = 1, taken = copy.size
    cdef int at, nearest
    for at in range(copy.rank):
        copy.box[at] = 1
    while 2 * taken <= SOURCE_RUN:
        nearest = nearest_in_source(copy)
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


cdef inline bint choose_transposition(Inner* inner, Loop* axes, int rank, int size) noexcept nogil:
    """False unless each array is contiguous along a different axis, and the box suits one of the loops for that."""
    cdef Loop* read = with_step(axes, rank, size, True)
    cdef Loop* written = &axes[0]
    if read == NULL or read == written or written.target != size or written.source == 0:
        return False
    if are_interleaved(read, written, written.source, size):
        inner.method = TO_PLANES
        inner.line = take(written)
        inner.lines = take(read)
        return True
    if are_interleaved(written, read, read.target, size):
        inner.method = FROM_PLANES
        inner.line = take(read)
        inner.lines = take(written)
        return True
    inner.method = SQUARES
    return find_squares(inner, axes, rank, size)


cdef inline bint choose_cells(Inner* inner, Loop* axes, int rank, int size) noexcept nogil:
    """False unless the target's lines are short, and a loop along the longest axis would leap through the source."""
    cdef Loop* along = longest(axes, rank)
    cdef int at = 0
    if not 1 < axes[0].count < SHORT_LINE or axes[0].target != size or has_vectors(axes[0], size):
        return False
    if along == &axes[0] or distance(along.source) <= CACHE_LINE:
        return False
    inner.method = CELLS
    inner.in_target.count = 1
    while at < rank and axes[at].count < SHORT_LINE and extend(&inner.in_target, &axes[at], 1, False, size):
        at += 1
    if at == rank:  # the cell is the whole box
        at = 0
    inner.line = take(&axes[at])
    inner.lines = take(longest(axes, rank))
    return True


cdef inline void choose_inner(Inner* inner, Loop* axes, int rank, int size) noexcept nogil:
    """Each axis that the inner loops cover is left in `axes` with a count of 1."""
    if choose_transposition(inner, axes, rank, size) or choose_cells(inner, axes, rank, size):
        return
    inner.method = LINES
    if axes[0].count >= SHORT_LINE or has_vectors(axes[0], size):
        inner.line = take(&axes[0])
    else:
        inner.line = take(longest(axes, rank))
    if rank > 1 and axes[1].count >= SHORT_LINE:
        inner.lines = take(&axes[1])
    else:
        inner.lines = take(longest(axes, rank))


cdef inline void transpose_box(Inner* inner, const char* source, char* target, int size) noexcept nogil:
    """Source rows that would evict each other from the cache, between one square and the next, go through a buffer.

    That is twice as fast for a matrix of 1024x1024, or for planes of 64x64.
    """
    cdef Py_ssize_t* source_rows = inner.in_target.offsets
    cdef Py_ssize_t row, height = inner.in_target.count, width = inner.in_source.count
    cdef Ahead ahead = inner.ahead
    if height > CROWDED_ROWS and source_rows[1] % CROWDING_PITCH == 0:
        gather_rows(source, source_rows, inner.read.data, height, width * size, ahead.source)
        for row in range(height):
            inner.read.offsets[row] = row * width * size
        ahead.source = 0
        source = inner.read.data
        source_rows = inner.read.offsets
    copy_squares(source, target, source_rows, height, inner.in_source.offsets, width, ahead, size)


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
