"""Plain arrays: new ones, and users' ones in the form that kernels need.

A large array comes from a NumPy memory handler of ndnn's own, so it owns its data like any other. The handler aligns
it, and keeps its block when it is freed: the C library would hand the block back to the system, and the page faults
of the next one cost more than most kernels. NumPy holds the GIL when it calls the handler of an existing array.
"""
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_New
from libc.string cimport memcpy, memmove, memset
from posix.mman cimport MADV_DONTNEED, madvise

from common.integers cimport round_up
from common.tasks cimport TaskRunner, import_task_runner
from runtime.copy cimport run_copy
from runtime.span cimport Span, extent_of, span_of

from numpy import errstate

from ndnn._cpu.machine import THREADED_CYCLES

cdef extern from "numpy/arrayobject.h":
    ctypedef struct PyDataMemAllocator:
        void* ctx
        void* (*malloc)(void* context, size_t size) noexcept
        void* (*calloc)(void* context, size_t count, size_t size) noexcept
        void* (*realloc)(void* context, void* data, size_t size) noexcept
        void (*free)(void* context, void* data, size_t size) noexcept
    ctypedef struct PyDataMem_Handler:
        char name[127]
        unsigned char version
        PyDataMemAllocator allocator
    object PyDataMem_SetHandler(object handler)
    void* PyDataMem_DefaultHandler

cdef extern from "<unistd.h>":
    int getpagesize()

cnp.import_array()

cdef enum:
    # A load waits for an earlier store with the same offset in its page. NumPy's large arrays start near the top of a
    # page, so a result that starts in the middle never runs just ahead of its input.
    PAGE = 4096
    PAGE_OFFSET = PAGE // 2
    ROOM_TO_PLACE = PAGE + 64  # for that, and for the Allocation
    HUGE_PAGE = 2 * 1024 * 1024
    # glibc maps so large a block afresh, and keeps resident the smaller ones freed for it.
    MAPPED_FROM = 32 * 1024 * 1024
    RECYCLED_FROM = 16384  # bytes; a smaller array gains less than changing the handler costs
    IDLE_ALLOCATIONS = 128  # a training step frees about so many, and then needs the same again
    KEPT_BYTES = 256 * 1024 * 1024  # of freed arrays that stay resident: idle here, or free in the C library's heap
    # Idle allocations may raise the peak by so much, so that a loop over a few sizes finds each.
    PEAK_SLACK = 16 * 1024 * 1024

cdef struct Allocation:  # stands just before an array's data
    void* start
    size_t size  # that the data may have

cdef Allocation[IDLE_ALLOCATIONS] idle  # oldest first
cdef int idle_count = 0
cdef size_t idle_bytes = 0, live_bytes = 0
cdef size_t peak_bytes = 0  # the most that was ever live
cdef size_t heap_bytes = 0  # given to the C library with their pages, and not yet asked for again
cdef TaskRunner run_tasks = NULL  # imported on first use, as ndnn itself must have been imported by then
# NumPy's own, which asks for huge pages.
cdef PyDataMemAllocator system = (<PyDataMem_Handler*>PyCapsule_GetPointer(<object>PyDataMem_DefaultHandler,
                                                                           "mem_handler")).allocator


cdef inline Allocation* allocation_of(void* data) noexcept:
    return <Allocation*>data - 1


cdef Allocation take_idle(int index) noexcept:
    global idle_count, idle_bytes
    cdef Allocation allocation = idle[index]
    idle_count -= 1
    idle_bytes -= allocation.size
    memmove(idle + index, idle + index + 1, (idle_count - index) * sizeof(Allocation))
    return allocation


cdef void give_to_heap(Allocation allocation) noexcept:
    """Free it. The C library may keep its pages, for the next block of any size."""
    global heap_bytes
    heap_bytes += allocation.size
    system.free(system.ctx, allocation.start, allocation.size + ROOM_TO_PLACE)


