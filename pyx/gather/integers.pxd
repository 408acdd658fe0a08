# Vectors of an image of bool or of small integers, which a pass reads and writes where it lies.
from libc.stdint cimport uint16_t
from libc.string cimport memcpy, memset

from common.image cimport NPY_BOOL, NPY_BYTE, NPY_SHORT, stored_size
from common.storage cimport Storage
from common.vector cimport LANES, ivec, out_of_line, v_all, v_bits, v_from_bits, v_min, vec

cdef extern from * nogil:
    """
    typedef uint8_t bvec __attribute__((vector_size(LANES)));
    #if REAL_BITS == 32 && X86_BYTES >= 32 /* GCC would take several steps */
    typedef long long half_register __attribute__((vector_size(2 * LANES)));
    PRIMITIVE ivec load_unsigned(const char *p, int size) {
        if (size == 2) return (ivec)X86_NAME(cvtepu16, epi32)((half_register)h_load((const uint16_t *)p));
        __m128i bytes = LANES == 16 ? _mm_loadu_si128((const __m128i *)p) : _mm_loadl_epi64((const __m128i *)p);
        return (ivec)X86_NAME(cvtepu8, epi32)(bytes);
    }
    #else
    PRIMITIVE ivec load_unsigned(const char *p, int size) {
        bvec bytes;
        memcpy(&bytes, p, sizeof bytes);
        hvec words = size == 2 ? h_load((const uint16_t *)p) : __builtin_convertvector(bytes, hvec);
        return __builtin_convertvector(words, ivec);
    }
    #endif
    PRIMITIVE void store_low_bytes(char *p, vec v, int size) {
        hvec words = __builtin_convertvector(__builtin_convertvector(v, ivec), hvec);
        bvec bytes = __builtin_convertvector(words, bvec);
        if (size == 2) h_store((uint16_t *)p, words);
        else memcpy(p, &bytes, sizeof bytes);
    }
    """
    ivec load_unsigned(const char* p, int size)  # LANES integers of `size` bytes each
    void store_low_bytes(char* p, vec v, int size)  # of whole numbers

cdef enum:
    WHOLE_FLOATS = 1 << 23  # from here to twice this, the low bits of a float32 count whole numbers


cdef inline out_of_line copy_part(void* target, const void* source, Py_ssize_t size) noexcept nogil:
    memcpy(target, source, size)


cdef inline vec load_integers(const char* array, Py_ssize_t at, Py_ssize_t count, Storage storage) noexcept nogil:
    """As `load`. Flipping the sign bit makes a signed number an unsigned one that is so much larger."""
    cdef int size = stored_size(storage)
    cdef int sign = 1 << (8 * size - 1) if storage == NPY_BYTE or storage == NPY_SHORT else 0
    cdef vec offset = v_all(WHOLE_FLOATS + sign)
    cdef uint16_t[LANES] part
    array += at * size
    if count < LANES:
        memset(part, 0, sizeof(part))
        copy_part(part, array, count * size)
        array = <const char*>part
    cdef vec values = v_from_bits(load_unsigned(array, size) ^ v_bits(offset)) - offset
    return v_min(values, v_all(1)) if storage == NPY_BOOL else values  # Pillow's true is 255


cdef inline void store_integers(char* array, Py_ssize_t at, vec v, Py_ssize_t count, Storage storage) noexcept nogil:
    """As `store`. Each value is one of the type's own."""
    cdef int size = stored_size(storage)
    cdef uint16_t[LANES] part
    array += at * size
    store_low_bytes(<char*>part if count < LANES else array, v, size)
    if count < LANES:
        copy_part(array, part, count * size)
