// NEON with the dot-product instructions: Apple silicon, Graviton from 2, Cortex from A55.
#include "neon.h"

namespace jaxir {
namespace {

template <int Bits, int N, int Rows>
INLINE void dot(const Words (&codes)[kInt8Vectors][N], const Int8Run* x, int at,
                Ints (&sums)[Rows][kInt8Vectors]) {
  UNROLL for (int row = 0; row < Rows; ++row) dot_row(codes, x[row].codes + at, sums[row]);
}

}  // namespace
}  // namespace jaxir

#include "kernel_table.h"

const jaxir::Kernels jaxir::neon_dot = jaxir::kernel_table("neon_dot");
