# The ways to reorder a weight into panels, and the tasks that have an engine pack a whole weight.
from common.integers cimport Range, ceil_div, round_up
from common.move cimport move_in, plain_move
from common.scratch cimport one_region
from common.storage cimport Storage, element, for_storage, load
from common.tasks cimport TaskRunner, Worker
from common.vector cimport LANES, out_of_line, real, v_load, v_store
from product.engine cimport (Engine, Format, Panels, Unpacked, cell, cell_at, cells_for, packed_cells, panels_at,
                             row_stride_at)
from product.registers cimport PANEL, PANEL_VECTORS

cdef enum:
    ROWS_SIDE_BY_SIDE = 8  # about as many streams as a core follows
    TRANSPOSED_TERMS = 64  # of each filter, at a time
    TASK_CELLS = 16384  # about: a few microseconds of work
    TASK_CHANNEL_UNIT = 32

cdef struct PackJob:
    const Engine* engine
    Format format
    Unpacked b  # the first group's. The others' columns follow its own.
    Py_ssize_t column_stride  # in `b.values`
    Py_ssize_t task_columns  # whole panels
    cell* packed


cdef inline void copy_whole_panels(const void* rows, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t panels,
                                   Panels target, Storage storage) noexcept nogil:
    cdef Py_ssize_t first, panel, row
    cdef real* line
    cdef int i
    for first from 0 <= first < count by ROWS_SIDE_BY_SIDE:
        for panel in range(panels):
            for row in range(first, min(first + ROWS_SIDE_BY_SIDE, count)):
                line = <real*>target.cells + panel * target.panel_stride + row * PANEL
                for i in range(PANEL_VECTORS):
                    v_store(line + i * LANES, load(rows, row * stride + panel * PANEL + i * LANES, LANES, storage))


