// AVX-512 with VNNI: Intel from Cascade Lake, AMD from Zen 4.
constexpr int kInt8Vectors = 2, kInt8Rows = 2;
#include "avx512.h"

namespace jaxir {
namespace {

template <int Bits, int N, int Rows>
INLINE void dot(const Words (&codes)[kInt8Vectors][N], const Int8Run* x, int at,
                Ints (&sums)[Rows][kInt8Vectors]) {
  UNROLL for (int word = 0; word < N; ++word) {
    UNROLL for (int row = 0; row < Rows; ++row) {
      const __m512i four = _mm512_set1_epi32(load<int32_t>(x[row].codes + at + 4 * word));
      UNROLL for (int v = 0; v < kInt8Vectors; ++v) {
        sums[row][v] = Ints(_mm512_dpbusd_epi32(__m512i(sums[row][v]), __m512i(codes[v][word]), four));
      }
    }
  }
}

}  // namespace
}  // namespace jaxir

#include "kernel_table.h"

const jaxir::Kernels jaxir::avx512 = jaxir::kernel_table("avx512");
