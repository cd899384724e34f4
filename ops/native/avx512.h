// What the AVX-512 variants share: everything but `dot`.
#pragma once

#if !defined(__clang__)  // GCC 12 warns about its own _mm512_undefined_* placeholders
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

constexpr int kLanes = 16, kFloatDepth = 8;
constexpr bool kDotTakesUnsignedBytes = true;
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
INLINE Words gather(Fetch fetch) { return lane_by_lane(fetch); }

INLINE Words look_up(const uint8_t* table, Words codes) {
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(codes)));
}

}  // namespace
}  // namespace jaxir
