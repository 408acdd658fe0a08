# The micro-kernel: a tile of C += A @ B in registers. B comes in panels of PANEL columns. A row of A may start
# anywhere and be scattered over runs, which is how a convolution reads its windows with no im2col buffer.

cdef enum:
    TILE_ROWS = 6
    PANEL_VECTORS = REGISTERS // 8
    PANEL = PANEL_VECTORS * LANES
    WIDEST = 8  # vectors in a tile of one row: enough independent sums to hide the latency of an FMA
    CACHE_LINE = 64

cdef struct Run:  # consecutive elements in each row of A
    Py_ssize_t start, length

cdef struct Product:
    const real* a
    const Py_ssize_t* row_at
    Py_ssize_t rows
    const Run* runs
    const real* b
    Py_ssize_t b_step, panel_stride  # from one row of B to the next, and from one panel to the next
    Py_ssize_t vectors  # across B and C
    real* c
    Py_ssize_t c_stride


cdef inline void clear_sums(vec* sums, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        sums[i] = v_all(0)


cdef inline void store_sums(const vec* sums, int rows, int vectors, real* c, Py_ssize_t row_stride,
                            Py_ssize_t vector_stride, bint add) noexcept nogil:
    cdef int i, j
    cdef real* at
    for i in range(rows):
        for j in range(vectors):
            at = c + i * row_stride + j * vector_stride
            v_store(at, sums[i * vectors + j] + v_load(at) if add else sums[i * vectors + j])


cdef struct Tile:
    const Py_ssize_t* row_at
    const real* b
    real* c
    Py_ssize_t depth
    bint add
    const char* ahead  # part of the B that is needed next, to fetch meanwhile
    Py_ssize_t ahead_step


cdef inline void multiply_tile(const Product* p, const Tile* tile, int rows, int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef vec[WIDEST] weights
    cdef vec value
    cdef const real* a[TILE_ROWS]
    cdef const real* b = tile.b
    cdef const Run* run = p.runs
    cdef const char* ahead = tile.ahead
    cdef Py_ssize_t k, stop, left = tile.depth
    cdef int i, j
    clear_sums(sums, rows * vectors)
    for i in range(rows):
        a[i] = p.a + tile.row_at[i]
    while left:
        k = run.start
        stop = k + run.length
        left -= run.length
        run += 1
        while True:
            for j in range(vectors):
                weights[j] = v_load(b + j // PANEL_VECTORS * p.panel_stride + j % PANEL_VECTORS * LANES)
            for i in range(rows):
                value = v_all(a[i][k])
                for j in range(vectors):
                    sums[i * vectors + j] = v_fma(value, weights[j], sums[i * vectors + j])
            prefetch_far(ahead)
            ahead += tile.ahead_step
            b += p.b_step
            k += 1
            if k == stop:
                break
    if tile.add:
        store_sums(sums, rows, vectors, tile.c, p.c_stride, LANES, True)
    else:
        store_sums(sums, rows, vectors, tile.c, p.c_stride, LANES, False)


cdef inline void multiply_rows(const Product* p, const Tile* tile, int rows, int vectors) noexcept nogil:
    if rows == 1 and vectors == 8:
        multiply_tile(p, tile, rows, 8)
    elif (rows <= 2 or PANEL_VECTORS == 4) and vectors == 4:
        multiply_tile(p, tile, rows, 4)
    elif PANEL_VECTORS == 4 and vectors == 3:
        multiply_tile(p, tile, rows, 3)
    elif vectors == 2:
        multiply_tile(p, tile, rows, 2)
    else:
        multiply_tile(p, tile, rows, 1)


cdef void multiply_any_tile(const Product* p, const Tile* tile, int rows, int vectors) noexcept nogil:
    if rows == 6:
        multiply_rows(p, tile, 6, vectors)
    elif rows == 5:
        multiply_rows(p, tile, 5, vectors)
    elif rows == 4:
        multiply_rows(p, tile, 4, vectors)
    elif rows == 3:
        multiply_rows(p, tile, 3, vectors)
    elif rows == 2:
        multiply_rows(p, tile, 2, vectors)
    else:
        multiply_rows(p, tile, 1, vectors)


cdef void multiply_chunk(const Product* p, Py_ssize_t depth, bint add, const real* next_b) noexcept nogil:
    """Multiply over `depth` rows of B, few enough that a panel of them stays in cache and their sum is accurate."""
    cdef int tiles = (<int>p.rows + TILE_ROWS - 1) // TILE_ROWS
    cdef int shorter = <int>p.rows // tiles, taller_tiles = <int>p.rows % tiles
    cdef int index, rows, vectors
    cdef Py_ssize_t done = 0
    cdef Tile tile
    tile.depth, tile.add, tile.b = depth, add, p.b
    tile.ahead_step = min(<int>CACHE_LINE, (<int>(PANEL * sizeof(real)) + tiles - 1) // tiles)
    while done < p.vectors:
        vectors = min(p.vectors - done, <Py_ssize_t>PANEL_VECTORS)
        if p.rows <= 2 and p.vectors - done >= WIDEST // p.rows:
            vectors = WIDEST // p.rows
        tile.row_at, tile.c = p.row_at, p.c + done * LANES
        done += vectors
        tile.ahead = <const char*>(p.b + done // PANEL_VECTORS * p.panel_stride if done < p.vectors else next_b)
        for index in range(tiles):
            rows = shorter + (index < taller_tiles)
            multiply_any_tile(p, &tile, rows, vectors)
            tile.row_at += rows
            tile.c += rows * p.c_stride
            tile.ahead += tile.ahead_step * depth
        tile.b = p.b + done // PANEL_VECTORS * p.panel_stride


cdef void multiply(Product* p, Py_ssize_t depth, Py_ssize_t chunk) noexcept nogil:
    """C = A @ B for packed B, and move `runs` and `b` past it. No run crosses a multiple of `chunk`."""
    cdef Py_ssize_t left, done = 0
    while done < depth:
        left = min(chunk, depth - done)
        multiply_chunk(p, left, done > 0, p.b + left * PANEL)
        p.b += left * PANEL
        done += left
        while left:
            left -= p.runs.length
            p.runs += 1
