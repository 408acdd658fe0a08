"""CUDA source of the weight's gradient as an implicit matrix product: output channels, by taps and inputs, over pixels.

Boxes, tiles, chunks and the ring of slabs are those of the convolution's own product. But the depth is now pixels, so a
chunk lies across it: a slab has a line for each of its pixels, with the chunks of dy and then those of x.
"""

from ..gemm_source import PIPELINE, TILES
from ..padding import PADDING

_SLABS = r"""
constexpr int ROW_CHUNKS = BOX_ROWS / CHUNK, COLUMN_CHUNKS = BOX_COLUMNS / CHUNK;

// One chunk of eight neighbouring lines meets every bank once, by padding. Tensor cores read two chunks of four lines
// at a time, and their largest box has no room to spare, so their chunks are permuted instead.
struct Slab {
  Chunk lines[SLAB_PIXELS][LINE_CHUNKS];

  // The line's element `element`, where x's start at BOX_ROWS.
  DEVICE T* at(unsigned pixel, unsigned element) {
    const unsigned permutation = TENSOR_CORES ? (pixel & 1) << 2 | (pixel & 2) | (pixel >> 2 & 1) : 0;
    return reinterpret_cast<T*>(&lines[pixel][element / CHUNK ^ permutation]) + element % CHUNK;
  }
};

// A thread copies every SHARERS-th chunk of one line. Neighbouring lanes take neighbours in memory: chunks of a pixel,
// or pixels of a chunk where the array is planar.
constexpr int SHARERS = THREADS / SLAB_PIXELS;

struct Turn {
  unsigned pixel, chunk;

  DEVICE explicit Turn(bool planar)
      : pixel(planar ? threadIdx.x % SLAB_PIXELS : threadIdx.x / SHARERS),
        chunk(planar ? threadIdx.x / SLAB_PIXELS : threadIdx.x % SHARERS) {}
};

// Of the chunk's channels, the first `channels` exist. If SCATTERED they are no aligned vector, and are copied one by
// one. Each eight lanes then start at another, so that they meet other banks.
template <bool SCATTERED>
DEVICE void start_chunk(T* target, const T* array, Index at, Index channel_stride, int channels, bool valid) {
  if constexpr (SCATTERED) {
    EACH(i, CHUNK) {
      const int c = (i + threadIdx.x / 8) % CHUNK;
      start_copy<true>(target + c, array, at + c * channel_stride, valid & (c < channels));
    }
  } else {
    start_copy<true>(reinterpret_cast<Chunk*>(target), array, at, valid & (channels > 0));
  }
}

struct Copier {
  static constexpr int DY_CHUNKS = ROW_CHUNKS / SHARERS, X_CHUNKS = COLUMN_CHUNKS / SHARERS;
  const Turn dy_turn, x_turn;
  Index first_pixel, stop;  // from `stop` on, copies write zeros
  Index dy_shift, x_shift[X_CHUNKS], along_d[X_CHUNKS], along_h[X_CHUNKS], along_w[X_CHUNKS];
  int outputs_left, inputs_left[X_CHUNKS];

  DEVICE Copier(const Sizes& p, Index first_row, Index first_column, Index group, Index first, Index stop)
      : dy_turn(p.dy_planar), x_turn(p.x_planar), first_pixel(first), stop(stop) {
    dy_shift = group * p.y.group + (first_row / CHUNK + dy_turn.chunk) * p.dy_chunk_stride;
    outputs_left = int(lesser(p.outputs.value - first_row, BOX_ROWS)) - int(dy_turn.chunk * CHUNK);
    EACH(i, X_CHUNKS) {
      Index tap = first_column / CHUNK + x_turn.chunk + i * SHARERS;
      const Index part = p.tap_chunks.peel(tap);
      inputs_left[i] = tap < p.taps ? lesser(p.inputs - part * CHUNK, CHUNK) : 0;
      along_w[i] = p.w.kernel.peel(tap) * p.w.dilation - p.w.before;
      along_h[i] = (VOLUME ? p.h.kernel.peel(tap) : tap) * p.h.dilation - p.h.before;
      along_d[i] = VOLUME ? tap * p.d.dilation - p.d.before : 0;
      x_shift[i] = group * p.x.group + part * p.x_chunk_stride + along_d[i] * p.d.step + along_h[i] * p.h.step +
                   along_w[i] * p.w.step;
    }
  }

  DEVICE void start_dy(const Sizes& p, const T* dy, Slab& slab) const {
    Index sample = first_pixel + dy_turn.pixel;
    const bool live = sample < stop;
    const Index pixel = p.y_pixels.peel(sample), origin = sample * p.y.sample + pixel * p.y.pixel + dy_shift;
    EACH(i, DY_CHUNKS)
      start_chunk<DY_SCATTERED>(slab.at(dy_turn.pixel, (dy_turn.chunk + i * SHARERS) * CHUNK), dy,
                                origin + i * SHARERS * p.dy_chunk_stride, p.y.channel,
                                outputs_left - i * SHARERS * CHUNK, live);
  }

  DEVICE void start_x(const Sizes& p, const T* x, Slab& slab) const {
    Index sample = first_pixel + x_turn.pixel;
    const bool live = sample < stop;
    const Index left = p.w.out.peel(sample) * p.w.stride, top = p.h.out.peel(sample) * p.h.stride;
    const Index front = VOLUME ? p.d.out.peel(sample) * p.d.stride : 0;
    const Index origin = sample * p.x.sample + front * p.d.step + top * p.h.step + left * p.w.step;
    EACH(i, X_CHUNKS) {
      const Index d = front + along_d[i], h = top + along_h[i], w = left + along_w[i];
      const bool inside = live & has_element(p.w, w) & has_element(p.h, h) & (!VOLUME || has_element(p.d, d));
      const Index at = origin + x_shift[i] + detour(p.w, w) + detour(p.h, h) + (VOLUME ? detour(p.d, d) : 0);
      start_chunk<X_SCATTERED>(slab.at(x_turn.pixel, BOX_ROWS + (x_turn.chunk + i * SHARERS) * CHUNK), x, at,
                               p.x.channel, inputs_left[i], inside);
    }
  }

  DEVICE void start(const Sizes& p, const T* dy, const T* x, Slab& slab) {
    start_dy(p, dy, slab), start_x(p, x, slab);
    commit_copies();
    first_pixel += SLAB_PIXELS;
  }
};
"""

