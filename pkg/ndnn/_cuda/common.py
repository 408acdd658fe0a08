"""CUDA source that every kernel starts with: float16, division and vectors. It needs no header."""

COMMON = r"""
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
// Without the 1, the assembler spills a few registers to fit one more block.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)

constexpr int WARP = 32;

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
struct alignas(sizeof(Element) * N < 16 ? sizeof(Element) * N : 16) Vector {
  Element at[N];
};

// Vectors move as whole words, or else the compiler splits those of float16.
template <int BYTES> struct Words { typedef Vector<unsigned, BYTES / 4> Type; };
template <> struct Words<2> { typedef unsigned short Type; };

template <int N, class Element>
DEVICE Vector<Element, N> load(const Element* source) {
  typedef typename Words<sizeof(Element) * N>::Type Moved;
  const Moved words = *reinterpret_cast<const Moved*>(source);
  Vector<Element, N> vector;
  memcpy(&vector, &words, sizeof words);
  return vector;
}

template <int N, class Element>
DEVICE void store(Element* target, const Vector<Element, N>& vector) {
  typedef typename Words<sizeof(Element) * N>::Type Moved;
  Moved words;
  memcpy(&words, &vector, sizeof words);
  *reinterpret_cast<Moved*>(target) = words;
}

template <int N, class Element>
DEVICE Vector<Element, N> load_or(const Element* array, Index at, bool valid, Element otherwise) {
  Vector<Element, N> vector;
  EACH(i, N) vector.at[i] = otherwise;
  if (valid) vector = load<N>(array + at);
  return vector;
}

// For an array of `size` elements that may end inside the vector.
template <int N>
DEVICE Vector<T, N> load_clipped(const T* array, Index at, Index size) {
  if (at + N <= size) return load<N>(array + at);
  Vector<T, N> vector = {};
  EACH(i, N - 1) if (at + i < size) vector.at[i] = array[at + i];
  return vector;
}

DEVICE T activated(Wide value, bool relu) { return T(relu & (value < 0) ? Wide(0) : value); }
"""
