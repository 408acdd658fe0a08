# Passes over a tile: each reduces one axis, merges partial results, or transposes.
from common.storage cimport NATIVE, NPY_HALF, Storage, is_float16, load, store
from common.vector cimport LANES, out_of_line, transpose, vec
from pool.fold cimport ALTERNATE, BESIDE, Loop, Walk, fold_runs
from pool.taps cimport ARGMAX, INDEX_ZERO, MAX, Buffer, Fold, Reduction, shifted
from pool.windows cimport Axis, Range, Run, Windows

cdef enum:
    DIMS = 5  # planes, depth, height, width, channels
    LONG_ROW = 64 * LANES  # worth a call of its own

cdef struct View:
    Buffer data
    Py_ssize_t[DIMS] shape, stride


cdef inline View dense_view(Buffer data, const Py_ssize_t* shape) noexcept nogil:
    cdef View view
    cdef Py_ssize_t dim, stride = 1
    view.data = data
    for dim in reversed(range(DIMS)):
        view.shape[dim] = shape[dim]
        view.stride[dim] = stride
        stride *= shape[dim]
    return view


cdef inline void crop(View* view, int dim, Range part) noexcept nogil:
    view.data = shifted(view.data, part.start * view.stride[dim])
    view.shape[dim] = part.stop - part.start


cdef inline int find_loops(const View* source, const View* target, int start, int stop, int skip,
                           Loop* loops) noexcept nogil:
    """The fewest loops that cover a range of dimensions but one, innermost first. The first is contiguous."""
    cdef int dim, last = 0
    for dim in range(DIMS):
        loops[dim] = Loop(1, 1, 1)
    for dim in reversed(range(start, stop)):
        if dim == skip or target.shape[dim] == 1:
            continue
        if (source.stride[dim] == loops[last].count * loops[last].source
                and target.stride[dim] == loops[last].count * loops[last].target):
            loops[last].count *= target.shape[dim]
        else:
            last += 1
            loops[last] = Loop(target.shape[dim], source.stride[dim], target.stride[dim])
    return last + 1


cdef inline Py_ssize_t longest_run(const Windows* windows) noexcept nogil:
    cdef Py_ssize_t i, longest = 0
    for i in range(1, windows.count):
        if windows.runs[i].repeats > windows.runs[longest].repeats:
            longest = i
    return longest


cdef inline bint fold_flat(Fold fold, Run run, Py_ssize_t outputs, Reduction how) noexcept nogil:
    """Reduce a run as one long row, if its windows follow each other in memory."""
    cdef Py_ssize_t row_length = outputs * fold.width, stride = run.advance
    if not (run.taps and fold.source_step == fold.target_step == fold.width):
        return False
    if not (stride == 1 or stride == 2 and fold.width == 1 and fold.tap_step <= 1):
        return False
    fold.width *= run.repeats
    if fold.target_row == row_length and fold.source_row == stride * row_length and 2 * run.repeats > outputs:
        # Run on through all rows. This spoils the outputs of the other runs, which come later.
        fold.width += (fold.rows - 1) * row_length
        fold.rows = 1
    if stride == 2 and fold.width < LANES:
        return False
    run.repeats = 1
    fold_runs(&fold, &run, 1, ALTERNATE if stride == 2 else BESIDE, how)
    return True


cdef inline void fold_rows(const Fold* fold, const Windows* windows, Py_ssize_t outputs, Walk walk,
                           Reduction how) noexcept nogil:
    cdef Py_ssize_t main = longest_run(windows)
    if walk == BESIDE and fold_flat(fold[0], windows.runs[main], outputs, how):
        if main:
            fold_runs(fold, windows.runs, main, walk, how)
        if main + 1 < windows.count:
            fold_runs(fold, windows.runs + main + 1, windows.count - main - 1, walk, how)
    else:
        fold_runs(fold, windows.runs, windows.count, walk, how)


