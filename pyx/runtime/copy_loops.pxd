# The inner loops of a strided copy: lines, and transpositions.
#
# Steps are in bytes. Where vectors do not divide a length, the last one overlaps the one before it, so nothing outside
# the arrays' elements is written. It assumes that `size`, an element's, is a constant.
#
# common/move.pxd has the kernels' transposition, of floats in the widest vectors. These loops serve elements of every
# size, in a module that is built once for all CPUs.
from libc.string cimport memcpy

from common.loops cimport Loop

cdef extern from "runtime/bytes16.h" nogil:
    ctypedef long bytes16  # to Cython, a scalar
    void b_fetch(const char* p, Py_ssize_t ahead)  # into the second cache; the address need not be ours
    bytes16 b_load(const char* p)
    bytes16 b_all(const char* p, int size)  # one element, in every lane
    void b_store(char* p, bytes16 v)
    bytes16 b_zip_low(bytes16 a, bytes16 b, int size)
    bytes16 b_zip_high(bytes16 a, bytes16 b, int size)
    bytes16 b_evens(bytes16 a, bytes16 b, int size)
    bytes16 b_odds(bytes16 a, bytes16 b, int size)
    bytes16 b_reversed(bytes16 v, int size)

cdef enum:
    VECTOR = 16  # bytes
    CACHE_LINE = 64

cdef struct Ahead:  # from an element to its place in the next box, or 0 to fetch nothing of that
    Py_ssize_t source, target


