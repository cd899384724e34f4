// One tile of a matrix times a chunk of rows.
#pragma once

#include "arithmetic.h"
#include "blocks.h"

namespace jaxir {
namespace {

constexpr int kPrefetchStep = 4096, kPrefetchSteps = 3, kFewRows = 4;
constexpr int kFirstLevel = 3, kSecondLevel = 2;

template <int Lines, int Locality>
INLINE void prefetch_lines(uintptr_t start) {
  UNROLL for (int line = 0; line < Lines; ++line) __builtin_prefetch((const void*)(start + line * 64), 0, Locality);
}

// Ask for part `part` of `Parts` of what lies some way past this block, so that it comes while the core computes.
//
// Intel's Skylake is fastest when asked once, for the first level of cache. AMD's second level can await many
// more lines than its first. But few rows ask faster than memory answers, and it drops the excess, so they ask
// again as a line nears.
template <class Block, int Parts>
INLINE void prefetch(const Block& block, int part, int64_t rows) {
  constexpr int kLines = ceil_div(Block::kBytes, 64 * Parts);
  const uintptr_t start = uintptr_t(block.bytes) + part * kLines * 64;
  if (is_intel) return prefetch_lines<kLines, kFirstLevel>(start + kPrefetchStep);
  const int last = rows > kFewRows ? kPrefetchSteps : 1;
  ROLLED for (int step = kPrefetchSteps; step >= last; --step) {
    prefetch_lines<kLines, kSecondLevel>(start + step * kPrefetchStep);
  }
}

void quantize(const float* x, int64_t runs, Int8Run* out, int64_t stride) {
  constexpr int kVectors = kRun / kLanes;
  for (; runs > 0; --runs, x += kRun, out += stride) {
    Floats values[kVectors], peaks = {}, zero_if_finite = {};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = load<Floats>(x + v * kLanes);
      peaks = maximum(peaks, magnitude(values[v]));
      zero_if_finite += values[v] * 0.f;
    }
    const float peak = largest(zero_if_finite == 0.f ? peaks : splat(kInfinity));  // NaN must not vanish
    const float inverse = peak > 0x1p-120f ? 127 / peak : 0;
    Ints halves[2] = {};
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints codes = Ints(Words(values[v] * inverse + kRounder) << 24) >> 24;
      store_bytes(out->codes + v * kLanes, codes);
      halves[2 * v / kVectors] -= codes;
    }
    const int32_t both = total(halves[0] + halves[1] * 65536);  // each sum fits in 16 bits
    const int32_t first = int16_t(both), second = (both - first) / 65536;
    const int32_t minus_sums[] = {first, second, first + second};
    UNROLL for (int part = 0; part < 3; ++part) {
      out->minus_sums[part] = minus_sums[part];
      out->sums[part] = -minus_sums[part];
    }
    out->scale = peak / 127;
  }
}

// One run of some columns of a tile, decoded into registers, where it stays while the rows pass by.
template <class Block>
struct DecodedRun {
  static constexpr int kGroup = Block::kGroup < kRun ? Block::kGroup : kRun, kGroups = kRun / kGroup, kWords = kGroup / 4;
  static constexpr bool kMakeSigned = Block::kBits == 8 && !kDotTakesUnsignedBytes;
  static constexpr int kZero = kMakeSigned ? 0 : Block::kZero;
  Words codes[kGroups][kInt8Vectors][kWords];
  Floats scale[kGroups][kInt8Vectors], base[kGroups][kInt8Vectors];

