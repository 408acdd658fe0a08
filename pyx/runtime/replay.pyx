"""Repeats a call without its checks, when they could only come out as they did before.

A front end decides everything from its options and from its arrays' types, shapes, strides and overlaps, never from
their values. Those make up a call's *signature*. The first call with a signature runs the front end, which ends by
noting its kernel and the kernel's arguments. A later one allocates the result, and calls that kernel on its own arrays.
"""
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.long cimport PyLong_AsLongAndOverflow
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM
from cpython.weakref cimport PyWeakref_NewRef
from libc.string cimport memcmp, memcpy

from runtime.span cimport Extent, Span, extent_of, span_of

cdef extern from "Python.h":
    bint PyUnicode_IS_COMPACT_ASCII(object text)
    void* PyUnicode_DATA(object text)
    object PyMethod_New(object function, object instance)

cnp.import_array()

cdef enum:
    MOST_WORDS = 256  # of a signature
    MOST_ITEMS = 8  # arrays in a call, or values in a sequence
    MOST_DEPTH = 2  # of sequences, as in a padding
    MOST_GPU_AXES = 8
    GPU_ALIGNMENT = 16  # VECTOR_BYTES in _cuda/machine.py
    MOST_KERNEL_ARGUMENTS = 12
    MOST_FOR_A_FUNCTION = 512  # replays; a full table is emptied
    MOST_FOR_A_LAYER = 16
    WORD = 8  # bytes
    CONSTANT = -1

cdef enum Kind:  # starts each value's words, so that 1, 1.0 and True differ
    NONE
    FALSE
    TRUE
    INTEGER
    REAL
    TEXT
    TUPLE
    LIST
    HOST_ARRAY
    GPU_ARRAY

cdef enum Overlap:
    APART
    PARTLY
    SAME_MEMORY
    SAME_OBJECT

cdef struct Signature:
    Py_ssize_t length, array_count
    size_t[MOST_WORDS] words
    (PyObject*)[MOST_ITEMS] arrays
    Span[MOST_ITEMS] spans

cdef size_t generation = 0
cdef object gpu_array_type = None  # CuPy's, once a GPU is in use
cdef dict recording = {}  # for each thread that is recording a call, its notes
cdef set kernel_holders = set()  # a weak reference to each Replay that has a kernel


cdef inline void add(Signature* signature, size_t word) noexcept:
    signature.words[signature.length] = word
    signature.length += 1


cdef inline bint start(Signature* signature, Kind kind, size_t detail, Py_ssize_t more_words) noexcept:
    if signature.length + more_words >= MOST_WORDS:
        return False
    add(signature, detail << 8 | kind)
    return True


cdef inline Overlap overlap_of(Span one, Span other) noexcept:
    if one.start == other.start and one.stop == other.stop:
        return SAME_MEMORY
    if one.start < other.stop and other.start < one.stop:
        return PARTLY
    return APART


cdef bint add_array(Signature* signature, array, Kind kind, size_t element, size_t placing, Extent extent) noexcept:
    """`element` tells its type and byte order, and `placing` all else that a front end may ask of its memory."""
    cdef Span span = span_of(extent)
    cdef size_t overlaps = 0
    cdef Py_ssize_t at
    cdef Overlap overlap
    if signature.array_count == MOST_ITEMS:
        return False
    if not start(signature, kind, element << 8 | extent.rank, 2 + 2 * extent.rank):
        return False
    for at in range(signature.array_count):
        if signature.arrays[at] == <PyObject*>array:
            overlap = SAME_OBJECT
        else:
            overlap = overlap_of(span, signature.spans[at])
        overlaps = overlaps << 2 | overlap
    add(signature, overlaps)
    add(signature, placing)
    for at in range(extent.rank):
        add(signature, extent.shape[at])
        add(signature, extent.strides[at])
    signature.arrays[signature.array_count], signature.spans[signature.array_count] = <PyObject*>array, span
    signature.array_count += 1
    return True


cdef bint add_host_array(Signature* signature, cnp.ndarray array) noexcept:
    cdef size_t element = cnp.PyArray_TYPE(array) << 1 | cnp.PyArray_ISNOTSWAPPED(array)
    cdef size_t flags = cnp.PyArray_FLAGS(array) & ~cnp.NPY_ARRAY_OWNDATA
    return add_array(signature, array, HOST_ARRAY, element, flags, extent_of(array))


