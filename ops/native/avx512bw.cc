// AVX-512 without VNNI: Intel's Skylake servers.
constexpr int kInt8Vectors = 1, kInt8Rows = 4;
#include "avx512.h"

namespace jaxir {
namespace {

// maddubs saturates at 16 bits. Narrow codes leave room to add several products before widening.
template <int Bits, int N>
INLINE Ints narrow_dot(const Words (&codes)[N], const int8_t* x, int16_t factor) {
  constexpr int kRoom = 128 >> Bits, kBatch = kRoom < N ? kRoom : N;
  Ints sum = {};
  UNROLL for (int start = 0; start < N; start += kBatch) {
    __m512i pairs = _mm512_setzero_si512();
    UNROLL for (int word = start; word < start + kBatch; ++word) {
      const __m512i four = _mm512_set1_epi32(load<int32_t>(x + 4 * word));
      pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(__m512i(codes[word]), four));
    }
    sum += Ints(_mm512_madd_epi16(pairs, _mm512_set1_epi16(factor)));
  }
  return sum;
}

// 8-bit codes are multiplied as two halves, which the compiler takes apart outside the loop over rows.
template <int Bits, int N, int Rows>
INLINE void dot(const Words (&codes)[1][N], const Int8Run* x, int at, Ints (&sums)[Rows][1]) {
  UNROLL for (int row = 0; row < Rows; ++row) {
    const int8_t* run = x[row].codes + at;
    if constexpr (Bits == 8) {
      Words low[N], high[N];
      UNROLL for (int word = 0; word < N; ++word) {
        low[word] = codes[0][word] & 0x0f0f0f0f;
        high[word] = codes[0][word] >> 4 & 0x0f0f0f0f;
      }
      sums[row][0] += narrow_dot<4>(low, run, 1) + narrow_dot<4>(high, run, 16);
    } else {
      sums[row][0] += narrow_dot<Bits>(codes[0], run, 1);
    }
  }
}

}  // namespace
}  // namespace jaxir

#include "kernel_table.h"

const jaxir::Kernels jaxir::avx512bw = jaxir::kernel_table("avx512bw");
