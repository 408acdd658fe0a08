# What all engines share: cutting a product into tiles, fetching ahead, and letting a finished tile out.
from common.activation cimport floored
from common.vector cimport CACHE_LINE, LANES, opaque_index, prefetch_far, real, v_fma, v_load, v_store, vec
from product.engine cimport Fetch, Outlet, Product, cell, cell_at, row_stride_at
from product.registers cimport PANEL, PANEL_VECTORS, TALLEST, TILE_ROWS, WIDEST, add_rows, store_sums

cdef enum:
    FEW_ROWS = 3  # so few take tiles that are twice as wide as AVX2's panel, which gains 20 to 100%

cdef struct Tiles:  # a series of tiles of one size
    Py_ssize_t row, column  # of the current tile, in C
    const cell* b
    Py_ssize_t b_stride  # from one row of B to the next
    Py_ssize_t panel_gap  # from the tile's first panel to its second, if it has one
    Py_ssize_t gap_change  # with each row of B, if the second panel is narrower
    Py_ssize_t depth
    bint add
    const char* ahead  # part of the B that is needed next, to fetch meanwhile
    Py_ssize_t ahead_step
    Py_ssize_t row_jump, column_jump, b_jump, ahead_jump  # to the next tile

# An engine's micro-kernel, for `count` tiles. It calls `next_tile` after each.
ctypedef void (*TileLoop)(const Product* p, Tiles* tiles, int count, int rows, int vectors) noexcept nogil


cdef inline bint spans_ragged_panels(int vectors) noexcept nogil:
    """Whether a tile of so many vectors may end in the narrower last panel, having started in a whole one."""
    return PANEL_VECTORS == 2 and vectors == 3


cdef inline int tallest_tile(int vectors) noexcept nogil:
    if vectors == 1:
        return TALLEST
    return TILE_ROWS * PANEL_VECTORS // 3 if spans_ragged_panels(vectors) else TILE_ROWS


cdef inline void fetch_some(Fetch* fetch) noexcept nogil:
    cdef const char** line = fetch.next
    cdef const char** stop = line + min(fetch.rate, fetch.stop - line)
    fetch.next = stop
    while line < stop:
        prefetch_far(line[0])
        line += 1


cdef inline int lines_for_a_term(int rows, int vectors) noexcept nogil:
    """That a tile fetches of the next B.

    With AVX-512, one would leave a part unfetched unless there are four tiles. That costs ResNet-18 10 to 15%.
    """
    if rows < FEW_ROWS or vectors * sizeof(vec) <= 2 * CACHE_LINE:
        return 1
    return vectors * sizeof(vec) // CACHE_LINE


cdef inline void fetch_ahead(const char* ahead, int rows, int vectors) noexcept nogil:
    """A micro-kernel calls this for each term, and then moves on by `ahead_step`."""
    cdef int line
    for line in range(lines_for_a_term(rows, vectors)):
        prefetch_far(ahead + line * CACHE_LINE)


cdef inline void next_tile(const Product* p, Tiles* tiles) noexcept nogil:
    if p.fetch:
        fetch_some(p.fetch)
    tiles.row += tiles.row_jump
    tiles.column += tiles.column_jump
    tiles.b += tiles.b_jump
    tiles.ahead += tiles.ahead_jump


cdef inline void apply_epilogue(const Outlet* outlet, vec* sums, const Py_ssize_t* row_at, Py_ssize_t column, int rows,
                                int vectors) noexcept nogil:
    cdef real floor = outlet.floor
    cdef vec scale, bias
    cdef int i, j
    for j in range(vectors):
        scale = v_load(outlet.scale + column + j * LANES)
        bias = v_load(outlet.bias + column + j * LANES)
        for i in range(rows):
            sums[i * vectors + j] = v_fma(sums[i * vectors + j], scale, bias)
    if outlet.residual:
        for i in range(rows):
            add_rows(sums + i * vectors, 1, vectors, outlet.residual + column + row_at[i], 0)
    for i in range(rows * vectors):
        sums[i] = floored(sums[i], floor)


cdef inline void let_out(const Outlet* outlet, vec* sums, const Tiles* tiles, int rows, int vectors) noexcept nogil:
    cdef const Py_ssize_t* row_at = outlet.row_at + opaque_index(tiles.row)
    cdef real* y = outlet.y + tiles.column
    cdef int i
    if outlet.scale:
        apply_epilogue(outlet, sums, row_at, tiles.column, rows, vectors)
    for i in range(rows):
        store_sums(sums + i * vectors, 1, vectors, y + row_at[i], 0)


cdef inline void finish_tile(const Product* p, const Tiles* tiles, vec* sums, bint add, int rows,
                             int vectors) noexcept nogil:
    cdef real* c = p.c + tiles.row * p.c_stride + tiles.column
    if add:
        add_rows(sums, rows, vectors, c, p.c_stride)
    if p.outlet:
        let_out(p.outlet, sums, tiles, rows, vectors)
    else:
        store_sums(sums, rows, vectors, c, p.c_stride)


