# Convolution with vectors along the width, for groups with too few output channels to fill one.
#
# A tile is a few output channels by a few vectors of neighbouring outputs. Each weight is broadcast, so none is packed.
# The box is staged as planes, in which each tap of neighbouring outputs is contiguous.
#
# With channels first, a tile's vectors are pieces of y, and go there straight from registers. A ragged last tile then
# moves back until it is whole, and writes some outputs a second time.
from common.activation cimport floored, is_floor
from common.epilogue cimport activate_in_place
from common.integers cimport ceil_div
from common.move cimport Epilogue, prepare_epilogue
from common.storage cimport NATIVE
from common.vector cimport LANES, opaque, opaque_index, out_of_line, real, v_all, v_fma, v_load, v_once, v_store, vec
from conv.depthwise cimport Sliding, slide, sliding_down
from conv.plan cimport Box, ConvJob, ConvPlan, Filters, placed_pixel, tap_count, y_pixels
from conv.scheme cimport BATCH, DEPTH, HEIGHT, WIDTH
from product.tile cimport PANEL_VECTORS, TILE_ROWS, WIDEST, add_rows, clear_sums, store_sums

cdef struct PlanarOutlet:  # each field starts at the tile's first channel
    real* y  # or NULL if the sums are to be emitted
    const real* residual  # or NULL
    const real* scale
    const real* bias
    Py_ssize_t plane
    real floor

cdef struct Planar:
    const real* staged
    const Py_ssize_t* vector_at
    const Py_ssize_t* y_at
    const Py_ssize_t* taps
    Py_ssize_t depth, chunk
    const real* weights
    real* sums
    Py_ssize_t row_stride  # of the sums
    PlanarOutlet outlet


cdef inline bint fills_tiles(const ConvJob* job, const Box* box) noexcept nogil:
    """Whether the box can be written in whole tiles. Writing twice would add a residual that is y itself twice."""
    return box.count[HEIGHT] >= job.plan.axes[HEIGHT].unit and box.count[WIDTH] >= LANES and job.residual != job.y


cdef inline out_of_line list_whole_tiles(const ConvPlan* plan, const Box* box, Py_ssize_t* vector_at,
                                         Py_ssize_t* y_at) noexcept nogil:
    """Where each tile is staged, and where it goes in the first channel of y. WIDEST repeats of the last follow."""
    cdef Py_ssize_t n, z, y, x, row, column, at, count = 0, rows = plan.axes[HEIGHT].unit
    for n in range(box.count[BATCH]):
        for z in range(box.count[DEPTH]):
            for y from 0 <= y < box.count[HEIGHT] by rows:
                row = min(y, box.count[HEIGHT] - rows)
                at = placed_pixel(plan, box.first[DEPTH] + z, box.first[HEIGHT] + row, box.first[WIDTH])
                at += (box.first[BATCH] + n) * plan.y_channels * y_pixels(plan)
                for x from 0 <= x < box.count[WIDTH] by LANES:
                    column = min(x, box.count[WIDTH] - LANES)
                    vector_at[count] -= (y - row) * plan.axes[HEIGHT].pitch + x - column
                    y_at[count] = at + column
                    count += 1
    for x in range(WIDEST):
        vector_at[count + x], y_at[count + x] = vector_at[count - 1], y_at[count - 1]


cdef inline PlanarOutlet outlet_of(const ConvJob* job, const Box* box, const Epilogue* e, Py_ssize_t first,
                                   Py_ssize_t within) noexcept nogil:
    """For one of the channels of a task that starts at `first`."""
    cdef PlanarOutlet outlet = PlanarOutlet(y=NULL, residual=NULL, scale=e.scale + within, bias=e.bias + within,
                                            plane=y_pixels(job.plan), floor=e.floor)
    if box.writes_in_place:
        outlet.y = <real*>job.y + (first + within) * outlet.plane
        if job.residual:
            outlet.residual = <const real*>job.residual + (first + within) * outlet.plane
    return outlet


