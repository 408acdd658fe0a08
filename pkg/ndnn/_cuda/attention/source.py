"""CUDA source of attention and its gradients.

A block of SIDE x SIDE threads owns a tile of one key head's rows or of its keys, and takes the others in tiles too. The
rows are the queries of the heads that share the key head, by token and then by head. Thread (down, across) holds the
scores of the own tokens `down + i * SIDE` with the other tokens `across + j * SIDE`. It also holds the own tokens' sums
for the columns `across + c * SIDE`. Heads with more columns than that take several blocks.
"""

_PLACES = r"""
constexpr int OWN_TILE = OWN * SIDE, OTHER_TILE = OTHER * SIDE, BAND = COLUMNS * SIDE, THREADS = SIDE * SIDE;
constexpr Wide LOWEST = sizeof(Wide) == 4 ? -3.4028234663852886e38 : -LARGEST_DOUBLE;

// Negative strides wrap round in an Index.
DEVICE long long with_sign(Index offset) { return sizeof(Index) == 4 ? (long long)int(offset) : (long long)offset; }
DEVICE unsigned across() { return threadIdx.x % SIDE; }
DEVICE unsigned down() { return threadIdx.x / SIDE; }

// One key head of one sequence.
struct Head {
  Index key_head, queries, keys, rows;
  Index first_query, first_key;  // among the tokens of all sequences
  Index query_at, key_at, value_at, mask_at;

  DEVICE Head(const Sizes& p, Index number, const long long* starts) {
    key_head = p.key_heads.peel(number);
    queries = p.queries, keys = p.keys;
    first_query = number * queries, first_key = number * keys;
    Index start = 0;
    if (starts) {
      first_query = first_key = start = starts[number];
      queries = keys = starts[number + 1] - start;
    }
    rows = queries * p.group.value;
    query_at = start * p.query.token + key_head * p.group.value * p.query.head;
    key_at = start * p.key.token + key_head * p.key.head;
    value_at = start * p.value.token + key_head * p.value.head;
    mask_at = key_head * p.group.value * p.mask.head;
#define LEADING_AXIS(axis) { \
      const Index place = p.axis.length.peel(number); \
      query_at += place * p.axis.query, key_at += place * p.axis.key; \
      value_at += place * p.axis.value, mask_at += place * p.axis.mask; \
    }
    LEADING_AXES
  }

  template <class Strides>
  static DEVICE Index row_offset(const Sizes& p, Index row, const Strides& strides) {
    const Index member = p.group.peel(row);
    return row * strides.token + member * strides.head;
  }

  // In dense arrays of (..., T, H) and (..., S, G).
  DEVICE Index row_number(const Sizes& p, Index row) const {
    const Index member = p.group.peel(row);
    return ((first_query + row) * p.key_heads.value + key_head) * p.group.value + member;
  }
  DEVICE Index key_number(const Sizes& p, Index key) const { return (first_key + key) * p.key_heads.value + key_head; }

  // The end of the keys that a row sees, and the first row that sees a key, but for the mask.
  DEVICE Index keys_seen(const Sizes& p, Index row) const {
    const Index end = p.group.quotient(row) + 1 + keys;
    return !p.causal ? keys : end > queries ? end - queries : 0;
  }
  DEVICE Index first_row(const Sizes& p, Index key) const {
    return p.causal && key + queries > keys ? (key + queries - keys) * p.group.value : 0;
  }

  // What to add to a score. It is -inf if the key is hidden, or either lies past the end.
  DEVICE Wide bias(const Sizes& p, const void* mask, Index row, Index key) const {
    if (row >= rows || key >= keys_seen(p, row)) return -infinity();
    if (!mask) return 0;
    const long long at = with_sign(mask_at + row_offset(p, row, p.mask) + key * p.mask.last);
    if (p.mask_bytes == 1) return static_cast<const unsigned char*>(mask)[at] ? 0 : -infinity();
    if (p.mask_bytes == 2) return float(static_cast<const Half*>(mask)[at]);
    if (!DOUBLE_MASK) return static_cast<const float*>(mask)[at];
    const double value = static_cast<const double*>(mask)[at];
    return value < LOWEST && value > -infinity() ? LOWEST : Wide(value);  // only -inf hides a key
  }
};

// Each reads one element of a row or a key, or 0 past the ends.
struct Queries {
  const Sizes& p; const Head& head; const T* array; Wide scale;
  DEVICE Wide operator()(Index row, Index at) const {
    if (row >= head.rows || at >= p.depth) return 0;
    return Wide(array[with_sign(head.query_at + Head::row_offset(p, row, p.query) + at)]) * scale;
  }
};

struct Tokens {
  const T* array; Index start, stride, count, length;
  DEVICE Wide operator()(Index key, Index at) const {
    return key < count && at < length ? Wide(array[with_sign(start + key * stride + at)]) : Wide(0);
  }
};

DEVICE Tokens keys_of(const Sizes& p, const Head& head, const T* key) {
  return {key, head.key_at, p.key.token, head.keys, p.depth};
}
DEVICE Tokens values_of(const Sizes& p, const Head& head, const T* value) {
  return {value, head.value_at, p.value.token, head.keys, p.width};
}
"""

