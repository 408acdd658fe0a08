# The product engine: C = A @ B for fc, convolution, attention and their gradients.
#
# An engine is a record of tile sizes, a packer and micro-kernels. Each is a module of its own in this folder, and its
# users reach it through a capsule. The sums are always of the compute type, but the operands are `cell`s, whose
# meaning only the engine knows. A cell of the float engine is one number, so an array is an operand as it is. An engine
# that rounds has `round_rows`, and needs the gains of gains.pxd.
#
# A row of A may start anywhere and be scattered over runs, which is how a convolution reads its windows with no im2col
# buffer. B is packed in panels of PANEL columns, the last of which is only as wide as it must be.
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New

from common.integers cimport Range, ceil_div, round_up
from common.storage cimport Storage
from common.vector cimport LANES, out_of_line, real
from product.registers cimport PANEL

cdef enum:
    CHUNK = 256  # terms summed in one register (KC). On flat data, 256 roundings in float32 can lose 4e-6.
    LONGEST_SEGMENT = 128  # terms. If all but one are rounded the same way, 128 can lose 2e-3.

cdef struct cell:
    real bits

cdef struct Format:  # an engine stores terms in segments, which nothing may cut
    Py_ssize_t segment_terms, segment_cells

cdef struct Run:  # consecutive cells in each row of A
    Py_ssize_t start, length

cdef struct Panels:  # B. All distances are in cells.
    cell* cells
    Py_ssize_t panel_stride
    Py_ssize_t whole_panels
    Py_ssize_t row_stride, last_row_stride  # within a whole panel, and within the narrower one that may follow those

cdef struct Unpacked

# Writes the channels `taken`, in the compute type, to panels whose rows go by slot and then by the channels `held`.
ctypedef void (*Reorder)(const Unpacked* b, Range taken, Range held, Panels target, real* room) noexcept nogil

cdef struct Unpacked:  # B before it is packed. Its terms are `slots` times `channels`; for fc there is one slot.
    Reorder reorder
    const void* values
    Storage storage
    Py_ssize_t stride  # between the rows or the columns of `values`, whichever `reorder` reads
    Py_ssize_t slots, channels, columns
    Range taken  # the channels to pack now, which are whole segments. At first it is all of them.
    const real* gains  # for each channel, if the engine rounds
    const void* details  # whatever else `reorder` needs
    Py_ssize_t room  # the elements of scratch that it needs

cdef struct Rounding:  # rows of the compute type, to be made rows of A
    const real* values
    const Py_ssize_t* row_at  # or NULL if the rows are `stride` apart
    Py_ssize_t stride, rows, terms
    const real* gains  # for each term
    Format format
    cell* cells  # apart from `values`
    Py_ssize_t cells_stride

cdef struct Fetch:  # cache lines that will be needed after the product, to ask for a few at a time meanwhile
    const char** next
    const char** stop
    Py_ssize_t rate  # lines for each tile

cdef struct Outlet:  # where finished sums go straight from registers, in place of C
    real* y
    const Py_ssize_t* row_at  # in y and the residual
    const real* scale  # or NULL for no epilogue at all
    const real* bias
    const real* residual  # or NULL
    real floor

cdef struct Product:  # it has at least one row, and no run is empty
    const cell* a
    const Py_ssize_t* row_at  # where each row starts in A
    Py_ssize_t rows
    const Run* runs
    Format format
    Panels b
    Py_ssize_t b_row, b_column  # where the product starts in B. If that is inside a panel, it also ends in it.
    Py_ssize_t vectors  # across B and C
    real* c
    Py_ssize_t c_stride
    Fetch* fetch  # or NULL
    const Outlet* outlet  # or NULL

cdef struct Outer:  # C = A.T @ B, for a weight's gradient. Both operands are in the compute type, and are not packed.
    const real* a
    const real* b
    const Py_ssize_t* a_at  # where each term's row starts in A
    const Py_ssize_t* b_at
    Py_ssize_t terms  # few enough that their sum is accurate
    const Run* runs  # of a row of A. Each of their elements makes a row of C.
    Py_ssize_t rows, vectors  # of C
    real* c  # in whole panels
    Py_ssize_t panel_stride
    bint add
    real* room  # the engine's `outer_room`

