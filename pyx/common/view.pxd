# Arrays of (planes, depth, height, width, channels), as pooling and gathers see them: boxes of them, and views.
from common.image cimport stored_size
from common.integers cimport Range
from common.loops cimport Loop, add_loop
from common.storage cimport Storage
from common.vector cimport lane_int

cdef enum:  # as in ndnn._cpu.boxes
    PLANES
    DEPTH
    HEIGHT
    WIDTH
    CHANNELS
    DIMS

cdef enum:
    AXES = 3  # the dimensions between the planes and the channels: axis `a` is dimension `a + 1`

cdef struct Box:
    Py_ssize_t[DIMS] start, shape

cdef struct Grid:  # how an array is cut into boxes
    Py_ssize_t[DIMS] shape  # of the array
    Py_ssize_t[DIMS] box  # the shape of a box; the last one along a dimension may be shorter
    Py_ssize_t[DIMS] counts  # of boxes along each dimension

cdef struct Buffer:  # in a user's memory or in scratch
    char* values
    lane_int* indices  # for maxima in scratch, the place of each in its window; or NULL
    Storage storage

cdef struct View:
    Buffer data
    Py_ssize_t[DIMS] shape, strides  # in elements; the stride of the channels is 1


cdef inline Py_ssize_t count_of(Range each) noexcept nogil:
    return each.stop - each.start


cdef inline Py_ssize_t size_of(const Py_ssize_t* shape) noexcept nogil:
    return shape[PLANES] * shape[DEPTH] * shape[HEIGHT] * shape[WIDTH] * shape[CHANNELS]


cdef inline Range range_of(const Box* box, Py_ssize_t dim) noexcept nogil:
    return Range(box.start[dim], box.start[dim] + box.shape[dim])


cdef inline void set_range(Box* box, Py_ssize_t dim, Range part) noexcept nogil:
    box.start[dim] = part.start
    box.shape[dim] = count_of(part)


cdef inline Box find_box(const Grid* grid, Py_ssize_t index, int slowest) noexcept nogil:
    """Boxes are numbered in the order of memory, except that the dimension `slowest` changes last of all."""
    cdef Box box
    cdef int dim
    for dim in reversed(range(DIMS)):
        box.start[dim] = 0
        if dim != slowest and grid.counts[dim] > 1:
            box.start[dim] = index % grid.counts[dim] * grid.box[dim]
            index //= grid.counts[dim]
    box.start[slowest] = index * grid.box[slowest]
    for dim in range(DIMS):
        box.shape[dim] = min(grid.box[dim], grid.shape[dim] - box.start[dim])
    return box


cdef inline Buffer plain_buffer(const void* values, Storage storage) noexcept nogil:
    return Buffer(values=<char*>values, indices=NULL, storage=storage)


cdef inline Buffer shifted(Buffer buffer, Py_ssize_t elements) noexcept nogil:
    buffer.values += elements * stored_size(buffer.storage)
    if buffer.indices:
        buffer.indices += elements
    return buffer


cdef inline View dense_view(Buffer data, const Py_ssize_t* shape) noexcept nogil:
    cdef View view
    cdef Py_ssize_t dim, stride = 1
    view.data = data
    for dim in reversed(range(DIMS)):
        view.shape[dim] = shape[dim]
        view.strides[dim] = stride
        stride *= shape[dim]
    return view


cdef inline Py_ssize_t offset_of(const Box* box, const View* view) noexcept nogil:
    cdef Py_ssize_t dim, offset = 0
    for dim in range(DIMS):
        offset += box.start[dim] * view.strides[dim]
    return offset


cdef inline View box_view(Buffer array, const Py_ssize_t* shape, const Box* box) noexcept nogil:
    """One box of a dense array."""
    cdef View view = dense_view(array, shape)
    cdef int dim
    view.data = shifted(array, offset_of(box, &view))
    for dim in range(DIMS):
        view.shape[dim] = box.shape[dim]
    return view


cdef inline int add_loops(Loop* nest, int depth, const View* source, const View* target, int start,
                          int stop) noexcept nogil:
    """Put loops over a range of the target's dimensions around a nest, and give its new depth."""
    cdef int dim
    for dim in reversed(range(start, stop)):
        depth = add_loop(nest, depth,
                         Loop(count=target.shape[dim], source=source.strides[dim], target=target.strides[dim]))
    return depth


cdef inline int find_loops(Loop* nest, const View* source, const View* target, int start, int stop) noexcept nogil:
    """The fewest loops over a range of dimensions, and their number. The innermost is contiguous in both views.

    `nest` has room for DIMS loops. Those that are not needed have a count of 1.
    """
    cdef int level
    for level in range(DIMS):
        nest[level] = Loop(count=1, source=1, target=1)
    return add_loops(nest, 1, source, target, start, stop)