cdef inline out_of_line fold_view(Fold fold, const View* source, const View* target, int dim, const Windows* windows, Walk walk,
                    Reduction how) noexcept nogil:
    """Reduce along one dimension. `fold` says how to treat taps, and the rest of it is filled in here."""
    cdef Loop[DIMS + 1] loops
    cdef Loop* outer = &loops[2]
    cdef Py_ssize_t i, j, k
    cdef int count = find_loops(source, target, 0, DIMS, dim, loops)
    fold.width = loops[0].count
    fold.source_step = source.stride[dim]
    fold.target_step = target.stride[dim]
    fold.rows = loops[1].count
    fold.source_row = loops[1].source
    fold.target_row = loops[1].target
    if count < DIMS and fold.width >= LANES and source.shape[dim] * fold.width >= LONG_ROW:
        fold.rows = 1  # keeps to the order of memory
        outer = &loops[1]
    for i in range(outer[2].count):
        for j in range(outer[1].count):
            for k in range(outer[0].count):
                fold.source = shifted(source.data, i * outer[2].source + j * outer[1].source + k * outer[0].source)
                fold.target = shifted(target.data, i * outer[2].target + j * outer[1].target + k * outer[0].target)
                fold_rows(&fold, windows, target.shape[dim], walk, how)


cdef inline Fold plain_fold(Py_ssize_t tap_step) noexcept nogil:
    cdef Fold fold
    fold.tap_step = tap_step
    fold.lines = fold.weight = fold.line_divisor = 1
    fold.line_step = fold.first_index = fold.index_step = fold.line_index_step = 0
    return fold


cdef inline Fold axis_fold(const View* source, int dim, const Windows* windows) noexcept nogil:
    cdef const Axis* axis = windows.axis
    cdef Py_ssize_t dilation = axis.dilation if axis.taps > 1 else 0
    cdef Fold fold = plain_fold(dilation * source.stride[dim])
    fold.index_step = dilation * axis.pitch
    fold.first_index = windows.first_tap * dilation * axis.pitch + (0 if source.data.indices else INDEX_ZERO)
    fold.weight = axis.weight
    return fold


cdef inline void pool_axis(const View* source, const View* target, int dim, const Windows* windows, Walk walk,
                           Reduction how) noexcept nogil:
    fold_view(axis_fold(source, dim, windows), source, target, dim, windows, walk, how)


cdef inline out_of_line pool_two_axes(const View* source, const View* target, int dim, const Windows* windows,
                        Reduction how) noexcept nogil:
    """Reduce `dim` and the next dimension at once. The taps of the first become the lines of the second."""
    cdef Fold lines = axis_fold(source, dim, &windows[0]), fold = axis_fold(source, dim + 1, &windows[1])
    cdef View part = source[0], result = target[0]
    cdef Run run
    fold.line_step, fold.line_index_step = lines.tap_step, lines.index_step
    fold.first_index += windows.first_tap * lines.index_step
    fold.weight *= lines.weight
    for run in windows.runs[:windows.count]:
        fold.lines, fold.line_divisor = run.taps, run.divisor
        part.data = shifted(source.data, run.first * source.stride[dim])
        result.data = shifted(target.data, run.output * target.stride[dim])
        part.shape[dim] = result.shape[dim] = run.repeats
        part.stride[dim] = run.advance * source.stride[dim]
        fold_view(fold, &part, &result, dim + 1, &windows[1], BESIDE, how)


cdef inline out_of_line merge(const View* source, Py_ssize_t parts, Py_ssize_t spacing, const View* target,
                Reduction how) noexcept nogil:
    """Combine partial results that lie `spacing` apart. One part is a copy."""
    cdef Run run = Run(0, target.shape[0], 0, 1, parts, 1)
    cdef Windows windows = Windows(NULL, 0, &run, 1, Range(0, 0))
    if how == ARGMAX and not (source.data.indices and target.data.indices):
        how = MAX
    fold_view(plain_fold(spacing), source, target, 0, &windows, BESIDE, how)


cdef struct Matrix:
    Buffer data
    Py_ssize_t rows, columns
    Py_ssize_t pitch  # 0 if the view has no such form


