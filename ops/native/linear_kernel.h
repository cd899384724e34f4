// One tile of a matrix times a chunk of rows.
#pragma once

#include "arithmetic.h"
#include "blocks.h"

namespace jaxir {
namespace {

constexpr int kPrefetchAhead = 4096;

// Ask for part `part` of `Parts` of what lies a fixed distance past this block.
template <class Block, int Parts>
INLINE void prefetch(const Block& block, int part) {
  constexpr int kLines = ceil_div(Block::kBytes, 64 * Parts);
  const uintptr_t start = uintptr_t(block.bytes) + kPrefetchAhead + part * kLines * 64;
  UNROLL for (int line = 0; line < kLines; ++line) __builtin_prefetch((const void*)(start + line * 64));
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
    out->minus_half_sums[0] = total(halves[0]);
    out->minus_half_sums[1] = total(halves[1]);
    out->minus_sum = out->minus_half_sums[0] + out->minus_half_sums[1];
    out->scale = peak / 127;
    out->total = out->scale * -out->minus_sum;
  }
}

// One group of codes times every row. As in multiply_strip, the weights stay in registers.
template <class Block, int Half>
INLINE void multiply_group(const Block& block, int run, const Int8Run* a, float* sums, int64_t rows) {
  constexpr int kWords = Block::kGroup / 4;
  constexpr bool kMakeSigned = Block::kBits == 8 && !kDotTakesUnsignedBytes;
  const int group = run * (kRun / Block::kGroup) + Half;
  for (int column = 0; column < kTile; column += kInt8Vectors * kLanes) {
    Words codes[kInt8Vectors][kWords];
    Floats scale[kInt8Vectors], base[kInt8Vectors];
    UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
      UNROLL for (int word = 0; word < kWords; ++word) {
        codes[v][word] = block.codes(run, Half * kWords + word, column + v * kLanes);
        if (kMakeSigned) codes[v][word] ^= 0x80808080;
      }
      scale[v] = block.scale(group, column + v * kLanes);
      base[v] = Block::kHasBase ? block.base(group, column + v * kLanes) : Floats{};
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Int8Run& x = a[row];
      const Ints minus_sum = (Block::kGroup == kRun ? x.minus_sum : x.minus_half_sums[Half]) + Ints{};
      Ints dots[kInt8Vectors];
      UNROLL for (Ints& start : dots) start = minus_sum * (kMakeSigned ? 0 : Block::kZero);
      dot<Block::kBits>(codes, x.codes + Half * Block::kGroup, dots);
      UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
        float* sum = sums + row * kTile + column + v * kLanes;
        const Floats result = fma(to_floats(dots[v]), scale[v] * x.scale, load<Floats>(sum));
        store(sum, Block::kHasBase ? fma(base[v], splat(x.total), result) : result);
      }
    }
  }
}

template <class Block>
void multiply_int8(const uint8_t* tile, const Chunk& x, float* sums) {
  constexpr int kRuns = Block::kSize / kRun;
  const Int8Run* a = static_cast<const Int8Run*>(x.data);
  const int64_t rows = x.rows, blocks = x.columns / Block::kSize;
  for (int64_t b = 0; b < blocks; ++b) {
    const Block block{tile + b * Block::kBytes};
    for (int run = 0; run < kRuns; ++run, a += rows) {
      prefetch<Block, kRuns>(block, run);
      multiply_group<Block, 0>(block, run, a, sums, rows);
      if constexpr (Block::kGroup < kRun) multiply_group<Block, 1>(block, run, a, sums, rows);
    }
  }
}

template <class Block>
void multiply_float(const uint8_t* tile, const Chunk& x, float* sums) {
  constexpr int kStrips = Block::kSize / kStrip;
  const float* a = static_cast<const float*>(x.data);
  const int64_t rows = x.rows, blocks = x.columns / Block::kSize;
  for (int64_t b = 0; b < blocks; ++b) {
    const Block block{tile + b * Block::kBytes};
    for (int strip = 0; strip < kStrips; ++strip, a += rows * kStrip) {
      prefetch<Block, kStrips>(block, strip);
      multiply_strip([&](int k, int column) { return block.value(strip, k, column); }, a, kStrip, sums, kTile,
                     rows);
    }
  }
}

}  // namespace
}  // namespace jaxir