cdef inline void let_out_channel(PlanarOutlet outlet, int channel, vec* sums, const Py_ssize_t* y_at,
                                 int vectors) noexcept nogil:
    cdef vec scale = v_all(outlet.scale[channel]), bias = v_all(outlet.bias[channel])
    cdef real* y = <real*>opaque(outlet.y + channel * outlet.plane)
    cdef int j
    for j in range(vectors):
        sums[j] = v_fma(sums[j], scale, bias)
    if outlet.residual:
        for j in range(vectors):
            sums[j] = sums[j] + v_load(outlet.residual + channel * outlet.plane + y_at[j])
    for j in range(vectors):
        v_store(y + y_at[j], floored(sums[j], outlet.floor))


cdef inline out_of_line activate_channels(const ConvJob* job, const Box* box, Py_ssize_t first,
                                          Py_ssize_t channels) noexcept nogil:
    """Finish what tiles have written to y, if the activation is more than a floor."""
    cdef const ConvPlan* plan = job.plan
    cdef Py_ssize_t n, z, channel, at, plane = y_pixels(plan)
    if not box.writes_in_place or is_floor(plan.activation):
        return
    for n in range(box.first[BATCH], box.first[BATCH] + box.count[BATCH]):
        for channel in range(first, first + channels):
            for z in range(box.first[DEPTH], box.first[DEPTH] + box.count[DEPTH]):
                at = placed_pixel(plan, z, box.first[HEIGHT], box.first[WIDTH])
                at += (n * plan.y_channels + channel) * plane
                activate_in_place(<real*>job.y + at, plan.placements[HEIGHT].step * plan.placements[WIDTH].size,
                                  box.count[HEIGHT], box.count[WIDTH], plan.activation)


cdef inline void add_tap(const Planar* t, vec* sums, const real** inputs, Py_ssize_t k, int rows,
                         int vectors) noexcept nogil:
    """The shorter side of the tile is held in registers while the longer passes by."""
    cdef vec[WIDEST] values
    cdef vec[TILE_ROWS] weights
    cdef int outer, inner, i, j
    for outer in range(max(rows, vectors)):
        for inner in range(min(rows, vectors)):
            i, j = (outer if rows >= vectors else inner), (inner if rows >= vectors else outer)
            if j == 0:
                weights[i] = v_all(t.weights[i * t.depth + k])
            if i == 0:
                values[j] = v_load(inputs[j] + t.taps[k])
                values[j] = v_once(values[j]) if rows > 1 else values[j]
            sums[i * vectors + j] = v_fma(weights[i], values[j], sums[i * vectors + j])


