// AVX2 with FMA and F16C: Intel from Haswell, AMD from Zen.
#include <immintrin.h>

constexpr int kLanes = 8, kFloatDepth = 4, kInt8Vectors = 1, kInt8Rows = 1, kMostPermuted = 0;
constexpr bool kDotTakesUnsignedBytes = false, kHasPanels = true, kReadsStreams = true;
#include "vectors.h"

namespace jaxir {
namespace {

template <class Vector, class Combine>
INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector(_mm256_permute2f128_ps(__m256(x), __m256(x), 1)));
  x = combine(x, Vector(_mm256_permute_ps(__m256(x), 0b01001110)));
  return combine(x, Vector(_mm256_permute_ps(__m256(x), 0b10110001)))[0];
}

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE float largest(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a > b ? a : b; });
}
INLINE float total(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}
INLINE int32_t total(Ints x) {
  return reduce(x, [](Ints a, Ints b) { return a + b; });
}
INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Words load_shorts(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }

INLINE Ints load_signed_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

INLINE Words look_up(const uint8_t* table, Words codes) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(codes)));
}

// Not the gather instruction, which is microcoded on Zen 3 and before, and slowed by a fix on many of Intel's.
template <class Fetch>
INLINE Words gather(Fetch fetch) {
  return Words(_mm256_set_m128i(__m128i(gather_four(fetch, 4)), __m128i(gather_four(fetch, 0))));
}

template <int Bits, int N, int Rows>
INLINE void dot(const Words (&codes)[kInt8Vectors][N], const Int8Run* x, int at,
                Ints (&sums)[Rows][kInt8Vectors]) {
  // maddubs saturates at 16 bits. Narrow codes leave room to add several products before widening;
  // 8-bit ones fit only once their signs have moved to the activations.
  constexpr int kRoom = Bits == 8 ? 1 : 128 >> Bits, kBatch = kRoom < N ? kRoom : N;
  UNROLL for (int row = 0; row < Rows; ++row) {
    UNROLL for (int start = 0; start < N; start += kBatch) {
      __m256i pairs = _mm256_setzero_si256();
      UNROLL for (int word = start; word < start + kBatch; ++word) {
        const __m256i w = __m256i(codes[0][word]);
        const __m256i four = _mm256_set1_epi32(load<int32_t>(x[row].codes + at + 4 * word));
        pairs = Bits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(four, w))
                          : _mm256_add_epi16(pairs, _mm256_maddubs_epi16(w, four));
      }
      sums[row][0] += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    }
  }
}

}  // namespace
}  // namespace jaxir

#include "avx2_panels.h"
#include "kernel_table.h"

const jaxir::Kernels jaxir::avx2 = jaxir::kernel_table("avx2");
