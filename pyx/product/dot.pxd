# The product with vectors along the sum, for a B whose columns are contiguous. It needs no packing, and wastes no
# lanes on few columns. A is of the compute type, and B of any storage type.
from common.storage cimport NATIVE, Storage, element, for_storage, load
from common.vector cimport LANES, out_of_line, real, v_fma, v_once, v_sum, vec
from product.registers cimport clear_sums

cdef enum:
    DOT_ROWS = 4
    DOT_COLUMNS = 3
    LONE_ROW_COLUMNS = 4  # so that one row has enough sums to hide the latency of an FMA

cdef struct Dots:
    const real* a
    Py_ssize_t a_stride, rows
    const void* b
    Py_ssize_t b_stride, columns, depth
    real* c
    Py_ssize_t c_stride
    bint add


cdef inline void dot_step(const Dots* d, vec* sums, Py_ssize_t k, Py_ssize_t count, int rows, int columns,
                          Storage storage) noexcept nogil:
    cdef vec[LONE_ROW_COLUMNS] weights
    cdef vec value
    cdef int i, j
    for j in range(columns):
        weights[j] = v_once(load(d.b, j * d.b_stride + k, count, storage))
    for i in range(rows):
        value = v_once(load(d.a, i * d.a_stride + k, count, NATIVE))
        for j in range(columns):
            sums[i * columns + j] = v_fma(value, weights[j], sums[i * columns + j])


cdef inline void dot_tile(const Dots* d, int rows, int columns, Storage storage) noexcept nogil:
    cdef vec[DOT_ROWS * DOT_COLUMNS] sums
    cdef Py_ssize_t k, whole = d.depth // LANES * LANES
    cdef int i, j
    clear_sums(sums, rows * columns)
    for k from 0 <= k < whole by LANES:
        dot_step(d, sums, k, LANES, rows, columns, storage)
    if whole < d.depth:
        dot_step(d, sums, whole, d.depth % LANES, rows, columns, storage)
    for i in range(rows):
        for j in range(columns):
            d.c[i * d.c_stride + j] = v_sum(sums[i * columns + j]) + (d.c[i * d.c_stride + j] if d.add else 0)


cdef inline void dot_columns(Dots d, int columns, Storage storage) noexcept nogil:
    while d.rows >= DOT_ROWS:
        dot_tile(&d, DOT_ROWS, columns, storage)
        d.rows -= DOT_ROWS
        d.a += DOT_ROWS * d.a_stride
        d.c += DOT_ROWS * d.c_stride
    if d.rows == 3:
        dot_tile(&d, 3, columns, storage)
    elif d.rows == 2:
        dot_tile(&d, 2, columns, storage)
    elif d.rows == 1:
        dot_tile(&d, 1, columns, storage)


cdef inline void dot_all(Dots d, Storage storage) noexcept nogil:
    cdef int columns
    while d.columns:
        if d.rows == 1 and d.columns >= LONE_ROW_COLUMNS:
            columns = LONE_ROW_COLUMNS
            dot_tile(&d, 1, LONE_ROW_COLUMNS, storage)
        elif d.columns >= DOT_COLUMNS:
            columns = DOT_COLUMNS
            dot_columns(d, DOT_COLUMNS, storage)
        else:
            columns = 1
            dot_columns(d, 1, storage)
        d.columns -= columns
        d.b = element(d.b, columns * d.b_stride, storage)
        d.c += columns


cdef inline out_of_line dots(Dots d, Storage storage) noexcept nogil:
    for_storage(storage, dot_all, d)
