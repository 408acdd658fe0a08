"""The engine of fast precision. It rounds both operands to int16, which x86 multiplies twice as fast as float32.

rounding.pxd makes the operands, and this file multiplies them.
"""
from common.integers cimport ceil_div, round_up
from common.vector cimport LANES, opaque, real, v_abs, v_all, v_highest, v_load, v_max, v_once, vec
from product.engine cimport Engine, Outer, Product, Run, cell, engine_capsule
from product.gains cimport FAINTEST_GAIN
from product.registers cimport (PANEL, PANEL_VECTORS, TALLEST, TILE_ROWS, WIDEST, add_rows, clear_sums, for_tile_size,
                                store_sums)
from product.rounding cimport (LENGTH_OF_A, LENGTH_OF_B, Columns, format_for, inverse_of, pack, packing_room,
                               round_columns, round_rows)
from product.tiles cimport (Tiles, add_to_panels, fetch_ahead, finish_tile, for_each_tile, next_height, next_tile,
                            spans_ragged_panels)

cdef extern from *:
    """
    #include <cpuid.h>
    #if X86_BYTES == 64
    #define VNNI_PREFIX ""
    #define MADD(a, b) _mm512_madd_epi16((__m512i)(a), (__m512i)(b))
    #elif X86_BYTES == 32
    #define VNNI_PREFIX "%{vex%} "
    #define MADD(a, b) _mm256_madd_epi16((__m256i)(a), (__m256i)(b))
    #else /* the build that stands in for another CPU's vectors */
    #define LOW_HALF(v) (i_shifted(v, 16) >> 16)
    #define MADD(a, b) ((uvec)(LOW_HALF(a) * LOW_HALF(b)) + (uvec)(((a) >> 16) * ((b) >> 16)))
    #endif
    static int cpu_has_vnni(void) {
        unsigned a, b, c, d;
        if (X86_BYTES == 64) return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c >> 11 & 1;
        return X86_BYTES == 32 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    }
    /* The instruction is written out, so that one build serves CPUs with and without it. */
    PRIMITIVE vec add_pairs(vec sums, vec a, vec b, int vnni) {
    #if X86_BYTES
        if (vnni) { __asm__(VNNI_PREFIX "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b)); return sums; }
    #endif
        return v_once((vec)((uvec)sums + (uvec)MADD((ivec)a, (ivec)b)));
    }
    PRIMITIVE vec to_reals(vec sums) { return __builtin_convertvector((ivec)sums, vec); }
    """
    # Cells and int32 sums travel as the bits of a `vec`.
    bint cpu_has_vnni() nogil
    vec add_pairs(vec sums, vec a, vec b, bint vnni) nogil  # each lane's two products
    vec to_reals(vec sums) nogil

cdef enum:
    OUTER_COLUMNS = 48  # of A, that an outer product rounds at a time: whole tiles and whole vectors


