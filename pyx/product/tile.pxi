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

cdef struct Fetch:  # cache lines that will be needed after the product, to ask for a few at a time meanwhile
    const char** next
    const char** stop
    Py_ssize_t rate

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
    Fetch* fetch  # or NULL


cdef inline void fetch_some(Fetch* fetch) noexcept nogil:
    cdef const char** line = fetch.next
    cdef const char** stop = line + min(fetch.rate, fetch.stop - line)
    fetch.next = stop
    while line < stop:
        prefetch_far(line[0])
        line += 1


cdef inline void clear_sums(vec* sums, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        sums[i] = v_all(0)


cdef inline void store_sums(vec* sums, int rows, int vectors, real* c, Py_ssize_t stride, bint add) noexcept nogil:
    cdef const real* row = c
    cdef int i, j
    if add:
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] += v_load(row + j * LANES)
            row = opaque(row + stride)
    for i in range(rows):
        for j in range(vectors):
            v_store(c + j * LANES, sums[i * vectors + j])
        c = <real*>opaque(c + stride)


cdef struct Tile:
    const Py_ssize_t* row_at
    const real* b
    real* c
    Py_ssize_t depth
    bint add
    const char* ahead  # part of the B that is needed next, to fetch meanwhile
    Py_ssize_t ahead_step
    Py_ssize_t row_jump, b_jump, c_jump, ahead_jump  # to the next tile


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
        a[i] = opaque(p.a + tile.row_at[i])
    while True:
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
        if left == 0:
            break
    store_sums(sums, rows, vectors, tile.c, p.c_stride, tile.add)


cdef inline void multiply_tiles(const Product* p, Tile* tile, int count, int rows, int vectors) noexcept nogil:
    while count:
        if p.fetch:
            fetch_some(p.fetch)
        multiply_tile(p, tile, rows, vectors)
        tile.row_at += tile.row_jump
        tile.b += tile.b_jump
        tile.c += tile.c_jump
        tile.ahead += tile.ahead_jump
        count -= 1


cdef inline void multiply_rows(const Product* p, Tile* tile, int count, int rows, int vectors) noexcept nogil:
    if rows == 1 and vectors == 8:
        multiply_tiles(p, tile, count, rows, 8)
    elif (rows <= 2 or PANEL_VECTORS == 4) and vectors == 4:
        multiply_tiles(p, tile, count, rows, 4)
    elif (rows <= 4 or PANEL_VECTORS == 4) and vectors == 3:
        multiply_tiles(p, tile, count, rows, 3)
    elif vectors == 2:
        multiply_tiles(p, tile, count, rows, 2)
    else:
        multiply_tiles(p, tile, count, rows, 1)


cdef void multiply_any_tiles(const Product* p, Tile* tile, int count, int rows, int vectors) noexcept nogil:
    if rows == 6:
        multiply_rows(p, tile, count, 6, vectors)
    elif rows == 5:
        multiply_rows(p, tile, count, 5, vectors)
    elif rows == 4:
        multiply_rows(p, tile, count, 4, vectors)
    elif rows == 3:
        multiply_rows(p, tile, count, 3, vectors)
    elif rows == 2:
        multiply_rows(p, tile, count, 2, vectors)
    else:
        multiply_rows(p, tile, count, 1, vectors)


cdef inline void multiply_down(const Product* p, Tile* tile, int count, int rows, int vectors) noexcept nogil:
    if count:
        tile.row_jump, tile.b_jump, tile.c_jump = rows, 0, rows * p.c_stride
        tile.ahead_jump = tile.ahead_step * tile.depth
        multiply_any_tiles(p, tile, count, rows, vectors)


cdef inline Py_ssize_t multiply_across(const Product* p, Tile* tile, int vectors) noexcept nogil:
    """Take few rows through as many whole tiles as there are, and tell how many vectors that was."""
    tile.row_jump, tile.b_jump, tile.c_jump = 0, vectors // PANEL_VECTORS * p.panel_stride, vectors * LANES
    tile.ahead_jump = tile.b_jump * sizeof(real) if tile.ahead_step else 0
    tile.ahead += tile.ahead_jump
    multiply_any_tiles(p, tile, <size_t>p.vectors // vectors, p.rows, vectors)
    return <size_t>p.vectors // vectors * vectors


cdef void multiply_chunk(const Product* p, Py_ssize_t depth, bint add, const real* next_b) noexcept nogil:
    """Multiply over `depth` rows of B, few enough that a panel of them stays in cache and their sum is accurate.

    Each panel is fetched while the one before is in use, and then `next_b`; or nothing is, if that is NULL.
    """
    cdef int tiles = (<int>p.rows + TILE_ROWS - 1) // TILE_ROWS
    cdef int vectors, shorter = <int>p.rows // tiles, taller_tiles = <int>p.rows % tiles
    cdef Py_ssize_t done = 0
    cdef Tile tile = Tile(p.row_at, p.b, p.c, depth, add, <const char*>p.b, 0, 0, 0, 0, 0)
    if next_b:
        tile.ahead_step = min(<int>CACHE_LINE, (<int>(PANEL * sizeof(real)) + tiles - 1) // tiles)
    if p.rows == 1:
        done = multiply_across(p, &tile, WIDEST)
    elif p.rows == 2:
        done = multiply_across(p, &tile, WIDEST // 2)
    elif tiles == 1 and not next_b:
        done = multiply_across(p, &tile, PANEL_VECTORS)
    while done < p.vectors:
        vectors = min(p.vectors - done, <Py_ssize_t>PANEL_VECTORS)
        if PANEL_VECTORS == 2 and p.vectors - done == 3:  # a last lone vector would wait on latency
            vectors, tiles = 3, (<int>p.rows + 3) // 4
            shorter, taller_tiles = <int>p.rows // tiles, <int>p.rows % tiles
        tile.row_at, tile.b, tile.c = p.row_at, p.b + <size_t>done // PANEL_VECTORS * p.panel_stride, p.c + done * LANES
        done += vectors
        if next_b:
            tile.ahead = <const char*>(tile.b + p.panel_stride if done < p.vectors else next_b)
        multiply_down(p, &tile, taller_tiles, shorter + 1, vectors)
        multiply_down(p, &tile, tiles - taller_tiles, shorter, vectors)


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
