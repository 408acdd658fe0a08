# Vectors as a number type. vector.h defines them for each instruction set.
#
# An inline function is always inlined, so a constant argument specialises it, and an array of vectors whose loops have
# constant bounds lives in registers.
#
# Where inlining would only add code, write `out_of_line` in place of the return type `void`. Every function of a .pxd
# file must be `inline`, and Cython writes `static CYTHON_INLINE TYPE name(...)` for it. The macro OUT_OF_LINE stands
# where TYPE does. It first completes an empty function, which uses up those two words, and then starts the real one:
#
#     static CYTHON_INLINE void spent_7(void) {}  static __attribute__((noinline)) void name(...)
#
# Assign such a function in a statement of its own. In `a, b = name, c`, Cython declares a temporary with the macro,
# which Clang refuses.
from libc.stdint cimport uint16_t

cdef extern from "common/vector.h" nogil:
    # To Cython these are scalars. Never mix `vec` with a scalar or a literal: wrap that in v_all.
    ctypedef double real
    ctypedef long lane_int
    ctypedef double vec
    ctypedef long ivec
    ctypedef long hvec
    ctypedef void out_of_line "OUT_OF_LINE"
    enum:
        LANES
        QUAD_LANES
        REAL_BITS
        REGISTERS
        CACHE_LINE

    vec v_all(real x)
    ivec i_all(lane_int x)
    ivec i_count()  # 0, 1, 2, ...
    real v_lane(vec v, int i)
    vec v_load(const real* p)
    vec v_load_strided(const real* p, Py_ssize_t step)
    void v_store(real* p, vec v)
    vec v_load_part(const real* p, int n)  # n < LANES; the other lanes are 0
    void v_store_part(real* p, vec v, int n)
    ivec v_bits(vec v)
    vec v_from_bits(ivec v)
    ivec v_at_least(vec a, vec b)
    ivec v_equal(vec a, vec b)
    ivec i_greater(ivec a, ivec b)
    ivec i_equal(ivec a, ivec b)
    vec v_select(ivec mask, vec a, vec b)
    vec v_abs(vec v)
    vec v_max(vec a, vec b)  # b if either is NaN
    vec v_min(vec a, vec b)
    ivec v_greater(vec a, vec b)
    vec v_or_nan(vec v, vec a, vec b)  # v, or NaN where a or b is
    vec v_fma(vec a, vec b, vec c)
    vec v_evens(vec a, vec b)
    vec v_spread(vec a, vec b)  # the first half of a in the even lanes, and the odd lanes of b
    vec v_deal_evens(vec a, vec b)  # the even lanes of a and then b, in a cheap order that v_undeal puts right
    vec v_deal_odds(vec a, vec b)
    vec v_deal_mixed(vec a, vec b)  # the evens of a and the odds of b
    vec v_undeal(vec v)
    vec v_permute(vec v, ivec order)  # one instruction only if LANES is 8 or more
    vec v_zip_low(vec a, vec b)  # interleaves within each 128 bits
    vec v_zip_high(vec a, vec b)
    vec v_swap_low(vec a, vec b, int block)  # the even blocks of a and b, interleaved
    vec v_swap_high(vec a, vec b, int block)
    vec v_flip(vec v, int block)  # exchanges neighbouring blocks
    void add_to_doubles(double* totals, vec v)  # each lane to its own
    # These hide a value's origin, so that the compiler does not spill a counter for every address derived from it.
    const real* opaque(const real* p)
    Py_ssize_t opaque_index(Py_ssize_t i)
    vec v_once(vec v)  # keeps the compiler from loading v again for each use
    bint likely(bint condition)
    ivec i_shifted(ivec v, int bits)  # to the left
    void prefetch(const void* p)
    void prefetch_far(const void* p)
    hvec h_load(const uint16_t* p)
    void h_store(uint16_t* p, hvec h)
    hvec h_load_part(const uint16_t* p, int n)
    void h_store_part(uint16_t* p, hvec h, int n)
    vec v_widen(hvec h)
    hvec v_narrow(vec v)


cdef inline real v_sum(vec v) noexcept nogil:
    if LANES > 8:
        v = v + v_flip(v, 8)
    if LANES > 4:
        v = v + v_flip(v, 4)
    if LANES > 2:
        v = v + v_flip(v, 2)
    return v_lane(v + v_flip(v, 1), 0)


cdef inline vec zipped(vec a, vec b, int distance, bint high) noexcept nogil:
    """Half of the step of a transposition that pairs rows `distance` apart."""
    if distance < QUAD_LANES:
        return v_zip_high(a, b) if high else v_zip_low(a, b)
    return v_swap_high(a, b, distance) if high else v_swap_low(a, b, distance)


cdef inline void zip_rows(vec* rows, int count, int distance) noexcept nogil:
    cdef int i, pair
    cdef vec low
    for pair in range(count // 2):
        i = pair // distance * 2 * distance + pair % distance
        low = zipped(rows[i], rows[i + distance], distance, False)
        rows[i + distance] = zipped(rows[i], rows[i + distance], distance, True)
        rows[i] = low


cdef inline void transpose(vec* rows) noexcept nogil:
    """Transpose LANES vectors in place."""
    if LANES > 8:
        zip_rows(rows, LANES, 8)
    if LANES > 4:
        zip_rows(rows, LANES, 4)
    if LANES > 2:
        zip_rows(rows, LANES, 2)
    zip_rows(rows, LANES, 1)


cdef inline void transpose_fours(vec* rows) noexcept nogil:
    """In four vectors, transpose each square of four lanes by itself."""
    zip_rows(rows, 4, 2)
    zip_rows(rows, 4, 1)


cdef inline vec v_four(vec v, int which) noexcept nogil:
    """Bring one group of four lanes to the front."""
    v = v_flip(v, 8) if which & 2 else v
    return v_flip(v, 4) if which & 1 else v


cdef inline real v_highest(vec v) noexcept nogil:
    cdef int step
    for step in range(4):
        if 1 << step < LANES:
            v = v_max(v, v_flip(v, 1 << step))
    return v_lane(v, 0)


cdef inline void add_halves(vec* rows, int distance) noexcept nogil:
    cdef int i
    for i in range(distance):
        rows[i] = zipped(rows[i], rows[i + distance], distance, 0) + zipped(rows[i], rows[i + distance], distance, 1)


cdef inline vec sum_each(vec* rows) noexcept nogil:
    """The sums of LANES vectors, as one."""
    if LANES > 8:
        add_halves(rows, 8)
    if LANES > 4:
        add_halves(rows, 4)
    if LANES > 2:
        add_halves(rows, 2)
    add_halves(rows, 1)
    return rows[0]


cdef inline void add_compensated(vec* total, vec* lost, vec term) noexcept nogil:
    """Kahan's summation. What an infinite total has lost is NaN, and is dropped."""
    cdef vec before = total[0]
    term = term + lost[0]
    total[0] = before + term
    term = term - (total[0] - before)
    lost[0] = v_select(v_equal(term, term), term, v_all(0))
