"""All the inline PTX, in functions small enough to check against the PTX manual by eye."""

PTX = r"""
#define DEVICE __device__ __forceinline__

DEVICE float float_from_half(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE unsigned short half_from_float(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Whether `later` replaces `best`, as in numpy.argmax. CuPy compiles with -ftz=true, so `>` takes denormals for zero.
DEVICE bool beats(float later, float best) {
  unsigned result;
  asm("{ .reg .pred p; setp.gtu.f32 p, %1, %2; setp.num.and.f32 p, %2, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(result) : "f"(later), "f"(best));
  return result;
}

// The maximum, keeping NaN and denormals.
DEVICE float larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
#else
  return beats(b, a) ? b : a;
#endif
}

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Start to copy a word of 4, 8 or 16 bytes to shared memory. Unless `valid`, write zeros and ignore the address.
// Unless REREAD, it has 16 bytes and passes by the L1 cache.
template <bool REREAD, class Word, class Element>
DEVICE void start_copy(Word* shared, const Element* array, Index at, bool valid) {
  const Word* global = reinterpret_cast<const Word*>(array + at);
#if __CUDA_ARCH__ >= 800
  const unsigned target = shared_address(shared), bytes = valid ? sizeof(Word) : 0;
  const auto source = __cvta_generic_to_global(global);
  if constexpr (REREAD)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :: "r"(target), "l"(source), "n"(sizeof(Word)), "r"(bytes) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(target), "l"(source), "r"(bytes) : "memory");
#else
  Word word = {};
  if (valid) word = *global;
  *shared = word;
#endif
}

// Close a group of this thread's copies.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Wait for all but this thread's PENDING latest groups.
template <int PENDING>
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Four 8x8 float16 matrices. Lane 8m + r points at row r of matrix m; lane 4r + t gets pair t of each one's row r.
DEVICE void load_matrices(unsigned (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(shared_address(row)) : "memory");
}

// A 16x16 by 16x8 product on tensor cores, in matrices as above. Those of `a` are its top left, bottom left, top right
// and bottom right. Those of `b` are transposed. Lane 4r + t sums columns 2t and 2t + 1 of rows r and r + 8.
DEVICE void multiply_matrices(float* top, float* bottom, const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
               "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
               : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#endif
}
"""
