"""CUDA source of convolution as an implicit matrix product: pixels of y, by output channels, over taps and channels.

A block computes a box of that matrix, BOX_ROWS by BOX_COLUMNS. Each of its four warps holds a tile of the box in
registers, TILE_ROWS by TILE_COLUMNS. A thread at (`down`, `across`) in its warp has rows down + 8i and columns
2 across + 8j + (0, 1), as tensor cores have it; the float32 and float64 loop keeps that arrangement so that one
epilogue serves both.

Both operands move in chunks, the 16 bytes of neighbouring input channels at one tap. A block copies slabs four chunks
deep into a ring of STAGES buffers, ahead of the slab that it multiplies. The weight must be in whole chunks, padded
with zeros, and so must x unless SCATTERED.
"""

from ..epilogue import EPILOGUE
from .padding import PADDING

# The weight's gradient shares this and PIPELINE, with a Slab, a Copier and Operands of its own.
TILES = r"""
constexpr int CHUNK = VECTOR_BYTES / sizeof(T);
constexpr int WARPS_ACROSS = BOX_COLUMNS / TILE_COLUMNS, OWN_ROWS = TILE_ROWS / 8, OWN_COLUMNS = TILE_COLUMNS / 4;
constexpr int RESIDENT_BLOCKS = TENSOR_CORES && OWN_ROWS * OWN_COLUMNS <= 64 ? 3 : 2;  // as registers allow

typedef Vector<unsigned, 4> Chunk;
typedef Wide Sums[OWN_ROWS][OWN_COLUMNS];

// A warp without tensor cores is 8 lanes down by 4 across. Each four lanes are a 2x2 square, so that pairs of them
// share each 16-byte load of either operand.
DEVICE unsigned lane_down() { return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 2 & 6); }
DEVICE unsigned lane_across() { return (threadIdx.x & 1) | (threadIdx.x >> 1 & 2); }
"""

_SLABS = r"""
constexpr int COPIED_ROWS = THREADS / SLAB_CHUNKS;

// The box's pixels, and then its output channels.
struct Slab {
  Chunk rows[BOX_ROWS + BOX_COLUMNS][SLAB_CHUNKS];

  // Row `row + 8 * eighths`. Chunks are permuted so that one chunk of eight neighbouring rows meets every bank once.
  DEVICE Chunk* at(unsigned row, int eighths, unsigned chunk) {
    return &rows[row][chunk ^ (row >> 1 & 3)] + eighths * 8 * SLAB_CHUNKS;
  }
};

// A thread copies the same chunk of every COPIED_ROWS-th row. Neighbouring lanes take neighbours in memory: chunks of
// one row, or rows of one chunk where x is PLANAR.
struct Copier {
  static constexpr int PIXELS = BOX_ROWS / COPIED_ROWS, FILTERS = (BOX_COLUMNS + COPIED_ROWS - 1) / COPIED_ROWS;
  const unsigned row = threadIdx.x / SLAB_CHUNKS, column = threadIdx.x % SLAB_CHUNKS;
  const unsigned x_row = PLANAR ? threadIdx.x / WARP * 8 + threadIdx.x % 8 : row;
  const unsigned x_column = PLANAR ? threadIdx.x % WARP / 8 : column;
  Index origin[PIXELS], d[PIXELS], h[PIXELS], w[PIXELS], filter;
  int filters_left;
  Index first_chunk, stop;  // along the product's depth; from `stop` on, copies write zeros, which saves a branch

  // Pixels past the end repeat the last one, and their sums are dropped.
  DEVICE Copier(const Sizes& p, Index first_row, Index first_column, Index group, Index first_slab) {
    first_chunk = first_slab * SLAB_CHUNKS, stop = lesser((first_slab + p.split_slabs) * SLAB_CHUNKS, p.depth);
    EACH(i, PIXELS) {
      Index sample = lesser(first_row + x_row + i * COPIED_ROWS, p.rows - 1);
      w[i] = p.w.out.peel(sample) * p.w.stride - p.w.before;
      h[i] = p.h.out.peel(sample) * p.h.stride - p.h.before;
      d[i] = VOLUME ? p.d.out.peel(sample) * p.d.stride - p.d.before : 0;
      origin[i] = sample * p.x.sample + group * p.x.group + d[i] * p.d.step + h[i] * p.h.step + w[i] * p.w.step;
    }
    filter = (group * p.outputs.value + first_column + row) * p.depth + column;
    filters_left = int(lesser(p.outputs.value - first_column, BOX_COLUMNS)) - int(row);
  }

  DEVICE void start_pixels(const Sizes& p, const T* x, Slab& slab) const {
    Index tap = first_chunk + x_column;
    const bool live = tap < stop;
    const Index part = p.tap_chunks.peel(tap), along_w = p.w.kernel.peel(tap) * p.w.dilation;
    const Index along_h = (VOLUME ? p.h.kernel.peel(tap) : tap) * p.h.dilation;
    const Index along_d = VOLUME ? tap * p.d.dilation : 0;
    const Index shift = part * p.chunk_stride + along_d * p.d.step + along_h * p.h.step + along_w * p.w.step;
    EACH(i, PIXELS) {
      const bool inside = live & has_element(p.w, w[i] + along_w) & has_element(p.h, h[i] + along_h) &
                          (!VOLUME || has_element(p.d, d[i] + along_d));
      const Index start = origin[i] + detour(p.w, w[i] + along_w) + detour(p.h, h[i] + along_h) +
                          (VOLUME ? detour(p.d, d[i] + along_d) : 0);
      Chunk* target = slab.at(x_row, i * COPIED_ROWS / 8, x_column);
#if SCATTERED  // a chunk's channels are no aligned vector in x
      EACH(c, CHUNK) {
        const bool valid = inside & (part * CHUNK + c < p.inputs);
        start_copy<true>(reinterpret_cast<T*>(target) + c, x, start + (shift + c * p.x.channel), valid);
      }
#else
      start_copy<true>(target, x, start + shift, inside);
#endif
    }
  }

  DEVICE void start(const Sizes& p, const T* x, const T* weight, Slab& slab) {
    start_pixels(p, x, slab);
    EACH(i, FILTERS) if (BOX_COLUMNS % COPIED_ROWS == 0 || row + i * COPIED_ROWS < BOX_COLUMNS) {
      Chunk* target = slab.at(row, (BOX_ROWS + i * COPIED_ROWS) / 8, column);
      const bool valid = (first_chunk + column < stop) & (i * COPIED_ROWS < filters_left);
      start_copy<false>(target, weight, (filter + i * COPIED_ROWS * p.depth + first_chunk) * CHUNK, valid);
    }
    commit_copies();
    first_chunk += SLAB_CHUNKS;
  }
};
"""

