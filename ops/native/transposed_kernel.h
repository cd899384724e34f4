// Rows times a matrix that is not transposed, so that the sum runs across its tiles.
#pragma once

#include "arithmetic.h"
#include "blocks.h"

namespace jaxir {
namespace {

// panel[row of the tile][0 .. kStrip) = the tile's strip number `strip`. A panel's rows are kBand apart.
template <class Block>
void decode_strip(Tile tile, int64_t strip, float* panel) {
  constexpr int kStrips = Block::kSize / kStrip;
  Block block(tile, strip / kStrips);
  const auto value = block.strip(strip % kStrips);
  alignas(64) float values[kStrip][kTile];
  ROLLED for (int row = 0; row < kTile; row += kLanes) {
    UNROLL for (int k = 0; k < kStrip; ++k) store(&values[k][row], value(k, row));
  }
  for (int row = 0; row < kTile; ++row) {
    UNROLL for (int k = 0; k < kStrip; ++k) panel[row * kBand + k] = values[k][row];
  }
}

// sums[groups * kGroupRows][kBand] += x times panel[depth][kBand], where x is [groups, depth, kGroupRows].
void multiply_panel(const float* panel, int64_t depth, const float* x, int64_t groups, float* sums) {
  for (; groups > 0; --groups, x += depth * kGroupRows, sums += kGroupRows * kBand) {
    multiply_group(x, 1, kGroupRows, panel, kBand, depth, sums, kBand);
  }
}

}  // namespace
}  // namespace jaxir