cdef inline void add_to_panels(const vec* sums, real* c, Py_ssize_t panel_stride, bint add, int rows,
                               int vectors) noexcept nogil:
    """Finish a tile of an outer product."""
    cdef real* target
    cdef int i, j
    for i in range(rows):
        for j in range(vectors):
            target = c + j // PANEL_VECTORS * panel_stride + i * PANEL + j % PANEL_VECTORS * LANES
            v_store(target, sums[i * vectors + j] + v_load(target) if add else sums[i * vectors + j])


cdef inline int next_height(Py_ssize_t left, int most) noexcept nogil:
    """The last two tiles share their rows evenly, so that neither is very short."""
    if left <= most:
        return left
    return most if left >= 2 * most else (left + 1) // 2


cdef inline void start_column(const Product* p, Tiles* tiles, Py_ssize_t column) noexcept nogil:
    cdef Py_ssize_t in_b = p.b_column + column, second_panel = in_b + PANEL_VECTORS * LANES
    tiles.row, tiles.column = 0, column
    tiles.b = cell_at(&p.b, p.b_row, in_b)
    tiles.b_stride = row_stride_at(&p.b, in_b)
    tiles.panel_gap = cell_at(&p.b, p.b_row, second_panel) - tiles.b
    tiles.gap_change = row_stride_at(&p.b, second_panel) - tiles.b_stride


cdef inline Py_ssize_t go_across(const Product* p, Tiles* tiles, int vectors, bint fetches,
                                 TileLoop loop) noexcept nogil:
    """Take few rows through as many whole tiles as there are, and tell how many vectors that was."""
    cdef int count = <size_t>p.vectors // vectors
    start_column(p, tiles, 0)
    tiles.row_jump, tiles.column_jump = 0, vectors * LANES
    tiles.b_jump = vectors // PANEL_VECTORS * p.b.panel_stride
    tiles.ahead_step = tiles.ahead_jump = 0
    if fetches:
        tiles.ahead_step, tiles.ahead_jump = CACHE_LINE, tiles.b_jump * sizeof(cell)
    tiles.ahead = <const char*>tiles.b + tiles.ahead_jump
    loop(p, tiles, count, p.rows, vectors)
    return count * vectors


cdef inline void share_fetching(Tiles* tiles, const cell* next_b, int down, int vectors) noexcept nogil:
    """The `down` tiles of a column each fetch a share of the next column."""
    cdef int share = (vectors * <int>sizeof(vec) + down - 1) // down  # bytes for each term
    tiles.ahead = <const char*>next_b
    if not next_b:
        tiles.ahead, tiles.ahead_step, tiles.ahead_jump = <const char*>tiles.b, 0, 0
    elif vectors * LANES < tiles.b_stride:  # the rest of each row is another task's
        tiles.ahead_step, tiles.ahead_jump = tiles.b_stride * sizeof(cell), share
    else:
        tiles.ahead_step = min(share, CACHE_LINE * lines_for_a_term(TILE_ROWS, vectors))
        tiles.ahead_jump = tiles.ahead_step * tiles.depth


cdef inline void go_down(const Product* p, Tiles* tiles, int count, int vectors, TileLoop loop) noexcept nogil:
    """Take all rows through one column of `count` tiles, which differ in height by at most one."""
    cdef int rows = <int>p.rows // count, taller = <int>p.rows % count
    tiles.column_jump = tiles.b_jump = 0
    if taller:
        tiles.row_jump = rows + 1
        loop(p, tiles, taller, rows + 1, vectors)
    tiles.row_jump = rows
    loop(p, tiles, count - taller, rows, vectors)


cdef inline void for_each_tile(const Product* p, Py_ssize_t depth, bint add, const cell* next_b,
                               TileLoop loop) noexcept nogil:
    """`Engine.multiply`, given its micro-kernel. Each panel is fetched while the one before is in use.

    That gains 17 to 46% where few rows meet weights from memory.
    """
    cdef int vectors, down
    cdef Py_ssize_t done = 0
    cdef Tiles tiles
    tiles.depth, tiles.add = depth, add
    if p.rows == 1:
        done = go_across(p, &tiles, WIDEST, next_b != NULL, loop)
    elif p.rows <= FEW_ROWS:
        done = go_across(p, &tiles, WIDEST // 2, next_b != NULL, loop)
    elif p.rows <= TILE_ROWS and not next_b:  # this gains 10 to 35% on a weight that is read in place
        done = go_across(p, &tiles, PANEL_VECTORS, False, loop)
    while done < p.vectors:
        vectors = min(p.vectors - done, <Py_ssize_t>PANEL_VECTORS)
        if spans_ragged_panels(p.vectors - done):  # a last lone vector would wait on latency, and cost 12%
            vectors = 3
        start_column(p, &tiles, done * LANES)
        done += vectors
        down = (<int>p.rows + tallest_tile(vectors) - 1) // tallest_tile(vectors)
        if next_b and done < p.vectors:
            share_fetching(&tiles, tiles.b + tiles.panel_gap, down, PANEL_VECTORS)
        else:
            share_fetching(&tiles, next_b, down, min(vectors, <int>PANEL_VECTORS))
        go_down(p, &tiles, down, vectors, loop)
