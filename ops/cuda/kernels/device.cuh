// The primitives that the kernels are written over, besides CUDA's own. emulator.h defines them for a CPU.
// A pair is two bf16 in one word, with the first in the low half.
#pragma once

// Every lane of the warp must make these two calls, and `mma`.
template <class T>
T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

inline unsigned ballot(bool vote) { return __ballot_sync(~0u, vote); }

// A kernel has one such object, of at most 48 KiB.
template <class T>
T& shared() {
  __shared__ T memory;
  return memory;
}

inline float from_half(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

inline unsigned short to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

inline unsigned pair_of(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

inline unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// sums[16, 8] += a[16, 16] b[16, 8] on the tensor cores. With g = lane / 4 and t = lane % 4, a lane holds
//   of a:    the pairs at [g, 2t], [g + 8, 2t], [g, 2t + 8] and [g + 8, 2t + 8];
//   of b:    the pairs at [2t, g] and [2t + 8, g];
//   of sums: [g, 2t], [g, 2t + 1], [g + 8, 2t] and [g + 8, 2t + 1].
// A sum has no order, so the kernels let a lane's four places along it stand for any four columns.
inline void mma(float (&sums)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
