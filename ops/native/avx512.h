// What the AVX-512 variants share: everything but `dot`.
#pragma once

#if !defined(__clang__)  // GCC 12 warns about its own _mm512_undefined_* placeholders
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

constexpr int kLanes = 16, kFloatDepth = 8;
constexpr int kMostPermuted = 512;  // entries. For more, `gather` is the faster
constexpr bool kDotTakesUnsignedBytes = true, kHasPanels = false, kReadsStreams = false;
#include "vectors.h"

namespace jaxir {
namespace {

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE float largest(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float total(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE int32_t total(Ints x) { return _mm512_reduce_add_epi32(__m512i(x)); }
INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
INLINE Words load_shorts(const void* from) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(from))); }
INLINE Ints load_signed_bytes(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

template <class Fetch>
INLINE Words gather(Fetch fetch) {
  const auto eight = [&](int lane) {
    return _mm256_set_m128i(__m128i(gather_four(fetch, lane + 4)), __m128i(gather_four(fetch, lane)));
  };
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(eight(0)), eight(8), 1));
}

// A permutation picks among 64 entries, and each higher bit then chooses between two halves of the table.
template <int Size>
INLINE Words look_up_pairs(const uint16_t* table, Words indices) {
  const __m512i at = __m512i(indices);
  if constexpr (Size == 64) {
    return Words(_mm512_permutex2var_epi16(load<__m512i>(table), at, load<__m512i>(table + 32)));
  } else {
    return Words(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(at, _mm512_set1_epi16(Size / 2)),
                                         __m512i(look_up_pairs<Size / 2>(table, indices)),
                                         __m512i(look_up_pairs<Size / 2>(table + Size / 2, indices))));
  }
}

INLINE Words look_up(const uint8_t* table, Words codes) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
}

}  // namespace
}  // namespace jaxir