cdef inline Matrix as_matrix(const View* view, int dim) noexcept nogil:
    """`view` with a row for each place in the dimensions before `dim`."""
    cdef Loop[DIMS] rows, columns
    cdef int row_loops = find_loops(view, view, 0, dim, -1, rows)
    cdef bint regular = find_loops(view, view, dim, DIMS, -1, columns) == 1 and (
        row_loops == 1 or row_loops == 2 and rows[0].count == 1)
    return Matrix(view.data, rows[row_loops - 1].count, columns[0].count, rows[row_loops - 1].source if regular else 0)


cdef inline void transpose_blocks(Matrix source, Matrix target, Py_ssize_t height, Py_ssize_t width, Storage source_half,
                                  Storage target_half) noexcept nogil:
    cdef vec[LANES] block
    cdef Py_ssize_t i, row, left, top = 0
    while top < source.rows:
        top = min(top, source.rows - height)
        left = 0
        while left < source.columns:
            left = min(left, source.columns - width)
            for i in range(LANES):
                row = top + min(i, height - 1)
                block[i] = load(source.data.values, row * source.pitch + left, width, source_half)
            transpose(block)
            for i in range(width):
                store(target.data.values, (left + i) * target.pitch + top, block[i], height, target_half)
            left += LANES
        top += LANES


cdef inline out_of_line transpose_matrix(Matrix source, Matrix target) noexcept nogil:
    if source.rows < LANES or source.columns < LANES:
        transpose_blocks(source, target, min(source.rows, LANES), min(source.columns, LANES), source.data.storage,
                         target.data.storage)
    elif is_float16(source.data.storage):
        transpose_blocks(source, target, LANES, LANES, NPY_HALF, NATIVE)
    elif is_float16(target.data.storage):
        transpose_blocks(source, target, LANES, LANES, NATIVE, NPY_HALF)
    else:
        transpose_blocks(source, target, LANES, LANES, NATIVE, NATIVE)
    if source.data.indices:
        source.data = Buffer(<char*>source.data.indices, NULL, NATIVE)
        target.data = Buffer(<char*>target.data.indices, NULL, NATIVE)
        transpose_matrix(source, target)


cdef struct Spare:  # two buffers that passes write in turn
    Buffer free, taken


cdef inline View next_view(Spare* spare, const Py_ssize_t* shape, bint indexed) noexcept nogil:
    spare.free, spare.taken = spare.taken, spare.free
    cdef View view = dense_view(spare.taken, shape)
    if not indexed:
        view.data.indices = NULL
    return view


cdef inline View rows_to_lanes(View source, int dim, Spare* spare, Reduction how) noexcept nogil:
    """Move the dimensions before `dim` behind the channels, so that every later axis has wide vectors."""
    cdef bint indexed = source.data.indices != NULL
    cdef Matrix matrix = as_matrix(&source, dim)
    cdef View view
    if not matrix.pitch:
        view = next_view(spare, source.shape, indexed)
        merge(&source, 1, 0, &view, how)
        matrix = as_matrix(&view, dim)
    source.shape[DIMS - 1] *= matrix.rows
    while dim:
        dim -= 1
        source.shape[dim] = 1
    view = next_view(spare, source.shape, indexed)
    transpose_matrix(matrix, Matrix(view.data, matrix.columns, matrix.rows, matrix.rows))
    return view


cdef inline out_of_line lanes_to_rows(Buffer source, const View* target, int dim, Spare* spare, Reduction how) noexcept nogil:
    cdef Matrix matrix = as_matrix(target, dim)
    cdef View view
    if not matrix.pitch:
        view = next_view(spare, target.shape, True)
        lanes_to_rows(source, &view, dim, spare, how)
        merge(&view, 1, 0, target, how)
    elif matrix.columns == 1:
        view = dense_view(source, target.shape)
        merge(&view, 1, 0, target, how)
    else:
        transpose_matrix(Matrix(source, matrix.columns, matrix.rows, matrix.rows), matrix)
