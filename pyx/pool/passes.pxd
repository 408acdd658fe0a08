# Passes over a box: each reduces one axis or two, merges partial results, or transposes.
#
# A pass joins the other dimensions into as few loops as their strides allow, and gives the innermost to a fold.
# It assumes that its source or its target is of the compute type when it transposes, and that they do not overlap.
from common.storage cimport NATIVE, Storage, for_storage, load, store
from common.vector cimport LANES, out_of_line, real, transpose, vec
from pool.fold cimport ALTERNATE, BESIDE, Loop, Walk
from pool.image cimport is_integer, narrow_row, widen_row
from pool.taps cimport ARGMAX, INDEX_ZERO, MAX, Buffer, Fold, Reduction, shifted
from pool.variants cimport fold_all
from pool.windows cimport Range, Series, Sweep, Windows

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
        loops[dim] = Loop(count=1, source=1, target=1)
    for dim in reversed(range(start, stop)):
        if dim == skip or target.shape[dim] == 1:
            continue
        if (source.stride[dim] == loops[last].count * loops[last].source
                and target.stride[dim] == loops[last].count * loops[last].target):
            loops[last].count *= target.shape[dim]
        else:
            last += 1
            loops[last] = Loop(count=target.shape[dim], source=source.stride[dim], target=target.stride[dim])
    return last + 1


cdef inline Py_ssize_t longest_series(const Windows* windows) noexcept nogil:
    cdef Py_ssize_t i, longest = 0
    for i in range(1, windows.count):
        if windows.all_series[i].repeats > windows.all_series[longest].repeats:
            longest = i
    return longest


cdef inline bint fold_flat(Fold fold, Series series, Py_ssize_t outputs, Reduction how) noexcept nogil:
    """Reduce a series as one long row, if its windows follow each other in memory."""
    cdef Py_ssize_t row_length = outputs * fold.width, stride = series.advance
    if not (series.taps and fold.source_step == fold.target_step == fold.width):
        return False
    if not (stride == 1 or stride == 2 and fold.width == 1 and fold.tap_step <= 1):
        return False
    fold.width *= series.repeats
    if fold.target_row == row_length and fold.source_row == stride * row_length and 2 * series.repeats > outputs:
        # Go on through all rows. This spoils the outputs of the other series, which come later.
        fold.width += (fold.rows - 1) * row_length
        fold.rows = 1
    if stride == 2 and fold.width < LANES:
        return False
    series.repeats = 1
    fold_all(&fold, &series, 1, ALTERNATE if stride == 2 else BESIDE, how)
    return True


cdef inline void fold_rows(const Fold* fold, const Windows* windows, Py_ssize_t outputs, Walk walk,
                           Reduction how) noexcept nogil:
    cdef Py_ssize_t main = longest_series(windows)
    if walk == BESIDE and fold_flat(fold[0], windows.all_series[main], outputs, how):
        if main:
            fold_all(fold, windows.all_series, main, walk, how)
        if main + 1 < windows.count:
            fold_all(fold, windows.all_series + main + 1, windows.count - main - 1, walk, how)
    else:
        fold_all(fold, windows.all_series, windows.count, walk, how)


cdef inline out_of_line fold_view(Fold fold, const View* source, const View* target, int dim, const Windows* windows,
                                  Walk walk, Reduction how) noexcept nogil:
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
    cdef const Sweep* sweep = windows.sweep
    cdef Py_ssize_t dilation = sweep.axis.dilation if sweep.most_taps > 1 else 0
    cdef Fold fold = plain_fold(dilation * source.stride[dim])
    fold.index_step = dilation * sweep.pitch
    fold.first_index = windows.first_tap * dilation * sweep.pitch + (0 if source.data.indices else INDEX_ZERO)
    fold.weight = sweep.weight
    return fold


cdef inline void pool_axis(const View* source, const View* target, int dim, const Windows* windows, Walk walk,
                           Reduction how) noexcept nogil:
    fold_view(axis_fold(source, dim, windows), source, target, dim, windows, walk, how)


cdef inline out_of_line pool_two_axes(const View* source, const View* target, int dim, const Windows* windows,
                                      Reduction how) noexcept nogil:
    """Reduce `dim` and the next dimension at once. The taps of the first become the lines of the second."""
    cdef Fold lines = axis_fold(source, dim, &windows[0]), fold = axis_fold(source, dim + 1, &windows[1])
    cdef View part = source[0], result = target[0]
    cdef Series series
    fold.line_step, fold.line_index_step = lines.tap_step, lines.index_step
    fold.first_index += windows.first_tap * lines.index_step
    fold.weight *= lines.weight
    for series in windows.all_series[:windows.count]:
        fold.lines, fold.line_divisor = series.taps, series.divisor
        part.data = shifted(source.data, series.first * source.stride[dim])
        result.data = shifted(target.data, series.output * target.stride[dim])
        part.shape[dim] = result.shape[dim] = series.repeats
        part.stride[dim] = series.advance * source.stride[dim]
        fold_view(fold, &part, &result, dim + 1, &windows[1], BESIDE, how)


