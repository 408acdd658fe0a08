// Host twins of the back end's inline PTX, written from the PTX manual's descriptions of the instructions.

#define DEVICE inline

inline float float_from_half(unsigned short bits) {
  const unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  const unsigned normal = (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13;
  const float magnitude = exponent ? reinterpreted<float>(normal) : fraction * 0x1p-24f;
  return bits >> 15 ? -magnitude : magnitude;
}

// To nearest, ties to even. Not every host compiler has _Float16.
inline unsigned short half_from_float(float value) {
  const unsigned sign = reinterpreted<unsigned>(value) >> 31 << 15, bits = reinterpreted<unsigned>(value) << 1 >> 1;
  const float magnitude = reinterpreted<float>(bits);
  if (!(magnitude < 65520)) return sign | (value != value ? 0x7e00 : 0x7c00);
  if (magnitude < 0x1p-14f) return sign | unsigned(__builtin_rintf(magnitude * 0x1p24f));
  return sign | ((bits + 0xfff + (bits >> 13 & 1) >> 13) - (112 << 10));
}

// These keep denormals, which the host's own comparisons take for zero.
inline int rank(float value) {
  const int bits = reinterpreted<int>(value), magnitude = bits & 0x7fffffff;
  return bits < 0 ? -magnitude : magnitude;
}
inline bool beats(float later, float best) { return (later != later || rank(later) > rank(best)) && best == best; }
inline float larger(float a, float b) { return a != a || b != b ? __builtin_nanf("") : rank(a) > rank(b) ? a : b; }

template <bool REREAD, class Word, class Element>
void start_copy(Word* shared, const Element* array, Index at, bool valid) {
  static_assert(sizeof(Word) == 16 || (REREAD && (sizeof(Word) == 4 || sizeof(Word) == 8)));
  queue_copy(shared, valid ? array + at : nullptr, sizeof(Word));
}

inline void commit_copies() { close_copy_group(); }

template <int PENDING>
void await_copies() { land_copies(PENDING); }

// ldmatrix.x4: each lane reads its own row, and then takes its part of the others'.
inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  struct alignas(16) Row { unsigned pairs[4]; };
  const Row own = *static_cast<const Row*>(row);
  const Offer* rows = warp_exchange(&own, sizeof own);
  const unsigned lane = threadIdx.x % 32;
  for (int matrix = 0; matrix < 4; ++matrix)
    pairs[matrix] = reinterpreted<Row>(rows[8 * matrix + lane / 4]).pairs[lane % 4];
}

// A tensor core's addition, modelled on Ampere's: eight exact products and the sum so far are aligned to the largest,
// with one bit more than a float has. The bits that do not fit are cut off, and so are those of the result.
inline float add_truncating(float sum, const float (&products)[8]) {
  float largest = __builtin_fabsf(sum), rounded = sum;
  for (const float product : products) largest = __builtin_fmaxf(largest, __builtin_fabsf(product)), rounded += product;
  if (largest == 0 || !__builtin_isfinite(rounded)) return rounded;
  const double unit = reinterpreted<float>(reinterpreted<unsigned>(largest) & 0x7f800000) * 0x1p-24, scale = 1 / unit;
  int units = int(sum * scale);
  for (const float product : products) units += int(product * scale);
  constexpr unsigned long long FLOAT_BITS = ~0ull << 29;  // of a double
  return float(reinterpreted<double>(reinterpreted<unsigned long long>(units * unit) & FLOAT_BITS));
}

// mma.m16n8k16. A lane's a0..a7 are at row `lane / 4`, plus 8 for a2, a3, a6 and a7, and at column
// `lane % 4 * 2 + i % 2`, plus 8 from a4 on. Its b0..b3 are at column `lane / 4`, and at row `lane % 4 * 2 + i % 2`,
// plus 8 from b2 on.
__attribute__((noinline)) inline void multiply_matrices(float* top, float* bottom, const unsigned (&a)[4], unsigned b0,
                                                        unsigned b1) {
  const unsigned own[6] = {a[0], a[1], a[2], a[3], b0, b1}, lane = threadIdx.x % 32;
  const Offer* lanes = warp_exchange(own, sizeof own);
  const auto element = [&](unsigned holder, int i) {
    return float_from_half(reinterpret_cast<const unsigned short*>(lanes + holder)[i]);
  };
  for (int half = 0; half < 2; ++half)
    for (int j = 0; j < 2; ++j) {
      float top_products[8], bottom_products[8];
      for (int k = 0; k < 8; ++k) {
        const unsigned a_holder = lane / 4 * 4 + k / 2, b_holder = (lane % 4 * 2 + j) * 4 + k / 2;
        const float b = element(b_holder, 8 + half * 2 + k % 2);
        top_products[k] = element(a_holder, half * 4 + k % 2) * b;
        bottom_products[k] = element(a_holder, half * 4 + 2 + k % 2) * b;
      }
      top[j] = add_truncating(top[j], top_products);
      bottom[j] = add_truncating(bottom[j], bottom_products);
    }
}
