"""The engine of fast precision. It rounds both operands to int16, which x86 multiplies twice as fast as float32.

A segment of n terms is n / 2 cells of two terms each, and then a cell with their scale. Cell k pairs term k with term
k + n / 2, so that rounding needs no shuffles. Each segment is scaled by its length (2-norm). By Cauchy-Schwarz the sum
of two segments' products then fits int32 whatever the data, and it does no harm if that sum wraps on the way.

Before rounding, each term of A is multiplied by its gain (gains.pxd), and each term of B is divided by it. So a term
of A is rounded as finely as it counts in the result.
"""
from libc.math cimport INFINITY, NAN, sqrt

from common.integers cimport ceil_div, round_up
from common.storage cimport NATIVE, load, store
from common.vector cimport (LANES, i_all, i_shifted, ivec, opaque, prefetch_far, real, sum_each, v_abs, v_all, v_bits,
                            v_fma, v_from_bits, v_greater, v_highest, v_load, v_max, v_once, v_select, v_store, v_sum,
                            vec)
from product.engine cimport (LONGEST_SEGMENT, Engine, Format, Outer, Panels, Product, Rounding, Run, Unpacked, cell,
                             cell_at, cells_for, engine_capsule, packed_cells, panels_at, row_stride_at)
from product.gains cimport FAINTEST_GAIN
from product.registers cimport PANEL, PANEL_VECTORS, TILE_ROWS, WIDEST, add_rows, clear_sums, for_tile_size, store_sums
from product.tiles cimport Tiles, add_to_panels, finish_tile, for_each_tile, next_height, next_tile, spans_ragged_panels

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
    PRIMITIVE vec square_roots(vec v) { for (int i = 0; i < LANES; i++) v[i] = __builtin_sqrtf(v[i]); return v; }
    """
    # Cells and int32 sums travel as the bits of a `vec`.
    bint cpu_has_vnni() nogil
    vec add_pairs(vec sums, vec a, vec b, bint vnni) nogil  # each lane's two products
    vec to_reals(vec sums) nogil
    vec square_roots(vec v) nogil
    const real ROUNDER "0x1.8p23f"  # adding it leaves the nearest integer in the low bits
    # Between these, a sum of squares has neither overflowed nor lost much to underflow.
    const real LEAST_SQUARES "1e-30f"
    const real MOST_SQUARES "1e36f"

cdef enum:
    # The lengths that segments are scaled to. Their product is under 2**31, even if rounding adds 16 to each.
    # A's is so short that no element can pass int16. B's elements are held within that by their own maximum.
    LENGTH_OF_A = 32740
    LENGTH_OF_B = 65400
    LARGEST_ELEMENT = 32766
    OUTER_COLUMNS = 48  # of A, that an outer product rounds at a time: whole tiles and whole vectors

cdef struct Columns:  # one segment of neighbouring columns, whose terms are rows
    const real* values
    const Py_ssize_t* row_at
    const real* factors  # for each term
    Py_ssize_t terms, pairs
    real length
    real* cells
    Py_ssize_t stride  # from one row of cells to the next


cdef Format format_for(Py_ssize_t terms) noexcept nogil:
    cdef Py_ssize_t pairs = ceil_div(terms, 2 * ceil_div(terms, LONGEST_SEGMENT))
    return Format(segment_terms=2 * pairs, segment_cells=pairs + 1)


cdef inline vec paired(vec low, vec high, vec factor) noexcept nogil:
    cdef ivec low_bits = v_bits(v_fma(low, factor, v_all(ROUNDER)))
    cdef ivec high_bits = v_bits(v_fma(high, factor, v_all(ROUNDER)))
    return v_from_bits(low_bits & i_all(0xffff) | i_shifted(high_bits, 16))


# Rounding rows: the terms run along the vectors.

cdef inline vec gained(const real* row, const real* gains, Py_ssize_t at, Py_ssize_t stop) noexcept nogil:
    """Terms from `stop` on are 0."""
    if at >= stop:
        return v_all(0)
    return load(row, at, stop - at, NATIVE) * load(gains, at, stop - at, NATIVE)


cdef real careful_length(const real* row, const real* gains, Py_ssize_t terms) noexcept nogil:
    """For a segment whose squares are out of range. It is NaN if a term is infinite."""
    cdef vec value, peaks = v_all(0), squares = v_all(0)
    cdef Py_ssize_t at
    for at from 0 <= at < terms by LANES:
        peaks = v_max(v_abs(gained(row, gains, at, terms)), peaks)
    cdef real peak = v_highest(peaks)
    if peak < FAINTEST_GAIN * LENGTH_OF_A:  # its factor would overflow
        return 0
    for at from 0 <= at < terms by LANES:
        value = gained(row, gains, at, terms) / v_all(peak)
        squares = v_fma(value, value, squares)
    return peak * sqrt(v_sum(squares))


cdef inline vec squares_of_rows(const real** rows, Py_ssize_t first, const real* gains,
                                Py_ssize_t terms) noexcept nogil:
    cdef vec[LANES] sums
    cdef vec gain, value
    cdef Py_ssize_t at, whole = terms // LANES * LANES
    cdef int i
    clear_sums(sums, LANES)
    for at from 0 <= at < whole by LANES:
        gain = v_load(gains + at)
        for i in range(LANES):
            value = v_load(rows[i] + first + at) * gain
            sums[i] = v_fma(value, value, sums[i])
    if whole < terms:
        gain = load(gains, whole, terms % LANES, NATIVE)
        for i in range(LANES):
            value = load(rows[i], first + whole, terms % LANES, NATIVE) * gain
            sums[i] = v_fma(value, value, sums[i])
    return sum_each(sums)


cdef inline void round_row(const real* row, const real* gains, Py_ssize_t terms, Py_ssize_t pairs, vec factor,
                           real* cells) noexcept nogil:
    cdef Py_ssize_t at, whole = max(terms - pairs, 0) // LANES * LANES
    for at from 0 <= at < whole by LANES:
        v_store(cells + at, paired(v_load(row + at) * v_load(gains + at),
                                   v_load(row + pairs + at) * v_load(gains + pairs + at), factor))
    for at from whole <= at < pairs by LANES:
        store(cells, at, paired(gained(row, gains, at, min(pairs, terms)), gained(row, gains, pairs + at, terms),
                                factor), pairs - at, NATIVE)


cdef inline void round_some_rows(const Rounding* r, const real** rows, Py_ssize_t count, real* cells) noexcept nogil:
    """Up to LANES rows, whose lengths are found together."""
    cdef Py_ssize_t i, segment, first, terms, pairs = r.format.segment_cells - 1
    cdef Py_ssize_t segments = ceil_div(r.terms, r.format.segment_terms)
    cdef real[LANES] squares, factors, scales
    cdef real length
    cdef vec lengths
    cdef real* target
    for segment in range(segments):
        first = segment * r.format.segment_terms
        terms = min(r.format.segment_terms, r.terms - first)
        v_store(squares, squares_of_rows(rows, first, r.gains + first, terms))
        lengths = square_roots(v_load(squares))
        v_store(factors, v_all(LENGTH_OF_A) / lengths)
        v_store(scales, lengths * v_all(1.0 / LENGTH_OF_A))
        for i in range(count):
            if squares[i] < LEAST_SQUARES or squares[i] > MOST_SQUARES:
                length = careful_length(rows[i] + first, r.gains + first, terms)
                factors[i], scales[i] = LENGTH_OF_A / length if length else 0, length / LENGTH_OF_A
            target = cells + i * r.cells_stride + segment * r.format.segment_cells
            round_row(rows[i] + first, r.gains + first, terms, pairs, v_all(factors[i]), target)
            target[pairs] = scales[i]


cdef void round_rows(const Rounding* shared) noexcept nogil:
    cdef Rounding r = shared[0]  # a copy can stay in registers, as no store can reach it
    cdef const real* rows[LANES]
    cdef Py_ssize_t first, i, row
    for first from 0 <= first < r.rows by LANES:
        for i in range(LANES):
            row = min(first + i, r.rows - 1)
            rows[i] = r.values + (r.row_at[row] if r.row_at else row * r.stride)
        round_some_rows(&r, rows, min(r.rows - first, <Py_ssize_t>LANES), <real*>r.cells + first * r.cells_stride)


# Rounding columns: each lane has a segment of its own.

cdef inline vec column_term(const Columns* c, Py_ssize_t term, int vector) noexcept nogil:
    return v_load(c.values + c.row_at[term] + vector * LANES) * v_all(c.factors[term])


cdef inline vec column_scale(vec squares, vec peaks, const Columns* c) noexcept nogil:
    """Where the squares are out of range, the largest term bounds the length. NaN and infinity give NaN."""
    cdef ivec in_range = v_greater(squares, v_all(LEAST_SQUARES)) & v_greater(v_all(MOST_SQUARES), squares)
    cdef vec lengths = v_select(in_range, square_roots(squares), peaks * v_all(sqrt(c.terms)))
    cdef vec scales = v_max(lengths / v_all(c.length), peaks * v_all(1.0 / LARGEST_ELEMENT))
    scales = v_max(scales, v_all(FAINTEST_GAIN))
    return v_select(v_greater(v_all(INFINITY), peaks) & v_greater(squares, v_all(-1)), scales, v_all(NAN))


cdef inline void round_vectors(Columns c, int vectors) noexcept nogil:
    cdef vec[PANEL_VECTORS] squares, peaks, factors
    cdef vec value, scale
    cdef Py_ssize_t term, both = max(c.terms - c.pairs, 0)
    cdef int j
    clear_sums(squares, vectors)
    clear_sums(peaks, vectors)
    for term in range(c.terms):
        for j in range(vectors):
            value = column_term(&c, term, j)
            squares[j], peaks[j] = v_fma(value, value, squares[j]), v_max(v_abs(value), peaks[j])
    for j in range(vectors):
        scale = column_scale(squares[j], peaks[j], &c)
        v_store(c.cells + c.pairs * c.stride + j * LANES, scale)
        factors[j] = v_all(1) / scale
    for term in range(both):
        for j in range(vectors):
            v_store(c.cells + term * c.stride + j * LANES,
                    paired(column_term(&c, term, j), column_term(&c, c.pairs + term, j), factors[j]))
    for term in range(both, c.pairs):
        for j in range(vectors):
            value = column_term(&c, term, j) if term < c.terms else v_all(0)
            v_store(c.cells + term * c.stride + j * LANES, paired(value, v_all(0), factors[j]))


cdef void round_columns(Columns c, Py_ssize_t vectors) noexcept nogil:
    """Several vectors at a time hide the latency of each one's sum."""
    cdef int taken
    while vectors:
        taken = min(vectors, <Py_ssize_t>PANEL_VECTORS)
        if taken == PANEL_VECTORS:
            round_vectors(c, PANEL_VECTORS)
        elif taken == 3:
            round_vectors(c, PANEL_VECTORS - 1)
        elif taken == 2:
            round_vectors(c, PANEL_VECTORS // 2)
        else:
            round_vectors(c, 1)
        c.values += taken * LANES
        c.cells += taken * LANES
        vectors -= taken


cdef inline real inverse_of(real gain) noexcept nogil:
    return 1 / gain if gain else 0


cdef Py_ssize_t packing_room(const Unpacked* b, Format format) noexcept nogil:
    """For a segment of every slot in the compute type, and for its rows' places and factors."""
    cdef Py_ssize_t terms = round_up(format.segment_terms, LANES)
    return round_up(b.room, LANES) + packed_cells(b.slots * terms, b.columns) + 3 * terms + LANES


cdef void pack(const Unpacked* b, Format format, Panels target, real* room) noexcept nogil:
    cdef Py_ssize_t first, term, slot, row, column
    cdef Py_ssize_t step = format.segment_terms, most = round_up(step, LANES)
    cdef Py_ssize_t* row_at = <Py_ssize_t*>(room + round_up(b.room, LANES) + LANES)
    cdef real* factors = <real*>(row_at + most)
    cdef Panels reordered
    cdef Columns c
    c.row_at, c.factors, c.pairs, c.length = row_at, factors, format.segment_cells - 1, LENGTH_OF_B
    for first from 0 <= first < b.channels by step:
        c.terms = min(step, b.channels - first)
        reordered = panels_at(factors + most, b.slots * c.terms, b.columns)
        b.reorder(b, first, c.terms, reordered, room)
        for term in range(c.terms):
            factors[term] = inverse_of(b.gains[first + term])
        for column from 0 <= column < b.columns by PANEL:
            for term in range(c.terms):
                row_at[term] = term * row_stride_at(&reordered, column)
            c.stride = row_stride_at(&target, column)
            for slot in range(b.slots):
                c.values = <real*>cell_at(&reordered, slot * c.terms, column)
                row = slot * cells_for(format, b.channels) + cells_for(format, first)
                c.cells = <real*>cell_at(&target, row, column)
                round_columns(c, row_stride_at(&reordered, column) // LANES)


# Multiplying

cdef inline void add_cell(vec* sums, const real** a, Py_ssize_t k, const real* b, Py_ssize_t panel_gap, bint vnni,
                          int rows, int vectors) noexcept nogil:
    """The shorter side of the tile is held in registers while the longer passes by."""
    cdef vec[WIDEST] weights
    cdef vec[TILE_ROWS] values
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
    cdef const real* a[TILE_ROWS]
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
            prefetch_far(ahead)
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
    cdef const real* a[TILE_ROWS]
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
            rows = next_height(columns - done, TILE_ROWS)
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


# The two give the same bits, and have the same speed on record so that they also get the same plans.
cdef Engine plain = Engine(name=b"int16", tile_rows=TILE_ROWS, panel=PANEL, speed=1.9, format_for=format_for,
                           packing_room=packing_room, pack=pack, round_rows=round_rows, multiply=multiply,
                           outer_room=outer_room, multiply_outer=multiply_outer)
cdef Engine by_vnni = plain
by_vnni.multiply, by_vnni.multiply_outer = multiply_by_vnni, multiply_outer_by_vnni
engine_without_vnni = engine_capsule(&plain)
engine = engine_capsule(&by_vnni) if cpu_has_vnni() else engine_without_vnni