  INLINE DecodedRun(const Block& block, int run, int column) {
    UNROLL for (int g = 0; g < kGroups; ++g) {
      UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
        const int at = column + v * kLanes;
        UNROLL for (int word = 0; word < kWords; ++word) {
          codes[g][v][word] = block.codes(run, g * kWords + word, at) ^ (kMakeSigned ? 0x80808080 : 0);
        }
        scale[g][v] = block.scale(run * kGroups + g, at);
        if constexpr (Block::kHasBase) base[g][v] = block.base(run * kGroups + g, at);
      }
    }
  }

  // Several rows at once, so that their chains of dependent instructions overlap. Each takes the same
  // steps however many there are.
  template <int Rows>
  INLINE void multiply(const Int8Run* x, float* sums) const {
    Floats products[Rows][kInt8Vectors];
    UNROLL for (int g = 0; g < kGroups; ++g) {
      const int part = kGroups == 1 ? 2 : g;
      Ints dots[Rows][kInt8Vectors];
      UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (Ints& start : dots[row]) start = (x[row].minus_sums[part] + Ints{}) * kZero;
      }
      dot<Block::kBits>(codes[g], x, g * kGroup, dots);
      UNROLL for (int row = 0; row < Rows; ++row) {
        UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
          Floats& product = products[row][v];
          const Floats whole = to_floats(dots[row][v]);
          product = g == 0 ? whole * scale[g][v] : fma(whole, scale[g][v], product);
          if constexpr (Block::kHasBase) product = fma(base[g][v], splat(x[row].sums[part]), product);
        }
      }
    }
    UNROLL for (int row = 0; row < Rows; ++row) {
      UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
        float* sum = sums + row * kTile + v * kLanes;
        store(sum, fma(products[row][v], splat(x[row].scale), load<Floats>(sum)));
      }
    }
  }
};

// Defined where kHasPanels. If it gives false, it has done nothing.
template <class Block>
INLINE bool multiply_as_panel(const Block& block, int run, const Int8Run* x, uint64_t rows, float* sums);

// For a single row, that is under four bits a weight.
template <class Block>
constexpr bool kBoundByInstructions = Block::kBytes < kTile * Block::kSize / 2;

// A single row that is bound by instructions gets a copy of this with no loop over the rows.
template <class Block, bool OneRow = false>
void multiply_int8(Tile tile, const Chunk& x, float* sums) {
  if constexpr (!OneRow && kBoundByInstructions<Block>) {
    if (x.rows == 1) return multiply_int8<Block, true>(tile, x, sums);
  }
  constexpr int kRuns = Block::kSize / kRun;
  const Int8Run* a = static_cast<const Int8Run*>(x.data);
  const uint64_t rows = OneRow ? 1 : x.rows;
  const int64_t blocks = x.columns / Block::kSize;
  for (int64_t b = 0; b < blocks; ++b) {
    Block block(tile, b);
    block.open(0, kRuns);
    for (int run = 0; run < kRuns; ++run, a += rows) {
      prefetch<Block, kRuns>(block, run, rows);
      if constexpr (kHasPanels && !OneRow) {
        if (multiply_as_panel(block, run, a, rows, sums)) continue;
      }
      for (int column = 0; column < kTile; column += kInt8Vectors * kLanes) {
        const DecodedRun<Block> weights(block, run, column);
        uint64_t row = 0;
        ROLLED for (; row < rows % kInt8Rows; ++row) {
          weights.template multiply<1>(a + row, sums + row * kTile + column);
        }
        for (; row < rows; row += kInt8Rows) {
          weights.template multiply<kInt8Rows>(a + row, sums + row * kTile + column);
        }
      }
    }
  }
}

template <class Block>
void multiply_float(Tile tile, const Chunk& x, float* sums) {
  constexpr int kStrips = Block::kSize / kStrip;
  const float* a = static_cast<const float*>(x.data);
  const int64_t rows = x.rows, blocks = x.columns / Block::kSize;
  for (int64_t b = 0; b < blocks; ++b) {
    Block block(tile, b);
    ROLLED for (int strip = 0; strip < kStrips; ++strip, a += rows * kStrip) {
      prefetch<Block, kStrips>(block, strip, rows);
      multiply_strip(block.strip(strip), a, kStrip, sums, kTile, rows);
    }
  }
}

}  // namespace
}  // namespace jaxir
