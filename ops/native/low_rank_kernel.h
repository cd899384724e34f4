// The low-rank term of one row.
#pragma once

#include "arithmetic.h"

namespace jaxir {
namespace {

// A row of a factor, in f32 or in the bits of bf16.
INLINE Floats factors_at(const float* at) { return load<Floats>(at); }
INLINE Floats factors_at(const uint16_t* at) { return load_bfloats(at); }
INLINE float factor_at(const float* at) { return *at; }
INLINE float factor_at(const uint16_t* at) {
  const uint32_t bits = uint32_t(*at) << 16;
  return load<float>(&bits);
}

// inner[k] = a[k] . x for Ranks rows of `a`. Each takes the same steps however many there are.
template <int Ranks, class T>
INLINE void project(const T* a, const float* x, int64_t columns, float* inner) {
  Floats sums[Ranks] = {};
  int64_t at = 0;
  for (; at + kLanes <= columns; at += kLanes) {
    const Floats values = load<Floats>(x + at);
    UNROLL for (int k = 0; k < Ranks; ++k) sums[k] = fma(factors_at(a + k * columns + at), values, sums[k]);
  }
  UNROLL for (int k = 0; k < Ranks; ++k) {
    inner[k] = total(sums[k]);
    for (int64_t i = at; i < columns; ++i) inner[k] += factor_at(a + k * columns + i) * x[i];
  }
}

// out += inner[k] * b[k], for one k after another.
template <int Ranks, class T>
INLINE void expand(const T* b, const float* inner, int64_t outputs, float* out) {
  Floats weights[Ranks];
  UNROLL for (int k = 0; k < Ranks; ++k) weights[k] = splat(inner[k]);
  int64_t at = 0;
  for (; at + kLanes <= outputs; at += kLanes) {
    Floats sum = load<Floats>(out + at);
    UNROLL for (int k = 0; k < Ranks; ++k) sum = fma(factors_at(b + k * outputs + at), weights[k], sum);
    store(out + at, sum);
  }
  for (; at < outputs; ++at) {
    for (int k = 0; k < Ranks; ++k) out[at] += factor_at(b + k * outputs + at) * inner[k];
  }
}

// The ranks are added in order, so that zeros after the last change no bit.
template <class T>
void add_low_rank(const LowRankRow& op) {
  constexpr int kRanks = 8;
  const T *a = static_cast<const T*>(op.a), *b = static_cast<const T*>(op.b);
  float inner[kRanks];
  int64_t k = 0;
  for (; k + kRanks <= op.rank; k += kRanks) {
    project<kRanks>(a + k * op.columns, op.x, op.columns, inner);
    expand<kRanks>(b + k * op.outputs, inner, op.outputs, op.out);
  }
  for (; k < op.rank; ++k) {
    project<1>(a + k * op.columns, op.x, op.columns, inner);
    expand<1>(b + k * op.outputs, inner, op.outputs, op.out);
  }
}

}  // namespace
}  // namespace jaxir
