# The micro-kernel's transpose: a tile of C += A.T @ B in registers, as a sum of outer products.
#
# A is the very operand of tile.pxd, whose rows start anywhere and are scattered over runs. Here those rows are the
# terms of the sum, and each element of a run makes a row of C. C comes in panels, as B does there.
from common.vector cimport CACHE_LINE, LANES, opaque, out_of_line, prefetch, prefetch_far, real, v_load, v_store, vec
from product.tile cimport PANEL, PANEL_VECTORS, TILE_ROWS, Run, add_term, clear_sums

cdef struct Outer:
    const real* a
    const Py_ssize_t* a_at  # where each term's row starts in A, and in B
    const Py_ssize_t* b_at
    Py_ssize_t terms  # few enough that their sum is accurate
    const Run* runs
    Py_ssize_t rows  # of C: the runs' lengths together
    const real* b
    Py_ssize_t vectors
    real* c
    Py_ssize_t panel_stride
    bint add
    const char* a_ahead  # the operands of the next product, to fetch meanwhile
    const char* b_ahead
    Py_ssize_t a_rate, b_rate  # cache lines for each tile


cdef inline void outer_tile(const Outer* p, const real* start, const real* b, real* c, int rows,
                            int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* a[TILE_ROWS]
    cdef const real* row
    cdef real* target
    cdef Py_ssize_t term
    cdef bint add = p.add
    cdef int i, j
    clear_sums(sums, rows * vectors)
    for i in range(rows * PANEL * <int>sizeof(real) // CACHE_LINE):
        prefetch(<const char*>c + i * CACHE_LINE)
    for term in range(p.terms):
        row = opaque(start + p.a_at[term])
        for i in range(rows):
            a[i] = row + i
        add_term(sums, a, 0, b + p.b_at[term], PANEL, rows, vectors)
    for i in range(rows):
        for j in range(vectors):
            target = c + j // PANEL_VECTORS * p.panel_stride + i * PANEL + j % PANEL_VECTORS * LANES
            v_store(target, sums[i * vectors + j] + v_load(target) if add else sums[i * vectors + j])


cdef inline void outer_rows(const Outer* p, const real* a, const real* b, real* c, int rows,
                            int vectors) noexcept nogil:
    if PANEL_VECTORS == 4 and vectors == 4:
        outer_tile(p, a, b, c, rows, 4)
    elif (rows <= 4 or PANEL_VECTORS == 4) and vectors == 3:
        outer_tile(p, a, b, c, rows, 3)
    elif vectors == 2:
        outer_tile(p, a, b, c, rows, 2)
    else:
        outer_tile(p, a, b, c, rows, 1)


cdef inline void outer_any_tile(const Outer* p, const real* a, const real* b, real* c, int rows,
                                int vectors) noexcept nogil:
    if rows == 6:
        outer_rows(p, a, b, c, 6, vectors)
    elif rows == 5:
        outer_rows(p, a, b, c, 5, vectors)
    elif rows == 4:
        outer_rows(p, a, b, c, 4, vectors)
    elif rows == 3:
        outer_rows(p, a, b, c, 3, vectors)
    elif rows == 2:
        outer_rows(p, a, b, c, 2, vectors)
    else:
        outer_rows(p, a, b, c, 1, vectors)


cdef inline const char* fetch_lines(const char* line, Py_ssize_t count) noexcept nogil:
    cdef const char* stop = line + count * CACHE_LINE
    while line < stop:
        prefetch_far(line)
        line += CACHE_LINE
    return line


cdef inline out_of_line multiply_outer(Outer p) noexcept nogil:
    """A panel of B stays in the nearest cache while A passes by."""
    cdef const Run* run
    cdef Py_ssize_t row, done, left, vector = 0
    cdef int rows, vectors, most
    cdef real* c
    while vector < p.vectors:
        vectors, most = min(p.vectors - vector, <Py_ssize_t>PANEL_VECTORS), TILE_ROWS
        if PANEL_VECTORS == 2 and p.vectors - vector == 3:  # a last lone vector would wait on latency
            vectors, most = 3, 4
        run, row, c = p.runs, 0, p.c + vector // PANEL_VECTORS * p.panel_stride
        while row < p.rows:
            done = 0
            while done < run.length:
                left = run.length - done
                rows = most if left >= 2 * most else left if left <= most else (left + 1) // 2
                p.a_ahead, p.b_ahead = fetch_lines(p.a_ahead, p.a_rate), fetch_lines(p.b_ahead, p.b_rate)
                outer_any_tile(&p, p.a + run.start + done, p.b + vector * LANES, c + (row + done) * PANEL, rows,
                               vectors)
                done += rows
            row += run.length
            run += 1
        vector += vectors
