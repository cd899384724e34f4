// NEON as every 64-bit Arm processor has it.
#include "neon.h"

namespace jaxir {
namespace {

template <int Bits, int N, int Rows>
INLINE void dot(const Words (&codes)[kInt8Vectors][N], const Int8Run* x, int at,
                Ints (&sums)[Rows][kInt8Vectors]) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
      int32x4_t low = {}, high = {};  // two partial sums for each lane
      UNROLL for (int word = 0; word < N; ++word) {
        const int8x16_t w = int8x16_t(codes[v][word]);
        const int8x16_t four = int8x16_t(vdupq_n_s32(load<int32_t>(x[row].codes + at + 4 * word)));
        low = vpadalq_s16(low, vmull_s8(vget_low_s8(w), vget_low_s8(four)));
        high = vpadalq_s16(high, vmull_high_s8(w, four));
      }
      sums[row][v] += Ints(vpaddq_s32(low, high));
    }
  }
}

}  // namespace
}  // namespace jaxir

#include "kernel_table.h"

const jaxir::Kernels jaxir::neon = jaxir::kernel_table("neon");
