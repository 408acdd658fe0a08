# Convolution with vectors along the width, for groups with too few output channels to fill one.
#
# A tile is a few output channels by a few vectors of neighbouring outputs. Each weight is broadcast, so none is packed.
# The box is staged as planes, in which each tap of neighbouring outputs is contiguous.
from common.integers cimport ceil_div
from common.storage cimport NATIVE
from common.vector cimport LANES, opaque, out_of_line, real, v_all, v_fma, v_load, v_once, vec
from conv.depthwise cimport Sliding, slide, sliding_down
from conv.plan cimport Box, ConvJob, ConvPlan, Filters, tap_count
from conv.scheme cimport WIDTH
from product.tile cimport PANEL_VECTORS, TILE_ROWS, WIDEST, add_rows, clear_sums, store_sums

cdef struct Planar:
    const real* staged
    const Py_ssize_t* vector_at
    const Py_ssize_t* taps
    Py_ssize_t depth, chunk
    const real* weights
    real* sums
    Py_ssize_t row_stride  # of the sums


cdef inline void planar_tile(const Planar* t, int rows, int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* inputs[WIDEST]
    cdef vec[WIDEST] values
    cdef vec weight
    cdef Py_ssize_t k, start = 0
    cdef int i, j
    for j in range(vectors):
        inputs[j] = opaque(t.staged + t.vector_at[j])
    while start < t.depth:
        clear_sums(sums, rows * vectors)
        for k in range(start, min(start + t.chunk, t.depth)):
            for j in range(vectors):
                values[j] = v_load(inputs[j] + t.taps[k])
                if rows > 1:
                    values[j] = v_once(values[j])
            for i in range(rows):
                weight = v_all(t.weights[i * t.depth + k])
                for j in range(vectors):
                    sums[i * vectors + j] = v_fma(weight, values[j], sums[i * vectors + j])
        if start:
            add_rows(sums, rows, vectors, t.sums, t.row_stride)
        store_sums(sums, rows, vectors, t.sums, t.row_stride)
        start += t.chunk


cdef inline void planar_rows(Planar t, Py_ssize_t count, int rows) noexcept nogil:
    cdef int vectors = WIDEST if rows == 1 else 4 if rows == 2 else PANEL_VECTORS
    while count > 0:
        planar_tile(&t, rows, vectors)
        t.vector_at += vectors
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


cdef inline out_of_line convolve_planar(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                                        char* scratch) noexcept nogil:
    cdef const ConvPlan* plan = job.plan
    cdef const Filters* f = &plan.filters
    cdef Planar t = Planar(staged=NULL, vector_at=<const Py_ssize_t*>(scratch + plan.scratch.row_at), taps=job.taps,
                           depth=tap_count(f) * f.channels, chunk=plan.chunk, weights=NULL, sums=NULL,
                           row_stride=box.pixels + WIDEST * LANES)
    cdef Py_ssize_t group, left, rows, done = 0
    while done < channels:
        group = (first + done) // f.outputs
        left = min(channels - done, (group + 1) * f.outputs - first - done)
        rows = ceil_div(left, ceil_div(left, TILE_ROWS))
        t.staged = box.staged + (group - box.group) * f.channels * plan.plane_stride
        t.weights = job.packed + (first + done) * t.depth
        t.sums = <real*>(scratch + plan.scratch.sums) + done * t.row_stride
        planar_any_rows(t, box.rows, rows)
        done += rows


cdef inline out_of_line convolve_sliding(const ConvJob* job, const Box* box, Py_ssize_t first, Py_ssize_t channels,
                                         char* scratch) noexcept nogil:
    """One output channel at a time, by tiles of WIDEST rows that share what they load."""
    cdef const ConvPlan* plan = job.plan
    cdef const Filters* f = &plan.filters
    cdef const Py_ssize_t* vector_at = <const Py_ssize_t*>(scratch + plan.scratch.row_at)
    cdef Sliding s = sliding_down(job, box, 1)
    cdef vec[WIDEST] sums
    cdef Py_ssize_t channel, row, i, width = box.padded[WIDTH], across = box.units[WIDTH]
    cdef const real* weights
    cdef real* target
    for channel in range(first, first + channels):
        s.x = box.staged + (channel // f.outputs - box.group) * f.channels * plan.plane_stride
        weights = job.packed + channel * plan.panel_depth
        target = <real*>(scratch + plan.scratch.sums) + (channel - first) * (box.pixels + WIDEST * LANES)
        for row from 0 <= row < box.rows by across:
            for i in range(across):
                slide(&s, weights, vector_at[row + i], sums, LANES, NATIVE, True)
                store_sums(sums, WIDEST, 1, target + i * LANES, width)
            target += WIDEST * width