cdef inline void planar_tile(const Planar* t, int rows, int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* inputs[WIDEST]
    cdef Py_ssize_t k, start = 0
    cdef int i, j
    for j in range(vectors):
        inputs[j] = opaque(t.staged + t.vector_at[j])
    while start < t.depth:
        clear_sums(sums, rows * vectors)
        for k in range(start, min(start + t.chunk, t.depth)):
            add_tap(t, sums, inputs, k, rows, vectors)
        if start:
            add_rows(sums, rows, vectors, t.sums, t.row_stride)
        start += t.chunk
        if t.outlet.y and start >= t.depth:
            for i in range(rows):
                let_out_channel(t.outlet, i, sums + i * vectors, t.y_at, vectors)
        else:
            store_sums(sums, rows, vectors, t.sums, t.row_stride)


cdef inline void planar_rows(Planar t, Py_ssize_t count, int rows) noexcept nogil:
    cdef int vectors = min(TILE_ROWS * PANEL_VECTORS // rows, WIDEST if rows == 1 else WIDEST // 2)
    while count > 0:
        planar_tile(&t, rows, vectors)
        t.vector_at += vectors
        t.y_at += vectors
        t.sums += vectors * LANES
        count -= vectors


cdef inline out_of_line planar_any_rows(Planar t, Py_ssize_t count, int rows) noexcept nogil:
    if rows == 6:
        planar_rows(t, count, 6)
    elif rows == 5:
        planar_rows(t, count, 5)
    elif rows == 4:
        planar_rows(t, count, 4)
    elif rows == 3:
        planar_rows(t, count, 3)
    elif rows == 2:
        planar_rows(t, count, 2)
    else:
        planar_rows(t, count, 1)


cdef inline Epilogue task_epilogue(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                                   char* scratch) noexcept nogil:
    return prepare_epilogue(<real*>(scratch + job.plan.scratch.epilogue), job.scale, job.bias, first,
                            channels if box.writes_in_place else 0, job.plan.activation)


cdef inline out_of_line convolve_planar(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                                        char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef const Filters* f = &plan.filters
    cdef Epilogue e = task_epilogue(job, box, first, channels, scratch)
    cdef Py_ssize_t group, left, rows, done = 0
    cdef Planar t
    t.vector_at = <const Py_ssize_t*>(scratch + plan.scratch.row_at)
    t.y_at, t.row_stride = <const Py_ssize_t*>(scratch + plan.scratch.y_at), box.pixels + WIDEST * LANES
    t.taps, t.depth, t.chunk = job.taps, tap_count(f) * f.channels, plan.chunk
    while done < channels:
        group = (first + done) // f.outputs
        left = min(channels - done, (group + 1) * f.outputs - first - done)
        rows = ceil_div(left, ceil_div(left, TILE_ROWS))
        t.staged = box.staged + (group - box.group) * f.channels * plan.plane_stride
        t.weights = job.packed + (first + done) * t.depth
        t.sums = <real*>(scratch + plan.scratch.sums) + done * t.row_stride
        t.outlet = outlet_of(job, box, &e, first, done)
        planar_any_rows(t, box.rows, rows)
        activate_channels(job, box, first + done, rows)
        done += rows


cdef inline out_of_line convolve_sliding(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                                         char* scratch) noexcept nogil:
    """One output channel at a time, by tiles of WIDEST rows that share what they load."""
    cdef const ConvPlan* plan = job.plan
    cdef const Filters* f = &plan.filters
    cdef const Py_ssize_t* vector_at = <const Py_ssize_t*>(scratch + plan.scratch.row_at)
    cdef const Py_ssize_t* y_at = <const Py_ssize_t*>(scratch + plan.scratch.y_at)
    cdef Epilogue e = task_epilogue(job, box, first, channels, scratch)
    cdef Sliding s = sliding_down(job, box, 1)
    cdef vec[WIDEST] sums
    cdef Py_ssize_t[WIDEST] row_at
    cdef Py_ssize_t channel, row, i, width = box.padded[WIDTH], across = box.units[WIDTH]
    cdef Py_ssize_t y_step = plan.placements[HEIGHT].step * plan.placements[WIDTH].size
    cdef PlanarOutlet outlet
    cdef const real* weights
    cdef real* target
    cdef int j
    for channel in range(channels):
        s.x = box.staged + ((first + channel) // f.outputs - box.group) * f.channels * plan.plane_stride
        weights = job.packed + (first + channel) * plan.panel_depth
        target = <real*>(scratch + plan.scratch.sums) + channel * (box.pixels + WIDEST * LANES)
        outlet = outlet_of(job, box, &e, first, channel)
        for row from 0 <= row < box.rows by across:
            for i in range(across):
                slide(&s, weights, vector_at[row + i], sums, LANES, NATIVE, True)
                if outlet.y:
                    for j in range(WIDEST):
                        row_at[j] = opaque_index(row_at[j - 1] + y_step) if j else y_at[row + i]
                    let_out_channel(outlet, 0, sums, row_at, WIDEST)
                else:
                    store_sums(sums, WIDEST, 1, target + i * LANES, width)
            target += WIDEST * width
        activate_channels(job, box, first + channel, 1)