_PRODUCTS = r"""
// An odd stride spreads the rows over the banks.
struct Shared {
  Wide own[OWN_TILE][TERMS + 1], other[OTHER_TILE][TERMS + 1];
  Wide weights[OWN_TILE][OTHER_TILE + 1], band[SIDE][BAND];
};

template <int TOKENS, int LENGTH, int STRIDE, class Reader>
DEVICE void stage(Wide (&target)[TOKENS][STRIDE], const Reader& read, Index first_token, Index first_element) {
  Wide values[TOKENS * LENGTH / THREADS];
  EACH(i, TOKENS * LENGTH / THREADS) {
    const unsigned at = threadIdx.x + i * THREADS;
    values[i] = read(first_token + at / LENGTH, first_element + at % LENGTH);
  }
  EACH(i, TOKENS * LENGTH / THREADS) {
    const unsigned at = threadIdx.x + i * THREADS;
    target[at / LENGTH][at % LENGTH] = values[i];
  }
}

// The dot products of a tile of own tokens with one of others. The whole block must call it.
template <class OwnReader, class OtherReader>
DEVICE void multiply(Shared& shared, Wide (&products)[OWN][OTHER], const OwnReader& own, Index first_own,
                     const OtherReader& other, Index first_other, Index length, bool works) {
  EACH(i, OWN) EACH(j, OTHER) products[i][j] = 0;
  for (Index done = 0; done < length; done += TERMS) {
    __syncthreads();
    stage<OWN_TILE, TERMS>(shared.own, own, first_own, done);
    stage<OTHER_TILE, TERMS>(shared.other, other, first_other, done);
    __syncthreads();
    if (!works) continue;
    Wide chunk[OWN][OTHER] = {};
#pragma unroll 8
    for (int k = 0; k < TERMS; ++k)
      EACH(i, OWN) EACH(j, OTHER)
        chunk[i][j] += shared.own[down() + i * SIDE][k] * shared.other[across() + j * SIDE][k];
    EACH(i, OWN) EACH(j, OTHER) products[i][j] += chunk[i][j];
  }
}

// A long sum. Terms go to `recent`, and `settle` moves them on but for what rounding would lose (Kahan's summation).
struct Sum {
  Wide total = 0, recent = 0;

  DEVICE void shrink(Wide factor) { total *= factor, recent *= factor; }
  DEVICE void settle() {
    const Wide before = total;
    total += recent;
    recent -= total - before;
    if (total - total != 0) recent = 0;  // the total is not finite
  }
};

// sums += weights @ others, for one band of columns. A weight of 0 adds nothing, even if it meets a NaN.
template <class Reader>
DEVICE void add_weighted(Shared& shared, Sum (&sums)[OWN][COLUMNS], const Wide (&weights)[OWN][OTHER],
                         const Reader& other, Index first_other, Index first_column, bool works) {
  __syncthreads();
  EACH(i, OWN) EACH(j, OTHER) shared.weights[down() + i * SIDE][across() + j * SIDE] = weights[i][j];
#pragma unroll 1
  for (int done = 0; done < OTHER_TILE; done += SIDE) {
    if (done) __syncthreads();
    stage<SIDE, BAND>(shared.band, other, first_other + done, first_column);
    __syncthreads();
    if (!works) continue;
#pragma unroll 4
    for (int k = 0; k < SIDE; ++k)
      EACH(i, OWN) {
        const Wide weight = shared.weights[down() + i * SIDE][done + k];
        EACH(c, COLUMNS) {
          const Wide element = shared.band[k][across() + c * SIDE];
          if (weight != 0) sums[i][c].recent += weight * element;
        }
      }
  }
  EACH(i, OWN) EACH(c, COLUMNS) sums[i][c].settle();
}

// Reduces over the threads that hold one own token.
template <class Merge>
DEVICE Wide merged_across(Wide value, Merge merge) {
  for (unsigned distance = 1; distance < SIDE; distance *= 2) {
    Vector<unsigned, sizeof(Wide) / 4> words = as<Vector<unsigned, sizeof(Wide) / 4>>(value);
    EACH(i, int(sizeof(Wide) / 4)) words.at[i] = __shfl_xor_sync(ALL_LANES, words.at[i], distance);
    value = merge(value, as<Wide>(words));
  }
  return value;
}
DEVICE Wide sum_across(Wide value) { return merged_across(value, [](Wide a, Wide b) { return a + b; }); }
DEVICE Wide highest(Wide best, Wide score) { return score > best ? score : best; }  // it passes over NaN
DEVICE Wide max_across(Wide value) { return merged_across(value, [](Wide a, Wide b) { return highest(a, b); }); }

DEVICE Wide biased(Wide score, Wide bias) { return bias == -infinity() ? bias : score + bias; }
"""

