// CUDA's keywords and intrinsics on the host, and the entry points that the emulator calls.

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __shared__ static
// It stands between the kernel's `void` and its name, so it ends one declaration and starts another.
#define __launch_bounds__(threads, blocks) bounded_kernel(); constexpr unsigned MOST_THREADS = threads; void
#define memcpy __builtin_memcpy
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define floor __builtin_floor
#define sqrtf __builtin_sqrtf

template <class To, class From>
To reinterpreted(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

inline void __syncthreads() { block_barrier(); }
inline void __syncwarp() { warp_exchange("", 0); }
inline unsigned __shfl_xor_sync(unsigned, unsigned word, unsigned distance) {
  return reinterpreted<unsigned>(warp_exchange(&word, sizeof word)[threadIdx.x % 32 ^ distance]);
}
// Each of the selector's four low nibbles names one of the eight bytes, those of `low` first.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (__uint128_t)a * b >> 64; }
inline float __int_as_float(int bits) { return reinterpreted<float>(bits); }
inline float exp(float value) { return __builtin_expf(value); }
inline double exp(double value) { return __builtin_exp(value); }
inline float fmaxf(float a, float b) { return b > a || a != a ? b : a; }
inline float log(float value) { return __builtin_logf(value); }
inline double log(double value) { return __builtin_log(value); }
inline float expm1(float value) { return __builtin_expm1f(value); }
inline double expm1(double value) { return __builtin_expm1(value); }
inline float log1p(float value) { return __builtin_log1pf(value); }
inline double log1p(double value) { return __builtin_log1p(value); }
inline float sqrt(float value) { return __builtin_sqrtf(value); }
inline double sqrt(double value) { return __builtin_sqrt(value); }
inline float tanh(float value) { return __builtin_tanhf(value); }
inline double tanh(double value) { return __builtin_tanh(value); }
// CUDA's is good to a few units in the last place even in the tail, which takes a wider type here.
template <class Number>
Number normcdf(Number value) { return __builtin_erfcl(value * -0.70710678118654752440L) / 2; }
inline double rsqrt(double value) { return 1 / __builtin_sqrt(value); }

// NumPy's kind and size of each type, and whether it is a pointer to that.
struct Half;
template <class Type> struct Described { enum { kind = 'V', size = sizeof(Type), pointer = 0 }; };
template <> struct Described<void> { enum { kind = 'V', size = 0, pointer = 0 }; };
template <> struct Described<Half> { enum { kind = 'f', size = 2, pointer = 0 }; };
template <> struct Described<float> { enum { kind = 'f', size = 4, pointer = 0 }; };
template <> struct Described<double> { enum { kind = 'f', size = 8, pointer = 0 }; };
template <> struct Described<unsigned char> { enum { kind = 'u', size = 1, pointer = 0 }; };
template <> struct Described<signed char> { enum { kind = 'i', size = 1, pointer = 0 }; };
template <> struct Described<unsigned short> { enum { kind = 'u', size = 2, pointer = 0 }; };
template <> struct Described<short> { enum { kind = 'i', size = 2, pointer = 0 }; };
template <> struct Described<int> { enum { kind = 'i', size = 4, pointer = 0 }; };
template <> struct Described<long long> { enum { kind = 'i', size = 8, pointer = 0 }; };
template <class Type> struct Described<const Type> : Described<Type> {};
template <class Type> struct Described<Type*> : Described<Type> { enum { pointer = 1 }; };

template <class... Types>
int describe(void (*)(Types...), int* words) {
  ((*words++ = Described<Types>::kind, *words++ = Described<Types>::size, *words++ = Described<Types>::pointer), ...);
  return sizeof...(Types);
}

template <class... Types>
void call(void (*kernel)(Types...), void** arguments) {
  struct InOrder {  // braces evaluate from left to right
    InOrder(void (*kernel)(Types...), Types... values) { kernel(values...); }
  };
  InOrder{kernel, *static_cast<Types*>(*arguments++)...};
}

// Shared memory is all the zeroed data that the library has. Each block finds it full of NaN.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

inline long shared_bytes() {
#if ADDRESS_SANITIZER  // which keeps its own data there
  return 0;
#else
  return _end - __bss_start;
#endif
}

constexpr long MOST_SHARED_BYTES = (48 << 10) + 64;  // with the linker's padding

#define EXPORT(kernel)                                                                             \
  extern "C" VISIBLE int describe_parameters(int* words) { return describe(kernel, words); }       \
  extern "C" VISIBLE void start_block() { __builtin_memset(__bss_start, 0xff, shared_bytes()); }   \
  extern "C" VISIBLE void run_thread(void** arguments) {                                           \
    if (blockDim.x > MOST_THREADS) fault("more threads than the kernel's launch bounds");          \
    if (shared_bytes() > MOST_SHARED_BYTES) fault("over 48 KB of shared memory");                  \
    call(kernel, arguments);                                                                       \
  }
