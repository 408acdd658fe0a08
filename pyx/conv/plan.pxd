# What a convolution's tasks are told: the plan for its shapes, the arrays of one call, and the box in hand.
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memset

from common.scratch cimport Scratch, reserve
from common.vector cimport real
from conv.problem cimport AXES, Problem
from conv.scheme cimport Scheme
from product.engine cimport Engine

cdef struct Staging:  # stage.pxd fills this in
    Py_ssize_t region
    Py_ssize_t pixel  # elements from one staged pixel to the next
    Py_ssize_t plane_stride  # from one channel to the next if they are staged as planes, or else 0
    bint needs_zeros  # where the padding is. A method that never reads it clears this.
    Py_ssize_t cleared  # if all boxes have the same padding, the elements that a thread clears before its first

cdef struct Emitting:  # emit.pxd fills this in
    Py_ssize_t sums, epilogue, woven  # regions

cdef struct Plan:
    Problem problem
    Scheme scheme
    const Engine* engine
    const Engine* float_engine  # for what must be computed at full precision, whatever `engine` is
    Scratch scratch
    Py_ssize_t row_at  # the region that says where each row of the box's product starts
    Staging staging
    Emitting emitting
    Py_ssize_t packed_bytes  # that the method makes of the weights before its tasks run
    const void* own  # the method's own part of the plan

cdef struct ConvJob:
    const Plan* plan
    const void* x
    const void* weight
    const char* packed
    const real* scale  # or NULL, as the next two may be
    const real* bias
    const void* residual
    void* y

cdef struct ConvBox:
    Py_ssize_t index
    bint is_threads_first  # in this call, so that the scratch holds anything
    Py_ssize_t[AXES] first, count  # of the outputs. The first is negative where an axis has a lead.
    Py_ssize_t[AXES] units
    Py_ssize_t[AXES] padded  # the count, in whole units
    Py_ssize_t group, groups
    Py_ssize_t rows, pixels  # of the product, and of the padded box
    const real* staged


cdef inline void* new_table(list tables, Py_ssize_t size) except NULL:
    """So many bytes of zeros, which live as long as the list."""
    cdef bytes table = PyBytes_FromStringAndSize(NULL, max(size, 2))  # Python shares its strings of one byte
    tables.append(table)
    return memset(PyBytes_AS_STRING(table), 0, size)


cdef inline Py_ssize_t* new_indices(list tables, Py_ssize_t count) except NULL:
    return <Py_ssize_t*>new_table(tables, count * sizeof(Py_ssize_t))


cdef inline const Py_ssize_t* list_multiples(Py_ssize_t count, Py_ssize_t step, list tables) except NULL:
    cdef Py_ssize_t* multiples = new_indices(tables, count)
    cdef Py_ssize_t i
    for i in range(count):
        multiples[i] = i * step
    return multiples


cdef inline Py_ssize_t reserve_reals(Plan* plan, Py_ssize_t count) noexcept nogil:
    return reserve(&plan.scratch, count * sizeof(real))


cdef inline Py_ssize_t reserve_indices(Plan* plan, Py_ssize_t count) noexcept nogil:
    return reserve(&plan.scratch, count * sizeof(Py_ssize_t))