cdef inline out_of_line reorder_rows(const Unpacked* b, Range taken, Range held, Panels target,
                                     real* room) noexcept nogil:
    cdef const void* rows = element(b.values, taken.start * b.stride, b.storage)
    cdef Py_ssize_t whole = b.columns // PANEL * PANEL, count = taken.stop - taken.start
    cdef Py_ssize_t first_row = taken.start - held.start
    if whole < b.columns:
        move_in(plain_move(element(rows, whole, b.storage), b.stride, cell_at(&target, first_row, whole),
                           row_stride_at(&target, whole), count, b.columns - whole), False, b.storage)
    target.cells += first_row * PANEL
    for_storage(b.storage, copy_whole_panels, rows, b.stride, count, b.columns // PANEL, target)


cdef inline Unpacked from_rows(const void* values, Storage storage, Py_ssize_t stride, Py_ssize_t rows,
                               Py_ssize_t columns) noexcept nogil:
    """A matrix whose rows are contiguous."""
    return Unpacked(reorder=reorder_rows, values=values, storage=storage, stride=stride, slots=1, channels=rows,
                    columns=columns, taken=Range(start=0, stop=rows), gains=NULL, details=NULL, room=0)


cdef inline void transpose_columns(const Unpacked* b, Py_ssize_t column, Py_ssize_t first, Py_ssize_t count, void* rows,
                                   Py_ssize_t row_stride) noexcept nogil:
    """So many elements of each column of the panel that starts at `column`."""
    move_in(plain_move(element(b.values, column * b.stride + first, b.storage), b.stride, rows, row_stride, count,
                       min(b.columns - column, <Py_ssize_t>PANEL)), True, b.storage)


cdef inline void reorder_filters(const Unpacked* b, Py_ssize_t column, Range taken, Py_ssize_t tap_rows, real* panel,
                                 Py_ssize_t row_stride, real* room) noexcept nogil:
    """One panel, from the order (channel, tap) to (tap, channel). It has `tap_rows` for each tap."""
    cdef Py_ssize_t done, count, i, at, tap = 0, channel = 0, terms = (taken.stop - taken.start) * b.slots
    cdef Py_ssize_t width = min(b.columns - column, <Py_ssize_t>PANEL)
    cdef real* row
    for done from 0 <= done < terms by TRANSPOSED_TERMS:
        count = min(terms - done, <Py_ssize_t>TRANSPOSED_TERMS)
        transpose_columns(b, column, taken.start * b.slots + done, count, room, PANEL)
        for i in range(count):
            row = panel + (tap * tap_rows + channel) * row_stride
            for at in range(PANEL_VECTORS):
                if at * LANES < width:
                    v_store(row + at * LANES, v_load(room + i * PANEL + at * LANES))
            tap += 1
            if tap == b.slots:
                tap, channel = 0, channel + 1


cdef inline out_of_line reorder_columns(const Unpacked* b, Range taken, Range held, Panels target,
                                        real* room) noexcept nogil:
    cdef Py_ssize_t column, row_stride
    cdef real* panel
    for column from 0 <= column < b.columns by PANEL:
        panel, row_stride = <real*>cell_at(&target, taken.start - held.start, column), row_stride_at(&target, column)
        if b.slots == 1:
            transpose_columns(b, column, taken.start, taken.stop - taken.start, panel, row_stride)
        else:
            reorder_filters(b, column, taken, held.stop - held.start, panel, row_stride, room)


cdef inline Unpacked from_columns(const void* values, Storage storage, Py_ssize_t stride, Py_ssize_t channels,
                                  Py_ssize_t taps, Py_ssize_t columns) noexcept nogil:
    """A matrix whose columns are contiguous, as a convolution's filters are. Each is (channels, taps)."""
    return Unpacked(reorder=reorder_columns, values=values, storage=storage, stride=stride, slots=taps,
                    channels=channels, columns=columns, taken=Range(start=0, stop=channels), gains=NULL, details=NULL,
                    room=TRANSPOSED_TERMS * PANEL)


cdef inline Py_ssize_t packed_rows(const Unpacked* b, Format format) noexcept nogil:
    return b.slots * cells_for(format, b.channels)


cdef inline Py_ssize_t task_channels(const PackJob* job) noexcept nogil:
    cdef Py_ssize_t wanted = ceil_div(TASK_CELLS, job.b.slots * min(job.b.columns, job.task_columns))
    return round_up(wanted, job.format.segment_terms if job.format.segment_terms > 1 else TASK_CHANNEL_UNIT)


cdef inline out_of_line pack_task(const void* context, Py_ssize_t index, Worker* worker) noexcept nogil:
    cdef const PackJob* job = <const PackJob*>context
    cdef Unpacked b = job.b
    cdef Py_ssize_t channels = task_channels(job), rows = packed_rows(&b, job.format)
    cdef Py_ssize_t down = ceil_div(b.channels, channels), across = ceil_div(b.columns, job.task_columns)
    cdef Py_ssize_t group = index // down // across, column = index // down % across * job.task_columns
    cdef cell* cells = job.packed + group * packed_cells(rows, b.columns) + column * rows
    b.values = element(b.values, (group * b.columns + column) * job.column_stride, b.storage)
    b.columns = min(b.columns - column, job.task_columns)
    b.taken.start = index % down * channels
    b.taken.stop = min(b.taken.start + channels, b.channels)
    if b.gains:
        b.gains += group * b.channels
    job.engine.pack(&b, job.format, panels_at(cells, rows, b.columns), <real*>worker.scratch)


cdef inline int pack_all(PackJob job, Py_ssize_t groups, bint threaded, TaskRunner run_tasks) except -1:
    """Each group becomes a dense B."""
    cdef Unpacked of_a_task = job.b
    of_a_task.columns = min(job.b.columns, job.task_columns)
    cdef Py_ssize_t tasks = ceil_div(job.b.columns, job.task_columns) * ceil_div(job.b.channels, task_channels(&job))
    return run_tasks(pack_task, &job, groups * tasks,
                     one_region(job.engine.packing_room(&of_a_task, job.format) * sizeof(real)), threaded)