cdef inline void add_cell(vec* sums, const real** a, Py_ssize_t k, const real* b, Py_ssize_t panel_gap, bint vnni,
                          int rows, int vectors) noexcept nogil:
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
                weights[j] = v_once(v_load(b + j // PANEL_VECTORS * panel_gap + j % PANEL_VECTORS * LANES))
            sums[i * vectors + j] = add_pairs(sums[i * vectors + j], values[i], weights[j], vnni)


cdef inline void scale_sums(vec* sums, const real** a, Py_ssize_t k, const real* b, Py_ssize_t panel_gap, int rows,
                            int vectors) noexcept nogil:
    """By the cells that end a segment. The product of the two scales alone could underflow."""
    cdef vec scale
    cdef int i, j
    for i in range(rows):
        scale = v_all(a[i][k])
        for j in range(vectors):
            sums[i * vectors + j] = (to_reals(sums[i * vectors + j]) * scale
                                     * v_load(b + j // PANEL_VECTORS * panel_gap + j % PANEL_VECTORS * LANES))


cdef inline void multiply_tile(const Product* p, const Tiles* tiles, bint vnni, int rows, int vectors) noexcept nogil:
    """The micro-kernel. Between segments, the sums wait in C."""
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* a[TALLEST]
    cdef const real* b = <const real*>tiles.b
    cdef const Run* run = p.runs
    cdef const char* ahead = tiles.ahead
    cdef Py_ssize_t k = run.start, stop, left = tiles.depth, panel_gap = tiles.panel_gap
    cdef real* c
    cdef int i
    for i in range(rows):
        a[i] = opaque(<const real*>p.a + p.row_at[tiles.row + i])
    while True:
        clear_sums(sums, rows * vectors)
        stop = k + p.format.segment_cells - 1
        while True:
            add_cell(sums, a, k, b, panel_gap, vnni, rows, vectors)
            fetch_ahead(ahead, rows, vectors)
            ahead += tiles.ahead_step
            b += tiles.b_stride
            if spans_ragged_panels(vectors):
                panel_gap += tiles.gap_change
            k += 1
            if k == stop:
                break
        scale_sums(sums, a, k, b, panel_gap, rows, vectors)
        c = <real*>opaque(p.c + tiles.row * p.c_stride + tiles.column)
        if tiles.add or left < tiles.depth:
            add_rows(sums, rows, vectors, c, p.c_stride)
        left -= p.format.segment_cells
        if left == 0:
            break
        store_sums(sums, rows, vectors, c, p.c_stride)
        b += tiles.b_stride
        if spans_ragged_panels(vectors):
            panel_gap += tiles.gap_change
        k += 1
        if k == run.start + run.length:
            run += 1
            k = run.start
    finish_tile(p, tiles, sums, False, rows, vectors)


cdef inline void multiply_sized_tiles(const Product* p, Tiles* tiles, int count, bint vnni, int rows,
                                      int vectors) noexcept nogil:
    while count:
        multiply_tile(p, tiles, vnni, rows, vectors)
        next_tile(p, tiles)
        count -= 1


cdef void multiply_tiles(const Product* p, Tiles* tiles, int count, int rows, int vectors) noexcept nogil:
    for_tile_size(rows, vectors, multiply_sized_tiles, p, tiles, count, False)


cdef void multiply_tiles_by_vnni(const Product* p, Tiles* tiles, int count, int rows, int vectors) noexcept nogil:
    for_tile_size(rows, vectors, multiply_sized_tiles, p, tiles, count, True)


cdef void multiply(const Product* p, Py_ssize_t depth, bint add, const cell* next_b) noexcept nogil:
    for_each_tile(p, depth, add, next_b, multiply_tiles)


cdef void multiply_by_vnni(const Product* p, Py_ssize_t depth, bint add, const cell* next_b) noexcept nogil:
    for_each_tile(p, depth, add, next_b, multiply_tiles_by_vnni)


# The outer product. Its terms are one segment, and both operands are rounded here. B gives the gains.

cdef struct OuterTile:
    const real* a  # rows of OUTER_COLUMNS cells
    const real* b
    Py_ssize_t b_stride, pairs
    real* c
    Py_ssize_t panel_stride
    bint add


cdef inline void outer_tile(OuterTile t, bint vnni, int rows, int vectors) noexcept nogil:
    cdef vec[TILE_ROWS * PANEL_VECTORS] sums
    cdef const real* a[TALLEST]
    cdef const real* stop = t.a + t.pairs * OUTER_COLUMNS
    cdef int i
    clear_sums(sums, rows * vectors)
    while True:
        for i in range(rows):
            a[i] = t.a + i
        add_cell(sums, a, 0, t.b, PANEL, vnni, rows, vectors)
        t.a += OUTER_COLUMNS
        t.b += t.b_stride
        if t.a == stop:
            break
    scale_sums(sums, a, OUTER_COLUMNS, t.b, PANEL, rows, vectors)
    add_to_panels(sums, t.c, t.panel_stride, t.add, rows, vectors)


cdef inline void outer_tiles(OuterTile t, Py_ssize_t columns, Py_ssize_t all_vectors, bint vnni) noexcept nogil:
    cdef OuterTile tile = t
    cdef Py_ssize_t done, vector
    cdef int rows, vectors
    for vector from 0 <= vector < all_vectors by PANEL_VECTORS:
        vectors, done = min(all_vectors - vector, <Py_ssize_t>PANEL_VECTORS), 0
        tile.b = t.b + vector * LANES * (t.pairs + 1)
        while done < columns:
            rows = next_height(columns - done, TALLEST if vectors == 1 else TILE_ROWS)
            tile.a, tile.c = t.a + done, t.c + vector // PANEL_VECTORS * t.panel_stride + done * PANEL
            for_tile_size(rows, vectors, outer_tile, tile, vnni)
            done += rows


cdef Py_ssize_t outer_room(Py_ssize_t terms, Py_ssize_t columns) noexcept nogil:
    return (terms // 2 + 2) * (OUTER_COLUMNS + round_up(columns, PANEL)) + 2 * round_up(terms, LANES)


cdef void round_outer_b(const Outer* p, Columns c, real* gains, real* inverses) noexcept nogil:
    """Each term's gain is its largest magnitude. The cells are whole panels."""
    cdef Py_ssize_t term, vector
    cdef vec peaks
    for term in range(p.terms):
        peaks = v_all(0)
        for vector in range(p.vectors):
            peaks = v_max(v_abs(v_load(p.b + p.b_at[term] + vector * LANES)), peaks)
        gains[term] = v_highest(peaks)
    for term in range(p.terms):
        gains[term] = gains[term] if gains[term] > FAINTEST_GAIN else 0
        inverses[term] = inverse_of(gains[term])
    c.row_at, c.factors, c.length, c.stride = p.b_at, inverses, LENGTH_OF_B, PANEL
    for vector from 0 <= vector < p.vectors by PANEL_VECTORS:
        c.values = p.b + vector * LANES
        round_columns(c, min(p.vectors - vector, <Py_ssize_t>PANEL_VECTORS))
        c.cells += (c.pairs + 1) * PANEL


cdef inline void multiply_outer_by(const Outer* p, bint vnni) noexcept nogil:
    cdef real* gains = p.room
    cdef real* inverses = gains + round_up(p.terms, LANES)
    cdef const Run* run = p.runs
    cdef Py_ssize_t done, columns, row = 0
    cdef Columns c
    c.terms, c.pairs = p.terms, max(ceil_div(p.terms, 2), 1)
    cdef real* a_cells = inverses + round_up(p.terms, LANES)
    c.cells = a_cells + (c.pairs + 1) * OUTER_COLUMNS
    cdef OuterTile t = OuterTile(a=a_cells, b=c.cells, b_stride=PANEL, pairs=c.pairs, c=p.c,
                                 panel_stride=p.panel_stride, add=p.add)
    round_outer_b(p, c, gains, inverses)
    c.row_at, c.factors, c.length, c.cells, c.stride = p.a_at, gains, LENGTH_OF_A, a_cells, OUTER_COLUMNS
    while row < p.rows:
        for done from 0 <= done < run.length by OUTER_COLUMNS:
            columns = min(run.length - done, <Py_ssize_t>OUTER_COLUMNS)
            c.values, t.c = p.a + run.start + done, p.c + (row + done) * PANEL
            round_columns(c, ceil_div(columns, LANES))
            outer_tiles(t, columns, p.vectors, vnni)
        row += run.length
        run += 1


cdef void multiply_outer(const Outer* p) noexcept nogil:
    multiply_outer_by(p, False)


cdef void multiply_outer_by_vnni(const Outer* p) noexcept nogil:
    multiply_outer_by(p, True)


cdef Engine record(bint vnni) noexcept:
    """The two give the same bits, and have the same speed on record so that they also get the same plans."""
    cdef Engine made = Engine(name=b"int16", tile_rows=TILE_ROWS, panel=PANEL, speed=1.9, format_for=&format_for,
                              packing_room=&packing_room, pack=&pack, round_rows=&round_rows, multiply=multiply,
                              outer_room=outer_room, multiply_outer=multiply_outer)
    if vnni:
        made.multiply, made.multiply_outer = multiply_by_vnni, multiply_outer_by_vnni
    return made


cdef Engine plain = record(False), by_vnni = record(True)
engine_without_vnni = engine_capsule(&plain)
engine = engine_capsule(&by_vnni) if cpu_has_vnni() else engine_without_vnni