_RESULT = r"""
struct Result {
  void* y;
  Wide *maxima, *totals;

  DEVICE void write(const Sizes& p, Index number, Index column, Wide sum, Wide largest, Wide total) const {
    const Wide mean = total == 0 ? Wide(0) : sum / total;
    if (p.wide_result) static_cast<Wide*>(y)[number * p.width + column] = mean;
    else static_cast<T*>(y)[number * p.width + column] = T(mean);
    if (maxima && column == 0) {
      maxima[number] = total > 0 ? largest : total - infinity();  // -inf, or NaN with the total
      totals[number] = total;
    }
  }
};

// Where one split of the keys leaves a row's sums, and then its largest score and its total.
DEVICE Index split_at(const Sizes& p, Index number, Index split) {
  return (number * p.splits.value + split) * (p.width + 2);
}
"""

FORWARD = (
    _PLACES
    + _PRODUCTS
    + _RESULT
    + r"""
KERNEL(THREADS) attention(const Sizes p, const T* query, const T* key, const T* value, const void* mask,
                          const long long* starts, double scale, void* y, Wide* maxima, Wide* totals, Wide* partial) {
  __shared__ Shared shared;
  Index number = blockIdx.x;
  const Index first_column = p.bands.peel(number) * BAND, split = p.splits.peel(number);
  const Index first_row = (p.tiles.value - 1 - p.tiles.peel(number)) * OWN_TILE;  // the last may see the most keys
  const Head head(p, number, starts);
  if (first_row >= head.rows) return;
  const Queries queries = {p, head, query, Wide(scale)};
  const Tokens keys = keys_of(p, head, key), values = values_of(p, head, value);
  const Index last_row = lesser(first_row + OWN_TILE, head.rows) - 1;
  const Index stop = lesser((split + 1) * p.split_keys, head.keys_seen(p, last_row));
  const bool works = first_row + down() < head.rows;

  Wide largest[OWN];  // finite, so that a hidden key's weight is 0 even if no key has been seen
  Sum sums[OWN][COLUMNS], weights[OWN];
  EACH(i, OWN) largest[i] = LOWEST;
  for (Index first_key = split * p.split_keys; first_key < stop; first_key += OTHER_TILE) {
    Wide scores[OWN][OTHER];
    multiply(shared, scores, queries, first_row, keys, first_key, p.depth, works);
    EACH(i, OWN) {
      Wide raised = largest[i];
      EACH(j, OTHER) {
        const Wide bias = head.bias(p, mask, first_row + down() + i * SIDE, first_key + across() + j * SIDE);
        scores[i][j] = biased(scores[i][j], bias);
        raised = highest(raised, scores[i][j]);
      }
      raised = max_across(raised);
      const Wide factor = exp(largest[i] - raised);
      largest[i] = raised;
      weights[i].shrink(factor);
      EACH(c, COLUMNS) sums[i][c].shrink(factor);
      EACH(j, OTHER) weights[i].recent += scores[i][j] = exp(scores[i][j] - raised);
      weights[i].settle();
    }
    add_weighted(shared, sums, scores, values, first_key, first_column, works);
  }

  EACH(i, OWN) {
    const Wide total = sum_across(weights[i].total);
    const Index row = first_row + down() + i * SIDE, row_number = head.row_number(p, row);
    EACH(c, COLUMNS) {
      const Index column = first_column + across() + c * SIDE;
      if (row >= head.rows || column >= p.width) continue;
      if (!partial) {
        Result{y, maxima, totals}.write(p, row_number, column, sums[i][c].total, largest[i], total);
        continue;
      }
      Wide* saved = partial + split_at(p, row_number, split);
      saved[column] = sums[i][c].total;
      if (column == 0) saved[p.width] = largest[i], saved[p.width + 1] = total;
    }
  }
}
"""
)

MERGE = (
    _RESULT
    + r"""
KERNEL(THREADS) merge_attention(const Sizes p, const Wide* partial, void* y, Wide* maxima, Wide* totals) {
  Index number = thread_number();
  const Index column = p.columns.peel(number);
  if (number >= p.rows) return;
  Wide largest = -infinity(), sum = 0, total = 0;
  for (Index split = 0; split < p.splits.value; ++split) {
    const Wide of_split = partial[split_at(p, number, split) + p.width];
    if (of_split > largest) largest = of_split;
  }
  for (Index split = 0; split < p.splits.value; ++split) {
    const Wide* saved = partial + split_at(p, number, split);
    const Wide factor = exp(saved[p.width] - largest);
    sum += saved[column] * factor;
    total += saved[p.width + 1] * factor;
  }
  Result{y, maxima, totals}.write(p, number, column, sum, largest, total);
}
"""
)