cdef bint add_gpu_array(Signature* signature, array) except -1:
    cdef cnp.npy_intp[MOST_GPU_AXES] lengths, steps
    cdef tuple shape = array.shape, strides = array.strides
    cdef cnp.dtype dtype = array.dtype
    data = array.data
    cdef size_t address = data.ptr
    cdef Py_ssize_t at, device = data.device_id, rank = len(shape)
    if rank > MOST_GPU_AXES:
        return False
    for at in range(rank):
        lengths[at], steps[at] = shape[at], strides[at]
    cdef Extent extent = Extent(data=address, itemsize=dtype.itemsize, rank=rank, shape=&lengths[0], strides=&steps[0])
    return add_array(signature, array, GPU_ARRAY, dtype.type_num << 1 | cnp.PyArray_ISNBO(dtype.byteorder),
                     device * GPU_ALIGNMENT + address % GPU_ALIGNMENT, extent)


cdef bint add_bytes(Signature* signature, Kind kind, const void* data, Py_ssize_t size) noexcept:
    cdef Py_ssize_t words = size // WORD + 1
    if not start(signature, kind, size, words):
        return False
    signature.words[signature.length + words - 1] = 0
    memcpy(&signature.words[signature.length], data, size)
    signature.length += words
    return True


cdef bint add_value(Signature* signature, value, int depth) except -1:
    """False for a value that is not of a plain type, such as a subclass, a NumPy scalar or a PyTorch tensor."""
    cdef int overflowed
    cdef long integer
    cdef double real
    if type(value) is cnp.ndarray:
        return depth == 0 and add_host_array(signature, <cnp.ndarray>value)
    if value is None:
        return start(signature, NONE, 0, 0)
    if value is False or value is True:
        return start(signature, TRUE if value is True else FALSE, 0, 0)
    if type(value) is str:
        return PyUnicode_IS_COMPACT_ASCII(value) and add_bytes(signature, TEXT, PyUnicode_DATA(value), len(<str>value))
    if type(value) is int:
        integer = PyLong_AsLongAndOverflow(value, &overflowed)
        return not overflowed and add_bytes(signature, INTEGER, &integer, sizeof(integer))
    if type(value) is float:
        real = value
        return add_bytes(signature, REAL, &real, sizeof(real))
    if (type(value) is tuple or type(value) is list) and depth < MOST_DEPTH and len(value) <= MOST_ITEMS:
        if not start(signature, TUPLE if type(value) is tuple else LIST, len(value), 0):
            return False
        for item in value:
            if not add_value(signature, item, depth + 1):
                return False
        return True
    return type(value) is gpu_array_type and depth == 0 and add_gpu_array(signature, value)


cdef bint sign(Signature* signature, tuple arguments, Py_ssize_t first, dict options) except -1:
    """Whether the call has a signature."""
    cdef Py_ssize_t at, position = 0
    cdef PyObject* name
    cdef PyObject* value
    signature.length = signature.array_count = 0
    add(signature, generation)
    add(signature, len(arguments))
    for at in range(first, len(arguments)):
        if not add_value(signature, <object>PyTuple_GET_ITEM(arguments, at), 0):
            return False
    while PyDict_Next(options, &position, &name, &value):
        if not (add_value(signature, <object>name, 0) and add_value(signature, <object>value, 0)):
            return False
    return True


cdef size_t digest(const Signature* signature) noexcept:
    """A hash. Each word has an odd factor of its own, so that no product waits for another."""
    cdef size_t total = 0, factor = 1
    cdef Py_ssize_t at
    for at in range(signature.length):
        factor += 0x9E3779B97F4A7C16ULL
        total += signature.words[at] * (factor ^ factor >> 32 << 1)
    return (total ^ total >> 32) & 0x3FFFFFFFFFFFFFFULL


