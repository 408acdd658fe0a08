# Passes over a box: each reduces one axis or two, merges partial results, or transposes.
#
# A pass joins the other dimensions into as few loops as their strides allow, and gives the innermost to a fold.
# It assumes that its source and its target do not overlap.
from common.image cimport is_integer, narrow_row, widen_row
from common.integers cimport Range
from common.loops cimport Loop, Offsets, start_nest, step_nest
from common.move cimport Move, move_in, move_out_plain, plain_move
from common.storage cimport NATIVE
from common.vector cimport LANES, out_of_line, real
from common.view cimport CHANNELS, DIMS, PLANES, Buffer, View, add_loops, dense_view, find_loops, shifted
from pool.fold cimport ALTERNATE, BESIDE, Walk
from pool.taps cimport ARGMAX, INDEX_ZERO, MAX, Fold, Reduction
from pool.variants cimport fold_all
from pool.windows cimport Series, Sweep, Windows


cdef inline Py_ssize_t longest_series(const Windows* windows) noexcept nogil:
    cdef Py_ssize_t i, longest = 0
    for i in range(1, windows.count):
        if windows.all_series[i].repeats > windows.all_series[longest].repeats:
            longest = i
    return longest


cdef inline bint fold_flat(Fold fold, Series series, Py_ssize_t outputs, Reduction how) noexcept nogil:
    """Reduce a series as one long row, if its windows follow each other in memory. False if they do not.

    It is 1.4 times as fast for 3x3 windows with channels first, at a stride of 1 or 2.
    """
    cdef Py_ssize_t row_length = outputs * fold.width, stride = series.advance
    if not (series.taps and fold.source_step == fold.target_step == fold.width):
        return False
    cdef bint alternates = stride == 2 and fold.width == 1 and fold.tap_step <= 1
    if not (stride == 1 or alternates):
        return False
    fold.width *= series.repeats
    if fold.target_row == row_length and fold.source_row == stride * row_length and 2 * series.repeats > outputs:
        # Go on through all rows, which is 1.14 times as fast for planes of 35x35. It spoils the outputs of the other
        # series, which come later.
        fold.width += (fold.rows - 1) * row_length
        fold.rows = 1
    if alternates and fold.width < LANES:
        return False
    series.repeats = 1
    fold_all(&fold, &series, 1, ALTERNATE if alternates else BESIDE, how)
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
    cdef Loop[DIMS] loops
    cdef Py_ssize_t[DIMS] counters
    cdef int depth = find_loops(loops, source, target, dim + 1, DIMS)
    depth = add_loops(loops, depth, source, target, 0, dim)
    cdef int outer_depth = depth - 2  # a fold makes the two inner loops itself
    fold.width = loops[0].count
    fold.source_step = source.strides[dim]
    fold.target_step = target.strides[dim]
    fold.rows = loops[1].count
    fold.source_row = loops[1].source
    fold.target_row = loops[1].target
    cdef Offsets at = start_nest(counters, outer_depth)
    while True:
        fold.source = shifted(source.data, at.source)
        fold.target = shifted(target.data, at.target)
        fold_rows(&fold, windows, target.shape[dim], walk, how)
        if not step_nest(loops + 2, counters, outer_depth, &at):
            return


cdef inline Fold plain_fold(Py_ssize_t tap_step) noexcept nogil:
    cdef Fold fold
    fold.tap_step = tap_step
    fold.lines = fold.weight = fold.line_divisor = 1
    fold.line_step = fold.first_index = fold.index_step = fold.line_index_step = 0
    return fold


cdef inline Fold axis_fold(const View* source, int dim, const Windows* windows) noexcept nogil:
    cdef const Sweep* sweep = windows.sweep
    cdef Py_ssize_t dilation = sweep.axis.dilation if sweep.most_taps > 1 else 0
    cdef Fold fold = plain_fold(dilation * source.strides[dim])
    fold.index_step = dilation * sweep.pitch
    fold.first_index = windows.first_tap * dilation * sweep.pitch
    if not source.data.indices:  # or else an earlier pass has added this
        fold.first_index += INDEX_ZERO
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
        part.data = shifted(source.data, series.first * source.strides[dim])
        result.data = shifted(target.data, series.output * target.strides[dim])
        part.shape[dim] = result.shape[dim] = series.repeats
        part.strides[dim] = series.advance * source.strides[dim]
        fold_view(fold, &part, &result, dim + 1, &windows[1], BESIDE, how)


