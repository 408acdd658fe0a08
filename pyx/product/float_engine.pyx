"""The engine whose operands are of the compute type, so that packing only reorders. engine.pxd has the contract."""
from common.integers cimport Range
from common.vector cimport CACHE_LINE, LANES, opaque, prefetch, real, v_all, v_fma, v_load, v_once, vec
from product.engine cimport Engine, Format, Outer, Panels, Product, Run, Unpacked, cell, engine_capsule
from product.registers cimport PANEL, PANEL_VECTORS, TALLEST, TILE_ROWS, WIDEST, clear_sums, for_tile_size
from product.tiles cimport (Tiles, add_to_panels, fetch_ahead, finish_tile, for_each_tile, next_height, next_tile,
                            spans_ragged_panels, tallest_tile)


cdef Format format_for(Py_ssize_t terms) noexcept nogil:
    return Format(segment_terms=1, segment_cells=1)


cdef Py_ssize_t packing_room(const Unpacked* b, Format format) noexcept nogil:
    return b.room


cdef void pack(const Unpacked* b, Format format, Panels target, real* room) noexcept nogil:
    b.reorder(b, b.taken, Range(start=0, stop=b.channels), target, room)


cdef inline void add_term(vec* sums, const real** a, Py_ssize_t k, const real* b, Py_ssize_t panel_gap, int rows,
                          int vectors) noexcept nogil:
    """The shorter side of the tile is held in registers while the longer passes by."""
    cdef vec[WIDEST] weights
    cdef vec[TALLEST] values
    cdef int outer, inner, i, j
    for outer in range(max(rows, vectors)):
        for inner in range(min(rows, vectors)):
            if rows >= vectors:
                i, j = outer, inner
            else:
                i, j = inner, outer
            if j == 0:
                values[i] = v_all(a[i][k])
            if i == 0:
                weights[j] = v_load(b + j // PANEL_VECTORS * panel_gap + j % PANEL_VECTORS * LANES)
                if rows > 1:
                    weights[j] = v_once(weights[j])
            sums[i * vectors + j] = v_fma(values[i], weights[j], sums[i * vectors + j])


cdef inline void multiply_tile(const Product* p, const Tiles* tiles, int rows, int vectors) noexcept nogil:
    """The micro-kernel."""
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* a[TALLEST]
    cdef const real* b = <const real*>tiles.b
    cdef const Run* run = p.runs
    cdef const char* ahead = tiles.ahead
    cdef Py_ssize_t k, stop, left = tiles.depth, panel_gap = tiles.panel_gap
    cdef int i
    clear_sums(sums, rows * vectors)
    for i in range(rows):
        a[i] = opaque(<const real*>p.a + p.row_at[tiles.row + i])
    # Both loops test at their ends, so that the compiler keeps no second copy of the sums for an empty one.
    while True:
        k = run.start
        stop = k + run.length
        left -= run.length
        run += 1
        while True:
            add_term(sums, a, k, b, panel_gap, rows, vectors)
            fetch_ahead(ahead, rows, vectors)
            ahead += tiles.ahead_step
            b += tiles.b_stride
            if spans_ragged_panels(vectors):
                panel_gap += tiles.gap_change
            k += 1
            if k == stop:
                break
        if left == 0:
            break
    finish_tile(p, tiles, sums, tiles.add, rows, vectors)


cdef inline void multiply_sized_tiles(const Product* p, Tiles* tiles, int count, int rows, int vectors) noexcept nogil:
    while count:
        multiply_tile(p, tiles, rows, vectors)
        next_tile(p, tiles)
        count -= 1


cdef void multiply_tiles(const Product* p, Tiles* tiles, int count, int rows, int vectors) noexcept nogil:
    for_tile_size(rows, vectors, multiply_sized_tiles, p, tiles, count)


cdef void multiply(const Product* p, Py_ssize_t depth, bint add, const cell* next_b) noexcept nogil:
    for_each_tile(p, depth, add, next_b, multiply_tiles)


cdef inline void outer_tile(const Outer* p, const real* a_columns, const real* b, real* c, int rows,
                            int vectors) noexcept nogil:
    """The micro-kernel's transpose: the tile's rows are neighbouring columns of A."""
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* a[TALLEST]
    cdef const real* row
    cdef Py_ssize_t term
    cdef int i
    clear_sums(sums, rows * vectors)
    for i in range(rows * PANEL * <int>sizeof(real) // CACHE_LINE):
        prefetch(<const char*>c + i * CACHE_LINE)
    for term in range(p.terms):
        row = opaque(a_columns + p.a_at[term])
        for i in range(rows):
            a[i] = row + i
        add_term(sums, a, 0, b + p.b_at[term], PANEL, rows, vectors)
    add_to_panels(sums, c, p.panel_stride, p.add, rows, vectors)


cdef Py_ssize_t outer_room(Py_ssize_t terms, Py_ssize_t columns) noexcept nogil:
    return 0


cdef void multiply_outer(const Outer* shared) noexcept nogil:
    """A panel of B stays in the nearest cache while A passes by."""
    cdef Outer p = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef const Run* run
    cdef Py_ssize_t row, done, vector = 0
    cdef int rows, vectors
    cdef real* c
    while vector < p.vectors:
        vectors = min(p.vectors - vector, <Py_ssize_t>PANEL_VECTORS)
        if spans_ragged_panels(p.vectors - vector):  # a last lone vector would wait on latency
            vectors = 3
        c = p.c + vector // PANEL_VECTORS * p.panel_stride
        run, row = p.runs, 0
        while row < p.rows:
            done = 0
            while done < run.length:
                rows = next_height(run.length - done, tallest_tile(vectors))
                for_tile_size(rows, vectors, outer_tile, &p, p.a + run.start + done, p.b + vector * LANES,
                              c + (row + done) * PANEL)
                done += rows
            row += run.length
            run += 1
        vector += vectors


cdef Engine record = Engine(name=b"float", tile_rows=TILE_ROWS, panel=PANEL, speed=1, format_for=format_for,
                            packing_room=packing_room, pack=pack, round_rows=NULL, multiply=multiply,
                            outer_room=outer_room, multiply_outer=multiply_outer)
engine = engine_capsule(&record)