cdef class Replay:
    """One call of a kernel, or with no kernel a sign that the front end must run.

    A *source* counts through the signature's arrays, and one past them is a new result.
    """
    cdef bytes signature
    cdef object kernel, empty, shape, dtype
    cdef tuple constants
    cdef int[MOST_KERNEL_ARGUMENTS] sources
    cdef int y_source
    cdef bint paired
    cdef object __weakref__

    cdef bint fits(self, const Signature* signature) noexcept:
        cdef Py_ssize_t size = signature.length * WORD
        return len(self.signature) == size and not memcmp(<char*>self.signature, signature.words, size)

    cdef run(self, const Signature* signature):
        cdef int at, source
        cdef object kernel = self.kernel  # another thread may `forget` it while the result is allocated
        cdef tuple arguments = PyTuple_New(len(self.constants))
        if self.y_source < signature.array_count:
            y = <object>signature.arrays[self.y_source]
        else:
            y = self.empty(self.shape, self.dtype)
        for at in range(len(self.constants)):
            source = self.sources[at]
            if source == CONSTANT:
                item = self.constants[at]
            elif source == self.y_source:
                item = y
            else:
                item = <object>signature.arrays[source]
            Py_INCREF(item)
            PyTuple_SET_ITEM(arguments, at, item)
        extra = kernel(*arguments)
        return (y, extra) if self.paired else y

    cdef learn(self, const Signature* signature, returned, tuple noted):
        """Take the kernel if it read the very arrays of the call, all of them, and wrote what was returned.

        That rules out a converted copy, a temporary result, and an array that served as an option.
        """
        empty, kernel, arguments, y, paired = noted
        cdef Py_ssize_t at
        cdef list ids = [<size_t>signature.arrays[at] for at in range(signature.array_count)]
        if id(y) not in ids:
            ids.append(id(y))
        cdef list taken = [id(item) for item in arguments if item is not None and type(item) is not float]
        delivered = returned[0] if paired else returned
        if delivered is not y or sorted(taken) != sorted(ids):
            return
        assert len(arguments) <= MOST_KERNEL_ARGUMENTS
        self.kernel, self.paired = kernel, paired
        self.empty, self.shape, self.dtype = empty, y.shape, y.dtype
        self.constants = tuple([None if id(item) in ids else item for item in arguments])
        for at, item in enumerate(arguments):
            self.sources[at] = ids.index(id(item)) if id(item) in ids else CONSTANT
        self.y_source = ids.index(id(y))
        kernel_holders.add(PyWeakref_NewRef(self, kernel_holders.discard))


cdef class Replayed:
    """A front end whose calls are replayed. A layer's method keeps them in the layer's `_replays`."""
    cdef object function
    cdef dict replays, __dict__
    cdef object __weakref__

    def __init__(self, function, bint is_method):
        self.function, self.replays = function, None if is_method else {}

    def __call__(self, *arguments, **options):
        cdef Signature signature
        cdef bint is_method = self.replays is None
        cdef Py_ssize_t first = 1 if is_method else 0  # the layer is no part of the signature
        if len(arguments) < first or not sign(&signature, arguments, first, options):
            return self.function(*arguments, **options)
        cdef dict replays = arguments[0]._replays if is_method else self.replays
        cdef object key = digest(&signature)
        cdef Replay replay = replays.get(key)
        if replay is not None and replay.fits(&signature):
            return self.function(*arguments, **options) if replay.kernel is None else replay.run(&signature)

        cdef object thread = PyThread_get_thread_ident()
        cdef list notes = []
        recording[thread] = notes  # if this call is within another, that one then goes unrecorded
        try:
            returned = self.function(*arguments, **options)
        finally:
            recording.pop(thread, None)
        replay = Replay()
        replay.signature = (<char*>signature.words)[:signature.length * WORD]
        if len(notes) == 1:
            replay.learn(&signature, returned, notes[0])
        if len(replays) >= (MOST_FOR_A_LAYER if is_method else MOST_FOR_A_FUNCTION):
            replays.clear()
        replays[key] = replay
        return returned

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __reduce__(self):
        return self.__qualname__  # pickled by name, as a function is

    def __repr__(self):
        return repr(self.function)


def note(*call):
    """Tell the call that this thread is recording, if any, of (empty, kernel, arguments, y, paired)."""
    notes = recording.get(PyThread_get_thread_ident()) if recording else None
    if notes is not None:
        notes.append(call)


def forget():
    """Make every signature differ from all earlier ones, and let go of their kernels, those of layers too."""
    global generation
    cdef Replay replay
    generation += 1
    while kernel_holders:
        replay = kernel_holders.pop()()
        if replay is not None:
            replay.kernel = None


def accept_gpu_arrays(array_type):
    global gpu_array_type
    gpu_array_type = array_type