_OPERANDS = r"""
// What a warp, whose elements in a line start at `rows` and `columns`, needs for one of the slab's STEPS. A thread's
// sums[i][j] is at `row(i)` and `column(j)` of the tile.
#if TENSOR_CORES
// A tensor core's register holds two pixels of one channel, and a line's word holds two channels of one pixel. So a
// lane loads its channels from two lines and interleaves them. Which pixels pair up is free, and so is which channel
// stands for which row of a matrix: lane 4r + t takes lines t, t + 4, t + 8 and t + 12, and the r-th run of each
// operand's channels.
struct Operands {
  static constexpr int STEPS = SLAB_PIXELS / 16, RUN = TILE_COLUMNS / 8;
  unsigned a[2][OWN_ROWS], b[2][RUN];  // for each half of the step, and each channel

  static DEVICE unsigned row(int i) { return threadIdx.x % WARP / 4 * OWN_ROWS + i; }
  static DEVICE unsigned column(int j) { return threadIdx.x % 4 * OWN_COLUMNS + j; }

  template <int N>
  static DEVICE void load_pairs(unsigned (&pairs)[N], Slab& slab, unsigned pixel, unsigned first) {
    const unsigned element = first + threadIdx.x % WARP / 4 * N;
    const auto low = as<WordsOf<T, N>>(load<N>(slab.at(pixel, element)));
    const auto high = as<WordsOf<T, N>>(load<N>(slab.at(pixel + 4, element)));
    EACH(i, N) pairs[i] = __byte_perm(low.at[i / 2], high.at[i / 2], i % 2 ? 0x7632 : 0x5410);
  }

  DEVICE Operands(Slab& slab, unsigned rows, unsigned columns, int step) {
    EACH(half, 2) {
      const unsigned pixel = 16 * step + 8 * half + threadIdx.x % 4;
      load_pairs(a[half], slab, pixel, rows), load_pairs(b[half], slab, pixel, columns);
    }
  }

  DEVICE void multiply(Sums& sums) const {
    EACH(i, OWN_ROWS / 2) EACH(j, RUN) {
      Wide *upper = sums[2 * i], *lower = sums[2 * i + 1];
      Wide top[2] = {upper[j], upper[RUN + j]}, bottom[2] = {lower[j], lower[RUN + j]};
      multiply_matrices(top, bottom, {a[0][2 * i], a[0][2 * i + 1], a[1][2 * i], a[1][2 * i + 1]}, b[0][j], b[1][j]);
      upper[j] = top[0], upper[RUN + j] = top[1], lower[j] = bottom[0], lower[RUN + j] = bottom[1];
    }
  }
};
#else
// A step is one pixel. A thread has every eighth chunk of the tile's rows, and every fourth of its columns.
struct Operands {
  static constexpr int STEPS = SLAB_PIXELS;
  Vector<T, CHUNK> a[OWN_ROWS / CHUNK], b[OWN_COLUMNS / CHUNK];

  static DEVICE unsigned row(int i) { return (i / CHUNK * 8 + lane_down()) * CHUNK + i % CHUNK; }
  static DEVICE unsigned column(int j) { return (j / CHUNK * 4 + lane_across()) * CHUNK + j % CHUNK; }

  DEVICE Operands(Slab& slab, unsigned rows, unsigned columns, int step) {
    const T* line = slab.at(step, 0);
    EACH(i, OWN_ROWS / CHUNK) a[i] = load<CHUNK>(line + rows + row(0) + i * 8 * CHUNK);
    EACH(j, OWN_COLUMNS / CHUNK) b[j] = load<CHUNK>(line + columns + column(0) + j * 4 * CHUNK);
  }

  DEVICE void multiply(Sums& sums) const {
    EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) sums[i][j] += a[i / CHUNK].at[i % CHUNK] * b[j / CHUNK].at[j % CHUNK];
  }
};
#endif
"""

