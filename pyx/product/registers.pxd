# A tile of sums in vector registers: its sizes, and its way to and from memory.
from common.vector cimport LANES, REGISTERS, opaque, real, v_all, v_load, v_store, vec

cdef enum:
    TILE_ROWS = 6  # MR, in the words of BLIS
    TALLEST = 8  # rows in a tile of one vector, which with fewer waits for its own sums
    PANEL_VECTORS = REGISTERS // 8  # so that a tile takes three quarters of the registers
    PANEL = PANEL_VECTORS * LANES  # NR
    WIDEST = 8  # vectors in a tile of one row: enough independent sums to hide the latency of an FMA

cdef extern from *:
    """
    #define TILE_SIZE(rows, vectors, loop, ...) \\
        case 16 * rows + vectors: if (4 * rows * vectors <= 3 * REGISTERS) loop(__VA_ARGS__, rows, vectors); break;
    #define TILE_HEIGHT(rows, ...) \\
        TILE_SIZE(rows, 1, __VA_ARGS__) TILE_SIZE(rows, 2, __VA_ARGS__) \\
        TILE_SIZE(rows, 3, __VA_ARGS__) TILE_SIZE(rows, 4, __VA_ARGS__)
    #define for_tile_size(rows, vectors, ...) switch (16 * (rows) + (vectors)) { \\
        TILE_HEIGHT(1, __VA_ARGS__) TILE_HEIGHT(2, __VA_ARGS__) TILE_HEIGHT(3, __VA_ARGS__) \\
        TILE_HEIGHT(4, __VA_ARGS__) TILE_HEIGHT(5, __VA_ARGS__) TILE_HEIGHT(6, __VA_ARGS__) \\
        TILE_SIZE(1, 8, __VA_ARGS__) TILE_SIZE(7, 1, __VA_ARGS__) TILE_SIZE(8, 1, __VA_ARGS__) }
    """
    # Calls a loop with its arguments, and then the rows and vectors as constants. The tile must fit the registers.
    void for_tile_size(int rows, int vectors, ...) noexcept nogil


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
