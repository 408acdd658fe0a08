# Plain arrays: new ones, and users' ones in the form that kernels need.

cdef enum:
    ALIGNED_FROM = 16384  # bytes; a smaller array gains less from alignment than the view costs
    RECYCLED_FROM = 262144
    IDLE_BLOCKS = 8
    IDLE_BYTES = 268435456

# The C library hands large freed blocks back to the system, and their page faults cost more than most kernels.
cdef list idle_blocks = []  # oldest first


@cython.no_gc
cdef class Loan:
    """Owns the memory of a large array, and keeps it for another when that array is gone."""
    cdef cnp.ndarray block

    def __dealloc__(self):
        if self.block is None or idle_blocks is None or len(self.block) > IDLE_BYTES:
            return
        idle_blocks.append(self.block)
        cdef Py_ssize_t held = 0
        for block in idle_blocks:
            held += len(block)
        while len(idle_blocks) > IDLE_BLOCKS or held > IDLE_BYTES:
            held -= len(idle_blocks.pop(0))


cdef Loan borrow(Py_ssize_t size):
    cdef Loan loan = Loan()
    cdef Py_ssize_t index, freed = 0
    for index in reversed(range(len(idle_blocks))):
        if size <= len(idle_blocks[index]) <= size + size // 8:
            loan.block = idle_blocks.pop(index)
            return loan
    while idle_blocks and freed < size:  # so that idle blocks never raise the peak
        freed += len(idle_blocks.pop(0))
    loan.block = allocate(size)
    return loan


def empty(tuple shape, cnp.dtype dtype):
    """A new array. A large one starts on a cache line, so that vectors do not straddle two."""
    cdef cnp.npy_intp[64] lengths
    cdef int axis, rank = len(shape)
    cdef double size = dtype.itemsize
    for axis in range(rank):
        lengths[axis] = shape[axis]
        size *= lengths[axis]
    if not ALIGNED_FROM <= size < 2.0**52:  # NumPy refuses the huge ones
        return cnp.PyArray_EMPTY(rank, lengths, dtype.type_num, 0)
    cdef Loan loan = borrow(<Py_ssize_t>size + LINE) if size >= RECYCLED_FROM else None
    cdef cnp.ndarray block = allocate(<Py_ssize_t>size + LINE) if loan is None else loan.block
    result = cnp.PyArray_SimpleNewFromData(rank, lengths, dtype.type_num, aligned(block, LINE))
    cnp.set_array_base(result, block if loan is None else loan)
    return result


def is_ready(value):
    if type(value) is not cnp.ndarray:
        return False
    cdef int kind = cnp.PyArray_TYPE(value)
    return kind in (cnp.NPY_FLOAT16, cnp.NPY_FLOAT32, cnp.NPY_FLOAT64) and cnp.PyArray_ISCARRAY_RO(value)


def dense(cnp.ndarray array, cnp.dtype dtype):
    if cnp.PyArray_TYPE(array) == dtype.type_num and cnp.PyArray_ISCARRAY_RO(array):
        return array
    return array.astype(dtype, order="C")


def matrix(cnp.ndarray array, cnp.dtype dtype):
    cdef Py_ssize_t down = cnp.PyArray_STRIDE(array, 0), across = cnp.PyArray_STRIDE(array, 1)
    usable = cnp.PyArray_TYPE(array) == dtype.type_num and cnp.PyArray_ISBEHAVED_RO(array)
    if usable and min(down, across) == dtype.itemsize and max(down, across) % dtype.itemsize == 0:
        return array
    return array.astype(dtype, order="F" if abs(down) < abs(across) else "C")


def span(cnp.ndarray array):
    cdef size_t low = <size_t>cnp.PyArray_DATA(array), high = low + cnp.PyArray_ITEMSIZE(array)
    cdef Py_ssize_t reach
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        reach = (cnp.PyArray_DIM(array, axis) - 1) * cnp.PyArray_STRIDE(array, axis)
        low += min(reach, 0)
        high += max(reach, 0)
    return low, high
