// What the NEON variants share: everything but `dot`.
#pragma once

#include <arm_neon.h>

constexpr int kLanes = 4, kFloatDepth = 8, kInt8Vectors = 2, kInt8Rows = 2, kMostPermuted = 0;
constexpr bool kDotTakesUnsignedBytes = false, kHasPanels = false, kReadsStreams = false;
#include "vectors.h"

namespace jaxir {
namespace {

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE float largest(Floats x) { return vmaxvq_f32(x); }
INLINE float total(Floats x) { return vaddvq_f32(x); }
INLINE int32_t total(Ints x) { return vaddvq_s32(x); }
INLINE Floats load_halves(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }
INLINE Words load_shorts(const void* from) { return vmovl_u16(load<uint16x4_t>(from)); }

INLINE Ints load_signed_bytes(const void* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from))))));
}

INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

template <class Fetch>
INLINE Words gather(Fetch fetch) { return gather_four(fetch, 0); }

INLINE Words look_up(const uint8_t* table, Words codes) {
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(codes)));
}

#if defined(__ARM_FEATURE_DOTPROD)
template <int N>
INLINE void dot_row(const Words (&codes)[kInt8Vectors][N], const int8_t* x, Ints (&sums)[kInt8Vectors]) {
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
#endif

}  // namespace
}  // namespace jaxir