cdef struct Engine:
    const char* name
    Py_ssize_t tile_rows, panel  # MR and NR
    double speed  # terms in the time of one FMA
    Format (*format_for)(Py_ssize_t terms) noexcept nogil
    Py_ssize_t (*packing_room)(const Unpacked* b, Format format) noexcept nogil  # elements of scratch, for `pack`
    void (*pack)(const Unpacked* b, Format format, Panels target, real* room) noexcept nogil
    void (*round_rows)(const Rounding* rows) noexcept nogil  # or NULL
    # One chunk: `depth` rows of B. Meanwhile it fetches the chunk that starts at `next_b`, unless that is NULL.
    void (*multiply)(const Product* p, Py_ssize_t depth, bint add, const cell* next_b) noexcept nogil
    Py_ssize_t (*outer_room)(Py_ssize_t terms, Py_ssize_t columns) noexcept nogil  # elements of scratch
    void (*multiply_outer)(const Outer* p) noexcept nogil


cdef inline object engine_capsule(const Engine* engine):
    return PyCapsule_New(<void*>engine, "ndnn.Engine", NULL)


cdef inline const Engine* engine_in(object capsule) except NULL:
    return <const Engine*>PyCapsule_GetPointer(capsule, "ndnn.Engine")


cdef inline bint rounds(const Engine* engine) noexcept nogil:
    return engine.round_rows != NULL


cdef inline Py_ssize_t cells_for(Format format, Py_ssize_t terms) noexcept nogil:
    return ceil_div(terms, format.segment_terms) * format.segment_cells


cdef inline Py_ssize_t packed_cells(Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    return rows * round_up(columns, LANES)


cdef inline Panels panels_at(const void* cells, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    """A dense B, which takes `packed_cells`."""
    cdef Py_ssize_t width = round_up(columns, LANES)
    return Panels(cells=<cell*>cells, panel_stride=rows * PANEL, whole_panels=width // PANEL, row_stride=PANEL,
                  last_row_stride=width % PANEL)


cdef inline Py_ssize_t row_stride_at(const Panels* b, size_t column) noexcept nogil:
    return b.row_stride if column // PANEL < <size_t>b.whole_panels else b.last_row_stride


cdef inline cell* cell_at(const Panels* b, Py_ssize_t row, size_t column) noexcept nogil:
    return b.cells + column // PANEL * b.panel_stride + row * row_stride_at(b, column) + column % PANEL


cdef inline Product new_product(const void* a, const Py_ssize_t* row_at, Py_ssize_t rows, const Run* runs,
                                Format format, Panels b, Py_ssize_t columns, real* c) noexcept nogil:
    """From the corner of B, into a dense C whose rows are whole vectors."""
    return Product(a=<const cell*>a, row_at=row_at, rows=rows, runs=runs, format=format, b=b, b_row=0, b_column=0,
                   vectors=ceil_div(columns, LANES), c=c, c_stride=round_up(columns, LANES), fetch=NULL, outlet=NULL)


cdef inline Outer new_outer(const real* a, const real* b, Py_ssize_t vectors, real* c, Py_ssize_t panel_stride,
                            bint add) noexcept nogil:
    """It lacks its terms and its runs."""
    return Outer(a=a, b=b, a_at=NULL, b_at=NULL, terms=0, runs=NULL, rows=0, vectors=vectors, c=c,
                 panel_stride=panel_stride, add=add, room=NULL)


cdef inline out_of_line multiply_chunks(const Engine* engine, Product* p, Py_ssize_t depth, Py_ssize_t chunk, bint add,
                                        const cell* next_b) noexcept nogil:
    """Multiply over `depth` rows of B, and move `runs` and `b_row` past them. No run crosses the end of a chunk."""
    cdef const Outlet* outlet = p.outlet
    cdef Py_ssize_t length, stop = p.b_row + depth
    cdef bint is_last
    while p.b_row < stop:
        length = min(chunk, stop - p.b_row)
        is_last = p.b_row + length == stop
        p.outlet = outlet if is_last else NULL
        if p.rows:
            engine.multiply(p, length, add, next_b if is_last else cell_at(&p.b, p.b_row + length, p.b_column))
        p.b_row += length
        add = True
        while length:
            length -= p.runs.length
            p.runs += 1


cdef inline void multiply(const Engine* engine, Product* p, Py_ssize_t depth, Py_ssize_t chunk) noexcept nogil:
    """C = A @ B. The panel after the first is fetched at the end, as the next task is likely to want it."""
    multiply_chunks(engine, p, depth, chunk, False, cell_at(&p.b, 0, p.b_column) + p.b.panel_stride)
