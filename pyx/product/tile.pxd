# The micro-kernel: a tile of C += A @ B in registers. B comes in panels of PANEL columns. A row of A may start
# anywhere and be scattered over runs, which is how a convolution reads its windows with no im2col buffer.
#
# It assumes at least one row and one term, that B and C are whole vectors wide, and that no run is empty.
from common.activation cimport floored
from common.integers cimport ceil_div, round_up
from common.vector cimport (CACHE_LINE, LANES, REGISTERS, opaque, opaque_index, out_of_line, prefetch_far, real, v_all,
                            v_fma, v_load, v_once, v_store, vec)

cdef enum:
    TILE_ROWS = 6
    PANEL_VECTORS = REGISTERS // 8
    PANEL = PANEL_VECTORS * LANES
    WIDEST = 8  # vectors in a tile of one row: enough independent sums to hide the latency of an FMA

cdef struct Run:  # consecutive elements in each row of A
    Py_ssize_t start, length

cdef struct Fetch:  # cache lines that will be needed after the product, to ask for a few at a time meanwhile
    const char** next
    const char** stop
    Py_ssize_t rate

cdef struct Outlet:  # where finished sums go straight from registers, in place of C
    real* y
    const Py_ssize_t* row_at  # in y and the residual
    const real* scale  # or NULL for no epilogue at all
    const real* bias
    const real* residual  # or NULL
    real floor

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
    const Outlet* outlet  # or NULL


cdef inline Product packed_product(const real* a, const Py_ssize_t* row_at, Py_ssize_t rows, const Run* runs,
                                   const real* b, Py_ssize_t panel_stride, Py_ssize_t columns, real* c) noexcept nogil:
    """For a B in panels, and a dense C whose rows are whole vectors."""
    return Product(a=a, row_at=row_at, rows=rows, runs=runs, b=b, b_step=PANEL, panel_stride=panel_stride,
                   vectors=ceil_div(columns, LANES), c=c, c_stride=round_up(columns, LANES), fetch=NULL, outlet=NULL)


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


cdef inline void add_rows(vec* sums, int rows, int vectors, const real* c, Py_ssize_t stride) noexcept nogil:
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            sums[i * vectors + j] += v_load(c + j * LANES)
        c = opaque(c + stride)


cdef inline void store_sums(const vec* sums, int rows, int vectors, real* c, Py_ssize_t stride) noexcept nogil:
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            v_store(c + j * LANES, sums[i * vectors + j])
        c = <real*>opaque(c + stride)


cdef inline void apply_epilogue(const Outlet* outlet, vec* sums, const Py_ssize_t* row_at, Py_ssize_t column, int rows,
                                int vectors) noexcept nogil:
    cdef real floor = outlet.floor
    cdef vec scale, bias
    cdef int i, j
    for j in range(vectors):
        scale, bias = v_load(outlet.scale + column + j * LANES), v_load(outlet.bias + column + j * LANES)
        for i in range(rows):
            sums[i * vectors + j] = v_fma(sums[i * vectors + j], scale, bias)
    if outlet.residual:
        for i in range(rows):
            add_rows(sums + i * vectors, 1, vectors, outlet.residual + column + row_at[i], 0)
    for i in range(rows * vectors):
        sums[i] = floored(sums[i], floor)


cdef inline void let_out(const Outlet* outlet, vec* sums, Py_ssize_t row, Py_ssize_t column, int rows,
                         int vectors) noexcept nogil:
    cdef const Py_ssize_t* row_at = outlet.row_at + opaque_index(row)
    cdef real* y = outlet.y + column
    cdef int i
    if outlet.scale:
        apply_epilogue(outlet, sums, row_at, column, rows, vectors)
    for i in range(rows):
        store_sums(sums + i * vectors, 1, vectors, y + row_at[i], 0)


cdef struct Tile:  # the part of C that is in registers, and the way to the next such part
    Py_ssize_t row, column
    const real* b
    Py_ssize_t depth
    bint add
    const char* ahead  # part of the B that is needed next, to fetch meanwhile
    Py_ssize_t ahead_step
    Py_ssize_t row_jump, column_jump, b_jump, ahead_jump  # to the next tile