cdef inline out_of_line merge(const View* source, Py_ssize_t parts, Py_ssize_t spacing, const View* target,
                              Reduction how) noexcept nogil:
    """Combine partial results that lie `spacing` apart. One part is a copy."""
    cdef Series series = Series(output=0, repeats=target.shape[0], first=0, advance=1, taps=parts, divisor=1)
    cdef Windows windows = Windows(sweep=NULL, first_tap=0, all_series=&series, count=1, reach=Range(0, 0))
    if how == ARGMAX and not (source.data.indices and target.data.indices):
        how = MAX
    fold_view(plain_fold(spacing), source, target, 0, &windows, BESIDE, how)


cdef inline out_of_line convert(const View* source, const View* target) noexcept nogil:
    """Copy integers to the compute type, or back."""
    cdef Loop[DIMS + 1] loops
    cdef Py_ssize_t[DIMS + 1] done = [0, 0, 0, 0, 0, 0]
    cdef Buffer reading = source.data, writing = target.data
    cdef int loop = 0, count = find_loops(source, target, 0, DIMS, -1, loops)
    while loop < count:
        if is_integer(reading.storage):
            widen_row(reading.values, <real*>writing.values, loops[0].count, reading.storage)
        elif is_integer(writing.storage):
            narrow_row(<const real*>reading.values, writing.values, loops[0].count, writing.storage)
        loop = 1
        while loop < count and done[loop] + 1 == loops[loop].count:
            reading = shifted(reading, -done[loop] * loops[loop].source)
            writing = shifted(writing, -done[loop] * loops[loop].target)
            done[loop] = 0
            loop += 1
        if loop < count:
            done[loop] += 1
            reading, writing = shifted(reading, loops[loop].source), shifted(writing, loops[loop].target)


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
    return Matrix(data=view.data, rows=rows[row_loops - 1].count, columns=columns[0].count,
                  pitch=rows[row_loops - 1].source if regular else 0)


cdef inline void transpose_squares(Matrix source, Matrix target, Py_ssize_t height, Py_ssize_t width,
                                   Storage source_storage, Storage target_storage) noexcept nogil:
    cdef vec[LANES] square
    cdef Py_ssize_t i, row, left, top = 0
    while top < source.rows:
        top = min(top, source.rows - height)
        left = 0
        while left < source.columns:
            left = min(left, source.columns - width)
            for i in range(LANES):
                row = top + min(i, height - 1)
                square[i] = load(source.data.values, row * source.pitch + left, width, source_storage)
            transpose(square)
            for i in range(width):
                store(target.data.values, (left + i) * target.pitch + top, square[i], height, target_storage)
            left += LANES
        top += LANES


cdef inline void transpose_from(Matrix source, Matrix target, Storage storage) noexcept nogil:
    transpose_squares(source, target, LANES, LANES, storage, NATIVE)


cdef inline void transpose_to(Matrix source, Matrix target, Storage storage) noexcept nogil:
    transpose_squares(source, target, LANES, LANES, NATIVE, storage)


cdef inline out_of_line transpose_matrix(Matrix source, Matrix target) noexcept nogil:
    if source.rows < LANES or source.columns < LANES:
        transpose_squares(source, target, min(source.rows, LANES), min(source.columns, LANES), source.data.storage,
                          target.data.storage)
    elif target.data.storage == NATIVE:
        for_storage(source.data.storage, transpose_from, source, target)
    else:
        for_storage(target.data.storage, transpose_to, source, target)
    if source.data.indices:
        source.data = Buffer(values=<char*>source.data.indices, indices=NULL, storage=NATIVE)
        target.data = Buffer(values=<char*>target.data.indices, indices=NULL, storage=NATIVE)
        transpose_matrix(source, target)


cdef struct Turns:  # two buffers that passes write in turn
    Buffer free, taken


cdef inline View next_view(Turns* turns, const Py_ssize_t* shape, bint indexed) noexcept nogil:
    turns.free, turns.taken = turns.taken, turns.free
    cdef View view = dense_view(turns.taken, shape)
    if not indexed:
        view.data.indices = NULL
    return view


cdef inline View rows_to_lanes(View source, int dim, Turns* turns, Reduction how) noexcept nogil:
    """Move the dimensions before `dim` behind the channels, so that every later axis has wide vectors."""
    cdef bint indexed = source.data.indices != NULL
    cdef Matrix matrix = as_matrix(&source, dim)
    cdef View view
    if not matrix.pitch:
        view = next_view(turns, source.shape, indexed)
        merge(&source, 1, 0, &view, how)
        matrix = as_matrix(&view, dim)
    source.shape[DIMS - 1] *= matrix.rows
    while dim:
        dim -= 1
        source.shape[dim] = 1
    view = next_view(turns, source.shape, indexed)
    transpose_matrix(matrix, Matrix(data=view.data, rows=matrix.columns, columns=matrix.rows, pitch=matrix.rows))
    return view


cdef inline out_of_line lanes_to_rows(Buffer source, const View* target, int dim, Turns* turns,
                                      Reduction how) noexcept nogil:
    cdef Matrix matrix = as_matrix(target, dim)
    cdef View view
    if not matrix.pitch:
        view = next_view(turns, target.shape, True)
        lanes_to_rows(source, &view, dim, turns, how)
        merge(&view, 1, 0, target, how)
    elif matrix.columns == 1:
        view = dense_view(source, target.shape)
        merge(&view, 1, 0, target, how)
    else:
        transpose_matrix(Matrix(data=source, rows=matrix.columns, columns=matrix.rows, pitch=matrix.rows), matrix)
