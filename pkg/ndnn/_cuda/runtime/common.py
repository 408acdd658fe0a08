"""CUDA source that every kernel starts with: float16, division and vectors. It needs no header."""

from ..machine import VECTOR_BYTES, WARP

_MACHINE = f"constexpr int WARP = {WARP}, VECTOR_BYTES = {VECTOR_BYTES};"

COMMON = (
    _MACHINE
    + r"""
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
// Told of no number of resident blocks, the assembler spills a few registers to fit one more.
#define RESIDENT_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define KERNEL(threads) RESIDENT_KERNEL(threads, 1)

constexpr unsigned ALL_LANES = 0xffffffffu;  // the mask of a whole warp
constexpr double LARGEST_DOUBLE = 1.7976931348623157e308;
DEVICE float infinity() { return __int_as_float(0x7f800000); }

// A launch that may prove needless takes a flag that an earlier one has written, or a null pointer.
DEVICE bool is_set(const int* flag) { return flag && *flag; }

struct Half {
  unsigned short bits;
  Half() = default;
  DEVICE explicit Half(float value) : bits(half_from_float(value)) {}
  DEVICE operator float() const { return float_from_half(bits); }
};

DEVICE bool beats(double later, double best) { return !(later <= best) && best == best; }
DEVICE double larger(double a, double b) { return beats(b, a) ? b : a; }

// Index is unsigned: a coordinate in the leading padding wraps round, so `coordinate < size` tests both ends.
DEVICE Index lesser(Index a, Index b) { return a < b ? a : b; }
DEVICE Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
DEVICE unsigned high_product(unsigned a, unsigned b) { return __umulhi(a, b); }
DEVICE unsigned long long high_product(unsigned long long a, unsigned long long b) { return __umul64hi(a, b); }

// For dividends whose top bit is clear.
struct Divisor {
  Index value, reciprocal, shift;

  DEVICE Index quotient(Index number) const { return (high_product(number, reciprocal) + number) >> shift; }

  // The remainder. `number` becomes the quotient.
  DEVICE Index peel(Index& number) const {
    const Index whole = number;
    number = quotient(whole);
    return whole - number * value;
  }
};

template <class Element, int N>
struct alignas(sizeof(Element) * N < VECTOR_BYTES ? sizeof(Element) * N : VECTOR_BYTES) Vector {
  Element at[N];
};

// Vectors move, and are chosen between, as whole words. Otherwise the compiler takes float16 apart, which makes each
// load wait for the one before.
template <int BYTES> struct Words { typedef Vector<unsigned, BYTES / 4> Type; };
template <> struct Words<1> { typedef unsigned char Type; };
template <> struct Words<2> { typedef unsigned short Type; };
template <class Element, int N> using WordsOf = typename Words<sizeof(Element) * N>::Type;

template <class To, class From>
DEVICE To as(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int N, class Element>
DEVICE Vector<Element, N> load(const Element* source) {
  const WordsOf<Element, N> words = *reinterpret_cast<const WordsOf<Element, N>*>(source);
  return as<Vector<Element, N>>(words);
}

template <int N, class Element>
DEVICE void store(Element* target, const Vector<Element, N>& vector) {
  *reinterpret_cast<WordsOf<Element, N>*>(target) = as<WordsOf<Element, N>>(vector);
}

template <int N, class Element>
DEVICE Vector<Element, N> load_or(const Element* array, Index at, bool valid, Element otherwise) {
  Vector<Element, N> filled;
  EACH(i, N) filled.at[i] = otherwise;
  WordsOf<Element, N> words = as<WordsOf<Element, N>>(filled);
  if (valid) words = *reinterpret_cast<const WordsOf<Element, N>*>(array + at);
  return as<Vector<Element, N>>(words);
}

// Zeros unless `valid`. With RAGGED_END, the array of `size` elements may end inside one of the vectors.
template <bool RAGGED_END, int N, int COUNT>
DEVICE void load_all(Vector<T, N> (&vectors)[COUNT], const T* array, Index size, const Index (&at)[COUNT],
                     const bool (&valid)[COUNT]) {
  bool cut = false;
  EACH(v, COUNT) {
    const bool whole = !RAGGED_END || at[v] + N <= size;
    vectors[v] = load_or<N>(array, at[v], valid[v] & whole & (array != nullptr), T{});
    cut |= valid[v] & !whole;
  }
  if (!(cut && array)) return;
  Vector<T, N> end = {};
  EACH(i, N - 1) if (i < size % N) end.at[i] = array[size / N * N + i];
  EACH(v, COUNT) if (at[v] + N > size) vectors[v] = end;
}
"""
)