cdef size_t drop_pages(Allocation allocation, size_t page) noexcept:
    """Hand the system the whole pages of that size. This gives the bytes that stay."""
    cdef Py_ssize_t start = <Py_ssize_t>allocation.start
    cdef Py_ssize_t first = round_up(start, page)
    cdef Py_ssize_t stop = (start + allocation.size + ROOM_TO_PLACE) // page * page
    if first >= stop:
        return allocation.size
    madvise(<void*>first, stop - first, MADV_DONTNEED)
    return allocation.size - min(allocation.size, <size_t>(stop - first))


cdef void give_to_system(Allocation allocation) noexcept:
    """Free it and its pages. glibc shrinks its heap only from the top, where a single idle block can stop it.

    A huge page that is split comes back in 512 faults. So the ends of a block stay, while the heap has room for them.
    """
    global heap_bytes
    if heap_bytes < KEPT_BYTES // 2:
        heap_bytes += drop_pages(allocation, HUGE_PAGE)
    else:
        drop_pages(allocation, getpagesize())
    system.free(system.ctx, allocation.start, allocation.size + ROOM_TO_PLACE)


cdef void make_room(size_t size) noexcept:
    """Free the idle allocations that would raise the peak, if they stayed beside a new one of this size."""
    cdef size_t needed = live_bytes + size
    cdef size_t allowed = max(peak_bytes, needed) + PEAK_SLACK
    while idle_count and needed + idle_bytes > allowed:
        if size >= MAPPED_FROM:
            give_to_system(take_idle(0))
        else:
            give_to_heap(take_idle(0))


cdef Allocation obtain(size_t size) noexcept:
    global heap_bytes
    cdef int index
    for index in reversed(range(idle_count)):
        if size <= idle[index].size <= size + size // 8:
            return take_idle(index)
    make_room(size)
    cdef void* start = system.malloc(system.ctx, size + ROOM_TO_PLACE)
    while idle_count and not start:
        give_to_system(take_idle(0))
        start = system.malloc(system.ctx, size + ROOM_TO_PLACE)
    heap_bytes -= min(heap_bytes, size)
    return Allocation(start=start, size=size)


cdef void* allocate_data(void* context, size_t size) noexcept:
    global live_bytes, peak_bytes
    cdef Allocation allocation = obtain(size)
    if not allocation.start:
        return NULL
    live_bytes += allocation.size
    peak_bytes = max(peak_bytes, live_bytes)
    cdef Py_ssize_t earliest = <Py_ssize_t>allocation.start + sizeof(Allocation)
    cdef Allocation* data = <Allocation*>(round_up(earliest + PAGE_OFFSET, PAGE) - PAGE_OFFSET)
    allocation_of(data)[0] = allocation
    return data


cdef void* allocate_zeros(void* context, size_t count, size_t size) noexcept:
    cdef void* data = allocate_data(context, count * size)
    return memset(data, 0, count * size) if data else NULL


cdef void free_data(void* context, void* data, size_t size) noexcept:
    global idle_count, idle_bytes, live_bytes
    if not data:
        return
    cdef Allocation allocation = allocation_of(data)[0]
    live_bytes -= allocation.size
    if not RECYCLED_FROM <= allocation.size <= KEPT_BYTES:
        give_to_system(allocation)
        return
    while heap_bytes + idle_bytes + allocation.size > KEPT_BYTES:
        if not idle_count:
            give_to_system(allocation)
            return
        give_to_system(take_idle(0))
    if idle_count == IDLE_ALLOCATIONS:
        give_to_heap(take_idle(0))
    idle[idle_count] = allocation
    idle_count += 1
    idle_bytes += allocation.size


cdef void* resize_data(void* context, void* data, size_t size) noexcept:
    cdef void* moved = allocate_data(context, size)
    if moved and data:
        memcpy(moved, data, min(size, allocation_of(data).size))
        free_data(context, data, 0)
    return moved