cdef inline void add_term(vec* sums, const real** a, Py_ssize_t k, const real* b, Py_ssize_t panel_stride, int rows,
                          int vectors) noexcept nogil:
    """The shorter side of the tile is held in registers while the longer passes by."""
    cdef vec[WIDEST] weights
    cdef vec[TILE_ROWS] values
    cdef int outer, inner, i, j
    for outer in range(max(rows, vectors)):
        for inner in range(min(rows, vectors)):
            i, j = (outer if rows >= vectors else inner), (inner if rows >= vectors else outer)
            if j == 0:
                values[i] = v_all(a[i][k])
            if i == 0:
                weights[j] = v_load(b + j // PANEL_VECTORS * panel_stride + j % PANEL_VECTORS * LANES)
                weights[j] = v_once(weights[j]) if rows > 1 else weights[j]
            sums[i * vectors + j] = v_fma(values[i], weights[j], sums[i * vectors + j])


cdef inline void multiply_tile(const Product* p, const Tile* tile, int rows, int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* a[TILE_ROWS]
    cdef const real* b = tile.b
    cdef const Run* run = p.runs
    cdef const char* ahead = tile.ahead
    cdef Py_ssize_t k, stop, left = tile.depth
    cdef int i
    clear_sums(sums, rows * vectors)
    for i in range(rows):
        a[i] = opaque(p.a + p.row_at[tile.row + i])
    while True:
        k = run.start
        stop = k + run.length
        left -= run.length
        run += 1
        while True:
            add_term(sums, a, k, b, p.panel_stride, rows, vectors)
            prefetch_far(ahead)
            ahead += tile.ahead_step
            b += p.b_step
            k += 1
            if k == stop:
                break
        if left == 0:
            break
    cdef real* c = p.c + tile.row * p.c_stride + tile.column
    if tile.add:
        add_rows(sums, rows, vectors, c, p.c_stride)
    if p.outlet:
        let_out(p.outlet, sums, tile.row, tile.column, rows, vectors)
    else:
        store_sums(sums, rows, vectors, c, p.c_stride)


cdef inline void multiply_tiles(const Product* p, Tile* tile, int count, int rows, int vectors) noexcept nogil:
    while count:
        if p.fetch:
            fetch_some(p.fetch)
        multiply_tile(p, tile, rows, vectors)
        tile.row += tile.row_jump
        tile.column += tile.column_jump
        tile.b += tile.b_jump
        tile.ahead += tile.ahead_jump
        count -= 1


cdef inline void multiply_rows(const Product* p, Tile* tile, int count, int rows, int vectors) noexcept nogil:
    if rows == 1 and vectors == 8:
        multiply_tiles(p, tile, count, rows, 8)
    elif (rows <= 3 or PANEL_VECTORS == 4) and vectors == 4:
        multiply_tiles(p, tile, count, rows, 4)
    elif (rows <= 4 or PANEL_VECTORS == 4) and vectors == 3:
        multiply_tiles(p, tile, count, rows, 3)
    elif vectors == 2:
        multiply_tiles(p, tile, count, rows, 2)
    else:
        multiply_tiles(p, tile, count, rows, 1)


cdef inline out_of_line multiply_any_tiles(const Product* p, Tile* tile, int count, int rows,
                                           int vectors) noexcept nogil:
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
        tile.row_jump, tile.column_jump, tile.b_jump = rows, 0, 0
        tile.ahead_jump = tile.ahead_step * tile.depth
        multiply_any_tiles(p, tile, count, rows, vectors)


cdef inline Py_ssize_t multiply_across(const Product* p, Tile* tile, int vectors) noexcept nogil:
    """Take few rows through as many whole tiles as there are, and tell how many vectors that was."""
    tile.row_jump, tile.column_jump, tile.b_jump = 0, vectors * LANES, vectors // PANEL_VECTORS * p.panel_stride
    tile.ahead_jump = tile.b_jump * sizeof(real) if tile.ahead_step else 0
    tile.ahead += tile.ahead_jump
    multiply_any_tiles(p, tile, <size_t>p.vectors // vectors, p.rows, vectors)
    return <size_t>p.vectors // vectors * vectors


cdef inline out_of_line multiply_chunk(const Product* p, Py_ssize_t depth, bint add, const real* next_b) noexcept nogil:
    """Multiply over `depth` rows of B, few enough that a panel of them stays in cache and their sum is accurate.

    Each panel is fetched while the one before is in use, and then `next_b`; or nothing is, if that is NULL.
    """
    cdef int tiles = (<int>p.rows + TILE_ROWS - 1) // TILE_ROWS
    cdef int vectors, shorter = <int>p.rows // tiles, taller_tiles = <int>p.rows % tiles
    cdef Py_ssize_t done = 0
    cdef Tile tile = Tile(row=0, column=0, b=p.b, depth=depth, add=add, ahead=<const char*>p.b, ahead_step=0,
                          row_jump=0, column_jump=0, b_jump=0, ahead_jump=0)
    if next_b:
        tile.ahead_step = min(<int>CACHE_LINE, (<int>(PANEL * sizeof(real)) + tiles - 1) // tiles)
    if p.rows == 1:
        done = multiply_across(p, &tile, WIDEST)
    elif p.rows <= 3:
        done = multiply_across(p, &tile, WIDEST // 2)
    elif tiles == 1 and not next_b:
        done = multiply_across(p, &tile, PANEL_VECTORS)
    while done < p.vectors:
        vectors = min(p.vectors - done, <Py_ssize_t>PANEL_VECTORS)
        if PANEL_VECTORS == 2 and p.vectors - done == 3:  # a last lone vector would wait on latency
            vectors, tiles = 3, (<int>p.rows + 3) // 4
            shorter, taller_tiles = <int>p.rows // tiles, <int>p.rows % tiles
        tile.row, tile.column, tile.b = 0, done * LANES, p.b + <size_t>done // PANEL_VECTORS * p.panel_stride
        done += vectors
        if next_b:
            tile.ahead = <const char*>(tile.b + p.panel_stride if done < p.vectors else next_b)
        multiply_down(p, &tile, taller_tiles, shorter + 1, vectors)
        multiply_down(p, &tile, tiles - taller_tiles, shorter, vectors)


cdef inline out_of_line multiply_more(Product* p, Py_ssize_t depth, Py_ssize_t chunk, bint add,
                                      const real* next_b) noexcept nogil:
    """C = A @ B for packed B, or C += that, and move `runs` past it. No run crosses a multiple of `chunk`."""
    cdef Py_ssize_t left, done = 0
    cdef const Outlet* outlet = p.outlet
    while done < depth:
        left = min(chunk, depth - done)
        done += left
        p.outlet = outlet if done == depth else NULL
        if p.rows:
            multiply_chunk(p, left, add, next_b if done == depth else p.b + left * PANEL)
        p.b, add = p.b + left * PANEL, True
        while left:
            left -= p.runs.length
            p.runs += 1


cdef inline void multiply(Product* p, Py_ssize_t depth, Py_ssize_t chunk) noexcept nogil:
    multiply_more(p, depth, chunk, False, p.b + depth * PANEL)