_OPERANDS = r"""
// What a warp, whose rows in the slab start at `pixels` and `filters`, needs for one of the slab's STEPS.
#if TENSOR_CORES
struct Operands {
  static constexpr int STEPS = SLAB_CHUNKS / 2;
  unsigned a[TILE_ROWS / 16][4], b[TILE_COLUMNS / 16][4];

  static DEVICE unsigned down() { return threadIdx.x % WARP / 4; }
  static DEVICE unsigned across() { return threadIdx.x % 4; }

  DEVICE Operands(Slab& slab, unsigned pixels, unsigned filters, int step) {
    // Lanes point at the matrices in the order in which the product wants their registers.
    const unsigned lane = threadIdx.x % WARP, a_row = lane % 16, b_row = lane % 8 + lane / 16 * 8;
    EACH(i, TILE_ROWS / 16) load_matrices(a[i], slab.at(pixels + a_row, 2 * i, 2 * step + lane / 16));
    EACH(j, TILE_COLUMNS / 16) load_matrices(b[j], slab.at(filters + b_row, 2 * j, 2 * step + lane / 8 % 2));
  }

  DEVICE void multiply(Sums& sums) const {
    EACH(i, TILE_ROWS / 16) EACH(j, TILE_COLUMNS / 8) {
      const unsigned* pair = &b[j / 2][j % 2 * 2];
      multiply_matrices(&sums[2 * i][2 * j], &sums[2 * i + 1][2 * j], a[i], pair[0], pair[1]);
    }
  }
};
#else
struct Operands {
  static constexpr int STEPS = SLAB_CHUNKS;
  Vector<T, CHUNK> a[OWN_ROWS], b[OWN_COLUMNS];

  static DEVICE unsigned down() { return lane_down(); }
  static DEVICE unsigned across() { return lane_across(); }

  DEVICE Operands(Slab& slab, unsigned pixels, unsigned filters, int step) {
    EACH(i, OWN_ROWS) a[i] = load<CHUNK>(reinterpret_cast<T*>(slab.at(pixels + down(), i, step)));
    EACH(j, OWN_COLUMNS) b[j] = load<CHUNK>(reinterpret_cast<T*>(slab.at(filters + 2 * across() + j % 2, j / 2, step)));
  }

  DEVICE void multiply(Sums& sums) const {
    EACH(k, CHUNK) EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) sums[i][j] += a[i].at[k] * b[j].at[k];
  }
};
#endif
"""

PIPELINE = r"""
// `totals` starts as zeros, and becomes the warp's tile of a product `slabs` deep. The whole block must call it.
DEVICE void multiply_slabs(const Sizes& p, const T* left, const T* right, Copier& copier, Slab (&ring)[STAGES],
                           unsigned slabs, unsigned tile_row, unsigned tile_column, Sums& totals) {
  EACH(stage, STAGES - 1) copier.start(p, left, right, ring[stage]);

  // With CHAIN_SLABS, sums restart that often, so that rounding errors do not pile up along a deep product.
  unsigned slab = 0, stage = 0, free_stage = STAGES - 1;
  do {
    Sums sums = {};
    const unsigned stop = CHAIN_SLABS ? lesser(slab + CHAIN_SLABS, slabs) : slabs;
    _Pragma("unroll 1") for (; slab < stop; ++slab) {
      await_copies<STAGES - 2>();
      __syncthreads();  // this slab has arrived, and nobody still reads the last one
      EACH(step, Operands::STEPS) {
        const Operands operands(ring[stage], tile_row, BOX_ROWS + tile_column, step);
        if (step == 0) copier.start(p, left, right, ring[free_stage]);
        operands.multiply(sums);
      }
      free_stage = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
    EACH(i, OWN_ROWS) EACH(j, OWN_COLUMNS) totals[i][j] = CHAIN_SLABS ? totals[i][j] + sums[i][j] : sums[i][j];
  } while (CHAIN_SLABS && slab < slabs);
  await_copies<0>();
}
"""

