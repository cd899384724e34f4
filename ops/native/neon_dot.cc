// NEON with the dot-product instructions: Apple silicon, Graviton from 2, Cortex from A55.
#include "neon.h"

namespace jaxir {
namespace {

template <int Bits, int N>
INLINE void dot(const Words (&codes)[kInt8Vectors][N], const int8_t* x, Ints (&sums)[kInt8Vectors]) {
  UNROLL for (int word = 0; word < N; word += 4) {
    const int8x16_t sixteen = vld1q_s8(x + 4 * word);
    UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
      sums[v] = vdotq_laneq_s32(sums[v], int8x16_t(codes[v][word]), sixteen, 0);
      sums[v] = vdotq_laneq_s32(sums[v], int8x16_t(codes[v][word + 1]), sixteen, 1);
      sums[v] = vdotq_laneq_s32(sums[v], int8x16_t(codes[v][word + 2]), sixteen, 2);
      sums[v] = vdotq_laneq_s32(sums[v], int8x16_t(codes[v][word + 3]), sixteen, 3);
    }
  }
}

}  // namespace
}  // namespace jaxir

#include "kernel_table.h"

const jaxir::Kernels jaxir::neon_dot = jaxir::kernel_table("neon_dot");