cdef inline out_of_line merge(const View* source, Py_ssize_t parts, Py_ssize_t spacing, const View* target,
                              Reduction how) noexcept nogil:
    """Combine partial results that lie `spacing` apart. One part is a copy."""
    cdef Series series = Series(output=0, repeats=target.shape[PLANES], first=0, advance=1, taps=parts, divisor=1)
    cdef Windows windows = Windows(sweep=NULL, first_tap=0, all_series=&series, count=1, reach=Range(0, 0))
    if how == ARGMAX and not (source.data.indices and target.data.indices):
        how = MAX
    fold_view(plain_fold(spacing), source, target, PLANES, &windows, BESIDE, how)


cdef inline out_of_line convert(const View* source, const View* target) noexcept nogil:
    """Copy integers to the compute type, or back."""
    cdef Loop[DIMS] loops
    cdef Py_ssize_t[DIMS] counters
    cdef int outer_depth = find_loops(loops, source, target, 0, DIMS) - 1
    cdef Offsets at = start_nest(counters, outer_depth)
    cdef Buffer reading, writing
    while True:
        reading = shifted(source.data, at.source)
        writing = shifted(target.data, at.target)
        if is_integer(reading.storage):
            widen_row(reading.values, <real*>writing.values, loops[0].count, reading.storage)
        elif is_integer(writing.storage):
            narrow_row(<const real*>reading.values, writing.values, loops[0].count, writing.storage)
        if not step_nest(loops + 1, counters, outer_depth, &at):
            return


cdef struct MatrixShape:
    Py_ssize_t rows, columns
    Py_ssize_t pitch  # 0 if the view has no such form


cdef inline MatrixShape as_matrix(const View* view, int dim) noexcept nogil:
    """`view` with a row for each place in the dimensions before `dim`."""
    cdef Loop[DIMS] rows, columns
    rows[0] = Loop(count=1, source=1, target=1)
    cdef int row_loops = add_loops(rows, 0, view, view, 0, dim)
    cdef int column_loops = find_loops(columns, view, view, dim, DIMS)
    cdef MatrixShape matrix = MatrixShape(rows=rows[0].count, columns=columns[0].count, pitch=rows[0].source)
    if row_loops > 1 or column_loops > 1:
        matrix.pitch = 0
    return matrix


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
    cdef MatrixShape matrix = as_matrix(&source, dim)
    cdef View view
    cdef int earlier
    if not matrix.pitch:
        view = next_view(turns, source.shape, indexed)
        merge(&source, 1, 0, &view, how)
        source = view
        matrix = as_matrix(&source, dim)
    for earlier in range(dim):
        source.shape[earlier] = 1
    source.shape[CHANNELS] *= matrix.rows
    view = next_view(turns, source.shape, indexed)
    cdef Move move = plain_move(source.data.values, matrix.pitch, view.data.values, matrix.rows, matrix.columns,
                                matrix.rows)
    move_in(move, True, source.data.storage)
    if indexed:
        move.source, move.target = source.data.indices, view.data.indices
        move_in(move, True, NATIVE)
    return view


cdef inline out_of_line lanes_to_rows(Buffer source, const View* target, int dim, Turns* turns,
                                      Reduction how) noexcept nogil:
    """The reverse of `rows_to_lanes`."""
    cdef MatrixShape matrix = as_matrix(target, dim)
    cdef View view
    cdef Move move
    if not matrix.pitch:
        view = next_view(turns, target.shape, True)
        lanes_to_rows(source, &view, dim, turns, how)
        merge(&view, 1, 0, target, how)
    elif matrix.columns == 1:
        view = dense_view(source, target.shape)
        merge(&view, 1, 0, target, how)
    else:
        move = plain_move(source.values, matrix.rows, target.data.values, matrix.pitch, matrix.rows, matrix.columns)
        move_out_plain(move, True, target.data.storage)
        if source.indices:
            move.source, move.target = source.indices, target.data.indices
            move_out_plain(move, True, NATIVE)
