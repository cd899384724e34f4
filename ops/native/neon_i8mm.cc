// NEON with the int8 matrix instructions: Graviton from 3, Cortex from A510 and X2.
#include "neon.h"

namespace jaxir {
namespace {

template <class Vector>
INLINE Vector low_halves(Vector a, Vector b) {
  return Vector(vzip1q_s64(int64x2_t(a), int64x2_t(b)));
}

template <class Vector>
INLINE Vector high_halves(Vector a, Vector b) {
  return Vector(vzip2q_s64(int64x2_t(a), int64x2_t(b)));
}

template <int Bits, int N>
INLINE void dot(const Words (&codes)[kInt8Vectors][N], const Int8Run* x, int at,
                Ints (&sums)[1][kInt8Vectors]) {
  dot_row(codes, x->codes + at, sums[0]);
}

// One instruction multiplies eight codes of two rows by eight of two columns. The columns' codes are
// paired up in the same way for all rows, so the compiler does that once, outside the loop over them.
template <int Bits, int N>
INLINE void dot(const Words (&codes)[kInt8Vectors][N], const Int8Run* x, int at,
                Ints (&sums)[2][kInt8Vectors]) {
  int32x4_t left[kInt8Vectors], right[kInt8Vectors];  // both rows' sums for lanes 0 and 1, and for 2 and 3
  UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
    left[v] = low_halves(sums[0][v], sums[1][v]);
    right[v] = high_halves(sums[0][v], sums[1][v]);
  }
  UNROLL for (int word = 0; word < N; word += 2) {
    const int sixteen = at + word / 4 * 16;
    const int8x16_t first = vld1q_s8(x[0].codes + sixteen), second = vld1q_s8(x[1].codes + sixteen);
    const int8x16_t rows = word % 4 ? high_halves(first, second) : low_halves(first, second);
    UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
      left[v] = vmmlaq_s32(left[v], rows, int8x16_t(vzip1q_u32(codes[v][word], codes[v][word + 1])));
      right[v] = vmmlaq_s32(right[v], rows, int8x16_t(vzip2q_u32(codes[v][word], codes[v][word + 1])));
    }
  }
  UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
    sums[0][v] = low_halves(left[v], right[v]);
    sums[1][v] = high_halves(left[v], right[v]);
  }
}

}  // namespace
}  // namespace jaxir

#include "kernel_table.h"

const jaxir::Kernels jaxir::neon_i8mm = jaxir::kernel_table("neon_i8mm");