cdef PyDataMem_Handler recycling
memcpy(recycling.name, b"ndnn", 5)
recycling.version = 1
recycling.allocator = PyDataMemAllocator(ctx=NULL, malloc=allocate_data, calloc=allocate_zeros, realloc=resize_data,
                                         free=free_data)
cdef object handler = PyCapsule_New(&recycling, "mem_handler", NULL)


cdef allocate(int rank, cnp.npy_intp* lengths, cnp.dtype dtype):
    """A new array. A large one starts on a cache line, so that vectors do not straddle two."""
    cdef double size = dtype.itemsize
    cdef int axis
    for axis in range(rank):
        size *= lengths[axis]
    if size < RECYCLED_FROM:
        return cnp.PyArray_EMPTY(rank, lengths, dtype.type_num, 0)
    usual = PyDataMem_SetHandler(handler)
    try:
        return cnp.PyArray_EMPTY(rank, lengths, dtype.type_num, 0)
    finally:
        PyDataMem_SetHandler(usual)


def empty(tuple shape, cnp.dtype dtype):
    cdef cnp.npy_intp[64] lengths
    cdef int axis
    for axis in range(len(shape)):
        lengths[axis] = shape[axis]
    return allocate(len(shape), lengths, dtype)


cdef bint is_copyable(cnp.ndarray array, int type_num) noexcept:
    """Whether `copy_strided` can take the array as one of this type."""
    return (cnp.PyArray_TYPE(array) == type_num and cnp.PyArray_ISNOTSWAPPED(array) and cnp.PyArray_ISNUMBER(array)
            and cnp.PyArray_ITEMSIZE(array) <= 8 and cnp.PyArray_SIZE(array) > 0)


cdef int copy_strided(cnp.ndarray source, cnp.ndarray target) except -1:
    global run_tasks
    if not run_tasks:
        run_tasks = import_task_runner()
    return run_copy(run_tasks, extent_of(source), extent_of(target), THREADED_CYCLES)


def copy(cnp.ndarray source, cnp.ndarray target):
    if is_copyable(source, cnp.PyArray_TYPE(target)) and cnp.PyArray_ISNOTSWAPPED(target):
        copy_strided(source, target)
    else:
        target[...] = source


cdef converted(cnp.ndarray array, cnp.dtype dtype, str order):
    if cnp.PyArray_TYPE(array) == dtype.type_num:
        return array.astype(dtype, order=order)
    with errstate(all="ignore"):  # rounding to the type of x is ndnn's arithmetic, not the user's
        return array.astype(dtype, order=order)


def is_ready(value):
    if type(value) is not cnp.ndarray:
        return False
    cdef int kind = cnp.PyArray_TYPE(value)
    return kind in (cnp.NPY_FLOAT16, cnp.NPY_FLOAT32, cnp.NPY_FLOAT64) and cnp.PyArray_ISCARRAY_RO(value)


def dense(cnp.ndarray array, cnp.dtype dtype):
    if cnp.PyArray_TYPE(array) == dtype.type_num and cnp.PyArray_ISCARRAY_RO(array):
        return array
    if not is_copyable(array, dtype.type_num):
        return converted(array, dtype, "C")
    copied = allocate(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), dtype)
    copy_strided(array, copied)
    return copied


def matrix(cnp.ndarray array, cnp.dtype dtype):
    cdef Py_ssize_t down = cnp.PyArray_STRIDE(array, 0), across = cnp.PyArray_STRIDE(array, 1)
    usable = cnp.PyArray_TYPE(array) == dtype.type_num and cnp.PyArray_ISBEHAVED_RO(array)
    if usable and min(down, across) == dtype.itemsize and max(down, across) % dtype.itemsize == 0:
        return array
    return converted(array, dtype, "F" if abs(down) < abs(across) else "C")


def span(cnp.ndarray array):
    cdef Span reached = span_of(extent_of(array))
    return reached.start, reached.stop
