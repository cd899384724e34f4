// Rows times a matrix that is not transposed, so that the sum runs across its tiles.
#pragma once

#include "arithmetic.h"
#include "blocks.h"

namespace jaxir {
namespace {

// panel[row of the tile][0 .. kStrip) = the tile's strip number `strip`. A panel's rows are kBand apart.
template <class Block>
void decode_strip(const uint8_t* tile, int64_t strip, float* panel) {
  constexpr int kStrips = Block::kSize / kStrip;
  const Block block{tile + strip / kStrips * Block::kBytes};
  alignas(64) float values[kStrip][kTile];
  ROLLED for (int row = 0; row < kTile; row += kLanes) {
    UNROLL for (int k = 0; k < kStrip; ++k) store(&values[k][row], block.value(strip % kStrips, k, row));
  }
  for (int row = 0; row < kTile; ++row) {
    UNROLL for (int k = 0; k < kStrip; ++k) panel[row * kBand + k] = values[k][row];
  }
}

// sums[groups * kGroupRows][kBand] += x times panel[depth][kBand], where x is [groups, depth, kGroupRows].
void multiply_panel(const float* panel, int64_t depth, const float* x, int64_t groups, float* sums) {
  for (; groups > 0; --groups, x += depth * kGroupRows, sums += kGroupRows * kBand) {
    ROLLED for (int column = 0; column < kBand; column += 2 * kLanes) {
      Floats left[kGroupRows] = {}, right[kGroupRows] = {};
      _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
        const float* weights = panel + k * kBand + column;
        const Floats first = load<Floats>(weights), second = load<Floats>(weights + kLanes);
        UNROLL for (int row = 0; row < kGroupRows; ++row) {
          const Floats value = splat(x[k * kGroupRows + row]);
          left[row] = fma(first, value, left[row]);
          right[row] = fma(second, value, right[row]);
        }
      }
      UNROLL for (int row = 0; row < kGroupRows; ++row) {
        float* sum = sums + row * kBand + column;
        store(sum, load<Floats>(sum) + left[row]);
        store(sum + kLanes, load<Floats>(sum + kLanes) + right[row]);
      }
    }
  }
}

}  // namespace
}  // namespace jaxir
