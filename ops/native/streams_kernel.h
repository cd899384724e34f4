// One row times several tiles, a run of each in turn. A core reads memory faster as a few streams than as one.
#pragma once

#include "linear_kernel.h"

namespace jaxir {
namespace {

constexpr int kStreamLead = 1024;  // bytes

// A run of a larger block with high bits reads from two places, which is slower as a stream.
template <class Block>
constexpr bool kStreamsWell = !kBoundByInstructions<Block> && (Block::kSize == kRun || Block::kHighBits == 0);

// On a Zen 3 this loses its gain if requests come in bursts or out of order, or if the loop over columns is unrolled.
template <class Block>
void multiply_streams(Streams tiles, const Chunk& x, float* sums) {
  constexpr int kRuns = Block::kSize / kRun, kColumns = kInt8Vectors * kLanes;
  constexpr int kRunBytes = ceil_div(Block::kBytes, 64 * kRuns) * 64, kShare = kRunBytes * kColumns / kTile;
  const Int8Run* a = static_cast<const Int8Run*>(x.data);
  for (int64_t b = 0; b < x.columns / Block::kSize; ++b) {
    ROLLED for (int run = 0; run < kRuns; ++run, ++a) {
      ROLLED for (int64_t t = 0; t < tiles.count; ++t) {
        const Block block({tiles.first + t * tiles.step, nullptr}, b);
        uintptr_t ahead = uintptr_t(block.bytes) + run * kRunBytes + kStreamLead;
        ROLLED for (int column = 0; column < kTile; column += kColumns, ahead += kShare) {
          prefetch_lines<ceil_div(kShare, 64), kFirstLevel>(ahead);
          DecodedRun<Block>(block, run, column).template multiply<1>(a, sums + t * kTile + column);
        }
      }
    }
  }
}

}  // namespace
}  // namespace jaxir