_KERNEL = r"""
// `partial` is (splits, out_channels, taps, inputs in whole chunks). A round starts at pixel `first`, and with `adding`
// it adds to what earlier rounds have left.
RESIDENT_KERNEL(THREADS, RESIDENT_BLOCKS)
weight_gradient_gemm(const Sizes p, const T* x, const T* dy, Wide* partial, long long first, long long adding,
                     const int* skip) {
  __shared__ Slab ring[STAGES];
  if (is_set(skip)) return;
  Index split = blockIdx.x;
  const Index first_column = p.boxes_across.peel(split) * BOX_COLUMNS, first_row = p.boxes_down.peel(split) * BOX_ROWS;
  const Index group = p.groups.peel(split), first_pixel = lesser(Index(first) + split * p.split_pixels, p.pixels);
  const unsigned pixels = lesser(p.split_pixels, p.pixels - first_pixel), warp = threadIdx.x / WARP;
  const unsigned tile_row = warp / WARPS_ACROSS * TILE_ROWS, tile_column = warp % WARPS_ACROSS * TILE_COLUMNS;

  Copier copier(p, first_row, first_column, group, first_pixel, first_pixel + pixels);
  Sums totals = {};
  multiply_slabs(p, dy, x, copier, ring, (pixels + SLAB_PIXELS - 1) / SLAB_PIXELS, tile_row, tile_column, totals);

  constexpr int N = VECTOR_BYTES / sizeof(Wide);
  partial += (split * p.groups.value + group) * p.outputs.value * p.columns;
  EACH(i, OWN_ROWS) {
    const Index row = first_row + tile_row + Operands::row(i);
    Vector<Wide, N> sums[OWN_COLUMNS / N];
    Index at[OWN_COLUMNS / N];
    bool inside[OWN_COLUMNS / N];
    EACH(v, OWN_COLUMNS / N) {
      const Index column = first_column + tile_column + Operands::column(v * N);
      at[v] = row * p.columns + column, inside[v] = (row < p.outputs.value) & (column < p.columns);
      sums[v] = load_or<N>(partial, at[v], inside[v] & (adding != 0), Wide(0));
    }
    EACH(v, OWN_COLUMNS / N) {
      EACH(j, N) sums[v].at[j] += totals[i][v * N + j];
      if (inside[v]) store(partial + at[v], sums[v]);
    }
  }
}
"""

WEIGHT_GRADIENT_GEMM = PADDING + TILES + _SLABS + _OPERANDS + PIPELINE + _KERNEL
