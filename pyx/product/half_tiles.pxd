# The float engine's product, for panels of float16 that are widened as they are loaded. A has one run.
#
# B is described as if its elements were cells, so each distance from `b.cells` is halved before it is used.
from common.storage cimport NPY_HALF, element, load
from common.vector cimport LANES, opaque, prefetch_far, real, v_all, v_fma, v_once, vec
from product.engine cimport Product, cell
from product.registers cimport PANEL_VECTORS, TALLEST, TILE_ROWS, WIDEST, clear_sums, for_tile_size
from product.tiles cimport Tiles, finish_tile, for_each_tile, next_tile, spans_ragged_panels


cdef inline const char* half_at(const cell* start, const void* place) noexcept nogil:
    """The address of the float16 that `place` stands for."""
    return element(start, <const cell*>place - start, NPY_HALF)


cdef inline void half_tile(const Product* p, const Tiles* tiles, int rows, int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef vec[WIDEST] weights
    cdef const real* a[TALLEST]
    cdef const char* b = half_at(p.b.cells, tiles.b)
    cdef const char* ahead = half_at(p.b.cells, tiles.ahead)
    cdef Py_ssize_t k, at, panel_gap = tiles.panel_gap
    cdef int i, j
    clear_sums(sums, rows * vectors)
    for i in range(rows):
        a[i] = opaque(<const real*>p.a + p.row_at[tiles.row + i] + p.runs.start)
    for k in range(tiles.depth):
        for j in range(vectors):
            at = j // PANEL_VECTORS * panel_gap + j % PANEL_VECTORS * LANES
            weights[j] = v_once(load(b, at, LANES, NPY_HALF))
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = v_fma(v_all(a[i][k]), weights[j], sums[i * vectors + j])
        prefetch_far(ahead)
        ahead += tiles.ahead_step // 2
        b = element(b, tiles.b_stride, NPY_HALF)
        if spans_ragged_panels(vectors):
            panel_gap += tiles.gap_change
    finish_tile(p, tiles, sums, tiles.add, rows, vectors)


cdef inline void sized_half_tiles(const Product* p, Tiles* tiles, int count, int rows, int vectors) noexcept nogil:
    while count:
        half_tile(p, tiles, rows, vectors)
        next_tile(p, tiles)
        count -= 1


cdef inline void half_tiles(const Product* p, Tiles* tiles, int count, int rows, int vectors) noexcept nogil:
    for_tile_size(rows, vectors, sized_half_tiles, p, tiles, count)


cdef inline void multiply_halves(const Product* p, Py_ssize_t depth, bint add, const cell* next_b) noexcept nogil:
    """As `Engine.multiply`."""
    for_each_tile(p, depth, add, next_b, half_tiles)