_KERNEL = r"""
// A band is BAND_ROWS rows of a tile in shared memory, laid out as in y so that they leave in whole vectors.
constexpr int BAND_ROWS = 32, BAND_LINES = Y_LAST ? BAND_ROWS : TILE_COLUMNS;
constexpr int BAND_LENGTH = Y_LAST ? TILE_COLUMNS : BAND_ROWS, BAND_VECTORS = BAND_LENGTH / Y_VECTOR;
typedef Wide Band[BAND_LINES][BAND_LENGTH + (Y_LAST ? 8 : 4)];  // padded against bank conflicts

union Shared {
  Slab slabs[STAGES];
  Band bands[THREADS / WARP];
};

DEVICE void write_band(const Sizes& p, const Band& band, Index first_row, Index first_column, Index group,
                       const Epilogue& epilogue, Wide* partial) {
  constexpr int PIECES = BAND_LINES * BAND_VECTORS;
  // A burst of residuals is loaded before a store, which may alias them, holds up the rest.
  _Pragma("unroll 1") for (unsigned first = 0; first < PIECES; first += BURST * WARP) {
    Vector<Wide, Y_VECTOR> sums[BURST];
    Index at[BURST], channel[BURST];
    bool inside[BURST];
    EACH(b, BURST) {
      const bool exists = PIECES % (BURST * WARP) == 0 || first + b * WARP < PIECES;
      const unsigned piece = (exists ? first + b * WARP : 0) + threadIdx.x % WARP;
      const unsigned line = piece / BAND_VECTORS, along = piece % BAND_VECTORS * Y_VECTOR;
      const Index row = first_row + (Y_LAST ? line : along), column = first_column + (Y_LAST ? along : line);
      Index sample = row;
      const Index pixel = p.y_pixels.peel(sample);
      inside[b] = exists & (row < p.rows) & (column < p.outputs.value);
      channel[b] = group * p.outputs.value + lesser(column, p.outputs.value - (Y_LAST ? Y_VECTOR : 1));
      at[b] = sample * p.y.sample + pixel * p.y.pixel + channel[b] * p.y.channel;
      sums[b] = load<Y_VECTOR>(&band[line][along]);
    }
    if (!partial) epilogue.write(sums, at, channel, inside);
    else EACH(b, BURST) if (inside[b]) store(partial + at[b], sums[b]);
  }
}

// `weight` is (out_channels, taps, chunks). With `partial`, each split of the depth leaves a y of bare sums there.
RESIDENT_KERNEL(THREADS, RESIDENT_BLOCKS)
conv_gemm(const Sizes p, const T* x, const T* weight, Wide* partial, EPILOGUE_LIST, const int* skip) {
  __shared__ Shared shared;
  if (is_set(skip)) return;
  Index split = blockIdx.x;
  const Index first_column = p.boxes_across.peel(split) * BOX_COLUMNS, group = p.groups.peel(split);
  const Index first_row = p.boxes_down.peel(split) * BOX_ROWS, first_slab = split * p.split_slabs;
  const unsigned slabs = lesser(p.split_slabs, p.slabs - first_slab), warp = threadIdx.x / WARP;
  const unsigned tile_row = warp / WARPS_ACROSS * TILE_ROWS, tile_column = warp % WARPS_ACROSS * TILE_COLUMNS;

  Copier copier(p, first_row, first_column, group, first_slab);
  Sums totals = {};
  multiply_slabs(p, x, weight, copier, shared.slabs, slabs, tile_row, tile_column, totals);
  __syncthreads();  // the bands overlay the slabs

  Band& band = shared.bands[warp];
  EACH(part, TILE_ROWS / BAND_ROWS) {
    EACH(i, BAND_ROWS / 8) EACH(j, OWN_COLUMNS) {
      const unsigned row = Operands::down() + 8 * i, column = 2 * Operands::across() + j / 2 * 8 + j % 2;
      band[Y_LAST ? row : column][Y_LAST ? column : row] = totals[part * BAND_ROWS / 8 + i][j];
    }
    __syncwarp();
    write_band(p, band, first_row + tile_row + part * BAND_ROWS, first_column + tile_column, group, EPILOGUE,
               partial ? partial + split * p.y_size : nullptr);
    __syncwarp();
  }
}
"""

CONV_GEMM = EPILOGUE + PADDING + TILES + _SLABS + _OPERANDS + PIPELINE + _KERNEL