DY_DOT_Y = r"""
KERNEL(THREADS) attention_dy_dot_y(const Sizes p, const T* dy, const Wide* y, Wide* dots) {
  const Index number = thread_number();
  if (number >= p.rows) return;
  Wide total = 0;
  for (Index at = number * p.width; at < (number + 1) * p.width; ++at) total += Wide(dy[at]) * y[at];
  dots[number] = total;
}
"""

BACKWARD = (
    _PLACES
    + _PRODUCTS
    + r"""
struct Dy {
  const Sizes& p; const Head& head; const T* array;
  DEVICE Wide operator()(Index row, Index at) const {
    return row < head.rows && at < p.width ? Wide(array[head.row_number(p, row) * p.width + at]) : Wide(0);
  }
};

// One of the three gradients, which TARGET names. The block owns what that is the gradient of, so nothing is atomic.
KERNEL(THREADS) attention_gradient(const Sizes p, const T* query, const T* key, const T* value, const void* mask,
                                   const long long* starts, double scale, const T* dy, const Wide* maxima,
                                   const Wide* totals, const Wide* dy_dot_y, Wide* gradient) {
  constexpr bool OWNS_ROWS = TARGET == QUERY;
  __shared__ Shared shared;
  Index number = blockIdx.x;
  const Index first_column = p.bands.peel(number) * BAND, first_own = p.tiles.peel(number) * OWN_TILE;
  const Head head(p, number, starts);
  const Index own_count = OWNS_ROWS ? head.rows : head.keys;
  if (first_own >= own_count) return;
  const Queries queries = {p, head, query, Wide(scale)};
  const Tokens keys = keys_of(p, head, key), values = values_of(p, head, value);
  const Dy dys = {p, head, dy};
  const Index start = OWNS_ROWS ? 0 : head.first_row(p, first_own);
  const Index stop = OWNS_ROWS ? head.keys_seen(p, lesser(first_own + OWN_TILE, head.rows) - 1) : head.rows;
  const bool works = first_own + down() < own_count;

  Sum sums[OWN][COLUMNS];
  for (Index first_other = start; first_other < stop; first_other += OTHER_TILE) {
    Wide weights[OWN][OTHER], dweights[OWN][OTHER];
    if constexpr (OWNS_ROWS) multiply(shared, weights, queries, first_own, keys, first_other, p.depth, works);
    else multiply(shared, weights, keys, first_own, queries, first_other, p.depth, works);
    if constexpr (OWNS_ROWS) multiply(shared, dweights, dys, first_own, values, first_other, p.width, works);
    if constexpr (TARGET == KEY) multiply(shared, dweights, values, first_own, dys, first_other, p.width, works);
    EACH(i, OWN) EACH(j, OTHER) {
      const Index own = first_own + down() + i * SIDE, other = first_other + across() + j * SIDE;
      const Index row = OWNS_ROWS ? own : other;
      const Wide score = biased(weights[i][j], head.bias(p, mask, row, OWNS_ROWS ? other : own));
      weights[i][j] = 0;
      if (score == -infinity()) continue;
      const Index at = head.row_number(p, row);
      const Wide gap = score - maxima[at];  // above 0 only if the forward pass rounded the score another way
      weights[i][j] = exp(gap > 0 ? Wide(0) : gap) / totals[at];
      if constexpr (TARGET != VALUE) {
        // A key that has all the weight has a gradient of 0. Working that out would leave only rounding errors.
        if (totals[at] == 1 && weights[i][j] > Wide(0.5)) weights[i][j] = 0;
        weights[i][j] *= dweights[i][j] - dy_dot_y[at];
      }
    }
    if constexpr (TARGET == QUERY) add_weighted(shared, sums, weights, keys, first_other, first_column, works);
    if constexpr (TARGET == KEY) add_weighted(shared, sums, weights, queries, first_other, first_column, works);
    if constexpr (TARGET == VALUE) add_weighted(shared, sums, weights, dys, first_other, first_column, works);
  }

  const Index length = TARGET == VALUE ? p.width : p.depth;
  EACH(i, OWN) EACH(c, COLUMNS) {
    const Index own = first_own + down() + i * SIDE, column = first_column + across() + c * SIDE;
    if (own >= own_count || column >= length) continue;
    const Index at = OWNS_ROWS ? head.row_number(p, own) : head.key_number(p, own);
    gradient[at * length + column] = sums[i][c].total * (OWNS_ROWS ? Wide(scale) : Wide(1));
  }
}
"""
)