cdef inline void fetch_run(const char* run, Py_ssize_t ahead, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t at
    if ahead:
        for at from 0 <= at < length by CACHE_LINE:
            b_fetch(run + at, ahead)


cdef inline void copy_run(const char* source, char* target, Py_ssize_t length) noexcept nogil:
    """At least a vector. On Zen 3, memcpy takes ten times as long at some distances between the arrays."""
    cdef Py_ssize_t i, at = 0
    while at + 4 * VECTOR < length:
        for i in range(4):
            b_store(target + at + i * VECTOR, b_load(source + at + i * VECTOR))
        at += 4 * VECTOR
    for i in range(3):
        if at + (i + 1) * VECTOR < length:
            b_store(target + at + i * VECTOR, b_load(source + at + i * VECTOR))
    b_store(target + length - VECTOR, b_load(source + length - VECTOR))


cdef inline void copy_both_ends(const char* source, char* target, Py_ssize_t length, int piece) noexcept nogil:
    memcpy(target, source, piece)
    memcpy(target + length - piece, source + length - piece, piece)


cdef inline void copy_ends(const char* source, char* target, Loop lines, Py_ssize_t length, int piece) noexcept nogil:
    """Contiguous lines of one to two pieces."""
    cdef Py_ssize_t i
    for _ in range(lines.count >> 2):
        for i in range(4):
            copy_both_ends(source + i * lines.source, target + i * lines.target, length, piece)
        source += 4 * lines.source
        target += 4 * lines.target
    for i in range(lines.count & 3):
        copy_both_ends(source + i * lines.source, target + i * lines.target, length, piece)


cdef inline void copy_contiguous(const char* source, char* target, Loop lines, Py_ssize_t length) noexcept nogil:
    """Lines of `length` bytes, at least 2."""
    if length <= 4:
        copy_ends(source, target, lines, length, 2)
    elif length <= 8:
        copy_ends(source, target, lines, length, 4)
    elif length <= VECTOR:
        copy_ends(source, target, lines, length, 8)
    else:
        for _ in range(lines.count):
            copy_run(source, target, length)
            source += lines.source
            target += lines.target


cdef inline void copy_reversed(const char* source, char* target, Loop lines, Py_ssize_t length,
                               int size) noexcept nogil:
    """Lines of `length` bytes, at least a vector, that run backwards in the source."""
    cdef Py_ssize_t at, last = length - VECTOR
    source += size - VECTOR
    for _ in range(lines.count):
        for at from 0 <= at < last by VECTOR:
            b_store(target + at, b_reversed(b_load(source - at), size))
        b_store(target + last, b_reversed(b_load(source - last), size))
        source += lines.source
        target += lines.target


cdef inline void copy_alternate(const char* source, char* target, Loop lines, Py_ssize_t length,
                                int size) noexcept nogil:
    """Lines of `length` bytes, more than a vector, from every second element."""
    cdef Py_ssize_t at, last = length - VECTOR
    for _ in range(lines.count):
        for at from 0 <= at < last by VECTOR:
            b_store(target + at, b_evens(b_load(source + 2 * at), b_load(source + 2 * at + VECTOR), size))
        at = 2 * last - size  # the array may end with the last element that is wanted
        b_store(target + last, b_odds(b_load(source + at), b_load(source + at + VECTOR), size))
        source += lines.source
        target += lines.target


cdef inline void copy_repeated(const char* source, char* target, Loop lines, Py_ssize_t length,
                               int size) noexcept nogil:
    """Lines of `length` bytes, at least a vector, that each repeat one element."""
    cdef Py_ssize_t at, last = length - VECTOR
    cdef bytes16 repeated
    for _ in range(lines.count):
        repeated = b_all(source, size)
        for at from 0 <= at < last - VECTOR by 2 * VECTOR:
            b_store(target + at, repeated)
            b_store(target + at + VECTOR, repeated)
        b_store(target + max(last - VECTOR, 0), repeated)
        b_store(target + last, repeated)
        source += lines.source
        target += lines.target


cdef inline void copy_elements(const char* source, char* target, Loop lines, Loop line, int size) noexcept nogil:
    cdef const char* reading
    cdef char* writing
    cdef Py_ssize_t i, j
    for j in range(lines.count):
        reading, writing = source + j * lines.source, target + j * lines.target
        for _ in range(line.count >> 2):
            for i in range(4):
                memcpy(writing + i * line.target, reading + i * line.source, size)
            reading += 4 * line.source
            writing += 4 * line.target
        for i in range(line.count & 3):
            memcpy(writing + i * line.target, reading + i * line.source, size)


cdef inline void copy_cells(const char* source, char* target, Loop lines, Loop line, const Py_ssize_t* cell,
                            Py_ssize_t count, int size) noexcept nogil:
    """Lines of cells. A cell is a few elements that are contiguous in the target, such as a filter's taps."""
    cdef const char* reading
    cdef char* writing
    cdef Py_ssize_t i, j
    for j in range(lines.count):
        reading, writing = source + j * lines.source, target + j * lines.target
        for _ in range(line.count):
            for i from 0 <= i < count - 2 by 2:
                memcpy(writing + i * size, reading + cell[i], size)
                memcpy(writing + (i + 1) * size, reading + cell[i + 1], size)
            for i in range(2):
                memcpy(writing + (count - 2 + i) * size, reading + cell[count - 2 + i], size)
            reading += line.source
            writing += line.target


cdef inline void gather_rows(const char* source, const Py_ssize_t* source_rows, char* target, Py_ssize_t rows,
                             Py_ssize_t length, Py_ssize_t ahead) noexcept nogil:
    """Put rows of `length` bytes, at least a vector, one after another. The table says where each starts."""
    cdef Py_ssize_t row
    for row in range(rows):
        fetch_run(source + source_rows[row], ahead, length)
        copy_run(source + source_rows[row], target + row * length, length)


cdef inline bint has_vectors(Loop line, int size) noexcept nogil:
    """Whether `copy_lines` takes this line by more than an element at a time."""
    if line.target != size or line.count == 1:
        return False
    if line.source == -size or line.source == 0:  # in float32, a flip is twice as fast, and a broadcast 2.7 times
        return line.count * size >= VECTOR
    if line.source == 2 * size:  # 1.4 times as fast in float32, and 3.8 times for bytes
        return line.count * size > VECTOR
    return line.source == size


cdef inline void fetch_pixels(const char* source, char* target, Loop lines, Py_ssize_t length,
                              Ahead ahead) noexcept nogil:
    """For short lines that follow each other in the target alone, as the pixels of a rotated photo do.

    That makes rotating a large one 1.2 to 1.4 times as fast.
    """
    cdef Py_ssize_t i
    cdef bint are_pixels = lines.target == length and length <= CACHE_LINE
    cdef bint lie_apart = max(lines.source, -lines.source) > CACHE_LINE
    if ahead.source and are_pixels and lie_apart:
        for i in range(lines.count):
            b_fetch(source + i * lines.source, ahead.source)
        fetch_run(target, ahead.target, lines.count * length)


cdef inline void copy_lines(const char* source, char* target, Loop lines, Loop line, int size) noexcept nogil:
    if not has_vectors(line, size):
        copy_elements(source, target, lines, line, size)
    elif line.source == size:
        copy_contiguous(source, target, lines, line.count * size)
    elif line.source == 0:
        copy_repeated(source, target, lines, line.count * size, size)
    elif line.source < 0:
        copy_reversed(source, target, lines, line.count * size, size)
    else:
        copy_alternate(source, target, lines, line.count * size, size)


cdef inline void riffle(bytes16* vectors, int pairs, int rows, bint undo, int size) noexcept nogil:
    """Transpose the matrix in `pairs` pairs of vectors. It has `rows` rows, a power of two; or with `undo`, columns.

    Zipping the two halves doubles each element's position, modulo the last. Transposing multiplies it by `rows`.
    """
    cdef bytes16[2 * VECTOR] before
    cdef int i, step
    for step in range(5):
        if 1 << step < rows:
            for i in range(pairs):
                before[2 * i], before[2 * i + 1] = vectors[2 * i], vectors[2 * i + 1]
            for i in range(pairs):
                if undo:
                    vectors[i] = b_evens(before[2 * i], before[2 * i + 1], size)
                    vectors[pairs + i] = b_odds(before[2 * i], before[2 * i + 1], size)
                else:
                    vectors[2 * i] = b_zip_low(before[i], before[pairs + i], size)
                    vectors[2 * i + 1] = b_zip_high(before[i], before[pairs + i], size)


cdef inline void copy_squares(const char* source, char* target, const Py_ssize_t* source_rows, Py_ssize_t height,
                              const Py_ssize_t* target_rows, Py_ssize_t width, Ahead ahead, int size) noexcept nogil:
    """Transpose a matrix of at least a vector each way. The tables say where each row starts."""
    cdef bytes16[VECTOR] square
    cdef char* rows[VECTOR]
    cdef Py_ssize_t i, top, left = 0, lanes = VECTOR // size
    while left < width:
        left = min(left, width - lanes)
        for i in range(lanes):
            rows[i] = target + target_rows[left + i]
        if ahead.source or ahead.target:  # as much of the next box as this strip is of its own
            for i in range(lanes):
                fetch_run(target + target_rows[left + i], ahead.target, height * size)
            for i in range(left * height // width, (left + lanes) * height // width):
                fetch_run(source + source_rows[i], ahead.source, width * size)
        top = 0
        while top < height:
            top = min(top, height - lanes)
            for i in range(lanes):
                square[i] = b_load(source + left * size + source_rows[top + i])
            riffle(square, lanes // 2, lanes, False, size)
            for i in range(lanes):
                b_store(rows[i] + top * size, square[i])
            top += lanes
        left += lanes


cdef inline Py_ssize_t place_of_vector(Py_ssize_t i, Py_ssize_t at, Py_ssize_t pitch, int channels,
                                       bint in_planes) noexcept nogil:
    """Of the vectors that hold the pixels from byte `at` of a plane. Each plane has two of them."""
    if in_planes:
        return at + (i >> 1) * pitch + (i & 1) * VECTOR
    return at * channels + i * VECTOR


cdef inline void copy_channels(const char* source, char* target, Py_ssize_t pixels, Py_ssize_t pitch, int channels,
                               bint to_planes, int size) noexcept nogil:
    """Between interleaved channels and planes that lie `pitch` apart, two vectors of pixels at a time."""
    cdef bytes16[2 * VECTOR] vectors
    cdef Py_ssize_t i, at = 0, length = pixels * size
    while at < length:
        at = min(at, length - 2 * VECTOR)
        for i in range(2 * channels):
            vectors[i] = b_load(source + place_of_vector(i, at, pitch, channels, not to_planes))
        riffle(vectors, channels, 2 * VECTOR // size, not to_planes, size)
        for i in range(2 * channels):
            b_store(target + place_of_vector(i, at, pitch, channels, to_planes), vectors[i])
        at += 2 * VECTOR


cdef inline void copy_few_channels(const char* source, char* target, Py_ssize_t pixels, Py_ssize_t pitch, int channels,
                                   bint to_planes, int size) noexcept nogil:
    """Fewer than fill a vector. The usual counts are constants, which keeps the vectors in registers."""
    if channels == 2 and size <= 4:
        copy_channels(source, target, pixels, pitch, 2, to_planes, size)
    elif channels == 3 and size <= 4:
        copy_channels(source, target, pixels, pitch, 3, to_planes, size)
    elif channels == 4 and size <= 2:
        copy_channels(source, target, pixels, pitch, 4, to_planes, size)
    elif size <= 2:
        copy_channels(source, target, pixels, pitch, channels, to_planes, size)
